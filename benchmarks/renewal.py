"""Thirty simulated days of one sensor with no operator, beside a model that is never renewed."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from sqlalchemy import select, text

from benchmarks.harness import BYTES_PER_MB, Harness, Measurement
from picket.app.baselines.state import list_baselines
from picket.app.core.settings import Settings
from picket.app.db.database import Database
from picket.app.db.tables import AlertRow
from picket.app.ingest.segments import iter_sensor_activity
from picket.app.ingest.service import ingest_batch
from picket.app.jobs import queue
from picket.app.jobs.handlers import JobContext, execute_job
from picket.app.jobs.renewal import renew_baselines
from picket.app.runtime import Runtime
from picket.training.core.progress import ignore_progress
from picket.training.data.sources import Source
from picket.training.datasets.office import (
    DAY,
    FILE_SERVER,
    HOUR,
    MONDAY,
    WEB_SERVER,
    Office,
    format_zeek_log,
)
from picket.training.loading.sensor_logs import SensorStream
from picket.training.pipeline.scoring import ModelScorer
from picket.training.pipeline.stream import process_sensor_batch

HOST_COUNT, DAY_COUNT, BATCH_SECONDS = 16, 30, 12 * HOUR
BUDGET = 0.01
FIRST_ATTACK_DAY, NEW_SERVICE_DAY, RAMP_START_DAY, RAMP_DAY_COUNT = 2, 11, 10, 14
FINAL_SIZE_FACTOR = 3
"""The sizes and durations of TCP sessions grow to this multiple by the last day."""
RAMP_TARGET = "198.19.255.254"


class ChangingOffice(Office):
    """An office with weekends, drift, a new service, daily attacks and an upload that ramps up."""

    def __init__(self, day_count: int, seed: int) -> None:
        super().__init__(HOST_COUNT, day_count, seed)
        for host in self.hosts:
            times = self._draw_working_times(20)
            times = times[times > MONDAY + NEW_SERVICE_DAY * DAY]
            sizes = self._rng.lognormal(6, 0.5, len(times))
            self._add_sessions(times, host, "10.0.0.9", 9092, sizes, 40 * sizes, duration=30)
        self.benign_count = self._connection_count
        for day in range(FIRST_ATTACK_DAY, day_count):
            # Equal attacks on every day make the first and the last week comparable.
            start, ports = MONDAY + day * DAY + self._rng.uniform(1, 20) * HOUR, np.arange(1, 101)
            self._add_probes(start + ports / 5, f"10.0.7.{day}", FILE_SERVER, ports)
            targets = [f"10.9.0.{number}" for number in ports]
            self._add_probes(start + HOUR + ports / 5, f"10.0.8.{day}", targets, 3389)
            times = start + 2 * HOUR + ports
            self._add_sessions(times, f"10.0.9.{day}", WEB_SERVER, 21, 1300, 1850, duration=3)
        self.ramp_start_index = self._connection_count
        for day in range(RAMP_START_DAY, day_count):
            daily_bytes = 2e7 * 20 ** min((day - RAMP_START_DAY) / RAMP_DAY_COUNT, 1)
            times = MONDAY + day * DAY + self._rng.uniform(0, DAY, 10)
            self._add_sessions(times, self.hosts[1], RAMP_TARGET, 443, daily_bytes / 10, 5000)

    def build_changing_logs(self) -> dict[str, pl.DataFrame]:
        logs = self.build_logs()
        is_drifting = (get_connection_index() < self.benign_count) & (pl.col("proto") == "tcp")
        factor = FINAL_SIZE_FACTOR ** ((pl.col("ts") - MONDAY) / (DAY_COUNT * DAY))
        factor = pl.when(is_drifting, conn_state="SF").then(factor).otherwise(1)
        logs["conn"] = logs["conn"].with_columns(
            (pl.col("^(orig|resp)_.*$") * factor).round().cast(pl.Int64),
            pl.col("duration") * factor,
        )
        return logs

    def _draw_working_times(self, daily_count: float):
        times = super()._draw_working_times(daily_count)
        is_weekday = (times - MONDAY) // DAY % 7 < 5
        return times[is_weekday | (self._rng.random(len(times)) < 0.1)]


@dataclass
class SimulationResult:
    """`verdicts` has each connection's `uid`, `day` and flags: `renewed` and `frozen`."""

    verdicts: pl.DataFrame
    alerts: list[AlertRow]
    daily_sizes_mb: list[float] = field(default_factory=list)


def get_connection_index() -> pl.Expr:
    return pl.col("uid").str.slice(1).cast(pl.Int64)


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    day_count = 4 if harness.quick else DAY_COUNT
    office = ChangingOffice(day_count, seed=101)
    result = simulate_sensor(office, day_count, Settings(database_url=harness.database_url))
    yield from summarise_simulation(office, result, day_count)


