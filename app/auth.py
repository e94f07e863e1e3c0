"""API keys and console sessions.

Only the SHA-256 digest of a key or session token is stored. Each has 256 random bits, so a slow
password hash is unnecessary.
"""

import hashlib
import secrets
import threading
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from picket.app.db.audit import record_audit_event
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import KeyRow, SessionRow, get_utc_now
from picket.app.errors import AuthenticationError, ConflictError, NotFoundError
from picket.app.schemas.access import Caller, Scope
from picket.training.core.errors import InputError

NO_KEYS_MESSAGE = "no API key exists; create one with: picket keys create NAME --scope admin"
SESSION_LIFETIME = timedelta(hours=12)


def create_key(session: Session, caller: Caller, *, actor: str) -> str:
    """Create a key that authenticates as `caller`, and return it. It cannot be retrieved again.

    `actor` is the name recorded in the audit log.
    """
    name, scope = caller.name, caller.scope
    if caller.is_restricted and scope != Scope.INGEST:
        raise InputError(
            f"only an ingest key can be restricted to sensors or users; the scope is {scope}",
            code="restriction_requires_ingest_scope",
            scope=scope,
        )
    acquire_lock(session, "keys")
    if session.get(KeyRow, name):
        raise ConflictError(
            f"key {name!r} already exists; revoke it or use another name",
            code="key_exists",
            name=name,
        )
    key = f"picket_{secrets.token_hex(32)}"
    session.add(
        KeyRow(
            name=name,
            sha256=_hash_token(key),
            scope=scope,
            sensors=list(caller.sensors),
            users=list(caller.users),
        )
    )
    record_audit_event(
        session, actor=actor, action="create", kind="key", subject=name, detail=scope
    )
    return key


def list_keys(session: Session) -> Sequence[KeyRow]:
    return session.scalars(select(KeyRow).order_by(KeyRow.name)).all()


def revoke_key(session: Session, name: str, *, actor: str) -> None:
    """Delete the key called `name`, which also ends its console sessions."""
    acquire_lock(session, "keys")
    row = session.get(KeyRow, name)
    if row is None:
        raise NotFoundError(f"key {name!r} does not exist", code="key_not_found", name=name)
    session.delete(row)
    record_audit_event(session, actor=actor, action="revoke", kind="key", subject=name)


class KeyCache:
    """An in-memory copy of the key table, so that a valid key needs no database query."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._refresh_lock = threading.Lock()
        self._callers_by_digest: dict[str, Caller] = {}

    def refresh_keys(self) -> None:
        with self._refresh_lock, self._database.begin_read() as session:
            self._callers_by_digest = {row.sha256: _build_caller(row) for row in list_keys(session)}

    def get_cached_caller(self, key: str) -> Caller | None:
        return self._callers_by_digest.get(_hash_token(key))

    def authenticate_key(self, key: str) -> Caller:
        """Return the caller of `key`, or raise `AuthenticationError`.

        An empty `key` means that the request has no key. A cache miss queries the database,
        because the key may be newer than the last refresh.
        """
        if self.get_cached_caller(key) is None and (key or not self._callers_by_digest):
            self.refresh_keys()
        if caller := self.get_cached_caller(key):
            return caller
        if not self._callers_by_digest:
            raise AuthenticationError(NO_KEYS_MESSAGE, code="no_keys")
        if key:
            raise AuthenticationError("the API key is unknown or revoked", code="invalid_key")
        raise AuthenticationError(
            "an API key is required: send Authorization: Bearer KEY, "
            "or set PICKET_API_KEY for the picket command",
            code="missing_key",
        )


def open_session(database: Database, caller: Caller, lifetime: timedelta = SESSION_LIFETIME) -> str:
    """Delete expired console sessions, create one for the key of `caller` and return its token."""
    token = secrets.token_urlsafe(32)
    now = get_utc_now()
    row = SessionRow(sha256=_hash_token(token), key_name=caller.name, expires_at=now + lifetime)
    with database.begin_write() as session:
        session.execute(delete(SessionRow).where(SessionRow.expires_at < now))
        session.add(row)
    return token


def find_session_caller(database: Database, token: str) -> Caller | None:
    """Return the caller of a session, or None if it is unknown, expired or its key is revoked."""
    conditions = (SessionRow.sha256 == _hash_token(token), SessionRow.expires_at > get_utc_now())
    with database.begin_read() as session:
        row = session.scalar(select(KeyRow).join(SessionRow).where(*conditions))
        return _build_caller(row) if row else None


def close_session(database: Database, token: str) -> None:
    with database.begin_write() as session:
        session.execute(delete(SessionRow).filter_by(sha256=_hash_token(token)))


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _build_caller(row: KeyRow) -> Caller:
    return Caller(row.name, Scope(row.scope), tuple(row.sensors), tuple(row.users))
