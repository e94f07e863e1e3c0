"""Parses the text exports of nfdump, Argus and AWS VPC flow logs into flow records.

Every format is first split into a frame of strings with one column for each role, such as
`source` or `packets`. `flow_pairing` then assembles the records into connections.
"""

import re
import socket
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import msgspec
lazy import polars as pl

from picket.training.data.column_roles import (
    ENDPOINT_COLUMN_NAMES,
    index_column_roles,
    to_column_key,
)
from picket.training.sensors.flow_pairing import MAX_SYN_COUNT, build_flow_frame, pair_flows
from picket.training.sensors.tcp_flags import ACK, FIN, PUSH, RST, SYN
lazy from picket.training.data.addresses import format_address, pack_address
lazy from picket.training.data.connections import ConnectionBatch
lazy from picket.training.data.events import EventBatch, LineErrors
lazy from picket.training.data.sources import Document
lazy from picket.training.sensors.builder import iter_line_chunks

type FlowFormat = Literal["nfdump", "argus", "vpc"]

CHUNK_BYTES = 4 << 20
MAX_TITLE_LINES = 10
MAX_JSON_RECORD_BYTES = 1 << 16
MIN_UNIX_TIME_SECONDS = 100_000
MAX_TIMESTAMP_SECONDS = 2**32
MAX_COUNTER = 2**53

_ROLE_NAMES: dict[FlowFormat, dict[str, str]] = {
    "nfdump": {
        "start": "ts firstSeen first t_first",
        "end": "te lastSeen last t_last",
        "duration": "td duration",
        "protocol": "pr proto",
        "packets": "ipkt packets inPackets",
        "bytes": "ibyt bytes inBytes",
        "reply_packets": "opkt outPackets",
        "reply_bytes": "obyt outBytes",
        "flags": "flg flags tcp_flags",
        "icmp_type": "icmp_type",
        "icmp_code": "icmp_code",
        "observer": "ra routerIP ip4_router ip6_router",
    },
    "argus": {
        "start": "StartTime",
        "end": "LastTime",
        "duration": "Dur",
        "protocol": "Proto",
        "direction": "Dir",
        "state": "State",
        "total_packets": "TotPkts",
        "total_bytes": "TotBytes",
        "packets": "SrcPkts",
        "bytes": "SrcBytes",
        "reply_packets": "DstPkts",
        "reply_bytes": "DstBytes",
        "payload_bytes": "SAppBytes",
        "reply_payload_bytes": "DAppBytes",
        "observer": "SrcId",
    },
    "vpc": {
        "start": "start",
        "end": "end",
        "protocol": "protocol",
        "packets": "packets",
        "bytes": "bytes",
        "flags": "tcp-flags",
        "packet_source": "pkt-srcaddr",
        "packet_target": "pkt-dstaddr",
        "observer": "interface-id",
        "log_status": "log-status",
    },
}
_ROLE_BY_KEY = {
    flow_format: index_column_roles(ENDPOINT_COLUMN_NAMES | names | {"label": "label"})
    for flow_format, names in _ROLE_NAMES.items()
}
_SOURCE_KEYS = frozenset({"sa", "srcaddr", "src4addr", "src6addr", "pktsrcaddr"})
"""These exporters' names for the source address. A table with none is not a flow export."""
_VPC_DEFAULT_HEADER = (
    "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start"
    " end action log-status"
)
_VPC_DEFAULT_RECORD = re.compile(r"2 \S+ eni-\w+(?: \S+){10} (?:OK|NODATA|SKIPDATA)")
_JSON_START = re.compile(rb"\s*+\[?\s*+\{")
_JSON_KEY = re.compile(rb'"(\w+)"\s*:')
_JSON_RECORD = re.compile(rb"\{[^{}]*+\}?")
_NFDUMP_TRAILER = r"^(Summary|No matching flows|flows,bytes,packets,|\d+(,\d+){5}$)"
_NON_FLOW_PROTOCOLS = ("man", "evt", "arp", "rarp", "llc", "isis", "lldp", "ipx/spx", "unkn")
_PROTOCOL_BY_ALIAS = {
    **dict.fromkeys(("6", "tcp"), "tcp"),
    **dict.fromkeys(("17", "udp", "rtp", "rtcp", "udt"), "udp"),
    **dict.fromkeys(("1", "58", "icmp", "icmp6", "ipv6-icmp"), "icmp"),
}
_PROTOCOL_PATTERN = r"^[a-z0-9]+([ ./+-][a-z0-9]+)*$"
_FLAG_BY_LETTER = {"F": FIN, "S": SYN, "R": RST, "P": PUSH, "A": ACK}
_UNSET_CELLS = ("", "-", "<none>")
_LENGTH_ROLES = ("duration", "end")


