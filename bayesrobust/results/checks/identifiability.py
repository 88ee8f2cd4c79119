"""Checks on how well the data determine each coefficient: collinearity, influence and priors."""

from collections.abc import Iterator

import numpy as np

from bayesrobust.data.messages import join_truncated
from bayesrobust.model.initial_fit import OUTLIER_Z_THRESHOLD
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.checks.context import CheckContext

# Rows are influential if omitting them multiplies a coefficient's variance by more than this.
_MAX_VARIANCE_INFLATION = 4.0
_MIN_INFLUENTIAL_LEVERAGE = 0.1  # rows with a lower hat value are not examined
# A set of rows is also influential if it contributes this fraction of a coefficient's variance.
_INFLUENTIAL_VARIANCE_FRACTION = 0.85
_MAX_INFLUENTIAL_ROWS = 3  # in such a set; larger sets are left to `check_influential_region`
_ROWS_PER_INFLUENTIAL_ROW = 20  # such a set has at most 1 + n // this rows
_MAX_LISTED_COEFFICIENTS = 6

# An influential region is reported if it is small (at most 10 rows and n / 5), or if its own
# intercept exceeds both `OUTLIER_Z_THRESHOLD` residual sds and `_MIN_REGION_Z` standard errors.
_MAX_SMALL_REGION_ROWS, _SMALL_REGION_DIVISOR = 10, 5
_MIN_REGION_Z = 3.0
_COLLINEARITY_TOLERANCE = 1e-6  # relative squared norm below which an indicator is in the model

_MAX_DIVERGENT_FRACTION = 0.01
# Distance from the posterior median to an end of the 95% interval, in prior sds, above which a
# parameter counts as unbounded. The prior alone gives 1.96.
_MAX_TAIL_LENGTH = 0.8
_TAIL_QUANTILES = (0.025, 0.5, 0.975)


def check_identifiability(context: CheckContext) -> Iterator[str]:
    """Report collinear terms, and too few rows to estimate sigma."""
    pairs = zip(context.coefficient_names, context.basis.is_aliased, strict=True)
    if aliased := [name for name, is_aliased in pairs if is_aliased]:
        yield (
            f"The data cannot separate {join_truncated(aliased)} (collinear terms). These "
            "coefficients are identified only by their priors; fitted values are not affected."
        )
    if context.spec.noise_scale.sigma and context.residual_dof <= 1:
        yield (
            f"With {context.design.n} rows for {context.basis.rank} coefficients, sigma is "
            "determined mostly by its prior."
        )


def _compute_coefficient_directions(context: CheckContext) -> tuple[Array, Array]:
    """Return the map from weighted coordinates to coefficients, as unit rows and their norms.

    The rows of aliased coefficients are zero.
    """
    transform = context.basis.to_coefficients @ context.weighted_basis.to_coefficients
    norms = np.hypot.reduce(transform, axis=1, initial=1e-300)
    return transform / norms[:, None] * ~context.basis.is_aliased[:, None], norms


