"""Renders errors as RFC 9457 problem documents."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette import types as asgi
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from picket.app.errors import MediaTypeError, UnavailableError, get_http_status
from picket.app.schemas.access import Caller, Scope
from picket.training.core.errors import InputError, PicketError

MEDIA_TYPE = "application/problem+json"
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}
MAX_VALIDATION_ERRORS = 5
_TRAINING_HINT = "To train a model on this input, run `picket train connections FILE --model NAME`."
HINTS_BY_CODE = {
    "missing_features": _TRAINING_HINT,
    "missing_window_features": f"Send raw sensor log lines to /ingest. {_TRAINING_HINT}",
}
"""Appended to the messages of `picket.training`, which names no route or command."""

_OPENAPI_CONTENT = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
PROBLEM_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request was rejected.", "content": _OPENAPI_CONTENT},
    "5XX": {
        "description": "The registry is down (503) or full (507).",
        "content": _OPENAPI_CONTENT,
    },
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="A human-readable message. Its wording may change.")
    code: str = Field(description="A stable identifier of the cause, for programs.")
    details: dict[str, Any] = Field(description="Values specific to `code`, such as a column.")


def build_error_response(
    scope: asgi.Scope,
    error: PicketError,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    """Return the problem document for a request. `status` defaults to that of `error`."""
    status = status or get_http_status(error)
    message = _format_message(error, scope["state"].get("caller"))
    problem = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        # The message may quote a lone surrogate from the request, which is not valid Unicode.
        detail=message.encode(errors="backslashreplace").decode(),
        code=error.code,
        # The round trip converts NaN and infinity, which JSON does not allow, to strings.
        details=json.loads(json.dumps(error.details, default=str), parse_constant=str),
    )
    document = dict(problem)
    if scope["path"].startswith("/v2"):
        # Open Inference Protocol clients read the message from this member.
        document["error"] = problem.detail
    headers = headers or HEADERS_BY_STATUS.get(status)
    return Response(json.dumps(document, separators=(",", ":")), status, headers, MEDIA_TYPE)


def _format_message(error: PicketError, caller: Caller | None) -> str:
    # A database driver's message names hosts, ports, accounts and paths.
    if error.code == UnavailableError.code and not (caller and caller.has_scope(Scope.ADMIN)):
        return "the registry is unavailable; the server log has the cause"
    if hint := HINTS_BY_CODE.get(error.code):
        return f"{str(error).removesuffix('.')}. {hint}"
    return str(error)


def add_error_handlers(api: FastAPI) -> None:
    """Render every exception that a route raises as a problem document."""
    error_types = (PicketError, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    for error_type in error_types:
        api.add_exception_handler(error_type, _handle_exception)


async def _handle_exception(request: Request, exception: Exception) -> Response:
    scope = request.scope
    match exception:
        case PicketError():
            return build_error_response(scope, exception)
        case RequestValidationError():
            return build_error_response(scope, _convert_validation_error(exception))
        case HTTPException(status_code=status):
            error = PicketError(exception.detail, code=HTTPStatus(status).name.lower())
            return build_error_response(scope, error, status, exception.headers)
        case ClientDisconnect():
            message = "the connection closed before the request body was complete"
            return build_error_response(scope, PicketError(message, code="incomplete_body"), 400)
        case _:
            message = f"internal error; see request {request.state.request_id} in the server log"
            return build_error_response(scope, PicketError(message, code="internal_error"))


def _convert_validation_error(exception: RequestValidationError) -> PicketError:
    """Name the invalid fields, but not their values, which may be commands with passwords."""
    if isinstance(exception.body, bytes):
        return MediaTypeError("the request body requires Content-Type: application/json")
    fields, messages = [], []
    for error in exception.errors()[:MAX_VALIDATION_ERRORS]:
        field = ".".join(map(str, error["loc"]))
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "union_tag_not_found":
            message = f"{error['ctx']['discriminator']} is required"
        fields.append(field)
        messages.append(f"{field}: {message}")
    return InputError("; ".join(messages), code="invalid_request", fields=fields)
