"""Zero-inflated families: counts with additional, structural zeros."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from bayesrobust.data import Design
from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.negative_binomial import NegativeBinomial
from bayesrobust.model.noise.poisson import OverdispersedPoisson, Poisson
from bayesrobust.model.noise.two_part import TwoPartFamily
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import log_add_exp, log_sigmoid


def _format_latex(base_type: type[Family]) -> str:
    return rf"\pi_i\,\delta_0 + (1 - \pi_i)\,{base_type.latex}"


@dataclass(frozen=True, eq=False)
class ZeroInflated(TwoPartFamily):
    """Zero with probability ``expit(zero_logit)``, and otherwise any count (Lambert 1992)."""

    # A term in both parts is weakly identified where counts are small, so the default has none.
    default_zero_formula = "~ 1"

    def compute_base_weight(self, eta: Array) -> Array:
        return expit(-self.zero_logit)

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        is_zero, log_base = (y == 0).astype(y.dtype), self.base.log_density(y, mean, scale)
        log_zero = log_add_exp(log_base, self.zero_logit)
        log_weight = log_sigmoid(np.zeros(1, y.dtype) - self.zero_logit)
        return log_weight + is_zero * log_zero + (1 - is_zero) * log_base

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        is_count = rng.random(size) >= expit(self.zero_logit)
        return is_count * self.base.random(mean, scale, rng, size)

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        base, weight = self.base, 1 - outlier_probability
        score, information = base.compute_score_and_information(y, eta)
        zero_score = base.compute_score_and_information(np.zeros_like(y), eta)[0]
        log_zero_probability = base.compute_log_zero_probability(eta)
        # The probability that a zero is not structural.
        responsibility = expit(log_zero_probability - self.zero_logit)
        missing_information = expit(self.zero_logit) * responsibility * np.square(zero_score)
        information = expit(-self.zero_logit) * information - missing_information
        return weight * np.where(y > 0, score, responsibility * score), weight * information


@dataclass(frozen=True, eq=False)
class ZeroInflatedPoisson(ZeroInflated):
    name, base_type, latex = "zero_inflated_poisson", Poisson, _format_latex(Poisson)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.ZeroInflatedPoisson.dist(pm.math.sigmoid(-self.zero_logit), pm.math.exp(mean))

    def to_overdispersed(self, design: Design) -> Family:
        return OverdispersedZeroInflatedPoisson(self.link, self.zero_logit)


@dataclass(frozen=True, eq=False)
class ZeroInflatedNegativeBinomial(ZeroInflated):
    name, base_type = "zero_inflated_negativebinomial", NegativeBinomial
    latex = _format_latex(NegativeBinomial)

    alpha: Tensor = NegativeBinomial.alpha

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        psi = pm.math.sigmoid(-self.zero_logit)
        return pm.ZeroInflatedNegativeBinomial.dist(psi, mu=pm.math.exp(mean), alpha=self.alpha)


@dataclass(frozen=True, eq=False)
class OverdispersedZeroInflatedPoisson(ZeroInflatedNegativeBinomial):
    name, base_type = "zero_inflated_poisson", OverdispersedPoisson

    def to_nominal(self) -> Family:
        return ZeroInflatedPoisson(self.link, self.zero_logit)
