import io
import json
import zipfile

import pytest
from sqlalchemy import func, select

from picket.app.cli.backend import Backend
from picket.app.db.tables import Base
from picket.app.demo import enrol_sample_users
from picket.training.commands.histories import History

SCORE_PATH = "/masquerade/alice"


def test_enrolling_user_does_not_change_other_users_scores(
    enrol_user, post_json, sample_commands, evaluation_commands
):
    enrol_user()
    initial_verdict = post_json(SCORE_PATH, commands=evaluation_commands[:100])
    assert enrol_user("bob", sample_commands["bob"][0])["other_users"] == 1
    assert enrol_user("carol", sample_commands["carol"][0], source="auditd")["other_users"] == 0
    assert enrol_user()["other_users"] == 1
    assert post_json(SCORE_PATH, commands=evaluation_commands[:100]) == initial_verdict


@pytest.mark.both_databases
def test_new_version_has_empty_log_and_rollback_restores_old_log(
    enrol_user, post_json, evaluation_commands
):
    enrol_user()
    post_json(f"{SCORE_PATH}/observe", commands=evaluation_commands[:1005])
    verdict_after_learning = post_json(SCORE_PATH, commands=evaluation_commands[-100:])
    assert not enrol_user(commands=evaluation_commands)["live"]
    assert post_json(SCORE_PATH, commands=evaluation_commands[-100:]) == verdict_after_learning
    promoted = post_json("/users/alice/promote", version=2)
    assert (promoted["version"], promoted["learned"], promoted["pending"]) == (2, 0, 5)
    assert post_json(SCORE_PATH, commands=evaluation_commands[-100:])["version"] == 2
    post_json("/users/alice/rollback")
    assert post_json(SCORE_PATH, commands=evaluation_commands[-100:]) == verdict_after_learning
    post_json("/users/alice/rollback", 409)
    post_json("/users/alice/promote", 404, version=3)


@pytest.mark.both_databases
def test_user_list_supports_pagination_and_search(api, post_json, sample_commands):
    history = {"commands": sample_commands["alice"][0]}
    users = dict.fromkeys(["anna", "bob", "c%", "hanna"], history) | {"new": {"commands": ["ls"]}}
    assert list(post_json("/users", 201, users=users)["skipped"]) == ["new"]

    def get_page(**query):
        page = api.get("/users", params=query).json()
        return [user["user"] for user in page["users"]], page["total"], page["next"]

    assert get_page(limit=2) == (["anna", "bob"], 4, "bob")
    assert get_page(limit=2, after="bob") == (["c%", "hanna"], 4, None)
    assert get_page(search="ANN") == (["anna", "hanna"], 2, None)
    assert get_page(search="%") == (["c%"], 1, None)


@pytest.mark.both_databases
def test_erasure_deletes_all_user_rows_except_audit_log(
    api, database, enrol_user, post_json, sample_commands, evaluation_commands, intrusion
):
    history = [*sample_commands["alice"][0], *["medusa"] * 5]
    enrol_user(commands=history)
    api.post(
        "/datasets?name=h&kind=commands&user=alice", content="\n".join(history)
    ).raise_for_status()
    post_json(
        f"{SCORE_PATH}/observe",
        commands=[*evaluation_commands[:1000], *intrusion, "medusa"],
        id="a",
    )
    assert api.delete("/users/alice").status_code == 204
    post_json(SCORE_PATH, 404, commands=intrusion)
    with database.begin_read() as session:
        non_empty_tables = {
            name
            for name, table in Base.metadata.tables.items()
            if session.scalar(select(func.count()).select_from(table))
        }
    assert {name for name in non_empty_tables if "count" not in name} == {
        "audit",
        "keys",
        "profiles_shared",
    }


def test_erasure_removes_commands_from_sqlite_files(api, enrol_user, sample_commands, tmp_path):
    def read_database_files():
        return b"".join(file.read_bytes() for file in tmp_path.glob("registry.db*"))

    enrol_user(commands=[*sample_commands["alice"][0], *["medusa"] * 5])
    assert b"medusa" in read_database_files()
    api.delete("/users/alice")
    assert b"medusa" not in read_database_files()


def test_export_and_import_preserve_version_and_log(
    api, enrol_user, post_json, evaluation_commands
):
    enrol_user()
    post_json(f"{SCORE_PATH}/observe", commands=evaluation_commands[:1000])
    file = api.get("/users/alice/export").content
    assert api.post("/users/copy/import", content=file).json()["warnings"] == []
    original = post_json(SCORE_PATH, commands=evaluation_commands[-100:])
    assert post_json("/masquerade/copy", commands=evaluation_commands[-100:]) == original | {
        "user": "copy"
    }
    assert original["learned"] > 0
    assert zipfile.ZipFile(io.BytesIO(file)).testzip() is None
    assert api.post("/users/bad/import", content=file.replace(b"vim", b"mim")).status_code == 422
    assert api.get("/users/bad").status_code == 404


def test_cli_manages_user_from_enrolment_to_erasure(
    cli, sample_commands, evaluation_commands, tmp_path, monkeypatch
):
    user, history, file = "CORP\\jdoe", tmp_path / ".bash_history", tmp_path / "out.picket"
    history.write_text("\n".join(f"{name} -x y" for name in sample_commands["alice"][0]))
    assert "--user" in cli("train", "commands", history, code=1).stderr
    assert "800" in cli("train", "commands", history, "--user", user, "--first", 9, code=1).stderr
    cli("train", "commands", history, "--user", user, "--flags", "--false-alarm-budget", 0.02)
    assert "promote" in cli("users", "retrain", user, history, "--first", 1000).stderr
    second_version = json.loads(cli("users", "show", user, "--json").stdout)["versions"][1]
    assert (
        second_version["flags"],
        second_version["false_alarm_budget"],
        second_version["commands"],
    ) == (True, 0.02, 1000)
    assert "Version 2" in cli("users", "promote", user, 2).stdout
    assert "Version 1" in cli("users", "rollback", user).stdout
    cli("users", "undo", user)
    cli("users", "export", user, "-o", file)
    assert user in cli("users", "list").stdout
    cli("users", "erase", user)
    assert cli("users", "list").stdout == ""
    monkeypatch.setenv("PICKET_DATABASE_URL", f"sqlite:///{tmp_path / 'other.db'}")
    cli("train", "commands", history, "--user", "resident")
    assert "another registry" in cli("users", "import", "moved", file).stderr
    with Backend().open_client() as client:
        assert not client.users.score_block(
            "moved", [f"{name} -x" for name in evaluation_commands[:100]]
        ).masquerade
        assert client.users.score_block("moved", ["nmap"] * 100).masquerade


def test_client_enrols_users_and_observes_commands(
    database_url, sample_commands, evaluation_commands
):
    with Backend().open_client() as client:
        enrolled = client.users.enrol_users(
            {"alice": History(sample_commands["alice"][0], "shell")}
        )
        assert [(user.user, user.source) for user in enrolled.users] == [("alice", "shell")]
        assert (
            client.users.observe_commands(
                "alice", [*evaluation_commands[:100], "ls | wc"], id="a"
            ).pending
            == 2
        )


def test_demo_data_includes_masquerade_alert(database, api):
    victim = enrol_sample_users(database)[-1]
    assert victim in [alert["user"] for alert in api.get("/alerts").json()["alerts"]]
    assert api.get(f"/users/{victim}").json()["latest_block"]["masquerade"]
