import re
from random import Random

import pytest

from picket.training.core.errors import LimitError
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.sensors.readers import detect_log_format
from picket.training.sensors.zeek import STANDARD_COLUMNS
from tests.training.sensors.logs import (
    NO_RESPONSE,
    format_ndjson,
    format_tsv,
    make_connection,
    make_flow_event,
    parse_log,
    read_records,
)

CONNECTIONS = [
    make_connection(),
    make_connection(**NO_RESPONSE),
    make_connection(source="2001:db8::1", target="ff02::1:3", proto="udp", service="a#b"),
    make_connection(proto="unknown_transport", port=0, source_port=0, orig_bytes=2**40),
]


def list_errors(text):
    return parse_log(text).line_errors.list_first_errors()


def test_a_tsv_row_is_parsed_into_all_columns():
    (record,) = read_records(format_tsv([make_connection()]))
    assert {name: value for name, value in record.items() if value is not None} == make_connection()


@pytest.mark.parametrize(
    "text",
    [
        format_ndjson(CONNECTIONS),
        format_tsv(CONNECTIONS, header=False),
        format_tsv(CONNECTIONS, (*STANDARD_COLUMNS, "ip_proto"), header=False),
        format_tsv(CONNECTIONS, STANDARD_COLUMNS[::-1]),
        format_tsv(CONNECTIONS).replace(b"\n", b"\r\n"),
        format_tsv(CONNECTIONS).replace(b"\n", b"\n\n \n"),
        format_tsv(CONNECTIONS).rstrip(),
        format_tsv(CONNECTIONS).replace(b"\tSF\t", b"\t SF \t"),
        "\t".join(STANDARD_COLUMNS).upper().encode()
        + b"\n"
        + format_tsv(CONNECTIONS, header=False),
        format_tsv(CONNECTIONS).replace(b"\t-\t0\t0\t0\t", b"\t(empty)\t0\t0\t0\t"),
        format_tsv(CONNECTIONS).replace(b"#separator \\x09\n#fields\t", b""),
        format_tsv(CONNECTIONS).replace(b"\t", b"|").replace(b"x09", b"x7c"),
        b"#unset_field\tnil\n" + format_tsv(CONNECTIONS).replace(b"\t-", b"\tnil"),
        b"\xef\xbb\xbf" + format_tsv(CONNECTIONS),
        format_tsv(CONNECTIONS[:2])
        + b"#close\t2024\n"
        + format_tsv(CONNECTIONS[2:], STANDARD_COLUMNS[::-1]),
        format_tsv(CONNECTIONS[:2]) + format_ndjson(CONNECTIONS[2:]),
        format_ndjson(row | {"ts": "2023-11-14T22:13:20.250000Z"} for row in CONNECTIONS),
        format_ndjson(row | {"ts": 1700000000250} for row in CONNECTIONS),
        format_tsv([row | {"ts": "2023-11-14T23:13:20.25+0100"} for row in CONNECTIONS]),
        format_ndjson([make_connection(duration=1.5000000001), *CONNECTIONS[1:]]),
    ],
    ids=lambda text: "",
)
def test_every_encoding_gives_the_same_connections(text):
    assert detect_log_format(text) == "zeek"
    assert read_records(text) == read_records(format_tsv(CONNECTIONS))


def test_label_columns_may_be_separated_by_three_spaces():
    text = format_tsv(
        [make_connection(label="Malicious", x="C&C")], (*STANDARD_COLUMNS, "label", "x")
    )
    for old, new in [
        (b"\tlabel\tx", b"   label   detailed-label"),
        (b"\tMalicious\t", b"   Malicious   "),
    ]:
        text = text.replace(old, new)
    connections = parse_log(text).connections
    assert connections.get_string_column("label").names == ("Malicious",)
    assert connections.get_string_column("detail").names == ("C&C",)


