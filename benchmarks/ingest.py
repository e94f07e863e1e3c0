"""/ingest throughput on one core, memory during a flood, and alert search latency."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import httpx

from benchmarks.harness import BYTES_PER_MB, Harness, Measurement
from picket.app.db.database import Database
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.app.alerts.factories import add_alerts

TARGET_LINES_PER_SECOND = 50_000
BATCH_LINE_COUNT = 5000
SEARCH_QUERIES = (
    "",
    "?status=false",
    "?host=10.0.1.0/24&severity=high",
    "?before=60&since=2026-03-01",
)


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    line_count, flood_source_count, stored_alert_count = (
        (5000, 20_000, 1000) if harness.quick else (200_000, 10**6, 100_000)
    )
    (baseline_log := harness.work_directory / "quiet.log").write_bytes(
        generate_zeek_log(line_count // 4)
    )
    harness.run_picket("train", "connections", baseline_log)
    attacks = [
        AttackSpec("scan", line_count // 100, 0.3),
        AttackSpec("sweep", line_count // 100, 0.6),
    ]
    with (
        harness.start_picket_server() as server,
        httpx.Client(
            base_url=server.url, headers=harness.create_auth_headers(), timeout=300
        ) as client,
    ):
        _post_batch(client, "warm-up", generate_zeek_log(1000, 1, [AttackSpec("scan", 100)]))
        for log_format, batch_size in (
            ("tsv", BATCH_LINE_COUNT),
            ("json", BATCH_LINE_COUNT),
            ("tsv", 1000),
        ):
            batches = _split_log(
                generate_zeek_log(line_count, 1, attacks, log_format=log_format), batch_size
            )
            rates = sorted(
                _measure_line_rate(client, f"{log_format}-{batch_size}-{repeat}", batches)
                for repeat in range(harness.repeat_count)
            )
            yield Measurement(
                f"/ingest, Zeek {log_format.upper()} in batches of {batch_size:,} lines",
                rates[len(rates) // 2],
                "lines/s",
                target=TARGET_LINES_PER_SECOND,
                note="One sender; scored, committed to SQLite and analysed",
            )

        batches = _split_log(
            generate_zeek_log(1000, 2, [AttackSpec("flood", flood_source_count, 0.1)]),
            BATCH_LINE_COUNT,
        )
        warm_up_count = max(1, len(batches) // 10)
        _measure_line_rate(client, "flood", batches[:warm_up_count])
        initial_memory_mb, initial_registry_mb = (
            server.measure_memory_mb(),
            _measure_registry_mb(harness),
        )
        rate = _measure_line_rate(client, "flood", batches[warm_up_count:])
        registry_growth_mb = _measure_registry_mb(harness) - initial_registry_mb
        alert_count = client.get("/alerts?sensor=flood").json()["total"]
        name = f"/ingest, a flood from {flood_source_count:,} sources"
        yield Measurement(
            name, rate, "lines/s", target=TARGET_LINES_PER_SECOND, note=f"Alerts: {alert_count}"
        )
        yield Measurement(
            f"{name}: memory growth after the first tenth",
            server.measure_memory_mb() - initial_memory_mb,
            "MB",
            better="lower",
            target=20,
            note=f"The registry grows by {registry_growth_mb:.1f} MB",
        )

        with closing(Database(harness.database_url)) as database, database.begin_write() as session:
            add_alerts(session, stored_alert_count)
        max_seconds = max(
            harness.time_call(partial(_search_alerts, client, query)) for query in SEARCH_QUERIES
        )
        name = (
            f"GET /alerts among {stored_alert_count:,}, slowest of {len(SEARCH_QUERIES)} searches"
        )
        yield Measurement(name, 1000 * max_seconds, "ms", better="lower", target=1000)


def _split_log(log: bytes, size: int) -> list[bytes]:
    lines = log.splitlines(keepends=True)
    return [b"".join(lines[start : start + size]) for start in range(0, len(lines), size)]


def _post_batch(client: httpx.Client, sensor: str, body: bytes) -> int:
    response = (
        client.post("/ingest", params={"sensor": sensor}, content=body).raise_for_status().json()
    )
    if response["duplicate"] or response["rejected"]:
        raise RuntimeError(f"a batch is a duplicate or has rejected lines: {response}")
    return int(response["accepted"])


def _measure_line_rate(client: httpx.Client, sensor: str, batches: list[bytes]) -> float:
    start_time = time.perf_counter()
    return sum(_post_batch(client, sensor, body) for body in batches) / (
        time.perf_counter() - start_time
    )


def _search_alerts(client: httpx.Client, query: str) -> None:
    client.get(f"/alerts{query}").raise_for_status()


def _measure_registry_mb(harness: Harness) -> float:
    return (
        sum(path.stat().st_size for path in harness.work_directory.glob("registry.db*"))
        / BYTES_PER_MB
    )
