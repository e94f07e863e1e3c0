"""Reads request bodies within size limits, and processes large ones on worker threads."""

from collections.abc import Callable
from dataclasses import dataclass

import anyio
from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MEGABYTE = 2**20
DEFAULT_MAX_BODY_BYTES = MEGABYTE
MAX_BATCH_BYTES = 64 * MEGABYTE
MAX_CONCURRENT_BATCHES = 2

BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
OPENAPI_BINARY_REQUEST = {
    "requestBody": {"required": True, "content": {"application/octet-stream": BINARY_SCHEMA}}
}


@dataclass(frozen=True, slots=True)
class BodyLimitMiddleware:
    """Responds with 413 if Content-Length, or the number of bytes received, exceeds the limit.

    The limit is checked on each read, so a route can call `set_body_limit` before reading.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        state["max_body_bytes"] = DEFAULT_MAX_BODY_BYTES
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            _check_size(int(state["headers"].get(b"content-length", 0)), state["max_body_bytes"])
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_size(received_bytes, state["max_body_bytes"])
            return message

        await self.app(scope, receive_within_limit, send)


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        # FastAPI converts any other exception raised while reading a body to a generic 400.
        raise HTTPException(413, f"request body exceeds the limit of {max_bytes // MEGABYTE} MB")


def set_body_limit(request: Request, max_bytes: int) -> None:
    request.state.max_body_bytes = max_bytes


async def read_batch(request: Request) -> bytes:
    """Return the request body, with the limit raised to `MAX_BATCH_BYTES`."""
    set_body_limit(request, MAX_BATCH_BYTES)
    return await request.body()


async def run_batch[T](request: Request, function: Callable[[], T]) -> T:
    """Call `function` on a thread. To bound memory, at most `MAX_CONCURRENT_BATCHES` run."""
    return await anyio.to_thread.run_sync(function, limiter=request.app.state.batch_limiter)


def get_media_type(request: Request) -> str:
    return parse_media_type(request.headers.get("content-type", ""))


def parse_media_type(content_type: str) -> str:
    """Return a Content-Type value in lower case, without parameters such as the charset."""
    return content_type.partition(";")[0].strip().lower()
