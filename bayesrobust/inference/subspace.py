"""Modes and metrics for multilevel models, at a cost that is linear in the number of levels.

Level effects are sampled as standard scores, so a diagonal metric suffices for them. A dense metric
covers a subspace: the other parameters, and the directions that shift all levels of a factor.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.metric import (
    ADAPTATION_RIDGE,
    DenseMetric,
    Metric,
    compute_precision_scale,
    winsorize_columns,
)
from bayesrobust.inference.newton import MAX_LOG_WEIGHT_GAP, Mode, maximize_log_density
from bayesrobust.numerics.arrays import Array

# A round of optimization is a Newton search in the subspace, then gradient ascent on the levels.
_MAX_ROUNDS, _MAX_STRICT_ROUNDS = 3, 30  # the second applies if tol <= _STRICT_TOLERANCE
_STRICT_TOLERANCE = 1e-3
_MIN_LEVEL_GAIN = 25  # in units of tol; rounds stop when gradient ascent gains less
_MAX_LEVEL_STEPS = 5  # per round
_STEP_LENGTHS = np.array([1.0, 0.5, 0.15, 0.03])  # multiples of the gradient in the line search
_DISTINCT_MODE_DISTANCE = 2  # Mahalanobis distance, excluding the level effects

_MAX_NORMAL_PRODUCT = 1.5  # draw variance times gradient variance; above it a level is non-Normal
_DENSE_DRAWS_PER_PARAMETER = 5  # with more draws, adaptation switches to a dense metric


@dataclass(frozen=True)
class Subspace:
    """The span of the axes ``coordinates`` and of orthonormal ``directions`` in the other axes."""

    coordinates: Array
    directions: Array

    def to_subspace(self, z: Array) -> Array:
        return np.concatenate([z[..., self.coordinates], z @ self.directions.T], axis=-1)

    def from_subspace(self, projected: Array) -> Array:
        count = len(self.coordinates)
        z = projected[..., count:] @ self.directions
        z[..., self.coordinates] = projected[..., :count]
        return z


@dataclass(frozen=True)
class SubspaceMetric:
    """``inner_metric`` within ``subspace`` and the identity outside it, times ``scales``."""

    subspace: Subspace
    inner_metric: DenseMetric
    scales: Array

    @property
    def log_determinant(self) -> float:
        return self.inner_metric.log_determinant + float(np.log(self.scales).sum())

    def unwhiten(self, z: Array) -> Array:
        projected = self.subspace.to_subspace(z)
        return (
            z + self.subspace.from_subspace(self.inner_metric.unwhiten(projected) - projected)
        ) * self.scales

    def whiten(self, offsets: Array) -> Array:
        projected = self.subspace.to_subspace(z := offsets / self.scales)
        return z + self.subspace.from_subspace(self.inner_metric.whiten(projected) - projected)

    def transform_gradient(self, gradients: Array) -> Array:
        projected = self.subspace.to_subspace(z := gradients * self.scales)
        return z + self.subspace.from_subspace(
            self.inner_metric.transform_gradient(projected) - projected
        )

    def to_dense(self) -> DenseMetric:
        return DenseMetric(self.transform_gradient(np.eye(len(self.scales))))

    def adapt_to_draws(self, theta: Array, gradients: Array) -> Metric:
        if len(theta) > _DENSE_DRAWS_PER_PARAMETER * len(self.scales):
            return self.to_dense().adapt_to_draws(theta, gradients)
        subspace, ridge = self.subspace, ADAPTATION_RIDGE
        variances = winsorize_columns(self.whiten(theta - theta[0])).var(axis=0) + ridge
        gradient_variances = (
            winsorize_columns(self.transform_gradient(gradients)).var(axis=0) + ridge
        )
        scale_ratios = np.sqrt(variances / compute_precision_scale(variances * gradient_variances))
        # A non-Normal level's density falls steeply on one side, so its scale must not grow.
        scale_ratios = np.where(
            variances * gradient_variances > _MAX_NORMAL_PRODUCT,
            np.minimum(scale_ratios, 1.0),
            scale_ratios,
        )
        scale_ratios[subspace.coordinates] = 1.0
        scales = self.scales * scale_ratios
        inner = self.inner_metric.adapt_to_draws(
            subspace.to_subspace(theta / scales), subspace.to_subspace(gradients * scales)
        )
        return replace(self, inner_metric=inner, scales=scales)


class _RestrictedPosterior:
    """A posterior restricted to the affine subspace through ``theta``."""

    def __init__(self, posterior: Posterior, subspace: Subspace, theta: Array) -> None:
        self._posterior, self._subspace = posterior, subspace
        self.start = subspace.to_subspace(theta)
        self.origin = theta - subspace.from_subspace(self.start)
        self.ndim = len(self.start)
        self.n = posterior.n

    def log_density(self, projected: Array) -> Array:
        return self._posterior.log_density(self.origin + self._subspace.from_subspace(projected))

    def compute_value_and_gradient(self, projected: Array) -> tuple[Array, Array]:
        density, gradient = self._posterior.compute_value_and_gradient(
            self.origin + self._subspace.from_subspace(projected)
        )
        return density, self._subspace.to_subspace(gradient)


def maximize_multilevel_density(
    posterior: Posterior, starts: Array, step_limits: Array, tol: float
) -> list[Mode]:
    """Find modes as `maximize_log_density` does, by block coordinate ascent.

    Newton steps in the subspace alternate with gradient steps in the level effects.
    """
    candidates = [_maximize_from_start(posterior, start, step_limits, tol) for start in starts]
    modes: list[Mode] = []
    for mode in sorted(filter(None, candidates), key=lambda mode: -mode.log_weight):
        # Level effects are excluded, because samplers move between the modes of single levels.
        offsets = (other.metric.whiten(mode.theta - other.theta) for other in modes)
        is_new = all(
            np.linalg.norm(offset[~posterior.layout.is_per_level]) > _DISTINCT_MODE_DISTANCE
            for offset in offsets
        )
        if is_new and (not modes or mode.log_weight > modes[0].log_weight - MAX_LOG_WEIGHT_GAP):
            modes.append(mode)
    return modes


def _maximize_from_start(
    posterior: Posterior, theta: Array, step_limits: Array, tol: float
) -> Mode | None:
    subspace = _build_subspace(posterior, theta)
    limits = np.append(step_limits[subspace.coordinates], np.full(len(subspace.directions), np.inf))
    for _ in range(_MAX_ROUNDS if tol > _STRICT_TOLERANCE else _MAX_STRICT_ROUNDS):
        restricted = _RestrictedPosterior(posterior, subspace, theta)
        if not (modes := maximize_log_density(restricted, restricted.start[None], limits, tol)):
            return None
        theta = restricted.origin + subspace.from_subspace(modes[0].theta)
        theta, log_density = _optimize_levels(posterior, theta, tol)
        if log_density < modes[0].log_density + _MIN_LEVEL_GAIN * tol:
            break
    metric = SubspaceMetric(subspace, modes[0].metric.to_dense(), np.ones(len(theta)))
    return replace(modes[0], theta=theta, metric=metric, log_density=log_density)


def _optimize_levels(posterior: Posterior, theta: Array, tol: float) -> tuple[Array, float]:
    """Run gradient ascent on the level effects; return the point and its log density."""
    for _ in range(_MAX_LEVEL_STEPS):
        (log_density,), (gradient,) = posterior.compute_value_and_gradient(theta[None])
        trials = theta + np.outer(_STEP_LENGTHS, gradient * posterior.layout.is_per_level)
        trial_log_densities = posterior.log_density(trials)
        if trial_log_densities.max() < log_density + tol:
            break
        theta, log_density = trials[trial_log_densities.argmax()], trial_log_densities.max()
    return theta, float(log_density)


def _build_subspace(posterior: Posterior, theta: Array) -> Subspace:
    """Build the subspace of the non-level parameters and of each effect's common shift."""
    layout = posterior.layout
    constrained, directions = layout.to_constrained(theta[None]), []
    for term in posterior.spec.groups:
        for name, sd in zip(term.names, term.population.sds, strict=True):
            effect_slice, shifted = layout.slices[name], constrained.copy()
            shifted[:, effect_slice] += constrained[:, layout.slices[sd.name]]
            direction = np.zeros(len(theta))
            # The offset keeps the direction defined if the shift is lost to rounding.
            direction[effect_slice] = (
                np.nan_to_num(layout.to_theta(shifted)[0] - theta)[effect_slice] + 1e-12
            )
            directions.append(direction / np.linalg.norm(direction))
    return Subspace(np.flatnonzero(~layout.is_per_level), np.array(directions))
