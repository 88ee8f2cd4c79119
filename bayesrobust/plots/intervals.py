"""Forest plots: of group effects, or of the rows of a meta-analysis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesrobust.errors import require_choice
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import compute_normal_bound
from bayesrobust.plots.points import (
    RASTERIZE_THRESHOLD,
    add_colorbar,
    compute_error_bar_bounds,
    get_probability_colors,
)
from bayesrobust.plots.style import (
    BLACK,
    REFERENCE_LINE_STYLE,
    add_legend_below,
    format_axes,
    format_label,
    format_percent,
    get_or_create_axes,
)
from bayesrobust.results.result import Result

_MAX_TICK_LABELS = 45


def plot_effects(
    fit: Result,
    ax: Any = None,
    factor: str | None = None,
    effect: str | None = None,
    ci_prob: float = 0.95,
    colorbar: bool = True,
) -> Axes:
    group = fit.design.groups[fit.get_group_term(factor).factor_index]
    labels = [group_effect.label for group_effect in group.effects]
    require_choice("effect", effect := effect or labels[0], labels)
    level_count = len(group.levels)
    start = labels.index(effect) * level_count
    table = fit.group_effects(factor, ci_prob).iloc[start : start + level_count]
    table = table.sort_values("mean", ascending=False)
    columns = table[["mean", "lower", "upper", "outlier_probability"]].to_numpy().T
    ax = _draw_intervals(ax, table.index.get_level_values("group"), *columns)
    ax.axvline(0, **REFERENCE_LINE_STYLE)
    add_colorbar(ax, colorbar)
    xlabel = f"Group effect on {effect}, with its {format_percent(ci_prob)} interval"
    return format_axes(ax, format_label(xlabel), format_label(group.name))


def plot_forest(
    fit: Result, ax: Any, new_row: pd.DataFrame, ci_prob: float, colorbar: bool
) -> Axes:
    """Plot each row with its error bar, over the intervals that are predicted at ``new_row``."""
    design, level = fit.design, format_percent(ci_prob)
    bounds = design.y + compute_normal_bound(ci_prob) * (
        compute_error_bar_bounds(design, design.y) - design.y
    )
    ax = _draw_intervals(
        ax, design.labels, design.y, bounds[0], bounds[1], fit.trace.outlier_probability
    )
    for kind, name, grey in (("inlier", "a new row", "0.94"), ("mean", "the mean", "0.8")):
        mean, lower, upper = fit.predict(new_row, kind, ci_prob).iloc[0, :3]
        ax.axvspan(lower, upper, color=grey, linewidth=0, zorder=0.5, label=f"{level} for {name}")
    ax.axvline(mean, color=BLACK, linewidth=1.2, zorder=1, label="Posterior mean")
    add_colorbar(ax, colorbar)
    xlabel = format_label(f"{design.response}, with each row's {level} interval")
    return add_legend_below(format_axes(ax, xlabel, format_label(design.index.name or "Row")))


def _draw_intervals(
    ax: Any, labels: Sequence[Any], estimates: Array, lower: Array, upper: Array, probability: Array
) -> Axes:
    n = len(estimates)
    ax = get_or_create_axes(
        ax, (6.5, float(np.clip(1.8 + 0.17 * n, 3.2, 8.0)) if n <= _MAX_TICK_LABELS else 5.0)
    )
    y_positions = np.arange(n)
    colors = get_probability_colors(probability)
    is_outlier = probability > OUTLIER_THRESHOLD
    style: dict[str, Any] = {"zorder": 3, "rasterized": n > RASTERIZE_THRESHOLD}
    ax.hlines(y_positions, lower, upper, colors, linewidth=np.clip(60 / n, 0.2, 1.3), **style)
    for mask, marker, area in ((~is_outlier, "o", np.clip(900 / n, 1, 20)), (is_outlier, "D", 20)):
        ax.scatter(
            estimates[mask],
            y_positions[mask],
            area,
            colors[mask],
            marker=marker,
            linewidths=0,
            **style,
        )
    ticks: Array = y_positions
    if n > _MAX_TICK_LABELS:
        # Label only outliers, and at most one per vertical bin, to limit overlap.
        ticks = y_positions[is_outlier]
        ticks = ticks[np.unique(ticks * _MAX_TICK_LABELS // (2 * n), return_index=True)[1]]
    ax.set_yticks(ticks, [format_label(labels[k], 30) for k in ticks], fontsize="small")
    ax.set_ylim(n - 1 + max(0.7, n / 50), -max(0.7, n / 50))
    return ax
