"""Conversion of rows from any format to a validated matrix, with its errors and warnings."""

import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, starmap
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray
lazy import polars as pl

from picket.training.core.errors import InputError
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Table
from picket.training.tabular.cells import (
    CellError,
    LabelColumn,
    allows_non_finite,
    build_cell_type,
    format_value,
    get_bounds,
    read_category,
    read_number,
)
from picket.training.tabular.columns import ColumnMapping, list_headerless_layouts

type Matrix = NDArray[np.float64]
"""Shape (rows, features), in the schema's order. A category is stored as its code."""
type Row = Sequence[Any]
type LocationUnit = Literal["line", "record"]

CONVERSION_BATCH_ROWS = 2000
"""Rows converted in one call. Larger batches exceed the CPU cache and hold the GIL for longer."""
MAX_WARNINGS = 10
_MAX_EXTRA_COLUMNS = 1000
_MAX_LISTED_NAMES = 5
_MAX_LISTED_FEATURES = 80
_MAPPING_CACHE_SIZE = 32


class Location(NamedTuple):
    """The part of an input that an error refers to. `file_name` is None for in-memory input."""

    file_name: str | None
    unit: LocationUnit | None = None
    number: int = 0

    def __str__(self) -> str:
        if self.unit is None:
            return self.file_name or "The input"
        position = f"{self.unit} {self.number}"
        return f"{self.file_name}, {position}" if self.file_name else position.capitalize()

    def build_error(self, reason: str, code: str, **details: Any) -> InputError:
        """Return an error whose details hold this location and, separately, `reason`."""
        if self.file_name:
            details["file"] = self.file_name
        if self.unit:
            details[f"{self.unit}_number"] = self.number
        return InputError(f"{self}: {reason}.", code=code, reason=reason, **details)


@dataclass(slots=True)
class ReadWarnings:
    """The unseen categories and extra columns that a reader has encountered in one batch.

    It also assigns the codes of the unseen categories, so `build_table` must attach them to the
    values that were encoded with it.
    """

    unseen_categories: dict[str, dict[str, int]] = field(default_factory=dict)
    """By feature name, the code assigned to each category that is not in the schema."""
    extra_columns: dict[str, None] = field(default_factory=dict)
    """An insertion-ordered set."""

    def encode_unseen_category(self, feature: Feature, name: str) -> int:
        """Return the code of `name`. New codes continue after those of `feature.categories`."""
        codes = self.unseen_categories.setdefault(feature.name, {})
        return codes.setdefault(name, len(feature.categories) + len(codes))

    def add_extra_columns(self, names: Iterable[str]) -> None:
        if len(self.extra_columns) < _MAX_EXTRA_COLUMNS:
            self.extra_columns.update(dict.fromkeys(names))

    def build_table(self, schema: Schema, values: Matrix) -> Table:
        """Return a table of `values` with the collected warnings, and reset this collector."""
        if not self.unseen_categories and not self.extra_columns:
            return Table(schema, values)
        unseen = {name: tuple(codes) for name, codes in self.unseen_categories.items()}
        messages = [
            f"Training never saw {name} {format_names(categories)}; scored as an unknown value."
            for name, categories in unseen.items()
        ]
        if self.extra_columns:
            messages.insert(0, f"Ignored extra fields: {format_names(self.extra_columns)}.")
        self.unseen_categories, self.extra_columns = {}, {}
        warnings = tuple(messages[:MAX_WARNINGS])
        return Table(schema, values, unseen_categories=unseen, warnings=warnings)


