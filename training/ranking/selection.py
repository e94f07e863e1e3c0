"""Selects the features of each class's SVM: a named set, or the smallest that passes validation."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from sklearn.metrics import f1_score

from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.sampling import (
    draw_stratified_sample,
    find_distinct_rows,
    split_stratified,
)
from picket.training.data.schema import Schema
from picket.training.data.table import Table
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.results import (
    FeatureChoice,
    FeatureSetTrial,
    ImportanceLevel,
    RankedFeature,
    Ranking,
    RankingMethod,
)
from picket.training.svm.fitting import FeatureSets, fit_training_set, prepare_training_set
from picket.training.svm.training_set import (
    SvmTrainingSet,
    compute_strata,
    require_multiclass_labels,
)

CANDIDATE_SETS = (
    "important",
    "important-secondary",
    "union",
    "svdf-important",
    "svdf-important-secondary",
    "svdf-union",
)
MIN_VALIDATION_ERRORS = 10
CONSERVATIVE_SET = "svdf-important-secondary"
"""The only candidate if there are too few validation errors to distinguish the sets."""
MAX_TRAINING_ROWS, MAX_VALIDATION_ROWS = 4000, 20_000
ATTACK_TYPE_FOLD_COUNT = 3
_STAGE = "Choosing feature sets"

PUBLISHED_ROW_COUNT = 5092
# The KDD-99 feature numbers that slides 18 and 29 of Mukkamala and Sung list as important and as
# secondary. All others are unimportant, as are those that slide 18 lists at two levels: only that
# interpretation gives the set sizes on slides 20 to 22.
_PUBLISHED_FEATURES: dict[RankingMethod, dict[str, tuple[str, str]]] = {
    "performance": {
        "normal": (
            "1,3,5,6,8-10,14,15,17,20-23,25-29,33,35,36,38,39,41",
            "2,4,7,11,12,16,18,19,24,30,31,34,37,40",
        ),
        "probe": ("3,5,6,23,24,32,33", "1,4,7-9,12-19,21,22,25-28,34,35,38-41"),
        "dos": ("1,3,5,6,8,23-28,32,33,35,36,38-41", "2,7,9-11,14,17,20,22,29,30,34,37"),
        "u2r": ("5,6,15,16,18,25,32,33", "7,8,11,13,17,19-24,26,30,36-39"),
        "r2l": ("3,5,6,24,32,33", "2,4,7-19,21-23,26-31,34-37,39-41"),
    },
    "svdf": {
        "normal": ("2,3,4,6,10,12,23,29,32,33,34,36", "1,5,7-9,11,13-22,24-28,30,31,35,37-41"),
        "probe": ("2,4,5,23,24,33", "1,3,6-22,25-32,34-41"),
        "dos": ("23,24,25,26,36,38,39", "1-22,27-35,40,41"),
        "u2r": ("1,2,4,5,12,29,34", "3,6-11,13-28,30-33,35-41"),
        "r2l": ("1,3,32", "2,4-31,33-41"),
    },
}


def select_feature_sets(
    table: Table,
    rankings: Sequence[Ranking],
    options: RankingOptions,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> FeatureChoice:
    """Return the feature set that `options.feature_set` names.

    For `auto`, this is the smallest candidate whose validation metrics are all within
    `options.tolerance` of those with all features, or all features if there is none.
    """
    classes = require_multiclass_labels(table).names
    if options.feature_set != "auto":
        return _select_named_set(options.feature_set, rankings, table.schema, classes)
    all_features = resolve_feature_sets("all", rankings, table.schema, classes)
    if not any(ranking.classes for ranking in rankings):
        return FeatureChoice("all", all_features)

    progress(_STAGE, 0.0)
    validator = FeatureSetValidator(table, seed)
    trials, selected_name = [validator.run_trial("all", all_features)], "all"
    error_count = round((1 - trials[0].accuracy) * len(validator.validation))
    candidates: dict[str, dict[str, tuple[str, ...]]] = {}
    for name in CANDIDATE_SETS if error_count >= MIN_VALIDATION_ERRORS else [CONSERVATIVE_SET]:
        sets = all_features | resolve_feature_sets(name, rankings, table.schema, classes)
        if sets != all_features and sets not in candidates.values():
            candidates[name] = sets
    for name in sorted(candidates, key=lambda name: _compute_mean_size(candidates[name])):
        trials.append(validator.run_trial(name, candidates[name]))
        progress(_STAGE, len(trials) / (len(candidates) + 2))
        if _is_worse(trials[-1], trials[0], options.tolerance):
            continue
        # Held-out attack types take three more fits, so only passing candidates are measured.
        if trials[0].unseen_detection_rate is None:
            trials[0] = validator.add_unseen_detection_rate(trials[0], all_features)
        trials[-1] = validator.add_unseen_detection_rate(trials[-1], candidates[name])
        if not _is_worse(trials[-1], trials[0], options.tolerance):
            selected_name = name
            break
    progress(_STAGE, 1.0)
    return FeatureChoice(selected_name, candidates.get(selected_name, all_features), tuple(trials))


def resolve_feature_sets(
    name: str, rankings: Sequence[Ranking], schema: Schema, classes: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Return each class's features, in schema order, for a `FeatureSetName` other than `auto`.

    A class is omitted if it is unranked or its set is empty.
    """
    if name == "all":
        return dict.fromkeys(classes, schema.names)
    method: RankingMethod = "svdf" if "svdf" in name else "performance"
    if name.startswith("paper"):
        ranking = build_published_ranking(method, schema)
    else:
        ranking = next(ranking for ranking in rankings if ranking.method == method)
    levels: list[ImportanceLevel] = ["important"]
    if "secondary" in name:
        levels.append("secondary")
    sets = {
        class_name: set(ranking.get_features(class_name, *levels))
        for class_name in classes
        if class_name in ranking.classes
    }
    if name.endswith("union"):
        sets = dict.fromkeys(sets, set().union(*sets.values()))
    return {
        class_name: tuple(feature for feature in schema.names if feature in selected)
        for class_name, selected in sets.items()
        if selected
    }


