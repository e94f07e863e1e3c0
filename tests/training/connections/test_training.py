from dataclasses import replace

import numpy as np
import pytest

from picket.training.connections.calibration import split_holdout
from picket.training.connections.card import Cluster
from picket.training.connections.model import ConnectionModel
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import (
    BaselineSelection,
    evaluate_unseen_attacks,
    train_connection_model,
)
from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.errors import InputError
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Labels, Table
from picket.training.datasets.kdd_records import generate_connections


def train_model(table, **options):
    """Train a model and return it after an archive round trip."""
    model = train_connection_model(table, TrainingOptions(**options))
    return unpack_archive(pack_archive(model), ConnectionModel)


def build_numeric_table(values, codes=None):
    values = np.array(values, float)
    numbers = range(1, values.shape[1] + 1)
    features = tuple(Feature(f"x{number}", "number", number, optional=True) for number in numbers)
    labels = None if codes is None else Labels(("normal", "attack"), np.array(codes, np.int32))
    return Table(Schema("table", features), values, labels)


def compute_alarm_rate(model, table, detector="fused"):
    return np.mean(model.score_table(table, detector).labels > 0)


def select_types(table, *names):
    return table.take_rows(np.isin(table.attack_types.decode_names(), names))


def find_clusters(model, service):
    return [cluster for cluster in model.card.clusters if cluster.traits["service"] == service]


@pytest.fixture(scope="module")
def traffic():
    return generate_connections(20_000, seed=9)


@pytest.fixture(scope="module")
def contaminated_table():
    """Unlabelled rows: 97% normal traffic and 3% floods."""
    table = generate_connections(12_000, seed=1)
    types = table.attack_types.decode_names()
    indices = [np.flatnonzero(types == "normal")]
    indices += [np.flatnonzero(types == flood)[:105] for flood in ("smurf", "neptune")]
    return replace(table.take_rows(np.concatenate(indices)), labels=None, attack_types=None)


@pytest.fixture(scope="module")
def baseline_model(contaminated_table):
    return train_model(contaminated_table)


def test_baseline_model_flags_the_attacks_in_its_training_data(baseline_model, traffic):
    assert baseline_model.classes == ("normal", "anomaly")
    assert compute_alarm_rate(baseline_model, select_types(traffic, "smurf")) > 0.95
    assert compute_alarm_rate(baseline_model, select_types(traffic, "neptune")) > 0.95
    assert compute_alarm_rate(baseline_model, select_types(traffic, "normal")) < 0.015
    clusters = baseline_model.card.clusters
    outlier_count = round(sum(cluster.rows * cluster.trimmed_share for cluster in clusters))
    assert f" {outlier_count} " in baseline_model.card.notes[0]


def test_baseline_model_has_no_svm_detector(baseline_model, traffic):
    with pytest.raises(InputError) as raised:
        baseline_model.score_table(traffic, "svm")
    assert raised.value.code == "unavailable_detector"
    verdicts = baseline_model.score_table(traffic)
    assert np.array_equal(verdicts.labels, verdicts.scores.argmax(axis=1))
    assert not verdicts.overruled.any()


def test_clusters_partition_the_rows_in_descending_size(baseline_model, contaminated_table):
    row_counts = [cluster.rows for cluster in baseline_model.card.clusters]
    assert row_counts == sorted(row_counts, reverse=True)
    assert sum(row_counts) == len(contaminated_table)
    assert find_clusters(baseline_model, "ecr_i")[0].trimmed_share > 0.9


def test_excluded_cluster_is_flagged_and_kept_cluster_is_not(
    baseline_model, contaminated_table, traffic
):
    dns_clusters, smurf_clusters = (
        tuple(cluster.number for cluster in find_clusters(baseline_model, service))
        for service in ("domain_u", "ecr_i")
    )
    normal = select_types(traffic, "normal")
    dns_code = traffic.schema.features[2].categories.index("domain_u")
    dns_table = normal.take_rows(normal.values[:, 2] == dns_code)

    model = train_model(
        contaminated_table, exclude_clusters=dns_clusters, keep_clusters=smurf_clusters
    )

    assert compute_alarm_rate(baseline_model, dns_table) < 0.05
    assert compute_alarm_rate(model, dns_table) > 0.9
    assert compute_alarm_rate(model, select_types(traffic, "smurf")) < 0.2
    excluded = tuple(cluster.number for cluster in model.card.clusters if cluster.excluded)
    assert excluded == dns_clusters


