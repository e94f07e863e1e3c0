"""Splits a pcap or pcapng stream into batches of frames, in bounded memory."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Records = NDArray[np.void]
"""A structured array."""

FRAME = np.dtype(
    [("time", "f8"), ("start", "i8"), ("end", "i8"), ("wire_length", "i8"), ("link_type", "i8")]
)
"""One captured frame. `start` and `end` delimit its captured bytes in the batch's data."""

CHUNK_BYTES = 4 << 20
MAX_RECORD_BYTES = 16 << 20
MAX_INTERFACES = 4096

_PCAP_HEADER_BYTES = 24
_PCAP_FORMATS = {0xA1B2C3D4: (1e6, 16), 0xA1B23C4D: (1e9, 16), 0xA1B2CD34: (1e6, 24)}
"""Maps a magic number to the timestamp units per second and the size of a record's header."""
_SECTION_BLOCK, _INTERFACE_BLOCK = 0x0A0D0D0A, 1
_OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK, _ENHANCED_PACKET_BLOCK = 2, 3, 6
_BYTE_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
_RESOLUTION_OPTION, _TIME_OFFSET_OPTION = 9, 14
_MIN_BLOCK_BYTES = 12
_INTERFACE = np.dtype([("link_type", "i8"), ("units_per_second", "f8"), ("time_offset", "f8")])

# The status codes that `_scan_pcap` and `_scan_pcapng` return.
_NEEDS_DATA, _FOUND_METADATA, _FOUND_CORRUPTION = range(3)

compile_parser = numba.njit(cache=True, nogil=True, boundscheck=True)
"""A decorator for code that reads untrusted bytes. It adds bounds checks to all indexing."""
compile_parser_helper = register_jitable(boundscheck=True, forceinline=True)
"""`compile_parser` for helpers. Inlining avoids reference counting on their array arguments."""


class FrameBatch(NamedTuple):
    data: Bytes
    frames: Records


class CorruptCaptureError(ValueError):
    """The file's structure is invalid or incomplete, so no further frame can be located."""


def iter_frame_batches(stream: IO[bytes], chunk_bytes: int = CHUNK_BYTES) -> Iterator[FrameBatch]:
    """Yield the frames of a capture, in file order. A batch is valid until the next is requested.

    Raises:
        CorruptCaptureError: After all frames that precede the invalid record have been yielded.
    """
    scanner = _FrameScanner()
    buffer, size, file_offset = np.empty(chunk_bytes, np.uint8), 0, 0
    while read_count := stream.readinto(buffer[size:].data):  # type: ignore[attr-defined]
        size += read_count
        frames, offset, is_corrupt = scanner.scan_frames(buffer[:size])
        yield FrameBatch(buffer[:size], frames)
        file_offset += offset
        if is_corrupt:
            raise CorruptCaptureError(
                f"invalid record at byte {file_offset:,}; the rest of the capture was not read"
            )
        size -= offset
        buffer[:size] = buffer[offset : offset + size]
        if size == len(buffer):
            buffer = np.concatenate([buffer, buffer])
    if size:
        raise CorruptCaptureError(f"the capture ends within the record at byte {file_offset:,}")


def read_start_time(head: bytes) -> float:
    """Return the time of the first frame in a capture's first bytes, or 0 if they have none."""
    frames, _, _ = _FrameScanner().scan_frames(np.frombuffer(bytearray(head), np.uint8))
    return float(frames[0]["time"]) if len(frames) else 0.0


