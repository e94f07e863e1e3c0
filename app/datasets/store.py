"""Storage of uploaded datasets in the registry, where every worker and backup can read them.

Each chunk is written or deleted in its own transaction, because a 2 GB transaction would block
other writers for too long.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session, undefer

from picket.app.db.audit import record_audit_event
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import (
    ACTIVE_JOB_STATUSES,
    DatasetChunkRow,
    DatasetRow,
    JobRow,
    get_utc_now,
)
from picket.app.errors import ConflictError, NotFoundError, UnavailableError
from picket.app.schemas.jobs import DatasetKind, DatasetRead

UPLOAD_TIMEOUT = timedelta(minutes=5)
"""The maximum interval between two chunks of an upload."""
UPLOAD_EXPIRY = 2 * UPLOAD_TIMEOUT
"""The age at which an incomplete dataset is deleted. Its upload has timed out by then."""


class DatasetWriter:
    """Appends chunks to an incomplete dataset."""

    def __init__(self, database: Database, dataset_id: int) -> None:
        self._database = database
        self._dataset_id = dataset_id
        self._digest = hashlib.sha256()
        self._chunk_count = self._size_bytes = 0

    def write_chunk(self, content: bytes, user: str | None = None) -> None:
        """Append a chunk. Erasing `user` later deletes it."""
        chunk = DatasetChunkRow(
            dataset_id=self._dataset_id, number=self._chunk_count, user=user, content=content
        )
        with self._database.begin_write() as session:
            self._lock_dataset(session).created_at = get_utc_now()
            session.add(chunk)
        self._digest.update(content)
        self._chunk_count += 1
        self._size_bytes += len(content)

    def complete_dataset(self) -> DatasetRead:
        """Store the size and checksum, and make the dataset visible."""
        with self._database.begin_write() as session:
            row = self._lock_dataset(session)
            row.size, row.sha256, row.complete = self._size_bytes, self._digest.hexdigest(), True
            _record_dataset_event(session, row.created_by, "upload", row)
            return DatasetRead.model_validate(row)

    def _lock_dataset(self, session: Session) -> DatasetRow:
        row = session.get(DatasetRow, self._dataset_id, with_for_update=True)
        if row is None or row.created_at < get_utc_now() - UPLOAD_TIMEOUT:
            raise ConflictError(
                f"the upload timed out after {UPLOAD_TIMEOUT.seconds} s without data; retry it",
                code="upload_timeout",
            )
        return row


@contextmanager
def create_dataset(
    database: Database, name: str, kind: DatasetKind, actor: str
) -> Iterator[DatasetWriter]:
    """Yield a writer for a new, hidden dataset, which is deleted if the block raises."""
    row = DatasetRow(name=name, kind=kind, size=0, sha256="", complete=False, created_by=actor)
    with database.begin_write() as session:
        session.add(row)
    try:
        yield DatasetWriter(database, row.id)
    except BaseException:
        with suppress(UnavailableError):
            _purge_dataset(database, row.id)
        raise


def list_datasets(session: Session) -> list[DatasetRead]:
    rows = session.scalars(select(DatasetRow).filter_by(complete=True).order_by(DatasetRow.id))
    return list(map(DatasetRead.model_validate, rows))


def get_dataset(session: Session, dataset_id: int) -> DatasetRow:
    """Return a complete dataset, or raise `NotFoundError`."""
    row = session.get(DatasetRow, dataset_id)
    if row is None or not row.complete:
        raise NotFoundError(
            f"dataset {dataset_id} does not exist; see: picket datasets list",
            code="dataset_not_found",
            dataset_id=dataset_id,
        )
    return row


def read_chunks(database: Database, dataset_id: int) -> Iterator[bytes]:
    """Yield the content of each chunk in order, with no transaction open between chunks."""
    with database.begin_read() as session:
        numbers = _list_chunk_numbers(session, dataset_id)
    for number in numbers:
        with database.begin_read() as session:
            chunk = session.get(DatasetChunkRow, (dataset_id, number))
        if chunk is None:
            raise ConflictError(
                f"chunk {number} of dataset {dataset_id} was deleted during the read",
                code="dataset_changed",
            )
        yield chunk.content


def delete_dataset(database: Database, dataset_id: int, *, actor: str) -> None:
    """Delete a dataset, or raise `ConflictError` if a queued or running job uses it."""
    with database.begin_write() as session:
        acquire_lock(session, "datasets")
        row = get_dataset(session, dataset_id)
        for job in session.scalars(select(JobRow).where(JobRow.status.in_(ACTIVE_JOB_STATUSES))):
            if dataset_id in job.spec.get("datasets", ()):
                raise ConflictError(
                    f"dataset {dataset_id} is in use by job {job.id}; wait for it or cancel it",
                    code="dataset_in_use",
                    job_id=job.id,
                )
        row.complete = False
        _record_dataset_event(session, actor, "delete", row)
    _purge_dataset(database, dataset_id)


def erase_user_data(session: Session, user: str) -> None:
    """Remove `user` from job results and datasets, and delete datasets that become empty."""
    enrolment_jobs = select(JobRow).filter_by(kind="train-commands", status="succeeded")
    for job in session.scalars(enrolment_jobs.options(undefer(JobRow.result))):
        job.result = {
            field: {name: entry for name, entry in entry_by_user.items() if name != user}
            for field, entry_by_user in (job.result or {}).items()
        }
    size_query = select(DatasetChunkRow.dataset_id, func.length(DatasetChunkRow.content))
    chunk_sizes = session.execute(size_query.filter_by(user=user)).all()
    session.execute(delete(DatasetChunkRow).filter_by(user=user))
    for dataset_id, size in chunk_sizes:
        session.execute(
            update(DatasetRow).filter_by(id=dataset_id).values(size=DatasetRow.size - size)
        )
        if not _list_chunk_numbers(session, dataset_id):
            session.execute(delete(DatasetRow).filter_by(id=dataset_id, complete=True))


def delete_abandoned_datasets(database: Database) -> None:
    """Delete the incomplete datasets that remain after an interrupted upload or deletion."""
    is_expired = DatasetRow.created_at < get_utc_now() - UPLOAD_EXPIRY
    query = select(DatasetRow.id).filter_by(complete=False).where(is_expired)
    with database.begin_read() as session:
        dataset_ids = session.scalars(query).all()
    for dataset_id in dataset_ids:
        _purge_dataset(database, dataset_id)


def _purge_dataset(database: Database, dataset_id: int) -> None:
    with database.begin_read() as session:
        numbers = _list_chunk_numbers(session, dataset_id)
    for number in numbers:
        with database.begin_write() as session:
            session.execute(delete(DatasetChunkRow).filter_by(dataset_id=dataset_id, number=number))
    with database.begin_write() as session:
        session.execute(delete(DatasetRow).filter_by(id=dataset_id))


def _list_chunk_numbers(session: Session, dataset_id: int) -> Sequence[int]:
    query = select(DatasetChunkRow.number).filter_by(dataset_id=dataset_id)
    return session.scalars(query.order_by(DatasetChunkRow.number)).all()


def _record_dataset_event(session: Session, actor: str, action: str, row: DatasetRow) -> None:
    record_audit_event(
        session, actor=actor, action=action, kind="dataset", subject=row.id, detail=row.name
    )
