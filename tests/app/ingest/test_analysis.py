"""The analysis of a stream's window: its schedule, its expiry, and its agreement with files."""

import json
import time
from contextlib import closing
from datetime import timedelta

import polars as pl
import pytest
from sqlalchemy import func, select
from starlette.testclient import TestClient

from picket.app.alerts.store import delete_expired_alerts
from picket.app.api.application import create_app
from picket.app.core.settings import load_settings
from picket.app.db.tables import AlertRow, SegmentRow
from picket.app.ingest.analysis import StreamAnalyser
from picket.app.ingest.segments import iter_sensor_activity
from picket.app.ingest.service import ingest_batch
from picket.app.monitoring.monitor import Monitor
from picket.app.runtime import Runtime
from picket.app.schemas.alerts import DetectionRead
from picket.training.core.errors import InputError
from picket.training.datasets.office import (
    ATTACK_LABELS,
    DAY,
    MONDAY,
    Office,
    format_zeek_log,
    write_zeek_logs,
)
from picket.training.pipeline.files import analyse_files
from tests.app.ingest.requests import ALL_STATUSES, list_alerts, post_batch

SCANNER = "10.0.1.66"


def build_line(timestamp, source, target, port, state="SF"):
    reply_count = int(state == "SF")
    endpoints = {"id.orig_h": source, "id.orig_p": 40_000, "id.resp_h": target, "id.resp_p": port}
    counts = {"orig_pkts": 1, "orig_ip_bytes": 60, "resp_pkts": reply_count}
    fields = {"ts": timestamp, "uid": f"C{timestamp}", "proto": "tcp", "conn_state": state}
    return json.dumps(fields | endpoints | counts | {"resp_ip_bytes": 60 * reply_count}) + "\n"


def build_scan(start_time, port_count=300, source=SCANNER):
    return "".join(
        build_line(start_time + port / 10, source, "10.0.0.45", port, "S0")
        for port in range(1, port_count + 1)
    ).encode()


def build_ordinary_traffic(start_time, count):
    return "".join(
        build_line(start_time + index, f"10.0.2.{index % 200}", "10.0.0.80", 443)
        for index in range(count)
    ).encode()


def list_stored_alerts(database):
    with database.begin_read() as session:
        return session.execute(select(AlertRow.label, AlertRow.status, AlertRow.count)).all()


def get_stored_times(database):
    [(_, activity)] = iter_sensor_activity(database)
    return activity.connections["time"]


@pytest.fixture
def ingest_body(database):
    with closing(Monitor(database)) as monitor:
        yield lambda body: ingest_batch(database, monitor, None, body, sensor="edge")


@pytest.fixture
def analyser(database):
    return StreamAnalyser(database, load_settings())


