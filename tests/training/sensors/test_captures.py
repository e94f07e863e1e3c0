import gzip
import lzma
import random
import struct
import tracemalloc
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.errors import InputError
from picket.training.data.connections import ConnectionBatch
from picket.training.data.sources import Source, iter_documents
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.loading.sensor_logs import iter_feature_batches
from picket.training.loading.tables import read_training_table
from picket.training.pipeline.files import analyse_files
from picket.training.sensors.capture_files import iter_frame_batches
from picket.training.sensors.captures import EVICTION_CAUSE, CaptureReader
from picket.training.sensors.packets import INCOMPLETE_DATAGRAM_CAUSE, PacketDecoder
from tests.synthetic_packets import (
    ACK,
    CLIENT,
    FIN,
    ICMP,
    ICMPV6,
    RST,
    SERVER,
    START_TIME,
    SYN,
    UDP,
    TcpSession,
    build_client_hello,
    build_dns,
    build_ethernet,
    build_ip,
    build_pcap,
    build_pcapng,
    build_udp,
)
from tests.training.sensors.scan_capture import (
    EXPORTS_DIRECTORY,
    SCANNED_HOST,
    SCANNER,
    generate_scan_capture,
)

ENDPOINTS = ("id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto")
COUNTS = ("orig_bytes", "resp_bytes", "orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes")
REQUEST = b"GET /private?token=1 HTTP/1.1\r\nHost: WWW.Example.org:8080\r\n\r\n"
CLIENT_V6, SERVER_V6 = "2001:db8::1", "2001:db8::2"


def read_files(*contents):
    return read_sensor_data([Source.from_bytes("capture", content) for content in contents])


def read_packets(packets, **pcap_options):
    return read_files(build_pcap(packets, **pcap_options))


def get_rows(data, *columns):
    return data.to_frame().sort("ts").select(columns).rows()


def run_reader(content, **limits):
    reader = CaptureReader(**limits)
    documents = iter_documents(Source.from_bytes("capture", content), on_damage=lambda error: None)
    batches = [batch for document in documents for batch in reader.read_events(document)]
    batches += reader.flush_events()
    connections = ConnectionBatch.concatenate([batch.connections for batch in batches])
    return connections.to_frame().sort("ts", "uid"), batches


def build_http_session(**options):
    session = TcpSession(**options).send_handshake()
    return session.send_data(0, REQUEST).send_data(1, bytes(500)).send_close()


def build_dns_exchange(name, answers, port=53, time=START_TIME):
    return [
        (time, build_udp(CLIENT, 5000, SERVER, port, build_dns(name))),
        (time + 0.5, build_udp(SERVER, port, CLIENT, 5000, build_dns(name, answers))),
    ]


def build_fragments(datagram, is_ipv6=False, identifier=9):
    """Split a UDP datagram into IP fragments of 24 bytes."""
    fragments = []
    for offset in range(0, len(datagram), 24):
        content, has_more = datagram[offset : offset + 24], offset + 24 < len(datagram)
        if is_ipv6:
            header = struct.pack(">BxHI", UDP, offset | has_more, identifier)
            packet = build_ip(CLIENT_V6, SERVER_V6, 44, header + content)
        else:
            field = offset // 8 | has_more << 13
            packet = build_ip(
                CLIENT, SERVER, UDP, content, fragment_field=field, identifier=identifier
            )
        fragments.append((START_TIME, packet))
    return fragments


def wrap_in_tunnel(protocol, payload):
    return build_ethernet(build_ip("10.9.9.1", "10.9.9.2", protocol, payload))


def wrap_in_udp_tunnel(port, payload):
    return build_ethernet(build_udp("10.9.9.1", 7000, "10.9.9.2", port, payload))


