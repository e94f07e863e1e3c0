import tempfile

import numpy as np
import pytest

from picket.training.core.errors import LimitError
from picket.training.data.sorting import ExternalSorter


def sort_keys(keys, max_row_count):
    """Return the parts, as arrays with a row (key, input index) for each of `keys`."""
    sorter = ExternalSorter(
        lambda rows: rows[:, 0], lambda rows, indices: rows[indices], np.vstack, max_row_count
    )
    for rows in np.array_split(np.column_stack([keys, np.arange(len(keys))]), 37):
        sorter.add_rows(rows, len(rows))
    parts = list(sorter.iter_parts())
    assert not sorter.has_parts
    return parts


def test_part_boundaries_are_independent_of_input_order():
    for keys in (np.arange(1000), np.random.default_rng(0).permutation(1000)):
        parts = [sorted(part[:, 0]) for part in sort_keys(keys, 300)]
        assert parts == np.arange(1000).reshape(4, 250).tolist()


def test_equal_keys_share_a_part_and_keep_their_order():
    keys = np.random.default_rng(0).integers(0, 5, 1000)
    parts = sort_keys(keys, 100)
    assert [part[:, 1].tolist() for part in parts] == [
        np.flatnonzero(keys == key).tolist() for key in range(5)
    ]


def test_only_input_above_the_limit_needs_a_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert len(sort_keys(np.arange(100), 100)) == 1
    with pytest.raises(LimitError) as raised:
        sort_keys(np.arange(101), 100)
    assert raised.value.code == "temporary_file_failed"
