"""Parsing of flow exports, and pairing of their records into connections."""

import json
import random
from contextlib import suppress

import numpy as np
import pytest

from picket.training.behaviour.analysis import analyse_activity
from picket.training.core.errors import InputError
from picket.training.data.sources import Source, iter_documents
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.loading.tables import read_table, read_training_table
from picket.training.sensors.flow_exports import FlowExportReader, detect_flow_format
from picket.training.sensors.flow_pairing import build_flow_frame, pair_flows
from picket.training.sensors.tcp_flags import ACK, FIN, PUSH, RST, SYN

CLIENT, SERVER = "192.0.2.10", "198.51.100.5"
START = 1_780_000_000.0
SESSION_FLAGS = SYN | ACK | PUSH | FIN
COLUMNS = (
    *("ts", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "duration", "conn_state"),
    *("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes"),
)
EXPECTED = [(START, CLIENT, 40000, SERVER, 443, "tcp", 2.0, "SF", 9, 900, 12, 14000)]
NFDUMP_RECORDS = [
    {
        "first": "2026-05-28T20:26:40.000",
        "last": "2026-05-28T20:26:42.000",
        "proto": 6,
        "tcp_flags": "...AP.SF",
        "label": "<none>",
        **dict(
            zip(
                ("src4_addr", "src_port", "dst4_addr", "dst_port", "in_packets", "in_bytes"),
                values,
                strict=True,
            )
        ),
    }
    for values in ((SERVER, 443, CLIENT, 40000, 12, 14000), (CLIENT, 40000, SERVER, 443, 9, 900))
]
VPC_HEADER = (
    "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes"
    " start end action log-status\n"
)
VPC_ROWS = (
    f"2 1 eni-a {SERVER} {CLIENT} 443 40000 6 12 14000 1780000000 1780000002 ACCEPT OK\n"
    f"2 1 eni-a {CLIENT} {SERVER} 40000 443 6 9 900 1780000000 1780000002 ACCEPT OK\n"
)
EXPORTS = {
    "nfdump-old-csv": "ts,te,td,sa,da,sp,dp,pr,flg,ipkt,ibyt,opkt,obyt\n"
    f"2026-05-28 20:26:40,2026-05-28 20:26:42,2.000,{SERVER},{CLIENT},443,40000,TCP,"
    "...AP.SF,12,14000,0,0\n"
    f"2026-05-28 20:26:40,2026-05-28 20:26:42,2.000,{CLIENT},{SERVER},40000,443,TCP,"
    "...AP.SF,9,900,0,0\n"
    "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n2,14900,21,0,0,0\n",
    "nfdump-new-csv": "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,"
    "bytes,flows\r\n"
    f"2026-05-28 20:26:40.000,2.000,6,{CLIENT},40000,{SERVER},443,9,900,1\r\n"
    f"2026-05-28 20:26:40.020,1.900,6,{SERVER},443,{CLIENT},40000,12,14000,1\r\n",
    "nfdump-bidirectional": "ts,td,sa,da,sp,dp,pr,flg,ipkt,ibyt,opkt,obyt\n"
    f"2026-05-28 20:26:40,2.000,{SERVER},{CLIENT},443,40000,TCP,...AP.SF,12,14000,9,900\n",
    "nfdump-json": json.dumps(NFDUMP_RECORDS, indent=1),
    "nfdump-ndjson": "\n".join(map(json.dumps, NFDUMP_RECORDS)),
    "argus-binetflow": "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,"
    "TotPkts,TotBytes,SrcBytes,SrcPkts,Label\n"
    f"2026/05/28 20:26:40.000000,2.0,tcp,{CLIENT},40000,   ->,{SERVER},443,FSPA_FSPA,21,"
    "14900,900,9,\n",
    "argus-unix-time": "StartTime,LastTime,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,"
    "SrcPkts,DstPkts,SrcBytes,DstBytes\n"
    f"1780000000.000000,1780000002.0,tcp,{CLIENT},40000,   ->,{SERVER},443,FIN,9,12,900,14000\n",
    "vpc-default": VPC_HEADER + VPC_ROWS,
    "vpc-headerless": VPC_ROWS,
    "vpc-two-interfaces": VPC_HEADER + VPC_ROWS + VPC_ROWS.replace("eni-a", "eni-b"),
    "vpc-custom": "end start tcp-flags pkt-dstaddr pkt-srcaddr dstaddr srcaddr dstport "
    "srcport bytes packets protocol\n"
    f"1780000002 1780000000 19 {CLIENT} {SERVER} {CLIENT} 10.0.0.9 40000 443 14000 12 6\n"
    f"1780000002 1780000000 3 {SERVER} {CLIENT} 10.0.0.9 {CLIENT} 443 40000 900 9 6\n",
}


