"""Counts each sensor's traffic, and determines which sensors are silent."""

from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low

import numpy as np
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from picket.app.db.baseline_tables import BaselineRow
from picket.app.db.sensor_tables import SensorCountRow
from picket.app.db.tables import AlertRow, ModelRow, StreamRow, VersionRow, get_utc_now
from picket.app.monitoring.traffic import PERIOD_MINUTES, get_period_start
from picket.app.registry.models import MODELS
from picket.app.schemas.constants import DEFAULT_MODEL, AlertKind
from picket.app.schemas.sensors import SensorRead
lazy from picket.training.pipeline.stream import StreamBatch

REPORT_WINDOW = timedelta(hours=24)
COUNT_RETENTION = timedelta(days=7)
MIN_ACTIVE_PERIODS = 3
"""A sensor with batches in fewer periods is a one-time import, and is never silent."""
MAX_MISSED_INTERVALS = 3


def record_sensor_counts(session: Session, stream_id: int, batch: StreamBatch) -> None:
    """Add `batch` to the counts of the current period. The caller holds the stream's lock."""
    period = get_period_start()
    row = session.get(SensorCountRow, (stream_id, period))
    if row is None:
        is_expired = SensorCountRow.period < period - COUNT_RETENTION
        session.execute(delete(SensorCountRow).filter_by(stream_id=stream_id).where(is_expired))
        row = SensorCountRow(
            stream_id=stream_id, period=period, connection_count=0, scored_count=0, flagged_count=0
        )
        session.add(row)
    row.connection_count += batch.connection_count
    row.scored_count += batch.scored_count
    for scored_batch in batch.scored_batches:
        row.flagged_count += int(np.count_nonzero(scored_batch.verdicts.labels))


def find_silent_sensors(session: Session, timeout: timedelta) -> dict[str, datetime]:
    """Return the time of the latest batch of each silent sensor.

    A sensor is silent once it has sent nothing for `timeout`, and for MAX_MISSED_INTERVALS times
    its median interval between batches, so that an hourly or daily upload is not reported.
    """
    now, latest_update = get_utc_now(), func.max(StreamRow.updated_at)
    query = select(StreamRow.sensor, latest_update).group_by(StreamRow.sensor)
    periods_query = select(SensorCountRow.period).join(StreamRow).distinct()
    silent_sensors = {}
    for sensor, last_seen in session.execute(query.having(latest_update < now - timeout)).all():
        periods = sorted(session.scalars(periods_query.where(StreamRow.sensor == sensor)))
        if len(periods) >= MIN_ACTIVE_PERIODS:
            interval = median_low((end - start).total_seconds() for start, end in pairwise(periods))
            if (now - last_seen).total_seconds() > MAX_MISSED_INTERVALS * interval:
                silent_sensors[sensor] = last_seen
    return silent_sensors


def list_sensors(session: Session, timeout: timedelta) -> list[SensorRead]:
    """Describe each stream, ordered by sensor. `timeout` is that of `find_silent_sensors`."""
    now = get_utc_now()
    start_time = now - REPORT_WINDOW
    silent_sensors = find_silent_sensors(session, timeout)
    gaps_query = (
        select(AlertRow.sensor, func.count())
        .where(AlertRow.kind == AlertKind.GAP, AlertRow.updated_at >= start_time)
        .group_by(AlertRow.sensor)
    )
    gap_counts = dict(session.execute(gaps_query).all())
    is_recent = SensorCountRow.period >= start_time
    columns = (
        SensorCountRow.connection_count,
        SensorCountRow.scored_count,
        SensorCountRow.flagged_count,
    )
    sums = (func.coalesce(func.sum(column).filter(is_recent), 0) for column in columns)
    query = select(StreamRow, func.min(SensorCountRow.period), *sums).outerjoin(SensorCountRow)
    query = query.group_by(StreamRow.id).order_by(StreamRow.sensor, StreamRow.model)
    scoring_models = dict(session.execute(select(BaselineRow.stream_id, BaselineRow.model)).all())
    sensors, budgets = [], _get_live_budgets(session)
    for stream, first_period, *counts in session.execute(query):
        connection_count, scored_count, flagged_count = map(int, counts)
        minutes = (now - max(first_period or start_time, start_time)) / timedelta(minutes=1)
        has_model = stream.version is not None or stream.model != DEFAULT_MODEL
        model_name = scoring_models.get(stream.id, stream.model) if has_model else None
        sensors.append(
            SensorRead(
                name=stream.sensor,
                model=model_name,
                last_seen=stream.updated_at,
                is_silent=stream.sensor in silent_sensors,
                connection_count=connection_count,
                connections_per_minute=connection_count / max(minutes, PERIOD_MINUTES),
                gap_count=gap_counts.get(stream.sensor, 0),
                flagged_fraction=flagged_count / scored_count if scored_count else None,
                false_alarm_budget=budgets.get(model_name) if model_name else None,
            )
        )
    return sensors


def _get_live_budgets(session: Session) -> dict[str, float]:
    """Return the false-alarm budget of each connection model's live version."""
    budget = VersionRow.summary["card", "options", "false_alarm_budget"].as_float()
    query = select(ModelRow.name, budget).join(VersionRow)
    query = query.where(ModelRow.kind == MODELS.kind, VersionRow.number == ModelRow.live_version)
    return dict(session.execute(query).all())