@dataclass(frozen=True)
class _Layout:
    """How the records of one export are written. `separator` is None for JSON."""

    flow_format: FlowFormat
    separator: str | None = None
    header: Sequence[str] = ()
    title_line_count: int = 0


def detect_flow_format(head: bytes) -> FlowFormat | None:
    """Return the format of a flow export from its first bytes, or None for any other input."""
    layout = _detect_layout(head)
    return layout.flow_format if layout else None


def describe_incomplete_header(head: bytes) -> str | None:
    """Name the missing column, if `head` has a flow export's header but for one required column."""
    _, header = _split_header(head.decode("utf-8-sig", "replace").partition("\n")[0])
    keys = set(map(to_column_key, header))
    # The format that recognises most of the columns gives the name of the missing one.
    flow_format = max(_ROLE_BY_KEY, key=lambda name: len(keys & _ROLE_BY_KEY[name].keys()))
    missing_roles = _find_missing_roles(keys, flow_format)
    is_source_missing = missing_roles == {"source"}
    if len(missing_roles) != 1 or (keys.isdisjoint(_SOURCE_KEYS) and not is_source_missing):
        return None
    (role,) = missing_roles
    column = _ROLE_NAMES[flow_format].get(role, role).split()[0]
    return f"the {flow_format} header lacks the required column {column!r}"