def simulate_sensor(office: ChangingOffice, day_count: int, settings: Settings) -> SimulationResult:
    logs, runtime = office.build_changing_logs(), Runtime(settings)
    database, frozen_stream, frozen_scorers = runtime.database, SensorStream(), []
    frozen_parts, renewed_parts, sizes = [], [], []
    with closing(database), closing(runtime.monitor):
        for start in range(MONDAY, MONDAY + day_count * DAY, BATCH_SECONDS):
            in_batch = pl.col("ts").is_between(start, start + BATCH_SECONDS, "left")
            body = b"".join(format_zeek_log(name, logs[name].filter(in_batch)) for name in logs)
            options = {"sensor": "office", "is_model_optional": True, "models": runtime.models}
            ingest_batch(database, runtime.monitor, None, body, **options)
            source = Source.from_bytes("log", body)
            batch = process_sensor_batch(source, frozen_stream, lambda *_: [], frozen_scorers)
            frozen_parts.append(batch.activity.connections.select("uid", frozen="verdict"))
            runtime.analyser.finish_analyses()
            renew_baselines(database, settings)
            run_queued_jobs(database)
            runtime.models.refresh_models()
            with database.begin_read() as session:
                (baseline,) = list_baselines(session)
                pages = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, "
                size = session.scalar(text(pages + "pragma_freelist_count, pragma_page_size"))
            if baseline.live_version and not frozen_scorers:
                frozen_scorers.append(ModelScorer(runtime.models.get_model(baseline.model).model))
            if (start + BATCH_SECONDS - MONDAY) % DAY == 0:
                ((_, activity),) = iter_sensor_activity(database)
                rows = activity.connections.filter(pl.col("time") // DAY == start // DAY)
                day = (start - MONDAY) // DAY
                renewed_parts.append(rows.select("uid", "source", day=day, renewed="verdict"))
                sizes.append(size / BYTES_PER_MB)
        with database.begin_read() as session:
            alerts = list(session.scalars(select(AlertRow).filter_by(status="open")))
    verdicts = pl.concat(renewed_parts).join(pl.concat(frozen_parts), "uid")
    verdicts = verdicts.with_columns(pl.col("renewed", "frozen").is_not_null())
    return SimulationResult(verdicts, alerts, sizes)


def run_queued_jobs(database: Database) -> None:
    """Run each job's handler in this process, which saves a worker's start-up time."""
    while lease := queue.claim_job(database, "simulation", 3600):
        commit = execute_job(lease.spec, JobContext(database, lease.actor, ignore_progress, ()))
        with database.begin_write() as session:
            commit(session)
            queue.finish_job(queue.lock_leased_job(session, lease), "succeeded", "done")


def summarise_simulation(
    office: ChangingOffice, result: SimulationResult, day_count: int
) -> Iterator[Measurement]:
    index, day = get_connection_index(), pl.col("day")
    benign = result.verdicts.filter(index < office.benign_count)
    daily = benign.group_by("day").agg(pl.mean("renewed", "frozen"))
    attacks = result.verdicts.filter(
        index.is_between(office.benign_count, office.ramp_start_index, "left")
    )
    first_week = attacks.filter(day < FIRST_ATTACK_DAY + 7)
    last_week = attacks.filter(day >= day_count - 7)
    for model in ("renewed", "frozen"):
        first_rate, last_rate = first_week[model].mean(), last_week[model].mean()
        yield Measurement(
            f"Days with at most twice the budget of benign rows flagged, {model} model",
            (daily[model] <= 2 * BUDGET).sum(),
            "days",
            target=27 if model == "renewed" else None,
            note=f"of {day_count}; {daily[model].max():.1%} on the worst day",
        )
        yield Measurement(
            f"Loss of detection from the first week to the last, {model} model",
            100 * (first_rate - last_rate),
            "points",
            better="lower",
            target=3 if model == "renewed" else None,
            note=f"{first_rate:.1%}, then {last_rate:.1%} of attack connections flagged",
        )
    ramp_alerts = [alert for alert in result.alerts if alert.target == RAMP_TARGET]
    reported_days = {
        number
        for alert in ramp_alerts
        for number in range(*(_get_day(time) for time in (alert.first_seen, alert.last_seen)))
    } | {_get_day(alert.last_seen) for alert in ramp_alerts}
    yield Measurement(
        "Days of an upload that ramps up which open alerts cover",
        len(reported_days),
        "days",
        note=f"of {max(day_count - RAMP_START_DAY, 0)}; from 20 MB to 400 MB a day in two weeks",
    )
    sizes = result.daily_sizes_mb
    yield Measurement(
        "Growth of the registry in the last week",
        sizes[-1] - sizes[-8:][0],
        "MB",
        better="lower",
        note="MB every seventh day: " + ", ".join(f"{size:.1f}" for size in sizes[1::7]),
    )


def _get_day(time) -> int:
    return int(time.timestamp() - MONDAY) // DAY
