"""The fitted connection model, which fuses the SVMs and the SOM into explained verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Literal

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.connections.card import ModelCard
from picket.training.connections.drift import DriftReference
from picket.training.core.errors import InputError
from picket.training.core.stored import declare_stored_keys
from picket.training.data.sampling import compute_row_hashes
from picket.training.data.schema import Schema, build_example_record
from picket.training.data.table import Table
from picket.training.data.verdicts import Detector, Reason, Verdicts
from picket.training.ranking.results import FeatureChoice, Ranking
from picket.training.som.model import SelfOrganisingMap
from picket.training.svm.model import OneVsRestSvm

BASELINE_CLASSES = ("normal", "anomaly")
"""The classes of a model that was trained without attack labels."""
REASONS_PER_DETECTOR = 3
REASON_WEIGHT_DECIMALS = 4
PROTOTYPE_SIGNIFICANT_DIGITS = 3
FINGERPRINT_BATCH_SIZE = 4096

type WeightsByDetector = dict[Literal["svm", "som"], NDArray[np.float32]]


@declare_stored_keys(distance_weight="strangeness_weight", threshold="limit")
@dataclass(frozen=True)
class AlarmRule:
    """Flags a record if `margin + distance_weight * distance` exceeds `threshold`.

    `margin` is the highest attack score minus the normal score, and `distance` is the SOM's
    normalised distance from normal traffic. Their sum can detect a new attack for which neither
    term is high enough alone.
    """

    distance_weight: float
    threshold: float

    def apply_threshold(
        self,
        classes: tuple[str, ...],
        scores: NDArray[np.float32],
        distances: NDArray[np.float32],
        is_fused: bool,
    ) -> Verdicts:
        """Return verdicts for `scores` (rows, classes) and `distances` (rows,).

        `Verdicts.overruled` is set only if `is_fused`, which means that the scores are the SVMs'.
        """
        row_count = len(distances)
        labels, overruled = np.empty(row_count, np.int32), np.empty(row_count, np.bool_)
        novelty, suspicion = np.empty(row_count, np.float32), np.empty(row_count, np.float32)
        parameters = self.distance_weight, self.threshold, is_fused
        _fill_verdicts(scores, distances, *parameters, labels, novelty, overruled, suspicion)
        return Verdicts(classes, labels, scores, novelty, overruled, suspicion)


@declare_stored_keys("hashes")
@dataclass(frozen=True)
class RowFingerprints:
    """Sorted 32-bit hashes of the training rows, for measuring their overlap with test data.

    With a million training rows, the probability of a false match is about 1 in 4,000.
    """

    hashes: NDArray[np.uint32]

    def __post_init__(self) -> None:
        if self.hashes.ndim != 1 or not len(self.hashes):
            raise ValueError(f"hashes has shape {self.hashes.shape}, expected a non-empty vector")

    @classmethod
    def from_rows(cls, values: NDArray[np.float64], indices: NDArray[np.intp]) -> RowFingerprints:
        """Hash `values[indices]`, in batches to avoid copying the table."""
        offsets = range(FINGERPRINT_BATCH_SIZE, len(indices), FINGERPRINT_BATCH_SIZE)
        hashes = [_compute_fingerprints(values[batch]) for batch in np.split(indices, offsets)]
        return cls(np.sort(np.concatenate(hashes)))

    def count_matches(self, values: NDArray[np.float64]) -> int:
        """Return the number of rows of `values` whose hash is in `hashes`."""
        hashes = _compute_fingerprints(values)
        candidates = self.hashes.take(self.hashes.searchsorted(hashes), mode="clip")
        return int(np.sum(candidates == hashes))


@declare_stored_keys(
    "schema",
    "classes",
    "rankings",
    "feature_choice",
    "card",
    svms="bundle",
    som="map",
    alarm_rules="alarms",
    drift_reference="reference",
    training_fingerprints="training_rows",
)
@dataclass(frozen=True)
class ConnectionModel:
    """An immutable model version. If trained without attack labels, it has a SOM but no SVMs."""

    archive_kind: ClassVar[str] = "ConnectionModel"

    schema: Schema
    classes: tuple[str, ...]
    """The class names, normal first."""
    rankings: tuple[Ranking, ...]
    feature_choice: FeatureChoice | None
    svms: OneVsRestSvm | None
    som: SelfOrganisingMap
    alarm_rules: dict[Detector, AlarmRule]
    drift_reference: DriftReference
    training_fingerprints: RowFingerprints
    card: ModelCard

    def __post_init__(self) -> None:
        encoders = [self.som.weighted_encoder.encoder, *([self.svms.encoder] if self.svms else [])]
        category_counts = [feature.encoded_category_count for feature in self.schema.features]
        if any(encoder.category_counts.tolist() != category_counts for encoder in encoders):
            raise ValueError("an encoder's category_counts do not match the schema")
        if len(self.drift_reference.bin_edges) != len(self.schema.features):
            raise ValueError("drift_reference must have one histogram per feature")
        classes = self.svms.classes if self.svms else BASELINE_CLASSES
        if self.classes != classes or not 2 <= len(classes) == self.som.hit_counts.shape[1]:
            raise ValueError(f"classes {self.classes} do not match the SVMs and the SOM")
        if set(self.alarm_rules) != set(self.detectors):
            raise ValueError(f"alarm_rules must have the keys {self.detectors}")

    @property
    def detectors(self) -> tuple[Detector, ...]:
        """The available detectors. Without SVMs, `fused` is the same as `som`."""
        return ("fused", "svm", "som") if self.svms else ("fused", "som")

    @property
    def example_record(self) -> dict[str, str | float]:
        """A synthetic record that is valid for this model."""
        return build_example_record(self.schema)

    @cached_property
    def prototype_values(self) -> NDArray[np.object_]:
        """The SOM's prototypes as category names and rounded numbers: (units, features)."""
        values = self.som.weighted_encoder.decode_points(self.som.prototypes)
        return _format_prototypes(values, self.schema)

    def score_table(self, table: Table, detector: Detector = "fused") -> Verdicts:
        """Return the verdicts of `detector` for `table`, which must be in the model's schema."""
        if (alarm_rule := self.alarm_rules.get(detector)) is None:
            raise InputError(
                f"this model has no detector {detector!r}, only {' and '.join(self.detectors)}"
                + ("" if self.svms else ": SVMs need training rows with attack labels"),
                code="unavailable_detector",
                detector=detector,
            )
        if table.values.shape[1] != len(self.schema.features):
            raise ValueError(
                f"table has {table.values.shape[1]} features, expected {len(self.schema.features)}"
            )
        if self.svms and detector != "som":
            scores = self.svms.compute_decisions(table.values)
            distances = self.som.compute_normalised_distances(table.values)
        else:
            scores, distances = self.som.compute_class_scores(table.values)
        is_fused = detector == "fused" and self.svms is not None
        return alarm_rule.apply_threshold(self.classes, scores, distances, is_fused)

    def explain_verdicts(
        self, table: Table, verdicts: Verdicts, detector: Detector = "fused"
    ) -> list[list[Reason]]:
        """Return each row's highest-weighted features: first the SVMs', then the SOM's."""
        feature_distances, nearest_units = self.som.compute_feature_distances(table.values)
        weights: WeightsByDetector = {}
        if self.svms and detector != "som":
            weights["svm"] = self.svms.compute_contributions(table.values, verdicts.labels)
            weights["svm"][verdicts.overruled] = 0
        if detector != "svm":
            weights["som"] = feature_distances
        return _build_reasons(table, weights, self.prototype_values, nearest_units)


