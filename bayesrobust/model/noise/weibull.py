"""The Weibull family, for survival times."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.links import MIN_FLOAT32_PROBABILITY
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.scale import compute_robust_scale

_GUMBEL_ROBUST_SD = 1.14  # the normalized MAD of the log of an exponential variate
_MAX_LOG_HAZARD = 50.0  # keeps gradients finite in single precision


@dataclass(frozen=True, eq=False)
class Weibull(Family):
    """``P(Y > y) = exp(-(y / mu)**alpha)``, where the inverse link gives the time scale ``mu``.

    Under the log link, this is both an accelerated failure time model and a proportional hazards
    model: a coefficient is a log time ratio, and ``-alpha`` times it is a log hazard ratio.
    """

    name, supported_links, dispersion_name = "weibull", ("log",), "alpha"
    latex = r"\operatorname{Weibull}(\text{shape}=\text{alpha},\ \text{scale}=\mu_i)"
    support_description = "positive times"
    is_exponential_dispersion = is_mean_inverse_link = False
    log_dispersion_prior_sd = 1.5

    link: str = "log"
    alpha: Tensor = 1.0

    def is_in_support(self, y: Array) -> Array:
        return y > 0

    def _compute_cumulative_hazard(self, y: Array, eta: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the cumulative hazard and its log. Past `_MAX_LOG_HAZARD`, `exp` is linear."""
        log_hazard = self.alpha * (np.log(y) - self.link_functions.log_mean(eta))
        clipped = np.minimum(log_hazard, _MAX_LOG_HAZARD)
        return np.exp(clipped) * (1 + (log_hazard - clipped)), log_hazard

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        hazard, log_hazard = self._compute_cumulative_hazard(y, mean)
        return log_hazard - hazard + np.log(self.alpha) - np.log(y)

    def log_tail(self, y: Array, mean: Tensor, scale: Tensor, side: int) -> Tensor:
        hazard = self._compute_cumulative_hazard(y, mean)[0]
        return -hazard if side > 0 else np.log(MIN_FLOAT32_PROBABILITY - np.expm1(-hazard))

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        hazard = (y / self.link_functions.mean(mean)) ** self.alpha
        return np.exp(-hazard) if side > 0 else -np.expm1(-hazard)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return self.link_functions.mean(mean) * rng.standard_exponential(size) ** (1 / self.alpha)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Weibull.dist(self.alpha, self.link_functions.mean(mean))

    def get_start_values(self, y: Array) -> Values:
        return {"alpha": _GUMBEL_ROBUST_SD / compute_robust_scale(np.log(y))}

    def with_scale(self, scale: Tensor) -> Self:
        return replace(self, alpha=self.alpha / scale)

    @property
    def ratio_name(self) -> str:
        return "time ratio" if self.link == "log" else ""

    def compute_log_ratios(self, beta: Array, has_constant_dispersion: bool) -> Values:
        ratios = super().compute_log_ratios(beta, has_constant_dispersion)
        return ratios | {"hazard ratio": -self.alpha * beta} if has_constant_dispersion else ratios

    def compute_mean(self, eta: Array) -> Array:
        return self.link_functions.mean(eta) * special.gamma(1 + 1 / self.alpha)

    def compute_relative_variance(self, eta: Array) -> Array:
        first, second = (special.gammaln(1 + power / self.alpha) for power in (1, 2))
        return np.ones_like(eta) * np.expm1(second - 2 * first)

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        slope = self.link_functions.log_mean_derivative(eta) * self.alpha
        weight = (1 - outlier_probability) * slope
        return weight * (self._compute_cumulative_hazard(y, eta)[0] - 1), weight * slope
