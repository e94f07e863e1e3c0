"""Builds a validated, columnar `EventBatch` from the lines of a log. All readers use it.

There are two ways to fill a row. A compiled scanner handles delimited lines with plain decimal
numbers. A reader's own line parser handles every other line, and explains why one is malformed.
"""

import re
from codecs import BOM_UTF8
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import msgspec
import numba
import numpy as np
from msgspec import field
from msgspec.structs import astuple
from numpy.typing import NDArray
lazy import polars as pl

from picket.training.core.errors import LimitError
from picket.training.data.activity import get_event_schema
from picket.training.data.addresses import format_address, pack_address
from picket.training.data.connections import (
    LOCALITY_COLUMNS,
    NUMERIC_COLUMNS,
    STRING_COLUMNS,
    UID_BYTES,
    ConnectionBatch,
    compact_codes,
)
from picket.training.data.events import EventBatch, LineErrors
from picket.training.data.sources import Document

CHUNK_BYTES = 4 << 20
MAX_CHUNK_LINES = 1_000_000
MAX_LINE_BYTES = 1 << 20
MAX_STRING_CHARACTERS = 1024
MAX_NAME_CHARACTERS = 1020
"""A DNS name has up to 255 bytes, and Zeek escapes an unprintable one as four characters."""
MAX_TIMESTAMP_SECONDS = 1e11
"""The year 5138. A larger timestamp is taken to be in milliseconds, which Zeek can also write."""
OPEN_CONNECTION_LOGS = ("open_conn", "conn_long")

COLUMNS = (*NUMERIC_COLUMNS, *STRING_COLUMNS, "uid")
_FIRST_STRING_INDEX = len(NUMERIC_COLUMNS)
_UID_INDEX = COLUMNS.index("uid")
_IGNORED_INDEX = -1

_URL_SCHEME = re.compile(r"^\w+://")
_URL_SUFFIX = re.compile(r"[/?#\s].*", re.DOTALL)
_TRUNCATED_LINE = b"\0"
_TEXT_BY_FLAG: dict[object, object] = {True: "T", False: "F"}
_PARSE_BATCH_SIZE = 2048
_NULL_VALUES = (None, "", "-", "(empty)")
_ZERO_IF_UNSET_COLUMNS = ("duration", "orig_bytes", "resp_bytes")
"""Zeek leaves these unset for a connection that consists of one packet."""

_ZERO, _NINE, _POINT, _DASH, _SPACE, _BRACE = b"09.- {"
_MAX_EXACT_INTEGER = 2**53
_MAX_NUMBER_BYTES = 17
_MAX_HASH_PROBES = 64


class ParsedConnection(msgspec.Struct, kw_only=True, gc=False):
    """One parsed line: COLUMNS in order, its log's name, then other spellings of `detail`."""

    ts: float | str
    orig_p: float = field(name="id.orig_p")
    resp_p: float = field(name="id.resp_p")
    duration: float | None = None
    orig_bytes: float | None = None
    resp_bytes: float | None = None
    orig_pkts: float | None = None
    orig_ip_bytes: float | None = None
    resp_pkts: float | None = None
    resp_ip_bytes: float | None = None
    missed_bytes: float | None = None
    orig_h: str = field(name="id.orig_h")
    resp_h: str = field(name="id.resp_h")
    proto: str
    service: str | None = None
    conn_state: str
    history: str | None = None
    label: str | int | None = None
    detail: str | None = field(default=None, name="detailedlabel")
    local_orig: bool | str | None = None
    local_resp: bool | str | None = None
    uid: str = ""
    log_name: str = field(default="conn", name="_path")
    hyphenated_detail: str | None = field(default=None, name="detailed-label")
    underscored_detail: str | None = field(default=None, name="detailed_label")

    def __post_init__(self) -> None:
        self.detail = self.detail or self.hyphenated_detail or self.underscored_detail
        if isinstance(self.ts, str):
            self.ts = parse_timestamp(self.ts)


class ProtocolEvent(NamedTuple):
    """One row of `get_event_schema`. Create it with `build_protocol_event`."""

    time: float
    uid: str
    source: str
    source_port: int
    target: str
    port: int
    kind: str
    name: str | None = None
    answers: list[str] | None = None
    is_success: bool | None = None
    attempt_count: int | None = None


