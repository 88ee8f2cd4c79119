"""Approximate posterior covariances (metrics), with the operations that samplers need."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import median

# Winsorizing clips at this multiple of this quantile of the absolute deviations: about 4.5
# standard deviations of a Normal.
_CLIP_MULTIPLE, _CLIP_QUANTILE = 3.5, 0.8
ADAPTATION_RIDGE = 0.02  # added to the variances of whitened draws and gradients
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 0.2, 1e4  # limit the change made by one refit


class Metric(Protocol):
    """A covariance ``L @ L.T``, in any representation. Arrays hold one vector in each row."""

    @property
    def log_determinant(self) -> float:
        """The log determinant of ``L``."""

    def unwhiten(self, z: Array) -> Array:
        """Compute ``L @ z``, which maps standard Normal draws to draws with this covariance."""

    def whiten(self, offsets: Array) -> Array:
        """Solve ``L @ z = offsets`` for ``z``: the inverse of `unwhiten`."""

    def transform_gradient(self, gradients: Array) -> Array:
        """Compute ``L.T @ gradient``, the gradient with respect to ``z``."""

    def adapt_to_draws(self, theta: Array, gradients: Array) -> Metric:
        """Estimate a new metric from draws ``theta`` and the log density's ``gradients`` there."""

    def to_dense(self) -> DenseMetric:
        """Return the same covariance with ``L`` as a dense matrix."""


@dataclass(frozen=True)
class DenseMetric:
    """A metric whose ``factor`` is any square root of the covariance."""

    factor: Array

    @cached_property
    def log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.factor)[1])

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.factor)

    def to_triangular(self) -> DenseMetric:
        """Convert to the Cholesky factor, whose coordinates stay close to the parameters."""
        factor = np.linalg.qr(self.factor.T, mode="r").T
        return DenseMetric(factor * np.sign(np.diag(factor)))

    def unwhiten(self, z: Array) -> Array:
        # The result is in column-major order, in which broadcasting along rows is fast.
        return (self.factor @ np.atleast_2d(z).mT).mT.reshape(z.shape)

    def whiten(self, offsets: Array) -> Array:
        return (self._inverse.astype(offsets.dtype, copy=False) @ offsets.T).T

    def transform_gradient(self, gradients: Array) -> Array:
        return gradients @ self.factor

    def to_dense(self) -> DenseMetric:
        return self

    def adapt_to_draws(self, theta: Array, gradients: Array) -> DenseMetric:
        """Combine the draws' covariance with the inverse of the gradients', as nutpie does.

        For a Normal target their geometric mean has no sampling error, however few the draws are.
        """
        z = winsorize_columns(self.whiten(theta - theta[0]))
        z_gradients = winsorize_columns(self.transform_gradient(gradients))
        ridge = (ADAPTATION_RIDGE + len(self.factor) / len(z)) * np.eye(len(self.factor))
        # The Cholesky factor by QR: rounding in ``z.T @ z`` can exceed the ridge.
        upper = np.linalg.qr(np.vstack([z / np.sqrt(len(z)), np.sqrt(ridge)]), mode="r")
        cholesky = upper.T * np.sign(np.diag(upper))
        eigenvalues, axes = np.linalg.eigh(
            cholesky.T @ (z_gradients.T @ z_gradients / len(z_gradients) + ridge) @ cholesky
        )
        # Only rounding error can violate this lower bound.
        eigenvalues = np.maximum(eigenvalues, ridge[0, 0] ** 2)
        return DenseMetric(
            self.factor @ cholesky @ axes / np.sqrt(compute_precision_scale(eigenvalues))
        )

    def refit_to_points(self, offsets: Array, weights: Array, sample_size: float) -> DenseMetric:
        """Move toward the weighted covariance of centred ``offsets``; ``weights`` must sum to 1."""
        z = self.whiten(offsets)
        identity = np.eye(z.shape[1])
        change = (z.T * weights) @ z - identity
        diagonal = np.maximum(np.diag(change) + 1, 1.0)
        # The log factor allows for multiple comparisons among the entries.
        sampling_variance = 2 / sample_size * max(1.0, np.log(len(change) / 2))
        covariance = identity + _apply_garrote(
            change, sampling_variance * np.outer(diagonal, diagonal) * (1 + identity)
        )
        variances, axes = np.linalg.eigh(covariance)
        variances = np.clip(variances, _MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO)
        factor = np.linalg.cholesky((axes * variances) @ axes.T)
        return DenseMetric(self.factor @ factor)


@dataclass(frozen=True)
class Ellipsoid:
    """A mean and a covariance."""

    centre: Array
    metric: DenseMetric

    def compute_squared_distance(self, theta: Array) -> Array:
        z = self.metric.whiten(theta - self.centre.astype(theta.dtype))
        return np.einsum("ij,ij->i", z, z)

    def refit_to_points(
        self, theta: Array, weights: Array, sample_size: float | None = None
    ) -> Ellipsoid:
        """Move toward the weighted moments of ``theta``, ignoring changes that may be noise."""
        weights = weights / weights.sum()
        effective_size = sample_size or 0.5 / (weights @ weights)  # points are antithetic pairs
        shift = _apply_garrote(
            self.metric.whiten(weights @ theta - self.centre), 2 / effective_size
        )
        centre = self.centre + self.metric.unwhiten(shift)
        return Ellipsoid(
            centre, self.metric.refit_to_points(theta - centre, weights, effective_size)
        )


def _apply_garrote(x: Array, variance: Array | float) -> Array:
    """Shrink entries toward 0, and to 0 if ``x**2 <= variance`` (the non-negative garrote)."""
    return x * np.maximum(0.0, 1 - variance / (x * x + 1e-300))


def winsorize_columns(points: Array) -> Array:
    """Centre each column and clip its extreme values, which would otherwise dominate a metric."""
    deviations = points - median(points.T)
    clip_limit = _CLIP_MULTIPLE * np.quantile(np.abs(deviations), _CLIP_QUANTILE, axis=0)
    return (clipped := deviations.clip(-clip_limit, clip_limit)) - clipped.mean(axis=0)


def compute_precision_scale(product: Array) -> Array:
    """Compute the precision to assume, relative to the inverse variance of the draws.

    ``product`` is the draws' variance times the gradients' variance, which is 1 for a Normal. Where
    it is large, as across two modes, the step size must suit the narrow regions.
    """
    return np.maximum(np.sqrt(product), product / 2)