def build_published_ranking(method: RankingMethod, schema: Schema) -> Ranking:
    """Return Mukkamala and Sung's levels for the features of a KDD-99 schema, with scores of 0."""
    if schema.source != "kdd":
        raise InputError(
            "Mukkamala and Sung's feature sets require KDD-99's columns, but the data's source "
            f"is {schema.source!r}",
            code="kdd_data_required",
        )
    classes = {}
    for class_name, number_ranges in _PUBLISHED_FEATURES[method].items():
        important, secondary = map(_parse_number_ranges, number_ranges)
        levels: dict[int, ImportanceLevel] = {
            feature.number: "unimportant" for feature in schema.features
        }
        levels.update(dict.fromkeys(secondary, "secondary"))
        levels.update(dict.fromkeys(important, "important"))
        # The levels' alphabetical order is also their order of importance.
        features = sorted(schema.features, key=lambda feature: levels[feature.number])
        classes[class_name] = tuple(
            RankedFeature(feature.name, feature.number, rank, levels[feature.number], 0.0)
            for rank, feature in enumerate(features, 1)
        )
    return Ranking(method, "svm", PUBLISHED_ROW_COUNT, classes)


class FeatureSetValidator:
    """Measures feature sets on a stratified split of a labelled table's distinct rows."""

    def __init__(self, table: Table, seed: int) -> None:
        rng = np.random.default_rng([seed, 1])
        distinct_indices, _ = find_distinct_rows(table)
        strata = compute_strata(table)[distinct_indices]
        halves = split_stratified(strata, 0.5, rng)
        self.training, self.validation = (
            table.take_rows(distinct_indices[half[draw_stratified_sample(strata[half], size, rng)]])
            for half, size in zip(halves, (MAX_TRAINING_ROWS, MAX_VALIDATION_ROWS), strict=True)
        )
        self._training_set = prepare_training_set(self.training, seed)
        self._seed = seed

    def run_trial(self, name: str, sets: FeatureSets) -> FeatureSetTrial:
        """Fit SVMs with `sets`, and return their metrics on the validation rows."""
        svm = fit_training_set(self._training_set, sets)
        assert self.validation.labels
        expected = self.validation.labels.codes
        predicted = svm.compute_decisions(self.validation.values).argmax(axis=1)
        is_false_alarm = predicted[expected == 0] != 0
        return FeatureSetTrial(
            name,
            mean_features=_compute_mean_size(sets),
            scoring_work=sum(
                len(group.support_vectors) * len(group.kernel.feature_indices)
                for group in svm.groups
            ),
            accuracy=float((predicted == expected).mean()),
            macro_f1=float(f1_score(expected, predicted, average="macro", zero_division=0)),
            false_alarm_rate=int(is_false_alarm.sum()) / max(len(is_false_alarm), 1),
        )

    def add_unseen_detection_rate(
        self, trial: FeatureSetTrial, sets: FeatureSets
    ) -> FeatureSetTrial:
        """Return `trial` with the mean detection rate of attack types held out of training."""
        rates = []
        for training_set, unseen_tables in self._attack_type_folds:
            svm = fit_training_set(training_set, sets)
            for table in unseen_tables:
                rates.append((svm.compute_decisions(table.values).argmax(axis=1) != 0).mean())
        return replace(trial, unseen_detection_rate=float(np.mean(rates)) if rates else None)

    @cached_property
    def _attack_type_folds(self) -> list[tuple[SvmTrainingSet, list[Table]]]:
        """Per fold: a training set without some attack types, and each type's validation rows."""
        training, validation = self.training, self.validation
        assert training.labels and validation.labels
        training_types = (training.attack_types or training.labels).codes
        validation_types = (validation.attack_types or validation.labels).codes
        attack_types = np.unique(validation_types[validation.labels.codes != 0])
        folds = []
        for index in range(ATTACK_TYPE_FOLD_COUNT):
            held_out_types = attack_types[index::ATTACK_TYPE_FOLD_COUNT]
            is_kept = ~np.isin(training_types, held_out_types)
            if len(held_out_types) and len(np.unique(training.labels.codes[is_kept])) > 1:
                tables = [validation.take_rows(validation_types == code) for code in held_out_types]
                training_set = SvmTrainingSet.from_table(training.take_rows(is_kept), self._seed)
                folds.append((replace(training_set, penalty=self._training_set.penalty), tables))
        return folds


