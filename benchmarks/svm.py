"""The one-vs-rest SVMs against five SVCs on KDD-99, and a random forest on flow tables."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score

from benchmarks.baseline_svm import create_baseline_svc, encode_baseline_features
from benchmarks.harness import Harness, Measurement
from benchmarks.inputs import compute_mean_cost, prepare_kdd_files, sample_distinct_rows
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.encoder import Encoder
from picket.training.data.sampling import find_distinct_rows
from picket.training.data.sources import Source
from picket.training.data.table import Table
from picket.training.loading.tables import read_table, read_training_table
from picket.training.svm.fitting import fit_svm
from picket.training.svm.training_set import require_multiclass_labels

FLOW_TABLES = {
    "UNSW-NB15": "unsw-nb15/UNSW_NB15_training-set.zip",
    "CIC-IDS2017": "cic-ids2017/cic_ids2017_multiclass.csv.gz",
}
FIT_SCRIPT = """
import pathlib, sys
from picket.training.data.sources import Source
from picket.training.loading.tables import read_training_table
from picket.training.svm.fitting import fit_svm
fit_svm(read_training_table([Source.from_path(pathlib.Path(sys.argv[1]))])[0])
"""


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    yield from _measure_on_kdd(harness)
    for name, path in FLOW_TABLES.items():
        yield from _compare_with_forest(harness, name, harness.data_directory / path)


def _measure_on_kdd(harness: Harness) -> Iterator[Measurement]:
    training_file, test_file = prepare_kdd_files(harness)
    table, _ = read_training_table([Source.from_path(training_file)])
    test = read_table(Source.from_path(test_file), table.schema, labelled=True)
    distinct = table.take_rows(find_distinct_rows(table)[0])
    labels, encoder = require_multiclass_labels(distinct), Encoder.from_table(distinct)

    columns, svcs = (
        encode_baseline_features(encoder, distinct),
        [create_baseline_svc() for _ in labels.names],
    )
    baseline_seconds = harness.time_call(
        lambda: [svc.fit(columns, labels.codes == code) for code, svc in enumerate(svcs)],
        repeat_count=1,
    )
    peak_mb = harness.run_process(sys.executable, "-c", FIT_SCRIPT, training_file).peak_mb
    fit_svm(sample_distinct_rows(distinct, 100))
    yield Measurement(
        "Fit the SVMs on KDD-99's distinct rows",
        harness.time_call(lambda: fit_svm(distinct)),
        "s",
        "five SVCs",
        baseline_seconds,
        better="lower",
        target_ratio=4,
    )
    yield Measurement(
        "Peak memory of reading and fitting", peak_mb, "MB", better="lower", target=1500
    )

    model = train_connection_model(table, TrainingOptions())
    svms, choice = model.svms, model.feature_choice
    assert svms
    assert choice
    batch = sample_distinct_rows(test, 10_000)
    columns, rows = (
        encode_baseline_features(encoder, batch),
        np.split(batch.values[:1000], min(len(batch), 1000)),
    )
    svms.compute_decisions(rows[0])
    yield Measurement(
        "Score distinct rows in process",
        len(batch) / harness.time_call(lambda: svms.compute_decisions(batch.values)),
        "records/s",
        "five SVCs",
        len(batch) / harness.time_call(lambda: [svc.decision_function(columns) for svc in svcs]),
        target_ratio=50,
        note=f"{svms.support_vector_count:,} support vectors",
    )
    seconds_per_record = harness.time_call(
        lambda: [svms.compute_decisions(row) for row in rows]
    ) / len(rows)
    yield Measurement("Score one record in process", seconds_per_record * 1e6, "µs", better="lower")
    verdicts = np.array(svms.classes)[svms.compute_decisions(test.values).argmax(axis=1)]
    yield Measurement(
        "Cost of the default SVMs on `corrected.gz`",
        compute_mean_cost(test_file, verdicts.tolist()),
        "",
        better="lower",
        target=0.2430,
        note=f"feature set: {choice.name}",
    )


def _compare_with_forest(harness: Harness, name: str, path: Path) -> Iterator[Measurement]:
    """Compare the SVMs of a default model with a forest, on every fourth distinct row."""
    table, _ = read_training_table([Source.from_path(path)])
    table = table.take_rows(find_distinct_rows(table)[0][:: 41 if harness.quick else 1])
    held_out = np.arange(len(table)) % 4 == 3
    training, test = table.take_rows(~held_out), table.take_rows(held_out)
    svm_labels = train_connection_model(training, TrainingOptions()).score_table(test, "svm").labels
    forest_labels, true_labels = (
        _predict_with_forest(training, test),
        require_multiclass_labels(test).codes,
    )

    accuracy, forest_score = (
        100 * float(np.mean(predicted == true_labels)) for predicted in (svm_labels, forest_labels)
    )
    yield Measurement(
        f"Accuracy on {name}", accuracy, "%", "random forest", forest_score, target=forest_score - 1
    )
    macro_f1, forest_score = (
        100 * f1_score(true_labels, predicted, average="macro", zero_division=0)
        for predicted in (svm_labels, forest_labels)
    )
    yield Measurement(
        f"Macro-F1 on {name}", macro_f1, "%", "random forest", forest_score, target_ratio=1
    )


def _predict_with_forest(training: Table, test: Table) -> np.ndarray:
    encoder, forest = (
        Encoder.from_table(training),
        RandomForestClassifier(random_state=0, n_jobs=-1),
    )
    forest.fit(
        encode_baseline_features(encoder, training), require_multiclass_labels(training).codes
    )
    return np.asarray(forest.predict(encode_baseline_features(encoder, test)))
