"""Inputs that the HTTP and command benchmarks share."""

import csv
import gzip
import io
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Harness
from picket.training.connections.evaluation import KDD_COST_MATRIX
from picket.training.data.sampling import find_distinct_rows
from picket.training.data.schema import KDD_ATTACK_CLASSES, KDD_CLASSES, KDD_SCHEMA
from picket.training.data.table import Table

Record = dict[str, str | float | None]


def prepare_kdd_files(harness: Harness) -> tuple[Path, Path]:
    """Return the KDD-99 training and test files. A quick run uses every hundredth line."""
    training, test = (
        harness.data_directory / "kdd99" / name
        for name in ("kddcup.data_10_percent.gz", "corrected.gz")
    )
    if not harness.quick:
        return training, test
    for path in (training, test):
        lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
        (harness.work_directory / path.name).write_bytes(gzip.compress(b"".join(lines[::100])))
    return harness.work_directory / training.name, harness.work_directory / test.name


def write_kdd_metadata(harness: Harness) -> None:
    """Write kdd.json, from which the peers read the feature names and attack classes."""
    metadata = {
        "names": KDD_SCHEMA.names,
        "categories": [
            feature.name for feature in KDD_SCHEMA.features if feature.kind == "category"
        ],
        "classes": dict(KDD_ATTACK_CLASSES),
    }
    (harness.work_directory / "kdd.json").write_text(json.dumps(metadata))


def compute_mean_cost(test_file: Path, labels: Sequence[str]) -> float:
    """Return the mean KDD Cup cost of the predicted `labels` for the rows of `test_file`."""
    lines = gzip.decompress(test_file.read_bytes()).decode().splitlines()
    true_codes = [
        KDD_CLASSES.index(KDD_ATTACK_CLASSES[line.rpartition(",")[2].rstrip(".")]) for line in lines
    ]
    return float(
        np.asarray(KDD_COST_MATRIX)[
            true_codes, [KDD_CLASSES.index(label) for label in labels]
        ].mean()
    )


def build_records(table: Table) -> list[Record]:
    """Return rows as a feature extractor sends them: integers as such, and flags in upper case."""

    def format_value(name: str, value: str | float | None) -> str | float | None:
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return str(value).upper() if name == "flag" else value

    features = list(enumerate(table.schema.names))
    return [
        {name: format_value(name, table.get_value(row, index)) for index, name in features}
        for row in range(len(table))
    ]


def sample_distinct_rows(table: Table, size: int) -> Table:
    return table.take_rows(
        np.random.default_rng(0).permutation(find_distinct_rows(table)[0])[:size]
    )


def split_into_batches(
    records: list[Record], size: int, max_batch_count: int = 2000
) -> list[list[Record]]:
    starts = range(0, max(1, len(records) - size + 1), size)
    return [records[start : start + size] for start in starts[:max_batch_count]]


def encode_json(records: list[Record]) -> bytes:
    return json.dumps({"records": records}).encode()


def encode_csv(records: list[Record]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([records[0], *(record.values() for record in records)])
    return text.getvalue().encode()


def write_larger_copy(source: Path, target: Path, copy_count: int) -> None:
    """Concatenate copies of a KDD file, perturbing byte counts so that the copies differ."""
    frame = pl.read_csv(source, has_header=False, infer_schema=False)
    source_bytes, target_bytes = (
        frame.columns[KDD_SCHEMA.names.index(name)] for name in ("src_bytes", "dst_bytes")
    )
    rng = np.random.default_rng(0)
    with gzip.open(target, "wb", compresslevel=1) as output:
        for copy_index in range(copy_count):
            noise = rng.lognormal(0, 0.03, (2, len(frame)))
            perturbed = frame.with_columns(
                (pl.col(name).cast(pl.Float64) * factors + copy_index).round().cast(pl.Int64)
                for name, factors in zip((source_bytes, target_bytes), noise, strict=True)
            )
            output.write(perturbed.write_csv(include_header=False).encode())
