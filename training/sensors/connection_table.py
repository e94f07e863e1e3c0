"""Assembles packets into connections, with Zeek's roles, timeouts, TCP states and counts.

The table is an append-only array with a hash index, and has a fixed capacity. A connection that
has timed out is replaced when its next packet arrives, and removed when the array is full.
"""

import secrets
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from picket.training.sensors.capture_files import Records
from picket.training.sensors.packets import ICMP, TCP, UDP
from picket.training.sensors.tcp_flags import ACK, FIN, RST, SYN

MAX_OPEN_CONNECTIONS = 1 << 18
MAX_HISTORY_LETTERS = 24
ORIGINATOR, RESPONDER = range(2)

CONNECTION = np.dtype(
    [
        ("id", "i8"),
        ("start_time", "f8"),
        ("last_time", "f8"),
        ("history", "u1", (MAX_HISTORY_LETTERS,)),
        ("history_length", "u1"),
        ("protocol", "u1"),
        ("services", "u1"),
        ("is_replaced", "?"),
    ],
    align=True,
)
ENDPOINT = np.dtype(
    [
        *((name, "i8") for name in ("address_high", "address_low")),
        *((name, "i8") for name in ("packet_count", "ip_bytes", "payload_bytes")),
        # The sequence number of the SYN, and the highest sent and acknowledged offsets from it.
        *((name, "i8") for name in ("initial_sequence", "sent_offset", "acknowledged_offset")),
        ("history_mask", "i4"),
        ("port", "u2"),
        ("state", "u1"),
        ("has_sent_fin", "?"),
    ],
    align=True,
)
PAYLOAD = np.dtype([(name, "i8") for name in ("packet", "connection", "side", "stream_offset")])
"""A packet with new (not retransmitted) data, and that data's offset in the sender's stream."""

CONNECTION_STATES = (
    *("OTH", "S0", "S1", "S2", "S3", "SF", "SH", "SHR"),
    *("REJ", "RSTO", "RSTOS0", "RSTR", "RSTRH"),
)
_OTH, _S0, _S1, _S2, _S3, _SF, _SH, _SHR, _REJ, _RSTO, _RSTOS0, _RSTR, _RSTRH = range(13)

# Zeek's default timeouts, in seconds.
ATTEMPT_TIMEOUT, CLOSE_TIMEOUT, HALF_CLOSE_TIMEOUT = 5.0, 5.0, 6.0
TCP_IDLE_TIMEOUT, DATAGRAM_IDLE_TIMEOUT, DNS_IDLE_TIMEOUT = 300.0, 60.0, 10.0

# The states of one TCP endpoint. It is partial if its first packet was not a SYN, FIN or RST.
_INACTIVE, _PARTIAL, _SYN_SENT, _SYN_ACK_SENT, _ESTABLISHED, _CLOSED, _RESET = range(7)
_MAX_CONTROL_SEQUENCE_JUMP = 1 << 20
"""A SYN or RST whose sequence number is further ahead does not count as sent data."""
_DNS_PORT = 53
_ECHO_REPLY_PORTS = ((0, 8), (129, 128))
_IPV4_BROADCAST = 0xFFFF_FFFF_FFFF

# If a capture lacks a connection's first packet, these ports identify the responder.
_TCP_SERVER_PORTS = np.array(
    [
        *(21, 22, 25, 53, 80, 81, 88, 135, 139, 143, 389, 443, 445, 465, 502, 563, 587, 631, 636),
        *(989, 990, 992, 993, 995, 1080, 1883, 3128, 3268, 3306, 3389, 5222, 5223, 5269, 5432),
        *(6379, 6667, 8000, 8080, 8888),
    ]
)
_UDP_SERVER_PORTS = np.array(
    [53, 67, 88, 123, 137, 161, 162, 389, 443, 514, 1812, 3389, 3544, 4789, 5060, 5353, 5355, 6081]
)

_compile_loop = numba.njit(cache=True, nogil=True)


class Connections(NamedTuple):
    records: Records
    """`CONNECTION` records, of shape (connections,)."""
    endpoints: Records
    """`ENDPOINT` records, of shape (connections, 2): the originator, then the responder."""

    def take_rows(self, indices: NDArray[np.intp]) -> Connections:
        return Connections(self.records.take(indices), self.endpoints.take(indices, axis=0))


