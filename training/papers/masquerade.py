"""Reproduces Wang and Stolfo's masquerade experiments with the production scoring code.

Schonlau's data set has 50 users. Some blocks of each user's test commands were replaced with
another person's. There are two protocols: "schonlau" scores each user's test blocks, and "1v49"
scores a user's own test blocks against the training blocks of the other 49 users.

The metric and result classes define the JSON report, so their encoded field names must not change.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from picket.training.commands.histories import read_history_files
from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.features import encode_commands
from picket.training.masquerade.options import BLOCK_LENGTH, EnrolOptions, Method
from picket.training.masquerade.profile import Profile
from picket.training.masquerade.scorer import (
    CarryOverState,
    ObservationResult,
    ProfileScorer,
    observe_block,
)

EvaluationProtocol = Literal["schonlau", "1v49"]
Rates = NDArray[np.float64]

PROTOCOL_TITLES: dict[EvaluationProtocol, str] = {"schonlau": "Schonlau's protocol", "1v49": "1v49"}
SUMMARY_FILENAME = "masquerade_summary.txt"
TRAINING_COMMAND_COUNT = 5000
DESIGN_USER_COUNT = 25
"""The default method was tuned only on the labels of the first 25 users in the data set."""
PUBLISHED_FALSE_ALARM_RATE = 0.013
SHORT_HISTORY_TEST_BLOCKS = 20

# Variants of the default method. "Individual" profiles have no statistics of other users, and
# "online" profiles learn from the test blocks in order.
INDIVIDUAL_SETTING = "default, enrolled alone"
ONLINE_SETTING = "default, observed"
ONLINE_NO_CARRY_OVER_SETTING = "default, observed, nothing carried"
ONLINE_INDIVIDUAL_SETTING = "default, enrolled alone, observed"


@dataclass(frozen=True)
class SchonlauDataset:
    """Each user's training and test commands, and the labels of the test blocks."""

    training: dict[str, list[str]]
    test: dict[str, list[str]]
    is_masquerade: NDArray[np.bool_]
    """The label of each test block, with shape (users, test blocks)."""


@dataclass(frozen=True)
class ScoredBlocks:
    """Each array has one entry per block."""

    scores: NDArray[np.float64]
    flagged: NDArray[np.bool_]
    is_masquerade: NDArray[np.bool_]

    @classmethod
    def concatenate_blocks(cls, parts: Sequence[ScoredBlocks]) -> Self:
        return cls(
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.flagged for part in parts]),
            np.concatenate([part.is_masquerade for part in parts]),
        )

    def compute_roc_curve(self) -> tuple[Rates, Rates]:
        """Return the false-alarm rates and hit rates at every score threshold."""
        false_alarms, hits, _ = roc_curve(self.is_masquerade, self.scores, drop_intermediate=False)
        return false_alarms, hits


@dataclass(frozen=True)
class DetectionMetrics:
    """Rates from 0 to 1. Without masquerade blocks, only `false_alarms` is defined."""

    false_alarms: float
    """`false_alarms` and `hits` are measured at each user's calibrated threshold."""
    hits: float | None = None
    roc_area: float | None = None
    roc_5: float | None = None
    """The ROC area up to 5% false alarms, normalised so that 1 is perfect."""
    roc_1: float | None = None
    hits_at_1_3: float | None = None
    """The highest hit rate with at most 1.3% false alarms."""

    @classmethod
    def from_blocks(cls, blocks: ScoredBlocks) -> Self:
        false_alarm_rate = float(blocks.flagged[~blocks.is_masquerade].mean())
        if not blocks.is_masquerade.any():
            return cls(false_alarm_rate)
        false_alarms, hits = blocks.compute_roc_curve()
        return cls(
            false_alarms=false_alarm_rate,
            hits=float(blocks.flagged[blocks.is_masquerade].mean()),
            roc_area=_compute_partial_auc(false_alarms, hits, 1),
            roc_5=_compute_partial_auc(false_alarms, hits, 0.05),
            roc_1=_compute_partial_auc(false_alarms, hits, 0.01),
            hits_at_1_3=float(hits[false_alarms <= PUBLISHED_FALSE_ALARM_RATE].max()),
        )

    @classmethod
    def compute_mean(cls, user_metrics: Sequence[DetectionMetrics]) -> Self:
        """Return each metric's mean over the users for whom it is defined."""
        means = {}
        for name in vars(user_metrics[0]):
            values = [getattr(metrics, name) for metrics in user_metrics]
            if defined := [value for value in values if value is not None]:
                means[name] = float(np.mean(defined))
        return cls(**means)


