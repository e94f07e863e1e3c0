"""Fits the eight methods of Wang and Stolfo, "One-class training for masquerade detection".

Each method is an SVM or a naive Bayes classifier that is linear in a block's bag of commands.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.svm import LinearSVC, OneClassSVM

from picket.training.masquerade.features import Keys
from picket.training.masquerade.options import BLOCK_LENGTH, Method
from picket.training.masquerade.profile import LinearModel

MIN_VOCABULARY_SIZE = 1000
"""Wang and Stolfo's N, the number of possible commands. Unused columns model unseen commands."""
SMOOTHING = 0.01
SVM_NU = 0.5
SVM_PENALTY = 0.01

type Vector = NDArray[np.float64]


def fit_baseline(method: Method, user_blocks: Keys, other_blocks: Keys) -> LinearModel:
    """Fit `method` on blocks of command keys, of shape (blocks, BLOCK_LENGTH).

    `other_blocks` are other users' blocks for a two-class method, and empty for a one-class method.
    """
    is_binary = method.endswith(("binary", "bernoulli"))
    keys, matrix = _build_count_matrix(np.concatenate((user_blocks, other_blocks)), is_binary)
    split_index = len(user_blocks)
    if "-nb-" in method:
        weights, bias = _fit_naive_bayes(matrix[:split_index], matrix[split_index:], is_binary)
    elif len(other_blocks):
        weights, bias = _fit_two_class_svm(matrix, np.arange(matrix.shape[0]) >= split_index)
    else:
        weights, bias = _fit_one_class_svm(matrix)
    return LinearModel(keys, weights[: len(keys)].copy(), float(weights[-1]), bias, is_binary)


def _build_count_matrix(blocks: Keys, is_binary: bool) -> tuple[Keys, csr_array]:
    """Return the sorted keys and a (blocks, vocabulary) matrix whose last column is unused."""
    keys, columns = np.unique(blocks.ravel(), return_inverse=True)
    rows = np.arange(len(blocks), dtype=np.int32).repeat(BLOCK_LENGTH)
    shape = (len(blocks), max(MIN_VOCABULARY_SIZE, len(keys) + 1))
    matrix = csr_array((np.ones(blocks.size), (rows, columns.astype(np.int32))), shape=shape)
    return keys, matrix.sign() if is_binary else matrix


def _fit_naive_bayes(
    user_matrix: csr_array, other_matrix: csr_array, is_bernoulli: bool
) -> tuple[Vector, float]:
    """Return the weights and bias of log P(block | masquerader) - log P(block | user)."""

    def estimate_probabilities(matrix: csr_array) -> Vector:
        counts: Vector = matrix.sum(axis=0) + SMOOTHING
        trial_count: float = matrix.shape[0] + 2 * SMOOTHING if is_bernoulli else counts.sum()
        return counts / trial_count

    user_probabilities = estimate_probabilities(user_matrix)
    if other_matrix.shape[0]:
        masquerader_probabilities = estimate_probabilities(other_matrix)
    else:
        # The one-class model assumes that a masquerader runs all commands with equal probability.
        probability = 1 / len(user_probabilities)
        if is_bernoulli:
            probability = 1 - (1 - probability) ** BLOCK_LENGTH
        masquerader_probabilities = np.full_like(user_probabilities, probability)
    present_log_ratio = np.log(masquerader_probabilities / user_probabilities)
    if not is_bernoulli:
        return present_log_ratio, 0.0
    absent_log_ratio = np.log((1 - masquerader_probabilities) / (1 - user_probabilities))
    return present_log_ratio - absent_log_ratio, float(absent_log_ratio.sum())


def _fit_one_class_svm(matrix: csr_array) -> tuple[Vector, float]:
    svm = OneClassSVM(kernel="linear", nu=SVM_NU).fit(matrix)
    # LIBSVM's dual coefficients sum to nu * blocks. Normalising them to 1 makes the scores of the
    # calibration folds comparable with those of the final fit, which has more blocks.
    scale = -1 / (SVM_NU * matrix.shape[0])
    return scale * svm.coef_.toarray()[0], float(scale * svm.intercept_[0])


def _fit_two_class_svm(matrix: csr_array, is_other_user: NDArray[np.bool_]) -> tuple[Vector, float]:
    svm = LinearSVC(C=SVM_PENALTY, class_weight="balanced", dual=False, max_iter=100_000)
    svm.fit(matrix, is_other_user)
    return svm.coef_[0], float(svm.intercept_[0])
