from itertools import pairwise
from random import Random

import numpy as np
import pytest

from picket.training.features.windows import HISTORY_DTYPE, HISTORY_SIZE, compute_window_features
from tests.training.sensors.logs import (
    NO_RESPONSE,
    format_tsv,
    make_connection,
    parse_log,
)

OUTCOMES = ({}, {}, NO_RESPONSE, {"conn_state": "REJ", "history": "Sr"})
SOURCE, TARGET, PORT = "id.orig_h", "id.resp_h", "id.resp_p"


def compute_reference_features(records, index):
    """Compute the window features of `records[index]` directly from their definitions."""
    current = records[index]
    history = records[max(0, index - HISTORY_SIZE) : index]

    def select_window(*key_columns, size=100):
        rows = [row for row in history if all(row[name] == current[name] for name in key_columns)]
        return [*rows, current][-size:]

    def select_recent(rows):
        return [row for row in rows if abs(row["ts"] - current["ts"]) <= 2]

    def compute_error_rate(rows, *states):
        return sum(row["conn_state"] in states for row in rows[:-1]) / max(len(rows), 10)

    def compute_same_rate(rows, column):
        return 1 - sum(row[column] != current[column] for row in rows) / max(len(rows), 10)

    def count_distinct(rows, column):
        return len({row[column] for row in rows})

    by_source, by_target = select_window(SOURCE), select_window(TARGET)
    by_target_port = select_window(TARGET, PORT)
    recent_by_target, recent_by_port = select_recent(by_target), select_recent(select_window(PORT))
    same_source_port_count = sum(row["id.orig_p"] == current["id.orig_p"] for row in by_target[:-1])
    intervals = np.diff(sorted(row["ts"] for row in select_window(SOURCE, TARGET, PORT, size=8)))
    return {
        "count": len(recent_by_target),
        "serror_rate": compute_error_rate(recent_by_target, "S0"),
        "rerror_rate": compute_error_rate(recent_by_target, "REJ"),
        "same_srv_rate": compute_same_rate(recent_by_target, PORT),
        "srv_count": len(recent_by_port),
        "srv_serror_rate": compute_error_rate(recent_by_port, "S0"),
        "srv_rerror_rate": compute_error_rate(recent_by_port, "REJ"),
        "srv_diff_host_rate": 1 - compute_same_rate(recent_by_port, TARGET),
        "dst_host_count": len(by_target),
        "dst_host_same_srv_rate": compute_same_rate(by_target, PORT),
        "dst_host_diff_srv_rate": (count_distinct(by_target, PORT) - 1) / max(len(by_target), 10),
        "dst_host_same_src_port_rate": same_source_port_count / max(len(by_target), 10),
        "dst_host_serror_rate": compute_error_rate(by_target, "S0"),
        "dst_host_rerror_rate": compute_error_rate(by_target, "REJ"),
        "dst_host_srv_count": len(by_target_port),
        "dst_host_srv_diff_host_rate": 1 - compute_same_rate(by_target_port, SOURCE),
        "dst_host_srv_serror_rate": compute_error_rate(by_target_port, "S0"),
        "dst_host_srv_rerror_rate": compute_error_rate(by_target_port, "REJ"),
        "src_count": len(select_recent(by_source)),
        "src_hosts": count_distinct(by_source, TARGET),
        "src_services": count_distinct(by_source, PORT),
        "src_error_rate": compute_error_rate(by_source, "S0", "REJ"),
        "regularity": sum(min(pair) / max(*pair, 1e-6) for pair in pairwise(intervals)) / 6,
    }


def compute_features(records):
    """Return the window features of each record, by name."""
    connections = parse_log(format_tsv(records)).connections
    columns, _ = compute_window_features(np.empty(0, HISTORY_DTYPE), connections)
    return [{name: values[row] for name, values in columns.items()} for row in range(len(records))]


def test_features_equal_the_reference_with_a_third_of_the_rows_out_of_order():
    random = Random(0)

    def draw_skewed_integer(upper_bound):
        return int(upper_bound * random.random() ** 4)

    records = [
        make_connection(
            ts=100_000 + index / 32 - random.choice([0, 0, 0, 0, 1.5, 7200]),
            source=f"10.0.0.{draw_skewed_integer(200)}",
            target=f"2001:db8::{draw_skewed_integer(200)}",
            port=draw_skewed_integer(30),
            source_port=draw_skewed_integer(500),
            **random.choice(OUTCOMES),
        )
        for index in range(HISTORY_SIZE + 2000)
    ]
    actual = compute_features(records)
    for index in [
        *range(30),
        *range(30, HISTORY_SIZE, 200),
        *range(HISTORY_SIZE, len(records), 40),
    ]:
        assert actual[index] == pytest.approx(compute_reference_features(records, index)), index


def test_a_late_row_changes_no_earlier_row_and_uses_its_own_time_window():
    burst = [make_connection(ts=1000 + index / 10) for index in range(5)]
    later = [make_connection(ts=9000 + index * 10) for index in range(5)]
    actual = compute_features([*burst, *later, make_connection(ts=1001), make_connection(ts=9041)])
    assert actual[:10] == compute_features([*burst, *later])
    assert [row["count"] for row in actual[-2:]] == [6, 2]


def test_regularity_is_high_for_a_beacon_and_low_for_browsing():
    beacon = [make_connection(ts=1000 + 60 * index + index % 2) for index in range(10)]
    browsing = [make_connection(ts=1000 + time) for time in (0, 1, 30, 32, 200, 203, 204, 900)]
    assert compute_features(beacon)[-1]["regularity"] > 0.95
    assert compute_features(browsing)[-1]["regularity"] < 0.2


@pytest.mark.parametrize(
    "outcome",
    [
        {"proto": "icmp", "conn_state": "OTH", "history": None, "resp_pkts": 0},
        {"conn_state": "S1", "history": "Sh"},
    ],
)
def test_unanswered_pings_and_incomplete_handshakes_are_syn_errors(outcome):
    assert compute_features([make_connection(**outcome)] * 20)[-1]["serror_rate"] == 0.95
