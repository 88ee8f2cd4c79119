"""The Normal family."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from bayesrobust.model.noise.location_scale import LocationScale, multiply_in_place
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI

INVERSE_SQRT_TWO_PI = 0.3989422804014327
# The degree of the polynomial that approximates the tail, and the number of nodes it is fitted at.
_TAIL_DEGREE = 9
_TAIL_NODE_COUNT = 64


@dataclass(frozen=True)
class Normal(LocationScale):
    def log_pdf(self, z: Array) -> Array:
        z *= z
        z *= -0.5
        z -= LOG_SQRT_TWO_PI
        return z

    def pdf(self, z: Array, factor: Array) -> Array:
        z *= z
        z *= -0.5
        return multiply_in_place(np.exp(z, out=z), factor * INVERSE_SQRT_TWO_PI)

    def slopes(self, z: Array) -> tuple[Array, dict[str, Array]]:
        return z, {}

    def log_mass(self, z: Array, side: int) -> Array:
        return log_ndtr(-side * z)

    def standard_random(self, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        return rng.standard_normal(size)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Normal.dist(mean, scale)


def log_ndtr(z: Array) -> Array:
    """Compute the log of the standard Normal CDF, in the precision of ``z``."""
    return _compute_log_ndtr_float32(z) if z.dtype == np.float32 else special.log_ndtr(z)


@cache
def _fit_tail_polynomial() -> list[float]:
    """Fit a polynomial in ``t = 2 / (2 + x)`` to ``log(erfcx(x) / (2 t))``, at Chebyshev nodes.

    The coefficients are in order of decreasing degree. The error is at most 2e-7.
    """
    t = 0.5 + 0.5 * np.cos(np.pi * (np.arange(_TAIL_NODE_COUNT) + 0.5) / _TAIL_NODE_COUNT)
    return np.polyfit(t, np.log(special.erfcx(2 / t - 2) / (2 * t)), _TAIL_DEGREE).tolist()


def _compute_log_ndtr_float32(z: Array) -> Array:
    """Compute `log_ndtr` in single precision, many times faster than SciPy does."""
    t = 2 / (2 + np.abs(z) * 0.5**0.5)
    leading_coefficient, *coefficients = _fit_tail_polynomial()
    log_tail = np.full_like(t, leading_coefficient)
    for coefficient in coefficients:
        log_tail *= t
        log_tail += coefficient
    log_tail += np.log(t) - 0.5 * z * z
    return np.where(z < 0, log_tail, np.log1p(-np.exp(log_tail)))
