"""Models of datasets, job specifications, job states and job results."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from pydantic_core import PydanticSerializationError

from picket.app.schemas.common import (
    Name,
    OptionalVersion,
    OrmModel,
    PositiveInt32,
    PromoteFlag,
    RequestBody,
)
from picket.app.schemas.constants import DEFAULT_MODEL, MAX_INT32
from picket.training.connections.card import Evaluation
from picket.training.connections.options import TrainingOptions
from picket.training.core.stored import declare_stored_keys
from picket.training.data.schema import Schema
from picket.training.data.verdicts import Detector
from picket.training.masquerade.options import EnrolOptions
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.results import Ranking
from picket.training.tabular.columns import SchemaDecisions, TableOptions

DatasetKind = Literal["connections", "commands"]
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]

MAX_DATASET_COUNT = 1000
MAX_UPLOAD_BYTES = 2 * 2**30
MAX_LABEL_LENGTH = 200

Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH, pattern=r"^[^\x00-\x1f\x7f]+$")]


class UploadQuery(RequestBody):
    kind: DatasetKind
    """Not inferred: a history misdetected as connection records would be stored unredacted."""
    name: Label = Field(default="upload", description="A display name; never used as a path.")
    user: Label | None = Field(default=None, description="The user of a shell history.")
    host: Label | None = Field(default=None, description="The host, if an audit log lacks node=.")
    label: Label | None = Field(
        default=None, description="The label column of a sensor's log, if it is not `label`."
    )
    flags: bool = Field(default=False, description="Store flag names as well as command names.")
    reduced: bool = Field(
        default=False, description="The body is the JSON of command names that the client extracts."
    )


class DatasetRead(OrmModel):
    id: int
    name: str
    kind: DatasetKind
    size: int = Field(description="The stored size in bytes.")
    sha256: str = Field(description="The digest of the content as originally stored.")
    created_at: datetime
    created_by: str


class DatasetList(BaseModel):
    datasets: list[DatasetRead]


class _BaseJobSpec(RequestBody):
    datasets: list[PositiveInt32] = Field(
        min_length=1, max_length=MAX_DATASET_COUNT, description="Dataset ids, read in this order."
    )

    @model_validator(mode="after")
    def _validate_serialisable(self) -> Self:
        try:
            self.model_dump_json()
        except PydanticSerializationError:
            raise ValueError("the job specification contains invalid Unicode") from None
        return self


class TrainConnections(_BaseJobSpec):
    """A job that trains a connection model and stores it as the next version of `model`."""

    kind: Literal["train-connections"] = "train-connections"
    model: Name = DEFAULT_MODEL
    table: TableOptions = TableOptions()
    options: TrainingOptions = TrainingOptions()
    promote: PromoteFlag = False


class TrainCommands(_BaseJobSpec):
    """A job that enrols every user in the command datasets."""

    kind: Literal["train-commands"] = "train-commands"
    options: EnrolOptions = EnrolOptions()
    first: PositiveInt32 | None = Field(
        default=None, description="Use only each user's first N commands."
    )
    promote: PromoteFlag = False


class Rank(_BaseJobSpec):
    """A job that ranks the features of labelled datasets, without storing a model."""

    kind: Literal["rank"] = "rank"
    table: TableOptions = TableOptions()
    options: RankingOptions = RankingOptions()
    seed: int = Field(default=0, ge=0, le=MAX_INT32)


class Evaluate(_BaseJobSpec):
    """A job that evaluates a stored model version on labelled datasets."""

    kind: Literal["evaluate"] = "evaluate"
    model: Name = DEFAULT_MODEL
    version: OptionalVersion = None
    detector: Detector = "fused"


class RenewBaseline(BaseModel):
    """A job that trains a candidate from a sensor's sample. Only the server submits one."""

    kind: Literal["renew-baseline"] = "renew-baseline"
    model: str
    sensor: str
    stream_id: int
    until: float
    """The sensor time of the latest training row, in seconds since 1970."""


JobSpec = TrainConnections | TrainCommands | Rank | Evaluate
TaggedJobSpec = Annotated[JobSpec, Field(discriminator="kind")]
StoredJobSpec = Annotated[JobSpec | RenewBaseline, Field(discriminator="kind")]


class JobRead(OrmModel):
    id: int
    kind: str
    status: JobStatus
    stage: str | None
    progress: float = Field(description="The completed fraction of the stage, from 0 to 1.")
    attempts: int
    error: str | None
    spec: dict[str, Any] = Field(description="The submitted specification, with its defaults.")
    created_at: datetime
    created_by: str
    started_at: datetime | None
    finished_at: datetime | None


class LogLine(BaseModel):
    at: datetime
    message: str


class JobDetail(JobRead):
    log: list[LogLine]
    result: dict[str, Any] | None = Field(description="Set once the job has succeeded.")


class JobList(BaseModel):
    jobs: list[JobRead] = Field(description="Newest first.")


@declare_stored_keys("model", "version", "live", "link", "decisions", "promotion_refused")
@dataclass(frozen=True)
class TrainConnectionsResult:
    model: str
    version: int
    live: bool
    link: str
    decisions: SchemaDecisions
    promotion_refused: str | None
    """The reason why a requested promotion was rejected."""


@declare_stored_keys("model", "version", "link")
@dataclass(frozen=True)
class RenewBaselineResult:
    model: str
    version: int
    link: str


@declare_stored_keys("version", "live", "link")
@dataclass(frozen=True)
class EnrolledUser:
    version: int
    live: bool
    link: str


@declare_stored_keys("users", "skipped")
@dataclass(frozen=True)
class TrainCommandsResult:
    users: dict[str, EnrolledUser]
    skipped: dict[str, str]
    """The reason for each user who was not enrolled."""


@declare_stored_keys("rankings", "schema_", "decisions")
@dataclass(frozen=True)
class RankResult:
    rankings: tuple[Ranking, ...]
    schema_: Schema
    decisions: SchemaDecisions


@declare_stored_keys("model", "version", "evaluation")
@dataclass(frozen=True)
class EvaluateResult:
    model: str
    version: int
    evaluation: Evaluation
