"""Runs every detector on a sensor's activity and returns the ranked detections."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl

from picket.training.behaviour.anomaly import detect_anomalies
from picket.training.behaviour.beacon import detect_beacons
from picket.training.behaviour.brute_force import detect_brute_force
from picket.training.behaviour.dns_tunnel import detect_dns_tunnels
from picket.training.behaviour.exfiltration import detect_uploads
from picket.training.behaviour.findings import Finding
from picket.training.behaviour.flood import detect_floods
from picket.training.behaviour.host_sweep import detect_host_sweeps
from picket.training.behaviour.long_connection import detect_long_connections
from picket.training.behaviour.port_scan import detect_port_scans
from picket.training.behaviour.sides import match_networks
from picket.training.behaviour.traffic import HISTORY_SCHEMA, Traffic, build_traffic
from picket.training.data.activity import Activity
from picket.training.data.addresses import Network
from picket.training.data.detections import SEVERITIES, Detection, HostCount

type BehaviourDetector = Callable[[pl.DataFrame, Traffic], Iterable[Finding]]
"""Takes the connections that no earlier detector has explained, and their context."""

DETECTORS: tuple[BehaviourDetector, ...] = (
    detect_floods,
    detect_port_scans,
    detect_host_sweeps,
    detect_brute_force,
    detect_dns_tunnels,
    detect_uploads,
    detect_beacons,
    detect_long_connections,
    detect_anomalies,
)
"""A connection belongs to the first detector that explains it, so no two alerts share one."""

SAMPLE_COUNT = 6
TIMELINE_INTERVAL_COUNT = 48
MAX_LISTED_HOSTS = 70_000
SAMPLE_FIELD_BY_COLUMN = {
    "uid": "uid",
    "source": "source",
    "source_port": "source_port",
    "target": "target",
    "port": "target_port",
    "protocol": "proto",
    "service": "service",
    "state": "conn_state",
    "duration": "duration",
    "sent_bytes": "orig_bytes",
    "received_bytes": "resp_bytes",
    "sent_packets": "orig_pkts",
    "received_packets": "resp_pkts",
    "name": "name",
}


@dataclass(frozen=True, slots=True)
class SiteOptions:
    """What the user has said about the monitored network.

    Attributes:
        internal_networks: If empty, the internal addresses are taken from the log.
        suppressed_sources, suppressed_targets: Connections of these networks are analysed apart,
            so that a suppressed alert never contains other hosts' connections.
    """

    internal_networks: Sequence[Network] = ()
    suppressed_sources: Sequence[Network] = ()
    suppressed_targets: Sequence[Network] = ()


@dataclass(frozen=True, slots=True)
class Analysis:
    """The detections, most urgent first, and the traffic that they were found in."""

    detections: list[Detection]
    traffic: Traffic
    attack_rows: pl.DataFrame
    """The connections in medium and high detections, with the columns of `traffic.connections`."""


def analyse_activity(
    activity: Activity,
    history: pl.DataFrame | None = None,
    options: SiteOptions | None = None,
    detectors: Sequence[BehaviourDetector] = DETECTORS,
) -> Analysis:
    """Run `detectors` on `activity`. The result does not depend on the order of its rows.

    Args:
        history: Earlier contacts that count as ordinary, from `extend_history`.
    """
    options = options or SiteOptions()
    history = HISTORY_SCHEMA.to_frame() if history is None else history
    traffic = build_traffic(activity, history, options.internal_networks)
    del activity  # This frees its memory, unless the caller has a reference.
    unexplained = connections = _mark_suppressed(traffic.connections, options)
    is_unexplained = np.ones(len(connections), np.bool_)
    detections = []
    attack_indices = [pl.Series(dtype=pl.UInt32)]
    for detect in detectors:
        findings = list(detect(unexplained, traffic))
        detections += [_build_detection(finding, options) for finding in findings]
        # A tunnel's rows are DNS queries, which have no connection index.
        if findings := [finding for finding in findings if "row" in finding.rows]:
            explained = pl.concat(finding.rows["row"] for finding in findings)
            is_unexplained[explained.to_numpy()] = False
            del unexplained  # Free the previous copy before making the next.
            unexplained = connections.filter(is_unexplained)
            attack_indices += [found.rows["row"] for found in findings if found.severity != "low"]
    attack_rows = traffic.connections[pl.concat(attack_indices)]
    return Analysis(rank_detections(detections), traffic, attack_rows)


def rank_detections(detections: Iterable[Detection]) -> list[Detection]:
    """Return `detections` sorted by severity, then priority, then size."""
    return sorted(
        detections,
        key=lambda detection: (
            -SEVERITIES.index(detection.severity),
            -detection.priority,
            -detection.count,
            detection.first_seen,
            detection.key,
        ),
    )


def _mark_suppressed(rows: pl.DataFrame, options: SiteOptions) -> pl.DataFrame:
    is_suppressed = pl.lit(False)
    for side, networks in (
        ("source", options.suppressed_sources),
        ("target", options.suppressed_targets),
    ):
        if networks:
            is_suppressed |= pl.col(side).is_in(match_networks(rows[side], networks).implode())
    return rows.with_columns(is_suppressed=is_suppressed.fill_null(False))


def _build_detection(finding: Finding, options: SiteOptions) -> Detection:
    rows = finding.rows
    times = rows["time"].to_numpy()
    end_times = times + (rows["duration"].fill_null(0).to_numpy() if "duration" in rows else 0)
    first_seen, last_seen = float(times[0]), float(end_times.max())
    timeline, _ = np.histogram(times, TIMELINE_INTERVAL_COUNT, (first_seen, last_seen + 1e-3))
    sources, targets = _count_hosts(rows["source"]), _count_hosts(rows["target"])
    has_one_port = rows["port"].n_unique() == 1
    has_one_protocol = "protocol" in rows and rows["protocol"].n_unique() == 1
    is_icmp = "protocol" in rows and rows["protocol"][0] == "icmp"
    reasons = [
        {
            "detector": finding.label,
            "feature": statistic.name,
            "value": statistic.value,
            "unit": statistic.unit,
            "text": statistic.text,
        }
        for statistic in finding.statistics
    ]
    return Detection(
        key=json.dumps([finding.label, *finding.subject], separators=(",", ":")),
        label=finding.label,
        severity=finding.severity,
        priority=finding.priority,
        source=sources[0].address if len(sources) == 1 else None,
        target=targets[0].address if len(targets) == 1 else None,
        port=rows["port"][0] if has_one_port and not is_icmp else None,
        domain=finding.domain,
        count=len(rows),
        first_seen=first_seen,
        last_seen=last_seen,
        summary=finding.summary,
        reasons=reasons + _get_model_reasons(rows),
        samples=_select_samples(rows),
        sources=sources,
        targets=targets,
        timeline=timeline.tolist(),
        is_suppressed=_mark_suppressed(rows, options)["is_suppressed"].all(),
        protocol=rows["protocol"][0] if has_one_protocol else None,
    )


def _count_hosts(addresses: pl.Series) -> list[HostCount]:
    counts = addresses.drop_nulls().value_counts()
    counts = counts.sort("count", addresses.name, descending=[True, False]).head(MAX_LISTED_HOSTS)
    return [HostCount(*row) for row in counts.iter_rows()]


def _get_model_reasons(rows: pl.DataFrame) -> list[dict[str, Any]]:
    """Return the model's reasons for the most suspicious of `rows` that it explained."""
    if "explanation" not in rows or rows["explanation"].null_count() == len(rows):
        return []
    top_row = rows.drop_nulls("explanation").sort("suspicion", maintain_order=True)
    reasons: list[dict[str, Any]] = json.loads(top_row["explanation"][-1])["reasons"]
    return reasons


def _select_samples(rows: pl.DataFrame) -> list[dict[str, Any]]:
    """Return rows spread evenly from the first to the last, under the names of Zeek's columns."""
    if "explanation" in rows:
        # A table's rows are not connections: their records are kept with the explanation.
        explanations = rows["explanation"].drop_nulls().head(SAMPLE_COUNT)
        if records := list(filter(None, (json.loads(text).get("record") for text in explanations))):
            return records
    indices = np.unique(np.linspace(0, len(rows) - 1, SAMPLE_COUNT).round().astype(np.intp))
    return [
        {"time": datetime.fromtimestamp(row["time"], UTC).isoformat(timespec="microseconds")}
        | {field: row[column] for column, field in SAMPLE_FIELD_BY_COLUMN.items() if column in row}
        for row in rows[indices].iter_rows(named=True)
    ]
