import json
import random

import numpy as np
import pytest

from picket.training.connections.evaluation import KDD_COST_MATRIX
from picket.training.core.errors import LimitError
from picket.training.data.schema import KDD_ATTACK_CLASSES, KDD_CLASSES, KDD_SCHEMA
from picket.training.data.sources import Source
from picket.training.loading.tables import read_batches, read_table, read_training_table
from picket.training.tabular.schema_inference import DROPPED_REASON
from tests.training.tabular.documents import (
    decode_cells,
    expect_error,
    format_csv,
    format_ndjson,
    generate_kdd_records,
    make_source,
    read_training_files,
    remove_fields,
)

KDD_RECORDS = generate_kdd_records(200)


def generate_flows(**cell_factories):
    """Return 300 labelled flows. Each factory maps a row index and a label to a cell."""
    rng = random.Random(0)
    return [
        {
            "Packets": rng.randint(1, 50),
            "proto": rng.choice(["TCP", "udp"]),
            **{name: make_cell(row, label) for name, make_cell in cell_factories.items()},
            "Label": label,
        }
        for row, label in enumerate(rng.choices(["Scan", "BENIGN", "Flood"], k=300))
    ]


def get_exclusion_reasons(decisions):
    return {column.name: column.reason for column in decisions.excluded_columns}


@pytest.mark.parametrize(
    ("name", "make_cell", "reason"),
    [
        ("Unnamed: 0", lambda row, _: row % 7, "a row id"),
        ("x", lambda row, _: row + 1, "a row id"),
        ("x", lambda row, _: row * 7 % 300, "a row id"),
        ("x", lambda row, _: row * 0.37, "a counter or a clock"),
        ("FlowID", lambda row, _: row % 7, "a flow id"),
        ("x", lambda row, _: f"C{row * 7919:x}z", "an id"),
        ("x", lambda row, _: f"10.0.0.{row % 5}", "an address"),
        ("x", lambda row, _: f"fe80::{row % 5}", "an address"),
        ("x", lambda row, _: f"00:1b:44:11:3a:b{row % 5}", "an address"),
        ("x", lambda row, _: f"10.0.0.{row % 5}:443", "contains addresses"),
        ("IPV4_SRC_ADDR", lambda row, _: row % 5, "an address"),
        ("x", lambda row, _: f"7/{row % 5 + 1}/2017 3:30", "a timestamp"),
        ("x", lambda row, _: f"2024-05-0{row % 5 + 1}", "a timestamp"),
        ("x", lambda row, _: 1_700_000_000_000 + row % 5, "a timestamp"),
        ("x", lambda _, label: int(label != "BENIGN"), "duplicates the label"),
        (
            "x",
            lambda row, label: "-" if label == "BENIGN" else f"t{row % 4}",
            "duplicates the label",
        ),
        ("x", lambda *_: "", "empty"),
    ],
)
def test_leaking_columns_are_excluded_unless_kept(name, make_cell, reason):
    data = format_csv(generate_flows(**{name: make_cell}))
    table, decisions = read_training_files(data)

    assert table.schema.names == ("Packets", "proto")
    assert get_exclusion_reasons(decisions)[name].startswith(reason)
    assert read_training_files(data, keep=(name,))[0].schema.names == ("Packets", "proto", name)


def test_valid_features_are_kept_even_if_they_separate_the_classes():
    valid_columns = {
        "failed": lambda row, label: 0 if label == "BENIGN" else 1 + row % 3,
        "src_ip_bytes": lambda row, _: row * 7919 % 1000,
        "Idle Time": lambda row, _: row % 9 * 2e8,
        "constant": lambda *_: 0,
    }
    assert (
        read_training_files(format_csv(generate_flows(**valid_columns)))[1].excluded_columns == ()
    )


