"""Nonlinear least squares for a curve, vectorized over a batch of parameter vectors.

Parameters that enter linearly are solved for directly, so only the others need a search (the
variable projection method of Golub and Pereyra).
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array

_PROBE_COUNT = 8  # points at which the properties of f are tested
_ROWWISE_RTOL = 1e-12  # relative tolerance for f on a subset of rows against f on all rows
_LINEARITY_RTOL = 1e-11  # largest relative second difference of f in its linear parameters
# Each Levenberg-Marquardt iteration evaluates one trial step for each entry of these arrays.
_DAMPINGS = np.array([1e-12, 1e-12, 1e-12, 1e-5, 1e-3, 3e-2, 1.0, 1.0])
_STEP_LENGTHS = np.array([1.0, 1.0, 0.25, 1.0, 1.0, 1.0, 1.0, 0.03])
_IS_MULTIPLICATIVE = np.array([False, True, True, False, True, False, True, False])
_MAX_LOG_STEP = 1.5  # largest change of log|parameter| in a multiplicative step
_RIDGE = 1e-13  # added to the diagonal of the normalized Gram matrix
_RANK_RTOL = 1e-24  # relative squared norm at which an orthogonalized column counts as zero


@dataclass(frozen=True)
class CurveProblem:
    """A least-squares problem for a curve with ``p`` parameters on ``n`` rows.

    In every method, ``points`` are parameter vectors of shape (count, p), and ``weights`` are row
    weights that broadcast to (count, n).

    Attributes
    ----------
    x : array of shape (variables, rows)
        The predictors passed to ``f``.
    output_rows : array or slice
        The entries of the output of ``f`` that correspond to ``y``.
    inverse_sds : array of shape (n,)
        A typical row's standard deviation divided by each row's; zero for censored rows.
    scale_floor : float
        The lower bound on the residual standard deviation.
    is_linear : bool array of shape (p,)
        The parameters in which ``f`` is jointly linear.
    is_batched : bool
        Whether ``f`` broadcasts over a batch of points.
    is_rowwise : bool
        Whether ``f`` can be evaluated on a subset of the rows.
    """

    curve: Curve
    x: Array
    output_rows: Array | slice
    y: Array
    inverse_sds: Array
    scale_floor: float
    is_linear: Array
    is_batched: bool = False
    is_rowwise: bool = False

    @classmethod
    def from_curve(
        cls, curve: Curve, x: Array, y: Array, inverse_sds: Array, scale_floor: float
    ) -> Self:
        """Create a problem that assumes nothing about ``f``. See `detect_properties`."""
        is_linear = np.zeros(len(curve.names), bool)
        return cls(curve, x, slice(None), y, inverse_sds, scale_floor, is_linear)

    def detect_properties(self, points: Array, rows: Array) -> Self:
        """Return a copy with ``is_rowwise``, ``is_batched`` and ``is_linear`` set by testing ``f``.

        The tests use the first ``points`` at which the curve is finite and not constant: where it
        is constant, every parameter would appear linear.
        """
        usable_points = (
            point for point in points if 0 < np.ptp(self.evaluate_curve(point[None])) < np.inf
        )
        probes = np.array(list(islice(usable_points, _PROBE_COUNT)))
        if not len(probes):
            return self
        subset = replace(self, x=self.x[:, rows])
        is_rowwise = np.allclose(
            subset.evaluate_curve(probes), self.evaluate_curve(probes)[:, rows], _ROWWISE_RTOL, 0
        )
        is_batched = self.curve.supports_broadcasting(
            subset.x if is_rowwise else self.x, probes[[0, -1, 0]]
        )
        problem = replace(self, is_batched=is_batched, is_rowwise=is_rowwise)
        return replace(problem, is_linear=problem.select_rows(rows)._find_linear_parameters(probes))

    def _find_linear_parameters(self, points: Array) -> Array:
        """Greedily build a mask of parameters along which the second difference of f is zero."""
        is_linear = np.zeros_like(self.is_linear)
        shifts = np.where(points, points, 1.0) * np.sqrt(np.arange(2, len(is_linear) + 2))
        for j in range(len(is_linear)):
            is_linear[j] = True
            low, middle, high = (
                self.evaluate_curve(points + k * shifts * is_linear) for k in (-1, 0, 1)
            )
            magnitude = np.max(np.abs(low) + np.abs(high), axis=1, keepdims=True)
            is_zero = np.abs(low + high - 2 * middle) <= _LINEARITY_RTOL * magnitude + 1e-300
            is_linear[j] = is_zero.all() and np.isfinite(magnitude).all()
        return is_linear

    def select_rows(self, rows: Array) -> Self:
        """Restrict the problem to ``rows``. It must not be restricted already."""
        subset = replace(self, y=self.y[rows], inverse_sds=self.inverse_sds[rows])
        if self.is_rowwise:
            return replace(subset, x=self.x[:, rows])
        return replace(subset, output_rows=rows)

    def evaluate_curve(self, points: Array) -> Array:
        """Evaluate ``f`` at each point. The shape is (count, n), with NaN where ``f`` raises."""
        if self.is_batched:
            try:
                return np.asarray(self.curve(self.x, points.T[..., None]))[:, self.output_rows]
            except Exception:  # one invalid point can make the whole batch raise
                return replace(self, is_batched=False).evaluate_curve(points)
        values = np.full((len(points), self.x.shape[1]), np.nan)
        for k, point in enumerate(points):
            try:
                values[k] = self.curve.evaluate_at(self.x, point)
            except Exception:  # user code can raise any exception at an invalid point
                continue
        return values[:, self.output_rows]

    def compute_abs_residuals(self, points: Array) -> Array:
        """Compute ``|y - f| * inverse_sds``; all infinite at a point where any is not finite."""
        residuals = np.abs(self.y - self.evaluate_curve(points)) * self.inverse_sds
        return np.where(np.isfinite(residuals).all(axis=1, keepdims=True), residuals, np.inf)

    def compute_sum_of_squares(self, points: Array, weights: Array) -> Array:
        """Compute ``sum(weights * (abs_residuals**2 + scale_floor**2))`` at each point."""
        total = np.vecdot(
            weights, np.square(self.compute_abs_residuals(points)) + self.scale_floor**2
        )
        return np.where(np.isnan(total), np.inf, total)

    def compute_jacobians(self, points: Array, weights: Array) -> Array:
        """Compute derivatives of ``f`` times ``sqrt(weights) * inverse_sds``: (count, p, n)."""
        derivatives = self.curve.compute_forward_differences(self.evaluate_curve, points)
        return derivatives * (np.sqrt(weights) * self.inverse_sds)[:, None]

    def solve_linear_parameters(self, points: Array, weights: Array) -> Array:
        """Return ``points`` with the linear parameters set by weighted least squares.

        A parameter that violates a bound is fixed at that bound, and the others are refitted once.
        """
        if not (k := int(self.is_linear.sum())):
            return points
        # Recover the k basis functions from f at the origin and at one point on each axis.
        units = np.maximum(np.abs(self.curve.start[self.is_linear]), 1.0)
        vertices = np.repeat(points[:, None], k + 1, axis=1)
        vertices[..., self.is_linear] = np.eye(k + 1, k) * units
        values = self.evaluate_curve(vertices.reshape(-1, points.shape[1]))
        values = values.reshape(len(points), k + 1, -1)
        row_factors = np.sqrt(weights) * self.inverse_sds
        columns = (values[:, :k] - values[:, k:]) / units[:, None] * row_factors[:, None]
        target = (self.y - values[:, k]) * row_factors
        lower, upper = self.curve.lower[self.is_linear], self.curve.upper[self.is_linear]
        unbounded = _solve_least_squares(columns, target)
        solution = np.clip(unbounded, lower, upper)
        if (is_clipped := (unbounded < lower) | (unbounded > upper)).any():
            target -= ((solution * is_clipped)[:, None] @ columns)[:, 0]
            refitted = _solve_least_squares(columns * ~is_clipped[..., None], target)
            solution = np.clip(solution * is_clipped + refitted, lower, upper)
        points = points.copy()
        points[:, self.is_linear] = solution
        return points

    def take_damped_step(
        self, points: Array, weights: Array, is_fixed: Array
    ) -> tuple[Array, Array]:
        """Take the best of several Levenberg-Marquardt steps from each point.

        Returns the new points and the gains in log likelihood. A point moves only if its gain is
        positive. ``is_fixed``, of shape (count, p), marks nonlinear parameters that do not move.
        """
        count, p = points.shape
        J = self.compute_jacobians(points, weights) * ~is_fixed[..., None]
        norms = np.linalg.norm(J, axis=2) + 1e-300
        J /= norms[..., None]
        residuals = (self.y - self.evaluate_curve(points)) * np.sqrt(weights) * self.inverse_sds
        damping = np.eye(p) * (_DAMPINGS[:, None] * ~self.is_linear + _RIDGE)[:, None]
        gram, score = np.nan_to_num(J @ J.mT), np.nan_to_num(J @ residuals[..., None])
        steps = np.linalg.solve(gram[:, None] + damping, score[:, None])[..., 0]
        steps *= _STEP_LENGTHS[:, None] / norms[:, None]
        current = points[:, None]
        multiplied = current * np.exp(np.clip(steps / current, -_MAX_LOG_STEP, _MAX_LOG_STEP))
        trials = np.where(_IS_MULTIPLICATIVE[:, None] & (current != 0), multiplied, current + steps)
        trials = np.clip(trials, self.curve.lower, self.curve.upper).reshape(-1, p)
        trial_weights = np.repeat(weights, len(_DAMPINGS), axis=0)
        trials = self.solve_linear_parameters(trials, trial_weights)
        losses = self.compute_sum_of_squares(trials, trial_weights).reshape(count, -1)
        best = trials.reshape(count, -1, p)[np.arange(count), losses.argmin(axis=1)]
        loss_ratios = self.compute_sum_of_squares(points, weights) / losses.min(axis=1)
        gains = 0.5 * len(self.y) * np.log(loss_ratios)
        return np.where(gains[:, None] > 0, best, points), gains


def _solve_least_squares(columns: Array, target: Array) -> Array:
    """Solve a batch of least-squares problems by modified Gram-Schmidt.

    ``columns`` has shape (count, k, n) and ``target`` (count, n). A linearly dependent column gets
    a coefficient of zero.
    """
    count, k, _ = columns.shape
    augmented = np.concatenate([columns, target[:, None]], axis=1)
    thresholds = _RANK_RTOL * np.vecdot(columns, columns)
    R = np.zeros((count, k, k + 1))
    for j in range(k):
        column, remaining = augmented[:, j], augmented[:, j + 1 :]
        squared_norm = np.vecdot(column, column)
        squared_norm = np.where(squared_norm > thresholds[:, j], squared_norm, np.inf)
        R[:, j, j + 1 :] = np.vecdot(remaining, column[:, None]) / squared_norm[:, None]
        remaining -= R[:, j, j + 1 :, None] * column[:, None]
    solution = R[..., k].copy()
    for j in range(k - 1, 0, -1):
        solution[:, :j] -= R[:, :j, j] * solution[:, j, None]
    return solution
