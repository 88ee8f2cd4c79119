"""Log prior penalties on candidate models that reject a large fraction of the rows.

Under misspecification, the gain in log likelihood from rejecting poorly fitted rows grows with the
row count, so the penalties do too. The penalty per rejected row grows with the rejected fraction,
and with signs of misspecification: residuals that overlap the inliers or depend on the predictors.
"""

from functools import cached_property

import numpy as np
from scipy.special import log_ndtr

from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.irls import compute_wls_step

OVERLAP_Z = 3.5  # a rejected row within this many sds fully overlaps the inliers
SEPARATED_Z = 7.0  # beyond this many sds it does not overlap them
HIGH_OUTLIER_FRACTION = 0.2  # the rejected fraction at which `_compute_fraction_weight` is 0.5

# Log penalties per row, tuned on half of the real benchmark tables and on simulated contamination.
ADJACENT_CLUSTER_RATE, DETACHED_CLUSTER_RATE = 4.0, 3.3
BACKGROUND_RATE, FREE_FORM_RATE = 20.0, 0.3

_ADJACENT_BASELINE, _DETACHED_BASELINE = 0.25, 0.03  # rate multipliers for a separated cluster
_SMALL_CLUSTER_ROWS = 9  # clustered rows at which a detached cluster's penalty is halved
_MIN_CURVATURE_T = 3.0  # the t statistic at which the curvature penalty starts
_FREE_FORM_EXPONENT = 3  # of the fraction weight in the free-form penalty
# Uniform outliers have a mean overlap of about 0.25, which this power makes negligible.
_OVERLAP_EXPONENT = 7
_BAGGING_ROWS = 100  # the bagging correction fades below this, where posterior odds are moderate
_NEIGHBOR_SAMPLE_ROWS = 600


def compute_overlap_weight(z: Array) -> Array:
    """Interpolate linearly from 1 at ``|z| <= OVERLAP_Z`` to 0 at ``|z| >= SEPARATED_Z``."""
    return np.clip((SEPARATED_Z - np.abs(z)) / (SEPARATED_Z - OVERLAP_Z), 0.0, 1.0)


def compute_cluster_penalty(counts: Array, separations: Array, is_adjacent: Array, n: int) -> float:
    """Penalize clusters of ``counts`` rows that lie ``separations`` cluster sds from the mean.

    A cluster that ``is_adjacent`` to the other rows in predictor space has a higher rate, since it
    may be the end of a nonlinear trend.
    """
    overlap = np.square(np.maximum(SEPARATED_Z - separations, 0.0) / (SEPARATED_Z - OVERLAP_Z))
    rates = np.where(
        is_adjacent,
        ADJACENT_CLUSTER_RATE * (overlap + _ADJACENT_BASELINE),
        DETACHED_CLUSTER_RATE * (overlap + _DETACHED_BASELINE),
    )
    # A few detached rows are discounted, even if they are a large fraction of a small table.
    total = counts.sum()
    discounts = np.where(is_adjacent, 1.0, total**2 / (total**2 + _SMALL_CLUSTER_ROWS**2))
    return _compute_fraction_weight(total / n) * float((counts * discounts) @ rates)


def compute_curvature_penalty(
    Q: Array, projection: Array, residuals: Array, inlier_weights: Array, outlier_weights: Array
) -> float:
    """Penalize rejected rows that continue a curvature which the inliers already show.

    The inliers' residuals are regressed on ``Q`` and ``projection**2``, where ``projection`` is
    each row's coordinate toward the rejected rows. If the quadratic term is significant, the
    penalty is ``n`` times the fraction of the rejected rows' residuals that it predicts.
    """
    has_weight = inlier_weights + outlier_weights > 1e-6
    targets = np.array([np.square(projection), np.where(has_weight, residuals, 0.0)])
    steps = compute_wls_step(Q, targets, np.array([inlier_weights, inlier_weights]))
    quadratic, residuals = targets - steps @ Q.T
    sum_of_squares = inlier_weights @ np.square(quadratic) + 1e-300
    scores = inlier_weights * quadratic * residuals
    curvature = scores.sum() / sum_of_squares
    leverage = inlier_weights * np.square(quadratic) / sum_of_squares
    adjusted_scores = (scores - leverage * scores.sum()) / (1 + 1e-9 - leverage) ** 2
    t_statistic = abs(scores.sum()) / (np.linalg.norm(adjusted_scores) + 1e-300)
    explained_fraction = (
        curvature
        * (outlier_weights @ (quadratic * residuals))
        / (outlier_weights @ np.square(residuals) + 1e-300)
    )
    significance = np.clip(t_statistic - _MIN_CURVATURE_T, 0, 1)
    return len(Q) * float(np.clip(explained_fraction, 0, 1) * significance)


