"""Training on sensor logs: what a baseline removes and keeps, and how labels are read."""

import ipaddress
import json
from random import Random

import numpy as np
import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source
from picket.training.loading.tables import read_table, read_training_table
from picket.training.tabular.columns import TableOptions

START_TIME = 1_700_000_000
DURATION_SECONDS = 6 * 3600
SNMP_PORT, SWEPT_PORT = 161, 445


def build_row(time, source, target, port, byte_count, proto="tcp", **fields):
    """Return a row of conn.log. With a `byte_count` of 0, the connection is unanswered."""
    return {
        "ts": START_TIME + time,
        "uid": f"C{time}{target}",
        "id.orig_h": source,
        "id.orig_p": 30_000 + int(time * 1000) % 30_000,
        "id.resp_h": target,
        "id.resp_p": port,
        "proto": proto,
        "conn_state": "SF" if byte_count else "S0",
        "duration": byte_count / 10_000,
        "orig_bytes": byte_count // 10,
        "resp_bytes": byte_count,
        "orig_pkts": 1 + byte_count // 1000,
        "resp_pkts": byte_count // 1000 + bool(byte_count),
        **fields,
    }


def generate_browsing(seed, row_count=3000, **fields):
    rng = Random(seed)
    return [
        build_row(
            rng.uniform(0, DURATION_SECONDS),
            f"10.0.0.{rng.randint(2, 30)}",
            f"198.51.100.{rng.randint(1, 40)}",
            443,
            int(rng.lognormvariate(9, 1)),
            **fields,
        )
        for _ in range(row_count)
    ]


def generate_hourly_polls():
    return [
        build_row(hour * 3600 + host / 100, "10.0.0.200", f"10.0.0.{host}", SNMP_PORT, 90, "udp")
        for hour in range(6)
        for host in range(2, 14)
    ]


def generate_sweep():
    """Return enough rows that the sweep is not an outlier in the log."""
    return [
        build_row(
            7200 + index / 10, "10.0.0.66", f"10.9.{index // 250}.{index % 250 + 1}", SWEPT_PORT, 0
        )
        for index in range(1000)
    ]


def build_source(rows):
    return Source.from_bytes("conn.log", "".join(json.dumps(row) + "\n" for row in rows).encode())


def match_port(table, port):
    return table.values[:, table.schema.names.index("id.resp_p")] == port


def test_baseline_removes_a_detected_sweep_and_keeps_a_rare_recurring_service():
    rows = generate_browsing(0) + generate_hourly_polls() + generate_sweep()
    table, _ = read_training_table([build_source(rows)])
    assert np.array_equal(table.is_detected, match_port(table, SWEPT_PORT))

    model = train_connection_model(table, TrainingOptions())

    is_flagged = model.score_table(table).labels > 0
    assert is_flagged[table.is_detected].mean() > 0.95
    assert is_flagged[~table.is_detected].mean() <= 0.015
    assert model.card.validation.false_alarm_rate == pytest.approx(is_flagged.mean())

    later = read_table(build_source(generate_browsing(1) + generate_hourly_polls()), model.schema)
    is_flagged = model.score_table(later).labels > 0
    assert is_flagged.mean() <= 0.03
    assert is_flagged[match_port(later, SNMP_PORT)].mean() < 0.1


def test_internal_networks_determine_whether_an_upload_is_an_attack():
    sizes = {"duration": 600, "orig_bytes": 5 * 10**9, "orig_pkts": 4 * 10**6}
    upload = build_row(7200, "203.0.113.66", "192.0.2.9", 443, 5000, **sizes)
    source = build_source([*generate_browsing(0), upload])
    networks = [ipaddress.ip_network("10.0.0.0/8"), ipaddress.ip_network("203.0.113.0/24")]
    for internal_networks, expected_count in ((networks, 1), (networks[:1], 0)):
        table, _ = read_training_table([source], internal_networks=internal_networks)
        assert table.is_detected.sum() == expected_count


def test_rows_labelled_normal_are_never_marked_as_detected():
    rows = [row | {"label": "Benign"} for row in generate_browsing(0) + generate_sweep()]
    table, _ = read_training_table([build_source(rows)])
    assert not table.is_detected.any()


def test_several_labels_and_patterns_form_one_normal_class():
    labels = ["web-ok", "mail-ok", "backup", "worm", "Background", "No Label"]
    rows = [
        row for seed, label in enumerate(labels) for row in generate_browsing(seed, 10, label=label)
    ]
    options = TableOptions(normal_class=("*-ok", "backup"))
    training, _ = read_training_table([build_source(rows)], options)
    test = read_table(build_source(rows), training.schema, labelled=True)
    for table in (training, test):
        assert table.labels.names == ("normal", "worm")
        assert np.bincount(table.labels.codes).tolist() == [30, 10]
