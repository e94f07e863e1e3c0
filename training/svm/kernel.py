"""The Laplacian kernel, the SVMs that share one, and the compiled loops that evaluate it.

For non-negative numbers, |a - b| = a + b - 2 min(a, b). The L1 distance of two rows is therefore
the sum of their norms minus twice their element-wise minima, and the loops can skip every column
in which the input row is zero. Rows are processed independently, so a row's result does not
depend on its batch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.core.stored import declare_stored_keys
from picket.training.core.tiles import (
    COLUMN_BATCH_SIZE,
    ROW_BATCH_SIZE,
    TILE_SIZE,
    Float32Array,
    Int32Array,
    SparseRows,
    allocate_aligned_array,
    allocate_sparse_rows,
    build_tiles,
)

# The columns of `TiledVectors.layout` and `TiledVectors.scaling`.
_FEATURE_INDEX, _FIRST_COLUMN, _CATEGORY_COUNT = range(3)
_WEIGHT, _MINIMUM = range(2)
# A tile's columns: half of each vector's L1 norm, zeros for unknown categories, then the features.
_NORM_COLUMN, _ZERO_COLUMN, _FIRST_FEATURE_COLUMN = range(3)

_compile_loop = numba.njit(
    cache=True, nogil=True, fastmath={"reassoc", "contract", "nnan", "nsz"}, error_model="numpy"
)


class TiledVectors(NamedTuple):
    """Encoded rows in the layout that the compiled loops read.

    A numeric feature has one column, `weight * (value - minimum)`. A categorical feature is
    one-hot, with `weight` in place of 1. The weights make the L1 distance over these columns twice
    the kernel's distance.
    """

    layout: Int32Array
    """(kernel features, 3): feature index, first column and category count (0 if numeric)."""
    scaling: Float32Array
    """(kernel features, 2): weight and minimum."""
    tiles: Float32Array


@declare_stored_keys("scales", "is_category", feature_indices="features")
@dataclass(frozen=True)
class LaplacianKernel:
    """K(a, b) = exp(-sum(scales * |a - b|)), where two different categories are 1 apart.

    Each array has one entry per feature that the kernel uses.
    """

    feature_indices: Int32Array
    scales: Float32Array
    is_category: NDArray[np.bool_]

    def __post_init__(self) -> None:
        shape = (self.feature_indices.size,)
        if not self.feature_indices.shape == self.scales.shape == self.is_category.shape == shape:
            raise ValueError(f"feature_indices, scales and is_category must have shape {shape}")
        if self.feature_indices.dtype != np.int32:
            raise ValueError(f"feature_indices is {self.feature_indices.dtype}, expected int32")
        if not (np.isfinite(self.scales).all() and (self.scales >= 0).all()):
            raise ValueError("scales must be finite and non-negative")

    def tile_vectors(self, encoded: Float32Array) -> TiledVectors:
        """Convert encoded rows of shape (rows, all features) for the compiled loops."""
        indices = self.feature_indices
        selected = encoded[:, indices] if len(encoded) else np.zeros((1, len(indices)))
        category_counts = np.where(self.is_category, selected.max(axis=0) + 1, 0).astype(np.int32)
        widths = np.maximum(category_counts, 1)
        first_columns = _FIRST_FEATURE_COLUMN + np.cumsum(widths) - widths
        layout = np.column_stack([indices, first_columns, category_counts]).astype(np.int32)
        weights = self.scales * np.where(self.is_category, 1, 2)
        scaling = np.column_stack([weights, selected.min(axis=0)]).astype(np.float32)
        expanded = _expand_rows(encoded, layout, scaling, _FIRST_FEATURE_COLUMN + int(widths.sum()))
        return TiledVectors(layout, scaling, build_tiles(expanded))

    def compute_matrix(self, encoded: Float32Array) -> NDArray[np.float64]:
        """Return the Gram matrix of the encoded rows, of shape (rows, rows)."""
        matrix = np.empty((len(encoded), len(encoded)))
        _fill_matrix(encoded, *self.tile_vectors(encoded), matrix)
        return matrix


@declare_stored_keys("kernel", "coefficients", class_codes="classes", support_vectors="vectors")
@dataclass(frozen=True)
class SharedKernelSvms:
    """Binary SVMs with one kernel, which is evaluated once for a support vector that they share."""

    kernel: LaplacianKernel
    class_codes: Int32Array
    """(SVMs,): the positive class of each SVM."""
    support_vectors: Float32Array
    """(vectors, all features): encoded training rows."""
    coefficients: Float32Array
    """(vectors, SVMs): dual coefficients, 0 where an SVM does not use a vector."""

    def __post_init__(self) -> None:
        vectors, coefficients = self.support_vectors, self.coefficients
        if vectors.ndim != 2:
            raise ValueError(f"support_vectors has {vectors.ndim} dimensions, expected 2")
        if self.class_codes.ndim != 1 or self.class_codes.dtype != np.int32:
            raise ValueError("class_codes must be a one-dimensional int32 array")
        if coefficients.shape != (shape := (len(vectors), len(self.class_codes))):
            raise ValueError(f"coefficients has shape {coefficients.shape}, expected {shape}")
        if vectors.dtype != np.float32 or coefficients.dtype != np.float32:
            raise ValueError("support_vectors and coefficients must be float32")
        if not (np.isfinite(vectors).all() and np.isfinite(coefficients).all()):
            raise ValueError("support_vectors and coefficients must be finite")
        if not all(0 <= index < vectors.shape[1] for index in self.kernel.feature_indices):
            raise ValueError(f"kernel.feature_indices must be in range({vectors.shape[1]})")

    def add_decisions(self, encoded: Float32Array, decisions: NDArray[np.float64]) -> None:
        """Add each SVM's decision value, without its intercept, to its column of `decisions`.

        `encoded` has shape (rows, all features) and `decisions` has shape (rows, all classes).
        """
        _add_decisions(encoded, *self._tiled_arrays, self.class_codes, decisions)

    def compute_contributions(self, encoded: Float32Array, class_code: int) -> Float32Array:
        """Return each feature's contribution to one SVM's decision, of shape (rows, all features).

        A contribution is the first-order decrease of the decision value if the feature's distance
        to every support vector were replaced by its mean over the support vectors.
        """
        arrays = self._tiled_arrays_by_class[class_code]
        contributions: Float32Array = _compute_contributions(encoded, *arrays)
        return contributions

    @cached_property
    def _tiled_arrays(self) -> tuple[Int32Array, Float32Array, Float32Array, Float32Array]:
        return *self.kernel.tile_vectors(self.support_vectors), build_tiles(self.coefficients)

    @cached_property
    def _tiled_arrays_by_class(
        self,
    ) -> dict[int, tuple[Int32Array, Float32Array, Float32Array, Float32Array]]:
        """Like `_tiled_arrays`, but with only the support vectors of one class's SVM."""
        arrays = {}
        for code, coefficients in zip(self.class_codes, self.coefficients.T, strict=True):
            is_used = coefficients != 0
            vectors = self.kernel.tile_vectors(self.support_vectors[is_used])
            arrays[int(code)] = *vectors, build_tiles(coefficients[is_used, None])
        return arrays