ENCAPSULATIONS = {
    "ethernet_padding": (1, lambda ip: build_ethernet(ip) + bytes(12)),
    "q_in_q": (1, lambda ip: build_ethernet(b"\0\1\x81\0\0\2\x08\0" + ip, 0x88A8)),
    "mpls": (1, lambda ip: build_ethernet(b"\0\1\0\x40\0\2\1\x40" + ip, 0x8847)),
    "pseudowire": (
        1,
        lambda ip: build_ethernet(b"\0\2\1\x40\0\0\0\0" + build_ethernet(ip), 0x8847),
    ),
    "pppoe": (1, lambda ip: build_ethernet(b"\x11\0\0\1\0\0\0\x21" + ip, 0x8864)),
    "ppp": (9, lambda ip: b"\xff\3\0\x21" + ip),
    "linux_cooked": (113, lambda ip: bytes(14) + b"\x08\0" + ip),
    "linux_cooked_2": (276, lambda ip: b"\x08\0" + bytes(18) + ip),
    "raw": (101, lambda ip: ip),
    "loopback": (0, lambda ip: b"\2\0\0\0" + ip),
    "offloaded_length": (101, lambda ip: ip[:2] + bytes(2) + ip[4:]),
    "ip_in_ip": (1, lambda ip: wrap_in_tunnel(4, ip)),
    "gre": (1, lambda ip: wrap_in_tunnel(47, b"\x20\0\x08\0" + bytes(4) + ip)),
    "erspan": (
        1,
        lambda ip: wrap_in_tunnel(47, b"\x10\0\x88\xbe" + bytes(12) + build_ethernet(ip)),
    ),
    "vxlan": (1, lambda ip: wrap_in_udp_tunnel(4789, b"\x08" + bytes(7) + build_ethernet(ip))),
    "geneve": (
        1,
        lambda ip: wrap_in_udp_tunnel(6081, b"\1\0\x65\x58" + bytes(8) + build_ethernet(ip)),
    ),
}


@pytest.mark.parametrize(
    ("client", "server", "header"), [(CLIENT, SERVER, 40), (CLIENT_V6, SERVER_V6, 60)]
)
def test_tcp_connection_has_zeeks_columns(client, server, header):
    data = read_packets(build_http_session(client=client, server=server).packets)
    assert get_rows(data, *ENDPOINTS) == [(client, 40000, server, 80, "tcp")]
    size = len(REQUEST)
    assert get_rows(data, *COUNTS) == [(size, 500, 5, 3, 5 * header + size, 3 * header + 500)]
    columns = "ts", "duration", "conn_state", "history", "service"
    assert get_rows(data, *columns) == [(START_TIME, 0.06, "SF", "ShADdFf", "http")]


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_encapsulation_does_not_change_the_connection(name):
    packets, (link_type, wrap) = build_http_session().packets, ENCAPSULATIONS[name]
    frame = read_packets(packets, link_type=link_type, wrap=wrap).to_frame()
    assert frame.filter(proto="tcp").equals(read_packets(packets).to_frame())


@pytest.mark.parametrize(
    "encode",
    [
        lambda packets: build_pcap(packets, order=">"),
        lambda packets: build_pcap(packets, units=10**9),
        lambda packets: gzip.compress(build_pcap(packets)),
        build_pcapng,
        lambda packets: build_pcapng(packets[:3], ">") + build_pcapng(packets[3:], "<"),
    ],
    ids=["big_endian", "nanoseconds", "gzip", "pcapng", "pcapng_sections"],
)
def test_file_format_does_not_change_the_connection(encode):
    packets = build_http_session().packets
    assert read_files(encode(packets)).to_frame().equals(read_packets(packets).to_frame())


@pytest.mark.parametrize("encode", [build_pcap, build_pcapng])
def test_chunk_size_does_not_change_the_connections(encode):
    content = encode(build_http_session().packets + build_dns_exchange(b"example.org", [SERVER]))
    assert run_reader(content, chunk_bytes=7)[0].equals(run_reader(content)[0])


def test_short_snapshot_length_keeps_the_counts():
    packets = build_http_session().packets
    expected = get_rows(read_packets(packets), "conn_state", *COUNTS)
    assert get_rows(read_packets(packets, snap=54), "conn_state", *COUNTS) == expected


HANDSHAKE = [(0, SYN), (1, SYN | ACK), (0, ACK)]


