"""Assembles one-directional flow records into connections with Zeek's columns.

An exporter writes a record for each direction, and splits a long flow into several records.
Records belong to one connection if they have the same protocol and endpoints and are close in time.
"""

from collections.abc import Mapping, Sequence
from typing import Any

lazy import polars as pl

from picket.training.sensors.tcp_flags import ACK, PUSH, RST, SYN, derive_tcp_state

TCP_TIMEOUT_SECONDS = 300
DATAGRAM_TIMEOUT_SECONDS = 60
"""Zeek's inactivity timeouts: after a longer gap, the same endpoints start a new connection."""
SYN_TIMEOUT_SECONDS = 5
"""Zeek's timeout for a connection attempt: after a longer gap, a SYN starts a new connection."""
MAX_EMPTY_PACKET_BYTES = 80
"""An upper bound on a TCP packet with no payload: link, IPv4 and TCP headers with options."""
IPV6_EXTRA_HEADER_BYTES = 20
MAX_SYN_COUNT = 3
"""The maximum number of SYNs, including retries, in one rejected connection attempt."""
MIN_SESSION_PACKET_COUNT = 3
"""A client that completes a handshake and closes the connection sends at least this many."""
PARTITION_ROW_COUNT = 1_000_000

_REPLY_TYPE_BY_ICMP_REQUEST = {8: 0, 13: 14, 15: 16, 17: 18, 128: 129}
_CONNECTION_KEY = ("protocol", "low_host", "low_port", "high_host", "high_port")


def get_flow_schema() -> pl.Schema:
    """Return the columns of a frame of flow records. Each row describes one direction.

    `start` and `end` are seconds since 1970. For ICMP, `source_port` and `port` are the type and
    the code. The columns from `bytes` onwards may be null:

    - `bytes` includes the IP headers; `payload_bytes` does not.
    - `flags` is the union of the TCP flags that the source sent.
    - `is_originator` is true if the source opened the connection.
    - `is_established` is true if a TCP handshake completed.
    - `observer` names the interface or router, so that a flow seen by several counts once.
    """
    return pl.Schema(
        {
            "start": pl.Float64(),
            "end": pl.Float64(),
            "source": pl.String(),
            "source_port": pl.UInt16(),
            "target": pl.String(),
            "port": pl.UInt16(),
            "protocol": pl.String(),
            "packets": pl.Int64(),
            "bytes": pl.Int64(),
            "payload_bytes": pl.Int64(),
            "flags": pl.UInt8(),
            "is_originator": pl.Boolean(),
            "is_established": pl.Boolean(),
            "observer": pl.String(),
            "label": pl.String(),
        }
    )


def build_flow_frame(columns: Mapping[str, Sequence[Any]] | pl.DataFrame) -> pl.DataFrame:
    """Return `columns` as a frame with exactly `get_flow_schema()`. Missing columns are null."""
    schema = get_flow_schema()
    if not isinstance(columns, pl.DataFrame):
        columns = pl.DataFrame(columns, {name: schema[name] for name in columns})
    return pl.concat([schema.to_frame(), columns], how="diagonal_relaxed").cast(schema)


def pair_flows(flows: pl.DataFrame, partition_row_count: int = PARTITION_ROW_COUNT) -> pl.DataFrame:
    """Return one row for each connection in `flows`, under Zeek's column names, by start time.

    The result does not depend on the order of `flows`, and identical records count once. A null
    is a value that the export does not have. To limit peak memory, connections are assembled
    from about `partition_row_count` records at a time.
    """
    flows = _add_connection_key(flows)
    partition_count = 1 + len(flows) // partition_row_count
    partitions = flows.select(pl.struct(_CONNECTION_KEY).hash() % partition_count).to_series()
    connections = pl.concat(
        _join_directions(_assign_connection_ids(flows.filter(partitions == index)))
        for index in range(partition_count)
    )
    return _to_zeek_columns(connections).sort("ts", "uid")


