"""Serves the web console: its static files and its sign-in routes.

Signing in exchanges an API key for an HttpOnly session cookie, so the page never stores the key.
"""

from pathlib import Path
from typing import Annotated, Self

from fastapi import APIRouter, Cookie, FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from starlette import types as asgi

from picket.app.api.dependencies import DatabaseDep, KeyCacheDep
from picket.app.api.middleware.authentication import SESSION_COOKIE, require_console_header
from picket.app.auth import SESSION_LIFETIME, close_session, find_session_caller, open_session
from picket.app.schemas.access import GRANTED_SCOPES, Caller, Scope
from picket.app.schemas.common import RequestBody

STATIC_DIRECTORY = Path(__file__).with_name("static")
STATIC_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types lit-html"
    ),
    "Referrer-Policy": "no-referrer",
    # Always revalidated, so that a browser never mixes old and new scripts after an upgrade.
    "Cache-Control": "no-cache",
}

SessionToken = Annotated[str, Cookie(alias=SESSION_COOKIE)]

router = APIRouter()


class Credentials(RequestBody):
    key: str


class SessionInfo(BaseModel):
    name: str
    scopes: set[Scope]
    is_demo: bool

    @classmethod
    def from_caller(cls, caller: Caller, *, is_demo: bool = False) -> Self:
        return cls(name=caller.name, scopes=GRANTED_SCOPES[caller.scope], is_demo=is_demo)


class ConsoleFiles(StaticFiles):
    """Static files served with `STATIC_HEADERS`."""

    async def get_response(self, path: str, scope: asgi.Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(STATIC_HEADERS)
        return response


def add_console(api: FastAPI) -> None:
    api.include_router(router, include_in_schema=False)
    api.mount("/console/static", ConsoleFiles(directory=STATIC_DIRECTORY))


@router.get("/")
async def get_index_page() -> FileResponse:
    return FileResponse(STATIC_DIRECTORY / "index.html", headers=STATIC_HEADERS)


@router.get("/console/session")
def get_session(
    request: Request, database: DatabaseDep, token: SessionToken = ""
) -> SessionInfo | None:
    """Return the signed-in caller, or None if there is no valid session."""
    # This path is public, so only the demo's LoopbackAuthenticator sets a caller for it.
    if demo_caller := request.state.caller:
        return SessionInfo.from_caller(demo_caller, is_demo=True)
    caller = find_session_caller(database, token)
    return SessionInfo.from_caller(caller) if caller else None


@router.post("/console/session")
def create_session(
    credentials: Credentials,
    request: Request,
    response: Response,
    database: DatabaseDep,
    keys: KeyCacheDep,
) -> SessionInfo:
    """Sign in with a key that has the read scope."""
    require_console_header(request)
    caller = keys.authenticate_key(credentials.key.strip())
    caller.require_scope(Scope.READ)
    response.set_cookie(
        SESSION_COOKIE,
        open_session(database, caller),
        max_age=int(SESSION_LIFETIME.total_seconds()),
        httponly=True,
        samesite="strict",
        secure=_is_https(request),
    )
    return SessionInfo.from_caller(caller)


@router.delete("/console/session", status_code=204)
def delete_session(
    request: Request, response: Response, database: DatabaseDep, token: SessionToken = ""
) -> None:
    require_console_header(request)
    close_session(database, token)
    response.delete_cookie(SESSION_COOKIE)


def _is_https(request: Request) -> bool:
    """Return whether the browser uses HTTPS, directly or through a proxy.

    The headers need no trusted sender: a false value only restricts the sender's own cookie.
    """
    headers = request.headers
    schemes = (request.url.scheme, headers.get("x-forwarded-proto", ""), headers.get("origin", ""))
    return any(scheme.lower().startswith("https") for scheme in schemes)
