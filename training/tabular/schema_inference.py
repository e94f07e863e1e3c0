"""Infers a provisional schema from a table's header and first rows.

It excludes columns that leak the label: identifiers, addresses, timestamps and second labels give
high scores on a test file but do not generalise. Each `detect_*_leak` function returns the reason
to exclude a column, or None. `training_table` finalises the schema after reading every row.
"""

import ipaddress
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from picket.training.core.errors import InputError
from picket.training.data.schema import (
    DIFFICULTY_COLUMN_NAMES,
    KDD_ATTACK_CLASSES,
    KDD_CLASSES,
    KDD_SCHEMA,
    Feature,
    Schema,
)
from picket.training.data.table import Labels
from picket.training.tabular.cells import parse_number
from picket.training.tabular.columns import (
    TableOptions,
    normalise_name,
    select_columns,
    to_snake_case,
)
from picket.training.tabular.converter import Row
from picket.training.tabular.labels import (
    AMBIGUOUS_LABEL_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    is_attack_flag_name,
    is_label_column_name,
    is_normal_label,
    normalise_label,
)
from picket.training.tabular.reader import TableReader

DROPPED_REASON = "dropped by the user"
MIN_KDD_COLUMNS = 10
"""The minimum number of KDD names in a KDD header. Other tables share a few, such as duration."""
MIN_LEAK_DETECTION_ROWS = 20
"""In fewer rows, a pattern in a column's values may be due to chance."""

MIN_ROW_INDEX_ROWS = 200
"""The minimum number of rows for detecting a shuffled row index."""

_DIFFICULTY_REASON = "NSL-KDD's difficulty score"
_KDD_LABELS = {*KDD_ATTACK_CLASSES, *KDD_CLASSES, "anomaly", "attack"}
_KDD_DOTTED_LABELS = {f"{name}." for name in KDD_ATTACK_CLASSES}
_ATTACK_LABELS = {"attack", "malicious", "anomaly", "intrusion"}
# Spreadsheet number formats: 1,234 and 1.234.567 and 1,5 and 5% and (1) and 1-
_FORMATTED_NUMBER = re.compile(
    r"-?(?:\d{1,3}(?:(?:[,'\s]\d{3})+|(?:\.\d{3}){2})(?:[.,]\d+)?|\d+,\d+|[\d.,]+\s?[%-])"
    r"|\([\d.,]+\)"
)
_LEAKING_NAME_PATTERNS = (
    (r"(?:\w+_)?(?:flow|session|conn|connection|community)_?u?id|uu?id|guid", "a flow id"),
    (r"(?:(?:row|record|event|seq)_?)?(?:id|idx|index)|row|no|unnamed(?:_\d+)?", "a row id"),
    (r"(?:row|record|line)_(?:no|num|number)|index_level_\d+|level_0", "a row id"),
    (
        # Only these words may occur: `flows_per_src_ip` is a count, not an address.
        r"(?=.*(?:ip|mac|oui|addr))(?:(?:ip|v[46]|mac|oui|addr|address|s|d|src|dst|dest|source"
        r"|destination|orig|resp|client|server|host|local|remote|in|out|nat|post|next|hop)_?)+"
        r"|id_(?:orig|resp)_h",
        "an address",
    ),
    (
        r"(?:\w+_)?(?:time_?stamp|date_?time|date)|ts|[sl]time|(?:start|end|last)_?time"
        r"|(?:\w+_)?(?:first|last)_(?:seen|switched)(?:_[mun]?s)?",
        "a timestamp",
    ),
)
_TRAFFIC_ATTRIBUTE_WORDS = {
    *("bytes", "byts", "ibyt", "obyt", "sbytes", "dbytes", "octets", "size", "len", "length"),
    *("packets", "pkts", "ipkt", "opkt", "spkts", "dpkts", "dur", "duration", "rate", "ttl"),
    *("proto", "protocol", "service", "state", "flags", "syn", "port", "sport", "dport"),
}
_MAC_ADDRESS = re.compile(r"[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5}", re.I)
_MAC_PREFIX = re.compile(r"[0-9a-f]{2}(?::[0-9a-f]{2}){2}", re.I)
"""An OUI, the manufacturer's part of a MAC address. Without a letter, it may be a time of day."""
_EMBEDDED_IPV4 = re.compile(r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\d)")
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])(?:\d\d?|[a-z]{3})\1\d{2,4}|\d:\d\d|\d, \d{4}", re.I)
# Unix times from 1995 to 2050, spanning at most ten years.
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS, _MAX_TIME_SPAN_SECONDS = 7.9e8, 2.53e9, 3.2e8