@pytest.mark.parametrize("budget", [0.02, 0.1])
def test_false_alarm_rate_is_near_the_budget(budget):
    rng = np.random.default_rng(0)
    is_attack = rng.random(10_000) < 0.1
    values = rng.normal(10, 1, (10_000, 4)) + 2.5 * is_attack[:, None]
    table = build_numeric_table(values, is_attack)
    normal = build_numeric_table(rng.normal(10, 1, (20_000, 4)))

    supervised = train_model(table, false_alarm_budget=budget)
    unsupervised = train_model(table.take_rows(~is_attack), false_alarm_budget=budget)

    for model, detector in ((supervised, "fused"), (supervised, "som"), (unsupervised, "fused")):
        assert budget / 3 < compute_alarm_rate(model, normal, detector) < 1.5 * budget


def test_every_detector_meets_the_budget_when_the_classes_overlap():
    rng = np.random.default_rng(0)
    is_attack = rng.random(6000) < 0.5
    values = rng.normal(10, 1, (6000, 4)) + 1.5 * is_attack[:, None]
    model = train_model(build_numeric_table(values, is_attack))
    normal = build_numeric_table(rng.normal(10, 1, (20_000, 4)))

    assert np.mean(model.svms.compute_decisions(normal.values).argmax(axis=1)) > 0.03
    for detector in model.detectors:
        assert compute_alarm_rate(model, normal, detector) < 0.015


def test_reported_false_alarm_rate_of_a_baseline_counts_every_row(
    baseline_model, contaminated_table
):
    validation = baseline_model.card.validation
    assert validation.rows == len(contaminated_table)
    expected = compute_alarm_rate(baseline_model, contaminated_table)
    assert validation.false_alarm_rate == pytest.approx(expected)
    assert expected > 0.025


def test_log_baseline_meets_the_budget_on_later_sessions():
    """The rows of a session are nearly equal, so a random holdout would set a low threshold."""
    rng = np.random.default_rng(0)
    values = rng.normal(10, 1, (600, 6)).repeat(20, axis=0) + rng.normal(0, 0.01, (12_000, 6))
    log = replace(build_numeric_table(values[:4000]), is_detected=np.zeros(4000, bool))
    later = build_numeric_table(values[4000:])
    assert compute_alarm_rate(train_model(log), later) < 0.03
    assert compute_alarm_rate(train_model(replace(log, is_detected=None)), later) > 0.2


def test_smallest_log_baseline_trains():
    table = build_numeric_table(np.random.default_rng(0).random((10, 3)))
    assert train_model(replace(table, is_detected=np.zeros(10, bool))).card.validation.rows == 10


def test_baseline_training_is_deterministic(baseline_model, contaminated_table):
    assert pack_archive(train_model(contaminated_table)) == pack_archive(baseline_model)


def test_constant_rows_are_a_valid_baseline():
    model = train_model(build_numeric_table([[5, 0]] * 50))
    verdicts = model.score_table(build_numeric_table([[5, 0], [5.01, 0], [9, 0], [9, 3]]))
    assert verdicts.labels.tolist() == [0, 0, 1, 1]
    assert np.all(np.diff(verdicts.suspicion) > 0)


def test_small_table_trains_with_a_note_on_the_expected_false_alarm_rate():
    values = np.vstack([np.random.default_rng(0).random((12, 2)), [[50, 50]]])
    table = build_numeric_table(values, [0] * 12 + [1])
    model = train_model(table)
    assert model.score_table(table).labels[-1] == 1
    assert any("1 in 3" in note for note in model.card.notes)


def test_holdout_has_normal_rows_when_attacks_dominate():
    labels = Labels(("normal", "dos"), (np.arange(2_000_000) >= 10).astype(np.int32))
    split = split_holdout(np.arange(2_000_000), labels, None, np.random.default_rng(0))
    assert np.sum(split.held_out < 10) == 2


def test_missing_and_infinite_values_are_accepted():
    values = np.random.default_rng(0).random((400, 3))
    values[::4, 0], values[::5, 1] = np.nan, np.inf
    model = train_model(build_numeric_table(values))
    table = build_numeric_table([[np.nan, np.inf, 0.5], [0.5, 0.5, np.nan], [0.5, 0.5, -np.inf]])
    verdicts = model.score_table(table)
    assert verdicts.labels.tolist() == [0, 1, 1]
    assert model.explain_verdicts(table, verdicts)[1][0].value is None


