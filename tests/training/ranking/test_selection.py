from dataclasses import replace

import numpy as np
import pytest

from picket.training.core.errors import InputError
from picket.training.data.schema import KDD_CLASSES, KDD_SCHEMA
from picket.training.data.table import Labels
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.ranker import rank_features
from picket.training.ranking.results import RankedFeature, Ranking
from picket.training.ranking.selection import resolve_feature_sets, select_feature_sets
from tests.synthetic_tables import INFORMATIVE_FEATURES, build_table, generate_ranking_table


def run_selection(table, feature_set="auto"):
    options = RankingOptions(feature_set)
    return select_feature_sets(table, rank_features(table, options), options)


def run_selection_with_fixed_rankings(table, important_features):
    entries = tuple(RankedFeature(name, 1, 1, "important", 1.0) for name in important_features)
    classes = dict.fromkeys(table.labels.names, entries)
    rankings = [Ranking(method, "svm", 0, classes) for method in ("performance", "svdf")]
    return select_feature_sets(table, rankings, RankingOptions())


def test_auto_drops_noise_and_keeps_informative_features():
    selected = set(run_selection(generate_ranking_table()).sets["attack"])
    assert selected >= INFORMATIVE_FEATURES
    assert len(selected) <= len(INFORMATIVE_FEATURES) + 2


def test_set_with_lower_accuracy_is_rejected():
    choice = run_selection_with_fixed_rankings(generate_ranking_table(), ["level", "band"])
    assert choice.name == "all"
    assert choice.trials[1].accuracy < choice.trials[0].accuracy


def test_set_with_lower_unseen_detection_rate_is_rejected():
    rng = np.random.default_rng(0)
    types = rng.choice(["normal", "low", "high"], 900, p=[0.6, 0.2, 0.2])
    # `specific` separates the two types from normal rows in opposite directions, so it does not
    # generalise from one type to the other. The `shared` features do.
    specific = 3 + 2 * (types == "high") - 2 * (types == "low") + rng.random(900)
    columns = {f"shared_{index}": 2 * (types != "normal") + rng.random(900) for index in range(6)}
    columns |= {"specific": specific, "noise": rng.random(900)}
    table = build_table(columns, np.where(types == "normal", types, "attack"))
    table = replace(table, attack_types=Labels.from_names(types))
    choice = run_selection_with_fixed_rankings(table, ["specific"])
    baseline, candidate = choice.trials
    assert candidate.accuracy == baseline.accuracy
    assert candidate.unseen_detection_rate < baseline.unseen_detection_rate
    assert choice.name == "all"


def test_unranked_class_gets_all_features_with_auto_and_fails_with_a_named_set():
    table = generate_ranking_table(15)
    assert run_selection(table).sets["attack"] == table.schema.names
    with pytest.raises(InputError) as error:
        run_selection(table, "important")
    assert error.value.code == "empty_feature_set"
    assert "attack" in error.value.details["classes"]
    assert rank_features(table, RankingOptions())[0].get_unranked_note("attack") in str(error.value)


@pytest.mark.parametrize(
    ("name", "expected_sizes"),
    [
        ("paper-important", [25, 7, 19, 8, 6]),
        ("paper-important-secondary", [39, 32, 32, 25, 37]),
        ("paper-union", [30] * 5),
        ("paper-svdf-union", [19] * 5),
    ],
)
def test_published_sets_have_the_published_sizes(name, expected_sizes):
    sets = resolve_feature_sets(name, (), KDD_SCHEMA, KDD_CLASSES)
    assert [len(features) for features in sets.values()] == expected_sizes


def test_published_sets_require_the_kdd_schema():
    with pytest.raises(InputError) as error:
        run_selection(generate_ranking_table(15), "paper-important")
    assert error.value.code == "kdd_data_required"
