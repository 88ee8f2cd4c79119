"""The beta family for continuous proportions, and its outlier distribution."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.special import gammaln

from bayesrobust.model.noise.family import Family, clip_dispersion
from bayesrobust.model.noise.links import Link
from bayesrobust.model.noise.log_logistic import LogLogisticOutliers
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI
from bayesrobust.numerics.scale import compute_robust_scale, median
from bayesrobust.numerics.tape import strip_tape

_MIN_SHAPE = 1e-30  # keeps gammaln finite where the mean underflows


def _compute_log_gamma(x: Tensor) -> Tensor:
    """Compute `gammaln`; in single precision by Stirling's series at ``x + 3``, which is faster.

    The series' error is at most 4e-6.
    """
    if not (isinstance(x, np.ndarray) and x.dtype == np.float32):
        return gammaln(x)
    z = x + 3
    series = (z - 0.5) * np.log(z) - z + (1 / 12 - 1 / 360 / (z * z)) / z
    return series - np.log(x * (x + 1) * (x + 2)) + float(LOG_SQRT_TWO_PI)


def compute_beta_shapes(link: Link, eta: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ``kappa * mean`` and ``kappa * (1 - mean)``, where ``link`` gives the mean."""
    a, b = (kappa * np.exp(log(eta)) + _MIN_SHAPE for log in (link.log_mean, link.log_complement))
    return a, b


def build_pymc_beta_shapes(link: Link, eta: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """Build the PyTensor expressions for `compute_beta_shapes`."""
    a = kappa * link.mean(eta)
    return a + _MIN_SHAPE, kappa - a + _MIN_SHAPE


@dataclass(frozen=True, eq=False)
class Beta(Family):
    """``Beta(kappa * mean, kappa * (1 - mean))`` (Ferrari and Cribari-Neto 2004)."""

    name, supported_links, dispersion_name = "beta", ("logit", "probit", "cloglog"), "kappa"
    latex = r"\operatorname{Beta}(\text{kappa}\,\mu_i,\ \text{kappa}\,(1 - \mu_i))"
    support_description = (
        "proportions strictly between 0 and 1; for counts of successes, give trials= instead"
    )
    has_probability_mean, is_exponential_dispersion = True, False

    link: str = "logit"
    kappa: Tensor = 10.0

    def is_in_support(self, y: Array) -> Array:
        return (y > 0) & (y < 1)

    def _compute_shapes(self, eta: Tensor) -> tuple[Tensor, Tensor]:
        kappa = clip_dispersion(self.kappa).astype(strip_tape(eta).dtype, copy=False)
        return compute_beta_shapes(self.link_functions, eta, kappa)

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        a, b = self._compute_shapes(mean)
        constant = gammaln(clip_dispersion(self.kappa)).astype(strip_tape(mean).dtype, copy=False)
        log_beta = _compute_log_gamma(a) + _compute_log_gamma(b) - constant
        return (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - log_beta

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        a, b = self._compute_shapes(mean)
        return special.betainc(a, b, y) if side < 0 else special.betainc(b, a, 1 - y)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return np.asarray(rng.beta(*self._compute_shapes(mean)))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Beta.dist(*build_pymc_beta_shapes(self.link_functions, mean, self.kappa))

    def get_start_values(self, y: Array) -> Values:
        # By the delta method, the variance of logit(y) is 1 / (kappa * mean * (1 - mean)).
        centre, sd = float(median(y)), compute_robust_scale(special.logit(y))
        return {"kappa": 1 + 1 / (sd**2 * centre * (1 - centre))}

    @property
    def has_log_normal_tail(self) -> bool:
        return True

    def compute_relative_variance(self, eta: Array) -> Array:
        a, b = self._compute_shapes(eta)
        return b / a / (self.kappa + 1)

    def _compute_logit_moments(self, eta: Array) -> tuple[Array, Array]:
        """Compute the mean and variance of ``logit(y)``, the sufficient statistic."""
        a, b = self._compute_shapes(eta)
        return special.digamma(a) - special.digamma(b), special.zeta(2, a) + special.zeta(2, b)

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        link = self.link_functions
        eta = eta.clip(*link.eta_range)
        mean, variance = self._compute_logit_moments(eta)
        slope = self.kappa * link.mean(eta) * link.log_mean_derivative(eta)
        weight = (1 - outlier_probability) * slope
        return weight * (special.logit(y) - mean), weight * slope * variance

    def compute_pearson_residuals(self, y: Array, eta: Array) -> Array:
        """Standardize ``logit(y)``, which unlike ``y`` is unbounded on both sides."""
        mean, variance = self._compute_logit_moments(eta)
        return (special.logit(y) - mean) / np.sqrt(variance)

    def fit_outlier_family(self, y: Array) -> Family:
        return ProportionOutliers.from_responses(y / (1 - y), is_count=False)


@dataclass(frozen=True, eq=False)
class ProportionOutliers(LogLogisticOutliers):
    """The distribution of a proportion whose odds ``y / (1 - y)`` are log-logistic."""

    latex = r"\operatorname{logit}^{-1}\operatorname{Logistic}(\text{centre},\ \text{width})"

    def log_density(self, y: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        return super().log_density(y / (1 - y), mean, scale) - 2 * np.log1p(-y)

    def compute_quantile(self, probability: Tensor) -> Tensor:
        return 1 / (1 + 1 / super().compute_quantile(probability))

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return self.compute_quantile(rng.random(size))
