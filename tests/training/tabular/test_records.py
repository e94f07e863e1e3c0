import json
import random
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import jsonschema_rs
import numpy as np
import pytest

from picket.training.core.errors import InputError, LimitError
from picket.training.data.schema import Feature, Schema
from picket.training.tabular.records import MAX_RECORDS, RecordDecoder, build_record_json_schema
from tests.training.tabular.documents import (
    decode_cells,
    expect_error,
    format_csv,
    format_ndjson,
    generate_kdd_records,
    read_training_files,
    remove_fields,
)

LABELLED_RECORDS = generate_kdd_records(700)
RECORDS = remove_fields(LABELLED_RECORDS, "label")
TABLE = read_training_files(format_csv(LABELLED_RECORDS))[0]
FLOW_SCHEMA = Schema(
    "table",
    (
        Feature("Flow Bytes/s", "number", 2, optional=True),
        Feature("fraction", "number", 3, minimum=0, maximum=1),
        Feature("delay", "number", 4, minimum=0, optional=True),
        Feature("proto", "category", 5, categories=("tcp", "udp")),
        Feature("port", "category", 6, optional=True, categories=("", "80")),
        Feature("size", "number", 7),
    ),
    columns=("id", "Flow Bytes/s", "fraction", "delay", "proto", "port", "size", "label"),
    label_column="label",
)


@pytest.fixture
def decoder():
    return RecordDecoder(TABLE.schema)


def format_json(value, **options):
    return json.dumps(value, **options).encode()


def iter_decode_calls(decoder, records):
    arrays = [list(record.values()) for record in records]
    yield lambda: decoder.decode_json(format_json({"records": records}))
    yield lambda: decoder.decode_json(format_json(records, indent=1, sort_keys=True))
    yield lambda: decoder.decode_json(format_json({"records": arrays}))
    yield lambda: decoder.decode_json(format_json([records[0], *arrays[1:]]))
    yield lambda: decoder.decode_ndjson(format_ndjson(records))
    yield lambda: decoder.decode_ndjson(format_ndjson(arrays))
    yield lambda: decoder.decode_csv(format_csv(records))
    yield lambda: decoder.decode_csv(format_csv(records, header=False))
    yield lambda: decoder.decode_rows(records)
    yield lambda: decoder.decode_columns(
        {name: [record[name] for record in records] for name in records[0]}
    )


@pytest.mark.parametrize("row_count", [1, 2, 700])
def test_every_body_format_gives_the_rows_of_the_training_table(decoder, row_count):
    for decode in iter_decode_calls(decoder, RECORDS[:row_count]):
        table = decode()
        assert np.array_equal(table.values, TABLE.values[:row_count])
        assert table.values.flags.c_contiguous
        assert table.warnings == ()


def test_single_record_and_empty_list_are_decoded(decoder):
    for record in (RECORDS[0], list(RECORDS[0].values())):
        assert np.array_equal(decoder.decode_json(format_json(record)).values, TABLE.values[:1])
    assert decoder.decode_json(b'{"records": []}').values.shape == (0, 41)


def test_schema_with_dropped_features_accepts_full_and_reduced_rows():
    table = read_training_files(format_csv(LABELLED_RECORDS), drop=("10-22",))[0]
    decoder = RecordDecoder(table.schema)
    reduced = [{name: record[name] for name in table.schema.names} for record in RECORDS[:3]]
    for decode in (*iter_decode_calls(decoder, RECORDS[:3]), *iter_decode_calls(decoder, reduced)):
        assert (decode_cells(decode()), decode().warnings) == (decode_cells(table)[:3], ())


