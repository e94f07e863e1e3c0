"""The lifecycle of a candidate version: training, shadow evaluation, and promotion or rejection."""

from dataclasses import replace

import polars as pl
from sqlalchemy import select
from sqlalchemy.orm import Session

from picket.app.baselines.samples import load_marked_alerts, load_normal_rows
from picket.app.baselines.state import (
    RENEWAL_ACTOR,
    find_live_version,
    is_own_model,
    is_renewal_enabled,
)
from picket.app.db.audit import record_audit_event
from picket.app.db.baseline_tables import BaselineRow
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import StreamRow, VersionRow
from picket.app.errors import ConflictError, NotFoundError
from picket.app.registry.models import MODELS, load_model, promote_model, store_model
from picket.app.schemas.constants import AlertStatus
from picket.app.schemas.jobs import RenewBaseline
from picket.training.behaviour.traffic import HOUR
from picket.training.connections.model import ConnectionModel
from picket.training.connections.options import TrainingOptions
from picket.training.core.errors import DamagedModelError
from picket.training.core.progress import ProgressCallback
from picket.training.pipeline.renewal import (
    ShadowResult,
    build_baseline_schema,
    build_renewal_table,
    evaluate_candidate,
    train_renewed_model,
)

MIN_TRAINING_ROWS = 2000
MIN_TRAINING_SECONDS = 23 * HOUR
MIN_SHADOW_ROWS = 500
MIN_SHADOW_SECONDS = 6 * HOUR
MAX_ROLLBACK_VERSIONS = 5
"""Automatically trained versions are deleted, except this many that were live most recently."""


def has_enough_rows(session: Session, baseline: BaselineRow) -> bool:
    """Return whether the stream's sample is large enough, and long enough, to train on."""
    return _covers_period(
        load_normal_rows(session, baseline), MIN_TRAINING_ROWS, MIN_TRAINING_SECONDS
    )


def train_candidate(
    database: Database, spec: RenewBaseline, progress: ProgressCallback
) -> ConnectionModel:
    """Train on the stream's sample and marked alerts, with the live version's options."""
    with database.begin_read() as session:
        stream, baseline = _get_stream(session, spec)
        live_version = find_live_version(session, stream, baseline)
        live = load_model(session, spec.model, live_version.number)[1] if live_version else None
        rows = load_normal_rows(session, baseline).filter(pl.col("time") <= spec.until)
        true_alerts = load_marked_alerts(session, baseline, AlertStatus.TRUE)
        false_alerts = load_marked_alerts(session, baseline, AlertStatus.FALSE)
    if len(rows) < MIN_TRAINING_ROWS:
        raise ConflictError(
            f"sensor {spec.sensor!r} has {len(rows):,} sampled rows outside open and true alerts; "
            f"training requires {MIN_TRAINING_ROWS:,}",
            code="too_few_normal_rows",
        )
    schema = build_baseline_schema(rows, rows["kind"][0])
    if live and not is_own_model(stream, baseline):
        schema = live.schema
    options = live.card.options if live else TrainingOptions()
    options = replace(options, synthetic=False, exclude_clusters=(), keep_clusters=())
    table = build_renewal_table(rows, true_alerts, false_alerts, schema)
    return train_renewed_model(table, options, progress)


def store_candidate(session: Session, spec: RenewBaseline, model: ConnectionModel) -> int:
    """Store `model` as a version that awaits its shadow evaluation, and return its number."""
    acquire_lock(session, f"baseline {spec.stream_id}")
    stream, baseline = _get_stream(session, spec)
    if MODELS.find_model(session, spec.model) is None and is_own_model(stream, baseline):
        baseline.is_own_model_live = False
    baseline.candidate_version = store_model(session, spec.model, model, actor=RENEWAL_ACTOR).number
    return baseline.candidate_version


def evaluate_in_shadow(
    session: Session, stream: StreamRow, baseline: BaselineRow
) -> ShadowResult | None:
    """Score the traffic since the candidate's training, or return None if there is too little."""
    rows = load_normal_rows(session, baseline, since=baseline.trained_until or 0)
    if not _covers_period(rows, MIN_SHADOW_ROWS, MIN_SHADOW_SECONDS):
        return None
    live_version = find_live_version(session, stream, baseline)
    try:
        version, candidate = load_model(session, baseline.model, baseline.candidate_version)
        live = load_model(session, baseline.model, live_version.number)[1] if live_version else None
    except (NotFoundError, DamagedModelError) as error:
        return ShadowResult("not evaluated", str(error))
    if live_version and live_version.number > version.number:
        return ShadowResult("not evaluated", f"the newer version {live_version.number} is live")
    true_alerts = load_marked_alerts(session, baseline, AlertStatus.TRUE)
    return evaluate_candidate(candidate, live, rows, true_alerts)


def apply_shadow_result(
    session: Session, stream: StreamRow, baseline: BaselineRow, result: ShadowResult
) -> None:
    """Promote or reject the candidate, record the decision and delete obsolete versions."""
    number, rejection = baseline.candidate_version, result.rejection
    assert number is not None
    is_own = is_own_model(stream, baseline)
    if rejection is None:
        had_live_version = find_live_version(session, stream, baseline) is not None
        try:
            # No client depends on the schema of a sensor's own baseline.
            model = promote_model(
                session, baseline.model, number, actor=RENEWAL_ACTOR, force=is_own
            )
        except (ConflictError, NotFoundError) as error:
            rejection = str(error)
        else:
            baseline.is_own_model_live |= is_own
            if not had_live_version:
                # A rollback must not restore a first version that was rejected.
                model.earlier_live = []
    outcome = f"rejected because {rejection}" if rejection else "promoted"
    baseline.last_decision = f"version {number} {outcome}: {result.figures}"
    baseline.candidate_version = None
    record_audit_event(
        session,
        actor=RENEWAL_ACTOR,
        action="reject" if rejection else "accept",
        kind=MODELS.kind,
        subject=baseline.model,
        detail=baseline.last_decision,
    )
    _delete_obsolete_versions(session, baseline.model, number)


def _delete_obsolete_versions(session: Session, name: str, candidate_number: int) -> None:
    """Delete automatic versions. The latest candidate stays, so that a user can inspect it."""
    if model := MODELS.find_model(session, name):
        kept = [model.live_version, candidate_number, *model.earlier_live[-MAX_ROLLBACK_VERSIONS:]]
        query = select(VersionRow.number).filter_by(model_id=model.id, created_by=RENEWAL_ACTOR)
        for number in session.scalars(query.where(VersionRow.number.not_in(kept))).all():
            MODELS.delete_version(session, name, number, actor=RENEWAL_ACTOR)


def _get_stream(session: Session, spec: RenewBaseline) -> tuple[StreamRow, BaselineRow]:
    """Return the stream of `spec`, or raise `ConflictError` if it no longer renews the model."""
    stream, baseline = (
        session.get(StreamRow, spec.stream_id),
        session.get(BaselineRow, spec.stream_id),
    )
    if not (
        stream
        and baseline
        and baseline.model == spec.model
        and is_renewal_enabled(session, stream, baseline)
    ):
        raise ConflictError(
            f"sensor {spec.sensor!r} no longer renews model {spec.model!r}", code="renewal_disabled"
        )
    return stream, baseline


def _covers_period(rows: pl.DataFrame, min_row_count: int, min_seconds: float) -> bool:
    time_span = pl.max("time") - pl.min("time")
    return len(rows) >= min_row_count and bool(rows.select(time_span).item() >= min_seconds)
