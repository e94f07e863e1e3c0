"""Builds packets and capture files for tests and benchmarks. A packet is (time, IP bytes)."""

import ipaddress
import struct

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58
START_TIME = 1_700_000_000.0
CLIENT, SERVER = "192.0.2.1", "198.51.100.2"


def build_ip(source, target, protocol, payload, *, fragment_field=0, identifier=1):
    addresses = ipaddress.ip_address(source).packed + ipaddress.ip_address(target).packed
    if ":" in source:
        return struct.pack(">IHBB", 6 << 28, len(payload), protocol, 64) + addresses + payload
    fields = 0x45, 20 + len(payload), identifier, fragment_field, 64, protocol
    return struct.pack(">BxHHHBB2x", *fields) + addresses + payload


def build_udp(source, source_port, target, port, payload):
    header = struct.pack(">HHH2x", source_port, port, 8 + len(payload))
    return build_ip(source, target, UDP, header + payload)


def build_ethernet(packet, ether_type=None):
    ether_type = ether_type or (0x86DD if packet[0] >> 4 == 6 else 0x0800)
    return b"\x02\0\0\0\0\x01\x02\0\0\0\0\x02" + struct.pack(">H", ether_type) + packet


class TcpSession:
    """Collects the packets of one TCP connection, with consistent sequence numbers."""

    def __init__(
        self, client=CLIENT, server=SERVER, port=80, client_port=40000, time=START_TIME, isn=1000
    ):
        self.packets, self.time = [], time
        self.endpoints = (client, client_port), (server, port)
        self.sequences = [isn, 5000]

    def send_segment(self, side, flags=ACK, data=b"", delay=0.01):
        """Append a packet from the client (side 0) or the server (side 1)."""
        (source, source_port), (target, port) = self.endpoints[side], self.endpoints[1 - side]
        acknowledgement = self.sequences[1 - side] if flags & ACK else 0
        numbers = self.sequences[side] % 2**32, acknowledgement % 2**32
        header = struct.pack(">HHIIBBH4x", source_port, port, *numbers, 0x50, flags, 65535)
        self.time += delay if self.packets else 0
        self.packets.append((self.time, build_ip(source, target, TCP, header + data)))
        self.sequences[side] += len(data) + bool(flags & (SYN | FIN))
        return self

    def send_handshake(self):
        return self.send_segment(0, SYN).send_segment(1, SYN | ACK).send_segment(0)

    def send_data(self, side, data, delay=0.01):
        return self.send_segment(side, ACK, data, delay)

    def send_close(self):
        return self.send_segment(0, FIN | ACK).send_segment(1, FIN | ACK).send_segment(0)


def build_dns(name, answers=None, transaction_id=7):
    """Return a query or, with `answers`, a response that has a CNAME and those addresses."""
    question = b"".join(bytes([len(label)]) + label for label in name.split(b".")) + b"\0\0\1\0\1"
    if answers is None:
        return struct.pack(">HHH6x", transaction_id, 0x0100, 1) + question
    addresses = [ipaddress.ip_address(answer).packed for answer in answers]
    records = [(5, b"\3cdn\xc0\x0c")]
    records += [(1 if len(address) == 4 else 28, address) for address in addresses]
    header = struct.pack(">HHHH4x", transaction_id, 0x8180, 1, len(records))
    encoded = (
        struct.pack(">HHHIH", 0xC00C, kind, 1, 60, len(data)) + data for kind, data in records
    )
    return header + question + b"".join(encoded)


def build_client_hello(name, padding_bytes=0):
    """Return a TLS ClientHello whose server name follows a padding extension."""
    extensions = struct.pack(">HH", 21, padding_bytes) + bytes(padding_bytes)
    extensions += struct.pack(">HHHBH", 0, len(name) + 5, len(name) + 3, 0, len(name)) + name
    body = (
        b"\3\3" + bytes(32) + b"\0\0\2\x13\1\1\0" + struct.pack(">H", len(extensions)) + extensions
    )
    return b"\x16\3\1" + struct.pack(">HI", len(body) + 4, 1 << 24 | len(body)) + body


def build_pcap(packets, link_type=1, wrap=build_ethernet, order="<", units=10**6, snap=None):
    """Return a pcap file. `wrap` adds the link headers, and `snap` truncates each frame."""
    magic = 0xA1B2C3D4 if units == 10**6 else 0xA1B23C4D
    parts = [struct.pack(f"{order}IHH8xII", magic, 2, 4, 65535, link_type)]
    for time, packet in packets:
        frame = wrap(packet)
        seconds, fraction = divmod(round(time * 10**6) * (units // 10**6), units)
        parts += (
            struct.pack(f"{order}4I", seconds, fraction, len(frame[:snap]), len(frame)),
            frame[:snap],
        )
    return b"".join(parts)


def build_pcapng(packets, order="<"):
    """Return a pcapng file that alternates an Ethernet and a raw IP interface with nanoseconds."""

    def build_block(block_type, body):
        body += bytes(-len(body) % 4)
        length = struct.pack(f"{order}I", len(body) + 12)
        return struct.pack(f"{order}I", block_type) + length + body + length

    blocks = [
        build_block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1)),
        build_block(1, struct.pack(f"{order}H2xI", 1, 0)),
        build_block(0xBAD, b"a custom block"),
        build_block(1, struct.pack(f"{order}H2xIHHB3x4x", 101, 0, 9, 1, 9)),
    ]
    for index, (time, packet) in enumerate(packets):
        frame, scale = (packet, 1000) if index % 2 else (build_ethernet(packet), 1)
        fields = index % 2, *divmod(round(time * 10**6) * scale, 2**32), len(frame), len(frame)
        blocks.append(build_block(6, struct.pack(f"{order}5I", *fields) + frame))
    return b"".join(blocks)
