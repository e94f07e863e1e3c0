import numpy as np
import polars as pl
import pytest

from picket.training.behaviour.analysis import analyse_activity
from picket.training.behaviour.beacon import measure_regularity
from picket.training.behaviour.traffic import extend_history
from tests.training.behaviour.activities import (
    CLIENT,
    DAY,
    HOUR,
    OUTSIDER,
    PEER,
    PROBE,
    SERVER,
    add_events,
    find_alerts,
    find_detections,
    get_reason_values,
    list_addresses,
    make_browsing,
    make_probes,
    make_queries,
    make_sessions,
)


def draw_offsets(period, jitter, count, seed=0):
    return np.cumsum(period * np.random.default_rng(seed).uniform(1 - jitter, 1 + jitter, count))


def test_regularity_equals_the_stated_formula():
    [reading] = measure_regularity(
        pl.DataFrame({"pair": 0, "time": np.arange(11) * 300.0})
    ).to_dicts()

    expected = -10 * np.log(2 ** (0.02 - 1) - 2 ** (-0.02 - 1))
    assert reading["regularity"] == pytest.approx(expected)
    assert (reading["period"], reading["tolerance"], reading["regular_count"]) == (300, 0.02, 10)


@pytest.mark.parametrize("count", [8, 30, 300])
def test_random_contacts_are_rarely_regular(count):
    times = np.random.default_rng(count).exponential(600, (2000, count)).cumsum(axis=1)
    rows = pl.DataFrame({"pair": np.repeat(np.arange(2000), count), "time": times.ravel()})

    assert len(measure_regularity(rows)) <= 2


@pytest.mark.parametrize(
    ("period", "jitter", "count"),
    [(5, 0, 2000), (60, 0.5, 300), (600, 0.8, 140), (4 * HOUR, 0.1, 12)],
)
def test_beacon_is_named_with_its_period(period, jitter, count):
    [alert] = find_alerts(make_browsing(), make_sessions(draw_offsets(period, jitter, count)))

    assert (alert.label, alert.severity) == ("beacon", "high")
    assert (alert.source, alert.target, alert.port, alert.count) == (CLIENT, PEER, 443, count)
    assert get_reason_values(alert)["period"] == pytest.approx(period, rel=0.15)


def test_sleeping_laptop_and_bursts_do_not_hide_a_beacon():
    offsets = draw_offsets(1800, 0.2, 200)
    offsets = offsets[offsets % DAY < 9 * HOUR]

    [alert] = find_alerts(make_browsing(), make_sessions(np.add.outer(offsets, [0, 2, 5]).ravel()))

    assert get_reason_values(alert)["period"] == pytest.approx(1800, rel=0.1)


def test_unanswered_beacon_is_found():
    [alert] = find_alerts(make_probes(draw_offsets(120, 0.1, 100)))

    assert (alert.label, alert.count) == ("beacon", 100)


@pytest.mark.parametrize("name_source", ["tls", "dns"])
def test_named_peer_is_followed_across_addresses(name_source):
    addresses = list_addresses("198.18", 100)
    contacts = make_sessions(draw_offsets(300, 0.2, 100), target=addresses)
    if name_source == "tls":
        parts = [add_events(contacts, "tls", name="c2.example.org")]
    else:
        parts = [contacts, make_queries([0], ["c2.example.org"], addresses)]

    [alert] = find_alerts(make_browsing(), *parts)

    assert (alert.domain, alert.target, alert.count) == ("c2.example.org", None, 100)


def test_beacon_through_a_proxy_blames_the_client_only():
    offsets = draw_offsets(300, 0.2, 100)
    requests = add_events(
        make_sessions(offsets, target=SERVER, port=3128), "proxy", name="c2.example.org"
    )
    relayed = add_events(make_sessions(offsets + 0.1, source=SERVER), "tls", name="c2.example.org")

    [alert] = find_alerts(make_browsing(), requests, relayed)

    assert (alert.label, alert.source, alert.domain) == ("beacon", CLIENT, "c2.example.org")


@pytest.mark.parametrize(
    "columns",
    [
        {"port": 123, "protocol": "udp", "sent_bytes": 48, "sent_packets": 1},
        {"target": SERVER, "port": 161, "protocol": "udp"},
        {"target": "239.255.255.250", "port": 1900, "protocol": "udp"},
        {"protocol": "icmp", "source_port": 3, "port": 3},
        {"state": "OTH"},
        PROBE | {"target": SERVER},
        PROBE | {"source": OUTSIDER, "target": SERVER},
    ],
    ids=["ntp", "poller", "multicast", "icmp-reply", "keep-alive", "retries", "inbound-retries"],
)
def test_ordinary_periodic_traffic_is_no_beacon(columns):
    assert (
        find_detections(make_browsing(), make_sessions(draw_offsets(64, 0, 500), **columns)) == []
    )


def test_peer_that_many_hosts_poll_is_ordinary():
    pollers = [make_sessions(draw_offsets(300, 0, 99), source=f"10.0.9.{n}") for n in range(1, 12)]

    assert find_detections(make_browsing(), *pollers) == []


def test_baseline_lowers_a_known_contact_but_not_a_new_one():
    known = make_sessions(draw_offsets(300, 0, 100))
    history = extend_history(analyse_activity(known).traffic)
    later = DAY + draw_offsets(300, 0, 100)

    detections = find_detections(
        make_sessions(later), make_sessions(later, target=OUTSIDER), history=history
    )

    assert {found.target: found.severity for found in detections} == {
        OUTSIDER: "medium",
        PEER: "low",
    }


def test_jittered_beacon_stands_out_from_a_desktops_pollers():
    pollers = [make_sessions(draw_offsets(900, 0, 40), target=f"192.0.2.{n}") for n in range(1, 7)]

    alerts = find_alerts(*pollers, make_sessions(draw_offsets(900, 0.3, 40)))

    assert len(alerts) == 2
    assert PEER in {alert.target for alert in alerts}


def test_name_applies_to_contacts_before_its_first_logged_query():
    contacts = make_sessions(draw_offsets(300, 0.2, 200))

    [alert] = find_alerts(contacts, make_queries([8 * HOUR], ["c2.example.org"], [PEER]))

    assert (alert.domain, alert.count) == ("c2.example.org", 200)


def test_two_connections_for_each_contact_do_not_hide_a_beacon():
    offsets = draw_offsets(120, 0.25, 100)
    delays = np.random.default_rng(0).uniform(1, 2.5, len(offsets))

    [alert] = find_alerts(make_sessions(offsets), make_sessions(offsets + delays))

    assert get_reason_values(alert)["period"] == pytest.approx(120, rel=0.1)


@pytest.mark.parametrize(
    ("jitter", "client_count", "alert_count"), [(0, 30, 0), (0.3, 30, 1), (0, 2, 1)]
)
def test_exact_polling_of_a_public_service_is_an_uptime_check(jitter, client_count, alert_count):
    clients = [f"192.0.2.{number + 1}" for number in range(client_count)]

    alerts = find_alerts(
        make_sessions(np.arange(client_count), source=clients, target=SERVER),
        make_sessions(draw_offsets(300, jitter, 200), source=OUTSIDER, target=SERVER),
    )

    assert len(alerts) == alert_count


def test_contact_in_the_history_is_never_high():
    lookup = make_queries([0], ["www.example.org"])
    contacts = make_sessions(DAY + draw_offsets(300, 0.3, 200), port=22)
    history = extend_history(analyse_activity(make_sessions([0], port=22)).traffic)

    [alert] = find_alerts(make_browsing(), lookup, contacts, history=history)

    assert (alert.severity, alert.priority) == ("medium", 4)
