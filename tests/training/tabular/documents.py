"""Synthetic records, their serialisation to each format, and helpers that read them back."""

import csv
import io
import json
from contextlib import contextmanager

import pytest

from picket.training.core.errors import InputError
from picket.training.data.sources import Source
from picket.training.datasets.kdd_records import generate_connections
from picket.training.loading.tables import read_training_table
from picket.training.tabular.columns import TableOptions
from picket.training.tabular.reader import DEFAULT_LIMITS


def generate_kdd_records(row_count, seed=0):
    """Return dicts of the 41 features and a label in KDD's spelling."""
    table = generate_connections(row_count, seed)
    attacks = {"probe": "satan", "dos": "smurf", "u2r": "rootkit", "r2l": "guess_passwd"}
    return [
        dict(zip(table.schema.names, row, strict=True)) | {"label": f"{attacks.get(label, label)}."}
        for row, label in zip(decode_cells(table), table.labels.decode_names(), strict=True)
    ]


def format_csv(records, *, header=True, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerows([list(records[0])] * header + [list(record.values()) for record in records])
    return text.getvalue().encode()


def format_ndjson(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def remove_fields(records, *names):
    return [{key: cell for key, cell in record.items() if key not in names} for record in records]


def make_source(data):
    return Source.from_bytes("flows", data)


def read_training_files(*files, limits=DEFAULT_LIMITS, **options):
    sources = list(map(make_source, files))
    return read_training_table(sources, TableOptions(**options), limits=limits)


def decode_cells(table):
    """Return the rows of `table` with category names in place of codes."""
    indices = range(len(table.schema.features))
    return [[table.get_value(row, index) for index in indices] for row in range(len(table))]


@contextmanager
def expect_error(code, error_type=InputError, **expected_details):
    """Assert that the block raises `error_type` with `code` and at least `expected_details`."""
    with pytest.raises(error_type) as caught:
        yield caught
    assert caught.value.code == code
    assert {key: caught.value.details.get(key) for key in expected_details} == expected_details