@pytest.mark.parametrize(
    ("segments", "state", "history"),
    [
        ([(0, SYN)], "S0", "S"),
        ([(0, SYN), (1, RST | ACK)], "REJ", "Sr"),
        (HANDSHAKE, "S1", "ShA"),
        ([*HANDSHAKE, (0, FIN | ACK)], "S2", "ShAF"),
        ([*HANDSHAKE, (1, FIN | ACK)], "S3", "ShAf"),
        ([(0, SYN), (1, SYN | ACK), (0, RST)], "RSTO", "ShR"),
        ([*HANDSHAKE, (1, RST)], "RSTR", "ShAr"),
        ([*HANDSHAKE, (0, FIN | ACK), (1, FIN | ACK), (0, RST)], "SF", "ShAFfR"),
        ([(0, SYN), (0, RST)], "RSTOS0", "SR"),
        ([(1, SYN | ACK), (1, RST)], "RSTRH", "^hr"),
        ([(0, SYN), (0, FIN)], "SH", "SF"),
        ([(1, SYN | ACK), (1, FIN | ACK)], "SHR", "^hf"),
        ([(1, ACK), (0, ACK)], "OTH", "^aA"),
    ],
)
def test_tcp_states_follow_zeeks_definitions(segments, state, history):
    session = TcpSession()
    for side, flags in segments:
        session.send_segment(side, flags)
    rows = get_rows(read_packets(session.packets), "id.orig_h", "conn_state", "history")
    assert rows == [(CLIENT, state, history)]


def test_payload_bytes_exclude_retransmissions_and_include_gaps_across_a_sequence_wrap():
    session = TcpSession(isn=2**32 - 150).send_handshake()
    for _ in range(4):
        session.send_data(0, bytes(100))
    first, _, third, fourth = session.packets[3:]
    data = read_packets([*session.packets[:3], first, third, fourth, fourth])
    assert get_rows(data, "orig_bytes", "orig_pkts", "history") == [(400, 6, "ShADT")]


def test_reused_ports_start_a_new_connection():
    packets = build_http_session().packets + build_http_session(time=START_TIME + 1, isn=9).packets
    data = read_packets(packets)
    assert get_rows(data, "conn_state", "orig_pkts") == [("SF", 5), ("SF", 5)]
    assert data.to_frame()["uid"].n_unique() == 2


def test_timeouts_split_connections():
    syn = TcpSession().send_segment(0, SYN).packets[0][1]
    datagram = build_udp(CLIENT, 5000, SERVER, 9999, b"x")
    for packet, delays in ((syn, (0, 1, 3, 7)), (datagram, (0, 50, 100, 170))):
        data = read_packets([(START_TIME + delay, packet) for delay in delays])
        assert get_rows(data, "orig_pkts") == [(3,), (1,)]
    session = TcpSession().send_handshake().send_data(0, b"x", 299).send_data(0, b"x", 301)
    assert get_rows(read_packets(session.packets), "conn_state") == [("S1",), ("OTH",)]


def test_connection_continues_in_the_next_file():
    packets = build_http_session().packets
    data = read_files(build_pcap(packets[:4]), build_pcap(packets[4:]))
    assert data.to_frame().equals(read_packets(packets).to_frame())


@pytest.mark.parametrize(
    ("client", "server", "protocol", "request_type", "reply_type"),
    [(CLIENT, SERVER, ICMP, 8, 0), (CLIENT_V6, SERVER_V6, ICMPV6, 128, 129)],
)
def test_icmp_echo_and_reply_form_one_connection(
    client, server, protocol, request_type, reply_type
):
    request = build_ip(client, server, protocol, bytes([request_type]) + bytes(63))
    reply = build_ip(server, client, protocol, bytes([reply_type]) + bytes(63))
    data = read_packets([(START_TIME, request), (START_TIME + 1, reply)])
    assert get_rows(data, *ENDPOINTS) == [(client, request_type, server, reply_type, "icmp")]
    assert get_rows(data, "conn_state", "orig_bytes", "resp_pkts") == [("OTH", 56, 1)]


def test_ipv6_extension_headers_are_skipped():
    datagram = build_udp(CLIENT, 5000, SERVER, 9999, b"x")[20:]
    packet = build_ip(CLIENT_V6, SERVER_V6, 0, bytes([UDP, 1]) + bytes(14) + datagram)
    rows = get_rows(read_packets([(START_TIME, packet)]), *ENDPOINTS)
    assert rows == [(CLIENT_V6, 5000, SERVER_V6, 9999, "udp")]


@pytest.mark.parametrize("is_ipv6", [False, True])
def test_unordered_fragments_are_reassembled(is_ipv6):
    name = b"a" * 60 + b".example.org"
    datagram = build_udp(CLIENT, 5000, SERVER, 53, build_dns(name))[20:]
    fragments = build_fragments(datagram, is_ipv6)
    incomplete = build_fragments(datagram, is_ipv6, identifier=10)[1:]
    data = read_packets(fragments[::-1] + incomplete)
    ip_length = len(datagram) + (40 if is_ipv6 else 20)
    assert get_rows(data, "id.resp_p", "orig_pkts", "orig_ip_bytes") == [(53, 1, ip_length)]
    assert data.events["name"].to_list() == [name.decode()]
    assert data.report.skipped_lines == {INCOMPLETE_DATAGRAM_CAUSE: len(incomplete)}


