"""Scatter plots of the fitted rows, coloured by outlier probability."""

from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap

from bayesrobust.data import Design
from bayesrobust.errors import require_flag
from bayesrobust.numerics.arrays import Array
from bayesrobust.plots.style import BLUE, PURPLE, VERMILION, cycle_level_styles, format_label
from bayesrobust.results.result import Result

RASTERIZE_THRESHOLD = 2000  # with more rows, points are rasterized in vector formats
_SHADE_COUNT = 10
_COLORMAP = LinearSegmentedColormap.from_list("outlier", [BLUE, PURPLE, VERMILION], _SHADE_COUNT)
_MAX_Y_MARGIN = 20  # in inlier ranges; more distant rows are drawn at the edge of the axes
_MAX_ANNOTATIONS = 12


def _compute_area_and_alpha(n: int) -> tuple[float, float]:
    """Return the marker area and opacity for a scatter plot of ``n`` points."""
    return float(np.clip(400 / np.sqrt(n), 2, 24)), float(np.clip(50 / np.sqrt(n), 0.2, 0.9))


def get_probability_colors(probability: Array) -> Array:
    return _COLORMAP(probability)


def compute_error_bar_bounds(design: Design, y: Array) -> Array:
    """Return the lower and upper ends of the error bars around ``y``, with shape (2, n)."""
    asymmetry = 0.0 if design.yerr_asymmetry is None else design.yerr_asymmetry
    return np.array([y + (side + asymmetry) * np.asarray(design.yerr) for side in (-1, 1)])


def draw_rows_by_level(ax: Axes, fit: Result, x: Array, y: Array, codes: Array) -> Array:
    """Draw rows as `draw_rows` does, but color uncensored inliers by their level in ``codes``."""
    area, alpha = _compute_area_and_alpha(len(y))
    is_measured_inlier = ~fit.trace.is_flagged & fit.design.is_uncensored
    for code, level_style in zip(range(codes.max() + 1), cycle_level_styles(), strict=False):
        rows = is_measured_inlier & (codes == code)
        style = {"s": area, "alpha": alpha, "color": level_style["color"]}
        ax.scatter(
            x[rows],
            y[rows],
            **style,
            linewidths=0,
            zorder=3,
            rasterized=len(y) > RASTERIZE_THRESHOLD,
        )
    if fit.trace.is_flagged.any():
        ax.scatter(x[:0], y[:0], color=VERMILION, marker="D", s=24, linewidths=0, label="Outlier")
    return draw_rows(ax, fit, x, y, row_mask=~is_measured_inlier)


def draw_rows(
    ax: Axes, fit: Result, x: Array, y: Array, *, is_response: bool = True, row_mask: Any = True
) -> Array:
    """Draw inliers as dots and outliers as diamonds; return the mask of rows that are in view.

    With ``is_response``, censored rows are arrows and extreme outliers are marked at the edge of
    the axes. ``row_mask`` selects the rows to draw as points.
    """
    probability, n = fit.trace.outlier_probability, len(y)
    is_flagged = fit.trace.is_flagged
    censoring = np.zeros(n)
    if is_response and fit.design.censored is not None:
        censoring = fit.design.censored
    area, alpha = _compute_area_and_alpha(n)
    in_view = _compute_view_mask(fit, y) if is_response else np.ones(n, dtype=bool)
    shade = np.clip(np.ceil(probability * _SHADE_COUNT) - 1, 0, _SHADE_COUNT - 1).astype(int)
    # One scatter call per shade: Matplotlib draws single-color markers many times faster.
    for shade_index in np.unique(shade).tolist():
        for direction in np.unique(censoring[shade == shade_index]).tolist():
            rows = (shade == shade_index) & (censoring == direction) & in_view & row_mask
            has_outliers = bool(is_flagged[rows].any())
            style: dict[str, Any] = {"marker": "o", "s": area, "linewidths": 0, "alpha": alpha}
            if has_outliers:
                style |= {"marker": "D", "s": max(area, 4), "alpha": max(alpha, 0.7)}
            if direction:
                style |= _build_arrow_style(direction, area)
            ax.scatter(
                x[rows],
                y[rows],
                color=_COLORMAP(shade_index),
                zorder=3,
                rasterized=n > RASTERIZE_THRESHOLD,
                **style,
            )
    _add_censoring_labels(ax, x, censoring)
    _draw_edge_markers(ax, x, y, in_view)
    if x.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=9)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    return in_view


