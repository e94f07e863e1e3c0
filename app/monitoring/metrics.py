"""Request counters, the request log, and the aggregation of counters across server processes.

Each process periodically writes a snapshot of its counters to a shared directory. This avoids
prometheus_client's multiprocess mode, which takes several locked writes per request.
"""

import logging
import os
import secrets
import tempfile
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from picket.app.core.files import write_file_atomically
from picket.app.core.logs import format_timestamp
from picket.app.schemas.access import Caller

logger = logging.getLogger("app.requests")

LATENCY_BUCKET_SECONDS = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5, 30,
)  # fmt: skip
MAX_LOG_LINES_PER_FLUSH = 100
"""Per status class (2xx, 4xx, ...), so that many successes cannot displace the failures."""
STATUS_CLASS_COUNT = 6
DIRECTORY_VARIABLE = "_PICKET_METRICS_DIRECTORY"

type RequestLabels = tuple[str, str, int]
"""The HTTP method, the route template and the status."""


@dataclass(slots=True)
class LatencyHistogram:
    """Request counts per bucket of `LATENCY_BUCKET_SECONDS`, plus one overflow bucket."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKET_SECONDS) + 1))
    total_seconds: float = 0.0


@dataclass(frozen=True)
class MetricsSnapshot:
    """The counters of one process since it started."""

    latencies: list[tuple[RequestLabels, LatencyHistogram]]
    verdict_counts: list[tuple[tuple[str, str], int]]
    """Keyed by model name and label."""


class RequestRecorder:
    """Counts requests and buffers their log entries, so that a request performs no I/O."""

    def __init__(self) -> None:
        self.latencies: dict[RequestLabels, LatencyHistogram] = {}
        self._log_entries: deque[tuple[float, str, RequestLabels, float, Caller | None]] = deque()
        self._counts_by_status_class = [0] * STATUS_CLASS_COUNT

    def record_request(
        self, request_id: str, labels: RequestLabels, seconds: float, caller: Caller | None
    ) -> None:
        """Record a request that took `seconds`. No lock: only the event loop calls this."""
        histogram = self.latencies.get(labels)
        if histogram is None:
            histogram = self.latencies[labels] = LatencyHistogram()
        histogram.counts[bisect_left(LATENCY_BUCKET_SECONDS, seconds)] += 1
        histogram.total_seconds += seconds
        status_class = labels[2] // 100
        self._counts_by_status_class[status_class] += 1
        if self._counts_by_status_class[status_class] <= MAX_LOG_LINES_PER_FLUSH:
            self._log_entries.append((time.time(), request_id, labels, seconds, caller))

    def flush_log(self) -> None:
        """Log the buffered requests, and the number omitted from each status class.

        The route template is logged because a path or a query string may contain a user name.
        """
        counts, self._counts_by_status_class = (
            self._counts_by_status_class,
            [0] * STATUS_CLASS_COUNT,
        )
        for _ in range(len(self._log_entries)):
            end_time, request_id, labels, seconds, caller = self._log_entries.popleft()
            method, route, status = labels
            fields = {
                "time": format_timestamp(end_time),
                "request_id": request_id,
                "method": method,
                "route": route,
                "status": status,
                "ms": round(seconds * 1000, 3),
                "caller": caller and caller.name,
            }
            logger.info("request", extra={"fields": fields})
        for status_class, count in enumerate(counts):
            if count > MAX_LOG_LINES_PER_FLUSH:
                omitted = {"status": f"{status_class}xx", "count": count - MAX_LOG_LINES_PER_FLUSH}
                logger.info("requests not logged", extra={"fields": omitted})


@contextmanager
def create_metrics_directory() -> Iterator[None]:
    """Create the snapshot directory for the processes that start inside the `with` block."""
    with tempfile.TemporaryDirectory(prefix="picket-metrics-") as directory:
        os.environ[DIRECTORY_VARIABLE] = directory
        try:
            yield
        finally:
            del os.environ[DIRECTORY_VARIABLE]


class SnapshotStore:
    """Holds the latest snapshot of each process, or only this one's if there is no directory."""

    def __init__(self) -> None:
        directory = os.environ.get(DIRECTORY_VARIABLE)
        # The file of a process that has exited remains, so that totals never decrease.
        self._path = Path(directory, f"{secrets.token_hex(8)}.json") if directory else None
        self._local_snapshot = MetricsSnapshot([], [])

    def write_snapshot(self, snapshot: MetricsSnapshot) -> None:
        self._local_snapshot = snapshot
        if self._path:
            # If the disk is full, the previous snapshot remains and /metrics still responds.
            with suppress(OSError):
                write_file_atomically(self._path, msgspec.json.encode(snapshot))

    def read_snapshots(self) -> list[MetricsSnapshot]:
        if self._path is None:
            return [self._local_snapshot]
        paths = self._path.parent.glob("*.json")
        return [msgspec.json.decode(path.read_bytes(), type=MetricsSnapshot) for path in paths]
