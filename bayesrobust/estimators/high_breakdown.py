"""S, MM and RANSAC: estimators that search many starts, and so resist high-leverage outliers."""

from dataclasses import replace

import numpy as np

from bayesrobust.errors import InputError
from bayesrobust.estimators.losses import Biweight, TruncatedLoss
from bayesrobust.estimators.m_estimators import BIWEIGHT_C, minimize_loss
from bayesrobust.estimators.options import EstimatorOptions
from bayesrobust.estimators.problem import RegressionProblem, Solution, compute_rms
from bayesrobust.estimators.tuning import compute_breakdown_point, find_c_for_breakdown
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.irls import run_irls
from bayesrobust.numerics.scale import MAD_TO_SD
from bayesrobust.numerics.starts import (
    build_trimmed_subsets,
    fit_elemental_subsets,
    fit_lad_subsets,
    run_concentration_step,
    select_search_rows,
)

RANSAC_C = 3.0  # the default half-width of the consensus band, in residual scales
_MAX_BREAKDOWN = 0.501  # 0.5, with a tolerance for the numerical integral
_INITIAL_SCALE_STEPS = 3  # Newton steps on the M-scale before the first IRLS step
# With fewer rows per coefficient, the sandwich covariance of S is too small, so it is bootstrapped.
_SANDWICH_ROWS_PER_TERM = 500
# The number of elemental subsets is _MIN_SUBSETS + _SUBSET_BUDGET / p^3, up to _MAX_SUBSETS.
_MIN_SUBSETS, _MAX_SUBSETS, _SUBSET_BUDGET = 10, 500, 2 * 10**7

# Fast S. A stage keeps the larger of its minimum count and its budget over the number of rows.
_MIN_SCREENED, _SCREENING_BUDGET = 30, 30_000
_MIN_REFINED, _REFINEMENT_BUDGET = 5, 2_000
_SCREENING_STEPS, _REFINEMENT_STEPS, _FULL_DATA_STEPS = 2, 25, 4  # IRLS steps in each stage
_SEARCH_TOLERANCE = 1e-3  # the IRLS tolerance in all stages


class MScale:
    """The S-estimator's weight function, at the s solving sum rho(r / s) = (n - p) E rho(Z).

    Each call takes one Newton step in log s, so that scale and coefficients converge together.
    """

    def __init__(self, loss: Biweight, problem: RegressionProblem, residuals: Array) -> None:
        self._loss, self._scale_floor = loss, problem.scale_floor
        row_count = residuals.shape[1]
        self._target = compute_breakdown_point(loss.c) * max(row_count - problem.rank, 0.5)
        # At most `_target` rows can have |r| > c * s, so this order statistic is near c * s.
        order_index = min(row_count - 1, int(row_count - self._target))
        order_statistic = np.sort(np.abs(residuals), axis=1)[:, order_index]
        self.scale = np.maximum(MAD_TO_SD * order_statistic, self._scale_floor)
        for _ in range(_INITIAL_SCALE_STEPS):
            self._update_scale(residuals)

    def __call__(self, residuals: Array) -> tuple[Array, Array]:
        self._update_scale(residuals)
        return self._loss.weight(residuals / self.scale[:, None]), self.scale

    def _update_scale(self, residuals: Array) -> None:
        sqrt_weight = self._loss.compute_sqrt_weight(residuals / self.scale[:, None])
        weight = sqrt_weight * sqrt_weight
        unsaturated = np.vecdot(weight, sqrt_weight)
        excess = residuals.shape[1] - unsaturated - self._target
        # With w = sqrt_weight, rho = 1 - w**3 and -d rho / d log s = 6 * (w**2 - w**3).
        slope = 6 * (weight.sum(axis=1) - unsaturated)
        step = excess / np.maximum(slope, 2 * np.abs(excess) + 1e-300)
        self.scale = np.maximum(self.scale * np.exp(step), self._scale_floor)


