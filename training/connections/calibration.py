"""Calibration: sets thresholds on holdout rows so that false alarms stay within a budget.

`budget` is always the false-alarm budget, the fraction of normal rows that may be flagged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from picket.training.connections.model import AlarmRule
from picket.training.data.sampling import split_stratified
from picket.training.data.table import Labels, Table
from picket.training.data.verdicts import Detector
from picket.training.som.model import SelfOrganisingMap
from picket.training.svm.model import OneVsRestSvm

HOLDOUT_FRACTION = 0.2
MAX_HOLDOUT_ROWS = 100_000
MIN_NORMAL_HOLDOUT_ROWS = 2000
"""A large table holds out only `MAX_HOLDOUT_ROWS`, unless fewer than this many would be normal."""

TIME_SPLIT_FRACTIONS = (0.5, 0.75, 1.0)
"""The boundaries of a log's consecutive holdout periods, as fractions of its rows."""

MIN_BUDGET_FRACTION, MAX_BUDGET_FRACTION = 0.5, 0.85
"""The fraction of the budget used on holdout rows. The rest allows for drift in later traffic."""
BURSTINESS_SEGMENT_COUNT = 20
THRESHOLD_EPSILON = 1e-4
"""Added to a threshold, so that rows that tie with it are not flagged through rounding."""

DISTANCE_WEIGHT = 1.5
ATTACK_DISTANCE_QUANTILE = 0.1
MAX_ATTACK_DISTANCE = 3.0
MIN_DISTANCE_THRESHOLD = 0.05
"""Without this minimum, a SOM fitted on nearly identical rows would flag any small change."""


@dataclass(frozen=True)
class HoldoutSplit:
    """Ascending row indices for fitting and for calibration. A duplicated row's index repeats."""

    fitted: NDArray[np.intp]
    held_out: NDArray[np.intp]


def split_holdout(
    indices: NDArray[np.intp], labels: Labels, attack_types: Labels | None, rng: np.random.Generator
) -> HoldoutSplit:
    """Hold out the same fraction of the normal rows and of each attack type.

    `indices` repeats a duplicated row's index once per occurrence. Such a row can then be on both
    sides of the split, just as later traffic repeats training rows.
    """
    is_attack = labels.codes[indices] > 0
    groups = np.where(is_attack, (attack_types or labels).codes[indices] + 1, 0)
    normal_count = int(np.sum(~is_attack))
    max_fraction = max(MAX_HOLDOUT_ROWS / len(indices), MIN_NORMAL_HOLDOUT_ROWS / normal_count)
    fitted, held_out = split_stratified(groups, min(HOLDOUT_FRACTION, max_fraction), rng)
    return HoldoutSplit(indices[fitted], indices[held_out])


def build_remaining_folds(split: HoldoutSplit, rng: np.random.Generator) -> list[HoldoutSplit]:
    """Return the cross-validation splits that, with `split`, hold out each row exactly once."""
    fold_count = round(1 / HOLDOUT_FRACTION) - 1
    folds = rng.permutation(len(split.fitted)) % fold_count
    return [
        HoldoutSplit(
            fitted=np.sort(np.append(split.fitted[folds != fold], split.held_out)),
            held_out=split.fitted[folds == fold],
        )
        for fold in range(fold_count)
    ]


def split_by_time(indices: NDArray[np.intp]) -> list[HoldoutSplit]:
    """Return splits of the time-ordered `indices` that each hold out a later period than they fit.

    The first split fits on all rows and holds out none, so that the final model also knows the
    latest traffic. A random split would underestimate false alarms: rows of one session are alike.
    """
    offsets = [round(fraction * len(indices)) for fraction in TIME_SPLIT_FRACTIONS]
    periods = [
        HoldoutSplit(indices[:start], indices[start:end]) for start, end in pairwise(offsets)
    ]
    return [HoldoutSplit(indices, indices[:0]), *periods]


