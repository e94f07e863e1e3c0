"""Speed and memory of converting flow exports to connections."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

from benchmarks.harness import Harness, Measurement

START_SECONDS = 1_780_000_000
CSV_HEADER = "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes\n"
JSON_KEYS = (
    *("first", "duration", "proto", "src4_addr", "src_port", "dst4_addr", "dst_port"),
    *("in_packets", "in_bytes"),
)


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    record_count = 2000 if harness.quick else 1_000_000
    for export_format in ("CSV", "JSON"):
        path = harness.work_directory / "flows"
        with path.open("w") as file:
            file.write(CSV_HEADER if export_format == "CSV" else "")
            for values in _generate_records(record_count):
                if export_format == "CSV":
                    print(*values, sep=",", file=file)
                else:
                    print(json.dumps(dict(zip(JSON_KEYS, values, strict=True))), file=file)
        result = harness.run_picket("convert", path, "--format", "csv")
        if result.stdout.count("\n") - 1 != record_count // 2:
            raise RuntimeError(f"the {record_count} records were not paired")
        yield Measurement(
            f"`picket convert`, {record_count:,} records of nfdump {export_format}",
            record_count / result.seconds,
            "records/s",
            peak_mb=result.peak_mb,
        )


def _generate_records(record_count: int) -> Iterator[tuple[object, ...]]:
    """Yield both directions of 50 connections per second, from 200 clients to 250 servers."""
    for index in range(record_count // 2):
        time = datetime.fromtimestamp(START_SECONDS + index / 50, UTC)
        start = time.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
        client = f"10.0.0.{1 + index % 200}", 1024 + index % 60_001
        server = f"198.51.100.{1 + index % 250}", 443
        yield start, 1.5, 6, *client, *server, 9, 900 + index % 500
        yield start, 1.5, 6, *server, *client, 12, 14_000
