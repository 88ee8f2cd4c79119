"""`Design`: the response, model matrix and per-row options that a model is fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.columns import get_column, to_dataframe
from bayesrobust.data.encoder import Encoder
from bayesrobust.data.encoding import build_curve_table, encode_design_fields, get_series_codes
from bayesrobust.data.expression import find_used_columns
from bayesrobust.data.family_options import apply_family_options, format_categories
from bayesrobust.data.groups import Grouping
from bayesrobust.data.options import add_constant_trials
from bayesrobust.data.reading import find_complete_rows, match_outcome_spelling, read_new_columns

_PER_ROW_FIELDS = ("y", "X", "predictors", "offset", "scale_X", "zero_X", "time")
_PER_ROW_OPTIONS = ("yerr", "yerr_asymmetry", "weights", "trials", "censored", "trusted", "cluster")


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """The complete cases of a table, as arrays in the original units, with row labels.

    Attributes
    ----------
    formula, response : str
        The formula as passed, and its left-hand side.
    terms : tuple of str
        The names of the columns of `X`; empty for a curve.
    y : ndarray of shape (n,)
        For new rows, NaN where the response is missing. The optional arrays may also hold NaN.
    X : ndarray of shape (n, p)
        The model matrix. For a curve, the x columns and then those that `parameter_terms` names.
    parameter_terms : tuple of (str, str)
        For a curve, the (parameter, term) of each column of `X` that follows the x columns.
    predictors : ndarray of shape (n, k)
        The untransformed numeric variables used in `X`, named by `predictor_names`.
    offset, weights, trials : ndarray of shape (n,), or None
    yerr, yerr_asymmetry : ndarray of shape (n,), or None
        The lower error bar is ``yerr * (1 - yerr_asymmetry)``, and the upper error bar is
        ``yerr * (1 + yerr_asymmetry)``.
    xerr, xy_corr : dict of ndarray
        The error bars of each term, and the correlation of its error with the error in y.
    censored : int8 ndarray of shape (n,), or None
        -1 where y is an upper limit, 1 where it is a lower limit, otherwise 0.
    trusted : bool ndarray of shape (n,), or None
    cluster : int ndarray of shape (n,), or None
    groups : tuple of Grouping
    smooths : dict of ndarray
        The covariate of each smooth, by name; NaN in rows outside its ``by`` level.
    scale_X : ndarray of shape (n, q), or None
        The matrix of the `sigma` formula, intercept first, named by `scale_terms`.
    zero_X : ndarray of shape (n, r), or None
        The matrix of the `zero` formula, named by `zero_terms`.
    time : ndarray of shape (n,), or None
    table : DataFrame
        The cleaned columns that were used, including dropped rows.
    options : dict
        JSON-serializable keywords that rebuild this design from `formula` and `table`.
    row_mask : bool ndarray of shape (len(table),)
        True for the n retained rows of `table`.
    notes : tuple of str
        Messages on how the input was parsed.
    encoder : Encoder
        The parsed formulas and the state needed to encode new rows.
    """

    formula: str
    response: str
    terms: tuple[str, ...]
    y: np.ndarray
    X: np.ndarray
    predictors: np.ndarray
    predictor_names: tuple[str, ...]
    parameter_terms: tuple[tuple[str, str], ...]
    offset: np.ndarray | None
    weights: np.ndarray | None
    trials: np.ndarray | None
    yerr: np.ndarray | None
    yerr_asymmetry: np.ndarray | None
    xerr: dict[str, np.ndarray]
    xy_corr: dict[str, np.ndarray]
    censored: np.ndarray | None
    trusted: np.ndarray | None
    cluster: np.ndarray | None
    groups: tuple[Grouping, ...]
    smooths: dict[str, np.ndarray]
    scale_X: np.ndarray | None
    scale_terms: tuple[str, ...]
    time: np.ndarray | None
    table: pd.DataFrame
    options: dict[str, Any]
    row_mask: np.ndarray
    notes: tuple[str, ...]
    encoder: Encoder
    zero_X: np.ndarray | None = None
    zero_terms: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Design {self.formula!r}: {self.n:,} rows, {self.X.shape[1]:,} columns>"

    @property
    def index(self) -> pd.Index:
        """The labels of all input rows, including dropped rows."""
        return self.table.index

    @property
    def labels(self) -> pd.Index:
        """The labels of the retained rows."""
        return self.index if self.n == len(self.row_mask) else self.index[self.row_mask]

    @property
    def context(self) -> Mapping[str, Any]:
        """The user-supplied functions and constants that the formulas use."""
        return self.encoder.context

    @property
    def n(self) -> int:
        """The number of retained rows."""
        return len(self.X)

    @property
    def is_uncensored(self) -> np.ndarray:
        """The mask of uncensored rows, shape (n,)."""
        return np.ones(self.n, dtype=bool) if self.censored is None else self.censored == 0

    def censor_residuals(self, residuals: np.ndarray) -> np.ndarray:
        """Set the residual to zero in each censored row whose limit the fitted value satisfies."""
        if self.censored is None:
            return residuals
        return np.where(self.censored * residuals < 0, 0.0, residuals)

    def to_row_series(self, values: Any, name: str) -> pd.Series:
        """Convert `values`, shape (n,), to a Series on `index`, with NaN in dropped rows."""
        series = pd.Series(np.asarray(values), name=name)
        if len(series) != len(self.row_mask):
            positions = np.flatnonzero(self.row_mask)
            series = series.set_axis(positions).reindex(range(len(self.row_mask)))
        return series.set_axis(self.index)

    def encode_new_rows(self, new: Any) -> Design:
        """Encode `new` with the levels, scaling, knots and origins of the training rows.

        `new` is a table or, for a curve, an array like x. Only the predictors are required, and
        only a missing predictor drops a row.
        """
        frame = self._prepare_new_frame(new)
        encoder, notes = self.encoder, list[str]()
        columns = read_new_columns(frame, self.table, encoder, notes)
        factors = [*encoder.factors, *(encoder.scale.factors if encoder.scale else [])]
        required_columns = {name: columns[name] for name in find_used_columns(factors, columns)}
        row_mask = find_complete_rows(required_columns, frame.index, notes)
        fields = encode_design_fields(
            encoder, self.options, columns, row_mask, frame.index, vars(self)
        )
        fields = apply_family_options(fields, self.options, vars(self))
        return replace(self, **fields, notes=tuple(notes))

    def _prepare_new_frame(self, new: Any) -> pd.DataFrame:
        """Convert `new` to a table, with the training rows' constant trials and label spelling."""
        is_table = isinstance(new, pd.DataFrame | Mapping) or hasattr(new, "to_pandas")
        frame = to_dataframe(
            build_curve_table(new, self.curve_variables) if self.is_curve and not is_table else new,
            "new",
        )
        if self.trials is not None:
            frame = add_constant_trials(frame, self.options["trials"], self.trials)
        if self.outcomes and not self.is_ordinal and self.response in frame:
            frame, labels = frame.copy(deep=False), get_column(frame, self.response, "The fit")
            frame[self.response] = match_outcome_spelling(labels, self.outcomes)
        return frame

    @property
    def has_independent_exact_rows(self) -> bool:
        """Whether there is no xerr, random effect, censoring or autocorrelation."""
        return (
            not (self.xerr or self.has_random_effects)
            and self.censored is None
            and self.time is None
        )

    @property
    def has_random_effects(self) -> bool:
        """Whether the mean has group terms or smooths. Those of ``sigma`` do not count."""
        formulas = self.encoder.mean, *self.encoder.parameter_formulas.values()
        return "group" in self.options or any(f.groups or f.smooths for f in formulas)

    @property
    def series_codes(self) -> np.ndarray | None:
        """The time series that each row belongs to, or None if there are no groups."""
        return get_series_codes(self.groups)

    @property
    def is_curve(self) -> bool:
        """Whether `X` holds a curve's x. A formula such as "y ~ 0 + (1|g)" also has no `terms`."""
        return not self.terms and self.X.shape[1] > 0

    @property
    def curve_variables(self) -> list[str]:
        """The names of a curve's x columns."""
        return [term[0].label for term in self.encoder.mean.terms]

    @property
    def outcomes(self) -> list[Any]:
        """The values of a binary or ordinal response in order, or [] if it is not recoded."""
        return self.options.get("outcomes", [])

    @property
    def is_ordinal(self) -> bool:
        """Whether `y` holds the scores of ordered `outcomes`, and `X` has no intercept."""
        return self.options.get("ordinal", False)

    @property
    def success_label(self) -> str:
        """The label of the response value encoded as 1."""
        if self.outcomes:
            return format_categories(self.outcomes)[1]
        is_boolean = self.response not in self.table or self.table[self.response].dtype.kind == "b"
        return "True" if is_boolean else "1"

    @property
    def unit_weight_scale(self) -> float:
        """The noise scale at weight 1 relative to that at the median weight."""
        return 1.0 if self.weights is None else float(np.sqrt(np.median(self.weights)))

    @property
    def relative_sds(self) -> np.ndarray:
        """Each row's relative noise scale, ``sqrt(median(weights) / weights)``."""
        return (
            np.ones(self.n) if self.weights is None else self.unit_weight_scale / self.weights**0.5
        )

    @property
    def y_per_trial(self) -> np.ndarray:
        return self.y if self.trials is None else self.y / self.trials

    @property
    def y_minus_offset(self) -> np.ndarray:
        return self.y if self.offset is None else self.y - self.offset

    def select_rows(self, rows: Any) -> Design:
        """Return the design restricted to `rows`, which indexes the retained rows.

        If the indices are strictly increasing, `table` is unchanged and the other rows count as
        dropped. Otherwise the new `table` contains only the selected rows.
        """
        rows = np.arange(self.n)[rows]
        positions = np.flatnonzero(self.row_mask)[rows]
        if np.all(np.diff(positions) > 0):
            table, row_mask = self.table, np.zeros_like(self.row_mask)
            row_mask[positions] = True
        else:
            table, row_mask = self.table.iloc[positions], np.ones(len(rows), dtype=bool)
        arrays = {name: getattr(self, name) for name in _PER_ROW_FIELDS + _PER_ROW_OPTIONS}
        selected: dict[str, Any] = {
            name: array[rows] for name, array in arrays.items() if array is not None
        }
        for name in ("xerr", "xy_corr", "smooths"):
            selected[name] = {term: array[rows] for term, array in getattr(self, name).items()}
        selected["groups"] = tuple(group.select_rows(rows) for group in self.groups)
        return replace(self, **selected, table=table, row_mask=row_mask)