def to_source(text):
    return Source.from_bytes("flows", text.encode())


def read_export(*texts):
    """Return the connections, malformed line numbers and skipped counts of some export files."""
    data = read_sensor_data(list(map(to_source, texts)), allow_malformed=True)
    line_numbers = [error.line_number for error in data.report.errors]
    return data.to_frame(), line_numbers, data.report.skipped_lines


def build_flow(offset=0.0, *, is_reply=False, **changes):
    endpoints = [(CLIENT, 40000), (SERVER, 443)]
    (source, source_port), (target, port) = endpoints[::-1] if is_reply else endpoints
    flow = {"start": START + offset, "end": START + offset, "protocol": "tcp", "flags": None}
    flow |= {"source": source, "source_port": source_port, "target": target, "port": port}
    return flow | {"packets": 1, "bytes": 44} | changes


def pair(flows, *columns, **options):
    frame = build_flow_frame({name: [flow[name] for flow in flows] for name in flows[0]})
    return pair_flows(frame, **options).select(columns or "*").rows()


@pytest.mark.parametrize("name", EXPORTS)
def test_every_format_gives_the_same_connection(name):
    assert detect_flow_format(EXPORTS[name].encode()) == name.partition("-")[0]
    connections, malformed, _ = read_export(EXPORTS[name])
    assert (connections.select(COLUMNS).rows(), malformed) == (EXPECTED, [])


@pytest.mark.parametrize("name", EXPORTS)
def test_records_may_span_chunks(name):
    reader = FlowExportReader(chunk_bytes=1)
    for document in iter_documents(to_source(EXPORTS[name])):
        assert [batch.line_errors.count for batch in reader.read_events(document)] == [0]
    (batch,) = reader.flush_events()
    assert batch.connections.to_frame().select(COLUMNS).rows() == EXPECTED


def test_directions_in_different_files_are_paired():
    files = [VPC_HEADER + row for row in VPC_ROWS.splitlines(keepends=True)]
    assert read_export(*files)[0].select(COLUMNS).rows() == EXPECTED


def test_mostly_malformed_export_is_rejected():
    damaged_rows = "2 1 eni-a\n" * 20
    assert len(read_sensor_data([to_source(VPC_ROWS * 11 + damaged_rows)]).connections) == 1
    with pytest.raises(InputError) as raised:
        read_sensor_data([to_source(VPC_ROWS + damaged_rows)])
    assert (raised.value.code, raised.value.details["line_number"]) == ("malformed_input", 3)


def test_schema_trained_on_paired_flows_scores_a_flow_whose_reply_is_unknown():
    table, _ = read_training_table([to_source(VPC_ROWS)])
    scored = read_table(to_source(VPC_ROWS.splitlines()[1]), table.schema)
    assert np.isnan(scored.values[:, table.schema.names.index("resp_pkts")]).tolist() == [True]


def test_scan_in_an_export_is_reported_with_its_hosts():
    rows = [
        f"2 1 eni-a 203.0.113.9 10.0.0.5 40000 {port} 6 1 44 1780000000 1780000001 REJECT OK\n"
        for port in range(1, 300)
    ]
    activity = read_sensor_data([to_source("".join(rows))]).build_activity()
    (detection,) = analyse_activity(activity).detections
    assert (detection.label, detection.source, detection.target) == (
        "port_scan",
        "203.0.113.9",
        "10.0.0.5",
    )