@dataclass(frozen=True)
class ExperimentRun:
    """Each user's scored blocks for one setting and protocol."""

    protocol: EvaluationProtocol
    setting: str
    """A method's name, or one of the `*_SETTING` variants of the default method."""
    users: dict[str, ScoredBlocks]


@dataclass(frozen=True)
class UserGroupMetrics:
    pooled: DetectionMetrics
    """Computed over all users' blocks, so each ROC point uses one threshold for every user."""
    user_mean: DetectionMetrics


@dataclass(frozen=True)
class ExperimentResult:
    """The metrics of an `ExperimentRun`."""

    protocol: EvaluationProtocol
    setting: str
    all_users: UserGroupMetrics
    design_users: UserGroupMetrics
    held_out_users: UserGroupMetrics | None
    users: dict[str, DetectionMetrics]


class ClaimComparison(msgspec.Struct, frozen=True):
    """A published claim and the corresponding measurement, as text."""

    published: str
    measured: str = msgspec.field(name="here")


def read_schonlau_dataset(directory: Path) -> SchonlauDataset:
    """Read the label file and the `User<n>` files in `directory` or its `schonlau` subdirectory."""
    if (directory / "schonlau").is_dir():
        directory /= "schonlau"
    if not (directory / SUMMARY_FILENAME).is_file():
        raise InputError(f"{directory} has no {SUMMARY_FILENAME}", code="dataset_missing")
    is_masquerade = _read_block_labels(directory / SUMMARY_FILENAME)
    expected_count = TRAINING_COMMAND_COUNT + is_masquerade.shape[1] * BLOCK_LENGTH
    training, test = {}, {}
    for number in range(1, len(is_masquerade) + 1):
        user = f"User{number}"
        commands = read_history_files([directory / user], user=user)[user].commands
        if len(commands) != expected_count:
            raise InputError(
                f"{directory / user} has {len(commands)} commands, expected {expected_count} "
                f"according to {SUMMARY_FILENAME}",
                code="command_count_mismatch",
                user=user,
            )
        training[user] = commands[:TRAINING_COMMAND_COUNT]
        test[user] = commands[TRAINING_COMMAND_COUNT:]
    return SchonlauDataset(training, test, is_masquerade)


def _read_block_labels(path: Path) -> NDArray[np.bool_]:
    """Read a table with one row per test block and one column per user, and transpose it."""
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    rows = [line.split() for line in lines if line.split()]
    if len({len(row) for row in rows}) != 1 or {cell for row in rows for cell in row} != {"0", "1"}:
        raise InputError(
            f"{path} must be a rectangular table that contains both 0 and 1 and no other value",
            code="invalid_label_table",
        )
    is_masquerade: NDArray[np.bool_] = np.array(rows).T == "1"
    if len(is_masquerade) < 2 or is_masquerade.all(axis=1).any():
        raise InputError(
            f"{path} must have at least two columns, each with at least one 0",
            code="insufficient_labels",
        )
    return is_masquerade


