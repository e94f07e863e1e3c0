import numpy as np

from picket.training.data.sampling import (
    draw_stratified_sample,
    find_distinct_rows,
    split_stratified,
)
from tests.synthetic_tables import build_table

GROUP_CODES = np.repeat([0, 1, 2, 4], [200_000, 2000, 27, 1])


def test_sample_includes_all_rows_of_rare_groups_and_favours_large_groups():
    indices = draw_stratified_sample(GROUP_CODES, 1000, np.random.default_rng(0))
    group_sizes = np.bincount(GROUP_CODES[indices]).tolist()
    assert len(set(indices)) == 1000
    assert group_sizes[2:] == [27, 0, 1]
    assert group_sizes[0] > group_sizes[1] > 100


def test_split_is_a_partition_with_a_training_row_from_each_group():
    training, holdout = split_stratified(GROUP_CODES, 0.5, np.random.default_rng(0))
    assert sorted([*training, *holdout]) == list(range(len(GROUP_CODES)))
    assert np.bincount(GROUP_CODES[training]).tolist() == [100_000, 1000, 14, 0, 1]


def test_distinct_rows_equal_those_of_numpy_for_round_numbers():
    values = np.random.default_rng(0).choice([0.0, 1.0, -1.0, 2.0, 0.5], (20_000, 6))
    table = build_table(dict(zip("abcdef", values.T, strict=True)), ["normal"] * len(values))
    _, expected_indices, expected_counts = np.unique(
        values, axis=0, return_index=True, return_counts=True
    )
    indices, counts = find_distinct_rows(table)
    assert indices.tolist() == sorted(expected_indices)
    assert counts.tolist() == expected_counts[np.argsort(expected_indices)].tolist()


def test_rows_with_missing_values_are_equal_unless_their_classes_differ():
    table = build_table({"x": [np.nan, np.nan, np.nan]}, ["normal", "normal", "attack"])
    assert [array.tolist() for array in find_distinct_rows(table)] == [[0, 2], [2, 1]]
    table.labels = None
    assert [array.tolist() for array in find_distinct_rows(table)] == [[0], [3]]
