"""Decoding of in-memory batches of records to score, and the JSON Schema of a record."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from picket.training.core.errors import LimitError
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Table
from picket.training.tabular.cells import (
    MAX_CATEGORY_CHARACTERS,
    NON_FINITE_LITERALS,
    allows_non_finite,
    get_bounds,
    has_numeric_names,
)
from picket.training.tabular.columns import list_headerless_layouts
from picket.training.tabular.converter import (
    CONVERSION_BATCH_ROWS,
    Matrix,
    ReadWarnings,
    RowConverter,
)
from picket.training.tabular.delimited import open_csv
from picket.training.tabular.json_reader import (
    FAST_PATH_ERRORS,
    JsonReader,
    JsonStreamParser,
    UniformDecoder,
)
from picket.training.tabular.reader import iter_text_chunks, open_text

MAX_RECORDS = 100_000
_MAX_LINES = 3 * MAX_RECORDS
"""Bounds the work spent on blank lines, which do not count as records."""
_JSON_SLICE_BYTES = 1 << 16
"""JSON decoded in one call: small enough to fit the CPU cache and to release the GIL often."""
_TEXT_CHUNK_CHARACTERS = 1 << 21
_MAX_CATEGORY_EXAMPLES = 10

_WHITESPACE = rb"[ \t\r\n]*+"
_LIST_START = re.compile(rb'%b(\{%b"records"%b:%b)?\[%b(?=[\[{])' % ((_WHITESPACE,) * 5))
_RECORD_END = re.compile(rb"[\]}]%b," % _WHITESPACE)


class RecordDecoder:
    """Decodes up to `MAX_RECORDS` records into a table of `schema`. Reusable and thread-safe.

    A JSON record is an object with the features by name, or an array of them in order.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._converter = RowConverter(schema)
        self._json_reader = JsonReader(self._converter, None)
        self._last_decoder: UniformDecoder | None = None

    def decode_json(self, body: bytes) -> Table:
        """Decode `{"records": [...]}`, a list of records, or a single record."""
        try:
            return self._decode_uniform_json(body)
        except FAST_PATH_ERRORS:
            warnings = ReadWarnings()
            records = JsonStreamParser(open_text(io.BytesIO(body)), None).iter_records(warnings)
            return self._build_table(self._json_reader.read_records(records, warnings), warnings)

    def decode_ndjson(self, body: bytes) -> Table:
        warnings = ReadWarnings()
        matrices = self._json_reader.read_lines(_iter_body_chunks(body), warnings)
        return self._build_table(matrices, warnings)

    def decode_csv(self, body: bytes) -> Table:
        warnings, reader = ReadWarnings(), open_csv(_iter_body_chunks(body), None)
        columns = reader.resolve_columns(self._converter)
        return self._build_table(reader.read_matrices(self._converter, columns, warnings), warnings)

    def decode_rows(self, records: Iterable[Any]) -> Table:
        """Decode records that are already dicts or lists of JSON values."""
        warnings = ReadWarnings()
        return self._build_table(self._json_reader.read_records(records, warnings), warnings)

    def decode_columns(self, columns: Mapping[str, Sequence[Any]]) -> Table:
        """Decode equally long columns of JSON values. Equivalent to `decode_rows` of their rows."""
        mapping, cells = self._converter.map_columns(tuple(columns)), list(columns.values())
        if None in mapping.indices:
            return self.decode_rows(
                dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)
            )
        warnings = ReadWarnings()
        warnings.add_extra_columns(mapping.extra_columns)
        rows = zip(*(cells[index] for index in mapping.indices if index is not None), strict=True)

        def iter_matrices() -> Iterator[Matrix]:
            for start in range(0, len(cells[0]), CONVERSION_BATCH_ROWS):
                batch = list(islice(rows, CONVERSION_BATCH_ROWS))
                record_numbers = range(start + 1, start + 1 + len(batch))
                yield self._converter.convert_rows(
                    batch, warnings, None, "record", record_numbers, strict_types=True
                )

        return self._build_table(iter_matrices(), warnings)

    def _decode_uniform_json(self, body: bytes) -> Table:
        """Decode valid records that share their fields, or raise one of `FAST_PATH_ERRORS`."""
        warnings = ReadWarnings()
        list_start = _LIST_START.match(body)
        if list_start is None:
            if len(body) > _JSON_SLICE_BYTES:
                raise ValueError("body is too long for a single record")
            values = self._decode_list(b"[%b]" % body, warnings)
            if len(values) > 1:
                raise ValueError("body contains several records but no list")
            return warnings.build_table(self.schema, values)
        start, end = list_start.end(), body.rindex(b"]")
        if body[end + 1 :].strip(b" \t\r\n") != (b"}" if list_start[1] else b""):
            raise ValueError("body has data after the list of records")
        if end - start <= _JSON_SLICE_BYTES:
            values = self._decode_list(b"[%b]" % body[start:end], warnings)
            return self._build_table([values], warnings)
        slices = _split_json_list(body, start, end)
        return self._build_table((self._decode_list(data, warnings) for data in slices), warnings)

    def _decode_list(self, data: bytes, warnings: ReadWarnings) -> Matrix:
        # Consecutive batches nearly always have the same fields, so try the last decoder first.
        decoder, records = self._last_decoder, None
        if decoder is not None:
            try:  # noqa: SIM105 (`suppress` adds 5% to the time for a single record)
                records = decoder.decode_list(data)
            except msgspec.ValidationError:
                pass
        if decoder is None or records is None:
            first_record, *_ = msgspec.json.decode(data, type=list[msgspec.Raw])
            decoder = self._json_reader.get_uniform_decoder(msgspec.json.decode(first_record))
            records = decoder.decode_list(data)
            self._last_decoder = decoder
        if not records:
            raise ValueError("data contains no records")
        return decoder.build_matrix(records, warnings)

    def _build_table(self, matrices: Iterable[Matrix], warnings: ReadWarnings) -> Table:
        batches, row_count = [], 0
        for matrix in matrices:
            batches.append(matrix)
            row_count += len(matrix)
            if row_count > MAX_RECORDS:
                raise _build_record_count_error()
        if not batches:
            batches = [np.empty((0, len(self.schema.features)))]
        values = np.concatenate(batches) if len(batches) > 1 else batches[0]
        return warnings.build_table(self.schema, values)


