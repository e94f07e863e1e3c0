import csv
import gzip
import io
import lzma
import shutil
import tarfile
import zlib
from compression import zstd
from random import Random

import pytest

from picket.training.core.errors import LimitError, PicketError
from picket.training.data.sources import Source
from picket.training.datasets.zeek_log import generate_zeek_log
from picket.training.loading.sensor_data import read_connections, read_sensor_data
from picket.training.loading.tables import read_table, read_training_table
from picket.training.sensors.zeek import STANDARD_COLUMNS
from tests.training.sensors.logs import (
    format_ndjson,
    format_tsv,
    make_connection,
    make_flow_event,
    read_log,
)
from tests.training.tabular.documents import expect_error

CONNECTIONS = [
    make_connection(ts=1000 + index, uid=f"C{index}", service="ssl,http") for index in range(30)
]
EXPECTED_FRAME = read_log(format_tsv(CONNECTIONS)).to_frame()


def read_path(*paths):
    return read_sensor_data([Source.from_path(path) for path in paths])


def build_tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def format_table(**dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, ("", *STANDARD_COLUMNS), **dialect)
    writer.writeheader()
    writer.writerows(CONNECTIONS)
    return text.getvalue().encode()


@pytest.fixture
def log_directory(tmp_path):
    endpoints = STANDARD_COLUMNS[:6]
    files = {
        "day1/capture_loss.log.gz": gzip.compress(b'{"ts":1.0,"gaps":0}\n'),
        "day1/conn-summary.log": b">== Total ===\n",
        "day1/conn.00.log.gz": gzip.compress(format_tsv(CONNECTIONS[:10])),
        "day1/dns.00.log.xz": lzma.compress(
            format_tsv([make_connection(query="a.test")], (*endpoints, "query"))
        ),
        "day1/ntp.00.log": format_tsv([make_connection(stratum=2)], (*endpoints, "stratum")),
        "day1/open_conn.00.log": format_ndjson([make_connection(uid="C29"), make_connection()]),
        "day2/conn.00.log.zst": zstd.compress(format_ndjson(CONNECTIONS[10:])),
        "day2/stderr.log": b"",
    }
    for name, content in files.items():
        path = tmp_path / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "logs"


@pytest.mark.parametrize("archive_format", [None, "tar", "gztar", "zip"])
def test_zeek_directory_and_its_archives_give_the_same_data(log_directory, archive_format):
    path = log_directory
    if archive_format:
        path = shutil.make_archive(str(log_directory), archive_format, log_directory)
    data = read_path(path)

    assert data.to_frame().sort("ts").equals(EXPECTED_FRAME)
    assert (data.events["name"].to_list(), len(data.open_connections)) == (["a.test"], 2)
    assert (data.report.connection_count, data.report.skipped_line_count) == (30, 0)
    assert data.report.skipped_files == {"unrecognised format": 2, "other Zeek log": 1, "empty": 1}
    table, _ = read_training_table([Source.from_path(path)])
    assert len(read_table(Source.from_path(path), table.schema)) == 30


def test_linked_directories_and_copied_files_count_once(log_directory):
    (log_directory / "current").symlink_to(log_directory / "day1")
    (log_directory / "day2/loop").symlink_to(log_directory)
    shutil.copy(log_directory / "day1/conn.00.log.gz", log_directory / "copy.gz")
    report = read_path(log_directory).report
    assert (report.connection_count, report.event_count) == (30, 1)
    assert report.skipped_lines == {"duplicate connection": 10}


@pytest.mark.parametrize(
    "text",
    [
        format_ndjson(CONNECTIONS).replace(b'"id.', b'"id_'),
        format_tsv(CONNECTIONS).replace(b"\tid.", b"\tid_"),
        format_tsv(CONNECTIONS).replace(b"-\n", b"-\t\n"),
        format_table(),
        format_table(lineterminator="\r"),
        format_table(delimiter="|").replace(b"|", b" | "),
        format_table(delimiter="|"),
        format_table(delimiter=";", quoting=csv.QUOTE_ALL),
    ],
    ids=range(8),
)
def test_other_spellings_and_separators_give_the_same_connections(text):
    data = read_log(text)
    assert data.to_frame().equals(EXPECTED_FRAME)
    assert data.report.errors == []


@pytest.mark.parametrize("log_name", ["open_conn", "conn_long"])
def test_interim_reports_reach_the_detectors_but_are_not_counted(log_name):
    directive = f"#path\t{log_name}\n".encode()
    for text in (
        format_ndjson([make_connection(_path=log_name)]),
        directive + format_ndjson([make_connection()]),
        format_tsv([make_connection()]).replace(b"#fields", directive + b"#fields"),
    ):
        data = read_log(format_tsv(CONNECTIONS) + text)
        assert (data.report.connection_count, len(data.build_activity().connections)) == (30, 31)


def test_malformed_lines_are_located_across_chunks():
    lines = generate_zeek_log(40_000).splitlines(keepends=True)
    lines[39_000] = b"junk\n"
    report = read_log(b"".join(lines)[:-40]).report
    assert (report.connection_count, report.skipped_line_count) == (39_998, 2)
    assert [error.line_number for error in report.errors] == [39_001, len(lines)]


