"""Enrolment from audit logs, followed by shipping of the same host's log."""

import pytest

from picket.app.profiles.enrolment import enrol_users
from picket.training.commands.histories import History
from picket.training.masquerade.options import EnrolOptions


def write_audit_log(path, names, *, first_serial=0, enrichment=""):
    """Append one execution of each of `names`, as scripts that Python interprets."""
    with path.open("a") as file:
        for serial, name in enumerate(names, first_serial):
            header = f"msg=audit({1_700_000_000 + serial // 7}.000:{serial}):"
            syscall = f'auid=1000 comm="{name[:15]}" exe="/usr/bin/python3"{enrichment}'
            file.write(f"type=SYSCALL {header} {syscall}\n")
            file.write(f'type=EXECVE {header} argc=2 a0="python3" a1="/opt/{name}"\n')
    return path


def count_observed_commands(api, user="1000@web1"):
    state = api.get(f"/users/{user}").json()
    return 100 * (state["latest_block"] or {"number": 0})["number"] + state["pending"]


@pytest.mark.parametrize(("options", "expected"), [((), 130), (("--first", 900), 233)])
def test_following_skips_the_events_used_for_training(
    api, cli, evaluation_commands, tmp_path, options, expected
):
    log = write_audit_log(tmp_path / "audit.log", evaluation_commands[:1003])
    cli("train", "commands", log, "--host", "web1", *options)
    write_audit_log(log, evaluation_commands[1003:1133], first_serial=1003)
    cli("follow", log, "--once", "--host", "web1")
    assert count_observed_commands(api) == expected
    assert api.get("/alerts").json()["alerts"] == []


def test_user_enrolled_by_uid_receives_commands_from_enriched_log(
    api, cli, evaluation_commands, tmp_path
):
    # Like this history, the default output of ausearch has no login names.
    history = write_audit_log(tmp_path / "history.log", evaluation_commands[:1000])
    cli("train", "commands", history, "--host", "web1")
    log, enrichment = tmp_path / "audit.log", '\x1dAUID="alice"'
    write_audit_log(log, ["ls"] * 42, first_serial=2000, enrichment=enrichment)
    cli("follow", log, "--once", "--host", "web1")
    assert count_observed_commands(api) == 42


def test_profile_trained_on_argv0_names_still_receives_them(
    api, cli, database, evaluation_commands, tmp_path
):
    history = History(["python3"] * 5000, "auditd", uses_argv0=True)
    enrol_users(database, {"1000@web1": history}, EnrolOptions(), actor="test")
    log = write_audit_log(tmp_path / "audit.log", evaluation_commands[:100])
    cli("follow", log, "--once", "--host", "web1")
    verdict = api.get("/users/1000@web1").json()["latest_block"]
    assert (verdict["masquerade"], verdict["reasons"]) == (False, [])


def test_event_range_applies_to_enrolment_over_http(enrol_user, post_json):
    enrol_user(source="auditd", event_range=[[10.0, 1], [20.0, 5]])
    path, event_ids = "/masquerade/alice/observe", [[9.0, 7], [15.0, 3], [20.0, 5], [20.0, 6]]
    assert post_json(path, commands=["ls"] * 4, event_ids=event_ids)["pending"] == 2
    assert post_json(path, 422, commands=["ls"], event_ids=event_ids)["code"] == "length_mismatch"
