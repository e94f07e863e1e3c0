import csv
import json
from dataclasses import replace

import pytest

from picket.app.registry.models import store_model
from picket.app.schemas.rankings import describe_ranking, format_ranking_csv
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.ranker import rank_features
from tests.synthetic_tables import build_table, generate_ranking_table


def write_csv(path, table):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*table.schema.names, "label"])
        for row, label in enumerate(table.labels.decode_names()):
            writer.writerow(
                [*(table.get_value(row, index) for index in range(table.values.shape[1])), label]
            )
    return path


@pytest.mark.parametrize("method", ["performance", "svdf"])
def test_ranking_lists_every_feature_in_rank_order(live_model, api, method):
    body = api.get("/rankings", params={"method": method}).json()
    assert (body["model"], body["version"], body["method"]) == ("default", 1, method)
    dos = body["classes"]["dos"]
    assert [entry["rank"] for entry in dos] == list(range(1, 42))
    assert next(entry["number"] for entry in dos if entry["feature"] == "count") == 23
    assert all(entry["description"] for entry in dos)
    assert (dos[0]["evidence"] is None) == (method == "svdf") == (dos[0]["weight"] is not None)
    assert 0 < body["agreement"]["dos"]["overlap"] <= 1
    assert body["feature_set"]["name"] == live_model.feature_choice.name


def test_filters_apply_to_json_and_csv(live_model, api):
    filters = {"class": "DoS", "level": "important"}
    classes = api.get("/rankings", params=filters).json()["classes"]
    text = api.get("/rankings", params=filters | {"format": "csv"}).text
    assert api.get("/rankings", params=filters, headers={"Accept": "text/csv"}).text == text
    assert list(classes) == ["dos"]
    assert [(row["feature"], row["level"]) for row in csv.DictReader(text.splitlines())] == [
        (entry["feature"], "important") for entry in classes["dos"]
    ]


def test_invalid_ranking_requests_return_error_codes(live_model, database, api, create_api_key):
    baseline = train_connection_model(
        replace(generate_ranking_table(200), labels=None), TrainingOptions()
    )
    with database.begin_write() as session:
        store_model(session, "baseline", baseline, actor="test")
    assert api.get("/rankings?model=baseline").json()["code"] == "no_rankings"
    problem = api.get("/rankings?class=worm").json()
    assert problem["code"] == "class_not_ranked"
    assert problem["details"]["ranked_classes"][:3] == ["normal", "probe", "dos"]
    assert api.get("/rankings?method=magic").status_code == 422
    assert api.get("/rankings?methd=svdf").json()["details"] == {"fields": ["query.methd"]}
    score_headers = {"Authorization": f"Bearer {create_api_key('score')}"}
    assert api.get("/rankings", headers=score_headers).status_code == 403


def test_csv_escapes_spreadsheet_formulas():
    table = build_table({"=1+1": list(map(float, range(40)))}, ["normal"] * 20 + ["@attack"] * 20)
    ranking = describe_ranking(rank_features(table, RankingOptions()), table.schema, "svdf")
    assert "'@attack,1,'=1+1," in format_ranking_csv(ranking)


def test_rank_command_shows_a_stored_model(live_model, cli):
    top_feature = live_model.rankings[0].classes["probe"][0].feature
    output = cli("rank", "--class", "probe").stdout
    assert top_feature in output
    assert "agree" in output.lower()
    assert json.loads(cli("rank", "--json").stdout)["classes"]["probe"][0]["feature"] == top_feature
    assert len(cli("rank", "--method", "svdf", "--format", "csv").stdout.splitlines()) == 1 + 5 * 41
    assert "file" in cli("rank", "--rules", "paper", code=1).stderr


def test_rank_command_ranks_a_file_and_compares_classifiers(cli, tmp_path):
    path = write_csv(
        tmp_path / "flows.csv", generate_ranking_table(300).select_features(["level", "noise_1"])
    )
    ranked = json.loads(cli("rank", path, "--json").stdout)
    assert ranked["classes"]["attack"][0]["feature"] == "level"
    lines = cli("rank", path, "--compare", "--class", "attack").stdout.splitlines()
    assert [line.split()[:2] for line in lines[2:4]] == [["attack", "svm"], ["attack", "network"]]


def test_invalid_ranking_input_fails_and_stores_no_model(cli, tmp_path):
    path = write_csv(tmp_path / "flows.csv", generate_ranking_table(18))
    rules = tmp_path / "rules.toml"
    rules.write_text('rules = [{ accuracy = "down", level = "vital" }]')
    assert "not ranked" in cli("rank", path, code=1).stderr
    assert "rules[0].level" in cli("train", "connections", path, "--rules", rules, code=1).stderr
    assert "papr" in cli("rank", path, "--rules", "papr", code=1).stderr
    assert "default" in cli("rank", code=1).stderr
    assert "--version" in cli("rank", path, "--version", 2, code=1).stderr
