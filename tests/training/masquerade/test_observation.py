import random

import pytest

from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.options import EnrolOptions
from picket.training.masquerade.scorer import (
    MAX_CARRY_OVER,
    CarryOverState,
    ProfileScorer,
    observe_block,
)


def observe_blocks(profile, blocks):
    """Return the result for each block, and the scorer after the last block."""
    carry_over, learned_blocks, results = CarryOverState(), [], []
    for block in blocks:
        results.append(observe_block(ProfileScorer(profile, learned_blocks), carry_over, block))
        carry_over = results[-1].carry_over
        learned_blocks += results[-1].blocks_to_learn
    return results, ProfileScorer(profile, learned_blocks)


@pytest.mark.parametrize("intruder", ["bob", "carol", "dave", "erin"])
def test_twenty_consecutive_masquerade_blocks_are_not_learned(
    alice_profile, evaluation_blocks, intruder
):
    user_blocks = evaluation_blocks["alice"]
    results, scorer = observe_blocks(
        alice_profile, user_blocks[:5] + evaluation_blocks[intruder][:20] + user_blocks[5:10]
    )
    assert [result.verdict.masquerade for result in results] == [False] * 5 + [True] * 20 + [
        False
    ] * 5
    assert not any(result.blocks_to_learn for result in results[5:25])
    assert all(result.blocks_to_learn for result in results[:5] + results[-3:])
    assert all(scorer.score_block(block).masquerade for block in evaluation_blocks[intruder][20:])


def test_short_history_margin_does_not_cause_masquerades_to_be_learned(
    training_histories, evaluation_blocks
):
    profile = enrol_histories({"alice": training_histories["alice"][:1000]})["alice"]
    results, _ = observe_blocks(profile, evaluation_blocks["dave"][:20])
    assert not any(result.blocks_to_learn for result in results)
    assert sum(result.verdict.masquerade for result in results) >= 15


def test_short_history_threshold_decreases_as_blocks_are_learned(
    training_histories, evaluation_blocks
):
    profile = enrol_histories({"alice": training_histories["alice"][:1000]})["alice"]
    results, scorer = observe_blocks(profile, evaluation_blocks["alice"])
    assert results[0].verdict.threshold == profile.threshold
    assert profile.update_threshold < scorer.threshold < profile.threshold - 2


def test_gradual_drift_is_learned(alice_profile, evaluation_blocks):
    """Over 200 blocks, nine frequent commands are gradually replaced by new names."""
    rng = random.Random(0)
    replaced_names = ["rg", "ruff", "mypy", "tig", "uv", "python", "pytest", "git", "vim"]

    def apply_drift(name, block_index):
        if (
            name in replaced_names
            and rng.random() < block_index / 40 - replaced_names.index(name) / 2
        ):
            return f"new-{name}"
        return name

    blocks = [
        [apply_drift(name, index) for name in evaluation_blocks["alice"][index % 40]]
        for index in range(200)
    ]
    results, scorer = observe_blocks(alice_profile, blocks)
    assert not any(result.verdict.masquerade for result in results)
    assert ProfileScorer(alice_profile).score_block(blocks[-1]).masquerade
    assert scorer.score_block(evaluation_blocks["bob"][0]).masquerade


def test_carry_over_flags_consecutive_borderline_blocks(alice_profile, evaluation_blocks):
    scorer, user_commands, other_commands = (
        ProfileScorer(alice_profile),
        evaluation_blocks["alice"][0],
        evaluation_blocks["dave"][0],
    )
    mixtures = (user_commands[count:] + other_commands[:count] for count in range(100))
    borderline_block = next(
        block
        for block in mixtures
        if -0.8 < scorer.score_block(block).score - alice_profile.threshold < 0
    )
    results, _ = observe_blocks(alice_profile, [borderline_block] * 3)
    assert results[0].verdict == scorer.score_block(borderline_block)
    assert [result.verdict.masquerade for result in results[::2]] == [False, True]
    assert not any(result.blocks_to_learn for result in results)


def test_carry_over_is_bounded(alice_profile):
    results, _ = observe_blocks(alice_profile, [["nmap"] * 100] * 5)
    assert results[-1].carry_over == CarryOverState(MAX_CARRY_OVER)


def test_baseline_methods_have_no_learning_or_carry_over(training_histories, evaluation_blocks):
    profile = enrol_histories(training_histories, options=EnrolOptions("one-class-nb-multinomial"))[
        "alice"
    ]
    blocks = [
        evaluation_blocks["alice"][0],
        evaluation_blocks["bob"][0],
        evaluation_blocks["alice"][1],
    ]
    results, _ = observe_blocks(profile, blocks)
    assert [result.verdict for result in results] == [
        ProfileScorer(profile).score_block(block) for block in blocks
    ]
    assert not any(result.blocks_to_learn for result in results)
