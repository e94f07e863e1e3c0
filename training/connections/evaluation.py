"""Evaluation of a connection model on labelled rows: rates, costs and ROC curves."""

from collections import Counter
from collections.abc import Iterable
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray

from picket.training.connections.card import AttackTypeResult, ClassResult, Evaluation, RocPoint
from picket.training.connections.model import ConnectionModel
from picket.training.core.errors import InputError
from picket.training.data.schema import KDD_CLASSES
from picket.training.data.table import Labels, Table
from picket.training.data.verdicts import Detector

KDD_COST_MATRIX = np.array(
    [[0, 1, 2, 2, 2], [1, 0, 2, 2, 2], [2, 1, 0, 2, 2], [3, 2, 2, 0, 2], [4, 2, 2, 2, 0]]
)
"""The KDD Cup's costs, indexed by [true class, predicted class] in the order of `KDD_CLASSES`."""

ROC_FALSE_ALARM_RATES = (*(step / 1000 for step in range(26)), 0.05, 0.1, 0.2, 0.3, 0.5, 0.75)

type RowCosts = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The cost of each row if it is flagged, and its cost if it is not."""


def evaluate_model(
    model: ConnectionModel, batches: Iterable[Table], detector: Detector = "fused"
) -> Evaluation:
    """Score labelled `batches` with `detector` and return the metrics over all their rows."""
    accumulator = _MetricsAccumulator(model, detector)
    for batch in batches:
        accumulator.add_batch(batch)
    return accumulator.build_evaluation()


def compute_ratio(numerator: SupportsFloat, denominator: SupportsFloat) -> float | None:
    """Return the quotient, or None if `denominator` is zero."""
    return float(numerator) / float(denominator) if denominator else None


def compute_roc_area(suspicion: NDArray[np.float32], is_attack: NDArray[np.bool_]) -> float:
    """Return the probability that an attack scores above a normal row. A tie counts as half."""
    normal, attacks = np.sort(suspicion[~is_attack]), np.sort(suspicion[is_attack])
    doubled_ranks = normal.searchsorted(attacks, "left") + normal.searchsorted(attacks, "right")
    return float(doubled_ranks.mean() / (2 * len(normal)))


def compute_roc_points(
    suspicion: NDArray[np.float32], is_attack: NDArray[np.bool_], costs: RowCosts | None
) -> tuple[RocPoint, ...]:
    """Return the ROC point with the lowest threshold within each of `ROC_FALSE_ALARM_RATES`."""
    normal = np.sort(suspicion[~is_attack])[::-1]
    thresholds = {normal[int(rate * len(normal))] for rate in ROC_FALSE_ALARM_RATES}
    points = []
    for threshold in sorted(thresholds, reverse=True):
        is_flagged = suspicion > threshold
        points.append(
            RocPoint(
                float(threshold),
                false_alarm_rate=float(is_flagged[~is_attack].mean()),
                detection_rate=float(is_flagged[is_attack].mean()),
                cost=float(np.where(is_flagged, *costs).mean()) if costs else None,
            )
        )
    return tuple(points)


class _MetricsAccumulator:
    """Collects verdicts batch by batch. It retains 12 bytes per row, not the rows themselves."""

    def __init__(self, model: ConnectionModel, detector: Detector) -> None:
        self.model, self.detector = model, detector
        self.code_by_class = {name: code for code, name in enumerate(model.classes)}
        """The model's classes, followed by those that occur only in the evaluated rows."""
        self.true_codes: list[NDArray[np.int32]] = []
        self.attack_codes: list[NDArray[np.int32]] = []
        """Each row's highest-scoring attack class, which is its prediction if it is flagged."""
        self.suspicions: list[NDArray[np.float32]] = []
        self.row_counts_by_type: Counter[str] = Counter()
        self.detection_counts_by_type: Counter[str] = Counter()
        self.overruled_count = self.overlap_count = 0

    def add_batch(self, batch: Table) -> None:
        if not batch.labels:
            raise InputError("evaluation requires labelled rows", code="labels_required")
        verdicts = self.model.score_table(batch, self.detector)
        class_codes = np.array(list(map(self._encode_class, batch.labels.names)), np.int32)
        true_codes = class_codes[batch.labels.codes]
        self.true_codes.append(true_codes)
        self.attack_codes.append(verdicts.scores[:, 1:].argmax(axis=1).astype(np.int32) + 1)
        self.suspicions.append(verdicts.suspicion)
        self.overruled_count += int(verdicts.overruled.sum())
        self.overlap_count += self.model.training_fingerprints.count_matches(batch.values)
        if types := self._get_comparable_types(batch):
            is_attack = true_codes > 0
            is_detected = is_attack & (verdicts.labels > 0)
            self.row_counts_by_type += _count_labels(types.take_rows(is_attack))
            self.detection_counts_by_type += _count_labels(types.take_rows(is_detected))

    def build_evaluation(self) -> Evaluation:
        if not (row_count := sum(map(len, self.true_codes))):
            raise InputError("there are no rows to evaluate", code="no_rows")
        true_codes = np.concatenate(self.true_codes)
        attack_codes = np.concatenate(self.attack_codes)
        suspicion = np.concatenate(self.suspicions)
        class_names, predicted_classes = tuple(self.code_by_class), self.model.classes
        confusion = np.zeros((len(class_names), len(predicted_classes)), np.int64)
        np.add.at(confusion, (true_codes, np.where(suspicion > 0, attack_codes, 0)), 1)
        present_codes = [code for code, counts in enumerate(confusion) if counts.any() or code == 0]
        true_negatives, false_positives = int(confusion[0, 0]), int(confusion[0, 1:].sum())
        false_negatives, true_positives = int(confusion[1:, 0].sum()), int(confusion[1:, 1:].sum())
        is_attack = true_codes > 0
        attack_count = true_positives + false_negatives
        has_roc = 0 < attack_count < row_count
        # Multiclass metrics are undefined if none of the rows' attack classes is the model's.
        is_comparable = bool(confusion[1 : len(predicted_classes)].any() or not attack_count)
        costs = self._compute_costs(true_codes, attack_codes)
        type_results = self._build_type_results()
        return Evaluation(
            detector=self.detector,
            rows=row_count,
            true_classes=tuple(class_names[code] for code in present_codes),
            predicted_classes=predicted_classes,
            confusion=tuple(map(tuple, confusion[present_codes].tolist())),
            classes=tuple(
                _build_class_result(class_names[code], code, confusion, is_comparable)
                for code in present_codes
            ),
            accuracy=float(confusion.trace() / row_count) if is_comparable else None,
            attack_accuracy=(true_negatives + true_positives) / row_count,
            attack_f1=compute_ratio(
                2 * true_positives, 2 * true_positives + false_negatives + false_positives
            ),
            detection_rate=compute_ratio(true_positives, attack_count),
            false_alarm_rate=compute_ratio(false_positives, false_positives + true_negatives),
            cost=float(np.where(suspicion > 0, *costs).mean()) if costs else None,
            attack_types=type_results,
            seen_detection_rate=self._compute_detection_rate(type_results, seen=True),
            unseen_detection_rate=self._compute_detection_rate(type_results, seen=False),
            overruled=self.overruled_count,
            training_overlap=self.overlap_count / row_count,
            roc_area=compute_roc_area(suspicion, is_attack) if has_roc else None,
            roc=compute_roc_points(suspicion, is_attack, costs) if has_roc else (),
        )

    def _encode_class(self, name: str) -> int:
        if name.casefold() == self.model.schema.normal_class.casefold():
            return 0
        return self.code_by_class.setdefault(name, len(self.code_by_class))

    def _get_comparable_types(self, batch: Table) -> Labels | None:
        """Return the most specific labels, or None if only training or test data has types."""
        if self.model.svms and bool(batch.attack_types) != bool(self.model.card.attack_types):
            return None
        return batch.attack_types or batch.labels

    def _build_type_results(self) -> tuple[AttackTypeResult, ...]:
        """Return the result for each attack type, in descending order of row count."""
        seen_types = (self.model.card.attack_types or self.model.classes) if self.model.svms else ()
        results = (
            AttackTypeResult(
                name, row_count, self.detection_counts_by_type[name] / row_count, name in seen_types
            )
            for name, row_count in self.row_counts_by_type.items()
        )
        return tuple(sorted(results, key=lambda result: (-result.rows, result.name)))

    def _compute_detection_rate(
        self, results: Iterable[AttackTypeResult], *, seen: bool
    ) -> float | None:
        names = [result.name for result in results if result.seen == seen]
        return compute_ratio(
            sum(self.detection_counts_by_type[name] for name in names),
            sum(self.row_counts_by_type[name] for name in names),
        )

    def _compute_costs(
        self, true_codes: NDArray[np.int32], attack_codes: NDArray[np.int32]
    ) -> RowCosts | None:
        """Return the KDD Cup's costs, or None if any class is not in `KDD_CLASSES`."""
        if not set(self.code_by_class) <= set(KDD_CLASSES):
            return None
        order = [KDD_CLASSES.index(name) for name in self.code_by_class]
        cost_matrix = KDD_COST_MATRIX[np.ix_(order, order)]
        return cost_matrix[true_codes, attack_codes], cost_matrix[true_codes, 0]


def _count_labels(labels: Labels) -> Counter[str]:
    counts = np.bincount(labels.codes, minlength=len(labels.names)).tolist()
    return Counter(dict(zip(labels.names, counts, strict=True)))


def _build_class_result(
    name: str, code: int, confusion: NDArray[np.int64], is_comparable: bool
) -> ClassResult:
    row_count = int(confusion[code].sum())
    is_predictable = code < confusion.shape[1]
    correct_count = confusion[code, code] if is_predictable else 0
    predicted_count = confusion[:, code].sum() if is_predictable else 0
    return ClassResult(
        name,
        row_count,
        precision=compute_ratio(correct_count, predicted_count),
        recall=compute_ratio(correct_count, row_count) if is_predictable or is_comparable else None,
        detection_rate=compute_ratio(confusion[code, 1:].sum(), row_count),
    )
