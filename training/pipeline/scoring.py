"""Scores connections with a model, and converts its verdicts to the columns of `Activity`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.behaviour.anomaly import ALERT_EVIDENCE
from picket.training.behaviour.traffic import MINUTE
from picket.training.data.activity import Activity, build_frame, get_connection_schema
from picket.training.data.connections import ConnectionBatch, hash_addresses
from picket.training.data.schema import Schema
from picket.training.data.table import Table
from picket.training.data.verdicts import ConnectionScorer, Detector, Reason, Verdicts

ANOMALY_LABEL = "anomaly"
MAX_UNCERTAIN_EVIDENCE = 4.0
"""Evidence rises with suspicion from 1 to this value. A certain attack has ALERT_EVIDENCE."""
KNOWN_ATTACK_MIN_SUSPICION = 1.0
KNOWN_ATTACK_MIN_NOVELTY = 0.5
CERTAIN_MIN_NOVELTY = 0.95
MAX_EXPLAINED_ROWS = 512
"""For each batch. Explaining a row takes much longer than scoring it."""
EXPLAINED_RECORDS_PER_GROUP = 6
"""A table's explained records are also the samples of their alert."""


@dataclass(frozen=True, slots=True)
class ScoredBatch:
    """Features and their verdicts. `connections` has the same rows, or is None for a table."""

    connections: ConnectionBatch | None
    table: Table
    verdicts: Verdicts


@dataclass(frozen=True, slots=True)
class ModelScorer:
    """A connection model, its name for error messages, and the part of it that gives verdicts."""

    model: ConnectionScorer
    name: str | None = None
    detector: Detector = "fused"

    def score_batches(
        self, batches: Iterable[tuple[Table, ConnectionBatch | None]]
    ) -> Iterator[ScoredBatch]:
        """Yield each batch with its verdicts. Scoring releases the GIL, so it runs one ahead."""
        with ThreadPoolExecutor(1) as executor:
            yield from executor.map(lambda batch: self.score_table(*batch), batches, buffersize=1)

    def score_table(self, table: Table, connections: ConnectionBatch | None = None) -> ScoredBatch:
        return ScoredBatch(connections, table, self.model.score_table(table, self.detector))

    def build_connection_verdicts(self, batch: ScoredBatch) -> pl.DataFrame:
        """Return the four verdict columns of `Activity.connections` for a batch of a log."""
        assert batch.connections is not None
        rows = pl.DataFrame(
            {
                "time": batch.connections.get_numeric_column("ts"),
                "source": hash_addresses(batch.connections.sources),
                "port": batch.connections.get_numeric_column("id.resp_p"),
            }
        )
        return self._build_verdict_columns(batch, rows)

    def build_record_activity(
        self, batch: ScoredBatch, endpoints: pl.DataFrame | None = None
    ) -> Activity:
        """Return a table's records as connections that started now, with their verdicts.

        Args:
            endpoints: Each record's `source`, `target` and `port`, if the table has them.
        """
        times = pl.DataFrame({"time": np.full(len(batch.table), time.time())})
        rows = times if endpoints is None else times.hstack(endpoints)
        rows = build_frame(rows, get_connection_schema())
        return Activity(rows.with_columns(self._build_verdict_columns(batch, rows)))

    def _build_verdict_columns(self, batch: ScoredBatch, rows: pl.DataFrame) -> pl.DataFrame:
        """`rows` has the `time`, `source` and `port` of each row of `batch`."""
        verdicts = batch.verdicts
        labels = pl.Series([None, *verdicts.classes[1:], ANOMALY_LABEL], dtype=pl.Categorical)
        label_indices = np.where(verdicts.overruled, len(verdicts.classes), verdicts.labels)
        columns = pl.DataFrame(
            {
                "verdict": labels.gather(label_indices),
                "evidence": compute_evidence(verdicts),
                "suspicion": verdicts.suspicion,
            }
        )
        # Unflagged rows need no values, and nulls compress to nothing.
        columns = columns.select(pl.when(pl.col("verdict").is_not_null()).then(pl.all()))
        group_size = EXPLAINED_RECORDS_PER_GROUP if batch.connections is None else 1
        indices = _select_explained_rows(rows.with_columns(columns), group_size)
        explanations = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
        if len(indices):
            explanations.scatter(indices, self._explain_rows(batch, rows, indices))
        return columns.with_columns(explanation=explanations)

    def _explain_rows(
        self, batch: ScoredBatch, rows: pl.DataFrame, indices: NDArray[np.uint32]
    ) -> list[str]:
        """Return the JSON of the `reasons`, and for a table of the `record`, at each index."""
        table, verdicts = batch.table.take_rows(indices), batch.verdicts
        selected = Verdicts(
            verdicts.classes,
            verdicts.labels[indices],
            verdicts.scores[indices],
            verdicts.novelty[indices],
            verdicts.overruled[indices],
            verdicts.suspicion[indices],
        )
        explanations: list[dict[str, object]] = [
            {"reasons": [_describe_reason(reason, table.schema) for reason in reasons]}
            for reasons in self.model.explain_verdicts(table, selected, self.detector)
        ]
        if batch.connections is None:
            for row, hosts in enumerate(rows["source", "target"][indices].iter_rows(named=True)):
                names = enumerate(table.schema.names)
                record = {name: table.get_value(row, index) for index, name in names}
                explanations[row]["record"] = hosts | record if hosts["source"] else record
        # msgspec encodes infinities, which JSON lacks, as null.
        return [msgspec.json.encode(explanation).decode() for explanation in explanations]


