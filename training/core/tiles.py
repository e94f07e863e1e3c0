"""The memory layout in which compiled loops compare sparse rows with many dense vectors.

A tile holds `TILE_SIZE` vectors, transposed to shape (columns, TILE_SIZE). A tile stays in the L1
cache while a batch of rows is compared with it, and the innermost loops, which run over its
vectors, compile to SIMD instructions.
"""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

TILE_SIZE = 128
ROW_BATCH_SIZE = 64
COLUMN_BATCH_SIZE = 4
"""The unroll factor of the loops over columns. Sparse rows are padded to a multiple of it."""
_CACHE_LINE_BYTES = 64
_FLOAT32_BYTES = 4

Float32Array = NDArray[np.float32]
Int32Array = NDArray[np.int32]
ColumnIndices = NDArray[np.uint32]
"""Unsigned, so that numba emits no check for negative indices."""
SparseRows = tuple[ColumnIndices, Float32Array, Int32Array, Float32Array]
"""For each row of a batch: its non-zero columns, their values, their count and the row's norm."""


def build_tiles(vectors: Float32Array, padding: float = 0.0) -> Float32Array:
    """Convert (vectors, columns) to (tiles, columns, TILE_SIZE). `padding` fills the last tile."""
    tile_count, column_count = -(-len(vectors) // TILE_SIZE), vectors.shape[1]
    padded = np.full((tile_count * TILE_SIZE, column_count), padding, np.float32)
    padded[: len(vectors)] = vectors
    buffer: Float32Array = allocate_aligned_array(padded.size)
    tiles = buffer.reshape(tile_count, column_count, TILE_SIZE)
    tiles[:] = padded.reshape(tile_count, TILE_SIZE, column_count).transpose(0, 2, 1)
    return tiles


@register_jitable
def allocate_aligned_array(size: int) -> Float32Array:
    """Return an uninitialised array that starts on a cache line, so no SIMD load spans two."""
    buffer = np.empty(size + _CACHE_LINE_BYTES // _FLOAT32_BYTES, np.float32)
    offset = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // _FLOAT32_BYTES
    return buffer[offset : offset + size]


@register_jitable
def allocate_sparse_rows(row_count: int, max_nonzero_count: int) -> SparseRows:
    """Return the buffers for one batch out of `row_count` rows."""
    shape = min(row_count, ROW_BATCH_SIZE), max_nonzero_count + COLUMN_BATCH_SIZE
    return (
        np.zeros(shape, np.uint32),
        np.empty(shape, np.float32),
        np.empty(shape[0], np.int32),
        np.empty(shape[0], np.float32),
    )
