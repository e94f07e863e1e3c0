"""Detects denial-of-service floods.

The statistics are the connections to one target and port in a minute, the packet rate of
unanswered connections, and the large unanswered datagrams to any ports of one target in a minute.
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    describe_hosts,
    describe_service,
    format_duration,
    is_established,
    join_adjacent,
    keep_groups,
    measure_seconds,
    split_episodes,
)
from picket.training.behaviour.traffic import HOUR, MINUTE, Traffic

SERVICE = ("target", "port", "protocol")
MIN_FAILED_PER_MINUTE = 600
MIN_ANSWERED_PER_MINUTE = 3000
MIN_SURGE_FACTOR = 10
"""Answered connections are a flood only at this multiple of the service's usual minute."""
MIN_PACKETS_PER_MINUTE = 20_000
MIN_PACKETS_PER_SECOND = 200
MIN_STREAM_PACKET_COUNT = 20
"""Connections with fewer packets are probes, and do not count towards the packet rate."""
MIN_FLOODER_CONNECTION_COUNT = 20
MIN_DATAGRAM_BYTES = 400
"""A UDP scan sends empty or short datagrams, and a flood pads them."""
MIN_REJECTED_FRACTION = 0.9
MIN_EXPORT_SECONDS, MAX_EXPORT_PACKETS_PER_SECOND = HOUR, 2000


