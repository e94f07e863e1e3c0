"""Detects large uploads from an internal host to a peer outside the network.

The statistic is the payload sent to one peer group in an episode, counting only hours in which the
host sent several times more than it received. That excludes downloads and video calls.
Data that an external client fetches from an internal SSH, SMB or database server counts too.
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    add_episodes,
    describe_service,
    format_bytes,
    format_duration,
    get_time_span,
    is_established,
    keep_groups,
    measure_seconds,
    split_episodes,
)
from picket.training.behaviour.peers import MAX_RARE_USER_COUNT, describe_users, get_peer_summary
from picket.training.behaviour.traffic import DAY, HOUR, Traffic
from picket.training.data.detections import Severity

PAIR = ("source", "peer_group")
MIN_BYTES, HIGH_BYTES = 100_000_000, 1_000_000_000
MIN_SENT_RATIO = 4
MIN_EXCESS_FACTOR = 5
"""An upload to a peer that is in ordinary use must exceed the usual volume by this factor."""
MAX_GAP_SECONDS = 1.5 * DAY
MIN_BACKUP_RUN_COUNT = 3
MIN_RUN_GAP_SECONDS = HOUR / 2
MAX_SCHEDULE_DEVIATION = 0.15
MIN_ON_TIME_FRACTION = 0.6
"""A nightly job may skip weekends."""
PRIVATE_SERVICES = ("ssh", "smb", "mysql", "postgresql")
PRIVATE_PORTS = (22, 445, 1433, 1521, 3306, 5432, 6379, 9200, 27017)
"""Remote logins, file shares and databases, which do not publish data as a web server does."""


def detect_uploads(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield one finding for each episode in which a host sent MIN_BYTES to one external peer."""
    yield from _detect_outbound_uploads(connections, traffic)
    yield from _detect_inbound_downloads(connections, traffic)


