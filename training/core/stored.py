"""Conversion between dataclasses and stored documents, with explicitly declared keys.

The keys of stored data are a file format, so renaming a Python field must not change them. Each
stored dataclass lists its keys with `declare_stored_keys`. Loading rejects any other key, because
ignoring one would replace a stored value with the field's default.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeAliasType, cast, get_args, get_origin, get_type_hints

lazy import msgspec

type KeyConverter = Callable[[Any], Any]

_KEY_BY_FIELD: dict[type, dict[str, str]] = {}


def declare_stored_keys[T](*keys: str, **key_by_field: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that declares the stored key of every field of a dataclass.

    Args:
        keys: Stored keys that equal the names of their fields.
        key_by_field: `field_name="stored_key"` for each field whose key differs from its name.
    """
    declared = {key: key for key in keys} | key_by_field

    def register_class(cls: type[Any]) -> type[T]:
        field_names = {field.name for field in fields(cls)}
        if mismatched := field_names ^ declared.keys():
            raise TypeError(f"{cls.__name__}: fields and stored keys differ: {sorted(mismatched)}")
        _KEY_BY_FIELD[cls] = declared
        return cls

    return register_class


def encode_stored(value: Any, enc_hook: Callable[[Any], Any] | None = None) -> Any:
    """Convert a declared dataclass to dicts, lists and scalars under its stored keys.

    `enc_hook` converts values that msgspec does not support, such as arrays.
    """
    document = msgspec.to_builtins(value, enc_hook=enc_hook)
    return _build_dataclass_converter(cast(type, type(value)), is_loading=False)(document)


def decode_stored[T](
    document: Any, cls: type[T], dec_hook: Callable[[type, Any], Any] | None = None
) -> T:
    """Build an instance of `cls` from a document that `encode_stored` returned.

    Raises:
        msgspec.ValidationError: A key is unknown or missing, or a value is invalid.
    """
    renamed = _build_dataclass_converter(cast(type, cls), is_loading=True)(document)
    return msgspec.convert(renamed, cls, dec_hook=dec_hook)


@cache
def _build_dataclass_converter(cls: type, is_loading: bool) -> KeyConverter:
    """Return a function that maps stored keys to field names if `is_loading`, else the reverse."""
    annotations = get_type_hints(cls)
    targets: dict[str, tuple[str, KeyConverter | None]] = {}
    for field_name, key in _KEY_BY_FIELD[cls].items():
        source, target = (key, field_name) if is_loading else (field_name, key)
        targets[source] = target, _build_converter(annotations[field_name], is_loading)

    def convert_keys(document: Any) -> Any:
        if not isinstance(document, dict):
            return document
        converted = {}
        for source, value in document.items():
            if source not in targets:
                raise msgspec.ValidationError(f"unknown key {source!r} in {cls.__name__}")
            target, convert_value = targets[source]
            converted[target] = convert_value(value) if convert_value else value
        return converted

    return convert_keys


def _build_converter(annotation: Any, is_loading: bool) -> KeyConverter | None:
    """Return the key converter for a type annotation, or None if it contains no dataclass.

    A value of the wrong type passes through unchanged, for msgspec to report.
    """
    if isinstance(annotation, TypeAliasType):
        return _build_converter(annotation.__value__, is_loading)
    if is_dataclass(annotation):
        return _build_dataclass_converter(cast(type, annotation), is_loading)
    converters = (_build_converter(argument, is_loading) for argument in get_args(annotation))
    convert_item = next(filter(None, converters), None)
    if convert_item is None or get_origin(annotation) is UnionType:
        return convert_item
    is_mapping = get_origin(annotation) is dict

    def convert_items(items: Any) -> Any:
        if is_mapping and isinstance(items, dict):
            return {key: convert_item(item) for key, item in items.items()}
        return list(map(convert_item, items)) if isinstance(items, list | tuple) else items

    return convert_items
