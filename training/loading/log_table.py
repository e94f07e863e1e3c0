"""Builds the training table of sensor data: its features, its labels and its detected attacks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from picket.training.core.errors import InputError, LimitError
from picket.training.data.addresses import Network
from picket.training.data.schema import Schema
from picket.training.data.table import Labels, Table
from picket.training.features.traffic import (
    TRAFFIC_FEATURES,
    extend_categories,
    find_available_features,
)
from picket.training.loading.sensor_data import SensorData
from picket.training.loading.sensor_logs import (
    FEATURE_BATCH_ROWS,
    SensorStream,
    extract_labels,
    merge_normal_labels,
)
from picket.training.tabular.columns import (
    ColumnDecision,
    SchemaDecisions,
    TableOptions,
    select_columns,
)
from picket.training.tabular.labels import (
    build_missing_label_error,
    compact_labels,
    find_labelled_rows,
    find_normal_class,
    matches_label,
)
from picket.training.tabular.schema_inference import DROPPED_REASON
from picket.training.tabular.training_table import MAX_CATEGORIES, finalise_features
lazy from picket.training.behaviour.analysis import SiteOptions, analyse_activity
lazy from picket.training.behaviour.retention import split_periods

_CONNECTION_KEY = ("time", "uid", "source", "source_port", "target", "port", "protocol")
_EXCLUDED_FIELDS_NOTE = (
    "Addresses, times, uids, local_orig and local_resp are never features: the model would learn"
    " where and when this capture's attacks occurred, which does not generalise."
)


def build_log_table(
    data: SensorData, options: TableOptions, internal_networks: Sequence[Network] = ()
) -> tuple[Table, SchemaDecisions]:
    """Return the training table of `data`, in canonical order, and the decisions made.

    If no row is labelled, the behaviour detectors set `Table.is_detected`. They take the internal
    addresses from `internal_networks` or, if it is empty, from the data.
    """
    if options.keep or options.categories:
        message = f"`keep` and `categories` do not apply to a sensor log. {_EXCLUDED_FIELDS_NOTE}"
        option = "keep" if options.keep else "categories"
        raise InputError(message, code="invalid_column_option", option=option)
    dropped_names = select_columns(options.drop, [feature.name for feature in TRAFFIC_FEATURES])
    table, notes = _select_training_rows(_compute_all_features(data, options), options)
    table = table.select_features(find_available_features(data.connections) - dropped_names)
    table = finalise_features(table)
    schema = table.schema
    if not schema.features:
        raise InputError("`drop` excludes every feature.", code="no_features", option="drop")
    if table.labels:
        table.is_detected = np.zeros(len(table), np.bool_)
    else:
        table.is_detected = _find_detected_rows(data, internal_networks)

    columns = []
    for feature in TRAFFIC_FEATURES:
        decision = ColumnDecision(feature.name, feature.number, feature.kind, feature.description)
        if feature.name not in schema.names:
            reason = DROPPED_REASON if feature.name in dropped_names else "not in the log"
            decision = replace(decision, role="left out", reason=reason)
        columns.append(decision)
    notes = [_EXCLUDED_FIELDS_NOTE, *data.report.format_notes(), *notes]
    return table, SchemaDecisions(
        schema.source, schema.label_column, schema.normal_class, tuple(columns), tuple(notes)
    )


def _compute_all_features(data: SensorData, options: TableOptions) -> Table:
    """Return every traffic feature and the raw labels of every connection."""
    if not len(data.connections):
        raise InputError("The input contains no connections to train on.", code="no_records")
    features = tuple(replace(feature, optional=True) for feature in TRAFFIC_FEATURES)
    schema = Schema(
        data.kind, features, label_column=options.label, normal_patterns=options.normal_patterns
    )
    stream, values = SensorStream(), np.empty((len(data.connections), len(features)))
    for start in range(0, len(values), FEATURE_BATCH_ROWS):
        rows = slice(start, start + FEATURE_BATCH_ROWS)
        table = stream.compute_features(data.connections.take_rows(rows), schema)
        values[rows], schema = table.values, extend_categories(table)
        if any(len(feature.categories) > MAX_CATEGORIES for feature in schema.features):
            message = f"The input has over {MAX_CATEGORIES:,} protocols, services or states."
            raise LimitError(message, code="too_many_categories")
    return Table(schema, values, *extract_labels(data.connections, schema))


def _select_training_rows(table: Table, options: TableOptions) -> tuple[Table, list[str]]:
    """Return the labelled rows that are not ignored, or all rows if none is labelled, and notes."""
    assert table.labels and table.attack_types
    is_selected = find_labelled_rows(table.labels, table.schema)
    if not is_selected.any():
        if options.label:
            raise build_missing_label_error("The log", options.label)
        return Table(table.schema, table.values), []

    notes, usage = [], "are used only to compute window features"
    if unlabelled_count := int((~is_selected).sum()):
        notes.append(f"{unlabelled_count:,} unlabelled or Background rows {usage}.")
    for label in options.ignore_labels:
        is_ignored = _match_label(table.labels, label) | _match_label(table.attack_types, label)
        if not is_ignored.any():
            message = f"`ignore_labels` includes {label!r}, but no row has that label."
            raise InputError(message, code="unknown_label", label=label, option="ignore_labels")
        is_selected &= ~is_ignored
        notes.append(f"{is_ignored.sum():,} rows labelled {label!r} {usage}.")
    if not is_selected.any():
        message = "`ignore_labels` excludes every row."
        raise InputError(message, code="no_records", option="ignore_labels")

    column, labels = options.label or "label", table.labels.take_rows(is_selected)
    normal_class = find_normal_class(compact_labels(labels).names, options.normal_patterns, column)
    schema = replace(table.schema, label_column=column, normal_class=normal_class)
    labels = merge_normal_labels(labels, schema)
    attack_types = merge_normal_labels(table.attack_types.take_rows(is_selected), schema)
    return Table(schema, table.values[is_selected], labels, attack_types), notes


def _match_label(labels: Labels, pattern: str) -> NDArray[np.bool_]:
    is_match = [matches_label(name, [pattern]) for name in labels.names]
    return np.array(is_match, np.bool_)[labels.codes]


def _find_detected_rows(
    data: SensorData, internal_networks: Sequence[Network]
) -> NDArray[np.bool_]:
    """Return a mask of `data.connections` that belong to a medium or high detection."""
    activity, options = data.build_activity(), SiteOptions(internal_networks)
    # The activity begins with one row for each of `data.connections`, in the same order.
    keys = activity.connections.head(len(data.connections)).select(_CONNECTION_KEY).with_row_index()
    is_detected = np.zeros(len(keys), np.bool_)
    for period in split_periods([activity]):
        attack_rows = analyse_activity(period, options=options).attack_rows
        detected_keys = keys.join(attack_rows, _CONNECTION_KEY, "semi", nulls_equal=True)
        is_detected[detected_keys["index"].to_numpy()] = True
    return is_detected