type ParsedLine = ParsedConnection | ProtocolEvent | str | None
"""A string is the reason for skipping the line. None is a valid line that adds no row."""
type Endpoint = tuple[str, float]
"""An address and a port."""


def build_protocol_event(
    kind: str,
    timestamp: float | str,
    uid: str,
    source: Endpoint,
    target: Endpoint,
    *,
    name: str | None = None,
    answers: Sequence[object] = (),
    is_success: bool | None = None,
    attempt_count: int | None = None,
) -> ProtocolEvent | None:
    """Validate and normalise an event, or return None if it should have a name but has none.

    Only the host part of `name` and the addresses among `answers` are kept.

    Raises:
        ValueError: The timestamp, an address or a port is invalid.
    """
    time = parse_timestamp(timestamp) if isinstance(timestamp, str) else timestamp
    time = time / 1000 if time >= MAX_TIMESTAMP_SECONDS else time
    if not 0 <= time < MAX_TIMESTAMP_SECONDS:
        raise ValueError(f"ts is {time:g}, expected a time since 1970")
    endpoints = (*normalise_endpoint(*source), *normalise_endpoint(*target))
    if kind != "login":
        host = name if kind == "dns" else _extract_host(name or "")
        name = (host or "").lower().removesuffix(".")[:MAX_NAME_CHARACTERS]
        if not name:
            return None
    addresses = list(filter(None, map(_normalise_address, map(str, answers)))) or None
    uid = uid[:UID_BYTES]
    return ProtocolEvent(time, uid, *endpoints, kind, name, addresses, is_success, attempt_count)


def normalise_endpoint(address: str, port: float) -> tuple[str, int]:
    """Return the canonical text of `address` and the port number, or raise ValueError."""
    if not (text := _normalise_address(address)):
        raise ValueError(f"{address[:40]!r} is not an IP address")
    if not (0 <= port <= 65535 and port == int(port)):
        raise ValueError(f"{port:g} is not a port")
    return text, int(port)


