"""Maximize a log density from a batch of starting points by damped Newton steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from bayesrobust.inference.metric import DenseMetric, Ellipsoid, Metric
from bayesrobust.numerics.arrays import Array

MAX_LOG_WEIGHT_GAP = 12.0  # a mode whose log weight is this far below the largest is dropped
_MAX_ITERATIONS = 80
_GAIN_MULTIPLE = 10  # multiplies a start's predicted gain in the test for pruning it
_SAME_MODE_DISTANCE = 1.0  # Mahalanobis distance below which two points are one mode

# The line search tries these multiples of the Newton step, or the coarse subset once rows times
# active starts reaches the limit.
_STEP_LENGTHS = np.array([2.0, 1.0, 0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5])
_COARSE_STEP_LENGTHS = _STEP_LENGTHS[[1, 2, 4, 6]]
_FULL_LINE_SEARCH_CELLS = 50_000

# The Hessian is a finite difference of gradients, in units of the last estimated posterior sds.
DIFFERENCE_STEP = 1e-3
_INITIAL_SD = 0.1  # before the first estimate
_INITIAL_SD_GROWTH = 1e-4  # the initial sd is multiplied by max(1, this * abs(start))
_STEP_LIMIT_FRACTION = 0.25  # an sd is at most step_limit / this
_MIN_CURVATURE, _MIN_RELATIVE_CURVATURE = 1e-6, 1e-10  # the second is relative to the largest
_MIN_SD_RATIO, _MAX_SD_RATIO = 0.01, 100  # the curvature is accurate if old / new sd is between


class Density(Protocol):
    """A log density of points of shape (draws, ndim). ``n`` is its cost, in data rows."""

    ndim: int
    n: int

    def log_density(self, theta: Array) -> Array: ...


class DifferentiableDensity(Density, Protocol):
    def compute_value_and_gradient(self, theta: Array) -> tuple[Array, Array]: ...


@dataclass(frozen=True)
class Mode:
    """A local maximum, with the covariance of its Laplace approximation as ``metric``."""

    theta: Array
    metric: Metric
    log_density: float
    has_accurate_curvature: bool  # whether the finite-difference steps suited the posterior's scale
    has_converged: bool

    @cached_property
    def log_weight(self) -> float:
        """The Laplace approximation to the mode's log mass, up to a constant."""
        return self.log_density + self.metric.log_determinant

    @cached_property
    def ellipsoid(self) -> Ellipsoid:
        return Ellipsoid(self.theta, self.metric.to_dense().to_triangular())

    def compute_distance(self, theta: Array) -> float:
        """Compute the Mahalanobis distance of ``theta`` from the mode."""
        return float(np.linalg.norm(self.metric.whiten(theta - self.theta)))


def maximize_log_density(
    target: DifferentiableDensity, starts: Array, step_limits: Array, tol: float
) -> list[Mode]:
    """Find the distinct modes reached from ``starts``, in decreasing order of weight.

    No Newton step moves a coordinate further than its entry in ``step_limits``. A start has
    converged when the predicted gain in log density is below ``tol``. Modes of negligible weight
    are dropped.
    """
    points, finished = starts, list[Mode]()
    factors = (
        _INITIAL_SD
        * np.eye(target.ndim)
        * np.maximum(1.0, _INITIAL_SD_GROWTH * np.abs(starts))[:, None]
    )
    for iteration in range(_MAX_ITERATIONS):
        modes, steps, gains = _compute_newton_steps(target, points, factors, step_limits, tol)
        best_log_weight = max(
            (m.log_weight for m in finished + modes if m.has_converged), default=-np.inf
        )
        active: list[int] = []
        for i in sorted(range(len(modes)), key=lambda i: -modes[i].log_density):
            mode = modes[i]
            is_dominated = (
                iteration > 1
                and mode.log_weight + _GAIN_MULTIPLE * gains[i] + 2 * MAX_LOG_WEIGHT_GAP
                < best_log_weight
            )
            others = finished + [modes[j] for j in active]
            if (
                is_dominated
                or not np.isfinite(mode.log_weight)
                or any(_is_same_mode(mode, other) for other in others)
            ):
                continue
            if mode.has_converged or iteration == _MAX_ITERATIONS - 1:
                finished.append(mode)
            else:
                active.append(i)
        if not active:
            break
        lengths = (
            _STEP_LENGTHS
            if target.n * len(active) < _FULL_LINE_SEARCH_CELLS
            else _COARSE_STEP_LENGTHS
        )
        trials = points[active, None] + lengths[:, None] * steps[active, None]
        log_densities = target.log_density(trials.reshape(-1, target.ndim)).reshape(len(active), -1)
        has_improved = log_densities.max(axis=1) > [modes[i].log_density for i in active]
        best_trials = trials[np.arange(len(active)), log_densities.argmax(axis=1)]
        points = np.where(has_improved[:, None], best_trials, points[active])
        # After a failed line search, continue only if the curvature estimate can still improve.
        should_continue = has_improved | [not modes[i].has_accurate_curvature for i in active]
        finished += [
            modes[i] for i, continues in zip(active, should_continue, strict=True) if not continues
        ]
        if not should_continue.any():
            break
        points = points[should_continue]
        factors = np.array([modes[i].metric.to_dense().factor for i in active])[should_continue]
    finished.sort(key=lambda mode: -mode.log_weight)
    return [
        mode for mode in finished if mode.log_weight > finished[0].log_weight - MAX_LOG_WEIGHT_GAP
    ]


