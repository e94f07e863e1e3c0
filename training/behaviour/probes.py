"""What port scans and host sweeps have in common: probes, and the findings made of them."""

from collections.abc import Iterator, Sequence

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    describe_hosts,
    describe_service,
    format_duration,
    get_time_span,
    is_established,
    split_episodes,
    split_inbound_days,
)
from picket.training.behaviour.traffic import DAY, Traffic
from picket.training.data.detections import Severity

MAX_GAP_SECONDS = DAY
TRACEROUTE_PORTS = (33434, 33534)


def is_probe() -> pl.Expr:
    """Return a condition: the connection failed, or was closed with no payload in either direction.

    Protocols with dynamic data ports (FTP, RPC, RTP) exchange payload, so they do not match. Nor
    do traceroutes, or a server's late replies, which a sensor logs as new connections.
    """
    port, is_udp = pl.col("port"), pl.col("protocol") == "udp"
    is_empty = (pl.col("sent_bytes") == 0) & (pl.col("received_bytes") == 0)
    is_syn = (pl.col("protocol") == "tcp") & pl.col("state").is_in(["S0", "REJ"])
    is_reply = (pl.col("source_port") < 1024) & (port >= 1024) & ~is_syn
    is_traceroute = is_udp & port.is_between(*TRACEROUTE_PORTS)
    is_stream = pl.col("sent_packets") > 20
    is_backscatter = pl.col("state").is_in(["SHR", "RSTRH"])
    return (pl.col("is_failed") | is_empty) & ~(
        is_reply | is_traceroute | is_stream | is_backscatter
    )


def build_scan_findings(
    label: str, probes: pl.DataFrame, inbound_key: Sequence[str], traffic: Traffic
) -> Iterator[Finding]:
    """Yield a finding for each internal scanner, and a daily summary for each `inbound_key`."""
    is_inbound = pl.col("direction") == "inbound"
    for rows in split_episodes(probes.remove(is_inbound), ["source"], MAX_GAP_SECONDS):
        is_routine = is_established(rows, traffic)
        finding = _build_finding(label, (rows["source"][0],), "low" if is_routine else "high", rows)
        finding.priority = 5
        if is_routine:
            text = "The history shows this host probing the same services."
            finding.statistics.append(Statistic("history", "known", None, text))
        yield finding
    for subject, severity, rows in split_inbound_days(probes.filter(is_inbound), inbound_key):
        yield _build_finding(label, subject, severity, rows)


def _build_finding(
    label: str, subject: tuple[object, ...], severity: Severity, rows: pl.DataFrame
) -> Finding:
    port_count, target_count, failed_fraction = rows.select(
        pl.n_unique("port", "target"), pl.mean("is_failed")
    ).row(0)
    failed_text = f"{failed_fraction:.0%} of the {len(rows):,} probes were unanswered or rejected."
    statistics = [
        Statistic("ports", port_count, "ports", f"Distinct ports probed: {port_count:,}."),
        Statistic("targets", target_count, "hosts", f"Distinct hosts probed: {target_count:,}."),
        Statistic("failed_fraction", round(failed_fraction, 2), None, failed_text),
    ]
    summary = (
        f"{describe_hosts(rows, 'source')} {'scanned' if label == 'port_scan' else 'swept'} "
        f"{describe_hosts(rows, 'target')} on {describe_service(rows)} "
        f"in {format_duration(get_time_span(rows))}"
    )
    return Finding(label, subject, severity, summary, rows, statistics)
