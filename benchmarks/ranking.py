"""Feature ranking against Mukkamala and Sung's slides, a loop of SVC fits and synthetic data."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.svm import SVC

from benchmarks.baseline_svm import create_baseline_svc, encode_baseline_features
from benchmarks.harness import Harness, Measurement
from picket.training.core.progress import ignore_progress
from picket.training.data.encoder import Encoder
from picket.training.data.sources import Source
from picket.training.data.table import Table
from picket.training.loading.tables import read_training_table
from picket.training.papers.svm import draw_published_split, reproduce_tables
from picket.training.ranking.ablation import Fold
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.performance import AblationStudy, rank_by_performance
from picket.training.ranking.ranker import rank_features
from picket.training.ranking.results import RankedFeature
from picket.training.svm.fitting import prepare_training_set
from picket.training.svm.training_set import require_multiclass_labels
from tests.synthetic_tables import INFORMATIVE_FEATURES, generate_ranking_table

RankingsByClass = dict[str, tuple[RankedFeature, ...]]


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    table, _ = read_training_table(
        [Source.from_path(harness.data_directory / "kdd99/kddcup.data_10_percent.gz")]
    )
    for reproduced in reproduce_tables(
        table, range(1 if harness.quick else 5), RankingOptions()
    ).tables[:2]:
        for name, comparison in reproduced.classes.items():
            yield Measurement(
                f"Published split, {reproduced.title.lower()}: accuracy for {name}",
                comparison.ours.accuracy,
                "%",
                "Mukkamala and Sung's slides",
                comparison.printed.accuracy,
                target_ratio=1,
                note=f"recall {comparison.ours.recall:.1f}%, "
                f"{comparison.ours.features:.3g} features",
            )
    training, test = (
        part.take_rows(slice(None, None, 10 if harness.quick else 1))
        for part in draw_published_split(table, 0)
    )
    yield from _compare_with_svc_loop(harness, training, test)
    yield _measure_synthetic_ranking(harness)


def _compare_with_svc_loop(harness: Harness, training: Table, test: Table) -> Iterator[Measurement]:
    results: list[RankingsByClass] = []
    baseline_accuracies: list[float] = []

    def run_ranking() -> None:
        study = _build_study(training, test)
        results.append(
            rank_by_performance(study, range(len(study.training_set.classes)), ignore_progress)
        )

    seconds = harness.time_call(run_ranking, repeat_count=3)
    baseline_seconds = harness.time_call(
        lambda: baseline_accuracies.extend(_run_svc_loop(training, test)), repeat_count=1
    )
    accuracies = [
        entry.evidence.accuracy
        for entries in results[0].values()
        for entry in entries
        if entry.evidence
    ]
    yield Measurement(
        "Performance-based ranking, 41 features and 5 classes",
        seconds,
        "s",
        f"{len(baseline_accuracies)} SVC fits",
        baseline_seconds,
        better="lower",
        target_ratio=5,
        note=f"mean accuracy {np.mean(accuracies):.2%}, "
        f"the RBF SVCs' {np.mean(baseline_accuracies):.2%}",
    )
    yield Measurement(
        "Largest gap in accuracy to an SVC fit with the same kernel",
        100 * max(_compute_accuracy_gaps(_build_study(training, test), results[0])),
        "points",
        better="lower",
        target=0.03,
        note="each class's ten best features; 0.03 is two test rows",
    )
    identical_percent = 100 * np.mean([result == results[0] for result in results[1:]])
    yield Measurement(
        "Repeated rankings that equal the first", float(identical_percent), "%", target=100
    )


def _build_study(training: Table, test: Table) -> AblationStudy:
    """Train on one table and test on the other, as `_run_svc_loop` does."""
    rows = prepare_training_set(training, seed=0)
    combined = replace(
        rows,
        encoded=np.concatenate([rows.encoded, rows.scaler.encode_rows(test.values)]),
        class_codes=np.concatenate([rows.class_codes, require_multiclass_labels(test).codes]),
        duplicate_counts=np.concatenate([rows.duplicate_counts, np.ones(len(test), np.intp)]),
    )
    fold = Fold(np.arange(len(rows)), np.arange(len(rows), len(combined)))
    return AblationStudy(combined, (fold,), RankingOptions(), seed=0)


def _run_svc_loop(training: Table, test: Table) -> Iterator[float]:
    encoder, labels, test_labels = (
        Encoder.from_table(training),
        require_multiclass_labels(training),
        require_multiclass_labels(test),
    )
    training_matrix, test_matrix = (
        encode_baseline_features(encoder, training),
        encode_baseline_features(encoder, test),
    )
    for removed_feature in (None, *range(len(training.schema.features))):
        column_mask = encoder.column_features != removed_feature
        for code in range(len(labels.names)):
            svc = create_baseline_svc().fit(training_matrix[:, column_mask], labels.codes == code)
            yield svc.score(test_matrix[:, column_mask], test_labels.codes == code)


def _compute_accuracy_gaps(study: AblationStudy, rankings: RankingsByClass) -> Iterator[float]:
    rows, (fold,) = study.training_set, study.folds
    for code, name in enumerate(rows.classes):
        for entry in rankings[name][:10]:
            kernel = rows.build_kernel(np.array(rows.schema.names) != entry.feature)
            matrix = kernel.compute_matrix(rows.encoded)[:, : len(fold.training_indices)]
            is_member, svc = rows.class_codes == code, SVC(kernel="precomputed")
            svc.fit(
                matrix[fold.training_indices],
                is_member[fold.training_indices],
                rows.row_penalties[fold.training_indices],
            )
            assert entry.evidence
            baseline_accuracy = svc.score(matrix[fold.test_indices], is_member[fold.test_indices])
            yield abs(entry.evidence.accuracy - baseline_accuracy)


def _measure_synthetic_ranking(harness: Harness) -> Measurement:
    is_correct = [
        {entry.feature for entry in ranking.classes["attack"][: len(INFORMATIVE_FEATURES)]}
        == INFORMATIVE_FEATURES
        for seed in range(1 if harness.quick else 5)
        for ranking in rank_features(generate_ranking_table(2000, seed), RankingOptions(), seed)
    ]
    name = "Rankings of synthetic data with the informative features first"
    return Measurement(name, 100 * float(np.mean(is_correct)), "%", target=100)
