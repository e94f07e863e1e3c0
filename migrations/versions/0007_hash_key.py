"""Move the hash key out of the registry, and hash stored names that are not known programs.

A name and its hash are the same command to a profile, so no score changes.
"""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from alembic import op

from picket.app.profiles.hash_key import write_key_file
from picket.app.profiles.store import UserVersion, redact_user_version
from picket.training.commands.redaction import (
    NameHasher,
    load_public_programs,
    make_name_hasher,
    redact_names,
)
from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.errors import DamagedModelError

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    connection = op.get_bind()
    key, profile_revision = connection.execute(
        sa.text("SELECT hash_key, revision FROM profiles_shared")
    ).one()
    op.add_column("profiles_shared", sa.Column("key_fingerprint", sa.Text))
    op.drop_column("profiles_shared", "hash_key")
    metadata = sa.MetaData()
    metadata.reflect(connection)
    tables, hash_name = metadata.tables, make_name_hasher(bytes(key))
    chunks = tables["dataset_chunks"]
    dataset_ids = connection.scalars(
        sa.select(chunks.c.dataset_id).where(chunks.c.user.is_not(None)).distinct()
    ).all()
    if not profile_revision and not dataset_ids:
        # The key was never used. The first enrolment creates one.
        return
    # The file is durable before this transaction commits, so a crash cannot lose the key.
    fingerprint = write_key_file(bytes(key))
    connection.execute(tables["profiles_shared"].update().values(key_fingerprint=fingerprint))
    models = tables["models"]
    users = connection.execute(sa.select(models.c.id, models.c.name).where(models.c.kind == "user"))
    name_by_hash = {hash_name(name): name for name in load_public_programs()}
    for model_id, user in users.all():
        _redact_user(tables, model_id, user, hash_name, name_by_hash)
    for dataset_id in dataset_ids:
        _redact_dataset(tables, dataset_id, hash_name)


def _redact_user(
    tables: Any, model_id: int, user: str, hash_name: NameHasher, name_by_hash: dict[str, str]
) -> None:
    connection, versions = op.get_bind(), tables["versions"]
    rows = connection.execute(versions.select().where(versions.c.model_id == model_id)).all()
    is_user_input = any(row.summary["source"] != "auditd" for row in rows)
    redact_commands = partial(redact_names, hash_name=hash_name, is_user_input=is_user_input)

    def redact_reasons(reasons: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [reason | {"command": redact_commands([reason["command"]])[0]} for reason in reasons]

    def redact_verdict(verdict: dict[str, Any]) -> dict[str, Any]:
        return verdict | {"reasons": redact_reasons(verdict["reasons"])}

    def redact_pending(commands: list[str]) -> list[str]:
        # Rare public programs were hashed, and the block's future reasons should name them.
        return redact_commands([name_by_hash.get(name, name) for name in commands])

    for row in rows:
        learned = tables["learned_blocks"]
        _update_column(learned.c.commands, learned.c.version_id == row.id, redact_commands)
        try:
            version = unpack_archive(row.archive, UserVersion)
        except DamagedModelError:
            # It can never be loaded, and its names cannot be redacted. Its checksum still fails.
            values: dict[str, Any] = {"archive": b"", "sha256": "0" * 64}
        else:
            archive = pack_archive(redact_user_version(version, hash_name))
            values = {"archive": archive, "sha256": hashlib.sha256(archive).hexdigest()}
        connection.execute(versions.update().where(versions.c.id == row.id).values(values))
    states, scored = tables["user_states"], tables["scored_blocks"]
    _update_column(states.c.pending, states.c.model_id == model_id, redact_pending)
    _update_column(scored.c.verdict, scored.c.model_id == model_id, redact_verdict)
    alerts, evidence = tables["alerts"], tables["alert_evidence"]
    alert_ids = sa.select(alerts.c.id).where(alerts.c.user_name == user)
    _update_column(evidence.c.reasons, evidence.c.alert_id.in_(alert_ids), redact_reasons)


def _redact_dataset(tables: Any, dataset_id: int, hash_name: NameHasher) -> None:
    def redact_chunk(content: bytes) -> bytes:
        histories = json.loads(content)
        for history in histories.values():
            if is_audit_log := history["source"] == "auditd":
                history["uses_argv0"] = True
            history["commands"] = redact_names(
                history["commands"], hash_name, is_user_input=not is_audit_log
            )
        return json.dumps(histories, separators=(",", ":")).encode()

    connection, datasets, chunks = op.get_bind(), tables["datasets"], tables["dataset_chunks"]
    is_in_dataset = chunks.c.dataset_id == dataset_id
    _update_column(chunks.c.content, is_in_dataset, redact_chunk)
    # The old checksum covers the plaintext, so it could confirm a guess.
    query = sa.select(chunks.c.content).where(is_in_dataset).order_by(chunks.c.number)
    content = b"".join(connection.scalars(query))
    values = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    connection.execute(datasets.update().where(datasets.c.id == dataset_id).values(values))


def _update_column(
    column: sa.Column[Any], condition: sa.ColumnElement[bool], transform: Callable[[Any], Any]
) -> None:
    """Apply `transform` to `column` in the rows that satisfy `condition`."""
    connection, key_columns = op.get_bind(), list(column.table.primary_key)
    for value, *key in connection.execute(sa.select(column, *key_columns).where(condition)).all():
        if (new_value := transform(value)) != value:
            is_row = sa.tuple_(*key_columns) == sa.tuple_(*key)
            connection.execute(column.table.update().where(is_row).values({column: new_value}))
