"""Stores, promotes, rolls back, exports and imports profile versions, and erases users.

Each `actor` parameter is the caller's name for the audit log.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from picket.app.alerts.store import delete_user_alerts
from picket.app.datasets.store import erase_user_data
from picket.app.db.audit import record_audit_event
from picket.app.db.tables import LearnedBlockRow, UserStateRow, VersionRow
from picket.app.errors import ConflictError
from picket.app.profiles.hash_key import (
    compute_key_fingerprint,
    load_or_create_name_hasher,
    read_key_fingerprint,
)
from picket.app.profiles.queries import describe_user_version
from picket.app.profiles.store import (
    MAX_LOG_BLOCKS,
    USERS,
    LearnedLog,
    UserVersion,
    add_user_version,
    increment_revision,
    load_user_version,
    lock_user_state,
    read_learned_log,
    redact_user_version,
    write_learned_log,
)
from picket.app.schemas.constants import MAX_INT32
from picket.app.schemas.users import ImportResponse
from picket.training.commands.metadata import validate_user_name
from picket.training.commands.redaction import is_hashed_name, redact_names
from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.errors import DamagedModelError, InputError
from picket.training.core.stored import declare_stored_keys
from picket.training.masquerade.options import BLOCK_LENGTH
from picket.training.masquerade.profile import Profile

MIN_RECURRING_BLOCK_COUNT = 3
MAX_HASHED_FRACTION = 0.02
"""The limit on recurring hashed commands, as a fraction of all, in an import with another key."""
HASH_KEY_MISMATCH_WARNING = (
    "The file was exported from another registry, which has a different hash key. A few rarely "
    "used commands are therefore treated as unseen here. Retrain the user to restore them."
)


@declare_stored_keys("version", "log")
@dataclass(frozen=True)
class UserExport:
    """The content of an exported profile file. It never includes the hash key."""

    archive_kind: ClassVar[str] = "UserExport"

    version: UserVersion
    log: LearnedLog

    def __post_init__(self) -> None:
        block_count, last_number = len(self.log.blocks), self.log.last_number
        if block_count > MAX_LOG_BLOCKS:
            raise ValueError(f"the log has {block_count} blocks; the limit is {MAX_LOG_BLOCKS}")
        if not block_count <= last_number <= MAX_INT32 // 2:
            raise ValueError(f"the log's last block number, {last_number}, is out of range")
        if any(len(block) != BLOCK_LENGTH for block in self.log.blocks):
            raise ValueError(f"each learned block must have {BLOCK_LENGTH} commands")


def store_versions(
    session: Session, versions: Mapping[str, UserVersion], *, actor: str, action: str, promote: bool
) -> dict[str, VersionRow]:
    """Add a version for each user. It becomes live if it is the user's first, or if `promote`."""
    USERS.lock_users(session, versions)
    fingerprint = read_key_fingerprint(session)
    if any(version.key_fingerprint != fingerprint for version in versions.values()):
        raise ConflictError(
            "another host replaced the registry's hash key during the enrolment; give every host "
            "the same PICKET_HASH_KEY_DIRECTORY contents, and enrol again",
            code="hash_key_changed",
        )
    rows, changed_states = {}, []
    for user, version in versions.items():
        row = rows[user] = add_user_version(session, user, version, actor=actor, action=action)
        if row.number == 1:
            changed_states.append(UserStateRow(model_id=row.model_id))
        elif promote:
            changed_states.append(_set_live_version(session, user, row.number, actor))
    increment_revision(session, changed_states)
    session.add_all(changed_states)
    return rows


def promote_user_version(session: Session, user: str, version: int, *, actor: str) -> None:
    """Make `version` the live version of `user`."""
    increment_revision(session, [_set_live_version(session, user, version, actor)])


def roll_back_user_version(session: Session, user: str, *, actor: str) -> None:
    """Restore the previously live version of `user`, with the blocks that it had learned."""
    increment_revision(session, [_set_live_version(session, user, None, actor)])


