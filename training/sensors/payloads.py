"""Recognises DNS, TLS, HTTP and SSH in packet payloads, on any port, and extracts host names.

It returns only names and the addresses in DNS answers, never a URL, credential or other content.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from picket.training.sensors.builder import MAX_NAME_CHARACTERS
from picket.training.sensors.capture_files import (
    Bytes,
    Records,
    compile_parser,
    compile_parser_helper,
)
from picket.training.sensors.connection_table import ORIGINATOR, RESPONDER, Connections
from picket.training.sensors.packets import TCP, read_integer

_DNS, _HTTP, _TLS, _SSH_CLIENT, _SSH_SERVER = 1, 2, 4, 8, 16
_SSH = _SSH_CLIENT | _SSH_SERVER
SERVICE_MASKS = {"dns": _DNS, "http": _HTTP, "ssh": _SSH, "ssl": _TLS}
"""The bits of a connection's `services` that each service requires. SSH needs both banners."""

EVENT_KINDS = ("dns", "dns", "tls", "http", "proxy")
DNS_QUERY, DNS_RESPONSE, _TLS_HELLO, _HTTP_REQUEST, _PROXY_REQUEST = range(5)
_UNRECOGNISED, _INCOMPLETE = -1, -2
MESSAGE = np.dtype(
    [
        ("time", "f8"),
        *((name, "i8") for name in ("connection", "kind", "transaction_id")),
        *((name, "i8") for name in ("name_length", "answer_count")),
    ]
)

MAX_ANSWERS_PER_MESSAGE = 32
MAX_STARTTLS_OFFSET = 4096
MAX_MESSAGE_BYTES = 8192
REASSEMBLY_BUFFER_COUNT = 2048
"""Buffers for messages that span TCP segments. The connection id and side select the buffer."""
_BUFFER_STATE = np.dtype([("stream_id", "i8"), ("next_offset", "i8"), ("length", "i8")])

_DNS_PORTS, _NETBIOS_PORT = (53, 5353, 5355), 137
_DNS_HEADER_BYTES, _MAX_LABEL_BYTES = 12, 63
_A_RECORD, _AAAA_RECORD = 1, 28
_MAX_METHOD_BYTES = 16
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_SSH_BANNER, _HTTP_VERSION, _HOST_HEADER, _CONNECT_METHOD, _SCHEME_SEPARATOR, _URL_DELIMITERS = (
    np.frombuffer(text, np.uint8)
    for text in (b"ssh-", b" http/1.", b"host:", b"connect ", b"://", b"/?#\\")
)
_SPACE, _NEWLINE = ord(" "), ord("\n")


class Messages(NamedTuple):
    records: Records
    """`MESSAGE` records."""
    connections: Connections
    """A copy of each message's connection."""
    names: list[str]
    answers: NDArray[np.void]
    """Packed addresses: `answer_count` consecutive entries for each record."""

    @classmethod
    def concatenate(cls, parts: Sequence[Messages]) -> Messages:
        records, connections, names, answers = zip(*parts, strict=True)
        return cls(
            np.concatenate(records),
            Connections(*map(np.concatenate, zip(*connections, strict=True))),
            list(chain.from_iterable(names)),
            np.concatenate(answers),
        )


class PayloadParser:
    """Parses the payloads of consecutive batches of packets."""

    def __init__(self) -> None:
        self._buffers = np.zeros((REASSEMBLY_BUFFER_COUNT, MAX_MESSAGE_BYTES), np.uint8)
        self._buffer_states = np.zeros(REASSEMBLY_BUFFER_COUNT, _BUFFER_STATE)
        self._names: Bytes = np.empty(0, np.uint8)
        self._answers: Bytes = np.empty((0, 16), np.uint8)

    def parse_payloads(
        self, data: Bytes, packets: Records, payloads: Records, connections: Connections
    ) -> Messages:
        """Set the `services` of `connections`, and return the messages that contain a name."""
        messages = np.empty(len(payloads), MESSAGE)
        if len(self._answers) < len(payloads) * MAX_ANSWERS_PER_MESSAGE:
            # These are sized for the worst case, but only the pages that are written use memory.
            self._names = np.empty(2 * len(payloads) * (MAX_NAME_CHARACTERS + 1), np.uint8)
            self._answers = np.empty((2 * len(payloads) * MAX_ANSWERS_PER_MESSAGE, 16), np.uint8)
        count, names_length, answer_count = _parse_payloads(
            data,
            packets,
            payloads,
            *connections,
            self._buffers,
            self._buffer_states,
            messages,
            self._names,
            self._answers,
        )
        return Messages(
            messages[:count].copy(),
            connections.take_rows(messages["connection"][:count]),
            self._names[:names_length].tobytes().decode().split("\n")[:-1],
            self._answers[:answer_count].view("V16").flatten(),
        )


