"""Sensor data is reduced to connections and names before it is sent or stored."""

import io
import json
import tarfile
from compression import zstd

import pytest
from polars.testing import assert_frame_equal

from picket.app.client.http import HttpSession
from picket.app.datasets.store import read_chunks
from picket.training.data.sources import Source
from picket.training.features.traffic import find_available_features
from picket.training.loading.reduction import reduce_file
from picket.training.loading.sensor_data import read_sensor_data
from tests.synthetic_packets import START_TIME, TcpSession, build_pcap
from tests.training.sensors.logs import (
    format_ndjson,
    format_tsv,
    make_connection,
    make_flow_event,
    read_log,
)

SECRET = "S3cretValue"
ENDPOINTS = {name: value for name, value in make_connection().items() if name.startswith("id.")}
REQUEST = ENDPOINTS | {"ts": 1700000000.5, "uid": "Cabc1", "password": SECRET}
LOGS = {
    "a-notes.txt": SECRET.encode(),
    "conn.log": format_tsv([make_connection()]),
    "ftp.log": format_ndjson([REQUEST | {"_path": "ftp"}]),
    "http.log": format_ndjson([REQUEST | {"host": "shop.example", "uri": f"/?token={SECRET}"}]),
}


def build_log_archive():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, content in LOGS.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def build_capture():
    request = f"GET /{SECRET} HTTP/1.1\r\nHost: shop.example\r\nAuthorization: {SECRET}\r\n\r\n"
    session = TcpSession("10.0.0.1", "10.0.0.2", 80, 40000, START_TIME).send_handshake()
    return build_pcap(session.send_data(0, request.encode()).send_close().packets)


def assert_reduced(content):
    assert SECRET.encode() not in zstd.decompress(content)
    data = read_log(content)
    assert (len(data.connections), data.events["name"].to_list()) == (1, ["shop.example"])


@pytest.mark.parametrize("build_content", [build_log_archive, build_capture])
def test_server_stores_only_connections_and_names(api, database, build_content):
    dataset = api.post("/datasets?kind=connections", content=build_content()).json()
    assert_reduced(b"".join(read_chunks(database, dataset["id"])))


def test_command_sends_only_connections_and_names(cli, tmp_path, monkeypatch):
    (directory := tmp_path / "logs").mkdir()
    for name, content in LOGS.items():
        (directory / name).write_bytes(content)
    send_request, bodies = HttpSession.send_request, []

    def record_body(*arguments, content, **options):
        bodies.append(b"".join(content))
        return send_request(*arguments, content=bodies[-1], **options)

    monkeypatch.setattr(HttpSession, "send_request", record_body)
    cli("datasets", "upload", directory, "--kind", "connections")
    (body,) = bodies
    assert_reduced(body)


def test_log_without_connections_or_names_is_rejected(api):
    response = api.post("/datasets?kind=connections", content=LOGS["ftp.log"])
    assert (response.status_code, response.json()["code"]) == (422, "no_records")


def test_named_label_column_is_stored(api, database):
    log = format_ndjson([make_connection(attack="scan", detailedlabel="syn")])
    api.post("/datasets?kind=connections&label=attack", content=log).raise_for_status()
    data = read_log(b"".join(read_chunks(database, 1)), label_column="attack")
    assert data.to_frame().select("label", "detailedlabel").rows() == [("scan", "syn")]


@pytest.mark.parametrize(
    "content",
    [
        build_capture(),
        format_ndjson([make_connection(local_orig=True, duration=1e-6, uid=None)]),
        format_tsv([make_connection()], ["ts", *ENDPOINTS, "proto", "conn_state"]),
        format_ndjson([make_connection(), make_connection(_path="open_conn", uid="C2")]),
        json.dumps(make_flow_event()).encode(),
        b"ts,td,sa,da,sp,dp,pr,ipkt,ibyt\n1780000000,2,10.0.0.1,10.0.0.2,4000,53,UDP,2,200\n",
    ],
    ids=["capture", "json", "absent-columns", "open-connection", "suricata", "nfdump"],
)
def test_reduced_data_equals_the_original(content):
    expected = read_sensor_data([Source.from_bytes("input", content)])
    actual = read_log(b"".join(reduce_file(io.BytesIO(content), "input")))

    assert (actual.kind, actual.report.errors) == (expected.kind, [])
    assert find_available_features(actual.connections) == find_available_features(
        expected.connections
    )
    assert_frame_equal(actual.to_frame(), expected.to_frame())
    assert_frame_equal(actual.build_activity().connections, expected.build_activity().connections)
