"""Which model scores a stream, whether that model is renewed, and the description of both."""

import zlib

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from picket.app.db.audit import record_audit_event
from picket.app.db.baseline_tables import BaselineRow, FeatureSampleRow
from picket.app.db.database import acquire_lock
from picket.app.db.tables import ACTIVE_JOB_STATUSES, JobRow, StreamRow, VersionRow
from picket.app.errors import ConflictError, NotFoundError
from picket.app.registry.models import MODELS
from picket.app.schemas.baselines import BaselineRead, BaselineStatus, RenewalUpdate
from picket.app.schemas.constants import DEFAULT_MODEL

RENEWAL_ACTOR = "(renewal)"
"""The creator of automatic jobs and versions. No key can have this name."""
MAX_NAME_LENGTH = 64


def get_own_model_name(sensor: str) -> str:
    """Return the name of the baseline that `sensor` trains for itself."""
    name = f"baseline-{sensor}"
    if len(name) <= MAX_NAME_LENGTH:
        return name
    suffix = f"-{zlib.crc32(sensor.encode()):08x}"
    return name[: MAX_NAME_LENGTH - len(suffix)] + suffix


def record_scoring_model(
    session: Session, stream: StreamRow, model_name: str | None, source: str
) -> None:
    """Record the model, if any, that scored a batch of connections from a `source` sensor."""
    model_name = model_name or get_own_model_name(stream.sensor)
    baseline = session.get(BaselineRow, stream.id)
    if baseline is None:
        session.add(BaselineRow(stream_id=stream.id, model=model_name, source=source))
        return
    if baseline.model != model_name:
        baseline.renewal_override = baseline.candidate_version = baseline.job_id = None
    baseline.model, baseline.source = model_name, source


def is_own_model(stream: StreamRow, baseline: BaselineRow) -> bool:
    return stream.model == DEFAULT_MODEL and baseline.model == get_own_model_name(stream.sensor)


def find_live_version(
    session: Session, stream: StreamRow, baseline: BaselineRow
) -> VersionRow | None:
    """Return the version that scores the stream, or None if none does."""
    if MODELS.find_model(session, baseline.model) is None:
        return None
    version = MODELS.get_version(session, baseline.model)
    # The registry makes a model's first version live at once, even if it is only a candidate.
    is_untested = is_own_model(stream, baseline) and not baseline.is_own_model_live
    return None if is_untested and version.created_by == RENEWAL_ACTOR else version


def is_renewal_enabled(session: Session, stream: StreamRow, baseline: BaselineRow) -> bool:
    """Return whether the stream's traffic may train the next version of its model."""
    live = find_live_version(session, stream, baseline)
    if live is None and not is_own_model(stream, baseline):
        return False
    if baseline.renewal_override is not None:
        return baseline.renewal_override
    return is_own_model(stream, baseline) and (live is None or live.created_by == RENEWAL_ACTOR)


def is_training(session: Session, baseline: BaselineRow) -> bool:
    status = session.scalar(select(JobRow.status).filter_by(id=baseline.job_id))
    return status in ACTIVE_JOB_STATUSES


def list_baselines(session: Session) -> list[BaselineRead]:
    query = (
        select(StreamRow, BaselineRow).join(BaselineRow).order_by(StreamRow.sensor, StreamRow.id)
    )
    return [_describe_baseline(session, *row) for row in session.execute(query).all()]


def set_renewal(
    session: Session, sensor: str, update: RenewalUpdate, *, actor: str
) -> BaselineRead:
    """Enable or disable the renewal of the model that scores `sensor`."""
    acquire_lock(session, "renewal settings")
    query = select(StreamRow, BaselineRow).join(BaselineRow).where(StreamRow.sensor == sensor)
    if update.model:
        query = query.where(BaselineRow.model == update.model)
    matches = session.execute(query).all()
    if not matches:
        with_model = f" with model {update.model!r}" if update.model else ""
        raise NotFoundError(
            f"sensor {sensor!r} has sent no connections{with_model}; see: picket models baselines",
            code="sensor_not_found",
            sensor=sensor,
        )
    if len(matches) > 1:
        names = ", ".join(sorted(baseline.model for _, baseline in matches))
        raise ConflictError(
            f"several models score sensor {sensor!r}; specify one of: {names}",
            code="ambiguous_model",
        )
    stream, baseline = matches[0]
    others = select(StreamRow, BaselineRow).join(BaselineRow)
    others = others.where(BaselineRow.model == baseline.model, StreamRow.id != stream.id)
    for other_stream, other_baseline in session.execute(others).all():
        if update.enabled and is_renewal_enabled(session, other_stream, other_baseline):
            raise ConflictError(
                f"model {baseline.model!r} is already renewed from sensor {other_stream.sensor!r}",
                code="model_already_renewed",
            )
    baseline.renewal_override = update.enabled
    record_audit_event(
        session,
        actor=actor,
        action="enable-renewal" if update.enabled else "disable-renewal",
        kind=MODELS.kind,
        subject=baseline.model,
        detail=f"sensor {sensor}",
    )
    return _describe_baseline(session, stream, baseline)


def _describe_baseline(session: Session, stream: StreamRow, baseline: BaselineRow) -> BaselineRead:
    live = find_live_version(session, stream, baseline)
    status: BaselineStatus = "live" if live else "collecting"
    if not is_renewal_enabled(session, stream, baseline):
        status = "frozen"
    elif baseline.candidate_version:
        status = "shadow"
    elif is_training(session, baseline):
        status = "training"
    row_count = select(func.sum(FeatureSampleRow.row_count)).filter_by(stream_id=stream.id)
    return BaselineRead(
        sensor=stream.sensor,
        model=baseline.model,
        status=status,
        live_version=live.number if live else None,
        candidate_version=baseline.candidate_version,
        sample_row_count=session.scalar(row_count) or 0,
        job_id=baseline.job_id,
        last_decision=baseline.last_decision,
    )
