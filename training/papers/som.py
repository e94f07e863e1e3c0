"""Reproduces Wetmore, Zincir-Heywood and Heywood's comparison of standard and DSS SOM training.

It adds uniform random sampling with the same number of presentations as DSS. The field names of
the result classes are also the report's JSON fields.
"""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from picket.training.connections.evaluation import compute_ratio
from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.table import Labels, Table
from picket.training.som.fitting import (
    SomTrainingMethod,
    build_two_level_map,
    train_grid,
    train_random_sample,
)
from picket.training.som.model import fit_weighted_encoder
from picket.training.som.trainer import Exemplars, SomTrainer

_METHODS: tuple[SomTrainingMethod, ...] = ("standard", "dss", "random")


@dataclass(frozen=True)
class SomMethodResult:
    """The test metrics and training cost of one method. A rate over no rows is None."""

    detection_rate: float | None
    false_alarm_rate: float | None
    category_accuracy: dict[str, float | None]
    cpu_seconds: float
    """The CPU time for training the top grid."""
    labelling_cpu_seconds: float
    """The CPU time for second-level training and labelling, which always read every row."""
    presentations: int
    selected: dict[str, float]
    """Each class's fraction of the presentations."""
    quantisation_error: float
    topographic_error: float


@dataclass(frozen=True)
class SomComparison:
    seed: int
    map_size: int
    training_shares: dict[str, float]
    """Each class's fraction of the training rows."""
    methods: dict[SomTrainingMethod, SomMethodResult]


def compare_training_methods(
    training: Table, test: Table, side: int, seed: int, progress: ProgressCallback = ignore_progress
) -> SomComparison:
    """Train a map of `side * side` units with each method, and evaluate it on `test`.

    As in Wetmore et al., duplicate rows are kept, and a row gets its nearest unit's class.
    """
    if not (training.labels and test.labels):
        raise InputError("the training and test rows must both be labelled", code="labels_required")
    exemplars = Exemplars(fit_weighted_encoder(training), training.values, np.arange(len(training)))
    # Compile the numba functions before any method is timed.
    train_grid(exemplars.select_rows(slice(10)), side, "dss", np.random.default_rng(seed))
    results: dict[SomTrainingMethod, SomMethodResult] = {}
    for method in _METHODS:
        rng = np.random.default_rng(seed)
        report_fraction = partial(progress, f"Training ({method})")
        start_time = time.process_time()
        if method == "random":
            trainer = SomTrainer(exemplars, side, rng)
            train_random_sample(trainer, results["dss"].presentations, report_fraction)
        else:
            trainer = train_grid(exemplars, side, method, rng, report_fraction)
            side = trainer.grid.side
        cpu_seconds = time.process_time() - start_time
        results[method] = _evaluate_method(trainer, method, cpu_seconds, training.labels, test)
    class_fractions = _compute_class_fractions(training.labels, np.ones(len(training)))
    return SomComparison(seed, side, class_fractions, results)


def _evaluate_method(
    trainer: SomTrainer, method: SomTrainingMethod, cpu_seconds: float, labels: Labels, test: Table
) -> SomMethodResult:
    start_time = time.process_time()
    som = build_two_level_map(trainer, labels, method)
    labelling_seconds = time.process_time() - start_time
    predicted = som.compute_class_scores(test.values)[0].argmax(axis=1)
    assert test.labels
    expected = test.labels.decode_names()
    is_normal = expected == labels.names[0]
    return SomMethodResult(
        detection_rate=compute_ratio(np.count_nonzero(predicted[~is_normal]), np.sum(~is_normal)),
        false_alarm_rate=compute_ratio(np.count_nonzero(predicted[is_normal]), np.sum(is_normal)),
        category_accuracy={
            name: compute_ratio(
                np.sum(predicted[expected == name] == code), np.sum(expected == name)
            )
            for code, name in enumerate(labels.names)
        },
        cpu_seconds=cpu_seconds,
        labelling_cpu_seconds=labelling_seconds,
        presentations=trainer.grid.presentation_count,
        selected=_compute_class_fractions(labels, trainer.presentation_counts),
        quantisation_error=som.quantisation_error,
        topographic_error=som.topographic_error,
    )


def _compute_class_fractions(labels: Labels, row_weights: NDArray[Any]) -> dict[str, float]:
    totals = np.bincount(labels.codes, row_weights, len(labels.names))
    return dict(zip(labels.names, (totals / totals.sum()).tolist(), strict=True))
