"""Create the tables for user profile state, and the key for hashing rare command names."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _declare_parent_key(table: str, column: str) -> sa.Column[int]:
    return sa.Column(
        column, sa.Integer, sa.ForeignKey(f"{table}.id", ondelete="CASCADE"), primary_key=True
    )


def upgrade() -> None:
    shared_table = op.create_table(
        "profiles_shared",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("hash_key", sa.LargeBinary, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("erasures", sa.Integer, nullable=False),
    )
    op.bulk_insert(
        shared_table, [{"id": 1, "hash_key": secrets.token_bytes(32), "revision": 0, "erasures": 0}]
    )
    op.create_table(
        "user_states",
        _declare_parent_key("models", "model_id"),
        sa.Column("revision", sa.BigInteger, nullable=False, index=True),
        sa.Column("pending", sa.JSON, nullable=False),
        sa.Column("carried", sa.JSON, nullable=False),
        sa.Column("blocks", sa.Integer, nullable=False),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("observed_at", sa.DateTime),
    )
    op.create_table(
        "learned_blocks",
        _declare_parent_key("versions", "version_id"),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("commands", sa.JSON, nullable=False),
    )
    op.create_table(
        "scored_blocks",
        _declare_parent_key("models", "model_id"),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("at", sa.DateTime, nullable=False),
        sa.Column("verdict", sa.JSON, nullable=False),
    )
    op.create_table(
        "observed_requests",
        _declare_parent_key("models", "model_id"),
        sa.Column("id_digest", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("commands_digest", sa.Text, nullable=False),
        sa.Column("blocks_before", sa.Integer, nullable=False),
        sa.Column("blocks_after", sa.Integer, nullable=False),
        sa.Column("pending", sa.Integer, nullable=False),
    )
    op.create_index("ix_observed_requests_age", "observed_requests", ["model_id", "number"])
