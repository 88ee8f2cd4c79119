"""Gross errors: rows with residuals so large that every candidate model rejects them.

They carry no information about the other rows, so the search runs without them. They are then added
to each candidate's outliers, and its log prior is adjusted so that they favour no candidate.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesrobust.model.noise import PiecewiseLinearDensity
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.starts import run_concentration_step, select_search_rows
from bayesrobust.search.candidates.batch import KNOTS, estimate_cauchy_scale
from bayesrobust.search.candidates.clusters import (
    CandidateResiduals,
    Cluster,
    build_region_cluster,
    combine_memberships,
)
from bayesrobust.search.candidates.scale_columns import estimate_scale_trend
from bayesrobust.search.candidates.selection import CandidateModel, CandidateSearch
from bayesrobust.search.initial.fits import InitialFits

GROSS_DISTANCE = 8.0  # in least-squares residual sds, which include skew and heavy tails
_MIN_PREDICTION_Z = 3.0  # a gross error also lies this many prediction standard errors away
_LOCAL_SCALE_RATIO = 100.0  # max / min of the scale trend, from which the local sd is used
_MAX_GROSS_FRACTION = 0.15  # rejecting more rows is subject to the prior penalties
_MIN_RESIDUAL_DOF = 8  # among the remaining rows
_CONCENTRATION_STEPS = 2
_EM_ITERATIONS = 3  # for the gross errors' probabilities of being background outliers


def find_gross_errors(
    initial_fits: InitialFits, is_eligible: Array, build_scale_matrix: Callable[[], Array]
) -> Array:
    """Mark the eligible rows that lie far from a least-squares fit to the unmarked rows.

    ``build_scale_matrix`` returns the design matrix of the log scale, and is called only if needed.
    """
    best, scale_floor = initial_fits.best, initial_fits.scale_floor
    n, p = initial_fits.basis.Q.shape
    max_count = min(int(_MAX_GROSS_FRACTION * n), n - p - _MIN_RESIDUAL_DOF)
    if max_count < 1 or not is_eligible.any():
        return np.zeros(n, dtype=bool)
    Q = initial_fits.basis.Q / best.relative_scales[:, None]
    y = _compute_trimmed_residuals(
        Q, np.array([fit.residuals / best.relative_scales for fit in initial_fits.fits]), max_count
    )
    abs_residuals = np.abs(y) * is_eligible
    cutoff = np.partition(abs_residuals, -max_count - 1)[-max_count - 1]
    is_gross = run_forward_search(Q, y, abs_residuals > cutoff, scale_floor)
    if not is_gross.any():
        return is_gross
    Z = build_scale_matrix()
    if (trend := estimate_scale_trend(Z, best.z_scores, ~is_gross)) is None:
        return is_gross
    # A single sd is inadequate if the scale varies by orders of magnitude.
    local_scale = best.scale * np.exp(Z @ trend)
    if local_scale.max() < _LOCAL_SCALE_RATIO * local_scale.min():
        return is_gross
    is_gross = is_gross & (abs_residuals > GROSS_DISTANCE * local_scale)
    return run_forward_search(Q, y, is_gross, scale_floor)


def run_forward_search(Q: Array, y: Array, is_excluded: Array, scale_floor: float) -> Array:
    """Grow a least-squares fit until no excluded row is near it, and mark the rows that remain.

    This is Atkinson and Riani's forward search, except that each step adds all admissible rows.
    """
    (n, p), is_excluded = Q.shape, is_excluded.copy()
    added_rows, moments = np.flatnonzero(~is_excluded), np.zeros((p + 1, p + 1))
    while len(added_rows) and len(rows := np.flatnonzero(is_excluded)):
        augmented = np.column_stack([Q[added_rows], y[added_rows]])
        moments += augmented.T @ augmented
        inverse_gram = np.linalg.inv(moments[:p, :p] + 1e-9 * np.eye(p))
        coordinates = inverse_gram @ moments[p, :p]
        sum_of_squares = moments[p, p] - coordinates @ moments[p, :p]
        variance = max(sum_of_squares / (n - len(rows) - p), scale_floor**2)
        leverage = np.vecdot(Q[rows] @ inverse_gram, Q[rows])
        max_squared_z = np.maximum(GROSS_DISTANCE**2, _MIN_PREDICTION_Z**2 * (1 + leverage))
        added_rows = rows[np.square(y[rows] - Q[rows] @ coordinates) <= variance * max_squared_z]
        is_excluded[added_rows] = False
    return is_excluded


def _compute_trimmed_residuals(Q: Array, start_residuals: Array, trim_count: int) -> Array:
    """Compute least-trimmed-squares residuals, starting from each row of ``start_residuals``."""
    rows = select_search_rows(Q, create_search_rng())
    sample_Q, y = Q[rows], start_residuals[0, rows]
    coverage = len(rows) - trim_count * len(rows) // len(Q)
    weights = np.ones((len(start_residuals), len(rows)))
    fits = compute_wls_step(sample_Q, y - start_residuals[:, rows], weights)
    for _ in range(_CONCENTRATION_STEPS):
        fits = run_concentration_step(sample_Q, y, fits, coverage)
    trimmed_sums = np.sort(np.square(y - fits @ sample_Q.T), axis=1)[:, :coverage].sum(axis=1)
    return start_residuals[0] - Q @ fits[trimmed_sums.argmin()]


def restore_gross_errors(
    candidate: CandidateModel, full_search: CandidateSearch, is_gross: Array
) -> CandidateModel:
    """Extend a candidate that was fitted without the gross errors to all rows."""
    fit, n = full_search.compute_residuals(candidate.fit), len(is_gross)
    regions = _select_gross_regions(is_gross, full_search) if full_search.allows_clusters else []
    new_clusters = [build_region_cluster(fit, rows, rows[is_gross[rows]]) for rows in regions]
    memberships = combine_memberships(new_clusters, n)[is_gross]
    unclustered = memberships.unclustered_probability
    z, scale, inlier = fit.z[is_gross], fit.scale[is_gross], unclustered * fit.inlier_pdf[is_gross]
    existing_count = candidate.outlier_fraction * (n - len(z))
    background_probability = unclustered.astype(float)
    for _ in range(_EM_ITERATIONS):
        added_count = float(background_probability.sum()) + 1e-9
        background_density = candidate.background_density.mix_with(
            _fit_binned_density(z, background_probability),
            added_count / (added_count + existing_count),
        )
        fraction = (added_count + existing_count) / n
        background = (
            fraction * unclustered * np.exp(background_density.log_density(z, 0.0, 1.0)) / scale
        )
        density = (1 - fraction) * inlier + background + memberships.density + 1e-300
        background_probability = background / density
    # More outliers narrow the posterior of the outlier fraction, which lowers the evidence.
    log_occam_factor = 0.5 * np.log((existing_count + 1) / (existing_count + added_count + 1))
    old_clusters = [_extend_cluster(cluster, is_gross, fit) for cluster in candidate.clusters]
    return replace(
        candidate,
        background_density=background_density,
        outlier_fraction=fraction,
        clusters=[*old_clusters, *new_clusters],
        mean=fit.mean,
        scale=fit.scale,
        inlier_probability=_merge_rows(
            candidate.inlier_probability, is_gross, (1 - fraction) * inlier / density
        ),
        log_prior=candidate.log_prior - float(np.log(density).sum()) - log_occam_factor,
    )


def _select_gross_regions(is_gross: Array, search: CandidateSearch) -> list[Array]:
    """Select the high-leverage regions that consist mostly of gross errors.

    These become clusters. As background outliers, their rows would gain by biasing the fit.
    """
    regions, is_unassigned = [], is_gross.copy()
    for region in search.regions:
        if is_unassigned[region].mean() > 0.5:
            regions.append(region)
            is_unassigned[region] = False
    return regions


def _fit_binned_density(z: Array, weights: Array) -> PiecewiseLinearDensity:
    """Bin ``z`` linearly onto `KNOTS`. The two outermost bins give the Cauchy tail's weight."""
    position = np.interp(z, KNOTS, np.arange(len(KNOTS)))
    left_knot = np.minimum(position.astype(int), len(KNOTS) - 2)
    counts = np.bincount(left_knot, weights * (1 - position + left_knot), len(KNOTS))
    counts += np.bincount(left_knot + 1, weights * (position - left_knot), len(KNOTS))
    counts = np.append(counts[1:-1], counts[0] + counts[-1]) + 1e-12
    cauchy_scale = estimate_cauchy_scale(z, KNOTS[-1])
    return PiecewiseLinearDensity(KNOTS, counts / counts.sum(), np.array([cauchy_scale]))


def _merge_rows(retained_values: Array, is_gross: Array, gross_values: Array | float) -> Array:
    merged = np.empty(len(is_gross))
    merged[~is_gross], merged[is_gross] = retained_values, gross_values
    return merged


def _extend_cluster(cluster: Cluster, is_gross: Array, fit: CandidateResiduals) -> Cluster:
    """Reindex ``cluster`` to all rows, with zero membership for the gross errors."""
    return replace(
        cluster,
        membership=_merge_rows(cluster.membership, is_gross, 0.0),
        centre=_merge_rows(cluster.centre, is_gross, fit.mean[is_gross]),
        density=_merge_rows(cluster.density, is_gross, 0.0),
        rows=np.flatnonzero(~is_gross)[cluster.rows],
    )
