"""The base class for location-scale families with analytic derivatives."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bayesrobust.model.noise.family import Family
from bayesrobust.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class LocationScale(Family):
    """A family defined by the density of ``z = (y - mean) / scale``, with analytic derivatives.

    The abstract methods and `pdf` take NumPy arrays and bypass automatic differentiation, for
    speed. `log_pdf` and `pdf` may overwrite ``z``.
    """

    @abstractmethod
    def log_pdf(self, z: Array) -> Array:
        """Compute the log density of ``z``."""

    def pdf(self, z: Array, factor: Array) -> Array:
        """Compute ``factor`` times the density of ``z``."""
        log_pdf = self.log_pdf(z)
        return multiply_in_place(np.exp(log_pdf, out=log_pdf), factor)

    @abstractmethod
    def slopes(self, z: Array) -> tuple[Array, dict[str, Array]]:
        """Compute ``-d log_pdf / dz``, and ``d log_pdf / d field`` for each estimated field."""

    @abstractmethod
    def log_mass(self, z: Array, side: int) -> Array:
        """Compute the log CDF (``side=-1``) or log survival function (``side=+1``) at ``z``.

        The result must stay accurate far into the tail.
        """

    @abstractmethod
    def standard_random(self, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        """Draw values of ``z``."""

    def log_density(self, y: Array, mean: Array, scale: Array) -> Array:
        return self.log_pdf((y - mean) / scale) - np.log(scale)

    def log_tail(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        return self.log_mass((y - mean) / scale, side)

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        return mean + scale * self.standard_random(rng, size)


def multiply_in_place(array: Array, factor: Array) -> Array:
    """Multiply ``array`` by ``factor``, in place unless broadcasting adds a dimension."""
    has_result_shape = array.ndim == 2 or np.ndim(factor) < 2
    return np.multiply(factor, array, out=array if has_result_shape else None)
