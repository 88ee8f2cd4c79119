"""Hurdle families: a logistic model of the zeros, and a model of the positive responses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from bayesrobust.data import Design
from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.gamma import Gamma
from bayesrobust.model.noise.links import MIN_FLOAT32_PROBABILITY
from bayesrobust.model.noise.lognormal import LogNormal
from bayesrobust.model.noise.negative_binomial import NegativeBinomial
from bayesrobust.model.noise.poisson import OverdispersedPoisson, Poisson
from bayesrobust.model.noise.two_part import TwoPartFamily
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import log_sigmoid

# PyMC draws positive counts by rejection, which fails where nearly every count would be zero.
_DRAW_RANGE = (0.01, 1e9)


def _format_latex(base_type: type[Family]) -> str:
    return rf"\pi_i\,\delta_0 + (1 - \pi_i)\,{base_type.latex}_{{>0}}"


@dataclass(frozen=True, eq=False)
class Hurdle(TwoPartFamily):
    """Zero with probability ``expit(zero_logit)``, and otherwise positive (Cragg 1971)."""

    # The two parts have separate likelihoods, so more terms in one do not affect the other. With
    # fewer, the overall mean would miss any effect on the probability of a zero.
    default_zero_formula = None

    def _compute_positive_log_density(self, y: Array, eta: Tensor) -> Tensor:
        return self.base.log_density(y, eta, 1.0)

    def _draw_positive(self, eta: Array, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        return self.base.random(eta, 1.0, rng, size)

    def _compute_positive_score(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return self.base.compute_score_and_information(y, eta)

    def compute_base_weight(self, eta: Array) -> Array:
        return expit(-self.zero_logit)

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        is_zero = (y == 0).astype(y.dtype)
        log_positive = self._compute_positive_log_density(y + is_zero, mean)
        return log_sigmoid((2 * is_zero - 1) * self.zero_logit) + (1 - is_zero) * log_positive

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        is_positive = rng.random(size) >= expit(self.zero_logit)
        return np.where(is_positive, self._draw_positive(mean, rng, size), 0.0)

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Compute both given which rows are zero. Those rows have no information on ``eta``."""
        score, information = self._compute_positive_score(y + (y == 0), eta)
        weight = (1 - outlier_probability) * (y > 0)
        return weight * score, weight * information


@dataclass(frozen=True, eq=False)
class HurdleGamma(Hurdle):
    name, base_type, latex = "hurdle_gamma", Gamma, _format_latex(Gamma)

    alpha: Tensor = Gamma.alpha

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        rate = self.alpha * pm.math.exp(-mean)
        return pm.HurdleGamma.dist(pm.math.sigmoid(-self.zero_logit), self.alpha, rate)


@dataclass(frozen=True, eq=False)
class HurdleLogNormal(Hurdle):
    name, base_type, latex = "hurdle_lognormal", LogNormal, _format_latex(LogNormal)

    sigma: Tensor = LogNormal.sigma

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.HurdleLogNormal.dist(pm.math.sigmoid(-self.zero_logit), mean, self.sigma)


@dataclass(frozen=True, eq=False)
class CountHurdle(Hurdle):
    """A hurdle whose positive responses are counts, truncated below 1 (Mullahy 1986)."""

    def _compute_positive_probability(self, eta: Tensor) -> Tensor:
        """Compute the probability that `base` is not zero, which is kept above 0."""
        return MIN_FLOAT32_PROBABILITY - np.expm1(self.base.compute_log_zero_probability(eta))

    def _compute_positive_log_density(self, y: Array, eta: Tensor) -> Tensor:
        return self.base.log_density(y, eta, 1.0) - np.log(self._compute_positive_probability(eta))

    def _draw_positive(self, eta: Array, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        return self.base.draw_positive_counts(eta, rng, size)

    def _compute_positive_score(self, y: Array, eta: Array) -> tuple[Array, Array]:
        base, eta = self.base, eta.clip(*self.link_functions.eta_range)
        probability = self._compute_positive_probability(eta)
        relative_variance = base.compute_relative_variance(eta)
        score = (y / base.compute_mean(eta) - 1 / probability) / relative_variance
        truncated_variance = (relative_variance + 1 - 1 / probability).clip(0) / probability
        return score, truncated_variance / np.square(relative_variance)

    def compute_base_weight(self, eta: Array) -> Array:
        return expit(-self.zero_logit) / self._compute_positive_probability(eta)

    def _wrap_pymc_distribution(self, distribution: Any, eta: Tensor, *shapes: Tensor) -> Tensor:
        """Wrap a PyMC hurdle, clipping its mean and ``shapes`` for random draws only."""
        import pymc as pm

        def build_draws(psi: Tensor, *arguments: Tensor) -> Tensor:
            *parameters, size = arguments
            return distribution.dist(psi, *(x.clip(*_DRAW_RANGE) for x in parameters), size=size)

        return pm.CustomDist.dist(
            pm.math.sigmoid(-self.zero_logit),
            pm.math.exp(eta),
            *shapes,
            dist=build_draws,
            logp=lambda y, *parameters: pm.logp(distribution.dist(*parameters), y),
            class_name=distribution.__name__,
        )


@dataclass(frozen=True, eq=False)
class HurdlePoisson(CountHurdle):
    name, base_type, latex = "hurdle_poisson", Poisson, _format_latex(Poisson)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return self._wrap_pymc_distribution(pm.HurdlePoisson, mean)

    def to_overdispersed(self, design: Design) -> Family:
        return OverdispersedHurdlePoisson(self.link, self.zero_logit)


@dataclass(frozen=True, eq=False)
class HurdleNegativeBinomial(CountHurdle):
    name, base_type = "hurdle_negativebinomial", NegativeBinomial
    latex = _format_latex(NegativeBinomial)

    alpha: Tensor = NegativeBinomial.alpha

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return self._wrap_pymc_distribution(pm.HurdleNegativeBinomial, mean, self.alpha)


@dataclass(frozen=True, eq=False)
class OverdispersedHurdlePoisson(HurdleNegativeBinomial):
    name, base_type = "hurdle_poisson", OverdispersedPoisson

    def to_nominal(self) -> Family:
        return HurdlePoisson(self.link, self.zero_logit)
