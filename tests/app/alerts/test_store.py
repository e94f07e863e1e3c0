"""The lifecycle of alerts, driven by the detections of consecutive analyses."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from sqlalchemy import select

from picket.app.alerts.store import HealthProblem, record_gap, sync_health_alerts
from picket.app.alerts.triage import mark_alerts
from picket.app.db.tables import AlertHostRow, AlertRow, get_utc_now
from picket.app.schemas.connections import LogGapCreate
from picket.training.data.addresses import format_address
from picket.training.data.detections import HostCount
from tests.app.alerts.factories import SWEEP

pytestmark = pytest.mark.both_databases

LOW_SWEEP, HIGH_SWEEP = replace(SWEEP, severity="low"), replace(SWEEP, severity="high")


def load_alert(database):
    with database.begin_read() as session:
        return session.scalars(select(AlertRow)).one()


def count_targets(database):
    with database.begin_read() as session:
        rows = session.scalars(select(AlertHostRow).filter_by(side="target"))
        return {format_address(row.address): row.count for row in rows}


def test_a_notification_is_due_when_an_alert_is_raised_or_its_severity_rises(store_detections):
    assert store_detections(LOW_SWEEP) == [(1, "watching", False)]
    assert store_detections(SWEEP) == [(2, "open", True)]
    assert store_detections(replace(SWEEP, count=9)) == [(2, "open", False)]
    assert store_detections(HIGH_SWEEP) == [(2, "open", True)]
    assert store_detections(SWEEP) == [(2, "open", False)]


def test_an_unchanged_detection_does_not_update_its_alert(database, store_detections):
    store_detections(SWEEP)
    updated_at = load_alert(database).updated_at
    store_detections(SWEEP)
    assert load_alert(database).updated_at == updated_at


def test_the_same_key_at_another_time_is_another_alert(store_detections):
    store_detections(SWEEP)
    later = replace(SWEEP, first_seen=9000, last_seen=9500)
    assert store_detections(later, SWEEP) == [(1, "open", False), (2, "open", True)]


def test_a_withdrawn_alert_keeps_its_id_and_can_reopen(store_detections):
    store_detections(SWEEP)
    assert store_detections() == [(1, "withdrawn", False)]
    assert store_detections(SWEEP) == [(1, "open", True)]
    assert store_detections(LOW_SWEEP) == [(1, "withdrawn", False), (2, "watching", False)]
    assert store_detections(SWEEP) == [(1, "open", True)]


def test_a_mark_lasts_until_the_severity_rises(database, store_detections):
    store_detections(SWEEP)
    with database.begin_write() as session:
        mark_alerts(session, {1: None}, "false", note="A backup.", actor="analyst")
    for detections in ([], [LOW_SWEEP], [replace(SWEEP, count=9, last_seen=3000)]):
        assert store_detections(*detections) == [(1, "false", False)]
    assert load_alert(database).count == 9
    assert store_detections(HIGH_SWEEP) == [(1, "open", True)]
    assert load_alert(database).note == "A backup."


def test_a_health_alert_is_open_while_its_problem_lasts(database):
    problem = HealthProblem("outage 1", "silent_sensor", "No batches", get_utc_now(), "edge")
    for problems, expected_status in (([problem], "open"), ([problem], "open"), ([], "withdrawn")):
        with database.begin_write() as session:
            sync_health_alerts(session, problems)
        alert = load_alert(database)
        assert (alert.kind, alert.sensor, alert.status) == ("health", "edge", expected_status)


def test_the_hosts_of_an_alert_follow_its_detection(database, store_detections):
    store_detections(SWEEP)
    for counts in ({"10.0.0.2": 4, "10.0.0.3": 2, "10.0.0.4": 1}, {"10.0.0.4": 1}):
        store_detections(replace(SWEEP, targets=[HostCount(*host) for host in counts.items()]))
        assert count_targets(database) == counts


def test_an_alert_that_began_before_the_window_is_never_lowered(database, store_detections):
    store_detections(SWEEP)
    tail = replace(SWEEP, first_seen=1600, last_seen=3000, count=2)
    tail = replace(tail, targets=[HostCount("10.0.0.9", 2)])
    for detections in ([], [replace(tail, severity="low", last_seen=2500)], [tail]):
        assert store_detections(*detections, expired_until=1500) == [(1, "open", False)]
    alert = load_alert(database)
    assert (alert.first_seen.timestamp(), alert.last_seen.timestamp()) == (1000, 3000)
    assert (alert.severity, alert.count) == ("medium", 5)
    assert count_targets(database) == {"10.0.0.2": 3, "10.0.0.3": 2, "10.0.0.9": 2}


def test_a_name_with_nul_and_an_extreme_time_can_be_stored(database, store_detections):
    store_detections(replace(SWEEP, domain="a\0.example", summary="a\0", last_seen=1e15))
    alert = load_alert(database)
    assert (alert.domain, alert.last_seen.year) == ("a\N{REPLACEMENT CHARACTER}.example", 9999)


def test_a_gap_is_recorded_once_for_each_sensor(database):
    until = datetime(2026, 3, 1, tzinfo=UTC)
    gap = LogGapCreate(id="1", log="/logs/conn.log", cause="It was deleted.", until=until)
    for sensor in ("edge", "edge", "core"):
        with database.begin_write() as session:
            record_gap(session, sensor, gap)
    with database.begin_read() as session:
        query = select(AlertRow.sensor, AlertRow.label, AlertRow.status).order_by(AlertRow.id)
        rows = session.execute(query).all()
    assert rows == [("edge", "log_gap", "open"), ("core", "log_gap", "open")]