@dataclass(frozen=True)
class ProvisionalSchema:
    """A schema inferred from a sample. Its features have no categories yet."""

    schema: Schema
    columns: tuple[str, ...]
    """All columns, in the order that column numbers refer to."""
    exclusions: dict[str, str]
    """The reason for excluding each excluded column."""
    forced_columns: set[str]
    """Features that leak detection must not exclude."""
    untyped_columns: Collection[str] = ()
    """Columns that are empty in the sample. They are read as categories and typed afterwards."""
    has_empty_labels: bool = False
    """Whether the label column is empty in the whole sample. Empty labels are then allowed."""


@dataclass(frozen=True)
class _ColumnSample:
    name: str
    strings: list[str]
    """The cells that are neither numbers nor missing."""
    number_count: int
    has_missing: bool
    is_binary: bool

    @classmethod
    def from_rows(cls, name: str, index: int, rows: Sequence[Row]) -> Self:
        cells = [row[index] for row in rows if not isinstance(row[index], list | dict)]
        numbers = {cell: parse_number(cell) for cell in set(cells)}
        strings = [str(cell).strip() for cell in cells if numbers[cell] is None]
        # Formatted numbers must be rejected as invalid numbers, not learned as categories.
        strings = [string for string in strings if not _FORMATTED_NUMBER.fullmatch(string)]
        missing = {cell for cell, number in numbers.items() if number and math.isnan(number)}
        number_count = sum(cell not in missing for cell in cells) - len(strings)
        return cls(name, strings, number_count, bool(missing), {0, 1}.issuperset(numbers.values()))

    @property
    def is_text(self) -> bool:
        """Whether over a fifth of the values are strings. Fewer are treated as invalid numbers."""
        return 4 * len(self.strings) > self.number_count


def infer_schema(reader: TableReader, options: TableOptions) -> ProvisionalSchema:
    """Choose the label column, the features and their kinds from the reader's sample rows."""
    rows = reader.read_sample()
    if not rows or not reader.column_count:
        qualifier = f" with the header's {reader.column_count} fields" if reader.header else ""
        raise InputError(f"{reader.name} contains no records{qualifier}.", code="no_records")
    names = reader.header or reader.detect_kdd_columns() or _generate_names(rows, reader.name)
    if _is_kdd_header(names):
        other_names = [name for name in names if normalise_name(name) not in KDD_SCHEMA.names]
        columns = (*KDD_SCHEMA.names, *other_names)
        added_features = select_columns(options.keep, columns) & set(other_names)
        if any(map(_is_difficulty_column, added_features)):
            message = "`keep` cannot include NSL-KDD's difficulty score: it derives from the label."
            raise InputError(message, code="invalid_column_option", option="keep")
        if not added_features:
            return _infer_kdd_schema(names, columns, rows, options)
    return _infer_generic_schema(names, rows, options)


def is_traffic_attribute(name: str) -> bool:
    """Return whether `name` describes traffic, which exempts it from value-based leak detection.

    A table may be sorted by byte count, and all of its attacks may use one protocol.
    """
    return not _TRAFFIC_ATTRIBUTE_WORDS.isdisjoint(to_snake_case(name).split("_"))


