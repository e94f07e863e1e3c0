from datetime import timedelta

import pytest
from sqlalchemy import select, update

from picket.app.core.settings import load_settings
from picket.app.db.audit import record_audit_event
from picket.app.db.retention import DELETE_BATCH_SIZE, delete_expired_history
from picket.app.db.tables import AuditRow, JobRow, get_utc_now
from picket.app.jobs import queue
from tests.workloads import submit_enrolments

pytestmark = pytest.mark.both_databases


def list_ids(database, table):
    with database.begin_read() as session:
        return sorted(session.scalars(select(table.id)))


def add_audit_entries(database, count):
    with database.begin_write() as session:
        for number in range(count):
            record_audit_event(session, actor="test", action="train", kind="model", subject=number)


def set_age(database, column, row_ids, days):
    table, timestamp = column.class_, get_utc_now() - timedelta(days=days)
    with database.begin_write() as session:
        session.execute(update(table).where(table.id.in_(row_ids)).values({column: timestamp}))


def test_expired_audit_entries_are_deleted_except_the_newest(database, monkeypatch):
    add_audit_entries(database, 4)
    set_age(database, AuditRow.at, [1], days=731)
    set_age(database, AuditRow.at, [2, 3, 4], days=729)
    delete_expired_history(database, load_settings())
    assert list_ids(database, AuditRow) == [2, 3, 4]

    monkeypatch.setenv("PICKET_AUDIT_RETENTION_DAYS", "30")
    delete_expired_history(database, load_settings())
    assert list_ids(database, AuditRow) == [4]


def test_oldest_audit_entries_are_deleted_above_the_row_limit(database):
    count = DELETE_BATCH_SIZE + 10
    add_audit_entries(database, count)
    delete_expired_history(database, load_settings(), max_audit_rows=2)
    assert list_ids(database, AuditRow) == [count - 1, count]


def test_finished_jobs_are_deleted_by_age_and_count_but_active_jobs_are_kept(database):
    submit_enrolments(database, 6)
    queue.claim_job(database, "worker-1", 60)
    with database.begin_write() as session:
        for job_id in (3, 4, 5, 6):
            queue.cancel_job(session, job_id, actor="test")
    set_age(database, JobRow.created_at, [1, 2], days=1000)
    set_age(database, JobRow.finished_at, [4], days=91)
    delete_expired_history(database, load_settings())
    assert list_ids(database, JobRow) == [1, 2, 3, 5, 6]

    delete_expired_history(database, load_settings(), max_finished_jobs=1)
    assert list_ids(database, JobRow) == [1, 2, 6]