def calibrate_soms(
    soms: Sequence[SelfOrganisingMap], splits: Sequence[HoldoutSplit], table: Table, budget: float
) -> list[SelfOrganisingMap]:
    """Return `soms` with one shared `distance_threshold`, set from their normal holdout rows.

    `soms[i]` must have been fitted on `splits[i]`, whose indices refer to `table`.
    """
    assert table.labels
    normal_indices = [split.held_out[table.labels.codes[split.held_out] == 0] for split in splits]
    distances = [
        som.compute_normalised_distances(table.values[indices]) * som.distance_threshold
        for som, indices in zip(soms, normal_indices, strict=True)
    ]
    row_order = np.argsort(np.concatenate(normal_indices), kind="stable")
    threshold = compute_threshold(budget, np.concatenate(distances)[row_order])
    return [replace(som, distance_threshold=max(threshold, MIN_DISTANCE_THRESHOLD)) for som in soms]


def calibrate_alarm_rules(
    som: SelfOrganisingMap, svms: OneVsRestSvm | None, holdout: Table, budget: float
) -> dict[Detector, AlarmRule]:
    """Return the alarm rule of each detector, calibrated on the labelled table `holdout`."""
    if not svms:
        # The SOM's own `distance_threshold` is already calibrated.
        argmax_rule = AlarmRule(distance_weight=0.0, threshold=0.0)
        return {"fused": argmax_rule, "som": argmax_rule}

    assert holdout.labels
    is_attack = holdout.labels.codes > 0
    normal_values = holdout.values[~is_attack]
    som_scores, distances = som.compute_class_scores(normal_values)
    som_margins = _compute_margins(som_scores)
    svm_margins = _compute_margins(svms.compute_decisions(normal_values))
    som_threshold = compute_threshold(budget, som_margins + DISTANCE_WEIGHT * distances)
    # The budget is an upper bound. If all known attacks are far from normal traffic, raise the
    # threshold to the level at which their distance alone, with a normal margin, flags them.
    attack_distance = _compute_attack_distance(som, holdout.take_rows(is_attack))
    fused_threshold = max(
        compute_threshold(budget, svm_margins + DISTANCE_WEIGHT * distances),
        float(np.median(svm_margins)) + DISTANCE_WEIGHT * attack_distance,
    )
    return {
        "fused": AlarmRule(DISTANCE_WEIGHT, fused_threshold),
        # The threshold is at least 0, so that a row whose normal score is highest stays normal.
        "svm": AlarmRule(0.0, max(compute_threshold(budget, svm_margins), 0.0)),
        "som": AlarmRule(DISTANCE_WEIGHT, som_threshold),
    }


def compute_threshold(budget: float, scores: NDArray[np.float32]) -> float:
    """Return a threshold that less than `budget` of the normal rows' `scores` exceed.

    `scores` must be in row order. If high scores occur in bursts, less of the budget is used, so
    that the budget also holds in the worst segments and not only on average.
    """
    is_flagged = scores > np.quantile(scores, 1 - budget)
    segments = np.array_split(is_flagged, min(BURSTINESS_SEGMENT_COUNT, len(is_flagged)))
    segment_variance = np.var([segment.mean() for segment in segments])
    sampling_variance = budget / len(segments[0])
    burstiness = np.sqrt(max(segment_variance - sampling_variance, 0))
    fraction = np.clip(budget / (budget + 2 * burstiness), MIN_BUDGET_FRACTION, MAX_BUDGET_FRACTION)
    return float(np.quantile(scores, 1 - fraction * budget, method="weibull")) + THRESHOLD_EPSILON


def _compute_attack_distance(som: SelfOrganisingMap, attacks: Table) -> float:
    """Return a normalised distance that most rows of every attack type exceed."""
    types = attacks.attack_types or attacks.labels
    assert types
    distances = som.compute_normalised_distances(attacks.values)
    quantiles = [
        float(np.quantile(distances[types.codes == code], ATTACK_DISTANCE_QUANTILE))
        for code in np.unique(types.codes)
    ]
    return min(min(quantiles, default=0.0), MAX_ATTACK_DISTANCE)


def _compute_margins(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each row's highest attack score minus its normal score."""
    margins: NDArray[np.float32] = scores[:, 1:].max(axis=1) - scores[:, 0]
    return margins