@pytest.mark.parametrize("pack", [gzip.compress, lambda log: build_tar({"conn.log": log})])
def test_truncated_archive_is_read_up_to_the_damage_and_later_files_are_read(tmp_path, pack):
    log = generate_zeek_log(20_000, labelled=True)
    (tmp_path / "a").write_bytes(pack(log)[: len(pack(log)) // 2])
    (tmp_path / "b").write_bytes(format_tsv(CONNECTIONS))
    data = read_path(tmp_path)

    assert 8000 < data.report.connection_count < 10_500
    assert data.report.errors[0].line_number is None
    assert data.to_frame().tail(30)["uid"].equals(EXPECTED_FRAME["uid"])
    assert set(data.to_frame()["label"]) == {"Benign", None}


@pytest.mark.parametrize("row_count", [50, 900, 3000])
def test_truncated_gzip_file_loses_only_its_incomplete_line(row_count):
    truncated = gzip.compress(generate_zeek_log(row_count))[:-40]
    recoverable = zlib.decompressobj(wbits=31).decompress(truncated)
    expected_count = recoverable.count(b"\n") - recoverable.count(b"#")
    assert read_log(truncated).report.connection_count == expected_count


def test_mostly_malformed_file_is_rejected_unless_allowed():
    text = format_tsv(CONNECTIONS[:5]) + b"junk\n" * 20
    with expect_error("malformed_input", file="conn.log", line_number=8):
        read_log(text)
    assert read_log(text, allow_malformed=True).report.malformed_line_count == 20
    with expect_error("malformed_input", line_number=3):
        read_log(format_tsv([]) + b"junk\n")


def test_named_empty_file_is_skipped_but_another_kind_is_rejected():
    log = Source.from_bytes("conn.log", format_tsv(CONNECTIONS))
    assert read_sensor_data([Source.from_bytes("empty", b""), log]).report.connection_count == 30
    for content in (b"a,b\n1,2\n", format_ndjson([make_flow_event()])):
        with expect_error("mixed_sources", file="other"):
            read_sensor_data([log, Source.from_bytes("other", content)])
    with expect_error("no_sensor_data"):
        read_log(b"a,b\n1,2\n")


def test_directory_of_tables_is_one_training_table(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("packets,proto\n1,tcp\n2,udp\n")
    assert len(read_training_table([Source.from_path(tmp_path)])[0]) == 4


def test_nested_archives_share_one_expansion_limit_and_have_a_maximum_depth():
    member = gzip.compress(b"#" + b"x" * (1 << 20))
    with expect_error("decompression_bomb", LimitError):
        read_log(gzip.compress(build_tar({f"{index}.gz": member for index in range(70)})))
    content = format_tsv(CONNECTIONS)
    for _ in range(5):
        content = gzip.compress(content)
    with expect_error("nesting_too_deep", LimitError):
        read_log(content)


def test_activity_has_canonical_addresses_locality_and_plausible_payload_bytes():
    record = make_connection(source="2001:DB8:0::1", orig_bytes=4e9, local_orig=True, label=1)
    data = read_log(format_ndjson([record | {"local_resp": False}]))
    columns = ("source", "is_source_local", "is_target_local", "sent_bytes", "received_bytes")
    assert data.build_activity().connections.select(columns).row(0) == (
        "2001:db8::1",
        True,
        False,
        130,
        20,
    )
    assert data.to_frame()["label"].to_list() == ["1"]

    flows = read_log(format_ndjson([make_flow_event()])).build_activity().connections
    assert flows["sent_bytes", "received_bytes"].row(0) == (500 - 5 * 66, 900 - 4 * 66)


def test_read_connections_keeps_the_input_order_and_warns_of_malformed_lines(tmp_path):
    path = tmp_path / "conn.log"
    path.write_bytes(format_tsv(CONNECTIONS[::-1]) + b"junk")
    with pytest.warns(UserWarning, match="line 33"):
        frame = read_connections(path, features=True)
    assert frame.select(EXPECTED_FRAME.columns).equals(EXPECTED_FRAME.reverse())
    assert frame["dst_host_count"].to_list() == list(range(30, 0, -1))


def test_corrupt_input_gives_data_or_a_picket_error():
    rng, outcomes = Random(0), set()
    dns_row = make_connection(conn_state=None, orig_ip_bytes=None, query="a", answers=["::1"])
    counters = {
        "start": "2024-05-01T12:00:00Z",
        "end": "2024-05-01T12:00:01Z",
        "pkts": 1,
        "bytes": 60,
    }
    eve_events = [
        make_flow_event(),
        make_flow_event(event_type="netflow", flow=None, flow_id=1, netflow=counters),
        make_flow_event(
            event_type="dns", flow=None, dns={"rrname": "a", "grouped": {"A": ["::1"]}}
        ),
    ]
    logs = [
        format_tsv(CONNECTIONS[:2]),
        format_ndjson([CONNECTIONS[0], dns_row]),
        format_table()[:600],
    ]
    logs += [format_ndjson(eve_events), build_tar({"a": gzip.compress(logs[0])})[:1024]]
    tokens = [b"", b'"', b"\t", b"\n", b"-", b"9" * 25, b"\xff", b"\0", b"[", b"e999", b"null"]
    for log in logs * 100:
        content, offset = bytearray(log), rng.randrange(len(log))
        content[offset : offset + rng.randrange(4)] = rng.choice(tokens)
        try:
            outcomes.add(read_log(bytes(content)).build_activity().row_count > 0)
        except PicketError:
            outcomes.add("error")
    assert outcomes >= {True, "error"}


def test_public_server_archive_has_the_published_connection_count(public_data):
    data = read_path(public_data / "zeek/server-3-days.tar")
    assert (data.report.connection_count, data.report.skipped_line_count) == (105_918, 0)
    assert set(data.open_connections.to_frame()["id.orig_h"]) == {"73.54.23.243"}
