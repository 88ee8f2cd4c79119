"""Standard errors of a point fit: classical, sandwich or bootstrap."""

from functools import cached_property

import numpy as np

from bayesrobust.estimators.losses import SquaredLoss
from bayesrobust.estimators.options import EstimatorOptions
from bayesrobust.estimators.problem import RegressionProblem, Solution
from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.numerics.irls import compute_weighted_gram, run_irls
from bayesrobust.numerics.sandwich import ClusterScores

_RESAMPLE_COUNT = 300  # bootstrap resamples
_BATCH_CELLS = 2**19  # resamples times rows in one batch of refits
_REFIT_TOLERANCE, _REFIT_MAX_ITERATIONS = 0.01, 50  # of IRLS on a resample
_MIN_RELATIVE_WEIGHT = 1e-12  # smaller weights, relative to the largest, count as zero
_ZERO_TOLERANCE = 1e-6  # for 1 - leverage, and for a contrast's relative part in a null space
# The sandwich needs the loss's Hessian, relative to the weighted Gram matrix, to have eigenvalues
# above this. Otherwise the bootstrap is used.
_MIN_CURVATURE = 0.02
_MIN_SE_FRACTION = 0.1  # a coefficient depends on a row that gives this much of its standard error


class CovarianceEstimator:
    """The standard errors of a fit, and the contrasts that its weighted rows identify.

    It works in coordinates where the weighted design is orthonormal and the scale is 1, so
    that least squares has the identity as its covariance.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        solution: Solution,
        options: EstimatorOptions,
        cluster: Array | None,
    ) -> None:
        self._problem, self._solution, self._options = problem, solution, options
        self._cluster, self._is_robust = cluster, bool(cluster is not None or options.covariance)
        weights = solution.irls_result.weights[0]
        # A weight at the level of rounding error must not make a coefficient appear identified.
        self._weights = np.where(weights > _MIN_RELATIVE_WEIGHT * weights.max(), weights, 0.0)
        support = build_orthogonal_basis(problem.Q, self._weights)
        sqrt_total_weight = np.sqrt(self._weights.sum())
        self._Z = support.Q / sqrt_total_weight
        self._to_coefficients = (
            problem.to_coefficients @ support.to_coefficients / sqrt_total_weight
        )
        self._unsupported_directions = np.linalg.qr(support.null_space).Q
        self._leverage = self._weights * np.vecdot(self._Z, self._Z)
        self.unit_leverage_rows = np.flatnonzero(self._leverage > 1 - _ZERO_TOLERANCE)
        is_scale_known = (
            options.scale is not None
            and isinstance(solution.loss, SquaredLoss)
            and not self._is_robust
        )
        self.degrees_of_freedom = np.inf if is_scale_known else problem.n - problem.rank

    @property
    def covariance_type(self) -> str:
        """The name of the covariance estimator used, such as "sandwich" or "bootstrap"."""
        return self._covariance[1]

    def count_degrees_of_freedom(self) -> Array:
        """Return the degrees of freedom of each coefficient's t interval."""
        if self._cluster is None:
            return np.full(len(self._to_coefficients), max(self.degrees_of_freedom, 1.0))
        return self._scores.count_degrees_of_freedom(self._to_coefficients)

    def compute_standard_errors(self, contrasts: Array) -> Array:
        """Compute standard errors of ``contrasts @ coefficients``; infinite if not identified."""
        if self.degrees_of_freedom == 0:
            return np.full(len(contrasts), np.inf)
        variances, axes = np.linalg.eigh(self._covariance[0])
        # At the scale floor the residuals understate the noise, so variances are at least 1.
        is_at_floor = (
            self._options.scale is None and self._solution.scale <= self._problem.scale_floor
        )
        factor = self._to_coefficients @ (
            axes * np.sqrt(np.maximum(variances, 1.0 if is_at_floor else 0.0))
        )
        errors = self._solution.scale * _compute_row_norms(contrasts @ factor)
        null_space = self._problem.basis.null_space
        is_aliased = np.abs(contrasts @ null_space) > _ZERO_TOLERANCE * (
            np.abs(contrasts) @ np.abs(null_space)
        )
        return np.where(
            is_aliased.any(axis=1) | self.find_unsupported_contrasts(contrasts), np.inf, errors
        )

    def find_unsupported_contrasts(self, contrasts: Array) -> Array:
        """Mark the contrasts that depend on a direction informed only by rows of zero weight."""
        coordinates = contrasts @ self._problem.to_coefficients
        unsupported_norms = _compute_row_norms(coordinates @ self._unsupported_directions)
        return unsupported_norms > _ZERO_TOLERANCE * _compute_row_norms(coordinates)

    def find_dependent_terms(self, row: int) -> Array:
        """Mark the coefficients that depend on ``row``, one of ``unit_leverage_rows``."""
        effect = self._to_coefficients @ self._Z[row] * np.sqrt(self._weights[row])
        return np.abs(effect) > _MIN_SE_FRACTION * _compute_row_norms(self._to_coefficients)

    @cached_property
    def _covariance(self) -> tuple[Array, str]:
        loss, u = self._solution.loss, self._solution.standardized_residuals
        if isinstance(loss, SquaredLoss) and not self._is_robust:
            return np.eye(self._Z.shape[1]), "classical"
        # A row of leverage 1 has zero residual, so its model-based variance is added separately.
        rows = self.unit_leverage_rows
        unit_leverage_Z = self._Z[rows] * self._weights[rows, None]
        added_covariance = unit_leverage_Z.T @ unit_leverage_Z
        prefix = "" if self._cluster is None else "cluster-robust "
        if not self._solution.needs_bootstrap:
            slopes = loss.psi_slope(u)
            curvature = compute_weighted_gram(self._Z, slopes[None])[0]
            if np.linalg.eigvalsh(curvature)[0] > _MIN_CURVATURE:
                name = self._options.covariance or "sandwich"
                return self._compute_sandwich(slopes, curvature) + added_covariance, prefix + name
        return self._compute_bootstrap_covariance() + added_covariance, prefix + "bootstrap"

    @cached_property
    def _scores(self) -> ClusterScores:
        sqrt_weights = np.sqrt(self._weights)
        psi = self._solution.loss.psi(self._solution.standardized_residuals)
        residuals = np.divide(psi, sqrt_weights, out=np.zeros_like(psi), where=sqrt_weights > 0)
        return ClusterScores.from_rows(self._Z * sqrt_weights[:, None], residuals, self._cluster)

    def _compute_sandwich(self, slopes: Array, curvature: Array) -> Array:
        u, scale_influence = self._solution.standardized_residuals, self._solution.scale_influence
        if self._is_robust or scale_influence is None:
            # HC3, CR2 or CR3, which correct for the small residuals of high-leverage rows.
            is_cr2 = self._cluster is not None and self._options.covariance is None
            meat = self._scores.compute_corrected_covariance(0.5 if is_cr2 else 1.0)
        else:
            # Croux, Dhaene and Hoorelbeke (2003): include the sampling error of the S-scale.
            psi = self._solution.loss.psi(u)
            scores = self._Z * psi[:, None] - np.outer(scale_influence, (slopes * u) @ self._Z)
            meat = scores.T @ scores
        bread = np.linalg.inv(curvature)
        return bread @ meat @ bread

    def _compute_bootstrap_covariance(self) -> Array:
        """Refit resampled rows or clusters from the solution, with its loss and scale fixed."""
        n, u = self._problem.n, self._solution.standardized_residuals
        rng = np.random.default_rng(self._options.seed)
        codes = np.arange(n) if self._cluster is None else self._cluster
        cluster_count = codes.max() + 1
        probabilities = np.full(cluster_count, 1 / cluster_count)
        shifts = [
            self._refit_resamples(
                u, rng.multinomial(cluster_count, probabilities, batch.stop - batch.start)[:, codes]
            )
            for batch in split_row_blocks(_RESAMPLE_COUNT, max(1, _BATCH_CELLS // n))
        ]
        return np.atleast_2d(np.cov(np.vstack(shifts).T))

    def _refit_resamples(self, u: Array, counts: Array) -> Array:
        def compute_weights(residuals: Array) -> tuple[Array, Array]:
            return counts * self._solution.loss.weight(residuals), np.ones(len(counts))

        start = np.zeros((len(counts), self._Z.shape[1]))
        return run_irls(
            self._Z, u, start, compute_weights, tol=_REFIT_TOLERANCE, max_iter=_REFIT_MAX_ITERATIONS
        ).coefficients


def _compute_row_norms(rows: Array) -> Array:
    return np.hypot.reduce(np.abs(rows), axis=1, initial=0.0)
