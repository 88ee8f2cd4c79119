"""Pareto-smoothed importance sampling (PSIS), bridge sampling and resampling."""

import numpy as np
from scipy import special

from bayesrobust.numerics.arrays import Array

# PSIS smooths the largest min(0.2 * S, 3 * sqrt(S / efficiency)) of S ratios, and at least 5.
_MAX_TAIL_FRACTION, _TAIL_SIZE_FACTOR, _MIN_TAIL_SIZE = 0.2, 3, 5
_MIN_TAIL_RANGE = 1e-10  # a tail of smaller range, relative to the largest ratio, is constant
# Zhang and Stephens' grid: its size before adding sqrt(tail size), and its prior's scale factor.
_BASE_GRID_SIZE, _GRID_PRIOR_FACTOR = 30, 3
_SHAPE_PRIOR_COUNT = 10  # pseudo-observations that shrink the Pareto k toward 0.5
_MAX_PARETO_K = 0.7  # the reliability threshold for large samples
# The bridge estimate's bisection: its steps, and its bracket's margin around the log ratios.
_BISECTION_STEPS, _BRACKET_MARGIN = 64, 20


def compute_psis_weights(log_ratios: Array, efficiency: float = 1.0) -> tuple[Array, Array]:
    """Compute normalised log weights and the Pareto shape k for each row of ``log_ratios``.

    This is PSIS (Vehtari, Simpson, Gelman, Yao and Gabry 2024); ``efficiency`` is the ESS per
    draw. A row whose largest ratios are all equal is bounded: it is not smoothed, and has k = 0.
    """
    log_weights = log_ratios - log_ratios.max(axis=1, keepdims=True)
    draw_count = log_weights.shape[1]
    tail_size = int(
        min(_MAX_TAIL_FRACTION * draw_count, _TAIL_SIZE_FACTOR * np.sqrt(draw_count / efficiency))
    )
    tail_size = max(_MIN_TAIL_SIZE, tail_size)
    tail_indices = np.argpartition(log_weights, -tail_size - 1, axis=1)[:, -tail_size - 1 :]
    order = np.take_along_axis(log_weights, tail_indices, axis=1).argsort(axis=1)
    tail_indices = np.take_along_axis(tail_indices, order, axis=1)
    tail = np.exp(np.take_along_axis(log_weights, tail_indices, axis=1))
    cutoff, excess = tail[:, :1], tail[:, 1:] - tail[:, :1]

    with np.errstate(all="ignore"):
        k, scale = _fit_pareto(excess)
        log_survival = np.log1p(-(np.arange(tail_size) + 0.5) / tail_size)
        smoothed = np.log(cutoff + (scale / k)[:, None] * np.expm1(-k[:, None] * log_survival))
    is_bounded = excess[:, -1] < _MIN_TAIL_RANGE
    fitted_rows = np.flatnonzero(np.isfinite(smoothed).all(axis=1) & ~is_bounded)
    log_weights[fitted_rows[:, None], tail_indices[fitted_rows, 1:]] = np.minimum(
        smoothed[fitted_rows], 0.0
    )
    log_weights -= log_sum_exp(log_weights)[:, None]
    return log_weights, np.where(is_bounded, 0.0, np.where(np.isfinite(k), k, np.inf))


def _fit_pareto(excess: Array) -> tuple[Array, Array]:
    """Fit a generalised Pareto's shape and scale to each sorted row (Zhang and Stephens 2009)."""
    tail_size = excess.shape[1]
    grid_size = _BASE_GRID_SIZE + int(np.sqrt(tail_size))
    # A chain that repeats a draw gives ties at the cutoff, so take the quartile of the rest.
    tie_counts = np.sum(excess <= 0, axis=1)
    quartile_index = np.minimum(
        tie_counts + np.maximum((tail_size - tie_counts + 2) // 4 - 1, 0), tail_size - 1
    )
    quartile = np.take_along_axis(excess, quartile_index[:, None], axis=1)
    offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    grid = 1 / excess[:, -1:] + offsets / (_GRID_PRIOR_FACTOR * quartile)
    shapes = np.column_stack([np.log1p(-b[:, None] * excess).mean(axis=1) for b in grid.T])
    weights = special.softmax(tail_size * (np.log(-grid / shapes) - shapes - 1), axis=1)
    b = np.vecdot(weights, grid)
    k = np.log1p(-b[:, None] * excess).mean(axis=1)
    return (tail_size * k + 0.5 * _SHAPE_PRIOR_COUNT) / (tail_size + _SHAPE_PRIOR_COUNT), -k / b


def compute_pareto_k_threshold(draw_count: int) -> float:
    """Compute the Pareto k above which PSIS with ``draw_count`` draws is unreliable."""
    return min(1 - 1 / float(np.log10(draw_count)), _MAX_PARETO_K)


def compute_importance_ess(log_weights: Array) -> float:
    """Compute the effective sample size ``sum(w)**2 / sum(w**2)``."""
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights @ weights))


def log_sum_exp(values: Array) -> Array:
    """Compute ``logsumexp`` over the last axis, several times faster than SciPy."""
    largest = values.max(axis=-1)
    return largest + np.log(np.exp(values - largest[..., None]).sum(axis=-1))


def estimate_bridge_log_ratio(
    first_log_ratios: Array, second_log_ratios: Array
) -> tuple[float, float]:
    """Estimate the log ratio of two densities' normalising constants, and its standard error.

    This is bridge sampling (Meng and Wong 1996). The arguments hold ``log(first / second)`` at
    draws from each density. The standard error assumes independent draws.
    """
    log_ratios = np.concatenate([first_log_ratios, second_log_ratios]) + np.log(
        len(first_log_ratios) / len(second_log_ratios)
    )
    # At the optimal estimate, the first density's responsibilities sum to its number of draws.
    bracket = [log_ratios.min() - _BRACKET_MARGIN, log_ratios.max() + _BRACKET_MARGIN]
    low, high = np.arcsinh(np.clip(bracket, -1e300, 1e300))
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        responsibilities = special.expit(log_ratios - np.sinh(middle))
        low, high = (
            (middle, high) if responsibilities.sum() > len(first_log_ratios) else (low, middle)
        )
    variance = (
        1 / (responsibilities @ (1 - responsibilities) + 1e-300)
        - 1 / len(first_log_ratios)
        - 1 / len(second_log_ratios)
    )
    return float(np.sinh(middle)), float(np.sqrt(max(variance, 0.0)))


def thin_by_weight(weights: Array, max_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Keep up to about ``max_count`` points, with probability proportional to ``weights``.

    Returns the mask of kept points, and their weights divided by their inclusion probabilities.
    """
    threshold = weights.sum() / max_count
    is_kept = weights > threshold * rng.random(len(weights))
    return is_kept, np.maximum(weights[is_kept], threshold)


def resample_systematic(log_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw ``count`` sorted indices by systematic resampling."""
    cumulative_weights = np.cumsum(np.exp(log_weights - log_weights.max()))
    positions = (np.arange(count) + rng.random()) / count * cumulative_weights[-1]
    return np.searchsorted(cumulative_weights, positions).clip(max=len(cumulative_weights) - 1)