class ConnectionTable:
    """The connections of a capture that have not been returned to the caller yet.

    Attributes:
        evicted_count: Connections that were ended early to stay within `max_open_connections`.
    """

    def __init__(self, max_open_connections: int = MAX_OPEN_CONNECTIONS) -> None:
        self.max_open_connections = max_open_connections
        self.evicted_count = 0
        capacity = 2 * max_open_connections
        self.connections = Connections(
            np.zeros(capacity, CONNECTION), np.zeros((capacity, 2), ENDPOINT)
        )
        self._count = 0
        # Each slot holds a connection's index plus 1. The random seed prevents crafted collisions.
        self._slots = np.zeros(1 << (2 * capacity - 1).bit_length(), np.int32)
        self._seed = secrets.randbits(63)

    def has_capacity(self, packet_count: int) -> bool:
        return self._count + packet_count <= len(self.connections.records)

    def add_packets(self, packets: Records) -> Records:
        """Update the connections, and return `PAYLOAD` records. Requires `has_capacity`."""
        assert self.has_capacity(len(packets))
        payloads = np.empty(len(packets), PAYLOAD)
        self._count, payload_count = _add_packets(
            packets, *self.connections, self._count, self._slots, self._seed, payloads
        )
        return payloads[:payload_count]

    def remove_ended_connections(self, time: float) -> Connections:
        """Remove and return the connections that have ended by `time`.

        If more than `max_open_connections` would remain, others are evicted too: unanswered ones
        first, so that a flood does not split established connections, then the longest idle.
        """
        records, endpoints = (array[: self._count] for array in self.connections)
        is_ended = _find_ended_connections(records, endpoints, time)
        open_indices = np.flatnonzero(~is_ended)
        if (excess_count := len(open_indices) - self.max_open_connections) > 0:
            is_answered = endpoints["packet_count"][open_indices].min(axis=1) > 0
            order = np.lexsort((records["last_time"][open_indices], is_answered))
            is_ended[open_indices[order[:excess_count]]] = True
            self.evicted_count += excess_count
        ended = self.connections.take_rows(np.flatnonzero(is_ended))
        remaining = self.connections.take_rows(np.flatnonzero(~is_ended))
        self._count = len(remaining.records)
        records[: self._count], endpoints[: self._count] = remaining
        self._slots[:] = 0
        _rebuild_index(*self.connections, self._count, self._slots, self._seed)
        return ended

    def get_remaining_connections(self) -> Connections:
        """Return the connections in the table, at the end of the input."""
        return Connections(*(array[: self._count] for array in self.connections))


@register_jitable
def _mix_hash(state: int, value: int) -> int:
    state = (state ^ value) * -0x61C8864680B583EB
    return state ^ (state >> 32 & 0xFFFFFFFF)


@register_jitable
def _hash_endpoint(seed: int, high: int, low: int, port: int) -> int:
    return _mix_hash(_mix_hash(_mix_hash(seed, high), low), port)


@register_jitable
def _is_same_endpoint(endpoint: Any, high: int, low: int, port: int) -> bool:
    is_same_address = endpoint["address_low"] == low and endpoint["address_high"] == high
    return bool(is_same_address and endpoint["port"] == port)


@_compile_loop
def _rebuild_index(records: Records, endpoints: Records, count: int, slots: Any, seed: int) -> None:
    for index in range(count):
        slot = 0
        for side in range(2):
            endpoint = endpoints[index, side]
            high, low = endpoint["address_high"], endpoint["address_low"]
            slot += _hash_endpoint(seed, high, low, endpoint["port"])
        while slots[slot & (len(slots) - 1)]:
            slot += 1
        slots[slot & (len(slots) - 1)] = index + 1


