"""Loss functions of a standardised residual u, with their influence and weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import compute_t_log_normalizer, compute_t_weight, t_log_pdf

_RELATIVE_STEP = 1e-4  # the step of central differences, times max(|u|, 1)
_MIN_ABS_U = 10 * _RELATIVE_STEP  # the numerical weight is constant for smaller |u|


class Loss(ABC):
    """A loss rho(u). Subclasses define `rho`, and may override the numerical `weight`."""

    @abstractmethod
    def rho(self, u: Array) -> Array:
        """Compute the loss, which is smallest at u = 0."""

    def weight(self, u: Array) -> Array:
        """Compute the IRLS weight psi(u) / u, scaled to 1 at u = 0."""
        u = np.copysign(np.maximum(np.abs(u), _MIN_ABS_U), u)
        curvature_at_zero = (
            _differentiate_numerically(self.rho, np.array([_MIN_ABS_U])) / _MIN_ABS_U
        )
        if not curvature_at_zero[0] > 0:
            raise InputError("loss must rise on both sides of u = 0, as u**2 does.")
        return _differentiate_numerically(self.rho, u) / u / curvature_at_zero

    def psi(self, u: Array) -> Array:
        """Compute the influence function, proportional to the derivative of `rho`."""
        return u * self.weight(u)

    def psi_slope(self, u: Array) -> Array:
        """Compute the derivative of `psi`."""
        return _differentiate_numerically(self.psi, u)


def _differentiate_numerically(function: Callable[[Array], Array], u: Array) -> Array:
    step = _RELATIVE_STEP * np.maximum(np.abs(u), 1.0)
    return (function(u + step) - function(u - step)) / (2 * step)


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """A loss given as a plain function of an array."""

    function: Callable[[Array], Array]

    def rho(self, u: Array) -> Array:
        # A user's function may overflow in a branch that it discards; the fit checks the result.
        with np.errstate(all="ignore"):
            values = np.asarray(self.function(u), dtype=float)
        if values.shape != u.shape:
            raise InputError(
                f"loss returned shape {values.shape} for residuals of shape {u.shape}. "
                "It must return one value per residual."
            )
        return values


@dataclass(frozen=True)
class SquaredLoss(Loss):
    """The least-squares loss, u^2 / 2."""

    def rho(self, u: Array) -> Array:
        return u * u / 2

    def weight(self, u: Array) -> Array:
        return np.ones_like(u)


@dataclass(frozen=True)
class TunedLoss(Loss):
    """A loss that is about u^2 / 2 for ``|u|`` below the tuning constant ``c``."""

    c: float


class Huber(TunedLoss):
    """Huber's loss, with weight min(1, c / |u|)."""

    def rho(self, u: Array) -> Array:
        clipped = np.minimum(np.abs(u), self.c)
        return clipped * (np.abs(u) - clipped / 2)

    def weight(self, u: Array) -> Array:
        return self.c / np.maximum(np.abs(u), self.c)


class Cauchy(TunedLoss):
    """The Cauchy loss, with weight 1 / (1 + (u / c)^2)."""

    def rho(self, u: Array) -> Array:
        return self.c**2 / 2 * np.log1p((u / self.c) ** 2)

    def weight(self, u: Array) -> Array:
        return 1 / (1 + (u / self.c) ** 2)


class Biweight(TunedLoss):
    """Tukey's biweight loss, with weight (1 - (u / c)^2)^2 for |u| <= c, and 0 otherwise."""

    def compute_sqrt_weight(self, u: Array) -> Array:
        ratio = np.clip(u / self.c, -1.0, 1.0)
        return 1 - ratio * ratio

    def compute_normalized_rho(self, u: Array) -> Array:
        """Compute the loss divided by its maximum."""
        sqrt_weight = self.compute_sqrt_weight(u)
        return 1 - sqrt_weight * sqrt_weight * sqrt_weight

    def rho(self, u: Array) -> Array:
        return self.c**2 / 6 * self.compute_normalized_rho(u)

    def weight(self, u: Array) -> Array:
        return self.compute_sqrt_weight(u) ** 2


class TruncatedLoss(TunedLoss):
    """The truncated squared loss of RANSAC, with weight 1 for |u| <= c, and 0 otherwise."""

    def rho(self, u: Array) -> Array:
        return np.minimum(np.abs(u), self.c) ** 2 / 2

    def weight(self, u: Array) -> Array:
        return (np.abs(u) <= self.c).astype(float)


@dataclass(frozen=True)
class StudentTLoss(Loss):
    """The negative log density of Student's t, with EM's w = (nu + 1) / (nu + u^2)."""

    nu: float

    def rho(self, u: Array) -> Array:
        return compute_t_log_normalizer(self.nu) - t_log_pdf(u * u, self.nu)

    def weight(self, u: Array) -> Array:
        return compute_t_weight(u * u, self.nu)


@dataclass(frozen=True)
class NormalUniformLoss(Loss):
    """The negative log of a Normal plus a uniform density of ``odds`` times the Normal's peak."""

    odds: float

    def rho(self, u: Array) -> Array:
        return np.log1p(self.odds) - np.logaddexp(-u * u / 2, np.log(self.odds))
