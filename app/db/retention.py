"""Retention of the audit log and of finished jobs, which bounds the size of their tables."""

from datetime import timedelta

from sqlalchemy import delete, func, select

from picket.app.core.settings import Settings
from picket.app.db.database import Database
from picket.app.db.tables import ACTIVE_JOB_STATUSES, AuditRow, JobRow, get_utc_now

MAX_AUDIT_ROWS = 1_000_000
MAX_FINISHED_JOBS = 10_000
DELETE_BATCH_SIZE = 1000
"""Rows deleted per transaction, so that other writers do not wait long."""


def delete_expired_history(
    database: Database,
    settings: Settings,
    *,
    max_audit_rows: int = MAX_AUDIT_ROWS,
    max_finished_jobs: int = MAX_FINISHED_JOBS,
) -> None:
    """Delete the audit entries and finished jobs that exceed their retention period or count."""
    now = get_utc_now()
    newest_audit_id = select(func.max(AuditRow.id)).scalar_subquery()
    # The newest entry is always kept: `picket restore` treats a registry without one as empty.
    is_expired_entry = (AuditRow.id < newest_audit_id) & (
        (AuditRow.at < now - timedelta(days=settings.audit_retention_days))
        | (AuditRow.id <= newest_audit_id - max_audit_rows)
    )
    is_finished = JobRow.status.not_in(ACTIVE_JOB_STATUSES)
    finished_ids = select(JobRow.id).where(is_finished).order_by(JobRow.id.desc())
    is_expired_job = is_finished & (
        (JobRow.finished_at < now - timedelta(days=settings.job_retention_days))
        | (JobRow.id <= finished_ids.offset(max_finished_jobs).limit(1).scalar_subquery())
    )
    for table, is_expired in ((AuditRow, is_expired_entry), (JobRow, is_expired_job)):
        while True:
            with database.begin_read() as session:
                query = select(table.id).where(is_expired).limit(DELETE_BATCH_SIZE)
                row_ids = session.scalars(query).all()
            if not row_ids:
                break
            with database.begin_write() as session:
                session.execute(delete(table).where(table.id.in_(row_ids)))
