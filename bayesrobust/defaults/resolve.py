"""Resolve a design and the user's settings into a spec and its posterior modes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design
from bayesrobust.defaults.censoring import impute_censored_values
from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.spec_builder import build_spec
from bayesrobust.defaults.validation import validate_model_inputs
from bayesrobust.inference.modes import find_modes
from bayesrobust.inference.newton import Mode
from bayesrobust.model.contamination.candidate_models import FLEXIBLE_INLIER_PARAMETERS
from bayesrobust.model.likelihoods import Mixture
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.model.spec import Spec
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array
from bayesrobust.search.additive import search_additive_model
from bayesrobust.search.glm.pipeline import search_glm
from bayesrobust.search.row_order import find_canonical_order, restore_row_order
from bayesrobust.search.tails.caps import add_probability_cap
from bayesrobust.search.tails.ties import NO_TIES, find_inlier_ties


@dataclass(frozen=True)
class ResolvedModel:
    """A model with every default resolved, and the modes of its posterior."""

    posterior: Posterior
    search: SearchSummary
    modes: Sequence[Mode]


def resolve_model(design: Design, settings: Settings, hints: Sequence[Array] = ()) -> ResolvedModel:
    """Resolve every default that depends on the data. ``hints`` are further coefficients to try."""
    validate_model_inputs(design, settings)
    requested, prior_names = settings.likelihood, dict(settings.priors)
    likelihood = requested.fill_defaults(design, settings.scatter, prior_names)
    is_default = requested.is_flexible or (requested.is_robust and not requested.is_additive)
    has_log_normal_tail = likelihood.has_log_normal_tail
    ties = find_inlier_ties(design) if has_log_normal_tail and likelihood.is_additive else NO_TIES
    if ties and not any(name.startswith(FLEXIBLE_INLIER_PARAMETERS) for name in prior_names):
        # A flexible density would collapse onto the tied values.
        likelihood = replace(likelihood, inliers="normal")  # type: ignore[call-arg]
    settings = replace(settings, likelihood=likelihood)

    # A user's curve or likelihood may depend on the order of the rows, so it keeps that order.
    if settings.curve or not isinstance(likelihood, Mixture | GlmLikelihood):
        spec, search = _search_and_build(design, settings, hints, ties.min_scale)
    else:
        order = find_canonical_order(design)
        spec, search = _search_and_build(design.select_rows(order), settings, hints, ties.min_scale)
        spec, search = restore_row_order(spec, order), search.reindex_rows(order)

    spec = replace(spec, is_calibrated=is_default or design.cluster is not None)
    posterior = Posterior(design, spec)
    modes = find_modes(posterior, search.starts)
    posterior = add_probability_cap(posterior, modes, ties, has_log_normal_tail)
    starts = np.array([mode.theta for mode in modes])
    return ResolvedModel(posterior, replace(search, starts=starts), modes)


def _search_and_build(
    design: Design, settings: Settings, hints: Sequence[Array], min_scale: float = 0.0
) -> tuple[Spec, SearchSummary]:
    priors = UserPriors(settings.priors)
    if isinstance(likelihood := settings.likelihood, GlmLikelihood):
        with np.errstate(all="ignore"):
            search = search_glm(design, settings, likelihood, priors)
            return build_spec(BuildContext(design, settings, priors, search))
    imputed_design = _impute_censored_rows(design, settings, hints)
    search = search_additive_model(design, imputed_design, settings, priors, hints, min_scale)
    return build_spec(BuildContext(design, settings, priors, search))


def _impute_censored_rows(design: Design, settings: Settings, hints: Sequence[Array]) -> Design:
    """Impute under a parametric mixture, since an outlier density is learned from exact values."""
    if design.is_uncensored.all() or not settings.likelihood.learns_outliers:
        return design
    parametric = replace(settings, likelihood=Mixture("wide", inliers="normal"), priors=())
    spec, search = _search_and_build(design, parametric, hints)
    posterior = Posterior(design, spec)
    return impute_censored_values(posterior, find_modes(posterior, search.starts, tol=1.0)[0].theta)
