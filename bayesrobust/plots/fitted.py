"""The default plot: the data, the fitted mean, its intervals, group lines and other modes."""

from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesrobust.data.columns import to_categorical
from bayesrobust.errors import require_probability
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.plots.conditional_effect import ROW_INDEX_COLUMN, ConditionalEffect
from bayesrobust.plots.intervals import plot_forest
from bayesrobust.plots.points import (
    RASTERIZE_THRESHOLD,
    add_colorbar,
    compute_error_bar_bounds,
    draw_rows,
    draw_rows_by_level,
    to_axis_values,
)
from bayesrobust.plots.style import (
    BLACK,
    GREEN,
    VERMILION,
    add_legend_below,
    cycle_level_styles,
    cycle_line_styles,
    format_axes,
    format_label,
    format_log_axis,
    format_percent,
    get_or_create_axes,
)
from bayesrobust.results.result import Result

_MAX_GROUP_LINES, _GROUP_LINE_POINTS = 40, 25
_MAX_BINS, _MIN_BIN_ROWS = 12, 20  # for the means of a categorical response
_MAX_TICK_LABELS = 30
_MAX_ERROR_BARS = 300  # more error bars than this would hide the points
_JITTER = 0.025  # of a categorical response, as a fraction of its range
_LEVEL_HALF_WIDTH = 0.36  # in x-axis units, where factor levels are 1 apart
_LEVEL_JITTER = 0.8  # of the points in a level, as a fraction of that half-width


def plot_fit(
    fit: Result,
    ax: Any = None,
    x: str | None = None,
    ci_prob: float = 0.95,
    colorbar: bool = True,
    by: str | bool | None = None,
) -> Axes:
    require_probability("ci_prob", ci_prob)
    design, effect = fit.design, ConditionalEffect(fit, x, by)
    if effect.name == ROW_INDEX_COLUMN and design.yerr is not None:
        new_row = effect.build_prediction_table(effect.values[:1])
        return plot_forest(fit, ax, new_row, ci_prob, colorbar)
    y = effect.compute_adjusted_response()
    ax = get_or_create_axes(ax, (6.5, 4.6))
    grid = effect.build_grid()
    levels = [None] if effect.by is None else effect.variables.get_levels(effect.by).tolist()
    codes = np.zeros(design.n, int)
    if effect.by is not None:
        codes = to_categorical(effect.variables.table[effect.by]).codes
    half_width, rng = _LEVEL_HALF_WIDTH / len(levels), np.random.default_rng(0)
    shifts = (2 * np.arange(len(levels)) + 1) * half_width - _LEVEL_HALF_WIDTH
    if effect.is_factor:
        position = to_categorical(effect.values).codes + shifts[codes]
        position += rng.uniform(-_LEVEL_JITTER, _LEVEL_JITTER, len(y)) * half_width
        _set_level_ticks(ax, grid)
    else:
        position = to_axis_values(effect.values)
    if effect.is_logarithmic:
        _set_log_scale(ax, position)
    if is_categorical := fit.spec.likelihood.inlier_family.is_categorical:
        label = "Mean score in a bin" if design.is_ordinal else "Proportion in a bin"
        _draw_bin_means(ax, position, y, codes, effect.is_factor, label)
        y = design.y + rng.uniform(-_JITTER, _JITTER, len(y)) * np.ptp(design.y)
    if design.is_ordinal:
        ax.set_yticks(np.unique(design.y), [format_label(name, 20) for name in design.outcomes])

    if effect.by is None:
        in_view = draw_rows(ax, fit, position, y)
        path = _LinePath(effect, grid, 0.0, half_width)
        _draw_fit(ax, fit, effect, path, ci_prob, not is_categorical)
        add_colorbar(ax, colorbar)
    else:
        in_view = draw_rows_by_level(ax, fit, position, y, codes)
        for k, (level, style) in enumerate(zip(levels, cycle_level_styles(), strict=False)):
            level_grid = grid
            if not effect.is_factor:
                level_grid = effect.build_range_grid(effect.values[codes == k], len(grid))
            path = _LinePath(effect, level_grid, shifts[k], half_width)
            _draw_level(ax, effect, path, level, style, ci_prob)
    _draw_error_bars(ax, fit, effect.name, position, y, in_view)
    if design.groups and not (effect.has_group_effects or effect.is_factor or effect.by):
        _draw_groups(ax, fit, effect)
    return add_legend_below(format_axes(ax, effect.label, _format_response_label(fit, effect)))


