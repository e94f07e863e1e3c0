from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from picket.training.connections.evaluation import KDD_COST_MATRIX, compute_roc_area, evaluate_model
from picket.training.core.errors import InputError
from picket.training.data.table import Labels
from picket.training.datasets.kdd_records import generate_connections


@pytest.fixture(scope="module")
def noisy_table():
    """Rows with 10% random labels, so that no metric is trivially 0 or 1."""
    table = generate_connections(1500, seed=3)
    codes = table.labels.codes.copy()
    codes[::10] = np.random.default_rng(0).integers(5, size=150)
    return replace(table, labels=Labels(table.labels.names, codes))


def relabel_table(table, classes, types=None):
    attack_types = None if types is None else Labels.from_names(types)
    return replace(table, labels=Labels.from_names(classes), attack_types=attack_types)


def test_metrics_equal_those_of_scikit_learn(sample_model, noisy_table):
    true_codes, verdicts = noisy_table.labels.codes, sample_model.score_table(noisy_table)
    predictions = verdicts.labels
    is_attack, is_flagged = true_codes > 0, predictions > 0

    evaluation = evaluate_model(sample_model, [noisy_table])

    assert np.array_equal(evaluation.confusion, metrics.confusion_matrix(true_codes, predictions))
    precisions = metrics.precision_score(true_codes, predictions, average=None)
    recalls = metrics.recall_score(true_codes, predictions, average=None)
    assert [result.precision for result in evaluation.classes] == pytest.approx(precisions)
    assert [result.recall for result in evaluation.classes] == pytest.approx(recalls)
    assert evaluation.accuracy == pytest.approx(np.mean(true_codes == predictions))
    assert evaluation.attack_accuracy == pytest.approx(np.mean(is_flagged == is_attack))
    assert evaluation.attack_f1 == pytest.approx(metrics.f1_score(is_attack, is_flagged))
    assert evaluation.detection_rate == pytest.approx(is_flagged[is_attack].mean())
    assert evaluation.false_alarm_rate == pytest.approx(is_flagged[~is_attack].mean())
    assert evaluation.cost == pytest.approx(KDD_COST_MATRIX[true_codes, predictions].mean())
    roc_area = metrics.roc_auc_score(is_attack, verdicts.suspicion)
    assert evaluation.roc_area == pytest.approx(roc_area)
    for point in evaluation.roc:
        is_flagged = verdicts.suspicion > point.threshold
        predictions = np.where(is_flagged, verdicts.scores[:, 1:].argmax(axis=1) + 1, 0)
        assert point.false_alarm_rate == pytest.approx(is_flagged[~is_attack].mean())
        assert point.cost == pytest.approx(KDD_COST_MATRIX[true_codes, predictions].mean())


def test_roc_area_counts_a_tie_as_half():
    is_attack = np.array([False, False, True, True])
    assert compute_roc_area(np.array([0, 1, 1, 1], np.float32), is_attack) == 0.75


def test_batches_with_different_label_codes_equal_one_table(sample_model, noisy_table):
    starts = range(0, len(noisy_table), 7)
    batches = [
        relabel_table(batch, batch.labels.decode_names(), batch.attack_types.decode_names())
        for batch in (noisy_table.take_rows(slice(start, start + 7)) for start in starts)
    ]
    assert evaluate_model(sample_model, batches) == evaluate_model(sample_model, [noisy_table])


def test_unseen_types_and_classes_are_reported_separately(sample_model):
    table = generate_connections(500, seed=4)
    types = table.attack_types.decode_names()
    floods, normal = table.take_rows(types == "smurf"), table.take_rows(types == "normal")
    unflagged = normal.take_rows(np.flatnonzero(sample_model.score_table(normal).labels == 0)[:3])
    worms = relabel_table(unflagged, ["worm"] * 3, ["slammer"] * 3)

    evaluation = evaluate_model(sample_model, [floods, worms])

    seen_flags = [(result.name, result.seen) for result in evaluation.attack_types]
    assert seen_flags == [("smurf", True), ("slammer", False)]
    assert (evaluation.seen_detection_rate, evaluation.unseen_detection_rate) == (1, 0)
    assert evaluation.true_classes == ("normal", "dos", "worm")
    assert evaluation.classes[-1].recall == 0
    assert (evaluation.cost, evaluation.false_alarm_rate) == (None, None)


def test_binary_labels_give_only_binary_metrics(sample_model):
    table = generate_connections(500, seed=4)
    binary_table = relabel_table(table, np.where(table.labels.codes, "anomaly", "normal"))
    evaluation = evaluate_model(sample_model, [binary_table])
    assert evaluation.attack_accuracy > 0.97
    assert (evaluation.accuracy, evaluation.attack_types) == (None, ())


def test_training_overlap_counts_only_identical_rows(sample_model):
    training = generate_connections(2000, seed=0).take_rows(slice(100))
    modified = replace(training, values=training.values + np.eye(41)[0] / 7)
    assert evaluate_model(sample_model, [training, modified]).training_overlap == 0.5


def test_unlabelled_or_empty_input_is_rejected(sample_model, noisy_table):
    unlabelled_table = replace(noisy_table, labels=None)
    for batches, code in (([unlabelled_table], "labels_required"), ([], "no_rows")):
        with pytest.raises(InputError) as raised:
            evaluate_model(sample_model, batches)
        assert raised.value.code == code
