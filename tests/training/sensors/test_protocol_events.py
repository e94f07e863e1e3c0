import pytest

from picket.training.data.connections import ANSWERED, classify_outcomes
from picket.training.sensors.zeek import STANDARD_COLUMNS
from tests.training.sensors.logs import (
    format_ndjson,
    format_tsv,
    make_connection,
    make_flow_event,
    read_log,
)

ENDPOINTS = {name: make_connection()[name] for name in STANDARD_COLUMNS[:6]}
START_TIME = "2024-05-01T12:00:00.500000+0200"


def format_zeek_log(fields, encoding):
    if encoding == "json":
        return format_ndjson([ENDPOINTS | fields])
    spellings = {"True": "T", "False": "F"}
    cells = {
        name: ",".join(value) if isinstance(value, list) else spellings.get(str(value), value)
        for name, value in fields.items()
    }
    return format_tsv([ENDPOINTS | cells], [*ENDPOINTS, *fields])


def make_eve_event(event_type, **fields):
    event = make_flow_event(event_type=event_type, **fields)
    return {name: value for name, value in event.items() if name != "flow"}


@pytest.mark.parametrize("encoding", ["tsv", "json"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"query": "WWW.Example.test.", "answers": ["alias.test", "2001:DB8:0::1", "192.0.2.9"]},
            {"kind": "dns", "name": "www.example.test", "answers": ["2001:db8::1", "192.0.2.9"]},
        ),
        ({"server_name": "API.example.test"}, {"kind": "tls", "name": "api.example.test"}),
        (
            {"method": "GET", "host": "example.test:8080", "uri": "/secret", "password": "secret"},
            {"kind": "http", "name": "example.test"},
        ),
        (
            {"method": "GET", "host": "x", "uri": "http://me:secret@example.test/a?secret"},
            {"kind": "proxy", "name": "example.test"},
        ),
        (
            {"method": "CONNECT", "host": "x", "uri": "[2001:db8::1]:443"},
            {"kind": "proxy", "name": "2001:db8::1"},
        ),
        (
            {"auth_success": False, "auth_attempts": 3},
            {"kind": "login", "is_success": False, "attempt_count": 3},
        ),
        ({"auth_success": None, "auth_attempts": 0}, {"kind": "login", "is_success": None}),
    ],
)
def test_zeek_protocol_logs_give_names_and_logins_but_no_urls(fields, expected, encoding):
    data = read_log(format_zeek_log(fields, encoding), "any.log")
    (event,) = data.events.iter_rows(named=True)
    assert event.items() >= ({"uid": "Cabc1", "source": "10.0.0.1", "port": 80} | expected).items()
    assert "secret" not in str(event)
    assert (len(data.connections), data.report.skipped_line_count) == (0, 0)


@pytest.mark.parametrize(
    "changes", [{"id.orig_h": "x"}, {"id.resp_p": 70_000}, {"ts": "nan"}, {"auth_attempts": -1}]
)
def test_invalid_protocol_row_is_a_line_error(changes):
    row = ENDPOINTS | {"auth_attempts": 1}
    data = read_log(format_ndjson([row, row | changes]))
    assert (len(data.events), [error.line_number for error in data.report.errors]) == (1, [2])


@pytest.mark.parametrize(
    "answer",
    [
        {"rrname": "a.test", "rdata": "192.0.2.9"},
        {"rrname": "a.test", "answers": [{"rdata": "b.test"}, {"rdata": "192.0.2.9"}]},
        {"rrname": "a.test", "grouped": {"A": ["192.0.2.9"]}},
        {"queries": [{"rrname": "a.test"}], "answers": [{"rdata": "192.0.2.9"}]},
    ],
)
def test_suricata_dns_query_and_answer_are_one_event(answer):
    reversed_endpoints = {
        "src_ip": "10.0.0.2",
        "src_port": 53,
        "dest_ip": "10.0.0.1",
        "dest_port": 40000,
    }
    events = [
        make_eve_event("dns", dest_port=53, dns={"rrname": "A.test"}),
        make_eve_event("dns", dns=answer, **reversed_endpoints),
    ]
    rows = read_log(format_ndjson(events)).events["source", "port", "name", "answers"].rows()
    assert rows == [("10.0.0.1", 53, "a.test", ["192.0.2.9"])]


def test_suricata_tls_http_and_ssh_events_are_linked_to_their_flow():
    events = [
        make_flow_event(),
        make_eve_event("tls", tls={"sni": "a.test"}),
        make_eve_event("http", http={"hostname": "b.test", "url": "/secret"}),
        make_eve_event("http", http={"http_method": "CONNECT", "url": "c.test:443"}),
        make_eve_event("ssh", ssh={}),
    ]
    activity = read_log(format_ndjson(events)).build_activity()
    assert set(activity.events["kind", "name"].rows()) == {
        *[("tls", "a.test"), ("http", "b.test"), ("proxy", "c.test"), ("login", None)]
    }
    assert set(activity.events["uid"]) == set(activity.connections["uid"]) == {"77"}


@pytest.mark.parametrize(
    "prefix",
    [b"<13>May 28 20:26:40 ids suricata[7]: ", b'<13>1 2024-05-01T12:00:00Z ids - - [a b="c"] '],
)
def test_syslog_prefix_is_ignored(prefix):
    line = format_ndjson([make_flow_event()])
    assert read_log(prefix + line).to_frame().equals(read_log(line).to_frame())


def make_netflow_pair():
    counters = {"start": START_TIME, "end": "2024-05-01T12:00:02.000000+0200"}
    reply = {"src_ip": "10.0.0.2", "src_port": 443, "dest_ip": "10.0.0.1", "dest_port": 40000}
    return [
        make_eve_event(
            "netflow", netflow=counters | {"pkts": 5, "bytes": 500}, tcp={"tcp_flags": "1b"}
        ),
        make_eve_event(
            "netflow",
            netflow=counters | {"pkts": 4, "bytes": 900},
            tcp={"tcp_flags": "1b"},
            **reply,
        ),
    ]


@pytest.mark.parametrize("flow_events", [[], [make_flow_event()]], ids=["netflow", "both"])
def test_two_netflow_events_are_one_connection(flow_events):
    frame = read_log(format_ndjson([*make_netflow_pair(), *flow_events])).to_frame()
    columns = ("id.orig_h", "id.resp_p", "conn_state", "orig_pkts", "resp_ip_bytes")
    assert frame.select(columns).rows() == [("10.0.0.1", 443, "SF", 5, 900)]


@pytest.mark.parametrize(
    ("proto", "flags", "flow_state", "request_bytes", "is_answered"),
    [
        ("UDP", None, "new", 44, False),
        ("UDP", None, "established", 44, True),
        ("TCP", {"tcp_flags_ts": "00", "tcp_flags_tc": "00"}, "new", 54, False),
        ("TCP", {"tcp_flags_ts": "00", "tcp_flags_tc": "00"}, "new", 900, True),
    ],
)
def test_error_reply_to_a_probe_is_not_an_answer(
    proto, flags, flow_state, request_bytes, is_answered
):
    flow = {"start": START_TIME, "end": START_TIME, "state": flow_state}
    flow |= {
        "pkts_toserver": 1,
        "pkts_toclient": 1,
        "bytes_toserver": request_bytes,
        "bytes_toclient": 70,
    }
    data = read_log(format_ndjson([make_flow_event(proto=proto, tcp=flags, flow=flow)]))
    assert (classify_outcomes(data.connections)[0] == ANSWERED) == is_answered
