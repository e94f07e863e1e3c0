"""Training of connection models, and cross-validation over attack types.

A table with attack labels gives feature rankings, SVMs and a SOM. Any other table is a baseline:
its probable attacks are removed, and only a SOM is fitted.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from picket.training.connections.calibration import (
    MAX_HOLDOUT_ROWS,
    HoldoutSplit,
    build_remaining_folds,
    calibrate_alarm_rules,
    calibrate_soms,
    split_by_time,
    split_holdout,
)
from picket.training.connections.card import Cluster, ModelCard
from picket.training.connections.drift import DriftReference
from picket.training.connections.evaluation import evaluate_model
from picket.training.connections.model import BASELINE_CLASSES, ConnectionModel, RowFingerprints
from picket.training.connections.options import TrainingOptions
from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.sampling import draw_stratified_sample, find_distinct_rows
from picket.training.data.table import Labels, Table
from picket.training.data.verdicts import Detector
from picket.training.ranking.ranker import rank_features
from picket.training.ranking.results import FeatureChoice, Ranking
from picket.training.ranking.selection import select_feature_sets
from picket.training.som.fitting import build_two_level_map, train_grid
from picket.training.som.model import SelfOrganisingMap, WeightedEncoder, fit_weighted_encoder
from picket.training.som.outliers import cluster_rows
from picket.training.som.trainer import Exemplars
from picket.training.svm.fitting import fit_svm
from picket.training.svm.model import OneVsRestSvm

MIN_NORMAL_ROWS = 10
MIN_HOLDOUT_ALARMS = 10
"""A threshold that fewer holdout rows exceed is too noisy, so the baseline is cross-validated."""
MAX_SVM_ROWS = 400_000
"""The size of the stratified sample for the rankings and the SVMs. The SOM uses all rows."""
MAX_OUTLIER_FRACTION = 0.1
"""A baseline with more outliers than this is considered diverse, not contaminated."""
CLUSTER_SAMPLE_SIZE = 300
MAX_CLUSTER_FEATURES, MAX_CATEGORICAL_CLUSTER_FEATURES = 5, 3
"""The number of features that describe a cluster in the model card."""
VALIDATION_BATCH_SIZE = 50_000
ATTACK_TYPE_FOLD_COUNT = 4
RECORDED_LIBRARIES = ("picket-ids", "numpy", "numba", "scikit-learn")


@dataclass(frozen=True)
class BaselineSelection:
    """The rows of a baseline that represent normal traffic, with details for the model card."""

    is_selected: NDArray[np.bool_]
    clusters: tuple[Cluster, ...] = ()
    notes: tuple[str, ...] = ()

    def compute_remaining_budget(self, budget: float) -> float:
        """Subtract the fraction of removed rows from `budget`, leaving at least half of it.

        A fraction below `budget` may be rare normal traffic, which will cause false alarms. A
        larger fraction is assumed to be attacks, and is not subtracted.
        """
        outlier_fraction = sum(cluster.share * cluster.trimmed_share for cluster in self.clusters)
        return max(budget - outlier_fraction, budget / 2) if outlier_fraction < budget else budget


@dataclass(frozen=True)
class UnseenTypeResult:
    """The detection rates for an attack type that was withheld from training."""

    name: str
    rows: int
    detection_rates: dict[Detector, float]


@dataclass(frozen=True)
class UnseenAttackReport:
    """The result of `evaluate_unseen_attacks`."""

    types: tuple[UnseenTypeResult, ...]
    mean_detection_rates: dict[Detector, float]
    """The unweighted mean over types, so that high-volume attacks do not dominate it."""
    false_alarm_rates: dict[Detector, float]


def train_connection_model(
    table: Table, options: TrainingOptions, progress: ProgressCallback = ignore_progress
) -> ConnectionModel:
    """Fit a model on `table`, then calibrate and validate it on rows held out from fitting."""
    progress("Finding distinct rows", 0)
    rng = np.random.default_rng(options.seed)
    labels = _get_training_labels(table, options)
    is_labelled, is_supervised = table.labels is not None, bool(labels.codes.any())
    attack_types = table.attack_types if is_supervised else None
    table = replace(table, labels=labels, attack_types=attack_types)
    distinct_indices, occurrence_counts = find_distinct_rows(table)
    progress("Finding distinct rows", 1)

    baseline = BaselineSelection(np.ones(len(table), bool))
    if not is_supervised:
        progress("Clustering the baseline", 0)
        baseline = select_baseline(table, options, is_labelled=is_labelled)
        _require_normal_rows(int(baseline.is_selected.sum()), int((~baseline.is_selected).sum()))
        progress("Clustering the baseline", 1)
    budget = options.false_alarm_budget
    if not is_supervised and table.is_detected is not None:
        splits = split_by_time(np.flatnonzero(baseline.is_selected))
    else:
        indices = np.repeat(
            distinct_indices, occurrence_counts * baseline.is_selected[distinct_indices]
        )
        splits = [split_holdout(indices, labels, attack_types, rng)]
    split = splits[0]

    sample_indices = draw_stratified_sample(labels.codes[split.fitted], MAX_SVM_ROWS, rng)
    sample = table.take_rows(split.fitted[sample_indices])
    rankings, feature_choice, svms = (
        _fit_svms(sample, options, progress) if is_supervised else ((), None, None)
    )
    if not is_supervised and len(splits) == 1 and len(split.held_out) * budget < MIN_HOLDOUT_ALARMS:
        splits += build_remaining_folds(split, rng)
    som = _fit_som(table, splits, baseline, fit_weighted_encoder(sample), options, rng, progress)

    progress("Calibrating", 0)
    holdout = table.take_rows(split.held_out)
    normal_holdout_count = sum(int(np.sum(labels.codes[fold.held_out] == 0)) for fold in splits)
    notes = (
        *baseline.notes,
        *_build_budget_notes(normal_holdout_count, budget),
        *dict.fromkeys(note for ranking in rankings for note in ranking.notes),
    )
    model = ConnectionModel(
        schema=table.schema,
        classes=labels.names,
        rankings=rankings,
        feature_choice=feature_choice,
        svms=svms,
        som=som,
        alarm_rules=calibrate_alarm_rules(som, svms, holdout, budget),
        drift_reference=DriftReference.from_table(table),
        training_fingerprints=RowFingerprints.from_rows(table.values, np.unique(split.fitted)),
        card=ModelCard(
            options=options,
            seed=options.seed,
            rows=len(table),
            distinct_rows=len(distinct_indices),
            data_sha256=_compute_data_sha256(table.values, labels),
            libraries={name: version(name) for name in RECORDED_LIBRARIES},
            synthetic=options.synthetic,
            attack_types=_list_attack_types(attack_types, labels),
            notes=notes,
            validation=None,
            clusters=baseline.clusters,
        ),
    )
    # A baseline is validated on every row: the removed rows will be flagged like any others.
    batches = (
        table.take_rows(slice(start, start + VALIDATION_BATCH_SIZE))
        for start in range(0, len(table), VALIDATION_BATCH_SIZE)
    )
    validation = evaluate_model(model, [holdout] if is_supervised else batches)
    progress("Calibrating", 1)
    # Validation measures overlap with the fitted rows; later evaluations, with all training rows.
    return replace(
        model,
        training_fingerprints=RowFingerprints.from_rows(table.values, distinct_indices),
        card=replace(model.card, validation=validation),
    )


def select_baseline(
    table: Table, options: TrainingOptions, *, is_labelled: bool
) -> BaselineSelection:
    """Cluster `table`, and deselect its probable attacks and `options.exclude_clusters`.

    In a sensor's log, probable attacks are the rows that the behaviour detectors identified. Other
    tables have no hosts or times, so their outliers are used. Rows that are labelled normal or are
    in `options.keep_clusters` remain selected.
    """
    clustering = cluster_rows(table, options.seed)
    cluster_ids = clustering.cluster_ids
    cluster_count = int(cluster_ids.max())
    for number in (*options.exclude_clusters, *options.keep_clusters):
        if number > cluster_count:
            raise InputError(
                f"cluster {number} does not exist; the highest cluster number is {cluster_count}",
                code="unknown_cluster",
                cluster=number,
            )
    is_excluded = np.isin(cluster_ids, options.exclude_clusters)
    is_trusted = np.isin(cluster_ids, options.keep_clusters) | is_labelled
    is_suspect = clustering.is_outlier if table.is_detected is None else table.is_detected
    is_trimmed = is_suspect & ~is_excluded & ~is_trusted
    notes = []
    if table.is_detected is not None:
        if is_trimmed.any():
            notes.append(
                f"Removed {is_trimmed.sum():,} of the connections ({is_trimmed.mean():.2%}), which "
                "the behaviour detectors identified as attacks. Those that the model flags count "
                "towards its reported false-alarm rate."
            )
    elif is_trimmed.mean() > MAX_OUTLIER_FRACTION:
        notes.append(
            f"More than {MAX_OUTLIER_FRACTION:.0%} of the rows are outliers, so the traffic is too "
            "diverse to identify attacks in it. No outlier was removed."
        )
        is_trimmed[:] = False
    elif is_trimmed.any():
        notes.append(
            f"Removed {is_trimmed.sum():,} outlier rows ({is_trimmed.mean():.2%}) as probable "
            "attacks. Similar records will be flagged regardless of the false-alarm budget."
        )
    clusters = []
    for number, features in enumerate(_describe_clusters(table, cluster_ids), 1):
        is_member = cluster_ids == number
        clusters.append(
            Cluster(
                number,
                rows=int(is_member.sum()),
                share=float(is_member.mean()),
                traits=features,
                trimmed_share=float(is_trimmed[is_member].mean()),
                excluded=number in options.exclude_clusters,
            )
        )
    return BaselineSelection(~(is_trimmed | is_excluded), tuple(clusters), tuple(notes))


def evaluate_unseen_attacks(
    table: Table, options: TrainingOptions, progress: ProgressCallback = ignore_progress
) -> UnseenAttackReport:
    """Estimate detection rates for new attack types by cross-validation over the types in `table`.

    Each fold's model is tested on attack types and normal rows that it was not trained on.
    """
    folds = _assign_attack_type_folds(table, np.random.default_rng(options.seed))
    fold_count = int(folds.max()) + 1
    results: dict[str, UnseenTypeResult] = {}
    false_alarm_rates: dict[Detector, list[float]] = {}
    for fold in range(fold_count):
        progress("Cross-validating over attack types", fold / fold_count)
        model = train_connection_model(table.take_rows(folds != fold), options)
        test_table = table.take_rows(folds == fold)
        for detector in model.detectors:
            evaluation = evaluate_model(model, [test_table], detector)
            false_alarm_rates.setdefault(detector, []).append(evaluation.false_alarm_rate or 0.0)
            for result in evaluation.attack_types:
                results.setdefault(result.name, UnseenTypeResult(result.name, result.rows, {}))
                results[result.name].detection_rates[detector] = result.detection_rate
    type_rates = [result.detection_rates for result in results.values()]
    return UnseenAttackReport(
        types=tuple(results[name] for name in sorted(results)),
        mean_detection_rates={
            detector: float(np.mean([rates[detector] for rates in type_rates]))
            for detector in false_alarm_rates
        },
        false_alarm_rates={
            detector: float(np.mean(rates)) for detector, rates in false_alarm_rates.items()
        },
    )


def _get_training_labels(table: Table, options: TrainingOptions) -> Labels:
    """Return the labels of `table` if it has attacks, otherwise label every row as normal."""
    labels = table.labels
    if not (labels and labels.codes.any()):
        labels = Labels(BASELINE_CLASSES, np.zeros(len(table), np.int32))
    elif options.exclude_clusters or options.keep_clusters:
        raise InputError(
            "exclude_clusters and keep_clusters require training data without attack labels",
            code="clusters_require_baseline",
        )
    _require_normal_rows(int(np.sum(labels.codes == 0)))
    return labels


def _require_normal_rows(row_count: int, removed_count: int = 0) -> None:
    if row_count < MIN_NORMAL_ROWS:
        removal = f" after removing {removed_count:,} as probable attacks" if removed_count else ""
        raise InputError(
            f"training requires at least {MIN_NORMAL_ROWS} normal rows, but found {row_count}"
            + removal,
            code="too_few_normal_rows",
            row_count=row_count,
        )


def _fit_svms(
    table: Table, options: TrainingOptions, progress: ProgressCallback
) -> tuple[tuple[Ranking, ...], FeatureChoice, OneVsRestSvm]:
    rankings = rank_features(table, options.ranking, options.seed, progress)
    choice = select_feature_sets(table, rankings, options.ranking, options.seed, progress)
    svms = fit_svm(table, feature_sets=choice.sets, seed=options.seed, progress=progress)
    return rankings, choice, svms


def _fit_som(
    table: Table,
    splits: Sequence[HoldoutSplit],
    baseline: BaselineSelection,
    encoder: WeightedEncoder,
    options: TrainingOptions,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> SelfOrganisingMap:
    """Return the calibrated SOM of `splits[0]`. The other splits' SOMs serve only calibration."""
    assert table.labels
    is_outlier = ~baseline.is_selected
    if table.is_detected is not None:
        # A detected attack's connections, such as a beacon's, may each look like normal ones.
        is_outlier &= ~table.is_detected
    outlier_indices = rng.permutation(np.flatnonzero(is_outlier))[:MAX_HOLDOUT_ROWS]
    method, soms = options.map_training, []
    for split in splits:
        split_progress = progress if split is splits[0] else ignore_progress
        indices = np.unique(split.fitted)
        exemplars = Exemplars(encoder, table.values, indices)
        report_progress = partial(split_progress, "Training the map")
        grid = train_grid(exemplars, options.map_size, method, rng, report_progress)
        report_progress = partial(split_progress, "Training second-level maps")
        labels = table.labels.take_rows(indices)
        soms.append(build_two_level_map(grid, labels, method, report_progress))
    budget = baseline.compute_remaining_budget(options.false_alarm_budget)
    soms = calibrate_soms(soms, splits, table, budget)
    if len(outlier_indices):
        # Attack rows that outlier removal missed can form a normal unit, which hides that attack.
        soms = [som.unlabel_outlier_units(table.values[outlier_indices]) for som in soms]
        soms = calibrate_soms(soms, splits, table, budget)
    return soms[0]


