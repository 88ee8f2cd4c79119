"""The initial robust fit, from which likelihoods scale their priors and choose starting values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesrobust.numerics.arrays import Array

OUTLIER_Z_THRESHOLD = 3.0  # the absolute z-score above which an initial fit flags a row
# The inlier pseudocount is min(BASE + SLOPE * coefficients / rows, MAX).
_PSEUDOCOUNT_BASE = 1.5
_PSEUDOCOUNT_SLOPE = 40
_MAX_PSEUDOCOUNT = 9.0


@dataclass(frozen=True)
class InitialFit:
    """The coefficients, residuals and scale of an initial robust fit.

    Attributes
    ----------
    coefficients : array of shape (p,)
    residuals : array of shape (n,)
    scale : float
        The standard deviation of a typical inlier.
    relative_scales : array of shape (n,)
        Each row's standard deviation divided by ``scale``.
    """

    coefficients: Array
    residuals: Array
    scale: float
    relative_scales: Array

    def select_rows(self, rows: Array) -> InitialFit:
        return InitialFit(
            self.coefficients, self.residuals[rows], self.scale, self.relative_scales[rows]
        )

    @cached_property
    def z_scores(self) -> Array:
        return self.residuals / (self.scale * self.relative_scales)

    @property
    def off_line(self) -> Array:
        """A mask of the outliers: rows whose absolute z-score exceeds ``OUTLIER_Z_THRESHOLD``."""
        return np.abs(self.z_scores) > OUTLIER_Z_THRESHOLD

    @property
    def rms(self) -> float:
        """The root mean square of the weighted residuals: the scale if no row is an outlier."""
        return float(np.sqrt(np.mean((self.residuals / self.relative_scales) ** 2)))


def compute_inlier_pseudocount(n: int, p: int) -> float:
    """Compute ``b`` of the Beta(1, b) prior on the outlier fraction, for n rows and p coefficients.

    With few rows per coefficient, some minority of the rows fits well by chance, so ``b`` grows
    with ``p / n`` to require more evidence for such a fit.
    """
    return round(min(_PSEUDOCOUNT_BASE + _PSEUDOCOUNT_SLOPE * p / n, _MAX_PSEUDOCOUNT), 1)
