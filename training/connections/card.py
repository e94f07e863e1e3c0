"""The model card and the evaluation report.

Field names are documented JSON fields: `rows` is a row count, and a `share` is a fraction from 0
to 1. A rate whose denominator is zero is None.
"""

from dataclasses import dataclass

from picket.training.connections.options import TrainingOptions
from picket.training.core.stored import declare_stored_keys


@declare_stored_keys("name", "rows", "precision", "recall", "detection_rate")
@dataclass(frozen=True)
class ClassResult:
    """The metrics for the rows of one true class."""

    name: str
    rows: int
    precision: float | None
    recall: float | None
    detection_rate: float | None
    """The fraction of the rows that were flagged as an attack of any class."""


@declare_stored_keys("name", "rows", "detection_rate", "seen")
@dataclass(frozen=True)
class AttackTypeResult:
    """The detection rate for one attack type."""

    name: str
    rows: int
    detection_rate: float
    seen: bool
    """Whether the training data contained this type."""


@declare_stored_keys("threshold", "false_alarm_rate", "detection_rate", "cost")
@dataclass(frozen=True)
class RocPoint:
    """The metrics obtained by flagging the rows whose suspicion exceeds `threshold`."""

    threshold: float
    false_alarm_rate: float
    detection_rate: float
    cost: float | None


@declare_stored_keys(
    "detector",
    "rows",
    "true_classes",
    "predicted_classes",
    "confusion",
    "classes",
    "accuracy",
    "attack_accuracy",
    "attack_f1",
    "detection_rate",
    "false_alarm_rate",
    "cost",
    "attack_types",
    "seen_detection_rate",
    "unseen_detection_rate",
    "overruled",
    "training_overlap",
    "roc_area",
    "roc",
)
@dataclass(frozen=True)
class Evaluation:
    """The metrics of one detector on labelled rows."""

    detector: str
    rows: int
    true_classes: tuple[str, ...]
    predicted_classes: tuple[str, ...]
    confusion: tuple[tuple[int, ...], ...]
    """The confusion matrix, of shape (true_classes, predicted_classes). Normal is first."""
    classes: tuple[ClassResult, ...]
    accuracy: float | None
    """Multiclass accuracy; None if the rows and the model have no attack class in common."""
    attack_accuracy: float
    """Binary accuracy: attack or normal."""
    attack_f1: float | None
    detection_rate: float | None
    false_alarm_rate: float | None
    cost: float | None
    """The mean misclassification cost of the KDD Cup; None unless all classes are KDD's."""
    attack_types: tuple[AttackTypeResult, ...]
    seen_detection_rate: float | None
    unseen_detection_rate: float | None
    overruled: int
    """The number of rows that the SVMs predicted normal but the fused detector flagged."""
    training_overlap: float
    """The fraction of the rows that also occur in the training data."""
    roc_area: float | None
    roc: tuple[RocPoint, ...]


@declare_stored_keys("number", "rows", "share", "traits", "trimmed_share", "excluded")
@dataclass(frozen=True)
class Cluster:
    """A cluster of similar rows in a baseline, which is training data without attack labels."""

    number: int
    rows: int
    share: float
    traits: dict[str, str | float | None]
    """The features that best distinguish the cluster, with their typical values."""
    trimmed_share: float
    """The fraction of the cluster's rows that were removed as probable attacks."""
    excluded: bool
    """Whether the cluster is in `exclude_clusters`."""


@declare_stored_keys(
    "options",
    "seed",
    "rows",
    "distinct_rows",
    "data_sha256",
    "libraries",
    "synthetic",
    "attack_types",
    "notes",
    "validation",
    "clusters",
)
@dataclass(frozen=True)
class ModelCard:
    """The provenance and validation results of a connection model."""

    options: TrainingOptions
    seed: int
    rows: int
    distinct_rows: int
    data_sha256: str
    libraries: dict[str, str]
    synthetic: bool
    attack_types: tuple[str, ...]
    """The attack types (such as smurf) in the training data, if the source has them."""
    notes: tuple[str, ...]
    """Warnings from training, for display to the user."""
    validation: Evaluation | None
    """The evaluation of the fused detector on the holdout rows or, for a baseline, on every
    training row, including those that were removed as probable attacks."""
    clusters: tuple[Cluster, ...]
    """For a baseline, its clusters in descending order of size."""
