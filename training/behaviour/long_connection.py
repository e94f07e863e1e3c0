"""Detects connections that stay open for hours across the perimeter, such as a reverse shell.

The statistic is the duration of the longest connection of a source, peer and port.
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import Finding, Statistic, format_bytes, format_duration
from picket.training.behaviour.peers import describe_peer, is_common_peer, rate_contact
from picket.training.behaviour.traffic import DAY, HOUR, Traffic

PAIR = ("source", "peer", "port", "protocol")
MIN_DURATION_SECONDS = 4 * HOUR
WORKING_DAY_SECONDS = 8 * HOUR
MIN_BYTES_PER_PACKET = 100
"""Smaller UDP and ICMP packets are clock synchronisation, keep-alives or pings, not a session."""


def detect_long_connections(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield one finding for each pair with an answered connection of MIN_DURATION_SECONDS."""
    carries_data = pl.col("sent_bytes") > MIN_BYTES_PER_PACKET * pl.col("sent_packets")
    candidates = connections.filter(
        pl.col("duration") >= MIN_DURATION_SECONDS,
        pl.col("direction") != "internal",
        ~pl.col("is_failed"),
        (pl.col("protocol") == "tcp") | carries_data,
        ~is_common_peer(traffic),
    )
    for subject, rows in candidates.partition_by(PAIR, as_dict=True).items():
        seconds, sent_bytes, received_bytes = rows.select(
            pl.max("duration"), pl.sum("sent_bytes", "received_bytes")
        ).row(0)
        duration = format_duration(seconds)
        rating = rate_contact(rows, traffic)
        # A browser tab or a remote login stays open for a working day.
        points = -3 if seconds < WORKING_DAY_SECONDS else int(seconds >= DAY)
        text = f"The longest connection lasted {duration}."
        rating.add_points(points, "duration", round(seconds), "s", text)
        volume = f"{format_bytes(sent_bytes)} sent and {format_bytes(received_bytes)} received"
        yield Finding(
            "long_connection",
            subject,
            rating.severity,
            f"{rows['source'][0]} kept a connection to {describe_peer(rows)} open for {duration}, "
            f"with {volume}",
            rows,
            [
                *rating.statistics,
                Statistic("sent_bytes", sent_bytes, "bytes", f"In all, {volume}."),
            ],
            rows["name"][0],
            rating.points,
        )
