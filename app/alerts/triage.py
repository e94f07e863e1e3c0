"""Marks alerts as true or false. A false mark creates a rule that suppresses its recurrences."""

from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network

from sqlalchemy import select
from sqlalchemy.orm import Session

from picket.app.alerts import suppressions
from picket.app.alerts.rules import is_rule_match
from picket.app.alerts.search import get_alert
from picket.app.db.audit import record_audit_event
from picket.app.db.database import acquire_lock
from picket.app.db.tables import AlertMarkRow, AlertRow, SuppressionRow, get_utc_now
from picket.app.errors import ConflictError
from picket.app.schemas.constants import AlertKind, AlertStatus, Severity, TriageStatus
from picket.training.data.addresses import format_address


def mark_alerts(
    session: Session,
    revision_by_id: Mapping[int, int | None],
    status: TriageStatus,
    *,
    note: str | None = None,
    actor: str,
) -> list[AlertRow]:
    """Set the status and optionally the note of each alert, and update the marks' rules.

    Args:
        revision_by_id: The revision that the caller read of each alert, or None for no check.

    Raises:
        ConflictError: An alert's revision differs. No alert is changed.
    """
    acquire_lock(session, suppressions.LOCK_NAME)
    query = select(AlertRow).where(AlertRow.id.in_(revision_by_id)).with_for_update()
    alert_by_id = {alert.id: alert for alert in session.scalars(query)}
    alerts = [alert_by_id.get(id) or get_alert(session, id) for id in revision_by_id]
    for alert in alerts:
        _check_revision(alert, revision_by_id[alert.id])
    for alert in alerts:
        alert.set_status(status)
        alert.marked_by, alert.updated_at = actor, get_utc_now()
        if note is not None:
            alert.evidence.note = note
        session.add(AlertMarkRow(alert_id=alert.id, actor=actor, status=status, note=note or ""))
        record_audit_event(
            session, actor=actor, action="mark", kind="alert", subject=alert.id, detail=status
        )
    if status == TriageStatus.FALSE:
        _create_mark_rules(session, alerts, actor)
    else:
        _delete_mark_rules(session, alerts, status, actor)
    return alerts


def list_marks(session: Session, alert_id: int) -> Sequence[AlertMarkRow]:
    """Return the history of an alert's marks, oldest first."""
    query = select(AlertMarkRow).filter_by(alert_id=get_alert(session, alert_id).id)
    return session.scalars(query.order_by(AlertMarkRow.id)).all()


def _check_revision(alert: AlertRow, expected_revision: int | None) -> None:
    if expected_revision not in (None, alert.revision):
        raise ConflictError(
            f"alert {alert.id} changed after revision {expected_revision} was read: it is now "
            f"revision {alert.revision}, with status {alert.status} and severity {alert.severity}",
            code="alert_changed",
            alert_id=alert.id,
            revision=alert.revision,
        )


def _create_mark_rules(session: Session, alerts: Sequence[AlertRow], actor: str) -> None:
    """Give each false alert a rule, unless the rule would match an alert that is marked true."""
    rule_by_alert_id = {rule.alert_id: rule for rule in _list_mark_rules(session)}
    new_rules = [(alert, rule) for alert in alerts if (rule := _build_mark_rule(alert))]
    is_true = AlertRow.status == AlertStatus.TRUE
    rules = [rule for _, rule in new_rules]
    true_alerts = list(suppressions.iterate_candidates(session, rules, is_true))
    active_rules = []
    for alert, rule in new_rules:
        if any(is_rule_match(rule, true_alert) for true_alert in true_alerts):
            continue
        existing_rule = rule_by_alert_id.get(alert.id)
        if existing_rule and is_rule_match(existing_rule, alert):
            rule = existing_rule
        else:
            suppressions.add_rule(session, rule, actor=actor)
        alert.suppression_id = rule.id
        active_rules.append(rule)
    suppressions.hide_open_alerts(session, active_rules)


def _delete_mark_rules(
    session: Session, alerts: Sequence[AlertRow], status: TriageStatus, actor: str
) -> None:
    """Delete the rules of `alerts`, and any other mark's rule that matches a true one of them."""
    alert_ids = {alert.id for alert in alerts}
    true_alerts = alerts if status == TriageStatus.TRUE else []
    rules = [
        rule
        for rule in _list_mark_rules(session)
        if rule.alert_id in alert_ids or any(is_rule_match(rule, alert) for alert in true_alerts)
    ]
    suppressions.delete_rules(session, rules, actor=actor)


def _list_mark_rules(session: Session) -> Sequence[SuppressionRow]:
    return session.scalars(select(SuppressionRow).where(SuppressionRow.alert_id.is_not(None))).all()


def _build_mark_rule(alert: AlertRow) -> SuppressionRow | None:
    """Return a rule for the alert's behaviour and parties, or None if it does not identify them."""
    source = _compute_covering_network(alert.source_low, alert.source_high)
    target = _compute_covering_network(alert.target_low, alert.target_high)
    is_identified = source and (target or alert.domain)
    if alert.kind != AlertKind.CONNECTION or alert.severity == Severity.LOW or not is_identified:
        return None
    return SuppressionRow(
        alert_id=alert.id,
        label=alert.label,
        source=source,
        # The addresses of a named peer change.
        target=None if alert.domain else target,
        domain=alert.domain,
        port=alert.port,
        protocol=alert.protocol,
        sensor=alert.sensor,
        max_severity=alert.severity,
        note=alert.note,
    )


def _compute_covering_network(low: bytes | None, high: bytes | None) -> str | None:
    """Return the smallest network with both packed addresses, or None if IP versions differ."""
    if not (low and high):
        return None
    first, last = ip_address(format_address(low)), ip_address(format_address(high))
    if first.version != last.version:
        return None
    prefix_length = first.max_prefixlen - (int(first) ^ int(last)).bit_length()
    return str(ip_network((first, prefix_length), strict=False))
