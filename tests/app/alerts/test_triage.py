import csv
import io
import json
from datetime import timedelta

import pytest
from sqlalchemy import func, select

from picket.app.alerts.store import delete_expired_alerts, delete_user_alerts
from picket.app.alerts.suppressions import create_suppression
from picket.app.db.tables import AuditRow, EvidenceRow, StreamRow, get_utc_now
from picket.app.schemas.alerts import SuppressionCreate
from picket.training.core.errors import LimitError
from tests.app.alerts.factories import add_alerts, add_masquerade_alert
from tests.processes import wait_until


def store_alerts(database, count, **columns):
    with database.begin_write() as session:
        return add_alerts(session, count, **columns)


def list_alert_ids(api, **query):
    response = api.get("/alerts", params=query)
    assert response.status_code == 200, response.text
    return [alert["id"] for alert in response.json()["alerts"]]


@pytest.mark.both_databases
def test_each_filter_selects_the_matching_alerts(database, api):
    store_alerts(database, 4)
    store_alerts(database, 1, source="2001:db8::5", target="10.0.0.2", label="dos", sensor="core")
    store_alerts(database, 1, status="watching", severity="low")
    add_masquerade_alert(database, "CORP\\jdoe")
    assert list_alert_ids(api) == [7, 5, 4, 3, 2, 1]
    assert list_alert_ids(api, status="watching") == [6]
    assert list_alert_ids(api, status=["open", "watching"], source="10.0.0.0") == [6, 1]
    assert list_alert_ids(api, severity="high") == [4, 2]
    assert list_alert_ids(api, source="10.0.0.2/31") == [4, 3]
    assert (
        list_alert_ids(api, source="2001:DB8::/32")
        == list_alert_ids(api, target="10.0.0.0/8")
        == [5]
    )
    assert list_alert_ids(api, host="10.0.0.2") == [5, 3]
    assert (
        list_alert_ids(api, label="dos") == list_alert_ids(api, sensor="core", model="zeek") == [5]
    )
    assert list_alert_ids(api, user="CORP\\jdoe") == list_alert_ids(api, kind="masquerade") == [7]
    assert list_alert_ids(api, since="2026-03-01T01:00", until="2026-03-01T03:00+01:00") == [3, 2]


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ({"host": "web1"}, "invalid_network"),
        ({"since": "01/02/2026"}, "invalid_request"),
        ({"since": "0001-01-01T00:00+05:00"}, "invalid_request"),
        ({"user": "a\0"}, "invalid_request"),
        ({"staus": "open"}, "invalid_request"),
        ({"before": 2**70}, "invalid_request"),
    ],
)
def test_an_invalid_filter_is_rejected_with_its_name_or_value(api, query, code):
    [(name, value)] = query.items()
    for path in ("/alerts", "/alerts/export"):
        response = api.get(path, params=query)
        assert (response.status_code, response.json()["code"]) == (422, code)
        assert (value if code == "invalid_network" else name) in response.json()["detail"]


@pytest.mark.both_databases
def test_pages_neither_skip_nor_repeat_while_alerts_arrive(database, api):
    store_alerts(database, 4)
    first = api.get("/alerts?limit=2").json()
    store_alerts(database, 1)
    second = api.get(f"/alerts?limit=2&before={first['next']}").json()
    assert [alert["id"] for alert in first["alerts"] + second["alerts"]] == [4, 3, 2, 1]
    assert (first["total"], second["total"], second["next"]) == (4, 5, None)


@pytest.mark.both_databases
def test_marking_needs_the_triage_scope_and_is_audited(database, create_api_key, api):
    store_alerts(database, 2)
    change = {"status": "false", "note": "backup job"}
    for scope, status in (("read", 403), ("triage", 200)):
        headers = {"Authorization": f"Bearer {create_api_key(scope)}"}
        assert api.patch("/alerts/1", json=change, headers=headers).status_code == status
    assert list_alert_ids(api, status="false") == [1]
    reopened = api.patch("/alerts/1", json={"status": "open"}).json()
    assert (reopened["status"], reopened["note"]) == ("open", "backup job")
    assert api.patch("/alerts/3", json=change).status_code == 404
    with database.begin_read() as session:
        marks = select(AuditRow.detail).filter_by(action="mark").order_by(AuditRow.id)
        assert session.scalars(marks).all() == ["false", "open"]


@pytest.mark.both_databases
def test_a_suppression_hides_open_alerts_until_it_is_deleted(database, api):
    store_alerts(database, 4)
    store_alerts(database, 1, source="203.0.113.9", target="10.0.0.1")
    api.patch("/alerts/1", json={"status": "true"})
    network = api.post("/suppressions", json={"network": "10.0.0.1/30"}).json()
    assert network["network"] == "10.0.0.0/30"
    assert list_alert_ids(api) == [5, 1]
    host = api.post("/suppressions", json={"host": "10.0.0.2"}).json()
    assert api.post("/suppressions", json={"host": "10.0.0.2"}).json() == host
    assert api.delete(f"/suppressions/{network['id']}").status_code == 204
    assert list_alert_ids(api, status="suppressed") == [3]
    api.post("/suppressions", json={"host": "10.0.0.1", "side": "target"})
    assert list_alert_ids(api, status="suppressed") == [5, 3]
    assert len(api.get("/suppressions").json()["suppressions"]) == 2


