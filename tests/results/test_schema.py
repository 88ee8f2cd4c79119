"""`SCHEMA` covers every class that a file can hold, and its keys do not change."""

import hashlib
import importlib
import inspect
import json
import pkgutil
from dataclasses import fields

import pytest

import bayesrobust
from bayesrobust.model.serial import CODE, Serial
from bayesrobust.storage import version_3
from bayesrobust.storage.codec import get_field_names
from bayesrobust.storage.schema import SCHEMA

# A spec builds these when it is evaluated, and never holds one in a field.
TRANSIENT_CLASS_NAMES = {"TwoPieceNormal", "_Effects", "_LevelEffects", "_ScaledCumulative"}
KEY_CHECKSUM = "d0799215b7bc9539"


def iter_subclasses(cls):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_schema_covers_every_concrete_serial_class():
    for module in pkgutil.walk_packages(bayesrobust.__path__, "bayesrobust."):
        if module.name != "bayesrobust.__main__":
            importlib.import_module(module.name)
    concrete_classes = {
        cls
        for cls in iter_subclasses(Serial)
        if cls.__module__.startswith("bayesrobust.") and not inspect.isabstract(cls)
    }
    missing_classes = concrete_classes - {cls for cls, _ in SCHEMA.values()}
    assert sorted(cls.__name__ for cls in missing_classes) == sorted(TRANSIENT_CLASS_NAMES)


@pytest.mark.parametrize("type_key", SCHEMA)
def test_schema_entry_lists_exactly_the_dataclass_fields(type_key):
    expected = [field.name for field in fields(SCHEMA[type_key][0]) if field.metadata != CODE]
    assert sorted(get_field_names(type_key).values()) == sorted(expected)


def test_schema_keys_are_unchanged():
    keys = {type_key: sorted(get_field_names(type_key)) for type_key in SCHEMA}
    checksum = hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:16]
    assert checksum == KEY_CHECKSUM, (
        "The keys of SCHEMA are the file format. Record a renamed field as key:new_name. "
        "Update KEY_CHECKSUM only after adding a class or a field."
    )


@pytest.mark.parametrize("class_tag", version_3._KEYS)
def test_format_3_migration_produces_schema_keys(class_tag):
    type_key, field_keys = version_3._KEYS[class_tag]
    assert set(field_keys.values()) <= set(get_field_names(type_key))