def _add_censoring_labels(ax: Axes, x: Array, censoring: Array) -> None:
    """Add a legend entry for each direction of censoring that occurs."""
    for direction, name in ((-1, "Upper limit"), (1, "Lower limit")):
        if (censoring == direction).any():
            marker = r"$\downarrow$" if direction < 0 else r"$\uparrow$"
            ax.scatter(x[:0], [], color=BLUE, marker=marker, linewidths=0, s=60, label=name)


def _draw_edge_markers(ax: Axes, x: Array, y: Array, in_view: Array) -> None:
    """Mark the rows that are not ``in_view`` at the lower or upper edge of the axes."""
    for edge, marker, side_name in ((0, "v", "below"), (1, "^", "above")):
        rows = ~in_view & ((y > np.median(y[in_view])) == edge)
        if rows.any():
            ax.plot(
                x[rows],
                np.full(rows.sum(), edge),
                marker,
                color=VERMILION,
                transform=ax.get_xaxis_transform(),
                clip_on=False,
                label=f"{rows.sum():,} {side_name} the axis range",
            )


def _build_arrow_style(direction: int, area: float) -> dict[str, Any]:
    """Build scatter options for a censoring arrow whose tail is a bar at the data point."""
    outline = [(-3, 0), (3, 0), (0, 0), (0, 6), (-2.5, 6), (0, 10), (2.5, 6), (0, 6), (0, 0)]
    return {"marker": np.multiply(outline, (1, direction)), "s": 16 * area, "linewidths": 0.8}


def _compute_view_mask(fit: Result, y: Array) -> Array:
    """Return a mask that is False for extreme outliers, such as a sentinel value of -999999."""
    inlier_y = y[~fit.trace.is_flagged]
    if len(inlier_y) == 0 or np.ptp(inlier_y) < 1e-9 * np.median(np.abs(fit.design.y)):
        return np.ones(len(y), dtype=bool)
    margin = _MAX_Y_MARGIN * np.ptp(inlier_y)
    return (y >= inlier_y.min() - margin) & (y <= inlier_y.max() + margin)


def add_colorbar(ax: Axes, enabled: bool) -> None:
    require_flag("colorbar", enabled)
    if enabled:
        mappable = ScalarMappable(cmap=_COLORMAP)
        mappable.set_clim(0, 1)
        bar = ax.figure.colorbar(
            mappable, ax=ax, label="Outlier probability", aspect=30, pad=0.02, ticks=[0, 0.5, 1]
        )
        bar.ax.spines[:].set_visible(False)


def annotate_outliers(ax: Axes, fit: Result, x: Array, y: Array, in_view: Array) -> None:
    """Label the outliers if there are at most `_MAX_ANNOTATIONS`, skipping overlapping labels."""
    rows = np.flatnonzero(fit.trace.is_flagged & in_view)
    if len(rows) > _MAX_ANNOTATIONS:
        return
    ax.autoscale_view()
    occupied_boxes: list[Any] = []
    for row, label in zip(rows, fit.design.labels[rows], strict=True):
        annotation = ax.annotate(
            format_label(label, 24),
            (x[row], y[row]),
            xytext=(-5, 0),
            textcoords="offset points",
            ha="right",
            va="center",
            fontsize="x-small",
            color="0.25",
            in_layout=False,
        )
        box = annotation.get_window_extent()
        if box.count_overlaps(occupied_boxes) or box.x0 < ax.bbox.x0:
            annotation.set(position=(5, 0), ha="left")
            box = annotation.get_window_extent()
        if box.count_overlaps(occupied_boxes):
            annotation.remove()
        else:
            occupied_boxes.append(box)


def to_axis_values(values: Any) -> Array:
    """Convert a column or index to time-zone-naive dates, or to floats (durations in days)."""
    values = values.array
    if values.dtype.kind == "M":
        return np.asarray(values.tz_localize(None))
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "D"))
    return values.to_numpy(dtype=float, na_value=np.nan)
