"""Stores each stream's sample of feature rows, and the feature rows of its alerts.

/ingest appends a pending part for each batch. Parts are merged into one part a day only after
their connections are analysed, so training never reads a row that the detectors have not seen.
"""

import time
from collections.abc import Iterable
from compression import zstd
from datetime import timedelta

import polars as pl
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from picket.app.baselines.scopes import UNTRUSTED_STATUSES, load_alert_scopes, remove_alert_rows
from picket.app.db.baseline_tables import AlertFeaturesRow, BaselineRow, FeatureSampleRow
from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import AlertRow, get_utc_now
from picket.app.schemas.constants import AlertStatus
from picket.training.behaviour.traffic import DAY
from picket.training.pipeline.feature_sample import SAMPLE_SCHEMA, get_max_key, limit_daily_rows
lazy from picket.training.pipeline.renewal import AlertRows

MAX_SAMPLE_DAYS = 14
MAX_ALERT_ROWS = 200
MAX_MARKED_ALERTS = 200
"""Training and evaluation use this many of the latest alerts with each mark."""
MAX_PENDING_ROWS = 1000
MAX_PENDING_AGE = timedelta(minutes=15)
MAX_MERGED_ROWS = 500_000
"""The pending rows that one merge holds in memory."""


def encode_rows(rows: pl.DataFrame) -> bytes:
    buffer = rows.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest())
    return zstd.compress(buffer.getbuffer(), level=1)


def decode_rows(contents: Iterable[bytes]) -> pl.DataFrame:
    frames = (pl.read_ipc_stream(zstd.decompress(content)) for content in contents)
    return pl.concat([SAMPLE_SCHEMA.to_frame(), *frames], rechunk=True)


def find_due_parts(session: Session, stream_id: int) -> list[int]:
    """Return the ids of a stream's pending parts, or none until merging them is worth its cost."""
    query = select(FeatureSampleRow.id, FeatureSampleRow.row_count, FeatureSampleRow.received_at)
    parts = session.execute(query.filter_by(stream_id=stream_id, day=None).order_by("id")).all()
    is_old = parts and parts[0].received_at < get_utc_now() - MAX_PENDING_AGE
    is_large = sum(part.row_count for part in parts) >= MAX_PENDING_ROWS
    return [part.id for part in parts] if is_old or is_large else []


def merge_parts(database: Database, stream_id: int, last_part_id: int) -> None:
    """Merge the pending parts up to `last_part_id`, and store the feature rows of alerts."""
    while _merge_oldest_parts(database, stream_id, last_part_id):
        pass


