"""The Gaussian or plain model, with each row weighted by its probability of being an inlier."""

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.modes import DEFAULT_MODE_TOLERANCE, find_modes
from bayesrobust.inference.newton import Mode
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.plain_spec import build_plain_spec
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.fitted import compute_fitted_family, compute_fitted_mean

MIN_INLIER_WEIGHT = 1e-3  # a row with a lower inlier probability is excluded
_MIN_ETA = -30  # lower limit of a GLM's linear predictor when matching the nominal family
_SATURATION_SHRINKAGE = 0.5  # moves a response off its bounds before the link is applied


def compute_inlier_weights(outlier_probability: Array) -> Array:
    return np.where(outlier_probability < 1 - MIN_INLIER_WEIGHT, 1 - outlier_probability, 0.0)


def fit_inlier_model(
    noise_model: Posterior, point: Array, weights: Array, tol: float = DEFAULT_MODE_TOLERANCE
) -> tuple[Posterior, list[Mode]]:
    """Build the plain posterior with row ``weights``, and find its modes.

    The search starts at ``point``, which holds the noise model's constrained parameters.
    """
    is_censored = not noise_model.design.is_uncensored.all()
    spec = build_plain_spec(noise_model.spec, is_censored)
    start = noise_model.layout.split_values(point)
    if spec.noise_scale.sigma is not None:
        start["sigma"] = _estimate_sigma(noise_model, point, weights)
    dispersion, likelihood = 1.0, noise_model.spec.likelihood
    if (
        isinstance(likelihood, GlmLikelihood)
        and likelihood.family.overdispersion_name
        and not is_censored
    ):
        dispersion, step = _match_nominal_family(noise_model, likelihood, point, weights)
        start["beta"] = start["beta"] + step
    posterior = Posterior(noise_model.design, spec).with_weights(weights, dispersion)
    return posterior, find_modes(posterior, spec.layout.compute_start_point(start)[None], tol)


def _estimate_sigma(noise_model: Posterior, point: Array, weights: Array) -> Array:
    """Return the larger of the noise model's sigma and the weighted root mean square residual."""
    design, sigma = noise_model.design, noise_model.layout.split_values(point)["sigma"]
    residuals = noise_model.columns["y"] - compute_fitted_mean(noise_model, point[None])
    residuals = np.where(weights > 0, design.censor_residuals(residuals), 0.0) / design.relative_sds
    variance = np.average(np.square(residuals), weights=weights + 1e-300)
    if design.yerr is not None:
        variance -= np.mean(np.square(design.yerr))
    return np.maximum(sigma, np.sqrt(max(variance, 0.0)) * design.unit_weight_scale)


def _match_nominal_family(
    noise_model: Posterior, likelihood: GlmLikelihood, point: Array, weights: Array
) -> tuple[float, Array]:
    """Compute the overdispersion relative to the nominal family, and a step for the start.

    Dividing the nominal log likelihood by the overdispersion gives a quasi-likelihood. It has the
    same maximum-likelihood estimate, and the correct weight relative to priors and group effects.

    An overdispersed fit can predict far above every response at a high-leverage row, where the
    nominal family would overflow. The linear predictor is therefore capped at the largest inlier,
    and the step in ``beta`` removes the excess by shrinking the predictor toward its median.
    """
    design = noise_model.design
    family, predictor = compute_fitted_family(noise_model, likelihood, point[None])
    nominal = family.to_nominal().with_trials(design)
    saturated = family.compute_saturated_eta(design.y, _SATURATION_SHRINKAGE)
    capped = predictor.clip(_MIN_ETA, saturated[weights > 0].max(initial=_MIN_ETA))
    mean = noise_model.spec.mean
    ratios = family.compute_relative_variance(capped) / nominal.compute_relative_variance(capped)
    excess = np.where(weights > 0, np.maximum(predictor - capped, 0.0), 0.0)
    step = np.zeros(mean.coefficients.size)
    if excess.any() and mean.is_linear:
        deviations = design.X @ noise_model.layout.split_values(point)["beta"]
        deviations -= np.median(deviations)
        shrinkage = np.max(excess / np.maximum(deviations, excess + 1e-300))
        step = np.linalg.lstsq(design.X, -shrinkage * deviations)[0]
    return float(np.average(ratios, weights=weights + 1e-300)), step
