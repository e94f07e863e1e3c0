"""Zeek logs: detection on the public captures, and classification speed against ZAT."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.harness import Harness, Measurement
from picket.training.connections.model import ConnectionModel
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.encoder import Encoder
from picket.training.data.sources import Source
from picket.training.data.table import Table
from picket.training.datasets.zeek_log import AttackSpec, generate_zeek_log
from picket.training.loading.inputs import open_inputs
from picket.training.loading.tables import read_table, read_training_table
from picket.training.pipeline.files import FileScorer

CAPTURES = {"ctu-008": "ctu-008-mixed", "ctu-011": "ctu-011-mixed", "IoT-23": "iot23-34-1"}


@dataclass(frozen=True)
class Capture:
    header: Sequence[bytes]
    lines: Sequence[bytes]

    @property
    def source(self) -> Source:
        return Source.from_bytes("capture", b"".join([*self.header, *self.lines]))

    def with_lines(self, lines: Sequence[bytes]) -> Capture:
        return Capture(self.header, lines)


@dataclass(frozen=True)
class TrainedModel:
    table: Table
    model: ConnectionModel

    @classmethod
    def from_capture(cls, capture: Capture, *, labelled: bool = True) -> TrainedModel:
        table, _ = read_training_table([capture.source])
        if not labelled:
            table = replace(table, labels=None, attack_types=None)
        return cls(table, train_connection_model(table, TrainingOptions()))

    def encode_features(self, table: Table) -> NDArray[np.float32]:
        """Return the features of `table` as a matrix for the scikit-learn peers."""
        encoder = Encoder.from_table(self.table)
        return encoder.expand_one_hot(encoder.encode_values(table.values))

    def read_capture(self, capture: Capture) -> Table:
        return read_table(capture.source, self.model.schema, labelled=True)

    def count_alerts(self, capture: Capture) -> int:
        """Return the number of medium and high alerts in `capture`."""
        scorer = FileScorer(self.model)
        list(scorer.score_inputs(open_inputs([capture.source])))
        return sum(detection.severity != "low" for detection in scorer.find_detections())


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    captures = {name: _read_capture(harness, stem) for name, stem in CAPTURES.items()}
    for name, other in (("ctu-008", "ctu-011"), ("ctu-011", "ctu-008")):
        trained = TrainedModel.from_capture(captures[name])
        yield _measure_f1(
            f"{name} to {other}", trained, trained.read_capture(captures[other]), target_ratio=1
        )
        yield _measure_f1(
            f"{name} to IoT-23",
            trained,
            trained.read_capture(captures["IoT-23"]),
            target_ratio=None,
        )
    yield from _measure_time_splits(captures["IoT-23"])
    for name, capture in captures.items():
        yield from _measure_unlabelled(name, capture)
    yield from _measure_classify_speed(harness)


def _read_capture(harness: Harness, stem: str) -> Capture:
    lines = (
        (harness.data_directory / "zeek" / f"{stem}.conn.log.labeled").read_bytes().splitlines(True)
    )
    header = [line for line in lines if line.startswith(b"#") and not line.startswith(b"#close")]
    rows = [line for line in lines if not line.startswith(b"#")]
    return Capture(header, rows[::10] if harness.quick else rows)


def _measure_time_splits(capture: Capture) -> Iterator[Measurement]:
    """The capture's 30-second flood lies after the first split and across the second."""
    times = np.array([float(line.partition(b"\t")[0]) for line in capture.lines])
    for unit, split in (("hours", (times.min() + times.max()) / 2), ("rows", np.median(times))):
        earlier = [line for line, time in zip(capture.lines, times, strict=True) if time < split]
        trained = TrainedModel.from_capture(capture.with_lines(earlier))
        later = trained.read_capture(capture).take_rows(times >= split)
        yield _measure_f1(
            f"IoT-23, first half of its {unit} to the second", trained, later, target_ratio=1
        )


