from dataclasses import asdict, replace

import numpy as np
import pytest

from picket.training.core.errors import InputError
from picket.training.data.table import Labels
from picket.training.svm.fitting import fit_svm, fit_training_set, prepare_training_set
from picket.training.svm.training_set import SvmTrainingSet
from tests.synthetic_tables import build_table, generate_ranking_table


def predict_classes(svm, table):
    return svm.compute_decisions(table.values).argmax(axis=1)


def test_same_seed_gives_identical_arrays():
    first, second = (asdict(fit_svm(generate_ranking_table(), seed=3)) for _ in range(2))
    np.testing.assert_equal(first, second)


def test_incremental_fit_matches_fit_on_all_rows():
    table = generate_ranking_table(label_noise=0)
    expected = fit_svm(table).compute_decisions(table.values)
    svm = fit_training_set(prepare_training_set(table, seed=0), {}, initial_sample_size=100)
    assert svm.compute_decisions(table.values) == pytest.approx(expected, abs=2e-3)


def test_noisy_labels_do_not_exceed_the_support_vector_limit():
    training_set = prepare_training_set(generate_ranking_table(6000, label_noise=0.2), seed=0)
    svm = fit_training_set(training_set, {}, initial_sample_size=300, max_support_vectors=500)
    test = generate_ranking_table(seed=1, label_noise=0)
    assert svm.support_vector_count <= 500
    assert (predict_classes(svm, test) == test.labels.codes).mean() > 0.93


@pytest.mark.parametrize(("majority", "minority"), [("normal", "attack"), ("attack", "normal")])
def test_duplicate_rows_with_conflicting_labels_get_the_majority_label(majority, minority):
    labels = ["normal", "attack", minority, *[majority] * 50]
    table = build_table({"x": [0.0, 9.0, *[5.0] * 51]}, labels)
    assert table.labels.names[predict_classes(fit_svm(table), table)[-1]] == majority


def test_fits_31_classes_including_a_single_row_class():
    codes = np.append(np.repeat(np.arange(30), 20), 30)
    values = codes + np.random.default_rng(0).random(len(codes)) / 2
    table = build_table({"x": values % 6, "y": values // 6}, [f"class {code}" for code in codes])
    assert np.array_equal(predict_classes(fit_svm(table), table), table.labels.codes)


def test_class_without_rows_is_never_predicted():
    table = generate_ranking_table(300)
    table = replace(table, labels=Labels(("normal", "empty", "attack"), table.labels.codes * 2))
    assert set(predict_classes(fit_svm(table), generate_ranking_table(seed=1))) == {0, 2}


@pytest.mark.parametrize("column", [[1.0, 2.0], [1.0, 1.0], [np.nan, np.nan]])
def test_fits_two_rows(column):
    table = build_table({"x": column}, ["normal", "attack"])
    assert np.isfinite(fit_svm(table).compute_decisions(table.values)).all()


def test_single_class_is_rejected():
    with pytest.raises(InputError) as error:
        fit_svm(build_table({"x": [1.0, 2.0]}, ["normal", "normal"]))
    assert error.value.code == "too_few_classes"


def test_unknown_feature_is_rejected():
    with pytest.raises(InputError) as error:
        fit_svm(generate_ranking_table(50), feature_sets={"attack": ["colour"]})
    assert (error.value.code, error.value.details) == ("unknown_feature", {"features": ["colour"]})


def test_noise_removal_keeps_a_class_that_would_become_empty():
    values = np.arange(3000.0)
    table = build_table({"x": values}, np.where(values % 40 == 20, "attack", "normal"))
    filtered = SvmTrainingSet.from_table(table, seed=0).remove_label_noise()
    assert (filtered.class_codes == 1).sum() == 75
