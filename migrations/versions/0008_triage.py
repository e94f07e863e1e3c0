"""Add the history of marks, and suppression rules that combine conditions."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

BIG_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.add_column("alerts", sa.Column("protocol", sa.Text))
    op.add_column("alerts", sa.Column("suppression_id", sa.Integer))
    op.add_column("alerts", sa.Column("revision", sa.Integer, nullable=False, server_default="1"))
    _create_marks()
    _upgrade_suppressions()


def _create_marks() -> None:
    op.create_table(
        "alert_marks",
        sa.Column("id", BIG_ID, primary_key=True),
        sa.Column(
            "alert_id",
            BIG_ID,
            sa.ForeignKey("alerts.id", ondelete="CASCADE"),
            nullable=False,
            index=True,
        ),
        sa.Column("at", sa.DateTime, nullable=False),
        sa.Column("actor", sa.Text),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("note", sa.Text, nullable=False),
    )
    op.execute(
        "INSERT INTO alert_marks (alert_id, at, actor, status, note) "
        "SELECT id, updated_at, marked_by, status, note "
        "FROM alerts JOIN alert_evidence ON alert_id = id WHERE marked_by IS NOT NULL"
    )


def _upgrade_suppressions() -> None:
    for name in ("label", "source", "target", "protocol", "domain", "sensor", "max_severity"):
        op.add_column("suppressions", sa.Column(name, sa.Text))
    for column in (
        sa.Column("port", sa.Integer),
        sa.Column("alert_id", sa.BigInteger),
        sa.Column("expires_at", sa.DateTime),
        sa.Column("hit_count", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("last_hit_at", sa.DateTime),
    ):
        op.add_column("suppressions", column)
    for side in ("source", "target"):
        op.execute(f"UPDATE suppressions SET {side} = network WHERE side = '{side}'")
    for name in ("network", "side", "low", "high"):
        op.drop_column("suppressions", name)
