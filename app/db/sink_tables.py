"""The ORM classes of the delivery outbox and of each sink's state."""

from datetime import datetime

from sqlalchemy import BigInteger, ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from picket.app.db.tables import BIG_ID, Base


class DeliveryRow(Base):
    """An alert that one sink has not accepted yet."""

    __tablename__ = "deliveries"
    __table_args__ = (Index("ix_deliveries_due", "sink", "due_at"),)

    alert_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
    )
    sink: Mapped[str] = mapped_column(primary_key=True)
    queued_at: Mapped[datetime]
    due_at: Mapped[datetime]
    """The time of the next attempt. During an attempt, it is the end of the sender's lease."""
    failure_count: Mapped[int]


class SinkRow(Base):
    """The results of a sink's deliveries. Its address and credentials are never stored."""

    __tablename__ = "sinks"

    name: Mapped[str] = mapped_column(primary_key=True)
    delivered_count: Mapped[int] = mapped_column(BigInteger)
    failure_count: Mapped[int] = mapped_column(BigInteger)
    failing_since: Mapped[datetime | None]
    """The time of the first failure after the latest success."""
    last_error: Mapped[str | None]
    paused_until: Mapped[datetime | None]
    """No delivery is claimed before this time, which comes from a `Retry-After` header."""
