"""Truncated last lines and empty files, as in a directory that an exporter is writing to."""

import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.errors import InputError
from picket.training.data.sources import Source
from picket.training.loading.tables import read_table
from picket.training.pipeline.files import FileScorer, analyse_files
from picket.training.tabular.reader import DEFAULT_LIMITS, ReadLimits
from tests.training.tabular.documents import (
    decode_cells,
    expect_error,
    format_csv,
    generate_kdd_records,
    make_source,
    read_training_files,
)

CSV = b"proto,packets,bytes\ntcp,1,10\nudp,2,20\n"
ARFF = (
    b"@relation r\n@attribute proto string\n@attribute packets real\n@attribute bytes real\n@data\n"
)
NDJSON = b'{"proto":"tcp","packets":1,"bytes":10}\n{"proto":"udp","packets":2,"bytes":20}\n'
ROWS = [["tcp", 1, 10], ["udp", 2, 20]]
SCHEMA = read_training_files(CSV)[0].schema
TRUNCATION_NOTES = ("Skipped 1 malformed line.", "flows: the last line is truncated")


@pytest.mark.parametrize("limits", [DEFAULT_LIMITS, ReadLimits(len(ARFF), min_polars_characters=1)])
@pytest.mark.parametrize(
    "data",
    [
        *(CSV + line for line in (b"tc", b"tcp,3", b"tcp,3,", b'"tc')),
        ARFF + b"tcp,1,10\nudp,2,20\ntcp,3",
        NDJSON + b'{"proto":"tcp","pack',
    ],
)
def test_truncated_last_line_is_skipped_and_reported(data, limits):
    table = read_table(make_source(data), SCHEMA, limits=limits)
    assert (decode_cells(table), table.warnings) == (ROWS, TRUNCATION_NOTES)


@pytest.mark.parametrize("data", [CSV, NDJSON])
def test_complete_last_line_needs_no_newline(data):
    table = read_table(make_source(data.rstrip()), SCHEMA)
    assert (decode_cells(table), table.warnings) == (ROWS, ())


@pytest.mark.parametrize("line", [b"tcp,3\n", b"tcp,3\ntcp,4,40", b"tcp,3,30,7", b"tcp,many,30"])
def test_other_malformed_rows_are_errors(line):
    with pytest.raises(InputError) as raised:
        read_table(make_source(CSV + line), SCHEMA)
    assert raised.value.details["line_number"] == 4


def test_training_reports_empty_files_and_truncated_lines():
    table, decisions = read_training_files(b"", CSV + b"tcp,3", b"\n")
    assert decode_cells(table) == ROWS
    assert decisions.notes[:3] == ("Skipped 2 files: empty (2).", *TRUNCATION_NOTES)


def test_input_with_only_empty_files_is_an_error(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).touch()
    with expect_error("no_records"):
        read_table(Source.from_path(tmp_path), SCHEMA)


def test_analysis_and_classification_count_skipped_input(tmp_path):
    data = format_csv(generate_kdd_records(200))
    model = train_connection_model(read_training_files(data)[0], TrainingOptions())
    (tmp_path / "a.csv").touch()
    (tmp_path / "b.csv").write_bytes(data + b"0,tcp,ht")
    scorer = FileScorer(model)
    assert sum(len(batch.table) for batch in scorer.score_files([tmp_path])) == 200
    analysis = analyse_files([tmp_path], model=model)
    assert (analysis.connection_count, analysis.skipped_line_count) == (200, 1)
    assert analysis.report.skipped_files == {"empty": 1}
    assert scorer.skipped.to_report().format_notes() == analysis.report.format_notes()
