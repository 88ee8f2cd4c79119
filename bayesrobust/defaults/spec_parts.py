"""Builders for the parts of a spec, with data-scaled default priors and start values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.curve_mean import build_curve_mean
from bayesrobust.defaults.priors import build_linear_mean
from bayesrobust.model.initial_fit import OUTLIER_Z_THRESHOLD, InitialFit
from bayesrobust.model.measurement.autocorrelation import Autocorrelation, find_predecessors
from bayesrobust.model.measurement.noise_scale import NoiseScale
from bayesrobust.model.parameters import (
    AuxiliaryCoefficients,
    Coefficients,
    NonCenteredScaling,
    Parameter,
)
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms import Mean, Term
from bayesrobust.model.terms.linear import ScaleFormula
from bayesrobust.model.terms.population import PopulationSd
from bayesrobust.model.terms.scale_trend import NormalScore, ScaleTrend
from bayesrobust.model.terms.weights import Weights
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import compute_robust_correlation, median
from bayesrobust.search.candidates.em import TREND_NU
from bayesrobust.search.candidates.scale_columns import (
    TREND_PRIOR_SCALE,
    compute_sigma_formula_scaling,
)

# To avoid a funnel, coefficients are sampled in multiples of sigma if there are at most this many
# rows per coefficient, or if the coefficients are so many that their posterior volume would put the
# joint mode of sigma a standard deviation below its mean.
_FUNNEL_ROWS_PER_COEFFICIENT = 4
_MAX_FUNNEL_SCALE_RATIO = 100  # but only if the residual scale is under this many inlier sds

_NEGLIGIBLE_FLOOR_RATIO = 1e-4  # a scale floor below this fraction of every fit's scale is dropped
_SATURATED_LOG_SIGMA_SD = 0.5  # prior sd of log(sigma) with no residual degrees of freedom
_MIN_START_FLOOR_RATIO = 1.1  # sigma starts at no less than this multiple of the scale floor
_MIN_START_SCALE_RATIO = 0.3  # and no less than this fraction of the initial fit's scale
_MAX_START_RHO = 0.95  # bound on the absolute start value of the autocorrelation


def build_mean(context: BuildContext) -> Mean:
    """Build the linear or curve mean, and register the start rule for ``beta``."""
    design, settings, reference = context.design, context.settings, context.reference_fit
    basis = context.initial_fits.basis
    context.start_rules.append(lambda fit: {"beta": fit.coefficients})
    # Under a non-robust likelihood, outliers inflate the residual scale.
    residual_scale = (
        reference.scale if settings.likelihood.is_robust else max(reference.scale, reference.rms)
    )
    scaling = _build_sigma_scaling(context, residual_scale)
    if settings.curve is not None:
        return build_curve_mean(context, settings.curve, residual_scale, scaling)
    return build_linear_mean(
        "beta",
        dict(zip(design.terms, reference.coefficients, strict=True)),
        basis,
        residual_scale,
        context.search.response_scale,
        context.priors,
        settings.flat_coefficients,
        context.search.coefficient_prior_sds,
        scaling=scaling,
    )


def _build_sigma_scaling(context: BuildContext, residual_scale: float) -> NonCenteredScaling | None:
    """Build a non-centred scaling of the coefficients by ``sigma``, if they would form a funnel."""
    reference, rank = context.reference_fit, context.initial_fits.basis.rank
    is_wide = context.design.n <= rank * max(_FUNNEL_ROWS_PER_COEFFICIENT, rank / 2)
    has_similar_scale = residual_scale < _MAX_FUNNEL_SCALE_RATIO * reference.scale
    if not (context.has_sigma and is_wide and has_similar_scale):
        return None
    p = len(reference.coefficients)
    is_identified = 1.0 * (np.arange(p) < rank)
    base_variance = 1 - is_identified + is_identified * (context.median_yerr / residual_scale) ** 2
    loadings = is_identified[None] / residual_scale**2
    return NonCenteredScaling(("sigma",), loadings, base_variance, np.eye(p))


def build_scale(context: BuildContext) -> NoiseScale:
    """Build ``sigma`` with its prior and lower bound, and register its start rule."""
    if not context.has_sigma:
        return NoiseScale(None)
    design, initial_fits, reference = context.design, context.initial_fits, context.reference_fit
    # The floor is omitted if positive yerr already bounds the variance, or if it is negligible.
    min_scale = min(fit.scale for fit in (reference, *initial_fits.fits))
    is_near_floor = initial_fits.scale_floor > _NEGLIGIBLE_FLOOR_RATIO * min_scale
    needs_floor = is_near_floor and (design.yerr is None or design.yerr.min() == 0)
    floor = initial_fits.scale_floor if needs_floor else 0.0
    unit = design.unit_weight_scale
    default = Prior("HalfCauchy", beta=unit * reference.scale, lower=unit * floor)
    if initial_fits.residual_dof <= 0:
        # The data do not inform sigma, so under a Cauchy tail the posterior would have no mean.
        log_scale = float(np.log(unit * reference.scale))
        default = Prior(
            "LogNormal", mu=log_scale, sigma=_SATURATED_LOG_SIGMA_SD, lower=unit * floor
        )

    def build_start(fit: InitialFit) -> dict[str, Any]:
        min_variance = (_MIN_START_SCALE_RATIO * fit.scale) ** 2
        sigma = float(np.sqrt(max(fit.scale**2 - context.median_yerr**2, min_variance)))
        return {"sigma": unit * max(sigma, _MIN_START_FLOOR_RATIO * floor)}

    context.start_rules.append(build_start)
    prior = context.priors.resolve_prior("sigma", default)
    if design.groups and floor > reference.scale / 2:
        resolution = 2 * unit * reference.scale / np.sqrt(design.n)
        return NoiseScale(PopulationSd("sigma", prior, resolution=float(resolution)), floor)
    return NoiseScale(Parameter("sigma", prior), floor)


def build_scale_terms(context: BuildContext, scores: Sequence[NormalScore]) -> list[Term]:
    """Build the terms that make the noise scale vary by row, including ``weights=``."""
    terms, weights = _build_log_scale_terms(context, scores), context.design.weights
    if weights is None or not context.settings.likelihood.is_additive:
        return terms  # under a link, the weights multiply the log likelihood instead
    return [*terms, Weights(float(median(weights)))]


def _build_log_scale_terms(context: BuildContext, scores: Sequence[NormalScore]) -> list[Term]:
    """Build the term for the ``sigma=`` formula if there is one, or else a trend in ``scores``."""
    design, resolve_prior = context.design, context.priors.resolve_prior
    if design.scale_X is not None and design.scale_X.shape[1] > 1:
        origin, prior_sds = compute_sigma_formula_scaling(design)
        defaults = {
            f"log_sigma[{term}]": Prior("Normal", mu=0.0, sigma=float(sd))
            for term, sd in zip(design.scale_terms[1:], prior_sds, strict=True)
        }
        priors = {label: resolve_prior(label, prior) for label, prior in defaults.items()}
        steps = np.diag(prior_sds / np.sqrt(design.n))
        slopes = Coefficients.from_priors("log_sigma", "sigma_term", priors, 0 * prior_sds, steps)
        context.add_fixed_starts({"log_sigma": 0.0})
        return [ScaleFormula(slopes, origin)]
    if not scores:
        return []
    default = Prior("StudentT", nu=TREND_NU, mu=0.0, sigma=TREND_PRIOR_SCALE)
    labels = [f"scatter_trend[{score.name}]" for score in scores]
    priors = {label: resolve_prior(label, default) for label in labels}
    zeros, steps = np.zeros(len(scores)), np.eye(len(scores)) / np.sqrt(design.n)
    slopes = AuxiliaryCoefficients.from_priors("scatter_trend", "trend_term", priors, zeros, steps)
    return [ScaleTrend(slopes, tuple(scores))]


def build_autocorrelation(context: BuildContext) -> Autocorrelation | None:
    """Build the AR(1) adjustment, if one is requested, and register the start rule for ``rho``."""
    if context.design.time is None:
        return None
    previous_rows, lags = find_predecessors(context.design)
    has_previous: Array = previous_rows != np.arange(len(previous_rows))

    def build_start(fit: InitialFit) -> dict[str, Any]:
        z = fit.z_scores
        rho = compute_robust_correlation(z[has_previous], z[previous_rows[has_previous]])
        return {"rho": np.clip(rho, -_MAX_START_RHO, _MAX_START_RHO)}

    context.start_rules.append(build_start)
    # rho ** lag is undefined for a negative rho and a fractional lag.
    prior = Prior("Uniform", lower=-1.0 if np.all(lags % 1 == 0) else 0.0, upper=1.0)
    threshold = OUTLIER_Z_THRESHOLD if context.settings.likelihood.is_robust else None
    return Autocorrelation(context.priors.scalar("rho", prior), np.unique(lags), threshold)
