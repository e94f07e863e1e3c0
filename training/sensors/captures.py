"""The reader of packet captures, which produces the connections and events that Zeek would log.

Each batch of frames passes through four compiled stages: `capture_files` locates the frames,
`packets` decodes them, `connection_table` assembles connections, and `payloads` extracts names.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.core.errors import InputError
from picket.training.data.activity import build_frame, get_event_schema
from picket.training.data.connections import ConnectionBatch, format_addresses
from picket.training.data.events import EventBatch
from picket.training.data.sources import Document
from picket.training.data.table import Labels
from picket.training.sensors.capture_files import (
    CHUNK_BYTES,
    CorruptCaptureError,
    FrameBatch,
    Records,
    iter_frame_batches,
)
from picket.training.sensors.connection_table import (
    CONNECTION_STATES,
    DNS_IDLE_TIMEOUT,
    MAX_HISTORY_LETTERS,
    MAX_OPEN_CONNECTIONS,
    ORIGINATOR,
    RESPONDER,
    Connections,
    ConnectionTable,
    compute_connection_states,
)
from picket.training.sensors.packets import ICMP, TCP, UDP, UNDECODABLE_CAUSES, PacketDecoder
from picket.training.sensors.payloads import (
    DNS_QUERY,
    DNS_RESPONSE,
    EVENT_KINDS,
    SERVICE_MASKS,
    Messages,
    PayloadParser,
)

EVICTION_CAUSE = "connection split at the limit of open connections"
DUPLICATE_CAUSE = "packet in a copy of another file"
EVENT_BATCH_SIZE = 50_000
FINGERPRINT_FRAME_COUNT = 32
"""Files that start with this many identical frames are copies, of which one may be truncated."""

_PROTOCOL_NAMES = {ICMP: "icmp", TCP: "tcp", UDP: "udp"}
# Services that are not parsed are named by the responder's port, if the connection carried data.
_SERVICE_BY_PORT: dict[int, dict[int, str]] = {
    ICMP: {},
    TCP: {21: "ftp", 25: "smtp", 88: "krb_tcp", 135: "dce_rpc", 139: "smb", 389: "ldap_tcp"}
    | {445: "smb", 587: "smtp", 3306: "mysql", 3389: "rdp", 5432: "postgresql", 6667: "irc"},
    UDP: {67: "dhcp", 68: "dhcp", 88: "krb", 123: "ntp", 161: "snmp", 162: "snmp"}
    | {443: "quic,ssl", 514: "syslog", 4789: "vxlan", 5060: "sip", 6081: "geneve"},
}


class CaptureReader:
    """Reads pcap and pcapng files. A connection may continue from one file into the next."""

    def __init__(
        self,
        max_open_connections: int = MAX_OPEN_CONNECTIONS,
        chunk_bytes: int = CHUNK_BYTES,
        event_batch_size: int = EVENT_BATCH_SIZE,
    ) -> None:
        self._event_batch_size = event_batch_size
        self._chunk_bytes = chunk_bytes
        self._decoder = PacketDecoder()
        self._table = ConnectionTable(max_open_connections)
        self._parser = PayloadParser()
        self._messages: list[Messages] = []
        self._message_count = 0
        self._pending_queries: list[pl.DataFrame] = []
        self._frame_count_by_fingerprint: Counter[bytes] = Counter()

    def read_events(self, document: Document) -> Iterator[EventBatch]:
        """Yield the connections that end while the file is read, and the skipped packets' counts.

        Raises:
            InputError: Most of the file's frames cannot be decoded.
        """
        frame_count = 0
        try:
            for batch in self._iter_new_frames(document):
                frame_count += len(batch.frames)
                yield from self._process_frames(batch)
        except CorruptCaptureError as error:
            document.report_damage(str(error))
        skipped, self._decoder.skipped = self._decoder.skipped, Counter()
        undecodable = Counter({cause: skipped[cause] for cause in UNDECODABLE_CAUSES})
        if 2 * undecodable.total() > frame_count:
            cause, count = undecodable.most_common(1)[0]
            raise InputError(
                f"{undecodable.total():,} of the {frame_count:,} packets in {document.name} cannot "
                f"be decoded. The most frequent cause is: {cause} ({count:,}).",
                code="undecodable_capture",
                file=document.name,
                reason=cause,
            )
        yield EventBatch(ConnectionBatch.concatenate([]), skipped=skipped)

    def flush_events(self) -> Iterator[EventBatch]:
        """Yield the remaining connections, including those still open at the end, as Zeek does."""
        self._decoder.discard_fragments()
        skipped = self._decoder.skipped + Counter({EVICTION_CAUSE: self._table.evicted_count})
        connections = _build_connection_batch(self._table.get_remaining_connections())
        yield EventBatch(connections, skipped=skipped, events=self._build_events(is_final=True))

    def _iter_new_frames(self, document: Document) -> Iterator[FrameBatch]:
        """Yield the frames of `document`, except those already read from a copy of it."""
        fingerprint, frame_count = b"", 0
        for batch in iter_frame_batches(document.stream, self._chunk_bytes):
            if not len(batch.frames):
                continue
            fingerprint = fingerprint or _compute_fingerprint(batch)
            frames = batch.frames[self._frame_count_by_fingerprint[fingerprint] - frame_count :]
            frame_count += len(batch.frames)
            self._frame_count_by_fingerprint[fingerprint] += len(frames)
            if duplicate_count := len(batch.frames) - len(frames):
                self._decoder.skipped[DUPLICATE_CAUSE] += duplicate_count
            yield FrameBatch(batch.data, frames)

    def _process_frames(self, batch: FrameBatch) -> Iterator[EventBatch]:
        data, all_packets = self._decoder.decode_batch(batch)
        table = self._table
        for start in range(0, len(all_packets), table.max_open_connections):
            packets = all_packets[start : start + table.max_open_connections]
            if not table.has_capacity(len(packets)):
                yield EventBatch(
                    _build_connection_batch(table.remove_ended_connections(packets[0]["time"]))
                )
            payloads = table.add_packets(packets)
            messages = self._parser.parse_payloads(data, packets, payloads, table.connections)
            if messages.names:
                self._messages.append(messages)
                self._message_count += len(messages.names)
        if self._message_count >= self._event_batch_size:
            events = self._build_events(is_final=False)
            yield EventBatch(ConnectionBatch.concatenate([]), events=events)

    def _build_events(self, *, is_final: bool) -> pl.DataFrame | None:
        """Convert the collected messages to events, with each DNS response merged into its query.

        Unless `is_final`, recent unanswered queries are kept for the next call.
        """
        frames = self._pending_queries
        if self._messages:
            frames.append(_build_message_frame(Messages.concatenate(self._messages)))
        self._messages, self._message_count, self._pending_queries = [], 0, []
        if not frames:
            return None
        messages = pl.concat(frames)
        key, is_response = ["uid", "transaction_id", "name"], pl.col("code") == DNS_RESPONSE
        responses = messages.filter(is_response).unique(key, keep="first")
        requests = messages.filter(~is_response).drop("answers")
        answers = responses.select(*key, "answers", is_answered=True)
        events = requests.join(answers, key, "left", maintain_order="left")
        if not is_final:
            is_pending = (
                (pl.col("code") == DNS_QUERY)
                & pl.col("is_answered").is_null()
                & (pl.col("time") > pl.col("time").last() - DNS_IDLE_TIMEOUT)
                & (pl.row_index() > pl.len().cast(pl.Int64) - EVENT_BATCH_SIZE)
            )
            self._pending_queries = [events.filter(is_pending).select(messages.columns)]
            events = events.filter(~is_pending)
        unmatched_responses = responses.join(requests, key, "anti")
        events = pl.concat([events, unmatched_responses], how="diagonal")
        kinds = pl.Series("kind", EVENT_KINDS).gather(events["code"])
        addresses = {
            name: format_addresses(np.frombuffer(b"".join(events[name].to_list()), "V16"))
            for name in ("source", "target")
        }
        return build_frame(events.with_columns(kinds, **addresses), get_event_schema())


def _compute_fingerprint(batch: FrameBatch) -> bytes:
    """Hash the times and bytes of the first frames, which do not depend on the file format."""
    digest = hashlib.sha256()
    for frame in batch.frames[:FINGERPRINT_FRAME_COUNT]:
        digest.update(f"{frame['time']:.6f}".encode())
        digest.update(batch.data[frame["start"] : frame["end"]].data)
    return digest.digest()


def _build_message_frame(messages: Messages) -> pl.DataFrame:
    """Return one row per message. `source` and `target` are packed addresses."""
    records = messages.records
    connection_records, endpoints = messages.connections
    answer_counts = records["answer_count"]
    frame = pl.DataFrame(
        {
            "time": records["time"].copy(),
            "uid": pl.Series(_format_uids(connection_records)).cast(pl.String),
            "source": _pack_addresses(endpoints[:, ORIGINATOR]).tolist(),
            "source_port": endpoints["port"][:, ORIGINATOR].copy(),
            "target": _pack_addresses(endpoints[:, RESPONDER]).tolist(),
            "port": endpoints["port"][:, RESPONDER].copy(),
            "code": records["kind"].copy(),
            "transaction_id": records["transaction_id"].copy(),
            "name": messages.names,
        }
    )
    answers = pl.DataFrame(
        {
            "index": np.repeat(np.arange(len(records), dtype=np.uint32), answer_counts),
            "answers": format_addresses(messages.answers),
        }
    )
    answers = answers.group_by("index").agg("answers")
    return (
        frame.with_row_index().join(answers, "index", "left", maintain_order="left").drop("index")
    )


def _build_connection_batch(connections: Connections) -> ConnectionBatch:
    records, endpoints = connections
    if not len(records):
        return ConnectionBatch.concatenate([])
    # Rounding gives the microsecond values that Zeek writes.
    durations = (records["last_time"] - records["start_time"]).round(6)
    histories = np.ascontiguousarray(records["history"]).view(f"S{MAX_HISTORY_LETTERS}").ravel()
    protocol_codes = np.searchsorted(list(_PROTOCOL_NAMES), records["protocol"]).astype(np.int32)
    columns: dict[str, Any] = {
        "ts": records["start_time"].round(6),
        "uid": _format_uids(records),
        "proto": Labels(tuple(_PROTOCOL_NAMES.values()), protocol_codes),
        "service": _build_service_labels(connections),
        "duration": durations,
        "conn_state": Labels(CONNECTION_STATES, compute_connection_states(records, endpoints)),
        "history": histories,
    }
    for prefix, side in (("orig", endpoints[:, ORIGINATOR]), ("resp", endpoints[:, RESPONDER])):
        columns |= {
            f"id.{prefix}_h": _pack_addresses(side),
            f"id.{prefix}_p": side["port"],
            # Without a duration, Zeek leaves the payload size unset, which is read as 0.
            f"{prefix}_bytes": np.where(durations > 0, side["payload_bytes"], 0),
            f"{prefix}_pkts": side["packet_count"],
            f"{prefix}_ip_bytes": side["ip_bytes"],
        }
    return ConnectionBatch.from_columns(columns)


def _build_service_labels(connections: Connections) -> Labels:
    """Return each connection's `service`, calling `_format_service` once per distinct input."""
    records, endpoints = connections
    side_has_data = endpoints["payload_bytes"] > 0
    is_tcp = records["protocol"] == TCP
    has_data = np.where(is_tcp, side_has_data.all(axis=1), side_has_data.any(axis=1))
    ports = endpoints["port"][:, RESPONDER] * has_data
    inputs = (records["protocol"], ports, records["services"])
    shape = (1 << 8, 1 << 16, 1 << 8)
    keys, indices = np.unique(np.ravel_multi_index(inputs, shape), return_inverse=True)
    distinct_inputs = np.column_stack(np.unravel_index(keys, shape)).tolist()
    services = [_format_service(*arguments) for arguments in distinct_inputs]
    names, codes = np.unique(services, return_inverse=True)
    return Labels(tuple(names.tolist()), codes[indices].astype(np.int32))


def _format_service(protocol: int, port: int, mask: int) -> str:
    """Format the services in `mask`. If it has none or only TLS, add the service of `port`."""
    names = [name for name, bits in SERVICE_MASKS.items() if mask & bits == bits]
    if names in ([], ["ssl"]) and port in _SERVICE_BY_PORT[protocol]:
        names.insert(0, _SERVICE_BY_PORT[protocol][port])
    return ",".join(names)


def _pack_addresses(endpoints: Records) -> NDArray[np.void]:
    halves = np.column_stack([endpoints["address_high"], endpoints["address_low"]])
    return halves.astype(">i8").view("V16").ravel()


def _format_uids(records: Records) -> NDArray[np.bytes_]:
    """Return each connection's id as 16 hexadecimal digits."""
    return np.frombuffer(records["id"].astype(">i8").tobytes().hex().encode(), "S16")
