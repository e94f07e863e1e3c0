"""The job queue, stored in the `jobs` table.

Users submit, list and cancel jobs. A worker claims a job with a lease, which it must renew
before it expires. Only the holder of the current lease can store the job's result.
"""

import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, get_args

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from picket.app.core.escaping import escape_control_characters
from picket.app.datasets.store import get_dataset
from picket.app.db.audit import record_audit_event
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import ACTIVE_JOB_STATUSES, JobRow, get_utc_now
from picket.app.errors import ConflictError, NotFoundError
from picket.app.registry.models import MODELS
from picket.app.schemas.jobs import (
    Evaluate,
    JobDetail,
    JobRead,
    JobSpec,
    JobStatus,
    RenewBaseline,
    TrainCommands,
)
from picket.training.core.errors import InputError

MAX_ATTEMPTS = 3


class LeaseLostError(ConflictError):
    """The job was cancelled, has finished, or was claimed by another worker."""

    code = "lease_lost"


@dataclass(frozen=True)
class Lease:
    """A worker's claim on a job, valid while `token` equals the job's `lease` column."""

    job_id: int
    token: str
    spec: dict[str, Any]
    actor: str


def submit_job(session: Session, spec: JobSpec, *, actor: str) -> JobRead:
    """Check that the datasets and the model that `spec` names exist, and enqueue the job."""
    acquire_lock(session, "datasets")
    expected_kind = "commands" if isinstance(spec, TrainCommands) else "connections"
    for dataset_id in spec.datasets:
        if (kind := get_dataset(session, dataset_id).kind) != expected_kind:
            raise InputError(
                f"dataset {dataset_id} has kind {kind!r}; this job requires {expected_kind!r}",
                code="wrong_dataset_kind",
                dataset_id=dataset_id,
            )
    if isinstance(spec, Evaluate):
        # Pin the version, because the live version may change before the job starts.
        version = MODELS.get_version(session, spec.model, spec.version)
        spec = spec.model_copy(update={"version": version.number})
    return enqueue_job(session, spec, actor=actor)


def enqueue_job(session: Session, spec: JobSpec | RenewBaseline, *, actor: str) -> JobRead:
    job = JobRow(
        kind=spec.kind, status="queued", spec=spec.model_dump(mode="json"), created_by=actor, log=[]
    )
    job.append_log("queued")
    session.add(job)
    session.flush()
    _record_job_event(session, actor, "submit", job)
    return JobRead.model_validate(job)


def list_jobs(
    session: Session, status: JobStatus | None = None, limit: int = 100, before: int | None = None
) -> list[JobRead]:
    """Return up to `limit` jobs, newest first, with ids below `before` if it is given."""
    query = select(JobRow).order_by(JobRow.id.desc()).limit(limit)
    if status:
        query = query.filter_by(status=status)
    if before:
        query = query.where(JobRow.id < before)
    return list(map(JobRead.model_validate, session.scalars(query)))


def count_jobs(session: Session) -> dict[str, int]:
    """Return the number of jobs with each status."""
    counts = session.execute(select(JobRow.status, func.count()).group_by(JobRow.status))
    return dict.fromkeys(get_args(JobStatus), 0) | dict(counts.all())


def describe_job(session: Session, job_id: int) -> JobDetail:
    return JobDetail.model_validate(_get_job(session, job_id))


def cancel_job(session: Session, job_id: int, *, actor: str) -> JobRead:
    """Cancel a job and revoke its lease. Its worker then terminates the job's process."""
    job = _get_job(session, job_id, for_update=True)
    if job.status not in ACTIVE_JOB_STATUSES:
        raise ConflictError(
            f"job {job_id} has already finished with status {job.status!r}", code="job_finished"
        )
    finish_job(job, "cancelled", f"cancelled by {actor}")
    _record_job_event(session, actor, "cancel", job)
    return JobRead.model_validate(job)


def claim_job(database: Database, worker_name: str, lease_seconds: float) -> Lease | None:
    """Lease the oldest queued job, or return None if the queue is empty."""
    query = select(JobRow).filter_by(status="queued").order_by(JobRow.id).limit(1)
    # Polling an empty queue must not take SQLite's write lock.
    with database.begin_read() as session:
        if session.scalar(query) is None:
            return None
    with database.begin_write() as session:
        job = session.scalar(query.with_for_update(skip_locked=True))
        if job is None:
            return None
        job.status, job.lease, job.started_at = "running", secrets.token_hex(16), get_utc_now()
        job.attempts += 1
        job.append_log(f"attempt {job.attempts} started by {worker_name}")
        renew_lease(session, job, lease_seconds)
        return Lease(job.id, job.lease, job.spec, job.created_by)


def lock_leased_job(session: Session, lease: Lease) -> JobRow:
    """Lock and return the job's row, or raise `LeaseLostError` if `lease` is not current."""
    job = session.get(JobRow, lease.job_id, with_for_update=True)
    if job is None or job.lease != lease.token:
        raise LeaseLostError(f"this worker no longer holds the lease on job {lease.job_id}")
    return job


def renew_lease(session: Session, job: JobRow, lease_seconds: float) -> None:
    job.lease_ends_at = _get_database_time(session) + timedelta(seconds=lease_seconds)


def finish_job(job: JobRow, status: JobStatus, message: str) -> None:
    """Set a final `status`, release the lease and log `message`."""
    job.status, job.lease, job.finished_at = status, None, get_utc_now()
    # The message may quote input data, and PostgreSQL's text type cannot store NUL.
    job.error = escape_control_characters(message) if status == "failed" else None
    job.append_log(message)


def retry_job(job: JobRow, message: str) -> None:
    """Requeue a job after a transient failure, or fail it after `MAX_ATTEMPTS` attempts."""
    if job.attempts >= MAX_ATTEMPTS:
        finish_job(job, "failed", f"{message}; failed after {job.attempts} attempts")
    else:
        job.status, job.lease, job.stage, job.progress = "queued", None, None, 0.0
        job.append_log(f"{message}; requeued")


def requeue_expired_jobs(database: Database) -> None:
    """Retry the running jobs whose lease has expired.

    Servers also call this, so that a job does not remain `running` when no worker is alive.
    """
    with database.begin_read() as session:
        if not session.scalar(_select_expired_jobs(session)):
            return
    with database.begin_write() as session:
        for job in session.scalars(_select_expired_jobs(session).with_for_update(skip_locked=True)):
            retry_job(job, "the worker's lease expired")


def _select_expired_jobs(session: Session) -> Select[JobRow]:
    is_expired = JobRow.lease_ends_at < _get_database_time(session)
    return select(JobRow).filter_by(status="running").where(is_expired)


def _get_database_time(session: Session) -> datetime:
    """Return the time on the database's host, because the workers' clocks may differ."""
    if session.get_bind().dialect.name != "postgresql":
        return get_utc_now()
    timestamp: datetime = session.execute(select(func.clock_timestamp())).scalar_one()
    return timestamp


def _get_job(session: Session, job_id: int, *, for_update: bool = False) -> JobRow:
    job = session.get(JobRow, job_id, with_for_update=for_update)
    if job is None:
        raise NotFoundError(
            f"job {job_id} does not exist; see: picket jobs list", code="job_not_found"
        )
    return job


def _record_job_event(session: Session, actor: str, action: str, job: JobRow) -> None:
    record_audit_event(
        session, actor=actor, action=action, kind="job", subject=job.id, detail=job.kind
    )
