"""The service's exceptions, and the HTTP status of every `PicketError`."""

from typing import Any

from picket.training.core.errors import DamagedModelError, InputError, LimitError, PicketError


class AuthenticationError(PicketError):
    """The request has no valid API key or console session."""

    code = "unauthenticated"


class ForbiddenError(PicketError):
    """The caller's key does not permit the operation."""

    code = "forbidden"


class NotFoundError(PicketError):
    """The requested resource does not exist."""

    code = "not_found"


class ConflictError(PicketError):
    """The request is valid, but conflicts with the current state of the registry."""

    code = "conflict"


class MediaTypeError(PicketError):
    """The request body has an unsupported content type or encoding."""

    code = "unsupported_media_type"


class UnavailableError(PicketError):
    """The database or the server is temporarily unavailable; a retry may succeed."""

    code = "unavailable"


class DiskFullError(UnavailableError):
    """The registry's disk has no free space."""

    code = "disk_full"


class ApiError(PicketError):
    """An error response that the client received.

    `status` is the HTTP status; `code` and `details` are those of the server's error.
    """

    code = "http_error"

    def __init__(
        self, status: int, message: str, /, *, code: str | None = None, **details: Any
    ) -> None:
        super().__init__(message, code=code, **details)
        self.status = status


_STATUS_BY_ERROR_TYPE: dict[type, int] = {
    AuthenticationError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    DamagedModelError: 409,
    LimitError: 413,
    MediaTypeError: 415,
    InputError: 422,
    PicketError: 500,
    UnavailableError: 503,
    DiskFullError: 507,
}


def get_http_status(error: PicketError) -> int:
    """Return the HTTP status of `error`, from its most specific exception class."""
    if isinstance(error, ApiError):
        return error.status
    return next(filter(None, map(_STATUS_BY_ERROR_TYPE.get, type(error).__mro__)))
