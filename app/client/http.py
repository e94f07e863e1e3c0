"""The client's transport layer, which translates httpx's errors into Picket's exceptions."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote
lazy import asyncio

import httpx
from pydantic import BaseModel, ValidationError

from picket.app.errors import ApiError, UnavailableError
from picket.training.core.errors import InputError

REQUEST_TIMEOUT = httpx.Timeout(300, connect=10)


class HttpSession:
    """An authenticated connection pool for one server."""

    def __init__(self, url: str, key: str | None, transport: httpx.BaseTransport | None) -> None:
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("key must contain only printable ASCII characters", code="invalid_key")
        if not url.lower().startswith(("http://", "https://")):
            raise InputError("url must begin with http:// or https://", code="invalid_url")
        try:
            self._client = httpx.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {key}"} if key else None,
                timeout=REQUEST_TIMEOUT,
                transport=transport,
            )
        except httpx.InvalidURL as error:
            raise InputError(f"url is invalid: {error}", code="invalid_url") from error
        except OSError as error:
            raise InputError(
                f"cannot read the certificates in SSL_CERT_FILE: {error}",
                code="invalid_certificate",
            ) from error

    def send_request(
        self, method: str, path: str, *, params: Mapping[str, Any] | None = None, **options: Any
    ) -> httpx.Response:
        """Send a request and return its successful response.

        Query parameters whose value is None are omitted. `options` are passed to httpx.
        """
        query = {name: value for name, value in (params or {}).items() if value is not None}
        try:
            response = self._client.request(method, path, params=query, **options)
        except httpx.RequestError as error:
            server = self._client.base_url.netloc.decode()
            raise UnavailableError(f"no response from {server}: {error}") from error
        if not response.is_success:
            raise _build_api_error(response)
        return response

    def request_model[Model: BaseModel](
        self, response_type: type[Model], method: str, path: str, **options: Any
    ) -> Model:
        """Send a request and parse its JSON response as `response_type`."""
        response = self.send_request(method, path, **options)
        try:
            return response_type.model_validate_json(response.content)
        except ValidationError as error:
            message = f"the response to {method} {path} does not match Picket's API schema"
            raise ApiError(502, message, code="invalid_response") from error

    def close(self) -> None:
        self._client.close()


class InProcessTransport(httpx.BaseTransport):
    """A synchronous transport that calls an ASGI application directly, with no socket.

    `on_close` is called when the transport closes, to release the application's resources.
    """

    def __init__(self, app: Callable[..., Awaitable[None]], on_close: Callable[[], None]) -> None:
        self._transport = httpx.ASGITransport(app)
        self._on_close = on_close
        self._runner = asyncio.Runner()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return self._runner.run(self._call_application(request))

    def close(self) -> None:
        self._runner.close()
        self._on_close()

    async def _call_application(self, request: httpx.Request) -> httpx.Response:
        async def stream_body() -> AsyncIterator[bytes]:
            assert isinstance(request.stream, httpx.SyncByteStream)
            for chunk in request.stream:
                yield chunk

        async_request = httpx.Request(
            request.method, request.url, headers=request.headers, content=stream_body()
        )
        response = await self._transport.handle_async_request(async_request)
        content = await response.aread()
        return httpx.Response(response.status_code, headers=response.headers, content=content)


def quote_path_segment(name: str) -> str:
    """Percent-encode `name` as one path segment. Dots are encoded so that `..` is not resolved."""
    return quote(name, safe="").replace(".", "%2E")


def _build_api_error(response: httpx.Response) -> ApiError:
    """Convert an error response, which is a problem document unless a proxy produced it."""
    status = response.status_code
    if response.headers.get("content-type") != "application/problem+json":
        return ApiError(status, f"the server returned {status} {response.reason_phrase}")
    problem = response.json()
    error = ApiError(status, problem["detail"], code=problem.get("code"))
    error.details = problem.get("details") or {}
    return error
