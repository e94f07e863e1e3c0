"""Rule tables, which map the effects of removing a feature to that feature's importance level."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec

from picket.training.ranking.results import ImportanceLevel

Direction = Literal["down", "unchanged", "up"]
Condition = Direction | Annotated[tuple[Direction, ...], msgspec.Meta(min_length=1)] | None
"""The direction, or directions, in which a metric must change. None matches any."""


class RankingRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Assigns `level` to a feature whose removal satisfies every condition."""

    level: ImportanceLevel
    accuracy: Condition = None
    together: Condition = None
    """The result of joint ablation, which also removes correlated and redundant features."""
    training_cost: Condition = None
    testing_cost: Condition = None
    false_positives: Condition = None
    false_negatives: Condition = None

    def __post_init__(self) -> None:
        if not self.conditions:
            raise ValueError("a rule requires at least one condition")

    @property
    def conditions(self) -> dict[str, tuple[Direction, ...]]:
        """The accepted directions of each metric that has a condition."""
        return {
            metric: condition if isinstance(condition, tuple) else (condition,)
            for metric, condition in msgspec.structs.asdict(self).items()
            if metric != "level" and condition is not None
        }

    def __str__(self) -> str:
        return ", ".join(
            f"{metric.replace('_', ' ')} {' or '.join(directions)}"
            for metric, directions in self.conditions.items()
        )


class RuleTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Rules in order of precedence, and the level of a feature that matches none."""

    rules: Annotated[tuple[RankingRule, ...], msgspec.Meta(min_length=1, max_length=1000)]
    otherwise: ImportanceLevel = "secondary"

    def has_condition_on(self, metric: str) -> bool:
        return any(metric in rule.conditions for rule in self.rules)

    def assign_level(self, directions: Mapping[str, Direction]) -> tuple[ImportanceLevel, str]:
        """Return the level and the description of the first rule that `directions` satisfies."""
        for number, rule in enumerate(self.rules, 1):
            if all(directions[metric] in accepted for metric, accepted in rule.conditions.items()):
                return rule.level, f"{number}: {rule}"
        return self.otherwise, "otherwise"
