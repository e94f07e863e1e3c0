"""The metadata of a command history: its user name and the type of log that it came from."""

import re
from typing import Literal

from picket.training.core.errors import InputError

MAX_USER_NAME_LENGTH = 128
USER_NAME_PATTERN = r"^[^/\x00-\x1f\x7f-\x9f]+$"
"""Excludes `/` and control characters; allows names such as `j.doe@corp` and `CORP\\jdoe`."""

CommandSource = Literal["plain", "shell", "auditd"]
"""The type of log that a history came from.

`shell` records built-ins but not child processes. `auditd` records child processes but not
built-ins. `plain` means that the type is unknown.
"""

EventId = tuple[float, int]
"""The Unix time and serial number of an audit event. Later events compare greater."""


def get_common_source(sources: set[CommandSource]) -> CommandSource | None:
    """Return the source compatible with all `sources`, or None if both known types are present."""
    known_sources = sources - {"plain"}
    return None if len(known_sources) > 1 else next(iter(known_sources), "plain")


def validate_user_name(name: str) -> str:
    """Return `name` if it is a valid user name, else raise `InputError`."""
    is_too_long = len(name) > MAX_USER_NAME_LENGTH
    if is_too_long or not re.match(USER_NAME_PATTERN, name) or not name.isprintable():
        raise InputError(
            f"invalid user name {name[:MAX_USER_NAME_LENGTH]!r}: expected 1 to "
            f"{MAX_USER_NAME_LENGTH} printable characters other than /",
            code="invalid_user_name",
        )
    return name
