"""Raises an alert for each silent sensor and failing sink, and withdraws it on recovery."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from picket.app.alerts.store import HealthProblem, sync_health_alerts
from picket.app.db.database import Database
from picket.app.db.sink_tables import SinkRow
from picket.app.db.tables import get_utc_now
from picket.app.monitoring.sensors import find_silent_sensors

SINK_FAILURE_TIMEOUT = timedelta(minutes=5)


def check_health(database: Database, sink_names: Sequence[str], sensor_timeout: timedelta) -> None:
    """Update the health alerts. Each outage has its own key, and therefore its own alert."""
    with database.begin_write() as session:
        problems = [
            *_find_sensor_problems(session, sensor_timeout),
            *_find_sink_problems(session, sink_names),
        ]
        sync_health_alerts(session, problems)


def _find_sensor_problems(session: Session, timeout: timedelta) -> Iterator[HealthProblem]:
    for sensor, last_seen in find_silent_sensors(session, timeout).items():
        yield HealthProblem(
            key=f"sensor_silent {sensor} {last_seen.isoformat()}",
            label="sensor_silent",
            summary=f"Sensor {sensor} has sent nothing since {last_seen:%F %R} UTC",
            since=last_seen,
            sensor=sensor,
        )


def _find_sink_problems(session: Session, sink_names: Sequence[str]) -> Iterator[HealthProblem]:
    cutoff = get_utc_now() - SINK_FAILURE_TIMEOUT
    for sink in session.scalars(select(SinkRow).where(SinkRow.name.in_(sink_names))):
        if (since := sink.failing_since) and since < cutoff:
            yield HealthProblem(
                key=f"sink_failing {sink.name} {since.isoformat()}",
                label="sink_failing",
                summary=f"Sink {sink.name} has failed since {since:%F %R} UTC: {sink.last_error}",
                since=since,
            )
