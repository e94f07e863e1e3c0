"""The fitted two-level self-organising map, and the encoding in which it measures distances."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.core.stored import declare_stored_keys
from picket.training.core.tiles import Float32Array, Int32Array
from picket.training.data.encoder import Encoder
from picket.training.data.table import Table
from picket.training.som.codebook import Codebook, Points

REFERENCE_STD, MIN_STD = 0.25, 0.01
"""A numeric feature with the reference standard deviation gets weight 1."""
STD_PRIOR_ROWS = 16
"""With n normal rows, `sqrt(STD_PRIOR_ROWS / n)` is added to each standard deviation."""
STANDARDISATION_EXPONENT = 0.75
"""0 would keep the encoder's ranges, and 1 would standardise each feature."""
CATEGORY_WEIGHT = 0.6

CHILD_SIDE = 4
"""The side length of a second-level grid, in units."""
UNLABELLED = -1
DISTANCE_EPSILON = 1e-3
"""Added to a distance before taking its logarithm."""
EMPTY_CLASS_COORDINATE = 1e3
OUTLIER_RADIUS_FACTOR = 1.25
SCORING_BATCH_SIZE = 512
"""Rows encoded at a time, so that their points stay in the CPU cache."""


@declare_stored_keys("encoder", "weights")
@dataclass(frozen=True)
class WeightedEncoder:
    """Converts rows to points: encoded, with categories one-hot, and multiplied by `weights`."""

    encoder: Encoder
    weights: Float32Array
    """(features,): the factor by which each encoded feature is multiplied."""

    def __post_init__(self) -> None:
        shape = self.encoder.offsets.shape
        if self.weights.shape != shape or self.weights.dtype != np.float32:
            raise ValueError(f"weights must be a float32 array of shape {shape}")
        if not np.all((self.weights > 0) & np.isfinite(self.weights)):
            raise ValueError("weights must be finite and positive")

    @cached_property
    def column_counts(self) -> Int32Array:
        """(features,): the number of columns of each feature in a point."""
        return np.maximum(self.encoder.category_counts, 1)

    @cached_property
    def column_offsets(self) -> NDArray[np.intp]:
        """(features,): the first column of each feature in a point."""
        return np.cumsum(self.column_counts) - self.column_counts

    @cached_property
    def column_count(self) -> int:
        return int(self.column_counts.sum())

    def encode_rows(self, values: NDArray[np.float64]) -> Points:
        """Convert raw values of shape (rows, features) to points of shape (rows, column_count)."""
        points = np.zeros((len(values), self.column_count), np.float32)
        encoded = self.encoder.encode_values(values)
        _fill_points(encoded, self.encoder.category_counts, self.weights, points)
        return points

    def decode_points(self, points: Points) -> NDArray[np.float64]:
        """Invert `encode_rows`. A category is the known one with the highest column value."""
        encoded = points[:, self.column_offsets] / self.weights
        for feature in np.flatnonzero(self.encoder.category_counts):
            offset = self.column_offsets[feature]
            known_count = max(self.column_counts[feature] - 1, 1)
            encoded[:, feature] = points[:, offset : offset + known_count].argmax(axis=1)
        return self.encoder.decode_values(encoded)


def fit_weighted_encoder(table: Table) -> WeightedEncoder:
    """Fit an encoder that weights a numeric feature more the less it varies in normal rows."""
    encoder = Encoder.from_table(table, declared_ranges=True)
    normal_values = table.values[table.labels.codes == 0] if table.labels else table.values
    stds = encoder.encode_values(normal_values).std(axis=0, dtype=np.float64)
    std_floor = max(MIN_STD, np.sqrt(STD_PRIOR_ROWS / len(normal_values)))
    weights = ((REFERENCE_STD + std_floor) / (stds + std_floor)) ** STANDARDISATION_EXPONENT
    weights[encoder.category_counts > 0] = CATEGORY_WEIGHT
    return WeightedEncoder(encoder, weights.astype(np.float32))


