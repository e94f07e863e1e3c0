"""The options for training a connection model."""

from dataclasses import dataclass, field
from typing import get_args

from picket.training.core.errors import InputError
from picket.training.core.stored import declare_stored_keys
from picket.training.ranking.options import RankingOptions
from picket.training.som.fitting import SomTrainingMethod

MAX_SEED = 2**31 - 1
MAX_MAP_SIZE = 50
MAX_FALSE_ALARM_BUDGET = 0.5


@declare_stored_keys(
    "false_alarm_budget",
    "seed",
    "synthetic",
    "ranking",
    "map_training",
    "map_size",
    "exclude_clusters",
    "keep_clusters",
)
@dataclass(frozen=True)
class TrainingOptions:
    """Training parameters. The field names are also the JSON fields of jobs and model cards."""

    false_alarm_budget: float = 0.01
    """The maximum fraction of normal records that may be flagged."""
    seed: int = 0
    synthetic: bool = False
    """Whether the training data is synthetic. The model card reports it."""
    ranking: RankingOptions = field(default_factory=RankingOptions)
    map_training: SomTrainingMethod = "dss"
    map_size: int = 20
    """The number of SOM units along each side of the grid; reduced for small tables."""
    exclude_clusters: tuple[int, ...] = ()
    """Baseline clusters to exclude, numbered as in an earlier run with the same rows and seed."""
    keep_clusters: tuple[int, ...] = ()
    """Baseline clusters to treat as normal traffic, even if their rows are outliers."""

    def __post_init__(self) -> None:
        if not 0 < self.false_alarm_budget <= MAX_FALSE_ALARM_BUDGET:
            self._reject_option(
                "false_alarm_budget", f"above 0 and at most {MAX_FALSE_ALARM_BUDGET} (0.01 is 1%)"
            )
        if not 0 <= self.seed <= MAX_SEED:
            self._reject_option("seed", f"from 0 to {MAX_SEED}")
        if self.map_training not in get_args(SomTrainingMethod):
            self._reject_option("map_training", f"one of {', '.join(get_args(SomTrainingMethod))}")
        if not 2 <= self.map_size <= MAX_MAP_SIZE:
            self._reject_option("map_size", f"from 2 to {MAX_MAP_SIZE}")
        for option in ("exclude_clusters", "keep_clusters"):
            if any(number < 1 for number in getattr(self, option)):
                self._reject_option(option, "cluster numbers of at least 1")
        if set(self.exclude_clusters) & set(self.keep_clusters):
            self._reject_option("keep_clusters", "disjoint from exclude_clusters")

    def _reject_option(self, option: str, requirement: str) -> None:
        message = f"{option} must be {requirement}, not {getattr(self, option)!r}"
        raise InputError(message, code="invalid_option", option=option)