@numba.njit(cache=True, nogil=True)
def _fill_verdicts(
    scores: NDArray[np.float32],
    distances: NDArray[np.float32],
    distance_weight: float,
    threshold: float,
    is_fused: bool,
    labels: NDArray[np.int32],
    novelty: NDArray[np.float32],
    overruled: NDArray[np.bool_],
    suspicion: NDArray[np.float32],
) -> None:
    """Apply an `AlarmRule` to each row, writing the results into the last four arrays."""
    for row in range(len(distances)):
        attack_code = 1
        for code in range(2, scores.shape[1]):
            if scores[row, code] > scores[row, attack_code]:
                attack_code = code
        margin = scores[row, attack_code] - scores[row, 0]
        suspicion[row] = margin + distance_weight * distances[row] - threshold
        labels[row] = attack_code if suspicion[row] > 0 else 0
        overruled[row] = is_fused and suspicion[row] > 0 >= margin
        novelty[row] = distances[row] / (distances[row] + 1)


def _compute_fingerprints(values: NDArray[np.float64]) -> NDArray[np.uint32]:
    # Zero and NaN each have more than one bit pattern.
    canonical_values = np.where(np.isnan(values), np.nan, values + 0.0)
    return (compute_row_hashes(canonical_values) >> np.uint64(32)).astype(np.uint32)


