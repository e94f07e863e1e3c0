"""Stores profile versions and their learned blocks, and the revision that invalidates caches."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast, get_args

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from picket.app.db.database import acquire_lock
from picket.app.db.tables import (
    LearnedBlockRow,
    ModelRow,
    SharedProfileStateRow,
    UserStateRow,
    VersionRow,
)
from picket.app.registry.versions import VersionStore
from picket.training.commands.metadata import CommandSource, EventId
from picket.training.commands.redaction import NameHasher, redact_names
from picket.training.core.archive import pack_archive, unpack_archive
from picket.training.core.errors import DamagedModelError
from picket.training.core.stored import declare_stored_keys, encode_stored
from picket.training.masquerade.profile import Profile

LOCK_STRIPE_COUNT = 64
"""Users share striped locks, because a PostgreSQL transaction cannot hold thousands of locks."""
MAX_LOG_BLOCKS = 200
"""Exceeds the scorer's `MAX_LEARNED_BLOCKS`, so that older blocks apply again after an undo."""


class UserStore(VersionStore):
    """The version store for user profiles, with striped locks."""

    def lock_model(self, session: Session, name: str) -> None:
        self.lock_users(session, [name])

    def lock_users(self, session: Session, users: Iterable[str]) -> None:
        """Lock `users` until the transaction ends, in a fixed order that prevents deadlocks."""
        for stripe in sorted({zlib.crc32(user.encode()) % LOCK_STRIPE_COUNT for user in users}):
            acquire_lock(session, f"users/{stripe}")


USERS = UserStore("user", "enrol them with: picket train commands HISTORY --user NAME")


@declare_stored_keys("profile", "flags", "uses_argv0", "event_range", key_fingerprint="key_mark")
@dataclass(frozen=True)
class UserVersion:
    """The archived content of one version of a user's profile."""

    archive_kind: ClassVar[str] = "UserVersion"

    profile: Profile
    flags: bool
    """Whether the profile's commands include flag names."""
    key_fingerprint: str
    """Identifies the hash key used at enrolment, without revealing it."""
    uses_argv0: bool = True
    """Whether audit events are named after `argv[0]`, as in archives that lack this field."""
    event_range: tuple[EventId, EventId] | None = None
    """The first and last audit events of the training history."""

    def __post_init__(self) -> None:
        if self.profile.source not in get_args(CommandSource):
            raise ValueError(f"unknown command source {self.profile.source!r}")

    @property
    def source(self) -> CommandSource:
        return cast(CommandSource, self.profile.source)


@declare_stored_keys("blocks", last_number="last")
@dataclass(frozen=True)
class LearnedLog:
    """A version's learned blocks, oldest first, numbered consecutively up to `last_number`."""

    blocks: list[list[str]]
    last_number: int

    def append_blocks(self, blocks: Sequence[Sequence[str]], max_blocks: int) -> LearnedLog:
        """Return a new log that ends with `blocks` and retains at most `max_blocks`."""
        retained_blocks = [*self.blocks, *map(list, blocks)][-max_blocks:]
        return LearnedLog(retained_blocks, self.last_number + len(blocks))


def redact_user_version(version: UserVersion, hash_name: NameHasher) -> UserVersion:
    """Hash the names that an earlier release stored in plaintext. No score changes."""
    redact = partial(redact_names, hash_name=hash_name, is_user_input=version.source != "auditd")
    parts = {
        field: replace(part, names=tuple(redact(part.names)))
        for field in ("block_counts", "population_counts", "linear")
        if (part := getattr(version.profile, field))
    }
    return replace(version, profile=replace(version.profile, **parts))


def lock_user_state(session: Session, user: str) -> UserStateRow:
    """Lock `user` until the transaction ends, and return the user's stream state."""
    USERS.lock_model(session, user)
    state = session.scalar(
        select(UserStateRow).join(ModelRow).filter_by(kind=USERS.kind, name=user)
    )
    if state is None:
        raise USERS.build_not_found_error(user)
    return state


def increment_revision(
    session: Session, states: Sequence[UserStateRow], *, erasure_count: int = 0
) -> None:
    """Increment the shared revision and assign it to `states`, so that servers reload those users.

    The shared row stays locked until the commit, so revisions become visible in order. Acquire
    all other locks first.
    """
    revision = session.execute(
        update(SharedProfileStateRow)
        .values(
            revision=SharedProfileStateRow.revision + 1,
            erasures=SharedProfileStateRow.erasures + erasure_count,
        )
        .returning(SharedProfileStateRow.revision)
    ).scalar_one()
    for state in states:
        state.revision = revision


def add_user_version(
    session: Session, user: str, version: UserVersion, *, actor: str, action: str
) -> VersionRow:
    """Store `version` as the user's next version. The audit log records `actor` and `action`."""
    summary = {
        "method": version.profile.method,
        "threshold": float(version.profile.threshold),
        "source": version.profile.source,
        "flags": version.flags,
        **encode_stored(version.profile.card),
    }
    return USERS.add_version(
        session, user, archive=pack_archive(version), summary=summary, actor=actor, action=action
    )


def load_user_version(user: str, row: VersionRow) -> UserVersion:
    """Verify and unpack the archive in `row`. A `DamagedModelError` has `user` in its details."""
    try:
        return unpack_archive(USERS.read_archive(user, row), UserVersion)
    except DamagedModelError as error:
        error.details["user"] = user
        raise


def read_learned_log(session: Session, row: VersionRow) -> LearnedLog:
    """Return the stored learned blocks of the version in `row`."""
    entries = session.execute(
        select(LearnedBlockRow.number, LearnedBlockRow.commands)
        .filter_by(version_id=row.id)
        .order_by(LearnedBlockRow.number)
    ).all()
    return LearnedLog([entry.commands for entry in entries], entries[-1].number if entries else 0)


def write_learned_log(
    session: Session, row: VersionRow, log: LearnedLog, *, last_stored_number: int = 0
) -> None:
    """Insert the blocks of `log` after `last_stored_number`, and delete blocks older than `log`."""
    first_number = log.last_number - len(log.blocks) + 1
    session.execute(
        delete(LearnedBlockRow)
        .filter_by(version_id=row.id)
        .where(LearnedBlockRow.number < first_number)
    )
    session.add_all(
        LearnedBlockRow(version_id=row.id, number=number, commands=block)
        for number, block in enumerate(log.blocks, first_number)
        if number > last_stored_number
    )