def run_experiments(
    dataset: SchonlauDataset,
    methods: Sequence[Method],
    false_alarm_budget: float = 0.01,
    progress: ProgressCallback = ignore_progress,
) -> list[ExperimentRun]:
    """Run both protocols for each method, and the variants of the default method."""
    runs: list[ExperimentRun] = []
    for index, method in enumerate(methods):
        progress("Enrolling and scoring", index / len(methods))
        options = EnrolOptions(method, false_alarm_budget)
        profiles = enrol_histories(dataset.training, options=options)
        runs += _run_both_protocols(method, profiles, dataset)
        if method == "default":
            individual_profiles = enrol_individually(dataset.training, options)
            runs += _run_both_protocols(INDIVIDUAL_SETTING, individual_profiles, dataset)
            runs += [
                _replay_test_blocks(ONLINE_SETTING, profiles, dataset),
                _replay_test_blocks(ONLINE_NO_CARRY_OVER_SETTING, profiles, dataset),
                _replay_test_blocks(ONLINE_INDIVIDUAL_SETTING, individual_profiles, dataset),
            ]
    return runs


def enrol_individually(
    histories: Mapping[str, list[str]], options: EnrolOptions
) -> dict[str, Profile]:
    """Enrol each user without the statistics of the others."""
    return {
        user: enrol_histories({user: commands}, options=options)[user]
        for user, commands in histories.items()
    }


def measure_short_history_false_alarms(
    dataset: SchonlauDataset, command_count: int, *, individually: bool
) -> list[float]:
    """Enrol on `command_count` commands. Return each user's false-alarm rate on the next blocks."""
    histories = {user: commands[:command_count] for user, commands in dataset.training.items()}
    enrol_users = enrol_individually if individually else enrol_histories
    profiles = enrol_users(histories, options=EnrolOptions())
    rates = []
    for user, commands in dataset.training.items():
        scorer = ProfileScorer(profiles[user])
        blocks = split_into_blocks(commands[command_count:])[:SHORT_HISTORY_TEST_BLOCKS]
        rates.append(sum(scorer.score_block(block).masquerade for block in blocks) / len(blocks))
    return rates


def replay_commands(
    profile: Profile, commands: Sequence[str], *, carry_over: bool = True
) -> Iterator[ObservationResult]:
    """Score each block in order, learning the blocks that the service would learn.

    If `carry_over` is false, no block's score is carried over to the next.
    """
    scorer, state = ProfileScorer(profile), CarryOverState()
    learned_blocks: list[Sequence[str]] = []
    for block in split_into_blocks(commands):
        result = observe_block(scorer, state, block)
        yield result
        if carry_over:
            state = result.carry_over
        if result.blocks_to_learn:
            learned_blocks += result.blocks_to_learn
            scorer = ProfileScorer(profile, learned_blocks)


def split_into_blocks(commands: Sequence[str]) -> list[Sequence[str]]:
    """Split commands into blocks of `BLOCK_LENGTH`, discarding an incomplete last block."""
    ends = range(BLOCK_LENGTH, len(commands) + 1, BLOCK_LENGTH)
    return [commands[end - BLOCK_LENGTH : end] for end in ends]


def _run_both_protocols(
    setting: str, profiles: dict[str, Profile], dataset: SchonlauDataset
) -> list[ExperimentRun]:
    training_keys, test_keys = (
        np.array([encode_commands(commands, str) for commands in histories.values()])
        for histories in (dataset.training, dataset.test)
    )
    schonlau, one_vs_49 = {}, {}
    for index, (user, profile) in enumerate(profiles.items()):
        model, labels = ProfileScorer(profile).model, dataset.is_masquerade[index]
        scores = model.score_blocks(test_keys[index].reshape(-1, BLOCK_LENGTH))
        schonlau[user] = ScoredBlocks(scores, scores > profile.threshold, labels)
        other_blocks = np.delete(training_keys, index, axis=0).reshape(-1, BLOCK_LENGTH)
        scores = np.concatenate((model.score_blocks(other_blocks), scores[~labels]))
        is_other_user = np.arange(len(scores)) < len(other_blocks)
        one_vs_49[user] = ScoredBlocks(scores, scores > profile.threshold, is_other_user)
    return [ExperimentRun("schonlau", setting, schonlau), ExperimentRun("1v49", setting, one_vs_49)]


