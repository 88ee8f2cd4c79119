"""Starting fits of a generalized linear model, and the selection of its candidate models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesrobust.numerics.arrays import Array, create_search_rng, select_distinct
from bayesrobust.numerics.starts import fit_lad_subsets, select_pilot_rows, select_search_rows
from bayesrobust.search.candidates.selection import MAX_CANDIDATES
from bayesrobust.search.glm.em import GlmFits, GlmProblem

# The log prior penalties for a high-leverage region, and for each of its rows that is rejected.
_REGION_PENALTY, _REGION_ROW_PENALTY = 3.0, 1.0
_MIN_MEMBERSHIP = 0.3  # a region with a lower outlier fraction is not a cluster
_START_OUTLIER_FRACTION, _START_MEMBERSHIP = 0.02, 0.9
_EM_ITERATIONS = 5
_PRUNING_ITERATIONS = 3  # before duplicates are removed
_SCORE_MARGIN = 8.0  # a candidate this many log units behind the best has negligible weight
_LAD_SCALE_FLOOR = 1e-3  # in eta_scale
_MAX_FIRST_STEP = 2  # in ranges of the saturated predictor; a fit within the data moves by about 1


def fit_lad(problem: GlmProblem, masks: Array) -> Array:
    """Fit the saturated predictor by least absolute deviations, on each of the row ``masks``."""
    target = problem.saturated_eta - problem.offset
    masks = masks & ~problem.family.is_point_mass(problem.y)
    return fit_lad_subsets(problem.Q, target, masks, _LAD_SCALE_FLOOR * problem.eta_scale)


def fit_initial_candidates(
    problem: GlmProblem, regions: Sequence[Array], max_fraction: float, is_linearized: bool = False
) -> GlmFits:
    """Fit all rows; and for a robust model, the rows near a robust fit, and all but each region.

    A problem that ``is_linearized`` about a robust fit starts from it. A large one is subsampled.
    """
    n, is_robust = len(problem.y), problem.outlier_family is not None
    is_in_region = np.zeros((2 + len(regions) if is_robust else 1, n), dtype=bool)
    for mask, rows in zip(is_in_region[2:], regions, strict=False):
        mask[rows] = True
    is_excluded = is_in_region
    if (is_sampled := select_pilot_rows(n)) is not None:
        is_sampled[select_search_rows(problem.Q, create_search_rng())] = True
        is_sampled[[rows[0] for rows in regions]] = True
        problem = problem.select_rows(np.flatnonzero(is_sampled))
        is_excluded = is_in_region[:, is_sampled]

    family, ones = problem.family, np.ones((len(is_excluded), 1))
    if is_linearized:
        coordinates = ones * problem.prior_mean
    elif is_robust:
        coordinates = fit_lad(problem, ~is_excluded)
    else:  # a robust fit may be so far from a high-leverage row that its mean overflows
        coordinates = _fit_weighted_least_squares(problem)
    if family.link_functions.needs_positive_eta:
        is_invalid = np.any(coordinates @ problem.Q.T + problem.offset <= 0, axis=1)
        coordinates[is_invalid] = problem.prior_mean
    fits = GlmFits(
        coordinates,
        getattr(family, family.dispersion_name, 1.0) * ones,
        min(_START_OUTLIER_FRACTION, max_fraction / 2) * ones,
        max_fraction * ones,
        is_excluded,
        _START_MEMBERSHIP * ones,
    )
    # A least-absolute-deviations fit cannot identify wrong categories.
    may_reject = (np.arange(len(ones)) > 0)[:, None] & ~is_excluded & (not family.is_categorical)
    return replace(problem.run_em(fits, _EM_ITERATIONS, may_reject), is_in_region=is_in_region)


def _fit_weighted_least_squares(problem: GlmProblem) -> Array:
    """Take the usual first step of a GLM: weighted least squares on the saturated predictor.

    A high-leverage row with little weight can be extrapolated until its mean overflows. So the step
    from the prior mean is shortened until no row moves by over `_MAX_FIRST_STEP`.
    """
    eta = problem.saturated_eta
    weights = problem.family.compute_score_and_information(problem.y, eta[None])[1]
    totals = (weights * (eta - problem.offset)) @ problem.Q
    totals += problem.prior_mean @ problem.prior_precision
    fit = np.linalg.solve(problem.compute_precision(weights), totals[..., None])[..., 0]
    step, max_change = (
        fit - problem.prior_mean,
        _MAX_FIRST_STEP * np.ptp(eta - problem.offset) + 1e-300,
    )
    excess_ratio = np.abs(step @ problem.Q.T).max() / max_change
    return fit if excess_ratio <= 1 else problem.prior_mean + step / excess_ratio


def select_best_candidates(
    problem: GlmProblem, fits: GlmFits, bound_penalties: Mapping[float, float]
) -> tuple[GlmFits, Array]:
    """Return the distinct candidates within `_SCORE_MARGIN`, best first, and their log priors.

    Each fit is tried with each upper bound on the outlier fraction in ``bound_penalties``.
    """
    fits = problem.run_em(fits, _PRUNING_ITERATIONS)
    is_cluster = (fits.membership[:, 0] > _MIN_MEMBERSHIP) & (fits.is_in_region.sum(axis=1) > 1)
    if is_cluster.any():
        rejected = fits.is_in_region * problem.run_e_step(fits)[1]
        contradicted_counts = np.vecdot(rejected, problem.find_contradicted_rows(fits))
        is_cluster &= contradicted_counts > rejected.sum(axis=1) / 2
    fits = replace(fits, is_in_region=fits.is_in_region & is_cluster[:, None])
    distinct = select_distinct(_compare_fits(problem, fits))

    bounds, penalties = np.tile(np.transpose(list(bound_penalties.items())), len(distinct))
    fits = replace(
        fits[np.repeat(distinct, len(bound_penalties))], max_outlier_fraction=bounds[:, None]
    )
    fits = problem.run_em(fits.with_outlier_fraction(fits.outlier_fraction), _EM_ITERATIONS)
    log_density, outlier_probability = problem.run_e_step(fits)
    rejected_counts = np.vecdot(outlier_probability, fits.is_in_region)
    region_penalties = _REGION_PENALTY + _REGION_ROW_PENALTY * rejected_counts
    log_priors = -penalties - region_penalties * fits.is_in_region.any(axis=1)

    # The outlier fraction's Occam factor is the width of its posterior over that of its prior.
    n, deviations = len(problem.y), fits.coordinates - problem.prior_mean
    occam_factors = np.sqrt(2 * np.pi * (fits.outlier_fraction[:, 0] + 1 / n) / n) / bounds
    scores = log_density.sum(axis=1) + log_priors + np.log(np.minimum(occam_factors, 1.0))
    scores -= np.vecdot(deviations @ problem.prior_precision, deviations) / 2
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] >= scores[order[0]] - _SCORE_MARGIN][:MAX_CANDIDATES]
    return fits[order], log_priors[order]


def find_implausible_rows(problem: GlmProblem, first_fits: GlmFits, best: GlmFits) -> Array:
    """Mark the rows that ``best`` contradicts, and that a plain fit finds improbable.

    Rejecting rows steepens a fit, which then makes further rows improbable. So the plain fit, one
    of ``first_fits``, omits at most a single high-leverage row, or the cluster of ``best``.
    """
    regions = first_fits.is_in_region
    is_plain = (regions.sum(axis=1) <= 1) | np.all(regions == best.is_in_region, axis=1)
    is_improbable = problem.find_improbable_rows(first_fits[is_plain]).any(axis=0)
    return is_improbable & problem.find_contradicted_rows(best)[0]


def _compare_fits(problem: GlmProblem, fits: GlmFits) -> Array:
    """Mark the pairs that share a region, and agree in ``eta`` and in their dispersion."""
    eta, log_dispersion = problem.compute_eta(fits), np.log(fits.dispersion)
    information = problem.compute_score_and_information(fits, problem.run_e_step(fits)[1])[1]
    is_same = np.array([np.square(eta - eta[k]) @ information[k] < 1 for k in range(len(fits))])
    is_same &= np.abs(log_dispersion - log_dispersion.T) < 1
    return is_same & np.all(fits.is_in_region[:, None] == fits.is_in_region, axis=2)
