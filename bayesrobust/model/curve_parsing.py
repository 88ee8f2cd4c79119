"""Validation and conversion of the arguments of `fit_curve` into a `Curve`."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.errors import InputError, get_signature
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array


def parse_curve(
    function: Callable[..., Any], design: Design, p0: Any, bounds: Any = None, fixed: Any = None
) -> Curve:
    if not callable(function):
        raise InputError(f"f must be a function f(x, a, ...); got {function!r}.")
    if not isinstance(fixed := {} if fixed is None else fixed, Mapping):
        raise InputError(f'fixed must be a dict such as {{"bottom": 0}}; got {fixed!r}.')
    start = {k: v for k, v in _parse_start(function, design, p0, fixed).items() if k not in fixed}
    for argument_name, entries in (("p0", start), ("fixed", fixed)):
        for name, value in entries.items():
            if not isinstance(value, Real) or not np.isfinite(float(value)):
                raise InputError(
                    f"{argument_name}[{name!r}] must be a finite number; got {value!r}."
                )
    try:
        get_signature(function).bind(None, **start, **fixed)
    except TypeError as error:
        argument_names = "p0 and fixed" if fixed else "p0"
        raise InputError(
            f"{argument_names} must name the parameters of f after x: {error}."
        ) from None
    if not start:
        raise InputError("Every parameter is fixed, so there is nothing to fit.")
    if unknown := [name for name in design.encoder.parameter_formulas if name not in start]:
        raise InputError(
            f"formulas names {unknown[0]!r}, which is not one of the fitted parameters: "
            f"{', '.join(start)}."
        )
    positive_names = tuple(name for name in getattr(function, "positive", ()) if name in start)
    start |= {f"{name}:{term}": 0.0 for name, term in design.parameter_terms}
    names, values = tuple(start), np.array(list(start.values()), dtype=float)
    lower, upper = _parse_bounds({} if bounds is None else bounds, names, values, p0 is None)
    lower = np.where(np.isin(names, positive_names), np.maximum(lower, 0.0), lower)
    return Curve(
        function,
        getattr(function, "__name__", "f"),
        names,
        values.clip(lower, upper),
        lower,
        upper,
        tuple((name, float(value)) for name, value in fixed.items()),
        positive_names,
        tuple(name for name, _ in design.parameter_terms),
    )


def _parse_start(
    function: Callable[..., Any], design: Design, p0: Any, fixed: Mapping[str, float]
) -> Mapping[str, Any]:
    """Return starting values by name, from ``p0`` and from any ``function.guess``."""
    automatic_start = {}
    if hasattr(function, "guess"):
        if len(design.curve_variables) > 1:
            raise InputError(f"{function.__name__} takes one x, not {design.curve_variables}.")
        order = np.argsort(design.X[:, 0], kind="stable")
        automatic_start = function.guess(design.X[order, 0], design.y[order])
    if isinstance(p0, list | tuple | np.ndarray) and np.ndim(p0) == 1:
        parameters = list(get_signature(function).parameters.values())[1:]
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            raise InputError("f must name each of its parameters, as in f(x, a, b).")
        names = [parameter.name for parameter in parameters]
        names = names if len(p0) == len(names) else [name for name in names if name not in fixed]
        if len(p0) > len(names):
            raise InputError(f"p0 has {len(p0)} values, for the parameters {', '.join(names)}.")
        p0 = dict(zip(names, p0, strict=False))
    if not ((isinstance(p0, Mapping) and p0) or (p0 is None and automatic_start)):
        raise InputError(
            f'p0 must be a list, or a dict such as {{"a": 1.0, "b": 0.5}}; got {p0!r}.'
        )
    return automatic_start | dict(p0 or {})


def _parse_bounds(
    bounds: Any, names: tuple[str, ...], start: Array, is_start_automatic: bool
) -> Array:
    """Return bounds of shape (2, len(names)). Only a user's ``start`` must lie within them."""
    if not isinstance(bounds, Mapping) or not set(bounds) <= set(names):
        raise InputError(
            f"bounds must be a dict of (lower, upper) by parameter "
            f"({', '.join(names)}); got {bounds!r}."
        )
    limits = np.tile([-np.inf, np.inf], (len(names), 1))
    for j, name in enumerate(names):
        pair = bounds.get(name, (None, None))
        if np.shape(pair) == (2,):
            limits[j] = [
                default if value is None else value
                for default, value in zip(limits[j], pair, strict=True)
            ]
        lower, upper = limits[j]
        if np.shape(pair) != (2,) or not (
            lower < upper and (is_start_automatic or lower <= start[j] <= upper)
        ):
            raise InputError(
                f"bounds[{name!r}] must be (lower, upper) around its p0 of "
                f"{start[j]:g}; got {pair!r}."
            )
    return limits.T
