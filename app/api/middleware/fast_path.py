"""Serves small scoring requests without FastAPI, whose overhead exceeds the scoring time."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from starlette import types as asgi

from picket.app.runtime import Runtime
from picket.app.schemas.access import Scope

MAX_FAST_PATH_BYTES = 128 * 1024
"""Scoring a larger body would block the event loop for too long, so it runs on a thread."""
JSON_HEADER = (b"content-type", b"application/json")


@dataclass(slots=True)
class FastPathRequest:
    path: str
    query_string: bytes
    headers: Mapping[bytes, bytes]
    body: bytes

    @property
    def content_type(self) -> str:
        return self.headers.get(b"content-type", b"").decode("latin-1")


@dataclass(frozen=True)
class FastPathHandler:
    """A faster implementation of a POST route that requires the score scope.

    Attributes:
        route: The route template. The handler receives all paths with the same first segment.
        handle_request: Runs on the event loop, so it must not query the database. It returns the
            JSON body of a 200 response, or None to pass the request to FastAPI. It may raise
            only the `PicketError` that the FastAPI route would raise.
    """

    route: str
    handle_request: Callable[[Runtime, FastPathRequest], bytes | None]


class FastPathMiddleware:
    """Passes each small, authorised POST request to its `FastPathHandler`, if it has one."""

    def __init__(
        self, app: asgi.ASGIApp, runtime: Runtime, handlers: Iterable[FastPathHandler]
    ) -> None:
        self._app = app
        self._runtime = runtime
        self._handlers = {_get_first_segment(handler.route): handler for handler in handlers}

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        handler = self._select_handler(scope)
        if handler is None:
            await self._app(scope, receive, send)
            return
        message = await _receive_body(receive)
        response_body = self._run_handler(handler, scope, message)
        if response_body is None:
            await self._app(scope, _prepend_message(message, receive), send)
            return
        headers = [(b"content-length", b"%d" % len(response_body)), JSON_HEADER]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": response_body})

    def _select_handler(self, scope: asgi.Scope) -> FastPathHandler | None:
        caller = scope["state"]["caller"]
        content_length = int(scope["state"]["headers"].get(b"content-length", 0))
        is_small_post = scope["method"] == "POST" and 0 < content_length <= MAX_FAST_PATH_BYTES
        if is_small_post and caller and caller.has_scope(Scope.SCORE):
            return self._handlers.get(_get_first_segment(scope["path"]))
        return None

    def _run_handler(
        self, handler: FastPathHandler, scope: asgi.Scope, message: asgi.Message
    ) -> bytes | None:
        """Return the handler's response body, or None if FastAPI must handle the request."""
        if message["type"] != "http.request":
            return None
        state = scope["state"]
        request = FastPathRequest(
            scope["path"], scope["query_string"], state["headers"], message["body"]
        )
        # `route` labels the metrics. It is set before the call, so that errors also have it.
        state["route"] = handler.route
        response_body = handler.handle_request(self._runtime, request)
        if response_body is None:
            del state["route"]
        return response_body


def _get_first_segment(path: str) -> str:
    return path[1:].partition("/")[0]


async def _receive_body(receive: asgi.Receive) -> asgi.Message:
    """Return the complete body as one message, or the disconnect message if it is incomplete."""
    body = b""
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if not message.get("more_body"):
            return {"type": "http.request", "body": body}
    return message


def _prepend_message(message: asgi.Message, receive: asgi.Receive) -> asgi.Receive:
    """Return a `receive` callable that returns `message` first, then delegates to `receive`."""
    pending = [message]

    async def receive_message() -> asgi.Message:
        return pending.pop() if pending else await receive()

    return receive_message