def detect_name_leak(name: str) -> str | None:
    """Detect labels, identifiers, addresses and timestamps by the column's name."""
    if is_label_column_name(name):
        return "another label"
    for pattern, reason in _LEAKING_NAME_PATTERNS:
        if re.fullmatch(pattern, to_snake_case(name)):
            return reason
    return None


def detect_text_leak(cells: Sequence[str]) -> str | None:
    """Detect addresses, timestamps and identifiers in the non-empty cells of a text column."""
    distinct = list(dict.fromkeys(cells))
    predicates = (
        (_is_address, "an address"),
        (_EMBEDDED_IPV4.search, "contains addresses"),
        (_DATE_OR_TIME.search, "a timestamp"),
    )
    sample = distinct[:100]
    if all(map(_MAC_PREFIX.fullmatch, sample)) and any(map(str.isalpha, "".join(sample))):
        return "an address"
    for predicate, reason in predicates:
        if 2 * sum(bool(predicate(cell)) for cell in sample) > len(sample):
            return reason
    if len(cells) >= MIN_LEAK_DETECTION_ROWS and len(distinct) > 0.9 * len(cells):
        return "an id: nearly every row has a distinct value"
    return None


def detect_numeric_leak(values: NDArray[np.float64], row_count: int) -> str | None:
    """Detect timestamps and counters in evenly spaced `values` of a column of `row_count` rows."""
    # Exporters write 0 or nothing for the time of an absent packet.
    if _are_timestamps(values[np.isfinite(values) & (values != 0)]):
        return "a timestamp"
    if len(values) < MIN_LEAK_DETECTION_ROWS or not np.isfinite(values).all():
        return None
    span, increments = np.ptp(values), np.diff(values)
    # The 1% tolerance allows the numbering to restart where files were concatenated.
    is_consecutive = (increments == math.ceil(row_count / len(values))).mean() > 0.99
    if is_consecutive and span < 2 * row_count:
        return "a row id"
    for steps in (increments, -increments):
        if (steps < 0).mean() < 0.01 and (steps > 0).mean() > 0.9:
            return "a counter or a clock: it follows the order of the rows"
    return None


def is_row_index(sample: NDArray[np.float64], column: NDArray[np.float64]) -> bool:
    """Return whether `column` numbered the rows before they were shuffled, filtered or scaled.

    Such an index leaks the label if the rows were once ordered by time or by class. `sample` is a
    subset of `column`, which rules out most columns quickly.
    """
    if len(column) < MIN_ROW_INDEX_ROWS or len(np.unique(sample)) < len(sample) / 20:
        return False
    values, counts = np.unique(column, return_counts=True)
    if not np.isfinite(values).all():
        return False
    gaps = np.diff(values)
    is_integer = bool((values % 1 == 0).all())
    steps = gaps if is_integer else gaps / gaps.min()
    if not is_integer and (steps.max() > len(column) or np.abs(steps - steps.round()).max() > 0.05):
        return False
    adjacent_count, tie_count = int((steps.round() == 1).sum()), len(column) - len(values)
    # Independent measurements are equal about half as often as they differ by one step.
    if adjacent_count >= MIN_LEAK_DETECTION_ROWS and tie_count <= adjacent_count / 20:
        return True
    if tie_count:
        # Each concatenated table restarts the index, so `counts` cannot increase with the value.
        is_contiguous = adjacent_count == len(gaps) >= MIN_ROW_INDEX_ROWS / 2
        return is_contiguous and bool((np.diff(counts) <= 0).all())
    # A small sample of a large table has no adjacent numbers, but covers their range evenly.
    uniform_quantiles = np.linspace(0, values[-1], len(values))
    return is_integer and bool(np.abs(values - uniform_quantiles).max() < 0.1 * values[-1])


