"""Assembly of a spec and its starting points from the result of a search, for every family."""

from typing import Any

import numpy as np

from bayesrobust.defaults import spec_parts
from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.effect_terms import build_effect_terms
from bayesrobust.defaults.errors_in_x import build_true_x_adjustment
from bayesrobust.defaults.family_terms import build_family_terms
from bayesrobust.defaults.priors import narrow_default_prior
from bayesrobust.defaults.scale_effects import build_scale_effect_terms
from bayesrobust.model.settings import SearchSummary
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms.effects import PooledTerm


def build_spec(context: BuildContext) -> tuple[Spec, SearchSummary]:
    """Build the spec, and the summary of the search that is kept with the fit."""
    design, search, priors = context.design, context.search, context.priors
    likelihood, reference = search.likelihood, context.reference_fit
    mean = narrow_default_prior(context, spec_parts.build_mean(context))
    pooled_terms, mean_model = list[PooledTerm](), None
    if design.has_random_effects:
        mean_model = search.linearize_effects(mean)
        mean, pooled_terms = build_effect_terms(context, mean, mean_model)
    pooled_terms += build_scale_effect_terms(context, mean, mean_model)
    spec = Spec(
        mean=mean,
        noise_scale=spec_parts.build_scale(context),
        terms=(
            *spec_parts.build_scale_terms(context, search.trend_scores),
            *build_family_terms(context),
            *pooled_terms,
        ),
        adjustment=build_true_x_adjustment(context, search.true_x)
        if search.true_x
        else spec_parts.build_autocorrelation(context),
        likelihood=likelihood,
        noise_parameters=tuple(likelihood.parameters(design, reference, priors)),
        contamination=(
            *likelihood.build_contamination(design, reference, priors),
            *search.contamination,
        ),
        trusted_rows=np.flatnonzero(search.is_trusted),
        model_indicator=search.model_indicator,
        has_likelihood_weights=design.weights is not None and not likelihood.is_additive,
    )
    priors.require_all_used()
    context.start_rules.append(lambda fit: likelihood.initial(design, fit))
    points = np.array([spec.layout.compute_start_point(start) for start in _list_starts(context)])
    regions = tuple(search.initial_fits.regions)
    return spec, SearchSummary(points, search.gross_error_rows, search.leverage_rows, regions)


def _list_starts(context: BuildContext) -> list[dict[str, Any]]:
    """List a start for each candidate model, and for each other fit that may be near a mode."""
    design, search, reference = context.design, context.search, context.reference_fit
    likelihood, initial_fits = search.likelihood, context.initial_fits
    starts = [context.build_start(start.fit) | start.values for start in search.starts]
    # With a linear mean and fixed outlier densities, the candidates are the only modes.
    further_fits = initial_fits.fits
    if not context.settings.curve and (likelihood.learns_outliers or not likelihood.is_additive):
        further_fits = []
    if likelihood.is_additive and not likelihood.is_robust:
        del starts[1:]
        further_fits = [initial_fits.fit_least_squares(reference, np.ones(design.n))]
        starts[0]["sigma"] = max(reference.rms, reference.scale) * design.unit_weight_scale
    return starts + [starts[0] | context.build_start(fit) for fit in further_fits]
