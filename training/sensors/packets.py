"""Decodes captured frames into TCP, UDP and ICMP packets, and reassembles IP fragments.

Checksums are not verified: checksum offloading makes them invalid in most captures taken on a host.
"""

import struct
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from picket.training.sensors.builder import MAX_TIMESTAMP_SECONDS
from picket.training.sensors.capture_files import (
    FRAME,
    Bytes,
    FrameBatch,
    Records,
    compile_parser,
    compile_parser_helper,
)

ICMP, TCP, UDP = 1, 6, 17

_ADDRESS_FIELDS = ("source_high", "source_low", "target_high", "target_low")
"""Each packed address is stored as two big-endian halves."""
PACKET = np.dtype(
    [
        ("time", "f8"),
        *((name, "i8") for name in _ADDRESS_FIELDS),
        ("sequence", "i8"),
        ("acknowledgement", "i8"),
        ("frame_index", "i4"),
        ("ip_length", "i4"),
        # The payload's length on the wire, and the bounds of its captured part in the batch's data.
        ("payload_length", "i4"),
        ("payload_start", "i4"),
        ("payload_end", "i4"),
        ("source_port", "u2"),
        ("target_port", "u2"),
        ("protocol", "u1"),
        ("tcp_flags", "u1"),
        ("is_fragment", "?"),
        ("is_last_fragment", "?"),
        ("fragment_offset", "i4"),
        ("fragment_id", "u4"),
    ],
    align=True,
)

MAX_PENDING_FRAGMENTS = 16_384
MAX_FRAGMENTS_PER_DATAGRAM = 256
MAX_STORED_FRAGMENT_BYTES = 4096
"""Only this prefix of a datagram is kept, which is enough for its headers and names."""
FRAGMENT_TIMEOUT_SECONDS = 300
MAX_HEADER_COUNT = 24

_SKIP_CAUSES = (
    "non-IP packet",
    "packet of an IP protocol other than TCP, UDP or ICMP",
    "packet with an unsupported link type",
    "packet with a truncated header",
    "packet with an invalid header",
    "packet with an invalid timestamp",
)
UNDECODABLE_CAUSES = _SKIP_CAUSES[2:]
INCOMPLETE_DATAGRAM_CAUSE = "fragment of an incomplete IP datagram"
_NOT_IP, _OTHER_PROTOCOL, _UNSUPPORTED_LINK, _TRUNCATED, _INVALID, _INVALID_TIME = range(6)

# The decoder's next layer is a skip cause, an EtherType, or one of these values.
_DECODED, _ETHERNET, _RAW_IP, _PPP = range(0x10000, 0x10004)
_IP_PROTOCOL = 0x20000
"""Added to an IP protocol number."""
_IPV4, _IPV6, _PPPOE, _BRIDGED_ETHERNET = 0x0800, 0x86DD, 0x8864, 0x6558
_VLAN_TYPES, _MPLS_TYPES = (0x8100, 0x88A8, 0x9100), (0x8847, 0x8848)
_ERSPAN_2, _ERSPAN_3 = 0x88BE, 0x22EB
_MIN_ETHER_TYPE = 0x0600

_IP_IN_IP, _IPV6_IN_IP, _IPV6_FRAGMENT, _GRE, _AUTHENTICATION, _ICMPV6 = 4, 41, 44, 47, 51, 58
_IPV6_OPTION_HEADERS = (0, 43, 60)
_VXLAN_PORT, _GENEVE_PORT = 4789, 6081
_IPV4_MAPPED_PREFIX = 0xFFFF << 32
_RAW_LINK_TYPE = 101

# Zeek gives an ICMP request and its reply the two message types as ports, so that they match.
_ICMP_TYPE_PAIRS = {
    ICMP: ((8, 0), (10, 9), (13, 14), (15, 16), (17, 18)),
    _ICMPV6: ((128, 129), (130, 131), (133, 134), (135, 136), (139, 140), (144, 145)),
}
_ICMP_COUNTERPARTS = np.full((_ICMPV6 + 1, 256), -1, np.int16)
for _protocol, _pairs in _ICMP_TYPE_PAIRS.items():
    for _request, _reply in _pairs:
        _ICMP_COUNTERPARTS[_protocol, [_request, _reply]] = _reply, _request


