"""A capture with one port scan among ordinary traffic, and its exports by real flow tools.

`python -m tests.training.sensors.scan_capture` regenerates `exports/`. It requires softflowd,
nfdump, Argus and Suricata.
"""

import lzma
import subprocess
import tempfile
import time
from pathlib import Path

from tests.processes import find_free_port
from tests.synthetic_packets import (
    ACK,
    RST,
    START_TIME,
    SYN,
    TcpSession,
    build_client_hello,
    build_pcap,
)

EXPORTS_DIRECTORY = Path(__file__).parent / "exports"
SCANNER, SCANNED_HOST = "10.0.0.66", "10.0.1.5"


def generate_scan_capture():
    packets = []
    for index in range(40):
        start_time = START_TIME + index**1.5
        session = TcpSession(f"10.0.0.{index % 8 + 1}", "10.0.1.9", 443, 50000 + index, start_time)
        session.send_handshake().send_data(0, build_client_hello(b"intranet.example"))
        packets += session.send_data(1, bytes(30 * index + 1)).send_close().packets
    for port in range(1, 301):
        session = TcpSession(SCANNER, SCANNED_HOST, port, 61000, START_TIME + 60 + port / 10)
        session.send_segment(0, SYN)
        if port in (22, 80):
            session.send_segment(1, SYN | ACK).send_segment(0, RST)
        elif port % 3:
            session.send_segment(1, RST | ACK)
        packets += session.packets
    return build_pcap(sorted(packets))


def generate_exports(directory):
    """Return each tool's export of the capture, by file name."""

    def run_tool(command):
        return subprocess.run(
            command.split(), cwd=directory, check=True, capture_output=True
        ).stdout

    (directory / "scan.pcap").write_bytes(generate_scan_capture())
    (directory / "flows").mkdir()
    port = find_free_port()
    collector_command = f"nfcapd -b 127.0.0.1 -p {port} -w flows".split()
    with subprocess.Popen(collector_command, cwd=directory) as collector:
        try:
            time.sleep(2)
            run_tool(f"softflowd -d -a -v 10 -A milli -r scan.pcap -n 127.0.0.1:{port}")
            time.sleep(2)
        finally:
            collector.terminate()
    run_tool("argus -X -r scan.pcap -w scan.argus")
    run_tool("suricata -r scan.pcap --disable-detection -k none -l .")
    eve_lines = (directory / "eve.json").read_bytes().splitlines(keepends=True)
    fields = "stime dur proto saddr sport dir daddr dport state spkts dpkts sbytes dbytes"
    return {
        "nfdump.csv": run_tool("nfdump -R flows -o csv"),
        "argus.csv": run_tool(f"ra -X -n -u -L0 -c , -r scan.argus -s {fields}"),
        "suricata.json": b"".join(line for line in eve_lines if b'"stats"' not in line),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        for name, content in generate_exports(Path(work_directory)).items():
            (EXPORTS_DIRECTORY / f"{name}.xz").write_bytes(lzma.compress(content))
