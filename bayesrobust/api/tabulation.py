"""`tabulate_fits`: Bayesian and classical fits side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.api.fit_table import FitTable
from bayesrobust.api.pooling import PooledFit
from bayesrobust.api.posterior_fit import Fit
from bayesrobust.api.ranking import compare
from bayesrobust.data import Design
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError, require_flag, require_probability
from bayesrobust.estimators import PointFit
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.render.publication import Estimate, Number

_ESTIMATOR_NAMES = {"ols": "OLS", "mm": "MM", "ransac": "RANSAC", "student_t": "Student-t"}
_LOO_LABELS = {
    "elpd": "ELPD",
    "se": "SE of ELPD",
    "elpd_diff": "ELPD difference",
    "dse": "SE of difference",
}
# A statistic is omitted if it has this value for every fit.
_DEFAULT_STATISTICS = {"Cautions": "0", "Converged": "yes"}


@dataclass(frozen=True)
class _FitColumn:
    """What the table shows of one fit.

    ``estimates`` has the columns estimate, lower and upper; its first ``coefficient_count`` rows
    are coefficients. ``ratios`` holds these exponentiated, if the link has a ``ratio_name``.
    """

    design: Design
    estimates: pd.DataFrame
    coefficient_count: int
    description: dict[str, str]
    statistics: dict[str, str]
    notes: list[str]
    ratio_name: str = ""
    ratios: pd.DataFrame | None = None


def tabulate_fits(
    fits: Mapping[Any, Any],
    ci_prob: float = 0.95,
    *,
    terms: Sequence[str] | None = None,
    exponentiate: bool = False,
    loo: bool = False,
) -> FitTable:
    """Tabulate fits side by side, with their intervals, row counts and outlier counts.

    Parameters
    ----------
    fits : dict
        Results of `fit`, `fit_curve`, `estimate` or `pool_fits`, keyed by column heading.
    ci_prob : float, default 0.95
        The level of the credible and confidence intervals.
    terms : list of str, optional
        The parameters to show, in order. The default is the coefficients, and then the other
        parameters of the inliers' model, such as sigma.
    exponentiate : bool, default False
        Show the coefficients as ratios, such as odds ratios, with the posterior median as the
        estimate. Every fit needs a logit or log link.
    loo : bool, default False
        Add the leave-one-out results of `compare` for the Bayesian fits, which must have the same
        rows and response.

    Returns
    -------
    FitTable
        A DataFrame with one column per fit, and with the methods ``save`` and ``plot``.

    Examples
    --------
    >>> import bayesrobust as br
    >>> formula, stars = "log_light ~ log_te", br.datasets.load("stars")
    >>> fits = {"OLS": br.estimate(formula, stars, "ols"), "Robust": br.fit(formula, stars, seed=1)}
    >>> br.tabulate_fits(fits).loc["log_te", "OLS"]
    '-0.41 [-0.99, 0.16]'
    """
    if not isinstance(fits, Mapping) or not fits:
        raise InputError('fits must be a dict of fits by name, as in {"OLS": a, "Robust": b}.')
    require_probability("ci_prob", ci_prob)
    require_flag("exponentiate", exponentiate)
    require_flag("loo", loo)
    columns = {name: _build_column(fit, name, ci_prob) for name, fit in fits.items()}
    ratio_name = _get_ratio_name(columns) if exponentiate else ""
    rows = _build_estimate_rows(list(columns.values()), terms, exponentiate)
    statistics = _build_statistic_rows(list(columns.values()))
    heading = f"{ratio_name.capitalize()}s" if exponentiate else "Estimates"
    centre = "medians" if exponentiate else "means"
    notes = [f"{heading}, with {100 * ci_prob:g}% intervals in brackets."]
    notes += dict.fromkeys(
        note.format(centre=centre) for column in columns.values() for note in column.notes
    )
    if loo:
        statistics |= _build_loo_rows(fits)
        notes.append("ELPD is the leave-one-out expected log predictive density.")
    rows |= {f"{key} (model)" if key in rows else key: row for key, row in statistics.items()}
    names = pd.Index(list(fits), tupleize_cols=False)
    table = FitTable(list(rows.values()), list(rows), names, dtype=object)
    table.attrs = {"notes": notes, "ci_prob": ci_prob, "ratio_name": ratio_name}
    return table


@singledispatch
def _build_column(fit: object, name: Any, ci_prob: float) -> _FitColumn:
    raise InputError(
        f"fits[{name!r}] must come from fit, fit_curve, estimate or pool_fits; got a "
        f"{type(fit).__name__}."
    )


@_build_column.register
def _build_classical_column(fit: PointFit, name: Any, ci_prob: float) -> _FitColumn:
    description = {
        "Method": _ESTIMATOR_NAMES.get(fit.method, fit.method.capitalize()),
        "Standard errors": fit.covariance_type,
    }
    statistics = {
        "Outliers": _format_count(fit.rejected.sum()),
        "Converged": "yes" if fit.converged else "no",
    }
    note = "Classical fits give confidence intervals; their outliers are the rejected rows."
    estimates = fit.summary(ci_prob)[["estimate", "lower", "upper"]]
    return _FitColumn(fit.design, estimates, len(estimates), description, statistics, [note])


@_build_column.register(Fit)
def _build_bayesian_column(fit: Fit | PooledFit, name: Any, ci_prob: float) -> _FitColumn:
    summary, likelihood = fit.summary(ci_prob), fit.settings.likelihood
    # Primary parameters come first. A pooled summary may lack some of its first fit's others.
    is_shown = np.arange(len(summary)) < fit.spec.is_primary.sum()
    description = {"Method": "Bayesian", "Likelihood": likelihood.name}
    if isinstance(likelihood, GlmLikelihood):
        description |= {"Family": likelihood.family.name, "Link": likelihood.family.link}
        is_shown |= summary.index == likelihood.family.dispersion_name
    statistics = {
        "Outliers": _format_count(len(fit.outliers)),
        "Cautions": _format_count(len(fit.diagnostics.cautions)),
        "Converged": "yes" if fit.diagnostics.converged else "no",
    }
    notes = [
        "Bayesian fits give posterior {centre} and equal-tailed credible intervals; their outliers "
        f"have an outlier probability above {OUTLIER_THRESHOLD}."
    ]
    if len(fit.outliers) and not likelihood.is_robust:
        notes.append(f"The {likelihood.name} likelihood gives its outliers full weight.")
    if fit.diagnostics.cautions:
        notes.append("Cautions are failed model checks.")
    count, ratio_name = len(fit.params), fit.spec.ratio_name
    key = ratio_name.replace(" ", "_")
    ratios = summary[[key, f"{key}_lower", f"{key}_upper"]].dropna() if key else None
    estimates = summary.loc[is_shown, ["mean", "lower", "upper"]]
    return _FitColumn(
        fit.design, estimates, count, description, statistics, notes, ratio_name, ratios
    )


@_build_column.register
def _build_pooled_column(fit: PooledFit, name: Any, ci_prob: float) -> _FitColumn:
    column = _build_bayesian_column(fit, name, ci_prob)
    return replace(
        column,
        statistics={"Imputations": _format_count(len(fit.fits))} | column.statistics,
        notes=[*column.notes, "Fits to imputed tables are pooled by Rubin's rules."],
    )


def _get_ratio_name(columns: Mapping[Any, _FitColumn]) -> str:
    for name, column in columns.items():
        if not column.ratio_name:
            raise InputError(
                f"exponentiate=True needs a logit or log link, which fits[{name!r}] does not have."
            )
    ratio_name, *others = {column.ratio_name for column in columns.values()}
    return "ratio" if others else ratio_name


def _build_estimate_rows(
    columns: Sequence[_FitColumn], terms: Sequence[str] | None, exponentiate: bool
) -> dict[str, list[str]]:
    tables: list[Any] = [column.ratios if exponentiate else column.estimates for column in columns]
    coefficient_names = [
        term for column in columns for term in column.estimates.index[: column.coefficient_count]
    ]
    available = list(dict.fromkeys([*coefficient_names, *(k for t in tables for k in t.index)]))
    terms = available if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if unknown := [term for term in terms if term not in available]:
        raise InputError(
            f"terms names {unknown[0]!r}, which no fit has. Choose from "
            f"{describe_choices(available)}."
        )
    slope_names = set(coefficient_names) - {"Intercept"}
    values = [dict(zip(table.index, table.to_numpy().tolist(), strict=True)) for table in tables]
    return {
        term: _format_row([column.get(term) for column in values], term in slope_names)
        for term in terms
    }


def _format_row(intervals: Sequence[list[float] | None], is_slope: bool) -> list[str]:
    """Format each [estimate, lower, upper] with the decimals of the shortest half-interval."""
    margins = [abs(limit - row[0]) for row in intervals if row for limit in row[1:]]
    margin = min((margin for margin in margins if margin > 0), default=0.0)
    return [Estimate.from_interval(row, margin, is_slope) if row else "" for row in intervals]


def _build_statistic_rows(columns: Sequence[_FitColumn]) -> dict[str, list[str]]:
    has_one_response = len({column.design.response for column in columns}) == 1
    sections = [
        [{} if has_one_response else {"Response": column.design.response} for column in columns],
        [column.description for column in columns],
        [_count_units(column.design) for column in columns],
        [column.statistics for column in columns],
    ]
    return {
        key: [entries.get(key, "") for entries in section]
        for section in sections
        for key in dict.fromkeys(key for entries in section for key in entries)
        if any(
            key in entries and entries[key] != _DEFAULT_STATISTICS.get(key) for entries in section
        )
    }


def _count_units(design: Design) -> dict[str, str]:
    counts = {"Rows": design.n}
    if design.censored is not None:
        counts["Censored rows"] = int(np.count_nonzero(design.censored))
    if design.cluster is not None:
        counts["Clusters"] = len(np.unique(design.cluster))
    counts |= {f"Levels of {group.name}": len(group.levels) for group in design.groups}
    return {key: _format_count(count) for key, count in counts.items()}


def _build_loo_rows(fits: Mapping[Any, Any]) -> dict[str, list[str]]:
    bayesian = {name: fit for name, fit in fits.items() if isinstance(fit, Fit)}
    if not bayesian:
        raise InputError("loo=True needs at least one result of fit or fit_curve.")
    results: dict[Any, dict[str, float]]
    if len(bayesian) > 1:
        results = compare(bayesian).to_dict("index")
    else:
        ((name, fit),) = bayesian.items()
        results = {name: vars(fit.loo())}
    return {
        label: [_format_decimal(results[name][key]) if name in results else "" for name in fits]
        for key, label in _LOO_LABELS.items()
        if all(key in result for result in results.values())
    }


def _format_count(count: int) -> Number:
    return Number.from_values(f"{count:,}", count)


def _format_decimal(value: float) -> Number:
    return Number.from_values(f"{value:z.1f}", value)