@dataclass(slots=True)
class _PartialDatagram:
    first_time: float
    ranges: list[tuple[int, int, bytes]] = field(default_factory=list)
    """Each fragment's start and end in the datagram's payload, and its stored bytes."""
    length: int | None = None
    """Known once the last fragment has arrived."""

    def join_fragments(self) -> bytes | None:
        """Return the stored prefix of the payload, or None if a fragment is missing."""
        if self.length is None:
            return None
        payload, covered_end = b"", 0
        for start, end, content in sorted(self.ranges):
            if start > covered_end:
                return None
            covered_end = max(covered_end, end)
            if start <= len(payload):
                payload += content[len(payload) - start :]
        return payload


class PacketDecoder:
    """Decodes consecutive batches of frames. `skipped` counts the unused frames by cause."""

    def __init__(self, max_pending_fragments: int = MAX_PENDING_FRAGMENTS) -> None:
        self.skipped: Counter[str] = Counter()
        self._max_pending_fragments = max_pending_fragments
        self._datagrams: OrderedDict[tuple[int, ...], _PartialDatagram] = OrderedDict()
        self._pending_count = 0

    def decode_batch(self, batch: FrameBatch) -> tuple[Bytes, Records]:
        """Return the data to which the packets' payload bounds refer, and `PACKET` records.

        A fragmented datagram becomes one packet, at the position of its last fragment.
        """
        data, packets = batch.data, self._run_decoder(batch)
        while (is_fragment := packets["is_fragment"]).any():
            fragments, packets = packets[is_fragment], packets[~is_fragment]
            frames, frame_indices, contents, start = [], [], [data], len(data)
            for values in fragments.tolist():
                fragment = dict(zip(PACKET.names or (), values, strict=True))
                if datagram := self._add_fragment(fragment, data):
                    end = start + len(datagram)
                    frames.append((fragment["time"], start, end, 0, _RAW_LINK_TYPE))
                    frame_indices.append(fragment["frame_index"])
                    contents.append(np.frombuffer(datagram, np.uint8))
                    start = end
            data = np.concatenate(contents)
            reassembled = self._run_decoder(FrameBatch(data, np.array(frames, FRAME)))
            reassembled["frame_index"] = np.take(frame_indices, reassembled["frame_index"])
            packets = np.concatenate([packets, reassembled], dtype=PACKET)
            packets = packets[np.argsort(packets["frame_index"], stable=True)]
        return data, packets

    def discard_fragments(self) -> None:
        """Count the fragments that are still pending at the end of the input as skipped."""
        for key in list(self._datagrams):
            self._discard_datagram(key)

    def _run_decoder(self, batch: FrameBatch) -> Records:
        # A frame in a UDP tunnel gives two packets: the outer and the inner.
        packets = np.empty(2 * len(batch.frames), PACKET)
        skip_counts = np.zeros(len(_SKIP_CAUSES), np.int64)
        count = _decode_frames(batch.data, batch.frames, packets, skip_counts)
        self.skipped += Counter(dict(zip(_SKIP_CAUSES, skip_counts.tolist(), strict=True)))
        return packets[:count]

    def _add_fragment(self, fragment: dict[str, Any], data: Bytes) -> bytes | None:
        """Store a fragment. If that completes its datagram, return it as a raw IP packet."""
        addresses = [fragment[name] for name in _ADDRESS_FIELDS]
        key = (*addresses, fragment["protocol"], fragment["fragment_id"])
        if (datagram := self._datagrams.get(key)) and (
            abs(fragment["time"] - datagram.first_time) > FRAGMENT_TIMEOUT_SECONDS
            or len(datagram.ranges) >= MAX_FRAGMENTS_PER_DATAGRAM
        ):
            self._discard_datagram(key)
        while self._pending_count >= self._max_pending_fragments:
            self._discard_datagram(next(iter(self._datagrams)))
        datagram = self._datagrams.setdefault(key, _PartialDatagram(fragment["time"]))
        start = fragment["fragment_offset"]
        end = start + fragment["payload_length"]
        content = data[fragment["payload_start"] : fragment["payload_end"]]
        stored_length = max(MAX_STORED_FRAGMENT_BYTES - start, 0)
        datagram.ranges.append((start, end, content[:stored_length].tobytes()))
        self._pending_count += 1
        if fragment["is_last_fragment"]:
            datagram.length = end
        if (payload := datagram.join_fragments()) is None or datagram.length is None:
            return None
        self._pending_count -= len(self._datagrams.pop(key).ranges)
        return _build_ip_header(addresses, fragment["protocol"], datagram.length) + payload

    def _discard_datagram(self, key: tuple[int, ...]) -> None:
        fragment_count = len(self._datagrams.pop(key).ranges)
        self._pending_count -= fragment_count
        self.skipped[INCOMPLETE_DATAGRAM_CAUSE] += fragment_count