def compute_evidence(verdicts: Verdicts) -> NDArray[np.float32]:
    """Return the points that each row adds towards an alert if it is flagged."""
    has_attack_class = ~verdicts.overruled & (verdicts.classes[1:] != (ANOMALY_LABEL,))
    is_known_attack = (
        has_attack_class
        & (verdicts.suspicion >= KNOWN_ATTACK_MIN_SUSPICION)
        & (verdicts.novelty >= KNOWN_ATTACK_MIN_NOVELTY)
    )
    is_certain = is_known_attack | (verdicts.novelty >= CERTAIN_MIN_NOVELTY)
    confidence = np.clip(verdicts.suspicion / KNOWN_ATTACK_MIN_SUSPICION, 0, 1)
    uncertain_evidence = 1 + (MAX_UNCERTAIN_EVIDENCE - 1) * confidence
    return np.where(is_certain, ALERT_EVIDENCE, uncertain_evidence).astype(np.float32)


def attach_verdicts(
    activity: Activity, row_indices: NDArray[np.intp], verdicts: Sequence[pl.DataFrame]
) -> Activity:
    """Return `activity` with the concatenated `verdicts` at the connections `row_indices`."""
    if not verdicts:
        return activity
    positions = pl.repeat(None, len(activity.connections), dtype=pl.Int64, eager=True)
    positions.scatter(row_indices, np.arange(len(row_indices)))
    columns = pl.concat(verdicts).select(pl.all().gather(positions))
    return Activity(activity.connections.with_columns(columns), activity.events)


def _select_explained_rows(rows: pl.DataFrame, group_size: int) -> NDArray[np.uint32]:
    """Return the indices of the most suspicious flagged rows of each group.

    A group has one source, verdict, port and minute. The result is limited to MAX_EXPLAINED_ROWS,
    which the sources share equally, so that a scan of many ports cannot use all of them.
    """
    rank = pl.int_range(pl.len())
    return (
        rows.with_row_index()
        .drop_nulls("verdict")
        .sort("suspicion", "time", "index", descending=True)
        .filter(rank.over("source", "verdict", "port", pl.col("time") // MINUTE) < group_size)
        .sort(rank.over("source"), maintain_order=True)["index"]
        .head(MAX_EXPLAINED_ROWS)
        .sort()
        .to_numpy()
    )


def _describe_reason(reason: Reason, schema: Schema) -> dict[str, object]:
    """Return the fields of `reason`, with a sentence that states them as `text`."""
    description = schema.features[schema.names.index(reason.feature)].description
    subject = f"{description.rstrip('.')} ({reason.feature})" if description else reason.feature
    text = f"{subject.replace('`', '')} is {_format_value(reason.value)}"
    if reason.usual not in (None, reason.value):
        text += f"; the nearest normal traffic has {_format_value(reason.usual)}"
    return asdict(reason) | {"text": f"{text}."}


def _format_value(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "missing" if value is None else value
