"""Converts one batch of a sensor's stream to activity, with a model's verdicts if there is one."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.core.errors import InputError
from picket.training.data.activity import Activity
from picket.training.data.connections import (
    ConnectionBatch,
    MalformedLine,
    hash_addresses,
    mix_hash64,
)
from picket.training.data.events import LineErrors
from picket.training.data.schema import SENSOR_KINDS, SensorKind
from picket.training.data.sources import Source
from picket.training.features.traffic import build_feature_table
from picket.training.loading.inputs import open_inputs
from picket.training.loading.sensor_data import (
    MIN_MALFORMED_LINES_TO_REJECT_FILE,
    SensorData,
    read_sensor_data,
)
from picket.training.loading.sensor_logs import (
    FEATURE_BATCH_ROWS,
    SensorStream,
    check_compatibility,
    find_scorable_rows,
)
from picket.training.pipeline.feature_sample import (
    ENDPOINT_COLUMNS,
    SampleCutoff,
    sample_connections,
)
from picket.training.pipeline.records import has_valid_record, read_record_batches
from picket.training.pipeline.scoring import ModelScorer, ScoredBatch, attach_verdicts
from picket.training.sensors.readers import detect_log_format
from picket.training.tabular.records import RecordDecoder

IDENTITY_COLUMNS = ("ts", "duration", "id.orig_p", "id.resp_p", "orig_pkts", "resp_pkts")
IDENTITY_DTYPE = np.dtype("<u8")

type Identities = NDArray[np.uint64]
type IdentityLookup = Callable[[float, float], Identities]
"""Returns at least the identities of the known connections that ended between two times."""


@dataclass(slots=True)
class StreamBatch:
    """The new activity in one batch, and counts of what the batch contained.

    Attributes:
        identities: One hash for each new closed connection. A table's records have none.
        connection_count: New closed connections, or a table's records.
        repeated_count: Closed connections that an earlier batch contained.
        errors: The first of the `malformed_count` malformed lines.
        model_name: The model that was selected for a sensor's connections.
        windowed_count: Connections that were added to the history of the window features.
        sample: The feature rows that may enter the stream's sample.
    """

    activity: Activity
    scored_batches: list[ScoredBatch]
    connection_count: int
    malformed_count: int
    errors: list[MalformedLine]
    identities: Identities = field(default_factory=lambda: np.empty(0, IDENTITY_DTYPE))
    repeated_count: int = 0
    skipped_count: int = 0
    model_name: str | None = None
    kind: SensorKind | None = None
    windowed_count: int = 0
    sample: pl.DataFrame | None = None

    @property
    def scored_count(self) -> int:
        return sum(len(batch.table) for batch in self.scored_batches)


def is_table_batch(lines: bytes, decoder: RecordDecoder) -> bool:
    """Return whether `lines` are records for the model of `decoder`, and not sensor data."""
    if decoder.schema.source in SENSOR_KINDS:
        return False
    # A model may have been trained on a flow export as a plain table.
    return detect_log_format(lines) is None or has_valid_record(lines, decoder)


def process_table_batch(lines: bytes, decoder: RecordDecoder, scorer: ModelScorer) -> StreamBatch:
    """Score CSV or NDJSON records, one per line. Malformed lines are reported in the result."""
    line_errors, batches, parts = LineErrors(), [], []
    for table, endpoints in read_record_batches(lines, decoder, line_errors, scorer.name):
        batches.append(scorer.score_table(table))
        parts.append(scorer.build_record_activity(batches[-1], endpoints))
    activity = Activity.concatenate(parts)
    errors = line_errors.list_first_errors()
    return StreamBatch(activity, batches, activity.row_count, line_errors.count, errors)


def process_sensor_batch(
    source: Source,
    stream: SensorStream,
    find_known_identities: IdentityLookup,
    scorers: Sequence[ModelScorer] = (),
    *,
    is_model_optional: bool = False,
    sample_cutoff: SampleCutoff | None = None,
) -> StreamBatch:
    """Read a part of a log, capture or flow export. Malformed lines are reported in the result.

    Args:
        stream: The state after the previous batch. It is updated in place.
        scorers: The first one that is compatible with the connections scores them.
        is_model_optional: Leave the connections unscored if no model is compatible.

    Raises:
        InputError: The model cannot score this input, or the input is not sensor data.
    """
    data = _read_batch(source, stream, scorers[0] if scorers else None)
    identities = compute_identities(data.connections)
    is_new = np.ones(len(identities), np.bool_)
    if len(identities):
        durations = np.nan_to_num(data.connections.get_numeric_column("duration"))
        end_times = data.connections.get_numeric_column("ts") + durations
        is_new = ~np.isin(identities, find_known_identities(end_times.min(), end_times.max()))
    scorer = _select_scorer(data, scorers, is_model_optional)
    connections, identities = data.connections.take_rows(is_new), identities[is_new]
    data = replace(data, connections=connections, input_indices=data.input_indices[is_new])
    activity, batches, samples = data.build_activity(), [], []
    indices = np.arange(len(connections))
    if scorer:
        indices = indices[find_scorable_rows(connections, scorer.model.schema)]
    for start in range(0, len(indices), FEATURE_BATCH_ROWS):
        row_indices = indices[start : start + FEATURE_BATCH_ROWS]
        rows = connections.take_rows(row_indices)
        window_features, is_flagged = stream.advance_windows(rows), np.zeros(len(rows), np.bool_)
        if scorer:
            table = build_feature_table(rows, window_features, scorer.model.schema)
            batches.append(scorer.score_table(table, rows))
            is_flagged = batches[-1].verdicts.labels > 0
        samples.append(
            sample_connections(
                rows,
                window_features,
                activity.connections[row_indices, ENDPOINT_COLUMNS],
                kind=data.kind,
                identities=identities[row_indices],
                is_flagged=is_flagged,
                cutoff=sample_cutoff or SampleCutoff(),
            )
        )
    if scorer:
        verdicts = list(map(scorer.build_connection_verdicts, batches))
        activity = attach_verdicts(activity, indices, verdicts)
    report = data.report
    return StreamBatch(
        activity,
        batches,
        connection_count=len(connections),
        malformed_count=report.malformed_line_count,
        errors=[MalformedLine(error.line_number or 0, error.message) for error in report.errors],
        identities=identities,
        repeated_count=len(is_new) - len(connections),
        skipped_count=report.skipped_lines.total(),
        model_name=scorer.name if scorer else None,
        kind=data.kind,
        windowed_count=len(indices),
        sample=pl.concat(samples) if samples else None,
    )


def compute_identities(connections: ConnectionBatch) -> Identities:
    """Hash each connection's uid, addresses, protocol and IDENTITY_COLUMNS.

    The hashes are stored, so their values must not change between releases.
    """
    # Rounding to microseconds gives a TSV line and its JSON form the same identity.
    numbers = (
        np.rint(np.nan_to_num(connections.get_numeric_column(name)) * 1e6).view(np.uint64)
        for name in IDENTITY_COLUMNS
    )
    identities = connections.map_string_column(
        "proto", lambda protocol: zlib.crc32(protocol.encode()), np.uint64
    )
    for keys in (
        *numbers,
        *connections.uids.astype("S24").view(IDENTITY_DTYPE).reshape(-1, 3).T,
        hash_addresses(connections.sources),
        hash_addresses(connections.targets),
    ):
        identities = mix_hash64(identities ^ keys)
    return identities.astype(IDENTITY_DTYPE)


def _select_scorer(
    data: SensorData, scorers: Sequence[ModelScorer], is_model_optional: bool
) -> ModelScorer | None:
    for scorer in scorers:
        try:
            check_compatibility(scorer.model.schema, data.kind, data.connections, scorer.name)
        except InputError:
            if not is_model_optional:
                raise
        else:
            return scorer
    return None


def _read_batch(source: Source, stream: SensorStream, scorer: ModelScorer | None) -> SensorData:
    """Read `source`. Lines that identify no format continue the log of the model's sensor."""
    is_suricata = scorer and scorer.model.schema.source == "suricata"
    default_kind: SensorKind = "suricata" if is_suricata else "zeek"
    inputs = open_inputs([source], default_kind=default_kind)
    inputs.kind = inputs.kind or default_kind
    data = read_sensor_data(inputs, zeek_format=stream.zeek, allow_malformed=True)
    report = data.report
    has_valid_line = report.connection_count or report.event_count or len(data.open_connections)
    is_malformed = (
        report.malformed_line_count >= MIN_MALFORMED_LINES_TO_REJECT_FILE and not has_valid_line
    )
    if is_malformed and not (scorer or stream.zeek.declared_columns or report.skipped_lines):
        raise InputError(
            f"{source.name} is not a Zeek or Suricata log, packet capture or flow export. "
            "A table of features requires a model that was trained on such a table.",
            code="no_sensor_data",
            option="model",
        )
    return data
