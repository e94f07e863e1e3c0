"""Reads tabular training files into one table, and finalises its schema from all of the rows."""

import io
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import IO

import numpy as np
from numpy.typing import NDArray

from picket.training.core.errors import InputError, LimitError
from picket.training.data.schema import KDD_CLASSES, Feature, Schema
from picket.training.data.table import Labels, Table
from picket.training.tabular.cells import format_value, parse_number
from picket.training.tabular.columns import (
    ColumnDecision,
    ColumnRole,
    SchemaDecisions,
    TableOptions,
    normalise_name,
)
from picket.training.tabular.converter import Matrix, ReadWarnings, RowConverter, format_names
from picket.training.tabular.labels import (
    LABEL_COLUMN_NAMES,
    append_label_feature,
    drop_unused_labels,
    find_label_column,
    find_labelled_rows,
    find_normal_class,
    get_kdd_class,
    is_unlabelled,
    map_labels_to_classes,
    matches_label,
    normalise_label,
)
from picket.training.tabular.reader import ReadLimits, TableReader
from picket.training.tabular.schema_inference import (
    ProvisionalSchema,
    detect_label_leak,
    detect_numeric_leak,
    infer_schema,
    is_row_index,
    is_traffic_attribute,
)

MAX_CLASSES = 100
MAX_CATEGORIES = 1000
_FLOW_EXPORT_KINDS = ("nfdump", "argus", "vpc")
"""In these sources, counters are always optional: either direction of a flow can be missing."""
_MAX_LEAK_SAMPLE_ROWS = 100_000
_COPY_BATCH_ROWS = 50_000


class MatrixBuffer:
    """An append-only matrix that moves to a temporary file when it exceeds `max_memory_bytes`."""

    def __init__(self, column_count: int, max_memory_bytes: int) -> None:
        self._column_count, self._row_count = column_count, 0
        self._max_memory_bytes = max_memory_bytes
        self._file: IO[bytes] = io.BytesIO()

    def append_rows(self, rows: Matrix) -> None:
        try:
            if isinstance(self._file, io.BytesIO) and self._file.tell() > self._max_memory_bytes:
                memory_file, self._file = self._file, tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(memory_file.getbuffer())
            self._file.write(np.ascontiguousarray(rows).data)
            self._file.flush()
        except OSError as error:
            raise LimitError(
                f"Cannot store the table in {tempfile.gettempdir()}: {error.strerror}."
                " Set TMPDIR to a directory with more free space.",
                code="temporary_storage_failed",
            ) from error
        self._row_count += len(rows)

    def to_matrix(self) -> Matrix:
        """Return a writable view of the rows, which remains valid after `close`."""
        shape = (self._row_count, self._column_count)
        if isinstance(self._file, io.BytesIO):
            return np.ndarray(shape, np.float64, self._file.getbuffer())
        return np.asarray(np.memmap(self._file, np.float64, "r+", shape=shape))

    def close(self) -> None:
        # A memory map outlives its file, but a view of a BytesIO needs it to stay open.
        if not isinstance(self._file, io.BytesIO):
            self._file.close()


def build_training_table(
    readers: Iterator[TableReader], options: TableOptions, limits: ReadLimits
) -> tuple[Table, SchemaDecisions]:
    """Infer a schema from the first of `readers`, then read the rows of all of them."""
    first_reader = next(readers)
    provisional = infer_schema(first_reader, options)
    _require_features(provisional.schema, provisional.exclusions)
    try:
        table, notes = _read_rows(chain([first_reader], readers), provisional, options, limits)
    except InputError as error:
        raise _add_option_hint(error, provisional.schema) from None
    table = _resolve_untyped_columns(table, provisional.untyped_columns)
    exclusions = provisional.exclusions | _find_exclusions(table, provisional.forced_columns)
    if provisional.schema.label_column and not table.schema.label_column:
        exclusions[provisional.schema.label_column] = "contains no labels"
    _require_features(table.schema, exclusions)
    table = finalise_features(_remove_features(table, exclusions, limits))
    schema = table.schema
    features = {feature.name: feature for feature in schema.features}
    columns = tuple(
        _describe_column(name, number, features.get(name), exclusions)
        for number, name in enumerate(provisional.columns, 1)
    )
    label_column, normal_class = schema.label_column, schema.normal_class
    return table, SchemaDecisions(schema.source, label_column, normal_class, columns, notes)


