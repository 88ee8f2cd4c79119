"""The weighted component of a mixture density."""

from dataclasses import dataclass

from bayesrobust.model.noise.family import Family
from bayesrobust.numerics.arrays import Array, Tensor


@dataclass(slots=True)
class Component:
    """One term of a row's mixture density: ``weight`` times the density of ``family``.

    Attributes
    ----------
    family : Family
    scale, weight : Tensor
        The scale passed to ``family``, and the mixture weight.
    loc : Tensor, optional
        The offset from the row's mean, or the location itself if ``is_background``.
    is_background : bool
        Whether the location is independent of the row's mean.
    cached_density : array, optional
        The precomputed density of each row, or the tail probability of a censored row. Valid only
        if the component has no estimated parameter other than ``weight``.
    """

    family: Family
    scale: Tensor
    weight: Tensor = 1.0
    loc: Tensor = None
    is_background: bool = False
    cached_density: Array | None = None

    def get_location(self, mean: Tensor) -> Tensor:
        """Return the location of the component for rows with the given ``mean``."""
        if self.is_background:
            return self.loc
        return mean if self.loc is None else mean + self.loc
