"""The base class of the parts of a spec, all of which can be saved."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np

from bayesrobust.numerics.arrays import Array

CODE = {"code": True}  # marks a field that holds the user's function, which is never stored
# These mark a field with the fitted rows along its last axis, and one with indices of such rows.
BY_ROW, ROW_INDICES = {"rows": "axis"}, {"rows": "indices"}

USER_CLASSES: dict[str, type[Serial]] = {}


class Serial:
    """A frozen dataclass whose fields are its whole state.

    Fields hold numbers, text, arrays, priors, other such classes, and tuples of these. A built-in
    subclass needs an entry in ``storage/schema.py``; one that a user defines registers itself.
    """

    category: ClassVar[str] = "part"

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("bayesrobust."):
            USER_CLASSES[cls.get_type_name()] = cls

    @classmethod
    def get_type_name(cls) -> str:
        return f"{cls.category} {cls.__name__}"

    def get_field_values(self) -> dict[str, Any]:
        """Return the value of each field by name, except for fields that hold code."""
        declared = fields(self)  # type: ignore[arg-type]
        return {f.name: getattr(self, f.name) for f in declared if f.metadata != CODE}


def iter_arrays(value: Any) -> Iterator[Array]:
    """Yield every array in ``value``, recursing into tuples and `Serial` instances."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Serial | tuple):
        for entry in value if isinstance(value, tuple) else value.get_field_values().values():
            yield from iter_arrays(entry)
