"""`fit_many`: an independent fit for each group of rows, run in parallel."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.api import Model
from bayesrobust.api.functions import fit_curve, pop_sampling_options
from bayesrobust.data.builder import build_design, normalize_curve_xerr
from bayesrobust.data.columns import get_column, to_dataframe
from bayesrobust.data.design import Design
from bayesrobust.data.expression import find_used_columns
from bayesrobust.data.formula import ParsedFormula, parse_formula
from bayesrobust.data.options import ROW_OPTIONS, normalize_row_options
from bayesrobust.defaults.family_selection import read_response
from bayesrobust.errors import InputError, get_keyword_names, require_flag, warn_not_converged
from bayesrobust.inference.trace import resolve_seed
from bayesrobust.many.collection import ManyFits
from bayesrobust.many.groups import GroupFitter, fit_groups
from bayesrobust.model.likelihoods import Likelihood, to_likelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.numerics.arrays import Array


def fit_many(
    formula: str | Callable[..., Any],
    data: Any,
    by: str | Sequence[str],
    likelihood: str | Likelihood = "mixture",
    *,
    n_jobs: int | None = None,
    **options: Any,
) -> ManyFits:
    """Fit the same model independently to each group of rows.

    A group that cannot be fitted is listed in ``.failures`` and does not affect the others.

    Parameters
    ----------
    formula : str or callable
        A formula as for `fit`, or a curve as for `fit_curve`. A curve needs the column names
        ``x=`` and ``y=``.
    data : DataFrame, Polars frame or dict of columns
        The rows of all groups.
    by : str or list of str
        The columns that define the groups.
    likelihood : str or likelihood object, default "mixture"
        The noise model. See `Model`.
    n_jobs : int, optional
        The number of joblib workers; -1 is one per core. The default follows
        ``joblib.parallel_config``, and otherwise uses every core for 100 groups or more.
    **options
        Keyword arguments of `fit` or `fit_curve`. Arrays hold a value for each row of ``data``.
        Each group's seed depends only on ``seed`` and the group's label.

    Returns
    -------
    ManyFits
        A mapping from group label to `Fit`, with summary tables over all groups.

    Raises
    ------
    InputError
        If no group can be fitted. The message gives the most common failure.

    Examples
    --------
    >>> import bayesrobust as br
    >>> data = br.datasets.load("line60").assign(site=["north", "south"] * 30)
    >>> list(br.fit_many("y ~ x", data, by="site", seed=1))
    ['north', 'south']
    """
    keywords = get_keyword_names(fit_curve if callable(formula) else Model)
    sampling_options = pop_sampling_options(options, [*keywords, "by", "n_jobs"])
    if callable(formula) and not {"x", "y"} <= set(options):
        raise InputError("A curve needs x= and y=, the names of its columns.")
    progress = sampling_options.pop("progress", True)
    seed = resolve_seed(sampling_options.pop("seed", None))
    require_flag("progress", progress)
    if n_jobs is not None and (type(n_jobs) is not int or n_jobs == 0):
        raise InputError(f"n_jobs must be a number of workers, or -1 for all; got {n_jobs!r}.")

    frame = to_dataframe(data)
    by_columns, row_indices = _split_groups(frame, by)
    # Arrays become columns, so that they are split with the rest of the table.
    row_options = {name: options.pop(name) for name in ROW_OPTIONS if name in options}
    if callable(formula):
        x = options["x"]
        row_options = normalize_curve_xerr(row_options, [x] if isinstance(x, str) else x)
    column_options, added_columns = normalize_row_options(row_options, frame.index)
    table = frame.drop(columns=by_columns).assign(
        **{name: column.array for name, column in added_columns.items()}
    )
    parsed = None if callable(formula) else _parse_formula(formula, table, by_columns, options)
    to_likelihood(likelihood)  # validate once, before any group is fitted
    model_options = options | column_options | {"likelihood": likelihood}
    families = _select_families(parsed, table, row_indices, model_options) if parsed else {}
    fitter = GroupFitter(formula, model_options, sampling_options, seed, families)
    results = fit_groups(fitter, table, row_indices, n_jobs, progress)
    fits = ManyFits(fitter, table, by_columns, row_indices, results)
    if not fits:
        reason = Counter(fits.failures.values()).most_common(1)[0][0]
        raise InputError(f"No group could be fitted. {reason}")
    if not fits.diagnostics["converged"].all():
        warn_not_converged(" ".join(fits.describe_problems()))
    return fits


def _parse_formula(
    formula: str, table: pd.DataFrame, by_columns: list[str], options: dict[str, Any]
) -> ParsedFormula:
    """Parse ``formula``, which must not use any of ``by_columns``."""
    parsed = parse_formula(formula, table.columns, options.get("context") or ())
    if constant_columns := find_used_columns([*parsed.factors, *parsed.group_factors], by_columns):
        raise InputError(
            f"The formula uses {constant_columns[0]!r}, which by= holds constant within each fit. "
            "Leave it out of the formula."
        )
    return parsed


def _select_families(
    formula: ParsedFormula,
    table: pd.DataFrame,
    row_indices: dict[Hashable, Array],
    model_options: dict[str, Any],
) -> dict[Hashable, str]:
    """Assign the family of the whole table to each group with at most two response values.

    Such a group could otherwise infer a different family from its rows alone.
    """
    if formula.response is None or model_options.get("family") or "trials" in model_options:
        return {}
    response = formula.response.label
    quoted = f"`{response}`" if response in table else response
    options = {
        name: model_options[name] for name in (*ROW_OPTIONS, "sigma") if name in model_options
    }

    def build_response_design(**coding: Any) -> Design:
        design = build_design(
            f"{quoted} ~ 1", table, context=model_options.get("context"), **coding
        )
        return replace(design, options=design.options | options)

    try:
        design, likelihood = read_response(
            build_response_design, model_options["likelihood"], None, None
        )
    except InputError:
        return {}  # each group reports its own error
    family = likelihood.family.name if isinstance(likelihood, GlmLikelihood) else "gaussian"
    y = design.to_row_series(design.y, "y")
    return {key: family for key, indices in row_indices.items() if y.iloc[indices].nunique() <= 2}


def _split_groups(frame: pd.DataFrame, by: Any) -> tuple[list[str], dict[Hashable, Array]]:
    """Return the names of the grouping columns and the row indices of each group."""
    names = list(by) if isinstance(by, list | tuple) else [by]
    if (
        not names
        or not all(isinstance(name, str) for name in names)
        or len(set(names)) < len(names)
    ):
        raise InputError(f"by must be a column name, or a list of distinct names; got {by!r}.")
    keys = pd.DataFrame({name: get_column(frame, name, "by").array for name in names})
    groups = keys.groupby(names, observed=True)
    sizes = groups.size()
    if sizes.empty:
        raise InputError(f"by={by!r} is missing in every row, so there are no groups.")
    codes = groups.ngroup().dropna()
    sorted_indices = codes.sort_values(kind="stable").index.to_numpy()
    group_indices = np.split(sorted_indices, sizes.cumsum().to_numpy()[:-1])
    return names, dict(zip(sizes.index.tolist(), group_indices, strict=True))
