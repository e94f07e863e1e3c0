"""The reports of files and flow records that cannot be used."""

import pytest

from picket.training.core.errors import InputError
from picket.training.data.sources import Source
from picket.training.loading.sensor_data import read_sensor_data
from tests.training.sensors.logs import read_log

VPC_LOG = (
    "interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end log-status\n"
    "eni-a 10.0.0.1 10.0.0.2 40000 443 6 1 44 1780000000 1780000002 OK\n"
)


@pytest.mark.parametrize(("column", "expected"), [("packets", "packets"), ("srcaddr", "source")])
def test_skipped_files_are_named_with_the_missing_column(tmp_path, column, expected):
    (tmp_path / "a.log").write_text(VPC_LOG)
    (tmp_path / "b.log").write_text(VPC_LOG.replace(column, "misspelt"))
    (tmp_path / "c.txt").write_text("some notes\n")

    report = read_sensor_data([Source.from_path(tmp_path)]).report

    assert report.skipped_files == {"incomplete header": 1, "unrecognised format": 1}
    assert report.unrecognised_files == [str(tmp_path / "c.txt")]
    (error,) = report.errors
    assert error.file == str(tmp_path / "b.log")
    assert repr(expected) in error.message
    with pytest.raises(InputError, match=repr(expected)):
        read_sensor_data([Source.from_path(tmp_path / "b.log")])


@pytest.mark.parametrize("content", [b"", b"\n"])
def test_empty_file_is_not_reported_as_a_table(content):
    with pytest.raises(InputError) as raised:
        read_log(content)
    assert raised.value.code == "no_records"


@pytest.mark.parametrize(
    "header",
    [
        "ts,te,td,sa,da,sp,dp,pr,ipkt",
        "StartTime,LastTime,Dur,SrcAddr,DstAddr,Sport,Dport,Proto,TotPkts",
    ],
)
def test_record_with_neither_duration_nor_end_is_malformed(header):
    rows = [
        f"1780000000,{end},{duration},10.0.0.1,10.0.0.2,4000{index},53,udp,1"
        for index, (end, duration) in enumerate([("", "2"), ("1780000003", ""), ("", "")])
    ]
    data = read_log("\n".join([header, *rows]).encode())

    assert sorted(data.to_frame()["duration"]) == [2, 3]
    assert [error.line_number for error in data.report.errors] == [4]