def _is_same_mode(a: Mode, b: Mode) -> bool:
    return bool(
        a.compute_distance(b.theta) < _SAME_MODE_DISTANCE
        and b.compute_distance(a.theta) < _SAME_MODE_DISTANCE
    )


def _compute_newton_steps(
    target: DifferentiableDensity, points: Array, factors: Array, step_limits: Array, tol: float
) -> tuple[list[Mode], Array, Array]:
    """Compute the Laplace approximation, Newton step and predicted gain at each point.

    The Hessian is measured along the columns of ``factors``, the previous covariance factors. It is
    then near the identity even if the posterior is very narrow in some directions, as it is with a
    row of extreme leverage.
    """
    point_count, d = points.shape
    probes = np.concatenate(
        [points[:, None], points[:, None] + DIFFERENCE_STEP * factors.mT], axis=1
    )
    log_densities, gradients = target.compute_value_and_gradient(probes.reshape(-1, d))
    log_densities = log_densities[:: d + 1]
    gradients = gradients.reshape(point_count, d + 1, d) @ factors
    curvature = (gradients[:, :1] - gradients[:, 1:]) / DIFFERENCE_STEP
    eigenvalues, axes = np.linalg.eigh(np.nan_to_num(curvature + curvature.mT) / 2)
    magnitudes, directions = np.abs(eigenvalues), factors @ axes
    # Where the log density is nearly flat, the step limits give a lower bound on the curvature.
    min_curvature = np.sum((_STEP_LIMIT_FRACTION * directions / step_limits[:, None]) ** 2, axis=1)
    min_curvature += np.maximum(
        _MIN_CURVATURE, _MIN_RELATIVE_CURVATURE * magnitudes.max(axis=1, keepdims=True)
    )
    sqrt_curvature = np.sqrt(np.maximum(magnitudes, min_curvature))
    new_factors = directions / sqrt_curvature[:, None]
    whitened_gradient = (gradients[:, :1] @ axes)[:, 0] / sqrt_curvature
    steps = (new_factors @ whitened_gradient[..., None])[..., 0]
    steps /= np.maximum(1.0, np.max(np.abs(steps) / step_limits, axis=1, keepdims=True))
    gains = 0.5 * np.vecdot(whitened_gradient, whitened_gradient)
    is_accurate = (sqrt_curvature.min(axis=1) > _MIN_SD_RATIO) & (
        sqrt_curvature.max(axis=1) < _MAX_SD_RATIO
    )
    modes = [
        Mode(
            points[k],
            DenseMetric(new_factors[k]),
            float(log_densities[k]),
            bool(is_accurate[k]),
            bool(is_accurate[k] and gains[k] < tol),
        )
        for k in range(point_count)
    ]
    return modes, steps, gains
