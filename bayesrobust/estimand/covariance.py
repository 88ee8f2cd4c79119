"""The sandwich covariance of a linearized model, relative to its model-based covariance.

The estimator is HC2, or CR2 for clusters, with two small-sample corrections. Each squared residual
is shrunk toward the model's variance by `PRIOR_DEGREES_OF_FREEDOM`, as in a moderated t-test (Smyth
2004), so that a level with few rows has a positive variance. Each direction is then inflated to
match Student's quantile at Satterthwaite's degrees of freedom (Bell and McCaffrey 2002). Where the
residuals contradict the model's variance, the shrinkage is withdrawn, which gives Welch's interval.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from bayesrobust.estimand.linearization import Linearization, PseudoRows
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.sandwich import ClusterScores, compute_t_ratio

# The minimum that gives a finite posterior variance to a level with one row.
PRIOR_DEGREES_OF_FREEDOM = 3.0
_CONFLICT_P_VALUE = 0.05  # below this, shrinkage is proportional to the excess variance's p-value
_TIE_BREAK_WEIGHT = 1e-6  # weight of the sandwich in choosing the principal directions


def estimate_covariance_ratio(
    model: Linearization, whitening: Array, cluster: Array | None, has_link: bool
) -> Array:
    """Estimate the sandwich covariance in coordinates where the model's is the identity.

    ``whitening`` maps those coordinates to the columns of ``model.X``. Rows are clustered by
    ``cluster`` and by each grouping factor. For crossed factors, each direction takes the larger
    variance.
    """
    factors = [cluster, *(term.codes for term in model.effects)]
    clusterings: Sequence[Array | None] = _list_outermost_factors(
        [c for c in factors if c is not None]
    )
    ratio, *other_ratios = (
        _estimate_by_cluster(model, whitening, codes, has_link) for codes in clusterings or [None]
    )
    for other_ratio in other_ratios:
        ratio = take_larger_covariance(ratio, other_ratio)
    return ratio


def take_larger_covariance(first: Array, second: Array) -> Array:
    """Return ``first`` plus the positive semidefinite part of ``second - first``."""
    excess, axes = np.linalg.eigh(second - first)
    return first + (axes * np.maximum(excess, 0.0)) @ axes.T


def _find_parents(codes: Array, outer_codes: Array) -> Array | None:
    """Find the outer level that contains each level of ``codes``; None if it is not nested."""
    parents = np.zeros(codes.max() + 1, int)
    parents[codes] = outer_codes
    return parents if np.array_equal(parents[codes], outer_codes) else None


def _list_outermost_factors(factors: Sequence[Array]) -> list[Array]:
    """List the factors that are not nested in another factor."""
    outermost: list[Array] = []
    for codes in sorted(factors, key=np.max):
        if all(_find_parents(codes, outer) is None for outer in outermost):
            outermost.append(codes)
    return outermost


def _collect_scores(
    model: Linearization, whitening: Array, codes: Array | None
) -> tuple[ClusterScores, list[PseudoRows]]:
    """Collect the cluster scores, including nested effects, and list the crossed effects."""
    if codes is None:
        return ClusterScores.from_rows(model.X @ whitening, model.residuals, None), model.effects
    parts, crossed = [(model.X, model.residuals, codes)], []
    for term in model.effects:
        parents = None if term.codes is None else _find_parents(term.codes, codes)
        if parents is None:
            crossed.append(term)
        else:
            parts.append((term.X, term.residuals, parents.take(term.levels, mode="clip")))
    X, residuals, all_codes = map(np.concatenate, zip(*parts, strict=True))
    return ClusterScores.from_rows(X @ whitening, residuals, all_codes), crossed


def _estimate_by_cluster(
    model: Linearization, whitening: Array, codes: Array | None, has_link: bool
) -> Array:
    """Estimate the corrected sandwich for clusters ``codes``; None means independent rows."""
    scores, crossed = _collect_scores(model, whitening, codes)
    axes, leverages = scores.axes, scores.leverages
    prior_weights = PRIOR_DEGREES_OF_FREEDOM * leverages
    if has_link and codes is None:
        # A GLM score has excess kurtosis 1 / information, so rows with few expected events
        # estimate their variance poorly and are shrunk more.
        information = model.information * np.square(model.predictor_units)
        prior_weights = prior_weights * (1 + 0.5 / (information + 1e-30))
    total_weights = 1 - leverages + prior_weights
    dispersion = leverages @ np.square(scores.residuals) / (leverages @ (1 - leverages) + 1e-9)
    prior_variances = max(dispersion, 1.0) * prior_weights / total_weights
    moderated = scores.compute_scores(total_weights**-0.5)
    ratio = moderated.T @ moderated + (axes.T * prior_variances) @ axes
    crossed_ratio = np.zeros_like(ratio)
    for term in crossed:
        crossed_ratio += (rows := term.X @ whitening).T @ rows
    ratio += crossed_ratio
    directions = _find_principal_directions(scores, ratio)
    variances = np.vecdot(directions.T @ ratio, directions.T)
    cluster_degrees = scores.count_effective_clusters(directions) - 1
    model_inverse_degrees = _compute_model_inverse_degrees(model, whitening @ directions)
    prior_fractions = (prior_weights / total_weights) @ np.square(axes @ directions)
    degrees = np.maximum(
        cluster_degrees + PRIOR_DEGREES_OF_FREEDOM,
        cluster_degrees / np.maximum(1 - prior_fractions, 1e-9),
    )
    degrees = _limit_degrees(degrees, moderated @ directions, variances)
    inflation = _compute_inflation(degrees, model_inverse_degrees)

    raw_variances, raw_degrees = _estimate_raw_variances(
        scores, crossed_ratio, directions, cluster_degrees
    )
    raw_inflation = _compute_inflation(raw_degrees, model_inverse_degrees)
    raw_inflation *= np.sqrt(raw_variances / variances)
    conflict = 1 - chdtrc(raw_degrees, raw_degrees * raw_variances) / _CONFLICT_P_VALUE
    inflation += conflict.clip(0) * (raw_inflation - inflation).clip(0)
    matrix = (directions * inflation) @ directions.T
    return matrix @ ratio @ matrix


def _estimate_raw_variances(
    scores: ClusterScores, crossed_ratio: Array, directions: Array, cluster_degrees: Array
) -> tuple[Array, Array]:
    """Estimate each direction's variance without shrinkage, and its degrees of freedom."""
    raw_scores = scores.compute_corrected_scores(0.5) @ directions
    variances = np.square(raw_scores).sum(axis=0) + 1e-300
    variances += np.vecdot(directions.T @ crossed_ratio, directions.T)
    degrees = np.maximum(cluster_degrees, PRIOR_DEGREES_OF_FREEDOM)
    return variances, _limit_degrees(degrees, raw_scores, variances)


