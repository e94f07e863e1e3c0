"""The ORM classes of all tables in the registry. `picket.migrations` creates the tables."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
)
from sqlalchemy import UniqueConstraint as Unique
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

ACTIVE_JOB_STATUSES = ("queued", "running")

NEVER_REUSE_IDS = {"sqlite_autoincrement": True}
"""Table option. Clients and tickets refer to ids, so a deleted row's id must not be reused."""

BIG_ID = BigInteger().with_variant(Integer, "sqlite")
"""A 64-bit id. SQLite autoincrements only the type INTEGER, which has 64 bits there."""


def get_utc_now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """Stores timezone-aware datetimes as naive UTC, because SQLite has no timezone type."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Base(DeclarativeBase):
    metadata = MetaData()
    type_annotation_map: ClassVar = {
        str: Text,
        datetime: UtcDateTime,
        dict[str, Any]: JSON,
        list[str]: JSON,
        list[int]: JSON,
    }


class ModelRow(Base):
    """A connection model or a user's command profile, with its version history."""

    __tablename__ = "models"
    __table_args__ = (Unique("kind", "name", name="uq_models_kind_name"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    name: Mapped[str]
    live_version: Mapped[int]
    last_version: Mapped[int]
    """The highest version number issued. The number of a deleted version is not reused."""
    earlier_live: Mapped[list[int]]
    """The stack of previously live version numbers, most recent last. Rollback pops it."""
    changed_at: Mapped[datetime] = mapped_column(default=get_utc_now, onupdate=get_utc_now)

    versions: Mapped[list[VersionRow]] = relationship(order_by="VersionRow.number", viewonly=True)


class VersionRow(Base):
    __tablename__ = "versions"
    __table_args__ = (Unique("model_id", "number", name="uq_versions_model_number"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    model_id: Mapped[int] = mapped_column(ForeignKey("models.id", ondelete="CASCADE"))
    number: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    created_by: Mapped[str]
    sha256: Mapped[str]
    summary: Mapped[dict[str, Any]]
    """Metadata for listings, so that they need not unpack the archive."""
    archive: Mapped[bytes] = mapped_column(deferred=True)


class KeyRow(Base):
    """An API key. Only the SHA-256 digest of its secret is stored."""

    __tablename__ = "keys"

    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    scope: Mapped[str]
    sensors: Mapped[list[str]]
    users: Mapped[list[str]]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class SessionRow(Base):
    """A console session. Only the SHA-256 digest of its token is stored."""

    __tablename__ = "sessions"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    key_name: Mapped[str] = mapped_column(ForeignKey("keys.name", ondelete="CASCADE"))
    expires_at: Mapped[datetime]


class AuditRow(Base):
    __tablename__ = "audit"

    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(default=get_utc_now)
    actor: Mapped[str]
    action: Mapped[str]
    kind: Mapped[str]
    subject: Mapped[str]
    detail: Mapped[str]


def _declare_parent_key(table: str) -> Mapped[int]:
    """Declare a primary key column whose rows are deleted with their parent row in `table`."""
    return mapped_column(ForeignKey(f"{table}.id", ondelete="CASCADE"), primary_key=True)


class SharedProfileStateRow(Base):
    """The single row of state that all user profiles share."""

    __tablename__ = "profiles_shared"

    id: Mapped[int] = mapped_column(primary_key=True)
    key_fingerprint: Mapped[str | None]
    """Identifies the hash key, which is stored outside the registry. None before first use."""
    revision: Mapped[int] = mapped_column(BigInteger)
    """Incremented when any user's scoring changes. Servers poll it to invalidate caches."""
    erasures: Mapped[int]


class UserStateRow(Base):
    """The state of a user's command stream. `blocks` and `requests` are counts."""

    __tablename__ = "user_states"

    model_id: Mapped[int] = _declare_parent_key("models")
    revision: Mapped[int] = mapped_column(BigInteger, index=True)
    """The shared revision at which this user's scoring last changed."""
    pending: Mapped[list[str]] = mapped_column(default=list)
    carried: Mapped[dict[str, Any]] = mapped_column(default=dict)
    blocks: Mapped[int] = mapped_column(default=0)
    requests: Mapped[int] = mapped_column(BigInteger, default=0)
    observed_at: Mapped[datetime | None]


class LearnedBlockRow(Base):
    """A block of commands that a profile version learned after it was fitted."""

    __tablename__ = "learned_blocks"

    version_id: Mapped[int] = _declare_parent_key("versions")
    number: Mapped[int] = mapped_column(primary_key=True)
    commands: Mapped[list[str]]


class ScoredBlockRow(Base):
    __tablename__ = "scored_blocks"

    model_id: Mapped[int] = _declare_parent_key("models")
    number: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(default=get_utc_now)
    verdict: Mapped[dict[str, Any]]


class ObservedRequestRow(Base):
    """The idempotency record of an `/observe` request, from which a retry is answered."""

    __tablename__ = "observed_requests"
    __table_args__ = (Index("ix_observed_requests_age", "model_id", "number"),)

    model_id: Mapped[int] = _declare_parent_key("models")
    id_digest: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(BigInteger)
    commands_digest: Mapped[str]
    blocks_before: Mapped[int]
    blocks_after: Mapped[int]
    pending: Mapped[int]


class DatasetRow(Base):
    __tablename__ = "datasets"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    kind: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)
    sha256: Mapped[str]
    complete: Mapped[bool]
    """False while its chunks are being written or deleted. An incomplete dataset is hidden."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    """The time at which the latest chunk was written."""
    created_by: Mapped[str]


class DatasetChunkRow(Base):
    __tablename__ = "dataset_chunks"

    dataset_id: Mapped[int] = mapped_column(
        ForeignKey("datasets.id", ondelete="CASCADE"), primary_key=True
    )
    number: Mapped[int] = mapped_column(primary_key=True)
    user: Mapped[str | None] = mapped_column(index=True)
    """Command datasets have one chunk per user, so that a user can be erased."""
    content: Mapped[bytes]


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    status: Mapped[str] = mapped_column(index=True)
    attempts: Mapped[int] = mapped_column(default=0)
    lease: Mapped[str | None]
    """The lease token of the worker that is running the job."""
    lease_ends_at: Mapped[datetime | None]
    stage: Mapped[str | None]
    progress: Mapped[float] = mapped_column(default=0.0)
    error: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    created_by: Mapped[str]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    spec: Mapped[dict[str, Any]]
    log: Mapped[list[dict[str, str]]] = mapped_column(JSON)
    result: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)

    def append_log(self, message: str) -> None:
        self.log = [*self.log, {"at": get_utc_now().isoformat(), "message": message}]

    def update_progress(self, fraction_by_stage: Mapping[str, float]) -> None:
        """Store the last stage and its completed fraction, and log each stage once."""
        logged_messages = {line["message"] for line in self.log}
        for stage, fraction in fraction_by_stage.items():
            if stage not in logged_messages:
                self.append_log(stage)
            self.stage, self.progress = stage, fraction


class VerdictCountRow(Base):
    """The number of verdicts with one label in one period, summed over all servers."""

    __tablename__ = "verdict_counts"

    period: Mapped[datetime] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(primary_key=True)
    attack: Mapped[bool] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(BigInteger)


class TrafficHistogramRow(Base):
    """Feature histograms of the records scored in one period, for drift detection."""

    __tablename__ = "traffic_histograms"

    period: Mapped[datetime] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(primary_key=True)
    """The checksum of the version whose drift reference defines the bins."""
    counts: Mapped[list[int]]


class AlertRow(Base):
    __tablename__ = "alerts"
    __table_args__ = (
        Index("ix_alerts_status", "status", "id"),
        Index("ix_alerts_group", "stream_id", "group_key"),
        NEVER_REUSE_IDS,
    )

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    kind: Mapped[str]
    status: Mapped[str]
    severity: Mapped[str]
    priority: Mapped[float] = mapped_column(Double, server_default="0")
    """Orders alerts of equal severity; higher is more urgent."""
    label: Mapped[str]
    count: Mapped[int] = mapped_column(BigInteger)
    first_seen: Mapped[datetime]
    last_seen: Mapped[datetime]
    """`first_seen` and `last_seen` use the sensor's clock."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    updated_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    """Uses the server's clock. Retention depends on it, so alerts from old logs are retained."""
    user: Mapped[str | None] = mapped_column("user_name", index=True)
    sensor: Mapped[str | None]
    model: Mapped[str | None]
    version: Mapped[int | None]
    source: Mapped[str | None]
    source_low: Mapped[bytes | None]
    source_high: Mapped[bytes | None]
    """The bounds of all sources, as packed addresses. `source` is set if there is only one."""
    target: Mapped[str | None]
    target_low: Mapped[bytes | None]
    target_high: Mapped[bytes | None]
    port: Mapped[int | None]
    protocol: Mapped[str | None]
    domain: Mapped[str | None]
    summary: Mapped[str]
    marked_by: Mapped[str | None]
    suppression_id: Mapped[int | None]
    """The rule that hides this alert, or that its false mark created."""
    revision: Mapped[int] = mapped_column(server_default="1")
    """Incremented by each mark, and when the status, severity or parties change."""
    stream_id: Mapped[int | None] = mapped_column(ForeignKey("streams.id", ondelete="SET NULL"))
    group_key: Mapped[str | None]
    """The key of the alert's detection. Analyses never change an alert that has none."""
    digest: Mapped[bytes | None]
    """The hash of the detection, so that an analysis writes only the alerts that changed."""
    notify_at: Mapped[datetime | None] = mapped_column(index=True)
    """When a notification became due; None once `app.sinks.outbox` has queued its deliveries."""

    evidence: Mapped[EvidenceRow] = relationship(
        lazy="selectin", cascade="all, delete-orphan", passive_deletes=True
    )

    def set_status(self, status: str, rule: SuppressionRow | None = None) -> None:
        self.status, self.suppression_id = status, rule.id if rule else None
        self.revision = (self.revision or 0) + 1

    @property
    def reasons(self) -> list[dict[str, Any]]:
        return self.evidence.reasons

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self.evidence.samples

    @property
    def top_sources(self) -> list[dict[str, Any]]:
        return self.evidence.top_sources

    @property
    def top_targets(self) -> list[dict[str, Any]]:
        return self.evidence.top_targets

    @property
    def timeline(self) -> list[int]:
        return self.evidence.timeline

    @property
    def note(self) -> str:
        return self.evidence.note


class EvidenceRow(Base):
    """An alert's large columns, in a separate table so that searches read only narrow rows."""

    __tablename__ = "alert_evidence"

    alert_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
    )
    reasons: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    samples: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    top_sources: Mapped[list[dict[str, Any]]] = mapped_column(JSON, server_default="[]")
    top_targets: Mapped[list[dict[str, Any]]] = mapped_column(JSON, server_default="[]")
    timeline: Mapped[list[int]] = mapped_column(server_default="[]")
    note: Mapped[str] = mapped_column(default="")


class AlertHostRow(Base):
    """One source or target of an alert, with the number of its connections in the alert."""

    __tablename__ = "alert_hosts"

    alert_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
    )
    side: Mapped[str] = mapped_column(primary_key=True)
    address: Mapped[bytes] = mapped_column(primary_key=True, index=True)
    count: Mapped[int] = mapped_column(BigInteger)


class AlertMarkRow(Base):
    """One entry in the history of an alert's marks."""

    __tablename__ = "alert_marks"

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    alert_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("alerts.id", ondelete="CASCADE"), index=True
    )
    at: Mapped[datetime] = mapped_column(default=get_utc_now)
    actor: Mapped[str | None]
    """None if an analysis removed the mark."""
    status: Mapped[str]
    note: Mapped[str]


