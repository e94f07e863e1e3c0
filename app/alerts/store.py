"""The alert lifecycle: creation, update and withdrawal from detections, and deletion.

This module alone decides an alert's status from its detections, and when a notification is due.
`triage` and `suppressions` apply the decisions of analysts.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from sqlalchemy import delete, exists, func, insert, select, update
from sqlalchemy.orm import Session, lazyload

from picket.app.alerts.rules import RuleIndex
from picket.app.alerts.suppressions import list_suppressions, record_hits
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import (
    AlertHostRow,
    AlertMarkRow,
    AlertRow,
    EvidenceRow,
    SegmentRow,
    StreamRow,
    SuppressionRow,
    get_utc_now,
)
from picket.app.schemas.alerts import MAX_TOP_HOSTS
from picket.app.schemas.connections import LogGapCreate
from picket.app.schemas.constants import AlertKind, AlertStatus, EndpointSide
from picket.training.data.addresses import pack_address
from picket.training.data.detections import SEVERITIES, Detection, Severity

MAX_MASQUERADE_SAMPLES = 5
MASQUERADE_MERGE_WINDOW = timedelta(hours=1)
MAX_WATCHED_ALERTS = 50_000
STREAM_IDLE_TIMEOUT = timedelta(days=90)
DELETE_BATCH_SIZE = 2000
"""Limits how long a retention transaction blocks other writers."""
HEALTH_UPDATE_INTERVAL = timedelta(minutes=5)
"""How often the `last_seen` of an ongoing health alert is written."""
GAP_LABEL = "log_gap"
MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
MARKED_STATUSES = (AlertStatus.TRUE, AlertStatus.FALSE)


@dataclass(frozen=True)
class AlertOrigin:
    """What produced a set of detections. Each field is a column of their alerts."""

    kind: AlertKind
    version: int | None = None
    """The version of the model, or of the user's profile."""
    stream_id: int | None = None
    sensor: str | None = None
    model: str | None = None
    user: str | None = None


@dataclass(frozen=True)
class HealthProblem:
    """An ongoing failure of a sensor or a sink. `key` is unique for each outage."""

    key: str
    label: str
    summary: str
    since: datetime
    sensor: str | None = None


def upsert_alerts(
    session: Session,
    origin: AlertOrigin,
    detections: Iterable[Detection],
    expired_until: float | None = None,
) -> None:
    """Create, update and withdraw a stream's alerts from `detections`, in a write transaction.

    A detection updates an alert that has its key and overlaps it in time, or else creates one. An
    alert that no detection matches is withdrawn, unless an analyst has marked it.

    Args:
        detections: All detections in the window, most urgent first.
        expired_until: The sensor time up to which rows may be missing from the window. An alert
            whose `first_seen` is at or before this time is never lowered or withdrawn.
    """
    expiry = None if expired_until is None else _convert_to_datetime(expired_until)
    detections = list(detections)
    query = select(AlertRow).filter_by(stream_id=origin.stream_id)
    query = query.where(AlertRow.group_key.is_not(None)).order_by(AlertRow.id)
    if expiry:
        start_time = min((detection.first_seen for detection in detections), default=math.inf)
        query = query.where(AlertRow.last_seen >= min(expiry, _convert_to_datetime(start_time)))
    unmatched: defaultdict[str | None, list[AlertRow]] = defaultdict(list)
    for row in session.scalars(query.options(lazyload(AlertRow.evidence)).with_for_update()):
        unmatched[row.group_key].append(row)

    def is_partly_expired(alert: AlertRow) -> bool:
        return expiry is not None and alert.first_seen <= expiry

    writer = _AlertWriter(session, origin)
    for detection in detections:
        if alert := _pop_matching_alert(unmatched[detection.key], detection):
            writer.update_alert(alert, detection, is_partly_expired=is_partly_expired(alert))
        else:
            writer.create_alert(detection)
    for alerts in unmatched.values():
        for alert in alerts:
            if not (_is_marked(alert) or is_partly_expired(alert)):
                writer.withdraw_alert(alert)
    writer.flush()


