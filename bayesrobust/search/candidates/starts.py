"""Linearize a model about its initial fit, and build the starts of the candidate search."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from bayesrobust.data import Design
from bayesrobust.model.contamination.candidate_models import FLEXIBLE_INLIER_PARAMETERS
from bayesrobust.model.initial_fit import (
    OUTLIER_Z_THRESHOLD,
    InitialFit,
    compute_inlier_pseudocount,
)
from bayesrobust.model.settings import Settings
from bayesrobust.model.terms.scale_trend import NormalScore
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.densities import compute_normal_bound
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.projection_pursuit import find_shifted_groups
from bayesrobust.numerics.scale import compute_mad_about_zero, median
from bayesrobust.numerics.starts import fit_lad_subsets, select_search_rows
from bayesrobust.search.candidates.batch import LinearizedProblem
from bayesrobust.search.candidates.gross_errors import restore_gross_errors
from bayesrobust.search.candidates.scale_columns import build_log_scale_matrix
from bayesrobust.search.candidates.selection import CandidateModel, CandidateSearch, CandidateStart
from bayesrobust.search.initial.fits import InitialFits

# Log prior odds of flexible inliers. Real noise is seldom exactly Normal. But approximate group
# effects distort the residuals' shape, and the exact effects absorb much of any true non-normality.
_FLEXIBLE_LOG_PRIOR, _GROUPED_FLEXIBLE_LOG_PRIOR = 1.0, -5.0
_SIGNIFICANCE = 0.05  # of the tests that the residuals are consistent with yerr
# A fit gets a start with a parametric background if it flags over max(4, n / 50) rows.
_PARAMETRIC_MIN_ROWS, _PARAMETRIC_ROWS_DIVISOR = 4, 50
_UNTRUSTED_WEIGHT = 1e-6  # of the other inliers, in the start that is fitted to the trusted rows
# The wide start's scale is the RMS residual, winsorized at this multiple of this quantile.
_WINSOR_MULTIPLE, _WINSOR_QUANTILE = 8, 0.7


@dataclass(frozen=True)
class RetainedRowFits:
    """The parts of `InitialFits` that the search needs, for the rows that are not gross errors."""

    fits: Sequence[InitialFit]
    sample_rows: Array
    scaled_predictors: Array
    regions: Sequence[Array]

    @classmethod
    def from_initial_fits(cls, initial_fits: InitialFits) -> RetainedRowFits:
        return cls(
            initial_fits.fits,
            _select_sample_rows(initial_fits),
            initial_fits.scaled_predictors,
            initial_fits.regions,
        )


def _select_sample_rows(initial_fits: InitialFits) -> Array:
    return select_search_rows(initial_fits.basis.Q, create_search_rng())


def find_candidates(
    design: Design,
    settings: Settings,
    initial_fits: InitialFits,
    trend_scores: Sequence[NormalScore],
    is_trusted: Array,
    is_gross: Array,
    retained_fits: RetainedRowFits,
    margin: float,
) -> list[CandidateModel]:
    """Find the candidate models within ``margin`` log units of the best, with the best first."""
    likelihood, n, Q = settings.likelihood, design.n, initial_fits.basis.Q
    problem = LinearizedProblem(
        Q,
        initial_fits.residuals,
        *build_log_scale_matrix(design, trend_scores, settings.scatter),
        design.scale_X is not None,
        None if design.weights is None else design.relative_sds,
        design.yerr,
        design.is_uncensored,
        is_trusted,
        initial_fits.scale_floor,
        compute_inlier_pseudocount(n - int(is_gross.sum()), len(initial_fits.best.coefficients)),
        _GROUPED_FLEXIBLE_LOG_PRIOR if design.groups else _FLEXIBLE_LOG_PRIOR,
    )
    has_residual_dof = initial_fits.residual_dof > 2
    full_search = CandidateSearch(
        problem,
        design.y,
        _select_sample_rows(initial_fits) if is_gross.any() else retained_fits.sample_rows,
        initial_fits.scaled_predictors,
        initial_fits.regions,
        learns_outliers=likelihood.learns_outliers,
        allows_clusters=has_residual_dof and not _is_consistent_with_yerr(design, initial_fits),
    )
    search = full_search
    if is_gross.any():
        search = replace(
            full_search.select_rows(~is_gross),
            sample_rows=retained_fits.sample_rows,
            scaled_predictors=retained_fits.scaled_predictors,
            regions=retained_fits.regions,
        )
    with np.errstate(all="ignore"):
        starts = _build_normal_starts(search, retained_fits.fits)
        if likelihood.is_flexible:
            flexible_starts = [replace(s, is_flexible=True) for s in starts if not s.is_parametric]
            has_shape_prior = any(
                name.startswith(FLEXIBLE_INLIER_PARAMETERS) for name, _ in settings.priors
            )
            starts = flexible_starts if has_shape_prior else starts + flexible_starts
        candidates = search.run_search(starts, margin)
        if not is_gross.any():
            return candidates
        return [restore_gross_errors(candidate, full_search, is_gross) for candidate in candidates]


def _is_consistent_with_yerr(design: Design, initial_fits: InitialFits) -> bool:
    """Test whether a fit to all rows passes the chi-squared test and has no extreme residual.

    Rejecting a cluster could then gain only by leaving residuals that are smaller than ``yerr``.
    """
    if design.yerr is None or not design.has_independent_exact_rows or design.yerr.min() <= 0:
        return False
    Q, y = initial_fits.basis.Q / design.yerr[:, None], initial_fits.residuals / design.yerr
    z = y - Q @ compute_wls_step(Q, y[None], np.ones((1, design.n)))[0]
    is_within_bound = np.abs(z).max() < compute_normal_bound(1 - _SIGNIFICANCE, design.n)
    return bool(is_within_bound and chdtrc(initial_fits.residual_dof, z @ z) > _SIGNIFICANCE)


def _build_normal_starts(
    search: CandidateSearch, fits: Sequence[InitialFit]
) -> list[CandidateStart]:
    """Build the starts with Normal inliers, from the initial fits and from refits of the sample."""
    problem, rows = search.problem, search.sample_rows
    Q, y, is_measured = problem.Q[rows], problem.y[rows], problem.is_measured[rows]
    no_rows, scale_floor = np.zeros(len(y), dtype=bool), problem.scale_floor

    # Project each initial fit's mean onto Q, with high-leverage rows downweighted.
    means = np.array([y - fit.residuals[rows] for fit in fits])
    leverage_weights = is_measured / np.maximum(np.vecdot(Q, Q) / len(Q), 1.0)
    projections = compute_wls_step(Q, means, np.broadcast_to(leverage_weights, means.shape))
    starts = [
        CandidateStart(coordinates, max(fit.scale, scale_floor), no_rows)
        for coordinates, fit in zip(projections, fits, strict=True)
    ]
    outlier_count_threshold = max(_PARAMETRIC_MIN_ROWS, len(y) / _PARAMETRIC_ROWS_DIVISOR)
    starts += [
        replace(start, is_parametric=True)
        for start, fit in zip(starts, fits, strict=True)
        if fit.off_line[rows].sum() > outlier_count_threshold
    ]
    if problem.is_trusted.any():
        weights = np.where(problem.is_trusted, 1.0, _UNTRUSTED_WEIGHT * ~fits[0].off_line)[rows]
        trusted_fit = compute_wls_step(Q, y[None], weights[None])[0]
        starts.append(CandidateStart(trusted_fit, fits[0].scale, no_rows))

    # An L1 fit with a wide scale, so that EM estimates the noise shape before it rejects rows.
    origin = projections[0]
    lad_fit = origin + fit_lad_subsets(Q, y - Q @ origin, is_measured[None], scale_floor)[0]
    abs_residuals = np.abs(y - Q @ lad_fit)
    clip_limit = _WINSOR_MULTIPLE * np.quantile(abs_residuals[is_measured], _WINSOR_QUANTILE)
    winsorized = np.minimum(abs_residuals[is_measured], clip_limit)
    wide_scale = max(float(np.sqrt(np.mean(np.square(winsorized)))), scale_floor)
    starts.append(CandidateStart(lad_fit, wide_scale, no_rows))
    if search.allows_clusters:
        is_near = is_measured & (abs_residuals < 2 * OUTLIER_Z_THRESHOLD * wide_scale)
        starts += _build_deletion_starts(search, origin, np.flatnonzero(is_near))
    return starts


def _build_deletion_starts(
    search: CandidateSearch, origin: Array, near_rows: Array
) -> list[CandidateStart]:
    """Refit without each suspected cluster, since a cluster masks itself by attracting the fit.

    ``origin`` holds the starting coordinates. ``near_rows`` indexes the sample rows that have no
    gross residual from a fit to the whole sample.
    """
    problem, rows = search.problem, search.sample_rows
    Q, y, is_measured = problem.Q[rows], problem.y[rows], problem.is_measured[rows]
    masks = [np.isin(rows, region) for region in search.regions]
    if len(masks) > 1:
        masks.append(np.any(masks, axis=0))
    groups = find_shifted_groups(Q[near_rows], y[near_rows])
    masks += [np.isin(np.arange(len(y)), near_rows[group]) for group in groups]
    masks = [mask for mask in masks if 0 < mask.sum() < is_measured.sum() - Q.shape[1] - 2]
    if not masks:
        return []
    starts = []
    fits = origin + fit_lad_subsets(
        Q, y - Q @ origin, ~np.array(masks) & is_measured, problem.scale_floor
    )
    for coordinates, is_excluded in zip(fits, masks, strict=True):
        abs_residuals = np.abs(y - Q @ coordinates)
        mad = float(compute_mad_about_zero(abs_residuals[is_measured & ~is_excluded]))
        scale = max(mad, problem.scale_floor)
        if median(abs_residuals[is_excluded]) > 2 * scale:
            starts.append(CandidateStart(coordinates, scale, is_excluded))
    return starts
