"""The outputs of a connection model, and the interface for scoring with one."""

from dataclasses import dataclass
from typing import Literal, Protocol

lazy import numpy as np
lazy from numpy.typing import NDArray

lazy from picket.training.data.schema import Schema
lazy from picket.training.data.table import Table

Detector = Literal["fused", "svm", "som"]

# Aliases are evaluated lazily, so the command line can import this module without numpy.
type IndexArray = NDArray[np.int32]
type ScoreArray = NDArray[np.float32]
type MaskArray = NDArray[np.bool_]


@dataclass(slots=True)
class Verdicts:
    """The verdicts for a table. Each array has one entry per row."""

    classes: tuple[str, ...]
    """The class names, normal first. A model trained without attacks has (normal, anomaly)."""
    labels: IndexArray
    """Indices into `classes`. A nonzero label is an attack."""
    scores: ScoreArray
    """Shape (rows, classes). A higher score means that the class is more likely."""
    novelty: ScoreArray
    """The distance from normal traffic, mapped to the range 0 to 1."""
    overruled: MaskArray
    """True where the SVMs predicted normal but the SOM's distance made the row an attack."""
    suspicion: ScoreArray
    """The decision value: a row is an attack if it exceeds 0. ROC curves vary that threshold."""


@dataclass(slots=True)
class Reason:
    """A feature's contribution to a verdict."""

    feature: str
    value: str | float | None
    detector: Literal["svm", "som"]
    weight: float
    usual: str | float | None = None
    """The feature's value in the nearest normal prototype of the SOM."""


class ConnectionScorer(Protocol):
    """The scoring interface of `ConnectionModel`, which a proxy for a remote model also has."""

    @property
    def schema(self) -> Schema: ...

    @property
    def classes(self) -> tuple[str, ...]: ...

    def score_table(self, table: Table, detector: Detector = "fused") -> Verdicts: ...

    def explain_verdicts(
        self, table: Table, verdicts: Verdicts, detector: Detector = "fused"
    ) -> list[list[Reason]]: ...