def compute_free_form_penalty(rejected_count: float, n: int) -> float:
    """Penalize a candidate whose inlier or outlier density takes its shape from the data.

    With a large rejected fraction as well, it could fit almost any table.
    """
    return FREE_FORM_RATE * n * _compute_fraction_weight(rejected_count / n) ** _FREE_FORM_EXPONENT


def _compute_fraction_weight(rejected_fraction: float) -> float:
    return rejected_fraction**2 / (rejected_fraction**2 + HIGH_OUTLIER_FRACTION**2)


class NearestNeighbors:
    """Nearest neighbours in predictor space, within a subsample of the rows."""

    def __init__(self, scaled_predictors: Array) -> None:
        self._scaled_predictors = scaled_predictors
        self._rows = thin_evenly(np.arange(len(scaled_predictors)), _NEIGHBOR_SAMPLE_ROWS)

    @cached_property
    def _nearest_indices(self) -> Array:
        x = np.arcsinh(self._scaled_predictors[self._rows])
        squared_distances = np.vecdot(x, x) - 2 * x @ x.T  # up to a constant for each row
        np.fill_diagonal(squared_distances, np.inf)
        # Break ties by the next row in cyclic order, rather than always by the first row.
        cyclic_offsets = (np.arange(len(x)) - np.arange(len(x))[:, None]) % len(x)
        return (squared_distances + 1e-12 * cyclic_offsets).argmin(axis=1)

    def compute_agreement(self, residuals: Array, weights: Array) -> float:
        """Compute the weighted rate at which a neighbour's residual is within 50% of a row's.

        As in Cohen's kappa, chance gives 0 and the maximum is 1. Two standard errors are deducted.
        """
        r, weights = residuals[self._rows], weights[self._rows]
        if self._scaled_predictors.shape[1] == 0 or weights.sum() < 1:
            return 0.0
        ordered, tolerance = np.sort(r), np.abs(r) / 2
        match_counts = ordered.searchsorted(r + tolerance) - ordered.searchsorted(r - tolerance) - 1
        expected = np.average(np.maximum(match_counts, 0), weights=weights) / len(r)
        observed = np.average(np.abs(r[self._nearest_indices] - r) < tolerance, weights=weights)
        standard_error = np.sqrt(expected * (1 - expected) / weights.sum())
        return max(float(observed - expected - 2 * standard_error) / (1 - expected), 0.0)


def compute_background_penalty(
    background_probability: Array, z: Array, residuals: Array, neighbors: NearestNeighbors
) -> float:
    """Penalize background outliers that overlap the inliers or agree with their neighbours."""
    count = float(background_probability.sum())
    if count < 1:
        return 0.0
    overlap = float(background_probability @ compute_overlap_weight(z) / count)
    agreement = neighbors.compute_agreement(residuals, background_probability)
    return BACKGROUND_RATE * (overlap**_OVERLAP_EXPONENT + agreement**2) * count**2 / len(z)


def compute_bagging_correction(scores: Array, log_densities: Array) -> Array:
    """Compute the increments that raise ``scores`` to the log odds of winning on a new sample.

    Under misspecification, the best candidate's lead varies between samples by far more than its
    posterior odds imply (Huggins and Miller 2023). ``log_densities`` has shape (candidates, n).
    """
    best = int(scores.argmax())
    row_differences = log_densities - log_densities[best]
    log_odds, n = scores - scores[best], row_differences.shape[1]
    variance = row_differences.var(axis=1) * n * n**2 / (n**2 + _BAGGING_ROWS**2)
    z = log_odds / np.sqrt(variance + 8 / np.pi)  # 8 / pi matches the probit to the logistic
    return np.nan_to_num(np.maximum(log_ndtr(z) - log_ndtr(-z) - log_odds, 0.0))
