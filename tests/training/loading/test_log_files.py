import gzip

import numpy as np
import pytest

from picket.training.data.sources import Source
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.loading.tables import read_table, read_training_table
from picket.training.sensors.zeek import STANDARD_COLUMNS
from picket.training.tabular.schema_inference import DROPPED_REASON
from tests.training.sensors.logs import (
    build_training_table,
    format_ndjson,
    format_tsv,
    make_connection,
    make_flow_event,
)
from tests.training.tabular.documents import expect_error

LABELLED_RECORDS = [
    make_connection(ts=1000.1, label="Benign", detailedlabel="Dropbox"),
    make_connection(ts=1000.2, label="Background", service="ntp"),
    make_connection(ts=1000.3, label="Malicious", detailedlabel="C&C"),
    make_connection(ts=1000.4, label="benign"),
    make_connection(ts=1000.5, label="Malicious"),
]
LABELLED_TSV = format_tsv(LABELLED_RECORDS, (*STANDARD_COLUMNS, "label", "detailedlabel"))


def get_column(table, name):
    return [table.get_value(row, table.schema.names.index(name)) for row in range(len(table))]


@pytest.mark.parametrize("text", [LABELLED_TSV, format_ndjson(LABELLED_RECORDS)])
def test_background_rows_count_only_towards_window_features(text):
    trained, decisions = build_training_table(text)
    evaluated = read_table(Source.from_bytes("x", text), trained.schema, labelled=True)
    for table in (trained, evaluated):
        assert table.labels.names == ("benign", "malicious")
        assert table.attack_types.decode_names().tolist() == [
            "benign",
            "c&c",
            "benign",
            "malicious",
        ]
        assert get_column(table, "count") == [1, 3, 4, 5]
    assert trained.schema.features[1].categories == ("http",)
    assert any("1 unlabelled or Background" in note for note in decisions.notes)
    assert len(read_table(Source.from_bytes("x", text), trained.schema)) == 5


def test_features_are_independent_of_addresses_and_locality():
    internal = [make_connection(local_orig="T", local_resp="F")] * 3
    external = [
        make_connection(source="192.0.2.1", target="::1", local_orig="F", local_resp="T")
    ] * 3
    np.testing.assert_array_equal(
        *(build_training_table(format_tsv(records))[0].values for records in (internal, external))
    )


def test_options_select_rows_features_and_the_label():
    table, decisions = build_training_table(
        LABELLED_TSV, ignore_labels=("C&C",), drop=("duration",)
    )
    assert get_column(table, "count") == [1, 4, 5]
    assert [(column.name, column.reason) for column in decisions.excluded_columns] == [
        ("duration", DROPPED_REASON)
    ]
    table, _ = build_training_table(LABELLED_TSV, label="detailedlabel")
    assert table.labels.names == ("benign", "c&c", "malicious")


@pytest.mark.parametrize(
    "format_records", [format_ndjson, lambda rows: format_tsv(rows, (*STANDARD_COLUMNS, "verdict"))]
)
def test_custom_label_column_is_read(format_records):
    text = format_records(
        [make_connection(ts=1, verdict="bad"), make_connection(ts=2, verdict="Fine")]
    )
    with expect_error("unknown_normal_class", column="verdict"):
        build_training_table(text, label="verdict")
    table, _ = build_training_table(text, label="verdict", normal_class="fine")
    assert table.labels.decode_names().tolist() == ["bad", "fine"]
    assert read_table(
        Source.from_bytes("x", text), table.schema, labelled=True
    ).labels.codes.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "options", "code", "details"),
    [
        (format_tsv([]), {}, "no_records", {}),
        (format_ndjson([make_flow_event(event_type="dns")]), {}, "no_records", {}),
        (
            format_tsv([make_connection()]),
            {"label": "verdict"},
            "missing_label_column",
            {"column": "verdict"},
        ),
        (
            format_tsv([make_connection()]),
            {"keep": ("local_orig",)},
            "invalid_column_option",
            {"option": "keep"},
        ),
        (LABELLED_TSV, {"ignore_labels": ("ddos",)}, "unknown_label", {"label": "ddos"}),
    ],
    ids=lambda value: "",
)
def test_invalid_log_or_option_is_rejected(text, options, code, details):
    with expect_error(code, **details):
        build_training_table(text, **options)


def test_suricata_log_excludes_payload_byte_counts():
    table, decisions = build_training_table(format_ndjson([make_flow_event()]))
    assert table.schema.source == "suricata"
    assert [column.name for column in decisions.excluded_columns] == ["orig_bytes", "resp_bytes"]


def test_rotated_gzip_files_equal_one_log():
    text = generate_zeek_log(600, 0, [AttackSpec("scan", 50)], labelled=True)
    expected, _ = build_training_table(text)
    lines = text.splitlines(keepends=True)
    files = b"".join(lines[:300]), b"".join(lines[:7] + lines[300:])
    table, _ = read_training_table([Source.from_bytes("x", gzip.compress(file)) for file in files])
    assert table.schema == expected.schema
    np.testing.assert_array_equal(table.values, expected.values)
    np.testing.assert_array_equal(table.labels.codes, expected.labels.codes)


@pytest.mark.parametrize(
    ("name", "row_count"),
    [
        ("zeek/ctu-008-mixed.conn.log.labeled", 5603),
        ("zeek/iot23-34-1.conn.log.labeled", 23145),
        ("zeek/slips-test9.conn.log", 576),
        ("suricata/slips-test6.eve.json", 3512),
    ],
)
def test_public_captures_give_finite_features(public_data, name, row_count):
    table, _ = read_training_table([Source.from_path(public_data / name)])
    assert len(table) == row_count
    assert np.isfinite(table.values).all()


def test_benign_maps_to_the_normal_class_of_an_unlabelled_schema():
    schema = build_training_table(format_tsv([make_connection()]))[0].schema
    table = read_table(Source.from_bytes("x", LABELLED_TSV), schema, labelled=True)
    assert table.labels.names == ("normal", "malicious")
    assert table.attack_types.decode_names().tolist() == ["normal", "c&c", "normal", "malicious"]