@numba.njit(inline="always")
def _compute_negative_exp(distance: Any) -> Any:
    """Return exp(-distance) within 2e-7. Unlike `np.exp`, this Taylor series vectorises."""
    exponent = min(distance, np.float32(60.0)) * np.float32(1.4426950408889634)  # log2(e)
    rounded = np.floor(exponent + np.float32(0.5))
    remainder = (rounded - exponent) * np.float32(0.6931471805599453)  # ln(2)
    series = np.float32(1 / 120) + remainder * np.float32(1 / 720)
    series = np.float32(1 / 24) + remainder * series
    series = np.float32(1 / 6) + remainder * series
    series = np.float32(1 / 2) + remainder * series
    series = np.float32(1) + remainder * (np.float32(1) + remainder * series)
    # Builds 2 ** -rounded from its IEEE 754 exponent bits.
    return series * np.int32((127 - np.int32(rounded)) << 23).view(np.float32)


@numba.njit(inline="always")
def _expand_feature(
    encoded: Float32Array, row: int, layout: Int32Array, scaling: Float32Array, index: int
) -> Any:
    """Return the tile column and the weighted value of kernel feature `index` in one row."""
    value, first_column = encoded[row, layout[index, _FEATURE_INDEX]], layout[index, _FIRST_COLUMN]
    if layout[index, _CATEGORY_COUNT]:
        is_known = 0 <= value < layout[index, _CATEGORY_COUNT]
        column = first_column + np.int32(value) if is_known else _ZERO_COLUMN
        return np.uint32(column), scaling[index, _WEIGHT]
    return np.uint32(first_column), (value - scaling[index, _MINIMUM]) * scaling[index, _WEIGHT]


