import json
from itertools import product

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from picket.training.core.errors import InputError
from picket.training.datasets.command_histories import generate_histories
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.options import METHODS
from picket.training.masquerade.scorer import ProfileScorer
from picket.training.papers.masquerade import (
    INDIVIDUAL_SETTING,
    ONLINE_NO_CARRY_OVER_SETTING,
    ONLINE_SETTING,
    SUMMARY_FILENAME,
    DetectionMetrics,
    ScoredBlocks,
    measure_short_history_false_alarms,
    read_schonlau_dataset,
    run_experiments,
    split_into_blocks,
    summarise_run,
)


@pytest.fixture
def data_directory(tmp_path):
    """Three users with ten test blocks each. The last two blocks of User1 are masquerades."""
    *histories, _, intruder = generate_histories(command_count=6000).values()
    histories[0][-200:] = intruder[:200]
    directory = tmp_path / "schonlau"
    directory.mkdir()
    for number, commands in enumerate(histories, 1):
        (directory / f"User{number}").write_text("\n".join(commands))
    (directory / SUMMARY_FILENAME).write_text("0 0 0\n" * 8 + "1 0 0\n" * 2)
    return directory


def test_roc_areas_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.random(3000) < 0.2
    scores = (rng.normal(size=3000) + 2 * labels).round(1)
    metrics = DetectionMetrics.from_blocks(ScoredBlocks(scores, scores > 1, labels))
    assert metrics.roc_area == pytest.approx(roc_auc_score(labels, scores))
    for limit, area in ((0.05, metrics.roc_5), (0.01, metrics.roc_1)):
        # scikit-learn rescales a partial area so that a random classifier scores 0.5.
        rescaled = (1 + (area - limit / 2) / (1 - limit / 2)) / 2
        assert rescaled == pytest.approx(roc_auc_score(labels, scores, max_fpr=limit))
    threshold = np.sort(scores[~labels])[::-1][int(0.013 * (~labels).sum())]
    assert metrics.hits_at_1_3 == np.mean(scores[labels] > threshold)
    assert metrics.hits == np.mean(scores[labels] > 1)
    assert metrics.false_alarms == np.mean(scores[~labels] > 1)


def test_protocol_scores_match_the_production_scorer(data_directory):
    dataset = read_schonlau_dataset(data_directory)
    schonlau, one_vs_49, *_ = run_experiments(dataset, ["default"])
    scorer = ProfileScorer(enrol_histories(dataset.training)["User1"])

    def score_commands(commands):
        return [scorer.score_block(block).score for block in split_into_blocks(commands)]

    test_scores = score_commands(dataset.test["User1"])
    assert schonlau.users["User1"].scores.tolist() == test_scores
    blocks = one_vs_49.users["User1"]
    assert blocks.scores[~blocks.is_masquerade].tolist() == test_scores[:8]
    other_scores = score_commands(dataset.training["User2"] + dataset.training["User3"])
    assert blocks.scores[blocks.is_masquerade].tolist() == other_scores


@pytest.mark.parametrize(
    ("filename", "text", "code"),
    [
        (SUMMARY_FILENAME, "", "invalid_label_table"),
        (SUMMARY_FILENAME, "0 0 0\n1 0\n", "invalid_label_table"),
        (SUMMARY_FILENAME, "1 0 0\n" * 10, "insufficient_labels"),
        ("User2", "ls\n" * 5999, "command_count_mismatch"),
    ],
    ids=["empty", "ragged", "only_masquerades", "truncated_history"],
)
def test_malformed_file_is_rejected_by_name(data_directory, filename, text, code):
    (data_directory / filename).write_text(text)
    with pytest.raises(InputError, match=filename) as error:
        read_schonlau_dataset(data_directory)
    assert error.value.code == code


def test_command_reports_every_method_and_writes_plots(cli, data_directory, tmp_path):
    plot_directory = tmp_path / "plots"
    options = "--data", data_directory.parent, "--plots", plot_directory, "--json"
    report = json.loads(cli("evaluate", "paper-masquerade", *options).stdout)
    results = {(result["protocol"], result["setting"]): result for result in report["results"]}
    assert results.keys() > set(product(("schonlau", "1v49"), METHODS))
    online = results["schonlau", ONLINE_SETTING]
    assert online["all_users"]["pooled"]["hits"] == online["users"]["User1"]["roc_area"] == 1
    assert online["users"]["User2"]["hits"] is None
    assert len(report["published"]) == 3
    assert [path.read_bytes()[1:4] for path in plot_directory.iterdir()] == [b"PNG"] * 3


def test_command_prints_only_the_requested_method(cli, data_directory, tmp_path):
    options = "--plots", tmp_path, "--method", "one-class-svm-binary", "--per-user"
    output = cli("evaluate", "paper-masquerade", "--data", data_directory, *options).stdout
    assert all(text in output for text in ("1v49", "ROC-5", "one-class-svm-binary", "User3"))
    assert "default" not in output


def test_missing_data_error_names_the_fetch_command(cli, tmp_path):
    result = cli("evaluate", "paper-masquerade", "--data", tmp_path, code=1)
    assert "picket datasets fetch" in result.stderr


def test_default_method_meets_its_targets_on_schonlaus_data(public_data):
    dataset = read_schonlau_dataset(public_data)
    runs = run_experiments(dataset, ["default"])
    results = {(run.protocol, run.setting): summarise_run(run) for run in runs}
    assert results["schonlau", "default"].all_users.pooled.roc_area >= 0.96
    assert results["schonlau", INDIVIDUAL_SETTING].all_users.pooled.roc_area >= 0.93
    assert results["1v49", "default"].all_users.user_mean.roc_area >= 0.97
    online = results["schonlau", ONLINE_SETTING]
    for group in (online.all_users, online.design_users, online.held_out_users):
        assert group.pooled.hits_at_1_3 >= 0.75
        assert group.pooled.hits >= 0.7
        assert group.pooled.false_alarms <= 0.02
    without_carry_over = results["schonlau", ONLINE_NO_CARRY_OVER_SETTING]
    assert without_carry_over.all_users.pooled.hits < online.all_users.pooled.hits
    for command_count in (1000, 2000):
        rates = measure_short_history_false_alarms(dataset, command_count, individually=False)
        assert np.mean(rates) <= 0.05
