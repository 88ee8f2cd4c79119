"""The outlier distribution for counts and positive responses."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from bayesrobust.model.noise.family import Family
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.scale import compute_mad, median

_FALSE_ZERO_PROBABILITY = 1 / 3  # the probability that an outlying count is a false zero
_MIN_WIDTH = 1.5  # at this width, 95% of outliers lie within a factor of 250 of exp(centre)
MAX_COUNT = 1e18  # bounds simulated counts and rates to what NumPy's Poisson generator accepts


@dataclass(frozen=True, eq=False)
class LogLogisticOutliers(Family):
    """A distribution with ``log(y) ~ Logistic(centre, width)``, independent of the row's mean.

    A positive ``zero_probability`` makes it a distribution of counts: ``y`` is zero with that
    probability, and is otherwise the log-logistic variate rounded down.
    """

    # Added to centre for counts. False zeros stand for those that are too small.
    count_centre_shift: ClassVar[float] = 2

    centre: float
    width: float
    zero_probability: float

    @property
    def latex(self) -> str:  # type: ignore[override]
        variate = r"\exp\operatorname{Logistic}(\text{centre},\ \text{width})"
        if not self.zero_probability:
            return variate
        weight = r"\text{zero\_probability}"
        return rf"{weight}\,\delta_0 + (1 - {weight})\,\lfloor {variate} \rfloor"

    @classmethod
    def from_responses(cls, y: Array, is_count: bool) -> Self:
        """Set ``centre`` and ``width`` from the median and MAD of ``log(y[y > 0])``."""
        log_y = np.log(y[y > 0]) if y.any() else np.zeros(1)
        centre, width = float(median(log_y)), max(float(compute_mad(log_y)), _MIN_WIDTH)
        if is_count:
            return cls(centre + cls.count_centre_shift, width, _FALSE_ZERO_PROBABILITY)
        return cls(centre, width, 0.0)

    @property
    def mass_at_zero(self) -> float:
        if not (false_zeros := self.zero_probability):
            return 0.0
        return false_zeros + (1 - false_zeros) / (1 + np.exp(self.centre / self.width))

    def log_density(self, y: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        positive_y = y + (y < 1) * 1.0 if self.zero_probability else y
        z = (np.log(positive_y) - self.centre) / self.width
        log_survival = -np.log1p(np.exp(z))
        if not self.zero_probability:
            return z + 2 * log_survival - np.log(self.width * y)
        # The mass of a count is CDF(y + 1) - CDF(y), written here without cancellation.
        z_increment = np.log1p(1 / positive_y) / self.width
        log_mass = (
            z + log_survival - np.log1p(np.exp(z + z_increment)) + np.log(np.expm1(z_increment))
        )
        log_positive_mass = log_mass + np.log1p(-self.zero_probability)
        return (y >= 1) * log_positive_mass + (y < 1) * np.log(self.mass_at_zero)

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        threshold = y + 1 if self.zero_probability and side < 0 else y  # a count is rounded down
        z = (np.log(threshold + 1e-300) - self.centre) / self.width
        includes_zero = (y <= 0) | (side < 0)
        tail = expit(-side * z)
        return (1 - self.zero_probability) * tail + self.zero_probability * includes_zero

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        variates = np.exp(rng.logistic(self.centre, self.width, size))
        if not self.zero_probability:
            return variates
        is_false_zero = rng.random(size) <= self.zero_probability
        return np.floor(np.minimum(variates, MAX_COUNT)) * ~is_false_zero

    def compute_quantile(self, probability: Tensor) -> Tensor:
        """Invert the CDF, for NumPy arrays or PyTensor variables."""
        odds = (probability - self.zero_probability).clip(0, 1) / (1 - probability)
        variates = np.exp(self.centre) * odds**self.width
        return variates.clip(0, MAX_COUNT) // 1 if self.zero_probability else variates

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        dtype = "int64" if self.zero_probability else "float64"
        return pm.CustomDist.dist(
            dist=lambda size: self.compute_quantile(pm.Uniform.dist(size=size)).astype(dtype),
            logp=lambda y: self.log_density(y.astype("float64"), mean, scale),
            support_point=lambda variable, size: variable.ones_like(),
            class_name=type(self).__name__,
        )
