"""Ranks hosts by the risk of their alerts, and summarises one host's traffic."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Float, Select, case, cast, distinct, func, select
from sqlalchemy.orm import Session
lazy import polars as pl

from picket.app.alerts.search import SEVERITY_RANK, fetch_alerts, validate_sensor
from picket.app.db.tables import AlertHostRow, AlertRow
from picket.app.errors import NotFoundError
from picket.app.schemas.alerts import DEFAULT_STATUS_FILTER, AlertFilter
from picket.app.schemas.constants import AlertOrder, AlertStatus, EndpointSide, Severity
from picket.app.schemas.hosts import HostDetail, HostList, HostRead, PeerRead, ServiceRead
from picket.training.core.errors import InputError
from picket.training.data.addresses import Network, format_address, pack_address
lazy from picket.training.behaviour.traffic import HISTORY_SCHEMA, build_traffic
lazy from picket.training.data.activity import Activity

RISK_STATUSES = (AlertStatus.OPEN, AlertStatus.TRUE)
POINTS_BY_SEVERITY = {Severity.LOW: 1, Severity.MEDIUM: 10, Severity.HIGH: 100}
TARGET_WEIGHT = 0.25
"""Relative to a source, which is more likely to be compromised than its target."""
MAX_LISTED_ROWS = 100
"""Of a host's alerts, peers and services."""
MAX_PORTS_PER_PEER = 5


def list_hosts(session: Session, *, sensor: str | None, limit: int) -> HostList:
    """Return the `limit` hosts with the highest risk.

    Each open or confirmed alert has the points of its severity. They are divided among its sources
    in proportion to their connections, and again, times TARGET_WEIGHT, among its targets.
    """
    validate_sensor(session, sensor)
    host_count = _select_involved_hosts(sensor, func.count(distinct(AlertHostRow.address)))
    hosts = _fetch_hosts(session, sensor, limit=limit)
    return HostList(hosts=hosts, total=session.scalars(host_count).one())


def describe_host(
    session: Session,
    address: str,
    activities: Iterable[Activity],
    *,
    sensor: str | None,
    internal_networks: Sequence[Network],
) -> HostDetail:
    """Return a host's risk and alerts, and its peers and services in the sensors' `activities`.

    Raises:
        NotFoundError: The address occurs in no alert and no connection.
    """
    packed_address = pack_address(address)
    if packed_address is None:
        message = f"{address!r} is not an IP address"
        raise InputError(message, code="invalid_address", value=address)
    address = format_address(packed_address)
    statuses = [*DEFAULT_STATUS_FILTER, AlertStatus.WATCHING]
    filters = AlertFilter(host=address, sensor=sensor, status=statuses)
    alerts = fetch_alerts(
        session, filters, before=None, limit=MAX_LISTED_ROWS, order=AlertOrder.URGENCY
    )
    ranked = _fetch_hosts(session, sensor, limit=1, packed_address=packed_address)
    host = HostDetail(**dict(ranked[0] if ranked else HostRead(address=address)), alerts=alerts)
    connections = _select_connections(address, activities, internal_networks)
    if connections.is_empty():
        if not alerts:
            message = f"host {address} occurs in no alert and no retained connection"
            raise NotFoundError(message, code="host_not_found", address=address)
        return host
    first_time, last_time = connections.select(first=pl.min("time"), last=pl.max("end_time")).row(0)
    host.first_seen = datetime.fromtimestamp(first_time, UTC)
    host.last_seen = datetime.fromtimestamp(last_time, UTC)
    host.connection_count = len(connections)
    host.peer_count = connections["peer_address"].n_unique()
    host.peers = _summarise_peers(connections)
    host.services = _summarise_services(connections)
    return host


def _select_involved_hosts(sensor: str | None, *columns: Any) -> Select[Any]:
    """Return a query of `columns` over each pair of a host and an alert that adds to its risk."""
    query = select(*columns).select_from(AlertHostRow).join(AlertRow)
    query = query.where(AlertRow.status.in_(RISK_STATUSES))
    return query.where(AlertRow.sensor == sensor) if sensor else query


