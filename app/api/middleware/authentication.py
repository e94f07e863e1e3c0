"""Identifies the caller of each request. The routes check the caller's scope."""

from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from picket.app.auth import KeyCache, find_session_caller
from picket.app.db.database import Database
from picket.app.errors import AuthenticationError, ForbiddenError
from picket.app.schemas.access import Caller

SESSION_COOKIE = "picket_session"
CONSOLE_HEADER = "X-Picket-Console"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# The console's static files contain no data: its pages fetch data from the API.
PUBLIC_PATH_PREFIXES = ("/docs/", "/console/")
PUBLIC_PATHS = (
    "/",
    "/health/live",
    "/health/ready",
    "/docs",
    "/openapi.json",
    "/v2/health/live",
    "/v2/health/ready",
)


class Authenticator(Protocol):
    async def authenticate_request(self, scope: Scope) -> Caller | None:
        """Return the caller, or None for a public path. Raise `PicketError` to reject it."""


@dataclass(frozen=True, slots=True)
class AuthenticationMiddleware:
    """Sets `caller` in the request state, before any of the request body is read."""

    app: ASGIApp
    authenticator: Authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["caller"] = await self.authenticator.authenticate_request(scope)
        await self.app(scope, receive, send)


@dataclass(frozen=True, slots=True)
class KeyAuthenticator:
    """Authenticates with a bearer API key or, without an Authorization header, a session cookie."""

    keys: KeyCache
    database: Database

    async def authenticate_request(self, scope: Scope) -> Caller | None:
        if scope["path"] in PUBLIC_PATHS or scope["path"].startswith(PUBLIC_PATH_PREFIXES):
            return None
        headers = scope["state"]["headers"]
        if b"authorization" not in headers:
            connection = HTTPConnection(scope)
            if token := connection.cookies.get(SESSION_COOKIE):
                return await self._authenticate_session(connection, token)
        scheme, _, credentials = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        key = credentials.strip() if scheme.lower() == "bearer" else ""
        cached_caller = self.keys.get_cached_caller(key)
        return cached_caller or await run_in_threadpool(self.keys.authenticate_key, key)

    async def _authenticate_session(self, connection: HTTPConnection, token: str) -> Caller:
        if connection.scope["method"] != "GET":
            require_console_header(connection)
        caller = await run_in_threadpool(find_session_caller, self.database, token)
        if caller is None:
            raise AuthenticationError(
                "the session has ended; sign in again", code="invalid_session"
            )
        return caller


@dataclass(frozen=True, slots=True)
class LoopbackAuthenticator:
    """Treats every request as `caller`, with no key. The demo and local CLI commands use it.

    The Host and Origin checks prevent a web page from calling the server through the user's
    browser (DNS rebinding and cross-site request forgery).
    """

    caller: Caller

    async def authenticate_request(self, scope: Scope) -> Caller:
        headers = scope["state"]["headers"]
        host = headers.get(b"host", b"")
        if not _is_loopback_host(host.decode("latin-1")):
            raise ForbiddenError(
                "the demo requires the Host header to be localhost or 127.0.0.1",
                code="host_not_allowed",
            )
        server_origin = b"http://" + host
        if headers.get(b"origin", server_origin) != server_origin:
            raise ForbiddenError(
                "the demo rejects requests from another Origin", code="origin_not_allowed"
            )
        return self.caller


def require_console_header(connection: HTTPConnection) -> None:
    """Reject cross-site requests: without CORS, a page of another origin cannot set the header."""
    if CONSOLE_HEADER not in connection.headers:
        raise ForbiddenError(
            f"a console session requires the {CONSOLE_HEADER} header to make changes",
            code="missing_console_header",
        )


def _is_loopback_host(host: str) -> bool:
    try:
        return urlsplit(f"//{host}").hostname in LOOPBACK_HOSTS
    except ValueError:
        return False
