"""The hash key is stored outside the registry, and older registries are migrated to that."""

import hashlib
import json
import os
import shutil
import subprocess
from contextlib import closing

import httpx
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from picket.app.db.database import MIGRATIONS_DIRECTORY, Database
from picket.app.db.tables import Base
from picket.app.errors import ConflictError
from picket.app.profiles.cache import ProfileCache
from picket.app.profiles.enrolment import decode_history_chunk, enrol_users
from picket.app.profiles.lifecycle import UserExport, export_user, import_user
from picket.app.profiles.store import LearnedLog, UserVersion
from picket.training.commands.histories import History
from picket.training.commands.redaction import make_name_hasher, redact_names
from picket.training.core.archive import pack_archive
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.options import EnrolOptions
from picket.training.masquerade.scorer import ProfileScorer
from tests.processes import PICKET_EXECUTABLE, run_server

PASSWORD = "letmein"


@pytest.fixture(autouse=True)
def key_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("host") / "keys"
    monkeypatch.setenv("PICKET_HASH_KEY_DIRECTORY", str(directory))
    return directory


@pytest.fixture
def history(sample_commands):
    """A history in which a frequent command is replaced by a password."""
    return [PASSWORD if name == "git" else name for name in sample_commands["alice"][0]]


def dump_registry(database):
    with database.begin_read() as session:
        tables = Base.metadata.sorted_tables
        return repr([[tuple(row) for row in session.execute(table.select())] for table in tables])


def read_sqlite_files(directory):
    return b"".join(path.read_bytes() for path in directory.glob("registry.db*"))


def score_block(database, block):
    return ProfileCache(database).get_profile("alice").scorer.score_block(block).score


def test_key_is_private_and_absent_from_registry_backup_and_export(
    api, cli, enrol_user, history, key_directory, tmp_path
):
    enrol_user(commands=history)
    cli("backup", tmp_path / "backup")
    [key_path] = key_directory.iterdir()
    assert key_path.stat().st_mode & 0o077 == key_directory.stat().st_mode & 0o077 == 0
    key = bytes.fromhex(key_path.read_text())
    export = api.get("/users/alice/export").content
    for content in (read_sqlite_files(tmp_path), (tmp_path / "backup").read_bytes(), export):
        assert make_name_hasher(key)(PASSWORD).encode() in content
        assert not any(secret in content for secret in (key, key.hex().encode(), PASSWORD.encode()))


def test_server_without_key_reports_it_until_the_file_is_copied(
    api, enrol_user, post_json, history, key_directory, tmp_path
):
    enrol_user(commands=history)
    expected = post_json("/masquerade/alice", commands=history[:100])
    [key_path], other_directory = key_directory.iterdir(), tmp_path / "other-host"
    other_directory.mkdir()
    with run_server("serve", env={"PICKET_HASH_KEY_DIRECTORY": str(other_directory)}) as server:

        def post(path, commands):
            body = {"commands": commands}
            return httpx.post(server.url + path, json=body, headers=api.headers, timeout=120)

        for content in (None, "00" * 32, "not hexadecimal"):
            if content:
                (other_directory / key_path.name).write_text(content)
            for response in (
                post("/masquerade/alice", history[:100]),
                post("/users/bob/versions", history),
            ):
                assert (response.status_code, response.json()["code"]) == (503, "hash_key_missing")
                assert key_path.name in response.json()["detail"]
        shutil.copy(key_path, other_directory)
        assert post("/masquerade/alice", history[:100]).json() == expected


def test_lost_key_is_replaced_after_all_users_are_erased(cli, history, key_directory, tmp_path):
    (path := tmp_path / "alice.txt").write_text("\n".join(history))
    cli("train", "commands", path)
    shutil.rmtree(key_directory)
    # Another process, because this one has the key in memory.
    arguments = [PICKET_EXECUTABLE, "train", "commands", path]
    assert subprocess.run(arguments, capture_output=True).returncode == 1
    cli("users", "erase", "alice")
    assert subprocess.run(arguments, capture_output=True).returncode == 0