def test_invalid_suppression_requests_are_rejected(api):
    for payload in (
        {},
        {"host": "10.0.0.1", "user": "a"},
        {"host": "10.0.0.256"},
        {"host": "0.0.0.0/0"},
    ):
        assert api.post("/suppressions", json=payload).status_code == 422
    assert api.delete("/suppressions/9").json()["code"] == "suppression_not_found"


def test_the_number_of_suppressions_is_limited(database):
    with database.begin_write() as session:
        create_suppression(session, SuppressionCreate(user="a"), actor="test", max_suppressions=1)
    with pytest.raises(LimitError) as raised, database.begin_write() as session:
        create_suppression(session, SuppressionCreate(user="b"), actor="test", max_suppressions=1)
    assert (raised.value.code, raised.value.details) == ("too_many_suppressions", {"limit": 1})


@pytest.mark.both_databases
def test_a_users_blocks_update_one_alert_until_it_is_marked(database, api):
    add_masquerade_alert(database, "alice")
    assert api.get("/alerts/1").json()["severity"] == "medium"
    add_masquerade_alert(database, "alice")
    alert = api.patch("/alerts/1", json={"status": "false"}).json()
    assert (alert["count"], alert["severity"], len(alert["samples"])) == (2, "high", 2)
    add_masquerade_alert(database, "alice")
    assert list_alert_ids(api, status="open") == [2]


@pytest.mark.both_databases
def test_erasing_a_user_deletes_their_alerts_and_suppressions(database, api):
    api.post("/suppressions", json={"user": "alice"})
    add_masquerade_alert(database, "bob")
    add_masquerade_alert(database, "alice")
    assert list_alert_ids(api, status="suppressed") == [2]
    with database.begin_write() as session:
        delete_user_alerts(session, "alice")
        assert session.scalars(select(EvidenceRow.alert_id)).all() == [1]
        assert not any("alice" in row.subject + row.detail for row in session.query(AuditRow))
    assert api.get("/suppressions").json() == {"suppressions": []}
    add_masquerade_alert(database, "bob2")
    assert list_alert_ids(api) == [3, 1]


def test_exports_contain_every_alert_and_escape_formulas(database, api, cli):
    store_alerts(database, 1000)
    add_masquerade_alert(database, "=cmd|'/c calc'!A1")
    text = api.get("/alerts/export").text
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [int(row["id"]) for row in rows] == list(range(1001, 0, -1))
    assert rows[0]["user"] == "'=cmd|'/c calc'!A1"
    assert json.loads(rows[1]["reasons"])[0]["feature"] == "count"
    assert cli("alerts", "export").stdout == text
    exported = json.loads(
        cli("alerts", "export", "--format", "json", "--kind", "masquerade").stdout
    )
    assert exported == [api.get("/alerts/1001").json()]
    assert api.get("/alerts/export?format=json&user=nobody").json() == []
    assert api.get("/alerts/export?user=nobody").text.startswith("id,kind,")


def test_the_cli_lists_shows_marks_and_suppresses_alerts(database, cli):
    store_alerts(database, 3, label="[red]\x1b[2J")
    result = cli("alerts", "list", "--limit", 2, "--status", "open", "--since", "2026-01-01")
    assert "[red]\\x1b[2J" in result.stdout
    assert "--before 1" in result.stderr
    assert "511" in cli("alerts", "show", 1).stdout
    cli("alerts", "mark", 1, "true", "--note", "seen")
    assert json.loads(cli("alerts", "show", 1, "--json").stdout)["note"] == "seen"
    assert "lift 1" in cli("alerts", "suppress", "--network", "10.0.0.0/8").stderr
    assert "10.0.0.0/8" in cli("alerts", "suppressions").stdout
    assert json.loads(cli("alerts", "list", "--json").stdout)["total"] == 1
    cli("alerts", "lift", 1)
    assert json.loads(cli("alerts", "list", "--json").stdout)["total"] == 3
    assert "network" in cli("alerts", "suppress", code=1).stderr


@pytest.mark.both_databases
def test_retention_uses_the_update_time_and_limits_watching_alerts(database):
    store_alerts(database, 5, updated_at=get_utc_now() - timedelta(days=8))
    retained_ids = store_alerts(database, 1)
    store_alerts(database, 3, status="watching", updated_at=get_utc_now() - timedelta(days=1))
    retained_ids += store_alerts(database, 2, status="watching")
    with database.begin_write() as session:
        updated_at = get_utc_now() - timedelta(days=91)
        session.add(
            StreamRow(sensor="old", model="zeek", batches=1, updated_at=updated_at, state=b"")
        )
    while delete_expired_alerts(database, timedelta(days=7), max_watched_alerts=2, batch_size=2):
        pass
    with database.begin_read() as session:
        assert sorted(session.scalars(select(EvidenceRow.alert_id))) == retained_ids
        assert session.scalar(select(func.count(StreamRow.id))) == 0


def test_a_server_applies_the_retention_setting(database, monkeypatch, request):
    monkeypatch.setenv("PICKET_ALERT_RETENTION_DAYS", "0.5")
    store_alerts(database, 1, updated_at=get_utc_now() - timedelta(days=1))
    store_alerts(database, 1)
    api = request.getfixturevalue("api")
    wait_until(lambda: list_alert_ids(api) == [2], 30)
