"""The binomial family, its beta-binomial extension, and their outlier distribution."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.special import gammaln

from bayesrobust.data import Design
from bayesrobust.model.noise.beta import build_pymc_beta_shapes, compute_beta_shapes
from bayesrobust.model.noise.family import Family, clip_dispersion
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor

# The default kappa as a multiple of the median number of trials. It adds about 10% to the variance.
_DEFAULT_KAPPA_PER_TRIAL = 10


def _compute_log_binomial_coefficient(y: Array, trials: Array) -> Array:
    y, trials, dtype = y.astype(float), np.asarray(trials, float), y.dtype
    return (gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)).astype(dtype)


@dataclass(frozen=True, eq=False)
class Binomial(Family):
    """The number of successes in ``trials`` trials."""

    name, supported_links = "binomial", ("logit", "probit", "cloglog")
    latex = r"\operatorname{Binomial}(\text{trials}_i,\ \mu_i)"
    support_description = "whole numbers of successes, from 0 to the row's trials"
    is_discrete = has_probability_mean = True

    link: str = "logit"
    trials: Tensor = 1.0

    def is_in_support(self, y: Array) -> Array:
        return (y == np.floor(y)) & (y >= 0) & ~(y > self.trials)

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        link = self.link_functions
        kernel = y * link.log_mean(mean) + (self.trials - y) * link.log_complement(mean)
        return kernel + _compute_log_binomial_coefficient(y, self.trials)

    def _draw_success_probability(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.link_functions.mean(eta)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        probability = self._draw_success_probability(mean, rng)
        return 1.0 * rng.binomial(self.trials.astype(int), probability)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Binomial.dist(self.trials.astype(int), self.link_functions.mean(mean))

    def compute_mean(self, eta: Array) -> Array:
        return self.trials * self.link_functions.mean(eta)

    def compute_relative_variance(self, eta: Array) -> Array:
        link = self.link_functions
        return np.exp(link.log_complement(eta) - link.log_mean(eta)) / self.trials

    def compute_saturated_eta(self, y: Array, shrinkage: float) -> Array:
        return self.link_functions.predictor((y + shrinkage) / (self.trials + 2 * shrinkage))

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        cdf = self._compute_cdf(np.floor(y) if side < 0 else y - 1, self.trials, mean)
        return cdf if side < 0 else 1 - cdf

    def compute_partial_mean(self, y: Array, eta: Array) -> Array:
        return self._compute_cdf(np.floor(y) - 1, self.trials - 1, eta)

    def _compute_cdf(self, k: Array, n: Array, eta: Array) -> Array:
        failure_probability = 1 - self.link_functions.mean(eta)
        cdf = special.betainc(np.maximum(n - k, 1), k.clip(0) + 1, failure_probability)
        return np.where(k < 0, 0.0, np.where(k >= n, 1.0, cdf))

    def build_outlier_family(self) -> Family:
        return BinomialOutliers()

    def to_overdispersed(self, design: Design) -> Family:
        return BetaBinomial(self.link) if np.any(self.with_trials(design).trials > 1) else self


@dataclass(frozen=True, eq=False)
class BetaBinomial(Binomial):
    """A binomial whose success probability is ``Beta(kappa * p, kappa * (1 - p))`` in each row.

    ``p`` is the inverse link of ``eta``.
    """

    dispersion_name, overdispersion_name = "kappa", "beta-binomial"
    latex = (
        r"\operatorname{BetaBinomial}"
        r"(\text{trials}_i,\ \text{kappa}\,\mu_i,\ \text{kappa}\,(1 - \mu_i))"
    )

    kappa: Tensor = 1.0

    def _compute_beta_shapes(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        eta, kappa = eta.astype(float, copy=False), clip_dispersion(self.kappa)
        return compute_beta_shapes(self.link_functions, eta, kappa)

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        (a, b), n, kappa = self._compute_beta_shapes(mean), self.trials, clip_dispersion(self.kappa)
        kernel = gammaln(a + y) - gammaln(a) + gammaln(b + (n - y)) - gammaln(b)
        return (
            kernel - gammaln(kappa + n) + gammaln(kappa) + _compute_log_binomial_coefficient(y, n)
        )

    def _draw_success_probability(self, eta: Array, rng: np.random.Generator) -> Array:
        return np.asarray(rng.beta(*self._compute_beta_shapes(eta)))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        shapes = build_pymc_beta_shapes(self.link_functions, mean, self.kappa)
        return pm.BetaBinomial.dist(*shapes, self.trials.astype(int))

    def compute_relative_variance(self, eta: Array) -> Array:
        return (
            super().compute_relative_variance(eta) * (self.kappa + self.trials) / (self.kappa + 1)
        )

    def compute_dispersion_unit(self, y: Array) -> float:
        return float(np.median(self.trials))

    def get_start_values(self, y: Array) -> Values:
        return {"kappa": _DEFAULT_KAPPA_PER_TRIAL * float(np.median(self.trials))}

    def to_nominal(self) -> Family:
        return Binomial(self.link, self.trials)


@dataclass(frozen=True, eq=False)
class BinomialOutliers(Family):
    """The beta-binomial with shapes (1/2, 1/2), under which 0 and ``trials`` are most probable."""

    latex = r"\operatorname{BetaBinomial}(\text{trials}_i,\ 1/2,\ 1/2)"

    trials: Tensor = 1.0

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        log_beta_ratio = special.betaln(y + 0.5, self.trials - y + 0.5) - np.log(np.pi)
        return log_beta_ratio + _compute_log_binomial_coefficient(y, self.trials)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return np.asarray(rng.binomial(self.trials.astype(int), rng.beta(0.5, 0.5, size)), float)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.BetaBinomial.dist(0.5, 0.5, self.trials.astype(int))
