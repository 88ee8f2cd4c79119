"""The forest plot of a table of fits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from bayesrobust.errors import InputError
from bayesrobust.plots.style import (
    REFERENCE_LINE_STYLE,
    add_legend_beside,
    cycle_line_styles,
    format_axes,
    format_label,
    format_percent,
    get_or_create_axes,
    select_term,
)
from bayesrobust.render.publication import Estimate

_ROW_SPAN = 0.7  # of the fits' intervals for one term, where terms are 1 apart


def plot_coefficients(table: pd.DataFrame, ax: Any, terms: Sequence[str] | str | None) -> Axes:
    """Plot the `Estimate` cells of ``table``, with one row per term and one color per fit."""
    rows = _select_rows(table, terms)
    term_count, fit_count = rows.shape
    ax = get_or_create_axes(ax, (6.5, 1.4 + term_count * (0.15 + 0.13 * fit_count)))
    shifts = ((np.arange(fit_count) + 0.5) / fit_count - 0.5) * _ROW_SPAN
    handles = []
    for (_, cells), shift, style in zip(rows.items(), shifts, cycle_line_styles(), strict=False):
        values = [cell.values if isinstance(cell, Estimate) else [np.nan] * 3 for cell in cells]
        estimates, lower, upper = np.transpose(values)
        y, color = np.arange(term_count) + shift, style["color"]
        ax.hlines(y, lower, upper, color=color, linewidth=1.5)
        handles += ax.plot(estimates, y, style["marker"], color=color, markersize=5)
    ratio_name = table.attrs.get("ratio_name")
    if ratio_name:
        _set_ratio_scale(ax)
    ax.axvline(1 if ratio_name else 0, **REFERENCE_LINE_STYLE)
    ax.set_yticks(range(term_count), [format_label(term, 30) for term in rows.index])
    ax.set_ylim(term_count - 0.5, -0.5)
    names = [format_label(name, 25) for name in rows.columns]
    add_legend_beside(ax, 2, handles=handles, labels=names)
    quantity = (ratio_name or "estimate").capitalize()
    return format_axes(
        ax, f"{quantity}, with its {format_percent(table.attrs['ci_prob'])} interval", ""
    )


def _set_ratio_scale(ax: Axes) -> None:
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    if high < 10 * low:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(8, steps=[1, 2, 5, 10]))
    elif high < 1000 * low:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()


def _select_rows(table: pd.DataFrame, terms: Sequence[str] | str | None) -> pd.DataFrame:
    rows = table[table.map(lambda cell: isinstance(cell, Estimate)).any(axis=1)]
    if rows.empty:
        raise InputError("The table has no estimates to plot.")
    if terms is not None:
        names = [terms] if isinstance(terms, str) else terms
        return rows.loc[[select_term(rows.index.tolist(), name) for name in names]]
    has_slope = rows.map(lambda cell: getattr(cell, "is_slope", False)).any(axis=1)
    return rows[has_slope] if has_slope.any() else rows
