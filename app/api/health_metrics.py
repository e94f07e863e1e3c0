"""Builds the Prometheus metrics of alerts, sinks and sensors from the registry."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from picket.app.db.sink_tables import DeliveryRow, SinkRow
from picket.app.db.tables import AlertRow
from picket.app.monitoring.sensors import list_sensors


def build_alert_metric(session: Session) -> Metric:
    alerts = GaugeMetricFamily("picket_alerts", "Stored alerts.", labels=["status", "severity"])
    columns = AlertRow.status, AlertRow.severity
    query = select(*columns, func.count()).group_by(*columns)
    for status, severity, count in session.execute(query):
        alerts.add_metric([status, severity], count)
    return alerts


def build_sink_metrics(session: Session, sink_names: Sequence[str]) -> Iterator[Metric]:
    up = GaugeMetricFamily("picket_sink_up", "0 if the latest attempt failed.", labels=["sink"])
    pending = GaugeMetricFamily("picket_sink_pending", "Deliveries in the outbox.", labels=["sink"])
    attempts = CounterMetricFamily(
        "picket_sink_attempts", "Delivery attempts.", labels=["sink", "result"]
    )
    for name in sink_names:
        row = session.get(SinkRow, name) or SinkRow(delivered_count=0, failure_count=0)
        pending_query = select(func.count()).where(DeliveryRow.sink == name)
        up.add_metric([name], row.failing_since is None)
        pending.add_metric([name], session.scalars(pending_query).one())
        attempts.add_metric([name, "delivered"], row.delivered_count)
        attempts.add_metric([name, "failed"], row.failure_count)
    yield from (up, pending, attempts)


def build_sensor_metrics(session: Session, sensor_timeout: timedelta) -> Iterator[Metric]:
    descriptions = {
        "last_seen_timestamp_seconds": "The time of the latest batch.",
        "silent": "1 if the sensor has stopped sending.",
        "connections_per_minute": "The mean rate over 24 hours.",
        "gaps": "Log gaps in 24 hours.",
        "flagged_ratio": "The flagged fraction of scored connections over 24 hours.",
    }
    metrics = [
        GaugeMetricFamily(f"picket_sensor_{name}", description, labels=["sensor", "model"])
        for name, description in descriptions.items()
    ]
    for sensor in list_sensors(session, sensor_timeout):
        values = (
            sensor.last_seen.timestamp(),
            sensor.is_silent,
            sensor.connections_per_minute,
            sensor.gap_count,
            sensor.flagged_fraction,
        )
        for metric, value in zip(metrics, values, strict=True):
            if value is not None:
                metric.add_metric([sensor.name, sensor.model or ""], value)
    yield from metrics
