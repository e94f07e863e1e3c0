import random

import numpy as np
import pytest

from picket.training.masquerade.enrolment import ThresholdCalibration, enrol_histories
from picket.training.masquerade.options import METHODS, EnrolOptions
from picket.training.masquerade.scorer import ProfileScorer
from picket.training.papers.masquerade import split_into_blocks


@pytest.mark.parametrize("command_count", [800, 1037, 5000])
def test_held_out_blocks_overlap_and_follow_the_training_blocks(command_count):
    def fit_model(training_blocks):
        return lambda blocks: (blocks[:, 0] - training_blocks.max()).astype(float)

    calibration = ThresholdCalibration.from_history(
        np.arange(command_count), fit_model, np.zeros(1)
    )
    assert calibration.held_out_scores.min() == 1
    assert (
        len(calibration.held_out_scores)
        >= calibration.effective_block_count
        >= command_count // 200
    )


def test_prior_weight_decreases_with_history_length():
    def compute_threshold(block_count):
        scores = np.linspace(-9, -5, block_count)
        calibration = ThresholdCalibration(scores, block_count, np.full(1, -9.0))
        return calibration.compute_default_threshold(0.01, short_history_margin=0)

    assert (
        compute_threshold(5) > 2 > compute_threshold(200) > -4.5 > compute_threshold(20_000) > -5.1
    )


def test_high_variance_user_gets_threshold_above_prior():
    rng = random.Random(0)
    history = [f"job{rng.randrange(20_000)}" for _ in range(10_000)]
    scorer = ProfileScorer(enrol_histories({"ci": history[:5000]})["ci"])
    assert (
        sum(scorer.score_block(block).masquerade for block in split_into_blocks(history[5000:]))
        <= 2
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("command_count", [1000, 5000])
@pytest.mark.parametrize("has_outliers", [False, True])
def test_near_identical_training_blocks_are_not_flagged(
    method, command_count, has_outliers, training_histories
):
    rng = random.Random(1)
    history = ["rsync", "gzip", "mv", "date", "logger"] * (command_count // 5)
    for start in range(0, command_count * has_outliers, 300):
        history[start + rng.randrange(100)] = rng.choice(["ls", "df", "du", "w"])
    histories = {"cron": history, "bob": training_histories["bob"]}
    scorer = ProfileScorer(enrol_histories(histories, options=EnrolOptions(method))["cron"])
    assert not any(scorer.score_block(block).masquerade for block in split_into_blocks(history))
    assert scorer.score_block(training_histories["bob"][:100]).masquerade


@pytest.mark.parametrize("method", ["default", "one-class-nb-multinomial"])
def test_larger_budget_lowers_threshold(method, training_histories):
    thresholds = [
        enrol_histories(training_histories, options=EnrolOptions(method, budget))["alice"].threshold
        for budget in (1e-300, 0.001, 0.01, 0.05, 0.3, 0.999)
    ]
    assert thresholds == sorted(set(thresholds), reverse=True)
    assert np.isfinite(thresholds).all()


def test_stricter_budget_does_not_raise_update_threshold(training_histories):
    strict, default, lenient = (
        enrol_histories(training_histories, options=EnrolOptions(false_alarm_budget=budget))[
            "alice"
        ]
        for budget in (0.0001, 0.01, 0.9)
    )
    assert strict.update_threshold == default.update_threshold < default.threshold - 2
    assert lenient.update_threshold <= lenient.threshold
