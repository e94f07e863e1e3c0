"""Scopes and the authenticated caller. The CLI imports this module, so it must not use pydantic."""

import getpass
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase

from picket.app.errors import ForbiddenError


class Scope(StrEnum):
    """The permission level of an API key."""

    INGEST = "ingest"
    SCORE = "score"
    READ = "read"
    TRIAGE = "triage"
    ADMIN = "admin"


GRANTED_SCOPES = {
    Scope.INGEST: {Scope.INGEST},
    Scope.SCORE: {Scope.SCORE},
    Scope.READ: {Scope.SCORE, Scope.READ},
    Scope.TRIAGE: {Scope.SCORE, Scope.READ, Scope.TRIAGE},
    Scope.ADMIN: set(Scope),
}


@dataclass(frozen=True, slots=True)
class Caller:
    """The name and permissions of an API key, or of a local user.

    If `sensors` or `users` is not empty, the caller may submit data only for the listed sensors
    and for users that match a listed pattern. The `require_*` methods raise `ForbiddenError`.
    """

    name: str
    scope: Scope
    sensors: tuple[str, ...] = ()
    users: tuple[str, ...] = ()

    @property
    def is_restricted(self) -> bool:
        return bool(self.sensors or self.users)

    def has_scope(self, scope: Scope) -> bool:
        return scope in GRANTED_SCOPES[self.scope]

    def require_scope(self, scope: Scope) -> None:
        if not self.has_scope(scope):
            raise ForbiddenError(
                f"the operation requires the {scope} scope; the key has the {self.scope} scope",
                code="insufficient_scope",
                required_scope=scope,
            )

    def require_sensor(self, sensor: str) -> None:
        if self.is_restricted and sensor not in self.sensors:
            raise ForbiddenError(
                f"the key is not permitted to submit data for sensor {sensor!r}",
                code="sensor_not_permitted",
                sensor=sensor,
            )

    def require_user(self, user: str) -> None:
        is_listed = any(is_user_match(user, pattern) for pattern in self.users)
        if self.is_restricted and not is_listed:
            # Older releases of `picket follow` search this message for repr(user).
            raise ForbiddenError(
                f"the key is not permitted to submit data for user {user!r}",
                code="user_not_permitted",
                user=user,
            )


def is_user_match(user: str, pattern: str) -> bool:
    """Return whether `user` matches `pattern`, in which `*` and `?` are the only wildcards."""
    return fnmatchcase(user, pattern.replace("[", "[[]"))


def get_local_caller() -> Caller:
    """Return the admin caller `local:LOGIN`, for commands that open the registry directly."""
    try:
        login = getpass.getuser()
    except KeyError, OSError:
        # A container may run under a uid that has no name.
        login = "unnamed"
    return Caller(f"local:{login}", Scope.ADMIN)
