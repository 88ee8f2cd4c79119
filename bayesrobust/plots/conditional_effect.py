"""Conditional effects: the fit along one predictor, with the others at reference values."""

from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array
from bayesrobust.plots.style import format_label
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.result import Result

_GRID_POINTS = 200
_MAX_AUTOMATIC_LEVELS = 7  # levels of a factor that is selected as `by` automatically
_MAX_LEVELS = 21  # distinct values of a `by` column that the user names
_NEAR_ZERO_DIVISOR = 30  # with x = 0 in the data, a log grid starts this far below the next x
# A column name that no formula can use, for the row number of a model without predictors.
ROW_INDEX_COLUMN = "__row__"


class ConditionalEffect:
    """The fit as a function of the column ``name``; by default, of its first numeric predictor.

    Attributes
    ----------
    values : Series
        The column ``name``, on the fitted rows.
    by : str or None
        A column whose levels each get a line. By default, one that interacts with ``name``.
    fixed_predictors : list of str
        The predictors that are held at their median or their most frequent level.
    """

    def __init__(self, fit: Result, name: str | None = None, by: Any = None) -> None:
        self._fit, self.variables = fit, (variables := Variables(fit.design))
        if name is not None:
            variables.require_predictor("x", name)
        self.name = name or [*variables.names, *variables.groups, ROW_INDEX_COLUMN][0]
        variables.table[ROW_INDEX_COLUMN] = np.flatnonzero(fit.design.row_mask)
        self.values = variables.table[self.name]
        # An indicator has no values between 0 and 1, unless it is measured with error.
        is_indicator = self.values.isin([0, 1]).all() and self.name not in fit.design.xerr
        self.is_factor = self.name != ROW_INDEX_COLUMN and bool(
            is_indicator or not variables.is_numeric(self.name)
        )
        self.is_logarithmic = not self.is_factor and variables.is_logarithmic(self.name)
        self.by = self._resolve_by(by)
        self.fixed_predictors = [
            other for other in variables.names if other not in (self.name, self.by)
        ]
        self.has_group_effects = bool({self.name, self.by} & set(variables.groups))

    @property
    def label(self) -> str:
        """The label of the x axis."""
        name = {ROW_INDEX_COLUMN: "Row", "__group__": "Group"}.get(self.name, self.name)
        return format_label(f"{name} (days)" if self.values.dtype.kind == "m" else name)

    def _resolve_by(self, by: Any) -> str | None:
        variables, table = self.variables, self.variables.table
        if by is None:
            interacting = variables.find_interacting_columns(self.name)
            max_levels = {
                k: 2 if variables.is_numeric(k) else _MAX_AUTOMATIC_LEVELS for k in interacting
            }
            return next(
                (name for name in interacting if table[name].nunique() <= max_levels[name]), None
            )
        if by is False:
            return None
        variables.require_predictor("by", by)
        if by == self.name or table[by].nunique() > _MAX_LEVELS:
            raise InputError(
                f"by must name a column other than x={self.name!r} with at most {_MAX_LEVELS} "
                f"distinct values; got {by!r}, which has {table[by].nunique():,}."
            )
        return str(by)

    def build_grid(self) -> pd.Series:
        """Return the levels of a factor, or a grid over the range of a numeric predictor."""
        if self.is_factor:
            return self.variables.get_levels(self.name)
        return self.build_range_grid(self.values, _GRID_POINTS)

    def build_range_grid(self, values: pd.Series, point_count: int) -> pd.Series:
        """Return ``point_count`` sorted values from the minimum of ``values`` to the maximum."""
        if any(label.startswith("C(") for label in self.variables.get_factor_labels(self.name)):
            # A value between those observed might fall in a level that the fit has not seen.
            return values.quantile(np.linspace(0, 1, point_count), interpolation="nearest")
        low, high = values.min(), values.max()
        if values.dtype.kind in "mM":
            fractions = pd.Series(np.linspace(0, 1, point_count))
            return pd.Series(low + (high - low) * fractions).clip(low, high)
        linear_grid = np.linspace(low, high, point_count)
        if low < 0 or high == 0 or (self._fit.design.terms and not self.is_logarithmic):
            return pd.Series(linear_grid)
        # Space half of the points geometrically, so that curves are smooth on a log axis too.
        min_positive = values[values > 0].min() / (1 if low else _NEAR_ZERO_DIVISOR)
        geometric_grid = np.geomspace(min_positive, high, point_count // 2).clip(low, high)
        linear_grid = np.linspace(low, high, point_count - len(geometric_grid))
        return pd.Series(np.sort(np.append(linear_grid, geometric_grid)))

    def build_prediction_table(self, values: pd.Series, **overrides: Any) -> pd.DataFrame:
        """Build rows with ``name`` at ``values``, and the other columns at reference values."""
        varying = {self.name: values.reset_index(drop=True)}
        return pd.DataFrame(self.variables.compute_reference_values() | overrides | varying)

    def predict_band(self, rows: pd.DataFrame, kind: str, ci_prob: float) -> pd.DataFrame:
        """Predict the mean, lower and upper columns at ``rows``, per trial for a binomial.

        ``kind="mean"`` excludes group effects unless ``name`` or ``by`` is a grouping factor.
        """
        groups = self.has_group_effects or kind != "mean"
        band = self._fit.predict(rows, kind, ci_prob, groups=groups).iloc[:, :3]
        trials = self._fit.design.options.get("trials")
        return band.div(rows[trials], axis=0) if trials and kind != "mean" else band

    def compute_mean(self, rows: pd.DataFrame | None, coefficients: Array | None = None) -> Array:
        """Evaluate the mean function at the posterior mean, without group effects.

        ``rows=None`` uses the fitted rows. ``coefficients`` replaces the posterior mean ones.
        """
        fit, point = self._fit, self._fit.draws.mean(axis=0, keepdims=True)
        if coefficients is not None:
            point[0, : len(coefficients)] = coefficients
        return Predictor(fit.posterior, rows, fit.seed, groups=False).compute_draws(point)[0]

    def compute_adjusted_response(self) -> Array:
        """Compute partial residuals: y with the fixed predictors moved to reference values."""
        y = self._fit.design.y_per_trial
        if not self.fixed_predictors:
            return y
        by = {} if self.by is None else {self.by: self.variables.table[self.by]}
        reference_mean = self.compute_mean(self.build_prediction_table(self.values, **by))
        fitted_mean = self.compute_mean(None)
        family = self._fit.spec.likelihood.inlier_family
        if family.is_additive or family.has_probability_mean or self._fit.design.is_ordinal:
            return y - fitted_mean + reference_mean
        return y * reference_mean / fitted_mean
