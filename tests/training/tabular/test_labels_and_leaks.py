"""Normal classes, placeholder labels, row-order columns, non-finite rates and spreadsheets."""

import io
import math
from compression import zstd

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from picket.training.core.errors import InputError, LimitError
from picket.training.data.column_roles import find_endpoint_columns
from picket.training.data.sources import Source
from picket.training.loading.tables import read_table, read_training_table
from picket.training.tabular.columns import TableOptions
from picket.training.tabular.records import RecordDecoder

ROW_COUNT = 2000


def to_source(**columns):
    return Source.from_bytes("flows.csv", pl.DataFrame(columns).write_csv().encode())


def read_labelled(labels, **options):
    source = to_source(packets=range(len(labels)), Label=labels)
    return read_training_table([source], TableOptions(**options))


def list_labels(table):
    return table.labels.decode_names().tolist()


def test_several_normal_classes_form_one_class_in_training_and_evaluation():
    labels = ["web", "dns", "scan", "Web"]
    table, _ = read_labelled(labels, normal_class=("web", "dns"))
    assert list_labels(table) == ["normal", "normal", "scan", "normal"]

    source = to_source(packets=[1, 2, 3], Label=["DNS", "scan", "web"])
    evaluated = read_table(source, table.schema, labelled=True)
    assert list_labels(evaluated) == ["normal", "scan", "normal"]


def test_patterns_select_normal_and_ignored_labels():
    labels = [f"flow=From-Normal-V{number}" for number in range(150)]
    labels += ["flow=From-Botnet", "flow=Test-1", "flow=To-Background-CVUT", "flow=Background"]
    table, _ = read_labelled(labels, normal_class="flow=*-Normal*", ignore_labels=("*test*",))
    assert list_labels(table) == ["normal"] * 150 + ["flow=From-Botnet"]


def test_every_normal_pattern_must_match():
    with pytest.raises(InputError, match="dsn") as raised:
        read_labelled(["web", "dns", "scan"], normal_class=("web", "dsn"))
    assert raised.value.code == "unknown_normal_class"


def test_background_rows_are_skipped_in_training_and_evaluation():
    labels = ["Background", "normal", "botnet", "Background", "normal"]
    table, _ = read_labelled(labels)
    assert list_labels(table) == ["normal", "botnet", "normal"]
    assert table.values[:, 0].tolist() == [1, 2, 4]

    evaluated = read_table(to_source(packets=range(5), Label=labels), table.schema, labelled=True)
    assert evaluated.values[:, 0].tolist() == [1, 2, 4]


def test_background_can_be_the_normal_class():
    table, _ = read_labelled(["Background", "botnet"], normal_class="background")
    assert table.labels.names == ("Background", "botnet")


@pytest.mark.parametrize("placeholder", ["No Label", "NeedManualLabel", "<none>", "-", None])
def test_table_with_only_placeholder_labels_is_unlabelled(placeholder):
    table, decisions = read_labelled(pl.Series([placeholder] * 3, dtype=pl.String))
    assert (table.labels, decisions.label_column, len(table)) == (None, None, 3)
    assert table.schema.names == ("packets",)


def test_evaluation_rejects_a_file_with_only_placeholder_labels():
    table, _ = read_labelled(["normal", "scan"])
    with pytest.raises(InputError) as raised:
        read_table(to_source(packets=[1], Label=["No Label"]), table.schema, labelled=True)
    assert raised.value.code == "missing_label_column"


def list_features(values):
    packets = np.random.default_rng(1).integers(1, 9, len(values))
    return read_training_table([to_source(q=values, packets=packets)])[0].schema.names


ROW_INDEXES = {
    "shuffled": lambda rng: rng.permutation(ROW_COUNT),
    "tenth": lambda rng: rng.choice(10 * ROW_COUNT, ROW_COUNT, replace=False),
    "sparse": lambda rng: rng.choice(10**8, ROW_COUNT, replace=False),
    "stratified": lambda rng: rng.permutation(
        np.r_[rng.choice(10**6, 1500, replace=False), 10**6 + rng.choice(900, 500, replace=False)]
    ),
    "concatenated": lambda rng: rng.permutation(np.r_[np.arange(1500), np.arange(500)]),
    "filtered_and_concatenated": lambda rng: np.tile(rng.integers(1, 50, 500).cumsum(), 4),
    "scaled": lambda rng: rng.permutation(ROW_COUNT) / (ROW_COUNT - 1),
    "descending": lambda rng: rng.random(ROW_COUNT).cumsum()[::-1],
    "time_or_zero": lambda rng: (
        rng.integers(1.7e12, 1.71e12, ROW_COUNT) * rng.integers(0, 2, ROW_COUNT)
    ),
}
MEASUREMENTS = {
    "counts": lambda rng: rng.geometric(0.002, ROW_COUNT),
    "uniform_integers": lambda rng: rng.integers(0, 5000, ROW_COUNT),
    "microseconds": lambda rng: rng.lognormal(18, 2, ROW_COUNT).astype(np.int64),
    "fractions": lambda rng: rng.random(ROW_COUNT),
    "rounded_fractions": lambda rng: rng.random(ROW_COUNT).round(4),
}


