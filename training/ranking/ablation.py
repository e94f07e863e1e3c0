"""Feature ablation: cross-validates one class's classifier with some features removed."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from sklearn.neural_network import MLPClassifier

from picket.training.ranking.options import RankingOptions
from picket.training.ranking.rules import Direction
from picket.training.svm.solver import SvmProblem, compute_hinge_loss, solve_svm
from picket.training.svm.training_set import SvmTrainingSet

FeatureMask = NDArray[np.bool_]
"""(features,): True for each feature that the classifier may use."""

MIN_DECISION_CHANGE = 0.05
"""Any refit can change a decision value by this much, so a smaller change is ignored."""

HIDDEN_UNIT_COUNT = 32
MAX_EPOCHS, BATCHES_PER_EPOCH = 40, 12
EARLY_STOPPING_EPOCHS, MIN_LOSS_IMPROVEMENT = 3, 1e-3


@dataclass(frozen=True)
class Fold:
    """The row indices of one cross-validation fold."""

    training_indices: NDArray[np.intp]
    test_indices: NDArray[np.intp]


@dataclass(frozen=True)
class FoldResult:
    """The result of fitting and testing a classifier on one fold."""

    decisions: NDArray[np.float64]
    """One per test row; above 0 predicts the class."""
    operation_counts: tuple[int, int]
    """The number of operations for training, and for testing one row."""
    seconds: tuple[float, float]
    """The elapsed time for training, and for testing all rows."""


class FoldEvaluator(Protocol):
    """Fits and tests a classifier of one class against the rest, on one fold."""

    def evaluate_features(self, feature_mask: FeatureMask) -> FoldResult: ...


class SvmEvaluator:
    """Evaluates the production SVM. Each fit is warm-started from the SVM with all features."""

    def __init__(self, training_set: SvmTrainingSet, class_code: int, fold: Fold) -> None:
        self._training_set, self._class_code, self._fold = training_set, class_code, fold
        self._warm_start = solve_svm(self._build_problem(training_set.is_varying)).margin_indices

    def evaluate_features(self, feature_mask: FeatureMask) -> FoldResult:
        problem = self._build_problem(feature_mask)
        test_rows = self._training_set.encoded[self._fold.test_indices]
        start_time = perf_counter()
        solution = solve_svm(problem, self._warm_start)
        fit_end_time = perf_counter()
        decisions = solution.compute_decisions(problem, test_rows)
        seconds = fit_end_time - start_time, perf_counter() - fit_end_time
        feature_count = len(problem.kernel.feature_indices)
        training_cost = solution.iteration_count * feature_count
        testing_cost = len(solution.support_indices) * feature_count
        return FoldResult(decisions, (training_cost, testing_cost), seconds)

    def _build_problem(self, feature_mask: FeatureMask) -> SvmProblem:
        training_set, indices = self._training_set, self._fold.training_indices
        return SvmProblem(
            training_set.encoded[indices],
            training_set.class_codes[indices] == self._class_code,
            training_set.row_penalties[indices],
            training_set.build_kernel(feature_mask),
        )


@dataclass(frozen=True)
class NetworkEvaluator:
    """Evaluates a perceptron with one hidden layer.

    Removed inputs are set to zero, so that every fit has the same initial weights.
    """

    training_set: SvmTrainingSet
    class_code: int
    fold: Fold
    seed: int

    def evaluate_features(self, feature_mask: FeatureMask) -> FoldResult:
        encoder, indices = self.training_set.scaler.encoder, self.fold.training_indices
        column_mask = feature_mask[encoder.column_features]
        inputs = encoder.expand_one_hot(self.training_set.encoded).astype(np.float64) * column_mask
        training_inputs = inputs[indices]
        is_positive = self.training_set.class_codes[indices] == self.class_code
        network = MLPClassifier(
            (HIDDEN_UNIT_COUNT,),
            batch_size=max(len(indices) // BATCHES_PER_EPOCH, 1),
            learning_rate_init=0.02,
            random_state=np.random.RandomState(self.seed),
        )
        start_time = perf_counter()
        # `fit` would warn at the epoch limit, and warning filters are not thread-safe.
        for _ in range(MAX_EPOCHS):
            network.partial_fit(training_inputs, is_positive, classes=[False, True])
            losses: Sequence[float] = network.loss_curve_
            earlier_loss = min(losses[:-EARLY_STOPPING_EPOCHS], default=np.inf)
            if earlier_loss - min(losses[-EARLY_STOPPING_EPOCHS:]) < MIN_LOSS_IMPROVEMENT:
                break
        fit_end_time = perf_counter()
        decisions = 2 * network.predict_proba(inputs[self.fold.test_indices])[:, 1] - 1
        seconds = fit_end_time - start_time, perf_counter() - fit_end_time
        weight_count = HIDDEN_UNIT_COUNT * (int(column_mask.sum()) + 1)
        training_cost = len(losses) * len(indices) * weight_count
        return FoldResult(decisions, (training_cost, weight_count), seconds)


@dataclass(frozen=True)
class AblationResult:
    """The cross-validated result of one set of features. Arrays have one entry per test row."""

    positive_count: int
    negative_count: int
    false_positive_count: int
    false_negative_count: int
    is_error: NDArray[np.bool_]
    decisions: NDArray[np.float64]
    hinge_loss: float
    """The tie-breaker between features whose removal changes no prediction."""
    training_cost: float
    testing_cost: float

    @property
    def error_count(self) -> int:
        return self.false_positive_count + self.false_negative_count

    @property
    def accuracy(self) -> float:
        return 1 - self.error_count / (self.positive_count + self.negative_count)

    @property
    def false_positive_rate(self) -> float:
        return self.false_positive_count / self.negative_count

    @property
    def false_negative_rate(self) -> float:
        return self.false_negative_count / self.positive_count

    def count_flipped_predictions(self, baseline: AblationResult) -> tuple[int, int]:
        """Return the number of new errors and of corrected errors, relative to `baseline`."""
        is_significant = np.abs(self.decisions - baseline.decisions) > MIN_DECISION_CHANGE
        is_flipped = (self.is_error != baseline.is_error) & is_significant
        return int((is_flipped & self.is_error).sum()), int((is_flipped & baseline.is_error).sum())

    def compute_directions(
        self, baseline: AblationResult, tolerance: float
    ) -> dict[str, Direction]:
        """Return the direction in which each metric of the rule tables differs from `baseline`."""
        # A refit flips borderline predictions both ways, so the smaller count estimates the noise.
        new_count, corrected_count = self.count_flipped_predictions(baseline)
        noise = float(np.sqrt(2 * min(new_count, corrected_count)))
        accuracy_tolerance = tolerance * baseline.error_count + noise
        changes = {
            "false_positives": self.false_positive_count - baseline.false_positive_count,
            "false_negatives": self.false_negative_count - baseline.false_negative_count,
            "training_cost": self.training_cost - baseline.training_cost,
            "testing_cost": self.testing_cost - baseline.testing_cost,
        }
        directions = {metric: _classify_change(change) for metric, change in changes.items()}
        directions["accuracy"] = _classify_change(corrected_count - new_count, accuracy_tolerance)
        return directions


@dataclass(frozen=True)
class AblationExperiment:
    """The cross-validation of one class against the rest."""

    evaluators: tuple[FoldEvaluator, ...]
    """One per fold."""
    is_positive: NDArray[np.bool_]
    """The labels of the test rows, concatenated in fold order."""
    is_varying: FeatureMask
    options: RankingOptions

    def evaluate_without_features(self, removed_indices: Sequence[int]) -> AblationResult:
        """Cross-validate with all varying features except those at `removed_indices`."""
        feature_mask = self.is_varying.copy()
        feature_mask[list(removed_indices)] = False
        results = [evaluator.evaluate_features(feature_mask) for evaluator in self.evaluators]
        decisions = np.concatenate([result.decisions for result in results])
        is_positive, is_timed = self.is_positive, self.options.cost == "clock"
        costs = [result.seconds if is_timed else result.operation_counts for result in results]
        return AblationResult(
            positive_count=int(is_positive.sum()),
            negative_count=int((~is_positive).sum()),
            false_positive_count=int((decisions[~is_positive] > 0).sum()),
            false_negative_count=int((decisions[is_positive] <= 0).sum()),
            is_error=(decisions > 0) != is_positive,
            decisions=decisions,
            hinge_loss=compute_hinge_loss(decisions, is_positive),
            training_cost=sum(training_cost for training_cost, _ in costs),
            testing_cost=sum(testing_cost for _, testing_cost in costs),
        )


def _classify_change(change: float, tolerance: float = 0) -> Direction:
    if abs(change) <= tolerance:
        return "unchanged"
    return "up" if change > 0 else "down"
