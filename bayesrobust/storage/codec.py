"""Encoding of specs, traces and diagnostics as JSON values and NumPy arrays."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import CODE, USER_CLASSES, Serial
from bayesrobust.numerics.basis import Whitening
from bayesrobust.storage.archive import create_unknown_class_error
from bayesrobust.storage.schema import SCHEMA

_KEY_BY_CLASS = {cls: key for key, (cls, _) in SCHEMA.items()}


def get_field_names(type_key: str) -> dict[str, str]:
    """Return the name of each field of a class in `SCHEMA`, by the field's key."""
    entries = (entry.partition(":") for entry in SCHEMA[type_key][1].split())
    return {key: name or key for key, _, name in entries}


def encode_value(value: Any) -> Any:
    """Encode ``value``. A class that a user defined is recorded by its class and field names."""
    if type_key := _KEY_BY_CLASS.get(type(value)):
        names = get_field_names(type_key)
        encoded = {key: encode_value(getattr(value, name)) for key, name in names.items()}
        return {"type": type_key, "fields": encoded}
    match value:
        case Serial():
            encoded = {name: encode_value(x) for name, x in value.get_field_values().items()}
            return {"user_type": value.get_type_name(), "fields": encoded}
        case Prior():
            return {"prior": value.to_dict()}
        case Whitening():
            return {"whitening": list(value)}
        case dict():
            return {"mapping": value}
        case tuple() | list():
            return [encode_value(entry) for entry in value]
    return value


def decode_value(encoded: Any, function: Callable[..., Any] | None = None) -> Any:
    """Invert `encode_value`. Fields that hold code, which is never saved, get ``function``."""
    match encoded:
        case {"type": type_key, "fields": values}:
            names = get_field_names(type_key)
            values = {names[key]: value for key, value in values.items()}
            return _build_instance(SCHEMA[type_key][0], values, function)
        case {"user_type": type_name, "fields": values}:
            if type_name not in USER_CLASSES:
                raise create_unknown_class_error(*type_name.split())
            return _build_instance(USER_CLASSES[type_name], values, function)
        case {"prior": arguments}:
            return Prior(**arguments)
        case {"whitening": arrays}:
            return Whitening(*arrays)
        case {"mapping": mapping}:
            return mapping
        case list():
            return tuple(decode_value(entry, function) for entry in encoded)
    return encoded


def _build_instance(cls: Any, values: dict[str, Any], function: Any) -> Any:
    code = {field.name: function for field in fields(cls) if field.metadata == CODE}
    return cls(**{name: decode_value(value, function) for name, value in values.items()}, **code)