@pytest.mark.parametrize(
    ("name", "make_cell"),
    [
        ("x", lambda row, _: row % 50 if row < 200 else 900 + row),
        ("Total Bytes", lambda row, _: 7 * row),
        ("srcBytes", lambda row, _: row),
        ("Protocol", lambda _, label: "tcp" if label == "BENIGN" else "icmp"),
        ("N_IN_Conn_P_SrcIP", lambda row, _: row % 9),
    ],
)
def test_feature_that_resembles_an_id_an_address_or_the_label_is_kept(name, make_cell):
    assert (
        read_training_files(format_csv(generate_flows(**{name: make_cell})))[1].excluded_columns
        == ()
    )


@pytest.mark.parametrize(
    ("name", "normal", "attack"),
    [
        ("y", "0", "1"),
        ("target", "0", "1"),
        ("isAttack", "False", "True"),
        ("Intrusion?", "No", "Yes"),
        ("traffic_label", "0", "1"),
    ],
)
def test_boolean_label_column_is_detected(name, normal, attack):
    records = generate_flows(**{name: lambda _, label: normal if label == "BENIGN" else attack})
    table, decisions = read_training_files(format_csv(remove_fields(records, "Label")))
    assert (decisions.label_column, table.labels.names) == (name, (normal, attack))


def test_last_column_with_attack_labels_is_never_a_feature():
    records = generate_flows(result=lambda _, label: "clean" if label == "BENIGN" else "Attack")
    with expect_error("unknown_normal_class", column="result", option="normal_class"):
        read_training_files(format_csv(remove_fields(records, "Label")))


def test_column_of_class_names_is_preferred_to_mpls_label():
    records = generate_flows(mpls_label=lambda *_: 0, result=lambda _, label: label)
    assert (
        read_training_files(format_csv(remove_fields(records, "Label")))[1].label_column == "result"
    )


def test_complete_label_is_preferred_to_one_that_is_empty_on_normal_rows():
    records = generate_flows(
        attack_cat=lambda _, label: "" if label == "BENIGN" else label,
        label=lambda _, label: int(label != "BENIGN"),
    )
    assert (
        read_training_files(format_csv(remove_fields(records, "Label")))[1].label_column == "label"
    )


def test_hexadecimal_argus_ports_are_parsed():
    table, _ = read_training_files(
        format_csv(generate_flows(Dport=lambda row, _: 80 if row else "0x0303"))
    )
    assert list(table.values[:2, 2]) == [771, 80]


def test_nfdump_summary_is_skipped():
    export = (
        format_csv(generate_flows())
        + b"Summary\nflows,bytes,packets,avg_bps,avg_pps\n300,9,9,1,1\n"
    )
    assert len(read_training_files(export, export)[0]) == 600


def test_schema_reflects_the_categories_and_missing_values():
    table, decisions = read_training_files(
        format_csv(generate_flows(rate=lambda row, _: ["", "Infinity", -1.5][row % 3]))
    )
    packets, proto, rate = table.schema.features

    assert (decisions.label_column, table.labels.names) == ("Label", ("BENIGN", "Flood", "Scan"))
    assert (packets.optional, proto.categories, rate.optional) == (False, ("tcp", "udp"), True)
    assert [row[2] for row in decode_cells(table)[:3]] == [None, np.inf, -1.5]


def test_initially_empty_column_is_typed_from_its_remaining_rows():
    rows = "".join(f"{row % 7},-,\n" for row in range(2500))
    table, _ = read_training_files(f"packets,service,wait\n{rows}3,HTTP,0.25\n".encode())
    assert decode_cells(table)[-2:] == [[0, "-", None], [3, "http", 0.25]]


def test_options_override_inference():
    records = generate_flows(port=lambda row, _: [80, 443.0][row % 2], a=lambda row, _: row % 3)
    records[0]["Label"] = "Background"
    table, decisions = read_training_files(
        format_csv(records),
        drop=("1,A",),
        categories=("port",),
        normal_class="scan",
        ignore_labels=("background",),
    )
    assert get_exclusion_reasons(decisions) == {"Packets": DROPPED_REASON, "a": DROPPED_REASON}
    assert table.schema.features[1].categories == ("443", "80")
    assert (len(table), table.labels.names) == (299, ("Scan", "BENIGN", "Flood"))
    with expect_error("unknown_column", column="9-12"):
        read_training_files(format_csv(records), drop=("9-12",))


