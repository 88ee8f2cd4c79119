"""Normal and Student-t formulas shared by priors, noise models, proposals and estimators."""

import math
from typing import Any

import numpy as np
from scipy import special

from bayesrobust.numerics.arrays import Array, Tensor

# Python floats, which do not promote float32 arrays to float64.
SQRT_TWO_PI = math.sqrt(2 * math.pi)
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


def compute_normal_bound(probability: float, count: int = 1) -> float:
    """Compute ``b`` with ``P(max |Z_i| <= b) = probability``, for ``count`` standard Normals."""
    return float(special.ndtri(0.5 + 0.5 * probability ** (1 / count)))


def compute_t_log_normalizer(nu: Any, dimensions: int = 1) -> Any:
    """Compute the log density of a standard t at zero, in the floating-point type of ``nu``."""
    nu_float64, half_dimensions = np.asarray(nu, dtype=float), dimensions / 2
    log_normalizer = (
        special.gammaln(half_dimensions)
        - special.betaln(half_dimensions, nu_float64 / 2)
        - half_dimensions * np.log(np.pi * nu_float64)
    )
    return (
        log_normalizer.astype(np.result_type(nu, 1.0)) if nu_float64.ndim else float(log_normalizer)
    )


def t_log_pdf(squared_distance: Tensor, nu: Any, dimensions: int = 1) -> Tensor:
    """Compute the log density of a standard t at ``squared_distance`` from its centre."""
    log_kernel = np.log1p(squared_distance * (1 / nu)) * (-0.5 * (nu + dimensions))
    return log_kernel + compute_t_log_normalizer(nu, dimensions)


def compute_t_weight(squared_distance: Array, nu: Any) -> Array:
    """Compute the EM weight ``-(d log p / du) / u`` of a t, where ``squared_distance = u**2``."""
    return (nu + 1) / (nu + squared_distance)


def compute_t_nu_gradient(squared_distance: Array, nu: Any) -> Array:
    """Compute the derivative of the t log density with respect to ``nu``."""
    constant = special.digamma((nu + 1) / 2) - special.digamma(nu / 2)
    return 0.5 * (
        constant
        - np.log1p(squared_distance / nu)
        + (squared_distance - 1) / (nu + squared_distance)
    )
