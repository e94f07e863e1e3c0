"""Stores and queries verdict counts and feature histograms, summed per five-minute period."""

import threading
from collections import Counter
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from picket.app.db.database import Database, acquire_lock
from picket.app.db.tables import TrafficHistogramRow, VerdictCountRow, get_utc_now
from picket.app.registry.cache import ServedModel
from picket.app.schemas.monitoring import TRAFFIC_RETENTION_HOURS, DriftReport, VerdictCount

PERIOD_MINUTES = 5
MIN_DRIFT_RECORDS = 100
COMMAND_BLOCK_MODEL = ""
"""The model name under which the command blocks of all users are counted."""
FEW_RECORDS_ADVICE = "Raise --hours, or check with `picket sensors list` that traffic is arriving."
NO_DRIFT_ADVICE = "No action is required."
DRIFT_ADVICE = (
    "Triage the open alerts first, because an attack also causes drift. If the change is benign "
    "and `picket sensors list` shows a flagged fraction above the budget, renew the model: daily "
    "with `picket models renew --sensor NAME`, or once with "
    "`picket train connections RECENT_FILE --model {model}`."
)


class VerdictKey(NamedTuple):
    model: str
    label: str
    attack: bool


class TrafficBuffer:
    """Counts that are not yet in the database. They accumulate while it is unavailable."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._verdict_counts: Counter[tuple[datetime, VerdictKey]] = Counter()
        self._histograms: dict[tuple[datetime, str, str], NDArray[np.int64]] = {}
        self._last_cleanup_period: datetime | None = None

    def add_verdicts(self, key: VerdictKey, count: int) -> None:
        with self._lock:
            self._verdict_counts[get_period_start(), key] += count

    def add_histograms(self, served_model: ServedModel, counts: NDArray[np.int64]) -> None:
        """Add `counts`, which has one entry per bin of the model's drift reference."""
        key = (get_period_start(), served_model.name, served_model.sha256)
        with self._lock:
            self._histograms[key] = self._histograms.get(key, 0) + counts

    def store_counts(self) -> None:
        """Add the buffered counts to the database rows, and empty the buffer."""
        if not self._verdict_counts and not self._histograms:
            return
        with self._database.begin_write() as session:
            acquire_lock(session, "traffic")
            self._delete_expired_rows(session)
            # The buffer is emptied only after the database has responded, so an outage keeps it.
            with self._lock:
                verdict_counts, self._verdict_counts = self._verdict_counts, Counter()
                histograms, self._histograms = self._histograms, {}
            for (period, key), count in verdict_counts.items():
                if count_row := session.get(VerdictCountRow, (period, *key)):
                    count_row.count += count
                else:
                    session.add(VerdictCountRow(period=period, **key._asdict(), count=count))
            for (period, model, sha256), counts in histograms.items():
                primary_key = {"period": period, "model": model, "sha256": sha256}
                if histogram_row := session.get(TrafficHistogramRow, primary_key):
                    histogram_row.counts = (counts + histogram_row.counts).tolist()
                else:
                    session.add(TrafficHistogramRow(**primary_key, counts=counts.tolist()))

    def _delete_expired_rows(self, session: Session) -> None:
        """Delete the rows older than the retention time, at most once per period."""
        if self._last_cleanup_period != (period := get_period_start()):
            self._last_cleanup_period = period
            cutoff = get_period_start(TRAFFIC_RETENTION_HOURS)
            for table in (VerdictCountRow, TrafficHistogramRow):
                session.execute(delete(table).where(table.period < cutoff))


def list_verdict_counts(session: Session, hours: float = 24) -> list[VerdictCount]:
    """Return the counts by period, model and label for the last `hours`, oldest first."""
    query = select(VerdictCountRow).where(VerdictCountRow.period >= get_period_start(hours))
    return [
        VerdictCount(
            period=row.period,
            model=None if row.model == COMMAND_BLOCK_MODEL else row.model,
            label=row.label,
            attack=row.attack,
            count=row.count,
        )
        for row in session.scalars(query.order_by(VerdictCountRow.period))
    ]


def build_drift_report(session: Session, served_model: ServedModel, hours: float) -> DriftReport:
    """Compare the records that a version scored in the last `hours` with its training data."""
    counts_by_period = session.scalars(
        select(TrafficHistogramRow.counts)
        .filter_by(model=served_model.name, sha256=served_model.sha256)
        .where(TrafficHistogramRow.period >= get_period_start(hours))
    ).all()
    counts = np.array(counts_by_period, np.int64).sum(axis=0)
    model = served_model.model
    # Each record increments one bin per feature.
    record_count = int(counts.sum()) // len(model.schema.features)
    is_sufficient = record_count >= MIN_DRIFT_RECORDS
    features = model.drift_reference.compute_drift(model.schema, counts) if is_sufficient else []
    advice = DRIFT_ADVICE if any(feature.drifted for feature in features) else NO_DRIFT_ADVICE
    return DriftReport(
        model=served_model.name,
        version=served_model.version,
        hours=hours,
        records=record_count,
        enough=is_sufficient,
        features=features,
        advice=advice.format(model=served_model.name) if is_sufficient else FEW_RECORDS_ADVICE,
    )


def get_period_start(hours_ago: float = 0) -> datetime:
    """Return the start of the period that contains the time `hours_ago` before now."""
    time = get_utc_now() - timedelta(hours=hours_ago)
    return time.replace(minute=time.minute - time.minute % PERIOD_MINUTES, second=0, microsecond=0)
