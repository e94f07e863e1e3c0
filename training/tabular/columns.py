"""Column names, the options that select columns, and the matching of columns to features."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

from picket.training.core.errors import InputError, LimitError
from picket.training.data.schema import Feature, Schema, SourceKind

ColumnRole = Literal["number", "category", "label", "left out"]

MAX_COLUMNS = 2000
_WORD_SEPARATORS = re.compile(r"[\s_\-\ufeff]+")
_NUMBER_RANGE = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?")


@dataclass(frozen=True)
class TableOptions:
    """Overrides for schema inference.

    A column selector is a name, a 1-based number, a range (10-22) or a comma-separated list.
    """

    label: str | None = None
    normal_class: str | tuple[str, ...] | None = None
    """One or more labels, or shell patterns of labels, that denote normal traffic."""
    ignore_labels: tuple[str, ...] = ()
    """Rows with these labels, or with labels that match these shell patterns, are skipped."""
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """Columns to use even if inference would exclude them."""
    categories: tuple[str, ...] = ()
    """Numeric columns to read as categories."""

    @property
    def normal_patterns(self) -> tuple[str, ...]:
        """`normal_class` as a tuple."""
        patterns = self.normal_class
        return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


@dataclass(frozen=True)
class ColumnDecision:
    """The role that schema inference assigned to one column, which is numbered from 1."""

    name: str
    number: int
    role: ColumnRole
    reason: str = ""


@dataclass(frozen=True)
class SchemaDecisions:
    """A report of the inferred schema: the label, each column's role, and notes for the user."""

    source: SourceKind
    label_column: str | None
    normal_class: str
    columns: tuple[ColumnDecision, ...]
    notes: tuple[str, ...] = ()

    @property
    def excluded_columns(self) -> tuple[ColumnDecision, ...]:
        return tuple(column for column in self.columns if column.role == "left out")


@dataclass(frozen=True)
class ColumnMapping:
    """The correspondence between a schema's features and the columns of an input."""

    indices: tuple[int | None, ...]
    """The column index of each feature, or None if the input lacks the feature."""
    extra_columns: tuple[str, ...]
    """Columns that are neither features nor columns that training excluded."""

    @classmethod
    def from_columns(cls, schema: Schema, columns: tuple[str, ...]) -> Self:
        """Match `columns` to the features of `schema` by normalised name."""
        names = map(normalise_name, deduplicate_names(columns))
        unmatched = {name: index for index, name in enumerate(names)}
        indices = tuple(unmatched.pop(normalise_name(name), None) for name in schema.names)
        known = {normalise_name(name) for name in schema.columns if name != schema.label_column}
        extra_columns = (columns[index] for name, index in unmatched.items() if name not in known)
        return cls(indices, tuple(extra_columns))

    def find_missing_features(self, schema: Schema) -> list[Feature]:
        pairs = zip(schema.features, self.indices, strict=True)
        return [feature for feature, index in pairs if index is None]


def normalise_name(name: str) -> str:
    """Return the form in which column names are compared: `Src Bytes` gives `src_bytes`."""
    return _WORD_SEPARATORS.sub("_", name.casefold()).strip("_")


def to_snake_case(name: str) -> str:
    """Normalise `name`, also splitting camel case and punctuation: `isAttack?` is `is_attack`."""
    return normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name))


@lru_cache(16)
def deduplicate_names(header: tuple[str, ...]) -> tuple[str, ...]:
    """Return unique, stripped names. Blanks become `column_N`; duplicates get `.1`, `.2`, ..."""
    check_column_count(len(header))
    name_counts: Counter[str] = Counter()
    names = []
    for number, cell in enumerate(header, 1):
        name = base_name = cell.strip() or f"column_{number}"
        while normalise_name(name) in name_counts:
            name = f"{base_name}.{name_counts[normalise_name(base_name)]}"
            name_counts[normalise_name(base_name)] += 1
        name_counts[normalise_name(name)] += 1
        names.append(name)
    return tuple(names)


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        message = f"A record may have at most {MAX_COLUMNS:,} fields, not {column_count:,}."
        raise LimitError(message, code="too_many_fields", limit=MAX_COLUMNS)


def list_headerless_layouts(
    schema: Schema, *, allow_label: bool = True
) -> dict[int, tuple[str, ...]]:
    """Return the column names of each accepted layout of headerless rows, by column count.

    A row holds the training file's columns, with or without the label, or only the features.
    """
    label = schema.label_column or "label"
    layouts = [tuple(name for name in schema.columns if name != label)]
    if allow_label:
        layouts.append(schema.columns)
        if schema.source == "kdd":
            layouts += [(*schema.columns, label), (*schema.columns, label, "difficulty")]
    layouts = [layout for layout in layouts if set(schema.names) <= set(layout)]
    # Of two layouts with the same column count, the later one takes precedence.
    layouts.insert(0 if label in schema.names else len(layouts), schema.names)
    return {len(layout): layout for layout in layouts}


def select_columns(selectors: Iterable[str], names: Sequence[str]) -> set[str]:
    """Return the members of `names` that the column selectors of `TableOptions` refer to."""
    name_by_key = {normalise_name(name): name for name in names}
    selected: set[str] = set()
    for selector in selectors:
        # A column name may itself contain a comma.
        for item in [selector] if normalise_name(selector) in name_by_key else selector.split(","):
            span = _NUMBER_RANGE.fullmatch(item.strip())
            if normalise_name(item) in name_by_key:
                selected.add(name_by_key[normalise_name(item)])
            elif span and 1 <= int(span[1]) <= int(span[2] or span[1]) <= len(names):
                selected.update(names[int(span[1]) - 1 : int(span[2] or span[1])])
            else:
                raise InputError(
                    f"There is no column {item.strip()!r}. The columns, numbered 1 to"
                    f" {len(names)}, are: {', '.join(names)}.",
                    code="unknown_column",
                    column=item.strip(),
                )
    return selected
