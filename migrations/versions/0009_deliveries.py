"""Add the outbox of alert deliveries, the state of each sink, and each sensor's traffic counts.

An alert whose `notify_at` is set keeps it, and the first dispatch queues its deliveries.
"""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

BIG_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.drop_column("alerts", "notify_attempts")
    op.create_table(
        "deliveries",
        sa.Column(
            "alert_id", BIG_ID, sa.ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("sink", sa.Text, primary_key=True),
        sa.Column("queued_at", sa.DateTime, nullable=False),
        sa.Column("due_at", sa.DateTime, nullable=False),
        sa.Column("failure_count", sa.Integer, nullable=False),
        sa.Index("ix_deliveries_due", "sink", "due_at"),
    )
    op.create_table(
        "sinks",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("delivered_count", sa.BigInteger, nullable=False),
        sa.Column("failure_count", sa.BigInteger, nullable=False),
        sa.Column("failing_since", sa.DateTime),
        sa.Column("last_error", sa.Text),
        sa.Column("paused_until", sa.DateTime),
    )
    op.create_table(
        "sensor_counts",
        sa.Column(
            "stream_id",
            sa.Integer,
            sa.ForeignKey("streams.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("period", sa.DateTime, primary_key=True),
        sa.Column("connection_count", sa.BigInteger, nullable=False),
        sa.Column("scored_count", sa.BigInteger, nullable=False),
        sa.Column("flagged_count", sa.BigInteger, nullable=False),
    )
