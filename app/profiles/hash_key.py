"""Stores the key that hashes command names, in a file outside the registry.

The registry holds only the key's fingerprint, so a copy of the registry is not enough to
brute-force the hashes. Key files are named by fingerprint, so registries can share a directory.
"""

import re
import secrets
from functools import lru_cache
from pathlib import Path

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from picket.app.core.files import write_file_atomically
from picket.app.core.settings import load_settings
from picket.app.db.database import acquire_lock
from picket.app.db.tables import DatasetChunkRow, SharedProfileStateRow, UserStateRow
from picket.app.errors import UnavailableError
from picket.training.commands.redaction import HASH_PREFIX, NameHasher, make_name_hasher

KEY_BYTES = 32


class HashKeyError(UnavailableError):
    """The registry's hash key cannot be read or written on this host."""

    code = "hash_key_missing"


def compute_key_fingerprint(hash_name: NameHasher) -> str:
    """Return a value that identifies the key of `hash_name`: the hash of the empty string."""
    return hash_name("")


def read_key_fingerprint(session: Session) -> str | None:
    """Return the fingerprint of the registry's key, or None if no key has been created yet."""
    return session.execute(select(SharedProfileStateRow.key_fingerprint)).scalar_one()


def load_name_hasher(session: Session) -> NameHasher:
    """Return the hash function of a registry that has users, or raise `HashKeyError`."""
    return _load_key_file(read_key_fingerprint(session) or "")


def load_or_create_name_hasher(
    session: Session, preferred_fingerprint: str | None = None
) -> NameHasher:
    """Return the registry's hash function, within a write transaction.

    A registry that stores no hashes can change its key. It then uses the key with
    `preferred_fingerprint` if that key's file exists, else its current key if that file exists,
    else a new key.
    """
    acquire_lock(session, "hash-key")
    has_users = session.scalar(select(UserStateRow.model_id).limit(1))
    uploads = select(DatasetChunkRow.dataset_id).where(DatasetChunkRow.user.is_not(None))
    if has_users or session.scalar(uploads.limit(1)):
        return load_name_hasher(session)
    candidates = filter(None, (preferred_fingerprint, read_key_fingerprint(session)))
    fingerprint = next((value for value in candidates if _get_key_path(value).exists()), None)
    fingerprint = fingerprint or write_key_file(secrets.token_bytes(KEY_BYTES))
    session.execute(update(SharedProfileStateRow).values(key_fingerprint=fingerprint))
    return _load_key_file(fingerprint)


def write_key_file(key: bytes) -> str:
    """Store `key` durably in a file that only its owner can read, and return its fingerprint."""
    fingerprint = compute_key_fingerprint(make_name_hasher(key))
    path = _get_key_path(fingerprint)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file_atomically(path, f"{key.hex()}\n".encode(), fsync=True)
    except OSError as error:
        raise HashKeyError(
            f"cannot write the hash key to {path} ({error.strerror}); "
            "set PICKET_HASH_KEY_DIRECTORY to a persistent, writable directory",
            code="hash_key_not_writable",
        ) from error
    return fingerprint


@lru_cache(maxsize=4)
def _load_key_file(fingerprint: str) -> NameHasher:
    path = _get_key_path(fingerprint)
    try:
        hash_name = make_name_hasher(bytes.fromhex(path.read_text()))
        if compute_key_fingerprint(hash_name) == fingerprint:
            return hash_name
        cause = "it contains another key"
    except OSError as error:
        cause = str(error.strerror)
    except ValueError:
        cause = "it is damaged"
    raise HashKeyError(
        f"cannot read this registry's hash key from {path} ({cause}); copy {path.name} from the "
        "host that created it, or set PICKET_HASH_KEY_DIRECTORY"
    )


def _get_key_path(fingerprint: str) -> Path:
    # An imported file supplies its own fingerprint, which must not be able to name another path.
    name = re.sub(r"[^0-9a-f]", "", fingerprint.removeprefix(HASH_PREFIX))[:64]
    return load_settings().hash_key_directory / f"{name}.key"
