from itertools import product

import numpy as np
import pytest

from picket.training.core.errors import InputError
from picket.training.ranking.ablation import AblationResult
from picket.training.ranking.options import RankingOptions, load_rule_table


def build_result(error_count, margin):
    is_error = np.arange(5027) < error_count
    decisions = np.where(is_error, margin, -margin)
    return AblationResult(27, 5000, error_count - 2, 2, is_error, decisions, 0, 1, 1)


def test_paper_rules_assign_the_published_levels():
    rules, metrics = load_rule_table("paper"), ("accuracy", "training_cost", "testing_cost")
    combinations = product(("down", "unchanged", "up"), ("up", "down"), ("up", "down"))
    levels = [
        rules.assign_level(dict(zip(metrics, directions, strict=True)))[0]
        for directions in combinations
    ]
    assert [level[0] for level in levels] == list("iiis" + "issu" + "sssu")


def test_default_rules_make_lower_accuracy_important_at_any_cost():
    directions = dict.fromkeys(("accuracy", "together", "training_cost", "testing_cost"), "down")
    assert load_rule_table("default").assign_level(directions) == ("important", "1: accuracy down")


@pytest.mark.parametrize(
    ("accuracy", "positives", "negatives", "expected"),
    [
        ("down", "up", "down", "important"),
        ("down", "unchanged", "up", "important"),
        ("up", "down", "unchanged", "unimportant"),
        ("up", "down", "up", "secondary"),
        ("unchanged", "unchanged", "unchanged", "secondary"),
    ],
)
def test_network_rules_assign_levels(accuracy, positives, negatives, expected):
    directions = {"accuracy": accuracy, "false_positives": positives, "false_negatives": negatives}
    assert load_rule_table("network").assign_level(directions)[0] == expected


@pytest.mark.parametrize(
    ("baseline_errors", "errors", "margin", "expected"),
    [(4, 5, 0.5, "down"), (400, 410, 0.5, "unchanged"), (4, 5, 0.01, "unchanged")],
)
def test_accuracy_direction_ignores_small_and_borderline_changes(
    baseline_errors, errors, margin, expected
):
    baseline, result = build_result(baseline_errors, margin), build_result(errors, margin)
    assert result.compute_directions(baseline, RankingOptions().tolerance)["accuracy"] == expected


@pytest.mark.parametrize(
    ("text", "location"),
    [
        ('rules = [{ accuracy = "sideways", level = "important" }]', "rules[0].accuracy"),
        ('rules = [{ acuracy = "down", level = "important" }]', "`acuracy`"),
        ('rules = [{ accuracy = "down" }]', "`level`"),
        ('rules = [{ level = "important" }]', "rules[0]"),
        ("rules = []", "$.rules"),
        ("\nif accuracy falls", "line 2"),
        ("rules = " + "[" * 5000, ""),
        ("", "`rules`"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_rule_table_is_rejected_by_the_options(text, location):
    with pytest.raises(InputError) as error:
        RankingOptions(rules=text)
    assert error.value.code == "invalid_rule_table"
    assert location in str(error.value)


@pytest.mark.parametrize(
    ("name", "value"), [("tolerance", float("nan")), ("svdf_threshold", 0), ("feature_set", "best")]
)
def test_invalid_option_is_rejected(name, value):
    with pytest.raises(InputError) as error:
        RankingOptions(**{name: value})
    assert (error.value.code, error.value.details) == ("invalid_option", {"option": name})
