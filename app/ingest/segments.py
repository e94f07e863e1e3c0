"""Stores a stream's data as append-only segments, so that a small batch is a small write."""

from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, batched
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sqlalchemy import Select, delete, insert, select, update
from sqlalchemy.orm import Session

from picket.app.db.database import Database
from picket.app.db.tables import SegmentRow, StreamRow
from picket.training.behaviour.traffic import HISTORY_SCHEMA
from picket.training.data.activity import (
    Activity,
    build_frame,
    get_connection_schema,
    get_event_schema,
)
lazy from picket.training.features.windows import HISTORY_DTYPE, HISTORY_SIZE
lazy from picket.training.sensors.flow_merging import merge_flow_connections

FULL_SEGMENT_ROWS = 8192
"""A segment of at least this many rows is never merged."""
MAX_SMALL_SEGMENTS = 128
"""Smaller segments of one kind are merged when there are more than this many."""
END_TIME_TOLERANCE_SECONDS = 0.001
_IDS_PER_STATEMENT = 10_000

type SegmentValues = dict[str, Any]


class SegmentKind(StrEnum):
    """What a segment contains. All but FEATURE_WINDOW are zstd-compressed Arrow streams."""

    CONNECTIONS = "connections"
    EVENTS = "events"
    RECORDS = "records"
    """The rows of tables, with the columns of connections."""
    HISTORY = "history"
    """The contacts of the activity that has expired."""
    FEATURE_WINDOW = "feature_window"
    """Consecutive parts of the window features' history, as `HISTORY_DTYPE` arrays."""


ACTIVITY_KINDS = (SegmentKind.CONNECTIONS, SegmentKind.EVENTS, SegmentKind.RECORDS)


@dataclass(slots=True)
class SegmentChanges:
    """Encoded changes to a stream's segments, which are prepared outside a write transaction."""

    inserts: list[SegmentValues] = field(default_factory=list)
    updates: list[SegmentValues] = field(default_factory=list)
    deleted_ids: list[int] = field(default_factory=list)

    def append_rows(self, kind: SegmentKind, rows: pl.DataFrame, identities: bytes = b"") -> None:
        if len(rows):
            self.inserts.append({"kind": kind, "identities": identities, **_encode_rows(rows)})

    def write_changes(self, session: Session, stream_id: int) -> None:
        for ids in batched(self.deleted_ids, _IDS_PER_STATEMENT, strict=False):
            session.execute(delete(SegmentRow).where(SegmentRow.id.in_(ids)))
        for values in self.updates:
            session.execute(update(SegmentRow).filter_by(id=values["id"]).values(values))
        for values in self.inserts:
            session.execute(insert(SegmentRow).values(stream_id=stream_id, **values))


@dataclass(frozen=True, slots=True)
class StoredRows:
    """A stream's segments of one kind in order of arrival, and their concatenated rows."""

    segments: Sequence[SegmentRow]
    rows: pl.DataFrame

    @classmethod
    def from_segments(cls, segments: Iterable[SegmentRow], kind: SegmentKind) -> StoredRows:
        # Sorted here, because SQLite would write the segments to a temporary file to sort them.
        segments = sorted((row for row in segments if row.kind == kind), key=lambda row: row.id)
        schema = {SegmentKind.EVENTS: get_event_schema(), SegmentKind.HISTORY: HISTORY_SCHEMA}.get(
            kind, get_connection_schema()
        )
        frames = [
            build_frame(pl.read_ipc_stream(zstd.decompress(segment.content)), schema)
            for segment in segments
        ]
        return cls(segments, pl.concat([schema.to_frame(), *frames], rechunk=True))

    def retain_rows(self, kept: pl.DataFrame, changes: SegmentChanges) -> float | None:
        """Add the changes that remove all rows but `kept` and that merge small segments.

        Returns:
            The latest time of a removed row, or None if none is removed.
        """
        is_kept = pl.repeat(True, len(self.rows), eager=True)
        if len(kept) < len(self.rows):
            kept_hashes = kept.select("time", "uid", "source", "target").hash_rows().implode()
            is_kept = self.rows["time", "uid", "source", "target"].hash_rows().is_in(kept_hashes)
        small_count = sum(segment.row_count < FULL_SEGMENT_ROWS for segment in self.segments)
        merged_size = FULL_SEGMENT_ROWS if small_count > MAX_SMALL_SEGMENTS else 0
        start = 0
        for group in _group_segments(self.segments, merged_size):
            row_count = sum(segment.row_count for segment in group)
            rows = self.rows.slice(start, row_count).filter(is_kept.slice(start, row_count))
            start += row_count
            if rows.is_empty():
                changes.deleted_ids += [segment.id for segment in group]
            elif len(group) > 1 or len(rows) < row_count:
                # The latest segment is reused, so that ids stay in order of arrival.
                changes.deleted_ids += [segment.id for segment in group[:-1]]
                identities = b"".join(segment.identities for segment in group)
                values = {"id": group[-1].id, "identities": identities, **_encode_rows(rows)}
                changes.updates.append(values)
        latest_time: float | None = self.rows.remove(is_kept).select(pl.max("time")).item()
        return latest_time


