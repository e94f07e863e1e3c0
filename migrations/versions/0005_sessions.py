"""Create the table for console sessions."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "sessions",
        sa.Column("sha256", sa.Text, primary_key=True),
        sa.Column(
            "key_name", sa.Text, sa.ForeignKey("keys.name", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("expires_at", sa.DateTime, nullable=False),
    )
