"""Clusters unlabelled rows with a coarse SOM, and marks rows in sparse regions as outliers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage

from picket.training.data.encoder import ENCODED_MISSING, Encoder
from picket.training.data.table import Table
from picket.training.som.codebook import Points
from picket.training.som.fitting import train_grid
from picket.training.som.model import WeightedEncoder
from picket.training.som.trainer import Exemplars

GRID_SIDE = 16
MAX_CLUSTERS = 12
RANGE_SAMPLE_SIZE = 50_000
RATE_WEIGHT, CATEGORY_WEIGHT = 0.5, 0.4
"""Distance weights of rate features and categorical features. Count features have weight 1, so
that high-volume attacks lie further from normal traffic than rare services do."""
MIN_NEIGHBOUR_FRACTION = 0.04
"""A row is an outlier if a smaller fraction of all rows lies within the neighbour radius."""
NEIGHBOUR_RADIUS_FRACTION, MIN_NEIGHBOUR_RADIUS = 0.28, 1.35
"""The neighbour radius, as a fraction of the diagonal of the points' bounding box."""


@dataclass(frozen=True)
class ClusteringResult:
    """Each array has one entry per row."""

    cluster_ids: NDArray[np.intp]
    """Numbered from 1, in descending order of cluster size."""
    is_outlier: NDArray[np.bool_]


@dataclass(frozen=True)
class LinearWeightedEncoder(WeightedEncoder):
    """Min-max scales numeric features without the logarithm, which would compress floods."""

    minimums: NDArray[np.float64]
    ranges: NDArray[np.float64]

    def encode_rows(self, values: NDArray[np.float64]) -> Points:
        points = super().encode_rows(values)
        is_numeric = self.encoder.category_counts == 0
        scaled = ((values - self.minimums) / self.ranges).clip(0, 1)
        weighted = np.nan_to_num(scaled, nan=ENCODED_MISSING) * self.weights
        points[:, self.column_offsets[is_numeric]] = weighted[:, is_numeric]
        return points


def cluster_rows(table: Table, seed: int) -> ClusteringResult:
    """Assign each row to one of at most `MAX_CLUSTERS` clusters, and find the outliers."""
    rng = np.random.default_rng(seed)
    sample = table.take_rows(np.sort(rng.permutation(len(table))[:RANGE_SAMPLE_SIZE]))
    encoder, diagonal = _fit_linear_encoder(sample)
    exemplars = Exemplars(encoder, table.values, np.arange(len(table)))
    prototypes = train_grid(exemplars, GRID_SIDE, "random", rng).grid.prototypes
    matched_units, row_units, hit_counts = np.unique(
        exemplars.find_nearest_units(prototypes)[0], return_inverse=True, return_counts=True
    )
    prototypes = prototypes[matched_units]
    radius = max(NEIGHBOUR_RADIUS_FRACTION * diagonal, MIN_NEIGHBOUR_RADIUS)
    neighbour_counts = [
        _is_within_radius(exemplars.read_points(block), prototypes, radius) @ hit_counts
        for block in exemplars.iter_blocks()
    ]
    cluster_ids = _cluster_prototypes(prototypes, hit_counts)[row_units]
    is_outlier = np.concatenate(neighbour_counts) < MIN_NEIGHBOUR_FRACTION * len(table)
    # A flood's first rows have low counts, so they are not outliers by themselves. Marking their
    # whole cluster prevents the model from learning the flood as normal.
    is_outlier_cluster = 2 * np.bincount(cluster_ids, is_outlier) > np.bincount(cluster_ids)
    return ClusteringResult(cluster_ids, is_outlier | is_outlier_cluster[cluster_ids])


def _fit_linear_encoder(sample: Table) -> tuple[LinearWeightedEncoder, float]:
    """Return the encoder, and the length of the diagonal of its points' bounding box."""
    encoder = Encoder.from_table(sample)
    values = np.where(np.isfinite(sample.values), sample.values, 0)
    minimums, ranges = values.min(axis=0), np.ptp(values, axis=0)
    is_category, is_rate = encoder.category_counts > 0, np.abs(values).max(axis=0) <= 1
    weights = np.select([is_category, is_rate], [CATEGORY_WEIGHT, RATE_WEIGHT], 1).astype("float32")
    diagonal = float(np.linalg.norm(weights[ranges > 0]))
    nonzero_ranges = np.where(ranges > 0, ranges, 1)
    return LinearWeightedEncoder(encoder, weights, minimums, nonzero_ranges), diagonal


def _is_within_radius(points: Points, prototypes: Points, radius: float) -> NDArray[np.bool_]:
    """Return a mask of shape (points, prototypes)."""
    norm_sums = np.square(points).sum(axis=1, keepdims=True) + np.square(prototypes).sum(axis=1)
    mask: NDArray[np.bool_] = norm_sums - 2 * points @ prototypes.T < radius**2
    return mask


def _cluster_prototypes(prototypes: Points, hit_counts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return each prototype's Ward cluster, numbered from 1 in descending order of hits."""
    if len(prototypes) == 1:
        return np.ones(1, np.intp)
    clusters = fcluster(linkage(prototypes, "ward"), MAX_CLUSTERS, "maxclust") - 1
    size_ranks = np.argsort(np.argsort(-np.bincount(clusters, hit_counts), stable=True))
    cluster_ids: NDArray[np.intp] = size_ranks[clusters] + 1
    return cluster_ids