def _add_connection_key(flows: pl.DataFrame) -> pl.DataFrame:
    """Add the endpoints in an order that is the same for both directions."""
    protocol, icmp_type = pl.col("protocol").str.to_lowercase(), pl.col("source_port")
    is_icmp = protocol.str.contains("icmp")
    counterparts = _REPLY_TYPE_BY_ICMP_REQUEST | {
        reply: request for request, reply in _REPLY_TYPE_BY_ICMP_REQUEST.items()
    }
    flows = flows.with_columns(
        protocol=pl.when(is_icmp).then(pl.lit("icmp")).otherwise(protocol),
        # As in Zeek, the target port of a request or reply is the type of its counterpart.
        port=pl.when(is_icmp)
        .then(icmp_type.replace_strict(counterparts, default=pl.col("port")))
        .otherwise("port")
        .cast(pl.UInt16),
        # Exporters that do not record flags write 0.
        flags=pl.when(protocol == "tcp", pl.col("flags") != 0).then("flags"),
    )
    source, target = pl.col("source"), pl.col("target")
    is_low = (source < target) | ((source == target) & (pl.col("source_port") <= pl.col("port")))
    return flows.with_columns(
        is_from_low=is_low,
        low_host=pl.when(is_low).then(source).otherwise(target),
        low_port=pl.when(is_low).then("source_port").otherwise("port"),
        high_host=pl.when(is_low).then(target).otherwise(source),
        high_port=pl.when(is_low).then("port").otherwise("source_port"),
    )


def _assign_connection_ids(flows: pl.DataFrame) -> pl.DataFrame:
    """Add `connection`, a number that the records of one connection share."""
    has_syn = _has_flag("flags", SYN)
    flows = flows.unique().sort(*_CONNECTION_KEY, "start", ~has_syn)
    is_new_key = pl.any_horizontal(
        pl.col(name).ne_missing(pl.col(name).shift()) for name in _CONNECTION_KEY
    )
    timeout = (
        pl.when(has_syn)
        .then(SYN_TIMEOUT_SECONDS)
        .when(pl.col("protocol") == "tcp")
        .then(TCP_TIMEOUT_SECONDS)
        .otherwise(DATAGRAM_TIMEOUT_SECONDS)
    )
    flows = flows.with_columns(is_new_key=is_new_key, key=is_new_key.cum_sum())
    flows = flows.with_columns(latest_end=pl.col("end").cum_max().over("key"))
    is_expired = pl.col("start") - pl.col("latest_end").shift() > timeout
    return flows.with_columns(connection=(pl.col("is_new_key") | is_expired).cum_sum())


