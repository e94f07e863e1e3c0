"""Request and response models of `POST /classify` and `POST /ingest`."""

from pydantic import BaseModel, Field

from picket.app.schemas.alerts import UtcDatetime
from picket.app.schemas.common import NO_NUL_PATTERN, Name, OptionalVersion, RequestBody
from picket.app.schemas.constants import DEFAULT_MODEL, NAME_PATTERN
from picket.training.data.verdicts import Detector, Reason


class ClassifyQuery(RequestBody, frozen=True):
    model: Name = DEFAULT_MODEL
    version: OptionalVersion = None
    detector: Detector = Field(default="fused", description="`fused` combines SVMs and SOM.")
    explain: bool = Field(default=False, description="Add `reasons` to each result.")


class ResultRead(BaseModel):
    label: str = Field(description="A class of the model; normal or anomaly if it had no labels.")
    attack: bool
    overruled: bool = Field(
        description="The SVMs predicted normal but the SOM did not. The label is only a hint."
    )
    scores: dict[str, float] = Field(description="By class; higher is more similar to the class.")
    novelty: float = Field(description="The dissimilarity from normal traffic, from 0 to 1.")
    suspicion: float = Field(description="The decision score: a value above 0 is an attack.")
    reasons: list[Reason] = Field(default=[], description="Present if `explain` is true.")


class Classification(BaseModel):
    model: str
    version: int
    warnings: list[str]
    results: list[ResultRead] = Field(description="One result per record, in request order.")


DEMO_MODEL = "zeek"


class IngestQuery(RequestBody):
    model: str | None = Field(
        default=None,
        pattern=NAME_PATTERN,
        description="If omitted, `default` is used if it exists and can score the input.",
        examples=[DEMO_MODEL],
        json_schema_extra={"example": DEMO_MODEL},
    )
    sensor: str = Field(
        default="default", pattern=NAME_PATTERN, description="Each sensor has its own windows."
    )
    id: str | None = Field(
        default=None,
        min_length=1,
        max_length=128,
        description="An idempotency key. A request with the same id and lines counts as a retry.",
    )


class LineErrorRead(BaseModel):
    line: int = Field(description="The 1-based line number in the request body.")
    cause: str


class IngestResponse(BaseModel):
    """Line counts only: a monitored host must not learn which connections were flagged."""

    accepted: int = Field(description="The number of new connections, or of a table's records.")
    scored: int = Field(default=0, description="How many of `accepted` a model has scored.")
    events: int = Field(
        default=0, description="The number of DNS, TLS, HTTP, SSH and open-connection records."
    )
    rejected: int = Field(description="The number of malformed lines.")
    skipped: int = Field(description="The number of other lines, such as EVE `stats` events.")
    repeated: int = Field(
        default=0, description="The number of connections that an earlier request contained."
    )
    errors: list[LineErrorRead] = Field(description="The first 100 malformed lines.")
    duplicate: bool = Field(
        default=False, description="The request is a retry, and this is the original response."
    )


class LogGapCreate(RequestBody):
    """Reports that part of a log was lost before it could be sent."""

    id: str = Field(
        min_length=1,
        max_length=128,
        pattern=NO_NUL_PATTERN,
        description="An idempotency key.",
        examples=["gap-1"],
    )
    log: str = Field(
        max_length=4096,
        pattern=NO_NUL_PATTERN,
        description="The path of the log.",
        examples=["/var/log/conn.log"],
    )
    cause: str = Field(
        max_length=1000,
        pattern=NO_NUL_PATTERN,
        description="One sentence.",
        examples=["A rotated file was deleted."],
    )
    since: UtcDatetime | None = Field(
        default=None, description="The start of the gap, if known.", examples=[None]
    )
    until: UtcDatetime = Field(examples=["2026-03-01T10:00:00Z"])
