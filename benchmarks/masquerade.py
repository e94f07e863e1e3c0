"""Masquerade detection accuracy on Schonlau's data, and enrolment time."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import OneClassSVM

from benchmarks.harness import Harness, Measurement
from picket.training.masquerade.enrolment import BlockScores, ThresholdCalibration, enrol_histories
from picket.training.masquerade.features import Keys, split_blocks
from picket.training.masquerade.options import Method
from picket.training.masquerade.scorer import ProfileScorer
from picket.training.papers.masquerade import (
    INDIVIDUAL_SETTING,
    ONLINE_INDIVIDUAL_SETTING,
    ONLINE_NO_CARRY_OVER_SETTING,
    ONLINE_SETTING,
    ExperimentResult,
    SchonlauDataset,
    UserGroupMetrics,
    measure_short_history_false_alarms,
    read_schonlau_dataset,
    replay_commands,
    run_experiments,
    split_into_blocks,
    summarise_run,
)

BEST_ONE_CLASS_METHOD: Method = "one-class-nb-bernoulli"
BEST_TWO_CLASS_METHOD: Method = "two-class-svm-binary"
"""Wang and Stolfo's best method of each kind, by pooled ROC area."""


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    dataset = read_schonlau_dataset(harness.data_directory)
    if harness.quick:
        dataset = replace(
            dataset,
            training=dict(islice(dataset.training.items(), 4)),
            test=dict(islice(dataset.test.items(), 4)),
            is_masquerade=dataset.is_masquerade[:4],
        )
    runs = run_experiments(dataset, ["default", BEST_ONE_CLASS_METHOD, BEST_TWO_CLASS_METHOD])
    results: dict[tuple[str, str], ExperimentResult] = {
        (run.protocol, run.setting): summarise_run(run) for run in runs
    }
    yield from _report_static_profiles(results)
    yield from _report_updated_profiles(results)
    yield from _measure_short_histories(dataset)
    yield _measure_intruder_learning(dataset)
    yield _measure_enrolment(harness, dataset)


def _report_static_profiles(
    results: dict[tuple[str, str], ExperimentResult],
) -> Iterator[Measurement]:
    for setting, peer, target in (
        ("default", BEST_TWO_CLASS_METHOD, 0.96),
        (INDIVIDUAL_SETTING, BEST_ONE_CLASS_METHOD, 0.93),
    ):
        result = results["schonlau", setting]
        yield Measurement(
            f"Schonlau, pooled ROC area: {setting}",
            result.all_users.pooled.roc_area or 0,
            "",
            peer,
            results["schonlau", peer].all_users.pooled.roc_area,
            target=target,
            note=_format_half_roc_areas(result, "pooled"),
        )
        yield from _report_calibrated_rates(f"Schonlau, {setting}, no learning", result.all_users)
    result = results["1v49", "default"]
    yield Measurement(
        "1v49, mean ROC area: default",
        result.all_users.user_mean.roc_area or 0,
        "",
        BEST_TWO_CLASS_METHOD,
        results["1v49", BEST_TWO_CLASS_METHOD].all_users.user_mean.roc_area,
        target=0.97,
        note=_format_half_roc_areas(result, "user_mean"),
    )


def _format_half_roc_areas(result: ExperimentResult, summary: str) -> str:
    halves = {"1-25": result.design_users, "26-50": result.held_out_users}
    return " ".join(
        f"Users {name}: {getattr(half, summary).roc_area:.3f}."
        for name, half in halves.items()
        if half
    )


def _report_updated_profiles(
    results: dict[tuple[str, str], ExperimentResult],
) -> Iterator[Measurement]:
    result, no_carry_over_result = (
        results["schonlau", ONLINE_SETTING],
        results["schonlau", ONLINE_NO_CARRY_OVER_SETTING],
    )
    groups = (
        ("all users", result.all_users, no_carry_over_result.all_users),
        ("users 1-25", result.design_users, no_carry_over_result.design_users),
        ("users 26-50", result.held_out_users, no_carry_over_result.held_out_users),
    )
    for name, group, no_carry_over_group in groups:
        if group and no_carry_over_group:
            yield Measurement(
                f"`observe`, {name}: hits at 1.3% false alarms",
                _to_percent(group.pooled.hits_at_1_3),
                "%",
                "no carry-over",
                _to_percent(no_carry_over_group.pooled.hits_at_1_3),
                target=75,
                note="A ROC point.",
            )
            hits, false_alarms = _report_calibrated_rates(f"`observe`, {name}", group)
            for measurement, peer, target in zip(
                (hits, false_alarms),
                _report_calibrated_rates("", no_carry_over_group),
                (70, 2),
                strict=True,
            ):
                yield replace(
                    measurement, peer="no carry-over", peer_value=peer.value, target=target
                )
    yield from _report_calibrated_rates(
        "`observe`, enrolled alone", results["schonlau", ONLINE_INDIVIDUAL_SETTING].all_users
    )