@_compile_loop
def _add_packets(
    packets: Records,
    records: Records,
    endpoints: Records,
    count: int,
    slots: Any,
    seed: int,
    payloads: Records,
) -> tuple[int, int]:
    """Return the new number of connections, and the number of `payloads` that were filled."""
    payload_count, slot_mask = 0, len(slots) - 1
    for packet_index in range(len(packets)):
        packet = packets[packet_index]
        source = packet["source_high"], packet["source_low"], packet["source_port"]
        target = packet["target_high"], packet["target_low"], packet["target_port"]
        # The sum is the same in both directions. Collisions are resolved by linear probing.
        slot = (_hash_endpoint(seed, *source) + _hash_endpoint(seed, *target)) & slot_mask
        side, is_found = ORIGINATOR, False
        while slots[slot]:
            index = slots[slot] - 1
            if records[index]["protocol"] == packet["protocol"]:
                first, second = endpoints[index, ORIGINATOR], endpoints[index, RESPONDER]
                side = ORIGINATOR if _is_same_endpoint(first, *source) else RESPONDER
                sender, receiver = (first, second) if side == ORIGINATOR else (second, first)
                if _is_same_endpoint(sender, *source) and _is_same_endpoint(receiver, *target):
                    has_ended = _has_ended(records[index], first, second, packet["time"])
                    is_found = not (has_ended or _is_port_reuse(packet, side, sender, receiver))
                    records[index]["is_replaced"] = not is_found
                    break
            slot = (slot + 1) & slot_mask
        if not is_found:
            index, count = count, count + 1
            slots[slot] = count
            side = RESPONDER if _is_from_responder(packet) else ORIGINATOR
            _initialise_endpoint(endpoints[index, side], *source)
            _initialise_endpoint(endpoints[index, 1 - side], *target)
            endpoint_hash = _hash_endpoint(_hash_endpoint(packet["protocol"], *source), *target)
            _initialise_connection(records[index], packet, side, endpoint_hash)
        sender, receiver = endpoints[index, side], endpoints[index, 1 - side]
        stream_offset = _update_connection(records[index], packet, side, sender, receiver)
        if stream_offset >= 0 and packet["payload_end"] > packet["payload_start"]:
            payload = payloads[payload_count]
            payload["packet"], payload["connection"] = packet_index, index
            payload["side"], payload["stream_offset"] = side, stream_offset
            payload_count += 1
    return count, payload_count


@register_jitable
def _initialise_endpoint(endpoint: Any, high: int, low: int, port: int) -> None:
    endpoint["address_high"], endpoint["address_low"], endpoint["port"] = high, low, port
    endpoint["packet_count"] = endpoint["ip_bytes"] = endpoint["payload_bytes"] = 0
    endpoint["initial_sequence"] = endpoint["sent_offset"] = endpoint["acknowledged_offset"] = 0
    endpoint["history_mask"], endpoint["state"], endpoint["has_sent_fin"] = 0, _INACTIVE, False


@register_jitable
def _initialise_connection(record: Any, packet: Any, side: int, endpoint_hash: int) -> None:
    # The id depends only on the first packet, so a capture that is read twice repeats its ids.
    microseconds = round(packet["time"] * 1e6)
    record["id"] = _mix_hash(_mix_hash(endpoint_hash, microseconds), packet["sequence"])
    record["start_time"] = record["last_time"] = packet["time"]
    record["protocol"], record["services"], record["is_replaced"] = packet["protocol"], 0, False
    for index in range(MAX_HISTORY_LETTERS):
        record["history"][index] = 0
    record["history_length"] = 0
    if side == RESPONDER and packet["protocol"] != ICMP:
        record["history"][0], record["history_length"] = ord("^"), 1


@register_jitable
def _is_from_responder(packet: Any) -> bool:
    """Whether the first captured packet of a connection appears to be a reply."""
    protocol, flags = packet["protocol"], packet["tcp_flags"]
    source_port, target_port = packet["source_port"], packet["target_port"]
    if protocol == ICMP:
        return (source_port, target_port) in _ECHO_REPLY_PORTS
    is_broadcast = packet["target_high"] == 0 and packet["target_low"] == _IPV4_BROADCAST
    server_ports = _TCP_SERVER_PORTS if protocol == TCP else _UDP_SERVER_PORTS
    if flags & (SYN | ACK) == SYN or is_broadcast or source_port not in server_ports:
        return False
    if target_port in server_ports:
        return bool(protocol == TCP and not flags & SYN and source_port < target_port)
    return True


@register_jitable
def _is_port_reuse(packet: Any, side: int, sender: Any, receiver: Any) -> bool:
    """Whether a SYN starts a new connection between the endpoints of an existing one."""
    flags = packet["tcp_flags"]
    if not flags & SYN or packet["sequence"] == sender["initial_sequence"]:
        return False
    if flags & ACK:
        return bool(receiver["state"] == _INACTIVE)
    is_simultaneous_open = side == RESPONDER and receiver["state"] == _SYN_SENT
    return not is_simultaneous_open


