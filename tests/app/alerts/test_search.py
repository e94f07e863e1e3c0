"""Searching alerts and hosts that come from ingested logs."""

import json
from itertools import count

import pytest

from tests.app.alerts.factories import add_alerts, add_masquerade_alert

START_TIME = 1_767_600_000
SWEEPER, SERVER, WORKSTATION = "10.0.0.66", "10.0.0.80", "10.0.0.7"
SWEPT_HOSTS = [f"10.0.5.{index}" for index in range(1, 201)]

_serial_numbers = count()


def build_connection(offset, source, target, port, *, is_answered=False):
    number = next(_serial_numbers)
    record = {"ts": START_TIME + offset, "uid": f"C{number}", "proto": "tcp", "duration": 0.5}
    record |= {"id.orig_h": source, "id.orig_p": 1024 + number % 60_000}
    record |= {"id.resp_h": target, "id.resp_p": port}
    if not is_answered:
        record |= {"conn_state": "S0", "orig_bytes": 0, "orig_pkts": 1, "orig_ip_bytes": 60}
        return record | {"resp_bytes": 0, "resp_pkts": 0, "resp_ip_bytes": 0}
    record |= {"conn_state": "SF", "orig_bytes": 300, "orig_pkts": 6, "orig_ip_bytes": 620}
    return record | {"resp_bytes": 4000, "resp_pkts": 6, "resp_ip_bytes": 4320, "service": "http"}


def ingest_records(api, records):
    content = "".join(json.dumps(record) + "\n" for record in records)
    api.post("/ingest?sensor=edge", content=content).raise_for_status()


def list_ids(api, **query):
    response = api.get("/alerts", params=query).raise_for_status()
    return [alert["id"] for alert in response.json()["alerts"]]


@pytest.fixture
def sweep(api):
    """The alert of a sweep, ingested together with some ordinary connections."""
    records = [
        build_connection(index, SWEEPER, host, 445) for index, host in enumerate(SWEPT_HOSTS)
    ]
    for offset in (10, 50, 170):
        records.append(build_connection(offset, WORKSTATION, SERVER, 80, is_answered=True))
    external = build_connection(60, WORKSTATION, "203.0.113.9", 80, is_answered=True)
    ingest_records(api, [*records, external])
    query = {key: external[key] for key in ("id.orig_h", "id.orig_p")}
    query |= {"ts": START_TIME + 59, "uid": "D1", "id.resp_h": "10.0.0.53", "id.resp_p": 53}
    query |= {"proto": "udp", "trans_id": 1, "query": "www.example.org", "qtype_name": "A"}
    ingest_records(api, [query | {"answers": ["203.0.113.9"]}])
    [alert] = api.get("/alerts").json()["alerts"]
    return alert


@pytest.mark.both_databases
def test_every_involved_host_finds_the_alert(api, sweep):
    assert (sweep["label"], sweep["source"], sweep["target"]) == ("host_sweep", SWEEPER, None)
    assert (sweep["port"], len(sweep["top_targets"]), sum(sweep["timeline"])) == (445, 10, 200)
    for filters in (
        {"target": SWEPT_HOSTS[0]},
        {"host": SWEPT_HOSTS[-1]},
        {"host": SWEEPER},
        {"target": "10.0.5.128/28"},
        {"port": 445},
    ):
        assert list_ids(api, **filters) == [sweep["id"]]
    for filters in ({"source": SWEPT_HOSTS[0]}, {"host": "10.0.5.201"}, {"port": 0}):
        assert list_ids(api, **filters) == []


def test_suppressing_one_of_several_targets_keeps_the_alert_open(api, sweep):
    api.post("/suppressions", json={"host": SWEPT_HOSTS[0], "side": "target"}).raise_for_status()
    assert list_ids(api) == [sweep["id"]]
    rule = api.post("/suppressions", json={"host": SWEEPER}).json()
    assert list_ids(api) == []
    assert api.get("/hosts").json() == {"hosts": [], "total": 0}
    api.delete(f"/suppressions/{rule['id']}").raise_for_status()
    assert list_ids(api) == [sweep["id"]]


