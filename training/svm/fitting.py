"""Fits a `OneVsRestSvm` on as many distinct rows as the limit on support vectors allows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import f1_score

from picket.training.core.errors import InputError
from picket.training.core.parallel import parallel_map
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.core.tiles import Float32Array
from picket.training.data.sampling import split_stratified
from picket.training.data.table import Table
from picket.training.svm.kernel import LaplacianKernel, SharedKernelSvms
from picket.training.svm.model import OneVsRestSvm
from picket.training.svm.solver import SvmSolution, compute_hinge_loss, solve_svm
from picket.training.svm.training_set import DEFAULT_PENALTY, INITIAL_SAMPLE_SIZE, SvmTrainingSet

FeatureSets = Mapping[str, Collection[str]]
"""Maps a class name to the features that its SVM uses. An omitted class uses all features."""

MAX_SUPPORT_VECTORS = 4096
MIN_GROWTH_FACTOR, MAX_GROWTH_FACTOR = 1.25, 8
"""The bounds of the factor by which the sample size grows between two fits."""
MAX_NOISE_FILTER_ROWS = 100_000
BASELINE_SAMPLE_SIZE = 256

CANDIDATE_PENALTIES = (DEFAULT_PENALTY, DEFAULT_PENALTY / 4, DEFAULT_PENALTY / 16)
MIN_VALIDATION_ROWS = 100
SUFFICIENT_ACCURACY = 0.99
MACRO_F1_TOLERANCE = 0.005

_FIT_STAGE = "Fitting the SVMs"
_REFIT_STAGE = "Fitting the SVMs without noisy rows"


def fit_svm(
    table: Table,
    *,
    feature_sets: FeatureSets | None = None,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> OneVsRestSvm:
    """Fit one SVM per class of a labelled table. The same table and seed give the same model."""
    progress(_FIT_STAGE, 0.0)
    return fit_training_set(prepare_training_set(table, seed), feature_sets or {}, progress)


def prepare_training_set(table: Table, seed: int) -> SvmTrainingSet:
    """Encode a labelled table and choose its penalty C."""
    return _tune_penalty(SvmTrainingSet.from_table(table, seed))


def fit_training_set(
    training_set: SvmTrainingSet,
    feature_sets: FeatureSets,
    progress: ProgressCallback = ignore_progress,
    *,
    initial_sample_size: int = INITIAL_SAMPLE_SIZE,
    max_support_vectors: int = MAX_SUPPORT_VECTORS,
) -> OneVsRestSvm:
    """Fit one SVM per class on a sample that grows from `initial_sample_size` rows.

    If the SVMs approach `max_support_vectors` before they have used `MAX_NOISE_FILTER_ROWS` rows
    or all rows, the labels are assumed to be noisy. Inconsistent rows are then removed and the
    SVMs are fitted again.
    """
    all_features, classes = training_set.schema.names, training_set.classes
    class_features = [frozenset(feature_sets.get(name, all_features)) for name in classes]
    if unknown := sorted(frozenset().union(*class_features).difference(all_features)):
        raise InputError(
            f"feature_sets names features that are not in the data: {', '.join(unknown)}",
            code="unknown_feature",
            features=unknown,
        )
    kernel_by_features = {
        features: training_set.build_kernel(np.isin(all_features, list(features)))
        for features in class_features
    }
    solve_classes = partial(
        _solve_incrementally,
        kernels=[kernel_by_features[features] for features in class_features],
        initial_sample_size=initial_sample_size,
        max_support_vectors=max_support_vectors,
    )
    solutions, sample_size = solve_classes(training_set, partial(progress, _FIT_STAGE))
    if sample_size < min(len(training_set), MAX_NOISE_FILTER_ROWS):
        sample = training_set.select_rows(slice(MAX_NOISE_FILTER_ROWS))
        training_set = _tune_penalty(sample.remove_label_noise())
        solutions, _ = solve_classes(training_set, partial(progress, _REFIT_STAGE))

    groups = []
    for features, kernel in kernel_by_features.items():
        codes = [code for code in range(len(classes)) if class_features[code] == features]
        group_solutions = {code: solutions[code] for code in codes}
        groups.append(_merge_solutions(training_set, kernel, group_solutions))
    intercepts = np.array([solution.intercept for solution in solutions])
    baseline = _compute_baseline_contributions(training_set, groups)
    return OneVsRestSvm(classes, training_set.scaler, tuple(groups), intercepts, baseline)


def _solve_incrementally(
    training_set: SvmTrainingSet,
    report_fraction: Callable[[float], None],
    kernels: Sequence[LaplacianKernel],
    initial_sample_size: int,
    max_support_vectors: int,
) -> tuple[list[SvmSolution], int]:
    """Solve each class on growing prefixes. Return the last solutions and that prefix's size."""
    row_count = len(training_set)
    sample_size = min(initial_sample_size, row_count)
    warm_starts: list[NDArray[np.intp] | None] = [None] * len(kernels)
    while True:
        solve_class = partial(_solve_class, training_set.select_rows(slice(sample_size)), kernels)
        solutions = list(parallel_map(solve_class, enumerate(warm_starts)))
        # Support vectors grow at most linearly with rows, so this factor stays within the limit.
        growth_factor = max_support_vectors / max(len(_merge_support_indices(solutions)), 1)
        if sample_size == row_count or growth_factor < MIN_GROWTH_FACTOR:
            report_fraction(1.0)
            return solutions, sample_size
        report_fraction(max(sample_size / row_count, 1 / growth_factor))
        sample_size = min(int(sample_size * min(growth_factor, MAX_GROWTH_FACTOR)), row_count)
        warm_starts = [solution.margin_indices for solution in solutions]


