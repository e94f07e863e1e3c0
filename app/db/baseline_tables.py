"""The tables of self-maintaining baselines: their state, and the feature rows that they learn."""

from datetime import datetime

from sqlalchemy import Double, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from picket.app.db.tables import BIG_ID, NEVER_REUSE_IDS, Base, get_utc_now


class BaselineRow(Base):
    """The renewal state of one stream. Times are the sensor's, in seconds since 1970."""

    __tablename__ = "baselines"

    stream_id: Mapped[int] = mapped_column(
        ForeignKey("streams.id", ondelete="CASCADE"), primary_key=True
    )
    model: Mapped[str]
    """The model that last scored the stream, or else the name of the sensor's own baseline."""
    source: Mapped[str]
    """The `SensorKind` of the latest connections."""
    is_own_model_live: Mapped[bool] = mapped_column(default=False)
    """Whether a version of the sensor's own baseline has passed its shadow evaluation."""
    renewal_override: Mapped[bool | None]
    """A user's choice for `model`. With None, only an automatically trained model is renewed."""
    sampled_until: Mapped[float | None] = mapped_column(Double)
    """The time of the latest row in the merged sample."""
    max_sample_key: Mapped[float] = mapped_column(Double, default=1.0)
    """A row on the day of `sampled_until` enters the sample only with a key up to this value."""
    checked_until: Mapped[float | None] = mapped_column(Double)
    """The value of `sampled_until` when renewal was last considered."""
    trained_until: Mapped[float | None] = mapped_column(Double)
    """The latest job trains on rows up to this time. Later rows evaluate its candidate."""
    job_id: Mapped[int | None] = mapped_column(ForeignKey("jobs.id", ondelete="SET NULL"))
    candidate_version: Mapped[int | None]
    last_decision: Mapped[str | None]


class FeatureSampleRow(Base):
    """A part of a stream's sample of feature rows."""

    __tablename__ = "feature_samples"
    __table_args__ = NEVER_REUSE_IDS

    id: Mapped[int] = mapped_column(BIG_ID, primary_key=True)
    stream_id: Mapped[int] = mapped_column(ForeignKey("streams.id", ondelete="CASCADE"), index=True)
    day: Mapped[int | None]
    """The UTC day of a merged part, in days since 1970. None for the pending rows of one batch."""
    row_count: Mapped[int]
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    content: Mapped[bytes]


class AlertFeaturesRow(Base):
    """Feature rows of an alert's connections, which are kept for as long as the alert."""

    __tablename__ = "alert_features"

    alert_id: Mapped[int] = mapped_column(
        BIG_ID, ForeignKey("alerts.id", ondelete="CASCADE"), primary_key=True
    )
    row_count: Mapped[int]
    content: Mapped[bytes]
