import json

import numpy as np
import pytest

from picket.training.core.errors import InputError
from picket.training.data.schema import KDD_SCHEMA
from picket.training.data.table import Labels, Table
from picket.training.datasets.kdd_records import generate_connections
from picket.training.papers.svm import SPLIT_SIZES, draw_published_split


def test_split_has_the_published_sizes_and_uses_no_row_twice():
    names = np.repeat(list(SPLIT_SIZES), [sum(sizes) + 5 for sizes in SPLIT_SIZES.values()])
    table = Table(KDD_SCHEMA, np.arange(len(names))[:, None], Labels.from_names(names))
    training, test = draw_published_split(table, seed=0)
    assert (len(training), len(test)) == (5092, 6890)
    assert len(np.union1d(training.values, test.values)) == 5092 + 6890
    assert (test.labels.decode_names() == "u2r").sum() == 20


def test_table_with_too_few_rows_is_rejected():
    with pytest.raises(InputError) as error:
        draw_published_split(generate_connections(200, seed=0), seed=0)
    assert error.value.code == "too_few_rows"
    assert error.value.details == {"class_name": "normal", "required_count": 2400}


def test_accuracy_is_close_to_the_published_tables(cli, public_data):
    result = cli("evaluate", "paper-svm", "--data", public_data, "--runs", 1, "--json")
    tables = json.loads(result.stdout)["tables"]
    assert [table["slide"] for table in tables] == [19, 20, 21, 22, 30, 31]
    for table in tables:
        for row in table["classes"].values():
            assert row["ours"]["accuracy"] > row["printed"]["accuracy"] - 0.1
            assert row["ours"]["recall"] >= 70


def test_missing_data_error_names_the_fetch_command(cli, tmp_path):
    assert "datasets fetch" in cli("evaluate", "paper-svm", "--data", tmp_path, code=1).stderr
