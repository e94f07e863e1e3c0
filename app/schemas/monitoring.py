"""Response models of the audit log, drift reports, the overview and health checks."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from picket.app.schemas.common import OrmModel
from picket.app.schemas.constants import Severity
from picket.training.connections.drift import FeatureDrift

TRAFFIC_RETENTION_HOURS = 7 * 24


class AuditEntry(OrmModel):
    id: int
    at: datetime
    actor: str = Field(description="A key name, or local:LOGIN for a local command.")
    action: str
    kind: str
    subject: str
    detail: str


class AuditTrail(BaseModel):
    entries: list[AuditEntry] = Field(description="Newest first.")


class DriftReport(BaseModel):
    model: str
    version: int
    hours: float
    records: int = Field(description="The estimated number of records scored in `hours`.")
    enough: bool = Field(description="Whether `records` reaches the minimum of 100.")
    features: list[FeatureDrift] = Field(description="In descending order of `distance`.")
    advice: str = Field(default="", description="The recommended action.")


class VerdictCount(BaseModel):
    period: datetime = Field(description="The start of a five-minute interval.")
    model: str | None = Field(description="Null for command blocks.")
    label: str
    attack: bool
    count: int


class Overview(BaseModel):
    open_alerts: dict[Severity, int]
    verdicts: list[VerdictCount] = Field(description="The last 24 hours, oldest first.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"