def _build_ip_header(addresses: list[int], protocol: int, payload_length: int) -> bytes:
    packed = struct.pack(">4q", *addresses)
    if addresses[0] == 0 and addresses[1] >> 32 == _IPV4_MAPPED_PREFIX >> 32:
        length = min(20 + payload_length, 0xFFFF)
        return struct.pack(">BxH5xB2x", 0x45, length, protocol) + packed[12:16] + packed[28:]
    return struct.pack(">B3xHBx", 0x60, min(payload_length, 0xFFFF), protocol) + packed


@compile_parser_helper
def read_integer(data: Bytes, offset: int, byte_count: int) -> int:
    """Return the big-endian integer at `offset`. Eight bytes wrap to a signed value."""
    value = 0
    for index in range(byte_count):
        value = value << 8 | data[offset + index]
    return value


@compile_parser
def _decode_frames(data: Bytes, frames: Records, packets: Records, skip_counts: Any) -> int:
    """Fill `packets` and `skip_counts`, and return the number of packets."""
    count = 0
    for frame_index in range(len(frames)):
        frame = frames[frame_index]
        end = frame["end"]
        wire_end = max(end, frame["start"] + frame["wire_length"])
        layer, offset = _decode_link_header(data, frame["start"], end, frame["link_type"])
        if not 0 <= frame["time"] < MAX_TIMESTAMP_SECONDS:
            layer = _INVALID_TIME
        for depth in range(2):
            packet = packets[count]
            packet["time"], packet["frame_index"] = frame["time"], frame_index
            layer = _decode_layers(data, offset, end, wire_end, layer, packet)
            if layer != _DECODED:
                # The outer packet of a UDP tunnel is already counted as decoded.
                skip_counts[layer] += depth == 0
                break
            count += 1
            if packet["protocol"] != UDP or packet["is_fragment"]:
                break
            end = packet["payload_end"]
            layer, offset = _decode_udp_tunnel(data, packet["payload_start"], end, packet)
    return count


@compile_parser_helper
def _decode_link_header(data: Bytes, offset: int, end: int, link_type: int) -> tuple[int, int]:
    """Return the first layer and its offset, for a link type of tcpdump.org's registry."""
    if link_type == 1:
        return _ETHERNET, offset
    if link_type in (12, 14, _RAW_LINK_TYPE, 228, 229):
        return _RAW_IP, offset
    if link_type in (0, 108):  # BSD loopback
        return _RAW_IP, offset + 4
    if link_type in (9, 50):  # PPP, with optional address and control bytes
        return _PPP, offset + (2 if offset < end and data[offset] == 0xFF else 0)
    if link_type == 51:
        return _PPPOE, offset
    if link_type in (113, 276):  # Linux cooked capture, versions 1 and 2
        type_offset, length = (14, 16) if link_type == 113 else (0, 20)
        if offset + length > end:
            return _TRUNCATED, offset
        return _read_ether_type(data, offset + type_offset), offset + length
    return _UNSUPPORTED_LINK, offset


@compile_parser_helper
def _read_ether_type(data: Bytes, offset: int) -> int:
    ether_type = read_integer(data, offset, 2)
    return ether_type if ether_type >= _MIN_ETHER_TYPE else _NOT_IP


