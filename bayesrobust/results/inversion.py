"""Inverse prediction (calibration): estimating x from a newly measured response.

Each posterior draw, plus simulated noise, gives a curve in x. The x at which it equals the
measured response is one draw of the estimate. For a Gaussian line this gives Fieller's interval.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError, require_count, require_probability
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.scale import median
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.quantities import UNSTABLE_MEAN_NOTE, has_unstable_mean

_INTERIOR_POINT_COUNT = 150  # grid points within the range of the data
_EXTERIOR_OFFSETS = np.geomspace(0.01, 1000, 50)  # grid points outside it, in units of that range
_NEAR_ZERO_DIVISORS = 1 + 10 * _EXTERIOR_OFFSETS  # divide the least positive point to approach 0
_GRID_DRAW_COUNT = 200  # draws used to find where the curve is defined and monotone
_MAX_REVERSAL_FRACTION = 0.02  # of the curve's range; a larger reversal makes it non-monotone
_MAX_SIMULATED_REPLICATES = 6  # the mean of more replicates is rescaled from this many
_DETECTION_ERROR_RATE = 0.05  # false-positive and false-negative rate of the detection limit


def predict_inverse(
    posterior: Posterior,
    draws: Array,
    noise_draws: Array,
    seed: int,
    y: Any,
    x: str | None,
    at: Mapping[str, Any] | None,
    replicates: int,
    ci_prob: float,
) -> pd.DataFrame:
    """Build the table of `Fit.invert`. ``draws`` give the mean and ``noise_draws`` the noise."""
    require_count("replicates", replicates)
    require_probability("ci_prob", ci_prob)
    responses = _parse_responses(y)
    curves = _CalibrationCurves(posterior, draws, noise_draws, seed, x, at or {}, replicates)
    rows = [curves.invert_response(response, ci_prob) for response in responses]
    table = pd.DataFrame(rows, responses.index, ["mean", "sd", "lower", "upper", "note", "median"])
    critical_value, detection_limit = curves.compute_detection_limits()
    table.insert(4, "critical_value", critical_value)
    table.insert(5, "detection_limit", detection_limit)
    return table


def _parse_responses(y: Any) -> pd.Series:
    try:
        values = np.atleast_1d(np.asarray(y, dtype=float))
    except TypeError, ValueError:
        values = np.empty(0)
    if values.ndim != 1 or not len(values):
        raise InputError(f"invert needs a response, or a list of them, as numbers; got {y!r}.")
    return pd.Series(values, y.index if isinstance(y, pd.Series) else pd.Index(values, name="y"))


class _CalibrationCurves:
    """Simulated responses along a grid of x on which the mean is monotone.

    ``simulated`` has shape (draws, grid), and ``mean`` is the posterior median of the mean
    response. Both are multiplied by ``sign``, so that they increase along ``grid``.
    """

    def __init__(
        self,
        posterior: Posterior,
        draws: Array,
        noise_draws: Array,
        seed: int,
        x: str | None,
        at: Mapping[str, Any],
        replicates: int,
    ) -> None:
        self._posterior, variables = posterior, Variables(posterior.design)
        self._name = name = _resolve_predictor(variables, x)
        for other_name in at:
            variables.require_predictor("at", other_name)
        self._fixed_values = variables.compute_reference_values() | dict(at)
        values = variables.table[name].to_numpy(float)
        self._range = values.min(), values.max()
        self._has_noise = posterior.spec.likelihood.is_additive
        self._includes_groups = self._has_noise or bool(set(at) & set(variables.groups))
        grid, mean = self._build_grid(variables, values, thin_evenly(draws, _GRID_DRAW_COUNT), seed)
        self.sign = float(np.sign(np.diff(np.interp(self._range, grid, mean))[0])) or 1.0
        monotone = _find_increasing_slice(grid, self.sign * mean, self._range, name)
        self.grid = grid[monotone]
        means = self._build_predictor(self.grid, seed).compute_draws(draws)
        self.mean = self.sign * median(means.T)
        self.simulated = self.sign * (means + self._simulate_noise(noise_draws, seed, replicates))

    def _build_predictor(self, grid: Array, seed: int, kind: str = "mean") -> Predictor:
        table = pd.DataFrame(self._fixed_values | {self._name: grid})
        return Predictor(self._posterior, table, seed, kind, self._includes_groups)

    def _build_grid(
        self, variables: Variables, values: Array, draws: Array, seed: int
    ) -> tuple[Array, Array]:
        """Return the widest grid on which the formula is defined, and the median curve on it."""
        low, high = self._range
        interior = np.linspace(low, high, _INTERIOR_POINT_COUNT)
        offsets = (high - low) * _EXTERIOR_OFFSETS
        if variables.is_logarithmic(self._name):
            interior = np.append(
                interior, np.geomspace(values[values > 0].min(), high, _INTERIOR_POINT_COUNT)
            )
        above = high + offsets
        near_zero = interior[interior > 0].min(initial=np.inf) / _NEAR_ZERO_DIVISORS
        extensions = [[0.0, *near_zero, *above], [*near_zero, *above]] if low >= 0 else []
        if not (variables.design.is_curve and extensions):
            extensions.insert(0, [0.0, *(low - offsets), *above])
        for extension in extensions:
            with suppress(InputError):
                grid = np.unique(np.append(interior, extension))
                return grid, np.median(
                    self._build_predictor(grid, seed).compute_draws(draws), axis=0
                )
        grid = np.unique(interior)
        return grid, np.median(self._build_predictor(grid, seed).compute_draws(draws), axis=0)

    def _simulate_noise(self, noise_draws: Array, seed: int, replicates: int) -> Array:
        """Simulate the error of a mean of ``replicates`` inliers, with shape (draws, grid)."""
        count = min(replicates, _MAX_SIMULATED_REPLICATES) if self._has_noise else 0
        noise = np.zeros((len(noise_draws), len(self.grid)))
        for k in range(count):
            predictor = self._build_predictor(self.grid, seed + k, "inlier")
            for rows, centre, simulated in predictor.iter_draws(noise_draws):
                noise[:, rows] += simulated - centre
        return noise / np.sqrt(max(count, 1) * replicates)

    def _find_crossings(self, curves: Array, level: float) -> Array:
        """Interpolate the x at which each curve equals ``level``; infinite if it never does."""
        below_counts, rows = np.count_nonzero(curves < level, axis=1), np.arange(len(curves))
        k = below_counts.clip(1, len(self.grid) - 1)
        with np.errstate(all="ignore"):
            fraction = (level - curves[rows, k - 1]) / (curves[rows, k] - curves[rows, k - 1])
        x = self.grid[k - 1] + np.nan_to_num(fraction).clip(0, 1) * np.diff(self.grid)[k - 1]
        return np.select([below_counts == 0, below_counts == len(self.grid)], [-np.inf, np.inf], x)

    def invert_response(self, response: float, ci_prob: float) -> dict[str, Any]:
        """Return the entries of one response's row; those that are undefined are omitted."""
        if np.isnan(response):
            return {"note": ""}
        x = self._find_crossings(self.simulated, self.sign * response)
        probabilities = [(1 - ci_prob) / 2, 0.5, (1 + ci_prob) / 2]
        lower, centre, upper = np.quantile(x, probabilities, method="inverted_cdf")
        row = {"lower": lower, "upper": upper}
        if np.isinf(centre):
            side = "above" if self.sign * centre > 0 else "below"
            return row | {"note": f"{side} the curve's range"}
        row["median"], finite_x = centre, x[np.isfinite(x)]
        if np.isinf([lower, upper]).any():
            return row | {"note": "near the limit of the curve's range, so the interval is open"}
        notes = [] if self._range[0] <= centre <= self._range[1] else ["extrapolated"]
        if has_unstable_mean(finite_x):
            notes.append(UNSTABLE_MEAN_NOTE)
        else:
            row |= {"mean": finite_x.mean(), "sd": finite_x.std()}
        return row | {"note": "; ".join(notes)}

    def compute_detection_limits(self) -> tuple[float, float]:
        """Return the critical value and detection limit, or NaNs if there is no noisy blank."""
        if not (self._has_noise and 0 in self.grid):
            return np.nan, np.nan
        blanks, quantile = self.simulated[:, self.grid.searchsorted(0)], 1 - _DETECTION_ERROR_RATE
        level = float(np.quantile(blanks, quantile))
        limit = np.quantile(self._find_crossings(self.simulated, level), quantile, method="higher")
        return float(self._find_crossings(self.mean[None], level)[0]), float(limit)


