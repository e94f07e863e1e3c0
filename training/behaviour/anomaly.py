"""Raises alerts from a model's verdicts, for connections that no behaviour detector explains.

At a false-alarm budget of 1%, a model flags many ordinary connections. Each flagged connection has
an `evidence` value, and the statistic is their sum for one subject in an episode, less an allowance
for the subject's unflagged connections.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from picket.training.behaviour.findings import (
    Finding,
    Statistic,
    add_episodes,
    describe_hosts,
    describe_service,
    format_count,
    format_duration,
    get_time_span,
    join_adjacent,
)
from picket.training.behaviour.traffic import HOUR, MINUTE, Traffic
from picket.training.data.detections import Severity

ALERT_EVIDENCE = 60.0
"""The evidence that raises an alert. A barely flagged connection gives 1, a certain attack 60."""
ALLOWANCE_PER_UNFLAGGED_CONNECTION = 0.25
MAX_REPEAT_EVIDENCE = 30.0
"""The limit for one source, target and port: a client that retries a server is one anomaly."""
MIN_UNLIMITED_RATE = 10
"""Connections a second from which repeats count in full."""
HIGH_CONNECTION_COUNT = 100
MIN_ATTACK_ROWS_PER_MINUTE = 20
MAX_GAP_SECONDS = HOUR
MAX_LOW_FINDINGS = 200
MIN_SHARED_SERVICE_CLIENTS = 10
GROUP_KEYS = (("source", "port"), ("source", "target"), ("target", "port"))
"""Tried in turn: one source on one service, one source on one host, many sources on one service."""


def detect_anomalies(connections: pl.DataFrame, traffic: Traffic) -> Iterator[Finding]:
    """Yield the groups that reach ALERT_EVIDENCE, and then the strongest of the other groups."""
    remaining = connections.drop_nulls("verdict")
    if remaining.is_empty():
        return
    remaining = _drop_side_effects(remaining, traffic.connections.join(connections, "row", "anti"))
    unflagged = connections.filter(pl.col("verdict").is_null())
    is_alert = pl.col("total_evidence") >= ALERT_EVIDENCE
    groupings = []
    for key in GROUP_KEYS:
        rows = _sum_evidence(remaining, unflagged, key)
        groupings.append(rows)
        alerts = rows.filter(is_alert)
        yield from (_build_finding(key, group) for group in alerts.partition_by("group"))
        remaining = _drop_side_effects(rows.remove(is_alert), alerts)
    rows = groupings[0].join(remaining, "row", "semi", maintain_order="left")
    strongest = rows.group_by("group").agg(pl.first("total_evidence"))
    strongest = strongest.sort("total_evidence", "group", descending=True).head(MAX_LOW_FINDINGS)
    rows = rows.join(strongest, "group", "semi", maintain_order="left")
    yield from (_build_finding(GROUP_KEYS[0], group) for group in rows.partition_by("group"))


def _drop_side_effects(flagged: pl.DataFrame, attacks: pl.DataFrame) -> pl.DataFrame:
    """Drop the connections that are flagged only because `attacks` fill their feature windows.

    Those are an attacker's other connections, and answered ones that share its target or port.
    """
    minute = (pl.col("time") // MINUTE).cast(pl.Int64).alias("minute")
    flagged = flagged.with_columns(minute)
    is_independent = pl.col("is_failed") | _is_certain()
    for side in ("source", "target", "port"):
        counts = attacks.group_by(side, minute).len()
        busy = counts.filter(pl.col("len") >= MIN_ATTACK_ROWS_PER_MINUTE)
        affected = join_adjacent(flagged, busy, [side, "minute"])
        if side != "source":
            affected = affected.remove(is_independent)
        flagged = flagged.join(affected, "row", "anti", maintain_order="left")
    return flagged


def _is_certain() -> pl.Expr:
    return (pl.col("verdict") != "anomaly") & (pl.col("evidence") >= ALERT_EVIDENCE)


def _is_fast() -> pl.Expr:
    return pl.len() >= MIN_UNLIMITED_RATE * pl.max_horizontal(pl.max("time") - pl.min("time"), 1)


def _is_shared_service() -> pl.Expr:
    """Match a new internal service that many hosts use. An alert would prevent learning it."""
    is_answered = (pl.col("direction") == "internal") & ~pl.col("is_failed")
    is_shared = pl.n_unique("source") >= MIN_SHARED_SERVICE_CLIENTS
    is_gradual = (pl.max("time") - pl.min("time") >= HOUR) & ~_is_fast()
    return (is_answered & (pl.col("verdict") == "anomaly")).all() & is_shared & is_gradual


def _sum_evidence(
    flagged: pl.DataFrame, unflagged: pl.DataFrame, key: Sequence[str]
) -> pl.DataFrame:
    """Add a `group` index for each episode of `key`, and the group's `total_evidence`.

    `key[0]` is the column of the host whose unflagged connections are the allowance.
    """
    key = [*key, "verdict", "is_suppressed"]
    host = key[0]
    rows = add_episodes(flagged.drop("total_evidence", strict=False), key, MAX_GAP_SECONDS)
    rows = rows.with_columns(group=pl.first("row").over(*key, "episode"))
    evidence = pl.col("evidence").cast(pl.Float64)
    limit = pl.max_horizontal(MAX_REPEAT_EVIDENCE, evidence.max())
    pairs = rows.group_by("group", "source", "target", "port").agg(
        evidence=pl.when(_is_fast()).then(evidence.sum()).otherwise(evidence.sum().clip(0, limit))
    )
    hourly_counts = unflagged.group_by(host, hour=pl.col("time") // HOUR).len()
    allowances = (
        rows.select("group", host, hour=pl.col("time") // HOUR)
        .unique()
        .join(hourly_counts, [host, "hour"], "left", nulls_equal=True)
        .group_by("group")
        .agg(allowance=ALLOWANCE_PER_UNFLAGGED_CONNECTION * pl.sum("len"))
    )
    totals = pairs.group_by("group").agg(total=pl.sum("evidence")).join(allowances, "group")
    total = pl.max_horizontal(pl.col("total") - pl.col("allowance"), evidence.max().over("group"))
    rows = rows.join(totals, "group", maintain_order="left")
    return rows.with_columns(total_evidence=total.round(3)).drop("total", "allowance")


def _build_finding(key: Sequence[str], rows: pl.DataFrame) -> Finding:
    label, evidence = rows.select("verdict", "total_evidence").row(0)
    severity: Severity = "low"
    # Slow, unanswered probes from the Internet are constant, whatever a model makes of them.
    is_probing = ((pl.col("direction") == "inbound") & pl.col("is_failed")).all() & ~_is_fast()
    if evidence >= ALERT_EVIDENCE and not rows.select(is_probing | _is_shared_service()).item():
        is_certain = rows.select(_is_certain().any()).item()
        severity = "high" if is_certain or len(rows) >= HIGH_CONNECTION_COUNT else "medium"
    summary = f"The model flagged {format_count(len(rows), 'connection')} as {label}"
    if rows["source"][0] is not None:
        summary += (
            f": from {describe_hosts(rows, 'source')} to {describe_hosts(rows, 'target')} "
            f"on {describe_service(rows)}"
        )
    if seconds := get_time_span(rows):
        summary += f" in {format_duration(seconds)}"
    text = (
        f"The flagged connections give {evidence:,.0f} points; {ALERT_EVIDENCE:.0f} raise an alert."
    )
    subject = (*key, *rows.select(*key, "is_suppressed").row(0))
    statistics = [Statistic("evidence", round(evidence, 1), "points", text)]
    return Finding(label, subject, severity, summary, rows, statistics, priority=1)
