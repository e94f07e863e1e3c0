from dataclasses import replace

import msgspec
import numpy as np
import pytest

from picket.training.connections.model import ConnectionModel, RowFingerprints
from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.errors import DamagedModelError
from picket.training.datasets.kdd_records import generate_connections
from picket.training.tabular.records import RecordDecoder

DETECTORS = ["fused", "svm", "som"]


@pytest.fixture(scope="module")
def table():
    return generate_connections(700, seed=5)


def build_example_table(model, **overrides):
    body = msgspec.json.encode(model.example_record | overrides)
    return RecordDecoder(model.schema).decode_json(body)


@pytest.mark.parametrize("detector", DETECTORS)
def test_verdicts_do_not_depend_on_batch_size(sample_model, table, detector):
    batch_verdicts = sample_model.score_table(table, detector)
    row_verdicts = [
        sample_model.score_table(table.take_rows(slice(row, row + 1)), detector)
        for row in range(len(table))
    ]
    for field in ("labels", "novelty", "overruled", "suspicion"):
        concatenated = np.concatenate([getattr(verdicts, field) for verdicts in row_verdicts])
        np.testing.assert_array_equal(concatenated, getattr(batch_verdicts, field))


@pytest.mark.parametrize("detector", DETECTORS)
def test_verdict_fields_are_consistent(sample_model, table, detector):
    verdicts = sample_model.score_table(table, detector)
    assert np.array_equal(verdicts.labels > 0, verdicts.suspicion > 0)
    assert np.all((verdicts.novelty >= 0) & (verdicts.novelty < 1))
    assert np.mean(verdicts.labels == table.labels.codes) > 0.97
    assert detector == "fused" or not verdicts.overruled.any()


def test_svm_detector_predicts_the_highest_score_if_that_meets_the_budget(sample_model, table):
    assert sample_model.alarm_rules["svm"].threshold == 0
    expected = sample_model.svms.compute_decisions(table.values).argmax(axis=1)
    assert np.array_equal(sample_model.score_table(table, "svm").labels, expected)


@pytest.mark.parametrize("detector", DETECTORS)
def test_empty_table_has_no_reasons(sample_model, table, detector):
    empty_table = table.take_rows(slice(0))
    verdicts = sample_model.score_table(empty_table, detector)
    assert sample_model.explain_verdicts(empty_table, verdicts, detector) == []


def test_som_overrules_svms_on_an_outlier_and_reports_the_feature(sample_model):
    normal_verdicts = sample_model.score_table(build_example_table(sample_model))
    outlier = build_example_table(sample_model, urgent=30)
    assert normal_verdicts.labels == sample_model.score_table(outlier, "svm").labels == 0

    verdicts = sample_model.score_table(outlier)

    assert verdicts.labels > 0
    assert verdicts.overruled
    assert verdicts.novelty > 0.5 > normal_verdicts.novelty
    reason = sample_model.explain_verdicts(outlier, verdicts)[0][0]
    assert (reason.feature, reason.value, reason.detector, reason.usual) == ("urgent", 30, "som", 0)


def test_reason_reports_the_name_of_an_unseen_category(sample_model):
    table = build_example_table(sample_model, service="quic")
    (reasons,) = sample_model.explain_verdicts(table, sample_model.score_table(table, "som"), "som")
    values_by_feature = {reason.feature: (reason.value, reason.usual) for reason in reasons}
    assert values_by_feature["service"] == ("quic", "http")


def test_reasons_equal_the_reference_computation(sample_model, table):
    som, verdicts = sample_model.som, sample_model.score_table(table)
    encoder = som.weighted_encoder
    contributions = sample_model.svms.compute_contributions(table.values, verdicts.labels)
    normal_prototypes = som.prototypes[som.labels == 0].astype(float)
    for row, reasons in enumerate(sample_model.explain_verdicts(table, verdicts)[:100]):
        squared_errors = (normal_prototypes - encoder.encode_rows(table.values[row : row + 1])) ** 2
        nearest_errors = squared_errors[squared_errors.sum(axis=1).argmin()]
        distances = np.sqrt(np.add.reduceat(nearest_errors, encoder.column_offsets))
        som_weights = distances / som.distance_threshold
        svm_weights = contributions[row] * (not verdicts.overruled[row])
        for detector, weights in (("svm", svm_weights), ("som", som_weights)):
            actual = [reason for reason in reasons if reason.detector == detector]
            expected = [weight for weight in sorted(weights)[::-1][:3] if weight > 5e-5]
            assert [reason.weight for reason in actual] == pytest.approx(expected, abs=1e-3)
            for reason in actual:
                index = table.schema.names.index(reason.feature)
                assert reason.value == table.get_value(row, index)
                assert reason.weight == pytest.approx(weights[index], abs=1e-3)


def test_archive_round_trip_preserves_verdicts(sample_model, table):
    loaded = unpack_archive(pack_archive(sample_model), ConnectionModel)
    assert loaded.card == sample_model.card
    expected = sample_model.score_table(table).suspicion
    assert np.array_equal(loaded.score_table(table).suspicion, expected)


@pytest.mark.parametrize(
    ("field", "corrupt_value"),
    [
        ("prototypes", lambda array: array[:, 1:]),
        ("prototypes", lambda array: array * np.nan),
        ("labels", lambda array: array + 7),
        ("labels", lambda array: array.clip(1)),
        ("labels", lambda array: array.astype(float)),
        ("split_units", lambda array: np.append(array, np.int32(0))),
        ("hit_counts", lambda array: array[:, 1:]),
        ("distance_threshold", lambda threshold: 0.0),
    ],
)
def test_archive_with_an_invalid_som_is_rejected(sample_model, field, corrupt_value):
    model = replace(sample_model, som=replace(sample_model.som))
    object.__setattr__(model.som, field, corrupt_value(getattr(model.som, field)))
    with pytest.raises(DamagedModelError):
        unpack_archive(pack_archive(model), ConnectionModel)


def test_fingerprints_depend_on_column_order_but_not_on_the_sign_of_zero_or_nan():
    fingerprints = RowFingerprints.from_rows(np.array([[0.0, np.nan], [1.0, 2.0]]), np.arange(2))
    assert fingerprints.count_matches(np.array([[-0.0, -np.nan]])) == 1
    assert fingerprints.count_matches(np.array([[2.0, 1.0], [np.nan, 0.0]])) == 0
