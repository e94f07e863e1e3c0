"""Detection of the label column and the normal class, and the mapping of labels to classes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from picket.training.core.errors import InputError
from picket.training.data.schema import KDD_ATTACK_CLASSES, KDD_CLASSES, Schema
from picket.training.data.table import Labels
from picket.training.tabular.cells import LabelColumn, format_value
from picket.training.tabular.columns import normalise_name, to_snake_case

LABEL_COLUMN_NAMES = (
    *("label", "labels", "attack_cat", "attack_category", "attack_class", "attack_type"),
    *("attack_name", "attack_label", "attack", "class", "is_attack", "malicious", "is_malicious"),
    *("anomaly", "is_anomaly", "ground_truth"),
)
"""Column names that always denote a label, in order of preference."""
AMBIGUOUS_LABEL_COLUMN_NAMES = ("category", "type", "target", "outcome", "xattack", "y", "verdict")
"""Column names that denote a label only if the values are class names or booleans."""
_LABEL_COLUMN_PATTERN = re.compile(
    r"\w+_label|label_\w+|attack_(?:id|code|sub\w+)"
    r"|(?:is_)?(?:attack|intrusion|malware|botnet|anomalous)(?:_(?:flag|detected))?"
)
_NORMAL_LABELS = ("normal", "benign", "benigntraffic", "benign_traffic", "normal_traffic")
_BOOLEAN_LABELS = (("0", "1"), ("false", "true"), ("no", "yes"))
_UNLABELLED_PATTERN = re.compile(
    r"|-|\?|n/a|<none>|\(empty\)|unknown|no[ _]?label|unlabell?ed|needmanuallabel"
    r"|background|(?:flow=)?(?:to-|from-)?background-.*|flow=background"
)
"""Placeholders of CICFlowMeter, nfdump and Zeek, and CTU's name for unexamined traffic."""
_MAX_LISTED_LABELS = 20


def normalise_label(label: str) -> str:
    """Return the form in which labels are compared: `Smurf.` gives `smurf`."""
    return label.strip().removesuffix(".").casefold()


def is_normal_label(label: str) -> bool:
    return normalise_name(normalise_label(label)) in _NORMAL_LABELS


def is_unlabelled(label: str) -> bool:
    """Return whether `label` is a placeholder, such as `No Label`, that names no class."""
    return bool(_UNLABELLED_PATTERN.fullmatch(normalise_label(label)))


def matches_label(label: str, patterns: Iterable[str]) -> bool:
    """Return whether `label` equals one of `patterns` or matches it as a shell pattern."""
    key = normalise_label(label)
    return any(
        key == pattern or fnmatchcase(key, pattern) for pattern in map(normalise_label, patterns)
    )


def is_normal_class(label: str, schema: Schema) -> bool:
    """Return whether the raw `label` denotes the normal class of `schema`."""
    return (
        normalise_label(label) == normalise_label(schema.normal_class)
        or matches_label(label, schema.normal_patterns)
        or (is_normal_label(label) and is_normal_label(schema.normal_class))
    )


def find_labelled_rows(
    labels: Labels, schema: Schema, class_names: Sequence[str] = ()
) -> NDArray[np.bool_]:
    """Return a mask of the rows that have a class. A placeholder in `class_names` is a class."""
    class_keys = set(map(normalise_label, class_names))
    is_class = [
        not is_unlabelled(name)
        or is_normal_class(name, schema)
        or normalise_label(name) in class_keys
        for name in labels.names
    ]
    return np.array(is_class, np.bool_)[labels.codes]


def is_label_column_name(column: str) -> bool:
    name = to_snake_case(column)
    return name in LABEL_COLUMN_NAMES or bool(_LABEL_COLUMN_PATTERN.fullmatch(name))


def is_attack_flag_name(column: str) -> bool:
    """Return whether, in a boolean column with this name, true denotes an attack."""
    name = to_snake_case(column)
    is_label = is_label_column_name(column) or name in ("target", "y")
    return is_label and not any(label in name for label in _NORMAL_LABELS)


def append_label_feature(schema: Schema, column: str, *, optional: bool = False) -> Schema:
    """Return `schema` with the label as a last feature, which any reader can then parse."""
    label = LabelColumn(column, "category", 0, optional=optional)
    return replace(schema, features=(*schema.features, label), label_column=column)


def find_label_column(columns: Sequence[str], schema: Schema, file_name: str) -> str:
    """Return the member of `columns` that holds the labels for `schema`, or raise InputError."""
    name_by_key = {normalise_name(name): name for name in columns}
    feature_keys = set(map(normalise_name, schema.names))
    # A column that training excluded may be a second label with different classes.
    training_keys = set(map(normalise_name, schema.columns))
    ambiguous_keys = AMBIGUOUS_LABEL_COLUMN_NAMES if schema.source == "kdd" else ()
    standard_keys = (*LABEL_COLUMN_NAMES, *ambiguous_keys)
    fallback_keys = (key for key in standard_keys if key not in training_keys)
    for key in (normalise_name(schema.label_column or "label"), *fallback_keys):
        if key in name_by_key and key not in feature_keys:
            return name_by_key[key]
    raise build_missing_label_error(file_name, schema.label_column or "label")


