import numpy as np
import pytest
from sklearn.naive_bayes import BernoulliNB, MultinomialNB
from sklearn.svm import LinearSVC, OneClassSVM

from picket.training.masquerade.baselines import MIN_VOCABULARY_SIZE, SMOOTHING, SVM_NU, SVM_PENALTY
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.options import METHODS, EnrolOptions
from picket.training.masquerade.scorer import ProfileScorer


def compute_reference_scores(method, user_rows, other_rows, test_rows):
    all_rows = np.vstack((user_rows, other_rows))
    is_other = np.arange(len(all_rows)) >= len(user_rows)
    if method.startswith("one-class-svm"):
        svm = OneClassSVM(kernel="linear", nu=SVM_NU).fit(user_rows)
        return -svm.decision_function(test_rows) / (SVM_NU * len(user_rows))
    if method.startswith("two-class-svm"):
        svm = LinearSVC(C=SVM_PENALTY, class_weight="balanced", dual=False).fit(all_rows, is_other)
        return svm.decision_function(test_rows)
    estimator_class = BernoulliNB if method.endswith("bernoulli") else MultinomialNB
    classifier = estimator_class(alpha=SMOOTHING, fit_prior=False).fit(all_rows, is_other)
    user_log_likelihood, masquerader_log_likelihood = classifier.predict_joint_log_proba(
        test_rows
    ).T + np.log(2)
    if method == "one-class-nb-multinomial":
        masquerader_log_likelihood = 100 * np.log(1 / MIN_VOCABULARY_SIZE)
    if method == "one-class-nb-bernoulli":
        absence_probability = (1 - 1 / MIN_VOCABULARY_SIZE) ** 100
        masquerader_log_likelihood = np.log(
            np.where(test_rows, 1 - absence_probability, absence_probability)
        ).sum(axis=1)
    return masquerader_log_likelihood - user_log_likelihood


@pytest.mark.parametrize("method", METHODS[1:])
def test_baseline_scores_equal_scikit_learn_scores(method, training_histories, evaluation_blocks):
    blocks = [blocks[0] for blocks in evaluation_blocks.values()] + [
        ["unseen-1", "ls", "unseen-2", "ls"] * 25
    ]
    columns = {}

    def build_count_matrix(names):
        rows = np.reshape([columns.setdefault(name, len(columns)) for name in names], (-1, 100))
        counts = np.array([np.bincount(row, minlength=MIN_VOCABULARY_SIZE) for row in rows], float)
        return np.sign(counts) if method.endswith(("binary", "bernoulli")) else counts

    user_rows, *other_rows = map(build_count_matrix, training_histories.values())
    expected = compute_reference_scores(
        method, user_rows, np.vstack(other_rows), build_count_matrix(np.ravel(blocks))
    )
    scorer = ProfileScorer(
        enrol_histories(training_histories, options=EnrolOptions(method))["alice"]
    )
    verdicts = [scorer.score_block(block) for block in blocks]
    assert [verdict.score for verdict in verdicts] == pytest.approx(expected, rel=1e-4, abs=1e-3)
    assert [verdict.masquerade for verdict in verdicts[:2]] == [False, True]


@pytest.mark.parametrize("method", [name for name in METHODS if name.startswith("one-class")])
def test_one_class_methods_ignore_other_users(method, training_histories, evaluation_blocks):
    options = EnrolOptions(method)
    population_scorer = ProfileScorer(enrol_histories(training_histories, options=options)["bob"])
    single_user_scorer = ProfileScorer(
        enrol_histories({"bob": training_histories["bob"]}, options=options)["bob"]
    )
    assert population_scorer.score_block(
        evaluation_blocks["erin"][0]
    ) == single_user_scorer.score_block(evaluation_blocks["erin"][0])
