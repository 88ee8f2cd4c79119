"""Checks on the flagged outliers: their number, their structure and the posterior's modes."""

from collections.abc import Iterator

import numpy as np

from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.numerics.arrays import thin_evenly
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.numerics.scale import compute_mad, compute_mad_about_zero
from bayesrobust.numerics.starts import fit_lad_subsets
from bayesrobust.results.checks.context import CheckContext, Note

_MIN_MODE_WEIGHT = 0.05  # modes with less weight are not reported
_DOMINANT_MODE_WEIGHT = 0.8  # from this weight of the main mode, multimodality is only a note
_MIN_ROWS_PER_COEFFICIENT = 10  # needed to report gross errors under a non-robust likelihood
_HIGH_OUTLIER_FRACTION = 0.2  # of the rows, or of a factor's levels; more is a caution
_PRIOR_GRID_SIZE = 200  # interior points at which the prior of outlier_share is evaluated
_MAX_VARIANCE_RATIO = 0.6  # posterior over prior variance of outlier_share; more is a caution

_MIN_STRUCTURE_FRACTION = 0.1  # of the rows must be flagged for `check_outlier_structure`
# That check thins the outliers to the larger of a fixed count and a count per coefficient.
_STRUCTURE_ROWS, _STRUCTURE_ROWS_PER_COEFFICIENT = 1000, 5
_MIN_DISTINCT_RESPONSES = 3  # outliers with fewer distinct values are taken for missing-data codes
# Outliers are structured if their scale about a regression of their own is within the larger of
# these: a number of inlier sds, and a fraction of their scale about the main fit.
_MAX_STRUCTURE_SCALE, _MAX_STRUCTURE_SCALE_RATIO = 2.5, 0.2
_MAX_MINORITY_SIGN_FRACTION = 0.1  # of a shifted group may lie on the other side of the fit

# A level is contaminated if it has this many outliers, they are most of its rows, and its outlier
# fraction is over this multiple of the overall one.
_MIN_LEVEL_OUTLIERS, _MIN_LEVEL_FRACTION_RATIO = 3, 3


def check_multimodality(context: CheckContext) -> Iterator[str]:
    """Report several modes, by the coefficient on which the two most probable differ most."""
    modes = [mode for mode in context.trace.mode_summaries if mode.weight >= _MIN_MODE_WEIGHT]
    if len(modes) < 2:
        return
    differences = np.abs(modes[0].coefficients - modes[1].coefficients)
    j = int(np.argmax(differences / context.coefficient_sds))
    descriptions = "; ".join(
        f"{mode.weight:.0%} at {context.coefficient_names[j]} = {mode.coefficients[j]:.3g}, with "
        f"{context.format_rows(mode.outlier_indices)} flagged"
        for mode in modes
    )
    count = {2: "two", 3: "three"}.get(len(modes), str(len(modes)))
    text = (
        f"The posterior has {count} modes of weight {_MIN_MODE_WEIGHT:.0%} or more: "
        f"{descriptions}. The means and intervals average over the modes. See fit.modes, and mark "
        "known inliers with trusted=."
    )
    yield text if modes[0].weight < _DOMINANT_MODE_WEIGHT else Note(text)


def check_likelihood_robustness(context: CheckContext) -> Iterator[str]:
    """Report outliers that the high-breakdown search found and this likelihood cannot resist."""
    likelihood, search = context.spec.likelihood, context.search
    if not likelihood.is_robust:
        min_rows = _MIN_ROWS_PER_COEFFICIENT * len(context.coefficient_names)
        if len(search.gross_error_rows) and context.design.n >= min_rows:
            yield (
                "A robust fit has extreme residuals at "
                f"{context.format_rows(search.gross_error_rows)}, and this likelihood is not "
                "robust to outliers. The default likelihood downweights them."
            )
    elif not likelihood.guards_leverage:
        masked_rows = search.leverage_rows[~context.is_flagged[search.leverage_rows]]
        if len(masked_rows) > len(search.leverage_rows) / 2:
            yield (
                f"Leverage: the fit follows {context.format_rows(masked_rows)}, which a "
                "high-breakdown fit identifies as outlying in both the predictors and the "
                "response. The default likelihood is robust to such rows."
            )


def check_high_outlier_fraction(context: CheckContext) -> Iterator[str]:
    if (fraction := context.is_flagged.mean()) > _HIGH_OUTLIER_FRACTION:
        consequence = ", so the fit describes a minority of the data" if fraction > 0.5 else ""
        yield (
            f"High outlier fraction: {fraction:.0%} of the rows are flagged{consequence}. Inspect "
            "fit.plot(). Unless that much contamination is plausible, the model may lack a term, "
            "or the response may need a transformation."
        )


