"""Group and smooth terms of the ``sigma`` formula."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.effect_terms import build_pooled_terms
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.terms import Mean
from bayesrobust.model.terms.effects import CrossInformation, PooledTerm
from bayesrobust.numerics.arrays import Array
from bayesrobust.search.initial.effects import LinearizedMixedModel
from bayesrobust.search.scale_effects import (
    VarianceFunction,
    build_additive_variance,
    fit_log_scale,
)

_INLIER_NU = 30.0  # nearly Normal, but with a bounded scoring step


def build_scale_effect_terms(
    context: BuildContext, mean: Mean, mean_model: LinearizedMixedModel | None
) -> list[PooledTerm]:
    """Build the terms, and register their start values. ``mean_model`` has the mean's effects."""
    design, search = context.design, context.search
    if not design.encoder.has_scale_effects:
        return []
    weights = 1.0 * design.is_uncensored
    if search.likelihood.is_robust:
        weights *= search.inlier_probability
    residuals, compute_variances = _build_residual_model(context, mean, mean_model)
    linearized = fit_log_scale(design, residuals, compute_variances, weights, _INLIER_NU)
    # The intercept stays at its estimate, because sigma is not sampled on the log scale.
    slopes = np.append(0.0, linearized.model.coefficient_step[1:])
    terms = build_pooled_terms(context, linearized, slopes, np.eye(len(slopes)), 0 * slopes)
    return [_condition_on_slopes(term, mean) for term in terms]


def _build_residual_model(
    context: BuildContext, mean: Mean, mean_model: LinearizedMixedModel | None
) -> tuple[Array, VarianceFunction]:
    """Return the residuals and their variance function. Under a link, both are those of ``eta``."""
    design, fit, likelihood = context.design, context.reference_fit, context.search.likelihood
    if not isinstance(likelihood, GlmLikelihood):
        return fit.residuals, build_additive_variance(design, fit, context.initial_fits.scale_floor)
    name = likelihood.family.dispersion_name
    family = likelihood.family.with_trials(design).with_values(
        {name: context.search.starts[0].values[name]}
    )
    eta = mean.evaluate_at(design, fit.coefficients)
    if mean_model is not None:
        eta = eta + mean_model.model.fitted_effects

    def compute_variances(log_scale: Array) -> Array:
        scaled_family = family.with_scale(np.exp(log_scale))
        information = scaled_family.compute_score_and_information(design.y, eta)[1]
        # A row without information, such as a hurdle's zero, gets a constant and so has no weight.
        return 1 / np.where(information > 0, information, 1.0)

    score = family.compute_score_and_information(design.y, eta)[0]
    return score * compute_variances(np.zeros(design.n)), compute_variances


def _condition_on_slopes(term: PooledTerm, mean: Mean) -> PooledTerm:
    """Make the effects depend on the slopes ``log_sigma``, and not on the mean's coefficients."""
    approximation, beta = term.gaussian_approximation, mean.coefficients
    information = approximation.coefficient_information[:, 1:]
    cross_information = [
        CrossInformation.from_matrix(c, "log_sigma", sparse.csr_array(matrix.T))
        for c, matrix in enumerate(information)
        if matrix.size
    ]
    approximation = replace(
        approximation,
        coefficient_information=np.zeros((len(term.names), beta.size, term.level_count)),
        centre=beta.centre,
        cross_information=(*approximation.cross_information, *cross_information),
    )
    return replace(term, gaussian_approximation=approximation)
