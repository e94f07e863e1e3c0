"""Store each stream's activity, and add the fields of behaviour alerts."""

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

BIG_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    _upgrade_alerts()
    _create_alert_hosts()
    _upgrade_streams()


def _upgrade_alerts() -> None:
    op.add_column("alerts", sa.Column("priority", sa.Double, nullable=False, server_default="0"))
    op.add_column("alerts", sa.Column("port", sa.Integer))
    op.add_column("alerts", sa.Column("domain", sa.Text))
    op.add_column("alerts", sa.Column("digest", sa.LargeBinary))
    for name in ("top_sources", "top_targets", "timeline"):
        op.add_column(
            "alert_evidence", sa.Column(name, sa.JSON, nullable=False, server_default="[]")
        )
    # SQLite cannot drop NOT NULL, and recreating the table would cascade to the evidence.
    op.alter_column("alerts", "version", new_column_name="required_version")
    op.add_column("alerts", sa.Column("version", sa.Integer))
    # The connections of existing alerts were not stored, so no analysis can update them.
    op.execute("UPDATE alerts SET version = required_version, group_key = NULL")
    op.drop_column("alerts", "required_version")


def _create_alert_hosts() -> None:
    op.create_table(
        "alert_hosts",
        sa.Column(
            "alert_id", BIG_ID, sa.ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("side", sa.Text, primary_key=True),
        sa.Column("address", sa.LargeBinary, primary_key=True, index=True),
        sa.Column("count", sa.BigInteger, nullable=False),
    )
    for side in ("source", "target"):
        op.execute(
            "INSERT INTO alert_hosts (alert_id, side, address, count) "
            f"SELECT id, '{side}', {side}_low, count FROM alerts WHERE {side}_low = {side}_high"
        )


def _upgrade_streams() -> None:
    op.add_column("streams", sa.Column("version", sa.Integer))
    for name in ("analysed_batches", "analysis_count"):
        op.add_column("streams", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("streams", sa.Column("next_analysis_at", sa.DateTime))
    op.add_column("streams", sa.Column("expired_until", sa.Double))
    op.drop_column("batches", "size")
    op.execute("UPDATE streams SET analysed_batches = batches")
    segments = op.create_table(
        "segments",
        sa.Column("id", BIG_ID, primary_key=True),
        sa.Column(
            "stream_id", sa.Integer, sa.ForeignKey("streams.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("row_count", sa.Integer, nullable=False),
        sa.Column("received_at", sa.DateTime, nullable=False),
        sa.Column("min_end_time", sa.Double),
        sa.Column("max_end_time", sa.Double),
        sa.Column("identities", sa.LargeBinary, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Index("ix_segments_end_time", "stream_id", "kind", "max_end_time"),
    )
    connection = op.get_bind()
    streams = sa.Table("streams", sa.MetaData(), autoload_with=connection)
    update_times = connection.execute(sa.select(streams.c.id, streams.c.updated_at)).all()
    for stream_id, updated_at in update_times:
        is_stream = streams.c.id == stream_id
        state = connection.scalars(sa.select(streams.c.state).where(is_stream)).one()
        sensor_state = msgspec.msgpack.decode(state)["stream"]
        zeek_format = msgspec.msgpack.encode(sensor_state["zeek"])
        connection.execute(streams.update().where(is_stream).values(state=zeek_format))
        connection.execute(
            segments.insert().values(
                stream_id=stream_id,
                kind="feature_window",
                row_count=0,
                received_at=updated_at,
                identities=b"",
                content=sensor_state["history"],
            )
        )
