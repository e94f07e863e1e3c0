"""Detects data carried in DNS queries.

A tunnel encodes its data in subdomains that are never repeated. The statistic is the total length
of the distinct subdomains that one host queries under one registered domain. For a host whose
queries are not logged, it is the number of oversized requests to one DNS server in an hour.
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    format_bytes,
    format_duration,
    get_time_span,
    join_adjacent,
    keep_groups,
    measure_seconds,
)
from picket.training.behaviour.peers import COMMON_USER_COUNT, MAX_RARE_USER_COUNT
from picket.training.behaviour.traffic import HOUR, Traffic
from picket.training.data.detections import Severity

PAIR = ("source", "peer_group")
MIN_NAME_COUNT = 30
MIN_ENCODED_BYTES = 2500
MIN_ENCODED_LENGTH = 25
"""The mean length of encoded subdomains. Shorter ones must be ten times as many."""
MAX_QUERIES_PER_NAME = 4
"""Retries and AAAA queries repeat a tunnel's names a little; a CDN's are repeated often."""
MAX_CONNECTED_FRACTION = 0.2
REVERSED_ADDRESS_PATTERN = r"^((\d{1,3}\.){4}|([0-9a-f]\.){32})"
MAX_BLOCK_LIST_ZONE_COUNT = 10
DNS_PORT = 53
MIN_OVERSIZED_REQUEST_BYTES = 150
"""An ordinary query has under 100 bytes, with its EDNS options."""
MIN_OVERSIZED_REQUESTS_PER_HOUR = 200


def detect_dns_tunnels(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield the tunnels that the queries show, and those of hosts with no logged queries."""
    yield from _detect_encoded_names(traffic)
    yield from _detect_oversized_requests(connections, traffic)


def _detect_encoded_names(traffic: Traffic) -> Iterator[Finding]:
    """Yield one finding for each host and registered domain whose queries carry data."""
    name_count = pl.n_unique("name")
    queries = traffic.queries.remove(pl.col("name").str.contains(r"\.(arpa|local)$")).with_columns(
        length=pl.col("name").str.len_bytes().cast(pl.Int64)
        - pl.col("peer_group").cat.len_bytes()
        - 1
    )
    encoded_bytes = pl.col("length").filter(pl.col("name").is_first_distinct()).sum()
    candidates = keep_groups(queries, PAIR, name_count >= MIN_NAME_COUNT)
    candidates = keep_groups(
        candidates,
        PAIR,
        (encoded_bytes >= MIN_ENCODED_BYTES)
        & ((encoded_bytes >= MIN_ENCODED_LENGTH * name_count) | (name_count >= 10 * MIN_NAME_COUNT))
        & (pl.col("name").unique_counts().median() <= MAX_QUERIES_PER_NAME),
    )
    for (domain,), domain_rows in candidates.partition_by("peer_group", as_dict=True).items():
        # A resolver repeats its clients' queries, and is not the host that made them.
        domain_queries = queries.filter(peer_group=domain)
        is_resolver = pl.col("source").is_in(domain_queries["target"].implode())
        user_count = domain_queries.remove(is_resolver)["source"].n_unique()
        # Antivirus and block-list services are queried with encoded names too, but by many hosts.
        if user_count >= COMMON_USER_COUNT:
            continue
        connected = traffic.connections.filter(peer_group=domain)["name"].cast(pl.String).unique()
        for rows in domain_rows.remove(is_resolver).partition_by("source"):
            # A CDN's names are resolved in order to connect to them.
            if rows["name"].unique().is_in(connected.implode()).sum() <= (
                MAX_CONNECTED_FRACTION * rows["name"].n_unique()
            ):
                yield _build_finding(rows, rows.select(encoded_bytes).item(), user_count)


def _detect_oversized_requests(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield one finding for each internal host and server whose requests are mostly oversized."""
    requests = connections.filter(
        pl.col("direction") != "inbound",
        ~pl.col("source").is_in(traffic.queries["source"].unique().implode()),
        port=DNS_PORT,
        protocol="udp",
    ).with_columns(
        hour=pl.col("time") // HOUR,
        is_oversized=pl.col("sent_bytes") > MIN_OVERSIZED_REQUEST_BYTES * pl.col("sent_packets"),
    )
    key = ["source", "target", "hour"]
    oversized_count = pl.col("sent_packets").filter("is_oversized").sum()
    peaks = keep_groups(
        requests,
        key,
        (oversized_count >= MIN_OVERSIZED_REQUESTS_PER_HOUR)
        & (oversized_count >= pl.sum("sent_packets") / 2),
    )
    tunnels = join_adjacent(requests.filter("is_oversized"), peaks.select(key).unique(), key)
    # A resolver repeats its clients' requests.
    tunnels = tunnels.remove(pl.col("source").is_in(tunnels["target"].implode()))
    for subject, rows in tunnels.partition_by("source", "target", as_dict=True).items():
        request_count, sent_bytes, seconds = rows.select(
            pl.sum("sent_packets", "sent_bytes"), measure_seconds()
        ).row(0)
        mean_bytes = round(sent_bytes / request_count)
        text = f"The mean request has {mean_bytes:,} bytes, and an ordinary one under 100."
        summary = (
            f"{subject[0]} sent {format_bytes(sent_bytes)} in {request_count:,} oversized DNS "
            f"requests to {subject[1]} in {format_duration(seconds)}"
        )
        statistics = [Statistic("request_bytes", mean_bytes, "bytes", text)]
        yield Finding("dns_tunnel", subject, "medium", summary, rows, statistics, priority=3)


def _is_block_list(rows: pl.DataFrame) -> bool:
    """Return whether the queries `rows` are reversed addresses under a few fixed zones."""
    zones = rows["name"].str.replace(REVERSED_ADDRESS_PATTERN, "")
    return zones.n_unique() <= MAX_BLOCK_LIST_ZONE_COUNT


def _build_finding(rows: pl.DataFrame, encoded_bytes: int, user_count: int) -> Finding:
    source, domain = rows.select(PAIR).row(0)
    name_count = rows["name"].n_unique()
    severity: Severity = "high" if user_count <= MAX_RARE_USER_COUNT else "low"
    volume = format_bytes(encoded_bytes)
    length_text = (
        f"Their mean length is {encoded_bytes / name_count:.0f} characters, {volume} in all."
    )
    statistics = [
        Statistic("subdomains", name_count, "names", f"It queried {name_count:,} distinct names."),
        Statistic("encoded_bytes", encoded_bytes, "bytes", length_text),
        Statistic("peer_users", user_count, "hosts", f"Hosts that query {domain}: {user_count:,}."),
    ]
    if _is_block_list(rows):
        text = "The names are reversed addresses, as in a mail server's block-list queries."
        statistics.append(Statistic("name_format", "address", None, text))
        severity = "low"
    summary = (
        f"{source} sent {volume} in {name_count:,} distinct subdomains of {domain} "
        f"in {format_duration(get_time_span(rows))}"
    )
    return Finding("dns_tunnel", (source, domain), severity, summary, rows, statistics, domain, 5)
