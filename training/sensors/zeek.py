"""The reader of Zeek's logs, in TSV or JSON, or exported as a delimited table.

It reads connections from `conn`, interim reports from `open_conn` and `conn_long`, and names and
login results from `dns`, `ssl`, `http` and `ssh`. Rows of other logs are counted and skipped.
"""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache
from pathlib import PurePath
from typing import Annotated, Any

import msgspec
from msgspec import field

# The log shipper imports this module for its header functions, and must not load numba.
lazy from picket.training.data.events import EventBatch
lazy from picket.training.data.sources import Document
lazy from picket.training.sensors.builder import (
    OPEN_CONNECTION_LOGS,
    EventBatchBuilder,
    ParsedConnection,
    ParsedLine,
    build_protocol_event,
    iter_line_chunks,
)

STANDARD_COLUMNS = (
    *("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "service"),
    *("duration", "orig_bytes", "resp_bytes", "conn_state", "local_orig", "local_resp"),
    *("missed_bytes", "history", "orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
    "tunnel_parents",
)
"""The columns of a TSV log that has no header."""
REQUIRED_COLUMNS = ("ts", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "conn_state")
DETAIL_COLUMNS = ("detailedlabel", "detailed-label", "detailed_label")
"""The spellings of the column that contains the attack type."""
LABEL_SEPARATOR = "   "
"""The IoT-23 data set separates its label columns with three spaces."""
MAX_DIRECTIVE_BYTES = 8192
SOURCE_KIND_COLUMN = "source_kind"
"""In a converted table, the kind of sensor that recorded the connections."""
PAYLOAD_COUNTING_KINDS = ("zeek", "capture")

_HEADER_LINE_COUNT = 4
"""A table's header is sought in this many lines, and in lines that start with `ts`."""
_EVENT_KIND_BY_LOG = {"dns": "dns", "ssl": "tls", "http": "http", "ssh": "login"}
# A log without a name is identified by the first of these combinations of fields that it has.
_IDENTIFYING_FIELDS = (
    ("conn", {"conn_state"}),
    ("conn", {"orig_ip_bytes"}),
    ("dns", {"trans_id"}),
    ("dns", {"query"}),
    ("ssl", {"server_name"}),
    ("http", {"host", "uri"}),
    ("http", {"host", "method"}),
    ("ssh", {"auth_attempts"}),
    ("ssh", {"auth_success"}),
)
_DOTTED_NAMES = {f"id_{name}": f"id.{name}" for name in ("orig_h", "orig_p", "resp_h", "resp_p")}
_TSV_SIGNATURE = re.compile(rb"#separator |#fields\t|#path\t|[\d.]+\tC\w+\t[\da-f.:]+\t")
_TABLE_HEADER = re.compile(rb'(?!\{).*?id[._]orig_h"? *([\t|,;])', re.IGNORECASE)
_OPEN_LOG_FILE_NAME = re.compile(r"open[_-]conn|conn[_-]long")
_SEPARATOR_DIRECTIVE = re.compile(rb"#separator (?:\\x([0-7][0-9a-fA-F])|([\x01-\x7f]))\s*")
_SOURCE_DIRECTIVE = re.compile(rb"#source\t(\w+)\r?\n")
_SOURCE_KIND_FIELD = re.compile(rf'\{{.*"{SOURCE_KIND_COLUMN}" *: *"(\w+)"'.encode())
_HEADER_DIRECTIVE = re.compile(
    rb"\n(#(separator|set_separator|empty_field|unset_field|path|fields|types)\b.*)"
)


class ZeekFormat(msgspec.Struct, forbid_unknown_fields=True):
    """The TSV layout that the header lines have declared so far. It is stored between requests."""

    label_column: str = field(default="label", name="label_column")
    separator: str = field(default="\t", name="separator")
    unset_marker: str = field(default="-", name="unset")
    empty_marker: str = field(default="(empty)", name="empty")
    declared_columns: tuple[str, ...] = field(default=(), name="declared")
    has_label_separator: bool = field(default=False, name="has_label_gaps")
    log_name: str = field(default="", name="path")
    """The value of the `#path` directive, if the header has one."""

    @property
    def columns(self) -> tuple[str, ...]:
        return self.declared_columns or STANDARD_COLUMNS

    def normalise_columns(self) -> list[str]:
        """Return `columns` in lower case, with dots, and the labels named `label` and `detail`."""
        aliases = {"label": "", "detail": "", self.label_column.lower(): "label"}
        aliases |= dict.fromkeys(DETAIL_COLUMNS, "detail") | _DOTTED_NAMES
        return [aliases.get(column.lower(), column.lower()) for column in self.columns]

    def is_directive(self, line: bytes) -> bool:
        """Return whether `line` is a header line or a comment.

        A line with a field for every column is a row, even if it begins with `#`.
        """
        if line[:7].lower().startswith((b"#fields", b"#types")) or _parse_table_header(line):
            return True
        if not line.startswith(b"#"):
            return False
        return line.count(self.separator.encode()) + 1 != len(self.columns)

    def apply_directive(self, line: bytes) -> None:
        """Update the layout from a header line. Comments and other directives are ignored.

        Raises:
            ValueError: The line is malformed, or does not declare the REQUIRED_COLUMNS.
        """
        if len(line) > MAX_DIRECTIVE_BYTES:
            raise ValueError(f"header line is longer than {MAX_DIRECTIVE_BYTES} bytes")
        text = line.decode(errors="replace")
        name, *values = text.replace(LABEL_SEPARATOR, self.separator).split(self.separator)
        if line.startswith(b"#separator "):
            if not (match := _SEPARATOR_DIRECTIVE.fullmatch(line)):
                raise ValueError("#separator must be one ASCII character, such as \\x09")
            self.separator = chr(int(match[1], 16)) if match[1] else match[2].decode()
            self.log_name = ""
        elif name.lower() == "#fields":
            self._declare_columns(values, text)
        elif header := _parse_table_header(line):
            self.separator, self.log_name = header[0], ""
            self._declare_columns(header[1], text)
        elif name == "#path" and values:
            self.log_name = values[0].strip()
        elif name == "#unset_field" and values:
            self.unset_marker = values[0]
        elif name == "#empty_field" and values:
            self.empty_marker = values[0]

    def _declare_columns(self, columns: list[str], header_line: str) -> None:
        while columns and not columns[-1].strip():
            columns.pop()
        self.declared_columns = tuple(map(str.strip, columns))
        self.has_label_separator = LABEL_SEPARATOR in header_line
        columns = self.normalise_columns()
        if _is_connection_log(_identify_log(self.log_name, columns)):
            _check_required_columns(columns)


class ZeekReader:
    """The `SensorReader` of Zeek's logs. A file may contain several headers, and both encodings.

    Args:
        zeek_format: The layout of TSV rows that precede any header. The reader updates it from
            each conn.log header, so that a later file or request may omit the header.
    """

    def __init__(self, zeek_format: ZeekFormat) -> None:
        self._connection_format = zeek_format

    def read_events(self, document: Document) -> Iterator[EventBatch]:
        zeek_format, line_offset = copy(self._connection_format), 0
        # Only its file name or a `#path` line distinguishes a JSON open_conn.log from a conn.log.
        is_open_log = bool(_OPEN_LOG_FILE_NAME.search(PurePath(document.name).name))
        is_unset_zero = parse_source_kind(document.head) in (None, *PAYLOAD_COUNTING_KINDS)
        for chunk in iter_line_chunks(document):
            if b'"id_orig_h"' in chunk:
                for name, dotted_name in _DOTTED_NAMES.items():
                    chunk = chunk.replace(f'"{name}"'.encode(), f'"{dotted_name}"'.encode())
            builder = EventBatchBuilder(chunk, line_offset, is_unset_zero=is_unset_zero)
            first_row = 0
            # The compiled scanner does not interpret the quotes of a CSV file.
            has_quotes = b'"' in chunk
            for row, line in builder.find_lines(first_bytes=b"#tT", line_count=_HEADER_LINE_COUNT):
                if not zeek_format.is_directive(line):
                    continue
                _parse_rows(builder, slice(first_row, row), zeek_format, is_open_log, has_quotes)
                first_row = row + 1
                try:
                    zeek_format.apply_directive(line)
                except ValueError as error:
                    builder.line_errors.add_error(builder.first_line_number + row, str(error))
                if line.startswith(b"#path"):
                    is_open_log = zeek_format.log_name in OPEN_CONNECTION_LOGS
            rows = slice(first_row, builder.line_count)
            _parse_rows(builder, rows, zeek_format, is_open_log, has_quotes)
            line_offset += builder.line_count
            yield builder.build_batch()
        log_name = _identify_log(zeek_format.log_name, zeek_format.normalise_columns())
        if _is_connection_log(log_name) and not is_open_log:
            for name in ZeekFormat.__struct_fields__:
                setattr(self._connection_format, name, getattr(zeek_format, name))

    def flush_events(self) -> Iterator[EventBatch]:
        return iter(())


def create_zeek_format(label_column: str | None) -> ZeekFormat:
    """Return the default layout, with labels in `label_column` or, by default, in `label`."""
    is_standard = label_column is None or label_column.lower() in DETAIL_COLUMNS
    return ZeekFormat(label_column="label" if is_standard else str(label_column))


def is_zeek_line(line: bytes) -> bool:
    """Return whether `line` is a header or a row of a Zeek log."""
    if line.startswith(b"{"):
        return b'"id.orig_h"' in line or b'"id_orig_h"' in line
    return bool(_TSV_SIGNATURE.match(line) or _parse_table_header(line))


def parse_source_kind(head: bytes) -> str | None:
    """Return the kind of sensor that Zeek-format lines were converted from, if they declare it.

    It is in a first line `#source<tab>KIND`, or in the SOURCE_KIND_COLUMN of the first row.
    """
    if match := _SOURCE_DIRECTIVE.match(head):
        return match[1].decode()
    first_line, _, remainder = head.removeprefix(BOM_UTF8).partition(b"\n")
    if SOURCE_KIND_COLUMN.encode() not in first_line or not is_zeek_line(first_line):
        return None
    if match := _SOURCE_KIND_FIELD.match(first_line):
        return match[1].decode()
    if header := _parse_table_header(first_line):
        row = remainder.partition(b"\n")[0].decode(errors="replace").strip()
        with suppress(ValueError):
            values = _split_fields(row, header[0], has_label_separator=False)
            return dict(zip(header[1], values, strict=False)).get(SOURCE_KIND_COLUMN)
    return None


def extract_zeek_header(lines: bytes) -> bytes:
    """Return the header lines in effect at the end of `lines`, which later rows need to parse."""
    line_by_directive = {name: line for line, name in _HEADER_DIRECTIVE.findall(b"\n" + lines)}
    return b"".join(line + b"\n" for line in line_by_directive.values())


class _ProtocolRow(msgspec.Struct, kw_only=True, gc=False):
    """The fields that are read from dns.log, ssl.log, http.log and ssh.log."""

    ts: float | str
    uid: str = ""
    orig_h: str = field(name="id.orig_h")
    orig_p: float = field(name="id.orig_p")
    resp_h: str = field(name="id.resp_h")
    resp_p: float = field(name="id.resp_p")
    query: str | None = None
    answers: list[str] | str | None = None
    server_name: str | None = None
    host: str | None = None
    method: str | None = None
    uri: str | None = None
    auth_success: bool | str | None = None
    auth_attempts: Annotated[int, msgspec.Meta(ge=0, le=1 << 31)] | None = None


class _RowParser:
    """Parses the JSON rows, and the delimited rows under one header."""

    def __init__(self, zeek_format: ZeekFormat) -> None:
        self._format, self.columns = zeek_format, zeek_format.normalise_columns()
        self.log_name = _identify_log(zeek_format.log_name, self.columns)
        self._decode_connection = _build_json_decoder(zeek_format.label_column).decode
        self._null_values = (zeek_format.unset_marker, zeek_format.empty_marker, "")
        self._field_names = [
            DETAIL_COLUMNS[0] if name == "detail" else name for name in self.columns
        ]

    def parse_line(self, line: bytes) -> ParsedLine:
        """Parse one row, or raise ValueError if it is malformed."""
        if not line.lstrip().startswith(b"{"):
            return self._parse_delimited_line(line.decode(errors="replace"))
        try:
            connection = self._decode_connection(line)
        except msgspec.ValidationError:
            fields = msgspec.json.decode(line)
            log_name = _identify_log(str(fields.get("_path", "")), fields)
            if _is_connection_log(log_name) or not (log_name or "ts" in fields):
                raise
            return _convert_protocol_row(log_name, fields)
        if connection.log_name == "conn" or _is_connection_log(connection.log_name):
            return connection
        return _describe_unused_log(connection.log_name)

    def _parse_delimited_line(self, line: str) -> ParsedLine:
        is_connection = _is_connection_log(self.log_name)
        if not is_connection and self.log_name not in _EVENT_KIND_BY_LOG:
            return _describe_unused_log(self.log_name) if line.strip() else None
        if is_connection:
            _check_required_columns(self.columns)
        values = _split_fields(line, self._format.separator, self._format.has_label_separator)
        column_count = len(self.columns)
        if not self._format.declared_columns:
            if len(values) < column_count:
                raise ValueError(f"expected JSON, or {column_count} tab-separated conn.log fields")
        elif len(values) < column_count or any(map(str.strip, values[column_count:])):
            raise ValueError(f"line has {len(values)} fields; the header declares {column_count}")
        pairs = zip(self._field_names, values, strict=False)
        fields = {name: value for name, value in pairs if value not in self._null_values}
        if is_connection:
            return msgspec.convert(fields, ParsedConnection, strict=False)
        return _convert_protocol_row(self.log_name, fields)


def _parse_rows(
    builder: EventBatchBuilder,
    rows: slice,
    zeek_format: ZeekFormat,
    is_open_log: bool,
    has_quotes: bool,
) -> None:
    """Parse rows that share one header: with the compiled scanner, then the rest one by one."""
    if rows.start == rows.stop:
        return
    parser = _RowParser(zeek_format)
    is_complete = all(column in parser.columns for column in REQUIRED_COLUMNS)
    is_quoted = has_quotes and zeek_format.separator != "\t"
    if _is_connection_log(parser.log_name) and is_complete and not is_quoted:
        builder.scan_delimited_lines(
            rows,
            parser.columns,
            separator=zeek_format.separator,
            null_markers=(zeek_format.unset_marker, zeek_format.empty_marker),
            has_label_separator=zeek_format.has_label_separator,
            allows_extra_fields=not zeek_format.declared_columns,
        )
    builder.parse_remaining_lines(rows, parser.parse_line)
    if is_open_log:
        builder.mark_open_connections(rows)


def _convert_protocol_row(log_name: str, fields: dict[str, Any]) -> ParsedLine:
    if not (kind := _EVENT_KIND_BY_LOG.get(log_name)):
        return _describe_unused_log(log_name)
    row = msgspec.convert(fields, _ProtocolRow, strict=False)
    name = {"dns": row.query, "tls": row.server_name, "http": row.host}.get(kind)
    if kind == "http" and (row.method == "CONNECT" or (row.uri or "").startswith("http://")):
        kind, name = "proxy", row.uri or row.host
    is_success = row.auth_success
    return build_protocol_event(
        kind,
        row.ts,
        row.uid,
        (row.orig_h, row.orig_p),
        (row.resp_h, row.resp_p),
        name=name,
        answers=row.answers.split(",") if isinstance(row.answers, str) else row.answers or (),
        is_success=is_success.lower() in ("t", "true")
        if isinstance(is_success, str)
        else is_success,
        attempt_count=row.auth_attempts,
    )


def _identify_log(declared_name: str, fields: Collection[str]) -> str:
    """Return the name of the log that has `fields`, or "" if it is unknown."""
    if declared_name:
        return declared_name
    matches = (name for name, required in _IDENTIFYING_FIELDS if required.issubset(fields))
    return next(matches, "")


def _is_connection_log(log_name: str) -> bool:
    return log_name.startswith("conn") or log_name in OPEN_CONNECTION_LOGS


def _describe_unused_log(log_name: str) -> str:
    return f"{log_name}.log" if re.fullmatch(r"[\w-]{1,32}", log_name) else "other Zeek log"


def _parse_table_header(line: bytes) -> tuple[str, list[str]] | None:
    """Return the separator and the columns, if `line` is the plain header of a Zeek table."""
    if not (match := _TABLE_HEADER.match(line[:MAX_DIRECTIVE_BYTES])):
        return None
    separator = match[1].decode()
    text = line.decode(errors="replace").strip("#\r")
    try:
        columns = _split_fields(text, separator, has_label_separator=True)
    except ValueError:
        return None
    names = {
        _DOTTED_NAMES.get(name, name) for name in (column.strip().lower() for column in columns)
    }
    # A table that lacks some of conn.log's columns can still be read as a generic table.
    is_log = "ts" in names and (separator == "\t" or names.issuperset(REQUIRED_COLUMNS))
    return (separator, columns) if is_log else None


def _split_fields(line: str, separator: str, has_label_separator: bool) -> list[str]:
    if has_label_separator:
        line = line.replace(LABEL_SEPARATOR, separator)
    if separator == "\t":
        return line.split(separator)
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
        return [value.strip() for value in next(reader)] or [""]
    except csv.Error as error:
        raise ValueError(f"invalid quoting: {error}") from None


def _check_required_columns(columns: list[str]) -> None:
    if missing := [column for column in REQUIRED_COLUMNS if column not in columns]:
        raise ValueError(f"header is missing required conn.log columns: {', '.join(missing)}")


@lru_cache(maxsize=8)
def _build_json_decoder(label_column: str) -> msgspec.json.Decoder[ParsedConnection]:
    """Return a decoder that reads the `label` field from the key `label_column`."""
    label_field = ("label", str | int | None, field(default=None, name=label_column))
    row_type = msgspec.defstruct(
        "ParsedConnection", [label_field], bases=(ParsedConnection,), kw_only=True
    )
    return msgspec.json.Decoder(row_type, strict=False)
