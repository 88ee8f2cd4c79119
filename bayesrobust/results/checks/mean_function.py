"""Checks on the mean function: curvature, mixtures of regressions, and least-squares agreement."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.scale import standardize_columns
from bayesrobust.results.checks.context import CheckContext, Note

# Fractions of the residual variance that curvature must explain for a caution, and for a note.
_CURVATURE_CAUTION_FRACTION, _CURVATURE_NOTE_FRACTION = 1 / 3, 0.15
_CURVATURE_SIGNIFICANCE = 1e-3  # Bonferroni-corrected over the predictors
# The test thins the inliers to the larger of a fixed count and a count per coefficient.
_CURVATURE_ROWS, _CURVATURE_ROWS_PER_COEFFICIENT = 2000, 20
_MIN_CURVATURE_DOF = 8  # residual degrees of freedom needed for the test
_CURVATURE_DOF_CORRECTION = 6  # added to the rank in the statistic's small-sample correction
_MAX_PREDICTOR_Z = 4  # a row further out in a predictor would alone determine its powers
_COLLINEARITY_TOLERANCE = 1e-6  # relative norm below which a power is already in the model

# Two regressions are reported if they leave less than this fraction of the residual variance.
# On Normal noise they leave 0.36.
_MAX_MIXTURE_RESIDUAL_FRACTION = 0.06
_MAX_MIXTURE_ROWS = 500  # the inliers are thinned to this count
_MIN_MIXTURE_ROWS_PER_COEFFICIENT = 10
_MIN_MIXTURE_DISTINCT_RESPONSES = 10  # a response with fewer distinct values is not checked
_MIXTURE_ITERATIONS = 4
_MAX_MIXTURE_START_PREDICTORS = 4  # leading predictors that each give a starting partition
_MAX_MIXTURE_IMBALANCE = 0.25  # distance of a component's fraction of the rows from one half

_MIN_LEAST_SQUARES_Z = 2.0  # standard errors by which least squares must differ for a note


def check_curvature(context: CheckContext) -> Iterator[str]:
    """Report a predictor whose square and cube explain much of the residual variance."""
    fraction, name = _find_strongest_curvature(context)
    if fraction > _CURVATURE_NOTE_FRACTION:
        remedy = "Try another curve."
        if not context.design.is_curve:
            remedy = f"Try s({name}) in the formula, or a transformation."
        text = (
            f"The mean looks curved in {name}: quadratic and cubic terms would explain "
            f"{fraction:.0%} of the residual variance. {remedy}"
        )
        yield text if fraction > _CURVATURE_CAUTION_FRACTION else Note(text)


def _find_strongest_curvature(context: CheckContext) -> tuple[float, str]:
    """Return the largest significant partial R² of a predictor's square and cube, and its name.

    Significance uses heteroscedasticity-robust standard errors. The R² is 0 if none is significant.
    """
    design, rank, k = context.design, context.basis.rank, len(context.design.predictor_names)
    max_rows = max(_CURVATURE_ROWS, _CURVATURE_ROWS_PER_COEFFICIENT * rank)
    rows = thin_evenly(np.flatnonzero(context.measured_inlier_mask), max_rows)
    if k == 0 or context.is_exact or len(rows) < rank + _MIN_CURVATURE_DOF or design.xerr:
        return 0.0, ""
    x = standardize_columns(design.predictors[rows])
    # Far rows are left out: if they were only clipped, they would still tilt the linear terms.
    is_central = np.abs(x).max(axis=1) <= _MAX_PREDICTOR_Z
    if is_central.sum() >= max(len(rows) / 2, rank + _MIN_CURVATURE_DOF):
        rows, x = rows[is_central], x[is_central]
    x, sqrt_weights = x.clip(-_MAX_PREDICTOR_Z, _MAX_PREDICTOR_Z), context.sqrt_weights[rows, None]
    columns = np.column_stack([x**2, x**3, context.residuals[rows]]) * sqrt_weights
    Q = context.basis.Q[rows] * sqrt_weights
    orthogonal = columns - Q @ np.linalg.lstsq(Q.T @ Q, Q.T @ columns)[0]
    squares, cubes, residuals = orthogonal[:, :k].T, orthogonal[:, k:-1].T, orthogonal[:, -1]
    square_norms, cube_norms = np.linalg.norm(columns[:, :-1], axis=0).reshape(2, k, 1)

    squares = _normalize_rows(squares, square_norms)
    cubes = _normalize_rows(cubes - squares * np.vecdot(squares, cubes)[:, None], cube_norms)
    directions = np.array([squares, cubes])
    effects = directions @ residuals
    fractions = np.square(effects).sum(axis=0) / (residuals @ residuals + 1e-300)
    remainders = residuals - np.einsum("bk,bkn->kn", effects, directions)
    standard_errors = np.sqrt(np.vecdot(np.square(directions), np.square(remainders)) + 1e-300)
    correction = 1 - (rank + _CURVATURE_DOF_CORRECTION) / len(rows)
    statistics = np.hypot(*(effects / standard_errors)) * correction
    is_significant = statistics > 1 - ndtri(_CURVATURE_SIGNIFICANCE / k)
    j = int((fractions * is_significant).argmax())
    return float(fractions[j] * is_significant[j]), design.predictor_names[j]


def _normalize_rows(vectors: Array, reference_norms: Array) -> Array:
    """Scale each row to unit norm, or to zero if it is negligible beside ``reference_norms``."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(norms > _COLLINEARITY_TOLERANCE * reference_norms, norms, np.inf)


