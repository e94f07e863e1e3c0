"""Speed and memory of reading a generated packet capture, beside Suricata and NFStream."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Harness, Measurement, get_peer_executable
from tests.synthetic_packets import (
    ACK,
    RST,
    START_TIME,
    SYN,
    TcpSession,
    build_client_hello,
    build_dns,
    build_pcap,
    build_udp,
)

PACKET_COUNT = 5_000_000
PERIOD_SECONDS = 4
CONNECTIONS_PER_PERIOD = 2000
_PCAP_HEADER_BYTES, _RECORD_HEADER_BYTES, _ETHERNET_BYTES = 24, 16, 14
_READ_SCRIPT = """
import sys
from picket.training.loading.sensor_data import read_connections
print(len(read_connections(sys.argv[1])))
"""


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    path = harness.work_directory / "generated.pcap"
    # This also compiles the reader, which happens once per installation.
    write_capture(path, 1)
    harness.run_process(sys.executable, "-c", _READ_SCRIPT, path)
    packet_count = write_capture(path, 1 if harness.quick else PACKET_COUNT)
    runs = {"Picket": lambda: harness.run_process(sys.executable, "-c", _READ_SCRIPT, path)}
    if suricata := shutil.which("suricata"):
        options = "--disable-detection", "-k", "none", "-l", harness.work_directory
        runs["Suricata"] = lambda: harness.run_process(suricata, "-r", path, *options)
    if get_peer_executable("python").exists():
        runs["NFStream"] = lambda: harness.run_peer("nfstream_flows.py", path)
    results = dict(zip(runs, harness.run_interleaved(*runs.values(), round_count=1), strict=True))
    result = results.pop("Picket")
    peer = min(results, key=lambda name: results[name].seconds, default="")
    size_mb = path.stat().st_size / 1e6
    peer_times = "".join(f" {name}: {results[name].seconds:.1f} s." for name in results)
    yield Measurement(
        f"Capture of {packet_count:,} packets to connections, whole process",
        result.seconds,
        "s",
        peer,
        results[peer].seconds if peer else None,
        better="lower",
        target_ratio=2,
        peak_mb=result.peak_mb,
        note=f"{size_mb:,.0f} MB, {int(result.stdout):,} connections.{peer_times}",
    )
    yield Measurement("The same: peak memory", result.peak_mb, "MB", better="lower", target=1024)


def write_capture(path: Path, min_packet_count: int) -> int:
    """Write repeated periods of mixed traffic, each with new clients. Return the packet count."""
    packets = _generate_period(np.random.default_rng(0))
    content = build_pcap(packets)
    period = np.frombuffer(content, np.uint8, offset=_PCAP_HEADER_BYTES).copy()
    lengths = np.array([_RECORD_HEADER_BYTES + _ETHERNET_BYTES + len(ip) for _, ip in packets])
    record_offsets = np.cumsum(lengths) - lengths
    seconds_offsets = record_offsets[:, None] + np.arange(4)
    seconds = period[seconds_offsets].view("<u4")
    # Clients are 10.x.y.z, where x is the period's index.
    source_offsets = record_offsets + _RECORD_HEADER_BYTES + _ETHERNET_BYTES + 12
    client_offsets = np.where(period[source_offsets] == 10, source_offsets, source_offsets + 4)
    period_count = -(-min_packet_count // len(packets))
    with path.open("wb") as file:
        file.write(content[:_PCAP_HEADER_BYTES])
        for index in range(period_count):
            period[seconds_offsets] = (seconds + index * PERIOD_SECONDS).view(np.uint8)
            period[client_offsets + 1] = index
            file.write(period.data)
    return period_count * len(packets)


def _generate_period(rng: np.random.Generator) -> list[tuple[float, bytes]]:
    """Return 45% TLS, 10% HTTP, 35% DNS and 10% rejected connections, in time order."""
    packets = []
    for index in range(CONNECTIONS_PER_PERIOD):
        client, server = f"10.0.0.{rng.integers(1, 250)}", f"198.51.{index % 200}.{index % 250 + 1}"
        name, time = b"www.site-%d.example" % index, START_TIME + rng.uniform(0, 1)
        client_port, draw = 20_000 + index, rng.random()
        session = TcpSession(client, server, 443 if draw < 0.45 else 80, client_port, time)
        if draw < 0.55:
            http_request = b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n" % name
            segment_count = min(int(rng.lognormal(2, 1)) + 1, 150)
            http_header = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (600 * segment_count)
            is_tls = draw < 0.45
            session.send_handshake()
            session.send_data(0, build_client_hello(name, 400) if is_tls else http_request)
            if not is_tls:
                session.send_data(1, http_header)
            for _ in range(segment_count):
                session.send_data(1, b"\x17\3\3\2\x53" + bytes(595)).send_segment(0, delay=0.001)
            packets += session.send_close().packets
        elif draw < 0.9:
            query, response = build_dns(name), build_dns(name, [server])
            packets.append((time, build_udp(client, client_port, "192.0.2.53", 53, query)))
            packets.append(
                (time + 0.02, build_udp("192.0.2.53", 53, client, client_port, response))
            )
        else:
            packets += session.send_segment(0, SYN).send_segment(1, RST | ACK).packets
    return sorted(packets)