def _describe_clusters(
    table: Table, cluster_ids: NDArray[np.intp]
) -> list[dict[str, str | float | None]]:
    """For each cluster, return its most central row's values of the most distinctive features."""
    samples = []
    for number in range(1, cluster_ids.max() + 1):
        member_indices = np.flatnonzero(cluster_ids == number)
        samples.append(member_indices[:: 1 + len(member_indices) // CLUSTER_SAMPLE_SIZE])
    encoder = fit_weighted_encoder(table.take_rows(np.concatenate(samples)))
    cluster_points = [encoder.encode_rows(table.values[indices]) for indices in samples]
    global_centre = np.mean([points.mean(axis=0) for points in cluster_points], axis=0)
    descriptions = []
    for indices, points in zip(samples, cluster_points, strict=True):
        median = np.median(points, axis=0)
        central_row = int(indices[np.abs(points - median).sum(axis=1).argmin()])
        deviations = np.add.reduceat(np.square(median - global_centre), encoder.column_offsets)
        order = np.argsort(-deviations, kind="stable")
        # Categorical features come first, because they identify the kind of traffic best.
        is_categorical = encoder.column_counts[order] > 1
        categorical_features = order[is_categorical][:MAX_CATEGORICAL_CLUSTER_FEATURES]
        features = [*categorical_features, *order[~is_categorical]][:MAX_CLUSTER_FEATURES]
        descriptions.append(
            {
                table.schema.names[feature]: _to_json_value(table.get_value(central_row, feature))
                for feature in features
            }
        )
    return descriptions


def _to_json_value(value: str | float | None) -> str | float | None:
    """Convert infinity, which JSON cannot represent, to a string."""
    return str(value) if isinstance(value, float) and np.isinf(value) else value


def _build_budget_notes(normal_holdout_count: int, budget: float) -> list[str]:
    """Return a warning if there are too few normal holdout rows to calibrate for `budget`."""
    if normal_holdout_count + 1 >= 1 / budget:
        return []
    return [
        f"Only {normal_holdout_count} normal rows could be held out, but a false-alarm budget of "
        f"{budget:g} requires {1 / budget:,.0f}. Expect false alarms on about 1 in "
        f"{normal_holdout_count + 1} normal records."
    ]


def _list_attack_types(attack_types: Labels | None, labels: Labels) -> tuple[str, ...]:
    if not attack_types:
        return ()
    codes = np.unique(attack_types.codes[labels.codes > 0])
    return tuple(attack_types.names[code] for code in codes)


def _compute_data_sha256(values: NDArray[np.float64], labels: Labels) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(values).data)
    digest.update(labels.codes.tobytes())
    return digest.hexdigest()


def _assign_attack_type_folds(table: Table, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return each row's fold: round-robin by attack type within a class, random if normal."""
    types = table.attack_types or table.labels
    if not (table.labels and types):
        raise InputError(
            "cross-validation over attack types requires labelled rows", code="labels_required"
        )
    is_attack = table.labels.codes > 0
    type_codes, first_indices = np.unique(types.codes[is_attack], return_index=True)
    if len(type_codes) < 2:
        raise InputError(
            f"cross-validation requires at least 2 attack types, but found {len(type_codes)}",
            code="too_few_attack_types",
        )
    fold_count = min(ATTACK_TYPE_FOLD_COUNT, len(type_codes))
    class_order = np.argsort(table.labels.codes[is_attack][first_indices], kind="stable")
    fold_by_type = np.zeros(len(types.names), np.int64)
    fold_by_type[type_codes[class_order]] = np.arange(len(type_codes)) % fold_count
    return np.where(is_attack, fold_by_type[types.codes], rng.integers(fold_count, size=len(table)))
