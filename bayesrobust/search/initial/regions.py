"""High-leverage regions of predictor space, which may hold clusters of outliers."""

from collections.abc import Iterator

import numpy as np

from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.projection_pursuit import MIN_CLUSTER_SEPARATION, find_best_splits
from bayesrobust.numerics.robust_distances import RobustDistances

_MAX_REGIONS = 3  # of each kind
_SAMPLE_ROWS = 2000  # for locating gaps
_MIN_REGION_DIFFERENCE = 0.1  # symmetric difference between distinct regions, relative to size


def find_leverage_regions(distances: RobustDistances, scaled_predictors: Array) -> list[Array]:
    """Find high-leverage groups of rows, and up to two single rows, from the predictors alone."""
    regions = sorted(distances.clusters, key=len, reverse=True)[:_MAX_REGIONS]
    for rows in sorted(_iter_gap_regions(scaled_predictors), key=len, reverse=True)[:_MAX_REGIONS]:
        min_difference = _MIN_REGION_DIFFERENCE * len(rows)
        if not any(len(np.setxor1d(rows, region)) < min_difference for region in regions):
            regions.append(rows)
    is_in_region = np.isin(distances.row_indices, np.concatenate([[], *regions]))
    remaining = distances.row_indices[~is_in_region]
    furthest = remaining[np.argsort(-distances.relative_distance[remaining])[:2]]
    return [*regions, *furthest[distances.relative_distance[furthest] > 2, None]]


def _iter_gap_regions(scaled_predictors: Array) -> Iterator[Array]:
    """Yield the rows on the smaller side of a wide gap, for each predictor that has one."""
    samples = thin_evenly(scaled_predictors, _SAMPLE_ROWS).T
    for values, sample, separation, is_upper in zip(
        scaled_predictors.T, samples, *find_best_splits(samples), strict=True
    ):
        if (
            separation > MIN_CLUSTER_SEPARATION
            and 1 < is_upper.sum() < len(is_upper) - 1
            and len(np.unique(sample)) > 2  # a binary predictor always has a gap
        ):
            is_above = values > (sample[is_upper].min() + sample[~is_upper].max()) / 2
            yield np.flatnonzero(is_above if is_above.mean() < 0.5 else ~is_above)
