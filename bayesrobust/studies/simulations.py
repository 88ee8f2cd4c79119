"""Simulation studies: estimation error under contamination, and efficiency on clean data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError, require_choice, require_count
from bayesrobust.numerics.arrays import Array
from bayesrobust.plots.style import (
    add_legend_beside,
    format_axes,
    format_label,
    format_log_axis,
    get_or_create_axes,
)
from bayesrobust.studies.methods import DEFAULT_METHODS, fit_coefficients, label_methods
from bayesrobust.studies.study import Study, iter_method_styles, read_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Scenario:
    """A data-generating process for `contamination` and `efficiency`.

    Parameters
    ----------
    formula : str
        The model fitted to each simulated table.
    truth : dict
        The true coefficients, by term.
    simulate : callable
        ``simulate(rng, n, outlier_count)`` returns a DataFrame of `n` rows, of which
        `outlier_count` are outliers.

    Examples
    --------
    >>> import numpy as np, pandas as pd, bayesrobust as br
    >>> def simulate(rng, n, outlier_count):
    ...     return pd.DataFrame({"y": rng.normal(size=n) + 10 * (np.arange(n) < outlier_count)})
    >>> scenario = br.studies.Scenario("y ~ 1", {"Intercept": 0}, simulate)
    """

    formula: str
    truth: Mapping[str, float]
    simulate: Callable[[np.random.Generator, int, int], pd.DataFrame]


def _simulate_scatter(rng: np.random.Generator, n: int, outlier_count: int) -> pd.DataFrame:
    x = rng.uniform(0, 10, n)
    y = 1 + 0.5 * x + 0.3 * rng.standard_normal(n)
    y[n - outlier_count :] = rng.uniform(-4, 12, outlier_count)
    return pd.DataFrame({"x": x, "y": y})


def _simulate_far_cluster(rng: np.random.Generator, n: int, outlier_count: int) -> pd.DataFrame:
    table = _simulate_scatter(rng, n, 0)
    table.iloc[n - outlier_count :] = rng.normal([25, 0], [1, 0.3], (outlier_count, 2))
    return table


_TRUE_COEFFICIENTS = {"Intercept": 1.0, "x": 0.5}
_SCENARIOS = {
    "scatter": Scenario("y ~ x", _TRUE_COEFFICIENTS, _simulate_scatter),
    "far_cluster": Scenario("y ~ x", _TRUE_COEFFICIENTS, _simulate_far_cluster),
}


class Contamination(Study):
    """The result of `contamination`.

    ``table`` has the columns ``method``, ``fraction`` and ``term``, and the quartiles of the
    absolute error: ``lower_quartile``, ``median_error`` and ``upper_quartile``.
    """

    def plot(self, ax: Axes | None = None, *, term: str | None = None) -> Axes:
        """Plot a coefficient's median absolute error against the outlier fraction.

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
            ax.plot(100 * group["fraction"], group["median_error"], **style)
        ax.set_yscale("log")
        format_log_axis(ax.yaxis)
        format_axes(ax, "Outliers (% of rows)", format_label(f"Median absolute error in {term}"))
        return add_legend_beside(ax)