def _resolve_predictor(variables: Variables, x: str | None) -> str:
    numeric = [name for name in variables.names if name in variables.design.predictor_names]
    if x is None and len(numeric) != 1:
        raise InputError(f"invert needs x=, the predictor to solve for, among {numeric}.")
    variables.require_predictor("x", name := x or numeric[0], allow_groups=False)
    column = variables.table[name]
    if name not in numeric or column.dtype.kind not in "fi" or column.nunique() < 2:
        raise InputError(f"x must name a numeric predictor that is not constant; got {name!r}.")
    return name


def _find_increasing_slice(
    grid: Array, mean: Array, data_range: tuple[float, float], name: str
) -> slice:
    """Find the widest slice of ``grid`` around the data on which ``mean`` does not decrease."""
    first, last = grid.searchsorted(data_range)
    interior = mean[first : last + 1]
    max_reversal = np.max(np.maximum.accumulate(interior) - interior)
    if max_reversal > _MAX_REVERSAL_FRACTION * np.ptp(interior):
        raise InputError(
            f"The fit both rises and falls within the range of {name}, so its inverse is not "
            "unique. Fit only the rows on one side of the turning point."
        )
    reversals = np.flatnonzero(~(mean[1:] >= mean[:-1]))
    return slice(
        reversals[reversals < first].max(initial=-1) + 1,
        reversals[reversals >= last].min(initial=len(grid)) + 1,
    )
