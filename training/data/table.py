"""The table of validated records, which readers produce and detectors consume."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from picket.training.data.schema import Schema

RowSelector = slice | NDArray[np.integer[Any]] | NDArray[np.bool_]


@dataclass(frozen=True)
class Labels:
    """One label per row, stored in `codes` as an index into `names`."""

    names: tuple[str, ...]
    codes: NDArray[np.int32]

    @classmethod
    def from_names(cls, row_names: ArrayLike, *, first_label: str | None = None) -> Labels:
        """Encode one name per row. `first_label`, if present, gets code 0; the rest are sorted."""
        names, codes = np.unique(np.asarray(row_names, dtype=str), return_inverse=True)
        order = np.argsort(names != first_label, kind="stable")
        return cls(tuple(names[order].tolist()), np.argsort(order)[codes].astype(np.int32))

    def take_rows(self, rows: RowSelector) -> Labels:
        return Labels(self.names, self.codes[rows])

    def decode_names(self) -> NDArray[np.str_]:
        """Return the label of each row as a string."""
        return np.asarray(self.names)[self.codes]


@dataclass(slots=True)
class Table:
    """Records as a numeric matrix, with their schema and optional labels."""

    schema: Schema
    values: NDArray[np.float64]
    """(rows, features), C order, in the source's units; NaN where an optional number is missing.

    A categorical value is an index into the feature's `categories` followed by its
    `unseen_categories`.
    """
    labels: Labels | None = None
    """Each row's class. In a training table the normal class has code 0."""
    attack_types: Labels | None = None
    """Each row's attack type (such as smurf, in the class dos), if the source has them."""
    unseen_categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each feature name, the categories in these rows that are not in the schema."""
    warnings: tuple[str, ...] = ()
    is_detected: NDArray[np.bool_] | None = None
    """For each row, whether a behaviour detector identified it as part of an attack.

    It is None except in a training table built from a sensor log, whose rows are in time order.
    """

    def __len__(self) -> int:
        return len(self.values)

    def take_rows(self, rows: RowSelector) -> Table:
        return replace(
            self,
            values=self.values[rows],
            labels=self.labels and self.labels.take_rows(rows),
            attack_types=self.attack_types and self.attack_types.take_rows(rows),
            is_detected=None if self.is_detected is None else self.is_detected[rows],
        )

    def select_features(self, names: Collection[str]) -> Table:
        indices = [index for index, name in enumerate(self.schema.names) if name in names]
        return replace(
            self, schema=self.schema.select_features(names), values=self.values.take(indices, 1)
        )

    def get_value(self, row: int, feature_index: int) -> str | float | None:
        """Return one decoded value: a category name, a number, or None if it is missing."""
        feature = self.schema.features[feature_index]
        value = float(self.values[row, feature_index])
        if feature.kind == "category":
            return (*feature.categories, *self.unseen_categories.get(feature.name, ()))[int(value)]
        return None if np.isnan(value) else value