class FlowExportReader:
    """The `SensorReader` of flow exports. It pairs the records after reading the last file."""

    def __init__(self, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._frames = [build_flow_frame({})]

    def read_events(self, document: Document) -> Iterator[EventBatch]:
        """Parse one export, which `detect_flow_format` must recognise."""
        layout = _detect_layout(document.head)
        assert layout
        errors, skipped, record_count = LineErrors(), Counter[str](), 0
        split_records = _split_delimited if layout.separator else _split_json
        for cells in split_records(iter_line_chunks(document, self._chunk_bytes), layout, errors):
            records = _parse_records(cells, layout.flow_format, errors, skipped)
            record_count += len(records)
            self._frames.append(_split_directions(records))
        no_connections = ConnectionBatch.concatenate([])
        yield EventBatch(no_connections, errors, skipped, deferred_count=record_count)

    def flush_events(self) -> Iterator[EventBatch]:
        flows, self._frames = pl.concat(self._frames), [build_flow_frame({})]
        yield EventBatch(ConnectionBatch.from_columns(pair_flows(flows)))


def _detect_layout(head: bytes) -> _Layout | None:
    head = head[:MAX_JSON_RECORD_BYTES].removeprefix(BOM_UTF8)
    if _JSON_START.match(head):
        names = [name.decode() for name in _JSON_KEY.findall(head.partition(b"}")[0])]
        return _Layout("nfdump") if _identify_format(names) == "nfdump" else None
    for index, line in enumerate(head.decode(errors="replace").split("\n")[:MAX_TITLE_LINES]):
        if _VPC_DEFAULT_RECORD.fullmatch(line.strip()):
            return _Layout("vpc", " ", _VPC_DEFAULT_HEADER.split(), index)
        separator, header = _split_header(line)
        flow_format = _identify_format(header) if "\r" not in line.strip() else None
        # nfdump and ra also print aligned columns, in which empty cells cannot be located.
        if flow_format and (separator != " " or flow_format == "vpc"):
            return _Layout(flow_format, separator, header, index)
    return None


def _split_header(line: str) -> tuple[str, list[str]]:
    """Return the separator and the column names of a header line."""
    separator = next((candidate for candidate in ",;\t|" if candidate in line), " ")
    return separator, [name.strip('" ') for name in line.strip().split(separator)]


def _identify_format(names: Sequence[str]) -> FlowFormat | None:
    keys = set(map(to_column_key, names))
    if keys.isdisjoint(_SOURCE_KEYS):
        return None
    return next((name for name in _ROLE_BY_KEY if not _find_missing_roles(keys, name)), None)


def _find_missing_roles(keys: set[str], flow_format: FlowFormat) -> set[str]:
    """Return the required roles of `flow_format` that none of the column `keys` has."""
    role_by_key = _ROLE_BY_KEY[flow_format]
    roles = {
        role_by_key[key].removeprefix("packet_").removeprefix("total_")
        for key in keys & role_by_key.keys()
    }
    return {"start", "source", "target", "protocol", "packets"} - roles


def _split_delimited(
    chunks: Iterable[bytes], layout: _Layout, errors: LineErrors
) -> Iterator[pl.DataFrame]:
    """Yield the cells of each chunk by role. A later header replaces the first one."""
    assert layout.separator
    header, line_count = layout.header, 0
    for chunk in chunks:
        lines = chunk.decode(errors="replace").removesuffix("\n").split("\n")
        frame = pl.DataFrame({"line": lines}).with_row_index("line_number", line_count + 1)
        line_count += len(lines)
        line = pl.col("line")
        frame = frame.with_columns(line.str.strip_chars(" \r\ufeff")).filter(
            pl.col("line_number") > layout.title_line_count,
            line.str.strip_chars(f"\t {layout.separator}") != "",
            ~line.str.contains(_NFDUMP_TRAILER),
        )
        is_header = line.str.contains(r"(?i)(^|\W)(sa|(pkt.)?src.?addr)(\W|$)")
        frame = frame.with_columns(is_header=is_header, section=is_header.cum_sum())
        for section in frame.partition_by("section"):
            if section["is_header"][0] and (
                section_layout := _detect_layout(section["line"][0].encode())
            ):
                header, section = section_layout.header, section[1:]
            yield _split_cells(section, header, layout, errors)


def _split_cells(
    lines: pl.DataFrame, header: Sequence[str], layout: _Layout, errors: LineErrors
) -> pl.DataFrame:
    rows = lines.select("line_number", cells=pl.col("line").str.split(layout.separator or ","))
    cell_count = pl.col("cells").list.len()
    for line_number, count in (
        rows.filter(cell_count != len(header)).select("line_number", cell_count).iter_rows()
    ):
        errors.add_error(line_number, f"expected {len(header)} fields, found {count}")
    roles = map(_ROLE_BY_KEY[layout.flow_format].get, map(to_column_key, header))
    cells = {
        role: pl.col("cells").list.get(index, null_on_oob=True).str.strip_chars('" ')
        for index, role in enumerate(roles)
        if role
    }
    return rows.filter(cell_count == len(header)).select("line_number", **cells)


def _split_json(
    chunks: Iterable[bytes], layout: _Layout, errors: LineErrors
) -> Iterator[pl.DataFrame]:
    """Yield the values of flat JSON objects by role, from an array or from JSON lines."""
    role_by_name: dict[str, str | None] = {}
    role_by_key = _ROLE_BY_KEY[layout.flow_format]
    schema = dict.fromkeys(role_by_key.values(), pl.String) | {"line_number": pl.Int64}
    carry_over, line_number = b"", 1
    for chunk in chain(chunks, [b""]):
        text, carry_over, offset = carry_over + chunk, b"", 0
        rows = []
        for match in _JSON_RECORD.finditer(text):
            line_number += text.count(b"\n", offset, match.start())
            offset = match.start()
            is_incomplete = match.end() == len(text) and not match[0].endswith(b"}")
            if chunk and is_incomplete and len(match[0]) < MAX_JSON_RECORD_BYTES:
                carry_over = match[0]
                break
            try:
                record = msgspec.json.decode(match[0])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                errors.add_error(line_number, str(error))
                continue
            for name in record.keys() - role_by_name.keys():
                role_by_name[name] = role_by_key.get(to_column_key(name))
            row: dict[str, Any] = {
                role: str(value)
                for name, value in record.items()
                if (role := role_by_name[name]) and value is not None
            }
            rows.append(row | {"line_number": line_number})
        if not carry_over:
            line_number += text.count(b"\n", offset)
        yield pl.DataFrame(rows, schema)


def _parse_records(
    cells: pl.DataFrame, flow_format: FlowFormat, errors: LineErrors, skipped: Counter[str]
) -> pl.DataFrame:
    """Return the typed values of the valid records, with the counts of both directions."""
    all_roles = {role for roles in _ROLE_BY_KEY.values() for role in roles.values()}
    # An unset duration or end is kept, and then rejected, unless the other one has a value.
    lacks_length = pl.all_horizontal(
        pl.lit(True),
        *(
            pl.col(role).is_in(_UNSET_CELLS).fill_null(True)
            for role in _LENGTH_ROLES
            if role in cells.columns
        ),
    )
    cells = cells.select(
        "line_number",
        *(
            pl.when(
                ~pl.col(role).is_in(_UNSET_CELLS) | (lacks_length & (role in _LENGTH_ROLES))
            ).then(role)
            if role in cells.columns
            else pl.lit(None, pl.String).alias(role)
            for role in all_roles
        ),
    ).with_columns(
        # Behind a NAT gateway, `srcaddr` is the gateway and `pkt-srcaddr` is the real host.
        source=pl.coalesce("packet_source", "source"),
        target=pl.coalesce("packet_target", "target"),
        protocol=pl.col("protocol").str.to_lowercase().str.strip_suffix(".0"),
    )
    skip_cause = (
        pl.when(pl.col("log_status").is_in(["NODATA", "SKIPDATA"]))
        .then(pl.format("{} rows", "log_status"))
        .when(pl.col("protocol").is_in(_NON_FLOW_PROTOCOLS))
        .then(pl.lit("records of no IP flow"))
    )
    skipped.update(cells.select(skip_cause.drop_nulls()).to_series())
    cells = cells.filter(skip_cause.is_null())
    records = _remove_invalid_records(_parse_values(cells, flow_format), cells, errors)
    if flow_format == "argus":
        records = _complete_argus_records(records)
    else:
        # A record of both directions has the union of their flags, which describes neither.
        records = records.with_columns(
            flags=pl.when(pl.col("reply_packets").fill_null(0) == 0).then("flags"),
            reply_flags=None,
            is_originator=None,
            is_established=None,
        )
    return records


def _parse_values(cells: pl.DataFrame, flow_format: FlowFormat) -> pl.DataFrame:
    """Return the typed value of each cell, or null if it is invalid."""
    counter_names = [name for name in cells.columns if name.endswith(("packets", "bytes"))]
    counters = pl.col(counter_names).cast(pl.Float64, strict=False)
    duration = pl.col("duration").cast(pl.Float64, strict=False)
    protocol = pl.col("protocol").replace_strict(_PROTOCOL_BY_ALIAS, default="unknown_transport")
    values = cells.with_columns(
        pl.when(counters.is_between(0, MAX_COUNTER) & (counters % 1 == 0))
        .then(counters.cast(pl.Int64, strict=False))
        .name.keep(),
        *(_parse_timestamps(name, flow_format) for name in ("start", "end")),
        *(_map_cells(cells[name], _parse_address, pl.String) for name in ("source", "target")),
        *(
            _map_cells(cells[name], _parse_port, pl.Int64)
            for name in ("source_port", "port", "icmp_type", "icmp_code")
        ),
        _map_cells(cells["port"], _parse_icmp_port, pl.Int64).alias("icmp_port"),
        _map_cells(cells["flags"], _parse_flags, pl.Int64),
        duration=pl.when(duration.is_between(0, MAX_TIMESTAMP_SECONDS)).then(duration),
        protocol=pl.when(pl.col("protocol").str.contains(_PROTOCOL_PATTERN)).then(protocol),
    )
    # For ICMP, Argus writes code * 256 + type as the source port, and nfdump writes
    # type * 256 + code as the target port.
    source_port, port, icmp_port = pl.col("source_port"), pl.col("port"), pl.col("icmp_port")
    icmp_type, icmp_code = (
        (source_port % 256, source_port // 256)
        if flow_format == "argus"
        else (
            pl.coalesce("icmp_type", icmp_port // 256, 0),
            pl.coalesce("icmp_code", icmp_port % 256, 0),
        )
    )
    is_icmp, has_ports = pl.col("protocol") == "icmp", pl.col("protocol").is_in(["tcp", "udp"])
    return values.with_columns(
        source_port=pl.when(has_ports).then(source_port).when(is_icmp).then(icmp_type).otherwise(0),
        port=pl.when(has_ports).then(port).when(is_icmp).then(icmp_code).otherwise(0),
    )


def _remove_invalid_records(
    values: pl.DataFrame, cells: pl.DataFrame, errors: LineErrors
) -> pl.DataFrame:
    """Report and remove the records with a missing endpoint or start, or an invalid value."""
    expectations = {
        **dict.fromkeys(("start", "end"), "a Unix time, or a date (year first) and a time"),
        **dict.fromkeys(("source", "target"), "an IP address"),
        **dict.fromkeys(("source_port", "port"), "a port"),
        "protocol": "a protocol",
        "duration": "a number of seconds",
        "flags": "TCP flags",
        **{name: "a count" for name in cells.columns if name.endswith(("packets", "bytes"))},
    }
    required = {"start", "source", "target", "protocol"}
    required.add("packets" if cells["total_packets"].is_null().all() else "total_packets")
    is_valid = pl.repeat(True, len(values), eager=True)
    for name, expected in expectations.items():
        is_invalid = is_valid & values[name].is_null()
        if name not in required:
            is_invalid &= cells[name].is_not_null()
        for line_number, cell in cells.select("line_number", name).filter(is_invalid).iter_rows():
            errors.add_error(line_number, f"{name} must be {expected}, not {cell or ''!r:.60}")
        is_valid &= ~is_invalid
    start = pl.col("start")
    return values.filter(is_valid).with_columns(
        pl.col("source_port", "port").fill_null(0),
        end=pl.max_horizontal(start, pl.coalesce(start + pl.col("duration"), "end")),
    )


def _complete_argus_records(records: pl.DataFrame) -> pl.DataFrame:
    """Derive each direction's counts and flags from the fields in the output of `ra`."""
    total_packets, total_bytes = pl.col("total_packets"), pl.col("total_bytes")
    reply_bytes = pl.coalesce("reply_bytes", total_bytes - pl.col("bytes")).clip(0)
    is_answered = pl.coalesce(
        reply_bytes > 0,
        pl.when(pl.col("protocol") == "tcp")
        .then(~pl.col("state").str.contains("^(REQ|INT|TIM)$|_$"))
        .otherwise(pl.col("direction").str.contains("<")),
        total_packets > 1,
    )
    estimated_replies = pl.when(is_answered).then(total_packets // 2).otherwise(0)
    reply_packets = pl.coalesce(
        "reply_packets", total_packets - pl.col("packets"), estimated_replies
    ).clip(0)
    # With `ra -Z b`, the state is each side's flags: `SPA_FSA`.
    sides = records["state"].str.extract_groups("^([A-Z]*)_([A-Z]*)$").struct.unnest()
    return records.with_columns(
        packets=pl.coalesce("packets", total_packets - reply_packets).clip(0),
        bytes=pl.coalesce("bytes", pl.when(reply_packets == 0).then(total_bytes)),
        reply_packets=reply_packets,
        reply_bytes=reply_bytes,
        flags=_map_cells(sides.to_series(0), _parse_flags, pl.Int64),
        reply_flags=_map_cells(sides.to_series(1), _parse_flags, pl.Int64),
        is_established=pl.col("state").is_in(["CON", "EST", "FIN", "CLO"])
        | ((pl.col("state") == "RST") & (reply_packets > MAX_SYN_COUNT)),
        # Argus marks an inferred direction with `?`.
        is_originator=pl.when(
            ~pl.col("direction").fill_null("").str.contains("?", literal=True)
        ).then(True),
    )


def _split_directions(records: pl.DataFrame) -> pl.DataFrame:
    """Return a frame in `get_flow_schema()`, with two rows for a record of both directions."""
    shared = ("start", "end", "protocol", "is_established", "observer", "label")
    counters = ("packets", "bytes", "payload_bytes", "flags")
    forward = records.select(
        *shared, *counters, "source", "source_port", "target", "port", "is_originator"
    )
    is_echo = (pl.col("protocol") == "icmp") & pl.col("source_port").is_in([8, 128])
    reply = records.select(
        *shared,
        **{name: f"reply_{name}" for name in counters},
        source="target",
        target="source",
        # The reply to an echo request has type 0, or 129 in ICMPv6.
        source_port=pl.when(is_echo)
        .then(pl.col("source_port").replace({8: 0, 128: 129}))
        .otherwise("port"),
        port="source_port",
    )
    return pl.concat(map(build_flow_frame, (forward, reply.filter(pl.col("packets") > 0))))


def _parse_timestamps(name: str, flow_format: FlowFormat) -> pl.Expr:
    """Parse Unix times, and dates with the year first. A time without an offset is UTC."""
    text = pl.col(name).str.replace(r"^(\d{4})[-/](\d\d)[-/](\d\d)[ T.]", "${1}-${2}-${3}T")
    dates = (
        text.str.to_datetime(pattern, time_unit="us", time_zone="UTC", strict=False).dt.epoch("us")
        / 1e6
        for pattern in ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f%#z")
    )
    number = pl.col(name).cast(pl.Float64, strict=False)
    # A small number is a spreadsheet's count of days, unless Argus read a capture with no clock.
    is_unix_time = number >= (0 if flow_format == "argus" else MIN_UNIX_TIME_SECONDS)
    seconds = pl.coalesce(pl.when(is_unix_time).then(number), *dates).round(6)
    return pl.when(seconds.is_between(0, MAX_TIMESTAMP_SECONDS)).then(seconds).alias(name)


def _map_cells(
    cells: pl.Series, parse_cell: Callable[[str], Any], dtype: type[pl.DataType]
) -> pl.Series:
    """Apply `parse_cell` once to each distinct cell. Null cells remain null."""
    distinct = cells.drop_nulls().unique()
    values = pl.Series(list(map(parse_cell, distinct)), dtype=dtype)
    return cells.replace_strict(distinct, values, default=None, return_dtype=dtype).cast(dtype)


def _parse_address(cell: str) -> str | None:
    packed = pack_address(cell)
    return format_address(packed) if packed else None


def _parse_port(cell: str) -> int | None:
    """Parse a decimal or hexadecimal port, or a service name."""
    try:
        if cell[0].isdigit():
            port = int(cell.removesuffix(".0"), 16 if cell.startswith("0x") else 10)
        else:
            port = socket.getservbyname(cell)
    except ValueError, OSError:
        return None
    return port if port < 2**16 else None


def _parse_icmp_port(cell: str) -> int | None:
    """Return type * 256 + code, which newer versions of nfdump write as `type.code`."""
    match = re.fullmatch(r"([01]?\d?\d)\.([01]?\d?\d)", cell)
    return int(match[1]) * 256 + int(match[2]) if match else _parse_port(cell)


def _parse_flags(cell: str) -> int | None:
    """Parse TCP flags that are written as letters (`...AP.S.`) or as a number."""
    if re.fullmatch(r"[.A-Z]*", cell):
        return sum(flag for letter, flag in _FLAG_BY_LETTER.items() if letter in cell)
    number = _parse_port(cell)
    return None if number is None else number & 0xFF
