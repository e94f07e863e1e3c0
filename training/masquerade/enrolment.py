"""Fits a profile for each user's command history, and calibrates its thresholds."""

import hashlib
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

from picket.training.commands.redaction import NameHasher
from picket.training.core.errors import InputError
from picket.training.core.parallel import parallel_map
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.masquerade.features import (
    KeyCounts,
    Keys,
    encode_commands,
    get_command_key_cache,
    merge_keys,
    split_blocks,
)
from picket.training.masquerade.frequency import (
    FrequencyModel,
    PopulationIndex,
    compute_short_history_margin,
    interpolate_weights,
)
from picket.training.masquerade.options import BLOCK_LENGTH, MIN_COMMANDS, EnrolOptions, Method
from picket.training.masquerade.profile import (
    MAX_POPULATION_SIZE,
    LinearModel,
    NameCounts,
    NamedWeights,
    Profile,
    ProfileCard,
)
lazy from picket.training.masquerade.baselines import fit_baseline

MAX_POPULATION_KEYS = 4096
"""Bounds memory: each loaded profile has its own copy of these keys, at five bytes per key."""
MAX_NEGATIVE_BLOCKS = 2500
"""The limit on other users' blocks in two-class training. Wang and Stolfo use 2,450."""

FOLD_COUNT = 4
HELD_OUT_STRIDE = 20
"""The number of commands between the starts of consecutive held-out blocks."""
REFERENCE_BUDGET = 0.01
PRIOR_THRESHOLD = 2.4
"""The default method's prior threshold at a false-alarm budget of `REFERENCE_BUDGET`."""
PRIOR_TAIL_SCALE = 6.0
PRIOR_TAIL_SHAPE = 0.2
"""The generalised Pareto tail that extrapolates the prior threshold to other budgets."""
PRIOR_ALARM_COUNT = 2
"""The prior's weight in expected false alarms: equivalent to 200 blocks at a budget of 1%."""
THRESHOLD_EPSILON = 1e-6

type BlockScores = NDArray[np.float64]
type FitFunction = Callable[[Keys], Callable[[Keys], BlockScores]]
"""Takes training blocks, and returns a function that scores blocks."""


@dataclass(frozen=True)
class Population:
    """The number of enrolled users for each key, and for each plaintext or hashed name."""

    user_counts: KeyCounts = field(default_factory=KeyCounts)
    name_counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_profiles(cls, profiles: Iterable[Profile], hash_name: NameHasher = str) -> Self:
        return cls().add_users(
            (profile.block_counts.to_key_counts(hash_name).keys, profile.names)
            for profile in profiles
        )

    def add_users(self, users: Iterable[tuple[Keys, Iterable[str]]]) -> Self:
        """Return a population that also has `users`, each given as its distinct keys and names."""
        key_arrays, name_counts = [], self.name_counts.copy()
        for keys, names in users:
            key_arrays.append(keys)
            name_counts.update(names)
        if not key_arrays:
            return self
        added_counts = KeyCounts.from_occurrences(np.concatenate(key_arrays), len(key_arrays))
        return type(self)(self.user_counts + added_counts, name_counts)

    def get_shareable_names(self, hash_name: NameHasher) -> dict[int, str]:
        """Map each command key to a name, hashed unless several users store it in plaintext."""
        key_by_name = get_command_key_cache(hash_name)
        name_by_key = {key_by_name[name]: hash_name(name) for name in self.name_counts}
        for name, user_count in self.name_counts.items():
            if user_count > 1 and name != hash_name(name):
                name_by_key[key_by_name[name]] = name
        return name_by_key

    def exclude_user(self, block_counts: KeyCounts) -> KeyCounts:
        """Return the user counts without the user whose `block_counts` are given.

        The result has only that user's keys and the most common keys. Its counts are rescaled if
        more than `MAX_POPULATION_SIZE` users remain.
        """
        keys = merge_keys(self._most_common_keys, block_counts.keys)
        counts, total = self.user_counts.get_counts(keys), self.user_counts.total - 1
        counts[keys.searchsorted(block_counts.keys)] -= 1
        if total > MAX_POPULATION_SIZE:
            counts = np.rint(counts * MAX_POPULATION_SIZE / total).astype(np.int64)
            total = MAX_POPULATION_SIZE
        return KeyCounts(keys[counts > 0], counts[counts > 0], total)

    @cached_property
    def _most_common_keys(self) -> Keys:
        # Keys with equal counts are dropped together, so a bigram's commands are always included.
        reverse_cumulative_counts = np.bincount(self.user_counts.counts)[::-1].cumsum()[::-1]
        min_user_count = np.count_nonzero(reverse_cumulative_counts > MAX_POPULATION_KEYS)
        return self.user_counts.keys[self.user_counts.counts >= min_user_count]


