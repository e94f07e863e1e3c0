"""Nearest-neighbour search: finds each point's best-matching unit among a map's prototypes."""

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.core.tiles import (
    COLUMN_BATCH_SIZE,
    ROW_BATCH_SIZE,
    TILE_SIZE,
    ColumnIndices,
    Float32Array,
    Int32Array,
    SparseRows,
    allocate_aligned_array,
    allocate_sparse_rows,
    build_tiles,
)

Points = NDArray[np.float32]
"""`WeightedEncoder` output: (rows, columns), C order. Most entries are 0, which the loops skip."""

_MAX_INT32 = 2**31 - 1


class Codebook:
    """A set of prototypes, tiled for Euclidean nearest-neighbour search."""

    def __init__(self, prototypes: Points) -> None:
        self._tiles = build_tiles(prototypes)
        self._squared_norms = np.square(prototypes, dtype=np.float64).sum(axis=1)
        # Infinite norms keep the padding of the last tile from matching.
        self._norm_tiles = build_tiles(self._squared_norms[:, None].astype(np.float32), np.inf)

    def find_nearest_units(self, points: Points) -> tuple[Int32Array, Float32Array]:
        """Return the index of each point's nearest prototype, and the distance to it."""
        units = np.zeros(len(points), np.int32)
        distances = np.empty(len(points), np.float32)
        _search_tiles(points, self._tiles, self._norm_tiles, self._squared_norms, units, distances)
        return units, distances


@numba.njit(cache=True, nogil=True)
def find_nonzero_columns(point: Float32Array, columns: ColumnIndices) -> tuple[int, np.float32]:
    """Write the point's non-zero columns to `columns`. Return their count and its squared norm."""
    count = 0
    for column in range(len(point)):
        columns[np.uint32(count)] = column
        count += 1 if point[column] else 0
    squared_norm = np.float32(0)
    for index in range(count):
        squared_norm += point[columns[index]] * point[columns[index]]
    return count, squared_norm


@numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _search_tiles(
    points: Points,
    tiles: Float32Array,
    norm_tiles: Float32Array,
    squared_norms: NDArray[np.float64],
    units: Int32Array,
    distances: Float32Array,
) -> None:
    """Fill `units` and `distances`, using |p - u|^2 = |p|^2 + |u|^2 - 2 p.u."""
    batch = allocate_sparse_rows(len(points), points.shape[1])
    buffer = allocate_aligned_array(TILE_SIZE)
    columns, values, counts, point_norms = batch
    best_keys = np.empty(len(counts), np.int32)
    for start in range(0, len(points), ROW_BATCH_SIZE):
        row_count = min(ROW_BATCH_SIZE, len(points) - start)
        for row in range(row_count):
            counts[row], point_norms[row] = find_nonzero_columns(points[start + row], columns[row])
            for index in range(counts[row] + COLUMN_BATCH_SIZE):
                is_padding = index >= counts[row]
                values[row, index] = 0 if is_padding else points[start + row, columns[row, index]]
            best_keys[row] = _MAX_INT32
        for tile_index in range(len(tiles)):
            for row in range(row_count):
                key = _search_tile(batch, row, tiles, norm_tiles, tile_index, buffer)
                if key < best_keys[row]:
                    best_keys[row] = key
                    units[start + row] = tile_index * TILE_SIZE + (key & (TILE_SIZE - 1))
        # Recompute the distance in float64: float32 cancellation makes short distances inaccurate.
        for row in range(row_count):
            unit = np.uint32(units[start + row])
            squared_distance = squared_norms[unit]
            for index in range(counts[row]):
                value = np.float64(values[row, index])
                weight = tiles[unit // TILE_SIZE, columns[row, index], unit % TILE_SIZE]
                squared_distance += value * (value - 2 * weight)
            distances[start + row] = np.sqrt(max(squared_distance, 0.0))


@numba.njit(inline="always")
def _search_tile(
    batch: SparseRows,
    row: int,
    tiles: Float32Array,
    norm_tiles: Float32Array,
    tile_index: int,
    squared_distances: Float32Array,
) -> np.int32:
    """Return the sort key of the unit of one tile that is nearest to one row of `batch`.

    A key is the bit pattern of a squared distance, with the unit's index in its low bits. Positive
    floats have the same order as their bit patterns, so `argmin` becomes a vectorisable `min`.
    """
    columns, values, counts, point_norms = batch
    point_norm = point_norms[row]
    for unit in range(TILE_SIZE):
        squared_distances[unit] = point_norm + norm_tiles[tile_index, 0, unit]
    for offset in range(0, counts[row], COLUMN_BATCH_SIZE):
        column_0, value_0 = columns[row, offset], values[row, offset]
        column_1, value_1 = columns[row, offset + 1], values[row, offset + 1]
        column_2, value_2 = columns[row, offset + 2], values[row, offset + 2]
        column_3, value_3 = columns[row, offset + 3], values[row, offset + 3]
        for unit in range(TILE_SIZE):
            squared_distances[unit] -= np.float32(2) * (
                value_0 * tiles[tile_index, column_0, unit]
                + value_1 * tiles[tile_index, column_1, unit]
                + value_2 * tiles[tile_index, column_2, unit]
                + value_3 * tiles[tile_index, column_3, unit]
            )
    min_key = np.int32(_MAX_INT32)
    for unit in range(TILE_SIZE):
        bits = np.float32(squared_distances[unit]).view(np.int32)
        min_key = min(min_key, np.int32(bits & -TILE_SIZE | unit))
    return min_key
