"""Suppression rules, including those that false marks create, through HTTP and the CLI."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest
from sqlalchemy import update

from picket.app.db.tables import SuppressionRow, get_utc_now
from picket.training.behaviour.analysis import rank_detections
from picket.training.data.detections import HostCount
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.app.alerts.factories import SWEEP, add_masquerade_alert
from tests.app.ingest.requests import list_alerts, post_batch

DAY = 86_400


def build_beacon(day=0, source="10.0.0.1", target="192.0.2.1", **fields):
    fields = {"label": "beacon", "port": 443, "protocol": "tcp"} | fields
    return replace(
        SWEEP,
        key=repr((source, target, fields)),
        source=source,
        target=target,
        sources=[HostCount(source, 5)],
        targets=[HostCount(target, 5)],
        first_seen=day * DAY,
        last_seen=day * DAY + 3600,
        **fields,
    )


def list_statuses(api):
    alerts = list_alerts(api, status=["open", "true", "false", "suppressed"])
    return [alert["status"] for alert in reversed(alerts)]


def list_rules(api):
    return api.get("/suppressions").json()["suppressions"]


def mark_alert(api, alert_id, status, **fields):
    return api.patch(f"/alerts/{alert_id}", json={"status": status, **fields})


@pytest.mark.both_databases
def test_a_false_mark_suppresses_only_the_same_behaviour_and_parties(api, store_detections):
    store_detections(build_beacon())
    assert mark_alert(api, 1, "false").json()["suppression_id"] == 1
    differences = [
        {"label": "exfiltration"},
        {"source": "10.0.0.2"},
        {"target": "192.0.2.2"},
        {"port": 80},
        {"protocol": "udp"},
        {"severity": "high"},
    ]
    states = store_detections(build_beacon(9), *(build_beacon(9, **item) for item in differences))
    assert states[1] == (2, "suppressed", False)
    assert [state[1:] for state in states[2:]] == [("open", True)] * len(differences)
    [rule] = list_rules(api)
    assert (rule["alert_id"], rule["hit_count"], rule["sensor"]) == (1, 1, "edge")
    mark_alert(api, 1, "open")
    assert (list_rules(api), set(list_statuses(api))) == ([], {"open"})


def test_a_false_mark_on_a_named_peer_matches_its_exact_name(api, store_detections):
    store_detections(build_beacon(domain="cdn.example"))
    mark_alert(api, 1, "false")
    store_detections(
        build_beacon(2, target="198.51.100.1", domain="cdn.example"),
        build_beacon(2, domain="tenant.cdn.example"),
    )
    assert list_statuses(api) == ["false", "suppressed", "open"]


def test_a_false_mark_on_several_hosts_matches_their_smallest_network(api, store_detections):
    store_detections(SWEEP)
    mark_alert(api, 1, "false")
    later = replace(SWEEP, first_seen=9000, last_seen=9500)
    store_detections(later)
    assert (list_rules(api)[0]["target"], list_statuses(api)[1]) == ("10.0.0.2/31", "suppressed")
    wider = replace(later, last_seen=9600, targets=[*later.targets, HostCount("10.0.9.9", 1)])
    assert store_detections(wider)[1] == (2, "open", True)


def test_a_false_mark_on_an_alert_without_hosts_creates_no_rule(api, store_detections):
    store_detections(replace(SWEEP, source=None, sources=[], targets=[]))
    assert (mark_alert(api, 1, "false").json()["suppression_id"], list_rules(api)) == (None, [])


@pytest.mark.parametrize("statuses", [("true", "false"), ("false", "true")])
def test_a_true_mark_overrides_a_false_mark_on_the_same_parties(api, store_detections, statuses):
    store_detections(*map(build_beacon, range(3)))
    for alert_id, status in enumerate(statuses, 1):
        mark_alert(api, alert_id, status)
    assert (list_statuses(api), list_rules(api)) == ([*statuses, "open"], [])


@pytest.mark.both_databases
def test_a_stale_revision_rejects_a_whole_bulk_mark(api, store_detections):
    first, second = build_beacon(), build_beacon(port=80)
    store_detections(first, second)
    alerts = [{"id": alert["id"], "revision": alert["revision"]} for alert in list_alerts(api)]
    store_detections(replace(first, severity="high"), replace(second, count=99))
    response = api.patch("/alerts", json={"status": "false", "alerts": alerts})
    assert (response.status_code, response.json()["details"]["alert_id"]) == (409, 1)
    assert list_statuses(api) == ["open", "open"]
    assert mark_alert(api, 2, "true", revision=alerts[0]["revision"]).status_code == 200
    assert mark_alert(api, 2, "false", revision=alerts[0]["revision"]).status_code == 409


@pytest.mark.both_databases
def test_the_history_has_each_mark_and_a_reopening_by_severity(cli, store_detections):
    store_detections(SWEEP, build_beacon())
    cli("alerts", "mark", 1, 2, "true", "--note", "Ticket 1")
    assert "picket alerts lift 1" in cli("alerts", "mark", 1, "false", "--note", "Audit").stderr
    store_detections(replace(SWEEP, severity="high"))
    marks = json.loads(cli("alerts", "history", 1, "--json").stdout)["marks"]
    assert [(mark["status"], mark["note"]) for mark in marks] == [
        ("true", "Ticket 1"),
        ("false", "Audit"),
        ("open", "The severity rose to high."),
    ]
    assert "Ticket 1" in cli("alerts", "history", 2).stdout


@pytest.mark.both_databases
def test_a_rule_hides_the_alerts_in_its_preview(api, store_detections):
    rule = {"label": "beacon", "source": "10.0.0.0/24", "target": "192.0.2.1", "port": 443}
    rule |= {"protocol": "tcp", "domain": "Vendor.example."}
    domains = ["vendor.example", "api.vendor.example", "vendor.example", "notvendor.example"]
    store_detections(*(build_beacon(day, domain=domain) for day, domain in enumerate(domains)))
    mark_alert(api, 3, "true")
    preview = api.post("/suppressions/preview", json=rule).json()
    assert [alert["id"] for alert in preview["alerts"]] == [1, 2]
    assert (preview["open_count"], preview["true_count"], list_rules(api)) == (2, 1, [])
    assert api.post("/suppressions", json=rule).json()["hit_count"] == 2
    assert list_statuses(api) == ["suppressed", "suppressed", "true", "open"]


@pytest.mark.both_databases
def test_after_a_rule_expires_only_new_activity_alerts(api, database, store_detections):
    api.post("/suppressions", json={"host": "10.0.0.1", "expires_at": "7d"})
    ended, ongoing = (build_beacon(port=port, is_suppressed=True) for port in (80, 443))
    store_detections(ended, ongoing)
    store_detections(ended, ongoing := replace(ongoing, last_seen=4000))
    with database.begin_write() as session:
        session.execute(update(SuppressionRow).values(expires_at=get_utc_now() - timedelta(1)))
    states = store_detections(replace(ended, summary="new"), replace(ongoing, last_seen=5000))
    assert states == [(1, "suppressed", False), (2, "open", True)]
    assert list_rules(api)[0]["hit_count"] == 2


def test_network_rules_jointly_suppress_an_alert(api, store_detections):
    for host in SWEEP.targets:
        api.post("/suppressions", json={"target": host.address})
    assert store_detections(replace(SWEEP, is_suppressed=True)) == [(1, "suppressed", False)]


@pytest.mark.parametrize(
    "rule",
    [
        {"expires_at": "7d"},
        {"port": 22, "expires_at": "2020-01-01"},
        {"port": 22, "expires_at": "7"},
        {"host": "10.0.0.1", "source": "10.0.0.2"},
        {"domain": "*.example.com"},
        {"protocol": "tpc"},
    ],
)
def test_an_ambiguous_or_ineffective_rule_is_rejected(api, rule):
    assert api.post("/suppressions", json=rule).status_code == 422


def test_the_cli_previews_and_creates_a_rule_for_an_ingested_scan(api, cli):
    post_batch(api, generate_zeek_log(1000, 1, [AttackSpec("scan", 500)]), model=None)
    options = ("--label", "port_scan", "--source", "203.0.113.7", "--protocol", "tcp")
    assert "203.0.113.7" in cli("alerts", "suppress", *options, "--preview").stdout
    assert list_statuses(api) == ["open"]
    cli("alerts", "suppress", *options, "--expires", "2w")
    assert list_statuses(api) == ["suppressed"]
    assert "protocol=tcp" in cli("alerts", "suppressions").stdout


@pytest.mark.both_databases
def test_the_urgency_order_equals_that_of_analyze_on_every_page(api, cli, store_detections):
    detections = [
        build_beacon(day, severity=severity, priority=priority, count=count)
        for severity in ("medium", "high")
        for priority in (0.5, 2)
        for count in (5, 9)
        for day in (3, 1)
    ]
    detections = [replace(item, summary=str(index)) for index, item in enumerate(detections)]
    store_detections(*detections)
    alerts = json.loads(cli("alerts", "list", "--limit", 1, "--json").stdout)["alerts"]
    while page := list_alerts(api, order="urgency", limit=3, before=alerts[-1]["id"]):
        alerts += page
    expected = [detection.summary for detection in rank_detections(detections)]
    assert [alert["summary"] for alert in alerts] == expected


def test_since_accepts_an_age(cli, database, store_detections):
    store_detections(SWEEP)
    add_masquerade_alert(database, "alice")
    page = json.loads(cli("alerts", "list", "--since", "24h", "--json").stdout)
    assert [alert["user"] for alert in page["alerts"]] == ["alice"]
    assert "unit" in cli("alerts", "list", "--since", "24", code=1).stderr


@pytest.mark.parametrize("path", ["/alerts", "/alerts/export", "/hosts", "/hosts/10.0.0.1"])
def test_an_unknown_sensor_is_an_error(api, store_detections, path):
    store_detections(SWEEP)
    assert api.get(path, params={"sensor": "edge"}).status_code == 200
    problem = api.get(path, params={"sensor": "edeg"}).json()
    assert (problem["code"], problem["details"]) == ("sensor_not_found", {"sensor": "edeg"})
    assert "'edge'" in problem["detail"]
