"""Computes the feature tables of sensor data, from files or from a stream, and reads its labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.core.errors import InputError
from picket.training.data.connections import NUMERIC_COLUMNS, ConnectionBatch
from picket.training.data.schema import SENSOR_KINDS, Schema, SensorKind
from picket.training.data.sorting import ExternalSorter
from picket.training.data.table import Labels, RowSelector, Table
from picket.training.features.traffic import (
    TRAFFIC_FEATURES,
    build_feature_table,
    find_available_features,
)
from picket.training.features.windows import HISTORY_DTYPE, FeatureColumns, compute_window_features
from picket.training.loading.sensor_data import (
    MAX_PART_ROW_COUNT,
    SensorData,
    build_connection_frame,
)
from picket.training.sensors.readers import LOG_FORMAT_NAMES
from picket.training.sensors.zeek import DETAIL_COLUMNS, ZeekFormat
from picket.training.tabular.labels import (
    build_missing_label_error,
    compact_labels,
    find_labelled_rows,
    is_normal_class,
    is_unlabelled,
    normalise_label,
)

FEATURE_BATCH_ROWS = 32_768
_FLOW_EXPORT_KINDS = ("nfdump", "argus", "vpc", "suricata")
"""Their records may omit the counts of one direction, which are then scored as zero."""
_ZEEK_COMPATIBLE_KINDS = {"zeek", "capture"}
"""Picket assembles a capture's connections as Zeek does, so a model of one scores the other."""
_FEATURE_KINDS = {feature.name: feature.kind for feature in TRAFFIC_FEATURES}


@dataclass(frozen=True, slots=True)
class FeatureBatch:
    """The features of some connections. Row i of `table` is connection i of `connections`."""

    table: Table
    connections: ConnectionBatch


class SensorStream(msgspec.Struct, forbid_unknown_fields=True):
    """The state carried between chunks of one sensor's log. It is independent of the model."""

    zeek: ZeekFormat = msgspec.field(default_factory=ZeekFormat, name="zeek")
    """The columns that the most recent Zeek TSV header declared."""
    history: bytes = msgspec.field(default=b"", name="history")
    """The most recent connections, as a `HISTORY_DTYPE` array, for the window features."""

    def compute_features(self, connections: ConnectionBatch, schema: Schema) -> Table:
        """Return the rows of `schema` for the stream's next connections, and update `history`."""
        return build_feature_table(connections, self.advance_windows(connections), schema)

    def advance_windows(self, connections: ConnectionBatch) -> FeatureColumns:
        """Return the window features of the stream's next connections, and update `history`."""
        history = np.frombuffer(self.history, HISTORY_DTYPE)
        window_features, history = compute_window_features(history, connections)
        self.history = history.tobytes()
        return window_features


@dataclass(frozen=True, slots=True)
class _WindowedRows:
    """Connections with their positions in the input and, optionally, their window features."""

    connections: ConnectionBatch
    input_indices: NDArray[np.intp]
    features: FeatureColumns

    @classmethod
    def concatenate(cls, parts: Sequence[_WindowedRows]) -> _WindowedRows:
        if len(parts) == 1:
            return parts[0]
        names = parts[0].features if parts else ()
        return cls(
            ConnectionBatch.concatenate([part.connections for part in parts]),
            np.concatenate([np.empty(0, np.intp), *(part.input_indices for part in parts)]),
            {name: np.concatenate([part.features[name] for part in parts]) for name in names},
        )

    def take_rows(self, rows: RowSelector) -> _WindowedRows:
        features = {name: values[rows] for name, values in self.features.items()}
        return _WindowedRows(self.connections.take_rows(rows), self.input_indices[rows], features)


