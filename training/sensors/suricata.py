"""The reader of Suricata's EVE log, also behind a syslog prefix.

It converts `flow` and `netflow` events to the columns of Zeek's conn.log, and reads names and
logins from `dns`, `tls`, `http` and `ssh` events. Other event types are counted and skipped.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

# The log shipper imports this module for format detection, and must not load numba or polars.
lazy import polars as pl

from picket.training.sensors.tcp_flags import derive_tcp_state
lazy from picket.training.data.activity import build_frame, get_event_schema
lazy from picket.training.data.connections import UID_BYTES, ConnectionBatch
lazy from picket.training.data.events import EventBatch
lazy from picket.training.data.sorting import create_group_sorter
lazy from picket.training.data.sources import Document
lazy from picket.training.sensors.builder import (
    MAX_TIMESTAMP_SECONDS,
    EventBatchBuilder,
    ParsedConnection,
    ParsedLine,
    build_protocol_event,
    iter_line_chunks,
    normalise_endpoint,
    parse_timestamp,
)
lazy from picket.training.sensors.flow_pairing import build_flow_frame, pair_flows

ABSENT_COLUMNS = frozenset({"orig_bytes", "resp_bytes", "missed_bytes"})
"""Suricata counts the bytes of whole frames, and has no payload counts."""
MAX_EMPTY_FRAME_BYTES = 74
"""An Ethernet frame with IPv6 and TCP headers and no payload."""
MAX_PROBE_PACKET_COUNT = 3
MAX_BUFFERED_ROW_COUNT = 1 << 18
"""More DNS events, or more flow ids, are held in a temporary file."""

_DNS_PORTS = (53, 5353)
_DNS_KEY = ("uid", "source", "source_port", "target", "port", "kind", "name")
_JSON_START = re.compile(rb'\{\s*"')
_MAX_PREFIX_BYTES = 1024


class _EventType(msgspec.Struct, gc=False):
    event_type: str


class _FlowCounters(msgspec.Struct, gc=False):
    start: str
    end: str
    pkts_toserver: float
    pkts_toclient: float
    bytes_toserver: float
    bytes_toclient: float
    state: str = ""


class _NetflowCounters(msgspec.Struct, gc=False):
    start: str
    end: str
    pkts: int
    bytes: int


class _TcpFlags(msgspec.Struct, gc=False):
    """The union of the flags that each side sent, in hexadecimal."""

    client: str = msgspec.field(default="00", name="tcp_flags_ts")
    server: str = msgspec.field(default="00", name="tcp_flags_tc")
    sender: str | None = msgspec.field(default=None, name="tcp_flags")
    """In a netflow event, the flags of that event's direction."""


class _DnsRecord(msgspec.Struct, gc=False):
    rrname: str | None = None
    rdata: Any = None


class _Dns(_DnsRecord, gc=False):
    """Versions 1 to 3 of the DNS event. From version 3, the name is in `queries`."""

    queries: list[_DnsRecord] = []
    answers: list[_DnsRecord] = []
    grouped: dict[str, list[Any]] = {}


class _Tls(msgspec.Struct, gc=False):
    sni: str | None = None


class _Http(msgspec.Struct, gc=False):
    hostname: str | None = None
    url: str = ""
    http_method: str = ""


class _Event(_EventType, gc=False):
    src_ip: str
    dest_ip: str
    proto: str
    timestamp: str = ""
    flow_id: int | str = ""
    src_port: float = 0
    dest_port: float = 0
    icmp_type: float = 0
    icmp_code: float = 0
    app_proto: str | None = None
    tcp: _TcpFlags | None = None
    label: str | int | None = None


class _FlowEvent(_Event, gc=False, kw_only=True):
    flow: _FlowCounters


class _OtherEvent(_Event, gc=False):
    netflow: _NetflowCounters | None = None
    dns: _Dns = msgspec.field(default_factory=_Dns)
    tls: _Tls = msgspec.field(default_factory=_Tls)
    http: _Http = msgspec.field(default_factory=_Http)


_decode_event_type = msgspec.json.Decoder(_EventType).decode
_decode_flow_event = msgspec.json.Decoder(_FlowEvent, strict=False).decode
_decode_other_event = msgspec.json.Decoder(_OtherEvent, strict=False).decode


