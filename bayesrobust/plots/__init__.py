"""Plots of a fit. Matplotlib is imported lazily, on the first call to `plot`."""

import inspect
from collections.abc import Callable
from typing import Any

from bayesrobust.errors import raise_for_unknown_keywords, require_choice
from bayesrobust.results.result import Result


def plot(fit: Result, kind: str = "fit", *, ax: Any = None, **options: Any) -> Any:
    """Draw a plot of a fit.

    Parameters
    ----------
    fit : Fit
        The fit to plot.
    kind : str, default "fit"
        - ``"fit"``: the data, the fitted mean, its intervals and any other modes; partial residuals
          if there are several predictors. Options: ``x`` (a predictor's column), ``by`` (a
          column with a line for each level, or False for none), ``ci_prob``, ``colorbar``.
        - ``"effects"``: the levels of a grouping factor, coloured by outlier probability. Options:
          ``factor``, ``effect``, ``ci_prob``, ``colorbar``.
        - ``"leverage"``: residuals against robust distance in the predictors. Option: ``colorbar``.
        - ``"residuals"``: residuals against time or row order. Options: ``x`` (a column that the
          model uses, or a value for each row), ``colorbar``.
        - ``"probability"``: each row's outlier probability. Option: ``x``, as for "residuals".
        - ``"ppc"``: the responses' empirical CDF against those of replicated data. Option:
          ``rows``, "inlier" (the default) or "any".
        - ``"categories"``: stacked probabilities of an ordinal or binary response. Option: ``x``.
        - ``"rootogram"``: the observed against the expected frequencies of counts.
        - ``"survival"``: fitted survival curves over Kaplan-Meier's. Option: ``by``, as for "fit".
        - ``"corner"``: pairs of parameters, drawn by ArviZ. Option: ``names``, from the summary.
        - ``"comparison"``: a coefficient beside the frequentist fits. Options: ``term``,
          ``methods``, ``ci_prob``.
    ax : Axes, optional
        The axes to draw on; by default a new figure. "corner" takes a square array of axes.
    **options
        The options listed under ``kind``.

    Returns
    -------
    Axes, or for "corner" an array of them

    Examples
    --------
    >>> import bayesrobust as br
    >>> result = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
    >>> result.plot("probability").get_ylabel()
    'Outlier probability'
    """
    from bayesrobust.plots import (
        comparison,
        corner,
        fitted,
        intervals,
        predictive_check,
        responses,
        rows,
    )

    plot_functions: dict[str, Callable[..., Any]] = {
        "fit": fitted.plot_fit,
        "effects": intervals.plot_effects,
        "leverage": rows.plot_leverage,
        "residuals": rows.plot_residuals,
        "probability": rows.plot_probability,
        "ppc": predictive_check.plot_predictive_check,
        "categories": responses.plot_categories,
        "rootogram": responses.plot_rootogram,
        "survival": responses.plot_survival,
        "corner": corner.plot_corner,
        "comparison": comparison.plot_fit_comparison,
    }
    require_choice("kind", kind, list(plot_functions))
    valid_names = list(inspect.signature(plot_functions[kind]).parameters)[1:]
    raise_for_unknown_keywords([name for name in options if name not in valid_names], valid_names)
    return plot_functions[kind](fit, ax, **options)
