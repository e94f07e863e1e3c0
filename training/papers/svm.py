"""Reproduces the SVM tables of Mukkamala and Sung's slides on the KDD-99 10% file.

The result classes define the JSON report, so their encoded field names must not change.
"""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass

import msgspec
import numpy as np

from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.schema import Schema
from picket.training.data.table import Table
from picket.training.ranking.options import RankingOptions
from picket.training.ranking.ranker import rank_features
from picket.training.ranking.results import Ranking, RankingMethod
from picket.training.ranking.selection import build_published_ranking, resolve_feature_sets
from picket.training.svm.fitting import prepare_training_set
from picket.training.svm.solver import solve_svm
from picket.training.svm.training_set import SvmTrainingSet, require_multiclass_labels

SPLIT_SIZES = {
    "normal": (1000, 1400),
    "probe": (500, 700),
    "dos": (3002, 4207),
    "u2r": (27, 20),
    "r2l": (563, 563),
}
"""The published number of training rows and test rows of each class."""
_STAGE = "Reproducing Mukkamala and Sung's tables"


@dataclass(frozen=True)
class PublishedTable:
    """One slide's table. Each tuple has one value per class, in the order of `SPLIT_SIZES`."""

    feature_set: str
    title: str
    slide: int
    feature_counts: tuple[int, ...]
    training_seconds: tuple[float, ...]
    testing_seconds: tuple[float, ...]
    accuracies: tuple[float, ...]
    """Percentages."""


PUBLISHED_TABLES = (
    PublishedTable(
        "all",
        "All features",
        slide=19,
        feature_counts=(41,) * 5,
        training_seconds=(7.66, 49.13, 22.87, 3.38, 11.54),
        testing_seconds=(1.26, 2.10, 1.92, 1.05, 1.02),
        accuracies=(99.55, 99.70, 99.25, 99.87, 99.78),
    ),
    PublishedTable(
        "important",
        "Important features",
        slide=20,
        feature_counts=(25, 7, 19, 8, 6),
        training_seconds=(9.36, 37.71, 22.79, 2.56, 8.76),
        testing_seconds=(1.07, 1.87, 1.84, 0.85, 0.73),
        accuracies=(99.59, 99.38, 99.22, 99.87, 99.78),
    ),
    PublishedTable(
        "union",
        "Union of important features",
        slide=21,
        feature_counts=(30,) * 5,
        training_seconds=(7.67, 44.38, 18.64, 3.23, 9.81),
        testing_seconds=(1.02, 2.07, 1.41, 0.98, 1.01),
        accuracies=(99.51, 99.67, 99.22, 99.87, 99.78),
    ),
    PublishedTable(
        "important-secondary",
        "Important and secondary features",
        slide=22,
        feature_counts=(39, 32, 32, 25, 37),
        training_seconds=(8.15, 47.56, 19.72, 2.72, 8.25),
        testing_seconds=(1.22, 2.09, 2.11, 0.92, 1.25),
        accuracies=(99.59, 99.65, 99.25, 99.87, 99.80),
    ),
    PublishedTable(
        "svdf-important",
        "Important features by SVDF",
        slide=30,
        feature_counts=(15, 12, 16, 13, 6),
        training_seconds=(3.73, 41.44, 20.43, 1.82, 3.24),
        testing_seconds=(0.98, 1.63, 1.62, 0.97, 0.98),
        accuracies=(99.56, 99.35, 99.14, 99.87, 99.72),
    ),
    PublishedTable(
        "svdf-union",
        "Union of important features by SVDF",
        slide=31,
        feature_counts=(19,) * 5,
        training_seconds=(4.35, 26.52, 8.64, 2.04, 5.67),
        testing_seconds=(1.03, 1.73, 1.61, 0.18, 1.12),
        accuracies=(99.55, 99.42, 99.19, 99.85, 99.78),
    ),
)


@dataclass(frozen=True)
class SvmMeasurement:
    """The test result of one class against the rest. Accuracy and recall are percentages."""

    features: float
    """The number of features."""
    training_seconds: float
    testing_seconds: float
    accuracy: float
    recall: float | None
    """None for published results, which do not include it."""


class ReproducedRow(msgspec.Struct, frozen=True):
    """The measured and published results of one class."""

    ours: SvmMeasurement
    """Picket's SVM with the features of Picket's ranking."""
    with_published_features: SvmMeasurement | None = msgspec.field(name="talks_features")
    """Picket's SVM with the published features."""
    printed: SvmMeasurement
    """The published result."""


@dataclass(frozen=True)
class ReproducedTable:
    feature_set: str
    title: str
    slide: int
    classes: dict[str, ReproducedRow]


@dataclass(frozen=True)
class ImportantFeatures:
    """The KDD-99 numbers of one class's important features."""

    ours: tuple[int, ...]
    """Ranked as important with at least half of the seeds."""
    printed: tuple[int, ...]
    """Listed as important in the published ranking."""


class SvmReproduction(msgspec.Struct, frozen=True):
    """The complete report. Measurements are means over the seeds."""

    seeds: tuple[int, ...]
    tables: tuple[ReproducedTable, ...]
    important: dict[RankingMethod, dict[str, ImportantFeatures]]
    duplicate_test_fraction: float = msgspec.field(name="test_rows_repeating_training")
    """The fraction of test rows that duplicate a training row."""


