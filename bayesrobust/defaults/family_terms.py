"""Builders for the terms that supply a family's fields, with default priors and start values."""

from itertools import pairwise

import numpy as np

from bayesrobust.data.family_options import compute_category_scores, format_categories
from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.priors import build_linear_mean
from bayesrobust.errors import InputError
from bayesrobust.model.family_terms import (
    THRESHOLD_GAP_NAME,
    THRESHOLD_NAME,
    Thresholds,
    ThresholdTerm,
    ZeroFormula,
)
from bayesrobust.model.noise.cumulative import THRESHOLDS
from bayesrobust.model.noise.two_part import ZERO_LOGIT
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms import Term
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.search.glm.pipeline import compute_prior_sds

_LOG_GAP_PRIOR_SD = 2.0  # a rare category's gap can be a fiftieth of the others
_LOGISTIC_WORKING_SD = 2.0  # of a binary row's working response, at a probability of one half


def build_family_terms(context: BuildContext) -> list[Term]:
    """Build a term for each of the likelihood's ``predictor_names``."""
    builders = {ZERO_LOGIT: _build_zero_formula, THRESHOLDS: _build_threshold_term}
    return [builders[name](context) for name in context.search.likelihood.predictor_names]


def _build_zero_formula(context: BuildContext) -> Term:
    """Build the ``zero`` formula. Its prior is centred on the observed fraction of zeros."""
    design, X = context.design, context.design.zero_X
    assert X is not None
    basis = build_orthogonal_basis(X)
    logit = context.search.likelihood.inlier_family.get_field_values()[ZERO_LOGIT]
    centre = logit * basis.to_coefficients @ basis.Q.mean(axis=0)
    linear = build_linear_mean(
        "zero",
        {f"zero[{term}]": value for term, value in zip(design.zero_terms, centre, strict=True)},
        basis,
        _LOGISTIC_WORKING_SD,
        1.0,
        context.priors,
        prior_sds=compute_prior_sds(X, basis),
    )
    context.add_fixed_starts({"zero": centre})
    return ZeroFormula(linear.coefficients)


def _build_threshold_term(context: BuildContext) -> Term:
    """Build the thresholds. The prior on their mean is that of an intercept.

    That on each gap is nearly flat in its log. The gaps grow with the coefficients, so a prior flat
    in the gaps themselves would favour large coefficients in a small sample.
    """
    design, start = context.design, context.search.starts[0].values[THRESHOLD_NAME]
    X = np.column_stack([np.ones(design.n), design.X])
    sd = compute_prior_sds(X, build_orthogonal_basis(X))[0]
    default = Prior("Normal", mu=float(start.mean()), sigma=float(sd))
    if (prior := context.priors.resolve_prior(THRESHOLD_NAME, default)).is_bounded:
        raise InputError(f"The prior for {THRESHOLD_NAME!r} must be unbounded; got {prior}.")
    log_gap = float(np.log(np.diff(start).mean())) if len(start) > 1 else 0.0
    gap_prior = Prior("LogNormal", mu=log_gap, sigma=_LOG_GAP_PRIOR_SD)
    is_observed = np.isin(compute_category_scores(design.outcomes), design.y)
    categories = np.array(format_categories(design.outcomes))[is_observed]
    cumulative_counts = np.cumsum(np.unique(design.y, return_counts=True)[1])[:-1]
    thresholds = Thresholds(
        THRESHOLD_NAME,
        prior,
        "cut",
        len(start),
        gap_prior=context.priors.resolve_prior(THRESHOLD_GAP_NAME, gap_prior),
        labels=tuple(f"{below}|{above}" for below, above in pairwise(categories)),
        predictor_means=design.X.mean(axis=0),
        anchor=int(np.abs(cumulative_counts - design.n / 2).argmin()),
        start=start,
    )
    return ThresholdTerm(thresholds)