def _report_calibrated_rates(name: str, group: UserGroupMetrics) -> tuple[Measurement, Measurement]:
    false_alarms = _to_percent(group.pooled.false_alarms)
    return (
        Measurement(
            f"{name}: hits at the calibrated threshold", _to_percent(group.pooled.hits), "%"
        ),
        Measurement(
            f"{name}: false alarms at the calibrated threshold", false_alarms, "%", better="lower"
        ),
    )


def _measure_short_histories(dataset: SchonlauDataset) -> Iterator[Measurement]:
    for command_count in (1000, 2000):
        for individually in (False, True):
            yield Measurement(
                f"Enrolled {'alone ' * individually}on {command_count:,} commands: "
                "next 20 blocks flagged",
                _to_percent(
                    statistics.mean(
                        measure_short_history_false_alarms(
                            dataset, command_count, individually=individually
                        )
                    )
                ),
                "%",
                better="lower",
                target=5,
            )
    profiles = enrol_histories({user: names[:1000] for user, names in dataset.training.items()})
    hits = [
        scorer.score_block(block).masquerade
        for (user, profile), labels in zip(profiles.items(), dataset.is_masquerade, strict=True)
        for scorer in [ProfileScorer(profile)]
        for block, is_masquerade in zip(split_into_blocks(dataset.test[user]), labels, strict=True)
        if is_masquerade
    ]
    yield Measurement(
        "Enrolled on 1,000 commands: hits, no learning", _to_percent(np.mean(hits)), "%"
    )


def _measure_intruder_learning(dataset: SchonlauDataset) -> Measurement:
    """Measure how many of 20 blocks by the next user are added to each user's profile."""
    profiles, users = enrol_histories(dataset.training), list(dataset.training)
    learned = []
    for victim, intruder, labels in zip(users, users[1:], dataset.is_masquerade[1:], strict=False):
        blocks = split_into_blocks(dataset.test[intruder])
        intruder_commands = [
            name for index in np.flatnonzero(~labels)[:20] for name in blocks[index]
        ]
        learned += [
            bool(step.blocks_to_learn)
            for step in replay_commands(profiles[victim], intruder_commands)
        ]
    name = "Another user types 20 blocks: fraction learned"
    return Measurement(name, _to_percent(np.mean(learned)), "%", better="lower")


def _measure_enrolment(harness: Harness, dataset: SchonlauDataset) -> Measurement:
    return Measurement(
        f"Enrol {len(dataset.training)} users, thresholds included",
        harness.time_call(lambda: enrol_histories(dataset.training)),
        "s",
        "CountVectorizer + OneClassSVM",
        harness.time_call(
            lambda: [_compute_peer_threshold(names) for names in dataset.training.values()]
        ),
        better="lower",
        target_ratio=2,
        note="From lists of names in memory; the same folds and held-out blocks.",
    )


def _compute_peer_threshold(names: Sequence[str]) -> float:
    """Calibrate a scikit-learn pipeline on the same folds as Picket, and return its threshold.

    Calibration splits an array of keys, so history indices serve as keys and are mapped to names.
    """
    command_names, positions = np.array(names, object), np.arange(len(names), dtype=np.uint64)

    def fit_pipeline(training: Keys) -> Callable[[Keys], BlockScores]:
        vectoriser = CountVectorizer(analyzer=list, binary=True)
        pipeline = make_pipeline(vectoriser, OneClassSVM(kernel="linear"))
        pipeline.fit(command_names[training].tolist())
        return lambda blocks: (
            -pipeline.decision_function(command_names[blocks].tolist()) / len(training)
        )

    blocks = split_blocks(positions)
    return ThresholdCalibration.from_history(
        positions, fit_pipeline, fit_pipeline(blocks)(blocks)
    ).compute_baseline_threshold(0.01)


def _to_percent(fraction: float | np.floating | None) -> float:
    return 100 * float(fraction or 0)
