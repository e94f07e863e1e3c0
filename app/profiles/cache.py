"""The in-process cache of live user profiles, so that scoring needs no database access."""

import logging
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from picket.app.db.database import Database
from picket.app.db.tables import ModelRow, SharedProfileStateRow, UserStateRow, VersionRow
from picket.app.errors import NotFoundError, UnavailableError
from picket.app.profiles.hash_key import HashKeyError, load_name_hasher
from picket.app.profiles.store import USERS, load_user_version, read_learned_log
from picket.training.commands.metadata import CommandSource, EventId
from picket.training.commands.redaction import NameHasher
from picket.training.core.errors import DamagedModelError
from picket.training.masquerade.options import BLOCK_LENGTH
from picket.training.masquerade.scorer import ProfileScorer

logger = logging.getLogger("app.profiles.cache")

MAX_CACHED_PROFILES = 12_000
MAX_PRELOAD_SECONDS = 0.15


@dataclass(frozen=True, slots=True)
class ServedProfile:
    """A user's live version and learned blocks at registry `revision`, prepared for scoring."""

    user: str
    revision: int
    version: int
    learned_block_count: int
    method: str
    source: CommandSource
    flags: bool
    uses_argv0: bool
    event_range: tuple[EventId, EventId] | None
    executed_names: tuple[str, ...]
    """The names in a profile trained on audit logs. They are programs, so they need no hashing."""
    hash_name: NameHasher
    scorer: ProfileScorer


def load_profile(session: Session, user: str) -> ServedProfile:
    """Load the live version of `user` from the database, or raise `NotFoundError`."""
    result = session.execute(
        select(VersionRow, UserStateRow.revision)
        .select_from(ModelRow)
        .join(VersionRow)
        .join(UserStateRow, UserStateRow.model_id == ModelRow.id)
        .where(ModelRow.kind == USERS.kind, ModelRow.name == user)
        .where(VersionRow.number == ModelRow.live_version)
        .options(undefer(VersionRow.archive))
    ).first()
    if result is None:
        raise USERS.build_not_found_error(user)
    row, revision = result
    version, log = load_user_version(user, row), read_learned_log(session, row)
    hash_name = load_name_hasher(session)
    is_audit_profile = version.source == "auditd"
    return ServedProfile(
        user=user,
        revision=revision,
        version=row.number,
        learned_block_count=log.last_number,
        method=version.profile.method,
        source=version.source,
        flags=version.flags,
        uses_argv0=is_audit_profile and version.uses_argv0,
        event_range=version.event_range,
        executed_names=tuple(map(sys.intern, version.profile.names)) if is_audit_profile else (),
        hash_name=hash_name,
        scorer=ProfileScorer(version.profile, log.blocks, hash_name),
    )


class ProfileCache:
    """A thread-safe cache of up to `capacity` profiles, with first-in, first-out eviction."""

    def __init__(self, database: Database, capacity: int = MAX_CACHED_PROFILES) -> None:
        self._database = database
        self._capacity = capacity
        self._profiles: dict[str, ServedProfile] = {}
        self._preload_stack: dict[str, None] = {}
        self._revision = 0
        self._erasure_count = 0
        self._state_lock = threading.Lock()
        self._refresh_lock = threading.Lock()

    def get_cached_profile(self, user: str) -> ServedProfile | None:
        """Return the profile of `user` if it is cached, without blocking."""
        return self._profiles.get(user)

    def get_profile(self, user: str) -> ServedProfile:
        """Return the profile of `user`, loading it from the database on a cache miss."""
        if profile := self._profiles.get(user):
            return profile
        with self._database.begin_read() as session:
            loaded_revision = session.execute(select(SharedProfileStateRow.revision)).scalar_one()
            profile = load_profile(session, user)
        # Load the compiled kernel now, so that callers of `get_cached_profile` never wait for it.
        profile.scorer.score_block([""] * BLOCK_LENGTH)
        self.put_if_current(profile, loaded_revision)
        return profile

    def put_if_current(self, profile: ServedProfile, loaded_revision: int) -> None:
        """Cache `profile`, which was loaded at registry revision `loaded_revision`.

        If the cache has already processed a later revision, the profile may be stale, so the user
        is evicted and queued for reloading instead.
        """
        with self._state_lock:
            cached_profile = self._profiles.get(profile.user)
            if cached_profile and cached_profile.revision >= profile.revision:
                return
            if loaded_revision < self._revision:
                self._profiles.pop(profile.user, None)
                self._preload_stack[profile.user] = None
                return
            self._profiles[profile.user] = profile
            if len(self._profiles) > self._capacity:
                del self._profiles[next(iter(self._profiles))]

    def refresh_profiles(self, max_preload_seconds: float = MAX_PRELOAD_SECONDS) -> None:
        """Evict stale profiles, then preload uncached users, most recently changed first."""
        self.evict_stale_profiles()
        deadline = time.monotonic() + max_preload_seconds
        while time.monotonic() < deadline and len(self._profiles) < self._capacity:
            with self._state_lock:
                if not self._preload_stack:
                    return
                user, _ = self._preload_stack.popitem()
            try:
                with suppress(NotFoundError):
                    self.get_profile(user)
            except DamagedModelError as error:
                logger.error("%s", error)
            except HashKeyError as error:
                # Connection models need no key, so the server keeps running.
                logger.error("%s", error)
                with self._state_lock:
                    self._preload_stack.clear()
            except UnavailableError:
                with self._state_lock:
                    self._preload_stack[user] = None
                raise

    def evict_stale_profiles(self) -> None:
        """Evict users changed or erased since the last call. Queue changed users for preloading."""
        with self._refresh_lock:
            with self._database.begin_read() as session:
                revision, erasure_count = session.execute(
                    select(SharedProfileStateRow.revision, SharedProfileStateRow.erasures)
                ).one()
                if revision == self._revision:
                    return
                # An erased user has no row, and restoring a backup decreases the revision.
                is_full_scan = erasure_count != self._erasure_count or revision < self._revision
                user_revisions = _read_revisions(session, 0 if is_full_scan else self._revision)
            with self._state_lock:
                if is_full_scan:
                    for user in self._profiles.keys() - user_revisions.keys():
                        del self._profiles[user]
                for user, user_revision in user_revisions.items():
                    profile = self._profiles.get(user)
                    if profile is None or profile.revision != user_revision:
                        self._profiles.pop(user, None)
                        self._preload_stack.pop(user, None)
                        self._preload_stack[user] = None
                self._revision, self._erasure_count = revision, erasure_count


def _read_revisions(session: Session, after_revision: int) -> dict[str, int]:
    """Return the revision of each user who changed after `after_revision`, in ascending order."""
    rows = session.execute(
        select(ModelRow.name, UserStateRow.revision)
        .join(UserStateRow)
        .where(UserStateRow.revision > after_revision)
        .order_by(UserStateRow.revision)
    )
    return dict(rows.all())
