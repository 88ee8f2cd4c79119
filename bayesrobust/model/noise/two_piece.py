"""The two-piece Normal distribution, for asymmetric error bars."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesrobust.model.noise.family import Family
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI


@dataclass(frozen=True, eq=False)
class TwoPieceNormal(Family):
    """A Normal with sd ``scale * (1 + asymmetry)`` below the mode, ``mean``.

    Above the mode, the sd is ``scale * (1 - asymmetry)``. A measurement below the fitted value is
    therefore standardized by its upper error bar.
    """

    asymmetry: Tensor

    def _standardize_residual(self, residual: Tensor, scale: Tensor) -> Tensor:
        return residual / (scale * (1 + self.asymmetry * (1 - 2.0 * (residual > 0))))

    def log_density(self, y: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
        z = self._standardize_residual(y - mean, scale)
        return -0.5 * np.square(z) - np.log(scale) - LOG_SQRT_TWO_PI

    def compute_normal_scores(self, columns: dict[str, Any], mean: Array, scale: Array) -> Array:
        return self._standardize_residual(columns["y"] - mean, scale)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        side = np.where(2 * rng.random(size) < 1 + self.asymmetry, -1.0, 1.0)
        return mean + scale * (side - self.asymmetry) * np.abs(rng.standard_normal(size))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        def draw_responses(
            mean: Array, scale: Array, asymmetry: Array, rng: Any, size: Any
        ) -> Array:
            shape = size or np.broadcast(mean, scale, asymmetry).shape
            return TwoPieceNormal(asymmetry).random(mean, scale, rng, shape)

        def logp(y: Tensor, mean: Tensor, scale: Tensor, asymmetry: Tensor) -> Tensor:
            return TwoPieceNormal(asymmetry).log_density(y, mean, scale)

        return pm.CustomDist.dist(
            mean,
            scale,
            self.asymmetry,
            random=draw_responses,
            logp=logp,
            class_name="TwoPieceNormal",
        )
