"""Routes for masquerade detection: scoring commands, and managing users' profiles."""

from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from sqlalchemy.orm import Session

from picket.app.api import bodies
from picket.app.api.dependencies import (
    AdminCaller,
    DatabaseDep,
    IngestCaller,
    MonitorDep,
    PageSize,
    ProfileCacheDep,
    ReadCaller,
    ScoreCaller,
    VersionInQuery,
)
from picket.app.api.middleware.fast_path import FastPathHandler, FastPathRequest
from picket.app.db.database import Database
from picket.app.profiles import lifecycle, queries, scoring
from picket.app.profiles.cache import ProfileCache
from picket.app.profiles.enrolment import enrol_users
from picket.app.runtime import Runtime
from picket.app.schemas import users as schemas
from picket.app.schemas.access import Scope
from picket.app.schemas.common import NO_NUL_PATTERN
from picket.training.commands.histories import build_history
from picket.training.commands.metadata import MAX_USER_NAME_LENGTH, USER_NAME_PATTERN
from picket.training.masquerade.options import EnrolOptions

MASQUERADE_PREFIX = "/masquerade/"
MASQUERADE_ROUTE = MASQUERADE_PREFIX + "{user}"
MAX_ENROLMENT_BYTES = 16 * bodies.MEGABYTE

UserInPath = Annotated[
    str, Path(pattern=USER_NAME_PATTERN, max_length=MAX_USER_NAME_LENGTH, examples=["alice"])
]
NameInQuery = Annotated[str | None, Query(pattern=NO_NUL_PATTERN, max_length=MAX_USER_NAME_LENGTH)]

_encode_json = msgspec.json.Encoder().encode


class EnrolmentRoute(APIRoute):
    """Raises the body limit for admins. A dependency cannot: FastAPI reads the body first."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_large_request(request: Request) -> Response:
            request.state.caller.require_scope(Scope.ADMIN)
            bodies.set_body_limit(request, MAX_ENROLMENT_BYTES)
            return await handle_request(request)

        return handle_large_request


scoring_router = APIRouter(tags=["Scoring"])
enrolment_router = APIRouter(tags=["Users"], route_class=EnrolmentRoute)
profile_router = APIRouter(tags=["Users"])


@scoring_router.post(MASQUERADE_ROUTE)
def score_block(
    user: UserInPath,
    payload: schemas.BlockRequest,
    caller: ScoreCaller,
    profiles: ProfileCacheDep,
    monitor: MonitorDep,
) -> schemas.BlockVerdict:
    """Score 100 commands against a user's profile, with no side effects.

    If the 100 lines contain more than 100 commands, as with pipelines, the verdict is that of the
    highest-scoring window of 100 commands.
    """
    served_profile = profiles.get_profile(user)
    verdict = scoring.score_block(served_profile, payload)
    monitor.record_block(verdict.masquerade)
    return scoring.describe_verdict(served_profile, verdict)


@scoring_router.post(f"{MASQUERADE_ROUTE}/observe")
def observe_commands(
    user: UserInPath,
    payload: schemas.ObserveRequest,
    caller: IngestCaller,
    database: DatabaseDep,
    profiles: ProfileCacheDep,
    monitor: MonitorDep,
) -> schemas.ObserveResponse | schemas.ObserveAck:
    """Append commands to a user's stream. Score each completed block, learn and raise alerts.

    The response is sent after the results are committed. An ingest key receives only a count.
    """
    caller.require_user(user)
    result = scoring.observe_commands(database, profiles, user, payload)
    if not result.is_retry:
        for verdict in result.response.blocks:
            monitor.record_block(verdict.masquerade)
    if caller.has_scope(Scope.SCORE):
        return result.response
    return schemas.ObserveAck(accepted=len(payload.commands))


@enrolment_router.post("/users", status_code=201)
async def enrol_group(
    payload: schemas.GroupEnrolmentRequest,
    request: Request,
    caller: AdminCaller,
    database: DatabaseDep,
    profiles: ProfileCacheDep,
) -> schemas.EnrolmentResponse:
    """Enrol several users from up to 16 MB of commands. For more, use a dataset and a job."""
    task = partial(_enrol_histories, database, profiles, payload.users, payload, caller.name)
    return await bodies.run_batch(request, task)


@enrolment_router.post("/users/{user}/versions", status_code=201)
async def enrol_user(
    user: UserInPath,
    payload: schemas.EnrolmentRequest,
    request: Request,
    caller: AdminCaller,
    database: DatabaseDep,
    profiles: ProfileCacheDep,
) -> schemas.UserVersionRead:
    """Enrol a user, or train the next version of an existing user's profile."""
    task = partial(_enrol_histories, database, profiles, {user: payload}, payload, caller.name)
    return (await bodies.run_batch(request, task)).users[0]


@profile_router.get("/users")
def list_users(
    caller: ReadCaller,
    database: DatabaseDep,
    search: NameInQuery = None,
    after: NameInQuery = None,
    limit: PageSize = queries.DEFAULT_PAGE_SIZE,
) -> schemas.UserPage:
    """List users by name. `search` is a substring; `after` is the previous page's `next`."""
    with database.begin_read() as session:
        return queries.list_users(session, search=search or "", after=after, limit=limit)


@profile_router.get("/users/{user}")
def show_user(user: UserInPath, caller: ReadCaller, database: DatabaseDep) -> schemas.UserDetail:
    with database.begin_read() as session:
        return queries.describe_user(session, user)