@compile_parser_helper
def _decode_layers(
    data: Bytes, offset: int, end: int, wire_end: int, layer: int, packet: Any
) -> int:
    """Decode headers from `layer` to the transport layer. Return `_DECODED` or a skip cause.

    `end` is the end of the captured bytes, and `wire_end` is where it would be without truncation.
    """
    packet["is_fragment"] = False
    for _ in range(MAX_HEADER_COUNT):
        if layer < _MIN_ETHER_TYPE or layer == _DECODED:
            return layer
        if layer in (_IPV4, _IPV6):
            ip_start = offset
            layer, offset = _decode_ip_header(data, offset, end, wire_end, layer, packet)
            if layer >= _DECODED:
                # This excludes Ethernet padding.
                wire_end = ip_start + packet["ip_length"]
                end = min(end, wire_end)
        elif layer >= _IP_PROTOCOL:
            layer, offset = _decode_ip_payload(data, offset, end, layer - _IP_PROTOCOL, packet)
        else:
            layer, offset = _decode_encapsulation(data, offset, end, layer)
        if layer == _DECODED:
            if offset > wire_end:
                return _INVALID
            packet["payload_length"] = wire_end - offset
            packet["payload_start"], packet["payload_end"] = min(offset, end), end
    return _INVALID


@compile_parser_helper
def _decode_encapsulation(data: Bytes, offset: int, end: int, layer: int) -> tuple[int, int]:
    """Skip one header below the IP layer. Return the next layer and its offset."""
    if offset + 14 > end:
        # Any IP packet is longer than this.
        return _TRUNCATED if layer in (_ETHERNET, _RAW_IP) else _NOT_IP, offset
    if layer in (_ETHERNET, _BRIDGED_ETHERNET):
        return _read_ether_type(data, offset + 12), offset + 14
    if layer in _VLAN_TYPES:
        return _read_ether_type(data, offset + 2), offset + 4
    if layer in _MPLS_TYPES:
        if not data[offset + 2] & 1:
            return layer, offset + 4
        # After the last label, a zero nibble starts the control word of an Ethernet pseudowire.
        return (_ETHERNET, offset + 8) if data[offset + 4] >> 4 == 0 else (_RAW_IP, offset + 4)
    if layer == _RAW_IP:
        version = data[offset] >> 4
        return _IPV4 if version == 4 else _IPV6 if version == 6 else _NOT_IP, offset
    if layer == _PPPOE:
        return _PPP, offset + 6
    if layer == _PPP:
        length = 1 if data[offset] & 1 else 2
        is_ip = read_integer(data, offset, length) in (0x21, 0x57)
        return _RAW_IP if is_ip else _NOT_IP, offset + length
    if layer == _ERSPAN_2:
        return _ETHERNET, offset + 8
    if layer == _ERSPAN_3:
        return _ETHERNET, offset + (20 if data[offset + 11] & 1 else 12)
    return _NOT_IP, offset


@compile_parser_helper
def _decode_ip_header(
    data: Bytes, offset: int, end: int, wire_end: int, layer: int, packet: Any
) -> tuple[int, int]:
    """Store the addresses and length. Return the next layer and its offset."""
    header_length = 20 if layer == _IPV4 else 40
    if offset + header_length > end:
        return _TRUNCATED, offset
    if data[offset] >> 4 != (4 if layer == _IPV4 else 6):
        return _INVALID, offset
    # With segmentation offloading, the length field is 0 and only the frame has the length.
    frame_length = min(wire_end - offset, 1 << 24)
    if layer == _IPV6:
        payload_length = read_integer(data, offset + 4, 2)
        packet["ip_length"] = 40 + payload_length if payload_length else frame_length
        packet["source_high"] = read_integer(data, offset + 8, 8)
        packet["source_low"] = read_integer(data, offset + 16, 8)
        packet["target_high"] = read_integer(data, offset + 24, 8)
        packet["target_low"] = read_integer(data, offset + 32, 8)
        return _IP_PROTOCOL + read_integer(data, offset + 6, 1), offset + 40
    header_length = 4 * (read_integer(data, offset, 1) & 0xF)
    packet["ip_length"] = read_integer(data, offset + 2, 2) or frame_length
    if not 20 <= header_length <= packet["ip_length"]:
        return _INVALID, offset
    packet["source_high"] = packet["target_high"] = 0
    packet["source_low"] = _IPV4_MAPPED_PREFIX | read_integer(data, offset + 12, 4)
    packet["target_low"] = _IPV4_MAPPED_PREFIX | read_integer(data, offset + 16, 4)
    protocol, fragment_field = read_integer(data, offset + 9, 1), read_integer(data, offset + 6, 2)
    if fragment_field & 0x3FFF:
        packet["is_fragment"], packet["protocol"] = True, protocol
        packet["fragment_id"] = read_integer(data, offset + 4, 2)
        packet["fragment_offset"] = 8 * (fragment_field & 0x1FFF)
        packet["is_last_fragment"] = not fragment_field & 0x2000
        return _DECODED, offset + header_length
    return _IP_PROTOCOL + protocol, offset + header_length


