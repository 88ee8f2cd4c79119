"""The package's exception and warning classes, and validators for simple arguments."""

import inspect
import math
import warnings
from annotationlib import Format
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

_PACKAGE_PATH_PREFIXES = (str(Path(__file__).parent),)
_MAX_ARRAY_GIGABYTES = 2
_BYTES_PER_FLOAT = 8


class InputError(ValueError):
    """Invalid input. The message names the column or argument, the value and the remedy."""


class ConvergenceWarning(UserWarning):
    """A sampler or an iterative solver stopped before it converged."""


def warn_not_converged(message: str) -> None:
    """Issue a `ConvergenceWarning`, attributed to the first caller outside this package."""
    warnings.warn(
        message, ConvergenceWarning, skip_file_prefixes=_PACKAGE_PATH_PREFIXES, stacklevel=2
    )


def require_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False; got {value!r}.")


def require_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number; got {value!r}.")


def require_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")


def require_probability(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must lie between 0 and 1, such as 0.95; got {value!r}.")


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with annotations as strings, since they may use undefined names."""
    return inspect.signature(function, annotation_format=Format.STRING)


def get_keyword_names(function: Callable[..., Any]) -> list[str]:
    parameters = get_signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "self"]


def raise_for_unknown_keywords(unknown: Sequence[str], valid: Sequence[str]) -> None:
    """Raise `InputError`, listing the ``valid`` keywords, if ``unknown`` is not empty."""
    if unknown:
        raise InputError(f"Unknown argument {unknown[0]!r}. Valid ones: {', '.join(valid)}.")


def require_memory(description: str, element_count: int, remedy: str) -> None:
    """Raise `InputError` if ``element_count`` floats would exceed `_MAX_ARRAY_GIGABYTES`."""
    if (gigabytes := _BYTES_PER_FLOAT * element_count / 1e9) > _MAX_ARRAY_GIGABYTES:
        raise InputError(
            f"The {description} would take {gigabytes:,.1f} GB; "
            f"the limit is {_MAX_ARRAY_GIGABYTES} GB. {remedy}"
        )