def build_record_json_schema(schema: Schema) -> dict[str, Any]:
    """Return the JSON Schema of exactly the records that `RecordDecoder(schema)` accepts."""
    properties = {feature.name: _build_feature_schema(feature) for feature in schema.features}
    required = [
        feature.name for feature in schema.features if feature.windowed or not feature.optional
    ]
    object_schema: dict[str, Any] = {
        "type": "object",
        "description": "Names are case-insensitive. Other fields are ignored, with a warning.",
        "properties": properties,
        "required": required,
    }
    if not required:
        object_schema["anyOf"] = [{"required": [name]} for name in properties]
    array_schemas = [
        {
            "type": "array",
            "prefixItems": [{"title": name, **properties.get(name, {})} for name in columns],
            "minItems": column_count,
            "maxItems": column_count,
        }
        for column_count, columns in list_headerless_layouts(schema, allow_label=False).items()
    ]
    return {"anyOf": [object_schema, *array_schemas]}


def _build_feature_schema(feature: Feature) -> dict[str, Any]:
    build_schema = _build_number_schema if feature.kind == "number" else _build_category_schema
    description = {"description": feature.description} if feature.description else {}
    return build_schema(feature) | description


def _build_number_schema(feature: Feature) -> dict[str, Any]:
    keywords = {"type": "number", "minimum": feature.minimum, "maximum": feature.maximum}
    number_schema = {key: value for key, value in keywords.items() if value is not None}
    if not allows_non_finite(feature):
        return number_schema
    minimum, maximum = get_bounds(feature)
    literals = [
        literal
        for literal in NON_FINITE_LITERALS
        if math.isnan(float(literal)) or minimum <= float(literal) <= maximum
    ]
    return {"anyOf": [number_schema, {"type": "null"}, {"enum": literals}]}


def _build_category_schema(feature: Feature) -> dict[str, Any]:
    types = ["string"]
    if has_numeric_names(feature):
        types += ["number", "boolean"]
    if feature.optional:
        types.append("null")
    category_schema: dict[str, Any] = {
        "type": types if len(types) > 1 else "string",
        "maxLength": MAX_CATEGORY_CHARACTERS,
    }
    if not feature.optional:
        category_schema["pattern"] = r"\S"
    if feature.categories:
        category_schema["examples"] = list(feature.categories[:_MAX_CATEGORY_EXAMPLES])
    return category_schema


def _split_json_list(body: bytes, start: int, end: int) -> Iterator[bytes]:
    """Yield the list items in `body[start:end]` as JSON lists of about `_JSON_SLICE_BYTES`.

    A split inside a record produces invalid JSON, so the caller falls back to the general path.
    """
    view = memoryview(body)
    while boundary := _RECORD_END.search(
        body, start + _JSON_SLICE_BYTES, min(start + 2 * _JSON_SLICE_BYTES, end)
    ):
        yield b"".join((b"[", view[start : boundary.start() + 1], b"]"))
        start = boundary.end()
    if end - start > 2 * _JSON_SLICE_BYTES:
        raise ValueError("a record is longer than a slice")
    yield b"[%b]" % body[start:end]


def _iter_body_chunks(body: bytes) -> Iterator[str]:
    line_count, chunk_size = 0, min(len(body), _TEXT_CHUNK_CHARACTERS)
    for chunk in iter_text_chunks(open_text(io.BytesIO(body)), None, chunk_size):
        line_count += chunk.count("\n")
        if line_count > _MAX_LINES:
            raise _build_record_count_error()
        yield chunk


def _build_record_count_error() -> LimitError:
    message = f"A batch may contain at most {MAX_RECORDS:,} records."
    return LimitError(message, code="too_many_records", limit=MAX_RECORDS)