def detect_label_leak(
    values: NDArray[np.float64], labels: Labels, *, is_category: bool
) -> str | None:
    """Detect a column whose `values`, of shape (rows,), duplicate the label.

    That is the case if each class has a single value or, for a category such as an attack name,
    if all normal rows have one value that no attack has.
    """
    if len(values) < MIN_LEAK_DETECTION_ROWS:
        return None
    values = np.nan_to_num(values, nan=-np.inf)
    class_values = np.full(len(labels.names), values[0])
    class_values[labels.codes] = values
    if (class_values == class_values[0]).all():
        return None
    is_constant_in_class = (values == class_values[labels.codes]).all()
    identifies_normal = is_category and ((values == class_values[0]) == (labels.codes == 0)).all()
    return "duplicates the label" if is_constant_in_class or identifies_normal else None


def _infer_kdd_schema(
    header: tuple[str, ...], columns: tuple[str, ...], rows: Sequence[Row], options: TableOptions
) -> ProvisionalSchema:
    """Infer a KDD schema. `columns` is KDD's 41 features followed by the header's other names."""
    other_names = columns[len(KDD_SCHEMA.names) :]
    candidates = [name for name in other_names if not _is_difficulty_column(name)]
    label: str | None
    if options.label is not None:
        label = _select_label_column(options.label, columns)
        if label not in candidates:
            message = f"Column {label!r} cannot be the label of a table in KDD's format."
            raise InputError(message, code="invalid_column_option", column=label, option="label")
    else:
        dropped = select_columns(options.drop, columns)
        samples = [
            _ColumnSample.from_rows(name, header.index(name), rows)
            for name in candidates
            if name not in dropped
        ]
        kdd_label_columns = (
            sample.name
            for sample in samples
            if not _KDD_LABELS.isdisjoint(map(normalise_label, sample.strings))
        )
        label = next(kdd_label_columns, None) or _detect_label_column(samples)
    present = set(map(normalise_name, header))
    exclusions = {name: "not one of KDD's features" for name in candidates if name != label}
    exclusions |= {name: _DIFFICULTY_REASON for name in other_names if name not in candidates}
    exclusions |= {name: "not in the file" for name in KDD_SCHEMA.names if name not in present}
    exclusions |= _exclude_dropped_columns(options, columns, label)
    categorical = select_columns(options.categories, columns)
    features = tuple(
        replace(feature, kind="category", minimum=None, maximum=None)
        if feature.name in categorical
        else feature
        for feature in KDD_SCHEMA.features
        if feature.name not in exclusions
    )
    schema = replace(KDD_SCHEMA, features=features, label_column=label)
    return ProvisionalSchema(schema, columns, exclusions, set(schema.names))


def _infer_generic_schema(
    columns: tuple[str, ...], rows: Sequence[Row], options: TableOptions
) -> ProvisionalSchema:
    samples = [_ColumnSample.from_rows(name, index, rows) for index, name in enumerate(columns)]
    categorical = select_columns(options.categories, columns)
    forced = select_columns(options.keep, columns) | categorical
    if options.label is None:
        assigned = forced | select_columns(options.drop, columns)
        label = _detect_label_column([sample for sample in samples if sample.name not in assigned])
    else:
        label = _select_label_column(options.label, columns)
    exclusions = _exclude_dropped_columns(options, columns, label)
    empty = {sample.name for sample in samples if not (sample.strings or sample.number_count)}
    features = []
    for index, (name, sample) in enumerate(zip(columns, samples, strict=True)):
        if name == label or name in exclusions:
            continue
        reason = detect_name_leak(name) or (sample.is_text and detect_text_leak(sample.strings))
        if _is_difficulty_column(name) and _is_kdd_header(columns):
            reason = _DIFFICULTY_REASON
        if any(isinstance(row[index], list | dict) for row in rows):
            reason = "contains lists or objects"
        if reason and name not in forced:
            exclusions[name] = reason
        elif sample.is_text or name in categorical or name in empty:
            features.append(Feature(name, "category", index + 1, optional=True))
        else:
            features.append(Feature(name, "number", index + 1, optional=True))
    schema = Schema("table", tuple(features), columns, label)
    return ProvisionalSchema(
        schema, columns, exclusions, forced, empty - categorical, label in empty
    )


