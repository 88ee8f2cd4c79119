"""Predictors of the log scale: the ``sigma`` formula, or Normal scores of design columns."""

from collections.abc import Sequence

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.terms.scale_trend import NormalScore
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.scale import median

TREND_PRIOR_SCALE = 0.15  # of the prior on the slope of the log scale on a Normal score
# Prior scales for the sigma formula: per dummy variable, and per sd of a numeric column.
_DUMMY_PRIOR_SCALE, _NUMERIC_PRIOR_SCALE = 2.5, 1.5
_MAX_SCORES = 5
_SCORE_SAMPLE_ROWS, _TREND_SAMPLE_ROWS = 20_000, 2000
_LOG_ABS_MEAN, _LOG_ABS_SD = -0.635, 1.11  # of log |z| for a standard Normal z
# This multiple of this quantile is added to the absolute residuals before taking logarithms.
_LOG_OFFSET_MULTIPLE, _LOG_OFFSET_QUANTILE = 0.01, 0.6
_MIN_TREND_CHI_SQUARED = 10  # plus 2 per column, for a trend to be significant


def select_trend_scores(design: Design, fit: InitialFit, mask: Array) -> list[NormalScore]:
    """Build a Normal score for each numeric predictor and dummy variable.

    If there are over `_MAX_SCORES`, use the fitted value and those most strongly associated with
    the absolute residuals. ``fit`` is a fit to the rows in ``mask``.
    """
    k, p = len(design.predictor_names), len(design.terms)
    rows = thin_evenly(np.arange(len(fit.z_scores)), _SCORE_SAMPLE_ROWS)
    X, predictors = (x[np.flatnonzero(mask)[rows]] for x in (design.X, design.predictors))
    sources: list[tuple[str, Array, Array, bool]] = [
        (name, predictors[:, j], np.eye(1, k, j)[0], False)
        for j, name in enumerate(design.predictor_names)
    ]
    sources += [
        (term, X[:, j], np.eye(1, p, j)[0], True)
        for j, term in enumerate(design.terms)
        if term not in design.predictor_names and len(np.unique(X[:, j])) == 2
    ]
    if len(sources) > _MAX_SCORES:
        is_inlier = ~fit.off_line[rows]
        values = np.array([source[1][is_inlier] for source in sources])
        abs_z = np.abs(fit.z_scores[rows][is_inlier])
        values, abs_z = values - values.mean(axis=1, keepdims=True), abs_z - abs_z.mean()
        z_statistics = np.abs(values @ abs_z) / np.sqrt(
            np.square(values) @ np.square(abs_z) + 1e-300
        )
        strongest = np.argsort(-z_statistics)[: _MAX_SCORES - 1]
        is_significant = z_statistics[strongest] > np.sqrt(2 * np.log(len(sources))) + 0.5
        sources = [sources[j] for j in np.sort(strongest[is_significant])]
        if p:
            sources.append(("fitted value", X @ fit.coefficients, fit.coefficients, True))
    scores = [NormalScore.from_values(*source) for source in sources]
    return [score for score in scores if len(score.knots) > 1]


def compute_sigma_formula_scaling(design: Design) -> tuple[Array, Array]:
    """Compute the origin and the default prior scale of each column of the ``sigma`` formula."""
    assert design.scale_X is not None
    Z = design.scale_X[:, 1:]
    is_dummy, sds = np.all((Z == 0) | (Z == 1), axis=0), Z.std(axis=0)
    prior_scales = np.where(
        is_dummy, _DUMMY_PRIOR_SCALE, _NUMERIC_PRIOR_SCALE / np.where(sds > 0, sds, 1.0)
    )
    return np.where(is_dummy, 0.0, median(Z.T)), prior_scales


def build_log_scale_matrix(
    design: Design, scores: Sequence[NormalScore], scatter: bool
) -> tuple[Array, Array]:
    """Build the log scale's design matrix, and the prior scales of its non-constant columns."""
    columns = [np.ones((design.n, int(scatter)))]
    prior_scales = np.full(len(scores), TREND_PRIOR_SCALE)
    if design.scale_X is not None:
        origin, prior_scales = compute_sigma_formula_scaling(design)
        columns.append(design.scale_X[:, 1:] - origin)
    return np.column_stack([*columns, *(score(design) for score in scores)]), prior_scales


def estimate_scale_trend(Z: Array, residuals: Array, mask: Array) -> Array | None:
    """Regress ``log |residuals|`` on ``Z``, whose first column is ones, for the rows in ``mask``.

    Return the coefficients of the log scale, or None if the trend is not significant.
    """
    rows = thin_evenly(np.flatnonzero(mask), _TREND_SAMPLE_ROWS)
    Z, abs_residuals = Z[rows], np.abs(residuals[rows])
    offset = _LOG_OFFSET_MULTIPLE * np.quantile(abs_residuals, _LOG_OFFSET_QUANTILE)
    log_scales = np.log(abs_residuals + offset + 1e-300) - _LOG_ABS_MEAN
    trend = compute_wls_step(Z, log_scales[None], np.ones((1, len(rows))))[0]
    chi_squared = np.var(Z @ trend) * len(rows) / _LOG_ABS_SD**2
    return trend if chi_squared > _MIN_TREND_CHI_SQUARED + 2 * Z.shape[1] else None
