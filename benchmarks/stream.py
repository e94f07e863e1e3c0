"""The bytes that a slow sensor writes to the registry, and the time to analyse its window."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.follow import DAILY_REQUEST_COUNT
from benchmarks.harness import BYTES_PER_MB, Harness, Measurement
from picket.app.core.settings import Settings
from picket.app.db.database import Database
from picket.app.ingest.analysis import StreamAnalyser
from picket.app.ingest.service import ingest_batch
from picket.app.monitoring.monitor import Monitor
from picket.app.registry.cache import ModelCache
from picket.training.datasets.zeek_log import generate_zeek_log

LINES_PER_REQUEST = 54
"""Gives a log of about 5 MB a day."""
TARGET_DAILY_MB = 100


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    initial_line_count, request_count = (2000, 5) if harness.quick else (40_000, 150)
    (baseline_log := harness.work_directory / "quiet.log").write_bytes(generate_zeek_log(4000))
    harness.run_picket("train", "connections", baseline_log)
    log = generate_zeek_log(initial_line_count + request_count * LINES_PER_REQUEST, 1)
    lines = log.splitlines(keepends=True)
    with (
        closing(Database(harness.database_url)) as database,
        closing(Monitor(database)) as monitor,
    ):
        model, analyser = (
            ModelCache(database).get_model("default"),
            StreamAnalyser(database, Settings()),
        )

        def ingest_lines(start: int, end: int) -> None:
            ingest_batch(database, monitor, model, b"".join(lines[start:end]), sensor="slow")
            analyser.run_due_analyses()
            analyser.finish_analyses()

        ingest_lines(0, initial_line_count)
        start_bytes, start_time = _count_written_bytes(), time.perf_counter()
        for index in range(request_count):
            start = initial_line_count + index * LINES_PER_REQUEST
            ingest_lines(start, start + LINES_PER_REQUEST)
        request_seconds = (time.perf_counter() - start_time) / request_count
        request_mb = (_count_written_bytes() - start_bytes) / request_count / BYTES_PER_MB
    yield Measurement(
        "Registry writes for a followed log of 5 MB a day",
        DAILY_REQUEST_COUNT * request_mb,
        "MB/day",
        better="lower",
        target=TARGET_DAILY_MB,
        note=f"SQLite, with a model and an analysis after each of {request_count} requests",
    )
    yield Measurement(
        f"A small batch and the analysis of a window of {initial_line_count:,} connections",
        1000 * request_seconds,
        "ms",
        better="lower",
    )


def _count_written_bytes() -> int:
    """Return the bytes that this process has passed to write system calls."""
    fields = Path("/proc/self/io").read_text().split()
    return int(fields[fields.index("wchar:") + 1])