def _detect_label_column(samples: Sequence[_ColumnSample]) -> str | None:
    """Return the most probable label column, preferring class names to a boolean flag."""
    standard_names = (*LABEL_COLUMN_NAMES, *AMBIGUOUS_LABEL_COLUMN_NAMES)
    candidates = []
    for sample in samples:
        name, values = to_snake_case(sample.name), set(map(normalise_label, sample.strings))
        has_normal = any(map(is_normal_label, values))
        has_classes = has_normal or bool(values & _ATTACK_LABELS)
        has_label_name = name in standard_names or is_label_column_name(name)
        is_certain = name in LABEL_COLUMN_NAMES or (has_label_name and has_classes)
        is_flag = is_attack_flag_name(name) and (sample.is_binary or values == {"yes", "no"})
        if is_certain or is_flag or (has_classes and sample is samples[-1]):
            rank = standard_names.index(name) if name in standard_names else len(standard_names)
            penalties = (not is_certain, not has_normal, sample.has_missing, not sample.is_text)
            candidates.append((penalties, rank, sample.name))
    return min(candidates)[-1] if candidates else None


def _select_label_column(selector: str, columns: tuple[str, ...]) -> str:
    selected = select_columns([selector], columns)
    if len(selected) != 1:
        message = f"`label` must select one column, but {selector!r} selects {len(selected)}."
        raise InputError(message, code="invalid_column_option", option="label")
    return selected.pop()


def _exclude_dropped_columns(
    options: TableOptions, columns: tuple[str, ...], label: str | None
) -> dict[str, str]:
    dropped = select_columns(options.drop, columns)
    if label in dropped:
        message = f"`drop` cannot include the label column {label!r}."
        raise InputError(message, code="invalid_column_option", column=label, option="drop")
    return dict.fromkeys(dropped, DROPPED_REASON)


def _generate_names(rows: Sequence[Row], file_name: str) -> tuple[str, ...]:
    """Return `column_1`, `column_2`, ... for a headerless table that is not a malformed KDD one."""
    column_count = len(rows[0])
    if abs(column_count - len(KDD_SCHEMA.names)) <= 3 and str(rows[0][-1]) in _KDD_DOTTED_LABELS:
        message = f"{file_name} has KDD-99 labels, but KDD's 41 features do not precede them."
        raise InputError(message, code="invalid_kdd_columns")
    return tuple(f"column_{number}" for number in range(1, column_count + 1))


def _is_kdd_header(names: tuple[str, ...]) -> bool:
    kdd_name_count = sum(normalise_name(name) in KDD_SCHEMA.names for name in names)
    return kdd_name_count >= MIN_KDD_COLUMNS and 2 * kdd_name_count > len(names)


def _is_difficulty_column(name: str) -> bool:
    return normalise_name(name) in DIFFICULTY_COLUMN_NAMES


def _are_timestamps(values: NDArray[np.float64]) -> bool:
    """Return whether `values` are Unix times, in seconds or in a smaller unit."""
    if len(values) < MIN_LEAK_DETECTION_ROWS:
        return False
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        start, end = values.min() / ticks_per_second, values.max() / ticks_per_second
        is_epoch = start > _MIN_EPOCH_SECONDS and end < _MAX_EPOCH_SECONDS
        if is_epoch and 0 < end - start < _MAX_TIME_SPAN_SECONDS:
            return True
    return False


def _is_address(cell: str) -> bool:
    try:
        ipaddress.ip_address(cell)
    except ValueError:
        return bool(_MAC_ADDRESS.fullmatch(cell))
    return True
