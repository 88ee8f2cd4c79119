"""The gamma family, for positive responses with a constant coefficient of variation."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesrobust.model.noise.family import Family, clip_dispersion
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import strip_tape

_DEFAULT_ALPHA = 10.0  # the median of the default prior on alpha


@dataclass(frozen=True, eq=False)
class Gamma(Family):
    """The gamma distribution with shape ``alpha``, whose variance is ``mean**2 / alpha``."""

    name, supported_links, dispersion_name = "gamma", ("log", "inverse"), "alpha"
    latex = r"\operatorname{Gamma}(\text{mean}=\mu_i,\ \text{shape}=\text{alpha})"
    support_description = "positive numbers"

    link: str = "log"
    alpha: Tensor = _DEFAULT_ALPHA

    def is_in_support(self, y: Array) -> Array:
        return y > 0

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        alpha = clip_dispersion(self.alpha)
        log_ratio = np.log(y) - self.link_functions.log_mean(mean)
        constant = alpha * (np.log(alpha) - 1) - special.gammaln(alpha)
        alpha, constant = (x.astype(strip_tape(mean).dtype, copy=False) for x in (alpha, constant))
        return alpha * (log_ratio - np.expm1(log_ratio)) + constant - np.log(y)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return self.compute_mean(mean) * rng.gamma(self.alpha, 1 / self.alpha, size)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Gamma.dist(self.alpha, self.alpha / self.compute_mean(mean))

    def compute_relative_variance(self, eta: Array) -> Array:
        return np.ones_like(eta) / self.alpha

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        x = self.alpha * y.clip(0) / self.compute_mean(mean)
        return (special.gammainc if side < 0 else special.gammaincc)(self.alpha, x)

    def compute_partial_mean(self, y: Array, eta: Array) -> Array:
        return special.gammainc(self.alpha + 1, self.alpha * y.clip(0) / self.compute_mean(eta))