@dataclass(frozen=True, slots=True)
class ThresholdCalibration:
    """One user's scores, from which a false-alarm budget determines a threshold."""

    held_out_scores: BlockScores
    """Sorted scores of overlapping blocks from the second half of the history."""
    effective_block_count: float
    """The number of non-overlapping blocks that the held-out commands would fill."""
    training_scores: BlockScores
    """The final model's sorted scores for its training blocks."""

    @classmethod
    def from_history(cls, commands: Keys, fit: FitFunction, training_scores: BlockScores) -> Self:
        """Score each fold of the second half of `commands` with a model of all earlier commands."""
        block_count = len(commands) // BLOCK_LENGTH
        fold_starts = [
            block_count * (FOLD_COUNT + fold) // (2 * FOLD_COUNT) * BLOCK_LENGTH
            for fold in range(FOLD_COUNT)
        ]
        fold_scores = [
            fit(split_blocks(commands[:start]))(split_blocks(commands[start:end], HELD_OUT_STRIDE))
            for start, end in pairwise([*fold_starts, len(commands)])
        ]
        effective_count = (len(commands) - fold_starts[0]) / BLOCK_LENGTH
        return cls(np.sort(np.concatenate(fold_scores)), effective_count, np.sort(training_scores))

    def compute_default_threshold(self, budget: float, short_history_margin: float) -> float:
        """Return the default method's threshold, using a prior that all users share."""
        tail_ratio = REFERENCE_BUDGET**PRIOR_TAIL_SHAPE / budget**PRIOR_TAIL_SHAPE
        prior = PRIOR_THRESHOLD + PRIOR_TAIL_SCALE * (tail_ratio - 1) + short_history_margin
        return self._compute_threshold(budget, prior)

    def compute_baseline_threshold(self, budget: float) -> float:
        """Return a baseline's threshold, using a normal prior fitted to the held-out scores."""
        z_score = -NormalDist().inv_cdf(budget)
        prior = self.held_out_scores.mean() + z_score * self.held_out_scores.std()
        return self._compute_threshold(budget, prior)

    def _compute_threshold(self, budget: float, prior: float) -> float:
        expected_alarm_count = budget * self.effective_block_count
        data_weight = expected_alarm_count / (expected_alarm_count + PRIOR_ALARM_COUNT)
        estimate = prior + data_weight * (_get_upper_quantile(self.held_out_scores, budget) - prior)
        # The prior must not cause more held-out false alarms than sampling error explains.
        sampling_error = (2 * math.sqrt(expected_alarm_count) + 1) / self.effective_block_count
        held_out_bound = _get_upper_quantile(self.held_out_scores, budget + sampling_error)
        training_bound = _get_upper_quantile(self.training_scores, budget)
        return float(max(estimate, held_out_bound, training_bound) + THRESHOLD_EPSILON)


def _get_upper_quantile(sorted_scores: BlockScores, fraction: float) -> float:
    """Return the lowest score that at most `fraction` of `sorted_scores` exceed."""
    index = len(sorted_scores) - 1 - int(fraction * len(sorted_scores))
    return float(sorted_scores[max(index, 0)])


@dataclass(frozen=True, slots=True)
class EncodedHistory:
    """One user's history as command keys, with its blocks and their counts."""

    commands: Keys
    blocks: Keys
    name_by_key: dict[int, str]
    block_counts: KeyCounts

    @classmethod
    def from_names(cls, names: Sequence[str], hash_name: NameHasher) -> Self:
        key_by_name = get_command_key_cache(hash_name)
        commands = encode_commands(names, hash_name)
        blocks = split_blocks(commands)
        name_by_key = {key_by_name[name]: name for name in dict.fromkeys(names)}
        return cls(commands, blocks, name_by_key, KeyCounts.from_blocks(blocks))


@dataclass(frozen=True, slots=True)
class ProfileFitTask:
    """The picklable input for fitting one user's profile in a worker."""

    history: EncodedHistory
    other_user_count: int = 0
    population_counts: KeyCounts = field(default_factory=KeyCounts)
    negative_blocks: Keys = field(default_factory=lambda: np.empty((0, BLOCK_LENGTH), np.uint64))


@dataclass(frozen=True, slots=True)
class _FitResult:
    held_out_scores: BlockScores
    threshold: float
    update_threshold: float | None = None
    linear_model: LinearModel | None = None


_EMPTY_POPULATION = Population()
_DEFAULT_OPTIONS = EnrolOptions()