@pytest.mark.parametrize("port", [53, 7777])
def test_dns_query_gets_the_addresses_of_its_response(port):
    data = read_packets(build_dns_exchange(b"WWW.Example.org", [SERVER, SERVER_V6], port))
    uid, service = get_rows(data, "uid", "service")[0]
    assert service == "dns"
    assert data.events.select(
        "time", "uid", "source", "port", "kind", "name", "answers"
    ).rows() == [(START_TIME, uid, CLIENT, port, "dns", "www.example.org", [SERVER, SERVER_V6])]


def test_dns_response_is_merged_with_a_query_from_an_earlier_batch():
    names = [b"host-%d.example" % index for index in range(20)]
    packets = [packet for name in names for packet in build_dns_exchange(name, [SERVER])]
    _, batches = run_reader(build_pcap(packets), chunk_bytes=100, event_batch_size=3)
    frames = [batch.events for batch in batches if batch.events is not None]
    assert len(frames) > 5
    expected = [(name.decode(), [SERVER]) for name in names]
    assert pl.concat(frames).select("name", "answers").rows() == expected


def test_dns_response_without_its_query_is_attributed_to_the_client():
    data = read_packets(build_dns_exchange(b"example.org", [SERVER])[1:])
    assert data.events.select("source", "answers").rows() == [(CLIENT, [SERVER])]


def test_binary_dns_labels_are_escaped_and_keep_their_domain():
    data = read_packets(
        build_dns_exchange(b"\n\xe0" * 30 + b"." + b"\xff" * 60 + b".t.example", [])
    )
    assert data.events["name"].to_list() == [r"\x0a\xe0" * 30 + "." + r"\xff" * 60 + ".t.example"]


TCP_QUERY = struct.pack(">H", len(build_dns(b"example.org"))) + build_dns(b"example.org")


@pytest.mark.parametrize("segment_bytes", [1, 50, 1400])
@pytest.mark.parametrize(
    ("port", "message", "service", "kind", "name"),
    [
        (4444, build_client_hello(b"Mail.Example.org", 1600), "ssl", "tls", "mail.example.org"),
        (4444, REQUEST, "http", "http", "www.example.org"),
        (80, b"GET / HTTP/1.0\r\nhost:[2001:db8::2]:80\r\n\r\n", "http", "http", SERVER_V6),
        (3128, b"CONNECT example.org:443 HTTP/1.1\r\n\r\n", "http", "proxy", "example.org"),
        (
            3128,
            b"GET http://me:pw@example.org/a@b HTTP/1.1\r\n\r\n",
            "http",
            "proxy",
            "example.org",
        ),
        (53, TCP_QUERY, "dns", "dns", "example.org"),
    ],
    ids=["tls", "http", "ipv6_host", "connect", "url_with_credentials", "dns"],
)
def test_only_the_host_name_is_extracted_at_any_segment_size(
    port, message, service, kind, name, segment_bytes
):
    session = TcpSession(port=port).send_handshake()
    for offset in range(0, len(message), segment_bytes):
        session.send_data(0, message[offset : offset + segment_bytes])
    data = read_packets(session.packets + session.packets[3:])
    assert get_rows(data, "service") == [(service,)]
    assert data.events.select("kind", "name").rows() == [(kind, name)]


@pytest.mark.parametrize(
    ("port", "messages", "service"),
    [
        (902, [(1, b"SSH-2.0-OpenSSH_9\r\n"), (0, b"SSH-2.0-libssh\r\n")], "ssh"),
        (22, [(1, b"SSH-2.0-OpenSSH_9\r\n")], None),
        (443, [(0, b"\x8f" * 100), (1, b"\x8f" * 100)], None),
        (25, [(1, b"220\r\n"), (0, b"STARTTLS\r\n"), (0, build_client_hello(b"a.b"))], "smtp,ssl"),
        (25, [], None),
    ],
)
def test_service_depends_on_the_payload(port, messages, service):
    session = TcpSession(port=port).send_handshake()
    for side, message in messages:
        session.send_data(side, message)
    assert get_rows(read_packets(session.packets), "service") == [(service,)]