def fit_s(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    """Fit the S-estimator, which minimises the biweight M-scale (Rousseeuw and Yohai 1984)."""
    loss = options.build_tuned_loss(Biweight, find_c_for_breakdown(options.breakdown or 0.5))
    breakdown = compute_breakdown_point(loss.c)
    if breakdown > _MAX_BREAKDOWN:
        raise InputError(
            f"c={loss.c:.3g} implies a breakdown point of {breakdown:.3g}, but the highest is "
            "0.5. Use breakdown <= 0.5, c >= 1.548, or efficiency >= 0.287."
        )
    if options.start is None:
        start = _search_fast_s(problem, loss, options)
    else:
        start = problem.to_coordinates(options.start)
    result = problem.run_irls(
        start, MScale(loss, problem, problem.y - start @ problem.Q.T), options
    )
    u = result.residuals[0] / result.scale[0]
    # The derivative of the normalized rho is 6 * psi / c**2.
    slope = 6 / loss.c**2 * (loss.psi(u) @ u)
    influence = np.zeros(problem.n)
    if result.scale[0] > problem.scale_floor and slope > 0:
        influence = (loss.compute_normalized_rho(u) - breakdown) / slope
    return Solution(
        result,
        loss,
        {"c": loss.c, "breakdown": breakdown},
        scale_influence=influence,
        needs_bootstrap=problem.n < _SANDWICH_ROWS_PER_TERM * problem.rank,
    )


def fit_mm(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    """Fit the MM-estimator: an M-estimator from the S fit, at the S-scale (Yohai 1987)."""
    s_fit = _fit_initial_s(problem, options)
    loss = options.loss or options.build_tuned_loss(Biweight, BIWEIGHT_C)
    fixed_scale_options = replace(options, scale=options.scale or s_fit.scale)
    final = minimize_loss(problem, loss, s_fit.irls_result.coefficients, fixed_scale_options)
    return replace(
        final,
        irls_result=replace(
            final.irls_result, converged=final.irls_result.converged & s_fit.irls_result.converged
        ),
        tuning=final.tuning | {"breakdown": s_fit.tuning["breakdown"]},
        scale_influence=None if options.scale else s_fit.scale_influence,
    )


def fit_ransac(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    """Fit least squares to the largest consensus set (Fischler and Bolles 1981)."""
    loss = options.build_tuned_loss(TruncatedLoss, RANSAC_C)
    scale = options.scale or _estimate_inlier_scale(problem, options.seed)
    Q, y, fits = _generate_candidates(problem, options)
    u = (y - fits @ Q.T) / scale
    # Among equally large consensus sets, choose the one with the smallest loss.
    best = np.lexsort((loss.rho(u).sum(axis=1), -loss.weight(u).sum(axis=1)))[:1]
    solution = minimize_loss(problem, loss, fits[best], replace(options, scale=scale))
    return replace(solution, rejected=solution.irls_result.weights[0] == 0, needs_bootstrap=True)


def _estimate_inlier_scale(problem: RegressionProblem, seed: int) -> float:
    """Estimate the sd of the rows near the S fit; the S-scale itself is inflated by outliers."""
    s_fit = _fit_initial_s(problem, EstimatorOptions(seed=seed))
    is_inlier = np.abs(s_fit.standardized_residuals) <= RANSAC_C
    inlier_residuals = s_fit.irls_result.residuals[0, is_inlier]
    return max(
        compute_rms(inlier_residuals, max(len(inlier_residuals) - problem.rank, 1)),
        problem.scale_floor,
    )


def _fit_initial_s(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    # The S-scale is at its minimum, so its error is the square of the coefficients' error.
    return fit_s(problem, replace(options, c=None, efficiency=None, tol=options.tol**0.5))


def _generate_candidates(
    problem: RegressionProblem, options: EstimatorOptions
) -> tuple[Array, Array, Array]:
    """Return ``Q`` and ``y`` on the search rows, and fits to trimmed and elemental subsets."""
    rng = np.random.default_rng(options.seed)
    rows = select_search_rows(problem.Q, rng)
    Q, y = problem.Q[rows], problem.y[rows]
    masks = build_trimmed_subsets(problem.predictors, problem.robust_distances, rows)
    trimmed = fit_lad_subsets(Q, y, masks, problem.scale_floor)
    concentrated = run_concentration_step(Q, y, trimmed, _compute_coverage(Q))
    # With many columns hardly any elemental subset is free of outliers, and each costs p^3.
    subset_count = min(_MAX_SUBSETS, _MIN_SUBSETS + _SUBSET_BUDGET // problem.rank**3)
    elemental = fit_elemental_subsets(Q, y, trimmed[0], subset_count, rng)
    return Q, y, np.vstack([trimmed, concentrated, elemental])


def _compute_coverage(Q: Array) -> int:
    """Return ``(n + p + 1) // 2``, the subset size with the highest breakdown point."""
    return min(len(Q), (sum(Q.shape) + 1) // 2)


def _search_fast_s(problem: RegressionProblem, loss: Biweight, options: EstimatorOptions) -> Array:
    """Find the start with the smallest M-scale, by Salibian-Barrera and Yohai's fast S."""

    def refine_fits(Q: Array, y: Array, fits: Array, step_count: int, keep_count: int) -> Array:
        m_scale = MScale(loss, problem, y - fits @ Q.T)
        result = run_irls(Q, y, fits, m_scale, tol=_SEARCH_TOLERANCE, max_iter=step_count)
        # The loss breaks ties between fits whose scales equal the floor.
        u = result.residuals / result.scale[:, None]
        total_loss = loss.compute_normalized_rho(u).sum(axis=1)
        return result.coefficients[np.lexsort((total_loss, result.scale))[:keep_count]]

    Q, y, fits = _generate_candidates(problem, options)
    median_residual = np.sort(np.abs(y - fits @ Q.T), axis=1)[:, _compute_coverage(Q) - 1]
    screened_count = max(_MIN_SCREENED, _SCREENING_BUDGET // len(Q))
    fits = fits[np.argsort(median_residual, kind="stable")[:screened_count]]
    fits = refine_fits(
        Q, y, fits, _SCREENING_STEPS, max(_MIN_REFINED, _REFINEMENT_BUDGET // len(Q))
    )
    fits = refine_fits(Q, y, fits, _REFINEMENT_STEPS, _MIN_REFINED)
    if len(Q) < problem.n:
        # A sample may rank distinct fits wrongly, so they are compared on all rows.
        scale = MScale(loss, problem, y - fits[:1] @ Q.T).scale
        is_duplicate = np.abs(fits[:, None] - fits).max(axis=2) < scale / 2
        fits = fits[~np.tril(is_duplicate, -1).any(axis=1)]
        if len(fits) > 1:
            fits = refine_fits(problem.Q, problem.y, fits, _FULL_DATA_STEPS, keep_count=1)
    return fits[:1]
