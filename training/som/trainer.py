"""Online training of one SOM grid: its exemplars, Kohonen's update rule and the rate schedule.

An exemplar is a training row, and a presentation is one update with one exemplar. `fitting.py`
decides which exemplars are presented.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from picket.training.core.tiles import ColumnIndices, Float32Array, Int32Array
from picket.training.data.table import RowSelector
from picket.training.som.codebook import Codebook, Points, find_nonzero_columns
from picket.training.som.model import WeightedEncoder

BLOCK_SIZE = 1000
"""The number of consecutive exemplars that are read at a time."""
INITIAL_RATE, FINE_TUNE_RATE, FINAL_RATE = 0.5, 0.15, 0.02
FINE_TUNE_RADIUS, FINAL_RADIUS = 1.0, 0.25
"""The neighbourhood's standard deviation, in units. It starts at a quarter of the grid's side."""
MIN_NEIGHBOURHOOD_WEIGHT = 1e-3
MIN_PROTOTYPE_SCALE = 1e-6
MIN_WEIGHT_MAGNITUDE = 1e-9
"""Smaller weights are set to 0 before they decay to subnormal floats, which are slow."""


@dataclass(frozen=True)
class Exemplars:
    """A subset of a table's rows, encoded on demand so that it need not fit in memory."""

    weighted_encoder: WeightedEncoder
    values: NDArray[np.float64]
    """(rows, features): the table's raw values, which may be memory-mapped."""
    row_indices: NDArray[np.integer[Any]]
    """The rows of `values` that are exemplars, ascending."""

    def __len__(self) -> int:
        return len(self.row_indices)

    def select_rows(self, selector: RowSelector) -> Self:
        return replace(self, row_indices=self.row_indices[selector])

    def read_points(self, selector: RowSelector) -> Points:
        return self.weighted_encoder.encode_rows(self.values[self.row_indices[selector]])

    def sample_points(self, count: int, rng: np.random.Generator) -> Points:
        """Return `count` random exemplars, drawn with replacement only if there are too few."""
        return self.read_points(rng.choice(len(self), count, replace=count > len(self)))

    def iter_blocks(self) -> Iterator[slice]:
        return (slice(start, start + BLOCK_SIZE) for start in range(0, len(self), BLOCK_SIZE))

    def find_nearest_units(self, prototypes: Points) -> tuple[Int32Array, Float32Array]:
        """Return the index of each exemplar's nearest prototype, and the distance to it."""
        codebook = Codebook(prototypes)
        units, distances = np.empty(len(self), np.int32), np.empty(len(self), np.float32)
        for block in self.iter_blocks():
            units[block], distances[block] = codebook.find_nearest_units(self.read_points(block))
        return units, distances

    def compute_centroids(self, prototypes: Points) -> Points:
        """Return the mean of each prototype's nearest exemplars. Keep a prototype with none."""
        codebook = Codebook(prototypes)
        sums, hit_counts = np.zeros(prototypes.shape), np.zeros((len(prototypes), 1))
        for block in self.iter_blocks():
            points = self.read_points(block)
            units, _ = codebook.find_nearest_units(points)
            entries = np.ones(len(points)), units, np.arange(len(points) + 1)
            membership = csc_array(entries, shape=(len(prototypes), len(points)))
            sums += membership @ points
            hit_counts[:, 0] += membership.sum(axis=1)
        return np.where(hit_counts > 0, sums / hit_counts.clip(1), prototypes).astype(np.float32)


class KohonenGrid:
    """The mutable prototypes of a square grid of `side * side` units."""

    def __init__(self, side: int, prototypes: Points) -> None:
        self.side = side
        self.presentation_count = 0
        self._weights = np.array(prototypes.T, order="C")
        self._axis_distances = np.abs(np.subtract.outer(np.arange(side), np.arange(side)))

    @property
    def prototypes(self) -> Points:
        """A copy of the prototypes, of shape (units, columns)."""
        return np.array(self._weights.T, order="C")

    def present_exemplars(self, points: Points, rate: float, radius: float) -> Float32Array:
        """Apply Kohonen's rule to each point in turn, with a Gaussian neighbourhood of `radius`.

        Returns:
            Each point's distance to its best-matching unit, before its update.
        """
        neighbourhood = np.exp(-0.5 * np.square(self._axis_distances / radius))
        neighbourhood[neighbourhood < MIN_NEIGHBOURHOOD_WEIGHT] = 0
        axis_rates = (np.sqrt(rate) * neighbourhood).astype(np.float32)
        distances = np.empty(len(points), np.float32)
        _update_prototypes(points, self._weights, axis_rates, distances)
        self.presentation_count += len(points)
        return distances


class SomTrainer:
    """Trains a grid, initialised with random exemplars, and records the training statistics.

    Attributes:
        presentation_counts: How often each exemplar has been presented.
        trace: For each batch, the total presentation count, rate, radius and mean distance.
    """

    def __init__(self, exemplars: Exemplars, side: int, rng: np.random.Generator) -> None:
        self.exemplars = exemplars
        self.rng = rng
        self.unit_count = side * side
        self.grid = KohonenGrid(side, exemplars.sample_points(self.unit_count, rng))
        self.presentation_counts = np.zeros(len(exemplars), np.int32)
        self.trace: list[tuple[int, float, float, float]] = []
        self._initial_radius = max(side / 4, FINE_TUNE_RADIUS)

    def train_batch(self, indices: NDArray[np.intp], temperature: float) -> Float32Array:
        """Present the exemplars at `indices`, and return their distances to their nearest units.

        The learning rate and the radius are piecewise linear in `temperature`, which is 1 at the
        start of training, 0 at the start of fine-tuning and -1 at the end.
        """
        rate = _interpolate_schedule(temperature, INITIAL_RATE, FINE_TUNE_RATE, FINAL_RATE)
        radius = _interpolate_schedule(
            temperature, self._initial_radius, FINE_TUNE_RADIUS, FINAL_RADIUS
        )
        distances = self.grid.present_exemplars(self.exemplars.read_points(indices), rate, radius)
        np.add.at(self.presentation_counts, indices, np.int32(1))
        self.trace.append((self.grid.presentation_count, rate, radius, float(distances.mean())))
        return distances


