"""Routes for alerts, suppressions and hosts."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import StreamingResponse

from picket.app.alerts import hosts, search, suppressions, triage
from picket.app.api.bodies import run_batch
from picket.app.api.dependencies import (
    REFRESH_ALERTS,
    DatabaseDep,
    NumberInPath,
    PageSize,
    ReadCaller,
    SettingsDep,
    TriageCaller,
)
from picket.app.schemas.alerts import (
    MAX_ALERT_ID,
    MAX_PAGE_SIZE,
    AlertList,
    AlertPage,
    AlertQuery,
    AlertRead,
    AlertUpdate,
    BulkAlertUpdate,
    ExportQuery,
    MarkHistory,
    MarkRead,
    SuppressionCreate,
    SuppressionList,
    SuppressionPreview,
    SuppressionRead,
    serialise_alerts,
)
from picket.app.schemas.constants import NAME_PATTERN, ExportFormat
from picket.app.schemas.hosts import HostDetail, HostList
lazy from picket.app.ingest.segments import iter_sensor_activity

MEDIA_TYPES = {ExportFormat.CSV: "text/csv", ExportFormat.JSON: "application/json"}

AlertId = Annotated[int, Path(ge=1, le=MAX_ALERT_ID, examples=[1])]
AddressInPath = Annotated[str, Path(max_length=64, examples=["10.0.1.12"])]
SensorFilter = Annotated[
    str | None, Query(pattern=NAME_PATTERN, description="Default: all sensors.")
]

router = APIRouter(tags=["Alerts"])


@router.get("/alerts", dependencies=[REFRESH_ALERTS])
def list_alerts(
    query: Annotated[AlertQuery, Query()], caller: ReadCaller, database: DatabaseDep
) -> AlertPage:
    """List alerts. Set `status` to include `suppressed`, `watching` or `withdrawn` ones."""
    with database.begin_read() as session:
        return search.list_alerts(session, query)


@router.get(
    "/alerts/export",
    dependencies=[REFRESH_ALERTS],
    response_class=StreamingResponse,
    responses={200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
def export_alerts(
    query: Annotated[ExportQuery, Query()], caller: ReadCaller, database: DatabaseDep
) -> StreamingResponse:
    """Download all matching alerts as one CSV or JSON file."""

    def fetch_page(before: int | None) -> list[AlertRead]:
        with database.begin_read() as session:
            return search.fetch_alerts(session, query, before=before, limit=MAX_PAGE_SIZE)

    def iterate_pages(page: list[AlertRead]) -> Iterator[list[AlertRead]]:
        yield page
        while len(page) == MAX_PAGE_SIZE:
            yield (page := fetch_page(page[-1].id))

    # Fetched before the response starts, so that an invalid filter can still return an error.
    first_page = fetch_page(None)
    return StreamingResponse(
        serialise_alerts(iterate_pages(first_page), query.format),
        media_type=MEDIA_TYPES[query.format],
        headers={"Content-Disposition": f'attachment; filename="alerts.{query.format}"'},
    )


@router.get("/alerts/{alert_id}", dependencies=[REFRESH_ALERTS])
def show_alert(alert_id: AlertId, caller: ReadCaller, database: DatabaseDep) -> AlertRead:
    with database.begin_read() as session:
        return AlertRead.model_validate(search.get_alert(session, alert_id))


@router.patch("/alerts/{alert_id}")
def mark_alert(
    alert_id: AlertId, payload: AlertUpdate, caller: TriageCaller, database: DatabaseDep
) -> AlertRead:
    """Mark an alert or reopen it. A false mark suppresses recurrences of the behaviour."""
    with database.begin_write() as session:
        revisions = {alert_id: payload.revision}
        [row] = triage.mark_alerts(
            session, revisions, payload.status, note=payload.note, actor=caller.name
        )
        return AlertRead.model_validate(row)


@router.patch("/alerts")
def mark_alerts(payload: BulkAlertUpdate, caller: TriageCaller, database: DatabaseDep) -> AlertList:
    """Mark several alerts in one transaction."""
    revisions = {alert.id: alert.revision for alert in payload.alerts}
    with database.begin_write() as session:
        rows = triage.mark_alerts(
            session, revisions, payload.status, note=payload.note, actor=caller.name
        )
        return AlertList(alerts=list(map(AlertRead.model_validate, rows)))


@router.get("/alerts/{alert_id}/marks")
def list_marks(alert_id: AlertId, caller: ReadCaller, database: DatabaseDep) -> MarkHistory:
    """List the history of an alert's marks and notes."""
    with database.begin_read() as session:
        rows = triage.list_marks(session, alert_id)
        return MarkHistory(marks=list(map(MarkRead.model_validate, rows)))


@router.post("/suppressions/preview", dependencies=[REFRESH_ALERTS])
def preview_suppression(
    payload: SuppressionCreate, caller: TriageCaller, database: DatabaseDep
) -> SuppressionPreview:
    """Return the alerts that a rule would hide, without creating it."""
    with database.begin_read() as session:
        return suppressions.preview_suppression(session, payload)


@router.post("/suppressions", status_code=201)
def create_suppression(
    payload: SuppressionCreate, caller: TriageCaller, database: DatabaseDep
) -> SuppressionRead:
    """Suppress the open and future alerts that meet all of the conditions."""
    with database.begin_write() as session:
        row = suppressions.create_suppression(session, payload, actor=caller.name)
        return SuppressionRead.model_validate(row)


@router.get("/suppressions")
def list_suppressions(caller: ReadCaller, database: DatabaseDep) -> SuppressionList:
    with database.begin_read() as session:
        rows = suppressions.list_suppressions(session)
        return SuppressionList(suppressions=list(map(SuppressionRead.model_validate, rows)))


@router.delete("/suppressions/{suppression_id}", status_code=204)
def delete_suppression(
    suppression_id: NumberInPath, caller: TriageCaller, database: DatabaseDep
) -> None:
    """Delete a suppression, and reopen its alerts unless another suppression matches them."""
    with database.begin_write() as session:
        suppressions.delete_suppression(session, suppression_id, actor=caller.name)


@router.get("/hosts", dependencies=[REFRESH_ALERTS])
def list_hosts(
    caller: ReadCaller, database: DatabaseDep, sensor: SensorFilter = None, limit: PageSize = 50
) -> HostList:
    """Rank the hosts in open and confirmed alerts by risk."""
    with database.begin_read() as session:
        return hosts.list_hosts(session, sensor=sensor, limit=limit)


@router.get("/hosts/{address}", dependencies=[REFRESH_ALERTS])
async def show_host(
    address: AddressInPath,
    request: Request,
    caller: ReadCaller,
    database: DatabaseDep,
    settings: SettingsDep,
    sensor: SensorFilter = None,
) -> HostDetail:
    """Return a host's risk and alerts, and its peers and services in the retained traffic."""

    def describe_host() -> HostDetail:
        activities = (activity for _, activity in iter_sensor_activity(database, sensor))
        networks = settings.internal_networks
        with database.begin_read() as session:
            return hosts.describe_host(
                session, address, activities, sensor=sensor, internal_networks=networks
            )

    return await run_batch(request, describe_host)
