"""The shape parameter of a family that tends to the Poisson or binomial as that shape grows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesrobust.model.parameters import LINEAR_STEP_LIMIT, Parameter, Values
from bayesrobust.numerics.arrays import Array, Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class ExcessDispersion(Parameter):
    """A shape that multiplies the variance of a typical row by ``1 + unit / shape``.

    It is sampled as ``u``, where the log of that factor is ``resolution * softplus(u)``. Without
    overdispersion, the posterior of ``log(shape)`` is a plateau that ends in a cliff, on which HMC
    diverges. ``u`` is that log on the plateau, and a z-score of the log variance ratio beyond it.
    """

    step_limit = LINEAR_STEP_LIMIT

    unit: float
    resolution: float

    @classmethod
    def from_parameter(cls, parameter: Parameter, unit: float, row_count: int) -> Self:
        standard_error = (2 / row_count) ** 0.5  # of a log variance
        return cls(parameter.name, parameter.prior, unit=unit, resolution=standard_error)

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        softplus = (u + np.abs(u)) / 2 + np.log1p(np.exp(-np.abs(u)))
        log_ratio = self.resolution * softplus
        excess = np.expm1(log_ratio)
        values[self.name] = self.unit / excess
        log_constant = float(np.log(self.unit * self.resolution))
        return log_constant + log_ratio - 2 * np.log(excess) + u - softplus

    def unconstrain(self, x: Array, values: Values) -> Array:
        softplus = np.log1p(self.unit / x) / self.resolution
        return softplus + np.log(-np.expm1(-softplus))
