from dataclasses import replace

import numpy as np
import pytest

from picket.training.data.encoder import ENCODED_MAX, ENCODED_MIN, ENCODED_MISSING, Encoder
from tests.synthetic_tables import build_table

TABLE = build_table({"bytes": [0.0, 9.0, 99.0, np.inf], "kind": [0, 1, 2, 3]}, ["normal"] * 4)


def test_numbers_are_log_scaled_and_clipped():
    values = np.array([[9, 0], [np.nan, 0], [np.inf, 0], [-1e9, 0]])
    encoded = Encoder.from_table(TABLE).encode_values(values)
    assert encoded[:, 0] == pytest.approx([0.5, ENCODED_MISSING, ENCODED_MAX, ENCODED_MIN])


def test_all_unseen_categories_map_to_one_column():
    encoder = Encoder.from_table(TABLE)
    one_hot = encoder.expand_one_hot(encoder.encode_values(np.array([[0.0, 1], [0, 4], [0, 9]])))
    assert one_hot[:, 1:].tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, 0, 1]]


def test_decoding_inverts_encoding():
    encoder, values = Encoder.from_table(TABLE), TABLE.values[:3]
    assert encoder.decode_values(encoder.encode_values(values)) == pytest.approx(values, 1e-5)


@pytest.mark.parametrize(("declared_ranges", "expected"), [(False, 1), (True, 0.5)])
def test_declared_range_replaces_the_observed_range(declared_ranges, expected):
    numeric_feature, categorical_feature = TABLE.schema.features
    features = replace(numeric_feature, minimum=0, maximum=9999), categorical_feature
    table = replace(TABLE, schema=replace(TABLE.schema, features=features))
    encoder = Encoder.from_table(table, declared_ranges=declared_ranges)
    assert encoder.encode_values(table.values)[2, 0] == pytest.approx(expected)