def _select_named_set(
    name: str, rankings: Sequence[Ranking], schema: Schema, classes: Sequence[str]
) -> FeatureChoice:
    sets = resolve_feature_sets(name, rankings, schema, classes)
    if empty_classes := [class_name for class_name in classes if class_name not in sets]:
        message = (
            f"feature_set {name!r} has no features for {', '.join(empty_classes)}; the default, "
            "'auto', uses all features for such a class."
        )
        notes = filter(None, map(rankings[0].get_unranked_note, empty_classes))
        raise InputError(
            " ".join([message, *notes]),
            code="empty_feature_set",
            option="feature_set",
            classes=empty_classes,
        )
    return FeatureChoice(name, sets)


def _is_worse(trial: FeatureSetTrial, baseline: FeatureSetTrial, tolerance: float) -> bool:
    """Whether an error rate or the scoring cost exceeds the baseline's by more than `tolerance`."""
    cost_pairs = [
        (1 - trial.accuracy, 1 - baseline.accuracy),
        (1 - trial.macro_f1, 1 - baseline.macro_f1),
        (trial.false_alarm_rate, baseline.false_alarm_rate),
        (trial.scoring_work, baseline.scoring_work),
    ]
    if trial.unseen_detection_rate is not None and baseline.unseen_detection_rate is not None:
        cost_pairs.append((1 - trial.unseen_detection_rate, 1 - baseline.unseen_detection_rate))
    return any(cost > (1 + tolerance) * baseline_cost for cost, baseline_cost in cost_pairs)


def _compute_mean_size(sets: FeatureSets) -> float:
    return sum(map(len, sets.values())) / len(sets)


def _parse_number_ranges(text: str) -> list[int]:
    """Expand a list such as "1,3-5" to [1, 3, 4, 5]."""
    ranges = [item.split("-") for item in text.split(",")]
    return [number for bounds in ranges for number in range(int(bounds[0]), int(bounds[-1]) + 1)]
