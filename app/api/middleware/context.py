"""The outermost middleware: request ids, common response headers and request metrics."""

import itertools
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from picket.app.api.problems import build_error_response
from picket.app.core.logs import current_request_id
from picket.app.monitoring.metrics import RequestRecorder
from picket.training.core.errors import PicketError

NOSNIFF_HEADER = (b"x-content-type-options", b"nosniff")


class RequestContextMiddleware:
    """Assigns a request id, records the request, and renders the errors of inner middleware.

    It sets `request_id` and `headers` (a dict of the raw headers) in the request state. Inner
    middleware sets `caller`, and `route` if it responds without FastAPI's router.
    """

    def __init__(self, app: ASGIApp, recorder: RequestRecorder) -> None:
        self._app = app
        self._recorder = recorder
        process_token = secrets.token_hex(4)
        self._request_ids = map(f"{process_token}-{{:x}}".format, itertools.count(1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        state = scope.setdefault("state", {})
        state["request_id"] = request_id = next(self._request_ids)
        state["headers"] = dict(scope["headers"])
        current_request_id.set(request_id)
        status = 500

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                id_header = (b"x-request-id", request_id.encode())
                message["headers"] = [*message.get("headers", ()), id_header, NOSNIFF_HEADER]
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except PicketError as error:
            await build_error_response(scope, error)(scope, receive, send_with_headers)
        finally:
            route = state.get("route") or getattr(scope.get("route"), "path", "unrouted")
            seconds = time.perf_counter() - start_time
            labels = (scope["method"], route, status)
            self._recorder.record_request(request_id, labels, seconds, state.get("caller"))
