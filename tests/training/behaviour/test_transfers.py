"""Uploads, long connections and DNS tunnels."""

import numpy as np
import pytest

from picket.training.behaviour.analysis import analyse_activity
from picket.training.behaviour.traffic import extend_history
from picket.training.data.activity import Activity
from tests.training.behaviour.activities import (
    CLIENT,
    DAY,
    HOUR,
    OUTSIDER,
    PEER,
    SERVER,
    find_alerts,
    find_detections,
    get_reason_values,
    list_addresses,
    make_browsing,
    make_queries,
    make_sessions,
)


def draw_names(count, length, domain):
    rng = np.random.default_rng(0)
    return [f"{rng.bytes(length // 2).hex()}.{domain}" for _ in range(count)]


@pytest.mark.parametrize(
    ("count", "sent_bytes", "severity"), [(1, 5 * 10**9, "high"), (200, 2 * 10**6, "medium")]
)
def test_upload_to_a_rare_peer(count, sent_bytes, severity):
    [alert] = find_alerts(
        make_browsing(), make_sessions(HOUR + 60 * np.arange(count), sent_bytes=sent_bytes)
    )

    assert (alert.label, alert.severity, alert.source) == ("exfiltration", severity, CLIENT)
    assert get_reason_values(alert)["sent_bytes"] == count * sent_bytes


@pytest.mark.parametrize(("first_day", "severity"), [(0, "low"), (3, "high")])
def test_nightly_upload_is_a_backup_only_if_it_ran_from_the_start(first_day, severity):
    uploads = make_sessions(2 * HOUR + DAY * np.arange(first_day, 7), sent_bytes=10**9)

    [detection] = find_detections(make_browsing(seconds=7 * DAY), uploads)

    assert detection.severity == severity


@pytest.mark.parametrize(("sent_bytes", "alert_count"), [(4 * 10**8, 0), (6 * 10**9, 1)])
def test_upload_to_shared_storage_is_compared_with_other_hosts(sent_bytes, alert_count):
    others = make_sessions(np.arange(12), source=list_addresses("10.2", 12), sent_bytes=2 * 10**8)

    assert len(find_detections(others, make_sessions([HOUR], sent_bytes=sent_bytes))) == alert_count


def test_video_call_is_no_upload():
    assert find_detections(make_sessions([0], sent_bytes=10**9, received_bytes=10**9)) == []


def test_updates_of_an_open_connection_count_once():
    session = make_sessions([0], source=OUTSIDER, target=SERVER, port=22).connections
    updates = [
        Activity(session.with_columns(duration=float(hours * HOUR))) for hours in (30, 1, 12)
    ]

    [alert] = find_alerts(*updates)

    assert (alert.label, alert.count) == ("long_connection", 1)
    assert alert.last_seen - alert.first_seen == 30 * HOUR


def test_push_service_of_many_hosts_is_no_long_connection():
    pushes = make_sessions(np.arange(12), source=list_addresses("10.2", 12), duration=2 * DAY)

    assert find_detections(pushes) == []


def test_tunnel_blames_the_client_and_not_its_resolver():
    names = draw_names(200, 40, "t.tunnel.co.uk")
    recursion = make_queries(np.arange(200) + 0.1, names, source="10.0.0.2", target=PEER)

    [alert] = find_alerts(make_queries(np.arange(200), names), recursion)

    assert (alert.label, alert.source, alert.count) == ("dns_tunnel", CLIENT, 200)
    assert alert.domain == "tunnel.co.uk"


@pytest.mark.parametrize(
    "names",
    [
        draw_names(600, 40, "8.b.d.0.1.0.0.2.ip6.arpa"),
        draw_names(600, 40, "com"),
        10 * draw_names(60, 50, "cdn.example"),
    ],
    ids=["reverse-lookups", "many-domains", "repeated-names"],
)
def test_ordinary_lookups_are_no_tunnel(names):
    assert find_detections(make_queries(np.arange(600), names)) == []


@pytest.mark.parametrize(("has_payload", "severity"), [(False, "low"), (True, "high")])
def test_block_list_queries_are_low_unless_they_carry_more(has_payload, severity):
    zones = draw_names(400, 30, "example.org") if has_payload else 400 * ["list.example.org"]
    names = [f"{index % 250}.{index // 250}.51.198.{zone}" for index, zone in enumerate(zones)]

    [detection] = find_detections(make_queries(np.arange(400), names))

    assert (detection.label, detection.severity) == ("dns_tunnel", severity)


@pytest.mark.parametrize(("request_bytes", "sources"), [(200, [CLIENT]), (60, [])])
def test_oversized_requests_show_a_tunnel_without_a_query_log(request_bytes, sources):
    columns = {"port": 53, "protocol": "udp", "sent_bytes": request_bytes, "sent_packets": 1}

    alerts = find_alerts(
        make_sessions(np.arange(500), target=SERVER, **columns),
        make_sessions(np.arange(500), source=SERVER, **columns),
    )

    assert [(alert.label, alert.source) for alert in alerts] == [
        ("dns_tunnel", source) for source in sources
    ]


def test_echo_replies_do_not_hide_an_upload():
    volumes = {"sent_bytes": 3 * 10**8, "received_bytes": 3 * 10**8}

    [alert] = find_alerts(make_sessions([0], protocol="icmp", source_port=8, port=0, **volumes))

    assert (alert.label, alert.source) == ("exfiltration", CLIENT)


@pytest.mark.parametrize(
    ("port", "has_history", "severities"),
    [(22, False, ["high"]), (22, True, ["low"]), (443, False, [])],
)
def test_external_download_from_a_private_service(port, has_history, severities):
    columns = {"source": OUTSIDER, "target": SERVER, "port": port}
    history = extend_history(analyse_activity(make_sessions([0], **columns)).traffic)

    detections = find_detections(
        make_sessions([DAY], received_bytes=4 * 10**9, **columns),
        history=history if has_history else None,
    )

    assert [detection.severity for detection in detections] == severities
