"""A coordinatewise power transform that makes a skewed or heavy-tailed mode nearly Normal."""

from dataclasses import dataclass
from math import log
from typing import Self

import numpy as np

from bayesrobust.inference.metric import DenseMetric, Metric
from bayesrobust.inference.newton import Density, Mode
from bayesrobust.numerics.arrays import Array

_PROBE_OFFSETS = np.array([-6.0, -3.0, 3.0, 6.0])  # standard deviations from the mode
_POWERS = np.linspace(0.1, 1.1, 21)  # candidates for each side of each coordinate
_MAX_MAGNITUDE = 1e20  # prevents overflow in float32


@dataclass(frozen=True, eq=False)
class YeoJohnsonTransform:
    """Whitening, followed by the Yeo and Johnson (2000) transform with a power for each sign.

    A whitened ``x`` becomes ``sign(x) * ((1 + abs(x))**power - 1) / power``. A power of 1 is the
    identity, and 0.5 turns an exponential tail into a Normal one.
    """

    centre: Array
    metric: Metric
    lower_powers: Array
    upper_powers: Array

    @classmethod
    def from_mode(cls, target: Density, mode: Mode) -> Self:
        """Choose the powers that match the decrease in log density at `_PROBE_OFFSETS`."""
        # The last parameters, such as mixture weights, are the least Normal. Factoring in reverse
        # order aligns the axes with them.
        factor = DenseMetric(mode.metric.to_dense().factor[::-1]).to_triangular().factor[::-1]
        points = mode.theta + _PROBE_OFFSETS[:, None, None] * factor.T
        decreases = mode.log_density - target.log_density(points.reshape(-1, target.ndim))
        logs = np.log1p(np.abs(_PROBE_OFFSETS))[:, None]
        expected = 0.5 * np.square(np.expm1(_POWERS * logs) / _POWERS) - (_POWERS - 1) * logs
        power_indices = np.sum(
            expected[:, None, 1:] <= decreases.reshape(len(_PROBE_OFFSETS), -1, 1), axis=2
        )
        powers = _POWERS[power_indices.reshape(2, 2, -1).min(axis=1)].astype(np.float32)
        return cls(mode.theta, DenseMetric(factor), *powers)

    def _select_powers(self, points: Array) -> tuple[Array, Array]:
        """Convert ``points`` to column-major float32 for speed, and select each entry's power."""
        x = np.asarray(points.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), np.float32, order="F")
        return x, (x > 0) * (self.upper_powers - self.lower_powers) + self.lower_powers

    def transform_points(self, theta: Array) -> tuple[Array, Array]:
        """Return the transformed points and the log Jacobian of the transform."""
        x, powers = self._select_powers(self.metric.whiten(theta - self.centre))
        logs = np.log(1 + np.abs(x))
        scaled_logs = powers * logs
        transformed = np.copysign((np.exp(scaled_logs) - 1) / powers, x)
        log_jacobian = (scaled_logs - logs).sum(axis=1, dtype=float) - self.metric.log_determinant
        return transformed, log_jacobian

    def inverse_transform(self, transformed: Array) -> Array:
        """Invert `transform_points`."""
        x, powers = self._select_powers(transformed)
        magnitudes = (
            np.exp(np.minimum(np.log(1 + powers * np.abs(x)) / powers, log(_MAX_MAGNITUDE))) - 1
        )
        return self.centre + self.metric.unwhiten(np.copysign(magnitudes, x))
