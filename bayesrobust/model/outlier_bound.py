"""The outlier test for the rows, or the levels, of a model that has no outlier component."""

from bayesrobust.numerics.densities import compute_normal_bound

_NO_OUTLIER_PROBABILITY = 0.95  # that no row, or no level, of a Normal sample is flagged


def compute_outlier_bound(count: int) -> float:
    """Compute the absolute z-score above which one of ``count`` values is an outlier.

    This is the simultaneous Normal bound of Chaloner and Brant (1988).
    """
    return compute_normal_bound(_NO_OUTLIER_PROBABILITY, count)
