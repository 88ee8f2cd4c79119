"""The top-level functions `fit`, `fit_curve` and `load`."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from bayesrobust.api.model import Model
from bayesrobust.api.posterior_fit import Fit
from bayesrobust.data import build_curve_design
from bayesrobust.defaults.family_selection import select_likelihood
from bayesrobust.errors import InputError, get_keyword_names, raise_for_unknown_keywords
from bayesrobust.model.curve_parsing import parse_curve
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.noise import Family
from bayesrobust.model.settings import Settings

# Keywords of `Model` that `fit_curve` rejects, with the remedy for the error message.
_UNSUPPORTED_CURVE_OPTIONS = {
    **dict.fromkeys(["group", "group_slopes"], 'Use formulas=, as in {"top": "(1 | g)"}.'),
    "xy_corr": "It needs a formula: use fit.",
}


def fit(
    formula: str, data: Any, likelihood: str | Likelihood = "mixture", **options: Any
) -> Fit[Model]:
    """Fit a robust Bayesian regression: shorthand for ``Model(formula, data, ...).sample(...)``.

    Parameters
    ----------
    formula : str
        The model formula, such as ``"y ~ x + C(site)"``. See `Model`.
    data : DataFrame, Polars frame or dict of columns
        The variables in ``formula``. Incomplete rows are dropped.
    likelihood : str or likelihood object, default "mixture"
        The noise model. See `Model`.
    **options
        Keyword arguments of `Model` and of `Model.sample`.

    Returns
    -------
    Fit
        The posterior draws and their diagnostics.

    Examples
    --------
    >>> import bayesrobust as br
    >>> result = br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)
    >>> result.outliers.tolist()
    [10, 19, 29, 33]
    """
    sampling_options = pop_sampling_options(options, get_keyword_names(Model))
    return Model(formula, data, likelihood, **options).sample(**sampling_options)


def fit_curve(
    f: Callable[..., Any],
    x: Any,
    y: Any,
    p0: Mapping[str, float] | Sequence[float] | None = None,
    yerr: Any = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    priors: Mapping[str, Any] | str | None = None,
    *,
    data: Any = None,
    formulas: Mapping[str, str] | None = None,
    fixed: Mapping[str, float] | None = None,
    likelihood: str | Likelihood = "mixture",
    family: str | Family | None = None,
    link: str | None = None,
    trials: Any = None,
    scatter: bool = True,
    xerr: Any = None,
    weights: Any = None,
    censored: Any = None,
    sigma: str | None = None,
    autocorrelation: Any = None,
    trusted: Any = None,
    cluster: Any = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Fit[Model]:
    """Fit a robust Bayesian nonlinear regression of ``y`` on ``f(x, ...)``.

    Parameters
    ----------
    f : callable
        ``f(x, a, b, ...)``, written with NumPy as for SciPy's ``curve_fit``, or a function from
        `bayesrobust.curves`. Parameter values at which it is not finite are rejected.
    x : array of shape (n,) or (k, n), str or list of str
        The predictors; with ``data``, their column names.
    y : array of shape (n,) or str
        The response; with ``data``, its column name.
    p0 : dict or list, optional
        An initial value for each parameter of ``f``; optional for `bayesrobust.curves`. The search
        extends far beyond ``p0``, and among equivalent optima selects the nearest to it.
    bounds : dict, optional
        ``(lower, upper)`` by parameter name. None leaves that side unbounded.
    data : DataFrame, Polars frame or dict of columns, optional
        The table in which column names are looked up.
    formulas : dict, optional
        Formulas for parameters that vary with columns of ``data``, such as
        ``{"top": "diet + (1 | tree)"}``.
    fixed : dict, optional
        Values by parameter name, for parameters that are held constant.
    family, link : optional
        As for `Model`. ``f`` gives the mean (for a binomial, the probability) unless ``link`` is
        named, in which case it gives the linked mean.
    xerr : column name, array or number, optional
        The error bars of ``x``. With several predictors, a dict that names one of them.
    **options
        Keyword arguments of `Model.sample`.

    Returns
    -------
    Fit
        The posterior draws and their diagnostics.

    Notes
    -----
    The remaining arguments are described under `Model`.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesrobust as br
    >>> x = np.linspace(0.5, 10, 30)
    >>> y = 5 * x / (2 + x) + np.random.default_rng(0).normal(0, 0.05, 30)
    >>> result = br.fit_curve(br.curves.michaelis_menten, x, y, seed=1)
    >>> result.params.round().to_dict()
    {'vmax': 5.0, 'km': 2.0}
    """
    sampling_options = pop_sampling_options(
        options, [*get_keyword_names(fit_curve), *_UNSUPPORTED_CURVE_OPTIONS]
    )
    model = build_curve_model(
        f,
        data,
        x,
        y,
        p0,
        likelihood,
        bounds,
        fixed,
        priors,
        scatter,
        family=family,
        link=link,
        trials=trials,
        yerr=yerr,
        xerr=xerr,
        weights=weights,
        censored=censored,
        sigma=sigma,
        autocorrelation=autocorrelation,
        trusted=trusted,
        context=context,
        formulas=formulas,
        cluster=cluster,
        **options,
    )
    return model.sample(**sampling_options)


def build_curve_model(
    f: Callable[..., Any],
    data: Any,
    x: Any,
    y: Any,
    p0: Any = None,
    likelihood: str | Likelihood = "mixture",
    bounds: Any = None,
    fixed: Any = None,
    priors: Any = None,
    scatter: bool = True,
    family: Any = None,
    link: Any = None,
    **design_options: Any,
) -> Model:
    """Build the model that `fit_curve` samples. ``design_options`` go to `build_curve_design`."""
    for name, remedy in _UNSUPPORTED_CURVE_OPTIONS.items():
        if name in design_options:
            raise InputError(f"{name} together with fit_curve is not supported. {remedy}")
    design = build_curve_design(x, y, data, **design_options)
    if design.outcomes:
        raise InputError(f"{design.response} holds labels, and a curve needs numbers.")
    if family is None:
        family = "gaussian" if design.trials is None else "binomial"
    likelihood = select_likelihood(design, likelihood, family, link, is_curve=True)
    curve = parse_curve(f, design, p0, bounds, fixed)
    return Model.from_design(design, Settings.from_arguments(likelihood, scatter, priors, curve))


def load(
    path: str | PathLike[str],
    *,
    context: Mapping[str, Any] | None = None,
    f: Callable[..., Any] | None = None,
) -> Fit[Model]:
    """Load a fit written by `Fit.save`. No code from the file is executed.

    Parameters
    ----------
    path : str or path-like
        The netCDF file.
    context : dict, optional
        The user-defined functions and constants that the fit's formulas use, if any.
    f : callable, optional
        The curve, if the fit came from `fit_curve` with a user-defined function.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If the file is corrupt, was not written by bayesrobust or has a newer format, or if a
        function is missing or differs from the one that was fitted.

    Examples
    --------
    >>> import bayesrobust as br
    >>> result = br.load("fit.nc")  # doctest: +SKIP
    """
    from bayesrobust.storage.saving import load_fit

    result, search = load_fit(path, context, f)
    model = Model.from_spec(result.posterior, result.settings, search)
    return Fit(model, result.trace, result.diagnostics)


def pop_sampling_options(options: dict[str, Any], other_names: Sequence[str]) -> dict[str, Any]:
    """Remove the keywords of `Model.sample` from ``options`` and return them.

    Raise `InputError` for a keyword that is neither one of those nor in ``other_names``.
    """
    sampling_names = get_keyword_names(Model.sample)
    valid_names = [*other_names, *sampling_names]
    raise_for_unknown_keywords([name for name in options if name not in valid_names], valid_names)
    return {name: options.pop(name) for name in sampling_names if name in options}