def test_missing_and_infinite_values_are_equal_in_every_format():
    names = FLOW_SCHEMA.names
    rows = [[None, 0, "Infinity", "tcp", 80, 1], ["-Infinity", 1, "NaN", "UDP", None, -2.5]]
    expected = [[None, 0, np.inf, "tcp", "80", 1], [-np.inf, 1, None, "udp", "", -2.5]]
    for decode in iter_decode_calls(
        RecordDecoder(FLOW_SCHEMA), [dict(zip(names, row, strict=True)) for row in rows]
    ):
        assert decode_cells(decode()) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (None, "a number"),
        (float("nan"), "a number"),
        (float("inf"), "a finite number"),
        (10**400, "a finite number"),
        ("lots", "a number"),
        ([1], "a number"),
        (-1, "at least 0"),
    ],
    ids=range(7),
)
def test_invalid_number_reports_its_record_and_column(decoder, cell, expected):
    records = [*RECORDS[:599], {**RECORDS[0], "count": cell}]
    for decode in iter_decode_calls(decoder, records):
        with expect_error("invalid_value", column="count", expected=expected) as caught:
            decode()
        details = caught.value.details
        assert details.get("record_number") == 600 or details["line_number"] in (600, 601)


@pytest.mark.parametrize(
    ("body", "code", "details"),
    [
        (
            format_json(RECORDS[0]).replace(b'"hot": 0.0', b'"hot": 1e999'),
            "invalid_value",
            {"record_number": 1, "column": "hot", "expected": "a finite number"},
        ),
        (
            format_json([RECORDS[0], *remove_fields(RECORDS[:1], "hot")]),
            "missing_features",
            {"record_number": 2, "features": ["hot"]},
        ),
        (
            format_json([list(RECORDS[0].values())[:40]]),
            "wrong_field_count",
            {"record_number": 1, "value": 40, "expected": [41]},
        ),
        (
            format_json({**RECORDS[0], "flag": " "}),
            "invalid_value",
            {"column": "flag", "value": "empty"},
        ),
        (format_json({**RECORDS[0], "flag": 3}), "invalid_value", {"column": "flag", "value": "3"}),
        (format_json({"records": [RECORDS[0], 5]}), "invalid_record", {"record_number": 2}),
        (format_json({"records": 5}), "invalid_record", {}),
        (format_json({"records": RECORDS[:1]})[:-1], "invalid_json", {"line_number": 1}),
        (format_json(RECORDS[0]) + b"," + format_json(RECORDS[0]), "invalid_json", {}),
        (format_json(RECORDS)[:-1] + b",]", "invalid_json", {}),
        (b" ", "no_records", {}),
    ],
    ids=range(11),
)
def test_invalid_body_reports_its_cause(decoder, body, code, details):
    decoder.decode_json(format_json(RECORDS[0]))
    with expect_error(code, **details):
        decoder.decode_json(body)


def test_names_are_case_insensitive_and_unseen_values_and_extra_fields_warn(decoder):
    record = {name.upper(): cell for name, cell in RECORDS[0].items()}
    record |= {"PROTOCOL_TYPE": " TCP", "SERVICE": "quic", "site": "hq"}
    for table in (
        decoder.decode_json(format_json(record)),
        decoder.decode_csv(format_csv([record])),
    ):
        assert decode_cells(table)[0][1:3] == ["tcp", "quic"]
        assert table.warnings == (
            "Ignored extra fields: 'site'.",
            "Training never saw service 'quic'; scored as an unknown value.",
        )
    assert decoder.decode_json(format_json(RECORDS[0])).warnings == ()


def test_warnings_are_bounded_and_escaped(decoder):
    records = [
        {**record, "service": f"\x1b{index}" + "s" * 150, f"{index}" + "x" * 5000: {"a": "},"}}
        for index, record in enumerate(RECORDS[:200])
    ]
    table = decoder.decode_json(format_json(records))
    assert len(table.unseen_categories["service"]) == 200
    assert len(table.warnings) == 2
    assert all(len(warning) < 500 and warning.isprintable() for warning in table.warnings)


def test_slice_boundary_inside_a_string_does_not_split_a_record(decoder):
    records = [{"note": "}, " * 300, **record} for record in RECORDS]
    assert np.array_equal(decoder.decode_json(format_json(records)).values, TABLE.values)


