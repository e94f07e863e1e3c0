"""The callback through which long-running functions report their progress."""

from collections.abc import Callable

ProgressCallback = Callable[[str, float], None]
"""Receives a stage's name and its completed fraction, 0 to 1. It may raise to cancel the work."""


def ignore_progress(stage: str, fraction: float) -> None:
    """The default `ProgressCallback`, which does nothing."""
