"""Queries that filter, count and paginate alerts."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from ipaddress import ip_network
from typing import Any

from sqlalchemy import ColumnElement, SQLColumnExpression, case, func, or_, select, tuple_
from sqlalchemy.orm import Session

from picket.app.db.tables import AlertHostRow, AlertRow, StreamRow
from picket.app.errors import NotFoundError
from picket.app.schemas.access import is_user_match
from picket.app.schemas.alerts import AlertFilter, AlertPage, AlertQuery, AlertRead
from picket.app.schemas.constants import AlertOrder, EndpointSide, Severity
from picket.training.core.errors import InputError
from picket.training.data.addresses import Network, get_network_bounds

SEVERITY_RANK = case(
    {level.value: rank for rank, level in enumerate(Severity)}, value=AlertRow.severity
)
URGENCY_ORDER: tuple[SQLColumnExpression[Any], ...] = (
    -SEVERITY_RANK,
    -AlertRow.priority,
    -AlertRow.count,
    AlertRow.first_seen,
    AlertRow.id,
)
"""Ascending sort keys that give the order of `rank_detections`."""


def get_alert(session: Session, alert_id: int) -> AlertRow:
    """Return the alert with this id, or raise NotFoundError."""
    row = session.get(AlertRow, alert_id)
    if row is None:
        raise NotFoundError(
            f"alert {alert_id} does not exist", code="alert_not_found", alert_id=alert_id
        )
    return row


def list_alerts(session: Session, query: AlertQuery) -> AlertPage:
    """Return one page of matching alerts, with their total count and the next page's cursor."""
    alerts = fetch_alerts(
        session, query, before=query.before, limit=query.limit + 1, order=query.order
    )
    page = alerts[: query.limit]
    return AlertPage(
        alerts=page,
        total=sum(count_alerts_by_severity(session, query).values()),
        next=page[-1].id if len(alerts) > len(page) else None,
    )


def fetch_alerts(
    session: Session,
    filters: AlertFilter,
    *,
    before: int | None,
    limit: int,
    order: AlertOrder = AlertOrder.NEWEST,
) -> list[AlertRead]:
    """Return at most `limit` matching alerts that follow the alert with id `before` in `order`.

    Unlike an offset, the cursor is unaffected by alerts that are created between pages.
    """
    ids = select(AlertRow.id).where(*_build_conditions(session, filters))
    if before is not None and order == AlertOrder.NEWEST:
        ids = ids.where(AlertRow.id < before)
    elif before is not None:
        cursor = select(*URGENCY_ORDER).where(AlertRow.id == get_alert(session, before).id)
        ids = ids.where(tuple_(*URGENCY_ORDER) > tuple(session.execute(cursor).one()))
    ordering = URGENCY_ORDER if order == AlertOrder.URGENCY else (AlertRow.id.desc(),)
    page_ids = ids.order_by(*ordering).limit(limit)
    rows = session.scalars(select(AlertRow).where(AlertRow.id.in_(page_ids)).order_by(*ordering))
    return [AlertRead.model_validate(row) for row in rows]


def find_matching_users(session: Session, patterns: Sequence[str]) -> list[str]:
    """Return the users who have an alert and match one of the wildcard `patterns`."""
    if not patterns:
        return []
    users = filter(None, session.scalars(select(AlertRow.user).distinct()))
    return [user for user in users if any(is_user_match(user, pattern) for pattern in patterns)]


def count_alerts_by_severity(session: Session, filters: AlertFilter) -> dict[Severity, int]:
    counts = [func.count().filter(AlertRow.severity == severity) for severity in Severity]
    row = session.execute(select(*counts).where(*_build_conditions(session, filters))).one()
    return dict(zip(Severity, row, strict=True))


def validate_sensor(session: Session, sensor: str | None) -> None:
    """Raise NotFoundError if `sensor` is set, but has neither a stream nor an alert."""
    if sensor is None or any(
        session.scalar(select(table.id).filter_by(sensor=sensor).limit(1))
        for table in (StreamRow, AlertRow)
    ):
        return
    message = f"sensor {sensor!r} does not exist"
    sensors = session.scalars(select(StreamRow.sensor).distinct()).all()
    if similar_names := get_close_matches(sensor, sensors, n=1):
        message += f"; the most similar name is {similar_names[0]!r}"
    raise NotFoundError(message, code="sensor_not_found", sensor=sensor)


def parse_network(text: str) -> Network:
    """Parse CIDR notation, or an address as a network of one host."""
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        raise InputError(
            f"{text!r} is not an address or a network such as 10.0.0.5 or 10.0.0.0/24",
            code="invalid_network",
            value=text,
        ) from None


def _build_conditions(session: Session, filters: AlertFilter) -> Iterator[ColumnElement[bool]]:
    validate_sensor(session, filters.sensor)
    yield AlertRow.status.in_(filters.status)
    for column, value in (
        (AlertRow.kind, filters.kind),
        (AlertRow.label, filters.label),
        (AlertRow.sensor, filters.sensor),
        (AlertRow.model, filters.model),
        (AlertRow.port, filters.port),
    ):
        if value is not None:
            yield column == value
    if filters.user:
        has_wildcard = "*" in filters.user or "?" in filters.user
        users = find_matching_users(session, [filters.user]) if has_wildcard else [filters.user]
        yield AlertRow.user.in_(users)
    if filters.domain:
        domain = filters.domain.lower().removesuffix(".")
        yield (AlertRow.domain == domain) | AlertRow.domain.endswith(f".{domain}", autoescape=True)
    if filters.severity:
        yield AlertRow.severity.in_(filters.severity.list_at_least())
    if filters.source:
        yield _has_host_within(EndpointSide.SOURCE, filters.source)
    if filters.target:
        yield _has_host_within(EndpointSide.TARGET, filters.target)
    if filters.host:
        yield or_(*(_has_host_within(side, filters.host) for side in EndpointSide))
    if filters.since:
        yield AlertRow.last_seen >= filters.since
    if filters.until:
        yield AlertRow.first_seen <= filters.until


def _has_host_within(side: EndpointSide, network: str) -> ColumnElement[bool]:
    """Return a condition on alerts: at least one host on `side` lies in `network`."""
    lowest, highest = get_network_bounds(parse_network(network))
    alert_ids = select(AlertHostRow.alert_id).where(
        AlertHostRow.side == side, AlertHostRow.address.between(lowest, highest)
    )
    # An alert of an earlier release has only the bounds of its hosts.
    low, high = getattr(AlertRow, f"{side}_low"), getattr(AlertRow, f"{side}_high")
    return or_(AlertRow.id.in_(alert_ids), (low >= lowest) & (high <= highest))
