"""Request and response schemas for command scoring, enrolment and user profiles.

A block is 100 consecutive commands.
"""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from picket.app.schemas.common import OrmModel, PositiveInt32, PromoteFlag, RequestBody
from picket.app.schemas.constants import MAX_INT32
from picket.training.commands.metadata import (
    MAX_USER_NAME_LENGTH,
    USER_NAME_PATTERN,
    CommandSource,
    EventId,
)
from picket.training.masquerade.options import MIN_COMMANDS, EnrolOptions, Method

MAX_COMMAND_COUNT = 100_000
EXAMPLE_LINES = ["cd ~/src", "ls -l", "git status", "sudo make install", "vim notes.txt"]
_EXAMPLE_HISTORY = EXAMPLE_LINES * (MIN_COMMANDS // len(EXAMPLE_LINES) + 1)
_DEFAULTS = EnrolOptions()

UserName = Annotated[str, Field(pattern=USER_NAME_PATTERN, max_length=MAX_USER_NAME_LENGTH)]
"""Enrolment also calls `validate_user_name`, which rejects all non-printable characters."""


class CommandsRequest(RequestBody):
    commands: list[str] = Field(
        max_length=MAX_COMMAND_COUNT,
        description="Command names or command lines, oldest first.",
        examples=[EXAMPLE_LINES],
    )
    source: CommandSource = Field(
        default="plain",
        description="The source of the commands. "
        "`shell` is rejected for an `auditd` profile, and `auditd` for a `shell` profile.",
    )
    flags: bool | None = Field(
        default=None,
        description="False if the client removed flag names from `commands`. The request is "
        "then rejected if the user was enrolled with flags.",
        examples=[None],
    )


class BlockRequest(CommandsRequest):
    commands: list[str] = Field(
        max_length=MAX_COMMAND_COUNT,
        description="100 command names or command lines, oldest first.",
        examples=[EXAMPLE_LINES * 20],
    )


class ObserveRequest(CommandsRequest):
    id: str | None = Field(
        default=None,
        min_length=1,
        max_length=256,
        description="An idempotency key. The last 1,000 ids of each user are retained.",
        examples=["example-1"],
    )
    event_ids: list[EventId] | None = Field(
        default=None,
        max_length=MAX_COMMAND_COUNT,
        description="For each command, the Unix time and serial number of its audit event. "
        "Commands that the live version was trained on are skipped.",
        examples=[None],
    )
    argv0_commands: list[str] | None = Field(
        default=None,
        max_length=MAX_COMMAND_COUNT,
        description="Each command named by argv[0] instead of the executed file, "
        "for profiles that an earlier release trained on audit logs.",
        examples=[None],
    )


class ReasonRead(OrmModel):
    command: str = Field(description="The command name, or `hidden:HASH` if it may be a secret.")
    kind: Literal["unusual", "absent"]
    count: int = Field(description="The number of occurrences in the block.")
    usual: float = Field(description="The fraction of the user's blocks that contain the command.")
    weight: float


class BlockVerdict(BaseModel):
    user: str
    version: int
    learned: int = Field(description="The sequence number of the version's last learned block.")
    method: str
    masquerade: bool
    score: float = Field(description="Higher is more suspicious.")
    threshold: float
    reasons: list[ReasonRead]


class ObserveResponse(BaseModel):
    blocks: list[BlockVerdict] = Field(description="One verdict per completed block.")
    pending: int = Field(description="The number of commands in the incomplete block.")


class ObserveAck(BaseModel):
    """The response to an ingest key. It omits verdicts, which would help an intruder."""

    accepted: int = Field(description="The number of lines in the request.")


class CommandHistoryBody(RequestBody):
    commands: list[str] = Field(
        description="Command names or command lines, oldest first.", examples=[_EXAMPLE_HISTORY]
    )
    source: CommandSource = Field(default="plain", description="The source of the commands.")
    event_range: tuple[EventId, EventId] | None = Field(
        default=None,
        description="The history's first and last audit events: Unix time and serial number.",
        examples=[None],
    )


class EnrolmentParameters(RequestBody):
    method: Method = _DEFAULTS.method
    false_alarm_budget: float = Field(default=_DEFAULTS.false_alarm_budget, gt=0, lt=1)
    flags: bool = Field(default=False, description="Use flag names as well as command names.")
    promote: PromoteFlag = False


class EnrolmentRequest(EnrolmentParameters, CommandHistoryBody):
    pass


class GroupEnrolmentRequest(EnrolmentParameters):
    users: dict[UserName, CommandHistoryBody] = Field(
        examples=[{"newcomer": {"commands": _EXAMPLE_HISTORY}}]
    )


class UserPromotion(RequestBody):
    version: PositiveInt32


class UndoRequest(RequestBody):
    to: int = Field(
        default=0,
        ge=0,
        le=MAX_INT32,
        description="The sequence number of the last learned block to keep; 0 keeps none.",
    )


class UserVersionRead(BaseModel):
    user: str
    version: int
    live: bool
    created_at: datetime
    created_by: str
    method: Method
    source: CommandSource
    flags: bool
    commands: int = Field(description="The number of commands in the enrolment history.")
    false_alarm_budget: float
    threshold: float
    distinct_commands: int
    other_users: int = Field(description="The number of other users compared at enrolment.")
    held_out_blocks: int = Field(description="The number of overlapping calibration blocks.")
    held_out_flagged: float = Field(
        description="The fraction of the calibration blocks that score above `threshold`."
    )


class ImportResponse(UserVersionRead):
    warnings: list[str]


class EnrolmentResponse(BaseModel):
    users: list[UserVersionRead]
    skipped: dict[str, str] = Field(
        description="Maps each user who was not enrolled to the reason."
    )


class ScoredBlock(BlockVerdict):
    number: int = Field(description="The sequence number among the user's observed blocks.")
    at: datetime


class BlockHistory(BaseModel):
    blocks: list[ScoredBlock] = Field(description="Oldest first.")


class UserRead(BaseModel):
    user: str
    version: int = Field(description="The live version.")
    learned: int
    method: str
    source: CommandSource
    flags: bool
    pending: int
    observed_at: datetime | None
    latest_block: ScoredBlock | None


class UserDetail(UserRead):
    versions: list[UserVersionRead]


class UserPage(BaseModel):
    users: list[UserRead]
    total: int = Field(description="The number of matching users on all pages.")
    next: str | None = Field(description="The `after` parameter of the next page.")