def record_masquerade_alert(
    session: Session,
    user: str,
    *,
    version: int,
    score: float,
    threshold: float,
    reasons: Sequence[object],
) -> None:
    """Record one flagged block of commands, in the caller's write transaction.

    Blocks within MASQUERADE_MERGE_WINDOW of each other update one alert, until it is marked.
    `reasons` are dataclasses, and are stored as given.
    """
    now = get_utc_now()
    latest = session.scalar(
        select(AlertRow)
        .where(AlertRow.user == user, AlertRow.last_seen > now - MASQUERADE_MERGE_WINDOW)
        .order_by(AlertRow.id.desc())
        .limit(1)
        .with_for_update()
    )
    if latest and latest.status in MARKED_STATUSES:
        latest = None
    block_count = latest.count + 1 if latest else 1
    blocks = "a block" if block_count == 1 else f"{block_count} blocks"
    sample = {"at": now.isoformat(), "score": float(score), "threshold": float(threshold)}
    detection = replace(
        _build_hostless_detection(
            AlertKind.MASQUERADE,
            # The false-alarm budget allows an occasional block, but repeated ones are unlikely.
            "medium" if block_count == 1 else "high",
            f"{blocks} of commands unlike this user's",
            first_seen=latest.first_seen if latest else now,
            last_seen=now,
        ),
        count=block_count,
        reasons=msgspec.to_builtins(list(reasons)) or (latest.reasons if latest else []),
        samples=[*(latest.samples if latest else []), sample][-MAX_MASQUERADE_SAMPLES:],
    )
    writer = _AlertWriter(session, AlertOrigin(AlertKind.MASQUERADE, version, user=user))
    if latest:
        writer.update_alert(latest, detection)
    else:
        writer.create_alert(detection)
    writer.flush()


def record_gap(session: Session, sensor: str, gap: LogGapCreate) -> None:
    """Raise an alert for a part of a log that was lost. A repeated `gap.id` has no effect."""
    key = f"{GAP_LABEL} {sensor} {gap.id}"
    acquire_lock(session, key)
    if session.scalar(select(AlertRow.id).filter_by(stream_id=None, group_key=key)):
        return
    summary = f"Sensor {sensor} lost a part of {gap.log}: {gap.cause}"
    detection = _build_hostless_detection(
        GAP_LABEL, "medium", summary, first_seen=gap.since or gap.until, last_seen=gap.until
    )
    reason = {"detector": GAP_LABEL, "feature": "log", "value": gap.log, "text": gap.cause}
    writer = _AlertWriter(session, AlertOrigin(AlertKind.GAP, sensor=sensor))
    writer.create_alert(replace(detection, key=key, reasons=[reason]))
    writer.flush()


def sync_health_alerts(session: Session, problems: Iterable[HealthProblem]) -> None:
    """Create an alert for each new problem, and withdraw the unmarked alerts of resolved ones."""
    acquire_lock(session, "health alerts")
    now = get_utc_now()
    statuses = (AlertStatus.OPEN, AlertStatus.SUPPRESSED, *MARKED_STATUSES)
    query = select(AlertRow).filter_by(stream_id=None, kind=AlertKind.HEALTH)
    query = query.where(AlertRow.status.in_(statuses)).with_for_update()
    alert_by_key = {alert.group_key: alert for alert in session.scalars(query)}
    for problem in problems:
        alert = alert_by_key.pop(problem.key, None)
        if alert is None:
            detection = _build_hostless_detection(
                problem.label, "high", problem.summary, first_seen=problem.since, last_seen=now
            )
            writer = _AlertWriter(session, AlertOrigin(AlertKind.HEALTH, sensor=problem.sensor))
            writer.create_alert(replace(detection, key=problem.key))
            writer.flush()
        elif now - alert.last_seen >= HEALTH_UPDATE_INTERVAL:
            alert.last_seen = alert.updated_at = now
    for alert in alert_by_key.values():
        if not _is_marked(alert):
            _AlertWriter(session, AlertOrigin(AlertKind.HEALTH)).withdraw_alert(alert)


def delete_user_alerts(session: Session, user: str) -> None:
    """Delete the user's alerts, including pending notifications, and the user's suppressions."""
    session.execute(delete(AlertRow).where(AlertRow.user == user))
    session.execute(delete(SuppressionRow).where(SuppressionRow.user == user))


