"""Routes that score connections: `/classify` is stateless, and `/ingest` creates alerts."""

from functools import lru_cache, partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams

from picket.app.alerts.store import record_gap
from picket.app.api.bodies import get_media_type, parse_media_type, read_batch, run_batch
from picket.app.api.dependencies import (
    DatabaseDep,
    IngestCaller,
    ModelCacheDep,
    MonitorDep,
    ScoreCaller,
)
from picket.app.api.middleware.fast_path import (
    MAX_FAST_PATH_BYTES,
    FastPathHandler,
    FastPathRequest,
)
from picket.app.errors import MediaTypeError
from picket.app.monitoring.monitor import Monitor
from picket.app.registry.cache import ServedModel
from picket.app.runtime import Runtime
from picket.app.schemas.connections import (
    Classification,
    ClassifyQuery,
    IngestQuery,
    IngestResponse,
    LogGapCreate,
)
from picket.app.schemas.constants import DEFAULT_MODEL, NAME_PATTERN
from picket.app.schemas.results import build_results
from picket.training.core.errors import InputError
from picket.training.data.table import Table
from picket.training.tabular.records import RecordDecoder
lazy from picket.app.ingest.service import ingest_batch

CLASSIFY_ROUTE = "/classify"
SLICE_ROW_COUNT = 2048
"""Rows scored and encoded per step. Other threads can take the GIL between steps."""
CURL_DEFAULT_MEDIA_TYPE = "application/x-www-form-urlencoded"
JSON_MEDIA_TYPES = ("application/json", "", CURL_DEFAULT_MEDIA_TYPE)
NDJSON_MEDIA_TYPES = ("application/x-ndjson", "application/ndjson", "application/jsonl")
EXAMPLE_LOG_LINE = (
    '{"ts":1767600000.5,"uid":"C1","id.orig_h":"10.0.1.12","id.orig_p":50123,'
    '"id.resp_h":"10.0.0.53","id.resp_p":53,"proto":"udp","service":"dns","duration":0.01,'
    '"orig_bytes":40,"resp_bytes":120,"conn_state":"SF","history":"Dd","orig_pkts":1,'
    '"orig_ip_bytes":68,"resp_pkts":1,"resp_ip_bytes":148}\n'
)
OPENAPI_INGEST_BODY = {
    "content": {"text/plain": {"schema": {"type": "string"}, "example": EXAMPLE_LOG_LINE}}
}

_encode_json = msgspec.json.Encoder().encode

router = APIRouter()


@router.post(CLASSIFY_ROUTE, response_model=Classification, tags=["Scoring"])
async def classify_records(
    request: Request,
    query: Annotated[ClassifyQuery, Query()],
    caller: ScoreCaller,
    models: ModelCacheDep,
    monitor: MonitorDep,
) -> Response:
    """Score up to 100,000 connection records or 64 MB, with no side effects.

    The fields shown are those of the live `default` model. For another model, see `record` in
    `GET /models/{name}/versions/{version}`.
    """
    served_model = models.get_cached_model(query.model, query.version)
    if served_model is None:
        served_model = await run_in_threadpool(models.get_model, query.model, query.version)
    body = await read_batch(request)
    score_body = partial(_score_body, served_model, monitor, query, get_media_type(request), body)
    is_small = len(body) <= MAX_FAST_PATH_BYTES
    response_body = score_body() if is_small else await run_batch(request, score_body)
    return Response(response_body, media_type="application/json")


