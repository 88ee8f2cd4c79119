"""Nonlinear least squares, with squared or Cauchy loss."""

import numpy as np

from bayesrobust.data import Design
from bayesrobust.estimators.fit_summary import FitSummary, estimate_cluster_errors
from bayesrobust.estimators.m_estimators import CAUCHY_C
from bayesrobust.estimators.problem import REJECTION_DISTANCE
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import compute_mad_about_zero, compute_rounding_floor

_MIN_RELATIVE_SD = 1e-6  # the floor on a row's sd, relative to the largest


def fit_curve_by_loss(design: Design, curve: Curve, start: Array, robust: bool) -> FitSummary:
    """Fit ``curve`` by least squares or, if ``robust``, with Cauchy loss.

    The scale of the Cauchy loss is fixed at the MAD of the residuals at ``start``.
    """
    from scipy.optimize import least_squares

    x, sds = design.X.T, design.relative_sds if design.yerr is None else design.yerr
    sds = np.maximum(sds, _MIN_RELATIVE_SD * sds.max(initial=1e-300))

    def compute_residuals(parameters: Array) -> Array:
        return (curve.evaluate_at(x, parameters) - design.y) / sds

    def compute_jacobian(parameters: Array) -> Array:
        return curve.compute_jacobian(x, parameters) / sds[:, None]

    scale = max(
        float(compute_mad_about_zero(compute_residuals(start))),
        compute_rounding_floor(design.y / sds),
    )
    loss_options = {"loss": "cauchy", "f_scale": CAUCHY_C * scale} if robust else {}
    bounds = curve.lower, curve.upper
    fit = least_squares(
        compute_residuals, start, compute_jacobian, bounds, x_scale="jac", gtol=None, **loss_options
    )
    residuals, residual_df = compute_residuals(fit.x), max(design.n - len(start), 1)
    weights, rejected = np.ones(design.n), np.zeros(design.n, bool)
    if robust:
        weights = 1 / (1 + np.square(residuals / (CAUCHY_C * scale)))
        rejected = np.abs(residuals) > REJECTION_DISTANCE * scale
    mean_psi_slope = np.mean(weights * (2 * weights - 1))
    # Huber's (1981) covariance, which for least squares is the usual one.
    effective_sd = np.linalg.norm(weights * residuals) / np.sqrt(residual_df) / mean_psi_slope
    norms = np.linalg.norm(J := compute_jacobian(fit.x), axis=0) + 1e-300
    standard_errors = abs(effective_sd) * np.linalg.norm(np.linalg.pinv(J / norms), axis=1) / norms
    degrees_of_freedom: Array | float = residual_df
    if design.cluster is not None:
        information = np.full(design.n, abs(mean_psi_slope))
        standard_errors, degrees_of_freedom = estimate_cluster_errors(
            J, weights * residuals, information, design.cluster
        )
    return FitSummary.from_standard_errors(
        fit.x, standard_errors, rejected, fit.success, degrees_of_freedom
    )
