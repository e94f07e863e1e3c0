"""Detects batches that a sensor has already sent, so that a retry is counted once."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from picket.app.db.tables import BatchRow, StreamRow
from picket.app.schemas.connections import IngestResponse

DELETION_INTERVAL_DIVISOR = 100
"""Old responses are deleted 1/100 of the limit at a time, which spares most requests a write."""


@dataclass(frozen=True)
class IngestPayload:
    """The decompressed lines of a request, and the client's optional id for them."""

    lines: bytes
    batch_id: str | None

    @cached_property
    def digest(self) -> bytes:
        hasher = hashlib.sha256(f"{self.batch_id or ''}\0".encode())
        hasher.update(self.lines)
        return hasher.digest()


def find_stored_response(
    session: Session, stream: StreamRow, payload: IngestPayload
) -> IngestResponse | None:
    """Return the response to an identical earlier batch, marked as a duplicate."""
    query = select(BatchRow.receipt).filter_by(stream_id=stream.id, digest=payload.digest)
    response = session.scalar(query)
    return IngestResponse.model_validate(response | {"duplicate": True}) if response else None


def store_response(
    session: Session,
    stream: StreamRow,
    payload: IngestPayload,
    response: IngestResponse,
    max_stored_batches: int,
) -> None:
    """Store the response to the stream's latest batch, and delete the oldest stored ones."""
    session.add(
        BatchRow(
            stream_id=stream.id,
            number=stream.batches,
            digest=payload.digest,
            receipt=response.model_dump(),
        )
    )
    if stream.batches % max(1, max_stored_batches // DELETION_INTERVAL_DIVISOR) == 0:
        is_expired = BatchRow.number <= stream.batches - max_stored_batches
        session.execute(delete(BatchRow).filter_by(stream_id=stream.id).where(is_expired))