class RowConverter:
    """Validates and encodes rows whose cells are in the order of `schema`. Thread-safe."""

    def __init__(self, schema: Schema) -> None:
        features = schema.features
        self.schema = schema
        self.headerless_layouts = list_headerless_layouts(schema)
        self.category_codes = {
            index: _build_category_codes(feature)
            for index, feature in enumerate(features)
            if feature.kind == "category"
        }
        cell_types = map(build_cell_type, features)
        fields = [(f"field_{index}", cell_type) for index, cell_type in enumerate(cell_types)]
        self._row_type = msgspec.defstruct("Row", fields, array_like=True, gc=False)
        # "?" accepts any object, so "?7x" reserves eight bytes for a category's code.
        formats = ("d" if feature.kind == "number" else "?7x" for feature in features)
        self._pack_row = struct.Struct("=" + "".join(formats)).pack
        self._minimums, self._maximums = np.array(list(map(get_bounds, features))).T.copy()
        self._allows_missing = np.array(list(map(allows_non_finite, features)))
        self._mappings: dict[tuple[str, ...], ColumnMapping] = {}

    def map_columns(self, columns: tuple[str, ...]) -> ColumnMapping:
        """Return the cached mapping from the schema's features to `columns`."""
        mapping = self._mappings.get(columns)
        if mapping is None:
            if len(self._mappings) >= _MAPPING_CACHE_SIZE:
                self._mappings.clear()
            mapping = self._mappings[columns] = ColumnMapping.from_columns(self.schema, columns)
        return mapping

    def locate_features(
        self, columns: tuple[str, ...], file_name: str | None, warnings: ReadWarnings
    ) -> list[int]:
        """Return each feature's index in `columns`. Raises InputError if a feature is missing."""
        mapping = self.map_columns(columns)
        if None in mapping.indices:
            missing = mapping.find_missing_features(self.schema)
            raise build_missing_features_error(Location(file_name), missing)
        warnings.add_extra_columns(mapping.extra_columns)
        return [index for index in mapping.indices if index is not None]

    def convert_rows(
        self,
        rows: Sequence[Row],
        warnings: ReadWarnings,
        file_name: str | None,
        unit: LocationUnit,
        row_numbers: Sequence[int],
        *,
        strict_types: bool,
    ) -> Matrix:
        """Validate and encode `rows`. `file_name`, `unit` and `row_numbers` locate an error.

        With `strict_types`, a numeric feature rejects strings such as "12" and booleans.
        """
        valid_rows: list[Row] = []
        for row, number in zip(rows, row_numbers, strict=False):
            try:
                valid_row = astuple(msgspec.convert(row, self._row_type, strict=strict_types))
            except msgspec.ValidationError, UnicodeError:
                valid_row = self._read_cells(row, Location(file_name, unit, number), strict_types)
            valid_rows.append(valid_row)
        try:
            return self.stack_rows(valid_rows, warnings)
        except CellError:
            # Categories are validated by column, so search for the row with the invalid one.
            for row, number in zip(rows, row_numbers, strict=False):
                self._read_cells(row, Location(file_name, unit, number), strict_types)
            raise

    def stack_rows(self, rows: Sequence[Row], warnings: ReadWarnings) -> Matrix:
        """Encode rows whose cells match `build_cell_type`. Invalid categories raise CellError."""
        try:
            packed = bytearray().join(starmap(self._pack_row, rows))
        except struct.error:
            packed = bytearray().join(map(self._pack_nullable_row, rows))
        values = np.ndarray((len(rows), len(self._minimums)), np.float64, packed)
        for index, codes in self.category_codes.items():
            if len(rows) == 1 and rows[0][index] in codes:
                values[0, index] = codes[rows[0][index]]
            else:
                cells = list(map(itemgetter(index), rows))
                values[:, index] = self._encode_categories(index, cells, warnings)
        return values

    def convert_series(self, columns: list[pl.Series], warnings: ReadWarnings) -> Matrix | None:
        """Encode one polars column for each feature, or return None if any cell is unsupported.

        The caller then falls back to `convert_rows`, which parses the cell or reports its location.
        """
        transposed = np.empty((len(columns), len(columns[0])))
        for index, column in enumerate(columns):
            if index in self.category_codes:
                transposed[index] = 0
            elif column.dtype == pl.Float64:
                transposed[index] = column.to_numpy()
            else:
                return None
        if not len(columns[0]) or not self._is_within_bounds(transposed.T):
            return None
        for index in self.category_codes:
            column = columns[index].cast(pl.String).fill_null("")
            names = column.unique(maintain_order=True)
            try:
                codes = np.array(self._encode_categories(index, names.to_list(), warnings))
            except CellError:
                return None
            transposed[index] = codes[column.cast(pl.Enum(names)).to_physical().to_numpy()]
        return np.ascontiguousarray(transposed.T)

    def _encode_categories(
        self, feature_index: int, cells: Sequence[Any], warnings: ReadWarnings
    ) -> list[int]:
        known_codes = self.category_codes[feature_index]
        try:
            return list(map(known_codes.__getitem__, cells))
        except KeyError:
            feature, codes = self.schema.features[feature_index], {}
            for cell in dict.fromkeys(cells):
                name = read_category(cell, feature)
                if name in known_codes:
                    codes[cell] = known_codes[name]
                else:
                    codes[cell] = warnings.encode_unseen_category(feature, name)
            return list(map(codes.__getitem__, cells))

    def _is_within_bounds(self, values: Matrix) -> bool:
        """Return whether `read_number` would accept every element of `values`."""
        minimums, maximums = np.fmin.reduce(values), np.fmax.reduce(values)
        has_missing_required_value = np.isnan(values).any(axis=0) & ~self._allows_missing
        is_out_of_range = (minimums < self._minimums) | (maximums > self._maximums)
        return not (is_out_of_range | has_missing_required_value).any()

    def _pack_nullable_row(self, row: Row) -> bytes:
        if None in row:
            row = [np.nan if cell is None else cell for cell in row]
        return self._pack_row(*row)

    def _read_cells(self, row: Row, location: Location, strict_types: bool) -> tuple[Any, ...]:
        cells: list[float | str] = []
        for cell, feature in zip(row, self.schema.features, strict=True):
            try:
                if feature.kind == "number":
                    cells.append(read_number(cell, feature, strict_types=strict_types))
                else:
                    read_category(cell, feature)
                    cells.append("" if cell is None else str(cell))
            except CellError as error:
                raise location.build_error(
                    f"{format_value(feature.name)} {error}",
                    "invalid_value",
                    column=feature.name,
                    expected=error.expected,
                    value=error.actual,
                ) from None
        return tuple(cells)