@pytest.mark.both_databases
def test_a_stream_across_restarts_gives_the_alerts_of_its_files(create_api_key, tmp_path):
    office = Office(host_count=10, day_count=2, seed=3)
    for label, host in zip(ATTACK_LABELS, office.hosts, strict=False):
        office.add_attack(label, host)
    logs, directory = office.build_logs(), tmp_path / "logs"
    directory.mkdir()
    write_zeek_logs(logs, directory)
    expected = [
        DetectionRead.from_detection(detection).model_dump(mode="json")
        for detection in analyse_files([directory]).detections
    ]
    assert len({alert["label"] for alert in expected}) >= 6

    headers = {"Authorization": f"Bearer {create_api_key()}"}
    for period in range(6):
        with TestClient(create_app(Runtime(load_settings())), headers=headers) as api:
            for name, rows in logs.items():
                rows = rows.filter((pl.col("ts") - MONDAY) // (DAY / 3) == period)
                post_batch(api, format_zeek_log(name, rows), model=None)
            alerts = list_alerts(api, status=ALL_STATUSES)
    actual = [{name: alert[name] for name in expected[0]} for alert in alerts]
    assert sorted(actual, key=str) == sorted(expected, key=str)


@pytest.mark.both_databases
def test_a_pending_analysis_survives_a_restart(database, ingest_body):
    ingest_body(build_scan(MONDAY))
    assert list_stored_alerts(database) == []
    deadline = time.monotonic() + 60
    with Runtime(load_settings()).run_background_tasks():
        while not list_stored_alerts(database):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert list_stored_alerts(database) == [("port_scan", "open", 300)]


def test_background_analyses_are_throttled_but_reads_are_not(database, ingest_body, analyser):
    ingest_body(build_ordinary_traffic(MONDAY, 20_000))
    analyser.run_due_analyses()
    ingest_body(build_scan(MONDAY))
    analyser.run_due_analyses()
    assert list_stored_alerts(database) == []
    analyser.refresh_alerts()
    assert list_stored_alerts(database) == [("port_scan", "open", 300)]


@pytest.mark.both_databases
def test_old_rows_are_analysed_before_they_expire(database, ingest_body, analyser):
    old_rows = build_scan(MONDAY) + build_ordinary_traffic(MONDAY, 10)
    ingest_body(old_rows + build_ordinary_traffic(MONDAY + 20 * DAY, 2000))
    analyser.finish_analyses()
    assert get_stored_times(database).min() == MONDAY + 20 * DAY
    ingest_body(build_ordinary_traffic(MONDAY + 21 * DAY, 10))
    analyser.finish_analyses()
    assert list_stored_alerts(database) == [("port_scan", "open", 300)]
    with database.begin_read() as session:
        assert session.scalar(select(func.count()).where(SegmentRow.kind == "history")) == 1


def test_a_wrong_timestamp_does_not_expire_the_window(database, ingest_body, analyser):
    ingest_body(build_scan(MONDAY))
    ingest_body(build_ordinary_traffic(MONDAY + 100 * DAY, 1))
    analyser.finish_analyses()
    assert len(get_stored_times(database)) == 301


def test_a_backlog_above_the_row_limit_is_analysed_in_steps(database, ingest_body):
    for index in range(6):
        start_time = MONDAY + index * DAY
        scan = build_scan(start_time, source=f"10.0.1.{index + 1}")
        ingest_body(scan + build_ordinary_traffic(start_time, 1000))
    StreamAnalyser(database, load_settings(), max_row_count=2000).finish_analyses()
    assert list_stored_alerts(database) == [("port_scan", "open", 300)] * 6
    assert len(get_stored_times(database)) <= 2000


@pytest.mark.both_databases
def test_retention_deletes_an_alert_together_with_its_activity(database, ingest_body, analyser):
    ingest_body(build_scan(MONDAY))
    analyser.finish_analyses()
    with database.begin_write() as session:
        session.scalar(select(AlertRow)).updated_at -= timedelta(days=2)
    assert not delete_expired_alerts(database, timedelta(days=1))
    assert delete_expired_alerts(database, timedelta(0))
    ingest_body(build_ordinary_traffic(MONDAY, 1))
    analyser.finish_analyses()
    assert list_stored_alerts(database) == []
    assert len(get_stored_times(database)) == 1


def test_internal_networks_decide_the_severity(database, ingest_body, monkeypatch):
    severities = []
    for networks in ("10.0.0.0/24", "10.0.0.0/24, 10.0.1.0/24"):
        monkeypatch.setenv("PICKET_INTERNAL_NETWORKS", networks)
        ingest_body(build_scan(MONDAY) + build_ordinary_traffic(MONDAY, len(networks)))
        StreamAnalyser(database, load_settings()).finish_analyses()
        with database.begin_read() as session:
            severities += session.scalars(select(AlertRow.severity).filter_by(status="open"))
    assert severities == ["medium", "high"]


def test_an_invalid_internal_network_is_rejected(monkeypatch):
    monkeypatch.setenv("PICKET_INTERNAL_NETWORKS", "10.0.0.0/8,office")
    with pytest.raises(InputError, match="'office'") as raised:
        load_settings()
    assert raised.value.details == {"variable": "PICKET_INTERNAL_NETWORKS"}
