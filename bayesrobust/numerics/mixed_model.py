"""An approximate linear mixed model, fitted in time and memory linear in rows and levels.

With suitable row weights, it is the linearisation of any model with groups or smooths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.linear_algebra import (
    invert_matrices,
    make_positive_semidefinite,
    solve_conjugate_gradients,
    sum_outer_products,
)
from bayesrobust.numerics.scale import MAD_TO_SD, compute_robust_scale, median
from bayesrobust.numerics.tails import (
    compute_stratum_bounds,
    compute_tail_bounds,
    has_larger_scale,
)

# The prior fraction of outlying levels. Their effects are Student-t with these degrees of freedom,
# and a scale of this many times the sd of the inlying levels' estimates.
LEVEL_OUTLIER_FRACTION, LEVEL_OUTLIER_NU, LEVEL_OUTLIER_WIDTH = 0.03, 3.0, 5.0
_SMOOTH_VARIANCE_FACTOR = 100  # on a smooth's initial variance, so that it can fit oscillations
_MIN_INLIER_WEIGHT = 0.01  # levels with less weight are left out of the observed covariance
# The weight of the extra level in the expected covariance; it has weight 1 in the observed one.
_EXTRA_LEVEL_WEIGHT = 0.25
# The robust sd of the effects over the current sd is multiplied by 1 + _SMALL_SAMPLE_CORRECTION /
# level_count, and clipped to [_MIN_SD_RATIO, 1].
_SMALL_SAMPLE_CORRECTION, _MIN_SD_RATIO = 4, 0.1


@dataclass(frozen=True, eq=False)
class EffectBlock:
    """The random effects of one grouping factor or smooth: q effects for each level.

    Attributes
    ----------
    Z : array of shape (n, q), or (n, level_count) for a smooth
        A row's mean gains its row of ``Z`` times its level's effects. For a smooth, ``Z`` is the
        basis, and each column is a level with one effect.
    codes : int array of shape (n,), or None for a smooth
        Each row's level.
    level_count : int
    correlation_mask : array of shape (q, q)
        The entries of the effects' covariance that may be nonzero.
    strata : sequence of bool arrays of shape (level_count,)
        Sets of levels that share a value of a predictor, and may have a different variance.
    """

    Z: Array
    codes: Array | None
    level_count: int
    correlation_mask: Array
    strata: Sequence[Array] = ()

    @property
    def effect_count(self) -> int:
        return len(self.correlation_mask)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The sparse design matrix, with a column for each effect of each level."""
        n, m = self.Z.shape
        first_columns = np.zeros(n, int) if self.codes is None else self.codes * m
        entries = (
            self.Z.ravel(),
            (first_columns[:, None] + np.arange(m)).ravel(),
            np.arange(n + 1) * m,
        )
        return sparse.csr_array(entries, shape=(n, self.level_count * self.effect_count))

    def compute_information(self, weighted_Z: Array) -> Array:
        """Compute ``Z.T @ weighted_Z`` over each level's rows, with shape (level_count, q, q)."""
        if self.codes is None:
            return np.einsum("nk,nk->k", self.Z, weighted_Z)[:, None, None]
        sums = sum_outer_products(self.codes, self.level_count, self.Z, weighted_Z)
        return (sums + sums.mT) / 2

    def compute_row_variances(self, covariances: Array) -> Array:
        if self.codes is None:
            return np.square(self.Z) @ covariances[:, 0, 0]
        return np.einsum("na,nab,nb->n", self.Z, covariances[self.codes], self.Z)


@dataclass
class LevelEstimates:
    """The current estimates for one `EffectBlock`.

    Attributes
    ----------
    covariance, outlier_scale_matrix : arrays of shape (q, q)
        The covariance of inlying levels, and the Student-t scale matrix of outlying ones.
    outlier_probability : array of shape (level_count,)
    effects : array of shape (level_count, q)
    coefficient_sensitivity : array of shape (level_count, q, p)
        Minus the derivative of ``effects`` with respect to the coefficients.
    reduced_Z : array with the shape of ``Z``
        ``Z`` after eliminating the later blocks.
    information : array of shape (level_count, q, q)
        Each level's likelihood information, marginal over the later blocks.
    outlier_bounds : array of shape (level_count,), or None
        Upper bounds on ``outlier_probability``: near zero for levels that a long tail of the
        inlier distribution explains. None if there is no such tail.
    """

    covariance: Array
    outlier_scale_matrix: Array
    outlier_probability: Array
    effects: Array
    coefficient_sensitivity: Array
    reduced_Z: Array
    information: Array
    outlier_bounds: Array | None = None

    @property
    def precision(self) -> Array:
        """Each level's prior precision, with the Student-t EM weight on the outlier component."""
        inverse_scale = np.linalg.inv(self.outlier_scale_matrix)
        probability = self.outlier_probability[:, None, None]
        squared_distance = np.vecdot(self.effects @ inverse_scale, self.effects)[:, None, None]
        outlier_precision = (
            inverse_scale
            * (LEVEL_OUTLIER_NU + len(inverse_scale))
            / (LEVEL_OUTLIER_NU + squared_distance)
        )
        return (1 - probability) * np.linalg.inv(self.covariance) + probability * outlier_precision


