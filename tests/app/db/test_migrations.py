import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from picket.app.db.tables import Base
from tests.postgres import find_postgres_program

OPEN_AFTER_STDIN_CLOSES_SCRIPT = """
import sys, alembic.command
from picket.app.db.database import Database
print("ready", flush=True)
sys.stdin.read()
Database(sys.argv[1]).close()
"""


@pytest.mark.both_databases
def test_migrations_match_the_orm_tables(database):
    with database.begin_read() as session:
        assert (
            compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
        )


@pytest.mark.both_databases
def test_concurrent_processes_can_migrate_an_empty_database(database_url):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", OPEN_AFTER_STDIN_CLOSES_SCRIPT, database_url],
            stdin=PIPE,
            stdout=PIPE,
        )
        for _ in range(4)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    for process in processes:
        process.stdout.close()
    assert [process.wait() for process in processes] == [0] * 4


@pytest.mark.both_databases
def test_database_from_a_newer_release_is_rejected_unmodified(database, database_url, cli):
    with database.begin_write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    database.close()

    def dump_database():
        if database.engine.name == "sqlite":
            return Path(database.engine.url.database).read_bytes()
        dump = subprocess.check_output(
            [find_postgres_program("pg_dump"), database_url]
        ).splitlines()
        return [line for line in dump if not line.startswith((b"\\restrict", b"\\unrestrict"))]

    original_dump = dump_database()
    for command in (["keys", "create", "me", "--scope", "admin"], ["serve"]):
        assert "9999" in cli(*command, code=1).stderr
    assert dump_database() == original_dump
