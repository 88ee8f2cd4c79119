"""Reconstruction of the initial fit of a format 1 file, which its diagnostics depend on."""

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.priors import Prior
from bayesrobust.model.settings import Settings
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.irls import run_irls
from bayesrobust.numerics.mixture_em import NormalUniformEm
from bayesrobust.numerics.scale import (
    compute_mad,
    compute_mad_about_zero,
    compute_relative_scales,
    compute_rounding_floor,
    compute_scale_floor,
    median,
)
from bayesrobust.numerics.starts import fit_lad_subsets
from bayesrobust.storage.version_1.pooling import subtract_group_effects

# Beyond this many MADs from a predictor's median, a row's weight decays with this exponent.
_LEVERAGE_THRESHOLD, _LEVERAGE_EXPONENT = 10, -8.0
# The Uniform component's width is a multiple of the range between two residual quantiles, and at
# most a multiple of the residual scale.
_WIDTH_QUANTILES, _WIDTH_MULTIPLIER, _MAX_WIDTH_RATIO = (0.03, 0.97), 1.1, 16
_START_INLIER_FRACTION = 0.9


def rebuild_initial_fit(
    design: Design, settings: Settings, priors: list[list[Prior]], best_draw: Array
) -> tuple[InitialFit, Basis]:
    """Recover the initial fit from the default priors, whose locations and scale it determined.

    Values whose priors the user replaced are estimated by EM, starting from ``best_draw``.
    """
    curve, user_priors, is_uncensored = settings.curve, dict(settings.priors), design.is_uncensored
    is_default = [
        not settings.flat_coefficients and name not in user_priors
        for name in (curve.names if curve else design.terms)
    ]
    centre = np.where(is_default, [p.arguments.get("mu", 0.0) for p in priors[0]], best_draw)
    matrix = curve.compute_jacobian(design.X.T, centre) if curve else design.X
    basis = build_orthogonal_basis(matrix, _compute_leverage_weights(design.predictors))
    min_scale = (
        compute_scale_floor(design.y[is_uncensored])
        if design.yerr is None
        else compute_rounding_floor(design.y)
    )

    y, relative_scales = design.y, np.ones(design.n)
    for group in design.groups:
        y = subtract_group_effects(basis.Q, y, group.codes, is_uncensored, min_scale)
    residuals = y - (curve.evaluate_at(design.X.T, centre) if curve else design.X @ centre)
    if design.yerr is not None:
        lad_residuals = y - basis.Q @ fit_lad_subsets(basis.Q, y, is_uncensored[None], min_scale)[0]
        relative_scales = compute_relative_scales(
            design.yerr, residuals if curve else lad_residuals, settings.scatter, min_scale
        )

    scale = (
        priors[1][0].arguments.get("beta")
        if settings.scatter and "sigma" not in user_priors
        else None
    )
    if scale is None or not all(is_default):
        step, em_scale = _fit_mixture_em(
            basis.Q / relative_scales[:, None],
            residuals / relative_scales,
            is_uncensored,
            min_scale,
        )
        if not all(is_default):
            centre = centre if curve else centre + basis.to_coefficients @ step
            residuals = residuals - basis.Q @ step
        typical_error = 0.0 if design.yerr is None else float(median(design.yerr / relative_scales))
        residual_scale = max(float(compute_mad_about_zero(residuals[is_uncensored])), min_scale)
        scale = scale or max(residual_scale if curve else em_scale, typical_error)
    return InitialFit(centre, design.censor_residuals(residuals), scale, relative_scales), basis


def _compute_leverage_weights(predictors: Array) -> Array:
    """Downweight extreme rows, so that a placeholder value cannot dominate the basis."""
    units = _LEVERAGE_THRESHOLD * compute_mad(predictors.T)
    distances = np.abs(predictors - median(predictors.T))[:, units > 0] / units[units > 0]
    return np.clip(distances.max(axis=1, initial=0.0), 1.0, 1e30) ** _LEVERAGE_EXPONENT


def _fit_mixture_em(
    Q: Array, y: Array, is_uncensored: Array, min_scale: float
) -> tuple[Array, float]:
    """Fit a Normal-Uniform mixture regression, and return its coefficients and inlier scale."""
    start = fit_lad_subsets(Q, y, is_uncensored[None], min_scale)
    residuals = (y - Q @ start[0])[is_uncensored]
    scale = compute_mad_about_zero(residuals[None])
    width = np.ptp(np.quantile(residuals, _WIDTH_QUANTILES))
    weights = NormalUniformEm(
        scale,
        np.array([_START_INLIER_FRACTION]),
        min(_WIDTH_MULTIPLIER * width, _MAX_WIDTH_RATIO * scale[0]),
        min_scale,
        min_width_ratio=10.0,
        ddof=Q.shape[1],
        row_mask=is_uncensored[None],
    )
    path = run_irls(Q, y, start, weights, tol=0.01, max_iter=16)
    return path.coefficients[0], float(path.scale[0])
