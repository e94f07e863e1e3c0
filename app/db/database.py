"""The registry's engine, transactions and migrations, and the translation of database errors."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    create_engine,
    event,
    exc,
    func,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.orm import Session
lazy from alembic.command import upgrade
lazy from alembic.config import Config

import picket.migrations
from picket.app.errors import ConflictError, DiskFullError, UnavailableError
from picket.training.core.errors import InputError, PicketError

MIGRATIONS_DIRECTORY = Path(picket.migrations.__file__).parent
SQLITE_BUSY_TIMEOUT_SECONDS = 30
POSTGRES_CONNECT_ARGS = {
    # A transaction pooler such as PgBouncer does not keep prepared statements between transactions.
    "prepare_threshold": None,
    # With a SQL_ASCII database's default encoding, the driver would return text as bytes.
    "client_encoding": "utf8",
    "connect_timeout": 3,
    # Without these, a query to an unreachable host blocks for the kernel's 15-minute timeout.
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,  # milliseconds
}
POSTGRES_DISK_FULL_SQLSTATE = "53100"


class Database:
    """A connection pool for the registry. Opening it applies any pending migrations."""

    def __init__(self, url: str) -> None:
        self.engine = _create_engine(parse_url(url))
        self._write_engine = self.engine.execution_options(is_write=True)
        try:
            self._migrate_schema()
        except PicketError:
            self.close()
            raise

    def begin_read(self) -> AbstractContextManager[Session]:
        """Begin a transaction that takes no write lock."""
        return _begin_transaction(self.engine)

    def begin_write(self) -> AbstractContextManager[Session]:
        """Begin a transaction that commits when the block exits, or rolls back if it raises."""
        return _begin_transaction(self._write_engine)

    def truncate_wal(self) -> None:
        """Remove committed deletions' data from SQLite's write-ahead log."""
        if self.engine.dialect.name == "sqlite":
            with closing(self.engine.raw_connection()) as connection:
                connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self.engine.dispose()

    def _migrate_schema(self) -> None:
        with self.begin_read() as session:
            if _is_schema_current(session.connection()):
                return
        with self.begin_write() as session:
            acquire_lock(session, "migrations")
            config = Config(attributes={"connection": session.connection()})
            config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
            upgrade(config, "head")
        # A migration may have deleted secrets.
        self.truncate_wal()


def acquire_lock(session: Session, name: str) -> None:
    """Hold the lock `name` until the write transaction ends. SQLite already serialises writers."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))


def parse_url(database_url: str) -> URL:
    """Parse the URL of a SQLite file or a PostgreSQL database, or raise `InputError`."""
    try:
        url = make_url(database_url)
    except exc.ArgumentError, ValueError:
        raise _build_url_error("is not a valid URL") from None
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise _build_url_error("must name a file")
    # libpq also accepts the scheme `postgres`, which hosting providers commonly use.
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    return url


def _build_url_error(message: str) -> InputError:
    # The URL itself is omitted because it may contain a password.
    return InputError(
        f"PICKET_DATABASE_URL {message}; an example is sqlite:///picket.db",
        code="invalid_database_url",
    )


def _is_schema_current(connection: Connection) -> bool:
    """Return whether all migrations are applied. Raise `ConflictError` for an unknown revision."""
    if not inspect(connection).has_table("alembic_version"):
        return False
    # Reading the revisions from file names avoids importing Alembic in every command.
    paths = MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")
    known_revisions = sorted(path.name.partition("_")[0] for path in paths)
    revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if revision is not None and revision not in known_revisions:
        raise ConflictError(
            f"the registry was written by a newer release (revision {revision}; this release "
            f"supports up to {known_revisions[-1]}) and was not modified; upgrade Picket",
            code="unknown_schema_revision",
            revision=revision,
        )
    return bool(revision == known_revisions[-1])


@contextmanager
def _begin_transaction(engine: Engine) -> Iterator[Session]:
    try:
        with Session(engine, expire_on_commit=False) as session, session.begin():
            yield session
    except exc.DataError as error:
        raise InputError(
            f"the registry cannot store this value: {_get_driver_message(error)}",
            code="unstorable_value",
        ) from error
    except exc.IntegrityError, exc.ProgrammingError:
        raise
    except (exc.DBAPIError, exc.TimeoutError) as error:
        driver_error = getattr(error, "orig", None)
        if (
            getattr(driver_error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            or getattr(driver_error, "sqlstate", None) == POSTGRES_DISK_FULL_SQLSTATE
        ):
            raise DiskFullError("the registry's disk is full; nothing was changed") from error
        message = _get_driver_message(error)
        raise UnavailableError(f"the registry is unavailable: {message}") from error


def _get_driver_message(error: exc.SQLAlchemyError) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _create_engine(url: URL) -> Engine:
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise _build_url_error("must name a SQLite or PostgreSQL database")
    try:
        if url.get_backend_name() == "sqlite":
            return _create_sqlite_engine(url)
        return create_engine(
            url, connect_args=POSTGRES_CONNECT_ARGS, pool_pre_ping=True, hide_parameters=True
        )
    except exc.ArgumentError, ValueError:
        raise _build_url_error("is not a valid URL") from None
    except ImportError as error:
        raise InputError(
            "the PostgreSQL driver is missing; install picket-ids[postgres]", code="missing_extra"
        ) from error
    except OSError as error:
        raise UnavailableError(f"cannot open the registry: {error}") from error


def _create_sqlite_engine(url: URL) -> Engine:
    path = Path(str(url.database))
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite's journal files inherit the mode of the database file.
        path.touch(mode=0o600)
    connect_args = {"timeout": SQLITE_BUSY_TIMEOUT_SECONDS}
    engine = create_engine(url, connect_args=connect_args, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        for pragma in ("foreign_keys = ON", "secure_delete = ON", "synchronous = FULL"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def emit_begin(connection: Connection) -> None:
        if not connection.get_execution_options().get("is_write"):
            connection.exec_driver_sql("BEGIN")
            return
        # Only writers set the journal mode, so that a rejected database is not modified.
        _enable_write_ahead_log(connection)
        # IMMEDIATE waits for the write lock; upgrading a read lock later would fail if contended.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    return engine


def _enable_write_ahead_log(connection: Connection) -> None:
    try:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    except exc.OperationalError as error:
        # This pragma ignores the busy timeout. The next write transaction retries it.
        if getattr(error.orig, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
            raise
