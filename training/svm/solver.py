"""An exact working-set solver for one binary SVM.

Rows outside the margin do not affect an SVM. The solver therefore fits scikit-learn's `SVC` on a
small working set, scores all rows with the compiled kernel, adds the rows that violate the margin,
and repeats until there are none.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.svm import SVC

from picket.training.core.tiles import Float32Array
from picket.training.svm.kernel import LaplacianKernel, SharedKernelSvms

TOLERANCE = 1e-3
"""The largest accepted margin violation; scikit-learn's default."""
_EMPTY_CLASS_DECISION = -100.0
"""The decision value of a class with no rows, far below that of any fitted SVM."""
_MIN_ADDED_ROWS = 128
_NEAR_MARGIN = 1.1
"""Rows with a smaller functional margin stay in the working set, or may be added to it."""
_MAX_PRUNING_ROUNDS = 8
"""After this many rounds the working set only grows, which guarantees termination."""


@dataclass(frozen=True)
class SvmProblem:
    """The training data of one class against the rest."""

    encoded: Float32Array
    """(rows, features): the scaler's output."""
    is_positive: NDArray[np.bool_]
    penalties: NDArray[np.float64]
    """Each row's soft-margin penalty C."""
    kernel: LaplacianKernel


@dataclass(frozen=True)
class SvmSolution:
    """A fitted binary SVM. Its indices refer to the rows of its `SvmProblem`."""

    support_indices: NDArray[np.intp]
    coefficients: Float32Array
    intercept: float
    margin_indices: NDArray[np.intp]
    """The rows on or near the margin: a warm start for a similar problem."""
    iteration_count: int
    """The optimiser's iterations on the final working set."""

    def compute_decisions(self, problem: SvmProblem, encoded: Float32Array) -> NDArray[np.float64]:
        """Return one decision value per encoded row; above 0 predicts the positive class."""
        return _compute_decisions(
            problem, self.support_indices, self.coefficients, self.intercept, encoded
        )


def solve_svm(problem: SvmProblem, warm_start: NDArray[np.intp] | None = None) -> SvmSolution:
    """Fit the SVM of all rows of `problem`.

    `warm_start` lists the rows of the first working set. It affects only the running time.
    """
    kernel, encoded, is_positive = problem.kernel, problem.encoded, problem.is_positive
    if is_positive.all() or not is_positive.any():
        no_indices = np.empty(0, np.intp)
        decision = 1.0 if is_positive.any() else _EMPTY_CLASS_DECISION
        return SvmSolution(no_indices, np.empty(0, np.float32), decision, no_indices, 0)
    if warm_start is None or not len(warm_start):
        warm_start = _select_initial_rows(is_positive)
    working_set, round_count = warm_start, 0
    while True:
        with config_context(assume_finite=True, skip_parameter_validation=True):
            svc = SVC(kernel="precomputed", tol=TOLERANCE, random_state=0).fit(
                kernel.compute_matrix(encoded[working_set]),
                is_positive[working_set],
                problem.penalties[working_set],
            )
        support, intercept = working_set[svc.support_], float(svc.intercept_[0])
        coefficients = svc.dual_coef_[0].astype(np.float32)
        decisions = _compute_decisions(problem, support, coefficients, intercept, encoded)
        margins = np.where(is_positive, decisions, -decisions)
        near_margin = np.union1d(support, working_set[margins[working_set] < _NEAR_MARGIN])
        margins[working_set] = np.inf
        if not np.count_nonzero(margins < 1 - TOLERANCE):
            return SvmSolution(support, coefficients, intercept, near_margin, int(svc.n_iter_[0]))
        # Rows just outside the margin are added too, as they are the most likely next violators.
        candidates = np.flatnonzero(margins < _NEAR_MARGIN)
        candidates = candidates[np.argsort(margins[candidates], stable=True)]
        round_count += 1
        retained = near_margin if round_count <= _MAX_PRUNING_ROUNDS else working_set
        working_set = np.union1d(retained, candidates[: max(_MIN_ADDED_ROWS, len(support))])


def compute_hinge_loss(decisions: NDArray[np.float64], is_positive: NDArray[np.bool_]) -> float:
    """Return the summed hinge loss of decision values against labels of the same shape."""
    return float(np.maximum(1 - np.where(is_positive, decisions, -decisions), 0).sum())


def _select_initial_rows(is_positive: NDArray[np.bool_]) -> NDArray[np.intp]:
    positives, negatives = np.flatnonzero(is_positive), np.flatnonzero(~is_positive)
    return np.union1d(positives[:_MIN_ADDED_ROWS], negatives[:_MIN_ADDED_ROWS])


def _compute_decisions(
    problem: SvmProblem,
    support_indices: NDArray[np.intp],
    coefficients: Float32Array,
    intercept: float,
    encoded: Float32Array,
) -> NDArray[np.float64]:
    svm = SharedKernelSvms(
        problem.kernel,
        class_codes=np.zeros(1, np.int32),
        support_vectors=problem.encoded[support_indices],
        coefficients=coefficients[:, None],
    )
    decisions = np.full((len(encoded), 1), intercept)
    svm.add_decisions(encoded, decisions)
    return decisions[:, 0]
