"""Readers for JSON and NDJSON records.

The fast path uses a generated msgspec type to decode records that all have the same fields. If it
fails, the general path parses one record at a time in bounded memory and locates errors.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from operator import itemgetter
from typing import IO, Any

import msgspec
from msgspec.structs import astuple

from picket.training.core.errors import InputError, LimitError
from picket.training.tabular.cells import CellError, build_cell_type, format_value
from picket.training.tabular.columns import deduplicate_names, list_headerless_layouts
from picket.training.tabular.converter import (
    CONVERSION_BATCH_ROWS,
    Location,
    LocationUnit,
    Matrix,
    ReadWarnings,
    Row,
    RowConverter,
    build_field_count_error,
    build_missing_features_error,
)
from picket.training.tabular.reader import (
    MAX_LINE_CHARACTERS,
    SAMPLE_ROW_COUNT,
    TableReader,
    skip_truncated_line,
)

MAX_NESTING_DEPTH = 32
FAST_PATH_ERRORS = (msgspec.MsgspecError, CellError, ValueError, RecursionError)
"""The exceptions after which the input is read again by the general path."""

_DECODER_CACHE_SIZE = 16
_BUFFER_CHARACTERS = 2 * MAX_LINE_CHARACTERS
_SCALAR_TYPE = str | float | bool | None
_CONTAINER_TYPES = frozenset({list, dict})
_NON_WHITESPACE = re.compile(r"[^ \t\n\r]")
_RECORD_LIST_START = re.compile(r"\[\s*[\[{\]]")
_UNTERMINATED_STRING = re.compile(r'"(?:[^"\\]|\\.)*+\\?\Z', re.DOTALL)
# A very long integer is parsed as a float, so that validation can report it as infinite.
_JSON_DECODER = json.JSONDecoder(parse_int=lambda text: (int if len(text) < 300 else float)(text))


class UniformDecoder:
    """Decodes objects with exactly the keys in `columns` or, if `is_array`, arrays in that order.

    It accepts a subset of what the general path accepts. Everything else, including `columns`
    that lack a feature, raises one of `FAST_PATH_ERRORS`.
    """

    def __init__(self, converter: RowConverter, columns: tuple[str, ...], is_array: bool) -> None:
        features, mapping = converter.schema.features, converter.map_columns(columns)
        indices = [index for index in mapping.indices if index is not None]
        if len(indices) < len(features):
            raise ValueError("columns lacks a feature")
        field_types: list[Any] = [_SCALAR_TYPE] * len(columns)
        for index, feature in zip(indices, features, strict=True):
            field_types[index] = build_cell_type(feature)
        record_type: Any = msgspec.defstruct(
            "Record",
            [(f"field_{index}", field_type) for index, field_type in enumerate(field_types)],
            rename={f"field_{index}": name for index, name in enumerate(columns)},
            array_like=is_array,
            forbid_unknown_fields=True,
            gc=False,
        )
        self.decode_record = msgspec.json.Decoder(record_type).decode
        self.decode_list = msgspec.json.Decoder(list[record_type]).decode
        self._converter, self._extra_columns = converter, mapping.extra_columns
        self._select_features: Any = None
        if indices != list(range(len(columns))):
            # Given one index, itemgetter would return the cell and not a tuple.
            keys = indices if len(indices) > 1 else [slice(indices[0], indices[0] + 1)]
            self._select_features = itemgetter(*keys)

    def build_matrix(self, records: Sequence[msgspec.Struct], warnings: ReadWarnings) -> Matrix:
        """Encode the results of `decode_record` or `decode_list`."""
        rows = map(astuple, records)
        if self._select_features:
            rows = map(self._select_features, rows)
        values = self._converter.stack_rows(list(rows), warnings)
        if self._extra_columns:
            warnings.add_extra_columns(self._extra_columns)
        return values


class JsonReader:
    """Converts JSON records to matrices.

    A file may quote its numbers and end its arrays with a label. In-memory input, for which
    `file_name` is None, must match the record's JSON Schema exactly.
    """

    def __init__(self, converter: RowConverter, file_name: str | None) -> None:
        self._converter, self._file_name = converter, file_name
        allow_label = file_name is not None
        self._array_layouts = list_headerless_layouts(converter.schema, allow_label=allow_label)
        self._get_decoder = lru_cache(_DECODER_CACHE_SIZE)(partial(UniformDecoder, converter))

    def get_uniform_decoder(self, record: Any) -> UniformDecoder:
        """Return the decoder for records with the fields of `record`, or raise ValueError."""
        if isinstance(record, dict):
            return self._get_decoder(tuple(record), False)
        if isinstance(record, list) and len(record) in self._array_layouts:
            return self._get_decoder(self._array_layouts[len(record)], True)
        raise ValueError("record is neither an object nor an array of a valid length")

    def read_records(self, records: Iterable[Any], warnings: ReadWarnings) -> Iterator[Matrix]:
        """Convert records that are already parsed, using the general path."""
        return self._convert_records(enumerate(records, 1), warnings, "record")

    def read_lines(self, chunks: Iterable[str], warnings: ReadWarnings) -> Iterator[Matrix]:
        """Convert chunks of whole NDJSON lines."""
        line_offset = 0
        for chunk in chunks:
            lines = [] if chunk.isspace() else chunk.split("\n")
            for start in range(0, len(lines), CONVERSION_BATCH_ROWS):
                batch = lines[start : start + CONVERSION_BATCH_ROWS]
                if any(map(str.strip, batch)):
                    yield from self._convert_lines(batch, line_offset + start + 1, warnings)
            line_offset += chunk.count("\n")

    def _convert_lines(
        self, lines: list[str], first_line_number: int, warnings: ReadWarnings
    ) -> Iterable[Matrix]:
        non_blank_lines = list(filter(str.strip, lines))
        with suppress(*FAST_PATH_ERRORS):
            decoder = self.get_uniform_decoder(msgspec.json.decode(non_blank_lines[0]))
            records = list(map(decoder.decode_record, non_blank_lines))
            return [decoder.build_matrix(records, warnings)]
        numbered_records = _parse_lines(lines, first_line_number, self._file_name)
        return self._convert_records(numbered_records, warnings, "line")

    def _convert_records(
        self, records: Iterable[tuple[int, Any]], warnings: ReadWarnings, unit: LocationUnit
    ) -> Iterator[Matrix]:
        file_name = self._file_name
        convert_rows = partial(self._converter.convert_rows, strict_types=file_name is None)
        rows, row_numbers = [], []
        for number, record in records:
            row = self._extract_row(record, unit, number, warnings)
            rows.append(row)
            row_numbers.append(number)
            # A nested cell is invalid and may be large, so report it before buffering more rows.
            has_nested_cell = not _CONTAINER_TYPES.isdisjoint(map(type, row))
            if len(rows) == CONVERSION_BATCH_ROWS or has_nested_cell:
                yield convert_rows(rows, warnings, file_name, unit, row_numbers)
                rows, row_numbers = [], []
        if rows:
            yield convert_rows(rows, warnings, file_name, unit, row_numbers)

    def _extract_row(
        self, record: Any, unit: LocationUnit, number: int, warnings: ReadWarnings
    ) -> Row:
        """Return the cells of `record` in the schema's order, with None for absent features."""
        schema = self._converter.schema
        if isinstance(record, dict):
            columns, cells = tuple(record), list(record.values())
        elif not isinstance(record, list):
            reason = f"a record must be an object or an array, not {format_value(record)}"
            raise Location(self._file_name, unit, number).build_error(reason, "invalid_record")
        elif len(record) in self._array_layouts:
            columns, cells = self._array_layouts[len(record)], record
        else:
            location = Location(self._file_name, unit, number)
            raise build_field_count_error(location, len(record), schema.names, self._array_layouts)
        mapping = self._converter.map_columns(columns)
        if None in mapping.indices:
            missing = mapping.find_missing_features(schema)
            required = [feature for feature in missing if feature.windowed or not feature.optional]
            if required or len(missing) == len(schema.features):
                location = Location(self._file_name, unit, number)
                raise build_missing_features_error(location, required or missing)
        if mapping.extra_columns:
            warnings.add_extra_columns(mapping.extra_columns)
        return [None if index is None else cells[index] for index in mapping.indices]


