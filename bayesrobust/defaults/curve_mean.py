"""A curve as the mean of a spec, with default priors for its parameters."""

from dataclasses import replace

import numpy as np

from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.priors import build_weak_prior
from bayesrobust.model.parameters import NonCenteredScaling
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms.curve import Curve, CurveMean
from bayesrobust.numerics.arrays import Array
from bayesrobust.search.initial.curves.fits import CurveFit

# Under much wider priors, degenerate limits such as cancelling poles would dominate the posterior.
_NORMAL_PRIOR_SD = 3.0  # in multiples of a parameter's magnitude
_LOGNORMAL_PRIOR_SD = 1.2  # 95% of the mass is within a factor of ten
_PINV_RTOL = 1e-6  # singular value cutoff for the normalized Jacobian


def build_curve_mean(
    context: BuildContext, curve: Curve, residual_scale: float, scaling: NonCenteredScaling | None
) -> CurveMean:
    """Build the mean term, with priors centred on the best initial fit (see docs/curves.md)."""
    design, settings, initial_fits = context.design, context.settings, context.initial_fits
    best, effects, is_flat = initial_fits.best, initial_fits.effects, settings.flat_coefficients
    assert isinstance(best, CurveFit)
    context.start_rules.append(lambda fit: {"beta": best.project_fit(fit)})
    centre = best.coefficients
    J = effects.jacobian if effects else curve.compute_jacobian(design.X.T, centre)
    J = J / context.reference_fit.relative_scales[:, None] / residual_scale
    response_scale = max(context.search.response_scale / residual_scale, 1.0)
    prior_sds = _NORMAL_PRIOR_SD * _compute_magnitudes(centre, J, response_scale)
    # With outliers, a non-robust likelihood may favour other signs than the robust fit has.
    has_fixed_sign = best.has_fixed_sign & (
        settings.likelihood.is_robust or not best.off_line.any()
    )
    priors = {}
    for j, name in enumerate(curve.names):
        default = build_weak_prior(centre[j], prior_sds[j], is_flat)
        # A user's prior is truncated to the default's support, so only bounds= may restrict that.
        if has_fixed_sign[j] and not is_flat and name not in context.priors.overrides:
            default = _build_fixed_sign_prior(float(centre[j]))
        priors[name] = context.priors.resolve_prior(
            name, default.truncate_to(curve.lower[j], curve.upper[j])
        )
    prior_sds = np.where(has_fixed_sign, _LOGNORMAL_PRIOR_SD * np.abs(centre), prior_sds)
    mean = CurveMean.from_centre(
        curve, priors, centre, initial_fits.basis.whitening, J, prior_sds, scaling
    )
    # Solving for the linear parameters takes extra calls of f, which are cheap only if batched.
    if (problem := best.problem) and problem.is_batched and not problem.is_linear.all():
        return replace(mean, linear_indices=tuple(np.flatnonzero(problem.is_linear).tolist()))
    return mean


def _compute_magnitudes(centre: Array, J: Array, response_scale: float) -> Array:
    """Compute each parameter's magnitude, which scales its prior.

    This is the largest of its absolute value, its standard error, and the change that moves the
    curve by ``response_scale`` in root mean square. ``J`` and ``response_scale`` are in residual
    standard deviations.
    """
    norms = np.linalg.norm(J, axis=0)
    norms = np.where(norms > 0, norms, np.inf)
    standard_errors = np.linalg.norm(np.linalg.pinv(J / norms, rtol=_PINV_RTOL), axis=1) / norms
    changes = response_scale * np.sqrt(len(J)) / norms
    magnitudes = np.max([np.abs(centre), standard_errors, changes], axis=0)
    return np.where(magnitudes > 0, magnitudes, 1.0)


def _build_fixed_sign_prior(centre: float) -> Prior:
    if centre > 0:
        return Prior("LogNormal", mu=float(np.log(centre)), sigma=_LOGNORMAL_PRIOR_SD)
    return Prior("Normal", mu=centre, sigma=-_NORMAL_PRIOR_SD * centre, upper=0.0)
