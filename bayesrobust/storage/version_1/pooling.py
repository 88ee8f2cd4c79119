"""Approximate group effects, which the initial fit subtracts because it has no group terms."""

import numpy as np

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import compute_robust_scale
from bayesrobust.numerics.starts import fit_lad_subsets

_BACKFITTING_ITERATIONS = 3
_HALF_WEIGHT_Z = 3  # a row this many within-group sds from its group's median has weight 1/2
_MIN_BETWEEN_SD_RATIO = 0.1  # lower bound on the between-group sd / within-group sd


def subtract_group_effects(
    Q: Array, y: Array, codes: Array, row_mask: Array, min_scale: float
) -> Array:
    """Subtract group effects from ``y``, backfitting them with an L1 regression on ``Q``."""
    adjusted = y
    for _ in range(_BACKFITTING_ITERATIONS):
        fitted = Q @ fit_lad_subsets(Q, adjusted, row_mask[None], min_scale)[0]
        adjusted = y - _estimate_group_effects(y - fitted, codes)
    return adjusted


def _estimate_group_effects(residuals: Array, codes: Array) -> Array:
    """Estimate each row's group effect as a robust, shrunken mean of the group's other rows."""
    order = np.lexsort((residuals, codes))
    sizes = np.bincount(codes)
    start_indices = np.cumsum(sizes) - sizes
    medians = residuals[order][np.minimum(start_indices + (sizes - 1) // 2, len(codes) - 1)]
    deviations = residuals - medians[codes]
    within_sd = (
        compute_robust_scale(deviations[deviations != 0])
        if np.count_nonzero(deviations) > 2
        else compute_robust_scale(residuals)
    )
    weights = 1 / (1 + np.minimum(np.abs(deviations) / (_HALF_WEIGHT_Z * within_sd), 1e30) ** 4)
    other_weight = np.bincount(codes, weights)[codes] - weights
    other_total = np.bincount(codes, weights * residuals)[codes] - weights * residuals
    between_sd = max(compute_robust_scale(medians[sizes > 0]), _MIN_BETWEEN_SD_RATIO * within_sd)
    return other_total / (other_weight + (within_sd / between_sd) ** 2)