def check_outlier_fraction_identifiability(context: CheckContext) -> Iterator[str]:
    """Report an ``outlier_share`` whose posterior keeps most of its prior's variance."""
    for parameter in context.spec.layout.parameters:
        if parameter.name == "outlier_share":
            draws, prior = context.draws[parameter.name], parameter.prior
            grid = np.linspace(prior.lower, prior.upper, _PRIOR_GRID_SIZE + 2)[1:-1]
            log_prior = prior.log_density(grid)
            weights = np.exp(log_prior - log_prior.max())
            if draws.var() > _MAX_VARIANCE_RATIO * np.cov(grid, aweights=weights, ddof=0):
                yield (
                    f"The outlier share ({draws.mean():.0%} ± {draws.std():.0%}) is determined "
                    "mostly by its prior: the data barely distinguish outliers from inliers."
                )


def check_outlier_structure(context: CheckContext) -> Iterator[str]:
    """Report outliers that follow a regression of their own, fitted by least absolute deviation."""
    design, basis, rank = context.design, context.basis, context.basis.rank
    outliers = np.flatnonzero(context.is_flagged & design.is_uncensored)
    if len(outliers) < max(_MIN_STRUCTURE_FRACTION * design.n, 2 * rank + 2) or context.is_exact:
        return
    rows = thin_evenly(outliers, max(_STRUCTURE_ROWS, _STRUCTURE_ROWS_PER_COEFFICIENT * rank))
    if len(np.unique(design.y[rows])) < _MIN_DISTINCT_RESPONSES:
        return
    z = context.residuals[rows] / context.scale[rows]
    outlier_basis = build_orthogonal_basis(basis.Q[rows] / context.scale[rows, None])
    step = fit_lad_subsets(outlier_basis.Q, z, np.ones((1, len(z)), bool), 1e-9)[0]
    scale = float(compute_mad_about_zero(z - outlier_basis.Q @ step)) * len(z) / (len(z) - rank)
    main_fit_scale = float(compute_mad_about_zero(z))
    if scale > max(_MAX_STRUCTURE_SCALE, _MAX_STRUCTURE_SCALE_RATIO * main_fit_scale):
        return
    change = basis.to_coefficients @ outlier_basis.to_coefficients @ step
    if compute_mad(z) > 2 * max(scale, 1.0) and context.spec.mean.is_linear:
        j = int(np.argmax(np.abs(change) / context.coefficient_sds * context.is_slope))
        value = context.draws["beta"][:, j].mean() + change[j]
        pattern = f"follow a separate regression, with {context.coefficient_names[j]} = {value:.3g}"
    elif min(np.mean(z > 0), np.mean(z < 0)) > _MAX_MINORITY_SIGN_FRACTION:
        return
    else:
        pattern = f"share an offset of about {np.median(context.residuals[rows]):+.3g} from the fit"
    yield (
        f"The data may come from two populations: the {len(outliers):,} flagged rows {pattern}. "
        "If a variable distinguishes the populations, add it to the formula."
    )


def check_contaminated_levels(context: CheckContext) -> Iterator[str]:
    """Report levels of a grouping factor in which most rows are flagged."""
    min_fraction = max(0.5, _MIN_LEVEL_FRACTION_RATIO * context.is_flagged.mean())
    for group in context.design.groups:
        sizes, counts = np.bincount(group.codes), np.bincount(group.codes, context.is_flagged)
        is_contaminated = (counts >= _MIN_LEVEL_OUTLIERS) & (counts > sizes * min_fraction)
        if is_contaminated.any():
            yield (
                "Outliers are concentrated by group: most rows are flagged in "
                f"{group.describe_levels(np.flatnonzero(is_contaminated))}. Check for a systematic "
                "difference there."
            )


def check_outlying_levels(context: CheckContext) -> Iterator[str]:
    """Report levels whose group effect is an outlier among the factor's effects."""
    for term in context.spec.groups:
        group = context.design.groups[term.factor_index]
        probabilities = term.compute_outlier_probability(context.draws)
        if not (count := int(np.sum(probabilities > OUTLIER_THRESHOLD))):
            continue
        levels = group.describe_levels(np.argsort(-probabilities, kind="stable")[:count])
        if term.population.outliers is None:
            yield (
                f"Outlying group effects: {levels}. Under this likelihood they inflate the "
                "between-group variance and can bias the coefficients; the default likelihood "
                "downweights them."
            )
        else:
            text = (
                "Outlying group effects, downweighted in the population estimates: "
                f"{levels}. See fit.group_effects(), and check for a systematic difference there."
            )
            yield text if count > _HIGH_OUTLIER_FRACTION * term.level_count else Note(text)


def check_leverage_clusters(context: CheckContext) -> Iterator[str]:
    """Report the high-leverage rows that are flagged."""
    rows = context.search.leverage_rows[context.is_flagged[context.search.leverage_rows]]
    if len(rows) > 1 and context.spec.likelihood.guards_leverage:
        yield (
            f"High-leverage outliers: {context.format_rows(rows)} are outlying in both the "
            "predictors and the response, and are modelled as a separate population."
        )