def delete_expired_alerts(
    database: Database,
    retention: timedelta,
    *,
    max_watched_alerts: int = MAX_WATCHED_ALERTS,
    batch_size: int = DELETE_BATCH_SIZE,
) -> bool:
    """Delete idle streams and old activity, and one batch each of expired and excess alerts.

    Returns:
        Whether anything was deleted, in which case more may remain.
    """
    cutoff = get_utc_now() - retention
    is_old_segment = SegmentRow.received_at < cutoff
    # While its connections are stored, the next analysis would raise a deleted alert again.
    has_overlapping_segment = exists().where(
        StreamRow.id == AlertRow.stream_id,
        SegmentRow.stream_id == StreamRow.id,
        SegmentRow.min_end_time.is_not(None),
        SegmentRow.min_end_time <= func.extract("epoch", AlertRow.last_seen) + 1,
        SegmentRow.max_end_time >= func.extract("epoch", AlertRow.first_seen),
        ~is_old_segment,
    )
    expired_ids = select(AlertRow.id).where(AlertRow.updated_at < cutoff, ~has_overlapping_segment)
    excess_ids = (
        select(AlertRow.id)
        .where(AlertRow.status == AlertStatus.WATCHING)
        .order_by(AlertRow.updated_at.desc())
        .offset(max_watched_alerts)
    )
    is_idle = StreamRow.updated_at < get_utc_now() - STREAM_IDLE_TIMEOUT
    with database.begin_read() as session:
        queries = (
            expired_ids,
            excess_ids,
            select(StreamRow.id).where(is_idle),
            select(SegmentRow.id).where(is_old_segment),
        )
        if not any(session.scalar(query.limit(1)) for query in queries):
            return False
    with database.begin_write() as session:
        session.execute(delete(StreamRow).where(is_idle))
        _delete_old_segments(session, cutoff)
        for ids in (expired_ids, excess_ids):
            session.execute(
                delete(AlertRow).where(AlertRow.id.in_(ids.limit(batch_size))),
                execution_options={"synchronize_session": False},
            )
    return True


