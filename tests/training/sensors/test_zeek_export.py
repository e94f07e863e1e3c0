import json

import pytest
from polars.testing import assert_frame_equal

from picket.training.data.sources import Source
from picket.training.datasets.zeek_log import generate_zeek_log
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.sensors.zeek_export import iter_zeek_chunks

ENDPOINTS = {
    "id.orig_h": "10.0.0.1",
    "id.orig_p": 50000,
    "id.resp_h": "2001:db8::1",
    "id.resp_p": 80,
}
OTHER_ROWS = [
    {"_path": "dns", "query": "a.example", "answers": ["192.0.2.1"]},
    {"_path": "ssl", "server_name": "b.example"},
    {"_path": "http", "method": "GET", "host": "c.example", "uri": "/private?token=S3cret"},
    {"_path": "http", "method": "CONNECT", "host": "d.example", "uri": "d.example:443"},
    {"_path": "ssh", "auth_success": False, "auth_attempts": 3},
    {"_path": "open_conn", "proto": "tcp", "duration": 7200.0, "conn_state": "S1"},
]


@pytest.mark.parametrize("source_kind", ["zeek", "capture"])
def test_chunks_read_back_as_the_same_activity_and_source_kind(source_kind):
    other_lines = "".join(
        json.dumps({"ts": 1.7e9 + index, "uid": f"C{index}"} | ENDPOINTS | row) + "\n"
        for index, row in enumerate(OTHER_ROWS)
    )
    logs = {"conn.log": generate_zeek_log(250), "other.log": other_lines.encode()}
    data = read_sensor_data([Source.from_bytes(*log) for log in logs.items()])
    frames = data.connections.to_frame(), data.open_connections.to_frame(), data.events

    chunks = list(iter_zeek_chunks(source_kind, *frames, chunk_row_count=100))
    restored = read_sensor_data([Source.from_bytes("chunk", body) for body, _ in chunks])

    assert [row_count for _, row_count in chunks] == [100, 100, 56]
    assert all(b"S3cret" not in body for body, _ in chunks)
    assert restored.kind == source_kind
    assert_frame_equal(restored.events, data.events)
    assert_frame_equal(restored.build_activity().connections, data.build_activity().connections)