def test_unknown_normal_class_is_rejected():
    data = format_csv(generate_flows()).replace(b"BENIGN", b"fine")
    with expect_error("unknown_normal_class", column="Label") as caught:
        read_training_files(data)
    assert set(caught.value.details["labels"]) == {"Scan", "fine", "Flood"}
    with expect_error("unknown_normal_class", column="Label"):
        read_training_files(data, normal_class="ok")


def test_schema_without_a_label_can_read_a_labelled_file():
    table, decisions = read_training_files(format_csv(generate_flows()), drop=("label",))
    assert (table.labels, decisions.label_column) == (None, None)

    unlabelled = read_training_files(format_csv(remove_fields(generate_flows(), "Label")))[0]
    labels = read_table(
        make_source(format_csv(generate_flows())), unlabelled.schema, labelled=True
    ).labels
    assert labels.names == ("normal", "Flood", "Scan")


def test_labels_take_the_spelling_of_the_given_classes():
    table, _ = read_training_files(format_csv(generate_flows()))
    upper_case = make_source(format_csv(generate_flows()).upper())
    labels = read_table(upper_case, table.schema, labelled=True, classes=table.labels.names).labels
    assert list(labels.decode_names()) == list(table.labels.decode_names())


def test_files_are_concatenated_regardless_of_format_and_column_order():
    records = generate_flows()
    reordered = [dict(reversed(record.items())) for record in records[100:]]
    table, _ = read_training_files(
        format_csv(records[:100]), format_csv(reordered[:100]), format_ndjson(reordered[100:])
    )
    assert decode_cells(table) == decode_cells(read_training_files(format_csv(records))[0])


def test_columns_added_by_a_subsequent_file_are_noted_and_an_added_label_is_rejected():
    _, decisions = read_training_files(
        format_csv(generate_flows()), format_csv(generate_flows(ttl=lambda row, _: row % 3))
    )
    (note,) = decisions.notes
    assert "'ttl'" in note
    with expect_error("partially_labelled", column="Label"):
        read_training_files(
            format_csv(remove_fields(generate_flows(), "Label")), format_csv(generate_flows())
        )


def test_string_in_a_numeric_column_is_rejected():
    with expect_error(
        "invalid_value", line_number=9, column="x", value="'oops'", option="categories"
    ):
        read_training_files(
            format_csv(generate_flows(x=lambda row, _: "oops" if row == 7 else row % 5))
        )


@pytest.mark.parametrize("cell", ["1,000", "1.234.567", "5%", "(1)", "1-"])
def test_column_of_formatted_numbers_is_rejected(cell):
    with expect_error("invalid_value", line_number=2, column="x", expected="a number"):
        read_training_files(format_csv(generate_flows(x=lambda *_: cell)))


def test_unicode_minus_sign_is_parsed():
    table, _ = read_training_files(format_csv(generate_flows(x=lambda *_: "\N{MINUS SIGN}1")))
    assert decode_cells(table)[0][2] == -1


def test_empty_label_is_rejected_unless_ignored():
    records = [*generate_flows(), {**generate_flows()[0], "Label": ""}]
    with expect_error("invalid_value", line_number=302, column="Label", option="ignore_labels"):
        read_training_files(format_csv(records))
    assert len(read_training_files(format_csv(records), ignore_labels=("",))[0]) == 300


def test_label_with_too_many_classes_is_rejected():
    with expect_error("too_many_classes", LimitError, column="x"):
        read_training_files(format_csv(generate_flows(x=lambda row, _: row)), label="x")


