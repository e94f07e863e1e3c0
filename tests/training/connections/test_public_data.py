"""Quality bounds on public data, set slightly below the results of benchmarks/som.py."""

from dataclasses import replace

import numpy as np
import pytest

from picket.training.connections.evaluation import evaluate_model
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source
from picket.training.loading.tables import read_table, read_training_table
from picket.training.papers.som import compare_training_methods


def load_tables(directory, training_name, test_name):
    training, _ = read_training_table([Source.from_path(directory / training_name)])
    test = read_table(Source.from_path(directory / test_name), training.schema, labelled=True)
    return training, test


@pytest.fixture(scope="module")
def kdd_tables(public_data):
    return load_tables(public_data / "kdd99", "kddcup.data_10_percent.gz", "corrected.gz")


def test_fused_and_som_detectors_meet_kdd_quality_bounds(kdd_tables):
    training, test = kdd_tables
    model = train_connection_model(training, TrainingOptions())
    fused, som = (evaluate_model(model, [test], detector) for detector in ("fused", "som"))

    assert fused.cost < 0.22
    assert fused.false_alarm_rate < 0.028
    assert min(point.cost for point in fused.roc if point.false_alarm_rate <= 0.01) < 0.237
    assert max(point.detection_rate for point in som.roc if point.false_alarm_rate <= 0.014) > 0.904


def test_fused_detector_meets_nsl_kdd_accuracy_bound(public_data):
    training, test = load_tables(public_data / "nsl-kdd", "KDDTrain+.txt.gz", "KDDTest+.txt")
    model = train_connection_model(training, TrainingOptions())
    assert evaluate_model(model, [test]).attack_accuracy > 0.86


def test_contaminated_baseline_meets_detection_rate_bound(kdd_tables):
    training, test = kdd_tables
    is_attack = training.labels.codes > 0
    normal_indices, attack_indices = np.flatnonzero(~is_attack), np.flatnonzero(is_attack)
    attack_count = len(normal_indices) * 3 // 100
    injected_indices = np.random.default_rng(0).choice(attack_indices, attack_count, replace=False)
    baseline = training.take_rows(np.union1d(normal_indices, injected_indices))
    model = train_connection_model(replace(baseline, labels=None), TrainingOptions())
    assert evaluate_model(model, [test]).detection_rate > 0.89


def test_dss_matches_standard_training_with_fewer_presentations(kdd_tables):
    standard, dss, _ = compare_training_methods(*kdd_tables, 20, seed=0).methods.values()
    assert dss.presentations < standard.presentations / 20
    assert dss.detection_rate == pytest.approx(standard.detection_rate, abs=0.01)
    assert dss.selected["dos"] < 0.6 < standard.selected["dos"]