@compile_parser_helper
def _decode_ip_payload(
    data: Bytes, offset: int, end: int, protocol: int, packet: Any
) -> tuple[int, int]:
    """Decode one transport, extension or tunnel header. Return the next layer and its offset."""
    if offset + (20 if protocol == TCP else 8) > end:
        return _TRUNCATED if protocol in (TCP, UDP, ICMP, _ICMPV6) else _OTHER_PROTOCOL, offset
    first_byte, second_byte = read_integer(data, offset, 1), read_integer(data, offset + 1, 1)
    packet["protocol"], packet["tcp_flags"], packet["sequence"] = protocol, 0, 0
    if protocol in (TCP, UDP):
        packet["source_port"] = read_integer(data, offset, 2)
        packet["target_port"] = read_integer(data, offset + 2, 2)
        if protocol == UDP:
            return _DECODED, offset + 8
        packet["sequence"] = read_integer(data, offset + 4, 4)
        packet["acknowledgement"] = read_integer(data, offset + 8, 4)
        packet["tcp_flags"] = data[offset + 13]
        header_length = 4 * (read_integer(data, offset + 12, 1) >> 4)
        return _DECODED if header_length >= 20 else _INVALID, offset + header_length
    if protocol in (ICMP, _ICMPV6):
        counterpart = _ICMP_COUNTERPARTS[protocol, first_byte]
        packet["protocol"], packet["source_port"] = ICMP, first_byte
        packet["target_port"] = counterpart if counterpart >= 0 else second_byte
        return _DECODED, offset + 8
    if protocol in _IPV6_OPTION_HEADERS:
        return _IP_PROTOCOL + first_byte, offset + 8 * (second_byte + 1)
    if protocol == _AUTHENTICATION:
        return _IP_PROTOCOL + first_byte, offset + 4 * (second_byte + 2)
    if protocol == _IPV6_FRAGMENT:
        fragment_field = read_integer(data, offset + 2, 2)
        if not fragment_field & 0xFFF9:  # The only fragment of its datagram.
            return _IP_PROTOCOL + first_byte, offset + 8
        packet["is_fragment"], packet["protocol"] = True, first_byte
        packet["fragment_id"] = read_integer(data, offset + 4, 4)
        packet["fragment_offset"] = fragment_field & 0xFFF8
        packet["is_last_fragment"] = not fragment_field & 1
        return _DECODED, offset + 8
    if protocol in (_IP_IN_IP, _IPV6_IN_IP):
        return _RAW_IP, offset
    if protocol == _GRE and second_byte & 7 == 0:
        # A checksum, a key and a sequence number each add four bytes if their flag is set.
        length = 4 * (1 + (first_byte >> 7) + (first_byte >> 5 & 1) + (first_byte >> 4 & 1))
        layer = _read_ether_type(data, offset + 2)
        is_erspan_1 = layer == _ERSPAN_2 and not first_byte & 0x10
        return _ETHERNET if is_erspan_1 else layer, offset + length
    return _OTHER_PROTOCOL, offset


@compile_parser_helper
def _decode_udp_tunnel(data: Bytes, offset: int, end: int, packet: Any) -> tuple[int, int]:
    """Return the layer inside a VXLAN or Geneve packet and its offset, or else `_NOT_IP`."""
    if offset + 8 <= end:
        if packet["target_port"] == _VXLAN_PORT and data[offset] & 0x08:
            return _ETHERNET, offset + 8
        if packet["target_port"] == _GENEVE_PORT and data[offset] >> 6 == 0:
            options_length = 4 * read_integer(data, offset, 1)
            return _read_ether_type(data, offset + 2), offset + 8 + options_length
    return _NOT_IP, offset