class SuricataReader:
    """The `SensorReader` of EVE JSON.

    It holds back `netflow` events to pair their two directions, and `dns` events to merge each
    query with its answer.
    """

    def __init__(self, max_row_count: int = MAX_BUFFERED_ROW_COUNT) -> None:
        self._netflow_rows: list[dict[str, Any]] = []
        self._netflow_frames: list[pl.DataFrame] = []
        self._dns_events = create_group_sorter(_DNS_KEY, max_row_count)
        self._flow_ids = create_group_sorter(["flow_id"], max_row_count)

    def read_events(self, document: Document) -> Iterator[EventBatch]:
        line_offset = 0
        for chunk in iter_line_chunks(document):
            builder = EventBatchBuilder(chunk, line_offset, ABSENT_COLUMNS)
            builder.parse_remaining_lines(slice(0, builder.line_count), self._parse_line)
            line_offset += builder.line_count
            batch = builder.build_batch()
            flow_ids = pl.Series("flow_id", batch.connections.uids.tolist(), pl.Binary).to_frame()
            self._flow_ids.add_rows(flow_ids, len(flow_ids))
            if self._netflow_rows:
                self._netflow_frames.append(_build_netflow_frame(self._netflow_rows))
                self._netflow_rows = []
            if batch.events is not None:
                dns_events = batch.events.filter(kind="dns")
                self._dns_events.add_rows(dns_events, len(dns_events))
                batch = replace(batch, events=batch.events.remove(kind="dns"))
            yield batch

    def flush_events(self) -> Iterator[EventBatch]:
        if self._netflow_frames:
            flows = pl.concat(self._netflow_frames)
            # If both event types are enabled, they describe the same connections.
            for part in filter(len, self._flow_ids.iter_parts()):
                flows = flows.join(part.remove(flow_id=b""), "flow_id", "anti")
            yield EventBatch(ConnectionBatch.from_columns(pair_flows(flows.drop("flow_id"))))
        addresses = pl.col("answers").explode().drop_nulls().unique().sort()
        for part in filter(len, self._dns_events.iter_parts()):
            events = part.group_by(_DNS_KEY).agg(pl.min("time"), addresses)
            events = build_frame(events, get_event_schema())
            yield EventBatch(ConnectionBatch.concatenate([]), events=events)

    def _parse_line(self, line: bytes) -> ParsedLine:
        if not line.startswith(b"{"):
            line = _remove_prefix(line)
        try:
            flow_event = _decode_flow_event(line)
        except msgspec.ValidationError:
            event_type = _decode_event_type(line).event_type
            if event_type == "flow":
                raise
        else:
            event_type = flow_event.event_type
            if event_type == "flow":
                return _convert_flow_event(flow_event)
        if event_type == "netflow":
            self._netflow_rows += _convert_netflow_event(_decode_other_event(line))
            return None
        if event_type in ("dns", "tls", "http", "ssh"):
            return _convert_protocol_event(_decode_other_event(line))
        return f"{event_type} event" if re.fullmatch(r"\w{1,20}", event_type) else "other event"


def is_suricata_line(line: bytes) -> bool:
    """Return whether `line` is an EVE event."""
    line = _remove_prefix(line)
    return line.startswith(b"{") and b'"event_type"' in line and b'"timestamp"' in line


def _remove_prefix(line: bytes) -> bytes:
    """Remove the syslog header, if any, before a JSON object."""
    match = _JSON_START.search(line, 0, _MAX_PREFIX_BYTES)
    return line[match.start() :] if match else line


def _convert_flow_event(event: _FlowEvent) -> ParsedConnection:
    flow = event.flow
    reply_count, reply_bytes = flow.pkts_toclient, flow.bytes_toclient
    if _is_closed_port_probe(event):
        state, history, reply_count, reply_bytes = "S0", None if event.tcp else "D", 0, 0
    elif event.tcp:
        flags = _parse_flags(event.tcp.client), _parse_flags(event.tcp.server)
        state, history = derive_tcp_state(*flags)
    else:
        state, history = ("SF", "Dd") if reply_count else ("S0", "D")
    # The event's `timestamp` is the time at which Suricata logged the flow, not its start.
    start_time = parse_timestamp(flow.start)
    return ParsedConnection(
        ts=start_time,
        uid=str(event.flow_id),
        orig_h=event.src_ip,
        orig_p=event.src_port or event.icmp_type,
        resp_h=event.dest_ip,
        resp_p=event.dest_port or event.icmp_code,
        proto=event.proto,
        service=None if event.app_proto == "failed" else event.app_proto,
        duration=parse_timestamp(flow.end) - start_time,
        conn_state=state,
        history=history,
        orig_pkts=flow.pkts_toserver,
        orig_ip_bytes=flow.bytes_toserver,
        resp_pkts=reply_count,
        resp_ip_bytes=reply_bytes,
        label=event.label,
    )


