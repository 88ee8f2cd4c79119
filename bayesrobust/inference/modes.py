"""Find the posterior's modes from default and user-supplied starting points."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.errors import InputError
from bayesrobust.inference.newton import Mode, maximize_log_density
from bayesrobust.inference.subspace import maximize_multilevel_density
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import estimate_start_scale

DEFAULT_MODE_TOLERANCE = 0.02  # predicted gain in log density below which optimization stops
_MAX_MODES = 6
_MIN_START_SIGMA_RATIO = 1e-3  # of sigma at a user's start to the default starting sigma


def find_modes(
    posterior: Posterior, starts: Array, tol: float = DEFAULT_MODE_TOLERANCE
) -> list[Mode]:
    """Find the modes of non-negligible weight, in decreasing order of weight.

    ``starts`` holds unconstrained points, and has shape (starts, ndim).
    """
    step_limits = np.concatenate(
        [np.full(p.size, p.step_limit) for p in posterior.layout.parameters]
    )
    with np.errstate(all="ignore"):
        maximize = maximize_multilevel_density if posterior.spec.groups else maximize_log_density
        modes = maximize(posterior, starts, step_limits, tol)
    if not modes:
        raise InputError(
            "The posterior density is zero at every starting point. Check that the priors, "
            "bounds and error bars are in the units of the data."
        )
    return modes[:_MAX_MODES]


def parse_starts(posterior: Posterior, default_theta: Array, start: Any) -> list[dict[str, Any]]:
    """Convert the user's ``start``, one or several, to constrained values by parameter name.

    Missing values come from the unconstrained point ``default_theta``.
    """
    if start is None:
        return []
    is_multiple = isinstance(start, list | tuple | np.ndarray) and not all(map(np.isscalar, start))
    defaults = posterior.layout.split_values(
        posterior.layout.to_constrained(default_theta[None])[0]
    )
    starts: Sequence[Any] = start if is_multiple else [start]
    return [_parse_start(posterior, defaults, item) for item in starts]


def _parse_start(posterior: Posterior, defaults: dict[str, Array], start: Any) -> dict[str, Any]:
    """Parse one start: coefficients in order, values by name, or any fit with ``params``."""
    spec, design = posterior.spec, posterior.design
    terms = spec.coefficient_names
    if not isinstance(start, pd.Series):
        start = getattr(start, "params", start)
    if not isinstance(start, Mapping | pd.Series):
        if np.shape(start) != (len(terms),):
            raise InputError(
                f"start must give one value for each of {', '.join(terms)}; got {start!r}."
            )
        start = dict(zip(terms, start, strict=True))
    scalar_names = [p.name for p in spec.layout.parameters if p.dim is None]
    for name, value in start.items():
        if name not in (*terms, *scalar_names):
            valid_names = ", ".join((*terms, *scalar_names))
            raise InputError(f"start has unknown parameter {name!r}. Valid names: {valid_names}.")
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise InputError(f"start[{name!r}] must be a finite number; got {value!r}.")
    beta = np.array(
        [start.get(*entry) for entry in zip(terms, defaults["beta"], strict=True)], float
    )
    values: dict[str, Any] = defaults | {"beta": beta}
    if "sigma" in values and not design.has_random_effects:
        default_sigma = float(values["sigma"][0])
        residuals = design.y - spec.mean.evaluate_at(design, beta)
        values["sigma"] = max(
            estimate_start_scale(residuals, default_sigma), _MIN_START_SIGMA_RATIO * default_sigma
        )
    return values | {name: start[name] for name in scalar_names if name in start}
