"""The library's exceptions. `picket.app.errors` adds those of the service."""

from typing import Any


class PicketError(Exception):
    """The base class of every error that Picket reports to a user.

    Programs branch on `code` and `details`, never on the message.

    Attributes:
        code: A stable snake_case identifier of the cause. Each subclass has a default.
        details: JSON values that describe the cause, such as `line_number`, `column` or `user`.
            `option` names the parameter that resolves the error.
    """

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, **details: Any) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.details = details


class InputError(PicketError, ValueError):
    """Invalid data or an invalid parameter. The message names the location and the cause."""

    code = "invalid_input"


class LimitError(PicketError):
    """Input that exceeds a documented limit of size, nesting or rate."""

    code = "limit_exceeded"


class DamagedModelError(PicketError):
    """A stored model that fails its checksum, or that this release cannot read."""

    code = "damaged_model"
