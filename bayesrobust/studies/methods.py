"""Label, resolve and fit the entries of a study's ``methods`` argument."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bayesrobust.api import fit
from bayesrobust.data.messages import describe_choices, suggest_name
from bayesrobust.errors import InputError
from bayesrobust.estimators import METHODS, PointFit, estimate
from bayesrobust.model.likelihoods import Likelihood, Mixture, to_likelihood

DEFAULT_METHODS = ("ols", "huber", "cauchy", "mm", "mixture")


def label_methods(methods: Any) -> dict[str, Any]:
    """Return a dict from labels to methods, with each "bayes" name resolved to a likelihood."""
    if not isinstance(methods, Mapping):
        method_list = methods if isinstance(methods, list | tuple) else [methods]
        labels = [_get_label(method) for method in method_list]
        if len(set(labels)) < len(labels):
            raise InputError(
                f"methods repeats a label in {describe_choices(labels)}. "
                "Pass a dict from labels to methods."
            )
        methods = dict(zip(labels, method_list, strict=True))
    if not methods:
        raise InputError("methods is empty. Name at least one, such as 'mm' or 'bayes'.")
    return {str(label): _resolve_method(method) for label, method in methods.items()}


def fit_coefficients(
    method: Any, formula: str, data: pd.DataFrame, seed: int, yerr: str | None = None
) -> pd.Series:
    """Fit a `method` from `label_methods`, and return its coefficients by term."""
    if isinstance(method, str):
        accepts_seed = "seed" in METHODS[method].option_names
        return estimate(
            formula, data, method, yerr=yerr, seed=seed if accepts_seed else None
        ).params
    if isinstance(method, Likelihood):
        return fit(
            formula, data, method, family="gaussian", yerr=yerr, seed=seed, progress=False
        ).params
    if not callable(method) or isinstance(method, type):
        raise InputError(
            f"A {type(method).__name__} in methods cannot fit data. Give a name, a likelihood "
            "such as StudentT(), or a function of (formula, data)."
        )
    params = getattr(method(formula, data.copy()), "params", None)
    if not isinstance(params, pd.Series | Mapping):
        raise InputError(f"The result of {_get_label(method)} needs params, a Series by term.")
    return pd.Series(params)


def _get_label(method: Any) -> str:
    if isinstance(method, str):
        return method
    if isinstance(method, Likelihood):
        return f"bayes:{method.name}"
    if isinstance(method, PointFit):
        return method.method
    return getattr(method, "__name__", type(method).__name__)


def _resolve_method(method: Any) -> Any:
    if not isinstance(method, str) or method in METHODS:
        return method
    if method == "bayes":
        return Mixture()
    if method.startswith("bayes:"):
        return to_likelihood(method.removeprefix("bayes:"))
    names = [*METHODS, "bayes", *(f"bayes:{name}" for name in Likelihood.registry)]
    raise InputError(
        f"There is no method {method!r}.{suggest_name(method, names)} "
        f"Choose from {describe_choices(names, max_count=len(names))}."
    )
