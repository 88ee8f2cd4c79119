"""The base class and helpers shared by the studies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array
from bayesrobust.plots.style import cycle_line_styles, format_label, select_term


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of a study. ``table`` has one row for each method and setting."""

    table: pd.DataFrame

    def __repr__(self) -> str:
        return f"{type(self).__name__}\n{self.table}"

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=30, float_format="{:.4g}".format)

    def _select_term_rows(self, term: str | None) -> tuple[str, pd.DataFrame]:
        """Return the resolved `term`, by default the first slope, and its rows of `table`."""
        term = select_term(self.table["term"].unique().tolist(), term)
        return term, self.table[self.table["term"] == term]


def read_grid(values: Any, name: str) -> Array:
    """Validate the argument `name`, and return its distinct `values` in increasing order."""
    input_error = InputError(f"{name} must be a list of finite numbers; got {values!r}.")
    try:
        grid = np.unique(np.asarray(values, dtype=float))
    except (TypeError, ValueError) as error:
        raise input_error from error
    if len(grid) == 0 or not np.isfinite(grid).all():
        raise input_error
    return grid


def iter_method_styles(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Yield each method's rows and the Matplotlib keywords for its line."""
    for (label, group), style in zip(
        rows.groupby("method", sort=False), cycle_line_styles(), strict=False
    ):
        yield group, style | {"label": format_label(label), "markersize": 4, "linewidth": 1.5}