def _set_live_version(session: Session, user: str, number: int | None, actor: str) -> UserStateRow:
    """Promote version `number`, or roll back if it is None. The caller increments the revision."""
    state = lock_user_state(session, user)
    old_version = USERS.get_version(session, user)
    if number is None:
        USERS.roll_back_version(session, user, actor=actor)
    else:
        USERS.promote_version(session, user, number, actor=actor)
    new_version = USERS.get_version(session, user)
    if new_version is not old_version:
        # The carry-over is on the old version's score scale.
        state.carried = {}
        if any(old_version.summary[key] != new_version.summary[key] for key in ("source", "flags")):
            state.pending = []
    return state


def undo_learning(session: Session, user: str, last_number: int = 0, *, actor: str) -> None:
    """Delete the live version's learned blocks after block `last_number`; 0 deletes them all."""
    state = lock_user_state(session, user)
    number = LearnedBlockRow.number
    is_live = LearnedBlockRow.version_id == USERS.get_version(session, user).id
    oldest, newest = session.execute(
        select(func.min(number), func.max(number)).where(is_live)
    ).one()
    if last_number and not (newest and oldest <= last_number <= newest):
        valid_range = f" or {oldest} to {newest}" if newest else ""
        raise ConflictError(
            f"user {user!r} has no stored learned block {last_number}; expected 0{valid_range}",
            code="unknown_learned_block",
            user=user,
        )
    session.execute(delete(LearnedBlockRow).where(is_live, number > last_number))
    state.carried = {}
    detail = f"back to learned block {last_number}"
    record_audit_event(
        session, actor=actor, action="undo", kind=USERS.kind, subject=user, detail=detail
    )
    increment_revision(session, [state])


def erase_user(session: Session, user: str, *, actor: str) -> None:
    """Delete the versions, stream state, alerts and uploads of `user`. The audit log is kept."""
    USERS.delete_model(session, user, actor=actor)
    delete_user_alerts(session, user)
    erase_user_data(session, user)
    increment_revision(session, [], erasure_count=1)


def export_user(session: Session, user: str, version: int | None = None) -> bytes:
    """Return an archive of `version` (by default the live version) and its learned blocks."""
    row = USERS.get_version(session, user, version)
    return pack_archive(UserExport(load_user_version(user, row), read_learned_log(session, row)))


def import_user(
    session: Session, user: str, archive: bytes, *, actor: str, promote: bool = False
) -> ImportResponse:
    """Store an `archive` from `export_user` as the next version of `user`.

    A registry with no hashes yet adopts the archive's hash key, if this host has its key file.
    """
    try:
        export = unpack_archive(archive, UserExport)
    except DamagedModelError as error:
        raise InputError(str(error), code=error.code, **error.details) from error
    USERS.lock_model(session, validate_user_name(user))
    hash_name = load_or_create_name_hasher(session, export.version.key_fingerprint)
    fingerprint = compute_key_fingerprint(hash_name)
    is_same_key = export.version.key_fingerprint == fingerprint
    if not is_same_key:
        _validate_hashed_fraction(export.version.profile)
    # A file from an earlier release can contain secrets in plaintext.
    versions = {
        user: replace(redact_user_version(export.version, hash_name), key_fingerprint=fingerprint)
    }
    is_user_input = export.version.source != "auditd"
    blocks = [
        redact_names(block, hash_name, is_user_input=is_user_input) for block in export.log.blocks
    ]
    row = store_versions(session, versions, actor=actor, action="import", promote=promote)[user]
    write_learned_log(session, row, replace(export.log, blocks=blocks))
    version = describe_user_version(user, row, live=promote or row.number == 1)
    warnings = [] if is_same_key else [HASH_KEY_MISMATCH_WARNING]
    return ImportResponse(**dict(version), warnings=warnings)


def _validate_hashed_fraction(profile: Profile) -> None:
    """Reject a profile that would flag its own user if its hashed names no longer matched."""
    counts = profile.block_counts.counts[: len(profile.names)].tolist()
    hashed_count = sum(
        count
        for name, count in zip(profile.names, counts, strict=True)
        if is_hashed_name(name) and count >= MIN_RECURRING_BLOCK_COUNT
    )
    if (fraction := hashed_count / sum(counts)) > MAX_HASHED_FRACTION:
        raise ConflictError(
            f"{fraction:.0%} of the profile's commands are hashed with another registry's key, "
            "so its scores would be wrong here; enrol the user again, or import into a registry "
            "without users on a host that has the other registry's key file",
            code="hash_key_mismatch",
        )
