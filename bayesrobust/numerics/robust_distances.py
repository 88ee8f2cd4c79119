"""Robust Mahalanobis distances of the predictors, and clusters of high-leverage rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtr, chdtri

from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.projection_pursuit import (
    MIN_CLUSTER_SEPARATION,
    find_best_splits,
    maximize_skewness,
)
from bayesrobust.numerics.scale import compute_mad, median

# The leverage score rises from 0 to 1 between these tail probabilities (2 and 2.5 Normal sds).
_INNER_TAIL_PROBABILITY, _OUTER_TAIL_PROBABILITY = 0.0455, 0.0124
_LEVERAGE_WEIGHT_POWER = 8.0  # weights decay as this power of the relative distance
_MIN_ROW_COUNT = 6  # with fewer rows, every distance is zero
# The bulk is estimated from up to max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * k) rows.
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN = 1000, 20
_MIN_ROWS_PER_COLUMN = 3  # with fewer, the covariance is taken as diagonal
_MAX_DISTINCT_FRACTION = 0.25  # a column with fewer distinct values per row counts as rounded
_REWEIGHTING_STEPS = 3  # refits of the bulk's centre and covariance
_MIN_VARIANCE = 1e-4  # the floor on the eigenvalues of a covariance, in squared MADs

# Projection pursuit for clusters.
_MAX_CLUSTER_DIRECTIONS = 4
# A split whose larger side holds this fraction of the rows needs only this separation, in sds.
_UNEVEN_SPLIT_FRACTION, _MIN_UNEVEN_SEPARATION = 0.7, 3.5
_CLUSTER_CUTOFF_FRACTION = 0.7  # rows this far toward a cluster's centre have leverage score 1
_MAX_ABS_Z = 1e3  # standardised predictors are clipped here before projection
_ROW_DIRECTION_COUNT = 24  # the approximate number of rows used as directions
_SKEWNESS_START_COUNT = 6  # those of them that are passed to `maximize_skewness`
_SPLIT_ITERATIONS = 2  # alternations of splitting and projecting

# Grouping of high-leverage rows, in `RobustDistances.clusters`.
_COSINE_MARGIN = 0.07  # directions are aligned if their cosine exceeds 1 - this * sqrt(k), and 0.5
_DIRECTION_SAMPLE_SIZE = 200  # the approximate number of rows searched for the densest direction
_MEAN_SHIFT_STEPS = 3  # refinements of that direction
_MIN_DIRECTION_FRACTION = 0.1  # of the high-leverage rows, which a direction must hold
_MIN_GAP, _MIN_RELATIVE_GAP = 1.5, 0.12  # a gap in distance above both separates two clusters


@dataclass(frozen=True)
class RobustDistances:
    """Each row's distance from the bulk of the predictors.

    Attributes
    ----------
    relative_distance : array of shape (n,)
        The robust Mahalanobis distance, over the distance at which ``leverage_score`` is 1.
    leverage_score : array of shape (n,)
        0 in the bulk, rising to 1 for high-leverage rows.
    row_indices : int array of shape (m,)
        The rows with a positive ``leverage_score``.
    whitened_predictors : array of shape (m, k)
        Those rows' predictors, whitened by the bulk's centre and covariance.
    """

    relative_distance: Array
    leverage_score: Array
    row_indices: Array
    whitened_predictors: Array

    @property
    def is_bulk(self) -> Array:
        return self.leverage_score < 0.5

    @property
    def leverage_weights(self) -> Array:
        """Row weights that decay fast enough to bound a row's leverage, even in a quartic."""
        return np.clip(self.relative_distance, 1.0, 1e30) ** -_LEVERAGE_WEIGHT_POWER

    @cached_property
    def clusters(self) -> list[Array]:
        """The indices of each cluster of high-leverage rows of similar direction and distance."""
        if len(self.row_indices) == 0:
            return []
        lengths = np.linalg.norm(self.whitened_predictors, axis=1)
        directions = self.whitened_predictors / lengths[:, None]
        min_cosine = max(0.5, 1 - _COSINE_MARGIN * np.sqrt(directions.shape[1]))
        unassigned = np.arange(len(directions))
        clusters: list[Array] = []
        for _ in range(_MAX_CLUSTER_DIRECTIONS):
            sample = directions[unassigned[:: max(1, len(unassigned) // _DIRECTION_SAMPLE_SIZE)]]
            if len(sample) < 2:
                break
            neighbours = sample @ sample.T > min_cosine
            centre = sample[neighbours[neighbours.sum(axis=1).argmax()]].sum(axis=0)
            for _ in range(_MEAN_SHIFT_STEPS):
                is_aligned = directions[unassigned] @ centre > min_cosine * np.linalg.norm(centre)
                centre = directions[unassigned[is_aligned]].sum(axis=0)
            if is_aligned.sum() < max(2, _MIN_DIRECTION_FRACTION * len(directions)):
                break
            clusters += _split_at_gaps(
                self.row_indices[unassigned[is_aligned]], lengths[unassigned[is_aligned]]
            )
            unassigned = unassigned[~is_aligned]
        return clusters


def compute_robust_distances(predictors: Array) -> RobustDistances:
    """Compute robust Mahalanobis distances of the raw numeric ``predictors``, of shape (n, k).

    Clusters that a projection separates are removed first. The half of the rows with the smallest
    Stahel-Donoho outlyingness gives an initial centre and covariance, which are then refitted to
    the rows within a chi-squared cutoff.
    """
    n = len(predictors)
    sample = predictors
    if n > (sample_size := max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * predictors.shape[1])):
        sample = predictors[create_search_rng().choice(n, sample_size, replace=False)]
    origin, mad = median(sample.T), compute_mad(sample.T)
    # Skip binary variables, and those with so many ties that their MAD is zero.
    gaps = np.diff(np.sort(sample, axis=0), axis=0)
    distinct_counts = 1 + np.count_nonzero(gaps, axis=0)
    is_usable = (mad > 0) & (distinct_counts > 2)
    k = int(is_usable.sum())
    if k == 0 or n < _MIN_ROW_COUNT:
        return RobustDistances(np.zeros(n), np.zeros(n), np.empty(0, int), np.empty((0, k)))

    def standardize_predictors(values: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.clip(
                (values[:, is_usable] - origin[is_usable]) / mad[is_usable], -1e100, 1e100
            )

    # Rounded variables, such as age and school year, can put most rows exactly on one plane, so
    # the variance of uniform rounding error is added to the covariance.
    steps = np.min(gaps[:, is_usable], axis=0, where=gaps[:, is_usable] > 0, initial=np.inf)
    is_rounded = distinct_counts[is_usable] < _MAX_DISTINCT_FRACTION * len(sample)
    rounding_variance = np.where(is_rounded, np.square(steps / mad[is_usable]) / 12, 0)
    centre, whitening, cluster_centres = _estimate_bulk(
        standardize_predictors(sample), rounding_variance
    )
    whitened = (standardize_predictors(predictors) - centre) @ whitening
    distance = np.sqrt(np.vecdot(whitened, whitened))
    inner_radius, outer_radius = np.sqrt(
        chdtri(k, [_INNER_TAIL_PROBABILITY, _OUTER_TAIL_PROBABILITY])
    )
    # In high dimensions, a cluster can be extreme in one direction yet have a small distance.
    for cluster_centre in cluster_centres:
        direction = (cluster_centre - centre) @ whitening
        if (length := np.linalg.norm(direction)) > _MIN_UNEVEN_SEPARATION:
            cutoff = min(_CLUSTER_CUTOFF_FRACTION * length, MIN_CLUSTER_SEPARATION)
            distance = np.maximum(
                distance, whitened @ direction * (outer_radius / (length * cutoff))
            )
    leverage_score = np.clip((distance - inner_radius) / (outer_radius - inner_radius), 0.0, 1.0)
    rows = np.flatnonzero(leverage_score)
    return RobustDistances(distance / outer_radius, leverage_score, rows, whitened[rows])


def _estimate_bulk(z: Array, rounding_variance: Array) -> tuple[Array, Array, list[Array]]:
    """Estimate the bulk's centre and whitening matrix, and the centres of separate clusters.

    ``rounding_variance`` is added to the diagonal of the covariance of ``z``.
    """
    n, k = z.shape
    if n < _MIN_ROWS_PER_COLUMN * k:
        return np.zeros(k), np.eye(k), []
    half = (n + k + 1) // 2
    remaining, projections, cluster_centres = z, _compute_projections(z), []
    for _ in range(_MAX_CLUSTER_DIRECTIONS):
        separation, is_upper = find_best_splits(projections)
        is_majority = is_upper[separation.argmax()]
        is_majority = is_majority if 2 * is_majority.sum() > len(remaining) else ~is_majority
        # The halves of a uniform reach the lower threshold, so it applies only to uneven splits.
        is_even = is_majority.mean() < _UNEVEN_SPLIT_FRACTION
        min_separation = MIN_CLUSTER_SEPARATION if is_even else _MIN_UNEVEN_SEPARATION
        if separation.max() < min_separation or is_majority.sum() < half:
            break
        cluster_centres.append(remaining[~is_majority].mean(axis=0))
        remaining = remaining[is_majority]
        projections = _compute_projections(remaining)

    deviations = np.abs(projections - median(projections)[:, None])
    outlyingness = np.max(deviations / (median(deviations)[:, None] + 1e-9), axis=0)
    core = remaining[np.argsort(outlyingness, kind="stable")[:half]]
    core_fraction = min(half / len(remaining), 1 - _OUTER_TAIL_PROBABILITY)
    for _ in range(_REWEIGHTING_STEPS):
        centre, whitening = _compute_whitening(core, rounding_variance)
        # The core is a truncated sample, whose covariance is too small by a known factor.
        whitening *= np.sqrt(chdtr(k + 2, chdtri(k, 1 - core_fraction)) / core_fraction)
        squared_distances = np.sum(((remaining - centre) @ whitening) ** 2, axis=1)
        cutoff = max(
            chdtri(k, _OUTER_TAIL_PROBABILITY), np.partition(squared_distances, half - 1)[half - 1]
        )
        core, core_fraction = remaining[squared_distances <= cutoff], 1 - _OUTER_TAIL_PROBABILITY
    return centre, whitening, cluster_centres


def _compute_whitening(z: Array, added_variance: Array | float = 0.0) -> tuple[Array, Array]:
    centre = z.mean(axis=0)
    covariance = (z - centre).T @ (z - centre) / (len(z) - 1)
    variances, axes = np.linalg.eigh(covariance + added_variance * np.eye(len(centre)))
    return centre, axes / np.sqrt(np.maximum(variances, _MIN_VARIANCE))


def _compute_projections(z: Array) -> Array:
    """Project ``z`` on each axis, and on the directions most likely to reveal a cluster."""
    if z.shape[1] == 1:
        return z.T
    clipped = np.clip(z, -_MAX_ABS_Z, _MAX_ABS_Z)
    centre, whitening = _compute_whitening(clipped)
    whitened = (clipped - centre) @ whitening
    row_directions = whitened[:: max(1, len(z) // _ROW_DIRECTION_COUNT)]
    skewed = maximize_skewness(whitened, row_directions[:_SKEWNESS_START_COUNT])
    # A cluster of nearly half the rows adds no skew, but stretches the last principal axis.
    split_projections = np.vstack([skewed @ whitened.T, whitened.T[-2:]])
    for _ in range(_SPLIT_ITERATIONS):
        split_projections = find_best_splits(split_projections)[1] @ whitened @ whitened.T
    return np.vstack([z.T, row_directions @ whitened.T, split_projections])


def _split_at_gaps(rows: Array, lengths: Array) -> list[Array]:
    order = np.argsort(lengths, kind="stable")
    ordered = lengths[order]
    min_gaps = np.maximum(_MIN_GAP, _MIN_RELATIVE_GAP * ordered[:-1])
    gaps = np.flatnonzero(np.diff(ordered) > min_gaps) + 1
    return [np.sort(part) for part in np.split(rows[order], gaps) if len(part) >= 2]
