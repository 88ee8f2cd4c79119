"""Selection of the family and link from the arguments and the response."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.family_options import list_categories
from bayesrobust.errors import InputError, require_choice
from bayesrobust.model.likelihoods import Likelihood, Mixture, to_likelihood
from bayesrobust.model.likelihoods.plain import PlainLikelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise import FAMILIES, Family
from bayesrobust.model.noise.cumulative import Cumulative
from bayesrobust.model.noise.two_part import TwoPartFamily
from bayesrobust.numerics.arrays import has_two_values

_ADDITIVE_ONLY_OPTIONS = ("yerr", "xerr", "autocorrelation")
_CONTINUOUS_OPTIONS = (*_ADDITIVE_ONLY_OPTIONS, "weights", "censored", "event", "sigma")
_MIN_ROWS_PER_VALUE = 3  # with fewer, two distinct values do not imply a binary response
_INFERENCE_REASONS = {
    "bernoulli": "has two values",
    "cumulative": "is an ordered Categorical",
    "weibull": "is a time to an event",
}


def read_response(
    build_design: Callable[..., Design], likelihood: Any, family: Any, link: Any
) -> tuple[Design, Likelihood]:
    """Build the design, and select its likelihood from the user's arguments."""
    is_ordinal = isinstance(FAMILIES.get(family) if isinstance(family, str) else family, Cumulative)
    design = build_design(
        detect_ordinal=is_ordinal or (family is None and _accepts_family(likelihood)),
        require_order=is_ordinal,
    )
    if is_ordinal and not design.is_ordinal:
        design = build_design(outcomes=design.outcomes or list_categories(design.y), ordinal=True)
    resolved_family = infer_family(design, likelihood) if family is None else family
    selected = select_likelihood(design, likelihood, resolved_family, link)
    if not isinstance(selected, GlmLikelihood):
        return design, selected
    name = selected.family.name
    if name == "bernoulli" and (values := _find_two_values(design)) and values != [0, 1]:
        design = build_design(outcomes=values)
    if isinstance(two_part := selected.family, TwoPartFamily) and design.zero_X is None:
        zero = two_part.default_zero_formula
        design = build_design(zero=zero) if zero else build_design(zero_uses_mean_terms=True)
    if family is None and (reason := _INFERENCE_REASONS.get(name)):
        note = f"{design.response} {reason}, so it is fitted with family={name!r}."
        if not any(isinstance(outcome, str) for outcome in design.outcomes):
            note += " For a straight line, pass family='gaussian'."
        design = replace(design, notes=(*design.notes, note))
    return design, selected


def infer_family(design: Design, likelihood: Any) -> str:
    """Return the name of the family of a response for which the user gave none."""
    if design.trials is not None:
        return "binomial"
    if design.outcomes:
        return "cumulative" if design.is_ordinal else "bernoulli"
    if "event" in design.options and _accepts_family(likelihood):
        return "weibull"
    if not _accepts_family(likelihood) or design.options.keys() & _CONTINUOUS_OPTIONS:
        return "gaussian"
    if not (values := _find_two_values(design)):
        return "gaussian"
    min_count = min(np.sum(design.y == value) for value in values)
    return "bernoulli" if values == [0, 1] or min_count >= _MIN_ROWS_PER_VALUE else "gaussian"


def select_likelihood(
    design: Design, likelihood: Any, family: Any, link: Any, is_curve: bool = False
) -> Likelihood:
    """Combine ``likelihood``, ``family`` (a name or a `Family`) and ``link``, or raise."""
    selected, is_plain = to_likelihood(likelihood), likelihood == "plain"
    if not isinstance(family, Family):
        require_choice("family", family, ("gaussian", *FAMILIES))
        family = FAMILIES.get(family)
    name = family.name if family else "gaussian"
    if design.trials is not None and not hasattr(family, "trials"):
        raise InputError(f"trials= needs family='binomial', not {name!r}.")
    if design.zero_X is not None and not isinstance(family, TwoPartFamily):
        raise InputError(f"zero= needs a hurdle or zero-inflated family, not {name!r}.")
    if design.outcomes and not design.is_ordinal and name != "bernoulli":
        raise InputError(
            f"The response {design.response} holds two labels, which needs family='bernoulli'."
        )
    if (family is None or family.is_additive) and link not in (None, "identity"):
        raise InputError(f"link={link!r} needs a family, such as 'poisson' or 'gamma'.")
    if family is None:
        return selected
    if not _accepts_family(likelihood):
        raise InputError(
            f"family={name!r} together with likelihood={likelihood!r} is not supported. Use the "
            "default likelihood, or 'plain' for no outliers."
        )
    leverage = getattr(selected, "leverage", True)
    if family.is_additive:
        return PlainLikelihood(family) if is_plain else Mixture(leverage=leverage, inliers=family)
    _require_supported_options(design, family)
    links = family.supported_links
    if is_curve and family.predictor_names:
        raise InputError(f"family={name!r} together with fit_curve is not supported. Use br.fit.")
    if is_curve:  # a curve gives the mean itself unless a link is named
        links, link = ("identity", *links), link or "identity"
    require_choice(f"With family={name!r}, link", link or family.link, links)
    return GlmLikelihood(family.with_values({"link": link or family.link}), is_plain, leverage)


def _require_supported_options(design: Design, family: Family) -> None:
    remedies = dict.fromkeys(_ADDITIVE_ONLY_OPTIONS, "")
    if family.has_probability_mean or family.predictor_names:
        remedies |= {"censored": "", "event": ""}
    if not family.dispersion_name:
        remedies["sigma"] = " It needs a family with a dispersion, such as 'negativebinomial'."
    for option, remedy in remedies.items():
        if option in design.options:
            raise InputError(
                f"family={family.name!r} together with {option} is not supported.{remedy}"
            )
    if hasattr(family, "trials") and design.trials is None:
        raise InputError(f"family={family.name!r} needs trials=, each row's number of trials.")


def _accepts_family(likelihood: Any) -> bool:
    selected = to_likelihood(likelihood)
    default = Mixture(leverage=getattr(selected, "leverage", True))
    return likelihood == "plain" or selected == default


def _find_two_values(design: Design) -> list[float]:
    """Return the response's values in increasing order if it has exactly two, or else []."""
    low, high = float(design.y.min()), float(design.y.max())
    return [low, high] if low < high and has_two_values(design.y) else []