def test_skipped_packets_are_counted_by_cause():
    valid = [(time, build_ethernet(ip)) for time, ip in build_http_session().packets]
    ip = build_udp(CLIENT, 1, SERVER, 2, bytes(20))
    skipped = {
        "non-IP packet": build_ethernet(bytes(28), 0x0806),
        "packet of an IP protocol other than TCP, UDP or ICMP": wrap_in_tunnel(50, bytes(20)),
        "packet with a truncated header": build_ethernet(ip[:24]),
        "packet with an invalid header": build_ethernet(b"\x42" + ip[1:]),
    }
    data = read_packets(valid + [(START_TIME, frame) for frame in skipped.values()], wrap=bytes)
    assert data.report.skipped_lines == dict.fromkeys(skipped, 1)
    assert data.report.connection_count == 1


def test_unsupported_link_type_is_rejected():
    with pytest.raises(InputError) as error:
        read_packets(build_http_session().packets, link_type=127)
    assert error.value.code == "undecodable_capture"


@pytest.mark.parametrize("encode", [build_pcap, build_pcapng])
@pytest.mark.parametrize(
    "damage", [lambda tail: tail[:-5], lambda tail: b"\xff" * 40 + tail, lambda tail: bytes(4096)]
)
def test_damaged_capture_is_read_up_to_the_damage(encode, damage):
    packets = build_http_session().packets
    intact = encode(packets[:-1])
    data = read_files(intact + damage(encode(packets)[len(intact) :]))
    assert get_rows(data, "conn_state", "orig_pkts") == [("SF", 4)]
    assert data.report.damaged_file_count == 1
    assert f"{len(intact):,}" in data.report.errors[0].message


def test_syn_flood_does_not_split_an_established_connection():
    session = build_http_session()
    flood = [
        TcpSession(client_port=port, time=START_TIME + 0.03).send_segment(0, SYN).packets[0]
        for port in range(1, 501)
    ]
    content = build_pcap(session.packets[:4] + flood + session.packets[4:])
    frame, batches = run_reader(content, max_open_connections=16)
    assert frame.equals(run_reader(content)[0])
    assert batches[-1].skipped[EVICTION_CAUSE] > 400


def test_memory_does_not_grow_with_incomplete_datagrams(tmp_path):
    fragments = [
        (
            START_TIME,
            build_ip(CLIENT, SERVER, UDP, bytes(1400), fragment_field=1 << 13, identifier=index),
        )
        for index in range(4000)
    ]
    (tmp_path / "capture").write_bytes(build_pcap(fragments))
    read_packets(fragments[:1])  # Loads the compiled code, which would count as allocations.
    decoder = PacketDecoder(max_pending_fragments=50)
    tracemalloc.start()
    with (tmp_path / "capture").open("rb") as stream:
        for batch in iter_frame_batches(stream, chunk_bytes=1 << 16):
            decoder.decode_batch(batch)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2_000_000
    assert decoder.skipped == {INCOMPLETE_DATAGRAM_CAUSE: 3950}


def build_fuzz_corpus():
    tls = TcpSession(port=443).send_handshake().send_data(0, build_client_hello(b"example.org"))
    tcp_dns = TcpSession(port=53).send_handshake().send_data(0, TCP_QUERY)
    proxy = TcpSession(port=8080).send_data(0, b"GET http://a:b@[::1]:1/ HTTP/1.1\r\n\r\n")
    datagram = build_udp(CLIENT, 5000, SERVER, 53, build_dns(b"www.example.org"))[20:]
    return [
        *(build_http_session().packets + tls.packets + tcp_dns.packets + proxy.packets),
        *build_dns_exchange(b"example.org", [SERVER, SERVER_V6]),
        *(build_fragments(datagram) + build_fragments(datagram, is_ipv6=True)),
    ]


def mutate_bytes(content, rng, protected_count=0):
    mutated = bytearray(content)
    for _ in range(rng.randrange(4)):
        value = rng.choice([0, 1, 0x7F, 0xC0, 0xFF, rng.randrange(256)])
        mutated[rng.randrange(protected_count, len(mutated))] = value
    length = rng.randrange(protected_count, len(mutated)) if rng.random() < 0.2 else None
    return bytes(mutated[:length])