@compile_parser
def _parse_payloads(
    data: Bytes,
    packets: Records,
    payloads: Records,
    connections: Records,
    endpoints: Records,
    buffers: Bytes,
    buffer_states: Records,
    messages: Records,
    names: Bytes,
    answers: Bytes,
) -> tuple[int, int, int]:
    """Fill `messages`, `names` (one per line) and `answers`, and return their used lengths."""
    count = names_length = answer_count = 0
    for payload in payloads:
        packet, connection = packets[payload["packet"]], connections[payload["connection"]]
        side, offset, services = payload["side"], payload["stream_offset"], connection["services"]
        is_tcp = connection["protocol"] == TCP
        may_start_message = offset == 0 or services & _DNS
        if is_tcp and side == ORIGINATOR and not services & (_TLS | _SSH_CLIENT):
            may_start_message = (
                may_start_message or services & _HTTP or offset < MAX_STARTTLS_OFFSET
            )
        stream_id = connection["id"] + side
        buffer_index = stream_id % REASSEMBLY_BUFFER_COUNT
        state = buffer_states[buffer_index]
        is_continuation = state["stream_id"] == stream_id and state["next_offset"] == offset > 0
        port = endpoints[payload["connection"], RESPONDER]["port"]
        if not (is_continuation or may_start_message or port in _DNS_PORTS):
            continue

        content = data[packet["payload_start"] : packet["payload_end"]]
        if is_continuation:
            content = _append_bytes(buffers[buffer_index], state["length"], content)
        message, name = messages[count], names[names_length : names_length + MAX_NAME_CHARACTERS]
        message["name_length"] = message["answer_count"] = message["transaction_id"] = 0
        if is_tcp:
            kind = _parse_tcp_data(
                content, connection, side, port, message, name, answers[answer_count:]
            )
        else:
            kind = _parse_dns(content, connection, port, message, name, answers[answer_count:])

        is_fully_captured = (
            packet["payload_end"] - packet["payload_start"] == packet["payload_length"]
        )
        if kind == _INCOMPLETE and is_fully_captured and len(content) < MAX_MESSAGE_BYTES:
            if not is_continuation:
                _append_bytes(buffers[buffer_index], 0, content)
            state["stream_id"], state["length"] = stream_id, len(content)
            state["next_offset"] = offset + packet["payload_length"]
        elif kind >= 0 and message["name_length"]:
            message["time"], message["connection"] = packet["time"], payload["connection"]
            message["kind"] = kind
            names_length += message["name_length"] + 1
            names[names_length - 1] = _NEWLINE
            count, answer_count = count + 1, answer_count + message["answer_count"]
    return count, names_length, answer_count


@compile_parser_helper
def _append_bytes(buffer: Bytes, length: int, content: Bytes) -> Bytes:
    """Copy as much of `content` as fits after `length` bytes, and return the filled part."""
    copied_count = min(len(content), len(buffer) - length)
    for index in range(copied_count):
        buffer[length + index] = content[index]
    return buffer[: length + copied_count]


@compile_parser_helper
def _parse_tcp_data(
    content: Bytes, connection: Any, side: int, port: int, message: Any, name: Bytes, answers: Bytes
) -> int:
    """Return the kind of the message at the start of `content`, or a negative status."""
    if _has_prefix(content, 0, _SSH_BANNER) and not connection["services"] & ~_SSH:
        connection["services"] |= _SSH_CLIENT if side == ORIGINATOR else _SSH_SERVER
        return _UNRECOGNISED
    if side == ORIGINATOR:
        if content[0] == 0x16 and not connection["services"] & _DNS:
            return _parse_client_hello(content, connection, message, name)
        if ord("A") <= content[0] <= ord("Z"):
            return _parse_http_request(content, connection, message, name)
    # DNS over TCP has a length prefix.
    if len(content) < 2 or len(content) < 2 + read_integer(content, 0, 2):
        return _INCOMPLETE if port in _DNS_PORTS else _UNRECOGNISED
    content = content[2 : 2 + read_integer(content, 0, 2)]
    return _parse_dns(content, connection, port, message, name, answers)