def _is_closed_port_probe(event: _FlowEvent) -> bool:
    """Return whether the only replies were errors, which Suricata counts as the server's packets.

    These are an ICMP error, or the reset that follows a TCP probe without a SYN. They leave the
    flow in the state `new`.
    """
    flow = event.flow
    if flow.state != "new" or not flow.pkts_toclient:
        return False
    if event.proto.upper() != "TCP":
        return True
    if event.tcp and _parse_flags(event.tcp.server):
        return False
    # A session that began before the capture also has no flags, but it carries data.
    has_payload = flow.bytes_toserver > MAX_EMPTY_FRAME_BYTES * flow.pkts_toserver
    return not has_payload and flow.pkts_toclient <= flow.pkts_toserver <= MAX_PROBE_PACKET_COUNT


def _convert_netflow_event(event: _OtherEvent) -> list[dict[str, Any]]:
    """Return the event as a row of `get_flow_schema`, or no row if its direction had no packet."""
    if (counters := event.netflow) is None:
        raise ValueError("netflow event has no `netflow` object")
    source, source_port = normalise_endpoint(event.src_ip, event.src_port or event.icmp_type)
    target, port = normalise_endpoint(event.dest_ip, event.dest_port or event.icmp_code)
    start, end = parse_timestamp(counters.start), parse_timestamp(counters.end)
    if not (0 <= start < MAX_TIMESTAMP_SECONDS and 0 <= end < MAX_TIMESTAMP_SECONDS):
        raise ValueError("netflow.start and netflow.end must be times since 1970")
    if not (0 <= counters.pkts < 1 << 56 and 0 <= counters.bytes < 1 << 56):
        raise ValueError("netflow.pkts and netflow.bytes must be counts")
    row = {
        "flow_id": str(event.flow_id).encode()[:UID_BYTES],
        "start": start,
        "end": max(start, end),
        "source": source,
        "source_port": source_port,
        "target": target,
        "port": port,
        "protocol": event.proto,
        "packets": counters.pkts,
        "bytes": counters.bytes,
        "flags": _parse_flags(event.tcp.sender or event.tcp.client) if event.tcp else None,
    }
    return [row] if counters.pkts else []


def _build_netflow_frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    flow_ids = pl.Series(columns.pop("flow_id"), dtype=pl.Binary)
    return build_flow_frame(columns).with_columns(flow_id=flow_ids)


def _convert_protocol_event(event: _OtherEvent) -> ParsedLine:
    source, target = (event.src_ip, event.src_port), (event.dest_ip, event.dest_port)
    kind, name, answers = event.event_type, None, []
    if kind == "dns":
        dns = event.dns
        name = dns.rrname or next((query.rrname for query in dns.queries), None)
        answers = [record.rdata for record in (dns, *dns.answers)]
        answers += dns.grouped.get("A", []) + dns.grouped.get("AAAA", [])
        # Some versions log an answer in the direction of its packet.
        if event.src_port in _DNS_PORTS and event.dest_port not in _DNS_PORTS:
            source, target = target, source
    elif kind == "tls":
        name = event.tls.sni
    elif kind == "ssh":
        kind = "login"
    elif event.http.http_method == "CONNECT" or event.http.url.startswith("http://"):
        kind, name = "proxy", event.http.url or event.http.hostname
    else:
        name = event.http.hostname
    uid = str(event.flow_id)
    return build_protocol_event(
        kind, event.timestamp, uid, source, target, name=name, answers=answers
    )


def _parse_flags(text: str) -> int:
    try:
        return int(text, 16) & 0xFF
    except ValueError:
        raise ValueError(f"TCP flags {text[:8]!r} are not hexadecimal") from None