def _fetch_hosts(
    session: Session, sensor: str | None, *, limit: int, packed_address: bytes | None = None
) -> list[HostRead]:
    is_source = AlertHostRow.side == EndpointSide.SOURCE
    points = case(POINTS_BY_SEVERITY, value=AlertRow.severity)
    fraction = cast(AlertHostRow.count, Float) / AlertRow.count
    risk = func.sum(points * fraction * case((is_source, 1.0), else_=TARGET_WEIGHT)).label("risk")
    query = _select_involved_hosts(
        sensor,
        AlertHostRow.address,
        risk,
        func.max(SEVERITY_RANK).label("severity_rank"),
        func.count().filter(is_source).label("source_count"),
        func.count().filter(~is_source).label("target_count"),
        func.max(AlertRow.last_seen).label("last_seen"),
    )
    if packed_address:
        query = query.where(AlertHostRow.address == packed_address)
    query = query.group_by(AlertHostRow.address).order_by(risk.desc(), AlertHostRow.address)
    hosts = {
        row.address: HostRead(
            address=format_address(row.address),
            risk=round(row.risk, 3),
            severity=list(Severity)[row.severity_rank],
            source_alert_count=row.source_count,
            target_alert_count=row.target_count,
            last_seen=row.last_seen,
        )
        for row in session.execute(query.limit(limit))
    }
    labels = _select_involved_hosts(sensor, AlertHostRow.address, AlertRow.label).distinct()
    for row in session.execute(labels.where(AlertHostRow.address.in_(hosts)).order_by("label")):
        hosts[row.address].labels.append(row.label)
    return list(hosts.values())


def _select_connections(
    address: str, activities: Iterable[Activity], internal_networks: Sequence[Network]
) -> pl.DataFrame:
    """Return the host's connections, with peers' names and columns relative to the host."""
    is_outgoing = pl.col("source") == address
    is_involved = is_outgoing | (pl.col("target") == address)
    # Another host's DNS query, such as a resolver's, can name this host's peers.
    is_relevant_event = is_involved | (pl.col("kind") == "dns")
    activity = Activity.concatenate(
        Activity(part.connections.filter(is_involved), part.events.filter(is_relevant_event))
        for part in activities
    )
    traffic = build_traffic(activity, HISTORY_SCHEMA.to_frame(), internal_networks)
    return traffic.connections.with_columns(
        is_outgoing=is_outgoing,
        end_time=pl.col("time") + pl.col("duration").fill_null(0),
        name=pl.when(is_outgoing).then("name"),
        peer_address=pl.when(is_outgoing).then("target").otherwise("source"),
        sent_bytes=pl.when(is_outgoing).then("sent_bytes").otherwise("received_bytes"),
        received_bytes=pl.when(is_outgoing).then("received_bytes").otherwise("sent_bytes"),
        port=pl.when(pl.col("protocol").ne_missing("icmp")).then("port"),
    ).drop_nulls("peer_address")


def _summarise_peers(connections: pl.DataFrame) -> list[PeerRead]:
    direction = pl.when("is_outgoing").then(pl.lit("outgoing")).otherwise(pl.lit("incoming"))
    port_counts = pl.col("port").drop_nulls().value_counts(sort=True).head(MAX_PORTS_PER_PEER)
    peers = connections.group_by("name", address="peer_address", direction=direction).agg(
        pl.sum("sent_bytes", "received_bytes"),
        ports=port_counts.struct.field("port").sort(),
        count=pl.len(),
        last_seen=pl.max("end_time"),
    )
    peers = peers.sort("count", "address", descending=[True, False]).head(MAX_LISTED_ROWS)
    return [
        PeerRead(**row | {"last_seen": datetime.fromtimestamp(row["last_seen"], UTC)})
        for row in peers.iter_rows(named=True)
    ]


def _summarise_services(connections: pl.DataFrame) -> list[ServiceRead]:
    role = pl.when("is_outgoing").then(pl.lit("client")).otherwise(pl.lit("server"))
    services = (
        connections.remove("is_failed")
        .group_by("protocol", "port", role=role)
        .agg(
            service=pl.col("service").drop_nulls().mode().sort().first(),
            count=pl.len(),
            peer_count=pl.n_unique("peer_address"),
        )
        .sort("count", "port", descending=[True, False])
    )
    return [ServiceRead(**row) for row in services.head(MAX_LISTED_ROWS).iter_rows(named=True)]
