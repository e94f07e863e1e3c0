"""Detects the format of a source from its content, and reads it as a table or as batches."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.addresses import Network
from picket.training.data.schema import DIFFICULTY_COLUMN_NAMES, Schema
from picket.training.data.sources import HEAD_BYTES, Document, Source
from picket.training.data.table import Labels, Table
from picket.training.loading.inputs import open_inputs
from picket.training.tabular.columns import SchemaDecisions, TableOptions, normalise_name
from picket.training.tabular.converter import ReadWarnings, RowConverter
from picket.training.tabular.delimited import open_arff, open_csv
from picket.training.tabular.json_reader import open_json, open_ndjson
from picket.training.tabular.labels import (
    LABEL_COLUMN_NAMES,
    append_label_feature,
    build_missing_label_error,
    compact_labels,
    concatenate_labels,
    drop_unused_labels,
    find_label_column,
    find_labelled_rows,
    map_labels_to_classes,
)
from picket.training.tabular.reader import (
    DEFAULT_LIMITS,
    ReadLimits,
    TableReader,
    iter_text_chunks,
    open_text,
)
from picket.training.tabular.training_table import build_training_table
lazy from picket.training.loading.log_table import build_log_table
lazy from picket.training.loading.sensor_data import (
    ReadError,
    ReadReport,
    read_sensor_data,
    read_sensor_parts,
)
lazy from picket.training.loading.sensor_logs import iter_feature_batches
lazy from picket.training.tabular.parquet import open_parquet
lazy from picket.training.tabular.spreadsheet import open_spreadsheet

type ReportCallback = Callable[[ReadReport], None]
"""Receives the report of an input after it has been read."""

_DEFAULT_OPTIONS = TableOptions()
_ARFF_START = re.compile(rb"(?:%.*+\s*+)*+@relation", re.I)
_JSON_START = re.compile(rb'\{\s*["}]|\[\s*[\[{\]"\d-]')
_JSON_AFTER_TEXT_LINE = re.compile(rb'(?![\[{])[^\n]*+\n\s*+\[?\s*+\{\s*+"')
_NDJSON_LINE = re.compile(rb'(?:\{(?!.*"records").*\}|\[(?!\s*[\[{]).*\])[ \t]*(?:[\r\n]|$)')


@dataclass(slots=True)
class SkippedInput:
    """The names of the table files that were empty, or whose last line was truncated."""

    empty_files: list[str] = field(default_factory=list)
    truncated_files: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.empty_files or self.truncated_files)

    def to_report(self) -> ReadReport:
        errors = [
            ReadError(name, None, "the last line is truncated") for name in self.truncated_files
        ]
        report = ReadReport(malformed_line_count=len(errors), errors=errors)
        report.skipped_files.update("empty" for _ in self.empty_files)
        return report


def read_training_table(
    sources: Sequence[Source],
    options: TableOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
    *,
    limits: ReadLimits = DEFAULT_LIMITS,
    internal_networks: Sequence[Network] = (),
) -> tuple[Table, SchemaDecisions]:
    """Read `sources` into one table with an inferred schema, and report the decisions made.

    The first source determines the schema. The others must have its features, in any order, and
    be of the same kind: all tables, or all from one kind of sensor. `internal_networks`
    is passed to `build_log_table`.
    """
    if not sources:
        raise InputError("There is no file to train on.", code="no_records")
    inputs = open_inputs(sources, progress)
    if inputs.kind:
        data = read_sensor_data(inputs, label_column=options.label)
        return build_log_table(data, options, internal_networks)
    skipped = SkippedInput()
    with closing(inputs), closing(iter_readers(inputs.documents, skipped, limits)) as readers:
        table, decisions = build_training_table(readers, options, limits)
    if skipped:
        decisions = replace(
            decisions, notes=(*skipped.to_report().format_notes(), *decisions.notes)
        )
    return table, decisions


def read_batches(
    source: Source,
    schema: Schema,
    *,
    labelled: bool = False,
    classes: Sequence[str] = (),
    limits: ReadLimits = DEFAULT_LIMITS,
    on_report: ReportCallback | None = None,
) -> Iterator[Table]:
    """Yield the records of `source` in order, as tables of `schema`.

    The codes of labels and of unseen categories are local to each batch.

    Args:
        labelled: Also read the labels, which the source must have.
        classes: The model's class names. A label that differs only in case gets their spelling.
    """
    inputs = open_inputs([source], schema=schema)
    if inputs.kind:
        report = ReadReport()
        parts = read_sensor_parts(inputs, report, label_column=schema.label_column)
        batches = iter_feature_batches(parts, schema, labelled=labelled, in_input_order=True)
        yield from (batch.table for batch in batches)
        if on_report:
            on_report(report)
    else:
        skipped = SkippedInput()
        with closing(inputs), closing(iter_readers(inputs.documents, skipped, limits)) as readers:
            for reader in readers:
                yield from read_table_batches(reader, schema, labelled, classes)
        if on_report and skipped:
            on_report(skipped.to_report())


def read_table(
    source: Source,
    schema: Schema,
    *,
    labelled: bool = False,
    classes: Sequence[str] = (),
    limits: ReadLimits = DEFAULT_LIMITS,
) -> Table:
    """Return the batches of `read_batches` as one table, with a warning for skipped input."""
    reports: list[ReadReport] = []
    batches = list(
        read_batches(
            source,
            schema,
            labelled=labelled,
            classes=classes,
            limits=limits,
            on_report=reports.append,
        )
    )
    if not batches:
        raise InputError(f"{source.name} contains no records.", code="no_records")
    warnings = ReadWarnings()
    for batch in batches:
        _reencode_unseen_categories(batch, warnings)
    table = warnings.build_table(schema, np.concatenate([batch.values for batch in batches]))
    table.warnings += tuple(note for report in reports for note in report.format_notes())
    if labelled:
        table.labels = _merge_labels([batch.labels for batch in batches], schema)
        if any(batch.attack_types for batch in batches):
            attack_types = [batch.attack_types or batch.labels for batch in batches]
            table.attack_types = _merge_labels(attack_types, schema)
    return table


def iter_readers(
    documents: Iterable[Document], skipped: SkippedInput, limits: ReadLimits = DEFAULT_LIMITS
) -> Generator[TableReader]:
    """Yield a reader for each non-empty document, and record what is not read in `skipped`.

    Raises:
        InputError: All of `documents` are empty.
    """
    has_reader = False
    for document in documents:
        if len(document.head) < HEAD_BYTES and not document.head.removeprefix(BOM_UTF8).strip():
            skipped.empty_files.append(document.name)
            continue
        has_reader = True
        on_truncated = partial(skipped.truncated_files.append, document.name)
        with _open_table(document, limits, on_truncated) as reader:
            yield reader
    if skipped.empty_files and not has_reader:
        raise InputError(f"{skipped.empty_files[0]} contains no records.", code="no_records")


@contextmanager
def _open_table(
    document: Document, limits: ReadLimits, on_truncated: Callable[[], None]
) -> Iterator[TableReader]:
    """Open a Parquet, ARFF, CSV, NDJSON or JSON document, as determined by its first bytes."""
    name, head = document.name, document.head.removeprefix(BOM_UTF8).lstrip()
    if head.startswith(b"PAR1"):
        with open_parquet(document) as reader:
            yield reader
        return
    if head.startswith(b"PK\x03\x04"):
        yield open_spreadsheet(document, limits)
        return
    if b"\0" in head:
        raise InputError(
            f"{name} is neither UTF-8 text, Parquet nor .xlsx, plain or compressed with zip, gzip,"
            " bzip2, xz or zstd. If it is UTF-16 or another spreadsheet format, save it as UTF-8"
            " CSV.",
            code="unsupported_format",
        )
    with open_text(document.stream) as text:
        chunks = iter_text_chunks(text, name, limits.chunk_size, add_final_newline=False)
        if _ARFF_START.match(head):
            yield open_arff(chunks, name, limits, on_truncated)
        elif _JSON_AFTER_TEXT_LINE.match(head):
            message = f"{name} contains JSON, but its first line is not JSON. Remove that line."
            raise InputError(message, code="invalid_json", line_number=1)
        elif not _JSON_START.match(head):
            yield open_csv(chunks, name, limits, on_truncated)
        elif _NDJSON_LINE.match(head):
            yield open_ndjson(chunks, name, on_truncated)
        else:
            yield open_json(text, name)


def read_table_batches(
    reader: TableReader, schema: Schema, labelled: bool = False, classes: Sequence[str] = ()
) -> Iterator[Table]:
    """Yield the records of one open table. See `read_batches`."""
    converter, warnings = RowConverter(schema), ReadWarnings()
    columns = reader.resolve_columns(converter)
    if labelled:
        label = find_label_column(columns, schema, reader.name)
        converter = RowConverter(append_label_feature(schema, label))
    # Files commonly contain these columns, so they cause no warning.
    label_key = normalise_name(schema.label_column or "label")
    ignored_names = {label_key, *LABEL_COLUMN_NAMES, *DIFFICULTY_COLUMN_NAMES}
    has_rows = has_labels = False
    for values in reader.read_matrices(converter, columns, warnings):
        has_rows = True
        warnings.extra_columns = {
            name: None
            for name in warnings.extra_columns
            if normalise_name(name) not in ignored_names
        }
        if not labelled:
            yield warnings.build_table(schema, values)
            continue
        label_names = tuple(warnings.unseen_categories.pop(label))
        raw_labels = Labels(label_names, values[:, -1].astype(np.int32))
        is_labelled = find_labelled_rows(raw_labels, schema, classes)
        if not is_labelled.any():
            continue
        if not is_labelled.all():
            values = values[is_labelled]
            raw_labels = drop_unused_labels(raw_labels.take_rows(is_labelled))
        has_labels = True
        class_names = (schema.normal_class, *classes)
        labels, attack_types = map_labels_to_classes(raw_labels, schema, class_names)
        table = warnings.build_table(schema, np.ascontiguousarray(values[:, :-1]))
        yield replace(table, labels=labels, attack_types=attack_types)
    if labelled and has_rows and not has_labels:
        raise build_missing_label_error(reader.name, label)


def _reencode_unseen_categories(batch: Table, warnings: ReadWarnings) -> None:
    """Replace the batch's own codes of unseen categories, in place, with those of `warnings`."""
    for name, categories in batch.unseen_categories.items():
        index = batch.schema.names.index(name)
        feature, column = batch.schema.features[index], batch.values[:, index]
        codes = np.array([warnings.encode_unseen_category(feature, value) for value in categories])
        is_unseen = column >= len(feature.categories)
        column[is_unseen] = codes[column[is_unseen].astype(int) - len(feature.categories)]


def _merge_labels(batches: Sequence[Labels | None], schema: Schema) -> Labels:
    return compact_labels(concatenate_labels(list(filter(None, batches))), schema.normal_class)
