"""The Poisson family, and the negative binomial that replaces it in a robust fit."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesrobust.data import Design
from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.log_logistic import MAX_COUNT
from bayesrobust.model.noise.negative_binomial import CountFamily, NegativeBinomial
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor

# Multiplies the negative binomial's default alpha, to add about 10% to the Poisson variance.
_DEFAULT_ALPHA_MULTIPLIER = 10


@dataclass(frozen=True, eq=False)
class Poisson(CountFamily):
    name, latex = "poisson", r"\operatorname{Poisson}(\mu_i)"

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        link = self.link_functions
        return y * link.log_mean(mean) - link.mean(mean) - special.gammaln(y + 1.0)

    def compute_log_zero_probability(self, eta: Tensor) -> Tensor:
        return -self.link_functions.mean(eta)

    def draw_positive_counts(
        self, eta: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        """Draw counts above 0: the first event of a Poisson process, and then the later ones."""
        rate = self.compute_mean(eta)
        remaining_rate = rate + np.log1p(rng.random(size) * np.expm1(-rate))
        return 1.0 + rng.poisson(remaining_rate.clip(0, MAX_COUNT))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Poisson.dist(self.compute_mean(mean))

    def compute_relative_variance(self, eta: Array) -> Array:
        return np.exp(-self.link_functions.log_mean(eta))

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        k = np.floor(y) if side < 0 else y - 1
        tail = (special.pdtr if side < 0 else special.pdtrc)(k.clip(0), self.compute_mean(mean))
        return np.where(k < 0, float(side > 0), tail)

    def compute_partial_mean(self, y: Array, eta: Array) -> Array:
        return self.compute_tail_probability(y - 1, eta, np.ones(1), -1)

    def to_overdispersed(self, design: Design) -> Family:
        return OverdispersedPoisson(self.link)


@dataclass(frozen=True, eq=False)
class OverdispersedPoisson(NegativeBinomial):
    """A negative binomial whose default prior favours little overdispersion."""

    name, overdispersion_name = "poisson", "negative binomial"

    def get_start_values(self, y: Array) -> Values:
        return {"alpha": _DEFAULT_ALPHA_MULTIPLIER * super().get_start_values(y)["alpha"]}

    def to_nominal(self) -> Family:
        return Poisson(self.link)