def _solve_class(
    training_set: SvmTrainingSet,
    kernels: Sequence[LaplacianKernel],
    task: tuple[int, NDArray[np.intp] | None],
) -> SvmSolution:
    class_code, warm_start = task
    return solve_svm(training_set.build_problem(class_code, kernels[class_code]), warm_start)


def _merge_support_indices(solutions: Collection[SvmSolution]) -> NDArray[np.intp]:
    return np.unique(np.concatenate([solution.support_indices for solution in solutions]))


def _merge_solutions(
    training_set: SvmTrainingSet, kernel: LaplacianKernel, solutions: Mapping[int, SvmSolution]
) -> SharedKernelSvms:
    """Combine the solutions, keyed by class code, that were fitted with `kernel`."""
    support_indices = _merge_support_indices(solutions.values())
    coefficients = np.zeros((len(support_indices), len(solutions)), np.float32)
    for svm_index, solution in enumerate(solutions.values()):
        vector_indices = np.searchsorted(support_indices, solution.support_indices)
        coefficients[vector_indices, svm_index] = solution.coefficients
    # Unused features are zeroed, so that the model discloses less of its training rows.
    is_used = np.isin(np.arange(len(training_set.schema.names)), kernel.feature_indices)
    vectors = training_set.encoded[support_indices] * is_used
    return SharedKernelSvms(kernel, np.array(list(solutions), np.int32), vectors, coefficients)


def _compute_baseline_contributions(
    training_set: SvmTrainingSet, groups: Sequence[SharedKernelSvms]
) -> Float32Array:
    """Average contributions over normal rows for an attack class, and over attacks for class 0."""
    baseline = np.zeros((len(training_set.classes), len(training_set.schema.names)), np.float32)
    normal_rows = np.flatnonzero(training_set.class_codes == 0)[:BASELINE_SAMPLE_SIZE]
    attack_rows = np.flatnonzero(training_set.class_codes != 0)[:BASELINE_SAMPLE_SIZE]
    for group in groups:
        for code in group.class_codes.tolist():
            rows = normal_rows if code and len(normal_rows) else attack_rows
            contributions = group.compute_contributions(training_set.encoded[rows], code)
            baseline[code] = contributions.mean(axis=0)
    return baseline


def _tune_penalty(training_set: SvmTrainingSet) -> SvmTrainingSet:
    """Lower C while that reduces the validation hinge loss and does not reduce macro-F1."""
    rng = np.random.default_rng(training_set.seed)
    halves = split_stratified(training_set.class_codes[:INITIAL_SAMPLE_SIZE], 0.5, rng)
    training, validation = map(training_set.select_rows, halves)
    best_penalty, best_loss, best_f1 = DEFAULT_PENALTY, np.inf, 0.0
    for penalty in CANDIDATE_PENALTIES if len(validation) >= MIN_VALIDATION_ROWS else ():
        loss, accuracy, macro_f1 = _validate_penalty(replace(training, penalty=penalty), validation)
        if loss >= best_loss or macro_f1 < best_f1 - MACRO_F1_TOLERANCE:
            break
        best_penalty, best_loss, best_f1 = penalty, loss, max(macro_f1, best_f1)
        if accuracy >= SUFFICIENT_ACCURACY:
            break
    return replace(training_set, penalty=best_penalty)


def _validate_penalty(
    training: SvmTrainingSet, validation: SvmTrainingSet
) -> tuple[float, float, float]:
    """Fit on `training`, and return the hinge loss, accuracy and macro-F1 on `validation`."""
    kernel, codes = training.build_kernel(training.is_varying), np.arange(len(training.classes))
    problems = [training.build_problem(code, kernel) for code in codes.tolist()]
    decisions = np.column_stack(
        [solve_svm(problem).compute_decisions(problem, validation.encoded) for problem in problems]
    )
    expected, predicted = validation.class_codes, decisions.argmax(axis=1)
    return (
        compute_hinge_loss(decisions, expected[:, None] == codes),
        float((predicted == expected).mean()),
        float(f1_score(expected, predicted, average="macro", zero_division=0)),
    )
