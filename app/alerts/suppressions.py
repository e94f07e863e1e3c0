"""Creates, previews and deletes suppression rules, and applies them to stored alerts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session, lazyload

from picket.app.alerts.rules import CONDITION_NAMES, RuleIndex, is_network_rule, is_rule_match
from picket.app.alerts.search import URGENCY_ORDER, parse_network
from picket.app.db.audit import record_audit_event
from picket.app.db.database import acquire_lock
from picket.app.db.tables import AlertRow, SuppressionRow, get_utc_now
from picket.app.errors import NotFoundError
from picket.app.schemas.alerts import AlertRead, SuppressionCreate, SuppressionPreview
from picket.app.schemas.constants import AlertStatus, EndpointSide
from picket.training.core.errors import InputError, LimitError
from picket.training.data.addresses import Network

MAX_SUPPRESSIONS = 1000
"""Excludes the rules that false marks create."""
MAX_PREVIEW_ALERTS = 50
LOCK_NAME = "suppressions"
"""Serialises marks, changes of rules, and the writes of analyses."""


def list_suppressions(session: Session) -> Sequence[SuppressionRow]:
    return session.scalars(select(SuppressionRow).order_by(SuppressionRow.id)).all()


def list_suppressed_networks(session: Session) -> dict[EndpointSide, list[Network]]:
    """Return the networks whose connections are analysed separately, for each side.

    Expired rules are included. Otherwise the connections that they hid would be regrouped into
    new, open alerts.
    """
    rules = list(filter(is_network_rule, list_suppressions(session)))
    return {
        side: [parse_network(network) for rule in rules if (network := getattr(rule, side))]
        for side in EndpointSide
    }


def preview_suppression(session: Session, request: SuppressionCreate) -> SuppressionPreview:
    """Return the open alerts that the rule would hide, and the counts of marked matches."""
    rule = _build_rule(request)
    statuses = (AlertStatus.OPEN, AlertStatus.TRUE, AlertStatus.FALSE)
    candidates = iterate_candidates(session, [rule], AlertRow.status.in_(statuses))
    matches = [alert for alert in candidates if is_rule_match(rule, alert)]
    counts = Counter(alert.status for alert in matches)
    open_alerts = [alert for alert in matches if alert.status == AlertStatus.OPEN]
    return SuppressionPreview(
        alerts=list(map(AlertRead.model_validate, open_alerts[:MAX_PREVIEW_ALERTS])),
        open_count=counts[AlertStatus.OPEN],
        true_count=counts[AlertStatus.TRUE],
        false_count=counts[AlertStatus.FALSE],
    )


def create_suppression(
    session: Session,
    request: SuppressionCreate,
    *,
    actor: str,
    max_suppressions: int = MAX_SUPPRESSIONS,
) -> SuppressionRow:
    """Suppress the matching open alerts and future ones.

    A rule with the same conditions is reused, and gets the expiry of `request`.
    """
    rule = _build_rule(request)
    acquire_lock(session, LOCK_NAME)
    conditions = {name: getattr(rule, name) for name in CONDITION_NAMES}
    if existing := session.scalar(select(SuppressionRow).filter_by(alert_id=None, **conditions)):
        rule = existing
        rule.note = request.note or rule.note
        if rule.expires_at != request.expires_at:
            rule.expires_at = request.expires_at
            _audit_rule(session, rule, "renew", actor)
    else:
        rule_count = select(func.count(SuppressionRow.id)).filter_by(alert_id=None)
        if session.scalars(rule_count).one() >= max_suppressions:
            raise LimitError(
                f"the limit of {max_suppressions} suppressions is reached; "
                "delete expired ones, or replace host suppressions with network suppressions",
                code="too_many_suppressions",
                limit=max_suppressions,
            )
        add_rule(session, rule, actor=actor)
    hide_open_alerts(session, [rule])
    return rule


def delete_suppression(session: Session, rule_id: int, *, actor: str) -> None:
    """Delete a suppression, and reopen the alerts that no other suppression matches."""
    acquire_lock(session, LOCK_NAME)
    rule = session.get(SuppressionRow, rule_id)
    if rule is None:
        raise NotFoundError(
            f"suppression {rule_id} does not exist",
            code="suppression_not_found",
            suppression_id=rule_id,
        )
    delete_rules(session, [rule], actor=actor)


def add_rule(session: Session, rule: SuppressionRow, *, actor: str) -> None:
    """Insert `rule` and record it in the audit log. Stored alerts are not changed."""
    rule.created_by = actor
    session.add(rule)
    session.flush()
    _audit_rule(session, rule, "create", actor)


def hide_open_alerts(session: Session, rules: Collection[SuppressionRow]) -> None:
    """Suppress the open alerts that match one of `rules`."""
    index = RuleIndex(rules, get_utc_now())
    hit_counts: Counter[int] = Counter()
    for alert in iterate_candidates(session, rules, AlertRow.status == AlertStatus.OPEN):
        rule = index.find_rule(alert)
        # A false mark on another alert does not override an analyst's decision to reopen this one.
        if rule and not (rule.alert_id and alert.marked_by):
            _set_rule(alert, rule)
            hit_counts[rule.id] += 1
    record_hits(session, hit_counts)


def delete_rules(session: Session, rules: Collection[SuppressionRow], *, actor: str) -> None:
    """Delete `rules`, and reopen the alerts that they hid unless another rule matches."""
    rule_ids = {rule.id for rule in rules}
    remaining_rules = (rule for rule in list_suppressions(session) if rule.id not in rule_ids)
    index = RuleIndex(remaining_rules, get_utc_now())
    hit_counts: Counter[int] = Counter()
    for alert in iterate_candidates(session, rules, AlertRow.status == AlertStatus.SUPPRESSED):
        # An alert that an earlier release suppressed has no `suppression_id`.
        if alert.suppression_id in rule_ids or (
            alert.suppression_id is None and any(is_rule_match(rule, alert) for rule in rules)
        ):
            _set_rule(alert, other_rule := index.find_rule(alert))
            if other_rule:
                hit_counts[other_rule.id] += 1
    record_hits(session, hit_counts)
    session.execute(
        update(AlertRow).where(AlertRow.suppression_id.in_(rule_ids)).values(suppression_id=None)
    )
    for rule in rules:
        session.delete(rule)
        _audit_rule(session, rule, "lift", actor)


def record_hits(session: Session, hit_counts: Counter[int]) -> None:
    """Add to each rule's `hit_count`. `hit_counts` has the newly hidden alerts by rule id."""
    for rule_id, hit_count in sorted(hit_counts.items()):
        session.execute(
            update(SuppressionRow)
            .filter_by(id=rule_id)
            .values(hit_count=SuppressionRow.hit_count + hit_count, last_hit_at=get_utc_now())
        )