def finalise_features(table: Table) -> Table:
    """Return `table` with a schema that describes its rows, re-encoding categories in place.

    A feature's categories are those that occur, sorted. A feature stays optional only if it has
    an empty category or a non-finite number.
    """
    has_non_finite = np.zeros(len(table.schema.features), bool)
    if any(feature.optional for feature in table.schema.features):
        for batch in _iter_row_batches(table.values):
            has_non_finite |= ~np.isfinite(batch).all(axis=0)
    features = []
    for index, feature in enumerate(table.schema.features):
        if feature.kind == "number":
            may_be_unknown = table.schema.source in _FLOW_EXPORT_KINDS and not feature.windowed
            is_optional = may_be_unknown or bool(has_non_finite[index])
            features.append(replace(feature, optional=is_optional))
            continue
        names = (*feature.categories, *table.unseen_categories.get(feature.name, ()))
        codes = table.values[:, index].astype(np.intp)
        sorted_codes = sorted(np.flatnonzero(np.bincount(codes)), key=names.__getitem__)
        new_codes = np.zeros(len(names))
        new_codes[sorted_codes] = np.arange(len(sorted_codes))
        table.values[:, index] = new_codes[codes]
        categories = tuple(names[code] for code in sorted_codes)
        features.append(replace(feature, categories=categories, optional="" in categories))
    schema = replace(table.schema, features=tuple(features))
    return replace(table, schema=schema, unseen_categories={})


def _read_rows(
    readers: Iterable[TableReader],
    provisional: ProvisionalSchema,
    options: TableOptions,
    limits: ReadLimits,
) -> tuple[Table, tuple[str, ...]]:
    """Return all rows, with every category in `unseen_categories`, and notes for the user."""
    schema, warnings = provisional.schema, ReadWarnings()
    feature_count, skipped_count = len(schema.features), 0
    allow_empty_label = provisional.has_empty_labels or "" in options.ignore_labels
    code_by_label: dict[str, int] = {}
    label_codes: list[NDArray[np.int32]] = []
    with closing(MatrixBuffer(feature_count, limits.max_memory_bytes)) as buffer:
        for values, label_names in _iter_batches(readers, schema, warnings, allow_empty_label):
            if schema.label_column:
                # Translate the batch's label codes to the table's, with -1 for ignored labels.
                table_codes = [
                    -1
                    if _is_ignored_label(name, options.ignore_labels, schema)
                    else code_by_label.setdefault(name, len(code_by_label))
                    for name in label_names
                ]
                codes = np.array(table_codes, np.int32)[values[:, -1].astype(np.intp)]
                if -1 in table_codes:
                    skipped_count += int((codes < 0).sum())
                    values, codes = values[codes >= 0], codes[codes >= 0]
                label_codes.append(codes)
                _check_class_count(code_by_label, options, schema.label_column)
            buffer.append_rows(values[:, :feature_count])
        unseen = {name: tuple(codes) for name, codes in warnings.unseen_categories.items()}
        table = Table(schema, buffer.to_matrix(), unseen_categories=unseen)
    if not len(table):
        raise InputError("There are no records to train on.", code="no_records")
    notes = []
    if options.ignore_labels:
        notes.append(f"Skipped {skipped_count:,} rows with an ignored label.")
    notes += _describe_added_columns(warnings.extra_columns, provisional)
    if not schema.label_column:
        return table, (*notes, "No label column was found. If there is one, set the label option.")

    raw_labels = Labels(tuple(code_by_label), np.concatenate(label_codes))
    if not options.normal_patterns and all(map(is_unlabelled, raw_labels.names)):
        note = f"Column {schema.label_column!r} names no class, so the table is unlabelled."
        return replace(table, schema=replace(schema, label_column=None)), (*notes, note)
    normal_class = find_normal_class(raw_labels.names, options.normal_patterns, schema.label_column)
    if schema.source == "kdd":
        normal_class = get_kdd_class(normal_class)
    schema = replace(schema, normal_class=normal_class, normal_patterns=options.normal_patterns)
    is_labelled = find_labelled_rows(raw_labels, schema)
    if not is_labelled.all():
        notes.append(f"Skipped {(~is_labelled).sum():,} unlabelled or Background rows.")
        table = replace(table, values=_copy_rows(table.values, is_labelled, limits))
        raw_labels = drop_unused_labels(raw_labels.take_rows(is_labelled))
    labels, attack_types = map_labels_to_classes(raw_labels, schema)
    if attack_types:
        notes += [
            f"{name!r} is not a KDD attack or class, so it is treated as a separate class."
            for name in labels.names
            if name not in KDD_CLASSES
        ]
    return replace(table, schema=schema, labels=labels, attack_types=attack_types), tuple(notes)


