"""Average marginal effects, on the scale of the response."""

from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array, create_search_rng, thin_evenly
from bayesrobust.results.estimability import EstimabilityCheck
from bayesrobust.results.marginal_means import iter_mean_responses, sum_by_cell
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.quantities import summarize_quantities
from bayesrobust.results.reference_grid import parse_by
from bayesrobust.results.result import Result

_MAX_AVERAGED_ROWS = 2000  # slopes are averaged over a random subsample of this size
_CORRECTION_DRAW_COUNT = 40  # draws evaluated on all rows, to correct the subsample's error
_RELATIVE_STEP = 1e-5  # finite-difference step, as a fraction of the interquartile range
# The derivatives must agree, to this relative tolerance, with those from a longer step.
_CHECK_STEP_MULTIPLIER, _CHECK_TOLERANCE = 4, 0.01


def compute_average_slopes(fit: Result, name: str, by: Any, ci_prob: float) -> pd.DataFrame:
    """Average the derivative of the mean response over the rows of each level of ``by``."""
    variables = Variables(fit.design)
    variables.require_predictor("slopes", name, allow_groups=False)
    if not variables.is_numeric(name):
        raise InputError(f"{name!r} is a factor, which has no slope. Use contrasts({name!r}).")
    by, table = parse_by(variables, by, name), variables.table
    differences = _FiniteDifferences(fit, variables, name)
    strata = list(table.groupby(by, observed=True)) if by else [((name,), table)]
    check = EstimabilityCheck(fit)
    slopes = np.empty((len(check.points), len(strata)))
    correction_indices = thin_evenly(np.arange(len(fit.draws)), _CORRECTION_DRAW_COUNT)
    for k, (_, rows) in enumerate(strata):
        subsample = rows
        if len(rows) > _MAX_AVERAGED_ROWS:  # random, as a stride would alias with periodic rows
            subsample = rows.sample(_MAX_AVERAGED_ROWS, random_state=create_search_rng())
        slopes[:, k] = differences.average_slopes(check.points, subsample)
        if len(subsample) < len(rows):
            full_slopes = differences.average_slopes(fit.draws[correction_indices], rows)
            slopes[:, k] += np.mean(full_slopes - slopes[correction_indices, k])
    index = pd.MultiIndex.from_tuples([key for key, _ in strata], names=by or ["slope"])
    slopes, is_estimable = check.split_values(slopes)
    return summarize_quantities(
        slopes,
        index if by[1:] else index.get_level_values(0),
        ci_prob,
        null_value=0,
        is_estimable=is_estimable,
    )


class _FiniteDifferences:
    """Difference quotients of the mean response in the column ``name``, at each fitted row.

    Each row has three adjacent intervals, and uses the one whose quotient is their median. A
    discontinuity, as in ``I(x > 5)``, affects only one of them, and so is not counted as a slope.
    """

    def __init__(self, fit: Result, variables: Variables, name: str) -> None:
        self._fit, self._name, self._table = fit, name, variables.table
        x = self._table[name]
        if x.min() == x.max():
            raise InputError(f"{name!r} does not vary, so it has no slope.")
        is_time = x.dtype.kind in "mM"
        self._x = x = x.dt.as_unit("us") if is_time else x.astype(float)
        self._unit = pd.Timedelta(days=1) if is_time else 1
        spread = (x.quantile(0.75) - x.quantile(0.25)) or x.max() - x.min()
        is_logarithmic = variables.is_logarithmic(name) and x.min() > 0
        step = _RELATIVE_STEP * (x.clip(upper=spread) if is_logarithmic else spread)
        self._low, self._high, slopes = self._select_intervals(step)
        errors = np.abs(slopes - self._select_intervals(_CHECK_STEP_MULTIPLIER * step)[2])
        terms = ", ".join(variables.get_factor_labels(name))
        if not slopes.any():
            raise InputError(
                f"The mean changes with {name!r} only in steps, through {terms}, so it has no "
                "slope. Use predict_draws on either side of a step."
            )
        if not errors.sum() < _CHECK_TOLERANCE * np.abs(slopes).sum():
            raise InputError(
                f"The mean has no finite slope at {name} = {self._table[name][errors.argmax()]}, "
                f"through {terms}. Use predict_draws at two values of {name!r}."
            )

    def _select_intervals(self, step: Any) -> tuple[pd.Series, pd.Series, Array]:
        """Return the ends of each row's interval, and its quotient under the first draw."""
        fit, x = self._fit, self._x
        start = (x - 1.5 * step).clip(lower=x.min()).clip(upper=x.max() - 3 * step)
        points = [(start + k * step).clip(upper=x.max()) for k in range(4)]
        means = [
            self._build_predictor([self._table.assign(**{self._name: point})]).compute_draws(
                fit.draws[:1]
            )[0]
            for point in points
        ]
        quotients = np.diff(means, axis=0) / np.asarray(step / self._unit)
        selected = np.argsort(quotients, axis=0)[1]
        low, high = (
            points[k].mask(selected == 1, points[k + 1]).mask(selected == 2, points[k + 2])
            for k in (0, 1)
        )
        return low, high, np.median(quotients, axis=0)

    def _build_predictor(self, tables: list[pd.DataFrame]) -> Predictor:
        return Predictor(self._fit.posterior, pd.concat(tables, ignore_index=True), self._fit.seed)

    def average_slopes(self, draws: Array, rows: pd.DataFrame) -> Array:
        """Average the quotients over ``rows``, a subset of the fitted rows, for each draw."""
        low, high = self._low[rows.index], self._high[rows.index]
        widths = (high - low) / self._unit
        predictor = self._build_predictor([rows.assign(**{self._name: x}) for x in (low, high)])
        weights = np.concatenate([-1 / widths, 1 / widths]) / len(rows)
        cells = np.zeros(len(weights), int)
        return sum_by_cell(iter_mean_responses(predictor, draws), cells, weights)[:, 0]
