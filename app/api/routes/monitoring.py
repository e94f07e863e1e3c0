"""Routes for metrics, drift, the console's overview, the audit log and health checks."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import PlainTextResponse
from sqlalchemy import select

from picket.app.alerts.search import count_alerts_by_severity
from picket.app.api.dependencies import (
    REFRESH_ALERTS,
    AdminCaller,
    DatabaseDep,
    ModelCacheDep,
    MonitorDep,
    NameInPath,
    PageCursor,
    PageSize,
    ReadCaller,
    VersionInQuery,
)
from picket.app.db.tables import AuditRow
from picket.app.monitoring.traffic import build_drift_report, list_verdict_counts
from picket.app.schemas.alerts import AlertFilter
from picket.app.schemas.constants import AlertStatus
from picket.app.schemas.monitoring import (
    TRAFFIC_RETENTION_HOURS,
    AuditEntry,
    AuditTrail,
    DriftReport,
    Health,
    Overview,
)
lazy from picket.app.api.exposition import render_metrics

WindowHours = Annotated[
    float, Query(gt=0, le=TRAFFIC_RETENTION_HOURS, description="The length of the time window.")
]

router = APIRouter(tags=["Monitoring"])


@router.get("/metrics", response_class=PlainTextResponse)
def show_metrics(caller: ReadCaller, request: Request) -> PlainTextResponse:
    """Return Prometheus metrics, summed over all worker processes of this server."""
    text = render_metrics(request.app.state.runtime)
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.get("/models/{name}/drift")
def show_drift(
    name: NameInPath,
    caller: ReadCaller,
    database: DatabaseDep,
    models: ModelCacheDep,
    monitor: MonitorDep,
    version: VersionInQuery = None,
    hours: WindowHours = 24,
) -> DriftReport:
    """Compare each feature's distribution in recent traffic with that in the training data."""
    served_model = models.get_model(name, version)
    monitor.store_traffic()
    with database.begin_read() as session:
        return build_drift_report(session, served_model, hours)


@router.get("/overview", dependencies=[REFRESH_ALERTS])
def show_overview(caller: ReadCaller, database: DatabaseDep, monitor: MonitorDep) -> Overview:
    """Return the number of open alerts by severity, and the verdict counts of the last day."""
    monitor.store_traffic()
    with database.begin_read() as session:
        return Overview(
            open_alerts=count_alerts_by_severity(session, AlertFilter(status=[AlertStatus.OPEN])),
            verdicts=list_verdict_counts(session),
        )


@router.get("/audit")
def list_audit_entries(
    caller: AdminCaller, database: DatabaseDep, before: PageCursor = None, limit: PageSize = 100
) -> AuditTrail:
    """List the changes to the registry and who made them, newest first."""
    query = select(AuditRow).order_by(AuditRow.id.desc()).limit(limit)
    with database.begin_read() as session:
        rows = session.scalars(query.where(AuditRow.id < before) if before else query)
        return AuditTrail(entries=[AuditEntry.model_validate(row) for row in rows])


@router.get("/health/live")
async def check_liveness() -> Health:
    """Succeeds if the process is running. Requires no key."""
    return Health()


@router.get("/health/ready")
async def check_readiness() -> Health:
    """Succeeds if the server can score. Requires no key.

    The server loads the live models before it accepts connections, so any response means that it
    is ready. It stays ready while the registry is unavailable, because scoring uses loaded models.
    """
    return Health()
