"""Training and classification from the command line, locally and against a server."""

import csv
import io
import json

import numpy as np
import pytest

from picket.app.cli.backend import Backend, RemoteModel
from picket.training.datasets.kdd_records import generate_connections, generate_kdd_file
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from tests.processes import run_server


def parse_labels(jsonl):
    return [json.loads(line)["label"] for line in jsonl.splitlines()]


@pytest.fixture
def records_path(tmp_path):
    path = tmp_path / "records.csv"
    path.write_bytes(generate_kdd_file(600))
    return path


def test_only_the_first_version_is_promoted_automatically(cli, records_path):
    first = json.loads(cli("train", "connections", records_path, "--json").stdout)
    second_output = cli("train", "connections", records_path).stdout
    third = json.loads(cli("train", "connections", records_path, "--promote", "--json").stdout)

    assert (first["version"], first["live"]) == (1, True)
    assert "picket models promote default 2" in second_output
    assert (third["version"], third["live"]) == (3, True)
    stored_first = json.loads(cli("models", "show", "default", 1, "--json").stdout)
    assert stored_first["sha256"] == third["sha256"]


def test_dropped_features_are_not_required_in_requests(cli, records_path, api):
    cli("train", "connections", records_path, "--drop", "10-22")
    cells = records_path.read_text().splitlines()[0].split(",")
    body = ",".join(cells[:9] + cells[22:41])

    assert api.post("/classify", content=body, headers={"Content-Type": "text/csv"}).is_success
    assert "--force" in cli("train", "connections", records_path, "--promote", code=1).stderr


def test_malformed_file_stores_no_model(cli, get_cli_error, records_path):
    records_path.write_text(records_path.read_text() + "0,tcp,http\n")

    error = get_cli_error("train", "connections", records_path)

    assert (error.code, error.details["line_number"]) == ("wrong_field_count", 601)
    assert json.loads(cli("models", "list", "--json").stdout) == {"models": []}


def test_every_format_gives_the_same_verdicts_in_input_order(live_model, cli, tmp_path):
    table = generate_connections(500, seed=9)
    path = tmp_path / "test.csv"
    path.write_bytes(generate_kdd_file(500, seed=9))

    labels = parse_labels(cli("classify", path, "--format", "jsonl").stdout)
    csv_output = cli("classify", path, "--format=csv", "--explain").stdout
    table_output = cli("classify", path).stdout

    rows = list(csv.DictReader(io.StringIO(csv_output)))
    assert np.mean(labels == table.labels.decode_names()) > 0.9
    assert [(row["record"], row["label"]) for row in rows] == [
        (str(number), label) for number, label in enumerate(labels, 1)
    ]
    assert all("=" in row["reasons"] for row in rows if row["attack"] == "true")
    assert f"normal {labels.count('normal')} " in " ".join(table_output.split())


def test_missing_model_error_names_the_training_command(cli, records_path):
    assert "picket train connections" in cli("classify", records_path, code=1).stderr


def test_sensor_log_output_includes_alerts(cli, tmp_path):
    baseline_path, scan_path = tmp_path / "baseline.log", tmp_path / "scan.log"
    baseline_path.write_bytes(generate_zeek_log(3000))
    scan_path.write_bytes(generate_zeek_log(1000, 1, [AttackSpec("scan", connection_count=500)]))
    cli("train", "connections", baseline_path)

    assert cli("classify", scan_path).stdout.count("port_scan") == 1
    result = cli("classify", scan_path, "--format", "jsonl")
    assert len(parse_labels(result.stdout)) == 1500
    assert "port_scan" in result.stderr


def test_server_and_local_runs_give_equal_verdicts(
    cli, get_cli_error, records_path, create_api_key
):
    cli("train", "connections", records_path, "--model", "local")
    classify_arguments = ("classify", records_path, "--json", "--explain")
    with run_server("serve") as server:
        server_options = ("--url", server.url, "--key", create_api_key())
        training_result = cli("train", "connections", records_path, "--json", *server_options)
        remote_output = cli(*classify_arguments, *server_options).stdout
        key_error = get_cli_error("models", "list", "--url", server.url, "--key=x")

    assert json.loads(training_result.stdout)["live"]
    assert remote_output == cli(*classify_arguments, "--model", "local").stdout
    assert (key_error.status, key_error.code) == (401, "invalid_key")
    assert get_cli_error("models", "list", *server_options).code == "unavailable"


def test_prefetched_reasons_need_no_second_request(live_model):
    table = generate_connections(50, seed=9)
    with Backend().open_client() as client:
        model = RemoteModel(client, "default", None, prefetch_reasons=False)
        expected = model.explain_verdicts(table, model.score_table(table))
        model = RemoteModel(client, "default", None, prefetch_reasons=True)
        verdicts = model.score_table(table)

    # The client is closed, so a request would raise.
    assert model.explain_verdicts(table, verdicts) == expected


def test_control_characters_markup_and_formulas_are_escaped(cli, tmp_path):
    label = "=1+1\x1b[2J[bold]"
    lines = [
        f"{index % 7},{index % 2 * 900 + index % 13},{label if index % 2 else 'normal'}"
        for index in range(300)
    ]
    path = tmp_path / "flows.csv"
    path.write_text("\n".join(["a,b,label", *lines]))

    training_result = cli("train", "connections", path)
    table_result = cli("classify", path)
    csv_result = cli("classify", path, "--format", "csv")

    for result in (training_result, table_result, csv_result):
        assert "\x1b" not in result.stdout + result.stderr
    assert "[bold]" in table_result.stdout
    assert ",'=1+1" in csv_result.stdout
