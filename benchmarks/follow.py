"""The bytes that `picket follow` and the registry write during one day of a slowly growing log."""

from collections.abc import Iterator
from contextlib import closing
from itertools import batched

import psutil

from benchmarks.harness import BYTES_PER_MB, Harness, Measurement
from picket.app.client import Client
from picket.app.follow.files import RotatingLog
from picket.app.follow.follower import LogFollower
from picket.app.follow.shipper import (
    SMALL_BATCH_BURST,
    SMALL_BATCH_INTERVAL_SECONDS,
    Shipper,
    ship_logs,
)
from picket.app.follow.state import StateFile
from picket.training.datasets.zeek_log import generate_zeek_log

DAILY_LINE_COUNT = 42_000
"""About 5 MB."""
DAILY_REQUEST_COUNT = SMALL_BATCH_BURST + 86_400 // SMALL_BATCH_INTERVAL_SECONDS
"""The most that the follower's rate limit allows. The benchmark sends them without waiting."""


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    lines = generate_zeek_log(DAILY_LINE_COUNT).splitlines(keepends=True)
    batches = list(batched(lines, len(lines) // DAILY_REQUEST_COUNT, strict=False))
    log_path = harness.work_directory / "conn.log"
    key = harness.create_auth_headers()["Authorization"].split()[1]
    with (
        harness.start_picket_server(single_core=False) as server,
        Client(server.url, key) as client,
        closing(RotatingLog(log_path, None)) as log,
        log_path.open("ab", buffering=0) as file,
    ):
        follower = LogFollower(log, StateFile(harness.work_directory, log_path))
        shipper = Shipper(client, "sensor", None, "host", flags=False, print_diagnostic=print)
        processes = [psutil.Process(server.pid), psutil.Process()]
        initial_bytes = [process.io_counters().write_chars for process in processes]
        for batch in batches[: 10 if harness.quick else None]:
            file.write(b"".join(batch))
            ship_logs([follower], shipper, once=True)
        server_bytes, follower_bytes = (
            process.io_counters().write_chars - initial
            for process, initial in zip(processes, initial_bytes, strict=True)
        )
        follower_bytes -= file.tell()
    yield Measurement(
        "Bytes written by the server in one day of following a 5 MB log",
        server_bytes / BYTES_PER_MB,
        "MB",
        better="lower",
        target=100,
        note=f"SQLite, no model; the follower writes {follower_bytes / BYTES_PER_MB:.1f} MB",
    )