class _FrameScanner:
    """Parses file and interface headers, and calls the compiled loops for the packet records."""

    def __init__(self) -> None:
        self._byte_order = ""
        self._pcap_format: tuple[float, int, int] | None = None
        self._interfaces = np.zeros(MAX_INTERFACES, _INTERFACE)
        self._interface_count = 0
        self._last_time = 0.0

    def scan_frames(self, data: Bytes) -> tuple[Records, int, bool]:
        """Return the complete frames, the offset after them, and whether it starts corrupt data."""
        frames, offset = np.empty(len(data) // _MIN_BLOCK_BYTES, FRAME), 0
        if not self._byte_order:
            if len(data) < _PCAP_HEADER_BYTES:
                return frames[:0], 0, False
            offset = self._parse_file_header(data[:_PCAP_HEADER_BYTES].tobytes())
        if self._pcap_format:
            is_big_endian = self._byte_order == ">"
            count, offset, status = _scan_pcap(
                data, offset, is_big_endian, *self._pcap_format, frames
            )
            return frames[:count], offset, status == _FOUND_CORRUPTION
        count = 0
        while True:
            interfaces = self._interfaces[: self._interface_count]
            added_count, offset, status = _scan_pcapng(
                data, offset, self._byte_order == ">", interfaces, self._last_time, frames[count:]
            )
            count += added_count
            if added_count:
                self._last_time = float(frames[count - 1]["time"])
            if status != _FOUND_METADATA:
                return frames[:count], offset, status == _FOUND_CORRUPTION
            try:
                length = self._parse_metadata_block(data[offset:])
            except ValueError, LookupError, struct.error:
                return frames[:count], offset, True
            if not length:
                return frames[:count], offset, False
            offset += length

    def _parse_file_header(self, header: bytes) -> int:
        """Detect the format, and return the offset of the first record."""
        for byte_order in "<>":
            self._byte_order = byte_order
            magic, link_type = struct.unpack(f"{byte_order}I16xI", header)
            if magic in _PCAP_FORMATS:
                # The high bits of the link type describe the frame check sequence.
                self._pcap_format = *_PCAP_FORMATS[magic], link_type & 0xFFFF
                return _PCAP_HEADER_BYTES
        return 0

    def _parse_metadata_block(self, data: Bytes) -> int:
        """Apply a pcapng section or interface block. Return its length, or 0 if incomplete."""
        is_section = data[0] == _SECTION_BLOCK & 0xFF
        byte_order = _BYTE_ORDERS[data[8:12].tobytes()] if is_section else self._byte_order
        length: int = struct.unpack_from(f"{byte_order}I", data.data, 4)[0]
        if not _MIN_BLOCK_BYTES <= length <= MAX_RECORD_BYTES:
            raise ValueError(f"invalid block length {length}")
        if length > len(data):
            return 0
        if is_section:
            self._byte_order, self._interface_count = byte_order, 0
        else:
            interface = _parse_interface(data[8 : length - 4].tobytes(), byte_order)
            self._interfaces[self._interface_count] = interface
            self._interface_count += 1
        return length


def _parse_interface(body: bytes, byte_order: str) -> tuple[int, float, float]:
    """Return the fields of `_INTERFACE` from the body of an interface description block."""
    (link_type,) = struct.unpack_from(f"{byte_order}H", body)
    units_per_second, time_offset, offset = 1e6, 0.0, 8
    while offset + 4 <= len(body):
        code, length = struct.unpack_from(f"{byte_order}HH", body, offset)
        if code == _RESOLUTION_OPTION:
            resolution = body[offset + 4]
            units_per_second = (2.0 if resolution & 0x80 else 10.0) ** (resolution & 0x7F)
        elif code == _TIME_OFFSET_OPTION:
            (time_offset,) = struct.unpack_from(f"{byte_order}q", body, offset + 4)
        offset += 4 + length + -length % 4
    return link_type, units_per_second, time_offset


@compile_parser_helper
def _read_uint32(data: Bytes, offset: int, is_big_endian: bool) -> int:
    value = 0
    for index in range(4):
        value = value << 8 | data[offset + (index if is_big_endian else 3 - index)]
    return value


@compile_parser
def _scan_pcap(
    data: Bytes,
    offset: int,
    is_big_endian: bool,
    units_per_second: float,
    header_bytes: int,
    link_type: int,
    frames: Records,
) -> tuple[int, int, int]:
    """Fill `frames`. Return their count, the offset after them and the reason for stopping."""
    count = 0
    while offset + header_bytes <= len(data):
        captured_length = _read_uint32(data, offset + 8, is_big_endian)
        wire_length = _read_uint32(data, offset + 12, is_big_endian)
        fraction = _read_uint32(data, offset + 4, is_big_endian) / units_per_second
        # Lengths of 0 indicate the zero-filled tail that a crash can leave in a file.
        if (
            captured_length == wire_length == 0
            or captured_length > MAX_RECORD_BYTES
            or fraction > 1
        ):
            return count, offset, _FOUND_CORRUPTION
        end = offset + header_bytes + captured_length
        if end > len(data):
            break
        frame = frames[count]
        frame["time"] = _read_uint32(data, offset, is_big_endian) + fraction
        frame["start"], frame["end"] = offset + header_bytes, end
        frame["wire_length"], frame["link_type"] = wire_length, link_type
        count, offset = count + 1, end
    return count, offset, _NEEDS_DATA


@compile_parser
def _scan_pcapng(
    data: Bytes,
    offset: int,
    is_big_endian: bool,
    interfaces: Records,
    last_time: float,
    frames: Records,
) -> tuple[int, int, int]:
    """Like `_scan_pcap`, but also stops at a section or interface block."""
    count = 0
    while offset + _MIN_BLOCK_BYTES <= len(data):
        block_type = _read_uint32(data, offset, is_big_endian)
        if block_type in (_SECTION_BLOCK, _INTERFACE_BLOCK):
            return count, offset, _FOUND_METADATA
        length = _read_uint32(data, offset + 4, is_big_endian)
        if not _MIN_BLOCK_BYTES <= length <= MAX_RECORD_BYTES:
            return count, offset, _FOUND_CORRUPTION
        body_end = offset + length - 4
        if body_end + 4 > len(data):
            break
        if _read_uint32(data, body_end, is_big_endian) != length:
            return count, offset, _FOUND_CORRUPTION
        if block_type in (_ENHANCED_PACKET_BLOCK, _OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK):
            is_simple = block_type == _SIMPLE_PACKET_BLOCK
            start = offset + (12 if is_simple else 28)
            if start > body_end:
                return count, offset, _FOUND_CORRUPTION
            wire_length = _read_uint32(data, start - 4, is_big_endian)
            # A simple block has no interface, timestamp or captured length.
            interface_index, end = 0, min(start + wire_length, body_end)
            if not is_simple:
                interface_index = _read_uint32(data, offset + 8, is_big_endian)
                end = start + _read_uint32(data, offset + 20, is_big_endian)
            if block_type == _OBSOLETE_PACKET_BLOCK:
                interface_index = (interface_index >> (16 if is_big_endian else 0)) & 0xFFFF
            if interface_index >= len(interfaces) or end > body_end:
                return count, offset, _FOUND_CORRUPTION
            interface, frame = interfaces[interface_index], frames[count]
            if not is_simple:
                units = _read_uint32(data, offset + 12, is_big_endian) * 2.0**32
                units += _read_uint32(data, offset + 16, is_big_endian)
                last_time = units / interface["units_per_second"] + interface["time_offset"]
            frame["time"], frame["start"], frame["end"] = last_time, start, end
            frame["wire_length"], frame["link_type"] = wire_length, interface["link_type"]
            count += 1
        offset += length
    return count, offset, _NEEDS_DATA