@profile_router.get("/users/{user}/blocks")
def list_blocks(
    user: UserInPath,
    caller: ReadCaller,
    database: DatabaseDep,
    limit: PageSize = queries.DEFAULT_PAGE_SIZE,
) -> schemas.BlockHistory:
    """List the verdicts of the user's most recently observed blocks."""
    with database.begin_read() as session:
        return queries.list_scored_blocks(session, user, limit=limit)


@profile_router.post("/users/{user}/promote")
def promote_user(
    user: UserInPath,
    payload: schemas.UserPromotion,
    caller: AdminCaller,
    database: DatabaseDep,
    profiles: ProfileCacheDep,
) -> schemas.UserDetail:
    """Make a version live. Every server loads it within two seconds."""
    with _begin_profile_write(database, profiles) as session:
        lifecycle.promote_user_version(session, user, payload.version, actor=caller.name)
        return queries.describe_user(session, user)


@profile_router.post("/users/{user}/rollback")
def roll_back_user(
    user: UserInPath, caller: AdminCaller, database: DatabaseDep, profiles: ProfileCacheDep
) -> schemas.UserDetail:
    """Restore the previous live version, with its learned blocks."""
    with _begin_profile_write(database, profiles) as session:
        lifecycle.roll_back_user_version(session, user, actor=caller.name)
        return queries.describe_user(session, user)


@profile_router.post("/users/{user}/undo")
def undo_learning(
    user: UserInPath,
    payload: schemas.UndoRequest,
    caller: AdminCaller,
    database: DatabaseDep,
    profiles: ProfileCacheDep,
) -> schemas.UserDetail:
    """Remove the blocks learned after block `to`. A verdict's `learned` field is such a number."""
    with _begin_profile_write(database, profiles) as session:
        lifecycle.undo_learning(session, user, payload.to, actor=caller.name)
        return queries.describe_user(session, user)


@profile_router.get(
    "/users/{user}/export",
    response_class=Response,
    responses={200: {"content": {"application/zip": bodies.BINARY_SCHEMA}}},
)
def export_user(
    user: UserInPath, caller: AdminCaller, database: DatabaseDep, version: VersionInQuery = None
) -> Response:
    """Download a version and its learned blocks as one archive."""
    with database.begin_read() as session:
        archive = lifecycle.export_user(session, user, version)
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(user)}.picket"}
    return Response(archive, media_type="application/zip", headers=headers)


@profile_router.post(
    "/users/{user}/import", status_code=201, openapi_extra=bodies.OPENAPI_BINARY_REQUEST
)
async def import_user(
    user: UserInPath,
    request: Request,
    caller: AdminCaller,
    database: DatabaseDep,
    profiles: ProfileCacheDep,
    promote: bool = False,
) -> schemas.ImportResponse:
    """Store an exported archive as the user's next version."""
    archive = await bodies.read_batch(request)

    def store_archive() -> schemas.ImportResponse:
        with _begin_profile_write(database, profiles) as session:
            return lifecycle.import_user(session, user, archive, actor=caller.name, promote=promote)

    return await bodies.run_batch(request, store_archive)


@profile_router.delete("/users/{user}", status_code=204)
def erase_user(
    user: UserInPath, caller: AdminCaller, database: DatabaseDep, profiles: ProfileCacheDep
) -> None:
    """Erase the user's versions, learned blocks, verdicts, alerts and uploaded commands."""
    with _begin_profile_write(database, profiles) as session:
        lifecycle.erase_user(session, user, actor=caller.name)
    database.truncate_wal()


@contextmanager
def _begin_profile_write(database: Database, profiles: ProfileCache) -> Iterator[Session]:
    """Run a write transaction, then update this process's cache without waiting for a refresh."""
    with database.begin_write() as session:
        yield session
    profiles.evict_stale_profiles()


def _enrol_histories(
    database: Database,
    profiles: ProfileCache,
    payloads_by_user: Mapping[str, schemas.CommandHistoryBody],
    parameters: schemas.EnrolmentParameters,
    actor: str,
) -> schemas.EnrolmentResponse:
    histories = {
        user: build_history(body.commands, body.source, parameters.flags, body.event_range or ())
        for user, body in payloads_by_user.items()
    }
    options = EnrolOptions(parameters.method, parameters.false_alarm_budget)
    response = enrol_users(database, histories, options, actor=actor, promote=parameters.promote)
    profiles.evict_stale_profiles()
    return response


def _handle_fast_path(runtime: Runtime, request: FastPathRequest) -> bytes | None:
    user = request.path.removeprefix(MASQUERADE_PREFIX)
    served_profile = runtime.profiles.get_cached_profile(user)
    media_type = bodies.parse_media_type(request.content_type)
    if served_profile is None or media_type != "application/json":
        return None
    try:
        payload = schemas.BlockRequest.model_validate_json(request.body)
    except ValidationError:
        return None
    verdict = scoring.score_block(served_profile, payload)
    runtime.monitor.record_block(verdict.masquerade)
    return _encode_json(scoring.build_verdict_fields(served_profile, verdict))


FAST_PATH_HANDLER = FastPathHandler(MASQUERADE_ROUTE, _handle_fast_path)

router = APIRouter()
router.include_router(scoring_router)
router.include_router(enrolment_router)
router.include_router(profile_router)
