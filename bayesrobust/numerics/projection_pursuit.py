"""Projection pursuit for a direction that separates the rows into two clusters."""

import numpy as np

from bayesrobust.numerics.arrays import Array, thin_evenly

# The distance between two group means, in within-group sds, that marks them as clusters. For
# comparison, the two halves of a Normal are 2.6 apart, and those of a uniform 3.5.
MIN_CLUSTER_SEPARATION = 4.0
_SKEWNESS_ITERATIONS = 4  # fixed-point iterations in `maximize_skewness`

# The rest control `find_shifted_groups`.
_MIN_SHIFT_SEPARATION = MIN_CLUSTER_SEPARATION + 0.5
_MIN_EXTRA_ROWS = 6  # rows required beyond two per column
_MIN_VARIANCE = 1e-9  # principal axes of Q with less variance are dropped
_ROW_START_COUNT = 7  # rows used as starting directions
_SKEWNESS_START_COUNT = 4  # starting directions passed to `maximize_skewness`
_SPLIT_ITERATIONS = 3  # alternations of splitting and projecting, in each of two stages
_MIN_GROUP_SIZE, _MAX_GROUP_COUNT = 4, 2  # limits on the groups returned


def find_best_splits(projections: Array) -> tuple[Array, Array]:
    """Split each row of ``projections`` at the cut that maximises the between-group variance.

    Returns the distance between the group means, in within-group sds, and the upper group's mask.
    """
    centred = projections - projections.mean(axis=1, keepdims=True)
    ordered, n = np.sort(centred, axis=1), projections.shape[1]
    lower_counts = np.arange(1, n)
    between_ss = np.cumsum(ordered[:, :-1], axis=1) ** 2 * (n / (lower_counts * (n - lower_counts)))
    best, best_between_ss = between_ss.argmax(axis=1), between_ss.max(axis=1)
    within_ss = np.maximum(np.vecdot(centred, centred) - best_between_ss, 1e-12)
    separation = np.sqrt(
        best_between_ss / within_ss * n * n / (lower_counts[best] * (n - lower_counts[best]))
    )
    return separation, centred > ordered[np.arange(len(ordered)), best, None]


def maximize_skewness(whitened: Array, directions: Array) -> Array:
    """Iterate ``directions``, and the third-moment vector, toward local maxima of skewness.

    A cluster skews the data toward itself, so the fixed point ``d = E[(d'x)**2 x]`` finds it.
    """
    skewed = np.vstack([directions, np.vecdot(whitened, whitened) @ whitened])
    for _ in range(_SKEWNESS_ITERATIONS):
        skewed = (skewed @ whitened.T) ** 2 @ whitened
        skewed /= np.linalg.norm(skewed, axis=1, keepdims=True) + 1e-300
    return skewed


def find_shifted_groups(Q: Array, y: Array) -> list[Array]:
    """Find minority groups with the same slopes as the other rows but a shifted intercept.

    Such a group can bias a fit until none of its residuals is large (masking), so the search is
    in the joint space of ``Q`` and ``y``. Returns a row mask for each group.
    """
    if len(y) < 2 * Q.shape[1] + _MIN_EXTRA_ROWS:
        return []
    variances, axes = np.linalg.eigh((centred := Q - Q.mean(axis=0)).T @ centred)
    has_variance = variances > _MIN_VARIANCE * len(Q)
    U = centred @ (axes[:, has_variance] / np.sqrt(variances[has_variance]))
    residuals = y - y.mean() - U @ (y @ U)
    if not (residual_norm := np.linalg.norm(residuals)) > 0:
        return []
    residuals /= residual_norm
    whitened = np.column_stack([U, residuals])
    # After whitening, the rows of a tight group lie near the centre, so start from those too.
    by_distance = whitened[np.argsort(np.vecdot(whitened, whitened))]
    directions = np.vstack(
        [np.eye(whitened.shape[1])[-1], thin_evenly(by_distance, _ROW_START_COUNT)]
    )
    skewed = maximize_skewness(whitened, directions[:_SKEWNESS_START_COUNT])
    projections = np.vstack([directions, skewed]) @ whitened.T
    for _ in range(_SPLIT_ITERATIONS):
        projections = find_best_splits(projections)[1] @ whitened @ whitened.T
    for _ in range(_SPLIT_ITERATIONS):
        # Residuals from the lower group's mean, in a fit with a separate upper-group intercept.
        is_upper = find_best_splits(projections)[1]
        labels = is_upper - is_upper.mean(axis=1, keepdims=True)
        explained = labels @ U @ U.T
        shifts = labels @ residuals / (np.vecdot(labels, labels - explained) + 1e-9)
        projections = residuals + shifts[:, None] * explained
    separation, is_upper = find_best_splits(projections)
    minorities = is_upper ^ (is_upper.mean(axis=1, keepdims=True) > 0.5)
    groups: list[Array] = []
    for k in np.argsort(-separation):
        is_new = all(np.sum(minorities[k] ^ group) > 0.5 * group.sum() for group in groups)
        if (
            separation[k] > _MIN_SHIFT_SEPARATION
            and minorities[k].sum() >= _MIN_GROUP_SIZE
            and is_new
        ):
            groups.append(minorities[k])
    return groups[:_MAX_GROUP_COUNT]