def _detect_outbound_uploads(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    sent_bytes = pl.sum("sent_bytes")
    # Selecting the columns first avoids a copy of most of `connections`.
    volumes = connections.select(*PAIR, "time", "sent_bytes", "is_failed", "direction")
    is_outbound = ~pl.col("is_failed") & (pl.col("direction") == "outbound")
    volumes = volumes.filter(is_outbound)
    large_pairs = volumes.group_by(PAIR).agg(sent_bytes).filter(pl.col("sent_bytes") >= MIN_BYTES)
    large = connections.join(large_pairs, PAIR, "semi", nulls_equal=True, maintain_order="left")
    large = large.filter(is_outbound)
    daily = volumes.join(large_pairs, "peer_group", "semi").group_by(*PAIR, pl.col("time") // DAY)
    daily_volumes = daily.agg(sent_bytes)
    # An echo reply repeats the request's payload, and is not a download.
    received_bytes = pl.col("received_bytes").filter(pl.col("protocol").ne_missing("icmp")).sum()
    uploads = keep_groups(
        large.with_columns(hour=pl.col("time") // HOUR),
        [*PAIR, "hour"],
        (sent_bytes >= MIN_SENT_RATIO * received_bytes) & (sent_bytes >= MIN_BYTES / 500),
    )
    for pair_rows in uploads.partition_by(PAIR):
        for rows in add_episodes(pair_rows, PAIR, MAX_GAP_SECONDS).partition_by("episode"):
            if rows["sent_bytes"].sum() < MIN_BYTES:
                continue
            usual_bytes = _get_usual_bytes(rows, daily_volumes, traffic)
            by_day = rows.group_by(pl.col("time") // DAY).agg(sent_bytes)
            if (
                usual_bytes is None
                or (by_day["sent_bytes"] >= MIN_EXCESS_FACTOR * usual_bytes).any()
            ):
                yield _build_finding(rows, traffic, usual_bytes, is_scheduled(pair_rows, traffic))


def _detect_inbound_downloads(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    key = ["source", "target", "port"]
    is_private = pl.col("port").is_in(PRIVATE_PORTS) | pl.col("service").is_in(PRIVATE_SERVICES)
    is_download = pl.col("received_bytes") >= MIN_SENT_RATIO * pl.col("sent_bytes")
    downloads = connections.filter(is_private, is_download, direction="inbound")
    downloads = keep_groups(downloads, key, pl.sum("received_bytes") >= MIN_BYTES)
    for rows in split_episodes(downloads, key, MAX_GAP_SECONDS):
        byte_count, seconds = rows.select(pl.sum("received_bytes"), measure_seconds()).row(0)
        if byte_count < MIN_BYTES:
            continue
        volume = format_bytes(byte_count)
        text = f"The server sent {volume} to an external client."
        statistics = [Statistic("received_bytes", byte_count, "bytes", text)]
        severity: Severity = "high" if byte_count >= HIGH_BYTES else "medium"
        if is_established(rows, traffic):
            text = "The history already has this contact."
            statistics.append(Statistic("history", "known", None, text))
            severity = "low"
        subject = rows.select(key).row(0)
        summary = (
            f"{subject[0]} downloaded {volume} from {subject[1]} on {describe_service(rows)} "
            f"in {format_duration(seconds)}"
        )
        yield Finding("exfiltration", subject, severity, summary, rows, statistics, priority=5)


def is_scheduled(rows: pl.DataFrame, traffic: Traffic) -> bool:
    """Return whether the uploads `rows` recur on a schedule that ran when observation began."""
    gaps = pl.col("time").diff()
    starts = rows.filter((gaps > MIN_RUN_GAP_SECONDS).fill_null(True))
    if len(starts) < MIN_BACKUP_RUN_COUNT and abs(get_time_span(starts) - DAY) > HOUR:
        return False
    is_on_time = (gaps / gaps.median() - 1).abs() <= MAX_SCHEDULE_DEVIATION
    max_gap, on_time_fraction = starts.select(gap=gaps.max(), on_time=is_on_time.mean()).row(0)
    delay = get_peer_summary(rows, traffic)[2] - traffic.observation_start
    return bool(on_time_fraction >= MIN_ON_TIME_FRACTION and delay <= max_gap + HOUR)


def _get_usual_bytes(
    rows: pl.DataFrame, daily_volumes: pl.DataFrame, traffic: Traffic
) -> int | None:
    """Return the daily volume that is usual for this upload's peer, or None if it has no use."""
    source, peer_group = rows.select(PAIR).row(0)
    own_history = traffic.history.filter(source=source, peer_group=peer_group)
    volumes = [own_history["max_daily_sent_bytes"].max()]
    if get_peer_summary(rows, traffic)[0] > MAX_RARE_USER_COUNT:
        others = daily_volumes.filter(pl.col("source") != source, peer_group=peer_group)
        volumes += [others["sent_bytes"].max(), HIGH_BYTES // MIN_EXCESS_FACTOR]
    return max((volume for volume in volumes if isinstance(volume, int)), default=None)


def _build_finding(
    rows: pl.DataFrame, traffic: Traffic, usual_bytes: int | None, is_backup: bool
) -> Finding:
    sent_bytes, received_bytes, seconds = rows.select(
        pl.sum("sent_bytes", "received_bytes"), measure_seconds()
    ).row(0)
    user_count = get_peer_summary(rows, traffic)[0]
    volume_text = f"It sent {format_bytes(sent_bytes)} and received {format_bytes(received_bytes)}."
    users_text = f"{user_count:,} of {traffic.host_count:,} active hosts contacted this peer."
    statistics = [
        Statistic("sent_bytes", sent_bytes, "bytes", volume_text),
        Statistic("peer_users", user_count, "hosts", users_text),
    ]
    severity: Severity = "high" if sent_bytes >= HIGH_BYTES else "medium"
    if usual_bytes is not None:
        text = f"Up to {format_bytes(usual_bytes)} a day is usual for this peer."
        statistics.append(Statistic("usual_daily_bytes", usual_bytes, "bytes", text))
    if is_backup:
        text = "The upload has recurred on a schedule since observation began, as a backup does."
        statistics.append(Statistic("schedule", "regular", None, text))
        severity = "low"
    summary = (
        f"{rows['source'][0]} uploaded {format_bytes(sent_bytes)} to {rows['peer'][0]} "
        f"in {format_duration(seconds)}; {describe_users(user_count)}"
    )
    subject = rows.select(PAIR).row(0)
    return Finding("exfiltration", subject, severity, summary, rows, statistics, rows["name"][0], 5)