@compile_parser_helper
def _to_lower_case(byte: int) -> int:
    return byte + 32 if ord("A") <= byte <= ord("Z") else byte


@compile_parser_helper
def _has_prefix(content: Bytes, offset: int, prefix: Bytes) -> bool:
    """Whether the lower-case `prefix` occurs at `offset`, in any case."""
    if offset + len(prefix) > len(content):
        return False
    index = 0
    while index < len(prefix) and _to_lower_case(content[offset + index]) == prefix[index]:
        index += 1
    return index == len(prefix)


@compile_parser_helper
def _append_name(content: Bytes, start: int, end: int, message: Any, name: Bytes) -> None:
    """Append bytes to a name in lower case. Like Zeek, write non-printable ones as `\\xNN`."""
    length = message["name_length"]
    for index in range(start, end):
        byte = content[index]
        is_printable = _SPACE <= byte <= ord("~")
        if length + (1 if is_printable else 4) > len(name):
            break
        if is_printable:
            name[length] = _to_lower_case(byte)
            length += 1
        else:
            name[length], name[length + 1] = ord("\\"), ord("x")
            name[length + 2], name[length + 3] = _HEX_DIGITS[byte >> 4], _HEX_DIGITS[byte & 15]
            length += 4
    message["name_length"] = length


@compile_parser_helper
def _store_host(content: Bytes, start: int, end: int, message: Any, name: Bytes) -> None:
    """Store only the host of `[user:password@]host[:port][/path]`, without a trailing dot."""
    index = start
    while index < end and content[index] > _SPACE and content[index] not in _URL_DELIMITERS:
        if content[index] == ord("@"):
            start = index + 1
        index += 1
    authority_end, terminator = index, ord(":")
    if start < authority_end and content[start] == ord("["):
        start, terminator = start + 1, ord("]")
    end = start
    while end < authority_end and content[end] != terminator:
        end += 1
    if end > start and content[end - 1] == ord("."):
        end -= 1
    _append_name(content, start, end, message, name)


@compile_parser_helper
def _parse_dns(
    content: Bytes, connection: Any, port: int, message: Any, name: Bytes, answers: Bytes
) -> int:
    """Parse the first question of a DNS message, and the addresses among its answers."""
    if len(content) < _DNS_HEADER_BYTES:
        return _UNRECOGNISED
    flags, question_count = read_integer(content, 2, 2), read_integer(content, 4, 2)
    is_expected = port in _DNS_PORTS or port == _NETBIOS_PORT or connection["services"] & _DNS
    # On another port, only a standard query with one question and no answers counts as DNS.
    if not is_expected and (flags & 0xFECF or question_count != 1 or read_integer(content, 6, 4)):
        return _UNRECOGNISED
    offset = _DNS_HEADER_BYTES
    while offset < len(content) and 0 < content[offset] <= _MAX_LABEL_BYTES:
        end = offset + 1 + read_integer(content, offset, 1)
        if offset > _DNS_HEADER_BYTES and message["name_length"] < len(name):
            name[message["name_length"]] = ord(".")
            message["name_length"] += 1
        _append_name(content, offset + 1, min(end, len(content)), message, name)
        offset = end
    if offset + 5 > len(content) or content[offset]:
        return _UNRECOGNISED
    if not is_expected and read_integer(content, offset + 3, 2) != 1:  # The Internet class.
        return _UNRECOGNISED
    connection["services"] |= _DNS
    if port == _NETBIOS_PORT or not question_count:
        return _UNRECOGNISED
    message["transaction_id"] = read_integer(content, 0, 2)
    if not flags & 0x8000:
        return DNS_QUERY
    if question_count == 1:
        _parse_dns_answers(content, offset + 5, message, answers)
    return DNS_RESPONSE


