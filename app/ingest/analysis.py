"""Analyses the stored window of each stream that has new batches, and updates its alerts."""

import logging
import threading
import time
from collections import defaultdict
from datetime import timedelta
from functools import partial

from sqlalchemy import Select, func, or_, select, update
from sqlalchemy.orm import Session

from picket.app.alerts.store import AlertOrigin, upsert_alerts
from picket.app.alerts.suppressions import list_suppressed_networks
from picket.app.core.settings import Settings
from picket.app.db.baseline_tables import BaselineRow
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import SegmentRow, StreamRow, get_utc_now
from picket.app.schemas.constants import AlertKind, EndpointSide
from picket.training.core.errors import PicketError
lazy from picket.app.baselines.samples import find_due_parts, merge_parts
lazy from picket.app.baselines.scopes import remove_untrusted_connections
lazy from picket.app.ingest.segments import load_segments
lazy from picket.app.ingest.window import analyse_window
lazy from picket.training.behaviour.analysis import SiteOptions
lazy from picket.training.behaviour.retention import MAX_ROW_COUNT

logger = logging.getLogger("app.ingest")

IDLE_TIME_FACTOR = 9
"""A stream's next background analysis waits this many times as long as its last one took."""
LEASE_DURATION = timedelta(minutes=2)
"""If the process that is analysing a stream dies, another takes over after this time."""
MAX_REFRESH_ROW_COUNT = 500_000
MAX_REFRESH_SECONDS = 10
"""A request for alerts starts no further analysis after this time."""


class StreamAnalyser:
    """Runs pending analyses. Any number of threads and processes may share one database.

    Args:
        max_row_count: The size limit of a stream's window. By default, `MAX_ROW_COUNT`.
    """

    def __init__(
        self, database: Database, settings: Settings, *, max_row_count: int | None = None
    ) -> None:
        self._database = database
        self._internal_networks = settings.internal_networks
        self._max_row_count = max_row_count
        self._lock_by_stream: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

    def run_due_analyses(self) -> None:
        """Analyse each pending stream that has been idle long enough. This is a periodic task."""
        is_due = or_(
            StreamRow.next_analysis_at.is_(None), StreamRow.next_analysis_at <= get_utc_now()
        )
        for stream_id in self._list_stream_ids(_select_pending_ids().where(is_due)):
            with self._database.begin_write() as session:
                lease = update(StreamRow).where(StreamRow.id == stream_id, is_due)
                lease = lease.values(next_analysis_at=get_utc_now() + LEASE_DURATION)
                is_leased = session.scalar(lease.returning(StreamRow.id)) is not None
            if is_leased:
                self._try_analysis(stream_id)

    def refresh_alerts(self) -> None:
        """Analyse the pending streams with small windows, so that a read sees their alerts."""
        deadline = time.monotonic() + MAX_REFRESH_SECONDS
        row_count = select(func.coalesce(func.sum(SegmentRow.row_count), 0))
        row_count = row_count.where(SegmentRow.stream_id == StreamRow.id)
        is_small = row_count.scalar_subquery() <= MAX_REFRESH_ROW_COUNT
        for stream_id in self._list_stream_ids(_select_pending_ids().where(is_small)):
            if time.monotonic() < deadline:
                self._try_analysis(stream_id)

    def finish_analyses(self) -> None:
        """Analyse every batch that has been committed so far, however long that takes."""
        for stream_id in self._list_stream_ids(_select_pending_ids()):
            self._analyse_stream(stream_id)

    def _list_stream_ids(self, query: Select[int]) -> list[int]:
        with self._database.begin_read() as session:
            return list(session.scalars(query))

    def _try_analysis(self, stream_id: int) -> None:
        """Analyse a stream. If that fails, it stays pending and other streams are unaffected."""
        try:
            self._analyse_stream(stream_id)
        except Exception as error:
            is_unexpected = not isinstance(error, PicketError)
            logger.error(
                "the analysis of stream %d failed: %s", stream_id, error, exc_info=is_unexpected
            )

    def _analyse_stream(self, stream_id: int) -> None:
        """Return when the batches that the stream has now are analysed, here or elsewhere."""
        with self._database.begin_read() as session:
            # Read first, so that each of these parts belongs to one of the counted batches.
            part_ids = find_due_parts(session, stream_id)
            batch_count = session.scalar(select(StreamRow.batches).filter_by(id=stream_id)) or 0
        with self._lock_by_stream[stream_id]:
            while not self._analyse_window(stream_id, batch_count):
                pass
            if part_ids:
                merge_parts(self._database, stream_id, part_ids[-1])

    def _analyse_window(self, stream_id: int, batch_count: int) -> bool:
        """Run one analysis. Return whether the first `batch_count` batches are then analysed."""
        start_time = time.monotonic()
        max_row_count = self._max_row_count or MAX_ROW_COUNT
        with self._database.begin_read() as session:
            snapshot = session.get(StreamRow, stream_id)
            if snapshot is None or snapshot.analysed_batches >= batch_count:
                return True
            options = self._load_options(session)
            # A backlog is analysed in steps, each of which expires enough rows for the next.
            segments, is_complete = load_segments(session, stream_id, max_row_count * 5 // 4)
        remove_untrusted = partial(remove_untrusted_connections, self._database, stream_id)
        result = analyse_window(segments, options, max_row_count, remove_untrusted)

        with self._database.begin_write() as session:
            acquire_lock(session, "suppressions")
            stream = session.get(StreamRow, stream_id, with_for_update=True)
            if stream is None:
                return True
            is_current = stream.analysis_count == snapshot.analysis_count
            if not is_current or self._load_options(session) != options:
                return False
            baseline = session.get(BaselineRow, stream_id)
            model = None if stream.version is None else (baseline or stream).model
            origin = AlertOrigin(
                AlertKind.CONNECTION, stream.version, stream_id, stream.sensor, model
            )
            upsert_alerts(session, origin, result.detections, stream.expired_until)
            result.changes.write_changes(session, stream_id)
            if result.expired_until is not None:
                stream.expired_until = max(result.expired_until, stream.expired_until or 0)
            stream.analysis_count += 1
            if is_complete:
                stream.analysed_batches = snapshot.batches
            idle_seconds = IDLE_TIME_FACTOR * (time.monotonic() - start_time)
            stream.next_analysis_at = get_utc_now() + timedelta(seconds=idle_seconds)
        return is_complete

    def _load_options(self, session: Session) -> SiteOptions:
        suppressed = list_suppressed_networks(session)
        return SiteOptions(
            self._internal_networks,
            suppressed[EndpointSide.SOURCE],
            suppressed[EndpointSide.TARGET],
        )


def _select_pending_ids() -> Select[int]:
    is_pending = StreamRow.analysed_batches < StreamRow.batches
    return select(StreamRow.id).where(is_pending).order_by(StreamRow.updated_at.desc())
