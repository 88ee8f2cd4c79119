"""The corner plot, drawn by ArviZ."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.plots.style import BLUE, format_label
from bayesrobust.results.result import Result

_DEFAULT_PARAMETER_COUNT = 4
_MAX_PARAMETER_COUNT = 6  # ArviZ rejects more than 40 panels
_MAX_DRAWS = 2000


def plot_corner(fit: Result, ax: Any = None, names: Sequence[str] | None = None) -> Array:
    import arviz as az
    import matplotlib.pyplot as plt
    import xarray as xr

    selected_names, draws = _select_draws(fit, names)
    k = len(selected_names)
    if ax is not None and np.shape(ax) != (k, k):
        raise InputError(
            f"ax must be a {k} by {k} array of axes, as from plt.subplots({k}, {k}); "
            f"got shape {np.shape(ax)}."
        )
    posterior = xr.Dataset({f"p{j}": (("chain", "draw"), draws[None, :, j]) for j in range(k)})
    size = (1.55 * k + 1, 1.45 * k + 0.8)
    figure_options = {"figsize": size, "sharex": "col", "layout": "constrained"}
    matrix = az.PlotMatrix(
        posterior, ["__variable__"], backend="matplotlib", figure_kwargs=figure_options
    )
    axes = matrix.viz["plot"].values
    if ax is not None:
        # ArviZ always creates a figure, but draws on whichever axes this array holds.
        plt.close(axes[0, 0].figure)
        axes[:] = ax
    az.plot_pair(
        xr.DataTree.from_dict({"posterior": posterior}),
        plot_matrix=matrix,
        sample_dims=["chain", "draw"],
        marginal_kind="kde",
        visuals={
            "scatter": {"color": BLUE, "size": 4, "alpha": 0.2, "width": 0, "rasterized": True},
            "dist": {"color": BLUE},
            "xlabel": False,
            "ylabel": False,
        },
    )
    for (row, column), panel in np.ndenumerate(axes):
        if column > row:
            continue
        panel.spines[["top", "right"]].set_visible(False)
        panel.locator_params(nbins=3)
        panel.tick_params(labelsize="small", labelbottom=row == k - 1, labelleft=column == 0)
        panel.tick_params(axis="x", labelrotation=45)
        if row == column:
            panel.set_yticks([])
            panel.spines["left"].set_visible(False)
        elif column == 0:
            panel.set_ylabel(format_label(selected_names[row], 18))
        if row == k - 1:
            panel.set_xlabel(format_label(selected_names[column], 18))
    return axes


def _select_draws(fit: Result, names: Sequence[str] | None) -> tuple[list[str], Array]:
    """Return parameter names and thinned draws; by default the first coefficients and sigma."""
    summary, layout = fit.summary(), fit.spec.layout
    labels = summary.index.tolist()
    if names is None:
        primary, p = summary.index[fit.spec.is_primary].tolist(), len(fit.spec.coefficient_names)
        scatter = primary[p : p + 1]
        names = (
            primary
            if len(primary) <= _DEFAULT_PARAMETER_COUNT + 1
            else primary[: _DEFAULT_PARAMETER_COUNT - 1] + scatter
        )
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not 0 < len(names) <= _MAX_PARAMETER_COUNT or not set(names) <= set(labels):
        raise InputError(
            f"names must hold 1 to {_MAX_PARAMETER_COUNT} of {describe_choices(labels)}; "
            f"got {names!r}."
        )
    listed_indices = np.r_[*(layout.slices[p.name] for p in layout.parameters if p.is_listed)]
    draws = fit.trace.constrained_draws[..., listed_indices[[labels.index(name) for name in names]]]
    return names, thin_evenly(draws.reshape(-1, len(names)), _MAX_DRAWS)