def build_missing_label_error(file_name: str, column: str) -> InputError:
    message = f"{file_name} has no labels: expected a column {column!r}."
    return InputError(message, code="missing_label_column", column=column)


def find_normal_class(labels: Sequence[str], patterns: Sequence[str], column: str) -> str:
    """Return the name of the normal class: selected by `patterns`, or detected if there are none.

    It is spelled as in `labels`, unless several different labels match: then it is `normal`.

    Raises:
        InputError: A pattern matches none of `labels`, or `patterns` is empty and detection fails.
    """
    if patterns:
        unmatched = [
            pattern
            for pattern in patterns
            if not any(matches_label(label, [pattern]) for label in labels)
        ]
        matched = [label for label in labels if matches_label(label, patterns)]
        if not unmatched:
            return matched[0] if len(set(map(normalise_label, matched))) == 1 else "normal"
        reason = f"No row has the normal class {unmatched[0]!r}"
    else:
        keys = {normalise_label(label) for label in labels if not is_unlabelled(label)}
        accepted = set(filter(is_normal_label, keys))
        for false_label, true_label in _BOOLEAN_LABELS:
            if is_attack_flag_name(column) and keys <= {false_label, true_label}:
                accepted = {false_label}
        for label in labels:
            if normalise_label(label) in accepted:
                return label
        reason = "Cannot detect the normal class"
    listed = ", ".join(map(format_value, labels[:_MAX_LISTED_LABELS]))
    ellipsis = ", ..." if len(labels) > _MAX_LISTED_LABELS else ""
    raise InputError(
        f"{reason}: column {column!r} contains {listed}{ellipsis}. Set `normal_class` to one of"
        " these, or `label` to another column.",
        code="unknown_normal_class",
        column=column,
        labels=list(labels[:_MAX_LISTED_LABELS]),
        option="normal_class",
    )


def map_labels_to_classes(
    raw_labels: Labels, schema: Schema, class_names: Sequence[str] = ()
) -> tuple[Labels, Labels | None]:
    """Return each row's class and, if the labels are KDD attack names, its attack type.

    A class is spelled as in `class_names`, or otherwise as it first occurs in `raw_labels`.
    """
    keys = list(map(normalise_label, raw_labels.names))
    if schema.source != "kdd":
        spellings = reversed((*class_names, *raw_labels.names))
        class_by_key = {normalise_label(name): name for name in spellings}
        class_by_key |= {key: schema.normal_class for key in keys if is_normal_class(key, schema)}
        classes = [class_by_key[key] for key in keys]
        return _rename_labels(raw_labels, classes, [schema.normal_class]), None
    classes = [
        schema.normal_class if matches_label(key, schema.normal_patterns) else get_kdd_class(key)
        for key in keys
    ]
    has_attack_names = any(key in KDD_ATTACK_CLASSES and key not in KDD_CLASSES for key in keys)
    attack_types = _rename_labels(raw_labels, keys, ["normal"]) if has_attack_names else None
    return _rename_labels(raw_labels, classes, [schema.normal_class, *KDD_CLASSES]), attack_types


def get_kdd_class(label: str) -> str:
    """Return the KDD class of an attack or class name. Other labels are only normalised."""
    key = normalise_label(label)
    if is_normal_label(key):
        return "normal"
    return "probe" if key == "probing" else KDD_ATTACK_CLASSES.get(key, key)


def concatenate_labels(batches: Sequence[Labels]) -> Labels:
    """Concatenate the rows of `batches`. Names may repeat: `compact_labels` merges them."""
    offsets = np.cumsum([0, *(len(batch.names) for batch in batches)]).tolist()
    codes = [batch.codes + offset for batch, offset in zip(batches, offsets, strict=False)]
    return Labels(tuple(name for batch in batches for name in batch.names), np.concatenate(codes))


def drop_unused_labels(labels: Labels) -> Labels:
    """Remove the names that no row has, and keep the order of the others."""
    used_codes, codes = np.unique(labels.codes, return_inverse=True)
    return Labels(tuple(labels.names[code] for code in used_codes), codes.astype(np.int32))


def compact_labels(labels: Labels, first_label: str | None = None) -> Labels:
    """Merge duplicate names, remove unused ones and sort the rest. `first_label` gets code 0."""
    used_codes, inverse = np.unique(labels.codes, return_inverse=True)
    merged = Labels.from_names([labels.names[code] for code in used_codes], first_label=first_label)
    return Labels(merged.names, merged.codes[inverse])


def _rename_labels(labels: Labels, new_names: Sequence[str], first_names: Sequence[str]) -> Labels:
    """Replace `labels.names` and merge duplicates. `first_names` precede the sorted others."""
    leading_names = [name for name in first_names if name in new_names]
    names = tuple(dict.fromkeys([*leading_names, *sorted(new_names)]))
    code_by_name = {name: code for code, name in enumerate(names)}
    new_codes = np.array([code_by_name[name] for name in new_names], np.int32)
    return Labels(names, new_codes[labels.codes])
