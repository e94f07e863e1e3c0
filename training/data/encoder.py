"""Feature scaling and one-hot encoding, shared by training and scoring."""

from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.core.stored import declare_stored_keys
from picket.training.data.table import Table

ENCODED_MISSING = -0.5
"""The encoding of a missing number, outside the training range of 0 to 1."""
ENCODED_MIN, ENCODED_MAX = -1.0, 2.0
"""Scaled numbers are clipped, so that one extreme value cannot dominate a distance."""


@declare_stored_keys("offsets", "factors", "category_counts")
@dataclass(frozen=True)
class Encoder:
    """Scales numbers by signed log1p, then min-max scaling. Each array has shape (features,)."""

    offsets: NDArray[np.float64]
    factors: NDArray[np.float64]
    category_counts: NDArray[np.int32]
    """0 for a numeric feature; otherwise the number of categories, plus 1 for unseen ones."""

    def __post_init__(self) -> None:
        if not self.offsets.shape == self.factors.shape == self.category_counts.shape:
            raise ValueError("offsets, factors and category_counts must have equal shapes")
        if self.offsets.ndim != 1 or self.category_counts.dtype != np.int32:
            raise ValueError("category_counts must be a one-dimensional int32 array")
        if not (np.isfinite(self.offsets).all() and np.isfinite(self.factors).all()):
            raise ValueError("offsets and factors must be finite")

    @classmethod
    def from_table(cls, table: Table, *, declared_ranges: bool = False) -> Encoder:
        """Fit the encoder to the finite values in `table`.

        With `declared_ranges`, a feature's declared bounds replace its observed range.
        """
        is_finite = np.isfinite(table.values)
        minima = table.values.min(axis=0, where=is_finite, initial=np.inf)
        maxima = table.values.max(axis=0, where=is_finite, initial=-np.inf)
        bounds = np.where(is_finite.any(axis=0), [minima, maxima], 0.0)
        for index, feature in enumerate(table.schema.features):
            if declared_ranges and feature.minimum is not None and feature.maximum is not None:
                bounds[:, index] = feature.minimum, feature.maximum
        low, high = np.sign(bounds) * np.log1p(np.abs(bounds))
        counts = [feature.encoded_category_count for feature in table.schema.features]
        return cls(low, 1 / np.where(high > low, high - low, 1.0), np.array(counts, np.int32))

    def encode_values(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        """Scale the numbers in `values`, of shape (rows, features). Categories remain codes.

        Kernels count unequal codes as squared distance 2, which equals one-hot encoding.
        """
        encoded = np.empty(values.shape, np.float32)
        _encode_values(values, self.offsets, self.factors, self.category_counts, encoded)
        return encoded

    @property
    def column_features(self) -> NDArray[np.intp]:
        """The feature index of each column that `expand_one_hot` returns."""
        return np.repeat(np.arange(len(self.offsets)), np.maximum(self.category_counts, 1))

    def expand_one_hot(self, encoded: NDArray[np.float32]) -> NDArray[np.float32]:
        """Expand each categorical column of `encoded` to one indicator column per category."""
        features = self.column_features
        category_codes = np.arange(len(features)) - np.searchsorted(features, features)
        expanded = encoded.take(features, axis=1)
        is_category = self.category_counts[features] > 0
        expanded[:, is_category] = expanded[:, is_category] == category_codes[is_category]
        return expanded

    def decode_values(self, encoded: NDArray[np.float32]) -> NDArray[np.float64]:
        """Invert `encode_values`. Clipped values decode to the clipping bounds."""
        signed_logs = encoded / self.factors + self.offsets
        values = np.where(
            encoded <= ENCODED_MISSING, np.nan, np.sign(signed_logs) * np.expm1(np.abs(signed_logs))
        )
        return np.where(self.category_counts > 0, encoded, values)


@numba.njit(cache=True, nogil=True)
def _encode_values(
    values: NDArray[np.float64],
    offsets: NDArray[np.float64],
    factors: NDArray[np.float64],
    category_counts: NDArray[np.int32],
    encoded: NDArray[np.float32],
) -> None:
    for row in range(values.shape[0]):
        for feature in range(values.shape[1]):
            value = values[row, feature]
            if category_counts[feature]:
                encoded[row, feature] = min(value, category_counts[feature] - 1)
            elif np.isnan(value):
                encoded[row, feature] = ENCODED_MISSING
            else:
                signed_log = np.copysign(np.log1p(abs(value)), value) if value else 0.0
                scaled = (signed_log - offsets[feature]) * factors[feature]
                encoded[row, feature] = min(max(scaled, ENCODED_MIN), ENCODED_MAX)
