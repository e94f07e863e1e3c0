"""Create the tables for alerts, suppressions, sensor streams and ingested batches."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

BIG_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "streams",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("sensor", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("batches", sa.BigInteger, nullable=False),
        sa.Column("updated_at", sa.DateTime, nullable=False),
        sa.Column("state", sa.LargeBinary, nullable=False),
        sa.UniqueConstraint("sensor", "model", name="uq_streams_sensor_model"),
    )
    op.create_table(
        "batches",
        sa.Column(
            "stream_id",
            sa.Integer,
            sa.ForeignKey("streams.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("received_at", sa.DateTime, nullable=False),
        sa.Column("receipt", sa.JSON, nullable=False),
        sa.Index("ix_batches_digest", "stream_id", "digest"),
    )
    op.create_table(
        "alerts",
        sa.Column("id", BIG_ID, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("severity", sa.Text, nullable=False),
        sa.Column("label", sa.Text, nullable=False),
        sa.Column("count", sa.BigInteger, nullable=False),
        sa.Column("first_seen", sa.DateTime, nullable=False),
        sa.Column("last_seen", sa.DateTime, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("updated_at", sa.DateTime, nullable=False, index=True),
        sa.Column("user_name", sa.Text, index=True),
        sa.Column("sensor", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("source", sa.Text),
        sa.Column("source_low", sa.LargeBinary),
        sa.Column("source_high", sa.LargeBinary),
        sa.Column("target", sa.Text),
        sa.Column("target_low", sa.LargeBinary),
        sa.Column("target_high", sa.LargeBinary),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("marked_by", sa.Text),
        sa.Column("stream_id", sa.Integer, sa.ForeignKey("streams.id", ondelete="SET NULL")),
        sa.Column("group_key", sa.Text),
        sa.Column("notify_at", sa.DateTime, index=True),
        sa.Column("notify_attempts", sa.Integer, nullable=False),
        sa.Index("ix_alerts_status", "status", "id"),
        sa.Index("ix_alerts_group", "stream_id", "group_key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "alert_evidence",
        sa.Column(
            "alert_id", BIG_ID, sa.ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("reasons", sa.JSON, nullable=False),
        sa.Column("samples", sa.JSON, nullable=False),
        sa.Column("note", sa.Text, nullable=False),
    )
    op.create_table(
        "suppressions",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("user_name", sa.Text),
        sa.Column("network", sa.Text),
        sa.Column("side", sa.Text),
        sa.Column("low", sa.LargeBinary),
        sa.Column("high", sa.LargeBinary),
        sa.Column("note", sa.Text, nullable=False),
        sa.Column("created_by", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sqlite_autoincrement=True,
    )
