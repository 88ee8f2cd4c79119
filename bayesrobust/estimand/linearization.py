"""Local approximation of a model by an unweighted linear regression with unit noise variance.

Derivatives are finite differences of the spec's formulas, so curves, links, censoring, errors in x
and autocorrelation need no special cases here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.backends.posterior import Posterior, RowBlock
from bayesrobust.backends.row_density import RowDensity
from bayesrobust.model.columns import LIKELIHOOD_WEIGHT
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.parameters import Values
from bayesrobust.model.terms import LOG_SCALE
from bayesrobust.model.terms.effects import PooledTerm
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.mixed_model import EffectBlock, LevelEstimates, MixedModel

_DIFFERENCE_STEP = 1e-3  # finite-difference step, in standard deviations
_MIN_INFORMATION = 1e-9  # per row, relative to that of Normal noise at the row's scale
_MIN_RETAINED_INFORMATION = 0.1  # the fraction of the positive curvature that counts in any case


@dataclass(frozen=True)
class PseudoRows:
    """The prior on one term's effects, as pseudo-observations (Henderson's equations).

    ``levels`` gives the level of each pseudo-observation, and ``codes`` that of each data row.
    ``codes`` is None for a smooth.
    """

    X: Array
    residuals: Array
    levels: Array
    codes: Array | None


@dataclass(frozen=True)
class Linearization:
    """The working design matrix and residuals, with any random effects profiled out.

    The columns of ``X`` correspond to those of the coefficients' ``scale_matrix``. An ordinal
    model has one more, for a shift of all its thresholds.

    Attributes
    ----------
    X, residuals : arrays of shape (n, p) and (n,)
        ``X[i] * residuals[i]`` is row i's score times the square root of its inlier probability.
    information : array of shape (n,)
        Each row's observed information about its predictor.
    predictor_units : array of shape (n,)
        The change in each predictor that makes ``information`` dimensionless.
    effects : list of PseudoRows
        One for each group or smooth term.
    cluster : int array of shape (n,), or None
        The clusters of correlated rows, apart from those of ``effects``.
    """

    X: Array
    residuals: Array
    information: Array
    predictor_units: Array
    effects: list[PseudoRows]
    cluster: Array | None


def linearize_model(
    posterior: Posterior, point: Array, inlier_probability: Array, draws: Array
) -> Linearization:
    """Linearize the inlier density at the constrained parameters ``point``.

    The constrained ``draws`` give the outlier probabilities of group levels.
    """
    values = posterior.layout.split_values(point[None])
    score, information, units = _differentiate_density(posterior, values, inlier_probability)
    is_included = inlier_probability > 0
    working_residuals = np.where(is_included, score / information, 0.0)
    weights = np.where(is_included, inlier_probability * information, 0.0)
    X = _differentiate_by_coefficients(posterior, values).T
    if posterior.design.is_ordinal:  # a shift of all thresholds is a negative intercept
        X = np.column_stack([X, -np.ones(posterior.n)])
    # Effects on the log scale are orthogonal to the mean's parameters.
    mean_terms = (term for term in posterior.spec.terms if term.predictor != LOG_SCALE)
    terms = [term for term in mean_terms if isinstance(term, PooledTerm)]
    effects = list[PseudoRows]()
    if terms:
        terms.sort(key=lambda term: term.gaussian_approximation.stage)
        model = _build_mixed_model(posterior, terms, values, posterior.layout.split_values(draws))
        response = working_residuals + model.fitted_effects
        step = model.solve_equations(X, response, weights, np.zeros(1))
        working_residuals = response - X @ step - model.fitted_effects
        for block, levels in zip(model.blocks, model.level_estimates, strict=True):
            X = X - block.matrix @ np.concatenate(levels.coefficient_sensitivity)
            effects.append(_build_pseudo_rows(block, levels))
    X *= np.sqrt(weights)[:, None]
    residuals = np.where(is_included, working_residuals * np.sqrt(information), 0.0)
    return Linearization(X, residuals, information, units, effects, posterior.design.cluster)


def _differentiate_density(
    posterior: Posterior, values: Values, inlier_probability: Array
) -> tuple[Array, Array, Array]:
    """Compute each row's inlier score and observed information for its predictor, and its unit."""
    (score, curvature), units = np.zeros((2, posterior.n)), np.ones(posterior.n)
    for block in posterior.iter_blocks_at(values):
        unit = _get_predictor_unit(posterior, block)
        step, inliers = _DIFFERENCE_STEP * unit, [replace(block.components[0], weight=1.0)]
        columns = block.columns | {LIKELIHOOD_WEIGHT: None}
        below, middle, above = (
            RowDensity(inliers, block.moments.mean + offset, columns, block.kind.censoring_side)
            .log_density()
            .ravel()
            for offset in (-step, 0.0, step)
        )
        rows = block.columns["position"]
        units[rows] = unit
        score[rows] = np.nan_to_num((above - below) / (2 * step), posinf=0, neginf=0)
        curvature[rows] = np.nan_to_num((2 * middle - above - below) / step**2, posinf=0)
    information = np.maximum(curvature, _MIN_INFORMATION / units**2)
    likelihood = posterior.spec.likelihood
    if isinstance(likelihood, GlmLikelihood) and not likelihood.family.is_exponential_dispersion:
        # Some rows have negative curvature, as zeros do under zero inflation. Keep the total.
        retained = (inlier_probability @ curvature) / (inlier_probability @ information)
        information *= max(retained, _MIN_RETAINED_INFORMATION)
    return score * posterior.precision_weights, information * posterior.precision_weights, units


