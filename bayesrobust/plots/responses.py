"""Plots for particular responses: category probabilities, a rootogram and survival curves."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayesrobust.data.family_options import format_categories
from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.plots.conditional_effect import ConditionalEffect
from bayesrobust.plots.points import to_axis_values
from bayesrobust.plots.style import (
    BLACK,
    REFERENCE_LINE_STYLE,
    add_legend_below,
    add_legend_beside,
    cycle_level_styles,
    format_axes,
    format_label,
    get_or_create_axes,
)
from bayesrobust.results.fitted import compute_fitted_family
from bayesrobust.results.predictive_distribution import PredictiveDistribution
from bayesrobust.results.result import Result

_GRID_SIZE = 100
_MAX_LEVELS = 8  # of the column that separates survival curves
_MAX_AVERAGED_ROWS = 500  # a survival curve averages over a random sample of this many rows
_ROOTOGRAM_QUANTILE, _MAX_ROOTOGRAM_BARS = 0.99, 60


def plot_categories(fit: PredictiveDistribution, ax: Any = None, x: str | None = None) -> Axes:
    """Stack the categories' probabilities along ``x``, with other predictors at typical values."""
    effect = ConditionalEffect(fit, x, by=False)
    grid = effect.build_grid()
    new = effect.build_prediction_table(grid)
    table = fit.predict_probabilities(new, groups=effect.has_group_effects)

    ax = get_or_create_axes(ax)
    colors = colormaps["cividis"](np.linspace(0, 1, table.shape[1]))
    tops, labels = table.cumsum(axis=1).to_numpy().T, format_categories(table.columns)
    for top, probability, label, color in zip(tops, table.T.values, labels, colors, strict=True):
        style = {"facecolor": color, "edgecolor": "white", "label": format_label(label, 20)}
        if effect.is_factor:
            ticks = [format_label(level, 15) for level in format_categories(grid)]
            ax.bar(range(len(grid)), probability, 0.7, top - probability, tick_label=ticks, **style)
        else:
            ax.fill_between(to_axis_values(grid), top - probability, top, **style)
    ax.margins(x=0.05 if effect.is_factor else 0, y=0)
    title = format_label(fit.design.response, 20)
    add_legend_beside(ax, 2, title=title, reverse=True)
    return format_axes(ax, effect.label, "Probability")


def plot_rootogram(fit: Result, ax: Any = None) -> Axes:
    """Hang the inliers' observed frequencies from the expected ones (Kleiber and Zeileis 2016)."""
    likelihood = fit.spec.likelihood
    if not (isinstance(likelihood, GlmLikelihood) and likelihood.family.is_discrete):
        raise InputError("kind='rootogram' needs a family for counts, such as 'poisson'.")
    family, eta = compute_fitted_family(fit.posterior, likelihood, fit.draws)
    is_shown = ~fit.trace.is_flagged & fit.design.is_uncensored
    y, family = fit.design.y[is_shown], family.to_nominal().with_trials(fit.design)
    lowest = 0 if y.min() < _MAX_ROOTOGRAM_BARS else int(y.min())
    highest = int(np.quantile(y, _ROOTOGRAM_QUANTILE, method="higher"))
    width = 1 + (highest - lowest) // _MAX_ROOTOGRAM_BARS
    edges = np.arange(lowest, highest + width + 1, width, dtype=float)
    with np.errstate(all="ignore"):
        tails = (
            family.compute_tail_probability(np.full(len(eta), edge), eta, np.ones(1), 1)
            for edge in edges
        )
        expected = np.sqrt(np.abs(np.diff([np.nansum(tail[is_shown]) for tail in tails])))
    observed = np.sqrt(np.histogram(y, edges - 0.5)[0])

    ax, centres = get_or_create_axes(ax), edges[:-1] + (width - 1) / 2
    ax.bar(centres, observed, 0.85 * width, expected - observed, color="0.8", label="Observed")
    ax.plot(centres, expected, "o-", color=BLACK, markersize=3, label=f"Expected ({family.name})")
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    ax.use_sticky_edges = False
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    format_axes(ax, format_label(fit.design.response), "Square root of the frequency")
    return add_legend_below(ax)


def plot_survival(fit: PredictiveDistribution, ax: Any = None, by: Any = None) -> Axes:
    """Draw the inliers' mean fitted survival curve over their Kaplan-Meier curve, by level."""
    design, variables = fit.design, Variables(fit.design)
    if design.censored is not None and design.censored.min() < 0:
        raise InputError("kind='survival' does not support upper limits in censored=.")
    is_inlier, times = ~fit.trace.is_flagged, np.linspace(0, design.y.max(), _GRID_SIZE)
    if (by := _select_level_column(variables, by)) is None:
        strata = {"Fitted": is_inlier}
    else:
        levels = variables.get_levels(by)
        strata = {
            f"{by} = {label}": is_inlier & (variables.table[by] == level).to_numpy()
            for label, level in zip(format_categories(levels), levels, strict=True)
        }
    curves = {
        label: fit.predict_survival(_sample_rows(variables.table[mask]), times.tolist()).mean()
        for label, mask in strata.items()
        if mask.any()
    }
    ax = get_or_create_axes(ax)
    for (label, curve), style in zip(curves.items(), cycle_level_styles(), strict=False):
        y, is_observed = design.y[strata[label]], design.is_uncensored[strata[label]]
        steps = _estimate_kaplan_meier(y, is_observed)
        ax.step(*steps, where="post", color=style["color"], linewidth=0.9, alpha=0.7)
        ax.plot(times, curve, linewidth=2, label=format_label(label, 30), **style)
    ax.plot([], [], color="0.5", linewidth=0.9, label="Kaplan-Meier")
    ax.set(xlim=(0, design.y[is_inlier].max()), ylim=(0, 1.02))
    return add_legend_below(format_axes(ax, format_label(design.response), "Survival probability"))


def _select_level_column(variables: Variables, by: Any) -> str | None:
    """Validate ``by``. For None, select the first predictor with few values; for False, none."""
    counts = variables.table.nunique()
    if by is None:
        return next((name for name in variables.names if counts[name] <= _MAX_LEVELS), None)
    if by is False:
        return None
    variables.require_predictor("by", by)
    if counts[by] > _MAX_LEVELS:
        raise InputError(
            f"by needs a column with at most {_MAX_LEVELS} values, and {by!r} has {counts[by]:,}."
        )
    return by


def _sample_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.sample(min(len(table), _MAX_AVERAGED_ROWS), random_state=create_search_rng())


def _estimate_kaplan_meier(y: Array, is_observed: Array) -> tuple[Array, Array]:
    """Return the times, from 0, at which the estimate changes, and its value from each."""
    from scipy import stats

    survival = stats.ecdf(stats.CensoredData.right_censored(y, ~is_observed)).sf
    return np.append(0.0, survival.quantiles), np.append(1.0, survival.probabilities)