@pytest.mark.parametrize(
    "head",
    [
        b"Flow ID,Src IP,Src Port,Dst IP,Dst Port,Protocol,Timestamp,packets\n",
        b"src_ip,dst_ip,protocol,start,packets,label\n",
        b'{"ts": 1, "id.orig_h": "192.0.2.1", "id.resp_h": "192.0.2.2", "proto": "tcp"}\n',
        b"",
    ],
)
def test_other_tables_are_not_flow_exports(head):
    assert detect_flow_format(head) is None


def test_rows_without_a_flow_are_counted_and_malformed_rows_are_located():
    row = VPC_ROWS.splitlines(keepends=True)[0]
    text = VPC_HEADER + VPC_ROWS + "2 1 eni-a - - - - - - - 1780000005 1780000065 - NODATA\n"
    for old, new in ((SERVER, "999.1.1.1"), (" 443 ", " 70000 "), (" 12 ", " -1 "), (" 6 ", " - ")):
        text += row.replace(old, new)
    connections, malformed, skipped = read_export(text + row[:40])
    assert connections.select(COLUMNS).rows() == EXPECTED
    assert (malformed, skipped.total()) == ([5, 6, 7, 8, 9], 1)


def test_integers_written_as_floats_keep_their_values():
    text = EXPORTS["nfdump-new-csv"].replace(",6,", ",6.0,").replace(",443,", ",443.0,")
    assert read_export(text)[0].select(COLUMNS).rows() == EXPECTED


@pytest.mark.parametrize("name", EXPORTS)
def test_corrupt_export_gives_valid_connections_or_an_input_error(name):
    rng = random.Random(name)
    fragments = ["", "-", "0", "\0", "é", '"', "{", "}", ",", " ", "\n", "9" * 25, "1e999", "nan"]
    for _ in range(6):
        text = EXPORTS[name]
        for _ in range(2):
            offset = rng.randrange(len(text))
            text = text[:offset] + rng.choice(fragments) + text[offset + rng.randrange(6) :]
        with suppress(InputError):
            connections = read_export(text)[0]
            assert (connections["duration"] >= 0).all()
            assert not connections.select("ts", "^id.*$").null_count().sum_horizontal().item()


def test_truncated_json_keeps_its_complete_records():
    text = EXPORTS["nfdump-json"]
    connections, malformed, _ = read_export(text[:-40])
    assert (len(connections), malformed) == (1, [15])


def test_concatenated_files_may_have_different_field_orders():
    later = EXPORTS["vpc-custom"].replace("17800000", "17800090")
    connections, malformed, _ = read_export(EXPORTS["vpc-default"] + later)
    assert (connections["resp_ip_bytes"].to_list(), malformed) == ([14000, 14000], [])


def test_argus_time_without_a_date_is_malformed():
    text = EXPORTS["argus-binetflow"].replace("2026/05/28 ", "")
    assert read_export(text)[1] == [2]


@pytest.mark.parametrize(
    ("state", "packet_count", "expected"), [("REQ", 2, "S0"), ("RST", 2, "REJ"), ("CON", 2, "SF")]
)
def test_argus_default_fields_give_the_outcome(state, packet_count, expected):
    connections, _, skipped = read_export(
        "StartTime,Flgs,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,TotPkts,TotBytes,State\n"
        "1780000000.0,  ,man,0,0,,0,0,0,0,STA\n"
        f"1780000000.0, e ,tcp,{CLIENT},40000,   ->,{SERVER},22,{packet_count},120,{state}\n"
    )
    assert (connections["conn_state"].to_list(), skipped.total()) == ([expected], 1)


