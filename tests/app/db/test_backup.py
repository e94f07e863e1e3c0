import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest

from picket.app.auth import KeyCache
from picket.app.db.backup import create_backup, restore_backup
from picket.app.db.database import Database
from picket.app.registry.models import load_model
from picket.training.core.archive import pack_archive
from picket.training.core.errors import PicketError
from tests.postgres import find_postgres_program
from tests.workloads import get_job, run_queued_jobs, submit_enrolments


def assert_registry_restored(url, model, key, monkeypatch):
    """Assert that the registry at `url` has the model, the key and a runnable queued job."""
    monkeypatch.setenv("PICKET_DATABASE_URL", url)
    with closing(Database(url)) as restored:
        with restored.begin_read() as session:
            assert load_model(session, "default")[0].archive == pack_archive(model)
        assert KeyCache(restored).authenticate_key(key).scope == "admin"
        run_queued_jobs(restored)
        assert get_job(restored, 1).status == "succeeded"
        assert submit_enrolments(restored) == [2]


def get_error_code(function, *arguments, **options):
    with pytest.raises(PicketError) as raised:
        function(*arguments, **options)
    return raised.value.code


def set_future_revision(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")


def test_open_sqlite_registry_is_backed_up_and_restored(
    live_model, api, database, database_url, create_api_key, cli, tmp_path, monkeypatch
):
    key, backup = create_api_key(), tmp_path / "backup.db"
    submit_enrolments(database)
    cli("backup", backup)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert get_error_code(create_backup, database_url, backup) == "file_exists"

    api.delete("/models/default").raise_for_status()
    assert "--replace" in cli("restore", backup, code=1).stderr
    cli("restore", backup, "--replace")
    assert api.get("/models/default").status_code == 200

    new_url = f"sqlite:///{tmp_path / 'new' / 'registry.db'}"
    monkeypatch.setenv("PICKET_DATABASE_URL", new_url)
    cli("restore", backup)
    assert stat.S_IMODE((tmp_path / "new" / "registry.db").stat().st_mode) == 0o600
    assert_registry_restored(new_url, live_model, key, monkeypatch)


@pytest.mark.parametrize("defect", ["truncated", "empty", "newer"])
def test_invalid_backup_does_not_modify_the_registry(
    live_model, database_url, cli, tmp_path, defect
):
    backup = tmp_path / "backup.db"
    cli("backup", backup)
    if defect == "newer":
        set_future_revision(backup)
    else:
        backup.write_bytes(backup.read_bytes()[: 0 if defect == "empty" else -9000])
    expected_code = "unknown_schema_revision" if defect == "newer" else "invalid_backup"
    assert get_error_code(restore_backup, database_url, backup, replace=True) == expected_code
    assert "default" in cli("models", "list").stdout


@pytest.mark.parametrize("defect", ["overwritten", "truncated", "newer"])
def test_restore_replaces_an_unreadable_registry(live_model, cli, tmp_path, monkeypatch, defect):
    backup, registry = tmp_path / "backup.db", tmp_path / "broken.db"
    cli("backup", backup)
    content = backup.read_bytes()
    content_by_defect = {
        "overwritten": b"?" * 4096 + content[4096:],
        "truncated": content[:9000],
        "newer": content,
    }
    registry.write_bytes(content_by_defect[defect])
    if defect == "newer":
        set_future_revision(registry)
    monkeypatch.setenv("PICKET_DATABASE_URL", f"sqlite:///{registry}")
    cli("models", "list", code=1)
    assert "--replace" in cli("restore", backup, code=1).stderr
    cli("restore", backup, "--replace")
    assert "default" in cli("models", "list").stdout


def test_backup_rejects_an_empty_registry_and_a_missing_directory(database_url, cli, tmp_path):
    backup = tmp_path / "backup.db"
    assert get_error_code(create_backup, database_url, backup) == "empty_registry"
    assert not (tmp_path / "registry.db").exists()
    cli("models", "list")
    assert get_error_code(create_backup, database_url, backup) == "empty_registry"
    cli("keys", "create", "ops", "--scope", "admin")
    invalid_path = tmp_path / "missing" / "backup.db"
    assert get_error_code(create_backup, database_url, invalid_path) == "directory_not_found"
    assert "registry.db" in cli("backup", backup).stderr


@pytest.mark.parametrize("url", ["picket.db", "sqlite://"])
def test_backup_rejects_an_invalid_database_url(cli, tmp_path, monkeypatch, url):
    monkeypatch.setenv("PICKET_DATABASE_URL", url)
    assert get_error_code(create_backup, url, tmp_path / "backup.db") == "invalid_database_url"
    assert "PICKET_DATABASE_URL" in cli("models", "list", code=1).stderr


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_postgresql_registry_is_restored_with_the_documented_commands(
    live_model, database, database_url, create_api_key, shared_cluster, cli, tmp_path, monkeypatch
):
    key, dump, new_url = (
        create_api_key(),
        tmp_path / "picket.dump",
        shared_cluster.create_database(),
    )
    submit_enrolments(database)
    assert "pg_dump" in cli("backup", dump, code=1).stderr
    subprocess.check_call(
        [find_postgres_program("pg_dump"), "--format=custom", "--file", dump, database_url]
    )
    options = ["--single-transaction", "--no-owner", "--dbname", new_url]
    subprocess.check_call([find_postgres_program("pg_restore"), *options, dump])
    assert_registry_restored(new_url, live_model, key, monkeypatch)
