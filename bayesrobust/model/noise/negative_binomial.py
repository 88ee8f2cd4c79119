"""The negative binomial family, and the base class for count families."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from scipy.special import gammaln

from bayesrobust.model.noise.family import Family, clip_dispersion
from bayesrobust.model.noise.log_logistic import MAX_COUNT
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import gather_columns, strip_tape

_WINSORIZING_QUANTILE = 0.9


@dataclass(frozen=True, eq=False)
class CountFamily(Family):
    """A Poisson distribution or a mixture of Poisson distributions."""

    supported_links, support_description = ("log",), "counts: whole numbers from 0"
    is_discrete = True

    link: str = "log"

    def is_in_support(self, y: Array) -> Array:
        return (y == np.floor(y)) & (y >= 0)

    def _draw_rate(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.compute_mean(eta)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return 1.0 * rng.poisson(np.minimum(self._draw_rate(mean, rng), MAX_COUNT))


@dataclass(frozen=True, eq=False)
class NegativeBinomial(CountFamily):
    """The gamma-Poisson mixture, whose variance is ``mean + mean**2 / alpha``."""

    name, dispersion_name = "negativebinomial", "alpha"
    latex = r"\operatorname{NegativeBinomial}(\text{mean}=\mu_i,\ \text{shape}=\text{alpha})"

    alpha: Tensor = 1.0

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        link, dtype = self.link_functions, strip_tape(mean).dtype
        alpha = clip_dispersion(self.alpha)
        # gammaln is slow and needs double precision, so evaluate it once per distinct count.
        counts, count_indices = y.astype(float), np.arange(len(y))
        if strip_tape(alpha).shape[-1] == 1:
            counts, count_indices = np.unique(counts, return_inverse=True)
        constant = gammaln(counts + alpha) - gammaln(alpha) - counts * np.log(alpha)
        constant = (constant - gammaln(counts + 1)).astype(dtype, copy=False)
        alpha = alpha.astype(dtype, copy=False)
        kernel = y * link.log_mean(mean) - (y + alpha) * np.log1p(link.mean(mean) / alpha)
        return kernel + gather_columns(constant, count_indices)

    def _draw_rate(self, eta: Array, rng: np.random.Generator) -> Array:
        return rng.gamma(self.alpha, self.compute_mean(eta) / self.alpha)

    def compute_log_zero_probability(self, eta: Tensor) -> Tensor:
        return -self.alpha * np.log1p(self.link_functions.mean(eta) / self.alpha)

    def draw_positive_counts(
        self, eta: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        """Draw counts above 0: the first event of a gamma-Poisson process, then the later ones."""
        odds = self.compute_mean(eta) / self.alpha
        log_survival = np.log1p(rng.random(size) * np.expm1(self.compute_log_zero_probability(eta)))
        elapsed_odds = np.expm1(-log_survival / self.alpha)
        rate = rng.gamma(self.alpha + 1, (odds - elapsed_odds).clip(0) / (1 + elapsed_odds))
        return 1.0 + rng.poisson(np.minimum(rate, MAX_COUNT))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.NegativeBinomial.dist(mu=self.compute_mean(mean), alpha=self.alpha)

    def compute_relative_variance(self, eta: Array) -> Array:
        return np.exp(-self.link_functions.log_mean(eta)) + 1 / self.alpha

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        k, odds = np.floor(y) if side < 0 else y - 1, self.compute_mean(mean) / self.alpha
        compute_tail = special.betaincc if side < 0 else special.betainc
        tail = compute_tail(k.clip(0) + 1, self.alpha, odds / (1 + odds))
        return np.where(k < 0, float(side > 0), tail)

    def compute_partial_mean(self, y: Array, eta: Array) -> Array:
        # Y - 1 under the size-biased distribution has the same odds, and a shape of alpha + 1.
        size_biased = replace(self, link="identity", alpha=self.alpha + 1)
        mean = self.compute_mean(eta) * size_biased.alpha / self.alpha
        return size_biased.compute_tail_probability(y - 1, mean, np.ones(1), -1)

    def compute_dispersion_unit(self, y: Array) -> float:
        # The largest counts hold most of the information, but may be outliers.
        winsorized = np.minimum(y, max(np.quantile(y, _WINSORIZING_QUANTILE), 1.0))
        return float(np.sqrt(np.mean(np.square(winsorized)) + 1 / len(y)))

    def get_start_values(self, y: Array) -> Values:
        return {"alpha": 1 + float(np.median(y))}  # twice the Poisson variance at the median
