from dataclasses import replace

import numpy as np
import pytest
from joblib import parallel_config
from sklearn.svm import SVC

from picket.training.core.progress import ignore_progress
from picket.training.core.stored import decode_stored, encode_stored
from picket.training.data.table import Labels
from picket.training.ranking.ablation import Fold
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.performance import (
    AblationStudy,
    group_correlated_features,
    rank_by_performance,
)
from picket.training.ranking.ranker import rank_features
from picket.training.ranking.results import Ranking, compute_agreement
from picket.training.svm.training_set import SvmTrainingSet
from tests.synthetic_tables import (
    INFORMATIVE_FEATURES,
    NOISE_FEATURES,
    build_table,
    generate_ranking_table,
)


@pytest.fixture(scope="module")
def rankings():
    return rank_features(generate_ranking_table(), RankingOptions())


def get_attack_entries(ranking):
    return {entry.feature: entry for entry in ranking.classes["attack"]}


def test_both_methods_rank_informative_features_first(rankings):
    for ranking in rankings:
        entries = ranking.classes["attack"]
        assert {entry.feature for entry in entries[:5]} == INFORMATIVE_FEATURES
        assert set(ranking.get_features("attack", "important")) >= INFORMATIVE_FEATURES
        assert NOISE_FEATURES.isdisjoint(ranking.get_features("attack", "important"))
        assert [entry.rank for entry in entries] == list(range(1, 12))
        scores = [entry.score for entry in entries]
        assert scores == sorted(scores, reverse=True)
    assert compute_agreement(*rankings)["attack"].rank_correlation > 0.7


def test_correlated_features_reduce_accuracy_only_when_removed_together(rankings):
    evidence = get_attack_entries(rankings[0])["size"].evidence
    assert evidence.twins == ("size_in_bits",)
    assert evidence.accuracy_change > -0.01 > -0.05 > evidence.accuracy_change_together


def test_feature_that_is_constant_in_the_sample_forms_its_own_group():
    columns = {"rare": np.arange(40.0) == 0, "size": np.arange(40.0), "bits": np.arange(40.0) * 8}
    table = build_table(columns, np.array(["attack", "normal"] * 20))
    training_set = SvmTrainingSet.from_table(table, seed=0)
    sample = training_set.select_rows(training_set.encoded[:, 0] == 0)
    assert group_correlated_features(sample) == [[0], [1, 2]]


def test_one_of_several_redundant_features_stays_important():
    rng = np.random.default_rng(0)
    is_attack = rng.random(400) < 0.5
    columns = {name: 3 * is_attack + rng.random(400) for name in "abc"} | {"noise": rng.random(400)}
    table = build_table(columns, np.where(is_attack, "attack", "normal"))
    ranking, _ = rank_features(table, RankingOptions())
    assert all(entry.evidence.accuracy_change == 0 for entry in ranking.classes["attack"])
    assert {"a", "b", "c"} & set(ranking.get_features("attack", "important"))


def test_svdf_weights_have_the_sign_of_their_effect(rankings):
    entries = get_attack_entries(rankings[1])
    assert entries["level"].weight > 0 > entries["size"].weight
    assert entries["port_kind"].category == "d"
    assert entries["port_kind"].weight > 0


def test_constant_feature_is_ranked_last_and_noted(rankings):
    for ranking in rankings:
        last_entry = ranking.classes["attack"][-1]
        assert (last_entry.feature, last_entry.level) == ("constant", "unimportant")
        assert ranking.notes[0].endswith(": constant.")


def test_ranking_does_not_depend_on_threads_or_timing(rankings):
    # Rankings include the relative costs, which would differ between two timed runs.
    with parallel_config(backend="sequential"):
        assert rank_features(generate_ranking_table(), RankingOptions()) == rankings


def test_stored_round_trip_preserves_a_ranking(rankings):
    assert decode_stored(encode_stored(rankings[0]), Ranking) == rankings[0]


def test_ablation_accuracies_match_scikit_learn():
    training_set = SvmTrainingSet.from_table(generate_ranking_table(800), seed=0)
    codes, penalties = training_set.class_codes, training_set.row_penalties
    training, test = np.arange(0, 800, 2), np.arange(1, 800, 2)
    study = AblationStudy(training_set, (Fold(training, test),), RankingOptions(rules="paper"), 0)
    for entry in rank_by_performance(study, [1], ignore_progress)["attack"]:
        kernel = training_set.build_kernel(np.array(training_set.schema.names) != entry.feature)
        matrix = kernel.compute_matrix(training_set.encoded)[:, training]
        svc = SVC(kernel="precomputed").fit(matrix[training], codes[training], penalties[training])
        expected = svc.score(matrix[test], codes[test])
        assert entry.evidence.accuracy == pytest.approx(expected, abs=1 / 400 + 1e-9)


def test_custom_rules_threshold_and_cost_are_applied():
    rules = 'rules = [{ accuracy = "down", level = "secondary" }]\notherwise = "unimportant"'
    options = RankingOptions(rules=rules, svdf_threshold=1, cost="clock")
    performance, svdf = rank_features(generate_ranking_table(400), options)
    assert "level" in performance.get_features("attack", "secondary")
    assert not performance.get_features("attack", "important")
    assert len(svdf.get_features("attack", "important")) == 1


def test_network_classifier_finds_informative_features():
    ranking, _ = rank_features(generate_ranking_table(), RankingOptions(classifier="network"))
    assert ranking.classifier == "network"
    assert {"level", "port_kind"} <= set(ranking.get_features("attack", "important")[:3])


def test_class_with_too_few_rows_is_omitted_with_a_note():
    table = generate_ranking_table(200)
    codes = np.where(np.arange(200) < 3, 2, table.labels.codes).astype(np.int32)
    table = replace(table, labels=Labels(("normal", "attack", "rare"), codes))
    for ranking in rank_features(table, RankingOptions()):
        assert list(ranking.classes) == ["normal", "attack"]
        assert ranking.get_unranked_note("Rare") == ranking.notes[0]
        assert ranking.get_unranked_note("attack") is None


def test_ranks_a_single_feature():
    level = np.linspace(0, 1, 60)
    table = build_table({"level": level}, np.where(level > 0.5, "attack", "normal"))
    for ranking in rank_features(table, RankingOptions()):
        assert ranking.get_features("attack", "important") == ("level",)