@register_jitable
def _has_ended(record: Any, originator: Any, responder: Any, time: float) -> bool:
    # Time can also jump backwards, between files that are not in chronological order.
    idle_seconds = max(time - record["last_time"], record["start_time"] - time)
    if record["protocol"] != TCP:
        is_dns = record["protocol"] == UDP and responder["port"] == _DNS_PORT
        return bool(idle_seconds >= (DNS_IDLE_TIMEOUT if is_dns else DATAGRAM_IDLE_TIMEOUT))
    states = originator["state"], responder["state"]
    if states[0] in (_SYN_SENT, _SYN_ACK_SENT) and states[1] == _INACTIVE:
        return bool(abs(time - record["start_time"]) >= ATTEMPT_TIMEOUT)
    if min(states) >= _CLOSED:
        return bool(idle_seconds >= CLOSE_TIMEOUT)
    if max(states) == _RESET or (max(states) == _CLOSED and min(states) == _INACTIVE):
        return bool(idle_seconds >= HALF_CLOSE_TIMEOUT)
    return bool(idle_seconds >= TCP_IDLE_TIMEOUT)


@_compile_loop
def _find_ended_connections(records: Records, endpoints: Records, time: float) -> NDArray[np.bool_]:
    is_ended = np.empty(len(records), np.bool_)
    for index in range(len(records)):
        record = records[index]
        originator, responder = endpoints[index, ORIGINATOR], endpoints[index, RESPONDER]
        is_ended[index] = record["is_replaced"] or _has_ended(record, originator, responder, time)
    return is_ended


@register_jitable
def _update_connection(record: Any, packet: Any, side: int, sender: Any, receiver: Any) -> int:
    """Add one packet. Return its data's offset in the sender's stream, or -1 if it is not new."""
    sender["packet_count"] += 1
    sender["ip_bytes"] += packet["ip_length"]
    record["start_time"] = min(record["start_time"], packet["time"])
    # The duration excludes packets after both sides have closed, such as the last ACK.
    if min(sender["state"], receiver["state"]) < _CLOSED:
        record["last_time"] = max(record["last_time"], packet["time"])
    if packet["protocol"] == TCP:
        _add_history_letter(record, sender, side, _get_history_letter(packet))
        stream_offset = _update_sequence_numbers(record, packet, side, sender, receiver)
        _update_tcp_state(packet, side, sender, receiver)
        return int(stream_offset)
    stream_offset = int(sender["payload_bytes"])
    sender["payload_bytes"] += packet["payload_length"]
    if packet["protocol"] == ICMP:
        return -1
    _add_history_letter(record, sender, side, ord("D"))
    return stream_offset


@register_jitable
def _get_history_letter(packet: Any) -> int:
    """Return the letter of Zeek's `history` for a TCP packet, or 0 if it has no flags or data."""
    flags = packet["tcp_flags"]
    control_flags = flags & (SYN | FIN | RST)
    if control_flags == SYN:
        return ord("H") if flags & ACK else ord("S")
    if control_flags == FIN:
        return ord("F")
    if control_flags == RST:
        return ord("R")
    if control_flags:
        return ord("I") if flags & FIN and flags & RST else ord("Q")
    if packet["payload_length"]:
        return ord("D")
    return ord("A") if flags & ACK else 0


@register_jitable
def _add_history_letter(record: Any, sender: Any, side: int, letter: int) -> None:
    """Record a letter's first occurrence in one direction, in lower case for the responder."""
    bit = 1 << (letter & 31)
    if letter and not sender["history_mask"] & bit:
        sender["history_mask"] |= bit
        record["history"][record["history_length"]] = letter + 32 * side
        record["history_length"] += 1


@register_jitable
def _to_stream_offset(endpoint: Any, sequence: int) -> int:
    """Convert a 32-bit sequence number to the offset that is nearest to the last one sent."""
    difference = sequence - endpoint["initial_sequence"] - endpoint["sent_offset"]
    offset: int = endpoint["sent_offset"] + ((difference + 2**31) & 0xFFFFFFFF) - 2**31
    return offset