class _AlertWriter:
    """Creates, updates and withdraws the alerts of one origin. `flush` completes the writes."""

    def __init__(self, session: Session, origin: AlertOrigin) -> None:
        self._session = session
        self._origin = origin
        self._now = get_utc_now()
        self._created: list[tuple[AlertRow, Detection]] = []
        self._rules = RuleIndex(list_suppressions(session), self._now)
        self._hit_counts: Counter[int] = Counter()

    def create_alert(self, detection: Detection) -> None:
        alert = AlertRow(**asdict(self._origin), created_at=self._now, evidence=EvidenceRow())
        self._copy_detection(alert, detection)
        self._update_status(alert, detection)
        self._created.append((alert, detection))

    def update_alert(
        self, alert: AlertRow, detection: Detection, *, is_partly_expired: bool = False
    ) -> None:
        """Update `alert` from `detection`, which is the same behaviour.

        Args:
            is_partly_expired: `detection` lacks some of the alert's connections.
        """
        if alert.digest == _hash_detection(detection):
            return
        severity_delta = SEVERITIES.index(detection.severity) - SEVERITIES.index(alert.severity)
        is_marked = _is_marked(alert)
        has_continued = _convert_to_datetime(detection.last_seen) > alert.last_seen
        if is_partly_expired and severity_delta <= 0 and not has_continued:
            return
        if is_partly_expired and severity_delta < 0:
            alert.last_seen, alert.updated_at = _convert_to_datetime(detection.last_seen), self._now
            return
        is_watched = alert.status == AlertStatus.WATCHING
        if not is_marked and is_watched != (detection.severity == "low"):
            # A `watching` alert that is raised gets a new id, so that clients that poll for higher
            # ids see it. A raised alert that falls to low is withdrawn under its own id.
            self.withdraw_alert(alert)
            self.create_alert(detection)
            return
        first_seen, count, severity = alert.first_seen, alert.count, alert.severity
        parties = _get_parties(alert)
        self._copy_detection(alert, detection)
        if is_marked and severity_delta < 0:
            # Otherwise a return to the marked severity would reopen the alert.
            alert.severity = severity
        if is_partly_expired:
            alert.first_seen, alert.count = first_seen, max(count, detection.count)
        self._store_hosts(alert, detection, merge_stored_hosts=is_partly_expired)
        have_parties_changed = _get_parties(alert) != parties
        if have_parties_changed or alert.severity != severity:
            alert.revision += 1
        # After its rule has expired, an alert stays suppressed until there is new activity.
        is_unchanged = alert.status == AlertStatus.SUPPRESSED and not (
            has_continued or have_parties_changed
        )
        if severity_delta > 0 or not (is_marked or is_unchanged):
            self._update_status(alert, detection, has_escalated=severity_delta > 0)

    def withdraw_alert(self, alert: AlertRow) -> None:
        if alert.status == AlertStatus.WATCHING:
            self._session.delete(alert)
        elif alert.status != AlertStatus.WITHDRAWN:
            self._set_status(alert, AlertStatus.WITHDRAWN)
            alert.digest, alert.updated_at = None, self._now

    def flush(self) -> None:
        self._session.add_all(alert for alert, _ in self._created)
        self._session.flush()
        record_hits(self._session, self._hit_counts)
        host_rows = [
            {"alert_id": alert.id, "side": side, "address": address, "count": count}
            for alert, detection in self._created
            for (side, address), count in _count_hosts(detection).items()
        ]
        if host_rows:
            self._session.connection().execute(insert(AlertHostRow), host_rows)

    def _update_status(
        self, alert: AlertRow, detection: Detection, *, has_escalated: bool = False
    ) -> None:
        """Derive the status from the alert's severity and the rules, and remove any mark."""
        status, rule = AlertStatus.WATCHING, None
        if detection.severity != "low":
            rule = self._rules.find_rule(alert)
            if rule is None and detection.is_suppressed:
                rule = self._rules.find_network_rule(_count_hosts(detection))
            status = AlertStatus.SUPPRESSED if rule else AlertStatus.OPEN
        rule_id = rule.id if rule else None
        if rule and rule.id != alert.suppression_id:
            self._hit_counts[rule.id] += 1
        if _is_marked(alert):
            note = f"The severity rose to {alert.severity}."
            self._session.add(AlertMarkRow(alert_id=alert.id, status=status, note=note))
        if has_escalated or (status, rule_id) != (alert.status, alert.suppression_id):
            self._set_status(alert, status, rule)

    def _set_status(
        self, alert: AlertRow, status: AlertStatus, rule: SuppressionRow | None = None
    ) -> None:
        alert.set_status(status, rule)
        alert.marked_by = None
        alert.notify_at = self._now if status == AlertStatus.OPEN else None

    def _copy_detection(self, alert: AlertRow, detection: Detection) -> None:
        alert.group_key, alert.digest = detection.key, _hash_detection(detection)
        alert.label, alert.summary = detection.label, _replace_nul(detection.summary)
        alert.severity, alert.priority = detection.severity, detection.priority
        alert.source, alert.target = detection.source, detection.target
        alert.port, alert.count = detection.port, detection.count
        alert.protocol = detection.protocol and _replace_nul(detection.protocol)
        alert.domain = detection.domain and _replace_nul(detection.domain)
        alert.first_seen = _convert_to_datetime(detection.first_seen)
        alert.last_seen = _convert_to_datetime(detection.last_seen)
        alert.model, alert.version = self._origin.model, self._origin.version
        alert.updated_at = self._now
        _set_address_bounds(alert, _count_hosts(detection))
        evidence = alert.evidence
        evidence.reasons = _convert_to_json(detection.reasons)
        evidence.samples = _convert_to_json(detection.samples)
        evidence.top_sources = _convert_to_json(detection.sources[:MAX_TOP_HOSTS])
        evidence.top_targets = _convert_to_json(detection.targets[:MAX_TOP_HOSTS])
        evidence.timeline = detection.timeline

    def _store_hosts(
        self, alert: AlertRow, detection: Detection, *, merge_stored_hosts: bool
    ) -> None:
        """Write the rows of an existing alert's hosts that differ from the stored ones."""
        query = select(AlertHostRow.side, AlertHostRow.address, AlertHostRow.count)
        stored = {
            (side, address): count
            for side, address, count in self._session.execute(query.filter_by(alert_id=alert.id))
        }
        counts = _count_hosts(detection)
        if merge_stored_hosts:
            counts |= {host: max(count, counts.get(host, 0)) for host, count in stored.items()}
            _set_address_bounds(alert, counts)
        if stored.keys() - counts.keys():
            self._session.execute(delete(AlertHostRow).filter_by(alert_id=alert.id))
            stored = {}
        inserts: list[dict[str, object]] = []
        updates: list[dict[str, object]] = []
        for (side, address), count in counts.items() - stored.items():
            row = {"alert_id": alert.id, "side": side, "address": address, "count": count}
            (updates if (side, address) in stored else inserts).append(row)
        if inserts:
            self._session.execute(insert(AlertHostRow), inserts)
        if updates:
            self._session.execute(update(AlertHostRow), updates)


