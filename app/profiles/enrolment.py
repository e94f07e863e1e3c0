"""Redacts command histories, fits profiles on them, and stores the profiles as new versions."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import msgspec
from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from picket.app.db.database import Database
from picket.app.db.tables import ModelRow, VersionRow
from picket.app.profiles.hash_key import compute_key_fingerprint, load_or_create_name_hasher
from picket.app.profiles.lifecycle import store_versions
from picket.app.profiles.queries import describe_user_version
from picket.app.profiles.store import (
    USERS,
    UserVersion,
    load_user_version,
)
from picket.app.schemas.users import EnrolmentResponse
from picket.training.commands.histories import Histories, History, build_history
from picket.training.commands.metadata import CommandSource, validate_user_name
from picket.training.commands.redaction import NameHasher, redact_names
from picket.training.core.errors import DamagedModelError, InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.core.stored import decode_stored, encode_stored
from picket.training.masquerade.options import MIN_COMMANDS, EnrolOptions
from picket.training.masquerade.profile import Profile
lazy from picket.training.masquerade.enrolment import Population, enrol_histories

MAX_POPULATION_PROFILES = 200
"""The maximum number of stored profiles from which the rarity of commands is estimated."""


@dataclass(frozen=True)
class FittedProfiles:
    """Versions that are not stored yet, and the reason why each `skipped` user has none."""

    versions: dict[str, UserVersion]
    skipped: dict[str, str]


def enrol_users(
    database: Database,
    histories: Histories,
    options: EnrolOptions,
    *,
    actor: str,
    max_commands: int | None = None,
    promote: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> EnrolmentResponse:
    """Run `fit_profiles`, then `store_profiles` in one transaction."""
    fitted_profiles = fit_profiles(
        database, histories, options, max_commands=max_commands, progress=progress
    )
    with database.begin_write() as session:
        return store_profiles(session, fitted_profiles, actor=actor, promote=promote)


def fit_profiles(
    database: Database,
    histories: Histories,
    options: EnrolOptions,
    *,
    max_commands: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> FittedProfiles:
    """Fit a profile on the first `max_commands` commands of each history, without storing it.

    Each user's population is the other users with the same `source` and `flags`. Users with fewer
    than `MIN_COMMANDS` commands are skipped; if no user remains, `InputError` is raised.
    """
    valid_histories, skipped = _filter_short_histories(histories, max_commands)
    groups: dict[tuple[CommandSource, bool], dict[str, History]] = {}
    for user, history in valid_histories.items():
        groups.setdefault((history.source, history.flags), {})[validate_user_name(user)] = history
    with database.begin_write() as session:
        hash_name = load_or_create_name_hasher(session)
    fingerprint, versions = compute_key_fingerprint(hash_name), {}
    for (source, flags), group in groups.items():
        with database.begin_read() as session:
            other_profiles = _load_live_profiles(session, source, flags, valid_histories)
            population = Population.from_profiles(other_profiles, hash_name)
        profiles = enrol_histories(
            {user: redact_history(history, hash_name).commands for user, history in group.items()},
            population=population,
            options=options,
            source=source,
            hash_name=hash_name,
            progress=progress,
        )
        for user, profile in profiles.items():
            history = group[user]
            versions[user] = UserVersion(
                profile, flags, fingerprint, history.uses_argv0, history.event_range
            )
    return FittedProfiles(versions, skipped)


def store_profiles(
    session: Session, profiles: FittedProfiles, *, actor: str, promote: bool = False
) -> EnrolmentResponse:
    """Store new versions. Each becomes live if it is the user's first, or if `promote`."""
    rows = store_versions(session, profiles.versions, actor=actor, action="train", promote=promote)
    users = [
        describe_user_version(user, row, live=promote or row.number == 1)
        for user, row in rows.items()
    ]
    return EnrolmentResponse(users=users, skipped=profiles.skipped)


def redact_history(history: History, hash_name: NameHasher) -> History:
    """Return `history` with every name hashed that is not a known program name."""
    is_user_input = history.source != "auditd"
    commands = redact_names(history.commands, hash_name, is_user_input=is_user_input)
    return replace(history, commands=commands)


def encode_history_chunks(database: Database, histories: Histories) -> dict[str, bytes]:
    """Redact uploaded histories, and encode one dataset chunk per user so that each is erasable."""
    with database.begin_write() as session:
        hash_name = load_or_create_name_hasher(session)
    chunks = {}
    for user, history in histories.items():
        # The client may not have removed the arguments.
        history = build_history(history.commands, history.source, history.flags, history.event_ids)
        if history.commands:
            document = encode_stored(redact_history(history, hash_name))
            chunks[validate_user_name(user)] = msgspec.json.encode({user: document})
    if not chunks:
        raise InputError("the upload contains no commands", code="no_commands")
    return chunks


def decode_history_chunk(chunk: bytes) -> dict[str, History]:
    """Decode a JSON object that maps user names to histories."""
    documents = msgspec.json.decode(chunk, type=dict[str, Any])
    return {user: decode_stored(document, History) for user, document in documents.items()}


def _filter_short_histories(
    histories: Histories, max_commands: int | None
) -> tuple[dict[str, History], dict[str, str]]:
    """Return the truncated histories of sufficient length, and why each other was skipped."""
    if not histories:
        raise InputError("the input contains no commands", code="no_commands")
    valid_histories, skipped = {}, {}
    for user, history in histories.items():
        commands = history.commands[:max_commands]
        if len(commands) >= MIN_COMMANDS:
            valid_histories[user] = replace(history, commands=commands)
        else:
            skipped[user] = f"{len(commands):,} commands, and {MIN_COMMANDS:,} are needed"
    if not valid_histories:
        examples = (f"{user!r} has {reason}" for user, reason in islice(skipped.items(), 3))
        raise InputError(
            f"every history is too short: {'; '.join(examples)}", code="history_too_short"
        )
    return valid_histories, skipped


def _load_live_profiles(
    session: Session, source: CommandSource, flags: bool, excluded_users: Container[str]
) -> Iterator[Profile]:
    candidates = session.execute(
        select(ModelRow.name, VersionRow.id)
        .join(VersionRow)
        .where(ModelRow.kind == USERS.kind, VersionRow.number == ModelRow.live_version)
        .where(VersionRow.summary["source"].as_string() == source)
        .where(VersionRow.summary["flags"].as_boolean() == flags)
        .order_by(ModelRow.id)
    ).all()
    user_by_id = {version_id: user for user, version_id in candidates if user not in excluded_users}
    is_selected = VersionRow.id.in_(list(islice(user_by_id, MAX_POPULATION_PROFILES)))
    query = select(VersionRow).where(is_selected).options(undefer(VersionRow.archive))
    for row in session.scalars(query):
        # One damaged version must not prevent the enrolment of other users.
        with suppress(DamagedModelError):
            yield load_user_version(user_by_id[row.id], row).profile
