"""Validation and reduction of dataset uploads, which stream into the registry."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any, BinaryIO, cast

from picket.app.datasets.store import DatasetWriter, create_dataset
from picket.app.db.database import Database
from picket.app.profiles.enrolment import decode_history_chunk, encode_history_chunks
from picket.app.schemas.jobs import DatasetRead, UploadQuery
from picket.training.commands.histories import (
    History,
    merge_histories,
    read_history_stream,
    select_user_history,
)
from picket.training.core.errors import InputError, LimitError
from picket.training.data.sources import Source, iter_documents
lazy from picket.training.loading.reduction import reduce_file

CHUNK_BYTES = 2**20
MAX_REDUCED_UPLOAD_BYTES = 64 * 2**20


class ChunkStream(io.RawIOBase):
    """A readable binary stream over an iterable of chunks."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._remainder = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._remainder or memoryview(next(self._chunks, b""))
        size = min(len(chunk), len(buffer))
        buffer[:size], self._remainder = chunk[:size], chunk[size:]
        return size


def store_upload(
    database: Database, file: IO[bytes], upload: UploadQuery, *, actor: str
) -> DatasetRead:
    """Store `file` as a dataset: tables unchanged, sensor data and command histories reduced."""
    if upload.kind == "connections":
        file = io.BufferedReader(ChunkStream(reduce_file(file, upload.name, upload.label)))
    with create_dataset(database, upload.name, upload.kind, actor) as writer:
        if upload.kind == "commands":
            histories = select_user_history(_read_histories(file, upload), upload.user)
            for user, chunk in encode_history_chunks(database, histories).items():
                writer.write_chunk(chunk, user)
        else:
            _store_connections(file, upload.name, writer)
        return writer.complete_dataset()


def _store_connections(file: IO[bytes], name: str, writer: DatasetWriter) -> None:
    """Store `file` unchanged, decompressing it only to reject bombs and corrupt archives."""

    def write_and_yield_chunks() -> Iterator[bytes]:
        for chunk in _iter_chunks(file):
            writer.write_chunk(chunk)
            yield chunk

    stream = io.BufferedReader(ChunkStream(write_and_yield_chunks()))
    decompressed_bytes = sum(
        len(chunk)
        for document in iter_documents(Source(name, lambda: stream))
        for chunk in _iter_chunks(document.stream)
    )
    if not decompressed_bytes:
        raise InputError(f"{name} is empty", code="empty_upload")


def _read_histories(file: IO[bytes], upload: UploadQuery) -> dict[str, History]:
    if upload.reduced:
        return _read_reduced_histories(file)
    read_stream = partial(
        read_history_stream, user=upload.user, host=upload.host, flags=upload.flags
    )
    documents = iter_documents(Source(upload.name, lambda: file))
    return merge_histories(read_stream(cast(BinaryIO, document.stream)) for document in documents)


def _read_reduced_histories(file: IO[bytes]) -> dict[str, History]:
    """Decode the JSON of histories that the client has already reduced to command names."""
    body = file.read(MAX_REDUCED_UPLOAD_BYTES + 1)
    if len(body) > MAX_REDUCED_UPLOAD_BYTES:
        raise LimitError(
            f"with reduced=true, the body must be at most {MAX_REDUCED_UPLOAD_BYTES >> 20} MB",
            code="content_too_large",
        )
    try:
        return decode_history_chunk(body)
    except ValueError, RecursionError:
        # The decoder's message is omitted because it may quote the body.
        raise InputError(
            "with reduced=true, the body must be a JSON object of histories by user",
            code="invalid_histories",
        ) from None


def _iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK_BYTES), b"")
