"""Converts verdict arrays to per-record results, for `POST /classify` and `picket classify`."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numba
import numpy as np
from numpy.typing import NDArray

from picket.training.data.verdicts import Reason, Verdicts

ROUNDING_SCALE = 1e6
"""Scores are rounded to six decimals, which is about the precision of a float32."""


class RecordResult(msgspec.Struct, omit_defaults=True, gc=False):
    """The fields of `ResultRead` as a msgspec struct, which is much faster to build and encode."""

    label: str
    attack: bool
    overruled: bool
    scores: Any
    novelty: float
    suspicion: float
    reasons: Sequence[Reason] | None = None


def build_results(
    verdicts: Verdicts, reasons: Sequence[Sequence[Reason]] | None
) -> list[RecordResult]:
    """Return one result per row of `verdicts`, with that row's `reasons` if they are given."""
    labels = verdicts.labels.tolist()
    *scores, novelty, suspicion = round_scores(verdicts).tolist()
    # Mapping over columns keeps the per-record loop in C.
    columns: list[Iterable[Any]] = [
        map(verdicts.classes.__getitem__, labels),
        map(bool, labels),
        verdicts.overruled.tolist(),
        map(_build_scores_factory(verdicts.classes), *scores, strict=True),
        novelty,
        suspicion,
    ]
    if reasons is not None:
        columns.append(reasons)
    return list(map(RecordResult, *columns, strict=True))


def round_scores(verdicts: Verdicts) -> NDArray[np.float64]:
    """Return the rounded class scores, novelty and suspicion: shape (n_classes + 2, n_rows)."""
    rounded: NDArray[np.float64] = _stack_rounded_scores(
        verdicts.scores, verdicts.novelty, verdicts.suspicion
    )
    return rounded


@numba.njit(cache=True)
def _stack_rounded_scores(
    scores: NDArray[np.float32], novelty: NDArray[np.float32], suspicion: NDArray[np.float32]
) -> NDArray[np.float64]:
    # Compiled because the overhead of the numpy calls would exceed the time to score one record.
    row_count, class_count = scores.shape
    rounded = np.empty((class_count + 2, row_count))
    for row in range(row_count):
        for class_index in range(class_count):
            score = scores[row, class_index]
            rounded[class_index, row] = np.rint(score * ROUNDING_SCALE) / ROUNDING_SCALE
        rounded[class_count, row] = np.rint(novelty[row] * ROUNDING_SCALE) / ROUNDING_SCALE
        rounded[class_count + 1, row] = np.rint(suspicion[row] * ROUNDING_SCALE) / ROUNDING_SCALE
    return rounded


@lru_cache(maxsize=64)
def _build_scores_factory(classes: tuple[str, ...]) -> Callable[..., object]:
    """Return a callable that maps one score per class to a value that encodes as a JSON object.

    A struct is several times faster than a dict, but msgspec rejects keys that need JSON escapes.
    """
    keys = {f"class_{index}": name for index, name in enumerate(classes)}
    try:
        return msgspec.defstruct("Scores", list(keys), rename=keys, gc=False)
    except ValueError:
        return lambda *scores: dict(zip(classes, scores, strict=True))
