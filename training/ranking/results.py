"""Feature rankings and the selected feature sets. Field names are also the API's JSON fields."""

from dataclasses import dataclass
from typing import Literal

from picket.training.core.errors import InputError
from picket.training.core.stored import declare_stored_keys

ImportanceLevel = Literal["important", "secondary", "unimportant"]
RankingMethod = Literal["performance", "svdf"]
RankingClassifier = Literal["svm", "network"]

UNRANKED_NOTE_PREFIX = "{class_name} is not ranked: "
"""Part of the stored format: it is the key by which `Ranking.notes` identifies a class."""


@declare_stored_keys(
    "rule",
    "accuracy",
    "accuracy_change",
    "false_positive_rate",
    "false_positive_change",
    "false_negative_rate",
    "false_negative_change",
    "training_cost_change",
    "testing_cost_change",
    "accuracy_change_together",
    "loss_change_together",
    "twins",
)
@dataclass(frozen=True)
class AblationEvidence:
    """Metrics without one feature. A change is that metric minus its value with all features."""

    rule: str
    """The rule that assigned the feature's level."""
    accuracy: float
    accuracy_change: float
    false_positive_rate: float
    false_positive_change: float
    false_negative_rate: float
    false_negative_change: float
    training_cost_change: float
    """Both cost changes are fractions of the cost with all features."""
    testing_cost_change: float
    accuracy_change_together: float | None = None
    """The change when correlated and redundant features are removed too, if that was measured."""
    loss_change_together: float | None = None
    """The relative change of the hinge loss in the same measurement."""
    twins: tuple[str, ...] = ()
    """The features that are almost perfectly correlated with this one."""


@declare_stored_keys(
    "feature", "number", "rank", "level", "score", "evidence", "weight", "category"
)
@dataclass(frozen=True)
class RankedFeature:
    """One feature's position in the ranking of one class."""

    feature: str
    number: int
    rank: int
    level: ImportanceLevel
    score: float
    """The accuracy lost without the feature in percentage points, or its absolute SVDF weight."""
    evidence: AblationEvidence | None = None
    weight: float | None = None
    """SVDF only: positive if higher values raise the class's decision value."""
    category: str | None = None
    """SVDF only: the category to which the sign of a categorical feature's weight applies."""


@declare_stored_keys("method", "classifier", "rows", "classes", "notes")
@dataclass(frozen=True)
class Ranking:
    """The ranking of all features for each class, by one method."""

    method: RankingMethod
    classifier: RankingClassifier
    rows: int
    """The number of sampled rows."""
    classes: dict[str, tuple[RankedFeature, ...]]
    """Most important feature first. A class with too few rows is omitted, and has a note."""
    notes: tuple[str, ...] = ()

    def get_features(self, class_name: str, *levels: ImportanceLevel) -> tuple[str, ...]:
        """Return the names of a class's features at any of `levels`, most important first."""
        return tuple(entry.feature for entry in self.classes[class_name] if entry.level in levels)

    def get_unranked_note(self, class_name: str) -> str | None:
        """Return the note that says why a class was omitted. `class_name` is case-insensitive."""
        prefix = UNRANKED_NOTE_PREFIX.format(class_name=class_name).casefold()
        return next((note for note in self.notes if note.casefold().startswith(prefix)), None)

    def require_ranked_classes(self) -> None:
        """Raise InputError, with the notes as its message, if no class was ranked."""
        if not self.classes:
            raise InputError(" ".join(self.notes), code="no_ranked_classes")


@declare_stored_keys(
    "name",
    "mean_features",
    "scoring_work",
    "accuracy",
    "macro_f1",
    "false_alarm_rate",
    "unseen_detection_rate",
)
@dataclass(frozen=True)
class FeatureSetTrial:
    """The validation metrics of one candidate feature set."""

    name: str
    mean_features: float
    """The mean number of features per class."""
    scoring_work: int
    """The number of support vectors times their number of features."""
    accuracy: float
    macro_f1: float
    false_alarm_rate: float
    unseen_detection_rate: float | None = None
    """The detection rate of attack types held out of training. None if it was not measured."""


@declare_stored_keys("name", "sets", "trials")
@dataclass(frozen=True)
class FeatureChoice:
    """The feature set on which a model's SVMs are trained."""

    name: str
    sets: dict[str, tuple[str, ...]]
    """Maps a class name to the features that its SVM uses."""
    trials: tuple[FeatureSetTrial, ...] = ()
    """For `auto`: the trial with all features, then the candidates in ascending order of size."""


@dataclass(frozen=True)
class RankingAgreement:
    """The similarity of two rankings of one class."""

    shared_important: tuple[str, ...]
    overlap: float
    """The Jaccard index of the two sets of important features; 1 if both are empty."""
    rank_correlation: float
    """Spearman's correlation, -1 to 1."""


def compute_agreement(first: Ranking, second: Ranking) -> dict[str, RankingAgreement]:
    """Return the agreement for each class that both rankings contain."""
    return {
        name: _compute_class_agreement(entries, second.classes[name])
        for name, entries in first.classes.items()
        if name in second.classes
    }


def _compute_class_agreement(
    first: tuple[RankedFeature, ...], second: tuple[RankedFeature, ...]
) -> RankingAgreement:
    by_name = {entry.feature: entry for entry in second}
    pairs = [(entry, by_name[entry.feature]) for entry in first if entry.feature in by_name]
    shared = tuple(
        left.feature for left, right in pairs if left.level == right.level == "important"
    )
    union_size = sum("important" in (left.level, right.level) for left, right in pairs)
    squared_differences = sum((left.rank - right.rank) ** 2 for left, right in pairs)
    correlation = 1 - 6 * squared_differences / max(len(pairs) ** 3 - len(pairs), 1)
    return RankingAgreement(shared, len(shared) / union_size if union_size else 1.0, correlation)
