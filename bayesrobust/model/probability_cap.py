"""Upper bounds on the outlier probability of valid rows that the inlier density fits poorly."""

from dataclasses import dataclass

import numpy as np

from bayesrobust.model.contamination.candidate_models import get_candidate_indices
from bayesrobust.model.parameters import Values
from bayesrobust.model.serial import Serial
from bayesrobust.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class ProbabilityCap(Serial):
    """An upper bound on each row's outlier probability. It does not change the likelihood.

    Probability in excess of the bound is attributed to the tail of the inlier distribution.

    Attributes
    ----------
    intervals : array of shape (k, 2)
        Closed intervals of the response in which the bound is zero: point masses, or a bounded
        scale such as a rating.
    support : tuple of float
        The range of an inlier. A limit is finite if it is a point mass or the end of such a scale.
    row_bounds : array of shape (candidates, rows)
        The bound at each fitted row, under each candidate model.
    knots, knot_bounds : arrays of shape (knots,) and (candidates, knots)
        The bound for new rows, as a piecewise linear function of the standardized residual.
    """

    intervals: Array
    support: tuple[float, float]
    row_bounds: Array
    knots: Array
    knot_bounds: Array

    def get_row_bounds(self, values: Values, rows: Array) -> Array:
        """Return the bounds for the fitted ``rows``, with shape (draws, rows)."""
        return self.row_bounds[:, rows][get_candidate_indices(values, len(values["beta"]))]

    def compute_bounds(self, values: Values, y: Array, residuals: Array) -> Array:
        """Compute bounds for new rows from standardized ``residuals`` of shape (draws, rows)."""
        bounds = np.empty(residuals.shape)
        candidates = get_candidate_indices(values, len(residuals))
        for k in np.unique(candidates):
            is_selected = candidates == k
            bounds[is_selected] = np.interp(residuals[is_selected], self.knots, self.knot_bounds[k])
        return np.where(is_in_intervals(y, self.intervals), 0.0, bounds)


def is_in_intervals(y: Array, intervals: Array) -> Array:
    return np.any((intervals[:, 0] <= y[..., None]) & (y[..., None] <= intervals[:, 1]), axis=-1)
