"""Prepares a labelled table for SVM fitting: row order, row weights, scaling and the kernel.

An unweighted kernel treats all features and all parts of their ranges equally, which fits flow
records poorly. The splits of a small random forest supply the feature weights and the scaler's
thresholds. The forest is never stored or used for scoring.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier

from picket.training.core.errors import InputError
from picket.training.core.tiles import Float32Array, Int32Array
from picket.training.data.encoder import Encoder
from picket.training.data.sampling import find_distinct_rows, shuffle_stratified
from picket.training.data.schema import Schema
from picket.training.data.table import Labels, RowSelector, Table
from picket.training.svm.kernel import LaplacianKernel
from picket.training.svm.model import StepScaler
from picket.training.svm.solver import SvmProblem

MAX_TRAINING_ROWS = 1_000_000
INITIAL_SAMPLE_SIZE = 4000
"""The number of rows that determine the kernel and fit the first SVMs."""
DEFAULT_PENALTY = 20.0
"""The soft-margin penalty C for noise-free labels."""
CLASS_SIZE_EXPONENT = -0.25
"""A row's C is proportional to this power of its class's size."""
TARGET_MEAN_DISTANCE = 1.5
"""The kernel's scales are normalised to give this mean distance between two rows."""
MIN_MEAN_DIFFERENCE = 0.01
"""Bounds the scales when the selected features are almost constant."""

TREE_COUNT = 32
UNIFORM_WEIGHT_FRACTION = 0.2
"""The fraction of the total weight that all features share equally, to detect unseen attacks."""
STEP_COUNT = 64
STEP_RANGE_FRACTION = 0.7
"""The fraction of a numeric feature's range that its steps cover; the rest stays linear."""
MIN_NOISE_FILTER_CLASS_ROWS = 50
"""Smaller classes are exempt from label-noise removal."""


@dataclass(frozen=True)
class SvmTrainingSet:
    """A table's distinct rows, encoded, and ordered so that every prefix is a stratified sample."""

    schema: Schema
    classes: tuple[str, ...]
    class_sizes: NDArray[np.intp]
    """(classes,): distinct rows in the whole table, which `select_rows` does not change."""
    scaler: StepScaler
    encoded: Float32Array
    """(rows, features): the scaler's output."""
    class_codes: Int32Array
    duplicate_counts: NDArray[np.intp]
    """(rows,): how often each row occurs in the table."""
    feature_weights: NDArray[np.float64]
    """(features,): relative weights in the kernel; 0 for a constant feature."""
    seed: int
    penalty: float = DEFAULT_PENALTY
    """The mean of `row_penalties`."""

    @classmethod
    def from_table(cls, table: Table, seed: int) -> Self:
        """Deduplicate, shuffle and encode a table that has at least two classes."""
        labels, rng = require_multiclass_labels(table), np.random.default_rng(seed)
        distinct_indices, duplicate_counts = find_distinct_rows(table)
        order = shuffle_stratified(labels.codes[distinct_indices], rng)[:MAX_TRAINING_ROWS]
        encoder = Encoder.from_table(table)
        encoded = encoder.encode_values(table.values[distinct_indices[order]])
        class_codes = labels.codes[distinct_indices[order]]
        forest_seed = int(rng.integers(2**31))
        scaler, feature_weights = _fit_forest_scaling(
            encoder, encoded[:INITIAL_SAMPLE_SIZE], class_codes[:INITIAL_SAMPLE_SIZE], forest_seed
        )
        scaled = scaler.apply_steps(encoded)
        return cls(
            schema=table.schema,
            classes=labels.names,
            class_sizes=np.bincount(labels.codes[distinct_indices]),
            scaler=scaler,
            encoded=scaled,
            class_codes=class_codes,
            duplicate_counts=duplicate_counts[order],
            feature_weights=feature_weights * (scaled != scaled[0]).any(axis=0),
            seed=forest_seed,
        )

    def __len__(self) -> int:
        return len(self.class_codes)

    @property
    def is_varying(self) -> NDArray[np.bool_]:
        """(features,): False for a feature that is constant in the table."""
        return self.feature_weights > 0

    @property
    def is_category(self) -> NDArray[np.bool_]:
        return self.scaler.encoder.category_counts > 0

    @cached_property
    def row_penalties(self) -> NDArray[np.float64]:
        """Each row's C. Duplicates count logarithmically, so that a flood cannot dominate."""
        duplicate_weights = 1 + np.log(self.duplicate_counts)
        weights: NDArray[np.float64] = self._class_weights[self.class_codes] * duplicate_weights
        return weights * (self.penalty / float(weights.mean()))

    def select_rows(self, rows: RowSelector) -> Self:
        """Return a subset with the same scaler and feature weights."""
        return replace(
            self,
            encoded=self.encoded[rows],
            class_codes=self.class_codes[rows],
            duplicate_counts=self.duplicate_counts[rows],
        )

    def remove_label_noise(self) -> Self:
        """Return the rows whose label a random forest's out-of-bag vote confirms."""
        filtered = self.select_rows(
            _find_consistent_labels(self.encoded, self.class_codes, self._class_weights, self.seed)
        )
        kept_fractions = filtered.count_class_rows() / np.maximum(self.count_class_rows(), 1)
        class_sizes = np.ceil(self.class_sizes * kept_fractions).astype(np.intp)
        return replace(filtered, class_sizes=class_sizes)

    def build_kernel(self, feature_mask: NDArray[np.bool_]) -> LaplacianKernel:
        """Return the kernel on the selected features, normalised to `TARGET_MEAN_DISTANCE`."""
        weights = self.feature_weights * feature_mask
        distance = float((weights * np.maximum(self._mean_differences, MIN_MEAN_DIFFERENCE)).sum())
        scales = (weights * TARGET_MEAN_DISTANCE / (distance or 1)).astype(np.float32)
        indices = np.flatnonzero(weights).astype(np.int32)
        return LaplacianKernel(indices, scales[indices], self.is_category[indices])

    def build_problem(self, class_code: int, kernel: LaplacianKernel) -> SvmProblem:
        """Return the binary problem of one class against the rest."""
        return SvmProblem(self.encoded, self.class_codes == class_code, self.row_penalties, kernel)

    def count_class_rows(self) -> NDArray[np.intp]:
        """Return the number of rows of each class in this set."""
        return np.bincount(self.class_codes, minlength=len(self.class_sizes))

    @property
    def _class_weights(self) -> NDArray[np.float64]:
        """(classes,): the inverse sampling rate, times a factor that favours rare classes."""
        sizes = np.maximum(self.class_sizes, 1)
        inverse_sampling_rates = sizes / np.maximum(self.count_class_rows(), 1)
        weights: NDArray[np.float64] = inverse_sampling_rates * sizes**CLASS_SIZE_EXPONENT
        return weights

    @cached_property
    def _mean_differences(self) -> NDArray[np.float64]:
        """(features,): the mean unweighted distance between random pairs of rows."""
        sample = self.encoded[:INITIAL_SAMPLE_SIZE]
        differences = np.abs(sample - np.random.default_rng(0).permutation(sample))
        distances = np.where(self.is_category, differences > 0, differences)
        means: NDArray[np.float64] = distances.mean(axis=0, dtype=np.float64)
        return means


