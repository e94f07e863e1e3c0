"""Assembles the ASGI application: middleware, FastAPI routes and the OpenAPI document."""

import copy
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import anyio
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Receive, Scope, Send

from picket.app.api.bodies import MAX_CONCURRENT_BATCHES, BodyLimitMiddleware
from picket.app.api.console import add_console
from picket.app.api.middleware.authentication import (
    AuthenticationMiddleware,
    Authenticator,
    KeyAuthenticator,
)
from picket.app.api.middleware.context import RequestContextMiddleware
from picket.app.api.middleware.fast_path import FastPathMiddleware
from picket.app.api.problems import PROBLEM_RESPONSES, Problem, add_error_handlers
from picket.app.api.routes import (
    alerts,
    baselines,
    connections,
    jobs,
    keys,
    models,
    monitoring,
    sensors,
    users,
    v2,
)
from picket.app.registry.cache import ModelCache
from picket.app.runtime import Runtime
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.app.schemas.jobs import MAX_UPLOAD_BYTES
from picket.training.data.schema import KDD_SCHEMA, build_example_record
from picket.training.tabular.records import MAX_RECORDS, build_record_json_schema

DESCRIPTION = """
Scores connection records and blocks of commands, and explains each verdict.

Create an API key with `picket keys create NAME --scope SCOPE` and send it as
`Authorization: Bearer KEY`. `picket demo` requires no key. Errors are RFC 9457 problem documents.
"""
ROUTE_MODULES = (connections, users, baselines, models, alerts, jobs, keys, sensors, monitoring, v2)
FAST_PATH_HANDLERS = (connections.FAST_PATH_HANDLER, users.FAST_PATH_HANDLER, v2.FAST_PATH_HANDLER)


@dataclass(frozen=True, slots=True)
class Application:
    """The ASGI application. HTTP requests pass through `middleware`, which wraps `api`."""

    runtime: Runtime
    api: FastAPI
    middleware: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.middleware if scope["type"] == "http" else self.api
        await app(scope, receive, send)


def create_app(
    runtime: Runtime,
    authenticator: Authenticator | None = None,
    *,
    max_upload_bytes: int = MAX_UPLOAD_BYTES,
) -> Application:
    """Build the application. Its lifespan runs the background tasks of `runtime`.

    Args:
        runtime: The database, caches and monitor that the routes use.
        authenticator: Identifies callers. Default: API keys and console sessions.
        max_upload_bytes: The size limit of a dataset upload.
    """
    authenticator = authenticator or KeyAuthenticator(runtime.keys, runtime.database)
    api = _create_api(runtime, max_upload_bytes)
    # Innermost first. They wrap FastAPI so that the fast path also skips its own middleware.
    app: ASGIApp = BodyLimitMiddleware(api)
    app = FastPathMiddleware(app, runtime, FAST_PATH_HANDLERS)
    app = AuthenticationMiddleware(app, authenticator)
    app = RequestContextMiddleware(app, runtime.monitor.request_recorder)
    return Application(runtime, api, app)


def _create_api(runtime: Runtime, max_upload_bytes: int) -> FastAPI:
    @asynccontextmanager
    async def run_lifespan(api: FastAPI) -> AsyncIterator[None]:
        with runtime.run_background_tasks():
            yield

    api = FastAPIOffline(
        title="Picket",
        version=metadata.version("picket-ids"),
        description=DESCRIPTION,
        lifespan=run_lifespan,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
    )
    api.state.runtime = runtime
    api.state.max_upload_bytes = max_upload_bytes
    api.state.batch_limiter = anyio.CapacityLimiter(MAX_CONCURRENT_BATCHES)
    add_error_handlers(api)
    for module in ROUTE_MODULES:
        api.include_router(module.router, responses=PROBLEM_RESPONSES)
    add_console(api)
    build_document = api.openapi
    api.openapi = lambda: _extend_openapi(build_document(), runtime.models)  # type: ignore[method-assign]
    return api


def _extend_openapi(base_document: dict[str, Any], model_cache: ModelCache) -> dict[str, Any]:
    """Return a copy with the problem schema and the record schema of the live default model."""
    served_model = model_cache.get_cached_model(DEFAULT_MODEL)
    schema = served_model.model.schema if served_model else KDD_SCHEMA
    document = copy.deepcopy(base_document)
    document["components"]["schemas"] |= {
        "Problem": Problem.model_json_schema(),
        "Record": build_record_json_schema(schema),
    }
    request_body = _describe_classify_body(build_example_record(schema))
    document["paths"]["/classify"]["post"]["requestBody"] = request_body
    return document


def _describe_classify_body(example: dict[str, str | float]) -> dict[str, Any]:
    record = {"$ref": "#/components/schemas/Record"}
    records = {"type": "array", "items": record, "maxItems": MAX_RECORDS}
    envelope = {"type": "object", "properties": {"records": records}, "required": ["records"]}
    csv_lines = [",".join(example), ",".join(map(str, example.values()))]
    return {
        "required": True,
        "content": {
            "application/json": {
                "schema": {"anyOf": [envelope, records, record]},
                "examples": {
                    "objects": {"value": {"records": [example]}},
                    "arrays in schema order": {"value": {"records": [list(example.values())]}},
                    "a single record": {"value": example},
                },
            },
            "application/x-ndjson": {"schema": {"type": "string"}, "example": json.dumps(example)},
            "text/csv": {"schema": {"type": "string"}, "example": "\n".join(csv_lines)},
        },
    }
