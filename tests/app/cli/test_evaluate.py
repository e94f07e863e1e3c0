import gzip
import json

import pytest

from picket.training.datasets.kdd_records import generate_connections


def generate_kdd_text(row_count, seed, *, labelled=True, attack_types=None):
    """Return synthetic KDD records as CSV, restricted to `attack_types` if given."""
    table = generate_connections(row_count, seed=seed)
    lines = []
    for row_index, name in enumerate(table.attack_types.decode_names()):
        if attack_types is None or name in attack_types:
            cells = [str(table.get_value(row_index, index)) for index in range(41)]
            lines.append(",".join([*cells, f"{name}."] if labelled else cells) + "\n")
    return "".join(lines)


@pytest.fixture
def labelled_path(tmp_path):
    """400 labelled records, with one attack type that is absent from the training data."""
    path = tmp_path / "test.csv"
    path.write_text(generate_kdd_text(400, seed=7).replace("smurf.", "udpstorm."))
    return path


def test_text_output_has_the_same_metrics_as_json(live_model, cli, labelled_path):
    output = cli("evaluate", labelled_path).stdout
    metrics = json.loads(cli("evaluate", labelled_path, "--json").stdout)

    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert lines[0].startswith("400 rows")
    assert set(lines) >= {
        f"Detection rate {metrics['detection_rate']:.2%}",
        f"False-alarm rate {metrics['false_alarm_rate']:.2%}",
        f"KDD Cup cost {metrics['cost']:.4f}",
        f"Rows that were also training rows {metrics['training_overlap']:.2%}",
    }
    normal = metrics["classes"][0]
    normal_line = next(line for line in lines if line.startswith("normal "))
    assert normal_line.endswith(f"{normal['precision']:.2%} {normal['recall']:.2%}")
    assert any(line.startswith("udpstorm unseen") for line in lines)


def test_options_may_precede_the_files(live_model, cli, labelled_path):
    result = cli("evaluate", "--json", "--detector", "som", labelled_path, labelled_path)

    metrics = json.loads(result.stdout)
    assert (metrics["detector"], metrics["rows"]) == ("som", 800)
    assert metrics["accuracy"] > 0.95


def test_unlabelled_file_is_rejected(live_model, get_cli_error, tmp_path):
    path = tmp_path / "unlabelled.csv"
    path.write_text(generate_kdd_text(20, seed=7, labelled=False))

    assert get_cli_error("evaluate", path).code == "missing_label_column"


def test_baseline_prints_clusters_and_is_evaluated_with_two_classes(cli, tmp_path, labelled_path):
    path = tmp_path / "baseline.csv"
    path.write_text(generate_kdd_text(2000, seed=1, labelled=False, attack_types=["normal"]))

    training_output = cli("train", "connections", path, "--exclude-cluster", 12).stdout
    metrics = json.loads(cli("evaluate", labelled_path, "--json").stdout)

    assert "service=http" in training_output
    assert "excluded" in training_output
    assert metrics["predicted_classes"] == ["normal", "anomaly"]
    assert metrics["unseen_detection_rate"] == metrics["detection_rate"] > 0.8


def test_unseen_attacks_prints_a_row_for_each_type(cli, tmp_path):
    path = tmp_path / "two_types.csv"
    path.write_text(generate_kdd_text(600, seed=1, attack_types=["normal", "smurf", "neptune"]))

    lines = cli("evaluate", "unseen-attacks", path).stdout.splitlines()

    assert [line.split()[0] for line in lines[2:]] == ["neptune", "smurf", "Mean", "False"]


def test_unseen_attacks_accepts_column_options(get_cli_error, labelled_path):
    error = get_cli_error("evaluate", "unseen-attacks", labelled_path, "--drop", "nonexistent")

    assert error.code == "unknown_column"
    assert "nonexistent" in error.details.values()


@pytest.mark.parametrize("command", ["paper-svm", "paper-som", "paper-masquerade"])
def test_missing_dataset_error_names_the_fetch_command(cli, tmp_path, command):
    assert "picket datasets fetch" in cli("evaluate", command, "--data", tmp_path, code=1).stderr


def test_paper_som_compares_three_methods(cli, tmp_path):
    (tmp_path / "kdd99").mkdir()
    for seed, name in enumerate(("kddcup.data_10_percent.gz", "corrected.gz")):
        content = gzip.compress(generate_kdd_text(1500, seed).encode())
        (tmp_path / "kdd99" / name).write_bytes(content)
    arguments = ("evaluate", "paper-som", "--data", tmp_path, "--map-size", 8)

    methods = json.loads(cli(*arguments, "--json").stdout)["methods"]

    assert list(methods) == ["standard", "dss", "random"]
    assert methods["dss"]["presentations"] == methods["random"]["presentations"]
    for result in methods.values():
        assert result["detection_rate"] > 0.9
        assert sum(result["selected"].values()) == pytest.approx(1)
    assert "Selected r2l" in cli(*arguments).stdout
