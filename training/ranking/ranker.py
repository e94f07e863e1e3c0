"""Ranks a table's features by both of Mukkamala and Sung's methods.

`performance.py` implements the first. The second ranks by the weights of the support vector
decision function (SVDF). With a non-linear kernel, a feature's weight is the standard deviation
of its contribution to the decision value; for a linear SVM on standardised features, that is |w|.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.core.tiles import Float32Array
from picket.training.data.sampling import (
    assign_stratified_folds,
    draw_stratified_sample,
    find_distinct_rows,
    split_stratified,
)
from picket.training.data.schema import Feature
from picket.training.data.table import Table
from picket.training.ranking.ablation import Fold
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.performance import AblationStudy, rank_by_performance
from picket.training.ranking.results import (
    UNRANKED_NOTE_PREFIX,
    ImportanceLevel,
    RankedFeature,
    Ranking,
    RankingAgreement,
    compute_agreement,
)
from picket.training.svm.fitting import fit_training_set, prepare_training_set
from picket.training.svm.model import OneVsRestSvm
from picket.training.svm.training_set import SvmTrainingSet, compute_strata

MAX_SAMPLE_ROWS = 6000
FOLD_COUNT = 3
MAX_ABLATION_SUPPORT_VECTORS = 3000
"""The limit for all classes together. Above it, ablation uses proportionally fewer rows."""
MIN_CLASS_ROWS = 10
"""A ranked class needs this many distinct rows, and as many outside the class."""
SECONDARY_THRESHOLD_FACTOR = 0.1
"""The minimum SVDF weight of a secondary feature, as a fraction of `svdf_threshold`."""
_SVDF_STAGE = "Ranking by SVDF"


@dataclass(frozen=True)
class ClassifierResult:
    """A classifier's metrics for one class with all features, and the important features."""

    accuracy: float
    false_positive_rate: float
    false_negative_rate: float
    important: tuple[str, ...]


@dataclass(frozen=True)
class ClassifierComparison:
    """The performance-based rankings of one class by an SVM and by a neural network."""

    svm: ClassifierResult
    network: ClassifierResult
    agreement: RankingAgreement


