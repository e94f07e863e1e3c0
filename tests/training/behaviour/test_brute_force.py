import numpy as np
import pytest

from picket.training.data.activity import Activity
from tests.training.behaviour.activities import (
    CLIENT,
    DAY,
    HOUR,
    MINUTE,
    OUTSIDER,
    PEER,
    SERVER,
    add_events,
    find_alerts,
    find_detections,
    get_reason_values,
    list_addresses,
    make_browsing,
    make_sessions,
)


def make_logins(offsets, **columns):
    return make_sessions(offsets, **({"target": SERVER, "port": 22} | columns))


@pytest.mark.parametrize(
    ("columns", "count"),
    [({}, 40), ({"port": 902, "service": "ssh"}, 40), ({"port": 7001}, 150), ({"port": 80}, 400)],
)
def test_internal_guessing_is_high_on_any_port(columns, count):
    [alert] = find_alerts(make_browsing(), make_logins(HOUR + np.arange(count), **columns))

    assert (alert.label, alert.severity) == ("brute_force", "high")
    assert (alert.source, alert.target, alert.count) == (CLIENT, SERVER, count)


@pytest.mark.parametrize("port", [22, 445, 3389])
def test_spraying_is_one_alert(port):
    spray = make_logins(HOUR + 5 * np.arange(30), target=list_addresses("10.1", 30), port=port)

    [alert] = find_alerts(make_browsing(), spray)

    assert (alert.label, alert.source, len(alert.targets)) == ("brute_force", CLIENT, 30)


@pytest.mark.parametrize("has_ssh_log", [True, False])
def test_success_after_failures_leaves_the_daily_summary(has_ssh_log):
    failures = [make_logins(7 * np.arange(30), source=source) for source in (OUTSIDER, PEER)]
    success = make_logins([220], source=PEER, received_bytes=5000 if has_ssh_log else 90_000)
    if has_ssh_log:
        failures = [
            add_events(rows, "login", is_success=False, attempt_count=1) for rows in failures
        ]
        success = add_events(success, "login", is_success=True, attempt_count=1)

    breach, summary = find_alerts(*failures, success)

    assert (breach.severity, breach.source, breach.count) == ("high", PEER, 31)
    assert get_reason_values(breach)["successful_login"] == SERVER
    assert (summary.severity, summary.source, summary.count) == ("medium", OUTSIDER, 30)


def test_login_events_suffice_without_connections():
    logins = add_events(
        make_logins(np.arange(4), source=OUTSIDER), "login", is_success=False, attempt_count=5
    )

    [detection] = find_detections(Activity(events=logins.events))

    assert (detection.label, get_reason_values(detection)["failed_logins"]) == ("brute_force", 20)


def test_health_check_and_accepted_logins_are_ordinary():
    health_check = make_logins(np.arange(0, DAY, MINUTE))
    deployment = make_logins(np.arange(50), source="10.0.0.6")

    accepted = add_events(deployment, "login", is_success=True, attempt_count=1)

    assert find_detections(health_check, accepted) == []


def test_server_in_daily_use_does_not_hide_spraying():
    routine = make_sessions(HOUR * np.arange(48), target=SERVER, port=22, received_bytes=10**6)
    targets = [SERVER, *list_addresses("10.1", 29)]

    [alert] = find_alerts(routine, make_sessions(HOUR + 5 * np.arange(30), target=targets, port=22))

    assert (alert.label, len(alert.targets)) == ("brute_force", 30)
