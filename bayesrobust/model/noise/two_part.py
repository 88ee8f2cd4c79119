"""The base class of families with a separate probability of a zero, and their outliers."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit, logit

from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.log_logistic import LogLogisticOutliers
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.scale import median

ZERO_LOGIT = "zero_logit"  # the field, and the predictor, that ``zero=`` models
_BASE_ATTRIBUTES = (
    "dispersion_name",
    "log_dispersion_prior_sd",
    "is_discrete",
    "overdispersion_name",
)
_SMALLEST_POSITIVE = 1e-300  # where the base family's survival is 1, and log(y) is finite
_LOG_NEGLIGIBLE_MASS = -45.0  # replaces log(0), which would make the gradient undefined


@dataclass(frozen=True, eq=False)
class TwoPartFamily(Family):
    """A point mass at zero with probability ``expit(zero_logit)``, and a `base` family.

    A positive response has the density of `base` times a weight that does not depend on it. A
    subclass sets ``base_type``, and repeats that family's dispersion field.
    """

    supported_links, predictor_names = ("log",), (ZERO_LOGIT,)
    is_exponential_dispersion = is_mean_inverse_link = False
    base_type: ClassVar[type[Family]]
    default_zero_formula: ClassVar[str | None]  # None selects the terms of the mean

    link: str = "log"
    zero_logit: Tensor = 0.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if base_type := vars(cls).get("base_type"):
            for name in _BASE_ATTRIBUTES:
                setattr(cls, name, getattr(base_type, name))
            cls.support_description = (
                base_type.support_description if cls.is_discrete else "numbers from 0"
            )

    @property
    def base(self) -> Any:
        """The family that the coefficients describe."""
        return self.base_type().with_values(vars(self))

    @abstractmethod
    def compute_base_weight(self, eta: Array) -> Array:
        """Compute the ratio of a positive response's density to its density under `base`."""

    def is_in_support(self, y: Array) -> Array:
        return (y == 0) | self.base.is_in_support(y)

    def is_point_mass(self, y: Array) -> Array:
        return y == 0

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        threshold = y + (side < 0) if self.is_discrete else np.maximum(y, _SMALLEST_POSITIVE)
        survival = self.base.compute_tail_probability(threshold, mean, scale, 1)
        survival = self.compute_base_weight(mean) * survival
        return 1 - survival if side < 0 else np.where(y > 0, survival, 1.0)

    def compute_dispersion_unit(self, y: Array) -> float | None:
        return self.base.compute_dispersion_unit(y)

    def get_start_values(self, y: Array) -> Values:
        zero_fraction = (np.sum(y == 0) + 0.5) / (len(y) + 1)
        return self.base.get_start_values(y[y > 0]) | {ZERO_LOGIT: float(logit(zero_fraction))}

    def with_scale(self, scale: Tensor) -> Self:
        return self.with_values(vars(self.base.with_scale(scale)))

    @property
    def ratio_name(self) -> str:
        return self.base.ratio_name

    def compute_mean(self, eta: Array) -> Array:
        return self.compute_base_weight(eta) * self.base.compute_mean(eta)

    def compute_relative_variance(self, eta: Array) -> Array:
        """Compute that of `base`, since the zeros are no evidence of overdispersion."""
        return self.base.compute_relative_variance(eta)

    def compute_pearson_residuals(self, y: Array, eta: Array) -> Array:
        return self.base.compute_pearson_residuals(y, eta)

    def compute_saturated_eta(self, y: Array, shrinkage: float) -> Array:
        """Compute that of `base`, with a typical positive response in place of each zero."""
        return self.base.compute_saturated_eta(np.where(y > 0, y, median(y[y > 0])), shrinkage)

    def compute_zero_score_and_information(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Compute each row's score and Fisher information for ``zero_logit``."""
        zero_probability = self.compute_tail_probability(np.zeros_like(y), eta, np.ones(1), -1)
        zero_probability = np.maximum(zero_probability, point_mass := expit(self.zero_logit))
        ratio = point_mass / zero_probability
        return ratio * ((y == 0) - zero_probability), ratio * point_mass * (1 - zero_probability)

    def fit_outlier_family(self, y: Array) -> Family:
        return PositiveOutliers.from_responses(y, self.is_discrete)


@dataclass(frozen=True, eq=False)
class PositiveOutliers(LogLogisticOutliers):
    """The log-logistic outlier distribution, given that the response is not zero."""

    count_centre_shift = 0  # with no false zeros, this must also cover counts that are too small

    @property
    def latex(self) -> str:  # type: ignore[override]
        return rf"[{super().latex}]_{{>0}}"

    def log_density(self, y: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        is_zero = (y <= 0) * 1.0
        log_density = super().log_density(y + is_zero, mean, scale) - np.log1p(-self.mass_at_zero)
        return (1 - is_zero) * log_density + is_zero * _LOG_NEGLIGIBLE_MASS

    def compute_quantile(self, probability: Tensor) -> Tensor:
        return super().compute_quantile(self.mass_at_zero + (1 - self.mass_at_zero) * probability)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return self.compute_quantile(rng.random(size))