def iter_feature_batches(
    data: SensorData | Iterable[SensorData],
    schema: Schema,
    *,
    model_name: str | None = None,
    labelled: bool = False,
    in_input_order: bool = False,
    batch_rows: int = FEATURE_BATCH_ROWS,
    max_row_count: int = MAX_PART_ROW_COUNT,
) -> Iterator[FeatureBatch]:
    """Yield the features of the connections in `data` as non-empty tables of `schema`.

    A connection that lacks a number that `schema` requires is omitted, and added to the report.

    Args:
        data: A whole input, or its consecutive parts.
        model_name: Identifies the model of `schema` in error messages.
        labelled: Yield only labelled rows. The others still count towards the window features.
        in_input_order: Yield the rows in the order of the input, not in canonical order. Their
            features are the same.
        max_row_count: Above this, restoring the order of the input uses a temporary file.
    """
    parts = [data] if isinstance(data, SensorData) else data
    scorable = map(partial(_select_scorable_rows, schema=schema, model_name=model_name), parts)
    add_features = partial(_add_window_features, stream=SensorStream(), batch_rows=batch_rows)
    if in_input_order:
        batches = _restore_input_order(map(add_features, scorable), batch_rows, max_row_count)
    else:
        batches = map(add_features, _split_batches(scorable, batch_rows))
    has_rows = False
    for rows in batches:
        table = build_feature_table(rows.connections, rows.features, schema)
        batch = FeatureBatch(table, rows.connections)
        if labelled:
            batch = _select_labelled_rows(batch, schema)
        if len(batch.table):
            has_rows = True
            yield batch
    if labelled and not has_rows:
        raise build_missing_label_error("The log", schema.label_column or "label")


def iter_connection_frames(
    parts: Iterable[SensorData], *, features: bool = False, max_row_count: int = MAX_PART_ROW_COUNT
) -> Iterator[pl.DataFrame]:
    """Yield the rows that `SensorData.to_frame` gives for the whole input, in at least one frame.

    Args:
        max_row_count: Above this, restoring the order of the input uses a temporary file.
    """
    stream, unset_columns = SensorStream(), frozenset[str]()

    def select_rows(part: SensorData) -> _WindowedRows:
        nonlocal unset_columns
        unset_columns = part.unset_columns
        rows = _WindowedRows(part.connections, part.input_indices, {})
        return _add_window_features(rows, stream, FEATURE_BATCH_ROWS) if features else rows

    is_empty = True
    for rows in _restore_input_order(map(select_rows, parts), FEATURE_BATCH_ROWS, max_row_count):
        is_empty = False
        yield build_connection_frame(rows.connections, rows.features, unset_columns)
    if is_empty:
        connections = ConnectionBatch.concatenate([])
        columns = stream.advance_windows(connections) if features else {}
        yield build_connection_frame(connections, columns, unset_columns)


def _select_scorable_rows(
    data: SensorData, schema: Schema, model_name: str | None
) -> _WindowedRows:
    available = _FEATURE_KINDS.keys() - data.connections.absent_columns - data.unset_columns
    _check_features(schema, data.kind, available, model_name)
    rows = _WindowedRows(data.connections, data.input_indices, {})
    if (is_scorable := find_scorable_rows(data.connections, schema)).all():
        return rows
    cause = "connection without a value that the model requires"
    data.report.skipped_lines[cause] += int((~is_scorable).sum())
    return rows.take_rows(is_scorable)


def _split_batches(parts: Iterable[_WindowedRows], batch_rows: int) -> Iterator[_WindowedRows]:
    for part in parts:
        for start in range(0, len(part.connections), batch_rows):
            yield part.take_rows(slice(start, start + batch_rows))


def _add_window_features(
    rows: _WindowedRows, stream: SensorStream, batch_rows: int
) -> _WindowedRows:
    """Return `rows`, which continue `stream`, with their window features."""
    row_count = len(rows.connections)
    if row_count <= batch_rows:
        return replace(rows, features=stream.advance_windows(rows.connections))
    features: FeatureColumns = {}
    for start in range(0, row_count, batch_rows):
        batch = slice(start, start + batch_rows)
        for name, values in stream.advance_windows(rows.connections.take_rows(batch)).items():
            if name not in features:
                features[name] = np.empty(row_count)
            features[name][batch] = values
    return replace(rows, features=features)


def _restore_input_order(
    parts: Iterable[_WindowedRows], batch_rows: int, max_row_count: int
) -> Iterator[_WindowedRows]:
    """Yield the rows of `parts` in batches, sorted by their positions in the input."""
    sorter = ExternalSorter(
        lambda rows: rows.input_indices,
        _WindowedRows.take_rows,
        _WindowedRows.concatenate,
        max_row_count,
    )
    for rows in parts:
        sorter.add_rows(rows, len(rows.connections))
        # Release each part before the next one is loaded.
        del rows
    for part in sorter.iter_parts():
        order = np.argsort(part.input_indices, kind="stable")
        for start in range(0, len(order), batch_rows):
            yield part.take_rows(order[start : start + batch_rows])
        del part


