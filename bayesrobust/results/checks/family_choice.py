"""Checks that name another family when the response looks like one."""

from collections.abc import Iterator

import numpy as np

from bayesrobust.data.options import describe_column
from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.negative_binomial import CountFamily
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.checks.context import CheckContext, Note

_MIN_ROWS = 20  # fewer responses say little about their distribution
_MIN_ZERO_FRACTION = 0.1  # for a point mass at zero beside a continuous response
_MIN_AMOUNT_VALUES = 10  # the number of distinct positive values in such a response
_MAX_RATING_SCORE = 10
_PROPORTION_MARGIN = 0.1  # a tenth of the proportions must be this near 0 or 1
_MIN_DECILE_RATIO = 2.5  # of the median to the first decile, and of the last to the median
# Excess zeros must be at least this fraction of the rows, and this many standard errors.
_MIN_EXCESS_ZERO_FRACTION, _MIN_EXCESS_ZERO_Z = 0.02, 3.0
_LOG_DISPERSION_STEP = 1e-3


def suggest_family(context: CheckContext) -> Iterator[str]:
    """Name a family that suits the response of a linear model, unless the user chose that one."""
    design, y = context.design, context.design.y
    if context.settings.is_continuous or design.is_curve or design.yerr is not None:
        return
    if design.n >= _MIN_ROWS and (suggestion := _match_family(y, design.censored)):
        yield f"{design.response} {suggestion}."


def _match_family(y: Array, censored: Array | None) -> str:
    values = np.unique(y)
    if values[0] < 0:
        return ""
    if censored is not None:
        is_survival = values[0] > 0 and censored.min() >= 0
        return "may be a survival time. If so, try family='weibull'" if is_survival else ""
    if np.isin(values, np.arange(_MAX_RATING_SCORE + 1)).all():
        is_rating = values[0] == 1 and len(values) > 2
        return "may be a rating scale. If so, try family='cumulative'" if is_rating else ""
    if np.mean(y == 0) >= _MIN_ZERO_FRACTION and len(values) > _MIN_AMOUNT_VALUES:
        return (
            f"is zero in {np.mean(y == 0):.0%} of the rows. To model the zeros and the amounts "
            "separately, try family='hurdle_gamma'"
        )
    low, middle, high = np.quantile(y, [0.1, 0.5, 0.9])
    if values[0] > 0 and values[-1] < 1 and min(low, 1 - high) < _PROPORTION_MARGIN:
        return "lies between 0 and 1. If it is a proportion, try family='beta'"
    if values[0] > 0 and min(middle / low, high / middle) > _MIN_DECILE_RATIO:
        return "is positive and skewed. For effects as ratios, try family='gamma' or 'lognormal'"
    return ""


def check_censoring_codes(context: CheckContext) -> Iterator[str]:
    """Report a ``censored`` column of 0 and 1, which is also how events are usually coded."""
    design = context.design
    if (name := design.options.get("censored")) is None or design.is_uncensored.all():
        return
    column = design.table[name]
    if column.dtype.kind in "if" and column.min() == 0:
        text = (
            f"The value 1 of {describe_column(name)} was read as censored: the true response is "
            f"larger in {np.mean(~design.is_uncensored):.0%} of the rows. If 1 marks an observed "
            "event, such as a death, pass that column as event= instead."
        )
        yield text if design.is_uncensored.mean() < 0.5 else Note(text)


def check_excess_zeros(context: CheckContext) -> Iterator[str]:
    """Report more zeros than a count family predicts, by a conditional moment test (Newey 1985).

    Flagged zeros count as zeros, since many false zeros are better modelled than rejected.
    """
    design, family, y = context.design, context.family, context.design.y
    if not isinstance(family, CountFamily) or design.censored is not None or y.min() > 0:
        return
    is_inlier = ~context.is_flagged
    with np.errstate(all="ignore"):
        zero_probability = np.exp(family.log_density(np.zeros_like(y), context.eta, 1.0))
        scores = np.nan_to_num(_compute_nuisance_scores(family, y, context.eta)) * is_inlier
    excess = (y == 0) - np.nan_to_num(zero_probability) * is_inlier
    adjusted = excess - np.linalg.lstsq(scores.T, excess)[0] @ scores
    is_significant = adjusted.sum() > _MIN_EXCESS_ZERO_Z * np.linalg.norm(adjusted)
    if is_significant and excess.mean() > _MIN_EXCESS_ZERO_FRACTION:
        yield (
            f"Excess zeros: {np.mean(y == 0):.0%} of the counts are zero, and the fit predicts "
            f"{np.mean(y == 0) - excess.mean():.0%}. Try family='zero_inflated_{family.name}' or "
            f"'hurdle_{family.name}'."
        )


def _compute_nuisance_scores(family: Family, y: Array, eta: Array) -> Array:
    """Compute each row's score for the intercept and for any log dispersion, as (scores, n)."""
    scores = [family.compute_score_and_information(y, eta)[0]]
    if family.dispersion_name:
        shifted = family.with_scale(np.exp(np.full(1, _LOG_DISPERSION_STEP)))
        change = shifted.log_density(y, eta, 1.0) - family.log_density(y, eta, 1.0)
        scores.append(change / _LOG_DISPERSION_STEP)
    return np.array(scores)
