"""The Gaussian or plain counterpart of a robust spec."""

from dataclasses import replace

from bayesrobust.model.likelihoods import Gaussian, Likelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms.scale_trend import ScaleTrend


def build_plain_spec(spec: Spec, is_censored: bool) -> Spec:
    """Remove from ``spec`` its outlier components, noise shape and automatic scale trend.

    Under censoring, the nominal family is biased by overdispersion, so its extension stays.
    """
    likelihood: Likelihood = Gaussian()
    fields = {}
    if isinstance(spec.likelihood, GlmLikelihood):
        family = spec.likelihood.family if is_censored else spec.likelihood.family.to_nominal()
        likelihood, fields = GlmLikelihood(family, is_plain=True), family.get_field_values()
    return replace(
        spec,
        terms=tuple(term for term in spec.terms if not isinstance(term, ScaleTrend)),
        likelihood=likelihood,
        noise_parameters=tuple(p for p in spec.noise_parameters if p.name in fields),
        contamination=(),
        model_indicator=None,
        probability_cap=None,
    )