@numba.njit(inline="always")
def _load_batch(
    encoded: Float32Array, start: int, layout: Int32Array, scaling: Float32Array, batch: SparseRows
) -> int:
    """Fill `batch` with the positive columns of the rows from `start`. Return its row count."""
    columns, values, counts, half_norms = batch
    row_count = min(ROW_BATCH_SIZE, len(encoded) - start)
    for row in range(row_count):
        count, norm = np.uint32(0), np.float32(0)
        for index in range(len(layout)):
            column, value = _expand_feature(encoded, start + row, layout, scaling, index)
            columns[row, count], values[row, count] = column, value
            count += np.uint32(value > 0)
            norm += abs(value)
        for padding_index in range(COLUMN_BATCH_SIZE):
            values[row, count + np.uint32(padding_index)] = 0
        counts[row], half_norms[row] = count, norm / 2
    return row_count


@numba.njit(inline="always")
def _evaluate_kernel(batch: SparseRows, row: int, tile: Float32Array, output: Float32Array) -> None:
    """Fill `output` with the kernel values of one row of `batch` and each vector of `tile`."""
    columns, values, counts, half_norms = batch
    half_norm = half_norms[row]
    for vector in range(TILE_SIZE):
        output[vector] = half_norm + tile[_NORM_COLUMN, vector]
    for offset in range(0, counts[row], COLUMN_BATCH_SIZE):
        column_0, value_0 = columns[row, offset], values[row, offset]
        column_1, value_1 = columns[row, offset + 1], values[row, offset + 1]
        column_2, value_2 = columns[row, offset + 2], values[row, offset + 2]
        column_3, value_3 = columns[row, offset + 3], values[row, offset + 3]
        for vector in range(TILE_SIZE):
            output[vector] -= (
                min(value_0, tile[column_0, vector])
                + min(value_1, tile[column_1, vector])
                + min(value_2, tile[column_2, vector])
                + min(value_3, tile[column_3, vector])
            )
    for vector in range(TILE_SIZE):
        output[vector] = _compute_negative_exp(output[vector])


@_compile_loop
def _expand_rows(
    encoded: Float32Array, layout: Int32Array, scaling: Float32Array, column_count: int
) -> Float32Array:
    """Convert (rows, all features) to (rows, column_count), as `TiledVectors` describes."""
    expanded = np.zeros((len(encoded), column_count), np.float32)
    for row in range(len(encoded)):
        for index in range(len(layout)):
            column, value = _expand_feature(encoded, row, layout, scaling, index)
            expanded[row, column] = value
            expanded[row, _NORM_COLUMN] += value / 2
    return expanded


