"""One analysis of a stream's window: its detections, and the rows that then expire."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl

from picket.app.db.tables import SegmentRow
from picket.app.ingest.segments import SegmentChanges, SegmentKind, StoredRows
from picket.training.behaviour.analysis import SiteOptions, analyse_activity, rank_detections
from picket.training.behaviour.retention import expire_activity
from picket.training.behaviour.traffic import HISTORY_SCHEMA
from picket.training.data.activity import Activity
from picket.training.data.detections import Detection
from picket.training.pipeline.files import detect_record_anomalies
from picket.training.sensors.flow_merging import merge_flow_connections

CLOCK_SAMPLE_ROWS = 1000


@dataclass(frozen=True, slots=True)
class WindowAnalysis:
    """`changes` removes the expired rows, of which the latest has the time `expired_until`."""

    detections: list[Detection]
    changes: SegmentChanges
    expired_until: float | None


def analyse_window(
    segments: Sequence[SegmentRow],
    options: SiteOptions,
    max_row_count: int,
    remove_untrusted: Callable[[Sequence[Detection], pl.DataFrame], pl.DataFrame],
) -> WindowAnalysis:
    """Analyse all rows of `segments`. Expiry comes second, so no row expires unanalysed.

    Args:
        remove_untrusted: Given the detections and the expired connections, returns those
            connections that the history may learn.
    """
    connections, events, records, history = (
        StoredRows.from_segments(segments, kind)
        for kind in (
            SegmentKind.CONNECTIONS,
            SegmentKind.EVENTS,
            SegmentKind.RECORDS,
            SegmentKind.HISTORY,
        )
    )
    activity, record_activity = Activity(connections.rows, events.rows), Activity(records.rows)
    detections = detect_record_anomalies(record_activity, options)
    if activity.row_count:
        merged = Activity(merge_flow_connections(connections.rows), events.rows)
        detections += analyse_activity(merged, history.rows, options).detections

    # Records have the server's time and no contacts, so they expire separately.
    record_limit = max(max_row_count - activity.row_count, max_row_count // 10)
    kept_records, _ = expire_activity(
        record_activity, HISTORY_SCHEMA.to_frame(), time.time(), max_row_count=record_limit
    )
    kept, new_history = expire_activity(
        activity,
        history.rows,
        _estimate_sensor_time(activity),
        options.internal_networks,
        max_row_count,
        partial(remove_untrusted, detections),
    )
    changes = SegmentChanges()
    expiry_times = [
        connections.retain_rows(kept.connections, changes),
        events.retain_rows(kept.events, changes),
        records.retain_rows(kept_records.connections, changes),
    ]
    if new_history is not history.rows:
        changes.deleted_ids += [segment.id for segment in history.segments]
        changes.append_rows(SegmentKind.HISTORY, new_history)
    expired_until = max((value for value in expiry_times if value is not None), default=None)
    return WindowAnalysis(rank_detections(detections), changes, expired_until)


def _estimate_sensor_time(activity: Activity) -> float:
    """Return the median time of the latest rows, which a few wrong timestamps cannot advance."""
    rows = activity.connections if len(activity.connections) else activity.events
    median_time: float | None = rows.tail(CLOCK_SAMPLE_ROWS).select(pl.median("time")).item()
    return min(median_time or 0, time.time())