def test_record_limit_is_enforced_in_bounded_memory():
    decoder = RecordDecoder(Schema("table", (Feature("a", "number", 1),)))
    assert len(decoder.decode_csv(b"1\n" * MAX_RECORDS)) == MAX_RECORDS
    with expect_error("too_many_records", LimitError, limit=100_000):
        decoder.decode_csv(b"1\n" * (MAX_RECORDS + 1))
    for decode, body in [
        (decoder.decode_json, b"[" + b"[1]," * 10_000_000 + b"[1]]"),
        (decoder.decode_ndjson, b"[1]\n" * 10_000_000),
        (decoder.decode_csv, b"1\n" + b"\n" * 40_000_000),
    ]:
        tracemalloc.start()
        try:
            with expect_error("too_many_records", LimitError, limit=100_000):
                decode(body)
            assert tracemalloc.get_traced_memory()[1] < len(body)
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("depth", [40, 100_000])
def test_deep_nesting_is_rejected(decoder, depth):
    nested = b"[" * depth + b"]" * depth
    for body in (nested, format_json(RECORDS[0])[:-1] + b', "extra": ' + nested + b"}"):
        for decode in (decoder.decode_json, decoder.decode_ndjson):
            with expect_error("nesting_too_deep", LimitError):
                decode(body)


def test_raw_log_rows_are_rejected_for_missing_window_features():
    features = (
        *FLOW_SCHEMA.features[:1],
        Feature("count", "number", 2, optional=True, windowed=True),
    )
    decoder = RecordDecoder(Schema("zeek", features))
    row = {"ts": 1.5, "uid": "C1", "id.orig_h": "10.0.0.1", "Flow Bytes/s": 3}
    for decode, body in [
        (decoder.decode_json, format_json(row)),
        (decoder.decode_ndjson, format_json(row)),
        (decoder.decode_csv, format_csv([row])),
        (decoder.decode_csv, format_csv([row], header=False, delimiter="\t")),
    ]:
        with expect_error("missing_window_features", features=["count"]):
            decode(body)


EDGE_CASE_CELLS = [
    *(None, True, 0, 1, 1.5, -1, -0.0, 1e300, 2**70, [], {"a": 1}),
    *("", " ", "12", "tcp", "é", "NaN", "nan", "Infinity", "-Infinity", "x" * 200, "İ" * 200),
    "x" * 201,
]
OPTIONAL_SCHEMA = replace(FLOW_SCHEMA, features=FLOW_SCHEMA.features[:1])


@pytest.mark.parametrize(
    ("schema", "valid_record"),
    [
        (TABLE.schema, RECORDS[0]),
        (FLOW_SCHEMA, dict(zip(FLOW_SCHEMA.columns, [7, 1, 0.5, 2, "tcp", "80", 3], strict=False))),
        (OPTIONAL_SCHEMA, {"Flow Bytes/s": 1}),
    ],
)
def test_decoder_accepts_exactly_the_records_that_match_its_json_schema(schema, valid_record):
    rng, decoder = random.Random(0), RecordDecoder(schema)
    validator = jsonschema_rs.Draft202012Validator(build_record_json_schema(schema))
    accepted_count = 0
    for _ in range(2000):
        record = dict(valid_record)
        for _ in range(rng.randint(0, 2)):
            record[rng.choice([*list(valid_record)[:8], "extra"])] = rng.choice(EDGE_CASE_CELLS)
        if rng.random() < 0.2:
            del record[rng.choice(list(record))]
        payload = list(record.values()) if rng.random() < 0.3 else record
        try:
            table = decoder.decode_json(format_json({"records": [payload]}))
        except InputError:
            assert not validator.is_valid(payload), payload
        else:
            expected = decoder.decode_rows([payload])
            assert validator.is_valid(payload), payload
            assert (decode_cells(table), table.warnings) == (
                decode_cells(expected),
                expected.warnings,
            )
            accepted_count += 1
    assert 400 < accepted_count < 1800


def test_importing_the_decoder_loads_neither_polars_nor_sklearn():
    program = (
        "import sys, picket.training.tabular.records;"
        "print({'polars', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"