def detect_floods(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield one finding for each episode in which a target is flooded."""
    rows = connections.with_columns(minute=(pl.col("time") // MINUTE).cast(pl.Int64))
    flooding = pl.concat(
        [
            _find_connection_floods(rows, traffic),
            _find_packet_floods(rows),
            _find_datagram_floods(rows),
        ]
    )
    for episode in split_episodes(flooding.unique("row").sort("row"), ["target"], HOUR):
        finding = _build_finding(episode)
        if _is_retry_loop(episode, traffic):
            text = "The port is closed and served these clients before, so these look like retries."
            finding.statistics.append(Statistic("retries", "rejected", None, text))
            finding.severity = "low"
        elif _is_export_stream(episode, traffic):
            text = "The stream is lasting and moderate, as a syslog or NetFlow export is."
            finding.statistics.append(Statistic("stream", "one-way", None, text))
            finding.severity = "low"
        yield finding


def _find_connection_floods(rows: pl.DataFrame, traffic: Traffic) -> pl.DataFrame:
    minutes = rows.group_by(*SERVICE, "minute").agg(count=pl.len(), failed=pl.sum("is_failed"))
    usual_count = pl.sum("count").over(SERVICE) / max(1, (traffic.end - traffic.start) / MINUTE)
    usual_count = pl.min_horizontal(usual_count, pl.median("count").over(SERVICE))
    is_surge = (pl.col("count") >= MIN_ANSWERED_PER_MINUTE) & (
        pl.col("count") >= MIN_SURGE_FACTOR * usual_count
    )
    peaks = minutes.filter((pl.col("failed") >= MIN_FAILED_PER_MINUTE) | is_surge)
    flooding = join_adjacent(rows, peaks, [*SERVICE, "minute"])
    # Leave out the service's ordinary clients. Forged sources connect once, and fail.
    is_heavy = pl.len().over(*SERVICE, "source") >= MIN_FAILED_PER_MINUTE / 2
    is_light_inbound = (pl.col("direction") == "inbound") & (
        pl.col("is_failed") | (pl.len().over(*SERVICE, "source") >= MIN_FLOODER_CONNECTION_COUNT)
    )
    flooding = flooding.filter(is_heavy | is_light_inbound)
    return keep_groups(flooding, SERVICE, pl.len() >= MIN_FAILED_PER_MINUTE)


def _find_packet_floods(rows: pl.DataFrame) -> pl.DataFrame:
    packet_count = pl.sum("sent_packets")
    # A capture that sees one direction shows every transfer as unanswered, but with TCP payload.
    is_transfer = (pl.col("protocol") == "tcp") & (pl.col("state") != "S0")
    unanswered = rows.filter("is_failed", ~is_transfer)
    key = ["source", "target", "minute"]
    streams = unanswered.filter(pl.col("sent_packets") >= MIN_STREAM_PACKET_COUNT)
    is_flood = (packet_count >= MIN_PACKETS_PER_MINUTE) & (
        packet_count >= MIN_PACKETS_PER_SECOND * measure_seconds()
    )
    peaks = keep_groups(streams, key, is_flood)
    # In a reflection attack, each external source stays under the threshold.
    distributed = keep_groups(streams.filter(direction="inbound"), ["target", "minute"], is_flood)
    return join_adjacent(unanswered, pl.concat([peaks, distributed]), key)


def _find_datagram_floods(rows: pl.DataFrame) -> pl.DataFrame:
    """Return UDP floods to random ports, in which each datagram is logged as a connection."""
    is_padded = pl.col("sent_bytes") > MIN_DATAGRAM_BYTES * pl.col("sent_packets")
    datagrams = rows.filter("is_failed", is_padded, protocol="udp")
    key = ["source", "target", "minute"]
    peaks = keep_groups(datagrams, key, pl.len() >= MIN_FAILED_PER_MINUTE)
    return join_adjacent(datagrams, peaks.select(key).unique(), key)


def _is_retry_loop(rows: pl.DataFrame, traffic: Traffic) -> bool:
    """Return whether internal clients are rejected by a service that served them earlier.

    A rejection is immediate, so a client with no back-off retries at the rate of a flood.
    """
    is_rejected = (pl.col("state") == "REJ").mean() >= MIN_REJECTED_FRACTION
    if not rows.select(is_rejected & (pl.col("direction") == "internal").all()).item():
        return False
    key = ["source", *SERVICE]
    served = traffic.connections.filter(
        pl.col("received_bytes") > 0, pl.col("time") < rows["time"][-1], target=rows["target"][0]
    )
    return rows.join(served, key, "anti").is_empty()


def _is_export_stream(rows: pl.DataFrame, traffic: Traffic) -> bool:
    """Return whether `rows` are lasting, moderate UDP that is internal or in the history."""
    packet_count, seconds = rows.select(pl.sum("sent_packets"), measure_seconds()).row(0)
    if (rows["protocol"] != "udp").any() or packet_count > MAX_EXPORT_PACKETS_PER_SECOND * seconds:
        return False
    is_internal = (rows["direction"] == "internal").all()
    return seconds >= MIN_EXPORT_SECONDS and (is_internal or is_established(rows, traffic))


def _build_finding(rows: pl.DataFrame) -> Finding:
    packet_count, failed_fraction, seconds = rows.select(
        pl.sum("sent_packets"), pl.mean("is_failed"), measure_seconds()
    ).row(0)
    peak = rows.group_by("minute").len().select(pl.max("len")).item()
    statistics = [
        Statistic(
            "peak_rate", peak, "connections/min", f"The busiest minute has {peak:,} connections."
        ),
        Statistic(
            "failed_fraction",
            round(failed_fraction, 2),
            None,
            f"{failed_fraction:.0%} of the connections were unanswered or rejected.",
        ),
    ]
    # Zeek counts no packets in some connections, such as those with invalid checksums.
    if packet_count:
        text = f"{packet_count:,} packets were sent."
        statistics.append(Statistic("packets", packet_count, "packets", text))
    is_packet_flood = packet_count > 10 * len(rows)
    volume = f"{packet_count:,} packets" if is_packet_flood else f"{len(rows):,} connections"
    summary = (
        f"{describe_hosts(rows, 'source')} flooded {rows['target'][0]} on {describe_service(rows)} "
        f"with {volume} in {format_duration(seconds)}"
    )
    is_inbound = (rows["direction"] == "inbound").all()
    return Finding(
        "flood",
        (rows["target"][0],),
        "high",
        summary,
        rows,
        statistics,
        priority=4 - 2 * is_inbound,
    )
