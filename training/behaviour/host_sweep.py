"""Detects host sweeps, fast or slow: one source that looks for one service on many hosts.

The statistic is the number of distinct targets that fail to answer. Targets that have a name, or
that serve the port to any client, are not counted, so an outage does not look like a sweep.
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import Finding, add_episodes, keep_groups
from picket.training.behaviour.probes import MAX_GAP_SECONDS, build_scan_findings, is_probe
from picket.training.behaviour.traffic import MINUTE, Traffic

SWEEP = ("source", "port", "protocol", "direction")
SERVICE = ("target", "port", "protocol")
# The outbound limits are higher, because ordinary clients fail to reach some Internet hosts.
MIN_TARGET_COUNT, MIN_OUTBOUND_TARGET_COUNT = 20, 50
MIN_MISS_FRACTION, MIN_OUTBOUND_MISS_FRACTION = 0.2, 0.5
BURST_SECONDS = 10 * MINUTE
MAX_PROBES_PER_TARGET = 6
"""A monitoring system returns to the same hosts again and again; a sweep moves on."""


def detect_host_sweeps(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield a finding for each internal sweeper, and a daily summary for each swept port."""
    if_outbound = pl.when(pl.first("direction") == "outbound")
    min_count = if_outbound.then(MIN_OUTBOUND_TARGET_COUNT).otherwise(MIN_TARGET_COUNT)
    min_fraction = if_outbound.then(MIN_OUTBOUND_MISS_FRACTION).otherwise(MIN_MISS_FRACTION)
    missed_targets = pl.col("target").filter("is_miss")
    has_many_misses = missed_targets.n_unique() >= min_count
    rows = connections.with_columns(is_miss=(is_probe() & pl.col("name").is_null()))
    rows = keep_groups(rows, SWEEP, has_many_misses)
    served = connections.select(SERVICE).filter(connections["received_bytes"] > 0).unique()
    rows = rows.join(
        served.with_columns(is_served=True), SERVICE, "left", maintain_order="left"
    ).with_columns(
        is_miss=pl.col("is_miss") & pl.col("is_served").is_null(),
        burst=pl.col("time") // BURST_SECONDS,
    )
    miss_fraction = missed_targets.n_unique() / pl.n_unique("target")
    moves_on = missed_targets.unique_counts().median() <= MAX_PROBES_PER_TARGET
    episodes = add_episodes(rows, SWEEP, MAX_GAP_SECONDS)
    episodes = keep_groups(episodes, [*SWEEP, "episode"], moves_on)
    is_sweep = has_many_misses & (miss_fraction >= min_fraction)
    # A slow sweep dominates its episode. A fast one dominates a few minutes of a busy host.
    slow = keep_groups(episodes, [*SWEEP, "episode"], is_sweep)
    fast = keep_groups(episodes, [*SWEEP, "burst"], is_sweep)
    sweeps = _keep_swept_rows(pl.concat([slow, fast]).unique("row").sort("row"))
    return build_scan_findings("host_sweep", sweeps, ["port", "protocol"], traffic)


def _keep_swept_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Leave out the source's ordinary use of the port, but keep the hosts that the sweep found."""
    miss_time = pl.when("is_miss").then("time")
    is_during_sweep = pl.col("time").is_between(
        miss_time.min().over(*SWEEP, "episode"), miss_time.max().over(*SWEEP, "episode")
    )
    is_brief = pl.len().over(*SWEEP, "target") <= MAX_PROBES_PER_TARGET
    is_hit = is_during_sweep & is_brief & (pl.col("direction") != "outbound")
    return rows.filter(pl.col("is_miss") | is_hit | (is_probe() & is_brief))
