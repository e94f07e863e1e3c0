"""Routes of the Open Inference Protocol (KServe V2), for connection models."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Request, Response

from picket.app.api import inference_protocol as protocol
from picket.app.api.bodies import MAX_BATCH_BYTES, read_batch, run_batch
from picket.app.api.dependencies import (
    DatabaseDep,
    ModelCacheDep,
    MonitorDep,
    NameInPath,
    NumberInPath,
    ScoreCaller,
)
from picket.app.api.middleware.fast_path import FastPathHandler, FastPathRequest
from picket.app.errors import MediaTypeError, UnavailableError
from picket.app.monitoring.monitor import Monitor
from picket.app.registry.cache import ServedModel
from picket.app.registry.models import MODELS
from picket.app.runtime import Runtime

INFER_PATH_PATTERN = re.compile(r"/v2/models/([^/]+)(?:/versions/([1-9][0-9]{0,8}))?/infer")

JsonLength = Annotated[
    int | None,
    Header(
        alias="Inference-Header-Content-Length",
        ge=0,
        le=MAX_BATCH_BYTES,
        description="The number of bytes of JSON, if binary tensor data follows it.",
    ),
]

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


@router.get("/health/live")
@router.get("/health/ready")
async def check_server_health() -> protocol.ServerHealth:
    return protocol.ServerHealth()


@router.get("")
async def show_server_metadata(caller: ScoreCaller) -> protocol.ServerMetadata:
    version = metadata.version("picket-ids")
    return protocol.ServerMetadata(name="picket", version=version, extensions=[])


def _get_live_model(name: NameInPath, caller: ScoreCaller, models: ModelCacheDep) -> ServedModel:
    return models.get_model(name)


def _get_model_version(
    name: NameInPath, version: NumberInPath, caller: ScoreCaller, models: ModelCacheDep
) -> ServedModel:
    return models.get_model(name, version)


def _add_model_routes(path: str, get_model: Callable[..., ServedModel]) -> None:
    """Add the readiness, metadata and inference routes under `path`."""
    model_dependency: Any = Depends(get_model)

    @router.get(f"{path}/ready")
    async def check_model_readiness(
        served_model: ServedModel = model_dependency,
    ) -> protocol.ModelReadiness:
        return protocol.ModelReadiness(name=served_model.name)

    @router.get(path)
    def show_model_metadata(
        database: DatabaseDep, served_model: ServedModel = model_dependency
    ) -> protocol.ModelMetadata:
        name, model = served_model.name, served_model.model
        # Clients request metadata before inference, so it must work during a database outage.
        versions = [str(served_model.version)]
        with suppress(UnavailableError), database.begin_read() as session:
            versions = [str(row.number) for row in MODELS.get_model(session, name).versions]
        input_datatypes = {
            feature.name: "FP64" if feature.kind == "number" else "BYTES"
            for feature in model.schema.features
        }
        return protocol.ModelMetadata(
            name=name,
            versions=versions,
            platform="picket",
            inputs=_describe_tensors(input_datatypes),
            outputs=_describe_tensors(protocol.get_output_datatypes(model.classes)),
        )

    @router.post(
        f"{path}/infer",
        response_model=protocol.InferenceResponse,
        openapi_extra={"requestBody": protocol.describe_request_body()},
    )
    async def run_inference(
        request: Request,
        monitor: MonitorDep,
        json_length: JsonLength = None,
        served_model: ServedModel = model_dependency,
    ) -> Response:
        """Score one tensor per feature, or one matrix whose columns are in schema order."""
        encoding = request.headers.get("content-encoding", "identity")
        if encoding != "identity":
            raise MediaTypeError(
                f"Content-Encoding is {encoding!r}; send the request uncompressed",
                code="unsupported_encoding",
            )
        body = await read_batch(request)
        score_body = partial(_score_body, served_model, monitor, body, json_length)
        return Response(await run_batch(request, score_body), media_type="application/json")


def _describe_tensors(datatypes: dict[str, str]) -> list[protocol.TensorMetadata]:
    return [
        protocol.TensorMetadata(name=name, datatype=datatype, shape=[-1])
        for name, datatype in datatypes.items()
    ]


def _score_body(
    served_model: ServedModel, monitor: Monitor, body: bytes, json_length: int | None
) -> bytes:
    """Decode and score an inference request, and return the JSON response."""
    request, table = protocol.decode_request(served_model, body, json_length)
    parameters = request.parameters or protocol.RequestParameters()
    verdicts = served_model.model.score_table(table, parameters.detector)
    response_body = protocol.encode_response(served_model, request, verdicts, table.warnings)
    monitor.record_verdicts(served_model, table, verdicts)
    return response_body


def _handle_fast_path(runtime: Runtime, request: FastPathRequest) -> bytes | None:
    match = INFER_PATH_PATTERN.fullmatch(request.path)
    has_binary_data = b"inference-header-content-length" in request.headers
    if match is None or has_binary_data or b"content-encoding" in request.headers:
        return None
    served_model = runtime.models.get_cached_model(match[1], int(match[2]) if match[2] else None)
    return _score_body(served_model, runtime.monitor, request.body, None) if served_model else None


FAST_PATH_HANDLER = FastPathHandler("/v2/models/{name}/infer", _handle_fast_path)

_add_model_routes("/models/{name}", _get_live_model)
_add_model_routes("/models/{name}/versions/{version}", _get_model_version)
