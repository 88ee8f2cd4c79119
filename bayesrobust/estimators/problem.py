"""The input (`RegressionProblem`) and output (`Solution`) of the linear estimators."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from bayesrobust.errors import InputError
from bayesrobust.estimators.losses import Loss
from bayesrobust.estimators.options import EstimatorOptions
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.numerics.irls import IrlsResult, WeightFunction, compute_wls_step, run_irls
from bayesrobust.numerics.robust_distances import compute_robust_distances
from bayesrobust.numerics.scale import (
    compute_robust_scale,
    compute_rounding_floor,
    compute_scale_floor,
    median,
)
from bayesrobust.numerics.starts import fit_lad_subsets
from bayesrobust.numerics.threads import limit_blas_threads

# Rows with a larger standardised residual are rejected: the 95%-efficient biweight is 0.1 here.
REJECTION_DISTANCE = 3.87
# The threshold for a gross error, in robust standard deviations of the response.
GROSS_ERROR_DISTANCE = 30.0


class RegressionProblem:
    """The regression of ``y = response / error_bars`` on a well-conditioned basis ``Q``.

    Parameters
    ----------
    X, response, error_bars : arrays
        The model matrix, the response and its error bars, in the user's units.
    predictors : array of shape (n, k), optional
        The raw variables. If given, high-leverage rows are downweighted in the basis.
    """

    def __init__(
        self, X: Array, response: Array, error_bars: Array, predictors: Array | None = None
    ) -> None:
        self.X, self.response, self.error_bars = X, response, error_bars
        self.predictors = np.empty((len(X), 0)) if predictors is None else predictors
        self.robust_distances = compute_robust_distances(self.predictors)
        self.median_error_bar = float(median(error_bars))
        precision = (
            self.robust_distances.leverage_weights * (self.median_error_bar / error_bars) ** 2
        )
        self.basis = build_orthogonal_basis(X, precision)
        if self.basis.rank == 0:
            raise InputError("Every column of the formula is zero. Add an intercept or a term.")
        unit = self.median_error_bar / np.sqrt(precision.mean())
        self.Q = self.basis.Q * (unit / error_bars)[:, None]
        self.y = response / error_bars
        self.n, self.rank = self.Q.shape

        # Of all coefficients with the same fitted values, report those of minimum norm.
        null_basis = np.linalg.qr(self.basis.null_space).Q
        to_coefficients = self.basis.to_coefficients * unit
        self.to_coefficients = to_coefficients - null_basis @ (null_basis.T @ to_coefficients)
        self.rounding_floor = compute_rounding_floor(response) / self.median_error_bar
        self.scale_floor = compute_scale_floor(response) / self.median_error_bar

    def run_irls(
        self, start: Array, compute_weights: WeightFunction, options: EstimatorOptions
    ) -> IrlsResult:
        """Run IRLS on all rows from each row of ``start``."""
        return run_irls(
            self.Q, self.y, start, compute_weights, tol=options.tol, max_iter=options.max_iter
        )

    def solve_least_squares(self, target: Array, weights: Array) -> Array:
        """Compute the weighted least-squares coordinates of ``target``, with shape (1, rank)."""
        coordinates = compute_wls_step(self.Q, target[None], weights[None])
        # A second pass recovers the precision lost in the normal equations.
        return coordinates + compute_wls_step(
            self.Q, target - coordinates @ self.Q.T, weights[None]
        )

    def to_coordinates(self, coefficients: Array) -> Array:
        """Convert ``coefficients`` of ``X`` to coordinates in ``Q``, with shape (1, rank)."""
        return self.solve_least_squares(
            self.X @ coefficients / self.error_bars, self.robust_distances.leverage_weights
        )

    def find_non_gross_rows(self, distance: float = GROSS_ERROR_DISTANCE) -> Array:
        """Return a mask that is False for gross errors, such as -999999.

        These are over ``distance`` robust sds from both the median response and an L1 fit.
        """
        limit = distance * compute_robust_scale(self.response)
        is_non_gross = np.abs(self.response - median(self.response)) <= limit
        if not is_non_gross.all():
            all_rows = np.ones((1, self.n), bool)
            lad_fit = fit_lad_subsets(self.Q, self.y, all_rows, self.scale_floor)[0]
            is_non_gross |= np.abs(self.y - self.Q @ lad_fit) * self.error_bars <= limit
        return is_non_gross

    def compute_start(self, options: EstimatorOptions) -> Array:
        """Return the coordinates of ``options.start``, or of least squares without gross errors."""
        if options.start is not None:
            return self.to_coordinates(options.start)
        return self.solve_least_squares(self.y, self.find_non_gross_rows().astype(float))


@dataclass(frozen=True)
class Solution:
    """The result of an estimator, in the coordinates of its `RegressionProblem`.

    Attributes
    ----------
    irls_result : IrlsResult
        A batch of one fit.
    loss : Loss
        The loss that the fit minimises, at its final scale.
    tuning : dict
        The constants that were used or estimated.
    rejected : bool array, optional
        Set by methods that do not use `REJECTION_DISTANCE` on the standardised residuals.
    scale_influence : array, optional
        Each row's first-order effect on the log of an S-scale.
    needs_bootstrap : bool
        Whether the standard errors need a bootstrap instead of a sandwich formula.
    """

    irls_result: IrlsResult
    loss: Loss
    tuning: dict[str, float] = field(default_factory=dict)
    rejected: Array | None = None
    scale_influence: Array | None = None
    needs_bootstrap: bool = False

    @property
    def scale(self) -> float:
        return float(self.irls_result.scale[0])

    @property
    def standardized_residuals(self) -> Array:
        return self.irls_result.residuals[0] / self.scale


def compute_rms(values: Array, count: float) -> float:
    """Compute ``sqrt(sum(values**2) / count)`` without overflow or underflow."""
    largest = np.abs(values).max()
    return float(largest * np.linalg.norm(values / largest) / np.sqrt(count)) if largest else 0.0


@contextmanager
def guard_floating_point() -> Iterator[None]:
    """Limit BLAS to one thread, and raise `InputError` on overflow instead of returning NaN."""
    try:
        with limit_blas_threads(), np.errstate(all="raise", under="ignore"):
            yield
    except (FloatingPointError, np.linalg.LinAlgError) as error:
        raise InputError(
            f"The data span too many orders of magnitude for floating point ({error}). "
            "Rescale the columns, and set placeholder values such as 1e308 to NaN."
        ) from error