class SuppressionRow(Base):
    """A rule that suppresses the alerts that meet all of its conditions that are not None."""

    __tablename__ = "suppressions"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(primary_key=True)
    label: Mapped[str | None]
    source: Mapped[str | None]
    target: Mapped[str | None]
    """`source` and `target` are networks in CIDR notation."""
    port: Mapped[int | None]
    protocol: Mapped[str | None]
    domain: Mapped[str | None]
    user: Mapped[str | None] = mapped_column("user_name")
    sensor: Mapped[str | None]
    max_severity: Mapped[str | None]
    alert_id: Mapped[int | None] = mapped_column(BigInteger)
    """The alert whose false mark created the rule. The rule remains when that alert expires."""
    expires_at: Mapped[datetime | None]
    hit_count: Mapped[int] = mapped_column(BigInteger, server_default="0")
    last_hit_at: Mapped[datetime | None]
    note: Mapped[str]
    created_by: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    def is_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class StreamRow(Base):
    """The `/ingest` state of one pair of sensor and model."""

    __tablename__ = "streams"
    __table_args__ = (Unique("sensor", "model", name="uq_streams_sensor_model"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    sensor: Mapped[str]
    model: Mapped[str]
    batches: Mapped[int] = mapped_column(BigInteger)
    """The number of committed batches, which also detects concurrent updates."""
    updated_at: Mapped[datetime]
    state: Mapped[bytes] = mapped_column(deferred=True)
    """The reader's state: the columns of the latest Zeek header."""
    version: Mapped[int | None]
    """The version of the model that last scored a batch, or None if no model has."""
    analysed_batches: Mapped[int] = mapped_column(BigInteger, server_default="0")
    """An analysis is pending while this is less than `batches`."""
    analysis_count: Mapped[int] = mapped_column(BigInteger, server_default="0")
    """The number of committed analyses, which detects concurrent ones."""
    next_analysis_at: Mapped[datetime | None]
    """No background analysis starts before this time."""
    expired_until: Mapped[float | None] = mapped_column(Double)
    """The sensor time of the latest row that has left the window, in seconds since 1970."""


class SegmentRow(Base):
    """A part of a stream's stored data. `app.ingest.segments` defines each `kind`."""

    __tablename__ = "segments"
    __table_args__ = (Index("ix_segments_end_time", "stream_id", "kind", "max_end_time"),)

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    stream_id: Mapped[int] = mapped_column(ForeignKey("streams.id", ondelete="CASCADE"))
    kind: Mapped[str]
    row_count: Mapped[int]
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    min_end_time: Mapped[float | None] = mapped_column(Double)
    max_end_time: Mapped[float | None] = mapped_column(Double)
    """The range of sensor times at which the rows ended, in seconds since 1970."""
    identities: Mapped[bytes] = mapped_column(default=b"")
    """The little-endian 64-bit hash of each closed connection, which detects repeated lines."""
    content: Mapped[bytes]


class BatchRow(Base):
    """The idempotency record of an `/ingest` batch. A retry receives the stored response."""

    __tablename__ = "batches"
    __table_args__ = (Index("ix_batches_digest", "stream_id", "digest"),)

    stream_id: Mapped[int] = mapped_column(
        ForeignKey("streams.id", ondelete="CASCADE"), primary_key=True
    )
    number: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    digest: Mapped[bytes]
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    receipt: Mapped[dict[str, Any]]