def test_import_adopts_available_key_and_rejects_profile_that_needs_another(
    database, history, key_directory, tmp_path
):
    enrol_users(database, {"alice": History(history)}, EnrolOptions(), actor="test")
    with database.begin_read() as session:
        archive = export_user(session, "alice")
    with closing(Database(f"sqlite:///{tmp_path / 'empty.db'}")) as target:
        with target.begin_write() as session:
            assert import_user(session, "alice", archive, actor="test").warnings == []
        assert score_block(target, history[:100]) == score_block(database, history[:100])
    with closing(Database(f"sqlite:///{tmp_path / 'used.db'}")) as target:
        enrol_users(target, {"bob": History(history)}, EnrolOptions(), actor="test")
        with pytest.raises(ConflictError) as raised, target.begin_write() as session:
            import_user(session, "alice", archive, actor="test")
    assert raised.value.code == "hash_key_mismatch"


def test_import_hashes_plaintext_of_earlier_release(database, history):
    profile = enrol_histories({"alice": history})["alice"]
    log = LearnedLog([history[:100]], 1)
    archive = pack_archive(UserExport(UserVersion(profile, False, "hidden:00000000"), log))
    with database.begin_write() as session:
        import_user(session, "alice", archive, actor="test")
    assert PASSWORD not in dump_registry(database)
    expected = ProfileScorer(profile, log.blocks).score_block(history[100:200]).score
    assert score_block(database, history[100:200]) == pytest.approx(expected, abs=1e-5)


def insert_row(connection, table_name, **values):
    """Insert a row, with a placeholder in each other column that requires a value."""
    table = sa.Table(table_name, sa.MetaData(), autoload_with=connection)
    for column in table.columns:
        if not column.nullable and column.name not in values:
            is_time = isinstance(column.type, sa.DateTime)
            is_json = isinstance(column.type, sa.JSON)
            placeholder = sa.func.now() if is_time else {} if is_json else column.type.python_type()
            values[column.name] = placeholder
    connection.execute(table.insert().values(values))


@pytest.mark.both_databases
@pytest.mark.parametrize("method", ["default", "one-class-nb-multinomial"])
def test_migration_removes_key_and_plaintext_and_keeps_scores(
    database_url, history, method, key_directory, tmp_path
):
    key, block = os.urandom(32), history[:100]
    hash_name = make_name_hasher(key)
    histories = dict.fromkeys(("alice", "bob"), history)
    profile = enrol_histories(histories, options=EnrolOptions(method), hash_name=hash_name)["alice"]
    archive = pack_archive(UserVersion(profile, False, hash_name("")))
    checksum, reasons = hashlib.sha256(archive).hexdigest(), [{"command": PASSWORD}]
    chunk = json.dumps({"alice": {"commands": history, "source": "shell"}}).encode()
    chunk_checksum = hashlib.sha256(chunk).hexdigest()
    url = database_url.replace("postgresql:", "postgresql+psycopg:")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA secure_delete = ON")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(config, "0005")
        update = sa.text("UPDATE profiles_shared SET hash_key = :key, revision = 1")
        connection.execute(update, {"key": key})
        version = {"archive": archive, "sha256": checksum, "summary": {"source": "plain"}}
        for table_name, values in {
            "models": {"id": 1, "kind": "user", "name": "alice", "live_version": 1},
            "versions": {"id": 1, "model_id": 1, "number": 1, **version},
            "user_states": {"model_id": 1, "revision": 1, "pending": [PASSWORD]},
            "learned_blocks": {"version_id": 1, "number": 1, "commands": block},
            "scored_blocks": {"model_id": 1, "verdict": {"reasons": reasons}},
            "alerts": {"id": 1, "kind": "masquerade", "severity": "high", "user_name": "alice"},
            "alert_evidence": {"alert_id": 1, "reasons": reasons, "samples": []},
            "datasets": {"id": 1, "sha256": chunk_checksum},
            "dataset_chunks": {"dataset_id": 1, "user": "alice", "content": chunk},
        }.items():
            insert_row(connection, table_name, **values)

    with closing(Database(database_url)) as database:
        expected = ProfileScorer(profile, [block], hash_name).score_block(history[100:200]).score
        assert score_block(database, history[100:200]) == expected
        dump, files = dump_registry(database), read_sqlite_files(tmp_path)
        with database.begin_read() as session:
            stored_chunk = session.scalar(sa.text("SELECT content FROM dataset_chunks"))
    assert not any(secret in dump for secret in (PASSWORD, checksum, chunk_checksum))
    assert not any(secret in files for secret in (PASSWORD.encode(), key))
    assert [path.read_text().strip() for path in key_directory.iterdir()] == [key.hex()]
    hashed_history = redact_names(history, hash_name, is_user_input=True)
    assert decode_history_chunk(stored_chunk) == {"alice": History(hashed_history, "shell")}
