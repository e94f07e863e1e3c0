from ipaddress import ip_network

import numpy as np
import polars as pl
import pytest

from picket.training.behaviour.retention import expire_activity, split_periods
from picket.training.behaviour.sides import find_internal_addresses
from picket.training.behaviour.traffic import HISTORY_SCHEMA
from picket.training.data.activity import Activity
from tests.training.behaviour.activities import (
    CLIENT,
    DAY,
    HOUR,
    OUTSIDER,
    PEER,
    SERVER,
    START,
    find_alerts,
    find_detections,
    list_addresses,
    make_browsing,
    make_probes,
    make_sessions,
)


@pytest.fixture(scope="module")
def compromised_host():
    return Activity.concatenate(
        [
            make_browsing(),
            make_sessions(300 * np.arange(200)),
            make_sessions([5 * HOUR], target=OUTSIDER, sent_bytes=5 * 10**9),
            make_probes(HOUR + np.arange(2000) / 10, target=list_addresses("10.1", 2000), port=445),
            make_sessions(np.arange(0, DAY, 30), protocol="icmp", source_port=3, port=3),
        ]
    )


def test_each_behaviour_of_one_host_is_its_own_alert(compromised_host):
    detections = find_detections(compromised_host)

    assert {(found.label, found.severity, found.count) for found in detections} == {
        ("beacon", "high", 200),
        ("exfiltration", "high", 1),
        ("host_sweep", "high", 2000),
    }
    for found in detections:
        assert sum(found.timeline) == sum(host.count for host in found.targets) == found.count
        assert {sample["target_port"] for sample in found.samples} == {found.port}


def test_detections_do_not_depend_on_row_order(compromised_host):
    shuffled = Activity(compromised_host.connections.sample(fraction=1, shuffle=True, seed=0))

    assert find_detections(shuffled) == find_detections(compromised_host)


def test_empty_activity_has_no_detections():
    assert find_detections() == []


@pytest.mark.parametrize(
    ("columns", "networks", "expected"),
    [
        ({}, [], {CLIENT}),
        ({}, ["203.0.113.0/24"], {PEER}),
        ({"is_source_local": False, "is_target_local": True}, [], {PEER}),
        ({"source": ["192.0.2.1", OUTSIDER, "198.18.0.1"]}, [], {PEER}),
        ({"source": "2001:db8::5", "target": "2001:db8:1::9"}, [], {"2001:db8::5"}),
    ],
    ids=["private", "option", "flags", "inferred", "inferred-ipv6"],
)
def test_internal_addresses(columns, networks, expected):
    connections = make_sessions([0, 1, 2], **columns).connections

    assert set(find_internal_addresses(connections, list(map(ip_network, networks)))) == expected


def test_old_activity_moves_into_the_history():
    activity = Activity.concatenate(
        [make_sessions([0]), make_sessions([20 * DAY], target=OUTSIDER)]
    )

    kept, history = expire_activity(activity, HISTORY_SCHEMA.to_frame(), START + 20 * DAY)

    assert kept.connections["target"].to_list() == [OUTSIDER]
    assert history.select("source", "peer_group", "first_seen").rows() == [(CLIENT, PEER, START)]


def test_flood_of_new_addresses_does_not_displace_a_beacon():
    flood = make_probes(
        DAY + np.arange(30_000) / 10, source=list_addresses("198.18", 30_000), target=SERVER
    )
    activity = Activity.concatenate([make_sessions(600 * np.arange(100)), flood])

    kept, _ = expire_activity(activity, HISTORY_SCHEMA.to_frame(), START + DAY, max_row_count=5000)

    assert kept.row_count <= 5000
    assert [alert.count for alert in find_alerts(kept) if alert.label == "beacon"] == [100]


def test_large_input_is_split_into_consecutive_periods():
    offsets = np.random.default_rng(0).permutation(1000)
    parts = [make_sessions(chunk) for chunk in offsets.reshape(10, 100)]

    periods = [period.connections["time"].sort() for period in split_periods(parts, 300)]

    assert max(map(len, periods)) <= 300
    assert (pl.concat(periods) - START).to_list() == list(range(1000))