def iter_line_chunks(document: Document, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Yield chunks of whole lines, without a byte-order mark. An overlong line is truncated."""
    stream = document.stream
    while chunk := stream.read(chunk_bytes):
        if not chunk.endswith(b"\n"):
            chunk += (remainder := stream.readline(MAX_LINE_BYTES + 2))
            while len(remainder) > MAX_LINE_BYTES and not remainder.endswith(b"\n"):
                remainder = stream.readline(MAX_LINE_BYTES + 2)
            # The last line of a truncated archive could have a valid but incomplete last field.
            if not remainder.endswith(b"\n") and document.is_damaged():
                chunk = chunk[: chunk.rfind(b"\n") + 1] + _TRUNCATED_LINE
        if b"\n" not in chunk:
            chunk = chunk.replace(b"\r", b"\n")
        yield chunk.removeprefix(BOM_UTF8)


def parse_timestamp(text: str) -> float:
    """Convert epoch seconds or ISO 8601 to epoch seconds. The default time zone is UTC."""
    try:
        if ":" not in text:
            return float(text)
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"timestamp {text[:40]!r} is neither ISO 8601 nor epoch seconds") from None
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


class EventBatchBuilder:
    """Column arrays with one row for each line of a chunk. Row indices start at 0."""

    def __init__(
        self,
        chunk: bytes,
        line_offset: int = 0,
        absent_columns: frozenset[str] = frozenset(),
        *,
        is_unset_zero: bool = True,
    ) -> None:
        """Create the empty rows of `chunk`.

        Args:
            line_offset: The number of lines in the file before `chunk`.
            is_unset_zero: Read an unset duration or payload size as 0, as Zeek means it.
        """
        self._zero_if_unset_columns = _ZERO_IF_UNSET_COLUMNS if is_unset_zero else ()
        self.first_line_number = line_offset + 1
        self._chunk, self._bytes = chunk, np.frombuffer(chunk, np.uint8)
        self._starts, self._ends = _find_line_bounds(self._bytes)
        self.line_count = len(self._starts)
        self.line_errors = LineErrors()
        self._numeric_values = np.full((self.line_count, len(NUMERIC_COLUMNS)), np.nan)
        self._string_codes = np.zeros((self.line_count, len(STRING_COLUMNS)), np.int32)
        self._uids = np.zeros(self.line_count, f"S{UID_BYTES}")
        self._is_parsed = np.zeros(self.line_count, np.bool_)
        self._absent_columns = absent_columns
        self._is_open = np.zeros(self.line_count, np.bool_)
        self._events: list[ProtocolEvent] = []
        self._deferred_count = 0
        self.skipped: Counter[str] = Counter()
        # Null values have code 0; looking up a new string assigns it the next code.
        self._code_by_string: dict[object, int] = defaultdict(
            count(1).__next__, dict.fromkeys(_NULL_VALUES, 0)
        )

    def find_lines(self, first_bytes: bytes, line_count: int) -> Iterator[tuple[int, bytes]]:
        """Yield the row index and content of some lines that may be headers.

        They are the first `line_count` lines, and those that start with one of `first_bytes`.
        """
        is_selected = np.isin(self._bytes[self._starts], list(first_bytes))
        is_selected[:line_count] = True
        for row in np.flatnonzero(is_selected).tolist():
            yield row, self._chunk[self._starts[row] : self._ends[row]]

    def mark_open_connections(self, rows: slice) -> None:
        """Treat the connections among `rows` as interim reports."""
        self._is_open[rows] = True

    def scan_delimited_lines(
        self,
        rows: slice,
        columns: Sequence[str],
        *,
        separator: str,
        null_markers: Sequence[str],
        has_label_separator: bool,
        allows_extra_fields: bool,
    ) -> None:
        """Fill the rows that the compiled scanner can parse, and leave the others unparsed.

        Args:
            rows: The lines to scan.
            columns: The name of each field of a line. Names outside COLUMNS are ignored.
            separator: The ASCII character between fields.
            null_markers: The strings that represent an unset value.
            has_label_separator: Whether three spaces also separate fields.
            allows_extra_fields: Whether a line may have more fields than `columns`.
        """
        indices = [COLUMNS.index(name) if name in COLUMNS else _IGNORED_INDEX for name in columns]
        max_string_count = 2 * (rows.stop - rows.start) + 64
        string_spans = np.empty((max_string_count, 2), np.intp)
        string_count = _scan_lines(
            self._bytes,
            self._starts[rows],
            self._ends[rows],
            np.array(indices, np.intp),
            ord(separator),
            has_label_separator,
            allows_extra_fields,
            self._numeric_values[rows],
            self._string_codes[rows],
            self._uids[rows].view(np.uint8).reshape(-1, UID_BYTES),
            self._is_parsed[rows],
            np.zeros(2 << max_string_count.bit_length(), np.int32),
            string_spans,
        )
        # Translate the codes of this scan to the codes of the whole chunk.
        chunk, code_by_string = self._chunk, self._code_by_string
        spans = zip(*string_spans[1 : string_count + 1].T.tolist(), strict=True)
        strings = (chunk[start:end].decode(errors="replace") for start, end in spans)
        codes = [0, *(0 if text in null_markers else code_by_string[text] for text in strings)]
        self._string_codes[rows] = np.array(codes, np.int32).take(self._string_codes[rows])
        # A JSON line names its own columns, so the header does not apply to it.
        if (self._bytes[self._starts[rows]] != _BRACE).any():
            self._absent_columns |= frozenset(COLUMNS).difference(columns)

    def parse_remaining_lines(self, rows: slice, parse_line: Callable[[bytes], ParsedLine]) -> None:
        """Fill each unparsed row among `rows` with the result of `parse_line`.

        `parse_line` raises ValueError for a malformed line.
        """
        remaining_rows = np.flatnonzero(~self._is_parsed[rows]) + rows.start
        for offset in range(0, len(remaining_rows), _PARSE_BATCH_SIZE):
            batch_rows = remaining_rows[offset : offset + _PARSE_BATCH_SIZE]
            starts, ends = self._starts[batch_rows].tolist(), self._ends[batch_rows].tolist()
            parsed_rows, records = [], []
            for row, start, end in zip(batch_rows.tolist(), starts, ends, strict=True):
                line = self._chunk[start:end]
                try:
                    if end - start > MAX_LINE_BYTES:
                        raise ValueError(f"line is longer than {MAX_LINE_BYTES:,} bytes")
                    if line == _TRUNCATED_LINE:
                        raise ValueError("line is incomplete")
                    parsed = parse_line(line)
                except (ValueError, msgspec.DecodeError, RecursionError) as error:
                    if line.strip():
                        # msgspec writes a field's name as the JSON path `$.name`.
                        message = str(error).replace("`$.", "`")
                        self.line_errors.add_error(self.first_line_number + row, message)
                    continue
                if isinstance(parsed, ParsedConnection):
                    parsed_rows.append(row)
                    records.append(astuple(parsed))
                elif isinstance(parsed, ProtocolEvent):
                    self._events.append(parsed)
                elif parsed:
                    self.skipped[parsed] += 1
                else:
                    self._deferred_count += 1
            if parsed_rows:
                self._store_columns(np.array(parsed_rows), list(zip(*records, strict=True)))

    def build_batch(self) -> EventBatch:
        """Return the parsed rows that are valid. Each invalid row becomes a line error."""
        rows = np.flatnonzero(self._is_parsed)
        strings = (str(value).strip() for value, code in self._code_by_string.items() if code)
        vocabulary = ["", *strings]
        string_codes = self._string_codes.take(rows, axis=0).T.copy()
        addresses, is_invalid_address = _pack_addresses(string_codes[:2], vocabulary)
        connections = ConnectionBatch(
            line_numbers=rows + self.first_line_number,
            uids=self._uids[rows],
            numeric_values=self._numeric_values.take(rows, axis=0).T.copy(),
            string_codes=string_codes,
            vocabulary=vocabulary,
            sources=addresses[0],
            targets=addresses[1],
            absent_columns=self._absent_columns,
        )
        validator = _RowValidator(connections, self.line_errors)
        validator.normalise_numbers(self._zero_if_unset_columns)
        validator.check_strings(is_invalid_address)
        is_open = self._is_open[rows] & validator.is_valid
        open_connections = connections.take_rows(is_open) if is_open.any() else None
        if not (is_closed := validator.is_valid & ~is_open).all():
            connections = connections.take_rows(is_closed)
        events = _build_event_frame(self._events) if self._events else None
        return EventBatch(
            connections,
            self.line_errors,
            self.skipped,
            events,
            open_connections,
            self._deferred_count,
        )

    def _store_columns(self, rows: NDArray[np.intp], columns: list[tuple[object, ...]]) -> None:
        self._numeric_values[rows] = np.array(columns[:_FIRST_STRING_INDEX], np.float64).T
        for index, column in enumerate(columns[_FIRST_STRING_INDEX:_UID_INDEX]):
            # As dictionary keys, booleans would equal the numeric labels 0 and 1.
            is_flag = STRING_COLUMNS[index] in LOCALITY_COLUMNS
            values = [_TEXT_BY_FLAG.get(value, value) for value in column] if is_flag else column
            codes = map(self._code_by_string.__getitem__, values)
            self._string_codes[rows, index] = np.fromiter(codes, np.int32)
        self._uids[rows] = [str(uid).encode() for uid in columns[_UID_INDEX]]
        self._is_parsed[rows] = True
        if not set(log_names := columns[_UID_INDEX + 1]).isdisjoint(OPEN_CONNECTION_LOGS):
            self._is_open[rows] |= [name in OPEN_CONNECTION_LOGS for name in log_names]


class _RowValidator:
    """Checks the values of a batch, and reports the first invalid column of each row."""

    def __init__(self, connections: ConnectionBatch, line_errors: LineErrors) -> None:
        self._connections = connections
        self._line_errors = line_errors
        self.is_valid = np.ones(len(connections), np.bool_)

    def normalise_numbers(self, zero_if_unset_columns: Sequence[str]) -> None:
        """Check each numeric column's range, and normalise units and unset values in place."""
        for column, values in zip(NUMERIC_COLUMNS, self._connections.numeric_values, strict=True):
            if column == "ts":
                values[values >= MAX_TIMESTAMP_SECONDS] /= 1000
                is_in_range = (values >= 0) & (values < MAX_TIMESTAMP_SECONDS)
                self._reject_rows(~is_in_range, column, "a time since 1970")
            elif column in ("id.orig_p", "id.resp_p"):
                self._reject_rows(values != np.clip(np.rint(values), 0, 65535), column, "a port")
            elif column == "duration":
                self._reject_rows(np.abs(values) >= MAX_TIMESTAMP_SECONDS, column, "a duration")
                # A sensor that captures packets out of order can log a slightly negative duration.
                np.maximum(values, 0, out=values)
            else:
                self._reject_rows((values < 0) | (values > 2.0**64), column, "a count")
            if column in zero_if_unset_columns:
                values[np.isnan(values)] = 0
            if column in ("ts", "duration"):
                # Round to microseconds, the precision of TSV, so that JSON gives equal values.
                values[:] = np.rint(np.minimum(values, MAX_TIMESTAMP_SECONDS).clip(0) * 1e6) / 1e6

    def check_strings(self, is_invalid_address: NDArray[np.bool_]) -> None:
        """Check the string columns. `is_invalid_address` is (2, rows): source, then target."""
        string_codes, vocabulary = self._connections.string_codes, self._connections.vocabulary
        for column, is_invalid in zip(STRING_COLUMNS[:2], is_invalid_address, strict=True):
            self._reject_rows(is_invalid, column, "an IP address")
        for column in ("proto", "conn_state"):
            self._reject_rows(string_codes[STRING_COLUMNS.index(column)] == 0, column, "a name")
        if max(map(len, vocabulary)) > MAX_STRING_CHARACTERS:
            is_too_long = np.array([len(text) > MAX_STRING_CHARACTERS for text in vocabulary])
            expected = f"at most {MAX_STRING_CHARACTERS} characters"
            for column, codes in zip(STRING_COLUMNS, string_codes, strict=True):
                self._reject_rows(is_too_long[codes], column, expected)

    def _reject_rows(self, is_invalid: NDArray[np.bool_], column: str, expected: str) -> None:
        if not is_invalid.any():
            return
        connections = self._connections
        for row in np.flatnonzero(is_invalid & self.is_valid).tolist():
            if column in NUMERIC_COLUMNS:
                text = f"{connections.get_numeric_column(column)[row]:g}".replace("nan", "")
            else:
                code = connections.string_codes[STRING_COLUMNS.index(column), row]
                text = connections.vocabulary[code]
            actual = repr(text[:40]) if text else "unset"
            line_number = int(connections.line_numbers[row])
            self._line_errors.add_error(line_number, f"{column} is {actual}, expected {expected}")
        self.is_valid[is_invalid] = False


def _build_event_frame(events: list[ProtocolEvent]) -> pl.DataFrame:
    columns = dict(zip(ProtocolEvent._fields, zip(*events, strict=True), strict=True))
    # polars splits strings much faster than it converts Python lists.
    columns["answers"] = tuple(answers and ",".join(answers) for answers in columns["answers"])
    frame = pl.DataFrame(columns, {**get_event_schema(), "answers": pl.String})
    return frame.with_columns(pl.col("answers").str.split(","))


@lru_cache(maxsize=1 << 14)
def _normalise_address(text: str) -> str | None:
    packed = pack_address(text)
    return format_address(packed) if packed else None


def _extract_host(authority: str) -> str:
    """Return the host of `[scheme://][user:password@]host[:port][/path]`."""
    host = _URL_SUFFIX.sub("", _URL_SCHEME.sub("", authority.strip())).rpartition("@")[2]
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host if _normalise_address(host) else host.partition(":")[0]


def _pack_addresses(
    codes: NDArray[np.int32], vocabulary: list[str]
) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
    """Return the packed address of each string code, and a mask of the invalid addresses."""
    distinct_codes, indices = compact_codes(codes, len(vocabulary))
    packed = [pack_address(vocabulary[code]) for code in distinct_codes]
    is_invalid = np.array([address is None for address in packed], np.bool_)
    addresses = np.frombuffer(b"".join(address or bytes(16) for address in packed), "V16")
    return addresses.take(indices), is_invalid.take(indices)


def _find_line_bounds(text: NDArray[np.uint8]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the start and end offset of each line, excluding its LF or CRLF."""
    is_newline = text == ord("\n")
    if np.count_nonzero(is_newline) > MAX_CHUNK_LINES:
        raise LimitError(
            f"chunk has more than {MAX_CHUNK_LINES:,} lines; split the log into smaller chunks",
            code="too_many_lines",
            limit=MAX_CHUNK_LINES,
        )
    ends = np.flatnonzero(is_newline)
    if len(text) and not is_newline[-1]:
        ends = np.append(ends, len(text))
    starts = np.append(0, ends + 1)[:-1]
    return starts, ends - ((ends > starts) & (text[ends - 1] == ord("\r")))


@numba.njit(cache=True, nogil=True)
def _scan_lines(
    text: NDArray[np.uint8],
    starts: NDArray[np.intp],
    ends: NDArray[np.intp],
    column_indices: NDArray[np.intp],
    separator: int,
    has_label_separator: bool,
    allows_extra_fields: bool,
    numeric_values: NDArray[np.float64],
    string_codes: NDArray[np.int32],
    uids: NDArray[np.uint8],
    is_parsed: NDArray[np.bool_],
    hash_table: NDArray[np.int32],
    string_spans: NDArray[np.intp],
) -> int:
    """Parse each line into a row of `numeric_values`, `string_codes` and `uids`.

    `column_indices` maps each field to its index in COLUMNS. A row is valid only if `is_parsed`
    is set. Distinct strings get codes from 1, through the zeroed `hash_table`, and
    `string_spans[code]` receives their start and end offsets. Returns their number.

    Indices are cast to unsigned so that numba omits its check for negative indices.
    """
    string_count = 0
    slot_mask = np.uint64(len(hash_table) - 1)
    for row in range(len(starts)):
        position, line_end = starts[row], ends[row]
        is_valid = position < line_end and text[position] != _BRACE
        field_count = 0
        while is_valid and field_count < len(column_indices) and position <= line_end:
            # Find the end of the field, and hash it.
            field_start, column, separator_width = position, column_indices[field_count], 1
            field_hash = np.uint64(0)
            while position < line_end:
                byte = text[np.uint64(position)]
                if byte == separator:
                    break
                if byte == _SPACE and has_label_separator and position + 2 < line_end:  # noqa: SIM102
                    if text[position + 1] == _SPACE and text[position + 2] == _SPACE:
                        separator_width = 3
                        break
                field_hash = field_hash * np.uint64(131) + np.uint64(byte)
                position += 1
            length = position - field_start

            if column == _UID_INDEX:
                for offset in range(min(length, uids.shape[1])):
                    uids[row, offset] = text[np.uint64(field_start + offset)]
            elif column >= _FIRST_STRING_INDEX:
                # Look up or insert the string, with linear probing.
                slot = (field_hash * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
                is_valid = False
                for _ in range(_MAX_HASH_PROBES):
                    slot = (slot + np.uint64(1)) & slot_mask
                    code = hash_table[slot]
                    if code == 0:
                        if string_count + 1 == len(string_spans):
                            break
                        string_count += 1
                        code = hash_table[slot] = string_count
                        string_spans[code, 0], string_spans[code, 1] = field_start, position
                    stored_start = string_spans[code, 0]
                    is_valid = string_spans[code, 1] - stored_start == length
                    offset = 0
                    while is_valid and offset < length:
                        stored_byte = text[np.uint64(stored_start + offset)]
                        is_valid = stored_byte == text[np.uint64(field_start + offset)]
                        offset += 1
                    if is_valid:
                        string_codes[row, column - _FIRST_STRING_INDEX] = code
                        break
            elif column != _IGNORED_INDEX and not (length == 1 and text[field_start] == _DASH):
                # Parse an unsigned decimal number with no exponent and no leading zero.
                mantissa, scale, has_point = 0, 1.0, False
                for offset in range(length):
                    byte = text[np.uint64(field_start + offset)]
                    if _ZERO <= byte <= _NINE:
                        mantissa = mantissa * 10 + (byte - _ZERO)
                        scale *= 10.0 if has_point else 1.0
                    elif byte == _POINT and not has_point and 0 < offset < length - 1:
                        has_point = True
                    else:
                        is_valid = False
                if length > 1 and text[field_start] == _ZERO and text[field_start + 1] != _POINT:
                    is_valid = False
                # If both operands are exact, the division rounds as float() does.
                is_exact = 0 < length <= _MAX_NUMBER_BYTES and mantissa < _MAX_EXACT_INTEGER
                is_valid = is_valid and is_exact
                numeric_values[row, column] = mantissa / scale
            position += separator_width
            field_count += 1
        has_all_fields = is_valid and field_count == len(column_indices)
        is_parsed[row] = has_all_fields and (position > line_end or allows_extra_fields)
    return string_count
