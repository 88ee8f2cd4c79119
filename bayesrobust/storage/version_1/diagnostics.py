"""The diagnostics of release 0.1.0, which its files do not store.

The messages keep that release's exact text, so that a loaded fit shows what it showed when saved.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import describe_rows
from bayesrobust.inference.trace import Trace
from bayesrobust.model.settings import SearchSummary
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.scale import (
    compute_resolution_floor,
    compute_robust_correlation,
    compute_rounding_floor,
    find_largest_tie,
    median,
)
from bayesrobust.results.verdict import Diagnostics
from bayesrobust.storage.version_1.parts import HighLeverageOutliers

_OUTLIER_THRESHOLD = 0.5  # a row is flagged above this outlier probability
_MIN_MODE_WEIGHT = 0.05  # modes with less weight are not reported
# Serial correlation is reported above both this value and this many standard errors.
_MIN_CORRELATION, _MIN_CORRELATION_Z = 0.3, 4.5
_MAX_DIVERGENT_FRACTION = 0.01
_MIN_ROWS_PER_COEFFICIENT = 10  # to report gross errors under a non-robust likelihood
_MAX_VARIANCE_RATIO = 0.6  # posterior / prior variance of the outlier fraction
_MIN_TIE_COUNT, _MIN_TIE_FRACTION = 3, 0.25  # a tie is reported if it reaches both
_MAX_LISTED_ALIASED, _MAX_LISTED_INFLUENTIAL = 8, 6  # terms that a message names
# An influential set has at most this many rows, and at most 1 + n // _ROWS_PER_INFLUENTIAL_ROW.
_MAX_INFLUENTIAL_ROWS, _ROWS_PER_INFLUENTIAL_ROW = 3, 20
_MIN_LEVERAGE = 0.1  # rows with less leverage are not tested for influence
_MAX_ADDED_VARIANCE = 3  # relative increase in a coefficient's variance from deleting one row
_MAX_VARIANCE_FRACTION = 0.85  # of a coefficient's variance, contributed by an influential set


def run_diagnostics(
    posterior: Posterior,
    trace: Trace,
    search: SearchSummary,
    basis: Basis,
    relative_scales: Array,
    residuals: Array,
) -> Diagnostics:
    design, is_inlier = posterior.design, trace.outlier_probability <= _OUTLIER_THRESHOLD
    correlation = _compute_serial_correlation(posterior, relative_scales, residuals, is_inlier)
    cautions = [
        *_check_multimodality(posterior, trace),
        *_check_robustness(posterior, trace, search),
        *_check_outlier_fraction(posterior, trace),
        *_check_degenerate_scale(posterior, residuals, is_inlier),
        *_check_identifiability(posterior, basis),
        *_check_influential_rows(posterior, basis, relative_scales, trace.outlier_probability),
    ]
    max_correlation = max(_MIN_CORRELATION, _MIN_CORRELATION_Z / np.sqrt(is_inlier.sum() + 1))
    if design.time is None and abs(correlation) > max_correlation:
        cautions.append(
            f"Serial correlation: neighbouring rows' residuals correlate at {correlation:.2f}, so "
            "the intervals are unreliable. For a series, pass autocorrelation=; otherwise a term "
            "may be missing, or the table is sorted by the response."
        )
    if (divergent_fraction := trace.diverging.mean()) > _MAX_DIVERGENT_FRACTION:
        cautions.append(
            f"{divergent_fraction:.0%} of the draws diverged, so the tails may be under-sampled."
        )
    notes = [
        f"Far out in the predictors, {describe_rows(design.labels[flagged_rows])} miss the fit to "
        "the bulk, and are set aside as a population of their own."
        for rule in posterior.spec.contamination
        if isinstance(rule, HighLeverageOutliers)
        and len(flagged_rows := rule.rows[~is_inlier[rule.rows]]) > 1
    ]
    diagnostics = Diagnostics.from_trace(trace, cautions, [*design.notes, *notes], correlation)
    if trace.has_converged:
        return diagnostics
    return replace(
        diagnostics,
        headline=f"NOT CONVERGED: R-hat is {diagnostics.max_r_hat:.3f} and ESS "
        f"{diagnostics.min_ess:,.0f}, where at most 1.01 and at least 400 are needed. Do not use "
        "these numbers. Try more draws, fewer terms or tighter priors.",
    )


def _check_multimodality(posterior: Posterior, trace: Trace) -> Iterator[str]:
    modes = [mode for mode in trace.mode_summaries if mode.weight >= _MIN_MODE_WEIGHT]
    if len(modes) < 2:
        return
    terms = posterior.spec.coefficient_names
    sd = trace.constrained_draws[..., : len(terms)].std(axis=(0, 1))
    j = int(np.argmax(np.abs(modes[0].coefficients - modes[1].coefficients) / sd))
    mode_text = "; ".join(
        f"{mode.weight:.0%} for {terms[j]} = {mode.coefficients[j]:.3g}, rejecting "
        + (
            describe_rows(posterior.design.labels[mode.outlier_indices])
            if len(mode.outlier_indices)
            else "no rows"
        )
        for mode in modes
    )
    count_text = {2: "two", 3: "three"}.get(len(modes), str(len(modes)))
    yield (
        f"The data support {count_text} stories (competing modes): {mode_text}. The means and "
        "intervals blend them; see fit.modes, and mark rows you know to be good with trusted=."
    )


def _check_robustness(posterior: Posterior, trace: Trace, search: SearchSummary) -> Iterator[str]:
    labels, likelihood = posterior.design.labels, posterior.spec.likelihood
    if not likelihood.is_robust:
        rows = search.gross_error_rows
        min_row_count = _MIN_ROWS_PER_COEFFICIENT * posterior.spec.mean.coefficients.size
        if len(rows) and len(labels) >= min_row_count:
            yield (
                f"A robust fit leaves {describe_rows(labels[rows])} far off, and this "
                "likelihood lets them pull. The default likelihood sets outliers aside."
            )
    elif not likelihood.guards_leverage:
        rows = search.leverage_rows
        unflagged_rows = rows[trace.outlier_probability[rows] <= _OUTLIER_THRESHOLD]
        if len(unflagged_rows) > len(rows) / 2:
            yield (
                f"Leverage: the fit follows {describe_rows(labels[unflagged_rows])}, which lie "
                "far out in the predictors and disagree with the bulk. The default likelihood "
                "guards against this."
            )


def _check_outlier_fraction(posterior: Posterior, trace: Trace) -> Iterator[str]:
    for parameter in posterior.layout.parameters:
        if parameter.name == "outlier_share":
            fraction = trace.constrained_draws[..., posterior.layout.slices[parameter.name]]
            grid = np.linspace(parameter.prior.lower, parameter.prior.upper, 202)[1:-1]
            log_prior = parameter.prior.log_density(grid)
            prior_variance = np.cov(grid, aweights=np.exp(log_prior - log_prior.max()), ddof=0)
            if fraction.var() > _MAX_VARIANCE_RATIO * prior_variance:
                yield (
                    f"The outlier share ({fraction.mean():.0%} ± {fraction.std():.0%}) is "
                    "determined mostly by its prior: these data can hardly tell outliers from "
                    "inliers."
                )
    if (flagged_fraction := np.mean(trace.outlier_probability > _OUTLIER_THRESHOLD)) > 0.5:
        yield (
            f"The fit rejects {flagged_fraction:.0%} of the rows, so it describes a minority of "
            "the data."
        )


def _check_degenerate_scale(
    posterior: Posterior, residuals: Array, is_inlier: Array
) -> Iterator[str]:
    design, y = posterior.design, posterior.design.y[posterior.design.is_uncensored]
    value, count = find_largest_tie(y)
    if count >= max(_MIN_TIE_COUNT, _MIN_TIE_FRACTION * len(y)):
        min_scale = compute_resolution_floor(y) * (design.yerr is None)
        floor_text = (
            f" The scatter is held above {min_scale:g}, half of its step." if min_scale else ""
        )
        yield (
            f"Ties: {count} of {len(y)} values of {design.response} are tied at {value:g}."
            f"{floor_text}"
        )
    if is_inlier.any() and median(np.abs(residuals[is_inlier])) < compute_rounding_floor(design.y):
        yield (
            f"The fit is exact: it passes through {is_inlier.sum():,} rows to within rounding, so "
            "they say nothing of the noise."
        )


def _check_identifiability(posterior: Posterior, basis: Basis) -> Iterator[str]:
    n = posterior.design.n
    if aliased_terms := [
        term
        for term, is_aliased in zip(posterior.spec.coefficient_names, basis.is_aliased, strict=True)
        if is_aliased
    ]:
        term_text = ", ".join(aliased_terms[:_MAX_LISTED_ALIASED])
        if len(aliased_terms) > _MAX_LISTED_ALIASED:
            term_text += f" and {len(aliased_terms) - _MAX_LISTED_ALIASED} more"
        yield (
            f"The data cannot separate {term_text} (collinear terms). Only the priors set these "
            "coefficients apart; fitted values are not affected."
        )
    if posterior.spec.noise_scale.sigma and posterior.design.is_uncensored.sum() - basis.rank <= 1:
        yield f"With {n} rows for {basis.rank} coefficients, the priors decide the scatter."


def _check_influential_rows(
    posterior: Posterior, basis: Basis, relative_scales: Array, probability: Array
) -> Iterator[str]:
    if posterior.design.is_uncensored.sum() - basis.rank <= 1:
        return
    descriptions = [
        f"{term} rests on {'one row' if len(rows) == 1 else f'{len(rows)} rows'} "
        f"({describe_rows(posterior.design.labels[rows])})"
        for term, rows in _iter_influential_rows(posterior, basis, relative_scales, probability)
    ]
    if descriptions:
        text = "; ".join(descriptions[:_MAX_LISTED_INFLUENTIAL])
        if len(descriptions) > _MAX_LISTED_INFLUENTIAL:
            text += f"; {len(descriptions) - _MAX_LISTED_INFLUENTIAL} more do likewise"
        yield f"Few rows: {text}. An error there would go unnoticed."


def _iter_influential_rows(
    posterior: Posterior, basis: Basis, relative_scales: Array, probability: Array
) -> Iterator[tuple[str, Array]]:
    """Yield each term that a few rows determine under weighted least squares, and those rows."""
    sqrt_weights = np.sqrt(1 - probability) * (probability <= _OUTLIER_THRESHOLD) / relative_scales
    weighted = build_orthogonal_basis(basis.Q * sqrt_weights[:, None])
    leverage = np.vecdot(weighted.Q, weighted.Q) / len(sqrt_weights)
    # A row's leverage bounds its fraction of any coefficient's variance.
    rows = np.flatnonzero(leverage > _MIN_LEVERAGE)
    effects = basis.to_coefficients @ weighted.to_coefficients
    effects /= np.hypot.reduce(effects, axis=1, keepdims=True, initial=1e-300)
    variance_fractions = (effects @ weighted.Q[rows].T) ** 2 / len(sqrt_weights)
    max_row_count = min(_MAX_INFLUENTIAL_ROWS, 1 + len(sqrt_weights) // _ROWS_PER_INFLUENTIAL_ROW)
    for term, fractions, is_aliased in zip(
        posterior.spec.coefficient_names, variance_fractions, basis.is_aliased, strict=True
    ):
        if is_aliased or not len(rows):
            continue
        added_variance = fractions / (1 + 1e-12 - leverage[rows])  # on deleting the row
        top_indices = np.argsort(-fractions)[:max_row_count]
        if added_variance.max() > _MAX_ADDED_VARIANCE:
            yield term, rows[[added_variance.argmax()]]
        elif fractions[top_indices].sum() > _MAX_VARIANCE_FRACTION:
            row_count = 1 + np.searchsorted(
                np.cumsum(fractions[top_indices]), _MAX_VARIANCE_FRACTION
            )
            yield term, np.sort(rows[top_indices[:row_count]])


def _compute_serial_correlation(
    posterior: Posterior, relative_scales: Array, residuals: Array, is_inlier: Array
) -> float:
    z = (residuals / relative_scales)[is_inlier & posterior.design.is_uncensored]
    if len(z) == 0 or median(np.abs(z)) < compute_rounding_floor(posterior.design.y):
        return 0.0
    return compute_robust_correlation(z[1:], z[:-1])
