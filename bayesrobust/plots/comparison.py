"""The comparison plot: one coefficient's interval under each estimation method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesrobust.plots.style import (
    BLACK,
    BLUE,
    VERMILION,
    add_legend_below,
    format_axes,
    format_label,
    format_percent,
    get_or_create_axes,
    select_term,
)
from bayesrobust.results.comparison import POSTERIOR_METHOD, compare_estimators
from bayesrobust.results.result import Result


def plot_fit_comparison(
    fit: Result,
    ax: Any = None,
    term: str | None = None,
    methods: Sequence[str] | None = None,
    ci_prob: float = 0.95,
) -> Axes:
    return plot_comparison(compare_estimators(fit, methods, ci_prob), ax, term)


def plot_comparison(table: pd.DataFrame, ax: Any, term: str | None) -> Axes:
    shifts = table["shift"].abs().groupby("term").max().sort_values(ascending=False)
    term = select_term(shifts.index.tolist(), term)
    rows = table.loc[term]
    ax = get_or_create_axes(ax, (6.5, 1.3 + 0.3 * len(rows)))
    is_posterior = rows.index == POSTERIOR_METHOD
    disagrees = rows["disagrees"].to_numpy()
    level = format_percent(table.attrs["ci_prob"])
    bounds = rows.loc[POSTERIOR_METHOD, ["lower", "upper"]]
    ax.axvspan(*bounds, color="0.93", linewidth=0, label=f"{level} posterior interval")
    for mask, color, marker, label in (
        (is_posterior, BLACK, "s", None),
        (~is_posterior & ~disagrees, BLUE, "o", "Agrees"),
        (disagrees, VERMILION, "D", "Disagrees"),
    ):
        if mask.any():
            subset, y_positions = rows[mask], np.flatnonzero(mask)
            ax.hlines(y_positions, subset["lower"], subset["upper"], color=color, linewidth=1.5)
            ax.plot(
                subset["estimate"], y_positions, marker, color=color, markersize=5.5, label=label
            )
    tick_labels = [
        f"{method} (rejects {rejected_count:,}{'' if converged else ', not converged'})"
        for method, rejected_count, converged in rows[["n_rejected", "converged"]].itertuples()
    ]
    ax.set_yticks(range(len(rows)), tick_labels)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=6)
    return add_legend_below(
        format_axes(ax, format_label(f"Coefficient of {term}, with {level} intervals"), "")
    )
