import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
from sqlalchemy import select

from picket.app.client.http import HttpSession
from picket.app.db.tables import BatchRow
from picket.app.errors import UnavailableError
from picket.app.follow.state import StateFile
from picket.training.core.errors import InputError
from picket.training.datasets.command_histories import generate_histories
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.app.alerts.factories import store_zeek_model
from tests.processes import PICKET_EXECUTABLE, find_free_port, run_server, stop_process, wait_until

SECRET = "hunter2-S3cret"


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def append_lines(path, rows):
    with path.open("ab") as file:
        file.writelines(rows)


def count_accepted_lines(database):
    with database.begin_read() as session:
        return sum(receipt["accepted"] for receipt in session.scalars(select(BatchRow.receipt)))


def generate_audit_lines(commands, uid=1000, first_serial=0):
    for serial, command in enumerate(commands, first_serial):
        header = f"msg=audit({1_767_600_000 + serial}.000:{serial}):"
        yield f"type=SYSCALL {header} syscall=59 success=yes auid={uid} uid=0\n".encode()
        yield f'type=EXECVE {header} argc=2 a0="/usr/bin/{command}" a1="-p{SECRET}"\n'.encode()


def test_lines_are_ingested_exactly_once_across_outage_and_kill(database, create_api_key, tmp_path):
    store_zeek_model(database)
    log_content = generate_zeek_log(1000, 1, [AttackSpec("half-open", 200)])
    header, rows = (
        log_content.splitlines(keepends=True)[:7],
        log_content.splitlines(keepends=True)[7:],
    )
    log, port = tmp_path / "conn.log", find_free_port()
    url, stderr_path = f"http://127.0.0.1:{port}", tmp_path / "stderr"

    def start_follower():
        options = ["--url", url, "--model", "zeek", "--sensor", "edge"]
        command = [PICKET_EXECUTABLE, "follow", log, *options]
        environment = os.environ | {"PICKET_API_KEY": create_api_key("ingest", sensors=("edge",))}
        with stderr_path.open("w") as stderr:
            return subprocess.Popen(command, env=environment, stderr=stderr)

    append_lines(log, header + rows[:300])
    follower = start_follower()
    try:
        wait_until(lambda: "Waiting for the server" in stderr_path.read_text())
        append_lines(log, rows[300:500])
        log.unlink()
        append_lines(log, header + rows[500:600])
        with run_server("serve", port=port):
            wait_until(lambda: count_accepted_lines(database) >= 600)
            append_lines(log, rows[600:700])
            follower.kill()
            follower.wait()
            log.rename(log.with_name("conn.log.1"))
            append_lines(log, header + rows[700:])
            follower = start_follower()
            wait_until(lambda: count_accepted_lines(database) >= 1200)
            follower.terminate()
            assert follower.wait(60) == 0
            assert count_accepted_lines(database) == 1200
            admin_headers = {"Authorization": f"Bearer {create_api_key()}"}
            httpx.post(
                f"{url}/ingest?model=zeek", content=log_content, headers=admin_headers, timeout=60
            )
            direct_alert, followed_alert = httpx.get(f"{url}/alerts", headers=admin_headers).json()[
                "alerts"
            ]
    finally:
        stop_process(follower)
    assert (followed_alert["count"], followed_alert["samples"]) == (
        direct_alert["count"],
        direct_alert["samples"],
    )


@pytest.fixture
def request_recorder(monkeypatch):
    """Record request bodies. Each True appended to `drop_flags` discards one response."""
    send_request, bodies, drop_flags = HttpSession.send_request, [], []

    def record_request(*arguments, **options):
        response = send_request(*arguments, **options)
        bodies.append(response.request.content)
        if drop_flags and drop_flags.pop():
            raise UnavailableError("the response was discarded")
        return response

    monkeypatch.setattr(HttpSession, "send_request", record_request)
    return bodies, drop_flags


def test_lost_response_causes_no_duplicates_and_errors_use_file_line_numbers(
    database, cli, request_recorder, tmp_path
):
    store_zeek_model(database)
    rows, log = generate_zeek_log(100).splitlines(keepends=True), tmp_path / "conn.log"
    append_lines(log, rows[:50])
    _, drop_flags = request_recorder
    drop_flags.append(True)
    cli("follow", log, "--once", "--model", "zeek", code=1)
    append_lines(log, [*rows[50:60], b"junk\n", *rows[60:]])
    assert "conn.log, line 61:" in cli("follow", log, "--once", "--model", "zeek").stderr
    assert count_accepted_lines(database) == 100
    cli("follow", log, "--once", "--model", "zeek")
    assert count_accepted_lines(database) == 100