def _interpolate_schedule(
    temperature: float, initial: float, fine_tune: float, final: float
) -> float:
    return fine_tune + temperature * (initial - fine_tune if temperature > 0 else fine_tune - final)


@numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _update_prototypes(
    points: Points, weights: Float32Array, axis_rates: Float32Array, distances: Float32Array
) -> None:
    """Apply `prototype += rate * (point - prototype)`, writing only the point's non-zero columns.

    A prototype is represented as `scale * weights`, so that `prototype *= 1 - rate` updates one
    number. `weights` has shape (columns, units) and `axis_rates` has shape (side, side).
    """
    side, unit_count = len(axis_rates), weights.shape[1]
    columns = np.empty(points.shape[1] + 1, np.uint32)
    buffers = np.empty((5, unit_count), np.float32)
    scales, squared_norms, dot_products = buffers[0], buffers[1], buffers[2]
    squared_distances, rates = buffers[3], buffers[4]
    for unit in range(unit_count):
        scales[unit] = 1
    _apply_scales(weights, scales, squared_norms)
    for row in range(len(points)):
        point = points[row]
        nonzero_count, point_norm = find_nonzero_columns(point, columns)
        _compute_dot_products(point, columns, nonzero_count, weights, dot_products)
        for unit in range(unit_count):
            dot_products[unit] *= scales[unit]
            cross_term = np.float32(2) * dot_products[unit]
            squared_distances[unit] = squared_norms[unit] + point_norm - cross_term
        best_unit = _find_min_index(squared_distances)
        distances[row] = np.sqrt(max(squared_distances[best_unit], np.float32(0)))

        # A Gaussian neighbourhood is separable: the product of one Gaussian per axis.
        row_rates, column_rates = axis_rates[best_unit // side], axis_rates[best_unit % side]
        for grid_row in range(side):
            for grid_column in range(side):
                unit_rate = row_rates[grid_row] * column_rates[grid_column]
                rates[grid_row * side + grid_column] = unit_rate
        underflow_count = 0
        for unit in range(unit_count):
            rate, decay = rates[unit], np.float32(1) - rates[unit]
            squared_norms[unit] = (
                decay * (decay * squared_norms[unit] + np.float32(2) * rate * dot_products[unit])
                + rate**2 * point_norm
            )
            scales[unit] *= decay
            rates[unit] = rate / scales[unit]
            underflow_count += 1 if scales[unit] < MIN_PROTOTYPE_SCALE else 0
        for index in range(nonzero_count):
            column = columns[index]
            value = point[column]
            for unit in range(unit_count):
                weights[column, unit] += value * rates[unit]
        if underflow_count:
            _apply_scales(weights, scales, squared_norms)
    _apply_scales(weights, scales, squared_norms)


@numba.njit(cache=True, nogil=True)
def _apply_scales(weights: Float32Array, scales: Float32Array, squared_norms: Float32Array) -> None:
    """Multiply `weights` by `scales`, reset `scales` to 1 and recompute `squared_norms`."""
    for unit in range(len(squared_norms)):
        squared_norms[unit] = 0
    for column in range(len(weights)):
        for unit in range(len(squared_norms)):
            weight = weights[column, unit] * scales[unit]
            weight = weight if abs(weight) > np.float32(MIN_WEIGHT_MAGNITUDE) else np.float32(0)
            weights[column, unit] = weight
            squared_norms[unit] += weight * weight
    for unit in range(len(squared_norms)):
        scales[unit] = 1


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def _compute_dot_products(
    point: Float32Array,
    columns: ColumnIndices,
    nonzero_count: int,
    weights: Float32Array,
    output: Float32Array,
) -> None:
    """Fill `output` with `point @ weights`, reading only the point's non-zero `columns`."""
    for unit in range(len(output)):
        output[unit] = 0
    # Unrolled four times, which reduces the loads and stores of `output` to a quarter.
    for index in range(0, nonzero_count - 3, 4):
        column_0, column_1 = columns[index], columns[index + 1]
        column_2, column_3 = columns[index + 2], columns[index + 3]
        values = point[column_0], point[column_1], point[column_2], point[column_3]
        for unit in range(len(output)):
            output[unit] += (
                values[0] * weights[column_0, unit]
                + values[1] * weights[column_1, unit]
                + values[2] * weights[column_2, unit]
                + values[3] * weights[column_3, unit]
            )
    for index in range(nonzero_count - nonzero_count % 4, nonzero_count):
        column = columns[index]
        value = point[column]
        for unit in range(len(output)):
            output[unit] += value * weights[column, unit]


@numba.njit(cache=True, nogil=True)
def _find_min_index(values: Float32Array) -> int:
    """A vectorisable `argmin`: positive floats have the same order as their bit patterns."""
    bits = values.view(np.int32)
    min_key = np.int64(2**63 - 1)
    for index in range(len(bits)):
        min_key = min(min_key, (np.int64(bits[index]) << 32) | index)
    return int(min_key & 0xFFFFFFFF)