@declare_stored_keys(
    "side",
    "prototypes",
    "split_units",
    "labels",
    "quantisation_error",
    "topographic_error",
    "trace",
    weighted_encoder="space",
    hit_counts="hits",
    distance_threshold="reach",
)
@dataclass(frozen=True)
class SelfOrganisingMap:
    """A square grid of labelled prototypes, some of which are split into second-level grids.

    Units are indexed in row-major order: the top grid, then one grid per entry of `split_units`.
    Class 0 is the normal class. Methods take raw `values` of shape (rows, features).
    """

    weighted_encoder: WeightedEncoder
    side: int
    """The side length of the top grid, in units."""
    prototypes: Points
    split_units: Int32Array
    hit_counts: NDArray[np.int64]
    """(units, classes): the training rows for which each unit is the nearest of its grid."""
    labels: Int32Array
    """(units,): class codes. Split units and units without hits are UNLABELLED and never match."""
    quantisation_error: float
    topographic_error: float
    trace: NDArray[np.float64]
    """(steps, 4): presentation count, learning rate, neighbourhood radius and mean distance."""
    distance_threshold: float = 1.0
    """The distance to the nearest normal unit that is calibrated to the false-alarm budget."""

    def __post_init__(self) -> None:
        if self.side < 2:
            raise ValueError(f"side is {self.side}, expected at least 2")
        unit_count = self.side**2 + self.split_units.size * CHILD_SIDE**2
        for name, dtype, shape in (
            ("split_units", np.int32, (self.split_units.size,)),
            ("prototypes", np.float32, (unit_count, self.weighted_encoder.column_count)),
            ("labels", np.int32, (unit_count,)),
            ("hit_counts", np.int64, (unit_count, *self.hit_counts.shape[-1:])),
        ):
            array = getattr(self, name)
            if array.dtype != dtype or array.shape != shape:
                raise ValueError(
                    f"{name} is {array.dtype} {array.shape}, expected {dtype.__name__} {shape}"
                )
        if not np.isfinite(self.prototypes).all():
            raise ValueError("prototypes must be finite")
        if self.trace.shape[1:] != (4,):
            raise ValueError(f"trace has shape {self.trace.shape}, expected (steps, 4)")
        if not self.distance_threshold > 0:
            raise ValueError(f"distance_threshold must be positive, got {self.distance_threshold}")
        if not np.isin(self.split_units, range(self.side**2)).all():
            raise ValueError(f"split_units must be in range({self.side**2})")
        valid_labels = range(UNLABELLED, self.hit_counts.shape[1])
        if 0 not in self.labels or not np.isin(self.labels, valid_labels).all():
            raise ValueError(f"labels must be in {valid_labels} and include the normal class 0")

    @property
    def grids(self) -> list[range]:
        """The unit indices of the top grid, then of each second-level grid."""
        starts = [0, *range(self.side**2, len(self.prototypes) + 1, CHILD_SIDE**2)]
        return [range(start, end) for start, end in pairwise(starts)]

    def compute_u_matrix(self, grid: range) -> NDArray[np.float64]:
        """Return each unit's mean distance to its four grid neighbours, of shape (side, side)."""
        side = math.isqrt(len(grid))
        prototypes = self.prototypes[grid].reshape(side, side, -1)
        vertical = np.linalg.norm(np.diff(prototypes, axis=0), axis=2)
        horizontal = np.linalg.norm(np.diff(prototypes, axis=1), axis=2)
        distances = np.full((4, side, side), np.nan)
        distances[0, 1:] = distances[1, :-1] = vertical
        distances[2, :, 1:] = distances[3, :, :-1] = horizontal
        u_matrix: NDArray[np.float64] = np.nanmean(distances, axis=0)
        return u_matrix

    def compute_normalised_distances(self, values: NDArray[np.float64]) -> Float32Array:
        """Return each row's distance to the nearest normal unit divided by `distance_threshold`."""
        return self._compute_distances(values, self._codebooks[:1])[0]

    def compute_class_scores(
        self, values: NDArray[np.float64]
    ) -> tuple[Float32Array, Float32Array]:
        """Return class scores of shape (rows, classes), and `compute_normalised_distances`.

        A score is the negative logarithm of the normalised distance to the class's nearest unit.
        """
        if self.labels.max() == 0:
            # With only normal units, the other class scores higher beyond `distance_threshold`.
            distances = np.ones((len(self._codebooks), len(values)), np.float32)
            distances[0] = self.compute_normalised_distances(values)
        else:
            distances = np.stack(self._compute_distances(values, self._codebooks))
        return np.ascontiguousarray(-np.log(distances.T + DISTANCE_EPSILON)), distances[0]

    def compute_feature_distances(
        self, values: NDArray[np.float64]
    ) -> tuple[Float32Array, NDArray[np.intp]]:
        """Compare each row with its nearest normal unit.

        Returns:
            The normalised distance in each feature, of shape (rows, features), and each row's unit.
        """
        points = self.weighted_encoder.encode_rows(values)
        units = self._normal_units[self._codebooks[0].find_nearest_units(points)[0]]
        points -= self.prototypes[units]
        np.square(points, out=points)
        squares = np.add.reduceat(points, self.weighted_encoder.column_offsets, axis=1)
        return np.sqrt(squares / self.distance_threshold**2, dtype=np.float32), units

    def unlabel_outlier_units(self, values: NDArray[np.float64]) -> Self:
        """Return a copy without the labels of normal units that match the outliers `values`.

        A unit is unlabelled if the outliers within `OUTLIER_RADIUS_FACTOR` times the distance
        threshold exceed half of its normal hits. This repeats unless no normal unit would remain.
        """
        som, points = self, self.weighted_encoder.encode_rows(values)
        radius = OUTLIER_RADIUS_FACTOR * self.distance_threshold
        while True:
            units, distances = som._codebooks[0].find_nearest_units(points)
            matched_units = som._normal_units[units[distances < radius]]
            outlier_counts = np.bincount(matched_units, minlength=len(self.labels))
            is_outlier_unit = outlier_counts > self.hit_counts[:, 0] / 2
            if not 0 < is_outlier_unit.sum() < len(som._normal_units):
                return som
            som = replace(som, labels=np.where(is_outlier_unit, UNLABELLED, som.labels))

    @cached_property
    def _normal_units(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.labels == 0)

    @cached_property
    def _codebooks(self) -> list[Codebook]:
        """One per class. A class without units gets a placeholder that is far from every point."""
        placeholder = np.full_like(self.prototypes[:1], EMPTY_CLASS_COORDINATE)
        class_count = self.hit_counts.shape[1]
        by_class = (self.prototypes[self.labels == code] for code in range(class_count))
        return [Codebook(prototypes if len(prototypes) else placeholder) for prototypes in by_class]

    def _compute_distances(
        self, values: NDArray[np.float64], codebooks: list[Codebook]
    ) -> list[Float32Array]:
        """Return, for each codebook, the normalised distance of each row to its nearest unit."""
        if len(values) > SCORING_BATCH_SIZE:
            batch_results = [
                self._compute_distances(values[start : start + SCORING_BATCH_SIZE], codebooks)
                for start in range(0, len(values), SCORING_BATCH_SIZE)
            ]
            return [np.concatenate(arrays) for arrays in zip(*batch_results, strict=True)]
        points, threshold = self.weighted_encoder.encode_rows(values), self.distance_threshold
        return [codebook.find_nearest_units(points)[1] / threshold for codebook in codebooks]


@numba.njit(cache=True, nogil=True)
def _fill_points(
    encoded: Float32Array, category_counts: Int32Array, weights: Float32Array, points: Points
) -> None:
    for row in range(len(encoded)):
        offset = 0
        for feature in range(len(weights)):
            if category_counts[feature]:
                points[row, offset + int(encoded[row, feature])] = weights[feature]
                offset += category_counts[feature]
            else:
                points[row, offset] = encoded[row, feature] * weights[feature]
                offset += 1