def _get_predictor_unit(posterior: Posterior, block: RowBlock) -> Array:
    """Return a change in each row's predictor over which its log density is nearly quadratic."""
    if posterior.spec.likelihood.is_additive:
        return np.broadcast_to(block.moments.scale, block.moments.mean.shape).ravel()
    predictor = (block.columns["baseline"] + block.moments.mean).ravel()
    return block.components[0].family.link_functions.eta_unit(predictor)


def _differentiate_mean(
    posterior: Posterior, values: Values, directions: Mapping[str, Array], step: float
) -> Array:
    """Differentiate the mean along each row of ``directions``; the shape is (directions, n)."""
    direction_count = len(next(iter(directions.values())))
    batch = {name: np.repeat(value, direction_count + 1, axis=0) for name, value in values.items()}
    for name, direction in directions.items():
        batch[name][1:] += step * direction
    means = np.zeros((direction_count + 1, posterior.n))
    for block in posterior.iter_blocks_at(batch):
        means[block.draws, block.columns["position"]] = block.moments.mean
    means[1:] -= means[0]
    return np.nan_to_num(means[1:], copy=False, posinf=0, neginf=0) / step


def _differentiate_by_coefficients(posterior: Posterior, values: Values) -> Array:
    coefficients = posterior.spec.mean.coefficients
    # A linear mean uses these coordinates, which avoid cancellation with a large intercept.
    coordinates = {"beta:coordinates": coefficients.compute_coordinates(values, coefficients.size)}
    directions = {
        "beta": coefficients.scale_matrix.T,
        "beta:coordinates": np.eye(coefficients.size),
    }
    return _differentiate_mean(posterior, values | coordinates, directions, _DIFFERENCE_STEP)


def _build_mixed_model(
    posterior: Posterior, terms: list[PooledTerm], values: Values, draws: Values
) -> MixedModel:
    blocks, all_levels = [], []
    for term in terms:
        effect_count, population = len(term.names), term.population
        cholesky = np.zeros((effect_count, effect_count))
        for c, row in enumerate(population.compute_cholesky(values)):
            cholesky[c, : c + 1] = [np.ravel(entry)[0] for entry in row]
        codes = None
        outlier_probability, directions = np.zeros(term.level_count), np.eye(term.level_count)
        if isinstance(term, GroupTerm):
            # A row depends on one level, so all of the levels can be perturbed at once.
            codes = posterior.design.groups[term.factor_index].codes
            directions = np.ones((1, term.level_count))
            if population.outliers is not None:
                outlier_probability = term.compute_outlier_probability(draws)
        Z = np.vstack(
            [
                _differentiate_mean(posterior, values, {name: directions}, _DIFFERENCE_STEP * sd)
                for name, sd in zip(term.names, np.linalg.norm(cholesky, axis=1), strict=True)
            ]
        )
        outlier_cholesky = (
            cholesky if population.outliers is None else population.outliers.cholesky_factor
        )
        covariances = cholesky @ cholesky.T, outlier_cholesky @ outlier_cholesky.T
        effects = np.vstack(term.get_effects(values)).T
        blocks.append(
            EffectBlock(Z.T, codes, term.level_count, np.ones((effect_count, effect_count), bool))
        )
        all_levels.append(
            LevelEstimates(*covariances, outlier_probability, effects, *[np.empty(0)] * 3)
        )
    model = MixedModel(blocks, is_robust=False)
    model.level_estimates = all_levels
    return model


def _build_pseudo_rows(block: EffectBlock, levels: LevelEstimates) -> PseudoRows:
    precision_roots = np.linalg.cholesky(levels.precision).mT
    return PseudoRows(
        np.concatenate(precision_roots @ levels.coefficient_sensitivity),
        np.matvec(precision_roots, levels.effects).ravel(),
        np.repeat(np.arange(block.level_count), block.effect_count),
        block.codes,
    )