def test_client_error_stops_shipping_without_losing_lines(database, cli, tmp_path):
    store_zeek_model(database)
    (log := tmp_path / "conn.log").write_bytes(generate_zeek_log(20))
    assert "'typo'" in cli("follow", log, "--once", "--model", "typo", code=1).stderr
    append_lines(log, [b"1767600000.5"])
    stderr = cli("follow", log, "--once", "--model", "zeek").stderr
    assert "connections: 20" in stderr
    assert str(log) in stderr
    assert count_accepted_lines(database) == 20


def test_audit_logs_are_shipped_without_arguments(
    database, cli, request_recorder, tmp_path, state_home
):
    history = next(iter(generate_histories(command_count=2000).values()))
    append_lines(history_path := tmp_path / "past.log", generate_audit_lines(history))
    cli("train", "commands", history_path, "--host", "web1")
    bodies, drop_flags = request_recorder
    log = tmp_path / "audit.log"
    intruder_lines = list(
        generate_audit_lines([f"tool{number % 30}" for number in range(300)], first_serial=5000)
    )
    append_lines(log, generate_audit_lines(["ls"] * 3, uid=1001, first_serial=4000))
    append_lines(log, generate_audit_lines(["cron"] * 2, uid=4294967295, first_serial=4500))
    append_lines(log, intruder_lines[:301])
    drop_flags.append(True)
    cli("follow", log, "--once", "--host", "web1", code=1)
    append_lines(log, intruder_lines[301:-1])
    stderr = cli("follow", log, "--once", "--host", "web1").stderr
    assert "Skipping the commands of 1001@web1" in stderr
    assert "commands: 299" in stderr
    assert "no login user: 2" in stderr
    append_lines(log, intruder_lines[-1:])
    cli("follow", log, "--once", "--host", "web1")
    [alert] = json.loads(cli("alerts", "list", "--json").stdout)["alerts"]
    assert (alert["user"], alert["count"]) == ("1000@web1", 3)
    stored_paths = [
        *state_home.rglob("*.json"),
        *Path(database.engine.url.database).parent.glob("*.db*"),
    ]
    for data in (*bodies, *(path.read_bytes() for path in stored_paths)):
        assert SECRET.encode() not in data


def test_invalid_paths_and_state_files_are_rejected(cli, tmp_path, state_home):
    (log := tmp_path / "audit.log").touch()
    (rotated_path := tmp_path / "audit.log.1").touch()
    for *other_paths, invalid_path in [
        (log, rotated_path),
        (tmp_path / "missing.log",),
        (tmp_path / "old.log.gz",),
    ]:
        result = cli("follow", *other_paths, invalid_path, "--once", code=1)
        assert str(invalid_path) in result.stderr
    state_file = StateFile(state_home / "picket" / "follow", log)
    with state_file.acquire_lock():
        cli("follow", log, "--once", code=1)
        with pytest.raises(InputError) as raised, state_file.acquire_lock():
            pass
    assert raised.value.code == "already_followed"
    cli("follow", log, "--once")
    [state_path] = state_home.rglob("*.json")
    assert state_path.stat().st_mode & 0o077 == 0
    state_path.write_text("{")
    assert str(state_path) in cli("follow", log, "--once", code=1).stderr
    with pytest.raises(InputError) as raised:
        state_file.load_state()
    assert raised.value.code == "damaged_state_file"


def test_gap_is_recorded_once_as_an_alert(cli, tmp_path):
    (log := tmp_path / "conn.log").write_bytes(generate_zeek_log(20))
    cli("follow", log, "--once", "--sensor", "edge")
    log.write_bytes(generate_zeek_log(20, seed=1))
    for _ in range(2):
        cli("follow", log, "--once", "--sensor", "edge")

    [alert] = json.loads(cli("alerts", "list", "--json").stdout)["alerts"]
    assert (alert["label"], alert["sensor"]) == ("log_gap", "edge")
    assert str(log) in alert["summary"]


def test_json_rows_of_open_connections_are_not_counted_as_closed(cli, tmp_path):
    (zeek_path := tmp_path / "sample.log").write_bytes(generate_zeek_log(30))
    lines = cli("convert", zeek_path).stdout.splitlines(keepends=True)
    (directory := tmp_path / "current").mkdir()
    (directory / "conn.log").write_text("".join(lines[:20]))
    (directory / "open_conn.log").write_text("".join(lines[20:]))

    assert "connections: 20." in cli("follow", directory, "--once").stderr
