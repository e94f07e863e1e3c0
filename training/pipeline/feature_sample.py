"""A bounded sample of a stream's feature rows, stratified by UTC day.

Each connection has a pseudo-random `key` from 0 to 1, and a day's sample is its rows with the
lowest keys. That sample is uniform, and does not depend on how the stream was split into batches.
Flagged rows are kept in addition, because they may become part of an alert.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from picket.training.behaviour.traffic import DAY
from picket.training.data.connections import ConnectionBatch
from picket.training.data.schema import Schema, SensorKind
from picket.training.data.table import Table
from picket.training.features.traffic import TRAFFIC_FEATURES, build_feature_table
from picket.training.features.windows import FeatureColumns

MAX_DAILY_ROWS = 5000
MAX_DAILY_FLAGGED_ROWS = 2000
MAX_BATCH_FLAGGED_ROWS = 200
ENDPOINT_COLUMNS = ("time", "source", "target", "port")
_ALL_FEATURES = Schema("zeek", tuple(replace(item, optional=True) for item in TRAFFIC_FEATURES))
SAMPLE_SCHEMA = pl.Schema(
    {
        "time": pl.Float64(),
        "source": pl.String(),
        "target": pl.String(),
        "port": pl.UInt16(),
        "kind": pl.String(),
        "key": pl.Float64(),
        "is_sampled": pl.Boolean(),
        "is_flagged": pl.Boolean(),
    }
    | {
        feature.name: pl.String() if feature.kind == "category" else pl.Float32()
        for feature in TRAFFIC_FEATURES
    }
)
"""`kind` is the `SensorKind`. `is_sampled` is false for a row that is kept only as flagged."""


@dataclass(frozen=True, slots=True)
class SampleCutoff:
    """On `day`, whose sample is full, a row with a key above `max_key` cannot enter it."""

    day: float = -1
    max_key: float = 1


def sample_connections(
    connections: ConnectionBatch,
    window_features: FeatureColumns,
    endpoints: pl.DataFrame,
    *,
    kind: SensorKind,
    identities: NDArray[np.uint64],
    is_flagged: NDArray[np.bool_],
    cutoff: SampleCutoff,
) -> pl.DataFrame:
    """Return the rows of a batch that may enter the sample, in SAMPLE_SCHEMA.

    `endpoints` has the ENDPOINT_COLUMNS of `connections`. All arrays have one entry for each.
    """
    keys = identities / 2.0**64
    days = connections.get_numeric_column("ts") // DAY
    is_sampled = (days != cutoff.day) | (keys <= cutoff.max_key)
    is_selected = is_sampled.copy()
    extra_indices = np.flatnonzero(is_flagged & ~is_sampled)
    is_selected[extra_indices[keys[extra_indices].argsort()[:MAX_BATCH_FLAGGED_ROWS]]] = True
    indices = np.flatnonzero(is_selected)
    selected_features = {name: values[indices] for name, values in window_features.items()}
    table = build_feature_table(connections.take_rows(indices), selected_features, _ALL_FEATURES)
    columns = [
        *(endpoints[name].gather(indices).cast(SAMPLE_SCHEMA[name]) for name in ENDPOINT_COLUMNS),
        pl.Series("kind", [kind]).new_from_index(0, len(indices)),
        pl.Series("key", keys[indices]),
        pl.Series("is_sampled", is_sampled[indices]),
        pl.Series("is_flagged", is_flagged[indices]),
    ]
    for feature, values in zip(TRAFFIC_FEATURES, table.values.T, strict=True):
        if feature.kind == "category":
            names = pl.Series(feature.name, table.unseen_categories.get(feature.name), pl.String)
            columns.append(names.gather(values.astype(np.uint32)))
        else:
            columns.append(pl.Series(feature.name, values.astype(np.float32)))
    return pl.DataFrame(columns)


def limit_daily_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of one day that remain within its limits. Sources share the flagged rows."""
    rows = rows.unique("key", keep="first").sort("key")
    rows = rows.with_columns(
        pl.col("is_sampled") & (pl.col("is_sampled").cum_sum() <= MAX_DAILY_ROWS)
    )
    flagged = rows.filter("is_flagged", is_sampled=False)
    flagged = flagged.sort(pl.int_range(pl.len()).over("source"), "key")
    return pl.concat([rows.filter("is_sampled"), flagged.head(MAX_DAILY_FLAGGED_ROWS)])


def get_max_key(day_rows: pl.DataFrame) -> float:
    """Return the `SampleCutoff.max_key` of one day's rows."""
    keys = day_rows.filter("is_sampled")["key"].to_numpy()
    return float(keys.max()) if len(keys) >= MAX_DAILY_ROWS else 1


def build_sample_table(rows: pl.DataFrame, schema: Schema) -> Table:
    """Return sampled `rows` as a table of `schema`, whose features must be traffic features."""
    values, unseen_categories = np.empty((len(rows), len(schema.features))), {}
    for index, feature in enumerate(schema.features):
        column = rows[feature.name]
        if feature.kind == "category":
            unseen_names = tuple(sorted(set(column.unique()).difference(feature.categories)))
            unseen_categories[feature.name] = unseen_names
            column = column.cast(pl.Enum(feature.categories + unseen_names)).to_physical()
        elif not feature.optional:
            column = column.fill_nan(0)
        values[:, index] = column.to_numpy()
    return Table(schema, values, unseen_categories=unseen_categories)