def check_regression_mixture(context: CheckContext) -> Iterator[str]:
    """Report inliers that follow two regressions, found by alternating assignment and refitting."""
    design, basis = context.design, context.basis
    rows = thin_evenly(np.flatnonzero(context.measured_inlier_mask), _MAX_MIXTURE_ROWS)
    if (
        not context.spec.mean.is_linear
        or context.is_exact
        or len(np.unique(design.y[rows])) < _MIN_MIXTURE_DISTINCT_RESPONSES
        or len(rows) < _MIN_MIXTURE_ROWS_PER_COEFFICIENT * basis.rank
    ):
        return
    Q, z = basis.Q[rows] / context.scale[rows, None], (context.residuals / context.scale)[rows]
    # One start has parallel regressions; in each of the others they cross along one predictor.
    predictors = standardize_columns(design.predictors[rows, :_MAX_MIXTURE_START_PREDICTORS])
    starts = np.vstack([np.ones(len(z)), predictors.T])
    is_first_component = starts * z > 0
    for _ in range(_MIXTURE_ITERATIONS):
        weights = np.vstack([is_first_component, ~is_first_component]) + 1e-9
        steps = compute_wls_step(Q, np.broadcast_to(z, weights.shape), weights)
        squares = np.square(z - steps @ Q.T).reshape(2, len(starts), -1)
        is_first_component = squares[0] < squares[1]
    unexplained = squares.min(axis=0).sum(axis=1) / (z @ z)
    unexplained[np.abs(is_first_component.mean(axis=1) - 0.5) > _MAX_MIXTURE_IMBALANCE] = 1.0
    if unexplained[best := int(unexplained.argmin())] < _MAX_MIXTURE_RESIDUAL_FRACTION:
        changes = steps.reshape(2, len(starts), -1)[:, best] @ basis.to_coefficients.T
        j = int(np.argmax(np.abs(changes[0] - changes[1]) / context.coefficient_sds))
        low, high = np.sort(context.draws["beta"][:, j].mean() + changes[:, j])
        yield (
            "The data may come from two populations: the inliers follow two regressions, with "
            f"{context.coefficient_names[j]} = {low:.3g} and {high:.3g}, and the fit lies between "
            "them. If a variable distinguishes the populations, add it to the formula."
        )


def check_least_squares_agreement(context: CheckContext) -> Iterator[str]:
    """Report the coefficient on which least squares differs most, with the likely reason."""
    design, basis, names = context.design, context.basis, context.coefficient_names
    if (
        not (context.is_wls_applicable and context.spec.likelihood.is_robust)
        or context.residual_dof < 2
        or context.is_exact
    ):
        return
    weights = 1 / np.square(design.relative_sds if design.yerr is None else context.scale)
    weights = np.array([weights, weights * ~context.is_flagged])
    steps = compute_wls_step(basis.Q, np.broadcast_to(context.residuals, weights.shape), weights)
    all_rows_shift, inlier_shift = steps @ basis.to_coefficients.T
    # Shifts are scaled by the larger of the posterior sd and the inliers' least-squares error.
    rms = np.sqrt(np.average(np.square(context.residuals), weights=weights[1] + 1e-300))
    standard_errors = rms * np.linalg.norm(basis.to_coefficients, axis=1) / np.sqrt(design.n)
    z = np.abs(all_rows_shift) / np.maximum(standard_errors, context.coefficient_sds)
    if len(names) > 1:
        z *= context.is_slope
    if z[j := int(z.argmax())] < _MIN_LEAST_SQUARES_Z:
        return
    estimate = context.draws["beta"][:, j].mean()
    if abs(inlier_shift[j]) < abs(all_rows_shift[j]) / 2:
        reason = "it is influenced by the flagged outliers"
    elif context.settings.priors:
        reason = "it has no priors"
    else:
        reason = "it weights the rows differently"
    yield (
        f"Least squares gives {names[j]} = {estimate + all_rows_shift[j]:.3g}, not "
        f"{estimate:.3g}, because {reason}."
    )