@pytest.mark.parametrize(
    "text",
    [
        "ts,sa,da,sp,dp,pr,ipkt\n1780000000,{0},{1},0,2048,ICMP,1\n1780000000,{1},{0},0,0,ICMP,1\n",
        "firstSeen,srcAddr,dstAddr,srcPort,dstPort,proto,packets\n"
        "1780000000,{1},{0},0,0.0,1,1\n1780000000,{0},{1},0,8.0,1,1\n",
        "StartTime,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,TotPkts\n"
        "1780000000,icmp,{0},0x0008,<->,{1},0x7208,2\n",
    ],
)
def test_echo_request_and_reply_form_one_connection(text):
    connections = read_export(text.format(CLIENT, SERVER))[0]
    columns = ("id.orig_h", "id.orig_p", "id.resp_p", "orig_pkts", "resp_pkts")
    assert connections.select(columns).rows() == [(CLIENT, 8, 0, 1, 1)]


@pytest.mark.parametrize("has_flags", [True, False])
def test_probe_outcomes(has_flags):
    def build_probe(port, client_flags, client_packets, server_flags=None):
        flags = [client_flags, server_flags] if has_flags else [None, None]
        request = build_flow(port=port, flags=flags[0], packets=client_packets)
        reply = build_flow(is_reply=True, source_port=port, flags=flags[1], bytes=40)
        return [request, reply] if server_flags else [request]

    flows = build_probe(50001, SYN, 1) + build_probe(2, SYN, 1, RST | ACK)
    flows += build_probe(3, SYN | RST, 2, SYN | ACK)
    assert sorted(pair(flows, "id.resp_p", "id.orig_h", "conn_state", "resp_pkts")) == [
        (2, CLIENT, "REJ", 1),
        (3, CLIENT, "RSTO" if has_flags else "S1", 1),
        (50001, CLIENT, "S0", 0),
    ]


def test_syn_identifies_a_scanner_that_uses_a_low_source_port():
    flows = [
        build_flow(source_port=53, flags=SYN),
        build_flow(is_reply=True, port=53, flags=RST | ACK),
    ]
    assert pair(flows, "id.orig_h", "conn_state") == [(CLIENT, "REJ")]


def test_long_flow_split_by_the_exporter_is_one_connection():
    flows = [
        build_flow(offset, end=START + offset + 1790, is_reply=is_reply, bytes=1000, flags=flags)
        for offset, flags in ((0, SYN | ACK), (1800, ACK), (3600, ACK | FIN))
        for is_reply in (False, True)
    ]
    assert pair(flows, "duration", "orig_ip_bytes", "conn_state") == [(5390, 3000, "SF")]


@pytest.mark.parametrize(
    ("changes", "gap"), [({"flags": SESSION_FLAGS}, 30), ({}, 400), ({"protocol": "udp"}, 64)]
)
def test_reused_ports_start_a_new_connection(changes, gap):
    flows = [
        build_flow(number * gap + is_reply / 100, is_reply=is_reply, **changes)
        for number in range(3)
        for is_reply in (False, True)
    ]
    assert pair(flows, "ts", "resp_pkts") == [(START + number * gap, 1) for number in range(3)]


def test_export_of_one_direction_does_not_make_connections_unanswered():
    flows = [build_flow(packets=9, bytes=900), build_flow(1, protocol="udp"), build_flow(2, port=1)]
    assert pair(flows, "conn_state", "resp_pkts") == [("OTH", None), ("OTH", None), ("S0", 0)]


def test_reply_without_its_request_is_attributed_to_the_server():
    flows = [build_flow(is_reply=True, flags=RST | ACK)]
    assert pair(flows, "id.orig_h", "id.resp_p", "orig_pkts", "resp_pkts") == [(CLIENT, 443, 0, 1)]


def test_result_is_independent_of_order_duplicates_and_partitions():
    rng = random.Random(0)
    flows = [
        build_flow(
            rng.randrange(3000),
            is_reply=is_reply,
            flags=rng.choice([None, SYN, ACK, SESSION_FLAGS]),
            **{"source_port" if is_reply else "port": rng.randrange(40)},
        )
        for is_reply in (False, True) * 300
    ]
    shuffled = rng.sample(flows * 2, 2 * len(flows))
    assert pair(shuffled, partition_row_count=100) == pair(flows)
