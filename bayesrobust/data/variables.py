"""The table columns that a model's mean depends on, and their reference values."""

import re
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.columns import to_categorical
from bayesrobust.data.design import Design
from bayesrobust.data.expression import find_used_columns
from bayesrobust.data.messages import describe_choices
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import has_two_values

_MAX_UNTESTED_VALUES = 3  # this many distinct positive values, or fewer, are never log-spaced
# The low, middle and high quantiles in `is_log_spaced`. The top of the range is excluded, since
# a cluster of high-leverage outliers would lie there.
_SPACING_QUANTILES = (0.1, 0.4, 0.7)
_MIN_SPACING_RATIO = 3  # (high - low) / (middle - low) above which values are log-spaced
_MIN_LOG_AXIS_RATIO = 15  # max(x) / min(positive x) above which a curve's x gets a log axis


def is_log_spaced(x: np.ndarray) -> bool:
    """Return whether `x` is non-negative and roughly geometric, like a dilution series."""
    if x.min() < 0 or len(positive := np.unique(x[x > 0])) <= _MAX_UNTESTED_VALUES:
        return False
    low, middle, high = np.quantile(positive, _SPACING_QUANTILES)
    return bool(middle - low < (high - low) / _MIN_SPACING_RATIO)


def iter_factor_codes(design: Design) -> Iterator[np.ndarray]:
    """Yield the (n,) level codes of each categorical or binary predictor."""
    numeric_names = set(compress(design.predictor_names, ~has_two_values(design.predictors)))
    for name in find_used_columns(design.encoder.factors, set(design.table) - numeric_names):
        yield pd.factorize(design.table[name][design.row_mask])[0]


class Variables:
    """The predictor columns of a design.

    Attributes
    ----------
    table : DataFrame
        The training rows.
    names : list of str
        The predictor columns: numeric first, then categorical, then those used in offsets.
    groups : list of str
        The columns of the grouping factors.
    """

    def __init__(self, design: Design) -> None:
        self.design, self.table = design, design.table[design.row_mask].reset_index(drop=True)
        encoder = design.encoder
        self._factors = encoder.factors
        offsets = find_used_columns(encoder.mean.offsets, self.table)
        names = find_used_columns(self._factors, self.table)
        self.names = sorted(names, key=lambda name: (name in offsets, not self.is_numeric(name)))
        self.groups = list(dict.fromkeys(name for group in design.groups for name in group.columns))

    def require_predictor(self, argument: str, name: Any, allow_groups: bool = True) -> None:
        choices = list(dict.fromkeys([*self.names, *(self.groups if allow_groups else [])]))
        if name not in choices:
            choices_text = describe_choices(choices) or "this model has none"
            raise InputError(
                f"{argument} must name a predictor's column ({choices_text}); got {name!r}."
            )

    def get_factor_labels(self, name: str) -> list[str]:
        """Return the labels of the formula factors that use the column `name`."""
        return [factor.label for factor in self._factors if find_used_columns([factor], [name])]

    def is_numeric(self, name: str) -> bool:
        """Return whether `name` is numeric or temporal and not in ``C()``, as in ``I(x > 3)``."""
        uses = {use for factor in self._factors for use in factor.iter_names()}
        is_value = (name, False) in uses and (name, True) not in uses
        return self.table[name].dtype.kind in "fiMm" and is_value

    def is_logarithmic(self, name: str) -> bool:
        """Return whether `name` enters only as a logarithm or, for a curve, is log-spaced."""
        labels = {label.removeprefix("np.") for label in self.get_factor_labels(name)}
        if not self.design.is_curve:
            pattern = rf"log(2|10)?\({re.escape(name)}(, [^,]+)?\)"
            return bool(labels) and all(re.fullmatch(pattern, label) for label in labels)
        is_number = name in self.design.curve_variables and self.table[name].dtype.kind in "fi"
        x = self.table[name].to_numpy()
        return is_number and is_log_spaced(x) and x.max() > _MIN_LOG_AXIS_RATIO * x[x > 0].min()

    def find_interacting_columns(self, name: str) -> list[str]:
        """Return the columns that share a term with `name` or appear in a parameter formula."""
        encoder = self.design.encoder
        terms = [*encoder.mean.terms, *(smooth.factors for smooth in encoder.mean.smooths)]
        terms = [term for term in terms if find_used_columns(term, [name])]
        terms += [term for formula in encoder.parameter_formulas.values() for term in formula.terms]
        factors = (factor for term in terms for factor in term)
        return [column for column in find_used_columns(factors, self.table) if column != name]

    def get_levels(self, name: str) -> pd.Series:
        """Return one value of the column `name` per level, in level order."""
        first_rows = np.unique(to_categorical(self.table[name]).codes, return_index=True)[1]
        return self.table[name].iloc[first_rows].reset_index(drop=True)

    def compute_reference_value(self, name: str) -> Any:
        """Compute the lower median of a numeric column, or the mode of a categorical one."""
        column = self.table[name]
        if column.dtype.kind == "f" or self.is_numeric(name):
            return column.quantile(0.5, interpolation="lower")
        return column.mode().iloc[0]

    def compute_reference_values(self) -> dict[str, Any]:
        """Compute the reference value of each predictor, ``sigma`` and ``trials`` column."""
        design, scale = self.design, self.design.encoder.scale
        names = [*self.names, *find_used_columns(scale.factors if scale else [], self.table)]
        names += filter(None, [design.options.get("trials")])
        return {name: self.compute_reference_value(name) for name in names}
