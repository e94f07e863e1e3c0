from ipaddress import ip_network

import numpy as np
import pytest

from tests.training.behaviour.activities import (
    CLIENT,
    DAY,
    HOUR,
    OUTSIDER,
    PEER,
    PROBE,
    SERVER,
    find_alerts,
    find_detections,
    get_reason_values,
    list_addresses,
    make_probes,
    make_sessions,
)


@pytest.mark.parametrize("seconds", [2, 3 * DAY])
def test_internal_port_scan_is_one_high_alert(seconds):
    scan = make_probes(np.linspace(0, seconds, 200), target=SERVER, port=np.arange(1, 201))

    [alert] = find_detections(scan)

    assert (alert.label, alert.severity, alert.count) == ("port_scan", "high", 200)
    assert (alert.source, alert.target, alert.port) == (CLIENT, SERVER, None)


def test_internet_scanners_are_summarised_for_each_day():
    scans = [
        make_probes(
            day * DAY + np.arange(20 + index),
            source=f"198.51.100.{index}",
            target=SERVER,
            port=np.arange(1, 21 + index),
        )
        for day in (0, 1)
        for index in range(1, 31)
    ]

    alerts = find_detections(*scans)

    assert [(alert.severity, alert.source, len(alert.sources)) for alert in alerts] == 2 * [
        ("medium", None, 30)
    ]
    assert (alerts[0].sources[0].address, alerts[0].sources[0].count) == ("198.51.100.30", 50)


def test_suppressed_scanner_is_summarised_apart():
    scans = [
        make_probes(np.arange(50), source=source, target=SERVER, port=np.arange(1, 51))
        for source in (OUTSIDER, PEER)
    ]

    alerts = find_alerts(*scans, suppressed_sources=[ip_network(PEER)])

    assert {alert.source: alert.is_suppressed for alert in alerts} == {OUTSIDER: False, PEER: True}


@pytest.mark.parametrize(
    "columns",
    [
        {"port": np.arange(50000, 50200)},
        PROBE | {"protocol": "udp", "port": np.arange(33434, 33534).repeat(2)},
        PROBE | {"protocol": "udp", "source_port": 53, "port": np.arange(50000, 50200)},
    ],
    ids=["passive-ftp", "traceroute", "late-dns-replies"],
)
def test_protocols_with_many_ports_are_no_scan(columns):
    assert find_detections(make_sessions(np.arange(200), target=SERVER, **columns)) == []


@pytest.mark.parametrize(("prefix", "seconds"), [("10.1", 5), ("10.1", 2 * DAY), ("198.18", 600)])
def test_sweep_lists_every_target(prefix, seconds):
    targets = list_addresses(prefix, 2000)

    [alert] = find_detections(make_probes(np.linspace(0, seconds, 2000), target=targets, port=445))

    assert (alert.label, alert.severity, alert.source, alert.port) == (
        "host_sweep",
        "high",
        CLIENT,
        445,
    )
    assert {host.address for host in alert.targets} == set(targets)


def test_fast_sweep_is_found_within_heavy_browsing():
    rng = np.random.default_rng(0)
    browsing = make_sessions(rng.uniform(0, DAY, 3000), target=list_addresses("198.19", 3000))

    [alert] = find_alerts(
        browsing, make_probes(HOUR + np.arange(200), target=list_addresses("198.18", 200))
    )

    assert (alert.label, alert.count) == ("host_sweep", 200)


def test_outage_of_known_servers_is_no_sweep():
    targets = list_addresses("198.18", 300)

    before = make_sessions(np.arange(300), target=targets)

    assert find_detections(before, make_probes(HOUR + np.arange(300), target=targets)) == []


def test_monitor_that_polls_absent_hosts_is_no_sweep():
    polls = make_probes(np.arange(50 * 24) * 72, target=24 * list_addresses("10.1", 50), port=161)

    assert find_detections(polls) == []


def test_flood_leaves_out_the_targets_ordinary_clients():
    forged = make_probes(
        np.arange(3000) / 100, source=list_addresses("198.18", 3000), target=SERVER
    )
    visitors = make_sessions([3, 11, 25], source=OUTSIDER, target=SERVER)

    [alert] = find_detections(forged, visitors)

    assert (alert.label, alert.source, alert.target, alert.count) == ("flood", None, SERVER, 3000)


def test_packet_flood_in_one_connection():
    [alert] = find_detections(make_probes([0], protocol="udp", sent_packets=10**6, duration=30))

    assert (alert.label, get_reason_values(alert)["packets"]) == ("flood", 10**6)


def test_steadily_busy_server_is_no_flood():
    offsets = np.random.default_rng(0).uniform(0, 600, 40_000)
    sizes = np.random.default_rng(1).integers(100, 9000, 40_000)

    assert find_detections(make_sessions(offsets, target=SERVER, received_bytes=sizes)) == []


@pytest.mark.parametrize(("sent_bytes", "label"), [(1024, "flood"), (30, "port_scan")])
def test_datagram_size_separates_a_random_port_flood_from_a_scan(sent_bytes, label):
    datagrams = make_probes(
        np.arange(3000) / 100, protocol="udp", port=1 + np.arange(3000), sent_bytes=sent_bytes
    )

    [alert] = find_alerts(datagrams)

    assert (alert.label, alert.count) == (label, 3000)


@pytest.mark.parametrize(
    ("state", "client", "severity"),
    [("REJ", CLIENT, "low"), ("S0", CLIENT, "high"), ("REJ", "10.0.0.6", "high")],
)
def test_rejected_retries_of_a_served_client_are_low(state, client, severity):
    [detection] = find_detections(
        make_sessions([0], source=client, target=SERVER),
        make_probes(HOUR + np.arange(2000) / 20, target=SERVER, state=state),
    )

    assert (detection.label, detection.severity) == ("flood", severity)


@pytest.mark.parametrize(
    ("target", "duration", "packet_rate", "severity"),
    [
        (SERVER, DAY, 300, "low"),
        (SERVER, 300, 300, "high"),
        (SERVER, DAY, 50_000, "high"),
        (PEER, DAY, 300, "high"),
    ],
)
def test_lasting_internal_udp_export_is_low(target, duration, packet_rate, severity):
    stream = make_probes(
        [0], target=target, protocol="udp", duration=duration, sent_packets=duration * packet_rate
    )

    [detection] = find_detections(stream)

    assert detection.severity == severity
    assert f"with {duration * packet_rate:,} packets in" in detection.summary


@pytest.mark.parametrize(("cycle_count", "alert_count"), [(1, 1), (50, 0)])
def test_monitor_of_open_ports_is_no_scan(cycle_count, alert_count):
    checks = make_sessions(
        15 * np.arange(20 * cycle_count),
        target=SERVER,
        port=np.tile(8000 + np.arange(20), cycle_count),
        sent_bytes=0,
        received_bytes=0,
    )

    assert len(find_alerts(checks)) == alert_count


def test_packet_flood_from_many_external_sources():
    sources = [f"198.51.100.{number}" for number in range(1, 101)]
    columns = {"protocol": "udp", "sent_packets": 5000, "duration": 60}

    [alert] = find_alerts(
        make_probes(np.arange(100) / 10, source=sources, target=SERVER, **columns)
    )

    assert (alert.label, len(alert.sources)) == ("flood", 100)
