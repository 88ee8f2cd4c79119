"""Initial robust fits of a curve. The user's ``p0`` is only a hint for the search."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design, describe_rows
from bayesrobust.data.variables import is_log_spaced
from bayesrobust.errors import InputError
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.robust_distances import RobustDistances
from bayesrobust.numerics.scale import compute_relative_scales, compute_robust_scale, median
from bayesrobust.numerics.starts import build_trimmed_subsets
from bayesrobust.search.initial.curves.global_search import (
    add_deletion_refits,
    compute_trimmed_evidence,
    draw_start_points,
    fit_trimmed_curves,
    minimize_residuals,
    search_curve_parameters,
)
from bayesrobust.search.initial.curves.identifiability import (
    MAX_LOG_LIKELIHOOD_DROP,
    compute_hint_distances,
    estimate_residual_sd,
    find_fixed_signs,
    find_nearest_equivalent,
    fit_firth_estimate,
    is_same_curve,
)
from bayesrobust.search.initial.curves.problem import CurveProblem

_SEARCH_ROW_COUNT, _REFINEMENT_ROW_COUNT = 150, 2000  # sample sizes of the two stages
_PROBE_POOL_SIZE = 400  # random points offered to CurveProblem.detect_properties
_MAX_FITS = 4
# A fit is retained if its log evidence is within this margin of the best. The margin grows with
# the rows because a cluster of outliers is penalized less than the same number of uniform ones.
_EVIDENCE_MARGIN, _EVIDENCE_MARGIN_PER_ROW = 15.0, 0.1
_PROJECTION_MAX_STEPS, _PROJECTION_TOLERANCE = 5, 0.3  # stopping rule of CurveFit.project_fit


@dataclass(frozen=True)
class CurveFit(InitialFit):
    """An initial fit of a curve.

    Attributes
    ----------
    has_fixed_sign : bool array of shape (p,)
        The parameters that the data, or the curve's definition, keep away from zero.
    problem : CurveProblem or None
        The least-squares problem; None if formulas make the parameters vary by row.
    rows : int array
        The rows of the design that ``problem`` uses.
    """

    has_fixed_sign: Array
    problem: CurveProblem | None
    rows: Array

    def project_fit(self, fit: InitialFit) -> Array:
        """Find the parameters whose curve best matches the fitted values of ``fit``.

        ``fit`` may come from the model linearized at this fit, and so need not lie on any curve.
        """
        if self.problem is None:
            keeps_signs = np.all((fit.coefficients * self.coefficients > 0) | ~self.has_fixed_sign)
            return fit.coefficients if keeps_signs else self.coefficients
        with _suppress_warnings():
            fitted_values = self.problem.y - fit.residuals[self.rows]
            problem = replace(self.problem, y=fitted_values, scale_floor=fit.scale)
            weights = 1.0 * ~fit.off_line[None, self.rows]
            clipped = np.clip(fit.coefficients, problem.curve.lower, problem.curve.upper)
            points = np.array([clipped, self.coefficients])
            # The linearized fit may flip a fixed sign, which has zero prior density.
            points = points[np.all((points * self.coefficients > 0) | ~self.has_fixed_sign, axis=1)]
            start = points[[problem.compute_sum_of_squares(points, weights).argmin()]]
            return minimize_residuals(
                problem, start, lambda *_: weights, _PROJECTION_MAX_STEPS, _PROJECTION_TOLERANCE
            )[0]


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Ignore the warnings that the user's ``f`` emits at extreme parameter values."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def log_transform_predictors(design: Design) -> Array:
    """Return the predictors, with geometrically spaced columns replaced by their logarithms.

    This keeps the highest doses of a dilution series from counting as high-leverage rows. A zero
    is mapped to one geometric step below the smallest positive value.
    """
    columns = design.predictors.copy()
    for x in columns.T:
        if is_log_spaced(x):
            first, second = np.unique(x[x > 0])[:2]
            x[:] = np.log(np.maximum(x, first**2 / second))
    return columns


def find_curve_fits(
    design: Design,
    curve: Curve,
    has_sigma: bool,
    robust_distances: RobustDistances,
    is_measured: Array,
    scale_floor: float,
) -> list[CurveFit]:
    """Find up to `_MAX_FITS` distinct robust fits of ``curve``, best first.

    The search runs on a small sample of the rows, and its results are refined on a larger one.
    ``has_sigma`` is the user's ``scatter=``, and ``is_measured`` marks the uncensored rows.
    """
    curve.validate_output(design)
    with _suppress_warnings():
        x, y, rng, relative_sds = design.X.T, design.y, create_search_rng(), design.relative_sds
        if design.yerr is not None:
            relative_sds = np.hypot(design.yerr / (median(design.yerr) or 1.0), 1.0) / np.sqrt(2)
        full_problem = CurveProblem.from_curve(curve, x, y, is_measured / relative_sds, scale_floor)
        rows = _sample_rows(design, _SEARCH_ROW_COUNT, rng)
        probes = draw_start_points(full_problem, curve.start, _PROBE_POOL_SIZE, rng)
        full_problem = full_problem.detect_properties(rng.permutation(probes), rows)
        masks = build_trimmed_subsets(log_transform_predictors(design), robust_distances, rows)
        points = search_curve_parameters(full_problem.select_rows(rows), masks, rng)
        points = _drop_leading_nonfinite(full_problem, design, points)

        if design.yerr is not None:
            residuals = y - curve.evaluate_at(x, points[0])
            relative_sds = compute_relative_scales(design.yerr, residuals, has_sigma, scale_floor)
        rows = _sample_rows(design, _REFINEMENT_ROW_COUNT, rng)
        problem = replace(full_problem, inverse_sds=is_measured / relative_sds).select_rows(rows)
        if design.yerr is not None or design.n > _SEARCH_ROW_COUNT:
            # Include p0: it may locate a narrow feature that lies between the sampled rows.
            starts = np.vstack([points[_find_distinct_indices(problem, points)], curve.start])
            points = fit_trimmed_curves(problem, starts)[0]
            points = _drop_leading_nonfinite(full_problem, design, points)
        points = add_deletion_refits(problem, points)
        points, has_fixed_sign = _select_representatives(problem, points)
        has_fixed_sign |= np.isin(curve.names, curve.positive_names) & (points[0] > 0)

        fits: list[CurveFit] = []
        for point, weights in zip(points, _compute_inlier_weights(problem, points), strict=True):
            scale = estimate_residual_sd(problem, point, weights)
            scale = scale if is_measured.sum() > len(point) else compute_robust_scale(y)
            residuals = design.censor_residuals(y - curve.evaluate_at(x, point))
            fits.append(
                CurveFit(point, residuals, scale, relative_sds, has_fixed_sign, problem, rows)
            )
        return fits


def _sample_rows(design: Design, count: int, rng: np.random.Generator) -> Array:
    """Sample about ``count`` row indices, stratified by the first predictor.

    The extremes of every predictor are included, since a curve is first undefined there.
    """
    if design.n <= count:
        return np.arange(design.n)
    order = np.argsort(design.X[:, 0], kind="stable")
    order = order[design.is_uncensored[order]]
    sample = order[((np.arange(count) + rng.random(count)) * len(order) / count).astype(int)]
    return np.unique(np.concatenate([sample, design.X.argmin(axis=0), design.X.argmax(axis=0)]))


def _drop_leading_nonfinite(full_problem: CurveProblem, design: Design, points: Array) -> Array:
    """Drop ``points`` before the first whose curve is finite on all rows; fall back to ``p0``."""
    for k, point in enumerate(points):
        if np.isfinite(full_problem.evaluate_curve(point[None])).all():
            return points[k:]
    curve = full_problem.curve
    is_nonfinite = ~np.isfinite(full_problem.evaluate_curve(curve.start[None])[0])
    if not is_nonfinite.any():
        return curve.start[None]
    with suppress(ArithmeticError):
        curve(full_problem.x, curve.start)  # an exception from f itself is more informative
    raise InputError(
        f"f is not finite at p0 for {describe_rows(design.labels[is_nonfinite])}, and no values "
        "were found at which it is finite for every row. Check f at those rows, or give a p0 at "
        "which it is."
    )


def _compute_inlier_weights(problem: CurveProblem, points: Array) -> Array:
    return 1.0 * compute_trimmed_evidence(problem, problem.compute_abs_residuals(points))[1]


def _find_distinct_indices(problem: CurveProblem, points: Array) -> list[int]:
    """Find the first `_MAX_FITS` points with distinct curves and evidence near that of point 0."""
    abs_residuals = problem.compute_abs_residuals(points)
    log_evidence, is_inlier = compute_trimmed_evidence(problem, abs_residuals)
    min_evidence = log_evidence[0] - _EVIDENCE_MARGIN - _EVIDENCE_MARGIN_PER_ROW * len(problem.y)
    is_eligible = log_evidence >= min_evidence
    indices: list[int] = []
    while is_eligible.any() and len(indices) < _MAX_FITS:
        indices.append(k := int(is_eligible.argmax()))
        is_eligible &= ~is_same_curve(problem, points, points[k], 1.0 * is_inlier[k])
        is_eligible[k] = False
    return indices


def _select_representatives(problem: CurveProblem, points: Array) -> tuple[Array, Array]:
    """Select one point for each distinct curve, and mark the parameters with a fixed sign."""
    hint, weights = problem.curve.start, _compute_inlier_weights(problem, points[:1])[0]
    equivalents = points[is_same_curve(problem, points, points[0], weights)]
    best = equivalents[compute_hint_distances(problem, equivalents, hint).argmin()]
    best = find_nearest_equivalent(problem, best, weights, hint)
    has_fixed_sign = find_fixed_signs(problem, best, weights)
    best = fit_firth_estimate(problem, best, weights, has_fixed_sign)

    others = points[_find_distinct_indices(problem, points)[1:]]
    pairs = zip(others, _compute_inlier_weights(problem, others), strict=True)
    fits = np.array([best, *(find_nearest_equivalent(problem, *pair, best) for pair in pairs)])
    log_evidence = compute_trimmed_evidence(problem, problem.compute_abs_residuals(fits))[0]
    competing_fits = fits[log_evidence > log_evidence[0] - MAX_LOG_LIKELIHOOD_DROP]
    return fits, has_fixed_sign & np.all(competing_fits * best > 0, axis=0)
