"""Accumulates request and verdict statistics in memory, for a background task to flush."""

import threading
from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from picket.app.db.database import Database
from picket.app.monitoring.metrics import MetricsSnapshot, RequestRecorder, SnapshotStore
from picket.app.monitoring.traffic import COMMAND_BLOCK_MODEL, TrafficBuffer, VerdictKey
from picket.app.registry.cache import ServedModel
from picket.training.core.errors import PicketError
from picket.training.data.table import Table
from picket.training.data.verdicts import Verdicts

MAX_SAMPLE_ROWS = 1500
STRIDE_GROWTH_FACTOR = 3


class TrafficSampler:
    """Counts the verdicts of one model version and samples its input rows for drift detection.

    It keeps every `stride`-th row. When the sample would exceed `MAX_SAMPLE_ROWS`, the stride is
    multiplied by `STRIDE_GROWTH_FACTOR` and the existing sample is subsampled to match.
    """

    def __init__(self, served_model: ServedModel) -> None:
        self.served_model = served_model
        self.class_counts = [0] * len(served_model.model.classes)
        self._samples: list[NDArray[np.float64]] = []
        self._total_row_count = 0
        self._stride = 1

    def add_rows(self, values: NDArray[np.float64], labels: NDArray[np.int32]) -> None:
        """Add rows of shape (n_rows, n_features) and their predicted class indices (n_rows,)."""
        row_count = len(labels)
        if row_count == 1:
            self.class_counts[labels.item()] += 1
        else:
            for class_index, count in enumerate(np.bincount(labels).tolist()):
                self.class_counts[class_index] += count
        while self._total_row_count + row_count > MAX_SAMPLE_ROWS * self._stride:
            if self._samples:
                self._samples = [np.concatenate(self._samples)[::STRIDE_GROWTH_FACTOR]]
            self._stride *= STRIDE_GROWTH_FACTOR
        first_index = -self._total_row_count % self._stride
        if first_index < row_count:
            self._samples.append(values[first_index :: self._stride].copy())
        self._total_row_count += row_count

    def estimate_histograms(self) -> NDArray[np.int64]:
        """Return the sample's counts in the model's drift bins, scaled up by the stride."""
        reference = self.served_model.model.drift_reference
        return reference.count_bins(np.concatenate(self._samples)) * self._stride


class Monitor:
    """The statistics of one server process. The `record_*` methods perform no I/O."""

    def __init__(self, database: Database) -> None:
        self.request_recorder = RequestRecorder()
        self._record_lock = threading.Lock()
        self._samplers: dict[int, TrafficSampler] = {}
        self._block_counts: defaultdict[bool, int] = defaultdict(int)
        self._aggregate_lock = threading.Lock()
        self._verdict_totals: Counter[tuple[str, str]] = Counter()
        self._snapshot_store = SnapshotStore()
        self._traffic_buffer = TrafficBuffer(database)

    def record_verdicts(self, served_model: ServedModel, table: Table, verdicts: Verdicts) -> None:
        """Record the connection records in `table` and the verdicts that they received."""
        with self._record_lock:
            sampler = self._samplers.get(id(served_model))
            if sampler is None:
                sampler = self._samplers[id(served_model)] = TrafficSampler(served_model)
            sampler.add_rows(table.values, verdicts.labels)

    def record_block(self, is_masquerade: bool) -> None:
        """Record the verdict of one command block."""
        with self._record_lock:
            self._block_counts[is_masquerade] += 1

    def collect_snapshots(self) -> list[MetricsSnapshot]:
        """Return the counters of every process of this server, without using the database."""
        self._aggregate_records()
        return self._snapshot_store.read_snapshots()

    def store_traffic(self) -> None:
        """Write the verdict counts and feature histograms recorded so far to the database."""
        self._aggregate_records()
        self._traffic_buffer.store_counts()

    def flush(self) -> None:
        """Write the request log and store the traffic statistics."""
        self.request_recorder.flush_log()
        self.store_traffic()

    def close(self) -> None:
        with suppress(PicketError):
            self.flush()

    def _aggregate_records(self) -> None:
        """Move the recorded verdicts to the totals and the traffic buffer; write a snapshot."""
        with self._aggregate_lock:
            with self._record_lock:
                samplers, self._samplers = self._samplers, {}
                block_counts, self._block_counts = self._block_counts, defaultdict(int)
            for sampler in samplers.values():
                served_model = sampler.served_model
                for class_index, count in enumerate(sampler.class_counts):
                    label = served_model.model.classes[class_index]
                    self._add_verdicts(VerdictKey(served_model.name, label, class_index > 0), count)
                if any(sampler.class_counts):
                    self._traffic_buffer.add_histograms(served_model, sampler.estimate_histograms())
            for is_masquerade, count in block_counts.items():
                label = "masquerade" if is_masquerade else "normal"
                self._add_verdicts(VerdictKey(COMMAND_BLOCK_MODEL, label, is_masquerade), count)
            latencies = self.request_recorder.latencies.copy()
            self._snapshot_store.write_snapshot(
                MetricsSnapshot(list(latencies.items()), list(self._verdict_totals.items()))
            )

    def _add_verdicts(self, key: VerdictKey, count: int) -> None:
        self._verdict_totals[key.model, key.label] += count
        if count:
            self._traffic_buffer.add_verdicts(key, count)
