"""Performance-based ranking: remove each feature, refit, and apply a rule table to the changes.

Features that carry the same information all appear unimportant when they are removed one at a
time. A second step, joint ablation, therefore removes such features cumulatively.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.stats import rankdata

from picket.training.core.parallel import parallel_map
from picket.training.core.progress import ProgressCallback
from picket.training.data.schema import Schema
from picket.training.ranking.ablation import (
    MIN_DECISION_CHANGE,
    AblationExperiment,
    AblationResult,
    Fold,
    FoldEvaluator,
    NetworkEvaluator,
    SvmEvaluator,
)
from picket.training.ranking.options import RankingOptions, load_rule_table
from picket.training.ranking.results import AblationEvidence, ImportanceLevel, RankedFeature
from picket.training.ranking.rules import RuleTable
from picket.training.svm.training_set import SvmTrainingSet

CorrelatedGroup = list[int]
"""The indices of features that are almost perfectly correlated; often a single feature."""

MIN_GROUP_CORRELATION = 0.99
"""The minimum Spearman correlation. Being rank-based, it ignores units and monotonic scaling."""
SIGNIFICANT_LOSS_INCREASE = 0.02
"""A feature whose removal raises the hinge loss by a larger fraction skips joint ablation."""
_SINGLE_ABLATION_PROGRESS = 0.6
"""The approximate fraction of the running time that precedes joint ablation."""


@dataclass(frozen=True)
class AblationStudy:
    """The inputs of performance-based ranking."""

    training_set: SvmTrainingSet
    folds: tuple[Fold, ...]
    options: RankingOptions
    seed: int


@dataclass(frozen=True)
class JointAblationResult:
    """The effect of removing features in addition to those already found redundant."""

    accuracy_change: float
    loss_change: float
    """The relative change of the hinge loss."""
    is_degraded: bool


@dataclass
class ClassAblations:
    """All results of one class. The mappings are keyed by feature index and omit constants."""

    baseline: AblationResult
    single: dict[int, AblationResult]
    joint: dict[int, JointAblationResult] = field(default_factory=dict)


def rank_by_performance(
    study: AblationStudy, class_codes: Sequence[int], progress: ProgressCallback
) -> dict[str, tuple[RankedFeature, ...]]:
    """Return the ranked features of each class in `class_codes`, keyed by class name."""
    training_set, options = study.training_set, study.options
    rules = load_rule_table(options.effective_rules)
    stage = f"Ranking by performance ({options.classifier})"
    progress(stage, 0.0)
    experiments = list(parallel_map(partial(_build_experiment, study), class_codes))

    features: list[int] = np.flatnonzero(training_set.is_varying).tolist()
    tasks = list(product(range(len(experiments)), [None, *features]))
    task_results = parallel_map(partial(_run_single_ablation, experiments), tasks)
    results: dict[tuple[int, int | None], AblationResult] = {}
    for task, result in zip(tasks, task_results, strict=True):
        results[task] = result
        progress(stage, _SINGLE_ABLATION_PROGRESS * len(results) / len(tasks))
    ablations = []
    for index in range(len(experiments)):
        single = {feature: results[index, feature] for feature in features}
        ablations.append(ClassAblations(results[index, None], single))

    groups = group_correlated_features(training_set)
    if rules.has_condition_on("together"):
        run_task = partial(_run_joint_ablation, experiments, groups)
        for index, joint in enumerate(parallel_map(run_task, enumerate(ablations))):
            ablations[index].joint = joint
            fraction = (index + 1) / len(ablations)
            progress(stage, _SINGLE_ABLATION_PROGRESS + (1 - _SINGLE_ABLATION_PROGRESS) * fraction)
    progress(stage, 1.0)
    return {
        training_set.classes[code]: _assign_levels(
            class_ablations, training_set.schema, groups, rules, options.tolerance
        )
        for code, class_ablations in zip(class_codes, ablations, strict=True)
    }


def group_correlated_features(training_set: SvmTrainingSet) -> list[CorrelatedGroup]:
    """Partition the varying features into groups linked by `MIN_GROUP_CORRELATION`."""
    features = np.flatnonzero(training_set.is_varying)
    values = training_set.encoded[:, features].astype(np.float64)
    for column in np.flatnonzero(training_set.is_category[features]):
        # Coding by first occurrence gives equal codes to columns that differ only in their names.
        _, first_rows, codes = np.unique(values[:, column], return_index=True, return_inverse=True)
        values[:, column] = first_rows[codes]
    # A feature that is constant in this sample has NaN correlations, and forms its own group.
    with np.errstate(invalid="ignore"):
        correlations = np.atleast_2d(np.corrcoef(rankdata(values, axis=0), rowvar=False))
    group_count, group_ids = connected_components(np.abs(correlations) >= MIN_GROUP_CORRELATION)
    return [features[group_ids == group_id].tolist() for group_id in range(group_count)]


def _build_experiment(study: AblationStudy, class_code: int) -> AblationExperiment:
    training_set = study.training_set
    evaluators: tuple[FoldEvaluator, ...] = tuple(
        NetworkEvaluator(training_set, class_code, fold, study.seed)
        if study.options.classifier == "network"
        else SvmEvaluator(training_set, class_code, fold)
        for fold in study.folds
    )
    test_indices = np.concatenate([fold.test_indices for fold in study.folds])
    is_positive = training_set.class_codes[test_indices] == class_code
    return AblationExperiment(evaluators, is_positive, training_set.is_varying, study.options)


def _run_single_ablation(
    experiments: Sequence[AblationExperiment], task: tuple[int, int | None]
) -> AblationResult:
    """Evaluate one experiment without one feature, or with all features if that is None."""
    index, feature = task
    return experiments[index].evaluate_without_features([] if feature is None else [feature])


def _run_joint_ablation(
    experiments: Sequence[AblationExperiment],
    groups: Sequence[CorrelatedGroup],
    task: tuple[int, ClassAblations],
) -> dict[int, JointAblationResult]:
    """Remove groups cumulatively, restoring each one whose removal degrades the classifier.

    Groups with the lowest loss are removed first. They are removed in batches, and a batch that
    degrades the classifier is bisected, which needs far fewer fits than one per group.

    Returns:
        The result of each feature's last removal, keyed by feature index.
    """
    index, ablations = task
    experiment, baseline, single = experiments[index], ablations.baseline, ablations.single
    tolerance = experiment.options.tolerance
    joint: dict[int, JointAblationResult] = {}
    correlated_groups, candidates = [], []
    for group in sorted(groups, key=partial(_get_max_loss, single)):
        result = single[group[0]]
        comparison = _compare_results(result, baseline, baseline.hinge_loss, tolerance)
        if len(group) > 1:
            correlated_groups.append(group)
        elif comparison.is_degraded and comparison.loss_change > SIGNIFICANT_LOSS_INCREASE:
            joint[group[0]] = comparison
        elif result.compute_directions(baseline, tolerance)["accuracy"] != "down":
            candidates.append(group)

    removed: list[int] = []
    # Compare with the best result so far, or a gain from removing noise would mask a later loss.
    best, min_loss = baseline, baseline.hinge_loss
    # Correlated groups are popped last and one at a time: single ablation cannot measure them.
    stack = [*([group] for group in reversed(correlated_groups)), *_bisect_batch(candidates)]
    while stack:
        batch = stack.pop()
        features = [feature for group in batch for feature in group]
        result = experiment.evaluate_without_features(removed + features)
        comparison = _compare_results(result, best, min_loss, tolerance)
        joint.update(dict.fromkeys(features, comparison))
        if not comparison.is_degraded:
            removed += features
            best = result if result.error_count <= best.error_count else best
            min_loss = min(min_loss, result.hinge_loss)
        elif len(batch) > 1:
            stack += _bisect_batch(batch)
    return joint


def _get_max_loss(results: Mapping[int, AblationResult], group: CorrelatedGroup) -> float:
    return max(results[feature].hinge_loss for feature in group)


def _compare_results(
    result: AblationResult, best: AblationResult, min_loss: float, tolerance: float
) -> JointAblationResult:
    """Compare `result` with `best`. Omitting the noise allowance favours keeping a feature."""
    loss_increase = result.hinge_loss - min_loss
    new_count, corrected_count = result.count_flipped_predictions(best)
    has_more_errors = new_count - corrected_count > tolerance * best.error_count
    return JointAblationResult(
        accuracy_change=result.accuracy - best.accuracy,
        loss_change=loss_increase / max(min_loss, 1),
        is_degraded=has_more_errors or loss_increase > MIN_DECISION_CHANGE,
    )


def _bisect_batch(batch: Sequence[CorrelatedGroup]) -> list[Sequence[CorrelatedGroup]]:
    """Return the non-empty halves in reverse order, so that a stack pops the first half first."""
    middle = len(batch) // 2
    return [half for half in (batch[middle:], batch[:middle]) if half]


def _assign_levels(
    ablations: ClassAblations,
    schema: Schema,
    groups: Sequence[CorrelatedGroup],
    rules: RuleTable,
    tolerance: float,
) -> tuple[RankedFeature, ...]:
    """Apply the rules, and sort the features by level, then accuracy loss, then hinge loss."""
    baseline = ablations.baseline
    group_by_feature = {feature: group for group in groups for feature in group}
    entries = []
    for index, feature in enumerate(schema.features):
        single, joint = ablations.single.get(index, baseline), ablations.joint.get(index)
        directions = single.compute_directions(baseline, tolerance)
        is_degraded = joint.is_degraded if joint else directions["accuracy"] == "down"
        directions["together"] = "down" if is_degraded else "unchanged"
        level, rule = rules.assign_level(directions)
        if is_constant := index not in ablations.single:
            level, rule = "unimportant", "constant"
        is_unchanged = directions["accuracy"] == "unchanged"
        accuracy_loss = 0.0 if is_unchanged else baseline.accuracy - single.accuracy
        if joint and is_degraded:
            accuracy_loss = max(0.0, accuracy_loss, -joint.accuracy_change)
        group = group_by_feature.get(index, ())
        correlated_features = tuple(schema.names[other] for other in group if other != index)
        evidence = _build_evidence(rule, baseline, single, joint, correlated_features)
        entry = RankedFeature(feature.name, feature.number, 0, level, 100 * accuracy_loss, evidence)
        level_index = get_args(ImportanceLevel).index(level)
        sort_key = level_index, -accuracy_loss, is_constant, -single.hinge_loss, index
        entries.append((sort_key, entry))
    return tuple(replace(entry, rank=rank) for rank, (_, entry) in enumerate(sorted(entries), 1))


def _build_evidence(
    rule: str,
    baseline: AblationResult,
    single: AblationResult,
    joint: JointAblationResult | None,
    correlated_features: tuple[str, ...],
) -> AblationEvidence:
    return AblationEvidence(
        rule=rule,
        accuracy=single.accuracy,
        accuracy_change=single.accuracy - baseline.accuracy,
        false_positive_rate=single.false_positive_rate,
        false_positive_change=single.false_positive_rate - baseline.false_positive_rate,
        false_negative_rate=single.false_negative_rate,
        false_negative_change=single.false_negative_rate - baseline.false_negative_rate,
        training_cost_change=_compute_relative_change(single.training_cost, baseline.training_cost),
        testing_cost_change=_compute_relative_change(single.testing_cost, baseline.testing_cost),
        accuracy_change_together=joint.accuracy_change if joint else None,
        loss_change_together=joint.loss_change if joint else None,
        twins=correlated_features,
    )


def _compute_relative_change(value: float, baseline: float) -> float:
    return value / baseline - 1 if baseline else 0.0