class MixedModel:
    """The model ``y = X @ coefficient_step + sum(Z @ effects for each block) + noise``.

    ``blocks`` are in increasing order of ``level_count``. ``is_robust`` allows outlying levels.

    Attributes
    ----------
    level_estimates : list of LevelEstimates
        One for each block, after `initialize_effects`.
    coefficient_step, information : arrays of shapes (p,) and (p, p)
        The last solution of `solve_equations`, and its precision marginal over the effects.
    """

    def __init__(self, blocks: Sequence[EffectBlock], is_robust: bool) -> None:
        self.blocks, self.is_robust = blocks, is_robust
        self.level_estimates: list[LevelEstimates] = []
        self._cell_codes: dict[tuple[int, int], Array] = {}

    def initialize_effects(self, residuals: Array, min_scale: float) -> Array:
        """Set the random intercepts to the level medians, and return the residuals from them.

        Each effect's initial variance corresponds to an sd of at least ``min_scale`` in ``y``.
        """
        scale = max(compute_robust_scale(residuals), min_scale)
        for block in self.blocks:
            effects = np.zeros((block.level_count, block.effect_count))
            mean_squares = (
                np.mean(np.square(block.Z), axis=0).reshape(-1, block.effect_count).sum(axis=0)
            )
            variances = scale**2 / np.where(mean_squares > 0, mean_squares, 1.0)
            if block.codes is None:
                variances *= _SMOOTH_VARIANCE_FACTOR
            elif np.all(block.Z[:, 0] == 1):
                effects[:, 0] = _compute_level_medians(residuals, block.codes, block.level_count)
                residuals = residuals - effects[block.codes, 0]
            outlier_scale_matrix, empty = np.diag(LEVEL_OUTLIER_WIDTH**2 * variances), np.empty(0)
            outlier_probability = np.zeros(block.level_count)
            if self.is_robust:
                outlier_probability[np.square(effects[:, 0]) > outlier_scale_matrix[0, 0]] = 1.0
            self.level_estimates.append(
                LevelEstimates(
                    np.diag(variances),
                    outlier_scale_matrix,
                    outlier_probability,
                    effects,
                    empty,
                    empty,
                    empty,
                )
            )
        return residuals

    def solve_equations(self, X: Array, y: Array, weights: Array, prior_precision: Array) -> Array:
        """Solve the mixed-model equations: update the effects, and return the coefficient step.

        ``weights`` are the row precisions, and ``prior_precision`` is that of the step.
        """
        p, precisions = X.shape[1], [levels.precision for levels in self.level_estimates]
        self._eliminate_blocks(weights, precisions)
        empty = sparse.csr_array((len(y), 0))
        Z = sparse.hstack([empty, *(block.matrix for block in self.blocks)], format="csr")
        block_information = [b.compute_information(b.Z * weights[:, None]) for b in self.blocks]
        self._conditional_covariances = [
            invert_matrices(a + b) for a, b in zip(block_information, precisions, strict=True)
        ]
        Xy, Z_transposed = np.column_stack([X, y]), Z.T.tocsr()
        starts = [
            np.dstack(
                [
                    estimates.coefficient_sensitivity,
                    estimates.effects + estimates.coefficient_sensitivity @ self.coefficient_step,
                ]
            )
            if estimates.coefficient_sensitivity.shape[2:] == (p,)
            else np.zeros((*estimates.effects.shape, p + 1))
            for estimates in self.level_estimates
        ]
        solution = solve_conjugate_gradients(
            lambda x: (
                Z_transposed @ (weights[:, None] * (Z @ x))
                + self._multiply_block_diagonal(precisions, x)
            ),
            lambda x: self._multiply_block_diagonal(self._conditional_covariances, x),
            Z_transposed @ (weights[:, None] * Xy),
            np.vstack([np.empty((0, p + 1)), *(start.reshape(-1, p + 1) for start in starts)]),
        )
        # This form of the Schur complement is positive semidefinite even if `solution` is inexact.
        residuals = Xy - Z @ solution
        penalty = solution.T @ self._multiply_block_diagonal(precisions, solution)
        cross_products = (residuals.T * weights) @ residuals + penalty
        diagonal = np.diag(cross_products)[:p]
        self.information = (
            cross_products[:p, :p]
            + prior_precision
            + np.diag(1e-10 * diagonal + 1e-14 * diagonal.max(initial=0))
        )
        self.coefficient_step: Array = np.linalg.solve(self.information, cross_products[:p, p])
        for levels, part in zip(self.level_estimates, self._split_by_block(solution), strict=True):
            levels.coefficient_sensitivity = part[..., :p]
            levels.effects = part[..., p] - part[..., :p] @ self.coefficient_step
        return self.coefficient_step

    @property
    def fitted_effects(self) -> Array:
        """The contribution of the random effects to each row's mean."""
        pairs = zip(self.blocks, self.level_estimates, strict=True)
        return np.sum([block.matrix @ levels.effects.ravel() for block, levels in pairs], axis=0)

    @property
    def row_variances(self) -> Array:
        """The conditional variance of each row's random effect, maximised over the blocks."""
        pairs = zip(self.blocks, self._conditional_covariances, strict=True)
        return np.max(
            [block.compute_row_variances(covariances) for block, covariances in pairs],
            axis=0,
            initial=0.0,
        )

    def update_covariances(self) -> None:
        """Update the covariances once (Fellner 1986, Schall 1991), and the outlier estimates."""
        for block, levels in zip(self.blocks, self.level_estimates, strict=True):
            information, covariance = levels.information, levels.covariance
            precision = np.linalg.inv(covariance)
            score = ((information + levels.precision) @ levels.effects[..., None])[..., 0]
            conditional = invert_matrices(information + precision)
            effects, explained = (conditional @ score[..., None])[..., 0], covariance - conditional
            if self.is_robust and block.codes is not None:
                levels.outlier_scale_matrix, levels.outlier_probability = _estimate_level_outliers(
                    levels, score, effects, explained
                )
                levels.outlier_bounds = _compute_level_bounds(levels, score, block.strata)
                if levels.outlier_bounds is not None:
                    levels.outlier_probability = np.minimum(
                        levels.outlier_probability, levels.outlier_bounds
                    )
            inlier_weights = 1 - levels.outlier_probability + 1e-6
            # An extra level with the mean conditional covariance keeps the variances positive.
            weighted_effects = effects.T * inlier_weights * (inlier_weights > _MIN_INLIER_WEIGHT)
            observed = weighted_effects @ effects + conditional.mean(axis=0)
            expected = (
                np.tensordot(inlier_weights, explained, 1)
                + conditional.mean(axis=0) * _EXTRA_LEVEL_WEIGHT
            )
            transform = np.linalg.cholesky(observed) @ np.linalg.inv(np.linalg.cholesky(expected))
            levels.covariance = transform @ covariance @ transform.T * block.correlation_mask
            levels.covariance += 1e-10 * np.diag(np.diag(levels.covariance))

    def _eliminate_blocks(self, weights: Array, precisions: Sequence[Array]) -> None:
        """Run Gaussian elimination from the last block to the first, ignoring fill-in."""
        conditionals: dict[int, Array] = {}
        for k, block in reversed(list(enumerate(self.blocks))):
            reduced = block.Z
            for m, conditional in conditionals.items() if block.codes is not None else ():
                later_block, cells = self.blocks[m], self._get_cell_codes(k, m)
                cross_information = sum_outer_products(
                    cells, cells.max() + 1, later_block.Z, reduced * weights[:, None]
                )
                parts = (
                    self.level_estimates[m].reduced_Z,
                    conditional[later_block.codes],
                    cross_information[cells],
                )
                reduced = reduced - np.einsum("na,nab,nbc->nc", *parts)
            levels = self.level_estimates[k]
            levels.reduced_Z = reduced
            levels.information = make_positive_semidefinite(
                block.compute_information(reduced * weights[:, None])
            )
            if block.codes is not None:
                conditionals[k] = invert_matrices(levels.information + precisions[k])

    def _get_cell_codes(self, k: int, m: int) -> Array:
        """Return each row's cell in the cross-classification of blocks ``k`` and ``m``, cached."""
        if (k, m) not in self._cell_codes:
            first, second = (np.asarray(self.blocks[j].codes) for j in (k, m))
            pairs = first * self.blocks[m].level_count + second
            self._cell_codes[k, m] = np.unique(pairs, return_inverse=True)[1]
        return self._cell_codes[k, m]

    def _split_by_block(self, x: Array) -> list[Array]:
        ends = np.cumsum(
            [block.level_count * block.effect_count for block in self.blocks], dtype=int
        )
        parts = zip(self.blocks, np.split(x, ends), strict=False)
        return [part.reshape(block.level_count, block.effect_count, -1) for block, part in parts]

    def _multiply_block_diagonal(self, matrices: Sequence[Array], x: Array) -> Array:
        products = (
            matrix * part if matrix.shape[1] == 1 else matrix @ part
            for matrix, part in zip(matrices, self._split_by_block(x), strict=True)
        )
        return np.vstack([x[:0], *(product.reshape(-1, x.shape[1]) for product in products)])


