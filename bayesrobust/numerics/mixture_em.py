"""EM for a mixture of Normal inliers and uniform outliers."""

import numpy as np

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import SQRT_TWO_PI

_MAX_Z = 35.0  # standardised residuals are clipped here, so that the density does not underflow
_MIN_FRACTION = 1e-6  # the smallest weight of either component


class NormalUniformEm:
    """A weight function for `run_irls`: the M-step for scale and inlier fraction, then the E-step.

    The density is ``inlier_fraction * Normal(r; 0, scale) + (1 - inlier_fraction) / width``.

    Parameters
    ----------
    scale, inlier_fraction : arrays of shape (fits,)
        Starting values. The attributes of the same names hold the current values.
    width : float
        The range of the uniform component.
    scale_floor : float
        The lower bound on ``scale``.
    min_width_ratio : float
        The uniform is widened to at least this many times ``scale``.
    ddof : int
        Subtracted from the inlier count in the variance estimate; 0 gives maximum likelihood.
    row_mask : array of shape (fits, n), optional
        0 for rows that a fit ignores, otherwise 1.
    """

    def __init__(
        self,
        scale: Array,
        inlier_fraction: Array,
        width: float,
        scale_floor: float,
        *,
        min_width_ratio: float = 0.0,
        ddof: int = 0,
        row_mask: Array | None = None,
    ) -> None:
        self.scale, self.inlier_fraction = np.maximum(scale, scale_floor), inlier_fraction
        self._width, self._scale_floor, self._min_width_ratio = width, scale_floor, min_width_ratio
        self._ddof, self._row_mask = ddof, row_mask
        self._responsibility: Array | None = None

    def __call__(self, residuals: Array) -> tuple[Array, Array]:
        if self._responsibility is not None:
            self.run_m_step(residuals, self._responsibility)
        inlier, outlier = self.compute_densities(residuals)
        self._responsibility = inlier / (inlier + outlier)
        if self._row_mask is not None:
            self._responsibility *= self._row_mask
        return self._responsibility, self.scale

    def compute_densities(self, residuals: Array) -> tuple[Array, Array]:
        """Compute the inlier and outlier densities, each times its mixture weight."""
        z = np.minimum(np.abs(residuals) / self.scale[:, None], _MAX_Z)
        inlier = np.exp(-0.5 * z * z) * (self.inlier_fraction / (SQRT_TWO_PI * self.scale))[:, None]
        width = np.maximum(self._width, self._min_width_ratio * self.scale)
        return inlier, ((1 - self.inlier_fraction) / width)[:, None]

    def run_m_step(self, residuals: Array, responsibility: Array) -> None:
        """Update ``scale`` and ``inlier_fraction``."""
        inlier_count = responsibility.sum(axis=1)
        z = np.minimum(np.abs(residuals) / self.scale[:, None], _MAX_Z)
        variance_ratio = np.vecdot(responsibility * z, z) / np.maximum(
            inlier_count - self._ddof, 0.5
        )
        self.scale = np.maximum(self.scale * np.sqrt(variance_ratio), self._scale_floor)
        row_count = residuals.shape[1] if self._row_mask is None else self._row_mask.sum(axis=1)
        self.inlier_fraction = np.clip(
            inlier_count / np.maximum(row_count, 1), _MIN_FRACTION, 1 - _MIN_FRACTION
        )