def _measure_f1(
    name: str, trained: TrainedModel, test: Table, target_ratio: float | None
) -> Measurement:
    is_attack, flagged = _is_attack(test), trained.model.score_table(test).labels > 0
    svm_flagged = trained.model.score_table(test, "svm").labels > 0
    forest = RandomForestClassifier(random_state=0)
    forest.fit(trained.encode_features(trained.table), _is_attack(trained.table))
    forest_flagged = forest.predict(trained.encode_features(test))
    return Measurement(
        f"F1, {name}",
        100 * f1_score(is_attack, flagged),
        "%",
        "Random forest",
        100 * f1_score(is_attack, forest_flagged),
        target_ratio=target_ratio,
        note=f"Benign flagged: {flagged[~is_attack].mean():.2%}; "
        f"forest {forest_flagged[~is_attack].mean():.2%}. "
        f"`detector=svm`: F1 {f1_score(is_attack, svm_flagged):.2%}",
    )


def _measure_unlabelled(name: str, capture: Capture) -> Iterator[Measurement]:
    """Train on the earlier half of the benign rows, and test on all other rows."""
    benign = [line for line in capture.lines if b"Benign" in line]
    training_count = len(benign) // 2
    trained = TrainedModel.from_capture(capture.with_lines(benign[:training_count]), labelled=False)
    test = trained.read_capture(capture)
    test = test.take_rows(_is_attack(test) | (np.cumsum(~_is_attack(test)) > training_count))
    forest = IsolationForest(random_state=0).fit(trained.encode_features(trained.table))
    yield Measurement(
        f"Without labels, {name}: 1 - ROC area",
        1e4 * (1 - roc_auc_score(_is_attack(test), trained.model.score_table(test).suspicion)),
        "in 10,000",
        "IsolationForest",
        1e4
        * (
            1
            - roc_auc_score(_is_attack(test), -forest.score_samples(trained.encode_features(test)))
        ),
        better="lower",
        target_ratio=1,
    )
    later = benign[training_count:]
    yield Measurement(
        f"Without labels, {name}: alerts on later benign rows",
        1000 * trained.count_alerts(capture.with_lines(later)) / len(later),
        "in 1,000",
        better="lower",
        target=1,
        note=f"{len(later):,} connections",
    )


def _measure_classify_speed(harness: Harness) -> Iterator[Measurement]:
    row_count = 10_000 if harness.quick else 1_000_000
    kinds = ("scan", "sweep", "flood", "half-open")
    attacks = [
        AttackSpec(kind, row_count // 200, 0.1 + 0.2 * index) for index, kind in enumerate(kinds)
    ]
    baseline_log, log, forest = (
        harness.work_directory / name for name in ("quiet.log", "conn.log", "forest")
    )
    baseline_log.write_bytes(generate_zeek_log(row_count // 20))
    text = generate_zeek_log(
        row_count - sum(attack.connection_count for attack in attacks), 1, attacks, labelled=True
    )
    log.write_bytes(text)
    is_attack = [b"Malicious" in line for line in text.splitlines() if not line.startswith(b"#")]

    harness.run_picket("train", "connections", baseline_log)
    harness.run_peer("zat_forest.py", "train", baseline_log, forest)
    harness.run_picket("classify", baseline_log)
    picket_run, peer_run = harness.run_interleaved(
        partial(harness.run_picket, "classify", log, "--format", "csv"),
        partial(harness.run_peer, "zat_forest.py", "classify", log, forest),
    )
    picket_f1, peer_f1 = (
        f1_score(is_attack, _parse_attack_column(run.stdout)) for run in (picket_run, peer_run)
    )
    yield Measurement(
        f"`picket classify`, {row_count:,} synthetic lines of conn.log to CSV",
        picket_run.seconds,
        "s",
        "ZAT + IsolationForest",
        peer_run.seconds,
        better="lower",
        target_ratio=2,
        peak_mb=picket_run.peak_mb,
        note=f"F1 {picket_f1:.3f}; peer (no windows) {peer_f1:.3f}, {peer_run.peak_mb:,.0f} MB",
    )


def _parse_attack_column(verdicts_csv: str) -> list[bool]:
    return [row["attack"].lower() == "true" for row in csv.DictReader(io.StringIO(verdicts_csv))]


def _is_attack(table: Table) -> NDArray[np.bool_]:
    assert table.labels
    return np.asarray(table.labels.decode_names() != "benign")