@compile_parser_helper
def _parse_dns_answers(content: Bytes, offset: int, message: Any, answers: Bytes) -> None:
    for _ in range(read_integer(content, 6, 2)):
        # The record's name ends with an empty label or a two-byte compression pointer.
        while offset < len(content) and 0 < content[offset] <= _MAX_LABEL_BYTES:
            offset += 1 + read_integer(content, offset, 1)
        offset += 2 if offset < len(content) and content[offset] else 1
        if offset + 10 > len(content):
            return
        record_type, length = read_integer(content, offset, 2), read_integer(content, offset + 8, 2)
        offset += 10 + length
        if offset > len(content) or message["answer_count"] == MAX_ANSWERS_PER_MESSAGE:
            return
        if (record_type, length) in ((_A_RECORD, 4), (_AAAA_RECORD, 16)):
            address = answers[message["answer_count"]]
            address[:10], address[10:12] = 0, 0xFF
            _append_bytes(address, 16 - length, content[offset - length : offset])
            message["answer_count"] += 1


@compile_parser_helper
def _parse_client_hello(content: Bytes, connection: Any, message: Any, name: Bytes) -> int:
    """Parse the server name extension of a TLS ClientHello."""
    if len(content) < 6:
        return _INCOMPLETE
    if content[1] != 3 or content[2] > 4 or content[5] != 1:
        return _UNRECOGNISED
    connection["services"] |= _TLS
    record_end = 5 + read_integer(content, 3, 2)
    end = min(record_end, len(content))
    status = _INCOMPLETE if end < record_end else _UNRECOGNISED
    # Skip the fixed fields, then the session id, cipher suites and compression methods.
    offset = 43
    for length_bytes in (1, 2, 1):
        if offset + length_bytes > end:
            return status
        offset += length_bytes + read_integer(content, offset, length_bytes)
    offset += 2
    while offset + 4 <= end:
        extension_end = offset + 4 + read_integer(content, offset + 2, 2)
        if read_integer(content, offset, 2) == 0 and offset + 9 <= extension_end <= end:
            _store_host(content, offset + 9, extension_end, message, name)
            return _TLS_HELLO
        offset = extension_end
    return status


@compile_parser_helper
def _find_byte(content: Bytes, offset: int, byte: int) -> int:
    """Return the index of the first `byte` from `offset`, or the length of `content`."""
    while offset < len(content) and content[offset] != byte:
        offset += 1
    return offset


@compile_parser_helper
def _parse_http_request(content: Bytes, connection: Any, message: Any, name: Bytes) -> int:
    """Parse the host of an HTTP/1 request: from the request line for a proxy, else its header."""
    method_end = 0
    while method_end < len(content) and ord("A") <= content[method_end] <= ord("Z"):
        method_end += 1
    if method_end > _MAX_METHOD_BYTES or (
        method_end < len(content) and content[method_end] != _SPACE
    ):
        return _UNRECOGNISED
    line_end = _find_byte(content, method_end, _NEWLINE)
    if line_end == len(content):
        return _INCOMPLETE
    target_start = method_end + 1
    target_end = _find_byte(content, target_start, _SPACE)
    if target_end > line_end or not _has_prefix(content, target_end, _HTTP_VERSION):
        return _UNRECOGNISED
    connection["services"] |= _HTTP
    if _has_prefix(content, 0, _CONNECT_METHOD):
        _store_host(content, target_start, target_end, message, name)
        return _PROXY_REQUEST
    scheme_end = target_start
    while ord("a") <= _to_lower_case(content[scheme_end]) <= ord("z"):
        scheme_end += 1
    if _has_prefix(content, scheme_end, _SCHEME_SEPARATOR):
        _store_host(content, scheme_end + len(_SCHEME_SEPARATOR), target_end, message, name)
        return _PROXY_REQUEST
    while True:
        line_start = line_end + 1
        line_end = _find_byte(content, line_start, _NEWLINE)
        if line_end == len(content):
            return _INCOMPLETE
        if line_end - line_start <= 1:  # The empty line after the headers.
            return _UNRECOGNISED
        if _has_prefix(content, line_start, _HOST_HEADER):
            value_start = line_start + len(_HOST_HEADER)
            while value_start < line_end and content[value_start] <= _SPACE:
                value_start += 1
            _store_host(content, value_start, line_end, message, name)
            return _HTTP_REQUEST
