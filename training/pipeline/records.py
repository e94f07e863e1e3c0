"""Reads records, from request bodies or files, for a model that was trained on a table.

The records already contain their features. Their addresses and target port, if the table has such
columns, are read separately.
"""

import csv
import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from picket.training.core.errors import InputError
from picket.training.data.addresses import format_address, pack_address
from picket.training.data.column_roles import find_endpoint_columns
from picket.training.data.connections import MalformedLine
from picket.training.data.events import LineErrors
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Table
from picket.training.sensors.readers import HEAD_BYTES
from picket.training.tabular.columns import normalise_name
from picket.training.tabular.converter import ReadWarnings, RowConverter
from picket.training.tabular.delimited import Dialect, HeaderInfo
from picket.training.tabular.reader import TableReader
from picket.training.tabular.records import RecordDecoder

LINE_BATCH_SIZE = 8192
MAX_MALFORMED_LINES = 1000
"""Each one costs a binary search, so an input with more is rejected."""
SAMPLE_LINE_COUNT = 8

_ENDPOINT_SCHEMA = pl.Schema({"source": pl.String(), "target": pl.String(), "port": pl.UInt16()})
_BLANK_BYTES = b" \t\r\n,;"


class RecordBatch(NamedTuple):
    """Decoded records. All fields have the same rows."""

    table: Table
    endpoints: pl.DataFrame | None
    """`source`, `target` and `port`, which are null unless a record has two valid addresses."""


def read_table_records(reader: TableReader, schema: Schema) -> Iterator[RecordBatch]:
    """Yield the records of a table file in any format, with their endpoints if it has them."""
    columns = reader.resolve_columns(RowConverter(schema))
    column_by_role = find_endpoint_columns(columns)
    names = [column_by_role.get(role, "") for role in _ENDPOINT_SCHEMA]
    # An endpoint column that is not a feature is read as an additional categorical one.
    feature_keys = list(map(normalise_name, schema.names))
    added = tuple(
        Feature(name, "category", 0, optional=True)
        for name in names
        if name and normalise_name(name) not in feature_keys
    )
    extended = replace(schema, features=schema.features + added)
    index_by_key = {normalise_name(name): index for index, name in enumerate(extended.names)}
    indices = [index_by_key.get(normalise_name(name)) for name in names]
    warnings = ReadWarnings()
    for values in reader.read_matrices(RowConverter(extended), columns, warnings):
        table = replace(warnings.build_table(extended, values), warnings=())
        endpoints = None
        if column_by_role:
            cells = (_format_column(table, index) for index in indices)
            rows = list(map(_parse_endpoints, *cells, strict=True))
            endpoints = pl.DataFrame(rows, _ENDPOINT_SCHEMA, orient="row")
        yield RecordBatch(replace(table.select_features(schema.names), schema=schema), endpoints)


def has_valid_record(body: bytes, decoder: RecordDecoder) -> bool:
    """Return whether one of the first SAMPLE_LINE_COUNT lines of `body` is a valid record."""
    sample = b"".join(body[:HEAD_BYTES].splitlines(keepends=True)[:SAMPLE_LINE_COUNT])
    try:
        return any(read_record_batches(sample, decoder, LineErrors(), model_name=None))
    except InputError:
        return False


def read_record_batches(
    body: bytes, decoder: RecordDecoder, line_errors: LineErrors, model_name: str | None
) -> Iterator[RecordBatch]:
    """Yield the valid records of `body`, one per line, and add the others to `line_errors`.

    The decoder stops at its first error, so a range of lines that fails is bisected.

    Raises:
        InputError: No record is valid, or more than MAX_MALFORMED_LINES are malformed.
    """
    reader = _RecordReader(body, decoder)
    pending_ranges = [
        (start, min(start + LINE_BATCH_SIZE, reader.line_count))
        for start in reversed(range(reader.header_line_count, reader.line_count, LINE_BATCH_SIZE))
    ]
    errors: list[MalformedLine] = []
    has_records = False
    while pending_ranges and len(errors) <= MAX_MALFORMED_LINES:
        start, end = pending_ranges.pop()
        try:
            batch = reader.decode_lines(start, end)
        except InputError as error:
            if end - start == 1:
                # The location in the full message is relative to the range, so omit it.
                errors.append(MalformedLine(end, error.details.get("reason", str(error))))
            else:
                middle = (start + end) // 2
                pending_ranges += [(middle, end), (start, middle)]
            continue
        if batch:
            has_records = True
            yield batch
    if pending_ranges or (errors and not has_records):
        raise InputError(
            f"expected one record per line in the schema of model {model_name!r}; "
            f"line {errors[0].line_number}: {errors[0].message}",
            code="invalid_records",
            line_number=errors[0].line_number,
        )
    for malformed_line in errors:
        line_errors.add_error(malformed_line.line_number, malformed_line.message)


