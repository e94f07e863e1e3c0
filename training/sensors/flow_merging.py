"""Merges the parts of a connection whose flow records were paired in separate batches."""

import polars as pl

from picket.training.sensors.flow_pairing import (
    DATAGRAM_TIMEOUT_SECONDS,
    MAX_SYN_COUNT,
    SYN_TIMEOUT_SECONDS,
    TCP_TIMEOUT_SECONDS,
)

MAX_TCP_OPTION_BYTES = 28
"""The payload estimate of an empty TCP packet can be this large, because of its options."""

_FLOW_UID_PATTERN = r"^F\d+$"
"""Matches the uids that `pair_flows` assigns."""
_COUNTER_PAIRS = (("sent_packets", "received_packets"), ("sent_bytes", "received_bytes"))
_VERDICT_COLUMNS = ("verdict", "evidence", "suspicion", "explanation")


def merge_flow_connections(connections: pl.DataFrame) -> pl.DataFrame:
    """Return `connections`, in `get_connection_schema()`, with one row for each flow connection.

    Rows that do not come from flow records, or that are a whole connection, are unchanged.
    """
    is_flow = connections["uid"].str.contains(_FLOW_UID_PATTERN).fill_null(False)
    if not is_flow.any():
        return connections
    flows = _assign_connection_ids(connections.filter(is_flow))
    is_split = flows["connection"].is_duplicated()
    parts = (
        connections.filter(~is_flow),
        flows.filter(~is_split),
        _merge_rows(flows.filter(is_split)),
    )
    return pl.concat(part.select(connections.columns).cast(connections.schema) for part in parts)


def _assign_connection_ids(flows: pl.DataFrame) -> pl.DataFrame:
    """Add `end`, and `connection`, a number that the rows of one connection share."""
    source, target = pl.struct(a="source", b="source_port"), pl.struct(a="target", b="port")
    flows = flows.with_columns(
        source_key=source.hash(),
        key=pl.struct(
            "protocol",
            low=pl.min_horizontal(source.hash(), target.hash()),
            high=pl.max_horizontal(source.hash(), target.hash()),
        ).hash(),
        end=pl.col("time") + pl.col("duration").fill_null(0),
    ).sort("key", "time", "uid")
    # Every TCP state but OTH implies a SYN.
    timeout = (
        pl.when(pl.col("protocol") != "tcp")
        .then(DATAGRAM_TIMEOUT_SECONDS)
        .when(state="OTH")
        .then(TCP_TIMEOUT_SECONDS)
        .otherwise(SYN_TIMEOUT_SECONDS)
    )
    gap = pl.col("time") - pl.col("end").cum_max().shift().over("key")
    return flows.with_columns(connection=(gap > timeout).fill_null(True).cum_sum())


def _merge_rows(flows: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each `connection`, with the endpoints and uid of its originator's row."""
    is_tcp, time = pl.col("protocol") == "tcp", pl.col("time")
    is_paired = ((pl.col("sent_packets") > 0) & (pl.col("received_packets") > 0)).fill_null(False)
    is_earliest = time.rank("max").over("connection") == 1
    # Each condition applies if the earlier ones do not identify the originator's row.
    originator_order = (
        ~is_paired,
        (pl.col("protocol") == "icmp") & ~pl.col("source_port").is_in([8, 13, 15, 17, 128]),
        ~(is_earliest & (~is_tcp | (pl.col("state") == "S0"))),
        -pl.col("source_port").cast(pl.Int32),
        time,
    )
    # A record that was sent again with its reply has the same uid in both rows.
    flows = flows.sort("connection", *originator_order).unique(
        ["connection", "uid"], keep="first", maintain_order=True
    )
    is_forward = pl.col("source_key") == pl.first("source_key").over("connection")
    counters = {
        name: pl.when(is_forward).then(name).otherwise(opposite)
        for pair in _COUNTER_PAIRS
        for name, opposite in (pair, pair[::-1])
    }
    merged = (
        flows.with_columns(is_paired=is_paired, **counters)
        .group_by("connection")
        .agg(
            pl.exclude("time", "end", *counters).first(),
            pl.min("time"),
            pl.max("end"),
            *(pl.when(pl.col(name).count() > 0).then(pl.sum(name)) for name in counters),
        )
    )
    sent, received = pl.col("sent_packets"), pl.col("received_packets")
    has_new_reply = (~pl.col("is_paired") & (sent > 0) & (received > 0)).fill_null(False)
    has_payload = (pl.col("sent_bytes") > sent * MAX_TCP_OPTION_BYTES) | (
        pl.col("received_bytes") > received * MAX_TCP_OPTION_BYTES
    )
    # TCP flags are not stored, so these are the rules of `pair_flows` for records without flags.
    state = (
        pl.when(~has_new_reply | ~pl.col("protocol").is_in(["tcp", "udp"]))
        .then(pl.col("state").cast(pl.String))
        .when(~is_tcp | has_payload)
        .then(pl.lit("SF"))
        .when(sent <= MAX_SYN_COUNT, sent == received)
        .then(pl.lit("REJ"))
        .otherwise(pl.lit("S1"))
    )
    return merged.with_columns(
        # A verdict on one direction does not apply to the answered connection.
        *(pl.when(~has_new_reply).then(name) for name in _VERDICT_COLUMNS),
        duration=(pl.col("end") - time).round(6),
        state=state,
    )
