"""Conjugate gradients, and operations on stacks of small matrices."""

from collections.abc import Callable

import numpy as np

from bayesrobust.numerics.arrays import Array

_MAX_CG_ITERATIONS, _CG_TOLERANCE = 200, 1e-4  # for conjugate gradients


def sum_outer_products(codes: Array, level_count: int, first: Array, second: Array) -> Array:
    """Sum the outer products of the rows of ``first`` and ``second`` within each level."""
    sums = [[np.bincount(codes, a * b, level_count) for b in second.T] for a in first.T]
    return np.transpose(sums, (2, 0, 1))


def invert_matrices(matrices: Array) -> Array:
    return 1 / matrices if matrices.shape[1] == 1 else np.linalg.inv(matrices)


def make_positive_semidefinite(matrices: Array) -> Array:
    """Replace the eigenvalues of each matrix by their absolute values."""
    if matrices.shape[1] == 1:
        return np.abs(matrices)
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return (eigenvectors * np.abs(eigenvalues)[:, None]) @ eigenvectors.mT


def solve_conjugate_gradients(
    multiply: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    x: Array,
) -> Array:
    """Solve ``multiply(x) = rhs`` for every column of ``rhs``, starting from ``x``."""
    residual = rhs - multiply(x)
    direction = precondition(residual)
    squared_norm = np.einsum("ij,ij->j", residual, direction)
    # The last column (the response) is in standard errors, so it also has an absolute tolerance.
    threshold = _CG_TOLERANCE**2 * np.einsum("ij,ij->j", rhs, precondition(rhs))
    threshold[-1] = min(threshold[-1], _CG_TOLERANCE * len(x))
    for _ in range(_MAX_CG_ITERATIONS):
        if np.all(squared_norm <= threshold):
            break
        product = multiply(direction)
        step_length = squared_norm / (np.einsum("ij,ij->j", direction, product) + 1e-300)
        x, residual = x + step_length * direction, residual - step_length * product
        preconditioned = precondition(residual)
        previous, squared_norm = squared_norm, np.einsum("ij,ij->j", residual, preconditioned)
        direction = preconditioned + squared_norm / (previous + 1e-300) * direction
    return x