class Efficiency(Study):
    """The result of `efficiency`.

    ``table`` has the columns ``method``, ``term``, ``rmse``, ``efficiency`` and ``se``, the Monte
    Carlo standard error of ``efficiency``.
    """

    def plot(self, ax: Axes | None = None, *, term: str | None = None) -> Axes:
        """Plot each method's efficiency, with error bars of two standard errors.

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
        ax.axvline(1, color="0.7", linewidth=0.8)
        for position, (group, style) in enumerate(iter_method_styles(rows)):
            style |= {"linestyle": "none", "markersize": 6}
            ax.errorbar(group["efficiency"], [position], xerr=2 * group["se"], **style)
        ax.set_yticks(range(len(rows)), map(format_label, rows["method"]))
        ax.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
        return format_axes(
            ax, format_label(f"Efficiency for {term}, relative to least squares"), ""
        )


def contamination(
    methods: Any = DEFAULT_METHODS,
    *,
    fractions: Any = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7),
    scenario: str | Scenario = "scatter",
    n: int = 60,
    trials: int = 50,
    seed: int = 100,
) -> Contamination:
    """Simulate each method's estimation error as a function of the outlier fraction.

    Parameters
    ----------
    methods : method, list or dict
        The estimators to compare. See `bayesrobust.studies`.
    fractions : sequence of float
        The fractions of rows that are outliers, between 0 and 1.
    scenario : "scatter", "far_cluster" or Scenario
        Both named scenarios draw y = 1 + 0.5 x + 0.3 z, with x uniform on [0, 10) and z standard
        normal. Outliers have y uniform on [-4, 12) in "scatter", and form a high-leverage cluster
        at (25, 0) in "far_cluster".
    n : int
        The number of rows in each data set.
    trials : int
        The number of data sets per fraction. All methods are fitted to the same data sets.
    seed : int
        Trial i uses ``numpy.random.default_rng(seed + i)``.

    Returns
    -------
    Contamination

    Examples
    --------
    >>> import bayesrobust as br
    >>> ax = br.studies.contamination(["huber", "mm"], fractions=[0, 0.2], trials=5).plot()
    """
    methods_by_label = label_methods(methods)
    resolved_scenario = _resolve_scenario(scenario, n, trials, seed)
    grid = read_grid(fractions, "fractions")
    if grid[0] < 0 or grid[-1] > 1:
        raise InputError(f"fractions must lie between 0 and 1; got {fractions!r}.")
    records = []
    for label, method in methods_by_label.items():
        for fraction in grid:
            errors = _simulate_errors(
                method, resolved_scenario, n, round(n * fraction), range(seed, seed + trials)
            )
            quartiles = np.quantile(np.abs(errors), [0.25, 0.5, 0.75], axis=0).T
            for term, row in zip(resolved_scenario.truth, quartiles, strict=True):
                records.append((label, fraction, term, *row))
    columns = ["method", "fraction", "term", "lower_quartile", "median_error", "upper_quartile"]
    return Contamination(pd.DataFrame(records, columns=columns))


def efficiency(
    methods: Any = DEFAULT_METHODS,
    *,
    scenario: str | Scenario = "scatter",
    n: int = 60,
    trials: int = 200,
    seed: int = 100,
) -> Efficiency:
    """Simulate each method's efficiency relative to least squares on data without outliers.

    The efficiency is MSE(least squares) / MSE(method), computed on the same data sets.

    Parameters
    ----------
    methods : method, list or dict
        The estimators to compare. See `bayesrobust.studies`.
    scenario, n, trials, seed
        As in `contamination`.

    Returns
    -------
    Efficiency

    Examples
    --------
    >>> import bayesrobust as br
    >>> table = br.studies.efficiency(["huber", "mm"], trials=20).table
    """
    methods_by_label = label_methods(methods)
    resolved_scenario = _resolve_scenario(scenario, n, trials, seed)
    seeds = range(seed, seed + trials)
    ols_squared_errors = _simulate_errors("ols", resolved_scenario, n, 0, seeds) ** 2
    records = []
    for label, method in methods_by_label.items():
        squared_errors = _simulate_errors(method, resolved_scenario, n, 0, seeds) ** 2
        mse = squared_errors.mean(axis=0)
        ratio = ols_squared_errors.mean(axis=0) / mse
        # The delta method, for a ratio of paired means.
        se = np.std(ols_squared_errors - ratio * squared_errors, axis=0, ddof=1) / (
            mse * np.sqrt(trials)
        )
        records += [
            (label, *row) for row in zip(resolved_scenario.truth, mse**0.5, ratio, se, strict=True)
        ]
    return Efficiency(pd.DataFrame(records, columns=["method", "term", "rmse", "efficiency", "se"]))


def _resolve_scenario(scenario: str | Scenario, n: int, trials: int, seed: int) -> Scenario:
    require_count("n", n, minimum=3)
    require_count("trials", trials, minimum=2)
    require_count("seed", seed, minimum=0)
    if isinstance(scenario, Scenario):
        return scenario
    require_choice("scenario", scenario, tuple(_SCENARIOS))
    return _SCENARIOS[scenario]


def _simulate_errors(
    method: Any, scenario: Scenario, n: int, outlier_count: int, seeds: range
) -> Array:
    """Return estimate minus truth for each seed, with shape (trials, terms)."""
    errors = []
    for seed in seeds:
        table = scenario.simulate(np.random.default_rng(seed), n, outlier_count)
        params = fit_coefficients(method, scenario.formula, table, seed)
        if missing := [term for term in scenario.truth if term not in params]:
            raise InputError(
                f"Scenario.truth names {describe_choices(missing)}, but the fit has the terms "
                f"{describe_choices(params.index)}. Use those names as keys."
            )
        errors.append([params[term] - value for term, value in scenario.truth.items()])
    return np.array(errors)
