"""The fitted one-vs-rest SVM classifier and its feature scaler, stored as plain arrays."""

from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.core.stored import declare_stored_keys
from picket.training.core.tiles import Float32Array, Int32Array
from picket.training.data.encoder import Encoder
from picket.training.svm.kernel import SharedKernelSvms


@declare_stored_keys("encoder", "thresholds", "step_heights")
@dataclass(frozen=True)
class StepScaler:
    """A monotonic transform that separates numeric values on either side of learned thresholds.

    An encoded value x becomes `x * (1 - height * step_count) + height * (thresholds below x)`.
    """

    encoder: Encoder
    thresholds: Float32Array
    """(features, steps): ascending, on the encoder's scale."""
    step_heights: Float32Array
    """(features,): 0 leaves a feature unchanged."""

    def __post_init__(self) -> None:
        shape = (len(self.encoder.offsets),)
        if not self.thresholds.shape[:-1] == self.step_heights.shape == shape:
            raise ValueError(f"thresholds and step_heights must cover {shape[0]} features")
        if self.thresholds.dtype != np.float32 or self.step_heights.dtype != np.float32:
            raise ValueError("thresholds and step_heights must be float32")
        if not np.isfinite(self.step_heights).all():
            raise ValueError("step_heights must be finite")
        if not (self.thresholds.shape[1] and (np.diff(self.thresholds) >= 0).all()):
            raise ValueError("each row of thresholds must be non-empty and ascending")

    def encode_rows(self, values: NDArray[np.float64]) -> Float32Array:
        """Encode and scale raw values of shape (rows, features). Categories keep their codes."""
        if values.shape[1] != len(self.step_heights):
            raise ValueError(f"expected {len(self.step_heights)} features, got {values.shape[1]}")
        return self.apply_steps(self.encoder.encode_values(values))

    def apply_steps(self, encoded: Float32Array) -> Float32Array:
        """Scale the encoder's output in place, and return it."""
        _apply_steps(encoded, self.thresholds, self.step_heights)
        return encoded


@declare_stored_keys(
    "classes", "groups", "intercepts", scaler="scaling", baseline_contributions="usual_terms"
)
@dataclass(frozen=True)
class OneVsRestSvm:
    """One binary SVM per class, each with its own feature set."""

    classes: tuple[str, ...]
    scaler: StepScaler
    groups: tuple[SharedKernelSvms, ...]
    """The SVMs, grouped by feature set."""
    intercepts: NDArray[np.float64]
    """(classes,): the intercept of each class's SVM."""
    baseline_contributions: Float32Array
    """(classes, features): the mean feature contributions of reference rows outside each class."""

    def __post_init__(self) -> None:
        intercepts, baseline = self.intercepts, self.baseline_contributions
        shape = (len(self.classes), len(self.scaler.step_heights))
        if intercepts.shape != shape[:1]:
            raise ValueError(f"intercepts has shape {intercepts.shape}, expected {shape[:1]}")
        if baseline.shape != shape:
            raise ValueError(f"baseline_contributions has shape {baseline.shape}, expected {shape}")
        if not (np.isfinite(intercepts).all() and np.isfinite(baseline).all()):
            raise ValueError("intercepts and baseline_contributions must be finite")
        for group in self.groups:
            if group.support_vectors.shape[1] != shape[1]:
                raise ValueError(f"support_vectors must have {shape[1]} columns")
            indices = group.kernel.feature_indices[group.kernel.is_category]
            if (group.support_vectors[:, indices] >= self.encoder.category_counts[indices]).any():
                raise ValueError("support_vectors has a category code outside the encoder's range")
        codes = sorted(code for group in self.groups for code in group.class_codes.tolist())
        if codes != list(range(len(self.classes))):
            raise ValueError(f"groups has SVMs for class codes {codes}, expected one per class")

    @property
    def encoder(self) -> Encoder:
        return self.scaler.encoder

    @property
    def support_vector_count(self) -> int:
        return sum(len(group.support_vectors) for group in self.groups)

    def compute_decisions(self, values: NDArray[np.float64]) -> Float32Array:
        """Return decision values of shape (rows, classes) for raw values of shape (rows, features).

        The predicted class is the one with the highest value.
        """
        encoded = self.scaler.encode_rows(values)
        decisions = np.empty((len(values), len(self.classes)))
        decisions[:] = self.intercepts
        for group in self.groups:
            group.add_decisions(encoded, decisions)
        return decisions.astype(np.float32)

    def compute_contributions(
        self, values: NDArray[np.float64], class_codes: Int32Array
    ) -> Float32Array:
        """Return each feature's contribution to a class's decision value, minus its baseline.

        Args:
            values: Raw values of shape (rows, features), which is also the result's shape.
            class_codes: The class to explain for each row.
        """
        encoded = self.scaler.encode_rows(values)
        contributions = np.empty_like(encoded)
        requested_codes = set(class_codes.tolist())
        for group in self.groups:
            for code in requested_codes.intersection(group.class_codes.tolist()):
                row_mask = class_codes == code
                contributions[row_mask] = group.compute_contributions(encoded[row_mask], code)
        return contributions - self.baseline_contributions[class_codes]


@numba.njit(cache=True, nogil=True, fastmath={"reassoc"})
def _apply_steps(
    encoded: Float32Array, thresholds: Float32Array, step_heights: Float32Array
) -> None:
    feature_count, step_count = thresholds.shape
    for row in range(len(encoded)):
        for feature in range(feature_count):
            value, exceeded_count = encoded[row, feature], np.float32(0)
            # Most values are zero and exceed no threshold.
            if value > thresholds[feature, 0]:
                for step in range(step_count):
                    exceeded_count += np.float32(value > thresholds[feature, step])
            height = step_heights[feature]
            encoded[row, feature] = value * (1 - height * step_count) + height * exceeded_count