def rank_features(
    table: Table,
    options: RankingOptions,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> tuple[Ranking, ...]:
    """Return the performance-based ranking and the SVDF ranking of a labelled table.

    Both use a stratified sample of at most `MAX_SAMPLE_ROWS` distinct rows.
    """
    rng = np.random.default_rng(seed)
    distinct_indices, _ = find_distinct_rows(table)
    strata = compute_strata(table)[distinct_indices]
    sample_indices = distinct_indices[draw_stratified_sample(strata, MAX_SAMPLE_ROWS, rng)]
    sample = prepare_training_set(table.take_rows(sample_indices), seed)
    class_codes, notes = _find_rankable_classes(sample)
    if not class_codes:
        return (
            Ranking("performance", options.classifier, len(sample), {}, notes),
            Ranking("svdf", "svm", len(sample), {}, notes),
        )

    progress(_SVDF_STAGE, 0.0)
    halves = split_stratified(sample.class_codes, 0.5, rng)
    svms = [fit_training_set(sample.select_rows(half), {}) for half in halves]
    by_svdf = {
        sample.classes[code]: _rank_by_svdf(sample, svms, code, options.svdf_threshold)
        for code in class_codes
    }
    progress(_SVDF_STAGE, 1.0)

    ablation_sample = sample.select_rows(slice(_compute_ablation_row_limit(sample, svms)))
    row_folds = assign_stratified_folds(ablation_sample.class_codes, FOLD_COUNT, rng)
    folds = tuple(
        Fold(np.flatnonzero(row_folds != index), np.flatnonzero(row_folds == index))
        for index in range(FOLD_COUNT)
    )
    study = AblationStudy(ablation_sample, folds, options, seed)
    by_performance = rank_by_performance(study, class_codes, progress)
    return (
        Ranking("performance", options.classifier, len(ablation_sample), by_performance, notes),
        Ranking("svdf", "svm", len(sample), by_svdf, notes),
    )


def compare_classifiers(
    table: Table, options: RankingOptions, seed: int, progress: ProgressCallback
) -> tuple[Ranking, dict[str, ClassifierComparison]]:
    """Rank by performance with each classifier. Return the SVM's ranking and the comparisons."""
    svm, _ = rank_features(table, replace(options, classifier="svm"), seed, progress)
    network, _ = rank_features(table, replace(options, classifier="network"), seed, progress)
    return svm, {
        name: ClassifierComparison(
            _summarise_classifier(svm, name), _summarise_classifier(network, name), agreement
        )
        for name, agreement in compute_agreement(svm, network).items()
    }


def _summarise_classifier(ranking: Ranking, class_name: str) -> ClassifierResult:
    # Any feature's metric, minus its change, is the metric with all features.
    evidence = ranking.classes[class_name][0].evidence
    assert evidence
    return ClassifierResult(
        evidence.accuracy - evidence.accuracy_change,
        evidence.false_positive_rate - evidence.false_positive_change,
        evidence.false_negative_rate - evidence.false_negative_change,
        ranking.get_features(class_name, "important"),
    )


def _find_rankable_classes(sample: SvmTrainingSet) -> tuple[list[int], tuple[str, ...]]:
    """Return the codes of the classes with enough rows, and notes on what cannot be ranked."""
    if not sample.is_varying.any():
        return [], ("No class is ranked: every feature is constant.",)
    class_codes, notes = [], []
    for code, row_count in enumerate(sample.count_class_rows()):
        other_count = len(sample) - row_count
        if min(row_count, other_count) >= MIN_CLASS_ROWS:
            class_codes.append(code)
        else:
            notes.append(
                UNRANKED_NOTE_PREFIX.format(class_name=sample.classes[code])
                + f"it has {row_count} distinct rows and the other classes have {other_count}; "
                f"both counts must be at least {MIN_CLASS_ROWS}."
            )
    if constants := np.array(sample.schema.names)[~sample.is_varying].tolist():
        notes.append(f"Constant in the sampled rows, so unimportant: {', '.join(constants)}.")
    return class_codes, tuple(notes)


def _compute_ablation_row_limit(sample: SvmTrainingSet, svms: Sequence[OneVsRestSvm]) -> int:
    """Limit the rows of noisy data, whose many support vectors slow each of hundreds of refits."""
    vector_count = sum(np.count_nonzero(group.coefficients) for svm in svms for group in svm.groups)
    row_limit = len(sample) * MAX_ABLATION_SUPPORT_VECTORS // int(vector_count)
    return max(row_limit, MIN_CLASS_ROWS * len(sample.classes))


def _rank_by_svdf(
    sample: SvmTrainingSet, svms: Sequence[OneVsRestSvm], class_code: int, threshold: float
) -> tuple[RankedFeature, ...]:
    """Rank one class's features. `svms` are two models, each fitted on one half of `sample`."""
    # The class and the rest have equal total weight, so that a rare class's features are found.
    is_positive = sample.class_codes == class_code
    row_weights = 0.5 / np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    uncentred = (svm.groups[0].compute_contributions(sample.encoded, class_code) for svm in svms)
    first, second = (array - np.average(array, axis=0, weights=row_weights) for array in uncentred)
    # Overfitted noise differs between the two models, so their covariance excludes it.
    magnitudes = np.sqrt(np.maximum(np.average(first * second, axis=0, weights=row_weights), 0))
    contributions = row_weights[:, None] * (first + second)
    entries = []
    for rank, index in enumerate(np.argsort(-magnitudes, stable=True), 1):
        feature, score = sample.schema.features[index], float(magnitudes[index])
        sign, category = _compute_sign(feature, sample.encoded[:, index], contributions[:, index])
        level = _assign_svdf_level(score / magnitudes.max() if score else 0.0, threshold)
        entry = RankedFeature(feature.name, feature.number, rank, level, score)
        entries.append(replace(entry, weight=sign * score, category=category))
    return tuple(entries)


def _compute_sign(
    feature: Feature, values: Float32Array, contributions: NDArray[np.float64]
) -> tuple[int, str | None]:
    """Return the sign of a feature's weight, and the category to which it applies, if any.

    For a number, this is the sign of the covariance of its values and contributions. For a
    categorical feature, it is the sign of the category with the largest total contribution.
    """
    if feature.kind == "number" or not feature.categories or not contributions.any():
        return (-1 if (values * contributions).sum() < 0 else 1), None
    totals = np.bincount(values.astype(np.intp), contributions)[: len(feature.categories)]
    code = int(np.abs(totals).argmax())
    return (-1 if totals[code] < 0 else 1), feature.categories[code]


def _assign_svdf_level(relative_weight: float, threshold: float) -> ImportanceLevel:
    if relative_weight >= threshold:
        return "important"
    is_secondary = relative_weight >= threshold * SECONDARY_THRESHOLD_FACTOR
    return "secondary" if is_secondary else "unimportant"