def _replay_test_blocks(
    setting: str, profiles: dict[str, Profile], dataset: SchonlauDataset
) -> ExperimentRun:
    carry_over, users = setting != ONLINE_NO_CARRY_OVER_SETTING, {}
    for (user, profile), labels in zip(profiles.items(), dataset.is_masquerade, strict=True):
        results = list(replay_commands(profile, dataset.test[user], carry_over=carry_over))
        scores = np.array([result.verdict.score for result in results])
        flagged = np.array([result.verdict.masquerade for result in results])
        users[user] = ScoredBlocks(scores, flagged, labels)
    return ExperimentRun("schonlau", setting, users)


def summarise_run(run: ExperimentRun) -> ExperimentResult:
    """Compute the metrics of each user, of all users, and of the design and held-out users."""
    metrics = {user: DetectionMetrics.from_blocks(blocks) for user, blocks in run.users.items()}

    def summarise_users(users: list[str]) -> UserGroupMetrics:
        pooled = ScoredBlocks.concatenate_blocks([run.users[user] for user in users])
        user_mean = DetectionMetrics.compute_mean([metrics[user] for user in users])
        return UserGroupMetrics(DetectionMetrics.from_blocks(pooled), user_mean)

    users = list(run.users)
    design_users, held_out_users = users[:DESIGN_USER_COUNT], users[DESIGN_USER_COUNT:]
    return ExperimentResult(
        run.protocol,
        run.setting,
        all_users=summarise_users(users),
        design_users=summarise_users(design_users),
        held_out_users=summarise_users(held_out_users) if held_out_users else None,
        users=metrics,
    )


def compare_published_claims(results: Sequence[ExperimentResult]) -> Iterator[ClaimComparison]:
    """Yield a comparison for each claim whose methods are in `results`."""
    means, pooled = {}, {}
    for result in results:
        if result.protocol == "1v49":
            means[result.setting] = result.all_users.user_mean
        else:
            pooled[result.setting] = result.all_users.pooled
    one_class = [method for method in means if method.startswith("one-class")]
    two_class = [method for method in means if method.startswith("two-class")]

    def format_best_method(methods: list[str], metric: str) -> str:
        value, method = max((getattr(means[method], metric), method) for method in methods)
        return f"{method} {value:.3f}"

    if one_class and two_class:
        yield ClaimComparison(
            "Wang and Stolfo: one-class training performs about as well as two-class training",
            f"best mean 1v49 ROC area: {format_best_method(one_class, 'roc_area')}, "
            f"{format_best_method(two_class, 'roc_area')}",
        )
    binary_svm = "one-class-svm-binary"
    other_methods = [method for method in one_class if method != binary_svm]
    if binary_svm in means and other_methods:
        yield ClaimComparison(
            "Wang and Stolfo: the one-class SVM on binary features is best, especially at low "
            "false-alarm rates",
            f"mean 1v49 ROC-1: {format_best_method([binary_svm], 'roc_1')}, "
            f"{format_best_method(other_methods, 'roc_1')}",
        )
    if ONLINE_SETTING in pooled:
        yield ClaimComparison(
            "Maxion and Townsend, naive Bayes with updating: 61.5% hits at 1.3% false alarms",
            f"{ONLINE_SETTING}: {pooled[ONLINE_SETTING].hits_at_1_3:.1%} hits at 1.3% false alarms",
        )


def _compute_partial_auc(false_alarms: Rates, hits: Rates, max_false_alarms: float) -> float:
    """Return the area under a ROC curve up to `max_false_alarms`, divided by that limit."""
    mask = false_alarms <= max_false_alarms
    hit_rates = np.append(hits[mask], np.interp(max_false_alarms, false_alarms, hits))
    false_alarm_rates = np.append(false_alarms[mask], max_false_alarms)
    return float(np.trapezoid(hit_rates, false_alarm_rates) / max_false_alarms)
