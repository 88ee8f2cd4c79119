"""Evaluate formulas on rows, storing the training state so that new rows are encoded alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.utils.cast import as_columns

from bayesrobust.data.columns import match_levels, to_categorical, to_days
from bayesrobust.data.expression import Categories, Expression, Interpreter, find_used_columns
from bayesrobust.data.formula import FormulaTerm, ParsedFormula, collect_factors
from bayesrobust.data.matrix import build_matrix
from bayesrobust.data.messages import describe_choices, describe_rows, raise_for_invalid_rows
from bayesrobust.data.predictors import LOG_SCALE, MEAN
from bayesrobust.data.text_columns import ColumnRole
from bayesrobust.errors import InputError

# With at least this many rows, a factor with one level per row is rejected as an identifier.
_MIN_IDENTIFIER_ROWS = 12


@dataclass(frozen=True)
class CompleteRows:
    """Complete cases: row `labels`, cleaned `columns`, and the `values` that formulas evaluate."""

    labels: pd.Index
    columns: dict[str, pd.Series]
    values: dict[str, pd.Series]

    def stack_columns(self, names: list[str]) -> np.ndarray:
        """Stack the untransformed variables `names` into an (n, k) array of finite values."""
        matrix = np.empty((len(self.labels), len(names)), order="F")
        for position, name in enumerate(names):
            matrix[:, position] = self.values[name].to_numpy()
            _require_finite(name, matrix[:, position], self.labels)
        return matrix

    def concat_rows(self, other: CompleteRows) -> CompleteRows:
        def concatenate_columns(
            first: dict[str, pd.Series], second: dict[str, pd.Series]
        ) -> dict[str, pd.Series]:
            return {
                name: pd.concat([first[name], second[name]], ignore_index=True) for name in second
            }

        labels = pd.RangeIndex(len(self.labels) + len(other.labels))
        return CompleteRows(
            labels,
            concatenate_columns(self.columns, other.columns),
            concatenate_columns(self.values, other.values),
        )


@dataclass(frozen=True)
class Encoder:
    """The parsed formulas, and the state learned from the training rows.

    `parameter_formulas` maps a curve parameter to its formula. `roles`, `origins`, `levels`,
    `by_levels`, `state` and `training_rows` are filled while the training rows are encoded, and are
    read-only afterwards.
    """

    mean: ParsedFormula
    scale: ParsedFormula | None
    parameter_formulas: Mapping[str, ParsedFormula]
    context: Mapping[str, Any]
    roles: dict[str, ColumnRole] = field(default_factory=dict)
    origins: dict[str, pd.Timestamp] = field(default_factory=dict)
    levels: dict[str, list[Any]] = field(default_factory=dict)
    by_levels: dict[str, list[Any]] = field(default_factory=dict)  # of by= in a smooth
    state: dict[str, Any] = field(default_factory=dict)
    units: dict[str, Any] = field(default_factory=dict)  # Astropy units, by column name
    # The training rows, stored only for factors that may not be row-wise.
    training_rows: dict[str, CompleteRows] = field(default_factory=dict)

    @property
    def predictor_formulas(self) -> dict[str, ParsedFormula]:
        """The formula of each linear predictor: the mean, curve parameters and the log scale."""
        scale = {} if self.scale is None else {LOG_SCALE: self.scale}
        return {MEAN: self.mean, **self.parameter_formulas, **scale}

    @property
    def has_scale_effects(self) -> bool:
        """Whether the ``sigma`` formula has group terms or smooths."""
        return self.scale is not None and bool(self.scale.groups or self.scale.smooths)

    @property
    def factors(self) -> list[Expression]:
        """The factors of the mean formula and of the parameter formulas."""
        return collect_factors(
            tuple(formula.factors) for formula in (self.mean, *self.parameter_formulas.values())
        )

    @property
    def group_factors(self) -> list[Expression]:
        return collect_factors(
            tuple(formula.group_factors) for formula in self.predictor_formulas.values()
        )

    def read_rows(
        self, columns: Mapping[str, pd.Series], row_mask: np.ndarray, index: pd.Index
    ) -> CompleteRows:
        """Select the rows in `row_mask`, converting integers to float and times to days."""
        is_complete = row_mask.all()
        labels = index if is_complete else index[row_mask]
        selected, values = {}, {}
        for name, column in columns.items():
            retained = column if is_complete else column[row_mask]
            column = selected[name] = retained.reset_index(drop=True)
            kind = column.dtype.kind
            if kind == "M":
                column = to_days(column, self.origins.setdefault(name, column.min()))
            elif kind == "m":
                column = to_days(column, None)
            elif kind == "i" or (kind == "b" and column.hasnans):
                column = column.astype(np.float64)
            elif kind == "b":
                column = column.astype(bool)
            values[name] = column
        return CompleteRows(labels, selected, values)

    def can_evaluate(self, factors: Iterable[Expression], rows: CompleteRows) -> bool:
        """Return whether `rows` has every column that `factors` used in training."""
        return all(name in rows.columns for name in find_used_columns(factors, self.roles))

    def encode_response(
        self, rows: CompleteRows, outcomes: Sequence[Any], *, is_training: bool
    ) -> np.ndarray | None:
        """Encode the response, as 0 for ``outcomes[0]`` and 1 for ``outcomes[1]`` if given.

        For new rows the response is optional: the result is None if a column is absent, and NaN
        where the value is undefined.
        """
        if self.mean.response is None or not self.can_evaluate([self.mean.response], rows):
            return None
        label = self.mean.response.label
        value = self._evaluate_factor(self.mean.response, rows, is_training)
        if outcomes:
            factor = to_categorical(value.data if isinstance(value, Categories) else value)
            codes = np.append(match_levels(factor, outcomes), np.nan)[factor.codes]
            remedy = f"Its outcomes are {describe_choices(outcomes)}."
            raise_for_invalid_rows(codes < 0, factor, rows.labels, label, remedy)
            return codes
        if not isinstance(value, np.ndarray):
            raise InputError(f"The response {label} must be one column of numbers.")
        if is_training:
            _require_finite(label, value, rows.labels)
        return np.where(np.isfinite(value), value, np.nan)

    def encode_numeric_factor(
        self, factor: Expression, rows: CompleteRows, function_name: str, *, is_training: bool
    ) -> np.ndarray:
        """Evaluate `factor`, the argument of ``offset`` or ``s``, as a finite (n,) array."""
        value = self._evaluate_factor(factor, rows, is_training)
        if not isinstance(value, np.ndarray) or value.dtype == bool:
            raise InputError(f"{function_name}({factor.label}) needs one column of numbers.")
        _require_finite(factor.label, value, rows.labels)
        return value

    def encode_by_factor(
        self, factor: Expression, rows: CompleteRows, *, is_training: bool
    ) -> pd.Categorical:
        """Evaluate `factor`, the ``by`` of a smooth: a factor, or numbers with two values."""
        label, value = factor.label, self._evaluate_factor(factor, rows, is_training)
        is_factor = isinstance(value, Categories) or label in self.levels
        if is_factor:
            value = self._encode_levels(label, value, rows.labels, is_training).data
        elif is_training and (isinstance(value, dict) or len(np.unique(value)) != 2):
            raise InputError(
                f"by={label} must be a factor, or have two values. For a smooth at each of its "
                f"values, write by=C({label})."
            )
        if is_training:
            self.by_levels[label] = self.levels[label] if is_factor else np.unique(value).tolist()
        if is_factor:
            return value
        low, high = levels = self.by_levels[label]
        remedy = f"As the by= of a smooth, it must be {low:g} or {high:g}."
        raise_for_invalid_rows(~np.isin(value, levels), value, rows.labels, label, remedy)
        return pd.Categorical.from_codes(1 * (value == high), levels)

    def encode_terms(
        self, terms: tuple[FormulaTerm, ...], rows: CompleteRows, *, is_training: bool
    ) -> tuple[np.ndarray, tuple[str, ...], list[Expression]]:
        """Return the model matrix of `terms`, its column names, and the numeric factors."""
        factors, numeric_factors = {}, []
        for factor in collect_factors(terms):
            value = self._evaluate_factor(factor, rows, is_training)
            if isinstance(value, Categories) or factor.label in self.levels:
                value = self._encode_levels(factor.label, value, rows.labels, is_training)
            else:
                for column in _to_arrays(value):
                    _require_finite(factor.label, column, rows.labels)
                if isinstance(value, dict) or value.dtype != bool:
                    numeric_factors.append(factor)
            factors[factor.label] = value
        matrix, names = build_matrix(terms, factors, len(rows.labels))
        if any(len(term) > 1 for term in terms):
            for name, column in zip(names, matrix.T, strict=True):
                _require_finite(name, column, rows.labels)
        return matrix, names, numeric_factors

    def _evaluate_factor(self, factor: Expression, rows: CompleteRows, is_training: bool) -> Any:
        value, is_rowwise = self._run_interpreter(factor, rows)
        if is_training and not is_rowwise:
            self.training_rows[factor.label] = rows
        elif factor.label in self.training_rows:
            self._require_rowwise(factor, rows, value)
        return value

    def _run_interpreter(self, factor: Expression, rows: CompleteRows) -> tuple[Any, bool]:
        """Return the value of `factor`, and whether it is known to be row-wise."""
        interpreter = Interpreter(rows.values, rows.columns, self.context, self.state)
        try:
            with np.errstate(all="ignore"):
                value = _normalize_value(interpreter.evaluate_node(factor.tree), len(rows.labels))
        except Exception as error:  # user-supplied functions may raise any exception
            reason = str(error)
            if "extend beyond upper and/or lower bounds" in reason:
                reason = (
                    "some values lie outside the range of the spline. Stay within it, or fit "
                    "with wider lower_bound= and upper_bound=, or with extrapolation='extend'."
                )
            raise InputError(f"Cannot evaluate {factor.label}: {reason}") from error
        return value, interpreter.is_rowwise

    def _require_rowwise(self, factor: Expression, rows: CompleteRows, value: Any) -> None:
        """Raise if the values of `factor` change when `rows` are appended to the training rows."""
        training_rows = self.training_rows[factor.label]
        training_values = _to_arrays(self._run_interpreter(factor, training_rows)[0])
        combined_rows = training_rows.concat_rows(rows)
        combined_values = _to_arrays(self._run_interpreter(factor, combined_rows)[0])
        new_values = _to_arrays(value)
        is_unchanged = len(training_values) == len(new_values) == len(combined_values) and all(
            _is_close(np.concatenate(parts), combined)
            for *parts, combined in zip(training_values, new_values, combined_values, strict=True)
        )
        if not is_unchanged:
            raise InputError(
                f"{factor.label} depends on the other rows of the table, so it cannot be evaluated "
                "on new rows. Compute it as a column before fitting, or use center(), scale() or "
                "a summary such as x.mean(), whose values are stored at fit time."
            )

    def _encode_levels(
        self, label: str, value: Any, labels: pd.Index, is_training: bool
    ) -> Categories:
        """Recode `value` to the training levels, which are recorded if `is_training`."""
        categories = value if isinstance(value, Categories) else Categories(value)
        factor = to_categorical(categories.data)
        raise_for_invalid_rows(factor.codes < 0, factor, labels, label, "Give those rows a level.")
        if is_training:
            if len(factor.categories) == len(labels) >= _MIN_IDENTIFIER_ROWS:
                raise InputError(
                    f"{label} has a different level in each of the {len(labels):,} rows, such as "
                    f"{factor.categories.tolist()[0]!r}. Leave an identifier out of the formula, "
                    "and convert text that represents numbers or dates."
                )
            explicit_levels = categories.levels
            self.levels[label] = (
                factor.categories.tolist() if explicit_levels is None else list(explicit_levels)
            )
        levels = self.levels[label]
        codes = match_levels(factor, levels)[factor.codes]
        if (codes < 0).any():
            remedy = f"That is not one of its levels, which are {describe_choices(levels)}."
            raise_for_invalid_rows(codes < 0, factor, labels, label, remedy)
        return replace(categories, data=pd.Categorical.from_codes(codes, levels))


def _normalize_value(value: Any, n: int) -> Any:
    """Convert a factor's value to an array, a dict of arrays or `Categories`, of length `n`."""
    if not isinstance(value, Categories):
        if np.ndim(value) == 2 or isinstance(value, dict):
            value = as_columns(value)
            for key in value:
                value[key] = np.asarray(value[key], dtype=np.float64)
        elif getattr(value, "dtype", np.dtype(float)).kind in "OUST":
            value = Categories(value)
        else:
            value = np.asarray(value)
            if value.dtype != bool:
                value = value.astype(float, casting="same_kind", copy=False)
    parts: Iterable[Any] = [value.data] if isinstance(value, Categories) else _to_arrays(value)
    if any(np.shape(part) != (n,) for part in parts):
        raise InputError(f"it must give one value for each of the {n:,} rows.")
    return value


def _to_arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, Categories):
        return [np.asarray(value.data, dtype=object)]
    return list(value.values()) if isinstance(value, dict) else [value]


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    tolerance = 1e-12 * np.max(np.abs(first), where=np.isfinite(first), initial=0)
    return np.allclose(first, second, rtol=1e-10, atol=tolerance, equal_nan=True)


def _require_finite(label: str, values: np.ndarray, labels: pd.Index) -> None:
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise InputError(
            f"{label} is {values[~is_finite][0]} in {describe_rows(labels[~is_finite])}. "
            "Correct or drop those rows, or use a transform that is defined there."
        )