def test_novelty_is_defined_when_no_unit_has_a_normal_majority():
    model = train_model(build_numeric_table([[1]] * 40, [0] * 10 + [1] * 30))
    assert model.score_table(build_numeric_table([[1], [9]])).novelty.round().tolist() == [0, 1]


def test_card_records_the_training_data_and_validation(sample_model):
    card = sample_model.card
    assert card.rows == 2000
    assert "smurf" in card.attack_types
    assert "normal" not in card.attack_types
    assert 350 < card.validation.rows <= 400
    assert card.validation.training_overlap < 0.5


def test_exception_from_the_progress_callback_cancels_training(contaminated_table):
    def cancel_training(stage, fraction):
        if stage == "Training the map":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_connection_model(contaminated_table, TrainingOptions(), cancel_training)


@pytest.mark.parametrize(
    ("codes", "options", "code", "details"),
    [
        ([0] * 9 + [1] * 11, {}, "too_few_normal_rows", {"row_count": 9}),
        ([0] * 10 + [1] * 10, {"exclude_clusters": (1,)}, "clusters_require_baseline", {}),
        (None, {"exclude_clusters": (2,)}, "unknown_cluster", {"cluster": 2}),
        (None, {"exclude_clusters": (1,)}, "too_few_normal_rows", {"row_count": 0}),
    ],
)
def test_unusable_training_data_is_rejected(codes, options, code, details):
    with pytest.raises(InputError) as raised:
        train_model(build_numeric_table([[1]] * 20, codes), **options)
    assert (raised.value.code, raised.value.details) == (code, details)


@pytest.mark.parametrize(
    ("options", "invalid_option"),
    [
        ({"exclude_clusters": (0,)}, "exclude_clusters"),
        ({"exclude_clusters": (1,), "keep_clusters": (1,)}, "keep_clusters"),
        ({"false_alarm_budget": 1}, "false_alarm_budget"),
        ({"false_alarm_budget": float("nan")}, "false_alarm_budget"),
        ({"map_size": 1}, "map_size"),
        ({"map_training": "batch"}, "map_training"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_option_is_rejected(options, invalid_option):
    with pytest.raises(InputError) as raised:
        TrainingOptions(**options)
    assert raised.value.code == "invalid_option"
    assert raised.value.details == {"option": invalid_option}


def test_outliers_labelled_normal_are_not_removed(contaminated_table, traffic):
    normal_labels = Labels(("normal",), np.zeros(len(contaminated_table), np.int32))
    model = train_model(replace(contaminated_table, labels=normal_labels))
    assert not any(cluster.trimmed_share for cluster in model.card.clusters)
    assert compute_alarm_rate(model, select_types(traffic, "smurf")) < 0.2


def test_small_baseline_is_calibrated_on_all_rows():
    rng = np.random.default_rng(0)
    models = [train_model(build_numeric_table(rng.normal(10, 1, (200, 4)))) for _ in range(8)]
    normal = build_numeric_table(rng.normal(10, 1, (5000, 4)))
    assert np.mean([compute_alarm_rate(model, normal) for model in models]) < 0.015
    assert not any("held out" in note for model in models for note in model.card.notes)


@pytest.mark.parametrize(
    ("outlier_fraction", "expected"), [(0.002, 0.008), (0.009, 0.005), (0.03, 0.01)]
)
def test_small_outlier_fraction_is_subtracted_from_the_budget(outlier_fraction, expected):
    cluster = Cluster(1, 1000, share=1.0, traits={}, trimmed_share=outlier_fraction, excluded=False)
    selection = BaselineSelection(np.ones(1000, bool), (cluster,))
    assert selection.compute_remaining_budget(0.01) == pytest.approx(expected)


def test_fused_detector_detects_more_unseen_attacks_than_the_svms():
    table = select_types(generate_connections(2500, seed=0), "normal", "smurf", "guess_passwd")

    report = evaluate_unseen_attacks(table, TrainingOptions())

    assert [result.name for result in report.types] == ["guess_passwd", "smurf"]
    assert report.mean_detection_rates["fused"] > report.mean_detection_rates["svm"] + 0.2
    assert report.false_alarm_rates["fused"] < 0.03