@pytest.mark.parametrize("name", ROW_INDEXES)
def test_row_index_is_excluded_by_its_content(name):
    assert list_features(ROW_INDEXES[name](np.random.default_rng(0))) == ("packets",)


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurement_is_not_mistaken_for_a_row_index(name):
    assert list_features(MEASUREMENTS[name](np.random.default_rng(0))) == ("q", "packets")


@pytest.mark.parametrize("name", ["__index_level_0__", "dst2src_last_seen_ms"])
def test_index_and_time_columns_are_excluded_by_name(name):
    table, _ = read_training_table([to_source(**{name: [5, 0, 9], "packets": [1, 2, 3]})])
    assert table.schema.names == ("packets",)


def test_rates_may_be_infinite_or_empty_although_training_had_none():
    table, _ = read_training_table([to_source(**{"Flow Byts/s": [1.5, 2.5], "packets": [1, 2]})])
    scans = Source.from_bytes("scans.csv", b"Flow Byts/s,packets\nInfinity,1\n,1\nNaN,1\n")
    expected = [math.inf, math.nan, math.nan]
    np.testing.assert_equal(read_table(scans, table.schema).values[:, 0], expected)

    body = b'[["Infinity", 1], [null, 1], ["NaN", 1]]'
    np.testing.assert_equal(RecordDecoder(table.schema).decode_json(body).values[:, 0], expected)

    with pytest.raises(InputError) as raised:
        read_table(Source.from_bytes("bad.csv", b"Flow Byts/s,packets\n1,\n"), table.schema)
    assert raised.value.details["column"] == "packets"


def build_workbook(*sheets):
    """Return an .xlsx source. Each sheet maps a row index to the cells of that row."""
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as workbook:
        for rows in sheets:
            sheet = workbook.add_worksheet()
            for index, cells in rows.items():
                sheet.write_row(index, 0, cells)
    return Source.from_bytes("flows.xlsx", content.getvalue())


SHEET = {
    0: ["Monday's flows"],
    2: ["proto", "bytes", "duration", "label"],
    3: ["tcp", 12_345_678_901, 0.123456789012345, "normal"],
    4: ["udp", 7, 1.5e-11, "scan, slow"],
}


def test_spreadsheet_and_zstd_give_the_values_of_csv():
    text = (
        b"proto,bytes,duration,label\ntcp,12345678901,0.123456789012345,normal\n"
        b'udp,7,1.5e-11,"scan, slow"\n'
    )
    for source in (build_workbook(SHEET, {}), Source.from_bytes("f.zst", zstd.compress(text))):
        table, _ = read_training_table([source])
        assert table.values.tolist() == [[0, 12_345_678_901, 0.123456789012345], [1, 7, 1.5e-11]]
        assert list_labels(table) == ["normal", "scan, slow"]


def test_workbook_with_two_tables_is_rejected():
    with pytest.raises(InputError) as raised:
        read_training_table([build_workbook(SHEET, SHEET)])
    assert raised.value.code == "several_sheets"


def test_sheet_with_a_distant_cell_is_rejected_before_it_is_loaded():
    with pytest.raises(LimitError) as raised:
        read_training_table([build_workbook(SHEET | {1_000_000: [None] * 16_000 + [1]})])
    assert raised.value.code == "sheet_too_large"


@pytest.mark.parametrize(
    "names",
    [
        ("Src IP", "Src Port", "Dst IP", "Dst Port"),
        (" Source IP", " Source Port", " Destination IP", " Destination Port"),
        ("src_ip", "src_port", "dst_ip", "dst_port"),
        ("srcip", "sport", "dstip", "dsport"),
    ],
)
def test_endpoint_columns_are_found_by_name(names):
    roles = ("source", "source_port", "target", "port")
    assert find_endpoint_columns(["bytes", *names]) == dict(zip(roles, names, strict=True))
    assert find_endpoint_columns(names[:2]) == {}
