"""The log-normal family, for positive responses and survival times."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bayesrobust.model.noise.family import Family
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI
from bayesrobust.numerics.scale import compute_robust_scale


@dataclass(frozen=True, eq=False)
class LogNormal(Family):
    """``log(y) ~ Normal(log(median), sigma)``, where the inverse link gives the median."""

    name, supported_links, dispersion_name = "lognormal", ("log",), "sigma"
    latex = r"\operatorname{LogNormal}(\log\mu_i,\ \text{sigma})"
    support_description = "positive numbers; with zeros, use 'hurdle_lognormal'"
    is_exponential_dispersion = is_mean_inverse_link = False
    log_dispersion_prior_sd = 1.5

    link: str = "log"
    sigma: Tensor = 1.0

    def is_in_support(self, y: Array) -> Array:
        return y > 0

    def _standardize_log(self, y: Array, eta: Tensor) -> Tensor:
        return (np.log(y) - self.link_functions.log_mean(eta)) / self.sigma

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        constant = np.log(self.sigma) + LOG_SQRT_TWO_PI
        return -0.5 * np.square(self._standardize_log(y, mean)) - constant - np.log(y)

    def log_tail(self, y: Array, mean: Tensor, scale: Tensor, side: int) -> Tensor:
        return special.log_ndtr(-side * self._standardize_log(y, mean))

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        return special.ndtr(-side * self._standardize_log(y, mean))

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return self.link_functions.mean(mean) * np.exp(self.sigma * rng.standard_normal(size))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.LogNormal.dist(self.link_functions.log_mean(mean), self.sigma)

    def get_start_values(self, y: Array) -> Values:
        return {"sigma": compute_robust_scale(np.log(y))}

    def with_scale(self, scale: Tensor) -> Self:
        return replace(self, sigma=self.sigma * scale)

    @property
    def ratio_name(self) -> str:
        return "ratio of medians" if self.link == "log" else ""

    def compute_mean(self, eta: Array) -> Array:
        return self.link_functions.mean(eta) * np.exp(np.square(self.sigma) / 2)

    def compute_relative_variance(self, eta: Array) -> Array:
        return np.ones_like(eta) * np.expm1(np.square(self.sigma))

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        slope = self.link_functions.log_mean_derivative(eta) / self.sigma
        weight = (1 - outlier_probability) * slope
        return weight * self._standardize_log(y, eta), weight * slope