@pytest.mark.parametrize(
    "format_log", [format_ndjson, lambda records: format_tsv(records, header=False)]
)
@pytest.mark.parametrize(
    ("overrides", "message_part"),
    [
        ({"source": "10.0.0.256"}, "id.orig_h is '10.0.0.256'"),
        ({"port": 65536}, "id.resp_p is '65536'"),
        ({"port": 1.5}, "id.resp_p is '1.5'"),
        ({"orig_bytes": -3}, "orig_bytes is '-3'"),
        ({"orig_bytes": "inf"}, "orig_bytes is 'inf'"),
        ({"orig_bytes": "many"}, "orig_bytes"),
        ({"ts": "yesterday"}, "'yesterday'"),
        ({"ts": 1e300}, "ts is"),
        ({"duration": 1e308}, "duration is '1e+308'"),
        ({"conn_state": None}, "conn_state"),
        ({"service": "x" * 2000}, "1024"),
    ],
)
def test_an_invalid_value_is_reported_and_other_lines_are_parsed(
    format_log, overrides, message_part
):
    batch = parse_log(
        format_log([make_connection(), make_connection(**overrides), make_connection()])
    )
    (error,) = batch.line_errors.list_first_errors()
    assert error.line_number == 2
    assert message_part in error.message
    assert batch.connections.line_numbers.tolist() == [1, 3]


def test_wrong_field_counts_and_invalid_json_are_line_errors():
    row = format_tsv([make_connection()], header=False).rstrip(b"\n")
    lines = [row[:30], row + b"\tx", b'{"ts": 1', b'{"a":' + b"[" * 10**5]
    errors = list_errors(format_tsv([]) + b"\n".join(lines))
    assert [error.line_number for error in errors] == [3, 4, 5, 6]
    field_counts = [re.findall(r"\d+", error.message) for error in errors[:2]]
    assert field_counts == [["4", "21"], ["22", "21"]]


@pytest.mark.parametrize("separator", [b"\\q", b"\\xff", b""])
def test_an_invalid_separator_is_a_line_error(separator):
    (error,) = list_errors(b"#separator " + separator)
    assert error.line_number == 1
    assert "#separator" in error.message


def test_a_conn_log_without_a_required_column_is_malformed():
    columns = [name for name in STANDARD_COLUMNS if name != "conn_state"]
    errors = list_errors(format_tsv([make_connection()], columns))
    assert [error.line_number for error in errors] == [2, 3]
    assert all(error.message.endswith(": conn_state") for error in errors)


def test_json_rows_of_an_unused_zeek_log_are_skipped():
    rows = [make_connection(_path="conn"), make_connection(_path="ntp", conn_state=None)]
    batch = parse_log(format_ndjson(rows))
    assert (len(batch.connections), batch.skipped, batch.line_errors.count) == (
        1,
        {"ntp.log": 1},
        0,
    )


def test_all_line_errors_are_counted_and_the_first_100_are_listed():
    text = format_tsv([make_connection(port=-1)], header=False) + b"x\n" * 5000
    line_errors = parse_log(text).line_errors
    assert line_errors.count == 5001
    assert [error.line_number for error in line_errors.list_first_errors()] == list(range(1, 101))


def test_a_chunk_with_too_many_lines_is_rejected():
    with pytest.raises(LimitError) as raised:
        parse_log(b"\n" * 1_000_001)
    assert (raised.value.code, raised.value.details) == ("too_many_lines", {"limit": 1_000_000})