def enrol_histories(
    histories: Mapping[str, Sequence[str]],
    *,
    population: Population = _EMPTY_POPULATION,
    options: EnrolOptions = _DEFAULT_OPTIONS,
    source: str = "plain",
    hash_name: NameHasher = str,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Profile]:
    """Fit and return a profile for each user, in parallel.

    Args:
        histories: Each user's command names, oldest first; at least `MIN_COMMANDS` per user.
        population: Users enrolled earlier. The users in `histories` are added to it.
        source: The `CommandSource` to record in the profiles.
        hash_name: The function with which private names in `histories` were hashed.
    """
    _validate_histories(histories, options)
    encoded_histories = []
    for names in histories.values():
        encoded_histories.append(EncodedHistory.from_names(names, hash_name))
        progress("Counting commands", len(encoded_histories) / len(histories))
    population = population.add_users(
        (history.block_counts.keys, history.name_by_key.values()) for history in encoded_histories
    )

    def build_task(history: EncodedHistory) -> ProfileFitTask:
        if options.method == "default":
            population_counts = population.exclude_user(history.block_counts)
            return ProfileFitTask(history, population.user_counts.total - 1, population_counts)
        if options.is_two_class:
            negative_blocks = _select_negative_blocks(history, encoded_histories)
            return ProfileFitTask(history, len(histories) - 1, negative_blocks=negative_blocks)
        return ProfileFitTask(history)

    shared_names = population.get_shareable_names(hash_name)
    fit_task = partial(_fit_profile, shared_names=shared_names, options=options, source=source)
    fitted_profiles = parallel_map(fit_task, map(build_task, encoded_histories))
    profiles = {}
    for user, profile in zip(histories, fitted_profiles, strict=True):
        profiles[user] = profile
        progress("Enrolling users", len(profiles) / len(histories))
    return profiles


def _validate_histories(histories: Mapping[str, Sequence[str]], options: EnrolOptions) -> None:
    for user, names in histories.items():
        if len(names) < MIN_COMMANDS:
            raise InputError(
                f"user {user!r} has {len(names)} commands; enrolment requires at least "
                f"{MIN_COMMANDS} ({MIN_COMMANDS - len(names)} more)",
                code="history_too_short",
                user=user,
                command_count=len(names),
            )
    if options.is_two_class and len(histories) < 2:
        raise InputError(
            f"method {options.method!r} trains on other users' blocks, which profiles do not "
            "store; enrol at least two users together, or use a one-class method",
            code="too_few_users",
            option="method",
        )


def _select_negative_blocks(history: EncodedHistory, histories: list[EncodedHistory]) -> Keys:
    """Return the newest blocks of each other user, at most `MAX_NEGATIVE_BLOCKS` in total."""
    other_histories = [other for other in histories[:MAX_NEGATIVE_BLOCKS] if other is not history]
    blocks_per_user = MAX_NEGATIVE_BLOCKS // len(other_histories)
    return np.concatenate([other.blocks[-blocks_per_user:] for other in other_histories])


def _fit_profile(
    task: ProfileFitTask, shared_names: dict[int, str], options: EnrolOptions, source: str
) -> Profile:
    history, method, budget = task.history, options.method, options.false_alarm_budget
    if method == "default":
        result = _fit_frequency_model(task, budget)
    else:
        result = _fit_linear_model(task, method, budget)
    model, name_by_key = result.linear_model, ChainMap(history.name_by_key, shared_names)
    return Profile(
        method=method,
        source=source,
        threshold=result.threshold,
        update_threshold=result.update_threshold,
        block_counts=NameCounts.from_key_counts(history.block_counts, history.name_by_key),
        population_counts=NameCounts.from_key_counts(task.population_counts, shared_names),
        linear=NamedWeights.from_linear_model(model, name_by_key) if model else None,
        card=ProfileCard(
            commands=len(history.commands),
            distinct_commands=len(history.name_by_key),
            other_users=task.other_user_count,
            false_alarm_budget=budget,
            held_out_blocks=len(result.held_out_scores),
            held_out_flagged=float((result.held_out_scores > result.threshold).mean()),
            history_sha256=hashlib.sha256(history.commands.tobytes()).hexdigest(),
        ),
    )


def _fit_frequency_model(task: ProfileFitTask, budget: float) -> _FitResult:
    history, population = task.history, PopulationIndex(task.population_counts)
    model = FrequencyModel(history.block_counts, population)
    calibration = ThresholdCalibration.from_history(
        history.commands,
        fit=lambda blocks: FrequencyModel(KeyCounts.from_blocks(blocks), population).score_blocks,
        training_scores=model.score_blocks(history.blocks),
    )
    margin = compute_short_history_margin(history.block_counts, population)
    threshold = calibration.compute_default_threshold(budget, margin)
    # A lower `budget` must not cause more blocks to be learned, so `update_threshold` is derived
    # from `REFERENCE_BUDGET`. `margin` is subtracted because learning reduces `threshold` by up to
    # that amount, and `update_threshold` must not exceed it.
    reference_threshold = calibration.compute_default_threshold(REFERENCE_BUDGET, margin)
    update_threshold = reference_threshold - interpolate_weights(population).update_margin
    update_threshold = min(update_threshold, threshold) - margin
    return _FitResult(calibration.held_out_scores, threshold, update_threshold)


def _fit_linear_model(task: ProfileFitTask, method: Method, budget: float) -> _FitResult:
    model = fit_baseline(method, task.history.blocks, task.negative_blocks)
    calibration = ThresholdCalibration.from_history(
        task.history.commands,
        fit=lambda blocks: fit_baseline(method, blocks, task.negative_blocks).score_blocks,
        training_scores=model.score_blocks(task.history.blocks),
    )
    threshold = calibration.compute_baseline_threshold(budget)
    return _FitResult(calibration.held_out_scores, threshold, linear_model=model)
