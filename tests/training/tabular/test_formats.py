import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import polars as pl
import pytest

from picket.training.core.errors import LimitError, PicketError
from picket.training.data.sources import Source
from picket.training.datasets.zeek_log import generate_zeek_log
from picket.training.loading.tables import read_batches, read_table, read_training_table
from picket.training.tabular.reader import DEFAULT_LIMITS, ReadLimits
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

POLARS_LIMITS = ReadLimits(min_polars_characters=1)
CSV_MODULE_LIMITS = ReadLimits(min_polars_characters=1 << 30)
SMALL_CHUNKS = ReadLimits(chunk_size=4000)

RECORDS = generate_kdd_records(300)
HEADERLESS_CSV = format_csv(RECORDS, header=False)
CSV_WITH_HEADER = format_csv(RECORDS)
EXPECTED_ROWS = [list(record.values())[:41] for record in RECORDS]
SCHEMA = read_training_files(HEADERLESS_CSV)[0].schema


def build_zip(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def format_parquet(records):
    file = io.BytesIO()
    pl.DataFrame(records).write_parquet(file)
    return file.getvalue()


def format_arff(records):
    attributes = "".join(f"@attribute '{name}' real\n" for name in records[0])
    rows = format_csv(records, header=False, quotechar="'", quoting=csv.QUOTE_NONNUMERIC)
    return f"% synthetic\n@RELATION x\n{attributes}\n@DATA\n% rows\n".encode() + rows


def modify_record(record_number, **fields):
    records = list(RECORDS)
    records[record_number - 1] = records[record_number - 1] | fields
    return records


SEMICOLON_CSV = format_csv(RECORDS, delimiter=";")
DOCUMENTS = {
    "as published": HEADERLESS_CSV,
    "header": CSV_WITH_HEADER,
    "difficulty": HEADERLESS_CSV.replace(b".\n", b",21\n"),
    "upper case": CSV_WITH_HEADER.upper(),
    "columns reversed": format_csv([dict(reversed(record.items())) for record in RECORDS]),
    "pandas' index": format_csv([{"": index, **record} for index, record in enumerate(RECORDS)]),
    "pandas' numbers": ",".join(map(str, range(42))).encode() + b"\n" + HEADERLESS_CSV,
    "windows": b"\xef\xbb\xbf" + CSV_WITH_HEADER.replace(b"\n", b"\r\n"),
    "old mac": CSV_WITH_HEADER.replace(b"\n", b"\r"),
    "tabs": format_csv(RECORDS, delimiter="\t"),
    "decimal commas": SEMICOLON_CSV.replace(b".", b",").replace(b",\n", b"\n"),
    "quoted": format_csv(RECORDS, quoting=csv.QUOTE_ALL),
    "quoted and padded": format_csv(RECORDS, quoting=csv.QUOTE_NONNUMERIC).replace(b",", b", "),
    "title and blank rows": b"Flows,,\n\n"
    + CSV_WITH_HEADER.replace(b"\n", b"\n\n,,,\n", 3)
    + b"\n\n",
    "title, no header": b"Flows of May\n" + HEADERLESS_CSV.rstrip(),
    "concatenated": format_csv(RECORDS[:100]) + b"\xef\xbb\xbf" + format_csv(RECORDS[100:]),
    "gzip": gzip.compress(HEADERLESS_CSV),
    "bzip2": bz2.compress(HEADERLESS_CSV),
    "xz": lzma.compress(HEADERLESS_CSV),
    "zip": build_zip(a=format_csv(RECORDS[:100]), README=b"hello", b=format_ndjson(RECORDS[100:])),
    "arff": format_arff(RECORDS),
    "parquet": format_parquet(RECORDS),
    "ndjson": format_ndjson(RECORDS),
    "ndjson arrays": format_ndjson([list(record.values()) for record in RECORDS]),
    "json list": json.dumps(RECORDS, indent=1).encode(),
    "json envelope": json.dumps({"site": "x", "records": RECORDS}).encode(),
    "json of text": json.dumps(
        list(csv.DictReader(io.StringIO(CSV_WITH_HEADER.decode())))
    ).encode(),
}


@pytest.fixture(params=[POLARS_LIMITS, CSV_MODULE_LIMITS], ids=["polars", "csv"])
def limits(request):
    return request.param


@pytest.mark.parametrize("variant", DOCUMENTS)
def test_every_format_gives_the_same_rows_and_classes(variant, limits):
    table, decisions = read_training_files(DOCUMENTS[variant], limits=limits)
    scored = read_table(make_source(DOCUMENTS[variant]), SCHEMA, labelled=True, limits=limits)

    assert decisions.source == "kdd"
    assert table.schema.features == SCHEMA.features
    assert decode_cells(table) == decode_cells(scored) == EXPECTED_ROWS
    assert table.labels.names == ("normal", "probe", "dos", "u2r", "r2l")
    assert list(table.labels.decode_names()) == list(scored.labels.decode_names())
    assert [f"{name}." for name in table.attack_types.decode_names()] == [
        record["label"] for record in RECORDS
    ]


@pytest.mark.parametrize(
    ("cell", "expected", "value"),
    [
        ("", "a number", "empty"),
        ("NaN", "a number", "'NaN'"),
        ("1e999", "a finite number", "inf"),
        ("lots", "a number", "'lots'"),
        ("1_0", "a number", "'1_0'"),
        ("1,032", "a number", "'1,032'"),
        (-1, "at least 0", "-1"),
    ],
)
def test_invalid_csv_cell_reports_its_line_and_column(cell, expected, value, limits):
    with expect_error(
        "invalid_value",
        file="flows",
        line_number=251,
        column="count",
        expected=expected,
        value=value,
    ):
        read_table(make_source(format_csv(modify_record(250, count=cell))), SCHEMA, limits=limits)


@pytest.mark.parametrize(
    ("format_records", "location"),
    [
        (format_ndjson, {"line_number": 250}),
        (format_parquet, {"record_number": 250}),
        (format_arff, {"line_number": 297}),
    ],
)
def test_other_formats_report_the_location_of_an_invalid_cell(format_records, location):
    with expect_error("invalid_value", column="land", expected="at most 1", value="2", **location):
        read_training_files(format_records(modify_record(250, land=2.0)))


@pytest.mark.parametrize("line_number", [1, 2, 300])
def test_row_with_the_wrong_field_count_is_rejected(line_number, limits):
    for edit_row, field_count in [
        (lambda row: row.rsplit(b",", 2)[0], 40),
        (lambda row: b"0,tcp", 2),
        (lambda row: row + b",1,2", 44),
    ]:
        lines = HEADERLESS_CSV.splitlines()
        lines[line_number - 1] = edit_row(lines[line_number - 1])
        with expect_error(
            "wrong_field_count", line_number=line_number, expected=[42], value=field_count
        ):
            read_table(make_source(b"\n".join(lines) + b"\n"), SCHEMA, limits=limits)


def test_unclosed_quote_in_an_unused_column_is_rejected(limits):
    data = format_csv(modify_record(250, label="QUOTE")).replace(b"QUOTE", b'"normal')
    with expect_error("invalid_csv", line_number=251):
        read_table(make_source(data), SCHEMA, limits=limits)


def test_decimal_point_among_decimal_commas_is_rejected(limits):
    with expect_error("ambiguous_number", line_number=3, column="bytes", value="'1.032'"):
        read_training_files(b"rate;bytes\n0,5;12\n0,25;1.032\n", limits=limits)


def test_quoted_newlines_and_line_numbers_are_preserved_across_chunks():
    annotated = [{**record, "note": "one\ntwo\nthree"} for record in RECORDS]
    batches = list(read_batches(make_source(format_csv(annotated)), SCHEMA, limits=SMALL_CHUNKS))

    assert len(batches) > 10
    assert [row for batch in batches for row in decode_cells(batch)] == EXPECTED_ROWS
    assert [warning for batch in batches for warning in batch.warnings] == [
        "Ignored extra fields: 'note'."
    ]
    with expect_error("invalid_value", line_number=251, column="count"):
        read_training_files(format_csv(modify_record(250, count="x")), limits=SMALL_CHUNKS)


def test_unseen_categories_and_labels_keep_their_names_across_batches():
    records = modify_record(3, service="QUIC")
    records[-1] = {**records[-1], "service": "mqtt", "label": "Zero-Day."}
    table = read_table(make_source(format_csv(records)), SCHEMA, labelled=True, limits=SMALL_CHUNKS)

    assert (table.get_value(2, 2), table.get_value(299, 2)) == ("quic", "mqtt")
    assert table.labels.decode_names()[-1] == "zero-day"
    assert "'quic', 'mqtt'" in table.warnings[0]


def test_missing_features_are_listed():
    for data in (
        format_csv(remove_fields(RECORDS, "hot", "count")),
        format_ndjson(remove_fields(RECORDS, "hot", "count")),
    ):
        with expect_error("missing_features", file="flows", features=["hot", "count"]):
            read_table(make_source(data), SCHEMA)
    flow_schema = read_training_files(b"packets,duration\n1,2\n")[0].schema
    with expect_error("missing_features", file="flows", features=["packets"]):
        read_table(make_source(HEADERLESS_CSV), flow_schema)


def test_memory_use_is_independent_of_file_size():
    peaks, limits = [], ReadLimits(chunk_size=100_000)
    for copy_count in (10, 10, 100):
        file = make_source(gzip.compress(HEADERLESS_CSV * copy_count, 1))
        tracemalloc.start()
        row_count = sum(
            len(batch) for batch in read_batches(file, SCHEMA, labelled=True, limits=limits)
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert row_count == 30_000
    assert peaks[2] < 1.5 * peaks[1]


def test_sensor_log_is_detected_and_cannot_be_mixed_with_tables():
    log = gzip.compress(generate_zeek_log(200, labelled=True))
    table, decisions = read_training_files(log)

    assert decisions.source == "zeek"
    assert np.array_equal(
        read_table(make_source(log), table.schema).values, table.values, equal_nan=True
    )
    with expect_error("mixed_sources"):
        read_training_files(log, HEADERLESS_CSV)
    for data, schema, code in [
        (log, SCHEMA, "missing_features"),
        (HEADERLESS_CSV, table.schema, "missing_window_features"),
    ]:
        with expect_error(code):
            read_table(make_source(data), schema)


def test_labelled_read_requires_a_label_column():
    with expect_error("missing_label_column", column="label"):
        read_table(
            make_source(format_csv(remove_fields(RECORDS, "label"), header=False)),
            SCHEMA,
            labelled=True,
        )


def test_table_above_the_memory_limit_is_memory_mapped():
    table, _ = read_training_files(
        HEADERLESS_CSV, CSV_WITH_HEADER, HEADERLESS_CSV, limits=ReadLimits(max_memory_bytes=1000)
    )

    assert isinstance(table.values.base, np.memmap)
    assert decode_cells(table) == EXPECTED_ROWS * 3


def test_standard_input_accepts_compressed_pipes():
    program = (
        "from picket.training.data.sources import Source;"
        "from picket.training.loading.tables import read_training_table;"
        "print(len(read_training_table([Source.from_path('-')])[0]))"
    )
    for variant in ("gzip", "zip"):
        process = subprocess.run(
            [sys.executable, "-c", program], input=DOCUMENTS[variant], capture_output=True
        )
        assert process.stdout == b"300\n", process.stderr


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "no_records"),
        (gzip.compress(HEADERLESS_CSV)[:-30], "unreadable_source"),
        (DOCUMENTS["zip"][:-30], "unreadable_source"),
        (DOCUMENTS["parquet"][:-30], "invalid_parquet"),
        (build_zip(**{"[Content_Types].xml": b""}), "office_document"),
        (CSV_WITH_HEADER.decode().encode("utf-16"), "unsupported_format"),
        (b"// exported\n" + DOCUMENTS["ndjson"], "invalid_json"),
        (DOCUMENTS["json list"][:-5], "invalid_json"),
    ],
    ids=range(8),
)
def test_unreadable_file_reports_its_cause(data, code):
    with expect_error(code):
        read_training_files(data)


