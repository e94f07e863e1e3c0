"""Parsing and validation of single cells. Every format and fast path follows these rules."""

import math
import re
import sys
import unicodedata
from typing import Annotated, Any

from msgspec import Meta

from picket.training.data.schema import Feature

MAX_CATEGORY_CHARACTERS = 200
NON_FINITE_LITERALS = ("Infinity", "-Infinity", "NaN")
"""The strings that a JSON request uses for values that JSON numbers cannot represent."""

_MISSING_LITERALS = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null"})
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf|infinity)", re.ASCII)
# Argus writes the ICMP type and code in its port columns, in hexadecimal.
_HEXADECIMAL = re.compile(r"0x[0-9a-f]{1,8}")
_QUOTIENT_NAME = re.compile(
    r"/|(?:rate|ratio|(?<!pay)load|speed|throughput|[bp]ps|bpp)(?![a-z])|(?<![a-z])per(?![a-z])|persec"
    r"|(?<![a-z])(?:mean|avg|average|std|stddev|var|variance)(?![a-z])",
    re.IGNORECASE,
)


class CellError(Exception):
    """An invalid cell. The caller adds its location and column to the reported error."""

    def __init__(self, expected: str, actual: str) -> None:
        super().__init__(f"must be {expected}, not {actual}")
        self.expected, self.actual = expected, actual


class LabelColumn(Feature):
    """The label column, which is parsed as a category but keeps its letter case."""


def format_value(value: object, max_length: int = 60) -> str:
    """Return the `repr` of an input value, truncated to `max_length` for use in a message."""
    text = repr(value[: max_length + 1] if isinstance(value, str) else value)
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def parse_number(cell: object) -> float | None:
    """Return the numeric value of `cell`: NaN if it is missing, None if it is not a number."""
    if isinstance(cell, str):
        text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
        if _NUMBER.fullmatch(text):
            return float(text)
        if _HEXADECIMAL.fullmatch(text):
            return float.fromhex(text)
        return math.nan if text in _MISSING_LITERALS else _BOOLEAN_VALUES.get(text)
    if isinstance(cell, int) and abs(cell) > sys.float_info.max:
        return math.inf if cell > 0 else -math.inf
    if isinstance(cell, int | float):
        return float(cell)
    return math.nan if cell is None else None


def allows_non_finite(feature: Feature) -> bool:
    """Return whether a numeric cell of `feature` may be empty or infinite.

    This is true for a quotient even if all its training values were finite, because flow meters
    divide by the duration, which is zero for a single-packet flow.
    """
    is_unbounded = feature.minimum is None and feature.maximum is None
    return feature.optional or (is_unbounded and bool(_QUOTIENT_NAME.search(feature.name)))


def get_bounds(feature: Feature) -> tuple[float, float]:
    """Return the inclusive minimum and maximum, which are finite unless `allows_non_finite`."""
    max_magnitude = math.inf if allows_non_finite(feature) else sys.float_info.max
    return (
        -max_magnitude if feature.minimum is None else feature.minimum,
        max_magnitude if feature.maximum is None else feature.maximum,
    )


def read_number(cell: object, feature: Feature, *, strict_types: bool) -> float:
    """Return the value of a numeric cell, or raise CellError if `feature` does not allow it.

    With `strict_types`, booleans and strings other than `NON_FINITE_LITERALS` are rejected.
    """
    value = parse_number(cell)
    has_wrong_type = isinstance(cell, str | bool) and cell not in NON_FINITE_LITERALS
    if value is None or (strict_types and has_wrong_type):
        raise CellError("a number", _describe_cell(cell))
    minimum, maximum = get_bounds(feature)
    if minimum <= value <= maximum or (math.isnan(value) and allows_non_finite(feature)):
        return value
    if math.isnan(value):
        raise CellError("a number", _describe_cell(cell))
    if math.isinf(value) and not allows_non_finite(feature):
        raise CellError("a finite number", str(value))
    expected = f"at least {minimum:g}" if value < minimum else f"at most {maximum:g}"
    raise CellError(expected, f"{value:.15g}")


def read_category(cell: object, feature: Feature) -> str:
    """Return the normalised name in a categorical cell, or raise CellError.

    The name is stripped, NFKC-normalised and in lower case. 6.0 gives "6" and null gives "".
    """
    if cell is None:
        text = ""
    elif isinstance(cell, str) or (isinstance(cell, int | float) and has_numeric_names(feature)):
        text = str(cell)
    else:
        raise CellError("text", _describe_cell(cell))
    if len(text) > MAX_CATEGORY_CHARACTERS:
        raise CellError(f"at most {MAX_CATEGORY_CHARACTERS} characters long", str(len(text)))
    text = unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).strip()
    if text.endswith(".0") and text[:-2].isdigit():
        text = text[:-2]
    if not text and not feature.optional:
        raise CellError("text", _describe_cell(cell))
    return text if isinstance(feature, LabelColumn) else text.lower()


def has_numeric_names(feature: Feature) -> bool:
    """Return whether a categorical feature accepts numbers, such as ports, as category names."""
    return not feature.categories or any(name.isdigit() for name in feature.categories)


def build_cell_type(feature: Feature) -> Any:
    """Return the msgspec type of the cells that the fast paths accept for `feature`.

    Other cells may still be valid: `read_number` and `read_category` decide.
    """
    if feature.kind == "category":
        return str
    minimum, maximum = get_bounds(feature)
    constraints = Meta(
        ge=minimum if minimum > -math.inf else None, le=maximum if maximum < math.inf else None
    )
    number_type = Annotated[float, constraints]
    return number_type | None if allows_non_finite(feature) else number_type


def _describe_cell(cell: object) -> str:
    if isinstance(cell, list | dict):
        return "a list" if isinstance(cell, list) else "an object"
    if isinstance(cell, str) and not cell.strip():
        return "empty"
    if isinstance(cell, float) and math.isnan(cell):
        return "NaN"
    return "null" if cell is None else format_value(cell)