@pytest.mark.both_databases
def test_hosts_are_ranked_by_their_share_of_the_alerts(api, sweep):
    page = api.get("/hosts?limit=2").json()
    first, second = page["hosts"]

    assert page["total"] == 201
    assert (first["address"], first["risk"], first["severity"]) == (SWEEPER, 100, "high")
    assert (first["labels"], first["source_alert_count"]) == (["host_sweep"], 1)
    assert (second["risk"], second["target_alert_count"]) == (100 * 0.25 / 200, 1)
    gap = {"id": "1", "log": "conn.log", "cause": "Deleted.", "until": "2026-03-01T10:00"}
    api.post("/ingest/gaps?sensor=other", json=gap)
    assert api.get("/hosts?sensor=other").json()["total"] == 0
    api.patch(f"/alerts/{sweep['id']}", json={"status": "false"}).raise_for_status()
    assert api.get("/hosts").json()["total"] == 0


@pytest.mark.both_databases
def test_a_host_shows_its_alerts_peers_and_services(api, sweep):
    sweeper, client, server = (
        api.get(f"/hosts/{address}").json() for address in (SWEEPER, WORKSTATION, SERVER)
    )

    assert (sweeper["alerts"], sweeper["peer_count"], sweeper["services"]) == ([sweep], 200, [])
    assert (client["risk"], client["alerts"], client["connection_count"]) == (0, [], 4)
    assert [(peer["address"], peer["name"], peer["count"]) for peer in client["peers"]] == [
        (SERVER, None, 3),
        ("203.0.113.9", "www.example.org", 1),
    ]
    [peer] = server["peers"]
    assert (peer["direction"], peer["ports"]) == ("incoming", [80])
    assert (peer["sent_bytes"], peer["received_bytes"]) == (12_000, 900)
    assert server["services"] == [
        {"role": "server", "protocol": "tcp", "port": 80, "service": "http"}
        | {"count": 3, "peer_count": 1}
    ]
    assert api.get("/hosts/10.9.9.9").json()["code"] == "host_not_found"


def test_unknown_and_invalid_hosts_are_rejected(api):
    assert api.get("/hosts/2001:DB8::1").json()["details"] == {"address": "2001:db8::1"}
    assert api.get("/hosts/web1").json()["code"] == "invalid_address"


@pytest.mark.both_databases
def test_pages_in_urgency_order_neither_skip_nor_repeat(database, api):
    with database.begin_write() as session:
        for severity, priority in (("high", 1), ("medium", 9), ("high", 5), ("high", 1)):
            add_alerts(session, 1, severity=severity, priority=priority)
    first = api.get("/alerts?order=urgency&limit=2").json()

    assert [alert["id"] for alert in first["alerts"]] == [3, 1]
    assert list_ids(api, order="urgency", before=first["next"]) == [4, 2]


@pytest.mark.both_databases
def test_the_domain_filter_matches_subdomains(database, api):
    with database.begin_write() as session:
        for domain in ("example.org", "cdn.example.org", "badexample.org"):
            add_alerts(session, 1, domain=domain)

    assert list_ids(api, domain="Example.ORG") == [2, 1]
    assert list_ids(api, domain="%.org") == []


@pytest.mark.both_databases
def test_user_patterns_filter_and_suppress_alerts(database, api):
    for user in ("ubuntu@web1", "Ubuntu@web1", "root@web1"):
        add_masquerade_alert(database, user)
    assert list_ids(api, user="*@web1") == [3, 2, 1]

    rule = api.post("/suppressions", json={"user": "ubuntu@*"}).json()
    api.post("/suppressions", json={"user": "*@web2"})
    add_masquerade_alert(database, "ubuntu@web2")
    add_masquerade_alert(database, "ubuntu@web3")
    assert list_ids(api, status="suppressed") == [5, 4, 1]

    api.delete(f"/suppressions/{rule['id']}")
    assert list_ids(api, status="suppressed") == [4]


@pytest.mark.parametrize(
    ("restrictions", "status"),
    [({"sensors": ("web1",)}, 204), ({"users": ("*@web1",)}, 204), ({"sensors": ("db",)}, 403)],
)
def test_an_ingest_key_reports_a_log_gap_once(api, create_api_key, restrictions, status):
    headers = {"Authorization": f"Bearer {create_api_key('ingest', **restrictions)}"}
    gap = {"id": "1", "log": "/var/log/audit.log", "cause": "Deleted.", "until": "2026-03-01T10:00"}
    for _ in range(2):
        response = api.post("/ingest/gaps?sensor=web1", json=gap, headers=headers)
        assert response.status_code == status

    assert len(list_ids(api, kind="gap")) == (status == 204)