def _pop_matching_alert(alerts: list[AlertRow], detection: Detection) -> AlertRow | None:
    """Remove and return the alert that `detection` continues, preferably a marked one."""
    start, end = map(_convert_to_datetime, (detection.first_seen, detection.last_seen))
    matches = [
        alert
        for alert in alerts
        if alert.first_seen <= end
        and alert.last_seen >= start
        and (alert.status != AlertStatus.WITHDRAWN or detection.severity != "low")
    ]
    if not matches:
        return None
    match = min(
        matches,
        key=lambda alert: (
            not _is_marked(alert),
            alert.status == AlertStatus.WATCHING,
            alert.status == AlertStatus.WITHDRAWN,
        ),
    )
    alerts.remove(match)
    return match


def _is_marked(alert: AlertRow) -> bool:
    return alert.marked_by is not None


def _get_parties(alert: AlertRow) -> tuple[object, ...]:
    return alert.source, alert.target, alert.port, alert.protocol, alert.domain


def _count_hosts(detection: Detection) -> dict[tuple[str, bytes], int]:
    """Return the connection count for each side and packed address."""
    return {
        (side, address): host.count
        for side, hosts in zip(EndpointSide, (detection.sources, detection.targets), strict=True)
        for host in hosts
        if (address := pack_address(host.address))
    }


def _set_address_bounds(alert: AlertRow, hosts: Iterable[tuple[str, bytes]]) -> None:
    sources = [address for side, address in hosts if side == EndpointSide.SOURCE]
    targets = [address for side, address in hosts if side == EndpointSide.TARGET]
    alert.source_low, alert.source_high = min(sources, default=None), max(sources, default=None)
    alert.target_low, alert.target_high = min(targets, default=None), max(targets, default=None)


def _build_hostless_detection(
    label: str, severity: Severity, summary: str, *, first_seen: datetime, last_seen: datetime
) -> Detection:
    return Detection(
        key=label,
        label=label,
        severity=severity,
        priority=0,
        source=None,
        target=None,
        port=None,
        domain=None,
        count=1,
        first_seen=first_seen.timestamp(),
        last_seen=last_seen.timestamp(),
        summary=summary,
        reasons=[],
        samples=[],
        sources=[],
        targets=[],
        timeline=[],
        is_suppressed=False,
    )


def _delete_old_segments(session: Session, cutoff: datetime) -> None:
    """Delete the segments received before `cutoff`, and record that their rows have expired."""
    is_old = SegmentRow.received_at < cutoff
    end_times = select(SegmentRow.stream_id, func.max(SegmentRow.max_end_time)).where(is_old)
    for stream_id, end_time in session.execute(end_times.group_by(SegmentRow.stream_id)).all():
        stream = session.get_one(StreamRow, stream_id, with_for_update=True)
        # A concurrent analysis has read the deleted segments. The new count makes it restart.
        stream.analysis_count += 1
        if end_time is not None:
            stream.expired_until = max(end_time, stream.expired_until or end_time)
    session.execute(delete(SegmentRow).where(is_old))


def _hash_detection(detection: Detection) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(detection), digest_size=16).digest()


def _convert_to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(max(timestamp, 0), MAX_TIMESTAMP), UTC)


def _convert_to_json(values: Sequence[object]) -> list[dict[str, Any]]:
    """Convert dataclasses to dicts, and infinities, which PostgreSQL's JSON rejects, to None."""
    return msgspec.json.decode(msgspec.json.encode(values), type=list[dict[str, Any]])


def _replace_nul(text: str) -> str:
    """Replace NUL, which a DNS name can contain but PostgreSQL's text type cannot."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")
