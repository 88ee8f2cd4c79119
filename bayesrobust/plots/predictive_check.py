"""The posterior predictive check: the observed responses against replicates."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayesrobust.errors import require_choice
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.plots.style import (
    BLACK,
    BLUE,
    add_legend_below,
    format_axes,
    format_label,
    get_or_create_axes,
)
from bayesrobust.results.predictive_data import draw_replicated_responses, impute_censored_responses
from bayesrobust.results.quantities import compute_equal_tailed_interval
from bayesrobust.results.result import Result
from bayesrobust.results.simulation import RandomStream

# Replicated data sets: cells / rows, within these limits.
_REPLICATE_CELLS, _MIN_REPLICATES, _MAX_REPLICATES = 2_000_000, 40, 400
_GRID_SIZE = 400
_AXIS_QUANTILES = (0.01, 0.99)  # of the inliers, which the axis spans with a margin
_AXIS_MARGIN = 0.25  # as a fraction of that span
_BOUND_MARGIN = 0.2  # the fraction of that margin that is shown below the lowest value
_BAND_OPACITIES = {0.95: 0.2, 0.5: 0.4}  # by probability


def plot_predictive_check(fit: Result, ax: Any = None, rows: str = "inlier") -> Axes:
    """Compare the empirical CDF of the responses with those of replicated data sets.

    With ``rows="inlier"``, each row is weighted by its probability of being an inlier, on both
    sides. Unlike a density, a CDF needs no bandwidth, and shows outliers beyond the axis as a gap
    from 0 or 1.
    """
    require_choice("rows", rows, ("inlier", "any"))
    ax, design = get_or_create_axes(ax), fit.design
    rng = RandomStream.REPLICATES.create_rng(fit.seed)
    count = int(np.clip(_REPLICATE_CELLS // design.n, _MIN_REPLICATES, _MAX_REPLICATES))
    replicates = draw_replicated_responses(fit.posterior, thin_evenly(fit.theta, count), rows, rng)
    y, weights = impute_censored_responses(fit.posterior, fit.theta, rng), np.ones(design.n)
    inlier_probability = 1 - fit.trace.outlier_probability
    is_weighted = rows == "inlier" and fit.spec.likelihood.has_outlier_component
    if is_weighted:
        weights = inlier_probability

    low, high = np.quantile(y, _AXIS_QUANTILES, weights=inlier_probability, method="inverted_cdf")
    margin = _AXIS_MARGIN * ((high - low) or 1.0)
    lowest = min(y.min(), replicates.min()) - _BOUND_MARGIN * margin
    grid = np.linspace(max(low - margin, lowest), high + margin, _GRID_SIZE)
    curves = np.array([_compute_weighted_cdf(replicate, weights, grid) for replicate in replicates])
    for probability, opacity in _BAND_OPACITIES.items():
        band, label = compute_equal_tailed_interval(curves, probability), f"{probability:.0%}"
        ax.fill_between(
            grid, *band, color=BLUE, alpha=opacity, lw=0, label=f"{label} of replicates"
        )
    label = "Observed inliers" if is_weighted else "Observed"
    ax.plot(grid, _compute_weighted_cdf(y, weights, grid), color=BLACK, label=label)
    ax.set(xlim=grid[[0, -1]], ylim=(-0.02, 1.02))
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=not (y % 1).any()))
    return add_legend_below(format_axes(ax, format_label(design.response), "Cumulative proportion"))


def _compute_weighted_cdf(y: Array, weights: Array, grid: Array) -> Array:
    totals = np.bincount(np.searchsorted(grid, y), weights, len(grid) + 1)
    return np.cumsum(totals)[:-1] / weights.sum()