@register_jitable
def _update_sequence_numbers(
    record: Any, packet: Any, side: int, sender: Any, receiver: Any
) -> int:
    """Track the payload size by sequence numbers, so that it excludes retransmissions."""
    flags = packet["tcp_flags"]
    syn_length, fin_length = int(flags & SYN != 0), int(flags & FIN != 0)
    data_length = 0 if flags & RST else packet["payload_length"]
    if sender["state"] == _INACTIVE:
        # Without a SYN, count as if one had preceded this packet.
        sender["initial_sequence"] = packet["sequence"] - 1 + syn_length
        sender["sent_offset"] = sender["acknowledged_offset"] = 0
    start = _to_stream_offset(sender, packet["sequence"]) + syn_length
    advance = start + data_length + fin_length - sender["sent_offset"]
    is_implausible = flags & (SYN | RST) and advance > _MAX_CONTROL_SEQUENCE_JUMP
    if advance > 0 and not is_implausible and sender["state"] != _RESET:
        sender["sent_offset"] += advance
    elif advance <= 0 and data_length:
        _add_history_letter(record, sender, side, ord("T"))
    sender["has_sent_fin"] |= fin_length > 0
    if flags & (ACK | RST) == ACK and receiver["state"] != _INACTIVE:
        offset = _to_stream_offset(receiver, packet["acknowledgement"])
        if packet["acknowledgement"] or offset <= _MAX_CONTROL_SEQUENCE_JUMP:
            receiver["acknowledged_offset"] = max(receiver["acknowledged_offset"], offset)
    for endpoint in (sender, receiver):
        size = max(endpoint["sent_offset"], endpoint["acknowledged_offset"])
        endpoint["payload_bytes"] = max(size - 1 - endpoint["has_sent_fin"], 0)
    return start - 1 if data_length and advance > 0 else -1


@register_jitable
def _update_tcp_state(packet: Any, side: int, sender: Any, receiver: Any) -> None:
    flags, state = packet["tcp_flags"], sender["state"]
    if state == _RESET or (state == _CLOSED and receiver["state"] == _CLOSED):
        return
    if flags & RST:
        sender["state"] = _RESET
    elif flags & FIN:
        # If the receiver sent a FIN and then an RST, this FIN still completes a normal close.
        is_reset_after_fin = receiver["state"] == _RESET and receiver["has_sent_fin"]
        if is_reset_after_fin and state in (_ESTABLISHED, _PARTIAL):
            receiver["state"] = _CLOSED
        sender["state"] = _CLOSED
    elif state != _INACTIVE:
        return
    elif flags & SYN and side == ORIGINATOR:
        sender["state"] = _SYN_ACK_SENT if flags & ACK else _SYN_SENT
    elif flags & SYN:
        sender["state"] = _ESTABLISHED
        if receiver["state"] == _SYN_SENT:
            receiver["state"] = _ESTABLISHED
    elif flags & ACK and receiver["state"] == _ESTABLISHED:
        sender["state"] = _ESTABLISHED
    # An empty ACK of a SYN may precede the SYN-ACK, so it leaves the responder inactive.
    elif side == ORIGINATOR or packet["payload_length"] or receiver["state"] != _SYN_SENT:
        sender["state"] = _PARTIAL


@_compile_loop
def compute_connection_states(records: Records, endpoints: Records) -> NDArray[np.int32]:
    """Return each connection's `conn_state`, as an index into `CONNECTION_STATES`."""
    states = np.full(len(records), _OTH, np.int32)
    for index in range(len(records)):
        originator, responder = endpoints[index, ORIGINATOR], endpoints[index, RESPONDER]
        if records[index]["protocol"] == TCP:
            states[index] = _get_tcp_state(originator, responder)
        elif records[index]["protocol"] == UDP:
            has_request, has_reply = originator["packet_count"] > 0, responder["packet_count"] > 0
            states[index] = _SF if has_request and has_reply else _S0 if has_request else _SHR
    return states


@register_jitable
def _get_tcp_state(originator: Any, responder: Any) -> int:
    states = originator["state"], responder["state"]
    has_originator_opened, has_responder_opened = states[0] > _PARTIAL, states[1] > _PARTIAL
    if states[1] == _RESET:
        has_no_data = originator["payload_bytes"] == responder["payload_bytes"] == 0
        if states[0] in (_SYN_SENT, _SYN_ACK_SENT) or (states[0] == _RESET and has_no_data):
            return _REJ
        return _RSTR if has_originator_opened else _RSTRH
    if states[0] == _RESET:
        if has_responder_opened:
            return _RSTO
        letters = originator["history_mask"]
        has_syn = letters >> (ord("S") & 31) & 1
        has_ack_or_fin = (letters >> (ord("A") & 31) | letters >> (ord("F") & 31)) & 1
        return _RSTOS0 if has_syn and not has_ack_or_fin else _OTH
    if states[0] == _CLOSED:
        return _SF if states[1] == _CLOSED else _S2 if has_responder_opened else _SH
    if states[1] == _CLOSED:
        return _S3 if has_originator_opened else _SHR
    if states[0] == _SYN_SENT and states[1] == _INACTIVE:
        return _S0
    return _S1 if states[0] == states[1] == _ESTABLISHED else _OTH
