"""The periodic task that submits baselines' training jobs and decides on their candidates.

The schedule follows each sensor's own clock, so a sensor that sends nothing trains nothing.
"""

import logging
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from picket.app.baselines.state import RENEWAL_ACTOR, is_renewal_enabled, is_training
from picket.app.core.settings import Settings
from picket.app.db.baseline_tables import BaselineRow, FeatureSampleRow
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import StreamRow, get_utc_now
from picket.app.jobs.queue import enqueue_job
from picket.app.registry.models import MODELS
from picket.app.schemas.jobs import RenewBaseline
from picket.training.core.errors import PicketError
lazy from picket.app.baselines.candidates import (
    apply_shadow_result,
    evaluate_in_shadow,
    has_enough_rows,
)

logger = logging.getLogger("app.baselines")

RENEWAL_INTERVAL_SECONDS = 23 * 3600
"""Under a day, so that a sensor that posts once a day is renewed after each post."""
CHECK_INTERVAL_SECONDS = 900
"""A stream is considered again after its sample has advanced by this much sensor time."""


def renew_baselines(database: Database, settings: Settings) -> None:
    """Advance the renewal of each stream that has new rows, and delete expired samples."""
    is_expired = FeatureSampleRow.received_at < get_utc_now() - timedelta(
        days=settings.alert_retention_days
    )
    has_advanced = BaselineRow.sampled_until.is_not(None) & (
        BaselineRow.checked_until.is_(None)
        | (BaselineRow.sampled_until >= BaselineRow.checked_until + CHECK_INTERVAL_SECONDS)
    )
    with database.begin_read() as session:
        has_expired = session.scalar(select(FeatureSampleRow.id).where(is_expired).limit(1))
        stream_ids = session.scalars(select(BaselineRow.stream_id).where(has_advanced)).all()
    if has_expired:
        with database.begin_write() as session:
            session.execute(delete(FeatureSampleRow).where(is_expired))
    for stream_id in stream_ids:
        try:
            _advance_renewal(database, stream_id)
        except Exception as error:
            is_unexpected = not isinstance(error, PicketError)
            logger.error(
                "the renewal of stream %d failed: %s", stream_id, error, exc_info=is_unexpected
            )


def _advance_renewal(database: Database, stream_id: int) -> None:
    """Decide on the stream's candidate if it has one, and submit a job if one is then due."""
    # Scoring runs outside the write transaction, which on SQLite would block every other writer.
    with database.begin_read() as session:
        stream = session.get_one(StreamRow, stream_id)
        snapshot = session.get_one(BaselineRow, stream_id)
        sensor_time, result, is_due = snapshot.sampled_until or 0, None, False
        live_version = _get_live_version(session, snapshot.model)
        if is_renewal_enabled(session, stream, snapshot) and not is_training(session, snapshot):
            if snapshot.candidate_version:
                result = evaluate_in_shadow(session, stream, snapshot)
            is_due = (
                bool(result or not snapshot.candidate_version)
                and sensor_time >= (snapshot.trained_until or 0) + RENEWAL_INTERVAL_SECONDS
                and has_enough_rows(session, snapshot)
            )

    with database.begin_write() as session:
        acquire_lock(session, f"baseline {stream_id}")
        MODELS.lock_model(session, snapshot.model)
        baseline = session.get_one(BaselineRow, stream_id, with_for_update=True)
        is_current = _get_renewal_state(baseline) == _get_renewal_state(snapshot)
        if not is_current or _get_live_version(session, baseline.model) != live_version:
            return
        baseline.checked_until = sensor_time
        if result:
            apply_shadow_result(session, stream, baseline, result)
        if is_due:
            spec = RenewBaseline(
                model=baseline.model, sensor=stream.sensor, stream_id=stream_id, until=sensor_time
            )
            baseline.job_id = enqueue_job(session, spec, actor=RENEWAL_ACTOR).id
            baseline.trained_until = sensor_time


def _get_renewal_state(baseline: BaselineRow) -> tuple[object, ...]:
    """Return the columns that, if changed concurrently, invalidate a decision."""
    return baseline.model, baseline.renewal_override, baseline.candidate_version, baseline.job_id


def _get_live_version(session: Session, model_name: str) -> int | None:
    model = MODELS.find_model(session, model_name)
    return model.live_version if model else None
