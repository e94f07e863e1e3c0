"""Finds the detections in files, with no server or database."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from picket.training.behaviour.analysis import SiteOptions, analyse_activity, rank_detections
from picket.training.behaviour.anomaly import detect_anomalies
from picket.training.behaviour.retention import MAX_ROW_COUNT, create_period_sorter, limit_history
from picket.training.behaviour.traffic import HISTORY_SCHEMA, build_traffic, extend_history
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.activity import Activity
from picket.training.data.detections import Detection
from picket.training.data.sorting import ExternalSorter
from picket.training.data.sources import Source
from picket.training.data.verdicts import ConnectionScorer, Detector
from picket.training.loading.inputs import Inputs, open_inputs
from picket.training.loading.sensor_data import (
    MAX_PART_ROW_COUNT,
    ReadReport,
    SensorData,
    build_activity_frame,
    read_sensor_parts,
)
from picket.training.loading.sensor_logs import find_scorable_rows, iter_feature_batches
from picket.training.loading.tables import SkippedInput, iter_readers, read_table_batches
from picket.training.pipeline.records import read_table_records
from picket.training.pipeline.scoring import ModelScorer, ScoredBatch

type Paths = Iterable[str | Path]


@dataclass(frozen=True, slots=True)
class RowLimits:
    """The approximate numbers of connections and events that are held in memory at once."""

    max_part_row_count: int = MAX_PART_ROW_COUNT
    """While they are sorted and scored."""
    max_period_row_count: int = MAX_ROW_COUNT
    """While the detectors run. A larger input is analysed in consecutive periods."""


DEFAULT_ROW_LIMITS = RowLimits()


@dataclass(frozen=True, slots=True)
class FileAnalysis:
    """The detections in some files, most urgent first, and what was read to find them."""

    detections: list[Detection]
    report: ReadReport
    baseline_report: ReadReport | None = None

    @property
    def connection_count(self) -> int:
        return self.report.connection_count

    @property
    def skipped_line_count(self) -> int:
        return self.report.skipped_line_count


def analyse_files(
    paths: Paths,
    baseline_paths: Paths = (),
    model: ConnectionScorer | None = None,
    options: SiteOptions | None = None,
    *,
    model_name: str | None = None,
    progress: ProgressCallback = ignore_progress,
    limits: RowLimits = DEFAULT_ROW_LIMITS,
) -> FileAnalysis:
    """Run the detectors on one sensor's files, directories or archives.

    Args:
        baseline_paths: Earlier traffic of the same network, whose contacts count as ordinary.
        model: Adds its verdicts as evidence. A table of features can be analysed only with one.
        model_name: Identifies `model` in error messages.
    """
    options = options or SiteOptions()
    history, baseline_report = HISTORY_SCHEMA.to_frame(), None
    if baseline_sources := _create_sources(baseline_paths):
        baseline_report = ReadReport()
        inputs = open_inputs(baseline_sources, progress)
        for period in _read_periods(inputs, baseline_report, limits).iter_parts():
            traffic = build_traffic(period, history, options.internal_networks)
            history = limit_history(extend_history(traffic))
            # Release this period before the next one is loaded.
            del period, traffic

    inputs = open_inputs(_create_sources(paths), progress, model.schema if model else None)
    if model is None:
        report = ReadReport()
        periods = _read_periods(inputs, report, limits)
        progress("Analysing", 0)
        detections = _analyse_periods(periods, history, options)
    else:
        scorer = FileScorer(model, model_name=model_name, analyses_tables=True, limits=limits)
        row_count = sum(
            len(batch.table) for batch in scorer.score_inputs(inputs, in_input_order=False)
        )
        progress("Analysing", 0)
        detections = scorer.find_detections(options, history)
        report = scorer.report or replace(scorer.skipped.to_report(), connection_count=row_count)
    progress("Analysing", 1)
    return FileAnalysis(detections, report, baseline_report)


class FileScorer:
    """Scores one sensor's files, or tables, and keeps the activity that the detectors need.

    Args:
        model_name: Identifies `model` in error messages.
        detector: The part of `model` that gives the verdicts.
        analyses_tables: Also keep a table's records. Otherwise a table has no detections, and is
            scored in bounded memory.

    Attributes:
        report: What was read from sensor data. None for tables, and before scoring.
        skipped: What was not read from tables.
    """

    def __init__(
        self,
        model: ConnectionScorer,
        *,
        model_name: str | None = None,
        detector: Detector = "fused",
        analyses_tables: bool = False,
        limits: RowLimits = DEFAULT_ROW_LIMITS,
    ) -> None:
        self.report: ReadReport | None = None
        self.skipped = SkippedInput()
        self._scorer = ModelScorer(model, model_name, detector)
        self._analyses_tables = analyses_tables
        self._max_part_row_count = limits.max_part_row_count
        self._periods = create_period_sorter(limits.max_period_row_count)
        self._records: list[Activity] = []

    def score_files(self, paths: Paths) -> Iterator[ScoredBatch]:
        """Yield the records of `paths` with their verdicts, in the order of the files."""
        schema = self._scorer.model.schema
        return self.score_inputs(open_inputs(_create_sources(paths), schema=schema))

    def score_inputs(self, inputs: Inputs, *, in_input_order: bool = True) -> Iterator[ScoredBatch]:
        """Yield the records of `inputs` with their verdicts, which do not depend on the order."""
        with closing(inputs):
            if inputs.kind:
                yield from self._score_sensor_data(inputs, in_input_order)
            elif self._analyses_tables:
                yield from self._score_and_keep_records(inputs)
            else:
                yield from self._scorer.score_batches(
                    (table, None)
                    for reader in iter_readers(inputs.documents, self.skipped)
                    for table in read_table_batches(reader, self._scorer.model.schema)
                )

    def find_detections(
        self, options: SiteOptions | None = None, history: pl.DataFrame | None = None
    ) -> list[Detection]:
        """Return the ranked detections. Call this once, after the last batch has been yielded."""
        if self.report:
            return _analyse_periods(self._periods, history, options)
        activity = Activity.concatenate(self._records)
        return detect_record_anomalies(activity, options)

    def _score_and_keep_records(self, inputs: Inputs) -> Iterator[ScoredBatch]:
        for reader in iter_readers(inputs.documents, self.skipped):
            for table, endpoints in read_table_records(reader, self._scorer.model.schema):
                batch = self._scorer.score_table(table)
                self._records.append(self._scorer.build_record_activity(batch, endpoints))
                yield batch

    def _score_sensor_data(self, inputs: Inputs, in_input_order: bool) -> Iterator[ScoredBatch]:
        assert inputs.kind
        self.report = ReadReport()
        parts = read_sensor_parts(inputs, self.report, max_row_count=self._max_part_row_count)
        batches = iter_feature_batches(
            map(self._keep_unscored_rows, parts),
            self._scorer.model.schema,
            model_name=self._scorer.name,
            in_input_order=in_input_order,
            max_row_count=self._max_part_row_count,
        )
        for batch in self._scorer.score_batches((item.table, item.connections) for item in batches):
            assert batch.connections
            rows = build_activity_frame(batch.connections, inputs.kind)
            rows = rows.with_columns(self._scorer.build_connection_verdicts(batch))
            self._periods.add_rows(Activity(rows), len(rows))
            yield batch

    def _keep_unscored_rows(self, data: SensorData) -> SensorData:
        """Keep the events and the connections that will get no verdict, and return `data`."""
        is_scorable = find_scorable_rows(data.connections, self._scorer.model.schema)
        unscored = replace(data, connections=data.connections.take_rows(~is_scorable))
        activity = unscored.build_activity()
        self._periods.add_rows(activity, activity.row_count)
        return data


def detect_record_anomalies(records: Activity, options: SiteOptions | None) -> list[Detection]:
    """Return the detections in a table's records, which have verdicts but no times or sizes."""
    if not records.row_count:
        return []
    return analyse_activity(records, options=options, detectors=[detect_anomalies]).detections


def _read_periods(
    inputs: Inputs, report: ReadReport, limits: RowLimits
) -> ExternalSorter[Activity]:
    periods = create_period_sorter(limits.max_period_row_count)
    parts = read_sensor_parts(inputs, report, max_row_count=limits.max_part_row_count)
    for activity in map(SensorData.build_activity, parts):
        periods.add_rows(activity, activity.row_count)
    return periods


def _analyse_periods(
    periods: ExternalSorter[Activity], history: pl.DataFrame | None, options: SiteOptions | None
) -> list[Detection]:
    """Return the ranked detections of all `periods`. Each period is history for the next."""
    detections = []
    # Binding a period to a variable would keep it in memory while the detectors run.
    remaining = periods.iter_parts()
    while periods.has_parts:
        analysis = analyse_activity(next(remaining), history, options)
        detections += analysis.detections
        if periods.has_parts:
            history = limit_history(extend_history(analysis.traffic))
        del analysis
    return rank_detections(detections)


def _create_sources(paths: Paths) -> list[Source]:
    return list(map(Source.from_path, paths))
