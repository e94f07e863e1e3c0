"""Row selection: stratified samples, splits and folds, and deduplication.

The stratified functions take `codes`, the non-negative group number of each row.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.data.table import Table

type GroupCodes = NDArray[np.integer[Any]]

MIN_ROWS_PER_GROUP = 64
"""A sample takes this many rows from every group before it favours large groups."""


def shuffle_stratified(codes: GroupCodes, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return a permutation of the row indices in which every prefix is a stratified sample.

    It takes `MIN_ROWS_PER_GROUP` rows from each group in round-robin order, then draws from each
    group in proportion to the square root of its size.
    """
    excess_ranks = _draw_group_ranks(codes, rng) - MIN_ROWS_PER_GROUP
    sampling_rates = np.where(excess_ranks < 0, 1, np.sqrt(np.bincount(codes))[codes])
    return np.argsort(excess_ranks / sampling_rates, stable=True)


def draw_stratified_sample(
    codes: GroupCodes, size: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return the first `size` indices of `shuffle_stratified`, in ascending order."""
    return np.sort(shuffle_stratified(codes, rng)[:size])


def split_stratified(
    codes: GroupCodes, holdout_fraction: float, rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the training and holdout indices. Each group keeps at least one training row."""
    holdout_counts = np.bincount(codes) * holdout_fraction // 1
    is_held_out = _draw_group_ranks(codes, rng) < holdout_counts[codes]
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def assign_stratified_folds(
    codes: GroupCodes, fold_count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Return the 0-based fold of each row. Each group is divided evenly among the folds."""
    return _draw_group_ranks(codes, rng) % fold_count


def find_distinct_rows(table: Table) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the first index of each distinct row, ascending, and its number of occurrences.

    Rows with equal values and different classes are distinct. Rows are compared by a 64-bit
    hash, which avoids copying the table.
    """
    hashes = compute_row_hashes(table.values)
    if table.labels:
        hashes += table.labels.codes.astype(np.uint64)
    _, first_indices, counts = np.unique(hashes, return_index=True, return_counts=True)
    order = np.argsort(first_indices)
    return first_indices[order], counts[order]


def compute_row_hashes(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Hash the bit patterns of each row of `values`. Stored fingerprints depend on this hash."""
    hashes = np.empty(len(values), np.uint64)
    _hash_rows(np.ascontiguousarray(values).view(np.uint64), hashes)
    return hashes


def _draw_group_ranks(codes: GroupCodes, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return each row's 0-based index in a random permutation of its own group."""
    permutation = rng.permutation(len(codes))
    order = permutation[np.argsort(codes[permutation], stable=True)]
    sorted_codes = codes[order]
    ranks = np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(sorted_codes, sorted_codes)
    return ranks


@numba.njit(cache=True, nogil=True)
def _hash_rows(bits: NDArray[np.uint64], hashes: NDArray[np.uint64]) -> None:
    multiplier, shift = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
    for row in range(bits.shape[0]):
        state = multiplier
        for feature in range(bits.shape[1]):
            # Round numbers differ only in their high bits, which multiplication alone would lose.
            state ^= bits[row, feature]
            state = (state ^ (state >> shift)) * multiplier
            state = (state ^ (state >> shift)) * multiplier
        hashes[row] = state
