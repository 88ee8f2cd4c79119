"""Estimated marginal means, and contrasts between them."""

import ast
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.expression import Interpreter
from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError, require_choice
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.estimability import EstimabilityCheck
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.quantities import summarize_quantities
from bayesrobust.results.reference_grid import ReferenceGrid, build_reference_grid
from bayesrobust.results.result import Result

_MAX_CONTRASTS = 5000
_LOG_BASES = {"log": np.e, "log2": 2.0, "log10": 10.0}


def compute_marginal_means(
    fit: Result, factor: str, by: Any, ci_prob: float, scale: str
) -> pd.DataFrame:
    """Build the table of `Fit.estimate_means`."""
    require_choice("scale", scale, ("response", "link"))
    grid = build_reference_grid(Variables(fit.design), factor, by)
    check = EstimabilityCheck(fit)
    means, is_estimable = check.split_values(_average_grid(fit, grid, check.points, scale))
    return summarize_quantities(means, _to_index(grid.cells), ci_prob, is_estimable=is_estimable)


def compute_contrasts(
    fit: Result, factor: str, by: Any, ci_prob: float, scale: str
) -> pd.DataFrame:
    """Build the table of `Fit.contrasts`."""
    require_choice("scale", scale, ("response", "link", "ratio"))
    grid = build_reference_grid(Variables(fit.design), factor, by)
    first, second = _pair_cells(grid.cells, factor)
    check = EstimabilityCheck(fit)
    means = _average_grid(fit, grid, check.points, scale)
    with np.errstate(all="ignore"):  # means that are not estimable can be infinite
        values = means[:, second] - means[:, first]
        if scale == "ratio":
            base = _get_log_base(fit)
            values = base**values if base else means[:, second] / means[:, first]
    operator, null_value = ("/", 1) if scale == "ratio" else ("-", 0)
    levels = grid.cells[factor]
    labels = [f"{levels[b]} {operator} {levels[a]}" for a, b in zip(first, second, strict=True)]
    index = _to_index(grid.cells.iloc[first].assign(**{factor: labels}))
    contrasts, is_estimable = check.split_values(values)
    return summarize_quantities(
        contrasts, index, ci_prob, null_value=null_value, is_estimable=is_estimable
    )


def sum_by_cell(blocks: Iterable[tuple[slice, Array]], cells: Array, weights: Array) -> Array:
    """Sum weighted blocks of shape (draws, rows) by the sorted indices ``cells`` of the rows."""
    sums = None
    for rows, values in blocks:
        sums = np.zeros((len(values), cells[-1] + 1)) if sums is None else sums
        block_cells, offsets = np.unique(cells[rows], return_index=True)
        sums[:, block_cells] += np.add.reduceat(values * weights[rows], offsets, axis=1)
    return np.asarray(sums)


def iter_mean_responses(predictor: Predictor, draws: Array) -> Iterator[tuple[slice, Array]]:
    return ((rows, means) for rows, means, _ in predictor.iter_draws(draws))


def _iter_linear_predictors(predictor: Predictor, draws: Array) -> Iterator[tuple[slice, Array]]:
    for rows, values, columns in predictor.iter_blocks(draws):
        yield rows, columns["baseline"] + predictor.spec.compute_mean(values, columns)


def _average_grid(fit: Result, grid: ReferenceGrid, draws: Array, scale: str) -> Array:
    """Compute the marginal means, with shape (draws, cells).

    As in emmeans, a GLM is averaged on the link scale and then transformed. A mean that is not
    the inverse link of one linear predictor is averaged on the response scale.
    """
    predictor = Predictor(fit.posterior, grid.rows, fit.seed, groups=grid.group_names)
    likelihood = fit.spec.likelihood
    if scale != "link" and not likelihood.is_mean_inverse_link:
        return sum_by_cell(iter_mean_responses(predictor, draws), grid.cell_indices, grid.weights)
    means = sum_by_cell(_iter_linear_predictors(predictor, draws), grid.cell_indices, grid.weights)
    return means if scale == "link" else likelihood.compute_mean_response(means)


def _pair_cells(cells: pd.DataFrame, factor: str) -> Array:
    """Return the indices, of shape (2, pairs), of the cells that differ only in ``factor``."""
    by = [name for name in cells if name != factor]
    starts = np.flatnonzero(~cells.duplicated(by)) if by else np.zeros(1, int)
    strata = np.split(np.arange(len(cells)), starts[1:])
    pair_count = sum(len(stratum) * (len(stratum) - 1) // 2 for stratum in strata)
    if not pair_count:
        raise InputError(
            f"{factor!r} has one level within each level of by={by}, so there is nothing to "
            "compare. Leave the nested factor out of by."
        )
    if pair_count > _MAX_CONTRASTS:
        raise InputError(
            f"contrasts({factor!r}) has {pair_count:,} pairs; the limit is {_MAX_CONTRASTS:,}. "
            "Use estimate_means, derive or predict_draws."
        )
    return np.transpose([pair for stratum in strata for pair in combinations(stratum, 2)])


def _get_log_base(fit: Result) -> float | None:
    """Return the base if the formula's response is a logarithm, as in ``log(y) ~ x``."""
    response = fit.design.encoder.mean.response
    if response is None or not isinstance(call := response.tree, ast.Call):
        return None
    if (name := ast.unparse(call.func).removeprefix("np.")) not in _LOG_BASES:
        return None
    _, *base = response.get_arguments().values()
    interpreter = Interpreter({}, {}, fit.design.context, {})
    return float(interpreter.evaluate_node(base[0].tree)) if base else _LOG_BASES[name]


def _to_index(labels: pd.DataFrame) -> pd.Index:
    index = pd.MultiIndex.from_frame(labels)
    return index if index.nlevels > 1 else index.get_level_values(0)