def test_kdd_file_without_content_features_is_detected_as_kdd():
    table, decisions = read_training_files(
        format_csv(remove_fields(KDD_RECORDS, *KDD_SCHEMA.names[9:22]))
    )

    assert table.schema.source == "kdd"
    assert [feature.number for feature in table.schema.features] == [*range(1, 10), *range(23, 42)]
    assert set(get_exclusion_reasons(decisions).values()) == {"not in the file"}
    assert table.schema == read_training_files(format_csv(KDD_RECORDS), drop=("10-22",))[0].schema


def test_difficulty_score_is_never_a_feature_or_the_label():
    scored = [{**record, "difficulty": 21} for record in KDD_RECORDS]
    assert read_training_files(format_csv(remove_fields(scored, "label")))[0].labels is None
    for options in ({"label": "43"}, {"keep": ("difficulty",)}):
        with expect_error("invalid_column_option", option=next(iter(options))):
            read_training_files(format_csv(scored, header=False), **options)


def test_kdd_labels_may_be_classes_and_unknown_labels_are_noted():
    class_labelled = [
        {**record, "label": KDD_ATTACK_CLASSES[record["label"][:-1]].upper()}
        for record in KDD_RECORDS
    ]
    assert read_training_files(format_csv(class_labelled))[0].attack_types is None

    table, decisions = read_training_files(
        format_csv([*KDD_RECORDS, {**KDD_RECORDS[0], "label": "smurff."}])
    )
    assert table.labels.names[-1] == "smurff"
    assert "'smurff'" in decisions.notes[0]


def read_training_path(path):
    return read_training_table([Source.from_path(path)])


def test_published_kdd_files_match_the_official_counts(public_data):
    table, _ = read_training_path(public_data / "kdd99/kddcup.data_10_percent.gz")
    evaluation_source = Source.from_path(public_data / "kdd99/corrected.gz")
    batches = read_batches(evaluation_source, table.schema, labelled=True)
    true_classes = np.concatenate([batch.labels.decode_names() for batch in batches])
    scoring = json.loads((public_data / "kdd99/scoring.json").read_text())

    assert np.bincount(table.labels.codes).tolist() == [97_278, 4_107, 391_458, 52, 1_126]
    assert [(true_classes == name).sum() for name in KDD_CLASSES] == list(
        map(sum, scoring["winner_confusion"])
    )
    assert scoring["attack_to_category"] == KDD_ATTACK_CLASSES
    assert scoring["cost_matrix"] == KDD_COST_MATRIX.tolist()


def test_nsl_kdd_text_and_arff_give_the_same_rows(public_data):
    text, _ = read_training_path(public_data / "nsl-kdd/KDDTest+.txt")
    path = public_data / "nsl-kdd/KDDTest+.arff"
    for arff in (
        read_training_path(path)[0],
        read_table(Source.from_path(path), text.schema, labelled=True),
    ):
        assert arff.labels.names == ("normal", "anomaly")
        assert np.array_equal(arff.labels.codes, text.labels.codes > 0)
        assert np.array_equal(arff.values, text.values)


def test_published_unsw_nb15_needs_no_options(public_data):
    table, decisions = read_training_path(public_data / "unsw-nb15/UNSW_NB15_training-set.zip")
    assert (table.values.shape, len(table.labels.names)) == ((82_332, 42), 10)
    assert (decisions.label_column, set(get_exclusion_reasons(decisions))) == (
        "attack_cat",
        {"id", "label"},
    )


def test_published_cic_ids2017_needs_no_options(public_data):
    raw = public_data / "cic-ids2017/Friday-DDos-raw-head.csv"
    table, _ = read_training_path(public_data / "cic-ids2017/cic_ids2017_multiclass.csv.gz")

    assert table.values.shape == (9_971, 77)
    assert read_table(Source.from_path(raw), table.schema).values.shape == (299, 77)
    assert set(get_exclusion_reasons(read_training_path(raw)[1])) == {
        *("Flow ID", "Source IP", "Destination IP", "Timestamp", "Fwd Header Length.1")
    }
