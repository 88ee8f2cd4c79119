"""The Bernoulli family for binary responses, in which an outlier is a mislabelled row."""

from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.model.noise.family import Family
from bayesrobust.numerics.arrays import Array, Tensor

_MAX_MISLABELLED_COUNT = 0.05  # upper bound on the expected number of wrong labels in a data set
_SYMMETRIC_LINKS = ("logit", "probit")  # 1 - mean(eta) = mean(-eta)


@dataclass(frozen=True, eq=False)
class Bernoulli(Family):
    """The Bernoulli family. If ``mislabelled`` is true, the distribution of ``1 - y``."""

    name, supported_links = "bernoulli", ("logit", "probit", "cloglog")
    support_description = (
        "0 and 1, true and false, or two labels; for counts of successes, give trials="
    )
    is_discrete = is_categorical = has_probability_mean = True

    link: str = "logit"
    mislabelled: bool = False

    @property
    def latex(self) -> str:  # type: ignore[override]
        return rf"\operatorname{{Bernoulli}}({'1 - ' if self.mislabelled else ''}\mu_i)"

    def is_in_support(self, y: Array) -> Array:
        return (y == 0) | (y == 1)

    def log_density(self, y: Array, mean: Tensor, scale: Tensor) -> Tensor:
        y = 1 - y if self.mislabelled else y
        link = self.link_functions
        if self.link in _SYMMETRIC_LINKS:
            return link.log_mean((2 * y - 1) * mean)
        return y * link.log_mean(mean) + (1 - y) * link.log_complement(mean)

    def density(self, y: Array, mean: Array, scale: Array) -> Array:
        if self.link not in _SYMMETRIC_LINKS:
            return super().density(y, mean, scale)
        return self.link_functions.mean((1 - 2 * y if self.mislabelled else 2 * y - 1) * mean)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return 1.0 * ((rng.random(size) < self.compute_mean(mean)) != self.mislabelled)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        if self.link == "logit":
            return pm.Bernoulli.dist(logit_p=-mean if self.mislabelled else mean)
        p = self.compute_mean(mean)
        return pm.Bernoulli.dist(1 - p if self.mislabelled else p)

    def compute_relative_variance(self, eta: Array) -> Array:
        return np.exp(self.link_functions.log_complement(eta) - self.link_functions.log_mean(eta))

    def compute_saturated_eta(self, y: Array, shrinkage: float) -> Array:
        return self.link_functions.predictor((y + shrinkage) / (1 + 2 * shrinkage))

    def compute_tail_probability(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        p = self.compute_mean(mean)
        p = 1 - p if self.mislabelled else p
        return (side * (0 - y) >= 0) * (1 - p) + (side * (1 - y) >= 0) * p

    def compute_partial_mean(self, y: Array, eta: Array) -> Array:
        return 1.0 * (y >= 1)

    def build_outlier_family(self) -> Family:
        return replace(self, mislabelled=True)

    def get_max_outlier_fractions(self, row_count: int) -> dict[float, float]:
        """Return one bound, so low that only rows implausible under the plain fit can be outliers.

        Randomly flipped labels are not identified: they resemble a weaker effect, and their
        likelihood has a plateau at infinite slopes. To model them, set a prior on "outlier_share".
        """
        return {_MAX_MISLABELLED_COUNT / row_count: 0.0}

    def compute_score_and_information(
        self, y: Array, eta: Array, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        return super().compute_score_and_information(y + outlier_probability * (1 - 2 * y), eta)
