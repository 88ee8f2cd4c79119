"""AR(1) errors, filtered so that an outlier does not propagate to the next row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments, take_rows
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import gather_columns

_ROBUST_LAG_COUNT = 2  # earlier rows that the robust filter reads, so that it can skip an outlier
# Time gaps, in median steps, are rounded so that nearly equal gaps share one correlation.
_GAP_DECIMALS, _MIN_GAP = 5, 1e-5


@dataclass(frozen=True, eq=False)
class Autocorrelation(Adjustment):
    """Standardized errors that are ``gap`` time steps apart have correlation ``rho**gap``.

    Each row is conditioned on the earlier rows of its series. With a ``rejection_threshold`` c,
    a row whose standardized innovation is z gets the weight ``expit((c**2 - z**2) / 2)``, as in
    the robust filter of Masreliez (1975), and the filter reads two earlier rows instead of one.
    """

    rho: Parameter
    gaps: Array  # the distinct time gaps, in increasing order
    rejection_threshold: float | None

    @property
    def parameters(self) -> Sequence[Parameter]:
        return [self.rho]

    @property
    def description(self) -> str:
        return "AR(1) errors"

    def build_columns(self, design: Design, fitted: bool, term_columns: Columns) -> Columns:
        if not fitted:
            return {}  # new rows are predicted without predecessors
        previous, gaps = find_predecessors(design)
        history: Columns = {}
        rows, exists = np.arange(design.n), np.ones(design.n)
        for lag in range(1 if self.rejection_threshold is None else _ROBUST_LAG_COUNT):
            exists = exists * (previous[rows] != rows)
            lag_columns = {"gap": np.searchsorted(self.gaps, gaps[rows]), "exists": exists}
            rows = previous[rows]
            history[str(lag)] = take_rows(term_columns, rows) | lag_columns
        return {"history": history}

    def compute_derived_values(self, values: Values) -> Values:
        return {"rho by gap": values["rho"] ** self.gaps} if len(self.gaps) > 1 else {}

    def adjust_moments(
        self, values: Values, columns: Columns, compute_moments: Callable[[Columns], Moments]
    ) -> Moments:
        moments = compute_moments(columns)
        if "history" not in columns:
            return moments
        # The mean and variance of the standardized error, filtered from the earliest row on.
        mean: Tensor = 0.0
        variance: Tensor = 1.0
        for lag_columns in reversed(columns["history"].values()):
            lag_moments = compute_moments(lag_columns)
            innovation = (lag_columns["y"] - lag_moments.mean) / lag_moments.scale - mean
            inlier_weight = lag_columns["exists"]
            if self.rejection_threshold is not None:
                squared_innovation = np.square(innovation)
                # expit(-2 * t) is (1 - tanh(t)) / 2.
                t = squared_innovation / (4 * variance) - self.rejection_threshold**2 / 4
                inlier_weight = (1 - np.tanh(t)) * (0.5 * inlier_weight)
                variance = variance + inlier_weight * squared_innovation
            rho = (
                gather_columns(values["rho by gap"], lag_columns["gap"])
                if len(self.gaps) > 1
                else values["rho"]
            )
            mean = rho * (mean + inlier_weight * innovation)
            variance = 1 - np.square(rho) * (1 - (1 - inlier_weight) * variance)
        return Moments(moments.mean + moments.scale * mean, moments.scale * np.sqrt(variance))


def find_predecessors(design: Design) -> tuple[Array, Array]:
    """Return the index of each row's predecessor in its series, and the time gap to it.

    Gaps are in units of the median time step. The first row of a series is its own predecessor,
    with a gap of 1.
    """
    assert design.time is not None
    series = np.zeros(design.n, dtype=int) if design.series_codes is None else design.series_codes
    order = np.lexsort((design.time, series))
    is_same_series = series[order[1:]] == series[order[:-1]]
    previous = np.arange(design.n)
    previous[order[1:][is_same_series]] = order[:-1][is_same_series]
    gaps, has_previous = design.time - design.time[previous], previous != np.arange(design.n)
    steps = np.sort(gaps[has_previous])
    median_step = float(steps[(len(steps) - 1) // 2]) if len(steps) else 1.0
    relative_gaps = np.where(has_previous, gaps / median_step, 1.0)
    return previous, np.round(relative_gaps, _GAP_DECIMALS).clip(_MIN_GAP)
