"""Diagnostic plots with one point for each row."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesrobust.data.columns import clean_column, to_column
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.robust_distances import compute_robust_distances
from bayesrobust.plots.points import (
    add_colorbar,
    annotate_outliers,
    draw_rows,
    to_axis_values,
)
from bayesrobust.plots.style import (
    REFERENCE_LINE_STYLE,
    add_legend_below,
    format_axes,
    format_label,
    get_or_create_axes,
)
from bayesrobust.results.fitted import compute_fitted_family
from bayesrobust.results.refit import compute_hat_values
from bayesrobust.results.result import Result

_WIDE_FIGURE_SIZE = (6.5, 3.4)
_RESIDUAL_CUTOFF = 2.5  # half-width of the shaded band of standardized residuals
_MAX_STEMS = 200  # with more rows, outlier probabilities are drawn as points alone
_MAX_LINEAR_DISTANCE = 20  # larger robust distances get a logarithmic axis


def plot_leverage(fit: Result, ax: Any = None, colorbar: bool = True) -> Axes:
    ax = get_or_create_axes(ax)
    x = compute_robust_distances(fit.design.predictors).relative_distance
    xlabel = "Robust distance in the predictors (high leverage above 1)"
    if x.any():
        ax.axvline(1, linestyle="--", **REFERENCE_LINE_STYLE)
        if x.max() > _MAX_LINEAR_DISTANCE:
            ax.set_xscale("symlog", linthresh=1)
            ax.xaxis.set_major_formatter("{x:g}")
    else:
        x, xlabel = compute_hat_values(fit), "Leverage (diagonal of the hat matrix)"
    z = _compute_residuals(fit) / (
        _compute_inlier_sd(fit) if fit.spec.likelihood.is_additive else 1.0
    )
    ax.axhspan(-_RESIDUAL_CUTOFF, _RESIDUAL_CUTOFF, color="0.93", linewidth=0, zorder=0.5)
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    in_view = draw_rows(ax, fit, x, z)
    add_colorbar(ax, colorbar)
    annotate_outliers(ax, fit, x, z, in_view)
    ylabel = _format_residual_label(fit, "Residual, in inlier standard deviations")
    return add_legend_below(format_axes(ax, xlabel, ylabel))


def plot_residuals(fit: Result, ax: Any = None, x: Any = None, colorbar: bool = True) -> Axes:
    position, xlabel = _resolve_x_axis(fit, x)
    ax = get_or_create_axes(ax, _WIDE_FIGURE_SIZE)
    residuals = _compute_residuals(fit)
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    in_view = draw_rows(ax, fit, position, residuals)
    add_colorbar(ax, colorbar)
    annotate_outliers(ax, fit, position, residuals, in_view)
    ylabel = _format_residual_label(fit, f"Residual of {fit.design.response}")
    return add_legend_below(format_axes(ax, xlabel, ylabel))


def plot_probability(fit: Result, ax: Any = None, x: Any = None) -> Axes:
    position, xlabel = _resolve_x_axis(fit, x)
    ax = get_or_create_axes(ax, _WIDE_FIGURE_SIZE)
    probability = fit.trace.outlier_probability
    ax.axhline(OUTLIER_THRESHOLD, linestyle="--", **REFERENCE_LINE_STYLE)
    if len(position) <= _MAX_STEMS:
        ax.vlines(position, 0, probability, color="0.8", linewidth=0.8, zorder=1)
    in_view = draw_rows(ax, fit, position, probability, is_response=False)
    ax.set_ylim(-0.04, 1.06)
    annotate_outliers(ax, fit, position, probability, in_view)
    return format_axes(ax, xlabel, "Outlier probability")


def _compute_residuals(fit: Result) -> Array:
    if not isinstance(likelihood := fit.spec.likelihood, GlmLikelihood):
        return fit.residuals.to_numpy()[fit.design.row_mask]
    family, eta = compute_fitted_family(fit.posterior, likelihood, fit.draws)
    return family.compute_residuals(fit.design.y, eta)


def _format_residual_label(fit: Result, additive_label: str) -> str:
    if not isinstance(likelihood := fit.spec.likelihood, GlmLikelihood):
        return format_label(additive_label, 40)
    is_deviance = likelihood.family.is_exponential_dispersion
    return "Deviance residual" if is_deviance else "Quantile residual"


def _compute_inlier_sd(fit: Result) -> Array:
    """Compute each row's total sd from the scatter, ``yerr``, and ``xerr`` times the slope."""
    design = fit.design
    yerr = 0.0 if design.yerr is None else design.yerr
    variance = fit.scatter().to_numpy()[design.row_mask] ** 2 + yerr**2
    for term, xerr in design.xerr.items() if design.terms else ():
        propagated_sd = fit.params[term] * xerr
        variance = variance + propagated_sd * (
            propagated_sd - 2 * design.xy_corr.get(term, 0.0) * yerr
        )
    return np.sqrt(variance)


def _resolve_x_axis(fit: Result, x: Any) -> tuple[Array, str]:
    """Return the x coordinates of the fitted rows, and the axis label.

    ``x=None`` selects the first available of: the autocorrelation time column, a date index, a
    date column, an increasing integer index, and the row position.
    """
    design = fit.design
    table, index = design.table, design.index
    if x is None:
        date_columns = [name for name in table if table[name].dtype.kind == "M"]
        if isinstance(time_column := design.options.get("autocorrelation"), str):
            x = time_column
        elif isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
            x = index.to_series(name=index.name or "Time")
        elif date_columns:
            x = date_columns[0]
        elif index.dtype.kind in "iu" and index.is_monotonic_increasing:
            x = index.to_series(name=index.name or "Row")
        else:
            x = pd.Series(np.arange(len(index)), index, name="Position in the table")
    if isinstance(x, str):
        if x not in table:
            raise InputError(
                f"x names {x!r}, but the fit keeps only {describe_choices(table.columns)}. "
                f"Pass the values instead, as in x=data[{x!r}]."
            )
        x = table[x]
    column = clean_column(to_column(x, index, "x"), "x", "number", [])
    name = getattr(x, "name", None) or "x"
    label = f"{name} (days)" if column.dtype.kind == "m" else name
    return to_axis_values(column)[design.row_mask], format_label(label)
