"""Point summaries of the posterior at the fitted rows: means, scales and the inlier family."""

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise import Family
from bayesrobust.model.terms import LOG_SCALE
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.simulation import DrawBudget

_FITTED_BUDGET = DrawBudget(max_cells=2_000_000, min_draws=20)


def compute_fitted_response(posterior: Posterior, draws: Array) -> Array:
    """Compute each fitted row's posterior mean response, through the inverse link."""
    spec, columns = posterior.spec, posterior.columns
    values = spec.layout.split_values(_FITTED_BUDGET.thin_draws(draws, posterior.n))
    with np.errstate(over="ignore"):
        eta = columns["baseline"] + spec.compute_mean(values, columns)
        return spec.compute_mean_response(values, columns, eta).mean(axis=0)


def compute_fitted_mean(posterior: Posterior, draws: Array) -> Array:
    """Compute the posterior mean of each fitted row's linear predictor, minus the baseline."""
    spec = posterior.spec
    if spec.mean.is_linear and all(t.is_linear for t in spec.terms if t.predictor != LOG_SCALE):
        draws = draws.mean(axis=0, keepdims=True)
    values = spec.layout.split_values(_FITTED_BUDGET.thin_draws(draws, posterior.n))
    for term in spec.terms:
        values |= {p.name: 0 * values[p.name] for p in term.parameters if not term.is_reported}
    return spec.compute_mean(values, posterior.columns).mean(axis=0)


def compute_fitted_moments(posterior: Posterior, draws: Array) -> tuple[Array, Array]:
    """Return `compute_fitted_mean`, and each row's sd at the posterior mean of the parameters."""
    spec, columns = posterior.spec, posterior.columns
    parameter_draws = spec.apply_model_indicator(spec.layout.split_values(draws))
    values = {name: value.mean(axis=0, keepdims=True) for name, value in parameter_draws.items()}
    scale = spec.noise_scale.compute_total_sd(
        values, columns, spec.compute_predictor(LOG_SCALE, values, columns)
    )
    return compute_fitted_mean(posterior, draws), np.broadcast_to(scale, (1, posterior.n))[0]


def compute_fitted_family(
    posterior: Posterior, likelihood: GlmLikelihood, draws: Array
) -> tuple[Family, Array]:
    """Return the family at its median dispersion, and the posterior mean linear predictor."""
    layout = posterior.layout
    family = likelihood.family.with_trials(posterior.design).with_median_values(
        layout.split_values(draws)
    )
    mean_values = layout.split_values(draws.mean(axis=0, keepdims=True))
    fields = posterior.spec.compute_family_fields(mean_values, posterior.columns)
    family = family.with_values({name: field[0] for name, field in fields.items()})
    if posterior.design.scale_X is not None:
        family = family.with_scale(compute_fitted_moments(posterior, draws)[1])
    return family, posterior.columns["baseline"] + compute_fitted_mean(posterior, draws)
