"""Name rules and enumerations of the API. The CLI imports them, so pydantic is not used here."""

import re
from enum import StrEnum

from picket.training.core.errors import InputError

DEFAULT_MODEL = "default"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"
MAX_INT32 = 2**31 - 1
"""The maximum version number or row id: the limit of PostgreSQL's `integer` type."""


def validate_name(name: str) -> str:
    """Return `name` if it is a valid model, key or sensor name; otherwise raise `InputError`."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"invalid name {name!r}: use up to 64 letters, digits and . _ @ -, "
            "starting with a letter or digit",
            code="invalid_name",
            name=name,
        )
    return name


class AlertKind(StrEnum):
    CONNECTION = "connection"
    MASQUERADE = "masquerade"
    GAP = "gap"
    HEALTH = "health"


class AlertStatus(StrEnum):
    """The state of an alert.

    `true` and `false` mean true positive and false positive. `watching` is a detection of low
    severity, which is stored but not notified.
    """

    OPEN = "open"
    TRUE = "true"
    FALSE = "false"
    SUPPRESSED = "suppressed"
    WATCHING = "watching"
    WITHDRAWN = "withdrawn"


class TriageStatus(StrEnum):
    """The alert statuses that an analyst can set."""

    TRUE = "true"
    FALSE = "false"
    OPEN = "open"


class Severity(StrEnum):
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"

    def list_at_least(self) -> list[Severity]:
        """Return this severity and all higher ones, in ascending order."""
        levels = list(Severity)
        return levels[levels.index(self) :]


class EndpointSide(StrEnum):
    """The connection endpoint that a suppression matches."""

    SOURCE = "source"
    TARGET = "target"


class AlertOrder(StrEnum):
    """`newest` sorts by descending id; `urgency` by severity, then by the detector's priority."""

    NEWEST = "newest"
    URGENCY = "urgency"


class ExportFormat(StrEnum):
    CSV = "csv"
    JSON = "json"
