"""The outbox: one row of `deliveries` for each alert and sink, until the sink accepts the alert.

An alert's `notify_at` is committed with the alert, by a process that need not know the sinks. A
server replaces it with deliveries in one transaction. Claiming a delivery moves its `due_at` to the
end of a lease, so one process sends it, and another retries it if that process exits.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import Session, lazyload

from picket.app.db.database import Database, acquire_lock
from picket.app.db.sink_tables import DeliveryRow, SinkRow
from picket.app.db.tables import AlertRow, get_utc_now
from picket.app.schemas.alerts import AlertRead
from picket.app.schemas.constants import AlertStatus
from picket.app.sinks.base import SendFailure
from picket.app.sinks.configuration import ConfiguredSink
from picket.training.data.detections import SEVERITIES

logger = logging.getLogger("app.alerts.webhook")

LOCK_NAME = "deliveries"
QUEUE_BATCH_SIZE = 500
LEASE_DURATION = timedelta(seconds=60)
MAX_BACKFILL_AGE = timedelta(days=1)
"""Limits the earlier alerts that a server sends when its first sink is configured."""
MAX_DELIVERY_AGE = timedelta(days=7)
DELIVERABLE_STATUSES = (AlertStatus.OPEN, AlertStatus.TRUE, AlertStatus.FALSE)


@dataclass
class Delivery:
    """A claimed delivery. The sender sets `is_delivered` or `failure`, unless it skips it."""

    alert: AlertRead
    lease_end: datetime
    is_delivered: bool = False
    failure: SendFailure | None = None


def queue_deliveries(database: Database, sinks: Sequence[ConfiguredSink]) -> None:
    """Replace the `notify_at` of a batch of alerts with a delivery to each matching sink."""
    is_pending = AlertRow.notify_at.is_not(None)
    query = select(AlertRow).where(is_pending)
    with database.begin_read() as session:
        if not session.scalar(select(query.exists())):
            return
    query = query.options(lazyload(AlertRow.evidence)).order_by(AlertRow.notify_at, AlertRow.id)
    with database.begin_write() as session:
        acquire_lock(session, LOCK_NAME)
        now = get_utc_now()
        if not session.scalar(select(select(SinkRow).exists())):
            # These are the registry's first sinks, so every earlier alert is still pending.
            is_old = AlertRow.updated_at < now - MAX_BACKFILL_AGE
            session.execute(update(AlertRow).where(is_pending, is_old).values(notify_at=None))
        for sink in sinks:
            _get_sink_row(session, sink.name)
        alerts = session.scalars(query.limit(QUEUE_BATCH_SIZE).with_for_update(skip_locked=True))
        for alert in alerts.all():
            alert.notify_at = None
            for sink in sinks:
                if SEVERITIES.index(alert.severity) >= SEVERITIES.index(sink.min_severity):
                    key = {"alert_id": alert.id, "sink": sink.name}
                    session.merge(DeliveryRow(**key, queued_at=now, due_at=now, failure_count=0))


def claim_deliveries(database: Database, sink_name: str, limit: int) -> list[Delivery]:
    """Lease up to `limit` due deliveries, and cancel those of suppressed or withdrawn alerts."""
    now = get_utc_now()
    is_paused = exists().where(SinkRow.name == sink_name, SinkRow.paused_until > now)
    query = select(DeliveryRow, AlertRow).join(AlertRow)
    query = query.where(DeliveryRow.sink == sink_name, DeliveryRow.due_at <= now, ~is_paused)
    with database.begin_read() as session:
        if not session.scalar(select(query.exists())):
            return []
    deliveries = []
    with database.begin_write() as session:
        acquire_lock(session, LOCK_NAME)
        oldest = query.order_by(DeliveryRow.due_at, DeliveryRow.alert_id).limit(limit)
        for row, alert in session.execute(oldest).all():
            if alert.status in DELIVERABLE_STATUSES:
                row.due_at = get_utc_now() + LEASE_DURATION
                deliveries.append(Delivery(AlertRead.model_validate(alert), row.due_at))
            else:
                session.delete(row)
    return deliveries


def record_delivery_results(
    session: Session, sink_name: str, deliveries: Iterable[Delivery], max_delay_seconds: float
) -> None:
    """Delete the successful deliveries, and reschedule failed ones with exponential backoff."""
    acquire_lock(session, LOCK_NAME)
    now, sink = get_utc_now(), _get_sink_row(session, sink_name)
    for delivery in deliveries:
        if delivery.is_delivered:
            sink.delivered_count += 1
            sink.failing_since = sink.last_error = None
        elif failure := delivery.failure:
            sink.failure_count += 1
            sink.failing_since, sink.last_error = sink.failing_since or now, failure.message
            if failure.retry_after_seconds:
                sink.paused_until = now + timedelta(seconds=failure.retry_after_seconds)
        row = session.get(DeliveryRow, (delivery.alert.id, sink_name))
        # A changed `due_at` means that the alert was queued again, or that the lease expired.
        if row is None or row.due_at != delivery.lease_end:
            continue
        if delivery.is_delivered:
            session.delete(row)
        elif delivery.failure:
            row.due_at = now + timedelta(seconds=min(2**row.failure_count, max_delay_seconds))
            row.failure_count += 1
        else:
            row.due_at = now


def delete_expired_deliveries(database: Database) -> None:
    """Abandon the deliveries older than MAX_DELIVERY_AGE, including those of removed sinks."""
    is_expired = DeliveryRow.queued_at < get_utc_now() - MAX_DELIVERY_AGE
    with database.begin_read() as session:
        expired_count = session.scalar(select(func.count()).where(is_expired))
    if expired_count:
        with database.begin_write() as session:
            acquire_lock(session, LOCK_NAME)
            session.execute(delete(DeliveryRow).where(is_expired))
        logger.error("abandoned %d deliveries after %d days", expired_count, MAX_DELIVERY_AGE.days)


def _get_sink_row(session: Session, name: str) -> SinkRow:
    """Return the sink's row, creating it if necessary. The caller holds LOCK_NAME."""
    row = session.get(SinkRow, name)
    if row is None:
        row = SinkRow(name=name, delivered_count=0, failure_count=0)
        session.add(row)
    return row
