"""The sensitivity curve: coefficients as a function of one added observation's response."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesrobust.data import build_design
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError, require_count
from bayesrobust.estimators import estimate_design
from bayesrobust.plots.style import add_legend_beside, format_axes, format_label, get_or_create_axes
from bayesrobust.studies.methods import DEFAULT_METHODS, fit_coefficients, label_methods
from bayesrobust.studies.study import Study, iter_method_styles, read_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SHIFTS = (-15, 15, 41)  # start, stop and point count, in units of the residual scale


class Sensitivity(Study):
    """The result of `sensitivity`.

    ``table`` has the columns ``method``, ``shift``, ``term``, ``estimate`` and ``change``.
    ``change`` is ``estimate`` minus the same method's estimate without the added observation.
    """

    def plot(self, ax: Axes | None = None, *, term: str | None = None) -> Axes:
        """Plot a coefficient against the shift of the added observation.

        Parameters
        ----------
        ax : Axes, optional
            By default, a new figure is created.
        term : str, optional
            The coefficient to plot. The default is the first slope.

        Returns
        -------
        Axes
        """
        term, rows = self._select_term_rows(term)
        ax = get_or_create_axes(ax)
        for group, style in iter_method_styles(rows):
            ax.plot(group["shift"], group["estimate"], markevery=0.1, **style)
        format_axes(
            ax, "Shift of the added point's response", format_label(f"Coefficient of {term}")
        )
        return add_legend_beside(ax)


def sensitivity(
    formula: str,
    data: Any,
    methods: Any = DEFAULT_METHODS,
    *,
    at: Mapping[str, Any],
    shifts: Any = None,
    yerr: str | None = None,
    seed: int = 0,
) -> Sensitivity:
    """Compute sensitivity curves: add one observation, shift its response, and refit.

    Parameters
    ----------
    formula : str
        The response must be an untransformed column.
    data : table
    methods : method, list or dict
        The estimators to compare. See `bayesrobust.studies`.
    at : dict
        The predictors of the added observation, and its error bar if `yerr` is given. If the
        response is omitted, it starts at the prediction of the MM-estimator.
    shifts : sequence of float, optional
        The values added to the response. The default spans -15 to 15 residual scales.
    yerr : str, optional
        The column of error bars. A method that is a function receives this column in its data,
        and must apply it itself.
    seed : int
        The random seed of every fit.

    Returns
    -------
    Sensitivity

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60_clean")
    >>> ax = br.studies.sensitivity("y ~ x", data, ["ols", "mm"], at={"x": 15}).plot()
    """
    methods_by_label = label_methods(methods)
    require_count("seed", seed, minimum=0)
    if not isinstance(yerr, str | None):
        raise InputError("yerr must name a column, so that `at` can give the point's error bar.")
    design = build_design(formula, data, yerr=yerr)
    table, response = design.table.reset_index(drop=True), design.response.strip("`")
    if response not in table:
        raise InputError(f"The response {response!r} must be a column. Add it to the data first.")
    required_names = [name for name in table if name != response]
    if not isinstance(at, Mapping) or set(at) - {response} != set(required_names):
        raise InputError(
            f"at must be a dict with values for {describe_choices(required_names)}: {at!r}."
        )

    point = pd.DataFrame([at])
    encoded = design.encode_new_rows(point)
    reference = estimate_design(design, "mm", seed=seed)
    if not encoded.table.notna().all(axis=None):
        raise InputError(f"at has a missing value: {at!r}. Give every value of the point.")
    origin = encoded.table[response][0] if response in at else reference.predict(point)["mean"][0]
    if shifts is None:
        point_yerr = 1.0 if encoded.yerr is None else encoded.yerr[0]
        shifts = np.linspace(*_DEFAULT_SHIFTS) * reference.scale * point_yerr
    grid = read_grid(shifts, "shifts")

    records = []
    for label, method in methods_by_label.items():
        baseline = fit_coefficients(method, formula, table, seed, yerr)
        for shift in grid:
            added_row = encoded.table.assign(**{response: origin + shift})
            augmented = pd.concat([table, added_row], ignore_index=True)
            for term, value in fit_coefficients(method, formula, augmented, seed, yerr).items():
                records.append((label, shift, term, value, value - baseline[term]))
    columns = ["method", "shift", "term", "estimate", "change"]
    return Sensitivity(pd.DataFrame(records, columns=columns))
