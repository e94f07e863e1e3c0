"""Accuracy of the SOM and the fused detector on public test sets, and SOM training speed."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness import Harness, Measurement
from picket.training.connections.evaluation import evaluate_model
from picket.training.connections.model import ConnectionModel
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import evaluate_unseen_attacks, train_connection_model
from picket.training.data.sources import Source
from picket.training.data.table import Table
from picket.training.loading.tables import read_table, read_training_table
from picket.training.papers.som import compare_training_methods
from picket.training.som.model import fit_weighted_encoder
from picket.training.som.trainer import Exemplars

DEFAULT_OPTIONS = TrainingOptions()
KDD_CUP_WINNER = "KDD Cup winner, as published"
CONTAMINATION_FRACTION = 0.03


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    kdd, corrected = _read_tables(harness, "kdd99/kddcup.data_10_percent.gz", "kdd99/corrected.gz")
    nsl, nsl_test = _read_tables(harness, "nsl-kdd/KDDTrain+.txt.gz", "nsl-kdd/KDDTest+.txt")
    model = train_connection_model(kdd, DEFAULT_OPTIONS)
    yield from _measure_kdd_accuracy(model, corrected)
    accuracy = evaluate_model(
        train_connection_model(nsl, DEFAULT_OPTIONS), [nsl_test]
    ).attack_accuracy
    yield Measurement("Fused, KDDTest+: binary accuracy", 100 * accuracy, "%", target=87)
    unseen_rates = evaluate_unseen_attacks(nsl, DEFAULT_OPTIONS).mean_detection_rates
    yield Measurement(
        "Fused, attack types held out of KDDTrain+: mean detection",
        100 * unseen_rates["fused"],
        "%",
        "the SVMs alone",
        100 * unseen_rates["svm"],
    )
    yield _measure_contaminated_baseline(kdd, corrected)
    yield from _measure_false_alarms("KDD-99", kdd)
    yield from _measure_false_alarms("KDDTrain+", nsl)
    yield from _compare_som_training(harness, kdd, corrected)
    seconds = harness.time_call(lambda: model.som.compute_normalised_distances(corrected.values))
    yield Measurement("Novelty, in process", len(corrected) / seconds, "records/s")


def _read_tables(harness: Harness, training_path: str, test_path: str) -> tuple[Table, Table]:
    training, _ = read_training_table([Source.from_path(harness.data_directory / training_path)])
    test = read_table(
        Source.from_path(harness.data_directory / test_path), training.schema, labelled=True
    )
    row_slice = slice(None, None, 100 if harness.quick else 1)
    return training.take_rows(row_slice), test.take_rows(row_slice)


def _measure_kdd_accuracy(model: ConnectionModel, corrected: Table) -> Iterator[Measurement]:
    fused, som = (evaluate_model(model, [corrected], detector) for detector in ("fused", "som"))
    yield Measurement(
        "Fused, corrected.gz: cost", fused.cost, "", KDD_CUP_WINNER, 0.2331, "lower", target=0.21
    )
    yield Measurement(
        "Fused, corrected.gz: false alarms",
        100 * fused.false_alarm_rate,
        "%",
        better="lower",
        target=2.5,
        note=f"detects {fused.detection_rate:.1%}",
    )
    cost = min(point.cost for point in fused.roc if point.false_alarm_rate <= 0.01)
    yield Measurement(
        "Fused, corrected.gz: cost within 1% false alarms",
        *(cost, "", KDD_CUP_WINNER, 0.2331, "lower"),
        target=0.2331,
        note="ROC point",
    )
    detection_rate = max(
        point.detection_rate for point in som.roc if point.false_alarm_rate <= 0.014
    )
    yield Measurement(
        "SOM alone, corrected.gz: detection within 1.4% false alarms",
        100 * detection_rate,
        "%",
        target=90.4,
        note="ROC point",
    )


def _measure_contaminated_baseline(kdd: Table, corrected: Table) -> Measurement:
    normal, attacks = (
        np.flatnonzero((kdd.labels.codes > 0) == is_attack) for is_attack in (False, True)
    )
    injected = np.random.default_rng(0).choice(
        attacks, int(CONTAMINATION_FRACTION * len(normal)), False
    )
    clean, contaminated = (
        evaluate_model(
            train_connection_model(_remove_labels(kdd.take_rows(rows)), DEFAULT_OPTIONS),
            [corrected],
        )
        for rows in (normal, np.union1d(normal, injected))
    )
    return Measurement(
        "Baseline with 3% attacks injected, corrected.gz: detection",
        100 * contaminated.detection_rate,
        "%",
        "a clean baseline",
        100 * clean.detection_rate,
        target=100 * clean.detection_rate - 5,
        note=f"false alarms {contaminated.false_alarm_rate:.1%} and {clean.false_alarm_rate:.1%}",
    )


def _measure_false_alarms(name: str, table: Table) -> Iterator[Measurement]:
    is_normal = table.labels.codes == 0
    held_out = is_normal & (np.random.default_rng(0).random(len(table)) < 0.2)
    for kind, training in (
        ("Fused", table.take_rows(~held_out)),
        ("Baseline", _remove_labels(table.take_rows(is_normal & ~held_out))),
    ):
        verdicts = train_connection_model(training, DEFAULT_OPTIONS).score_table(
            table.take_rows(held_out)
        )
        yield Measurement(
            f"{kind}, held-out normal rows of {name}: false alarms",
            100 * np.mean(verdicts.labels > 0),
            "%",
            better="lower",
            target=150 * DEFAULT_OPTIONS.false_alarm_budget,
            note=f"budget {DEFAULT_OPTIONS.false_alarm_budget:.0%}",
        )


def _compare_som_training(harness: Harness, kdd: Table, corrected: Table) -> Iterator[Measurement]:
    side = DEFAULT_OPTIONS.map_size
    runs = [
        compare_training_methods(kdd, corrected, side, seed).methods
        for seed in range(harness.repeat_count)
    ]

    def compute_median(method: str, metric: str) -> float:
        return statistics.median(getattr(methods[method], metric) for methods in runs)

    seconds, error = (
        compute_median("dss", "cpu_seconds"),
        compute_median("dss", "quantisation_error"),
    )
    yield Measurement(
        "DSS, training the top grid on KDD-99",
        *(seconds, "CPU s", "standard SOM", compute_median("standard", "cpu_seconds"), "lower"),
        target_ratio=11,
    )
    for name, metric, better, tolerance in (
        ("detection", "detection_rate", "higher", -1),
        ("false alarms", "false_alarm_rate", "lower", 1),
    ):
        dss, standard = (100 * compute_median(method, metric) for method in ("dss", "standard"))
        yield Measurement(
            f"DSS: {name}", dss, "%", "standard SOM", standard, better, standard + tolerance
        )
    random_sampling_error = compute_median("random", "quantisation_error")
    yield Measurement(
        "DSS: quantisation error", error, "", "random sampling", random_sampling_error, "lower"
    )

    exemplars = Exemplars(fit_weighted_encoder(kdd), kdd.values, np.arange(len(kdd)))
    points, prototypes = (
        harness.work_directory / "points.npy",
        harness.work_directory / "prototypes.npy",
    )
    np.save(points, exemplars.read_points(slice(None)))
    peer_seconds = float(harness.run_peer("minisom_pass.py", points, prototypes, side).stdout)
    peer_error = float(exemplars.find_nearest_units(np.load(prototypes))[1].mean())
    peer = "one MiniSom pass"
    yield Measurement(
        "DSS, training the top grid on KDD-99",
        seconds,
        "CPU s",
        peer,
        peer_seconds,
        "lower",
        target_ratio=100,
    )
    yield Measurement(
        "DSS: quantisation error", error, "", peer, peer_error, "lower", target_ratio=1
    )


def _remove_labels(table: Table) -> Table:
    return replace(table, labels=None, attack_types=None)