class JsonStreamParser:
    """Parses a JSON document incrementally, holding at most a few records in memory."""

    def __init__(self, text: IO[str], file_name: str | None) -> None:
        self._text, self._location = text, Location(file_name)
        self._buffer, self._index, self._is_exhausted = "", 0, False
        self._discarded_characters = self._discarded_lines = 0

    def iter_records(self, warnings: ReadWarnings) -> Iterator[Any]:
        """Yield the records of `{"records": [...]}`, of a list, or of concatenated records."""
        if not self._peek_character():
            raise InputError(f"{self._location} is empty.", code="no_records")
        while character := self._peek_character():
            if character == "{":
                yield from self._parse_object(warnings)
            elif character != "[":
                raise self._build_syntax_error("expected a record or a list of records")
            elif _RECORD_LIST_START.match(self._buffer, self._index, self._index + 1000):
                yield from (self._parse_value() for _ in self._iter_items("[", "]"))
            else:
                yield self._parse_value()

    def _parse_object(self, warnings: ReadWarnings) -> Iterator[Any]:
        """Yield the items of the object's `records` list or, without one, the object itself."""
        fields, is_envelope, character_count = {}, False, 0
        for _ in self._iter_items("{", "}"):
            start_offset = self._offset
            if self._peek_character() != '"':
                raise self._build_syntax_error("expected a field name")
            key = self._parse_value()
            self._consume_character(":")
            if key == "records" and self._peek_character() == "[":
                is_envelope = True
                yield from (self._parse_value() for _ in self._iter_items("[", "]"))
                continue
            fields[key] = self._parse_value()
            character_count += self._offset - start_offset
            if character_count > _BUFFER_CHARACTERS:
                raise self._build_length_error()
        if is_envelope:
            warnings.add_extra_columns(fields)
        elif list(fields) == ["records"]:
            raise self._location.build_error("'records' must be a list", "invalid_record")
        else:
            yield fields

    def _parse_value(self) -> Any:
        self._peek_character()
        start = self._index
        try:
            value, end = _JSON_DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            # The value may be valid but extend beyond the buffer.
            if not self._is_exhausted and (
                error.pos - start > MAX_LINE_CHARACTERS
                or _UNTERMINATED_STRING.match(self._buffer, error.pos)
            ):
                raise self._build_length_error() from None
            self._index = error.pos
            raise self._build_syntax_error(error.msg) from None
        except RecursionError:
            raise _build_depth_error(self._location) from None
        self._index = end
        bracket_count = self._buffer.count("[", start, end) + self._buffer.count("{", start, end)
        if bracket_count > MAX_NESTING_DEPTH:
            _check_depth(value, self._location)
        return value

    def _iter_items(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once before each item of a list or an object. The caller parses the item."""
        self._consume_character(opening)
        if self._peek_character() != closing:
            yield
            while self._peek_character() == ",":
                self._index += 1
                yield
        self._consume_character(closing)

    def _consume_character(self, expected: str) -> None:
        if self._peek_character() != expected:
            raise self._build_syntax_error(f"expected '{expected}'")
        self._index += 1

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the input."""
        while True:
            self._fill_buffer()
            start, match = self._index, _NON_WHITESPACE.search(self._buffer, self._index)
            self._index = match.start() if match else len(self._buffer)
            if self._index == start:
                return self._buffer[start : start + 1]

    def _fill_buffer(self) -> None:
        if not self._is_exhausted and len(self._buffer) - self._index < _BUFFER_CHARACTERS:
            self._discarded_characters += self._index
            self._discarded_lines += self._buffer.count("\n", 0, self._index)
            chunk = self._text.read(_BUFFER_CHARACTERS)
            self._buffer = self._buffer[self._index :] + chunk
            self._index, self._is_exhausted = 0, not chunk

    @property
    def _offset(self) -> int:
        return self._discarded_characters + self._index

    def _build_syntax_error(self, message: str) -> InputError:
        line_number = self._discarded_lines + self._buffer.count("\n", 0, self._index) + 1
        location = Location(self._location.file_name, "line", line_number)
        reason = f"invalid JSON at character {self._offset + 1}: {message}"
        return location.build_error(reason, "invalid_json")

    def _build_length_error(self) -> LimitError:
        message = f"{self._location} has a record of over {MAX_LINE_CHARACTERS:,} characters."
        return LimitError(message, code="record_too_long", limit=MAX_LINE_CHARACTERS)


def open_json(text: IO[str], file_name: str) -> TableReader:
    """Open a JSON document that `JsonStreamParser.iter_records` accepts."""
    records = JsonStreamParser(text, file_name).iter_records(ReadWarnings())
    sample = list(islice(records, SAMPLE_ROW_COUNT))
    return _build_table_reader(file_name, sample, JsonReader.read_records, chain(sample, records))


def open_ndjson(
    chunks: Iterator[str], file_name: str, on_truncated: Callable[[], None]
) -> TableReader:
    """Open a file with one JSON record on each line, from chunks of whole lines.

    If the last line has no newline and is incomplete, it is skipped and `on_truncated` is called.
    """
    chunks = skip_truncated_line(chunks, lambda _, line: _is_unclosed_record(line), on_truncated)
    first_chunk = next(chunks, "")
    lines = first_chunk.split("\n", SAMPLE_ROW_COUNT)[:SAMPLE_ROW_COUNT]
    sample = [record for _, record in _parse_lines(lines, 1, file_name)]
    chunks = chain([first_chunk], chunks)
    return _build_table_reader(file_name, sample, JsonReader.read_lines, chunks)


def _is_unclosed_record(line: str) -> bool:
    text = line.strip()
    return text.startswith(("{", "[")) and text[0] + text[-1] not in ("{}", "[]")


def _build_table_reader[T](
    file_name: str,
    sample: list[Any],
    read_items: Callable[[JsonReader, Iterable[T], ReadWarnings], Iterator[Matrix]],
    items: Iterable[T],
) -> TableReader:
    """Return a reader of `items`. The `sample` records determine its columns."""

    def read_matrices(
        converter: RowConverter, _columns: tuple[str, ...], warnings: ReadWarnings
    ) -> Iterator[Matrix]:
        return read_items(JsonReader(converter, file_name), items, warnings)

    if sample and isinstance(sample[0], list):
        column_count = len(sample[0])
        arrays = [row for row in sample if isinstance(row, list) and len(row) == column_count]
        return TableReader(file_name, None, column_count, lambda: arrays, read_matrices)
    objects = [record for record in sample if isinstance(record, dict)]
    keys = tuple(dict.fromkeys(chain.from_iterable(objects)))

    def read_sample() -> list[Row]:
        return [list(map(record.get, keys)) for record in objects]

    return TableReader(file_name, deduplicate_names(keys), len(keys), read_sample, read_matrices)


def _parse_lines(
    lines: list[str], first_line_number: int, file_name: str | None
) -> list[tuple[int, Any]]:
    """Return the line number and the parsed value of each non-blank line."""
    records = []
    for line_number, line in enumerate(lines, first_line_number):
        if not line.strip():
            continue
        location = Location(file_name, "line", line_number)
        try:
            record = _JSON_DECODER.decode(line)
        except json.JSONDecodeError as error:
            reason = f"invalid JSON at column {error.colno}: {error.msg}"
            raise location.build_error(reason, "invalid_json") from None
        except RecursionError:
            raise _build_depth_error(location) from None
        _check_depth(record, location)
        records.append((line_number, record))
    return records


def _check_depth(value: Any, location: Location, depth: int = 0) -> None:
    if isinstance(value, list | dict):
        if depth >= MAX_NESTING_DEPTH:
            raise _build_depth_error(location)
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, list | dict):
                _check_depth(item, location, depth + 1)


def _build_depth_error(location: Location) -> LimitError:
    message = f"{location} is nested more than {MAX_NESTING_DEPTH} levels deep."
    return LimitError(message, code="nesting_too_deep", limit=MAX_NESTING_DEPTH)
