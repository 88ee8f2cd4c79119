"""Robust scale estimates, and lower bounds on the residual scale."""

import numpy as np
from scipy.special import ndtri

from bayesrobust.numerics.arrays import Array

MAD_TO_SD = 1.482602218505602  # 1 / ndtri(0.75)
# A starting fit is adequate if over this fraction of its residuals are within this many scales.
_MIN_START_COVERAGE, _START_BAND_WIDTH = 0.25, 2
_STANDARDIZE_SAMPLE_ROWS = 2000  # the maximum number of rows used for a column's median and scale
_MAX_ABS_Z = 1e6  # standardised columns are clipped here
# The rounding floor, as multiples of the response's robust scale and of its median magnitude.
_ROUNDING_PER_SCALE, _ROUNDING_PER_MAGNITUDE = 1e-9, 2e-15
# A resolution floor needs at most this many distinct values per row, and this many rows that differ
# from the most frequent value.
_MAX_DISTINCT_FRACTION, _MIN_UNTIED_ROWS = 0.75, 3
# Values lie on a grid if this fraction of their gaps are this close to a multiple of its step.
_MIN_GRID_FRACTION, _GRID_TOLERANCE = 0.8, 0.01
_MIN_SCATTER_RATIO = 0.3  # the floor on the intrinsic scatter, over the median error bar
_MIN_CORRELATION_SIZE = 3  # shorter series get a correlation of zero


def median(values: Array) -> Array:
    """Compute the median along the last axis by sorting, which is faster here than `np.median`."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return 0.5 * ordered[..., (count - 1) // 2] + 0.5 * ordered[..., count // 2]


def compute_weighted_median(values: Array, weights: Array) -> Array:
    """Find each row's smallest value at which the cumulative weight reaches half of the total."""
    rows, order = np.arange(len(values)), values.argsort(axis=1)
    cumulative_weights = weights[rows[:, None], order].cumsum(axis=1)
    median_ranks = (2 * cumulative_weights >= cumulative_weights[:, -1:]).argmax(axis=1)
    return values[rows, order[rows, median_ranks]]


def compute_mad_about_zero(residuals: Array) -> Array:
    """Compute the median absolute value along the last axis, scaled to a Normal sd."""
    return MAD_TO_SD * median(np.abs(residuals))


def compute_mad(values: Array) -> Array:
    """Compute the median absolute deviation (MAD) along the last axis, scaled to a Normal sd."""
    return compute_mad_about_zero(values - median(values)[..., None])


def compute_robust_scale(values: Array) -> float:
    """Compute the scaled MAD, or a positive fallback if over half of ``values`` are tied."""
    deviations = np.abs(values - median(values))
    if (median_deviation := median(deviations)) > 0:
        return float(MAD_TO_SD * median_deviation)
    untied = np.sort(deviations[deviations > 0])
    # One or two untied values may be gross errors, so they do not set the scale.
    if len(untied) > 2:
        return float(untied[(len(untied) - 1) // 2])
    return float(abs(median(values))) or 1.0


def compute_normal_scores(values: Array) -> Array:
    """Compute the Normal quantile of each value's rank; ties get their mean rank."""
    ordered = np.sort(values)
    ranks = ordered.searchsorted(values) + ordered.searchsorted(values, "right")
    return ndtri(ranks / (2 * len(values)))


def estimate_start_scale(residuals: Array, reference_scale: float) -> float:
    """Estimate the scale of a user-supplied start, which may fit fewer than half of the rows.

    This is the MAD about zero, capped at ``reference_scale`` if enough ``residuals`` are small.
    """
    is_adequate = (
        np.mean(np.abs(residuals) < _START_BAND_WIDTH * reference_scale) > _MIN_START_COVERAGE
    )
    return min(float(compute_mad_about_zero(residuals)), reference_scale if is_adequate else np.inf)


def standardize_columns(columns: Array) -> Array:
    """Subtract each column's median, and divide by its `compute_robust_scale`."""
    sample = columns[:: 1 + len(columns) // _STANDARDIZE_SAMPLE_ROWS].T
    with np.errstate(over="ignore"):
        return np.clip(
            (columns - median(sample)) / list(map(compute_robust_scale, sample)),
            -_MAX_ABS_Z,
            _MAX_ABS_Z,
        )


def find_largest_tie(y: Array) -> tuple[float, int]:
    """Return the most frequent value of ``y`` and its count."""
    values, counts = np.unique(y, return_counts=True)
    return float(values[counts.argmax()]), int(counts.max())


def compute_rounding_floor(y: Array) -> float:
    """Compute the scale below which residuals are floating-point error, and a fit is exact."""
    scale, magnitude = compute_robust_scale(y), float(median(np.abs(y)))
    return _ROUNDING_PER_SCALE * scale + _ROUNDING_PER_MAGNITUDE * magnitude


def compute_resolution_floor(y: Array) -> float:
    """Compute half the recording step of a coarsely rounded ``y``, or 0 if ties are rare.

    Without this floor, a constant fit through tied values would have an infinite likelihood.
    """
    values, counts = np.unique(y, return_counts=True)
    if len(values) > _MAX_DISTINCT_FRACTION * len(y) or len(y) - counts.max() < _MIN_UNTIED_ROWS:
        return 0.0
    gaps = np.diff(values)
    step = max(np.sort(gaps)[len(gaps) // 10], 1e-100 * gaps.max())  # the first decile
    is_on_grid = np.abs(gaps / step - np.round(gaps / step)) < _GRID_TOLERANCE
    if is_on_grid.mean() >= _MIN_GRID_FRACTION and median(gaps) <= 2 * step:
        return float(step / 2)
    return float(median(gaps) / 2) if counts.max() > len(y) / 2 else 0.0


def compute_scale_floor(y: Array) -> float:
    """Compute the smallest residual scale that ``y`` can resolve."""
    return max(compute_rounding_floor(y), compute_resolution_floor(y))


def compute_relative_scales(
    yerr: Array, residuals: Array, scatter: bool, scale_floor: float
) -> Array:
    """Approximate each row's sd, relative to the median, from ``yerr`` and any ``scatter``."""
    median_yerr = float(median(yerr))
    scatter_variance = 0.0
    if scatter:
        scatter_variance = max(
            compute_robust_scale(residuals) ** 2 - median_yerr**2,
            (_MIN_SCATTER_RATIO * median_yerr) ** 2,
            scale_floor**2,
        )
    scales = np.sqrt(yerr**2 + scatter_variance)
    return scales / median(scales)


def compute_robust_correlation(a: Array, b: Array) -> float:
    """Estimate the correlation of two centred series of equal scale.

    This is the Gnanadesikan-Kettenring estimator, from the MADs of ``a + b`` and ``a - b``.
    """
    if len(a) < _MIN_CORRELATION_SIZE:
        return 0.0
    sum_variance, difference_variance = (
        float(median(np.abs(a + sign * b))) ** 2 for sign in (1, -1)
    )
    return (sum_variance - difference_variance) / (sum_variance + difference_variance + 1e-300)
