"""Finds the connections that belong to alerts, by their hosts, port and time range."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl
from sqlalchemy import select
from sqlalchemy.orm import Session

from picket.app.db.database import Database
from picket.app.db.tables import AlertHostRow, AlertRow
from picket.app.schemas.constants import AlertStatus, EndpointSide
from picket.training.behaviour.analysis import MAX_LISTED_HOSTS
from picket.training.data.addresses import format_address
from picket.training.data.detections import Detection

UNTRUSTED_STATUSES = (AlertStatus.OPEN, AlertStatus.TRUE)
"""The connections of these alerts are never learned as normal."""
TIME_TOLERANCE_SECONDS = 0.001


@dataclass(frozen=True, slots=True)
class AlertScope:
    """Matches an alert's connections, and any others with the same hosts, port and time range.

    `start` and `end` are seconds since 1970. A `port` of None matches every port.
    """

    start: float
    end: float
    port: int | None
    sources: list[str]
    targets: list[str]

    @classmethod
    def from_detection(cls, detection: Detection) -> AlertScope:
        sources = [host.address for host in detection.sources]
        targets = [host.address for host in detection.targets]
        return cls(detection.first_seen, detection.last_seen, detection.port, sources, targets)

    def select_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the matching `rows`, which must be sorted by time."""
        bounds = [self.start - TIME_TOLERANCE_SECONDS, self.end + TIME_TOLERANCE_SECONDS]
        start_index, end_index = rows["time"].search_sorted(pl.Series(bounds))
        rows = rows[start_index:end_index]
        if rows.is_empty():
            return rows
        conditions = [pl.lit(True) if self.port is None else pl.col("port") == self.port]
        for column, hosts in (("source", self.sources), ("target", self.targets)):
            # A list of the maximum length may be truncated, so it matches every host.
            if len(hosts) < MAX_LISTED_HOSTS:
                conditions.append(pl.col(column).is_in(hosts))
        return rows.filter(conditions)


def load_alert_scopes(
    session: Session, stream_id: int, statuses: Iterable[str], since: float
) -> dict[int, AlertScope]:
    """Return, by id, the scopes of a stream's alerts that lasted until `since` or later."""
    is_selected = (
        (AlertRow.stream_id == stream_id)
        & AlertRow.status.in_(statuses)
        & (AlertRow.last_seen >= datetime.fromtimestamp(max(since - 1, 0), UTC))
    )
    hosts: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    host_query = select(AlertHostRow.alert_id, AlertHostRow.side, AlertHostRow.address)
    query = select(AlertRow.id, AlertRow.first_seen, AlertRow.last_seen, AlertRow.port)
    alerts = session.execute(query.where(is_selected)).all()
    for alert_id, side, address in session.execute(host_query.join(AlertRow).where(is_selected)):
        hosts[alert_id, side].append(format_address(address))
    return {
        alert.id: AlertScope(
            alert.first_seen.timestamp(),
            alert.last_seen.timestamp(),
            alert.port,
            hosts[alert.id, EndpointSide.SOURCE],
            hosts[alert.id, EndpointSide.TARGET],
        )
        for alert in alerts
    }


def remove_untrusted_connections(
    database: Database, stream_id: int, detections: Sequence[Detection], rows: pl.DataFrame
) -> pl.DataFrame:
    """Return the `rows` outside a stream's open and true alerts, and those about to be raised.

    Args:
        detections: The result of an analysis whose alerts are not stored yet.
    """
    start_time = rows.select(pl.min("time")).item() or 0
    is_dismissed = AlertRow.status.not_in(
        [*UNTRUSTED_STATUSES, AlertStatus.WATCHING, AlertStatus.WITHDRAWN]
    )
    key_query = select(AlertRow.group_key).filter_by(stream_id=stream_id).where(is_dismissed)
    with database.begin_read() as session:
        scopes = [*load_alert_scopes(session, stream_id, UNTRUSTED_STATUSES, start_time).values()]
        dismissed_keys = set(session.scalars(key_query))
    scopes += [
        AlertScope.from_detection(detection)
        for detection in detections
        if detection.severity != "low"
        and not (detection.is_suppressed or detection.key in dismissed_keys)
    ]
    return remove_alert_rows(rows, scopes)


def remove_alert_rows(rows: pl.DataFrame, scopes: Iterable[AlertScope]) -> pl.DataFrame:
    """Return the `rows` that none of `scopes` matches, in their order."""
    indexed = rows.with_row_index()
    endpoints = indexed.select("index", "time", "source", "target", "port").sort("time")
    matches = pl.concat([endpoints.clear(), *(scope.select_rows(endpoints) for scope in scopes)])
    return indexed.remove(pl.col("index").is_in(matches["index"].implode())).drop("index")