def format_names(names: Collection[str]) -> str:
    """Return the first few of `names`, quoted and comma-separated, for use in a message."""
    listed = ", ".join(map(format_value, islice(names, _MAX_LISTED_NAMES)))
    return f"{listed} and others" if len(names) > _MAX_LISTED_NAMES else listed


def build_field_count_error(
    location: Location, field_count: int, columns: Sequence[str], valid_counts: Iterable[int]
) -> InputError:
    """Return the error for a row of `field_count` fields that should have contained `columns`."""
    expected = sorted(valid_counts)
    reason = f"expected {' or '.join(map(str, expected))} fields, found {field_count}"
    if field_count < len(columns):
        reason += f"; the row ends before {format_value(columns[field_count])}"
    return location.build_error(reason, "wrong_field_count", expected=expected, value=field_count)


def build_missing_features_error(location: Location, missing: Sequence[Feature]) -> InputError:
    """Return the error for an input that lacks the `missing` features, or only its label."""
    if isinstance(missing[0], LabelColumn):
        reason = f"the label {format_value(missing[0].name)} is missing"
        return location.build_error(reason, "missing_label_column", column=missing[0].name)
    names = [feature.name for feature in missing if not isinstance(feature, LabelColumn)]
    listed = names[:_MAX_LISTED_FEATURES]
    reason = f"features that the model requires are missing: {', '.join(listed)}"
    if len(names) > len(listed):
        reason += f" and {len(names) - len(listed)} more"
    if any(feature.windowed for feature in missing):
        reason += ". Window features are computed from a raw sensor log, not from single records"
        return location.build_error(reason, "missing_window_features", features=listed)
    return location.build_error(reason, "missing_features", features=listed)


def _build_category_codes(feature: Feature) -> dict[str, int]:
    """Map each category to its code, adding the upper-case forms that KDD and Zeek use."""
    codes = {name: code for code, name in enumerate(feature.categories)}
    lower_case_names = (name for name in codes if name.isascii() and name.islower())
    return {name.upper(): codes[name] for name in lower_case_names} | codes
