"""The choice among the rules that bound outlier probabilities, by the kind of response."""

from collections.abc import Sequence
from dataclasses import replace

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.newton import Mode
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.search.tails.category_cap import fit_category_cap
from bayesrobust.search.tails.censored_cap import fit_censored_cap
from bayesrobust.search.tails.tail_cap import fit_tail_cap
from bayesrobust.search.tails.ties import InlierTies


def add_probability_cap(
    posterior: Posterior, modes: Sequence[Mode], ties: InlierTies, has_log_normal_tail: bool
) -> Posterior:
    """Return ``posterior`` with a `ProbabilityCap`, if one changes an outlier probability.

    Each candidate model's bounds are fitted at the first of its ``modes``.
    """
    design, spec, likelihood = posterior.design, posterior.spec, posterior.spec.likelihood
    leading_modes = {spec.find_candidate_index(mode.theta): mode for mode in reversed(modes)}
    cap = fit_tail_cap(posterior, leading_modes, ties) if has_log_normal_tail else None
    if isinstance(likelihood, GlmLikelihood) and likelihood.is_robust:
        if design.is_ordinal:
            cap = fit_category_cap(posterior, leading_modes)
        elif not (design.is_uncensored.all() or likelihood.family.is_exponential_dispersion):
            cap = fit_censored_cap(posterior, leading_modes, cap)
    return posterior if cap is None else posterior.with_spec(replace(spec, probability_cap=cap))
