"""Synthetic tables whose informative features are known."""

import numpy as np

from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Labels, Table

INFORMATIVE_FEATURES = {"level", "band", "port_kind", "size", "size_in_bits"}
NOISE_FEATURES = {"noise_1", "noise_2", "noise_3", "noise_4", "noise_kind"}
_CATEGORIES = ("a", "b", "c", "d")


def build_table(columns, labels):
    """Build a labelled table from named columns. Integer columns become categorical features."""
    features = tuple(
        Feature(name, "category", number, categories=_CATEGORIES)
        if np.asarray(column).dtype.kind == "i"
        else Feature(name, "number", number, optional=True)
        for number, (name, column) in enumerate(columns.items(), 1)
    )
    values = np.column_stack(list(columns.values())).astype(np.float64)
    return Table(Schema("table", features), values, Labels.from_names(labels, first_label="normal"))


def generate_ranking_table(row_count=1200, seed=0, label_noise=0.02):
    """Generate a table in which four features each determine a subset of the attacks.

    A row is an attack if `level` is high, `band` is near 0.5, `port_kind` is 3 or `size` is small.
    `size_in_bits` duplicates `size`, so removing only one of them does not reduce accuracy.
    The fraction `label_noise` of the labels is inverted.
    """
    rng = np.random.default_rng(seed)
    level, band, size = rng.random((3, row_count))
    port_kind = rng.choice(4, row_count, p=[0.3, 0.3, 0.28, 0.12])
    attack = (level > 0.85) | (abs(band - 0.5) < 0.07) | (port_kind == 3) | (size < 0.15)
    attack ^= rng.random(row_count) < label_noise
    columns = {f"noise_{number}": rng.random(row_count) for number in range(1, 5)}
    columns |= {"noise_kind": rng.integers(4, size=row_count), "constant": np.full(row_count, 7.0)}
    columns |= {"level": level, "band": band, "port_kind": port_kind}
    columns |= {"size": size, "size_in_bits": 8 * size}
    return build_table(columns, np.where(attack, "attack", "normal"))