def _compute_inflation(degrees: Array, model_inverse_degrees: Array) -> Array:
    """Compute the factor on each direction's sd that gives it Student's 95% quantile.

    The posterior already has Student-t tails from the variances that the model estimates.
    """
    return compute_t_ratio(1 / np.maximum(1 / degrees - model_inverse_degrees, 1e-9))


def _find_principal_directions(scores: ClusterScores, ratio: Array) -> Array:
    """Find orthonormal directions that differ in how many clusters inform them.

    In a balanced design the sandwich ``ratio`` breaks ties, so that the result does not depend on
    the coding of the levels.
    """
    concentration = (scores.axes.T * scores.leverages) @ scores.axes
    scaled_ratio = ratio * (np.trace(concentration) / np.trace(ratio))
    return np.linalg.eigh(concentration + _TIE_BREAK_WEIGHT * scaled_ratio)[1]


def _limit_degrees(design_degrees: Array, scores: Array, variances: Array) -> Array:
    """Lower the degrees of freedom in directions where a few ``scores`` dominate the variance."""
    # A Normal score has E[score**4] = 3 * variance**2.
    inverse_degrees = np.square(np.square(scores) / variances).sum(axis=0) / 3
    return 1 / np.maximum(1 / design_degrees, inverse_degrees)


def _compute_model_inverse_degrees(model: Linearization, directions: Array) -> Array:
    """Compute Satterthwaite's ``1 / df`` for the model-based variance in each direction."""
    inverse_degrees, residual_fraction = np.zeros(directions.shape[1]), np.ones(directions.shape[1])
    for term in model.effects:
        effect_fraction = np.square(term.X @ directions).sum(axis=0)
        inverse_degrees += np.square(effect_fraction) / (term.levels[-1] + PRIOR_DEGREES_OF_FREEDOM)
        residual_fraction -= effect_fraction
    residual_degrees = max(len(model.X) - len(directions), 0) + PRIOR_DEGREES_OF_FREEDOM
    return inverse_degrees + np.square(residual_fraction) / residual_degrees
