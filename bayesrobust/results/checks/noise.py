"""Checks on the inliers' noise: ties, scale and shape."""

from collections.abc import Iterator

import numpy as np

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import (
    compute_mad_about_zero,
    compute_resolution_floor,
    find_largest_tie,
)
from bayesrobust.results.checks.context import MIN_DISPERSION_DOF, CheckContext

# A tie is reported from the larger of a count and the number of inliers over a divisor. The
# boundary pair applies to a tie at the minimum or maximum response.
_MIN_TIE_COUNT, _TIE_DIVISOR = 3, 4
_MIN_BOUNDARY_TIE_COUNT, _BOUNDARY_TIE_DIVISOR = 5, 10
# Error bars are too large if residual scale over error bar is below this, less a sampling margin.
_MIN_ERROR_BAR_RATIO = 0.5
# Intervals are too narrow if sandwich sd over posterior sd exceeds ratio + margin / sqrt(n).
_MAX_SD_RATIO, _SD_RATIO_MARGIN = 1.3, 3
# Absolute posterior means above which skew, tail and scatter_trend are reported.
_MIN_SKEW, _MIN_TAIL, _MIN_SCATTER_TREND = 0.2, 0.35, 0.1
_MAX_LISTED_TRENDS = 2


def check_ties(context: CheckContext) -> Iterator[str]:
    """Report a response value that many inliers share."""
    design, y = context.design, context.design.y[context.measured_inlier_mask]
    if len(y) < _MIN_TIE_COUNT:
        return
    value, count = find_largest_tie(y)
    is_boundary = value in (y.min(), y.max()) and len(np.unique(y)) > 2
    min_count = max(_MIN_TIE_COUNT, len(y) / _TIE_DIVISOR)
    if is_boundary:
        min_count = max(_MIN_BOUNDARY_TIE_COUNT, len(y) / _BOUNDARY_TIE_DIVISOR)
    if count < min_count:
        return
    uncensored = design.y[design.is_uncensored]
    text = (
        f"Ties: {np.sum(uncensored == value)} of {len(uncensored)} values of {design.response} "
        f"are tied at {value:g}."
    )
    if is_boundary:
        boundary = "floor" if value == y.min() else "ceiling"
        text += f" If that is a {boundary} of the measurement, mark those rows with censored=."
    if design.yerr is None and (min_scale := compute_resolution_floor(uncensored)):
        text += f" The residual scale is kept above {min_scale:g}, half the response's resolution."
    yield text


def check_exact_fit(context: CheckContext) -> Iterator[str]:
    if context.is_exact:
        yield (
            f"The fit is exact: it passes through {np.sum(~context.is_flagged):,} rows to within "
            "rounding error, so the noise cannot be estimated from them."
        )


def check_oversized_error_bars(context: CheckContext) -> Iterator[str]:
    """Report residuals whose robust scale is far below ``yerr``."""
    design, yerr, dof = context.design, context.design.yerr, context.residual_dof
    if yerr is None or dof < MIN_DISPERSION_DOF:
        return
    if not (is_used := context.measured_inlier_mask & (yerr > 0)).any():
        return
    variances = np.square(yerr)
    # Correlated errors in x and y can move a row along the fit, which shrinks its residual.
    for term, correlations in design.xy_corr.items():
        slope = context.draws["beta"][:, context.coefficient_names.index(term)].mean()
        propagated = slope * design.xerr[term]
        variances = variances + propagated * (propagated - 2 * correlations * yerr)
    sds = np.sqrt(np.clip(variances[is_used], 1e-300, np.square(yerr[is_used])))
    ratio = float(compute_mad_about_zero(context.residuals[is_used] / sds)) * design.n / dof
    if ratio < _MIN_ERROR_BAR_RATIO - 1 / np.sqrt(dof + 1):
        yield (
            f"The residuals are far smaller than the error bars, about {ratio:.2g} times their "
            "size, so the intervals are too wide. Check that yerr holds standard deviations in "
            "the response's units, or leave it out."
        )


def check_interval_calibration(context: CheckContext) -> Iterator[str]:
    """Report a coefficient whose sandwich standard error far exceeds its posterior sd."""
    ratios = context.trace.sandwich_sd_ratios
    if len(ratios) and ratios.max() > _MAX_SD_RATIO + _SD_RATIO_MARGIN / np.sqrt(context.design.n):
        name = context.coefficient_names[int(ratios.argmax())]
        remedy = "sigma=" if context.spec.is_calibrated else "the default likelihood, sigma="
        yield (
            f"The intervals may be too narrow: the sandwich standard error of {name} is "
            f"{ratios.max():.1f} times its posterior sd, which suggests a misspecified model. "
            f"Try {remedy} or an additional term."
        )


def check_noise_shape(context: CheckContext) -> Iterator[str]:
    """Report skewness, heavy tails and heteroscedasticity that the flexible inliers estimated."""
    design, spec = context.design, context.spec
    if not spec.likelihood.is_flexible:
        return
    draws, features, remedies = spec.apply_model_indicator(context.draws), [], []
    if skew := _compute_thresholded_means(draws["skew"], _MIN_SKEW)[0]:
        features.append(f"skewed toward {'high' if skew > 0 else 'low'} values")
    if _compute_thresholded_means(draws["tail"], _MIN_TAIL)[0]:
        features.append("heavy-tailed")
    if "scatter_trend" in draws:
        slopes = _compute_thresholded_means(draws["scatter_trend"], _MIN_SCATTER_TREND)
        labels = spec.get_coords(design)["trend_term"]
        listed_count = min(_MAX_LISTED_TRENDS, np.count_nonzero(slopes))
        regions = [
            f"{'high' if slopes[j] > 0 else 'low'} {labels[j].removeprefix('scatter_trend[')[:-1]}"
            for j in np.argsort(-np.abs(slopes))[:listed_count]
        ]
        if regions:
            features.append(f"heteroscedastic (wider at {' and at '.join(regions)})")
            remedies.append("sigma= to model the variance explicitly")
    if not features:
        return
    if (
        (skew > 0 or remedies)
        and design.y[context.measured_inlier_mask].min() > 0
        and "log" not in design.response
    ):
        remedies.insert(0, f"log({design.response}) if effects are multiplicative")
    description = " and ".join(filter(None, [", ".join(features[:-1]), features[-1]]))
    advice = f" Try {', or '.join(remedies)}." if remedies else ""
    yield (
        f"The noise is {description}. The fit allows for that, and the coefficients still "
        f"describe the inliers' mean.{advice}"
    )


def _compute_thresholded_means(draws: Array, threshold: float) -> Array:
    """Compute posterior means, zeroing those within ``threshold`` or two sds of zero."""
    means = draws.mean(axis=0)
    return means * (np.abs(means) > np.maximum(threshold, 2 * draws.std(axis=0)))
