"""Styles and helpers shared by all plots. Matplotlib's rcParams are never modified."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Okabe and Ito's colors. Dashes and markers keep the lines apart in greyscale.
COLORS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#D55E00", "#56B4E9", "#CC79A7")
BLACK, _, BLUE, GREEN, VERMILION, _, PURPLE = COLORS
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "zorder": 1}
DEFAULT_FIGURE_SIZE = (6.5, 4.2)
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "os^DvPX<>*"


def create_axes(panels: int = 1, size: tuple[float, float] = DEFAULT_FIGURE_SIZE) -> Any:
    """Create a pyplot figure with one row of ``panels`` axes, and return the axes."""
    import matplotlib.pyplot as plt

    return plt.subplots(1, panels, figsize=size, layout="constrained")[1]


def get_or_create_axes(ax: Any, size: tuple[float, float] = DEFAULT_FIGURE_SIZE) -> Axes:
    """Validate and return ``ax``, or create a figure if it is None."""
    from matplotlib.axes import Axes

    if not isinstance(ax, Axes | None):
        raise InputError(f"ax must be one Matplotlib Axes; got a {type(ax).__name__}.")
    return ax or create_axes(size=size)


def cycle_line_styles() -> Iterator[dict[str, Any]]:
    """Yield an endless sequence of color, line style and marker options."""
    for color, dashes, marker in zip(cycle(COLORS), cycle(_DASHES), cycle(_MARKERS)):
        yield {"color": color, "linestyle": dashes, "marker": marker}


def cycle_level_styles() -> Iterator[dict[str, Any]]:
    """Yield styles for factor levels. Black (the mean) and vermilion (outliers) are reserved."""
    colors = [BLUE, *(color for color in COLORS if color not in (BLACK, BLUE, VERMILION))]
    for dashes in cycle(_DASHES):
        yield from ({"color": color, "linestyle": dashes} for color in colors)


def select_term(terms: Sequence[str], term: str | None) -> str:
    """Validate and return ``term``; for None, the first of ``terms`` that is not the intercept."""
    if term is None:
        return next((name for name in terms if name != "Intercept"), terms[0])
    if term not in terms:
        raise InputError(f"There is no term {term!r}. Choose from {describe_choices(terms)}.")
    return term


def format_label(text: Any, width: int = 60) -> str:
    """Wrap ``text`` to ``width``, and escape "$" so that Matplotlib does not parse mathtext."""
    return textwrap.fill(str(text), width, max_lines=3, placeholder=" …").replace("$", r"\$")


def format_percent(probability: float) -> str:
    return f"{100 * probability:g}%"


def format_log_axis(axis: Axis) -> None:
    """Label a logarithmic ``axis`` in plain numbers, at 1, 2 and 5 times each power of ten."""
    from matplotlib import ticker

    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def format_axes(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    """Set labels and hide the top and right spines. Escape user text with `format_label`."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def add_legend_beside(ax: Axes, handlelength: float = 3, **options: Any) -> Axes:
    """Add a legend to the right of the axes. The default handles are long enough for dashes."""
    ax.legend(
        frameon=False, loc="upper left", bbox_to_anchor=(1, 1), handlelength=handlelength, **options
    )
    return ax


def add_legend_below(ax: Axes) -> Axes:
    """Add a legend below the x label, if any artist has a label."""
    from matplotlib.transforms import ScaledTranslation

    if ax.get_legend_handles_labels()[0]:
        inch_transform = ax.figure.dpi_scale_trans
        offset_inches = (ax.bbox.y0 - (ax.xaxis.get_tightbbox() or ax.bbox).y0) / ax.figure.dpi
        ax.legend(
            frameon=False,
            fontsize="small",
            ncols=3 if ax.bbox.width / ax.figure.dpi > 4 else 2,
            columnspacing=1.2,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(0, -offset_inches, inch_transform),
        )
    return ax


def render_figure(figure: Any, dpi: float, file_format: str = "png") -> bytes:
    """Render a figure, and close it."""
    import matplotlib.pyplot as plt

    buffer = io.BytesIO()
    try:
        figure.savefig(buffer, format=file_format, dpi=dpi)
    finally:
        plt.close(figure)
    return buffer.getvalue()