def corrupt_bytes(original, random):
    replacements = [b"", b"\t", b"-", b".", b"9" * 12, b"0", b"   ", b"\xff", b"\0", b'"', b"\n"]
    text = bytearray(original)
    for _ in range(len(text) // 150):
        offset, replacement = random.randrange(len(text)), random.choice(replacements)
        text[offset : offset + random.randrange(3)] = replacement
    return bytes(text)


def summarise_batch(batch):
    return batch.connections.to_frame().drop("uid").rows(), batch.line_errors.count


@pytest.mark.parametrize("seed", range(6))
def test_the_compiled_scanner_equals_the_line_parser(seed):
    log = generate_zeek_log(300, seed, [AttackSpec("sweep", 100)], labelled=True)
    header, body = log.split(b"#types")
    if seed % 2:
        header = header.replace(b"\tlabel", b"   label")
    body = corrupt_bytes(body, Random(seed))
    # The scanner rejects a number with an exponent, which sends each row to the line parser.
    unscannable_body = re.sub(rb"(?m)^([1-9]\d{9}\.\d{6})\t", rb"\1e0\t", body)

    records, error_count = summarise_batch(parse_log(header + body))
    assert (records, error_count) == summarise_batch(parse_log(header + unscannable_body))
    assert min(len(records), error_count) > 50


def test_a_flow_uses_its_start_time_and_other_events_are_skipped():
    text = format_ndjson(
        [
            make_flow_event(event_type="alert"),
            {"timestamp": "x", "event_type": "stats"},
            make_flow_event(),
        ]
    )
    assert detect_log_format(text) == "suricata"
    assert parse_log(text, "suricata").skipped_line_count == 2
    (record,) = read_records(text, "suricata")
    assert (record["ts"], record["duration"]) == (1714557600.5, 1.5)
    assert (record["uid"], record["service"], record["resp_ip_bytes"]) == ("77", "tls", 900)
    assert "orig_bytes" in parse_log(text, "suricata").connections.absent_columns


@pytest.mark.parametrize(
    ("client", "server", "state"),
    [
        *[("02", "00", "S0"), ("02", "14", "REJ"), ("1b", "1b", "SF"), ("1a", "1a", "S1")],
        *[("06", "12", "RSTO"), ("1a", "16", "RSTR"), ("13", "12", "S2"), ("10", "10", "OTH")],
    ],
)
def test_conn_state_is_derived_from_tcp_flags(client, server, state):
    text = format_ndjson([make_flow_event(tcp={"tcp_flags_ts": client, "tcp_flags_tc": server})])
    assert read_records(text, "suricata")[0]["conn_state"] == state


def test_icmp_type_and_code_are_used_as_ports():
    ping = make_flow_event(
        proto="ICMP", src_port=None, dest_port=None, tcp=None, icmp_type=8, icmp_code=0
    )
    (record,) = read_records(format_ndjson([ping]), "suricata")
    assert (record["id.orig_p"], record["id.resp_p"], record["conn_state"]) == (8, 0, "SF")


def test_malformed_flow_events_are_line_errors():
    text = format_ndjson(
        [
            make_flow_event(flow={}),
            make_flow_event(src_ip="x"),
            make_flow_event(tcp={"tcp_flags_ts": "zz"}),
            make_flow_event(src_port=10**400),
            make_flow_event(),
        ]
    )
    batch = parse_log(text, "suricata")
    assert [error.line_number for error in batch.line_errors.list_first_errors()] == [1, 2, 3, 4]
    assert len(batch.connections) == 1


@pytest.mark.parametrize(
    "head", [b"", b"0,tcp,http,SF,181\n", b'{"duration": 0}\n', b"a\tb\n1\t2\n"]
)
def test_other_files_are_not_logs(head):
    assert detect_log_format(head) is None


def test_a_row_that_begins_with_a_hash_sign_is_not_a_comment():
    columns = ("service", *(name for name in STANDARD_COLUMNS if name != "service"))
    text = format_tsv([make_connection(service="#irc")], columns) + b"#close\t2024-01-01-00-00-00\n"
    assert [record["service"] for record in read_records(text)] == ["#irc"]
    (error,) = list_errors(format_tsv([make_connection(ts="#17")]))
    assert error.line_number == 3


def test_a_plain_header_without_uid_is_recognised():
    assert detect_log_format(b"ts\tid.orig_h\tid.orig_p\n") == "zeek"