@pytest.mark.parametrize("name", ENCAPSULATIONS)
def test_fuzzed_packets_give_valid_connections(name):
    # The parsers are compiled with bounds checks, so a read outside a buffer raises IndexError.
    rng, (link_type, wrap), corpus = random.Random(name), ENCAPSULATIONS[name], build_fuzz_corpus()
    packets = [(time + 400 * index, ip) for index in range(500) for time, ip in corpus]
    content = build_pcap(packets, link_type, lambda ip: mutate_bytes(wrap(ip), rng) or b"\0")
    frame, batches = run_reader(content, chunk_bytes=1 << 18)
    assert len(frame) > 2000
    assert frame.select(pl.min_horizontal("duration", *COUNTS).min()).item() >= 0
    names = pl.concat(batch.events for batch in batches if batch.events is not None)["name"]
    assert names.str.contains("^[ -~]+$").all()


@pytest.mark.parametrize("encode", [build_pcap, build_pcapng])
def test_fuzzed_file_structure_is_read_or_rejected(encode):
    rng, content = random.Random(0), encode(build_fuzz_corpus()[:3])
    outcomes = set()
    for _ in range(500):
        try:
            frame, _ = run_reader(mutate_bytes(content, rng, 4), max_open_connections=8)
            outcomes.add(min(len(frame), 1))
        except InputError as error:
            outcomes.add(error.code)
    assert {0, 1} <= outcomes <= {0, 1, "undecodable_capture"}


@pytest.mark.parametrize("name", ["capture", "nfdump.csv", "argus.csv", "suricata.json"])
def test_capture_and_its_exports_name_the_same_scan(name, tmp_path):
    if name == "capture":
        content = generate_scan_capture()
    else:
        content = lzma.decompress((EXPORTS_DIRECTORY / f"{name}.xz").read_bytes())
    (tmp_path / name).write_bytes(content)
    detections = analyse_files([tmp_path / name]).detections
    found = [(item.label, item.source, item.target, item.count) for item in detections]
    assert found == [("port_scan", SCANNER, SCANNED_HOST, 300)]


def iter_zeek_pairs(public_data):
    """Yield each capture's name, its connections and those of Zeek's log for it."""
    for directory in sorted((public_data / "pcap" / "zeek-pairs").iterdir()):
        capture = read_files(next(directory.glob("*.pcap*")).read_bytes())
        # The log's timestamps are masked, so they are taken from the capture, by endpoints.
        start_times = defaultdict(list)
        for time, *endpoints in get_rows(capture, "ts", *ENDPOINTS[:4]):
            start_times[frozenset(map(str, endpoints))].append(time)
        lines = (directory / "conn.log").read_text().splitlines()[1:]
        for index, fields in enumerate(line.split("\t") for line in lines):
            if not fields[0].startswith("#"):
                time = start_times[frozenset(fields[2:6])].pop(0)
                lines[index] = "\t".join([str(time), *fields[1:]])
        yield directory.name, capture, read_files("\n".join(lines).encode())


def test_connections_equal_zeeks(public_data):
    matched_count, different_ports = 0, []
    for name, capture, log in iter_zeek_pairs(public_data):
        columns = *ENDPOINTS, "conn_state", *COUNTS
        actual, expected = set(get_rows(capture, *columns)), set(get_rows(log, *columns))
        matched_count += len(expected & actual)
        different_ports += [row[3] for row in expected - actual]
        assert len(actual) == len(expected) or name == "smtp"
    # docs/captures.md explains these three differences.
    assert (matched_count, different_ports) == (59, [123, 25, 25])


def test_zeek_model_scores_a_capture_like_zeeks_log_of_it(public_data):
    training_log = Source.from_path(public_data / "zeek" / "ubuntu-benign-day")
    model = train_connection_model(read_training_table([training_log])[0], TrainingOptions())

    def score_connections(data):
        (batch,) = iter_feature_batches(data, model.schema)
        verdicts = model.score_table(batch.table)
        keys = batch.connections.to_frame().select("ts", "id.orig_p").rows()
        return dict(zip(keys, zip(verdicts.labels, verdicts.novelty, strict=True), strict=True))

    pairs = []
    for _, capture, log in iter_zeek_pairs(public_data):
        actual = score_connections(capture)
        pairs += [(actual[key], expected) for key, expected in score_connections(log).items()]
    label_differences, novelty_differences = np.abs(np.diff(pairs, axis=1))[:, 0].T
    assert np.mean(label_differences == 0) >= 0.95
    assert np.mean(novelty_differences < 0.01) >= 0.8