def reproduce_tables(
    table: Table,
    seeds: Sequence[int],
    options: RankingOptions,
    progress: ProgressCallback = ignore_progress,
) -> SvmReproduction:
    """For each seed, draw the published split, rank its features and measure each feature set."""
    set_names = [published.feature_set for published in PUBLISHED_TABLES]
    set_names += [f"paper-{name}" for name in set_names if name != "all"]
    measurements: dict[tuple[str, str], list[SvmMeasurement]] = {}
    rankings_by_seed, duplicate_fractions = [], []
    for index, seed in enumerate(seeds):
        progress(_STAGE, index / len(seeds))
        training, test = draw_published_split(table, seed)
        rankings = rank_features(training, options, seed)
        if len(rankings[0].classes) < len(SPLIT_SIZES):
            raise InputError(" ".join(rankings[0].notes), code="unranked_class")
        rankings_by_seed.append(rankings)
        training_set = prepare_training_set(training, seed)
        for set_name in set_names:
            sets = resolve_feature_sets(set_name, rankings, table.schema, SPLIT_SIZES)
            for class_name in SPLIT_SIZES:
                measurement = _measure_svm(training_set, test, class_name, sets.get(class_name, ()))
                measurements.setdefault((set_name, class_name), []).append(measurement)
        training_rows = set(map(bytes, training.values))
        duplicate_fractions.append(np.mean([bytes(row) in training_rows for row in test.values]))
    progress(_STAGE, 1.0)
    means = {
        key: SvmMeasurement(*np.mean(list(map(astuple, values)), axis=0).tolist())
        for key, values in measurements.items()
    }
    important = {
        method_rankings[0].method: _compare_important_features(method_rankings, table.schema)
        for method_rankings in zip(*rankings_by_seed, strict=True)
    }
    tables = tuple(_build_table(published, means) for published in PUBLISHED_TABLES)
    return SvmReproduction(tuple(seeds), tables, important, float(np.mean(duplicate_fractions)))


def draw_published_split(table: Table, seed: int) -> tuple[Table, Table]:
    """Draw training and test rows of `SPLIT_SIZES` without replacement. Duplicates are kept."""
    if table.schema.source != "kdd" or not table.labels:
        raise InputError(
            "Mukkamala and Sung's split requires labelled KDD-99 records", code="kdd_data_required"
        )
    rng, labels = np.random.default_rng(seed), table.labels
    training, test = [], []
    for name, (training_count, test_count) in SPLIT_SIZES.items():
        indices = np.flatnonzero((np.array(labels.names) == name)[labels.codes])
        required_count = training_count + test_count
        if len(indices) < required_count:
            raise InputError(
                f"Mukkamala and Sung's split requires {required_count:,} {name} rows, but the file "
                f"has {len(indices):,}; use kddcup.data_10_percent.gz",
                code="too_few_rows",
                class_name=name,
                required_count=required_count,
            )
        sample = rng.choice(indices, required_count, replace=False)
        training.append(sample[:training_count])
        test.append(sample[training_count:])
    return table.take_rows(np.concatenate(training)), table.take_rows(np.concatenate(test))


def _measure_svm(
    training_set: SvmTrainingSet, test: Table, class_name: str, features: Collection[str]
) -> SvmMeasurement:
    class_code = training_set.classes.index(class_name)
    kernel = training_set.build_kernel(np.isin(training_set.schema.names, list(features)))
    problem = training_set.build_problem(class_code, kernel)
    start_time = time.perf_counter()
    solution = solve_svm(problem)
    fit_end_time = time.perf_counter()
    decisions = solution.compute_decisions(problem, training_set.scaler.encode_rows(test.values))
    testing_seconds = time.perf_counter() - fit_end_time
    predicted, expected = decisions > 0, require_multiclass_labels(test).codes == class_code
    return SvmMeasurement(
        features=len(features),
        training_seconds=fit_end_time - start_time,
        testing_seconds=testing_seconds,
        accuracy=100 * (predicted == expected).mean(),
        recall=100 * predicted[expected].mean(),
    )


def _build_table(
    published: PublishedTable, means: dict[tuple[str, str], SvmMeasurement]
) -> ReproducedTable:
    """Join a published table with `means`, which is keyed by feature set and class."""
    set_name = published.feature_set
    rows = {
        class_name: ReproducedRow(
            ours=means[set_name, class_name],
            with_published_features=means.get((f"paper-{set_name}", class_name)),
            printed=SvmMeasurement(
                published.feature_counts[index],
                published.training_seconds[index],
                published.testing_seconds[index],
                published.accuracies[index],
                recall=None,
            ),
        )
        for index, class_name in enumerate(SPLIT_SIZES)
    }
    return ReproducedTable(set_name, published.title, published.slide, rows)


def _compare_important_features(
    rankings: Sequence[Ranking], schema: Schema
) -> dict[str, ImportantFeatures]:
    """Compare one method's rankings, one per seed, with its published ranking."""
    published = build_published_ranking(rankings[0].method, schema)
    return {
        class_name: ImportantFeatures(
            ours=_find_majority_features(rankings, class_name, schema),
            printed=_find_majority_features([published], class_name, schema),
        )
        for class_name in SPLIT_SIZES
    }


def _find_majority_features(
    rankings: Sequence[Ranking], class_name: str, schema: Schema
) -> tuple[int, ...]:
    """Return the numbers of the features that are important in at least half of `rankings`."""
    votes = Counter(
        name for ranking in rankings for name in ranking.get_features(class_name, "important")
    )
    return tuple(
        feature.number for feature in schema.features if 2 * votes[feature.name] >= len(rankings)
    )