def check_influential_rows(context: CheckContext) -> Iterator[str]:
    """Report coefficients that very few rows determine, under weighted least squares."""
    Q, n = context.weighted_basis.Q, context.design.n
    leverage = np.vecdot(Q, Q) / n
    # A row's fraction of a coefficient's variance is at most its leverage.
    rows = np.flatnonzero(leverage > _MIN_INFLUENTIAL_LEVERAGE)
    if context.residual_dof <= 1 or not len(rows):
        return
    variance_fractions = (_compute_coefficient_directions(context)[0] @ Q[rows].T) ** 2 / n
    max_rows = min(_MAX_INFLUENTIAL_ROWS, 1 + n // _ROWS_PER_INFLUENTIAL_ROW)
    clauses = []
    for name, fractions in zip(context.coefficient_names, variance_fractions, strict=True):
        added_variance = fractions / (1 + 1e-12 - leverage[rows])  # relative, if the row is omitted
        top = np.argsort(-fractions)[:max_rows]
        if added_variance.max() > _MAX_VARIANCE_INFLATION - 1:
            influential = rows[[added_variance.argmax()]]
        elif fractions[top].sum() > _INFLUENTIAL_VARIANCE_FRACTION:
            last = np.searchsorted(np.cumsum(fractions[top]), _INFLUENTIAL_VARIANCE_FRACTION)
            influential = np.sort(rows[top[: 1 + last]])
        else:
            continue
        count = "one row" if len(influential) == 1 else f"{len(influential)} rows"
        clauses.append(f"{name} rests on {count} ({context.format_rows(influential)})")
    if clauses:
        if (unlisted_count := len(clauses) - _MAX_LISTED_COEFFICIENTS) > 0:
            clauses[_MAX_LISTED_COEFFICIENTS:] = [f"and likewise for {unlisted_count} more"]
        yield f"Influential rows: {'; '.join(clauses)}. An error in such a row could go undetected."


def check_influential_region(context: CheckContext) -> Iterator[str]:
    """Report a high-leverage group of inliers that determines a coefficient.

    A bias that those rows share would shift the fit and barely show in their residuals, so the
    check computes the coefficient with a separate intercept for them (a mean-shift model).
    """
    Q, n = context.weighted_basis.Q, context.design.n
    if context.residual_dof <= 1:
        return
    for region in context.search.regions:
        if len(rows := region[context.measured_inlier_mask[region]]) <= _MAX_INFLUENTIAL_ROWS:
            continue
        directions, norms = _compute_coefficient_directions(context)
        indicator = context.sqrt_weights[rows]
        projection = indicator @ Q[rows] / n
        offset_precision = indicator @ indicator - n * (projection @ projection)
        if offset_precision < _COLLINEARITY_TOLERANCE * (indicator @ indicator):
            continue  # the formula already gives these rows an intercept
        offset = context.residuals[rows] @ indicator**2 / offset_precision
        sensitivity = directions @ projection
        inflation = (1 + n * sensitivity**2 / offset_precision) * context.is_slope
        is_small = len(rows) <= min(_MAX_SMALL_REGION_ROWS, n / _SMALL_REGION_DIVISOR)
        threshold = max(OUTLIER_Z_THRESHOLD, _MIN_REGION_Z / np.sqrt(offset_precision))
        is_discrepant = abs(offset) / np.median(context.scale) > threshold
        j = int(inflation.argmax())
        if inflation[j] > _MAX_VARIANCE_INFLATION and (is_small or is_discrepant):
            adjusted = context.draws["beta"][:, j].mean() - offset * sensitivity[j] * norms[j]
            yield (
                f"Influential group: {len(rows):,} high-leverage rows "
                f"({context.format_rows(rows)}) largely determine {context.coefficient_names[j]}. "
                f"With a separate intercept for them, it would be about {adjusted:.3g}. A bias "
                "that they share would barely show in their residuals."
            )
            return


def check_prior_dominance(context: CheckContext) -> Iterator[str]:
    """Report user priors that dominate, by the posterior's derivatives under power-scaling."""
    user_priors, beta = dict(context.settings.priors), context.spec.mean.coefficients
    dominated = []
    for name, prior, x in zip(beta.terms, beta.priors, context.draws["beta"].T, strict=True):
        if name in user_priors and x.std() > 0:
            z, log_prior = (x - x.mean()) / x.std(), prior.log_density(x)
            centred = log_prior - log_prior.mean()
            mean_derivative, variance_derivative = np.array([z, z * z]) @ centred / len(z)
            # The prior moves the mean by over one sd, or supplies over half of the precision.
            if abs(mean_derivative) > 1 or variance_derivative < -0.5:
                dominated.append(name)
    if dominated:
        yield (
            f"The priors strongly influence {', '.join(dominated)}. See "
            "fit.prior_sensitivity(), and check that the priors are in the data's units."
        )


def check_divergences(context: CheckContext) -> Iterator[str]:
    if (fraction := context.trace.diverging.mean()) > _MAX_DIVERGENT_FRACTION:
        yield f"{fraction:.0%} of the draws diverged, so the tails may be under-sampled."


def check_unbounded_parameters(context: CheckContext) -> Iterator[str]:
    """Report curve parameters with a posterior tail whose length is comparable to the prior's."""
    if context.spec.mean.is_linear:
        return
    beta = context.spec.mean.coefficients
    all_quantiles = np.quantile(context.draws["beta"], _TAIL_QUANTILES, axis=0).T
    unbounded = []
    for name, prior, quantiles in zip(beta.terms, beta.priors, all_quantiles, strict=True):
        if prior.family not in ("Normal", "LogNormal"):
            continue
        tail_lengths = np.diff(np.log(quantiles) if prior.family == "LogNormal" else quantiles)
        is_open_below, is_open_above = tail_lengths > _MAX_TAIL_LENGTH * prior.arguments["sigma"]
        if is_open_below and is_open_above:
            unbounded.append(name)
        elif is_open_below or is_open_above:
            unbounded.append(f"{name} from {'below' if is_open_below else 'above'}")
    if unbounded:
        yield (
            f"The data do not bound {' or '.join(unbounded)}: the prior sets the extent of the "
            "interval and affects the estimate. Measure a wider range of x, fix a parameter in f, "
            "or pass priors= or bounds=."
        )
