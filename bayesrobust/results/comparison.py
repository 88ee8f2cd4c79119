"""Comparison of the posterior with frequentist estimators."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data import Design
from bayesrobust.data.groups import Grouping
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError, require_probability
from bayesrobust.estimators import METHODS, estimate_design
from bayesrobust.estimators.curve import fit_curve_by_loss
from bayesrobust.estimators.fit_summary import FitSummary
from bayesrobust.estimators.glm import (
    fit_curve_by_likelihood,
    fit_maximum_likelihood,
    fit_robust_quasi_likelihood,
)
from bayesrobust.estimators.joint_likelihood import fit_joint_maximum_likelihood
from bayesrobust.estimators.notes import find_unsupported_options
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise import FAMILIES
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.results.quantities import compute_equal_tailed_interval
from bayesrobust.results.result import Result

POSTERIOR_METHOD, _MIXED_METHOD = "posterior", "mixed"
_LINEAR_METHODS = tuple(name for name in METHODS if name != "m")  # "m" needs a loss from the user
_FAST_METHODS = ("ols", "huber", "mm")
# A design matrix within both limits gets every linear method by default.
_MAX_SMALL_CELLS, _MAX_SMALL_TERMS = 5000, 12


def compare_estimators(
    fit: Result, methods: Sequence[str] | None = None, ci_prob: float = 0.95
) -> pd.DataFrame:
    """Fit the same formula, rows and error bars with frequentist estimators.

    Parameters
    ----------
    fit : Fit
    methods : list of str, optional
        Names that `estimate` accepts. The default is all of them for a small design (at most 12
        coefficients and 5,000 cells), and otherwise "ols", "huber" and "mm". A family has "ml"
        instead, with "mqle" for a textbook GLM, and a curve "least_squares" and "cauchy".
        Groups and smooths add "mixed".
    ci_prob : float, default 0.95
        Probability of the credible and confidence intervals.

    Returns
    -------
    DataFrame
        Indexed by (term, method). `Comparison` describes the columns.
    """
    require_probability("ci_prob", ci_prob)
    design, terms = fit.design, list(fit.spec.coefficient_names)
    if not terms:
        raise InputError(f"{design.formula!r} has no coefficients to compare.")
    summary, is_flagged = fit.summary(ci_prob).iloc[: len(terms)], fit.trace.is_flagged
    available, defaults = _build_methods(fit)
    results = {POSTERIOR_METHOD: _summarize_posterior(fit)}
    with limit_blas_threads():
        results |= {
            name: available[name]() for name in _parse_methods(methods, available, defaults)
        }

    tables = {}
    for method, result in results.items():
        estimate, rejected = pd.Series(result.estimates, terms), result.rejected
        tables[method] = pd.DataFrame(result.interval(ci_prob).T, terms, ["lower", "upper"]).assign(
            shift=(estimate - summary["mean"]) / summary["sd"],
            disagrees=~estimate.between(summary["lower"], summary["upper"])
            & (method != POSTERIOR_METHOD),
            n_rejected=rejected.sum(),
            n_disputed=np.sum(rejected != is_flagged),
            converged=result.converged,
            rejected=pd.Series([design.labels[rejected].tolist()] * len(terms), terms),
        )
        tables[method].insert(0, "estimate", estimate)
    order = pd.MultiIndex.from_product([terms, list(results)], names=["term", "method"])
    table = pd.concat(tables).swaplevel().reindex(order)
    table.attrs = {"ci_prob": ci_prob, "notes": list(_iter_notes(fit, results))}
    return table


def _iter_notes(fit: Result, methods: Collection[str]) -> Iterator[str]:
    """Yield the ways in which the frequentist fits differ from the Bayesian model."""
    design = fit.design
    used = ("group", "censored", "event", "sigma") if _has_joint_likelihood(fit) else ("group",)
    if ignored := [f"{name}=" for name in find_unsupported_options(design) if name not in used]:
        yield f"The frequentist fits ignore {', '.join(ignored)}."
    if design.has_random_effects:
        kinds = {"groups": design.groups, "smooths": design.smooths}
        effects = " and ".join(name for name, terms in kinds.items() if terms)
        text = f"The other methods ignore the {effects}."
        if _MIXED_METHOD in methods:
            text = (
                f"'{_MIXED_METHOD}' is the classical mixed model, with no outlier component. {text}"
            )
        yield text
    if group := _get_clustering_factor(design):
        yield f"Their standard errors are clustered by {group.name}."
    elif design.cluster is not None:
        yield "The frequentist fits have cluster-robust standard errors."
    elif fit.spec.is_calibrated and "ols" in methods:
        yield "Least squares has HC3 standard errors."
    if design.yerr is not None and fit.settings.scatter:
        yield (
            "The frequentist fits rescale the error bars, whereas the Bayesian model adds an "
            "intrinsic scatter in quadrature."
        )


def _has_joint_likelihood(fit: Result) -> bool:
    """Return whether maximum likelihood must fit other parameters with the coefficients."""
    likelihood = fit.spec.likelihood
    return isinstance(likelihood, GlmLikelihood) and not likelihood.family.is_exponential_dispersion


def _build_methods(fit: Result) -> tuple[dict[str, Callable[[], FitSummary]], list[str]]:
    """Return a fitting function for each applicable method, and the default methods' names."""
    design, likelihood, curve = fit.design, fit.spec.likelihood, fit.settings.curve
    if group := _get_clustering_factor(design):
        design = replace(design, cluster=group.codes)
    start, methods = fit.params.to_numpy(), dict[str, Callable[[], FitSummary]]()
    if isinstance(likelihood, GlmLikelihood):
        draws = fit.spec.layout.split_values(fit.draws)
        family = likelihood.family.to_nominal().with_median_values(draws)
        if _has_joint_likelihood(fit):
            methods["ml"] = partial(fit_joint_maximum_likelihood, design, fit.spec, draws)
        elif curve is not None:
            methods["ml"] = partial(fit_curve_by_likelihood, design, family, curve, start)
        else:
            eta = fit.spec.mean.evaluate_at(design, start)
            methods["ml"] = partial(fit_maximum_likelihood, design, family, eta)
            if family.name in FAMILIES:  # a user's family need not have partial means
                methods["mqle"] = partial(fit_robust_quasi_likelihood, design, family, eta)
    elif curve is not None:
        methods["least_squares"] = partial(fit_curve_by_loss, design, curve, start, False)
        methods["cauchy"] = partial(fit_curve_by_loss, design, curve, start, True)
    else:
        methods |= {name: partial(_run_estimator, design, name) for name in _LINEAR_METHODS}
        # The other estimators already have sandwich standard errors.
        if fit.spec.is_calibrated and design.cluster is None:
            methods["ols"] = partial(_run_estimator, design, "ols", covariance="HC3")
    is_small = design.X.size <= _MAX_SMALL_CELLS and len(design.terms) <= _MAX_SMALL_TERMS
    defaults = list(
        _FAST_METHODS
        if "mm" in methods and (design.has_random_effects or not is_small)
        else methods
    )
    if design.has_random_effects:
        methods[_MIXED_METHOD] = lambda: _summarize_posterior(
            fit.classical(), reports_outliers=False
        )
        defaults.insert(0, _MIXED_METHOD)
    return methods, defaults


