"""FastAPI parameter types: shared resources, scope checks, and path and query parameters."""

from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request, Security
from fastapi.security import HTTPBearer

from picket.app.auth import KeyCache
from picket.app.core.settings import Settings
from picket.app.db.database import Database
from picket.app.ingest.analysis import StreamAnalyser
from picket.app.monitoring.monitor import Monitor
from picket.app.profiles.cache import ProfileCache
from picket.app.registry.cache import ModelCache
from picket.app.schemas.access import Caller, Scope
from picket.app.schemas.constants import DEFAULT_MODEL, MAX_INT32, NAME_PATTERN

# Only declares the key in the OpenAPI document; AuthenticationMiddleware verifies it.
_BEARER_SCHEME = HTTPBearer(
    scheme_name="key", description="An API key from `picket keys create`.", auto_error=False
)


def _inject_resource(name: str) -> Any:
    """Return a dependency that provides the attribute `name` of the application's `Runtime`."""

    async def get_resource(request: Request) -> Any:
        return getattr(request.app.state.runtime, name)

    return Depends(get_resource)


def _require_scope(scope: Scope) -> Any:
    """Return a dependency that provides the caller, or raises if the caller lacks `scope`."""

    async def get_caller(request: Request, _: Annotated[Any, Security(_BEARER_SCHEME)]) -> Caller:
        caller: Caller = request.state.caller
        caller.require_scope(scope)
        return caller

    return Depends(get_caller)


DatabaseDep = Annotated[Database, _inject_resource("database")]
KeyCacheDep = Annotated[KeyCache, _inject_resource("keys")]
ModelCacheDep = Annotated[ModelCache, _inject_resource("models")]
ProfileCacheDep = Annotated[ProfileCache, _inject_resource("profiles")]
SettingsDep = Annotated[Settings, _inject_resource("settings")]
AnalyserDep = Annotated[StreamAnalyser, _inject_resource("analyser")]
MonitorDep = Annotated[Monitor, _inject_resource("monitor")]

IngestCaller = Annotated[Caller, _require_scope(Scope.INGEST)]
ScoreCaller = Annotated[Caller, _require_scope(Scope.SCORE)]
ReadCaller = Annotated[Caller, _require_scope(Scope.READ)]
TriageCaller = Annotated[Caller, _require_scope(Scope.TRIAGE)]
AdminCaller = Annotated[Caller, _require_scope(Scope.ADMIN)]


def _refresh_alerts(caller: ReadCaller, analyser: AnalyserDep) -> None:
    analyser.refresh_alerts()


REFRESH_ALERTS = Depends(_refresh_alerts)
"""Analyses recently ingested batches before a route reads alerts, if that is inexpensive."""

NameInPath = Annotated[str, Path(pattern=NAME_PATTERN, examples=[DEFAULT_MODEL])]
NumberInPath = Annotated[int, Path(ge=1, le=MAX_INT32, examples=[1])]
VersionInQuery = Annotated[
    int | None, Query(ge=1, le=MAX_INT32, description="Default: the live version.")
]
PageSize = Annotated[int, Query(ge=1, le=1000)]
PageCursor = Annotated[
    int | None, Query(ge=1, le=MAX_INT32, description="The last id of the previous page.")
]