@_compile_loop
def _fill_matrix(
    encoded: Float32Array,
    layout: Int32Array,
    scaling: Float32Array,
    tiles: Float32Array,
    matrix: NDArray[np.float64],
) -> None:
    batch = allocate_sparse_rows(len(encoded), len(layout))
    kernel_values = allocate_aligned_array(TILE_SIZE)
    for start in range(0, len(encoded), ROW_BATCH_SIZE):
        row_count = _load_batch(encoded, start, layout, scaling, batch)
        for tile_index in range(len(tiles)):
            tile = tiles[tile_index]
            for row in range(row_count):
                _evaluate_kernel(batch, row, tile, kernel_values)
                output = matrix[start + row, tile_index * TILE_SIZE : (tile_index + 1) * TILE_SIZE]
                for vector in range(len(output)):
                    output[vector] = kernel_values[vector]


@_compile_loop
def _add_decisions(
    encoded: Float32Array,
    layout: Int32Array,
    scaling: Float32Array,
    tiles: Float32Array,
    coefficients: Float32Array,
    class_codes: Int32Array,
    decisions: NDArray[np.float64],
) -> None:
    batch = allocate_sparse_rows(len(encoded), len(layout))
    kernel_values = allocate_aligned_array(TILE_SIZE)
    for start in range(0, len(encoded), ROW_BATCH_SIZE):
        row_count = _load_batch(encoded, start, layout, scaling, batch)
        for tile_index in range(len(tiles)):
            tile = tiles[tile_index]
            for row in range(row_count):
                _evaluate_kernel(batch, row, tile, kernel_values)
                for svm_index in range(len(class_codes)):
                    total = np.float32(0)
                    for vector in range(TILE_SIZE):
                        total += coefficients[tile_index, svm_index, vector] * kernel_values[vector]
                    decisions[start + row, class_codes[svm_index]] += total


@_compile_loop
def _compute_contributions(
    encoded: Float32Array,
    layout: Int32Array,
    scaling: Float32Array,
    tiles: Float32Array,
    coefficients: Float32Array,
) -> Float32Array:
    """Compute -sum(coefficient * kernel * (distance - mean distance)) for each row and feature.

    The sum runs over the support vectors, and the mean is weighted by |coefficient|.
    """
    contributions = np.zeros(encoded.shape, np.float32)
    mean_distances = np.zeros(encoded.shape, np.float32)
    decisions = np.zeros(len(encoded), np.float32)
    batch = allocate_sparse_rows(len(encoded), len(layout))
    terms, weights = allocate_aligned_array(TILE_SIZE), allocate_aligned_array(TILE_SIZE)
    total_weight = max(np.abs(coefficients).sum(), np.float32(1e-9))
    for start in range(0, len(encoded), ROW_BATCH_SIZE):
        row_count = _load_batch(encoded, start, layout, scaling, batch)
        for tile_index in range(len(tiles)):
            tile = tiles[tile_index]
            for vector in range(TILE_SIZE):
                weights[vector] = abs(coefficients[tile_index, 0, vector]) / total_weight
            for row in range(start, start + row_count):
                _evaluate_kernel(batch, row - start, tile, terms)
                decision = np.float32(0)
                for vector in range(TILE_SIZE):
                    terms[vector] *= coefficients[tile_index, 0, vector]
                    decision += terms[vector]
                decisions[row] += decision
                for index in range(len(layout)):
                    column, value = _expand_feature(encoded, row, layout, scaling, index)
                    term_sum, distance_sum = np.float32(0), np.float32(0)
                    for vector in range(TILE_SIZE):
                        distance = abs(value - tile[column, vector])
                        term_sum += terms[vector] * distance
                        distance_sum += weights[vector] * distance
                    # A numeric column holds twice the scaled value.
                    factor = np.float32(1 if layout[index, _CATEGORY_COUNT] else 0.5)
                    contributions[row, layout[index, _FEATURE_INDEX]] -= factor * term_sum
                    mean_distances[row, layout[index, _FEATURE_INDEX]] += factor * distance_sum
    for row in range(len(encoded)):
        for feature in range(encoded.shape[1]):
            contributions[row, feature] += decisions[row] * mean_distances[row, feature]
    return contributions
