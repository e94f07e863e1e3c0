"""Request and response models of alerts and suppressions, and the export of alerts."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    computed_field,
    model_validator,
)

from picket.app.core.escaping import escape_control_characters, escape_spreadsheet_formula
from picket.app.schemas.common import NO_NUL_PATTERN, OrmModel, RequestBody
from picket.app.schemas.constants import (
    AlertKind,
    AlertOrder,
    AlertStatus,
    EndpointSide,
    ExportFormat,
    Severity,
    TriageStatus,
)
lazy from picket.training.data.detections import Detection

MAX_ALERT_ID = 2**53 - 1
"""The largest integer that JavaScript represents exactly."""
MAX_PAGE_SIZE = 1000
MAX_TOP_HOSTS = 10
DEFAULT_STATUS_FILTER = (AlertStatus.OPEN, AlertStatus.TRUE, AlertStatus.FALSE)
CSV_COLUMNS = (
    "id", "kind", "status", "severity", "label", "summary", "source", "target", "user", "count",
    "first_seen", "last_seen", "sensor", "model", "version", "reasons", "samples", "marked_by",
    "note", "created_at", "updated_at", "port", "domain", "top_sources", "top_targets", "timeline",
    "protocol", "suppression_id",
)  # fmt: skip
SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _convert_to_utc(value: datetime) -> datetime:
    """Convert `value` to UTC. A naive datetime is interpreted as UTC."""
    try:
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("the time is outside the years 1 to 9999") from None


def _resolve_duration(value: object, *, sign: int) -> object:
    """Convert a duration such as `24h` to the current time plus `sign` times that duration."""
    match = isinstance(value, str) and re.fullmatch(r"([0-9]{1,4})([smhdw]?)", value)
    if not match:
        return value
    if not match[2]:
        raise ValueError(f"the duration {value} needs a unit: s, m, h, d or w")
    return datetime.now(UTC) + sign * timedelta(seconds=int(match[1]) * SECONDS_BY_UNIT[match[2]])


def _normalise_domain(domain: str) -> str:
    name = domain.lower().strip(".")
    if not name or "*" in name:
        raise ValueError(f"{domain!r} is not a name such as example.com; subdomains always match")
    return name


UtcDatetime = Annotated[datetime, AfterValidator(_convert_to_utc)]
PastTime = Annotated[UtcDatetime, BeforeValidator(partial(_resolve_duration, sign=-1))]
FutureTime = Annotated[UtcDatetime, BeforeValidator(partial(_resolve_duration, sign=1))]
FilterText = Annotated[str, Field(min_length=1, max_length=256, pattern=NO_NUL_PATTERN)]
Note = Annotated[str, Field(max_length=2000, pattern=NO_NUL_PATTERN)]
ExpectedRevision = Annotated[
    int | None,
    Field(ge=1, description="If the alert's revision differs, the status is 409.", examples=[None]),
]


class AlertFilter(RequestBody):
    """Selects the alerts that match every field that is set."""

    status: list[AlertStatus] = Field(
        default=list(DEFAULT_STATUS_FILTER), max_length=len(AlertStatus)
    )
    kind: AlertKind | None = None
    severity: Severity | None = Field(default=None, description="This severity or above.")
    label: FilterText | None = Field(default=None, description="Such as beacon, port_scan or dos.")
    sensor: FilterText | None = None
    model: FilterText | None = None
    user: FilterText | None = Field(default=None, description="A name; * and ? are wildcards.")
    port: int | None = Field(default=None, ge=0, le=65_535)
    domain: FilterText | None = Field(default=None, description="This domain or a subdomain.")
    source: FilterText | None = Field(default=None, description="An IP address or a CIDR network.")
    target: FilterText | None = Field(default=None, description="An IP address or a CIDR network.")
    host: FilterText | None = Field(default=None, description="Matches the source or the target.")
    since: PastTime | None = Field(
        default=None, description="The minimum `last_seen`: a UTC time, or an age such as 24h."
    )
    until: PastTime | None = Field(
        default=None, description="The maximum `first_seen`: a UTC time, or an age such as 24h."
    )


class AlertQuery(AlertFilter):
    order: AlertOrder = AlertOrder.NEWEST
    limit: int = Field(default=50, ge=1, le=MAX_PAGE_SIZE)
    before: int | None = Field(
        default=None, ge=1, le=MAX_ALERT_ID, description="The previous page's `next`."
    )


class ExportQuery(AlertFilter):
    format: ExportFormat = ExportFormat.CSV


class HostCountRead(OrmModel):
    address: str
    count: int = Field(description="The number of the alert's connections that involve the host.")


class DetectionRead(OrmModel):
    """One behaviour of one subject. `picket analyze` prints these fields, and alerts store them."""

    label: str = Field(description="A behaviour such as beacon, a model's class, or masquerade.")
    severity: Severity
    source: str | None = Field(description="The source address; null if there are several.")
    target: str | None = Field(description="The target address; null if there are several.")
    port: int | None = Field(
        default=None, description="The target port; null if there are several."
    )
    protocol: str | None = Field(
        default=None, description="The transport protocol; null if there are several."
    )
    domain: str | None = Field(
        default=None, description="The peer's name; for dns_tunnel, the registered domain."
    )
    count: int = Field(description="The number of connections, DNS queries or command blocks.")
    first_seen: datetime
    last_seen: datetime
    summary: str
    reasons: list[dict[str, Any]] = Field(description="The statistics behind the alert.")
    samples: list[dict[str, Any]] = Field(description="Sample records or command block scores.")
    top_sources: list[HostCountRead] = Field(default=[], description="By descending `count`.")
    top_targets: list[HostCountRead] = Field(default=[], description="By descending `count`.")
    timeline: list[int] = Field(
        default=[],
        description="Connection counts in equal intervals from `first_seen` to `last_seen`.",
    )

    @staticmethod
    def from_detection(detection: Detection) -> DetectionRead:
        return DetectionRead(
            label=detection.label,
            severity=Severity(detection.severity),
            source=detection.source,
            target=detection.target,
            port=detection.port,
            protocol=detection.protocol,
            domain=detection.domain,
            count=detection.count,
            first_seen=datetime.fromtimestamp(detection.first_seen, UTC),
            last_seen=datetime.fromtimestamp(detection.last_seen, UTC),
            summary=detection.summary,
            reasons=detection.reasons,
            samples=detection.samples,
            top_sources=list(map(HostCountRead.model_validate, detection.sources[:MAX_TOP_HOSTS])),
            top_targets=list(map(HostCountRead.model_validate, detection.targets[:MAX_TOP_HOSTS])),
            timeline=detection.timeline,
        )


class AnalysisRead(BaseModel):
    """The output of `picket analyze --json`."""

    connection_count: int
    skipped_line_count: int
    alerts: list[DetectionRead] = Field(description="Most urgent first.")


class AlertRead(DetectionRead):
    """A stored alert: a detection, its origin and its triage state."""

    id: int
    kind: AlertKind
    status: AlertStatus
    user: str | None
    sensor: str | None
    model: str | None
    version: int | None = Field(description="Of the model or the user's profile, if one was used.")
    marked_by: str | None
    suppression_id: int | None = Field(
        default=None, description="The rule that hides the alert, or that its false mark created."
    )
    revision: int = Field(
        default=1, description="Increases with a mark, or a new status, severity or party."
    )
    note: str
    created_at: datetime
    updated_at: datetime


class AlertPage(BaseModel):
    alerts: list[AlertRead]
    total: int = Field(description="The number of matching alerts on all pages.")
    next: int | None = Field(description="The `before` parameter of the next page.")


class Mark(RequestBody):
    status: TriageStatus = Field(examples=[TriageStatus.TRUE])
    note: Note | None = Field(default=None, examples=["Confirmed."])


class AlertUpdate(Mark):
    revision: ExpectedRevision = None


class AlertReference(RequestBody):
    id: int = Field(ge=1, le=MAX_ALERT_ID, examples=[1])
    revision: ExpectedRevision = None


class BulkAlertUpdate(Mark):
    alerts: list[AlertReference] = Field(
        min_length=1, max_length=MAX_PAGE_SIZE, examples=[[{"id": 1}]]
    )


class AlertList(BaseModel):
    alerts: list[AlertRead]


class MarkRead(OrmModel):
    at: datetime
    actor: str | None = Field(description="Null if a rise in severity removed the mark.")
    status: AlertStatus
    note: str


class MarkHistory(BaseModel):
    marks: list[MarkRead] = Field(description="Oldest first.")


class SuppressionCreate(RequestBody):
    """A rule that matches the alerts that meet all of its conditions."""

    label: FilterText | None = None
    source: FilterText | None = Field(default=None, description="An IP address or a CIDR network.")
    target: FilterText | None = Field(default=None, description="An IP address or a CIDR network.")
    port: int | None = Field(default=None, ge=0, le=65_535)
    protocol: Literal["tcp", "udp", "icmp"] | None = None
    domain: Annotated[FilterText, AfterValidator(_normalise_domain)] | None = Field(
        default=None, description="This domain or a subdomain."
    )
    user: FilterText | None = Field(default=None, description="A name; * and ? are wildcards.")
    host: FilterText | None = Field(default=None, description="An IP address on `side`.")
    network: FilterText | None = Field(default=None, description="A CIDR network on `side`.")
    side: EndpointSide = EndpointSide.SOURCE
    expires_at: FutureTime | None = Field(
        default=None, description="A UTC time, or a duration such as 7d."
    )
    note: Note = ""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"host": "192.0.2.7", "note": "Our own scanner."}]}
    )

    @model_validator(mode="after")
    def _validate_conditions(self) -> Self:
        addresses = [self.host, self.network, self.source, self.target]
        has_connection_condition = any(
            value is not None for value in (*addresses, self.port, self.protocol, self.domain)
        )
        if not (has_connection_condition or self.label or self.user):
            raise ValueError(
                "at least one of label, source, target, port, protocol, domain, user, host and "
                "network must be set"
            )
        if self.user and has_connection_condition:
            raise ValueError("user combines only with label: a user's alerts have no connections")
        if [self.host, self.network, getattr(self, self.side)].count(None) < 2:
            raise ValueError(f"at most one of host, network and {self.side} may be set")
        if self.expires_at and self.expires_at <= datetime.now(UTC):
            raise ValueError(f"expires_at must be in the future, not {self.expires_at}")
        return self


class SuppressionPreview(BaseModel):
    alerts: list[AlertRead] = Field(description="The 50 most urgent alerts that it would hide.")
    open_count: int = Field(description="The number of alerts that the rule would hide.")
    true_count: int = Field(description="Matching alerts that are marked true. They stay listed.")
    false_count: int = Field(description="Matching alerts that are marked false.")


class SuppressionRead(OrmModel):
    id: int
    label: str | None
    source: str | None = Field(description="A single host is a /32 or /128 network.")
    target: str | None
    port: int | None
    protocol: str | None
    domain: str | None
    user: str | None
    sensor: str | None
    max_severity: Severity | None
    alert_id: int | None = Field(description="The alert whose false mark created the rule.")
    expires_at: datetime | None
    hit_count: int = Field(description="The number of alerts that the rule has hidden.")
    last_hit_at: datetime | None
    note: str
    created_by: str
    created_at: datetime

    @computed_field(description="`source`, or else `target`.")  # type: ignore[prop-decorator]
    @property
    def network(self) -> str | None:
        return self.source or self.target

    @computed_field(description="The side of `network`.")  # type: ignore[prop-decorator]
    @property
    def side(self) -> EndpointSide | None:
        return next((side for side in EndpointSide if getattr(self, side)), None)


class SuppressionList(BaseModel):
    suppressions: list[SuppressionRead]


type AlertPages = Iterable[Sequence[AlertRead]]


def serialise_alerts(pages: AlertPages, export_format: ExportFormat) -> Iterator[str]:
    """Yield a CSV or JSON document one page at a time, so that memory use is bounded."""
    return _serialise_csv(pages) if export_format == ExportFormat.CSV else _serialise_json(pages)


def _serialise_json(pages: AlertPages) -> Iterator[str]:
    separator = "[\n"
    for page in pages:
        if page:
            objects = (json.dumps(alert.model_dump(mode="json")) for alert in page)
            yield separator + ",\n".join(objects)
            separator = ",\n"
    yield "\n]\n" if separator == ",\n" else "[]\n"


def _serialise_csv(pages: AlertPages) -> Iterator[str]:
    header_rows: list[Iterable[str]] = [CSV_COLUMNS]
    for page in pages:
        buffer = io.StringIO()
        records = (alert.model_dump(mode="json") for alert in page)
        rows = ([_format_cell(record[column]) for column in CSV_COLUMNS] for record in records)
        csv.writer(buffer, lineterminator="\n").writerows([*header_rows, *rows])
        yield buffer.getvalue()
        header_rows = []


def _format_cell(value: object) -> str:
    if isinstance(value, str):
        return escape_control_characters(escape_spreadsheet_formula(value))
    return "" if value is None else json.dumps(value)