def _iter_batches(
    readers: Iterable[TableReader], schema: Schema, warnings: ReadWarnings, allow_empty_label: bool
) -> Iterator[tuple[Matrix, tuple[str, ...]]]:
    """Yield each matrix, with any label code in its last column, and the names of those codes."""
    converter = RowConverter(schema)
    for reader in readers:
        columns = reader.resolve_columns(converter)
        if schema.label_column is None:
            for values in reader.read_matrices(converter, columns, warnings):
                yield values, ()
            continue
        label = find_label_column(columns, schema, reader.name)
        labelled_schema = append_label_feature(schema, label, optional=allow_empty_label)
        for values in reader.read_matrices(RowConverter(labelled_schema), columns, warnings):
            yield values, tuple(warnings.unseen_categories.pop(label))


def _is_ignored_label(label: str, patterns: tuple[str, ...], schema: Schema) -> bool:
    is_ignored_class = schema.source == "kdd" and matches_label(get_kdd_class(label), patterns)
    return is_ignored_class or matches_label(label, patterns)


def _check_class_count(labels: Iterable[str], options: TableOptions, column: str) -> None:
    classes = {
        "normal" if matches_label(label, options.normal_patterns) else normalise_label(label)
        for label in labels
        if not is_unlabelled(label)
    }
    if len(classes) > MAX_CLASSES:
        raise LimitError(
            f"Column {column!r} contains more than {MAX_CLASSES} classes, so it is unlikely to be"
            " the label. Set `label` to the correct column.",
            code="too_many_classes",
            column=column,
            option="label",
        )


def _describe_added_columns(names: Iterable[str], provisional: ProvisionalSchema) -> list[str]:
    """Return a note on columns that only later records have. A label among them is an error."""
    known_keys = set(map(normalise_name, provisional.columns))
    added = [name for name in names if normalise_name(name) not in known_keys]
    label_columns = [name for name in added if normalise_name(name) in LABEL_COLUMN_NAMES]
    if label_columns and not provisional.schema.label_column:
        raise InputError(
            f"The first records have no label, but later ones have {format_value(label_columns[0])}"
            ", so their attacks would be learned as normal. Label all of the records or none.",
            code="partially_labelled",
            column=label_columns[0],
        )
    return [f"Excluded, as the first records lack them: {format_names(added)}."] if added else []


def _add_option_hint(error: InputError, schema: Schema) -> InputError:
    """Extend an invalid-value error with the option that resolves it, if there is one."""
    if error.code != "invalid_value":
        return error
    column = error.details["column"]
    numeric_names = {feature.name for feature in schema.features if feature.kind == "number"}
    if column == schema.label_column:
        option, hint = "ignore_labels", 'To skip unlabelled rows, add "" to `ignore_labels`.'
    elif schema.source == "table" and column in numeric_names:
        option, hint = "categories", "Add a text column to `categories`, or exclude it with `drop`."
    else:
        return error
    return InputError(f"{error} {hint}", code=error.code, option=option, **error.details)


def _resolve_untyped_columns(table: Table, untyped_columns: Collection[str]) -> Table:
    """Convert the untyped columns that contain only numbers from categories to numbers."""
    features, unseen = list(table.schema.features), dict(table.unseen_categories)
    for index, feature in enumerate(features):
        if feature.name in untyped_columns:
            numbers = list(map(parse_number, unseen[feature.name]))
            if None not in numbers:
                table.values[:, index] = np.array(numbers)[table.values[:, index].astype(np.intp)]
                features[index] = replace(feature, kind="number")
                del unseen[feature.name]
    schema = replace(table.schema, features=tuple(features))
    return replace(table, schema=schema, unseen_categories=unseen)


