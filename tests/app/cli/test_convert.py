"""The output of `convert` keeps the meaning of its input."""

import json

import pytest
from polars.testing import assert_frame_equal

from picket.training.core.errors import InputError
from picket.training.data.sources import Source
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.loading.tables import read_table
from tests.training.sensors.logs import (
    build_training_table,
    format_ndjson,
    make_connection,
    make_flow_event,
)


@pytest.fixture
def eve_path(tmp_path):
    path = tmp_path / "eve.json"
    path.write_bytes(format_ndjson([make_flow_event()]))
    return path


def test_suricata_rows_have_null_payload_sizes_and_a_lower_case_protocol(cli, eve_path):
    row = json.loads(cli("convert", eve_path).stdout)
    columns = ("proto", "orig_bytes", "resp_bytes", "orig_ip_bytes", "source_kind")
    assert [row[name] for name in columns] == ["tcp", None, None, 500, "suricata"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_output_is_read_as_the_original_kind_of_sensor(cli, eve_path, suffix):
    output_path = eve_path.with_name(f"rows.{suffix}")
    cli("convert", eve_path, "-o", output_path)

    expected, actual = (
        read_sensor_data([Source.from_path(path)]) for path in (eve_path, output_path)
    )

    assert actual.kind == "suricata"
    assert_frame_equal(actual.to_frame(), expected.to_frame())
    assert_frame_equal(actual.build_activity().connections, expected.build_activity().connections)
    zeek_table, _ = build_training_table(format_ndjson([make_connection()]))
    with pytest.raises(InputError) as raised:
        read_table(Source.from_path(output_path), zeek_table.schema)
    assert raised.value.code == "source_mismatch"