def _format_response_label(fit: Result, effect: ConditionalEffect) -> str:
    design, name = fit.design, fit.design.response
    family = fit.spec.likelihood.inlier_family
    if design.trials is not None:
        name = f"{name}, as a proportion"
    elif family.has_probability_mean and family.is_categorical:
        name = f"Probability that {name} = {design.success_label}"
    label = format_label(name, 40)
    if fixed_predictors := effect.fixed_predictors:
        description = (
            ", ".join(fixed_predictors)
            if len(fixed_predictors) <= 3
            else f"{len(fixed_predictors)} other predictors"
        )
        label += "\n" + format_label(f"adjusted for {description}", 40)
    return label


class _LinePath:
    """The x coordinates of a line: a grid, or for a factor one horizontal segment per level."""

    def __init__(
        self, effect: ConditionalEffect, grid: pd.Series, shift: float, half_width: float
    ) -> None:
        self.grid, self._is_factor = grid, effect.is_factor
        if effect.is_factor:
            self.x = np.add.outer(
                np.arange(len(grid)) + shift, [-half_width, half_width, half_width]
            ).ravel()
        else:
            self.x = to_axis_values(grid)

    def __call__(self, values: Any) -> Array:
        """Convert one value per grid point to y coordinates; NaN separates the segments."""
        values = np.asarray(values, dtype=float)
        return np.outer(values, [1, 1, np.nan]).ravel() if self._is_factor else values

    def fill_band(self, ax: Axes, band: pd.DataFrame, **style: Any) -> None:
        ax.fill_between(self.x, self(band["lower"]), self(band["upper"]), linewidth=0, **style)


def _draw_fit(
    ax: Axes,
    fit: Result,
    effect: ConditionalEffect,
    path: _LinePath,
    ci_prob: float,
    show_inlier_band: bool,
) -> None:
    rows = effect.build_prediction_table(path.grid)
    level = format_percent(ci_prob)
    modes = fit.trace.mode_summaries
    mean = effect.predict_band(rows, "mean", ci_prob)
    if len(modes) == 1:
        style: dict[str, Any] = {"color": BLACK, "linewidth": 1.4, "label": "Posterior mean"}
        ax.plot(path.x, path(mean["mean"]), **style, zorder=5)
    else:
        for number, (mode, style) in enumerate(zip(modes, cycle_line_styles(), strict=False), 1):
            style |= {
                "marker": None,
                "linewidth": 1.6,
                "label": f"Mode {number} ({mode.weight:.0%})",
            }
            ax.plot(path.x, path(effect.compute_mean(rows, mode.coefficients)), **style, zorder=5)
    grey = "0.78" if len(modes) == 1 else "0.88"
    path.fill_band(ax, mean, color=grey, zorder=0.6, label=f"{level} for the mean")
    if not show_inlier_band:
        return
    inlier = effect.predict_band(rows, "inlier", ci_prob)
    suffix = " of a new group" if fit.design.groups and not effect.has_group_effects else ""
    path.fill_band(ax, inlier, color="0.94", zorder=0.5, label=f"{level} for a new inlier{suffix}")
    if fit.design.n > _MAX_ERROR_BARS:  # dense points hide the band, so outline it
        for bound in ("lower", "upper"):
            ax.plot(path.x, path(inlier[bound]), color="0.3", linewidth=0.5, zorder=4)


def _draw_level(
    ax: Axes,
    effect: ConditionalEffect,
    path: _LinePath,
    level: Any,
    style: dict[str, Any],
    ci_prob: float,
) -> None:
    mean = effect.predict_band(
        effect.build_prediction_table(path.grid, **{str(effect.by): level}), "mean", ci_prob
    )
    label = format_label(f"{effect.by} = {level}", 30)
    ax.plot(path.x, path(mean["mean"]), **style, linewidth=1.5, zorder=5, label=label)
    path.fill_band(ax, mean, color=style["color"], alpha=0.15, zorder=0.6)