def _find_exclusions(table: Table, forced_columns: set[str]) -> dict[str, str]:
    """Return the reason to exclude each feature whose values are unusable or leak the label."""
    sample = table.take_rows(slice(None, None, 1 + len(table) // _MAX_LEAK_SAMPLE_ROWS))
    exclusions = {}
    for index, name in enumerate(table.schema.names):
        category_count = len(table.unseen_categories.get(name, ()))
        if name in forced_columns:
            if category_count > MAX_CATEGORIES:
                raise LimitError(
                    f"Column {name!r} has {category_count:,} categories, but the maximum is"
                    f" {MAX_CATEGORIES:,}. Exclude it with `drop`.",
                    code="too_many_categories",
                    column=name,
                    option="drop",
                )
        elif category_count > MAX_CATEGORIES:
            exclusions[name] = f"text with over {MAX_CATEGORIES:,} distinct values"
        elif reason := _find_exclusion_reason(table, sample, index):
            exclusions[name] = reason
    return exclusions


def _find_exclusion_reason(table: Table, sample: Table, index: int) -> str | None:
    feature, names = table.schema.features[index], table.schema.names
    column, sampled_column = table.values[:, index], sample.values[:, index].copy()
    is_category = feature.kind == "category"
    if np.isnan(sampled_column).all() and np.isnan(column).all():
        return "empty"
    base_name = re.sub(r"\.\d+$", "", feature.name)
    if base_name != feature.name and base_name in names:
        base_column = table.values[:, names.index(base_name)]
        if np.array_equal(column, base_column, equal_nan=True):
            return f"duplicates {base_name}"
    if is_traffic_attribute(feature.name):
        return None
    if not is_category and (reason := detect_numeric_leak(sampled_column, len(table))):
        return reason
    if not is_category and is_row_index(sampled_column, column):
        return "a row id"
    if table.labels and sample.labels:
        # Confirm on the whole column, because the sample may have missed a rare class.
        reason = detect_label_leak(sampled_column, sample.labels, is_category=is_category)
        return reason and detect_label_leak(column, table.labels, is_category=is_category)
    return None


def _require_features(schema: Schema, exclusions: dict[str, str]) -> None:
    if all(name in exclusions for name in schema.names):
        reasons = "".join(f" {name}: {reason}." for name, reason in exclusions.items())
        message = f"Every column is excluded.{reasons} To use one as a feature, add it to `keep`."
        raise InputError(message, code="no_features", option="keep")


def _remove_features(table: Table, exclusions: Collection[str], limits: ReadLimits) -> Table:
    """Return `table` without the features in `exclusions`."""
    names = [name for name in table.schema.names if name not in exclusions]
    if len(names) == len(table.schema.names):
        return table
    indices = list(map(table.schema.names.index, names))
    batches = (batch.take(indices, axis=1) for batch in _iter_row_batches(table.values))
    values = _concatenate_batches(batches, len(indices), limits)
    return replace(table, schema=table.schema.select_features(names), values=values)


def _copy_rows(values: Matrix, is_selected: NDArray[np.bool_], limits: ReadLimits) -> Matrix:
    pairs = zip(_iter_row_batches(values), _iter_row_batches(is_selected), strict=True)
    batches = (batch[row_mask] for batch, row_mask in pairs)
    return _concatenate_batches(batches, values.shape[1], limits)


def _concatenate_batches(
    batches: Iterable[Matrix], column_count: int, limits: ReadLimits
) -> Matrix:
    """Concatenate `batches` one at a time, so that a memory-mapped table stays on disk."""
    with closing(MatrixBuffer(column_count, limits.max_memory_bytes)) as buffer:
        for batch in batches:
            buffer.append_rows(batch)
        return buffer.to_matrix()


def _iter_row_batches[T: np.generic](values: NDArray[T]) -> Iterator[NDArray[T]]:
    for start in range(0, len(values), _COPY_BATCH_ROWS):
        yield values[start : start + _COPY_BATCH_ROWS]


def _describe_column(
    name: str, number: int, feature: Feature | None, exclusions: dict[str, str]
) -> ColumnDecision:
    if feature is None:
        role: ColumnRole = "left out" if name in exclusions else "label"
        return ColumnDecision(name, number, role, exclusions.get(name, ""))
    remarks = [f"{len(feature.categories)} values"] if feature.categories else []
    if feature.optional:
        remarks.append("may be empty" if feature.categories else "may be empty or infinite")
    return ColumnDecision(name, number, feature.kind, ", ".join(remarks))