def _join_directions(flows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each connection, with the responder's columns suffixed `_reply`."""
    counters = ("packets", "bytes", "payload_bytes")
    shared = (
        pl.col("source", "source_port", "target", "port", "protocol").first(),
        pl.col("start").min(),
        pl.col("end", "is_originator", "is_established", "label").max(),
        pl.col("flags").bitwise_or(),
    )
    by_observer = flows.group_by("connection", "is_from_low", "observer").agg(
        *shared, *(pl.when(pl.col(name).count() > 0).then(pl.sum(name)) for name in counters)
    )
    directions = by_observer.group_by("connection", "is_from_low").agg(*shared, pl.max(*counters))
    directions = directions.with_columns(is_established=_is_established())
    # Each condition applies if the earlier ones do not distinguish the two directions.
    originator_order = (
        ~pl.col("is_originator").fill_null(False),
        (pl.col("protocol") == "icmp")
        & ~pl.col("source_port").is_in(list(_REPLY_TYPE_BY_ICMP_REQUEST)),
        ~_is_connection_attempt(),
        # Without a SYN, the first record of a TCP connection may be from either side.
        pl.when((pl.col("protocol") != "tcp") | _has_flag("flags", SYN).any().over("connection"))
        .then("start")
        .otherwise(0),
        -pl.col("source_port").cast(pl.Int32),
        pl.col("is_from_low"),
    )
    directions = directions.sort("connection", *originator_order)
    is_first = pl.col("connection").is_first_distinct()
    return directions.filter(is_first).join(
        directions.filter(~is_first), on="connection", how="left", suffix="_reply"
    )


def _to_zeek_columns(connections: pl.DataFrame) -> pl.DataFrame:
    is_tcp, is_unpaired = pl.col("protocol") == "tcp", pl.col("packets_reply").is_null()
    # An export of one direction, as from a router's ingress, has no data on replies.
    sessions = connections.filter("is_established")
    is_unidirectional = 2 * sessions["packets_reply"].null_count() > len(sessions)
    is_probe = is_tcp & (pl.col("packets") <= MAX_SYN_COUNT) & ~pl.col("is_established")
    is_reply_unknown = is_unpaired & (
        pl.col("is_established")
        | (pl.lit(is_unidirectional) & ~is_probe & ~_is_connection_attempt())
    )
    is_reply_only = (
        is_tcp
        & is_unpaired
        & pl.col("is_originator").is_null()
        & (pl.col("source_port") < pl.col("port"))
        & (pl.col("is_established") | _has_flag("flags", ACK) & _has_flag("flags", SYN | RST))
    )
    flag_state, flag_history = _derive_flag_columns(connections)
    is_answered = pl.col("is_established") | pl.col("is_established_reply")
    state = (
        pl.when(is_reply_unknown | is_reply_only | ~pl.col("protocol").is_in(["tcp", "udp"]))
        .then(pl.lit("OTH"))
        .when(pl.col("flags").is_not_null())
        .then(flag_state)
        .when(is_unpaired)
        .then(pl.lit("S0"))
        .when(~is_tcp | is_answered)
        .then(pl.lit("SF"))
        .when(is_probe & (pl.col("packets") == pl.col("packets_reply")))
        .then(pl.lit("REJ"))
        .otherwise(pl.lit("S1"))
    )
    datagram_history = pl.when(is_unpaired).then(pl.lit("D")).otherwise(pl.lit("Dd"))

    def orient_columns(
        originator: str | pl.Expr, responder: str | pl.Expr
    ) -> tuple[pl.Expr, pl.Expr]:
        return (
            pl.when(is_reply_only).then(responder).otherwise(originator),
            pl.when(is_reply_only).then(originator).otherwise(responder),
        )

    start = pl.min_horizontal("start", "start_reply")
    columns = {"ts": start}
    columns["id.orig_h"], columns["id.resp_h"] = orient_columns("source", "target")
    columns["id.orig_p"], columns["id.resp_p"] = orient_columns("source_port", "port")
    for name, counter in (("bytes", "payload_bytes"), ("pkts", "packets"), ("ip_bytes", "bytes")):
        is_zero = is_unpaired & ~is_reply_unknown & pl.col(counter).is_not_null()
        reply_counter = pl.when(is_zero).then(0).otherwise(f"{counter}_reply")
        columns[f"orig_{name}"], columns[f"resp_{name}"] = orient_columns(counter, reply_counter)
    connection_hash = pl.struct("ts", "proto", "^id.*$").hash()
    return connections.select(
        **columns,
        proto="protocol",
        duration=(pl.max_horizontal("end", "end_reply") - start).round(6),
        conn_state=state,
        history=pl.when(pl.col("protocol") == "udp")
        .then(datagram_history)
        .when(is_tcp & ~is_reply_only)
        .then(flag_history),
        label=pl.coalesce("label", "label_reply"),
    ).with_columns(uid=pl.format("F{}", connection_hash))


def _derive_flag_columns(connections: pl.DataFrame) -> tuple[pl.Expr, pl.Expr]:
    """Return expressions for the `conn_state` and `history` that the TCP flags imply."""
    # AWS records ACK and PUSH only together with another flag.
    client, server = (
        pl.col(f"flags{suffix}").fill_null(0).cast(pl.Int32)
        | pl.when(f"is_established{suffix}").then(ACK).otherwise(0)
        for suffix in ("", "_reply")
    )
    key = pl.when(pl.col("flags").is_not_null()).then(client * 256 + server)
    keys = connections.select(key.drop_nulls().unique()).to_series()
    derived = [derive_tcp_state(*divmod(value, 256)) for value in keys]
    states = pl.Series([state for state, _ in derived], dtype=pl.String)
    histories = pl.Series([history for _, history in derived], dtype=pl.String)
    return (
        key.replace_strict(keys, states, default=None, return_dtype=pl.String),
        key.replace_strict(keys, histories, default=None, return_dtype=pl.String),
    )


def _is_established() -> pl.Expr:
    """Return a condition: this direction of a TCP connection continued after the handshake."""
    is_ipv6 = pl.col("source").str.contains(":", literal=True)
    max_empty_bytes = MAX_EMPTY_PACKET_BYTES + IPV6_EXTRA_HEADER_BYTES * is_ipv6
    has_payload = (pl.col("bytes") > pl.col("packets") * max_empty_bytes).fill_null(False)
    is_session = (
        _has_flag("flags", ACK)
        & (pl.col("packets") >= MIN_SESSION_PACKET_COUNT)
        # Repeated SYN-ACKs or resets answer a connection attempt.
        & ~pl.col("flags").is_in([SYN | ACK, RST | ACK])
    )
    has_data = _has_flag("flags", ACK) & _has_flag("flags", PUSH)
    is_reported = pl.col("is_established").fill_null(False)
    return (pl.col("protocol") == "tcp") & (is_reported | has_payload | is_session | has_data)


def _is_connection_attempt() -> pl.Expr:
    """Return a condition: the source sent a SYN and no ACK, which only a client does."""
    return _has_flag("flags", SYN) & ~_has_flag("flags", ACK)


def _has_flag(column: str, mask: int) -> pl.Expr:
    return (pl.col(column).fill_null(0) & mask) != 0
