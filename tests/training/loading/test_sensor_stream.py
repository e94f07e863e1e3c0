from random import Random

import msgspec
import numpy as np
import pytest

from picket.training.data.schema import KDD_SCHEMA
from picket.training.data.sources import Source
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.loading.inputs import open_inputs
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.loading.sensor_logs import SensorStream, iter_feature_batches
from picket.training.sensors.zeek import STANDARD_COLUMNS
from tests.training.sensors.logs import (
    build_training_table,
    format_ndjson,
    format_tsv,
    make_connection,
    make_flow_event,
    read_log,
)
from tests.training.tabular.documents import expect_error

ATTACKS = [AttackSpec("scan", 300, 0.2), AttackSpec("flood", 300, 0.9)]


@pytest.fixture(scope="module")
def file_table():
    return build_training_table(generate_zeek_log(9000, 0, ATTACKS))[0]


def read_chunk(stream, chunk):
    inputs = open_inputs([Source.from_bytes("body", chunk)], default_kind="zeek")
    return read_sensor_data(inputs, zeek_format=stream.zeek, allow_malformed=True).connections


def restart_stream(stream):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(stream), type=SensorStream)


def compute_table(text, schema, **options):
    (batch,) = iter_feature_batches(read_log(text), schema, **options)
    return batch.table


@pytest.mark.parametrize("log_format", ["tsv", "json"])
def test_live_chunks_across_restarts_give_the_features_of_the_file(file_table, log_format):
    lines = generate_zeek_log(9000, 0, ATTACKS, log_format=log_format).splitlines(keepends=True)
    rng, stream, matrices = Random(1), SensorStream(), []
    while lines:
        line_count = rng.choice([0, 1, 3, 50, 1500])
        connections = read_chunk(stream, b"".join(lines[:line_count]))
        matrices.append(stream.compute_features(connections, file_table.schema).values)
        stream, lines = restart_stream(stream), lines[line_count:]
    np.testing.assert_array_equal(np.concatenate(matrices), file_table.values)


def test_header_applies_to_subsequent_chunks_despite_another_log_between_them():
    columns, stream = STANDARD_COLUMNS[::-1], SensorStream()
    read_chunk(stream, format_tsv([], columns))
    read_chunk(stream, format_tsv([make_connection(query="a")], (*STANDARD_COLUMNS[:6], "query")))
    chunk = format_tsv([make_connection()], columns, header=False)
    assert read_chunk(restart_stream(stream), chunk).to_frame()["id.resp_p"].item() == 80


def test_state_size_is_bounded_during_a_flood():
    stream = SensorStream()
    stream.advance_windows(
        read_chunk(stream, generate_zeek_log(0, 0, [AttackSpec("flood", 20_000)]))
    )
    assert len(msgspec.msgpack.encode(stream)) < 300_000


def test_services_are_sorted_and_unseen_categories_are_reported(file_table):
    services = ["ssl,Quic", "quic,ssl", None]
    text = format_tsv([make_connection(service=service) for service in services])
    table = compute_table(text, file_table.schema, in_input_order=True)
    index = file_table.schema.names.index("service")
    assert [table.get_value(row, index) for row in range(3)] == ["quic,ssl", "quic,ssl", "none"]
    assert table.unseen_categories == {"service": ("quic,ssl",)}


def test_kdd_schema_is_rejected_with_its_missing_features():
    with expect_error("missing_features", model_source="kdd", log_format="zeek") as caught:
        compute_table(format_tsv([make_connection()]), KDD_SCHEMA, model_name="old")
    assert "num_failed_logins" in caught.value.details["features"]
    assert "'old'" in str(caught.value)


def test_zeek_and_suricata_schemas_are_incompatible(file_table):
    eve_log = format_ndjson([make_flow_event()])
    with expect_error("source_mismatch", model_source="zeek", log_format="suricata"):
        compute_table(eve_log, file_table.schema)
    with expect_error("source_mismatch", model_source="suricata", log_format="zeek"):
        compute_table(format_tsv([make_connection()]), build_training_table(eve_log)[0].schema)


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        (
            format_tsv(
                [make_connection()], [name for name in STANDARD_COLUMNS if name != "duration"]
            ),
            ["duration"],
        ),
        (
            format_ndjson([make_connection(orig_pkts=None, resp_pkts=None)]),
            ["orig_pkts", "resp_pkts"],
        ),
    ],
    ids=["tsv", "json"],
)
def test_missing_columns_are_rejected(file_table, text, missing):
    with expect_error("missing_features", features=missing):
        compute_table(text, file_table.schema)


def test_connection_without_a_required_number_is_skipped_and_reported(file_table):
    data = read_log(format_ndjson([make_connection(), make_connection(orig_pkts=None)]))
    (batch,) = iter_feature_batches(data, file_table.schema)
    assert (batch.connections.line_numbers.tolist(), data.report.skipped_line_count) == ([1], 1)
