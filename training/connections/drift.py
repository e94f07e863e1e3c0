"""Drift detection: compares feature histograms of recent traffic and of the training data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from picket.training.core.stored import declare_stored_keys
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Table

MAX_REFERENCE_ROWS = 20_000
DECILES = np.linspace(0, 1, 11)
DRIFT_THRESHOLD = 0.2
"""A feature has drifted if its distance exceeds this value plus the sampling error."""


@dataclass(frozen=True)
class FeatureDrift:
    """The drift of one feature. The field names are documented JSON fields."""

    feature: str
    distance: float
    """The total variation distance between the recent and the training histogram, 0 to 1."""
    drifted: bool
    grown: str
    """The bin whose frequency increased most. The two shares are that bin's frequencies."""
    recent_share: float
    training_share: float


@declare_stored_keys(
    bin_edges="landmarks", normal_fractions="normal_shares", attack_fractions="attack_shares"
)
@dataclass(frozen=True)
class DriftReference:
    """The concatenated histograms of all features, for normal and for attack training rows.

    A numeric feature's edges are its deciles in normal rows; a categorical feature's are its
    codes. With n edges there are 2n + 2 bins. Bin 2i + 1 counts values equal to edge i, because
    traffic concentrates on single values. Even bins count the open intervals around the edges,
    and the last bin counts missing values.
    """

    bin_edges: tuple[tuple[float, ...], ...]
    normal_fractions: NDArray[np.float64]
    attack_fractions: NDArray[np.float64]

    def __post_init__(self) -> None:
        expected_shape = (sum(self._histogram_sizes),)
        if not self.normal_fractions.shape == self.attack_fractions.shape == expected_shape:
            raise ValueError("normal_fractions and attack_fractions must have one entry per bin")

    @classmethod
    def from_table(cls, table: Table) -> DriftReference:
        """Build the histograms from a sample of `table`. Without attacks, the two are equal."""
        is_attack = table.labels.codes > 0 if table.labels else np.zeros(len(table), bool)
        normal, attacks = (
            _sample_rows(table.values, mask if mask.any() else ~mask)
            for mask in (~is_attack, is_attack)
        )
        bin_edges = tuple(map(_compute_bin_edges, table.schema.features, normal.T, strict=True))
        histograms = (_count_bins(bin_edges, values) / len(values) for values in (normal, attacks))
        return cls(bin_edges, *histograms)

    def count_bins(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return the bin counts of `values` (rows, features). Counts of batches can be summed."""
        return _count_bins(self.bin_edges, values)

    def compute_drift(self, schema: Schema, counts: NDArray[np.int64]) -> list[FeatureDrift]:
        """Return each feature's drift for `counts` from `count_bins`, largest distance first."""
        row_count = int(counts[: self._histogram_sizes[0]].sum())
        recent = counts / row_count
        split_indices = np.cumsum(self._histogram_sizes)[:-1]
        histograms = np.split(np.stack([recent, self._fit_mixture(recent)]), split_indices, axis=1)
        drifts = [
            _compute_feature_drift(feature, edges, recent_histogram, training_histogram, row_count)
            for feature, edges, (recent_histogram, training_histogram) in zip(
                schema.features, self.bin_edges, histograms, strict=True
            )
        ]
        return sorted(drifts, key=lambda drift: -drift.distance)

    @property
    def _histogram_sizes(self) -> list[int]:
        return [2 * len(edges) + 2 for edges in self.bin_edges]

    def _fit_mixture(self, recent: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the mixture of the normal and attack histograms that is nearest to `recent`.

        Training data has far more attacks than real traffic, which alone is not drift.
        """
        difference = self.attack_fractions - self.normal_fractions
        projection = (recent - self.normal_fractions) @ difference
        attack_weight = projection / (difference @ difference or 1.0)
        return self.normal_fractions + min(max(float(attack_weight), 0.0), 1.0) * difference


def _sample_rows(values: NDArray[np.float64], mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    rows = np.flatnonzero(mask)
    return values.take(np.random.default_rng(0).permutation(rows)[:MAX_REFERENCE_ROWS], axis=0)


def _compute_bin_edges(feature: Feature, column: NDArray[np.float64]) -> tuple[float, ...]:
    if feature.kind == "category":
        return tuple(map(float, range(len(feature.categories))))
    finite_values = column[np.isfinite(column)]
    if not len(finite_values):
        return ()
    return tuple(np.unique(np.quantile(finite_values, DECILES, method="nearest")).tolist())


def _count_bins(
    bin_edges: tuple[tuple[float, ...], ...], values: NDArray[np.float64]
) -> NDArray[np.int64]:
    histograms = []
    for edges, column in zip(map(np.array, bin_edges), values.T, strict=True):
        bins = edges.searchsorted(column, "left") + edges.searchsorted(column, "right")
        bins[np.isnan(column)] = 2 * len(edges) + 1
        histograms.append(np.bincount(bins, minlength=2 * len(edges) + 2))
    return np.concatenate(histograms)


def _compute_feature_drift(
    feature: Feature,
    edges: tuple[float, ...],
    recent: NDArray[np.float64],
    training: NDArray[np.float64],
    row_count: int,
) -> FeatureDrift:
    distance = float(np.abs(recent - training).sum() / 2)
    # Half the sum of the bins' standard errors bounds the expected distance without drift.
    sampling_error = float(np.sqrt(np.abs(training * (1 - training)) / row_count).sum() / 2)
    bin_index = int(np.argmax(recent - training))
    return FeatureDrift(
        feature.name,
        distance,
        distance > DRIFT_THRESHOLD + sampling_error,
        _describe_bin(feature, edges, bin_index),
        float(recent[bin_index]),
        float(training[bin_index]),
    )


def _describe_bin(feature: Feature, edges: tuple[float, ...], bin_index: int) -> str:
    edge_index, is_odd_bin = divmod(bin_index, 2)
    is_last = edge_index == len(edges)
    if is_last and is_odd_bin:
        return "missing"
    if feature.kind == "category" or not edges:
        return "not seen in training" if is_last else feature.categories[edge_index]
    if is_odd_bin:
        return f"{edges[edge_index]:g}"
    if is_last:
        return f"above {edges[-1]:g}"
    if edge_index == 0:
        return f"below {edges[0]:g}"
    return f"between {edges[edge_index - 1]:g} and {edges[edge_index]:g}"