def _estimate_level_outliers(
    levels: LevelEstimates, score: Array, effects: Array, explained: Array
) -> tuple[Array, Array]:
    """Estimate the scale matrix of outlying levels, and each level's outlier probability."""
    # Rescale to the median effect: an outlier inflates the variance, which would mask it.
    abs_z = np.abs(effects) / np.sqrt(np.abs(np.einsum("lcc->lc", explained)) + 1e-300)
    correction = 1 + _SMALL_SAMPLE_CORRECTION / len(abs_z)
    sd_ratios = np.clip(MAD_TO_SD * median(abs_z.T) * correction, _MIN_SD_RATIO, 1.0)
    inlier_covariance = levels.covariance * np.outer(sd_ratios, sd_ratios)
    mean_precision = (
        levels.information.mean(axis=0) + np.linalg.inv(inlier_covariance) / LEVEL_OUTLIER_WIDTH**2
    )
    outlier_scale_matrix = LEVEL_OUTLIER_WIDTH**2 * (
        inlier_covariance + np.linalg.inv(mean_precision)
    )

    def compute_log_marginal(covariance: Array) -> Array:
        precision = levels.information + np.linalg.inv(covariance)
        quadratic_form = np.vecdot(score, (invert_matrices(precision) @ score[..., None])[..., 0])
        return (
            quadratic_form - np.linalg.slogdet(precision)[1] - np.linalg.slogdet(covariance)[1]
        ) / 2

    outlier_log_marginal = compute_log_marginal(outlier_scale_matrix)
    log_bayes_factor = outlier_log_marginal - compute_log_marginal(inlier_covariance)
    prior_log_odds = np.log(LEVEL_OUTLIER_FRACTION / (1 - LEVEL_OUTLIER_FRACTION))
    return outlier_scale_matrix, expit(log_bayes_factor + prior_log_odds)


