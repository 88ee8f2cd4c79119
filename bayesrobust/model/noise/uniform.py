"""The uniform family."""

from dataclasses import dataclass

import numpy as np

from bayesrobust.model.noise.location_scale import LocationScale
from bayesrobust.numerics.arrays import Array, Tensor


@dataclass(frozen=True)
class Uniform(LocationScale):
    """The uniform distribution on ``[mean - scale, mean + scale]``."""

    def log_pdf(self, z: Array) -> Array:
        return np.where(np.abs(z) <= 1, np.log(0.5), -np.inf).astype(z.dtype)

    def slopes(self, z: Array) -> tuple[Array, dict[str, Array]]:
        return np.zeros_like(z), {}

    def log_mass(self, z: Array, side: int) -> Array:
        return np.log(np.clip((1 - side * z) / 2, 0, 1))

    def standard_random(self, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        return rng.uniform(-1, 1, size)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        return pm.Uniform.dist(mean - scale, mean + scale)