class _RecordReader:
    """Decodes any range of a body's lines, under the header at the start of the body."""

    def __init__(self, body: bytes, decoder: RecordDecoder) -> None:
        self._lines = body.splitlines(keepends=True)
        self._decoder = decoder
        head = b"\n".join(body[:HEAD_BYTES].splitlines()).decode("utf-8-sig", errors="replace")
        self._is_json = any(line.lstrip(" \t").startswith(("[", "{")) for line in head.split("\n"))
        self._dialect = Dialect.from_sample(head)
        try:
            header = HeaderInfo.detect_header("" if self._is_json else f"{head}\n", self._dialect)
        except csv.Error as error:
            raise InputError(f"the body is not valid CSV: {error}", code="invalid_csv") from None
        self._column_names = header.column_names or []
        self.line_count = len(self._lines)
        self.header_line_count = 0
        self._header_line = b""
        if self._column_names:
            self.header_line_count = header.line_count
            self._header_line = self._lines[header.line_count - 1].removeprefix(BOM_UTF8)

    def decode_lines(self, start: int, end: int) -> RecordBatch | None:
        """Decode lines[start:end]. Return None if they are all blank or repeat the header."""
        ignored = (b"", self._header_line.strip(_BLANK_BYTES))
        lines = [line for line in self._lines[start:end] if line.strip(_BLANK_BYTES) not in ignored]
        if not lines:
            return None
        decode = self._decoder.decode_ndjson if self._is_json else self._decoder.decode_csv
        table = decode(self._header_line + b"".join(lines))
        if len(table) != len(lines):
            # The CSV decoder skips an invalid first line, which it takes for a title.
            raise InputError("the line is not exactly one record", code="invalid_records")
        return RecordBatch(table, self._extract_endpoints(lines))

    def _extract_endpoints(self, lines: list[bytes]) -> pl.DataFrame | None:
        """Return each line's source, target and port, or None if an address has no column.

        The decoder discards these fields, since they are not features, so they are parsed again.
        """
        if not (column_by_role := find_endpoint_columns(self._parse_fields(lines[0]))):
            return None
        columns = [column_by_role.get(role, "") for role in _ENDPOINT_SCHEMA]
        rows = [
            _parse_endpoints(*(str(fields.get(column)).strip() for column in columns))
            for fields in map(self._parse_fields, lines)
        ]
        return pl.DataFrame(rows, _ENDPOINT_SCHEMA, orient="row")

    def _parse_fields(self, line: bytes) -> dict[str, object]:
        text = line.decode("utf-8-sig", errors="replace").rstrip("\r\n")
        try:
            if self._is_json:
                return fields if isinstance(fields := json.loads(text), dict) else {}
            values = next(self._dialect.create_reader(f"{text}\n"))
        except ValueError, csv.Error:
            return {}
        return dict(zip(self._column_names, values, strict=False))


def _format_column(table: Table, index: int | None) -> list[str]:
    if index is None:
        return [""] * len(table)
    feature, column = table.schema.features[index], table.values[:, index]
    if feature.kind == "number":
        return list(map(str, column.tolist()))
    names = (*feature.categories, *table.unseen_categories.get(feature.name, ()))
    return [names[code] for code in column.astype(int).tolist()]


def _parse_endpoints(
    source: str, target: str, port: str
) -> tuple[str | None, str | None, int | None]:
    """Return the canonical addresses and the port number. An ICMP flow has no valid port."""
    packed_source, packed_target = pack_address(source), pack_address(target)
    if not (packed_source and packed_target):
        return None, None, None
    digits = port.removesuffix(".0")
    is_port = digits.isdecimal() and len(digits) <= 5 and int(digits) < 2**16
    port_number = int(digits) if is_port else None
    return format_address(packed_source), format_address(packed_target), port_number
