"""The fraction of benign connections that a baseline flags, on its own and on later traffic."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness import Harness, Measurement
from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source
from picket.training.loading.tables import read_training_table
from picket.training.tabular.columns import TableOptions

LOGS = (
    ("Ubuntu desktop", "ubuntu-benign-day", 1 / 2),
    ("CTU-008 desktop", "ctu-008-mixed.conn.log.labeled", 1 / 2),
    ("CTU-011 desktop", "ctu-011-mixed.conn.log.labeled", 1 / 2),
    ("Internet-facing server", "server-3-days.tar", 1 / 3),
)
"""A name, a path under zeek/, and the fraction of the connections that is the baseline."""


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    for name, path, fraction in LOGS[:1] if harness.quick else LOGS:
        source = Source.from_path(harness.data_directory / "zeek" / path)
        table, _ = read_training_table([source], TableOptions())
        if table.labels:
            table = table.take_rows(table.labels.codes == 0)
        assert table.is_detected is not None
        is_training = np.arange(len(table)) < fraction * len(table)
        baseline = replace(table.take_rows(is_training), labels=None, attack_types=None)
        model = train_connection_model(baseline, TrainingOptions())
        is_flagged = model.score_table(table).labels > 0
        for period, mask, target in (("its own", is_training, 1.5), ("later", ~is_training, 3)):
            yield Measurement(
                f"{name}: {period} connections flagged",
                100 * is_flagged[mask & ~table.is_detected].mean(),
                "%",
                better="lower",
                target=target,
                note=f"trained on the first {len(baseline):,}; detected attacks are not counted",
            )