def _draw_bin_means(
    ax: Axes, x: Array, y: Array, codes: Array, is_factor: bool, label: str
) -> None:
    """Draw the mean of a categorical response in quantile bins of ``x``, or by factor level."""
    for code, style in zip(np.unique(codes), cycle_level_styles(), strict=False):
        rows = pd.DataFrame({"x": x, "y": y})[codes == code].sort_values("x")
        bin_count = int(np.clip(len(rows) // _MIN_BIN_ROWS, 1, _MAX_BINS))
        bins = (
            rows["x"].round()
            if is_factor
            else rows["x"].rank(pct=True).mul(bin_count).apply(np.ceil)
        )
        means, color = rows.groupby(bins).mean(), style["color"] if codes.any() else BLACK
        ax.plot(
            means["x"],
            means["y"],
            "s",
            color=color,
            markerfacecolor="white",
            zorder=6,
            label=None if code else label,
        )


def _draw_groups(ax: Axes, fit: Result, effect: ConditionalEffect) -> None:
    """Draw a line for each of the largest levels of the first grouping factor, over its x range."""
    term = fit.spec.groups[0]
    group, table = fit.design.groups[term.factor_index], effect.variables.table
    codes = np.argsort(-np.bincount(group.codes), kind="stable")[:_MAX_GROUP_LINES]
    members = [np.flatnonzero(group.codes == code) for code in codes]
    grids = [effect.build_range_grid(effect.values[rows], _GROUP_LINE_POINTS) for rows in members]
    tables = [
        effect.build_prediction_table(
            grid, **{name: table[name].iloc[rows[0]] for name in group.columns}
        )
        for grid, rows in zip(grids, members, strict=True)
    ]
    means = fit.predict(pd.concat(tables))["mean"].to_numpy().reshape(len(codes), -1)
    probabilities = term.compute_outlier_probability(fit.spec.layout.split_values(fit.draws))
    is_outlying = probabilities[codes] > OUTLIER_THRESHOLD
    inlier_label = (
        f"Each {group.name}"
        if len(codes) == term.level_count
        else f"The {len(codes)} largest of {group.name}"
    )
    for mask, color, label in (
        (~is_outlying, GREEN, inlier_label),
        (is_outlying, VERMILION, f"Outlying {group.name}"),
    ):
        if mask.any():
            x = np.array([to_axis_values(grid) for grid in grids])[mask]
            lines = ax.plot(x.T, means[mask].T, color=color, linewidth=0.7, alpha=0.8, zorder=4)
            lines[0].set_label(format_label(label, 30))


def _draw_error_bars(ax: Axes, fit: Result, name: str, x: Array, y: Array, in_view: Array) -> None:
    design = fit.design
    xerr = design.xerr.get(name)
    if design.yerr is None and xerr is None:
        return
    rows = np.flatnonzero(in_view & design.is_uncensored)
    is_thinned = len(rows) > _MAX_ERROR_BARS
    rows = thin_evenly(rows, _MAX_ERROR_BARS)
    style: dict[str, Any] = {
        "color": "0.55",
        "linewidth": 0.6 if len(rows) > 100 else 0.9,
        "zorder": 2,
        "rasterized": design.n > RASTERIZE_THRESHOLD,
    }
    bars = []
    if design.yerr is not None:
        bars.append(ax.vlines(x[rows], *compute_error_bar_bounds(design, y)[:, rows], **style))
    if xerr is not None:
        bars.append(ax.hlines(y[rows], (x - xerr)[rows], (x + xerr)[rows], **style))
    if is_thinned:
        bars[0].set_label(f"Error bars of {len(rows)} rows")


def _set_level_ticks(ax: Axes, levels: pd.Series) -> None:
    step = -(-len(levels) // _MAX_TICK_LABELS)
    names = [format_label(level, 20) for level in islice(to_categorical(levels), 0, None, step)]
    needs_rotation = len(names) * max(map(len, names)) > 60
    ax.set_xticks(range(0, len(levels), step), names, rotation=90 if needs_rotation else 0)


def _set_log_scale(ax: Axes, x: Array) -> None:
    if x.min() == 0:  # such as a zero-dose control
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(x[x > 0].min())), linscale=0.5)
        ax.xaxis.set_major_formatter("{x:g}")
        return
    ax.set_xscale("log")
    if x.max() < 1000 * x.min():
        format_log_axis(ax.xaxis)
