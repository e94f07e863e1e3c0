"""Inputs that consist of several capture files."""

import gzip
import shutil

import pytest

from picket.training.data.sources import Source
from picket.training.loading.sensor_data import read_connections, read_sensor_data
from picket.training.sensors.captures import DUPLICATE_CAUSE
from tests.synthetic_packets import START_TIME, TcpSession, build_pcap

COLUMNS = ("conn_state", "orig_bytes", "orig_pkts", "resp_pkts")


def build_session_packets():
    session = TcpSession("10.0.0.1", "10.0.0.2", 9000, 40000, START_TIME).send_handshake()
    for _ in range(54):
        session.send_data(0, bytes(10))
    return session.send_close().packets


@pytest.mark.parametrize("input_type", ["directory", "archive", "paths"])
def test_rotated_captures_are_read_in_time_order(tmp_path, input_type):
    packets = build_session_packets()
    (directory := tmp_path / "captures").mkdir()
    for index in range(12):
        # A ring buffer has wrapped, so no order of names is the order of time.
        path = directory / f"cap.pcap{(index + 5) % 12}"
        path.write_bytes(build_pcap(packets[5 * index : 5 * index + 5]))
    paths = {
        "directory": directory,
        "archive": shutil.make_archive(tmp_path / "captures", "gztar", directory),
        "paths": sorted(directory.iterdir()),
    }[input_type]

    assert read_connections(paths).select(COLUMNS).rows() == [("SF", 540, 58, 2)]


@pytest.mark.parametrize(("first_count", "second_count"), [(60, 60), (40, 60), (60, 40)])
def test_packets_in_a_copy_of_a_capture_count_once(tmp_path, first_count, second_count):
    packets = build_session_packets()
    (tmp_path / "a.pcap").write_bytes(build_pcap(packets[:first_count]))
    (tmp_path / "a.pcap.gz").write_bytes(gzip.compress(build_pcap(packets[:second_count])))

    data = read_sensor_data([Source.from_path(tmp_path)])

    assert data.to_frame().select(COLUMNS).rows() == [("SF", 540, 58, 2)]
    assert data.report.skipped_lines == {DUPLICATE_CAUSE: min(first_count, second_count)}
