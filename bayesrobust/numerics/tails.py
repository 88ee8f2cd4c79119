"""Upper bounds on outlier probabilities, from a log-normal tail fitted to the inliers.

A row stays an outlier only where rows are far denser than that tail predicts. The ratio of the two
densities is a local false discovery rate, which isotonic regression estimates with no bandwidth
(Strimmer 2008).
"""

import numpy as np
from scipy.special import expit, stdtr

from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.densities import compute_normal_bound
from bayesrobust.numerics.scale import compute_mad, compute_weighted_median, median

MAX_FALSE_DISCOVERY_RATE = 0.1  # the local false discovery rate at which the bound is 0.5
# Stricter for a stratum: its noise model is known to be wrong, and one row can move its mean.
_STRATUM_FALSE_DISCOVERY_RATE = 0.01
_CUTOFF_STEEPNESS = 6.0  # minus the slope of the bound's logit in the log of that rate
# The grid of c times the geometric mean distance, from nearly Normal to nearly a power law.
_CURVATURES = np.geomspace(0.005, 50, 33)[:, None]
_LOG_SCALE_PRIOR_SD = 0.7  # keeps a few rows from suggesting a long tail by chance
MIN_SAMPLE_SIZE = 8  # the number of values needed to estimate a scale or a tail
_LOG_MAD_SD = 1.17  # the sd of the log of a Normal sample's MAD, times sqrt(sample size)
_INLIER_COVERAGE = 0.999  # the probability that a whole Normal stratum starts as inliers
_MIN_SIDE_ROWS = 2  # the inlier weight needed on one side of the median to fit its tail
_MAX_FITTED_ROWS = 5000  # a tail is fitted to at most this many rows
_MIN_FITTED_WEIGHT = 0.01  # rows with less inlier weight are left out of that fit
_MAX_ITERATIONS, _TOLERANCE = 8, 0.25  # the tolerance is on the total change of the inlier weights


def compute_tail_bounds(
    residuals: Array, probability: Array, weights: Array, max_rate: float = MAX_FALSE_DISCOVERY_RATE
) -> Array:
    """Compute an upper bound on each row's outlier ``probability``.

    The tails are fitted with the inlier ``weights``, then refitted with the rows that they explain
    added, until the weights converge. The bound is 0.5 at a false discovery rate of ``max_rate``.
    """
    order = np.argsort(residuals)
    residuals, probability, weights = residuals[order], probability[order], weights[order]
    for _ in range(_MAX_ITERATIONS):
        centre = compute_weighted_median(residuals[None], weights[None])[0]
        bounds = np.ones(len(order))
        skew = _estimate_log_scale(residuals, weights)
        for side in (-1, 1):
            rows = np.flatnonzero(side * (residuals - centre) > 0)[::-side]  # outermost first
            if weights[rows].sum() >= _MIN_SIDE_ROWS:
                distances = np.abs(residuals[rows] - centre)
                counts = _predict_counts_beyond(distances, weights[rows], side * skew)
                bounds[rows] = compute_discovery_bounds(counts, max_rate)
        previous, weights = weights, 1 - np.minimum(probability, bounds)
        if np.abs(weights - previous).sum() < _TOLERANCE:
            break
    return bounds[np.argsort(order)]


def compute_stratum_bounds(residuals: Array, probability: Array) -> Array:
    """Run `compute_tail_bounds` on one stratum, with initial inliers chosen by its own MAD."""
    limit = compute_normal_bound(_INLIER_COVERAGE, len(residuals)) * compute_mad(residuals)
    is_inlier = np.abs(residuals - median(residuals)) <= limit
    return compute_tail_bounds(
        residuals, probability, 1.0 * is_inlier, _STRATUM_FALSE_DISCOVERY_RATE
    )


def has_larger_scale(inside: Array, outside: Array) -> bool:
    """Test whether the log MAD of ``inside`` exceeds that of ``outside`` by a standard error."""
    error = _LOG_MAD_SD * np.sqrt(1 / len(inside) + 1 / len(outside))
    return bool(compute_mad(inside) > np.exp(error) * compute_mad(outside))


def _estimate_log_scale(residuals: Array, weights: Array) -> float:
    """Estimate sigma of the log-normal with the inliers' skewness, with the skewness's sign."""
    is_inlier = weights > 0.5
    if not is_inlier.any() or not (sd := np.std(inliers := residuals[is_inlier])) > 0:
        return 0.0
    skewness = np.mean(((inliers - inliers.mean()) / sd) ** 3)
    variance = np.log(2 * np.cosh(np.arccosh(1 + skewness**2 / 2) / 3) - 1)
    return float(np.sign(skewness) * np.sqrt(variance))


def _predict_counts_beyond(distances: Array, weights: Array, min_scale: float) -> Array:
    """Predict the expected number of inliers beyond each distance.

    ``log(1 + c * distance)`` is half-Normal: one side of a shifted log-normal, or of Tukey's g
    distribution. Its scale and ``c`` are at their posterior mode, given that the scale is at least
    ``min_scale``. Student's t replaces the Normal, since both are estimated.
    """
    rows = thin_evenly(np.flatnonzero(weights > _MIN_FITTED_WEIGHT), _MAX_FITTED_ROWS)
    normalized_weights = weights[rows] / weights[rows].sum()
    curvatures = _CURVATURES / np.exp(np.log(distances[rows]) @ normalized_weights)
    logs = np.log1p(curvatures * distances[rows])
    scales = np.sqrt(np.square(logs) @ normalized_weights)
    log_likelihoods = weights.sum() * (
        np.log(curvatures[:, 0] / scales) - logs @ normalized_weights
    )
    log_posteriors = log_likelihoods - 0.5 * np.square(scales / _LOG_SCALE_PRIOR_SD)
    best = np.argmax(np.where(scales >= min(min_scale, scales[-1]), log_posteriors, -np.inf))
    scores = np.log1p(curvatures[best] * distances) / scales[best]
    return 2 * weights.sum() * stdtr(weights.sum(), -scores)


def compute_discovery_bounds(expected_counts: Array, max_rate: float) -> Array:
    """Convert ``expected_counts``, which rise by about 1 per inlier, to probability bounds."""
    from scipy.optimize import isotonic_regression

    rates = isotonic_regression(np.diff(expected_counts, prepend=0.0)).x
    return expit(-_CUTOFF_STEEPNESS * np.log(np.maximum(rates, 1e-300) / max_rate))
