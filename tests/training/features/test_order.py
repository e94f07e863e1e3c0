import shutil
from datetime import UTC, datetime, timedelta
from random import Random

import numpy as np
import polars as pl
import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.features.windows import HISTORY_DTYPE, compute_window_features
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.loading.sensor_logs import iter_feature_batches
from tests.training.sensors.logs import (
    NO_RESPONSE,
    build_training_table,
    format_ndjson,
    make_connection,
    make_flow_event,
    read_log,
)


def generate_zeek_lines():
    log = generate_zeek_log(2000, 0, [AttackSpec("scan", 200)], labelled=True, log_format="json")
    return log.splitlines(keepends=True)


def generate_simultaneous_flow_lines():
    events = (
        make_flow_event(flow_id=index % 7, dest_port=index % 50, src_port=1000 + index)
        for index in range(300)
    )
    return format_ndjson(events).splitlines(keepends=True)


def generate_flow_lines(seed):
    """Return ordinary traffic as Suricata flow events, sorted by start time."""
    events = []
    for index, row in enumerate(
        read_log(generate_zeek_log(6000, seed)).to_frame().sort("ts").to_dicts()
    ):
        start = datetime.fromtimestamp(row["ts"], UTC)
        flow = {
            "start": start.isoformat(),
            "end": (start + timedelta(seconds=row["duration"])).isoformat(),
            "pkts_toserver": row["orig_pkts"],
            "pkts_toclient": row["resp_pkts"],
            "bytes_toserver": row["orig_ip_bytes"],
            "bytes_toclient": row["resp_ip_bytes"],
        }
        event = make_flow_event(
            flow_id=index,
            src_ip=row["id.orig_h"],
            src_port=row["id.orig_p"],
            dest_ip=row["id.resp_h"],
            dest_port=row["id.resp_p"],
            proto=row["proto"].upper(),
            app_proto=row["service"] or "failed",
            flow=flow,
        )
        events.append(event)
    return format_ndjson(events).splitlines(keepends=True)


@pytest.mark.parametrize("generate_lines", [generate_zeek_lines, generate_simultaneous_flow_lines])
def test_features_are_independent_of_line_order_and_rows_follow_it(generate_lines):
    lines = generate_lines()
    permutation = Random(0).sample(range(len(lines)), len(lines))
    logs = b"".join(lines), b"".join(lines[index] for index in permutation)
    expected, actual = (build_training_table(log)[0] for log in logs)
    np.testing.assert_array_equal(actual.values, expected.values)

    def read_values(log):
        batches = iter_feature_batches(
            read_log(log), expected.schema, in_input_order=True, batch_rows=128
        )
        return np.concatenate([batch.table.values for batch in batches])

    np.testing.assert_array_equal(read_values(logs[1]), read_values(logs[0])[permutation])


def test_scan_has_the_same_features_among_lines_from_a_clock_two_days_ahead():
    scan = [make_connection(ts=1e9 + port / 50, port=port, **NO_RESPONSE) for port in range(1, 200)]
    others = [make_connection(ts=1e9 + 2 * 86_400 + index) for index in range(len(scan))]
    interleaved = [row for pair in zip(scan, others, strict=True) for row in pair]
    frame = read_log(format_ndjson(interleaved)).to_frame(features=True)
    assert frame.filter(conn_state="S0")["dst_host_serror_rate", "count"].equals(
        read_log(format_ndjson(scan)).to_frame(features=True)["dst_host_serror_rate", "count"]
    )
    assert frame.filter(conn_state="S0").select(pl.max("src_services")).item() == 100


def test_a_model_trained_on_hash_ordered_flows_flags_few_sorted_flows():
    training_lines = generate_flow_lines(seed=1)
    Random(0).shuffle(training_lines)
    table, _ = build_training_table(b"".join(training_lines))
    model = train_connection_model(table, TrainingOptions())

    batches = iter_feature_batches(read_log(b"".join(generate_flow_lines(seed=2))), model.schema)
    labels = np.concatenate([model.score_table(batch.table).labels for batch in batches])

    assert len(labels) == 6000
    assert (labels > 0).mean() < 0.03


def test_identical_rows_count_once_only_if_they_have_a_uid():
    data = read_log(format_ndjson([make_connection()] * 3 + [make_connection(uid=None)] * 2))
    assert (len(data.connections), data.report.skipped_lines) == (3, {"duplicate connection": 2})


@pytest.mark.parametrize("name", ["server-3-days.tar", "ubuntu-benign-day"])
def test_canonical_order_gives_features_close_to_those_of_live_order(public_data, name, tmp_path):
    path = public_data / "zeek" / name
    if path.is_file():
        # The hourly files are in live order by name, but not in the archive.
        shutil.unpack_archive(path, tmp_path, filter="data")
        path = tmp_path
    data = read_sensor_data([Source.from_path(path)])
    live_connections = data.connections.take_rows(np.argsort(data.input_indices))
    live_features, _ = compute_window_features(np.empty(0, HISTORY_DTYPE), live_connections)
    frame, is_close = data.to_frame(features=True), True
    for feature, expected in live_features.items():
        actual = frame[feature].to_numpy()
        is_count = expected.max() > 1
        is_close &= abs(np.log10(actual / expected) / 2 if is_count else actual - expected) <= 0.1
    assert is_close.mean() > 0.9
