from dataclasses import replace

import numpy as np
import pytest

from picket.training.connections.drift import DriftReference
from picket.training.core.stored import decode_stored, encode_stored
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Table
from picket.training.datasets.kdd_records import generate_connections


@pytest.fixture(scope="module")
def traffic():
    return generate_connections(10_000, 0)


@pytest.fixture(scope="module")
def reference(traffic):
    """The reference for the second half of `traffic`, after a round trip through storage."""
    reference = DriftReference.from_table(traffic.take_rows(slice(5000, None)))
    document = encode_stored(reference, np.ndarray.tolist)
    return decode_stored(document, DriftReference, lambda _, values: np.array(values))


def find_drifted_features(reference, table):
    """Return the most increased bin of each drifted feature."""
    drifts = reference.compute_drift(table.schema, reference.count_bins(table.values))
    return {drift.feature: drift.grown for drift in drifts if drift.drifted}


@pytest.mark.parametrize("row_count", [100, 1500])
def test_training_distribution_has_no_drift_with_or_without_attacks(reference, traffic, row_count):
    table = traffic.take_rows(slice(3 * row_count))
    assert find_drifted_features(reference, table.take_rows(slice(row_count))) == {}
    assert find_drifted_features(reference, table.take_rows(table.labels.codes == 0)) == {}


def test_drifted_features_are_reported_with_their_most_increased_bin(reference, traffic):
    table = traffic.take_rows(np.arange(1000))
    table.values[:, table.schema.names.index("src_bytes")] = 1e12
    table.values[:, table.schema.names.index("service")] = 999
    bin_by_feature = find_drifted_features(reference, table)
    assert bin_by_feature.keys() == {"src_bytes", "service"}
    assert bin_by_feature["src_bytes"].startswith("above ")
    assert bin_by_feature["service"] == "not seen in training"


@pytest.mark.parametrize(
    ("training_values", "recent_value", "expected_bin"),
    [
        ([1.0], 0.0, "below 1"),
        ([0.0, 1.0, 1.0], 0.5, "between 0 and 1"),
        ([0.0, 1.0, np.inf], np.nan, "missing"),
        ([0.0, 1.0], 1.0, "1"),
        ([np.nan], 2.0, "not seen in training"),
    ],
)
def test_constant_missing_and_infinite_values_are_binned(
    training_values, recent_value, expected_bin
):
    schema = Schema("table", (Feature("x", "number", 1),))
    training = Table(schema, np.array([training_values * 100]).T)
    recent = replace(training, values=np.full((500, 1), recent_value))
    assert find_drifted_features(DriftReference.from_table(training), recent) == {"x": expected_bin}
