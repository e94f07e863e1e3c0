"""Enrolment options and limits. This module imports no numerical library."""

from dataclasses import dataclass
from typing import Literal, get_args

from picket.training.core.errors import InputError

BLOCK_LENGTH = 100
"""The number of consecutive commands that are scored together."""
MIN_COMMANDS = 800
"""The minimum history length. It allows for blank and unparsable lines in a 1,000-line history."""

Method = Literal[
    "default",
    "one-class-svm-binary",
    "one-class-svm-counts",
    "one-class-nb-bernoulli",
    "one-class-nb-multinomial",
    "two-class-svm-binary",
    "two-class-svm-counts",
    "two-class-nb-bernoulli",
    "two-class-nb-multinomial",
]
"""`default` is the frequency model. The others are Wang and Stolfo's baseline methods."""
METHODS: tuple[Method, ...] = get_args(Method)


@dataclass(frozen=True, slots=True)
class EnrolOptions:
    """The parameters for fitting a user's profile."""

    method: Method = "default"
    false_alarm_budget: float = 0.01
    """The target fraction of the user's own blocks that are flagged."""

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(
                f"unknown method {self.method!r}; expected one of {', '.join(METHODS)}",
                code="invalid_option",
                option="method",
            )
        if not 0 < self.false_alarm_budget < 1:
            raise InputError(
                f"false_alarm_budget is {self.false_alarm_budget}; expected a fraction between "
                "0 and 1, such as 0.01 for 1% of blocks",
                code="invalid_option",
                option="false_alarm_budget",
            )

    @property
    def is_two_class(self) -> bool:
        return self.method.startswith("two-class")