@dataclass(frozen=True, slots=True)
class FeatureWindow:
    """The stored history of the window features."""

    content_by_id: dict[int, bytes]

    @classmethod
    def from_stream(cls, session: Session, stream_id: int) -> FeatureWindow:
        query = select(SegmentRow.id, SegmentRow.content).order_by(SegmentRow.id)
        query = query.filter_by(stream_id=stream_id, kind=SegmentKind.FEATURE_WINDOW)
        return cls({row.id: row.content for row in session.execute(query)})

    def to_history(self) -> bytes:
        return b"".join(self.content_by_id.values())[-HISTORY_SIZE * HISTORY_DTYPE.itemsize :]

    def append_history(self, history: bytes, new_row_count: int, changes: SegmentChanges) -> None:
        """Append the last `new_row_count` rows of `history`, or occasionally replace all parts."""
        content = history[-new_row_count * HISTORY_DTYPE.itemsize :]
        stored_size = sum(map(len, self.content_by_id.values())) + len(content)
        if len(self.content_by_id) >= 4 * MAX_SMALL_SEGMENTS or stored_size >= 2 * len(history):
            changes.deleted_ids += self.content_by_id
            content = history
        changes.inserts.append(
            {"kind": SegmentKind.FEATURE_WINDOW, "row_count": 0, "content": content}
        )


def find_identities(
    session: Session, stream_id: int, min_end_time: float, max_end_time: float
) -> NDArray[np.uint64]:
    """Return the identities in the segments that have connections ending in this time range."""
    query = select(SegmentRow.identities).where(
        SegmentRow.stream_id == stream_id,
        SegmentRow.kind == SegmentKind.CONNECTIONS,
        SegmentRow.max_end_time >= float(min_end_time) - END_TIME_TOLERANCE_SECONDS,
        SegmentRow.min_end_time <= float(max_end_time) + END_TIME_TOLERANCE_SECONDS,
    )
    return np.frombuffer(b"".join(session.scalars(query)), "<u8")


def load_segments(
    session: Session, stream_id: int, max_row_count: int
) -> tuple[Sequence[SegmentRow], bool]:
    """Return a stream's history and oldest activity, and whether that is all of its activity.

    The activity ends with the first segment that exceeds `max_row_count` rows in total.
    """
    query = _select_segments(stream_id, [*ACTIVITY_KINDS, SegmentKind.HISTORY])
    sizes = session.execute(
        query.with_only_columns(SegmentRow.id, SegmentRow.row_count)
        .where(SegmentRow.kind != SegmentKind.HISTORY)
        .order_by(SegmentRow.id)
    ).all()
    totals = accumulate(size.row_count for size in sizes[:-1])
    for size, total in zip(sizes, totals, strict=False):
        if total > max_row_count:
            is_loaded = (SegmentRow.id <= size.id) | (SegmentRow.kind == SegmentKind.HISTORY)
            return session.scalars(query.where(is_loaded)).all(), False
    return session.scalars(query).all(), True


def iter_sensor_activity(
    database: Database, sensor: str | None = None
) -> Iterator[tuple[str, Activity]]:
    """Yield the sensor name and stored activity of each stream, or of the streams of `sensor`."""
    query = select(StreamRow.id, StreamRow.sensor).order_by(StreamRow.sensor, StreamRow.id)
    with database.begin_read() as session:
        streams = session.execute(query.filter_by(sensor=sensor) if sensor else query).all()
    kinds = SegmentKind.CONNECTIONS, SegmentKind.EVENTS
    for stream in streams:
        with database.begin_read() as session:
            segments = session.scalars(_select_segments(stream.id, kinds)).all()
        connections, events = (StoredRows.from_segments(segments, kind).rows for kind in kinds)
        yield stream.sensor, Activity(merge_flow_connections(connections), events)


def _select_segments(stream_id: int, kinds: Iterable[SegmentKind]) -> Select[SegmentRow]:
    is_selected = (SegmentRow.stream_id == stream_id) & SegmentRow.kind.in_(kinds)
    return select(SegmentRow).where(is_selected)


def _group_segments(segments: Iterable[SegmentRow], merged_size: int) -> Iterator[list[SegmentRow]]:
    """Yield runs of consecutive segments. Those below `merged_size` rows share a run."""
    group: list[SegmentRow] = []
    row_count = 0
    for segment in segments:
        if group and max(row_count, segment.row_count) >= merged_size:
            yield group
            group, row_count = [], 0
        group.append(segment)
        row_count += segment.row_count
    if group:
        yield group


def _encode_rows(rows: pl.DataFrame) -> SegmentValues:
    """Return the columns of a segment that contains `rows`."""
    # Categories are process-wide, and string views share buffers with rows outside the frame.
    plain = rows.cast({pl.Categorical: pl.String})
    buffer = plain.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest())
    values: SegmentValues = {"row_count": len(rows), "content": zstd.compress(buffer.getbuffer())}
    if "time" in rows:
        end_time = pl.col("time") + (pl.col("duration").fill_null(0) if "duration" in rows else 0)
        bounds = rows.select(min_end_time=end_time.min(), max_end_time=end_time.max())
        values |= bounds.row(0, named=True)
    return values
