"""Tuning constants, computed from an efficiency or a breakdown point at the Normal."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from bayesrobust.errors import InputError
from bayesrobust.estimators.losses import Biweight, Loss, TunedLoss

# The midpoint rule on [0, 10], for expectations of even functions of a standard Normal.
_GRID = (np.arange(8000) + 0.5) / 800
_NORMAL_MASS = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()
_MIN_C, _MAX_C, _BISECTION_STEPS = 0.05, 200.0, 36  # the search for a tuning constant


def compute_normal_efficiency(loss: Loss) -> float:
    """Compute ``(E psi')^2 / E psi^2``, a symmetric loss's efficiency relative to OLS."""
    psi = loss.psi(_GRID)
    # At the Normal, E psi'(Z) = E Z psi(Z).
    return float((_NORMAL_MASS @ (_GRID * psi)) ** 2 / (_NORMAL_MASS @ psi**2))


@lru_cache(maxsize=64)
def compute_breakdown_point(c: float) -> float:
    """Compute the biweight's ``E rho(Z) / max rho``: up to 0.5, the breakdown point of S."""
    return float(_NORMAL_MASS @ Biweight(c).compute_normalized_rho(_GRID))


@lru_cache(maxsize=64)
def find_c_for_efficiency(loss_class: type[TunedLoss], efficiency: float) -> float:
    """Find the ``c`` at which ``loss_class`` has this ``efficiency`` on Normal errors."""
    return _bisect_c(lambda c: compute_normal_efficiency(loss_class(c)), efficiency, "efficiency")


@lru_cache(maxsize=64)
def find_c_for_breakdown(breakdown: float) -> float:
    """Find the biweight's ``c`` for an S-estimator with this ``breakdown`` point."""
    return _bisect_c(compute_breakdown_point, breakdown, "breakdown")


def _bisect_c(function: Callable[[float], float], target: float, argument: str) -> float:
    """Solve ``function(c) = target`` by bisection in log c; ``function`` must be monotone."""
    low, high = _MIN_C, _MAX_C
    low_value, high_value = function(low), function(high)
    if not min(low_value, high_value) < target < max(low_value, high_value):
        raise InputError(
            f"This loss cannot reach {argument}={target}. Choose a value between "
            f"{min(low_value, high_value):.3g} and {max(low_value, high_value):.3g}."
        )
    for _ in range(_BISECTION_STEPS):
        middle = (low * high) ** 0.5
        if (function(middle) < target) == (low_value < high_value):
            low = middle
        else:
            high = middle
    return middle