def require_multiclass_labels(table: Table) -> Labels:
    """Return the table's labels, or raise InputError unless at least two classes have rows."""
    if table.labels is None or np.count_nonzero(np.bincount(table.labels.codes)) < 2:
        raise InputError(
            "fitting SVMs requires labelled rows of at least two classes", code="too_few_classes"
        )
    return table.labels


def compute_strata(table: Table) -> Int32Array:
    """Return each row's stratum for sampling: one code per pair of class and attack type."""
    labels = require_multiclass_labels(table)
    if table.attack_types is None:
        return labels.codes
    return table.attack_types.codes * len(labels.names) + labels.codes


def _fit_forest_scaling(
    encoder: Encoder, encoded: Float32Array, class_codes: Int32Array, seed: int
) -> tuple[StepScaler, NDArray[np.float64]]:
    """Return a scaler with steps at the quantiles of a forest's splits, and the feature weights."""
    split_features, split_thresholds, split_weights = _collect_splits(encoded, class_codes, seed)
    feature_count = encoded.shape[1]
    thresholds = np.zeros((feature_count, STEP_COUNT), np.float32)
    step_heights = np.zeros(feature_count, np.float32)
    for feature in np.unique(split_features[encoder.category_counts[split_features] == 0]):
        split_mask = split_features == feature
        thresholds[feature] = np.quantile(
            split_thresholds[split_mask],
            (np.arange(STEP_COUNT) + 0.5) / STEP_COUNT,
            weights=split_weights[split_mask],
            method="inverted_cdf",
        )
        step_heights[feature] = STEP_RANGE_FRACTION / STEP_COUNT
    importances = np.bincount(split_features, split_weights / split_weights.sum(), feature_count)
    weights = (1 - UNIFORM_WEIGHT_FRACTION) * importances + UNIFORM_WEIGHT_FRACTION / feature_count
    return StepScaler(encoder, thresholds, step_heights), weights


def _collect_splits(
    encoded: Float32Array, class_codes: Int32Array, seed: int
) -> tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.float64]]:
    """Fit a random forest, and return the feature, threshold and weight of each split."""
    forest = RandomForestClassifier(TREE_COUNT, criterion="entropy", random_state=seed)
    splits = []
    for tree in (estimator.tree_ for estimator in forest.fit(encoded, class_codes).estimators_):
        entropy, is_split = tree.impurity * tree.weighted_n_node_samples, tree.children_left >= 0
        gain = entropy - entropy[tree.children_left] - entropy[tree.children_right]
        # The square root raises the relative weight of the small splits that isolate rare classes.
        weights = np.sqrt(np.maximum(gain[is_split], 1e-9))
        splits.append((tree.feature[is_split], tree.threshold[is_split], weights))
    features, thresholds, weights = map(np.concatenate, zip(*splits, strict=True))
    return features, thresholds, weights


def _find_consistent_labels(
    encoded: Float32Array, class_codes: Int32Array, class_weights: NDArray[np.float64], seed: int
) -> NDArray[np.bool_]:
    """Return a mask of the rows whose label equals a random forest's out-of-bag prediction.

    A mislabelled row becomes a support vector without improving the boundary. All rows of a class
    are kept if it is small or would otherwise become empty.
    """
    forest = RandomForestClassifier(
        TREE_COUNT, min_samples_leaf=2, max_samples=0.5, oob_score=True, random_state=seed
    ).fit(encoded, class_codes)
    votes = forest.oob_decision_function_ * class_weights[forest.classes_]
    is_consistent: NDArray[np.bool_] = forest.classes_[votes.argmax(axis=1)] == class_codes
    is_exempt = np.bincount(class_codes) < MIN_NOISE_FILTER_CLASS_ROWS
    is_exempt |= np.bincount(class_codes, is_consistent) == 0
    is_consistent |= is_exempt[class_codes]
    return is_consistent
