"""Checks on the choice of response family."""

from collections.abc import Iterator

import numpy as np

from bayesrobust.data.messages import join_truncated
from bayesrobust.estimators.glm import find_separated_terms
from bayesrobust.results.checks.context import MIN_DISPERSION_DOF, CheckContext, Note

# Non-negative integers are taken for small counts if they have a low median, few distinct values,
# and either a zero or an upper quantile that is a large multiple of the median.
_MAX_SMALL_COUNT_MEDIAN = 8
_MAX_DISTINCT_FRACTION = 0.6
_UPPER_QUANTILE, _MIN_QUANTILE_RATIO = 0.95, 2.5
# The Pearson dispersion must exceed this ratio, and exceed 1 by this many standard errors.
_MIN_OVERDISPERSION, _MIN_OVERDISPERSION_Z = 1.5, 4


def check_small_counts(context: CheckContext) -> Iterator[str]:
    """Report count data fitted by a linear model, unless the user chose that family."""
    design, y = context.design, context.design.y
    allows_glm = design.terms and design.yerr is None and not context.settings.is_continuous
    if not allows_glm or np.any(y != np.floor(np.abs(y))):
        return
    median = np.median(y)
    is_skewed = y.min() == 0 or np.quantile(y, _UPPER_QUANTILE) >= _MIN_QUANTILE_RATIO * median
    if (
        median <= _MAX_SMALL_COUNT_MEDIAN
        and is_skewed
        and 2 < len(np.unique(y)) < _MAX_DISTINCT_FRACTION * len(y)
    ):
        yield (
            f"{design.response} looks like small counts, for which a linear model is a poor "
            "choice. Try family='poisson' or 'negativebinomial', or pass family='gaussian' to "
            "keep the linear model."
        )


def check_separation(context: CheckContext) -> Iterator[str]:
    """Test the rows that the coefficients are fitted to: under a robust likelihood, the inliers."""
    design, is_flagged = context.design, context.is_flagged
    family = context.family.to_nominal().with_median_values(context.draws)
    if context.spec.likelihood.is_robust and 0 < is_flagged.sum() < design.n:
        design = design.select_rows(~is_flagged)
    if separated := find_separated_terms(design, family):
        yield (
            f"Separation: some responses are predicted perfectly by {join_truncated(separated)}, "
            "so the maximum likelihood estimate is infinite and the priors determine the "
            "magnitude. Report the interval limit nearer zero, or set priors=."
        )


def check_overdispersion(context: CheckContext) -> Iterator[str]:
    """Compare the inliers' Pearson dispersion with the nominal Poisson or binomial family."""
    design, family, is_inlier = context.design, context.family, context.measured_inlier_mask
    if (
        not family.to_nominal().to_overdispersed(design).overdispersion_name
        or context.residual_dof < MIN_DISPERSION_DOF
        or not is_inlier.any()
    ):
        return
    with np.errstate(all="ignore"):
        nominal_family = family.to_nominal().with_trials(design)
        score, weights = nominal_family.compute_score_and_information(design.y, context.eta)
    squared_residuals = np.square(score[is_inlier]) / (weights[is_inlier] + 1e-100)
    row_weights = None if design.weights is None else design.weights[is_inlier]
    ratio = float(np.average(squared_residuals, weights=row_weights))
    standard_error = np.sqrt(2 / is_inlier.sum())
    if not ratio > max(_MIN_OVERDISPERSION, 1 + _MIN_OVERDISPERSION_Z * standard_error):
        return
    text = f"Overdispersion: the variance is {ratio:.2g} times that of the {family.name} family"
    if family.dispersion_name and family.predictor_names:  # overdispersion biases the coefficients
        yield f"{text}. Use family={family.name.replace('poisson', 'negativebinomial')!r}."
    elif family.dispersion_name:
        yield Note(f"{text}. The fit allows for that, through {family.dispersion_name}.")
    else:
        yield f"{text}, so the intervals are too narrow. The default likelihood allows for that."


def check_glm_robustness(context: CheckContext) -> Iterator[str]:
    """Report outliers under a GLM likelihood that does not downweight them."""
    if not context.spec.likelihood.is_robust and context.is_flagged.any():
        yield (
            "The fit has extreme residuals at "
            f"{context.format_rows(np.flatnonzero(context.is_flagged))}, and this likelihood is "
            "not robust to outliers. The default likelihood downweights them."
        )