def check_compatibility(
    schema: Schema, kind: SensorKind, connections: ConnectionBatch, model_name: str | None = None
) -> None:
    """Raise InputError unless a model of `schema` can score `connections` from a `kind` sensor."""
    available = find_available_features(connections) if len(connections) else set(_FEATURE_KINDS)
    _check_features(schema, kind, available, model_name)


def _check_features(
    schema: Schema, kind: SensorKind, available: set[str], model_name: str | None
) -> None:
    if kind in _FLOW_EXPORT_KINDS:
        # A batch of flow records may happen to contain no replies.
        available |= {name for name in NUMERIC_COLUMNS if name.startswith("resp_")}
    missing = [
        feature.name
        for feature in schema.features
        if _FEATURE_KINDS.get(feature.name) != feature.kind
        or not (feature.optional or feature.name in available)
    ]
    is_same_kind = schema.source == kind or {schema.source, kind} == _ZEEK_COMPATIBLE_KINDS
    sensor, code = LOG_FORMAT_NAMES[kind], "source_mismatch"
    if schema.source in SENSOR_KINDS and not is_same_kind:
        reason = (
            f"was trained on {LOG_FORMAT_NAMES[schema.source]} data, but this is {sensor} data,"
            " which counts bytes and states differently"
        )
    elif missing:
        reason = f"requires features that this {sensor} data lacks: {', '.join(missing)}"
        code = "missing_features"
    elif not is_same_kind:
        reason = "was trained on a table, not on sensor data"
    else:
        return
    model = f"model {model_name!r}" if model_name else "the model"
    raise InputError(
        f"{model} {reason}. Train a model on this sensor's own data.",
        code=code,
        model_source=schema.source,
        log_format=kind,
        features=missing,
    )


def find_scorable_rows(connections: ConnectionBatch, schema: Schema) -> NDArray[np.bool_]:
    """Return a mask of the connections that have every number that `schema` requires."""
    is_scorable = np.ones(len(connections), np.bool_)
    if schema.source in _FLOW_EXPORT_KINDS:
        return is_scorable
    for feature in schema.features:
        if feature.name in NUMERIC_COLUMNS and not feature.optional:
            is_scorable &= ~np.isnan(connections.get_numeric_column(feature.name))
    return is_scorable


def _select_labelled_rows(batch: FeatureBatch, schema: Schema) -> FeatureBatch:
    """Return the labelled rows of `batch`, with the normal class spelled as in `schema`."""
    labels, attack_types = extract_labels(batch.connections, schema)
    is_labelled = find_labelled_rows(labels, schema)
    table = batch.table.take_rows(is_labelled)
    table.labels = merge_normal_labels(labels.take_rows(is_labelled), schema)
    table.attack_types = merge_normal_labels(attack_types.take_rows(is_labelled), schema)
    return replace(batch, table=table, connections=batch.connections.take_rows(is_labelled))


def merge_normal_labels(labels: Labels, schema: Schema) -> Labels:
    """Return `labels` with every normal label renamed to `schema.normal_class`, with code 0."""
    normal_class = schema.normal_class
    names = tuple(normal_class if is_normal_class(name, schema) else name for name in labels.names)
    return compact_labels(Labels(names, labels.codes), normal_class)


def extract_labels(connections: ConnectionBatch, schema: Schema) -> tuple[Labels, Labels]:
    """Return each row's class and attack type, which share one tuple of normalised names.

    The attack type is the detailed label or, for a normal row or one without detail, the class.
    """
    labels = connections.get_string_column("label")
    details = connections.get_string_column("detail")
    names = tuple(map(normalise_label, (*labels.names, *details.names)))
    detail_codes = details.codes + len(labels.names)
    is_blank = np.array(list(map(is_unlabelled, names)), np.bool_)
    is_normal = np.array([is_normal_class(name, schema) for name in names], np.bool_)
    uses_class = is_normal[labels.codes] | is_blank[labels.codes] | is_blank[detail_codes]
    attack_types = Labels(names, np.where(uses_class, labels.codes, detail_codes))
    if (schema.label_column or "").lower() in DETAIL_COLUMNS:
        return attack_types, attack_types
    return Labels(names, labels.codes), attack_types
