"""Upper bounds on outlier probabilities, for inliers that the noise model fits poorly.

These are tied inliers, rows in a log-normal tail of the inliers, and rows that are typical of a
factor level whose noise differs from that of the other levels.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayesrobust.backends.posterior import Posterior, RowBlock
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.contamination.candidate_models import OutlierClusters
from bayesrobust.model.contamination.glm import GlmContamination
from bayesrobust.model.probability_cap import ProbabilityCap, is_in_intervals
from bayesrobust.model.spec import Spec
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import compute_mad, median
from bayesrobust.numerics.tails import (
    MIN_SAMPLE_SIZE,
    compute_stratum_bounds,
    compute_tail_bounds,
)
from bayesrobust.search.candidates.gross_errors import GROSS_DISTANCE, run_forward_search
from bayesrobust.search.tails.distinct_levels import (
    iter_distinct_levels,
    iter_flagged_levels,
    iter_heterogeneous_groups,
)
from bayesrobust.search.tails.ties import InlierTies

_MIN_CLUSTER_ROWS = 4  # fewer may lie together by chance
_MIN_RECLASSIFIED = 0.25  # bounds that reclassify fewer rows in expectation are dropped
_GRID = np.sinh(np.linspace(-12, 12, 241))  # standardized residuals, 10% apart when large


@dataclass(frozen=True)
class _ProbabilityBounds:
    """One candidate's probability bounds: at each fitted row, and at `_GRID` for new rows."""

    by_row: Array
    by_residual: Array


def fit_tail_cap(
    posterior: Posterior, modes: Mapping[int, Mode], ties: InlierTies
) -> ProbabilityCap | None:
    """Fit the bounds at each candidate's entry of ``modes``; None if they have no effect."""
    spec, is_tied = posterior.spec, is_in_intervals(posterior.design.y, ties.intervals)
    count = spec.candidate_count
    by_row, by_residual = np.ones((count, posterior.n)), np.ones((count, len(_GRID)))
    is_needed = bool(ties)
    for k, mode in modes.items():
        values = spec.layout.constrain(mode.theta[None])[0]
        # If Normal inliers outscored flexible ones, there is no heavier tail to fit.
        is_flexible = spec.likelihood.is_flexible and (
            not spec.model_indicator or spec.model_indicator.is_flexible[k]
        )
        has_tail = bool(is_flexible or ties or not spec.likelihood.is_additive)
        # Effects in sigma= were estimated with the tail downweighted, which favours Normal inliers.
        has_tail |= posterior.design.encoder.has_scale_effects
        is_clustered = _find_cluster_rows(spec, k, values["outlier_share"].item())
        if bounds := _fit_bounds(posterior, mode, ties, is_clustered, has_tail):
            by_row[k], by_residual[k], is_needed = bounds.by_row, bounds.by_residual, True
    if not is_needed:
        return None
    return ProbabilityCap(ties.intervals, ties.support, by_row * ~is_tied, _GRID, by_residual)


def _find_cluster_rows(spec: Spec, candidate: int, outlier_fraction: float) -> Array | bool:
    """Mark the rows whose prior cluster membership exceeds the background outlier fraction.

    A cluster counts only if most rows of a region are outliers, which a heavy tail cannot explain.
    """
    for rule in spec.contamination:
        if isinstance(rule, OutlierClusters | GlmContamination) and rule.membership is not None:
            memberships = np.atleast_2d(rule.membership[candidate])
            is_dense = np.sum(memberships > OUTLIER_THRESHOLD, axis=1) >= _MIN_CLUSTER_ROWS
            return np.any(memberships[is_dense] > outlier_fraction, axis=0)
    return False


def _fit_bounds(
    posterior: Posterior, mode: Mode, ties: InlierTies, is_clustered: Array | bool, has_tail: bool
) -> _ProbabilityBounds | None:
    """Fit the bounds at ``mode``, or return None if their effect is negligible."""
    design, spec, theta = posterior.design, posterior.spec, mode.theta[None]
    is_tied = is_in_intervals(design.y, ties.intervals)
    probability = posterior.compute_outlier_probability(theta) * ~is_tied
    is_eligible = design.is_uncensored & ~is_tied & (spec.likelihood.is_additive | (design.y > 0))
    if probability @ is_eligible < _MIN_RECLASSIFIED or is_eligible.sum() < MIN_SAMPLE_SIZE:
        return None
    residual_sets = _list_residuals(posterior, theta)
    z, residuals, is_flagged = residual_sets[0], residual_sets[-1], probability > OUTLIER_THRESHOLD
    is_unclustered = ~(is_clustered & is_flagged)

    by_row, by_residual, weights = np.ones(design.n), np.ones(len(_GRID)), 1 - probability
    if ties:  # ties shrink the fitted inlier scale, so only gross errors count as outliers
        is_gross = run_forward_search(np.ones((design.n, 1)), z, is_flagged, 1.0)
        by_row, weights = 1.0 * is_gross, 1.0 * ~is_gross
        by_residual *= np.abs(_GRID) > np.abs(z[~is_gross]).max()
    if has_tail and len(rows := np.flatnonzero(is_eligible & is_unclustered)) >= MIN_SAMPLE_SIZE:
        bounds = [
            compute_tail_bounds(r[rows], probability[rows], weights[rows]) for r in residual_sets
        ]
        by_row[rows] *= np.max(bounds, axis=0)
        order = np.argsort(z[rows])
        by_residual *= np.interp(_GRID, z[rows[order]], bounds[0][order], left=1.0, right=1.0)
    # The noise model gives all levels one shape, so its rejection of a tail says nothing of theirs.
    for rows in iter_flagged_levels(design, is_eligible & is_unclustered, is_flagged):
        level_bounds = compute_tail_bounds(residuals[rows], probability[rows], weights[rows])
        by_row[rows] = np.minimum(by_row[rows], level_bounds)
    is_flagged = np.minimum(probability, by_row) > OUTLIER_THRESHOLD
    for rows in iter_distinct_levels(design, residuals, is_eligible, is_flagged):
        if is_flagged[rows].mean() < 0.5:  # otherwise the cluster is the level itself
            rows = rows[is_unclustered[rows]]
        level_bounds = compute_stratum_bounds(residuals[rows], probability[rows])
        by_row[rows] = np.minimum(by_row[rows], level_bounds)
    for rows in iter_heterogeneous_groups(design, z, is_eligible & spec.likelihood.is_additive):
        max_distance = GROSS_DISTANCE * max(float(compute_mad(z[rows])), 1.0)
        by_row[rows] *= np.abs(z[rows] - median(z[rows])) > max_distance
    has_effect = np.maximum(probability - by_row, 0.0).sum() >= _MIN_RECLASSIFIED
    return _ProbabilityBounds(by_row, by_residual) if has_effect else None


def _list_residuals(posterior: Posterior, theta: Array) -> list[Array]:
    """List standardized residuals, then raw ones if a scale trend could mask a gross error."""
    z = posterior.evaluate_all_rows(theta, RowBlock.standardize_residuals)[0]
    z = np.nan_to_num(z).clip(-1e100, 1e100)
    if "scatter_trend" not in posterior.layout.slices:
        return [z]
    return [z, z * posterior.evaluate_all_rows(theta, lambda block: block.moments.scale)[0]]