def load_normal_rows(session: Session, baseline: BaselineRow, since: float = 0) -> pl.DataFrame:
    """Return the sampled rows after the time `since` that are in no open or true alert."""
    query = select(FeatureSampleRow.content).filter_by(stream_id=baseline.stream_id)
    rows = decode_rows(session.scalars(query.where(FeatureSampleRow.day >= int(since // DAY))))
    rows = rows.filter("is_sampled", pl.col("time") > since, kind=baseline.source)
    if rows.is_empty():
        return rows
    start_time = rows.select(pl.min("time")).item()
    scopes = load_alert_scopes(session, baseline.stream_id, UNTRUSTED_STATUSES, start_time)
    return remove_alert_rows(rows, scopes.values())


def load_marked_alerts(
    session: Session, baseline: BaselineRow, mark: AlertStatus
) -> list[AlertRows]:
    """Return the feature rows of a stream's latest alerts with the status `mark`."""
    query = (
        select(AlertRow.id, AlertRow.label, AlertFeaturesRow.content)
        .join(AlertFeaturesRow)
        .where(AlertRow.stream_id == baseline.stream_id, AlertRow.status == mark)
        .order_by(AlertRow.id.desc())
        .limit(MAX_MARKED_ALERTS)
    )
    return [
        AlertRows(alert_id, label, rows)
        for alert_id, label, content in session.execute(query)
        if len(rows := decode_rows([content]).filter(kind=baseline.source))
    ]


def _merge_oldest_parts(database: Database, stream_id: int, last_part_id: int) -> bool:
    """Merge about MAX_MERGED_ROWS pending rows. Return False if there were none."""
    in_stream = FeatureSampleRow.stream_id == stream_id
    is_pending = in_stream & FeatureSampleRow.day.is_(None) & (FeatureSampleRow.id <= last_part_id)
    with database.begin_read() as session:
        offset = func.sum(FeatureSampleRow.row_count).over(order_by=FeatureSampleRow.id)
        offsets = select(FeatureSampleRow.id, offset - FeatureSampleRow.row_count).where(is_pending)
        pending_ids = [id_ for id_, start in session.execute(offsets) if start < MAX_MERGED_ROWS]
        if not pending_ids:
            return False
        is_pending &= FeatureSampleRow.id <= max(pending_ids)
        pending = decode_rows(session.scalars(select(FeatureSampleRow.content).where(is_pending)))
        # A timestamp in the future must not advance the sample's clock.
        pending = pending.filter(pl.col("time").is_between(0, time.time() + DAY))
        day_query = select(FeatureSampleRow).where(in_stream, FeatureSampleRow.day.is_not(None))
        parts = session.scalars(day_query).all()
        rows = pl.concat([decode_rows(part.content for part in parts), pending]).sort("time")
        alert_features = _collect_alert_features(session, stream_id, rows, pending)

    day_number = (pl.col("time") // DAY).cast(pl.Int64)
    kept_days = rows.select(day_number.unique().sort()).to_series().tail(MAX_SAMPLE_DAYS).to_list()
    changed_days = set(pending.select(day_number.unique()).to_series()).intersection(kept_days)
    rows_by_day = {day: limit_daily_rows(rows.filter(day_number == day)) for day in changed_days}
    new_parts = [
        FeatureSampleRow(
            stream_id=stream_id, day=day, row_count=len(kept), content=encode_rows(kept)
        )
        for day, kept in rows_by_day.items()
    ]
    with database.begin_write() as session:
        acquire_lock(session, f"baseline {stream_id}")
        baseline = session.get(BaselineRow, stream_id)
        current_ids = set(session.scalars(day_query.with_only_columns(FeatureSampleRow.id)))
        if baseline is None:
            return False
        if current_ids != {part.id for part in parts}:
            # Another process merged first, so the next call reads its result.
            return True
        is_replaced = FeatureSampleRow.day.in_(changed_days) | FeatureSampleRow.day.not_in(
            kept_days
        )
        is_replaced &= FeatureSampleRow.day.is_not(None)
        session.execute(delete(FeatureSampleRow).where(is_pending | (in_stream & is_replaced)))
        session.add_all(new_parts)
        for features in alert_features:
            if session.scalar(
                select(AlertRow.id).filter_by(id=features.alert_id).with_for_update()
            ):
                session.merge(features)
        if kept_days and kept_days[-1] in rows_by_day:
            baseline.sampled_until = rows["time"][-1]
            baseline.max_sample_key = get_max_key(rows_by_day[kept_days[-1]])
    return True


def _collect_alert_features(
    session: Session, stream_id: int, rows: pl.DataFrame, pending: pl.DataFrame
) -> list[AlertFeaturesRow]:
    """Return the new or changed feature rows of the alerts that overlap the `pending` rows.

    Args:
        rows: The whole sample with the pending rows, sorted by time.
    """
    if pending.is_empty():
        return []
    # An alert may be raised some time after its last connection.
    start_time = pending.select(pl.min("time")).item() - DAY
    statuses = (*UNTRUSTED_STATUSES, AlertStatus.FALSE)
    changed = []
    for alert_id, scope in load_alert_scopes(session, stream_id, statuses, start_time).items():
        stored = session.get(AlertFeaturesRow, alert_id)
        stored_rows = decode_rows([stored.content] if stored else [])
        merged = pl.concat([stored_rows, scope.select_rows(rows)]).unique("key")
        merged = merged.bottom_k(MAX_ALERT_ROWS, by="key")
        if set(merged["key"]) != set(stored_rows["key"]):
            content = encode_rows(merged)
            changed.append(
                AlertFeaturesRow(alert_id=alert_id, row_count=len(merged), content=content)
            )
    return changed