def iterate_candidates(
    session: Session, rules: Collection[SuppressionRow], condition: ColumnElement[bool]
) -> Iterator[AlertRow]:
    """Yield the alerts that meet `condition` and may match one of `rules`, most urgent first."""
    query = select(AlertRow).where(condition).order_by(*URGENCY_ORDER)
    for name in ("label", "port", "sensor"):
        values = {getattr(rule, name) for rule in rules}
        if None not in values:
            query = query.where(getattr(AlertRow, name).in_(values))
    yield from session.scalars(query.options(lazyload(AlertRow.evidence)))


def _build_rule(request: SuppressionCreate) -> SuppressionRow:
    fields = request.model_dump(include={*CONDITION_NAMES, "note", "expires_at"})
    if request.host and (network := parse_network(request.host)).num_addresses > 1:
        raise InputError(
            f"host must be a single address, not {network}; pass it as network instead",
            code="host_is_network",
            value=str(network),
        )
    if address := request.host or request.network:
        fields[request.side.value] = address
    for side in EndpointSide:
        fields[side] = fields[side] and str(parse_network(fields[side]))
    return SuppressionRow(**fields)


def _set_rule(alert: AlertRow, rule: SuppressionRow | None) -> None:
    """Suppress `alert` by `rule`, or reopen it without a notification if `rule` is None."""
    alert.set_status(AlertStatus.SUPPRESSED if rule else AlertStatus.OPEN, rule)
    alert.notify_at = None


def _audit_rule(session: Session, rule: SuppressionRow, action: str, actor: str) -> None:
    # The audit log omits the user's name, because erasing a user must remove every occurrence.
    conditions = [
        "a user" if name == "user" else f"{name} {value}"
        for name in (*CONDITION_NAMES, "expires_at", "alert_id")
        if (value := getattr(rule, name)) is not None
    ]
    detail = ", ".join(conditions)
    record_audit_event(
        session, actor=actor, action=action, kind="suppression", subject=rule.id, detail=detail
    )