def _summarize_posterior(fit: Result, reports_outliers: bool = True) -> FitSummary:
    draws = fit.draws[:, : len(fit.spec.coefficient_names)]
    interval = partial(compute_equal_tailed_interval, draws)
    rejected = fit.trace.is_flagged & reports_outliers
    return FitSummary(fit.params.to_numpy(), interval, rejected, fit.diagnostics.converged)


def _get_clustering_factor(design: Design) -> Grouping | None:
    """Return the grouping factor with the fewest levels, or None if ``cluster=`` was passed."""
    factors = design.groups if design.cluster is None else ()
    return min(factors, key=lambda group: len(group.levels), default=None)


def _run_estimator(design: Design, method: str, **options: Any) -> FitSummary:
    point_fit = estimate_design(design, method, **options)
    rejected = point_fit.rejected.to_numpy()[design.row_mask]
    return FitSummary(
        point_fit.params.to_numpy(),
        lambda p: point_fit.conf_int(p).to_numpy().T,
        rejected,
        point_fit.converged,
    )


def _parse_methods(methods: Any, available: Collection[str], defaults: list[str]) -> list[str]:
    if methods is None:
        return defaults
    names = list(methods) if np.iterable(methods) and not isinstance(methods, str) else [methods]
    if not names or not all(isinstance(name, str) and name in available for name in names):
        choices = describe_choices(available)
        raise InputError(f"methods must list some of {choices}; got {methods!r}.")
    return list(dict.fromkeys(names))
