"""Iteratively reweighted least squares (IRLS), on a batch of fits at once.

Every M-estimator and EM algorithm in the package is `run_irls` with its own weight function.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesrobust.numerics.arrays import Array, split_row_blocks

# The convergence test caps a step at this multiple of the gradient per unit of weight.
_MAX_STEP_TO_GRADIENT = 1e4
_RELATIVE_PRECISION = 1e-14  # a smaller step, relative to the coefficients, is rounding error
# The ridge that makes a Gram matrix invertible, relative to each diagonal entry and to the largest.
_RIDGE_PER_ENTRY, _RIDGE_PER_LARGEST = 1e-13, 1e-15
# With more columns than this, a Gram matrix uses BLAS's symmetric product, which halves the work.
_SYMMETRIC_PRODUCT_COLUMNS = 48
_BLOCK_ROWS_PER_COLUMN = 8  # the block size of the symmetric product
_BLOCK_CELLS, _MIN_BLOCK_ROWS = 2**16, 256  # the block size of the general product

# Maps residuals (fits, n) to weights (fits, n) and the scale (fits,) used to standardise them.
type WeightFunction = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class IrlsResult:
    """The final state of a batch of fits. ``history`` has shape (steps + 1, fits, p)."""

    coefficients: Array
    residuals: Array
    weights: Array
    scale: Array
    converged: Array
    history: Array


def compute_weighted_gram(Q: Array, weights: Array) -> Array:
    """Compute ``Q.T @ diag(w) @ Q`` for each row ``w`` of ``weights``."""
    fit_count, p = len(weights), Q.shape[1]
    gram = np.zeros((fit_count, p, p))
    if p > _SYMMETRIC_PRODUCT_COLUMNS and weights.min(initial=0) >= 0:
        for fit_gram, sqrt_weights in zip(gram, np.sqrt(weights), strict=True):
            for rows in split_row_blocks(len(Q), _BLOCK_ROWS_PER_COLUMN * p):
                block = Q[rows] * sqrt_weights[rows, None]
                fit_gram += block.T @ block
        return gram
    block_size = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // max(1, fit_count * p))
    for rows in split_row_blocks(len(Q), block_size):
        block = Q[rows]
        gram += (np.ascontiguousarray(block.T) * weights[:, None, rows]) @ block
    return gram


def compute_wls_step(Q: Array, residuals: Array, weights: Array) -> Array:
    """Compute the coefficient step that minimises the weighted sum of squared ``residuals``.

    The step is zero in directions that ``weights`` leave undetermined.
    """
    return _solve_normal_equations(compute_weighted_gram(Q, weights), (weights * residuals) @ Q)


def _solve_normal_equations(gram: Array, gradient: Array) -> Array:
    """Solve ``gram @ step = gradient``, after adding a tiny ridge to ``gram`` in place."""
    diagonal = np.einsum("fjj->fj", gram)
    largest = diagonal.max(axis=1, keepdims=True, initial=0)
    diagonal += _RIDGE_PER_ENTRY * diagonal + _RIDGE_PER_LARGEST * largest + 1e-300
    return np.linalg.solve(gram, gradient[..., None])[..., 0]


def run_irls(
    Q: Array, y: Array, start: Array, compute_weights: WeightFunction, *, tol: float, max_iter: int
) -> IrlsResult:
    """Iterate from each row of ``start`` until no coordinate moves by ``tol`` times the scale.

    ``Q`` should be well conditioned, with columns of mean square near 1: see
    `build_orthogonal_basis`.
    """
    history = [start]
    residuals = y - start @ Q.T
    weights, scale = compute_weights(residuals)
    converged = np.zeros(len(start), dtype=bool)
    for _ in range(max_iter):
        gradient = (weights * residuals) @ Q
        step = _solve_normal_equations(compute_weighted_gram(Q, weights), gradient)
        # In a direction with zero weight, the step is amplified rounding error and never shrinks.
        gradient_size = np.abs(gradient).max(axis=1, initial=0) / (weights.sum(axis=1) + 1e-300)
        step_size = np.minimum(
            np.abs(step).max(axis=1, initial=0), _MAX_STEP_TO_GRADIENT * gradient_size
        )
        history.append(history[-1] + step)
        residuals = y - history[-1] @ Q.T
        previous_scale = scale
        weights, scale = compute_weights(residuals)
        change = np.maximum(step_size, np.abs(scale - previous_scale))
        rounding_error = _RELATIVE_PRECISION * np.abs(history[-1]).max(axis=1, initial=0)
        converged = change <= tol * scale + rounding_error
        if converged.all():
            break
    return IrlsResult(history[-1], residuals, weights, scale, converged, np.array(history))
