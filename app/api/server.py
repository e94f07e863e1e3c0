"""Runs the application under uvicorn. On SIGINT or SIGTERM, requests in progress complete."""

import asyncio
import gc
import socket
import sys
from pathlib import Path
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from picket.app.api.application import Application, create_app
from picket.app.api.middleware.authentication import Authenticator
from picket.app.core.logs import configure_logging
from picket.app.core.settings import load_settings
from picket.app.monitoring.metrics import create_metrics_directory
from picket.app.runtime import Runtime
from picket.app.sinks.configuration import load_sinks

GIL_SWITCH_INTERVAL_SECONDS = 0.0005
"""How long a thread that scores a batch can hold the GIL while the event loop waits for it."""
UVICORN_OPTIONS: dict[str, Any] = {
    "http": f"{__name__}:WriteCoalescingProtocol",
    "lifespan": "on",
    "ws": "none",
    "log_config": None,
    "access_log": False,
    "server_header": False,
    "timeout_graceful_shutdown": 30,
}


def run_server(
    host: str, port: int, workers: int, certificate: Path | None, private_key: Path | None
) -> None:
    """Serve the configured registry in `workers` processes, with TLS if `certificate` is set."""
    # Validated here, because uvicorn reports an error in a worker's start-up as a traceback.
    load_sinks(load_settings())
    with create_metrics_directory():
        uvicorn.run(
            f"{__name__}:{create_worker_app.__name__}",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            ssl_certfile=certificate,
            ssl_keyfile=private_key,
            **UVICORN_OPTIONS,
        )


def run_server_on_socket(
    listener: socket.socket, runtime: Runtime, authenticator: Authenticator | None = None
) -> None:
    """Serve `runtime` in this process, on a socket that is already bound."""
    app = create_app(runtime, authenticator)
    _tune_interpreter()
    uvicorn.Server(uvicorn.Config(app, **UVICORN_OPTIONS)).run([listener])


def create_worker_app() -> Application:
    """Build the application of one uvicorn worker process from the environment."""
    configure_logging()
    app = create_app(Runtime(load_settings()))
    _tune_interpreter()
    return app


def _tune_interpreter() -> None:
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    # A full garbage collection over every imported library's objects would pause all requests.
    gc.freeze()


class WriteCoalescingProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, sending the headers and the body of a response in one write.

    uvicorn writes them separately. Each write is a system call and a packet, and takes about as
    long as scoring one record.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _BufferedTransport(transport, self.loop)))


class _BufferedTransport:
    """Wraps a transport and buffers its writes until the next iteration of the event loop."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._chunks: list[bytes] = []
        self.is_closing = transport.is_closing

    def write(self, chunk: bytes) -> None:
        if not self._chunks:
            self._loop.call_soon(self._flush_chunks)
        self._chunks.append(chunk)

    def close(self) -> None:
        self._flush_chunks()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush_chunks(self) -> None:
        chunks, self._chunks = self._chunks, []
        if chunks and not self._transport.is_closing():
            self._transport.writelines(chunks)
