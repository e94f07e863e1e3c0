"""Detects port scans, fast or slow.

The statistic is the number of distinct ports that one source probes on one target in an episode,
which ends after a day without a probe.
"""

from collections.abc import Iterator

import polars as pl

from picket.training.behaviour.findings import Finding, add_episodes, keep_groups
from picket.training.behaviour.probes import MAX_GAP_SECONDS, build_scan_findings, is_probe
from picket.training.behaviour.traffic import Traffic

PAIR = ("source", "target")
MIN_PORT_COUNT = 15
MIN_DYNAMIC_PORT_COUNT = 100
"""Applies if all ports are dynamic ones, since failed FTP, RPC and media transfers use those."""
FIRST_DYNAMIC_PORT = 10_000
MAX_PROBES_PER_PORT = 20
"""Beyond this, the source is retrying a service and its connections are not part of the scan."""
MAX_OPEN_PORT_PROBE_COUNT = 10


def detect_port_scans(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield a finding for each internal scanner, and a daily summary for each scanned host."""
    port_count = pl.n_unique("port")
    probes = connections.filter(is_probe(), pl.col("protocol") != "icmp")
    probes = keep_groups(probes, PAIR, port_count >= MIN_PORT_COUNT)
    probes = add_episodes(probes, PAIR, MAX_GAP_SECONDS)
    # A monitor connects to the same open ports on every cycle, and sends no payload.
    service = [*PAIR, "port", "episode"]
    probes = keep_groups(probes, service, (~pl.col("is_failed")).sum() <= MAX_OPEN_PORT_PROBE_COUNT)
    has_service_ports = (pl.col("port").unique() < FIRST_DYNAMIC_PORT).sum() >= MIN_PORT_COUNT / 3
    scans = keep_groups(
        probes,
        [*PAIR, "episode"],
        (port_count >= MIN_DYNAMIC_PORT_COUNT)
        | ((port_count >= MIN_PORT_COUNT) & has_service_ports),
    )
    repeat_count = pl.len().over(*PAIR, "port")
    scans = scans.with_columns(repeat_count=repeat_count).filter(
        pl.col("repeat_count") <= MAX_PROBES_PER_PORT * pl.median("repeat_count").over(PAIR)
    )
    # A source that scans several hosts is summarised once, not once for each host.
    scanned_host = pl.when(pl.n_unique("target").over("source") == 1).then("target")
    scans = scans.with_columns(scanned_host=scanned_host)
    return build_scan_findings("port_scan", scans, ["scanned_host"], traffic)