def _build_reasons(
    table: Table,
    weights: WeightsByDetector,
    prototype_values: NDArray[np.object_],
    nearest_units: NDArray[np.intp],
) -> list[list[Reason]]:
    """Return each row's top features with a positive weight, for each detector in `weights`.

    Each array in `weights` has shape (rows, features). `nearest_units` is the index in
    `prototype_values` of each row's nearest normal unit.
    """
    selections = map(_select_top_features, weights.values())
    features, top_weights = (np.hstack(arrays) for arrays in zip(*selections, strict=True))
    top_weights = top_weights.round(REASON_WEIGHT_DECIMALS)
    rows, columns = np.nonzero(top_weights > 0)
    features = features[rows, columns]
    values = table.values[rows, features]
    reasons = list(
        map(
            Reason,
            np.array(table.schema.names, object)[features].tolist(),
            _decode_values(values, features, table.schema, table.unseen_categories).tolist(),
            np.array(list(weights), object)[columns // REASONS_PER_DETECTOR].tolist(),
            top_weights[rows, columns].tolist(),
            prototype_values[nearest_units[rows], features].tolist(),
            strict=True,
        )
    )
    row_offsets = rows.searchsorted(np.arange(len(table) + 1)).tolist()
    return [reasons[start:end] for start, end in pairwise(row_offsets)]


def _select_top_features(
    weights: NDArray[np.float32],
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the indices and values of each row's `REASONS_PER_DETECTOR` largest weights."""
    weights, rows = weights.copy(), np.arange(len(weights))
    features = np.empty((len(rows), REASONS_PER_DETECTOR), np.intp)
    top_weights = np.empty(features.shape)
    # For so few features, repeated argmax is faster than sorting.
    for rank in range(REASONS_PER_DETECTOR):
        top_features = features[:, rank] = weights.argmax(axis=1)
        top_weights[:, rank] = weights[rows, top_features]
        weights[rows, top_features] = -np.inf
    return features, top_weights


def _format_prototypes(values: NDArray[np.float64], schema: Schema) -> NDArray[np.object_]:
    """Clip `values` (units, features) to the features' bounds, round them and decode them."""
    feature_indices = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    features = schema.features
    minima = [-np.inf if feature.minimum is None else feature.minimum for feature in features]
    maxima = [np.inf if feature.maximum is None else feature.maximum for feature in features]
    values = values.clip(minima, maxima)
    # The integer part is never rounded, because it may be a port or a category code.
    integer_digits = np.log10(np.fmax(np.abs(values), 0.1)) // 1 + 1
    scale = 10 ** (PROTOTYPE_SIGNIFICANT_DIGITS - integer_digits).clip(0)
    return _decode_values(np.round(values * scale) / scale + 0.0, feature_indices, schema, {})


def _decode_values(
    values: NDArray[np.float64],
    feature_indices: NDArray[np.intp],
    schema: Schema,
    unseen_categories: Mapping[str, tuple[str, ...]],
) -> NDArray[np.object_]:
    """Vectorise `Table.get_value`. `feature_indices` gives the feature of each of `values`."""
    decoded = values.astype(object)
    decoded[np.isnan(values)] = None
    for index, feature in enumerate(schema.features):
        if feature.kind == "category" and (mask := feature_indices == index).any():
            names = [*feature.categories, *unseen_categories.get(feature.name, ()), None]
            decoded[mask] = np.array(names, object)[values[mask].astype(np.intp)]
    return decoded