@router.post("/ingest", openapi_extra={"requestBody": OPENAPI_INGEST_BODY}, tags=["Alerts"])
async def ingest_logs(
    request: Request,
    query: Annotated[IngestQuery, Query()],
    caller: IngestCaller,
    database: DatabaseDep,
    models: ModelCacheDep,
    monitor: MonitorDep,
) -> IngestResponse:
    """Add a sensor's traffic to its window, from which the detectors raise alerts.

    The body is up to 64 MB, optionally compressed: complete lines of Zeek's logs, Suricata's EVE
    or a flow export, a packet capture or, for a model trained on a table, CSV or NDJSON. No model
    is required. The response is sent after the batch is committed. A repeated connection is
    counted once.
    """
    caller.require_sensor(query.sensor)
    body = await read_batch(request)
    if get_media_type(request) == CURL_DEFAULT_MEDIA_TYPE:
        _reject_stripped_newlines(body)

    def ingest_body() -> IngestResponse:
        return ingest_batch(
            database,
            monitor,
            models.get_model(query.model) if query.model else models.find_model(DEFAULT_MODEL),
            body,
            sensor=query.sensor,
            batch_id=query.id,
            is_model_optional=query.model is None,
            models=models,
        )

    return await run_batch(request, ingest_body)


@router.post("/ingest/gaps", status_code=204, tags=["Alerts"])
def report_log_gap(
    payload: LogGapCreate,
    caller: IngestCaller,
    database: DatabaseDep,
    sensor: Annotated[str, Query(pattern=NAME_PATTERN)] = "default",
) -> None:
    """Raise an alert for a part of a log that was lost before it could be sent."""
    # A key that is restricted only to users has no sensor name, but also reports lost audit logs.
    if caller.sensors:
        caller.require_sensor(sensor)
    with database.begin_write() as session:
        record_gap(session, sensor, payload)


def _reject_stripped_newlines(body: bytes) -> None:
    if b"\n" not in body and (body.find(b"#fields") > 0 or b'}{"' in body):
        raise InputError(
            "request body contains several records but no newline; "
            "curl -d strips newlines, so use --data-binary",
            code="missing_newlines",
        )


def _score_body(
    served_model: ServedModel, monitor: Monitor, query: ClassifyQuery, media_type: str, body: bytes
) -> bytes:
    """Decode and score the records in `body`, and return the JSON of a `Classification`."""
    model = served_model.model
    table = _decode_records(served_model.decoder, media_type, body)
    encoded_slices = []
    for rows in _split_table(table):
        verdicts = model.score_table(rows, query.detector)
        monitor.record_verdicts(served_model, rows, verdicts)
        reasons = model.explain_verdicts(rows, verdicts, query.detector) if query.explain else None
        # The brackets are removed so that the slices form one JSON array.
        encoded_slices.append(msgspec.Raw(_encode_json(build_results(verdicts, reasons))[1:-1]))
    return _encode_json(
        {
            "model": served_model.name,
            "version": served_model.version,
            "warnings": table.warnings,
            "results": encoded_slices,
        }
    )


def _decode_records(decoder: RecordDecoder, media_type: str, body: bytes) -> Table:
    if media_type in JSON_MEDIA_TYPES:
        return decoder.decode_json(body)
    if media_type in NDJSON_MEDIA_TYPES:
        return decoder.decode_ndjson(body)
    if media_type == "text/csv":
        return decoder.decode_csv(body)
    raise MediaTypeError(
        f"Content-Type is {media_type!r}; "
        "expected application/json, application/x-ndjson or text/csv",
        media_type=media_type,
    )


def _split_table(table: Table) -> list[Table]:
    if 0 < len(table) <= SLICE_ROW_COUNT:
        return [table]
    starts = range(0, len(table), SLICE_ROW_COUNT)
    return [table.take_rows(slice(start, start + SLICE_ROW_COUNT)) for start in starts]


def _handle_fast_path(runtime: Runtime, request: FastPathRequest) -> bytes | None:
    query = _parse_query(request.query_string) if request.path == CLASSIFY_ROUTE else None
    if query is None:
        return None
    served_model = runtime.models.get_cached_model(query.model, query.version)
    if served_model is None:
        return None
    media_type = parse_media_type(request.content_type)
    return _score_body(served_model, runtime.monitor, query, media_type, request.body)


@lru_cache(maxsize=256)
def _parse_query(query_string: bytes) -> ClassifyQuery | None:
    try:
        return ClassifyQuery.model_validate(dict(QueryParams(query_string)))
    except ValidationError:
        return None


FAST_PATH_HANDLER = FastPathHandler(CLASSIFY_ROUTE, _handle_fast_path)
