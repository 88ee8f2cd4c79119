"""Intervals and summary tables of the draws of parameters and derived quantities."""

from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.errors import require_probability
from bayesrobust.numerics.arrays import Array, split_row_blocks

UNSTABLE_MEAN_NOTE = "the mean is unstable; report the median"
NOT_ESTIMABLE_NOTE = "not estimable"
# Clipping this fraction of the draws at each end reduces a Normal's sd by 2% and a log-normal's
# by 20%. For a ratio whose denominator can be zero, the reduction grows with the number of draws.
_WINSORIZED_FRACTION = 0.01
_MAX_SD_RATIO = 2
_SUMMARY_BLOCK_SIZE = 256  # columns that `summarize_draws` copies and sorts at once


def compute_equal_tailed_interval(draws: Array, ci_prob: float) -> Array:
    """Compute equal-tailed limits of shape (2, columns), with one vectorized sort."""
    ordered = draws.T.copy()
    ordered.sort(axis=1)
    # With the plotting positions i / (n + 1), the expected coverage of a new draw is ci_prob.
    positions = np.array([1 - ci_prob, 1 + ci_prob]) / 2 * (len(draws) + 1) - 1
    positions = np.clip(positions, 0, len(draws) - 1.001)  # so that below + 1 is a valid index
    below = positions.astype(int)
    return (ordered[:, below] + (positions - below) * (ordered[:, below + 1] - ordered[:, below])).T


def summarize_draws(draws: Array, index: Any, ci_prob: float) -> pd.DataFrame:
    """Tabulate the mean, sd and equal-tailed interval of each column of ``draws``."""
    require_probability("ci_prob", ci_prob)
    table = np.empty((draws.shape[1], 4))
    for block in split_row_blocks(len(table), _SUMMARY_BLOCK_SIZE):
        block_draws = np.asfortranarray(draws[:, block])
        table[block].T[:] = (
            block_draws.mean(axis=0),
            block_draws.std(axis=0, ddof=1),
            *compute_equal_tailed_interval(block_draws, ci_prob),
        )
    return pd.DataFrame(table, index, ["mean", "sd", "lower", "upper"])


def has_unstable_mean(draws: Array) -> Array:
    """Return whether a few extreme draws dominate the variance of each column of ``draws``.

    The mean and sd then depend on the seed, and may not exist in the posterior.
    """
    limits = np.quantile(
        draws, [_WINSORIZED_FRACTION, 1 - _WINSORIZED_FRACTION], axis=0, method="nearest"
    )
    # Equal limits occur for the indicator of a rare event, whose mean is its probability.
    has_spread = limits[0] < limits[1]
    return has_spread & (draws.std(axis=0) > _MAX_SD_RATIO * draws.clip(*limits).std(axis=0))


def summarize_quantities(
    draws: Array,
    index: Any,
    ci_prob: float,
    *,
    null_value: float | None = None,
    is_estimable: Array | None = None,
) -> pd.DataFrame:
    """Tabulate the mean, sd, interval and median of each column of ``draws``.

    With ``null_value``, the column ``probability`` is that of exceeding it. An unstable mean and
    its sd are NaN, as is all of a quantity that is not estimable; a column ``note`` then says so.
    """
    if is_estimable is not None:
        draws = np.where(is_estimable, draws, 0.0)  # draws from the prior can overflow
    table = summarize_draws(draws, index, ci_prob)
    if null_value is not None:
        table["probability"] = np.mean(draws > null_value, axis=0)
    table["median"] = np.median(draws, axis=0)
    notes = np.where(has_unstable_mean(draws), UNSTABLE_MEAN_NOTE, "")
    if is_estimable is not None:
        notes = np.where(is_estimable, notes, NOT_ESTIMABLE_NOTE)
    table.loc[notes == UNSTABLE_MEAN_NOTE, ["mean", "sd"]] = np.nan
    table.loc[notes == NOT_ESTIMABLE_NOTE] = np.nan
    return table.assign(note=notes) if any(notes) else table
