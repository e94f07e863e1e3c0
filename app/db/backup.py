"""Online backup and restore of a SQLite registry. PostgreSQL registries use pg_dump.

The registry is never opened as a `Database`, which would create a missing file, migrate an old
schema, and reject the corrupt or newer registry that a restore must replace.
"""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from sqlalchemy import URL

from picket.app.core.files import stage_file
from picket.app.db.database import Database, parse_url
from picket.app.errors import ConflictError, NotFoundError, UnavailableError
from picket.training.core.errors import InputError

_CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)


class _CorruptDatabaseError(UnavailableError):
    """The source or the target of a copy is not a valid SQLite database."""


def create_backup(database_url: str, target: Path) -> Path:
    """Copy the registry atomically to the new file `target`, and return the registry's path."""
    registry_path = _get_sqlite_path(database_url, postgres_tool="pg_dump")
    if _is_empty(registry_path):
        raise NotFoundError(
            f"registry {registry_path} is missing or empty; check PICKET_DATABASE_URL",
            code="empty_registry",
        )
    if target.exists():
        raise ConflictError(f"backup file {target} already exists", code="file_exists")
    if not target.parent.is_dir():
        raise InputError(f"directory {target.parent} does not exist", code="directory_not_found")
    with stage_file(target) as temporary_path:
        _copy_database(registry_path, temporary_path)
    return registry_path


def restore_backup(database_url: str, source: Path, *, replace: bool) -> Path:
    """Verify the backup `source`, copy it over the registry, and return the registry's path.

    A registry that is not empty is overwritten only if `replace` is true.
    """
    registry_path = _get_sqlite_path(database_url, postgres_tool="pg_restore")
    if not replace and not _is_empty(registry_path):
        raise ConflictError(
            f"registry {registry_path} is not empty; add --replace to overwrite it",
            code="registry_not_empty",
        )
    registry_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=registry_path.parent) as directory:
        copy_path = Path(directory, "backup")
        shutil.copyfile(source, copy_path)
        if message := _find_integrity_error(copy_path):
            raise InputError(
                f"{source} is not a valid registry backup: {message}", code="invalid_backup"
            )
        # Opening migrates a backup from an older release and rejects one from a newer release.
        Database(URL.create("sqlite", database=str(copy_path)).render_as_string()).close()
        try:
            _copy_database(copy_path, registry_path)
        except _CorruptDatabaseError:
            # Truncating, unlike deleting, preserves the file's owner when root runs the restore.
            registry_path.write_bytes(b"")
            _copy_database(copy_path, registry_path)
    return registry_path


def _is_empty(registry_path: Path) -> bool:
    """Return whether the registry is missing or has no audit entry; False if it is unreadable."""
    if not registry_path.exists() or not registry_path.stat().st_size:
        return True
    try:
        with closing(sqlite3.connect(registry_path)) as connection:
            return not connection.execute("SELECT 1 FROM audit LIMIT 1").fetchone()
    except sqlite3.Error:
        return False


def _find_integrity_error(path: Path) -> str | None:
    try:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("SELECT version_num, sha256 FROM alembic_version, versions LIMIT 0")
            (result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.Error as error:
        return str(error)
    return None if result == "ok" else result


def _copy_database(source: Path, target: Path) -> None:
    """Copy `source` to `target` in one transaction, with SQLite's backup API."""
    if not target.exists():
        target.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
            reader.backup(writer)
    except sqlite3.Error as error:
        is_corrupt = error.sqlite_errorcode in _CORRUPTION_ERROR_CODES
        error_type = _CorruptDatabaseError if is_corrupt else UnavailableError
        raise error_type(f"cannot copy the registry: {error}") from error


def _get_sqlite_path(database_url: str, *, postgres_tool: str) -> Path:
    url = parse_url(database_url)
    if url.get_backend_name() != "sqlite":
        raise InputError(
            f"this command requires SQLite; for a PostgreSQL registry, use {postgres_tool}",
            code="sqlite_required",
        )
    return Path(str(url.database))
