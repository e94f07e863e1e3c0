"""Trains a candidate model on sampled feature rows, and decides whether it may become live."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from picket.training.connections.model import ConnectionModel
from picket.training.connections.options import TrainingOptions
from picket.training.core.progress import ProgressCallback
from picket.training.data.schema import Schema, SensorKind
from picket.training.data.table import Labels, Table
from picket.training.features.traffic import TRAFFIC_FEATURES
from picket.training.pipeline.feature_sample import build_sample_table
from picket.training.pipeline.scoring import ANOMALY_LABEL
from picket.training.tabular.training_table import MAX_CATEGORIES, finalise_features
lazy from picket.training.connections.training import train_connection_model

CALIBRATION_BUDGET_FRACTION = 0.5
"""Holdout rows are from the same days as the fitted rows, so they understate false alarms."""
MIN_CLASS_ROWS = 20
MAX_FALSE_ALERT_FRACTION = 0.02
"""Of the normal rows. More rows of false alerts would distort the threshold's calibration."""
SEQUENCE_LABELS = ("beacon", "dns_tunnel")
"""Each connection of these behaviours looks normal, so their rows are not a class."""
GENERIC_ATTACK_CLASS = "attack"
"""The class of true `anomaly` alerts. As a verdict, `anomaly` means that no class matched."""
SAMPLING_ERROR_FACTOR = 2
"""The flagged fraction of a sample may exceed the budget by this many standard errors."""
MAX_DETECTION_LOSS = 0.03
MIN_DETECTED_FRACTION = 0.5
"""A model detects an alert if it flags this fraction of the alert's rows."""


@dataclass(frozen=True, slots=True)
class AlertRows:
    """The feature rows of one marked alert, in `SAMPLE_SCHEMA`."""

    alert_id: int
    label: str
    rows: pl.DataFrame


@dataclass(frozen=True, slots=True)
class ShadowResult:
    """The measurements of a candidate, and the reason to reject it, if there is one."""

    figures: str
    rejection: str | None


def build_renewal_table(
    normal_rows: pl.DataFrame,
    true_alerts: Sequence[AlertRows],
    false_alerts: Sequence[AlertRows],
    schema: Schema,
) -> Table:
    """Return a labelled training table with the features and the normal class of `schema`."""
    corrections = pl.concat([normal_rows.clear(), *(alert.rows for alert in false_alerts)])
    corrections = corrections.join(normal_rows, "key", "anti")
    corrections = corrections.bottom_k(int(MAX_FALSE_ALERT_FRACTION * len(normal_rows)), by="key")
    normal_rows = pl.concat([normal_rows, corrections]).sort("time", "key")
    parts = [normal_rows.with_columns(label=pl.lit(schema.normal_class))]
    for alert in true_alerts:
        if alert.label not in SEQUENCE_LABELS:
            label = GENERIC_ATTACK_CLASS if alert.label == ANOMALY_LABEL else alert.label
            parts.append(alert.rows.with_columns(label=pl.lit(label)))
    rows = pl.concat(parts).filter(pl.len().over("label") >= MIN_CLASS_ROWS)
    for feature in schema.features:
        if feature.kind == "category":
            counts = rows.group_by(feature.name).len().top_k(MAX_CATEGORIES, by="len")
            rows = rows.join(counts, feature.name, "semi", maintain_order="left")
    table = finalise_features(build_sample_table(rows, schema))
    # A value that the sample always has may still be missing from later connections.
    features = tuple(
        replace(fitted, optional=requested.optional)
        for fitted, requested in zip(table.schema.features, schema.features, strict=True)
    )
    labels = Labels.from_names(rows["label"].to_numpy(), first_label=schema.normal_class)
    return Table(replace(table.schema, features=features), table.values, labels)


def build_baseline_schema(rows: pl.DataFrame, source: SensorKind) -> Schema:
    """Return the schema of the traffic features that have a value in any of `rows`."""
    features = tuple(
        replace(feature, optional=not feature.windowed)
        for feature in TRAFFIC_FEATURES
        if feature.kind == "category" or rows[feature.name].is_not_nan().any()
    )
    return Schema(source, features)


def train_renewed_model(
    table: Table, options: TrainingOptions, progress: ProgressCallback
) -> ConnectionModel:
    """Train on `table`, with a threshold that leaves a part of the budget for later drift."""
    budget = CALIBRATION_BUDGET_FRACTION * options.false_alarm_budget
    model = train_connection_model(table, replace(options, false_alarm_budget=budget), progress)
    return replace(model, card=replace(model.card, options=options))


def evaluate_candidate(
    candidate: ConnectionModel,
    live: ConnectionModel | None,
    shadow_rows: pl.DataFrame,
    true_alerts: Sequence[AlertRows],
) -> ShadowResult:
    """Test that `candidate` keeps its budget, and detects the true alerts as well as `live`.

    Args:
        shadow_rows: Normal rows that are later than the candidate's training rows.
    """
    budget = candidate.card.options.false_alarm_budget
    flagged_fraction = compute_flagged_fraction(candidate, shadow_rows)
    figures = f"flagged {flagged_fraction:.2%} of {len(shadow_rows):,} rows (budget {budget:.2%}"
    figures += f", live {compute_flagged_fraction(live, shadow_rows):.2%})" if live else ")"
    rejection = None
    if true_alerts:
        rates, live_rates = (
            np.array([compute_flagged_fraction(model, alert.rows) for alert in true_alerts])
            if model
            else np.zeros(len(true_alerts))
            for model in (candidate, live)
        )
        figures += f"; detected {rates.mean():.1%} in true alerts (live {live_rates.mean():.1%})"
        is_lost = (rates < MIN_DETECTED_FRACTION) & (live_rates >= MIN_DETECTED_FRACTION)
        if is_lost.any():
            rejection = f"it misses true alert {true_alerts[int(is_lost.argmax())].alert_id}"
        elif rates.mean() < live_rates.mean() - MAX_DETECTION_LOSS:
            rejection = "it detects fewer rows of true alerts"
    if flagged_fraction > budget + SAMPLING_ERROR_FACTOR * math.sqrt(budget / len(shadow_rows)):
        rejection = "it exceeds the false-alarm budget"
    return ShadowResult(figures, rejection)


def compute_flagged_fraction(model: ConnectionModel, rows: pl.DataFrame) -> float:
    """Return the fraction of sampled `rows` that `model` flags."""
    return float(np.mean(model.score_table(build_sample_table(rows, model.schema)).labels > 0))