def test_missing_file_is_named_in_the_error(tmp_path):
    with expect_error("unreadable_source") as caught:
        read_training_table([Source.from_path(tmp_path / "missing.csv")])
    assert "missing.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("prefix", "code"),
    [(b"", "line_too_long"), (b'{"a": "', "record_too_long"), (b'[{"a": [', "record_too_long")],
)
def test_infinite_line_is_rejected_after_bounded_input(prefix, code):
    class InfiniteStream(io.RawIOBase):
        byte_count = 0

        def readinto(self, buffer):
            buffer[:] = ((b"" if self.byte_count else prefix) + b"1," * len(buffer))[: len(buffer)]
            self.byte_count += len(buffer)
            return len(buffer)

    stream = InfiniteStream()
    with expect_error(code, LimitError):
        read_training_table([Source("infinite", lambda: stream)])
    assert stream.byte_count < 8 << 20


def mutate_bytes(data, rng):
    data = bytearray(data)
    tokens = [b'"', b",", b"\n", b" ", b"-", b".", b"e9", b"nan", b"[", b"}", b"\xff", b"", b"'"]
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(data))
        data[index : index + rng.choice([0, 1, 1, 4])] = rng.choice(tokens)
    return bytes(data)


def read_rows_or_error(data, schema=None, limits=DEFAULT_LIMITS):
    try:
        table = (
            read_table(make_source(data), schema, limits=limits)
            if schema
            else read_training_files(data)[0]
        )
    except PicketError as error:
        return "error", error.code, error.details
    return "rows", repr(decode_cells(table))


def test_polars_and_the_csv_module_agree_on_corrupt_files():
    rng = random.Random(0)
    sparse = b"a,b,c,d\n1,tcp,,x\n,udp,2.5,\n3,,inf,y\n4,tcp,5,x\n"
    for data, schema in [
        (format_csv(RECORDS[:3]), SCHEMA),
        (sparse, read_training_files(sparse)[0].schema),
    ] * 300:
        corrupt = mutate_bytes(data, rng)
        expected = read_rows_or_error(corrupt, schema, CSV_MODULE_LIMITS)
        assert read_rows_or_error(corrupt, schema, POLARS_LIMITS) == expected, corrupt


def test_corrupt_files_give_a_table_or_a_picket_error():
    rng, records = random.Random(0), RECORDS[:2]
    files = [
        format_csv(records),
        format_arff(records),
        format_ndjson(records),
        json.dumps(records).encode(),
        b"a;b\n1,5;x\n",
    ]
    outcomes = {read_rows_or_error(mutate_bytes(data, rng))[0] for data in files * 100}
    assert outcomes == {"rows", "error"}
