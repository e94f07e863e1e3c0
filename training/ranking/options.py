"""The user's options for ranking features and selecting the feature sets to train on."""

from dataclasses import dataclass
from typing import Literal, get_args
lazy from importlib.resources import files

lazy import msgspec

from picket.training.core.errors import InputError
from picket.training.core.stored import declare_stored_keys
from picket.training.ranking.results import RankingClassifier
lazy from picket.training.ranking.rules import RuleTable

BUILT_IN_RULES = ("default", "paper", "network")

CostMeasure = Literal["counted", "clock"]
FeatureSetName = Literal[
    "auto",
    "all",
    "important",
    "important-secondary",
    "union",
    "svdf-important",
    "svdf-important-secondary",
    "svdf-union",
    "paper-important",
    "paper-important-secondary",
    "paper-union",
    "paper-svdf-important",
    "paper-svdf-union",
]


@declare_stored_keys("feature_set", "classifier", "rules", "cost", "tolerance", "svdf_threshold")
@dataclass(frozen=True)
class RankingOptions:
    """Options for feature ranking and selection. An invalid value raises InputError."""

    feature_set: FeatureSetName = "auto"
    """The features of each class's SVM. `auto` selects the smallest set within `tolerance`."""
    classifier: RankingClassifier = "svm"
    """The classifier that performance-based ranking refits."""
    rules: str | None = None
    """The name of a built-in rule table, or TOML text. None selects the classifier's table."""
    cost: CostMeasure = "counted"
    """Whether training and testing costs are operation counts or seconds."""
    tolerance: float = 0.05
    """An error count that changes by at most this fraction is treated as unchanged."""
    svdf_threshold: float = 0.2
    """The minimum SVDF weight of an important feature, as a fraction of the class's largest."""

    def __post_init__(self) -> None:
        for name, choices in (
            ("feature_set", get_args(FeatureSetName)),
            ("classifier", get_args(RankingClassifier)),
            ("cost", get_args(CostMeasure)),
        ):
            if getattr(self, name) not in choices:
                raise self._build_error(name, f"one of {', '.join(choices)}")
        if not 0 <= self.tolerance < 1:
            raise self._build_error("tolerance", "at least 0 and below 1")
        if not 0 < self.svdf_threshold <= 1:
            raise self._build_error("svdf_threshold", "above 0 and at most 1")
        if self.rules is not None:
            load_rule_table(self.rules)

    @property
    def effective_rules(self) -> str:
        """`rules`, or the name of the classifier's built-in table if `rules` is None."""
        if self.rules is None:
            return "network" if self.classifier == "network" else "default"
        return self.rules

    def _build_error(self, name: str, requirement: str) -> InputError:
        message = f"{name} must be {requirement}, not {getattr(self, name)!r}"
        return InputError(message, code="invalid_option", option=name)


def load_rule_table(rules: str) -> RuleTable:
    """Parse the built-in table named `rules`, or else `rules` itself as TOML text."""
    if rules in BUILT_IN_RULES:
        rules = files("picket.training.ranking").joinpath(f"tables/{rules}.toml").read_text("utf-8")
    try:
        return msgspec.toml.decode(rules, type=RuleTable)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(
            f"rules must be one of {', '.join(BUILT_IN_RULES)} or a valid TOML rule table: {error}",
            code="invalid_rule_table",
            option="rules",
        ) from error
