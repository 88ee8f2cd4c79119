"""Select the factor levels and groups whose noise is judged apart from the shared noise model."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import bdtrc, chdtrc

from bayesrobust.data import Design
from bayesrobust.data.variables import iter_factor_codes
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.tails import MIN_SAMPLE_SIZE, has_larger_scale

_SIGNIFICANCE = 0.05  # per test and factor, with a Bonferroni correction over the levels
_HETEROGENEITY_SIGNIFICANCE = 0.001  # strict, since contaminated levels also differ by chance
_MIN_LEVEL_INLIERS = 20  # with fewer, a level's own tail is too uncertain to exclude any outlier
_MIN_GROUP_ROWS = 3  # with fewer, a large scale cannot be distinguished from outliers
_MIN_MEDIAN_Z = 1.35  # twice the median absolute residual of a Normal inlier


def iter_flagged_levels(design: Design, is_eligible: Array, is_flagged: Array) -> Iterator[Array]:
    """Yield the eligible rows of each factor level that has a flagged row and can fit a tail."""
    for codes in iter_factor_codes(design) if design.yerr is None else ():
        for code in np.unique(codes[is_eligible & is_flagged]):
            rows = np.flatnonzero(is_eligible & (codes == code))
            if np.sum(~is_flagged[rows]) >= _MIN_LEVEL_INLIERS:
                yield rows


def iter_distinct_levels(
    design: Design, residuals: Array, is_eligible: Array, is_flagged: Array
) -> Iterator[Array]:
    """Yield the eligible rows of each level whose noise is skewed, or wider than the others'.

    The moment tests use only inliers, so outliers cannot trigger them. A much wider level has few
    inliers, and is detected by an excess of flagged rows together with a large MAD.
    """
    rows = np.flatnonzero(is_eligible)
    residuals, is_flagged = residuals[rows], is_flagged[rows]
    if design.yerr is not None or np.sum(~is_flagged) < MIN_SAMPLE_SIZE:
        return
    for all_codes in (*(group.codes for group in design.groups), *iter_factor_codes(design)):
        sizes = np.bincount(codes := all_codes[rows])
        threshold = _SIGNIFICANCE / len(sizes)
        is_distinct = _test_inlier_moments(codes, residuals, is_flagged) < threshold
        has_excess = _test_flagged_counts(codes, residuals, is_flagged) < threshold
        is_large = np.minimum(sizes, len(rows) - sizes) >= MIN_SAMPLE_SIZE
        for code in np.flatnonzero(is_large & (is_distinct | has_excess)):
            is_in_level = codes == code
            if is_distinct[code] or has_larger_scale(
                residuals[is_in_level], residuals[~is_flagged]
            ):
                yield rows[is_in_level]


def iter_heterogeneous_groups(design: Design, z: Array, is_eligible: Array) -> Iterator[Array]:
    """Yield the eligible rows of each group in which most standardized residuals ``z`` are large.

    Row outliers are independent. If a Kruskal-Wallis test shows that ``|z|`` differs by group,
    then such rows reflect their group's variance or effect, as when noise grows with a firm's size.
    """
    rows = np.flatnonzero(is_eligible)
    for group in design.groups if len(rows) > 1 else ():
        codes, abs_z = group.codes[rows], pd.Series(np.abs(z[rows]))
        ranks = abs_z.rank()
        by_group = pd.DataFrame({"rank": ranks - ranks.mean(), "abs_z": abs_z}).groupby(codes)
        sizes = by_group.size()
        statistic = sizes @ np.square(by_group["rank"].mean()) / (ranks.var() + 1e-300)
        if chdtrc(len(sizes) - 1, statistic) < _HETEROGENEITY_SIGNIFICANCE:
            is_distinct = (sizes >= _MIN_GROUP_ROWS) & (by_group["abs_z"].median() > _MIN_MEDIAN_Z)
            yield from (rows[by_group.indices[code]] for code in sizes.index[is_distinct])


def _test_inlier_moments(codes: Array, residuals: Array, is_flagged: Array) -> Array:
    """Compute each level's smaller p-value, of tests for excess variance and for skewness."""
    z = np.where(is_flagged, 0.0, residuals)
    z /= np.sqrt(z @ z / np.sum(~is_flagged)) + 1e-300
    counts = np.maximum(np.bincount(codes, ~is_flagged), 1)
    deviations = (z - (np.bincount(codes, z) / counts)[codes]) * ~is_flagged
    squares, cubes = (np.bincount(codes, deviations**power) for power in (2, 3))
    skewness = cubes / counts / ((squares / counts) ** 1.5 + 1e-300)
    return np.minimum(chdtrc(counts, squares), chdtrc(1, np.square(skewness) * counts / 6))


def _test_flagged_counts(codes: Array, residuals: Array, is_flagged: Array) -> Array:
    """Compute each level's smallest binomial p-value for excess flagged rows: all, high or low."""
    fractions = np.bincount(codes) / len(codes)
    masks = is_flagged, is_flagged & (residuals > 0), is_flagged & (residuals < 0)
    p_values = [bdtrc(np.bincount(codes, mask) - 1, int(mask.sum()), fractions) for mask in masks]
    return np.min(p_values, axis=0)