def _compute_level_bounds(
    levels: LevelEstimates, score: Array, strata: Sequence[Array]
) -> Array | None:
    """Apply `compute_tail_bounds` to each effect; return None if no outlying level is explained."""
    probability = levels.outlier_probability
    if probability.max() < LEVEL_OUTLIER_FRACTION:
        return None
    estimates = np.matvec(
        invert_matrices(levels.information + np.linalg.inv(levels.outlier_scale_matrix)), score
    )
    by_effect, is_explained = [], probability > 0.5
    for column in estimates.T:
        by_effect.append(bounds := np.ones(len(column)))
        if np.any(probability > 0.5):
            bounds[:] = compute_tail_bounds(column, probability, 1 - probability)
        for in_stratum in strata:
            if has_larger_scale(column[in_stratum], column[~in_stratum]):
                stratum_bounds = compute_stratum_bounds(column[in_stratum], probability[in_stratum])
                bounds[in_stratum] = np.minimum(bounds[in_stratum], stratum_bounds)
                is_explained |= in_stratum & (probability > LEVEL_OUTLIER_FRACTION)
    bounds = np.max(by_effect, axis=0)
    return bounds if np.any(is_explained & (bounds < 0.5)) else None


def _compute_level_medians(values: Array, codes: Array, level_count: int) -> Array:
    """Compute each level's median, taking the one of two middle values that is nearer zero."""
    ordered, sizes = values[np.lexsort((values, codes))], np.bincount(codes, minlength=level_count)
    starts = np.cumsum(sizes) - sizes
    low, high = (ordered.take(starts + k // 2, mode="clip") for k in (sizes - 1, sizes))
    return np.where(np.abs(low) < np.abs(high), low, high) * (sizes > 0)
