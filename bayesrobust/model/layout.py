"""The unconstrained vector that holds every parameter for optimizers and samplers."""

from collections.abc import Mapping, Sequence

import numpy as np

from bayesrobust.errors import InputError
from bayesrobust.model.parameters import CACHE_KEY_PREFIX, Parameter, Values
from bayesrobust.numerics.arrays import Array, Tensor, split_row_blocks

MAX_PARAMETERS = 3000  # excluding group effects, which need no dense matrix
MAX_EFFECTS = 60_000  # limit on the total number of group effects
_BLOCK_CELLS = 2**20  # approximate number of array elements transformed at a time


class Layout:
    """Maps named parameters to and from slices of the unconstrained vector ``theta``."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = list(parameters)
        ends = np.cumsum([parameter.size for parameter in parameters]).tolist()
        self.slices = {
            p.name: slice(end - p.size, end) for p, end in zip(parameters, ends, strict=True)
        }
        self._stage_order = sorted(parameters, key=lambda parameter: parameter.stage)
        self.size: int = ends[-1]
        self.is_per_level = np.repeat(
            [p.is_per_level for p in parameters], [p.size for p in parameters]
        )
        if (count := self.size - self.is_per_level.sum()) > MAX_PARAMETERS:
            largest = max(parameters, key=lambda p: 0 if p.is_per_level else p.size)
            raise InputError(
                f"The model has {count:,} parameters ({largest.size:,} in {largest.name!r}), "
                f"and the limit is {MAX_PARAMETERS:,}. Use fewer columns, or integrate per-row "
                "parameters out."
            )

    def constrain(self, theta: Tensor) -> tuple[Values, list[Tensor]]:
        """Return the constrained values at ``theta``, and the summands of the log Jacobian."""
        values: Values = {}
        log_jacobians = []
        for parameter in self._stage_order:
            indices = self.slices[parameter.name]
            u = theta[..., indices] if parameter.size != 1 else theta[..., indices.start, None]
            log_jacobians.append(parameter.constrain(u, values))
        values = {k: v for k, v in values.items() if not k.startswith(CACHE_KEY_PREFIX)}
        return values, log_jacobians

    def compute_log_priors(self, values: Values) -> list[Tensor]:
        """Compute the summands of the log prior, to be summed over the list and the last axis."""
        return [parameter.log_prior(values) for parameter in self.parameters]

    def split_values(self, constrained: Array) -> Values:
        """Split ``constrained``, of shape (..., size), into values by parameter name."""
        return {name: constrained[..., indices] for name, indices in self.slices.items()}

    def compute_start_point(self, values: Values) -> Array:
        """Clip ``values`` to the support of the priors, and convert them to one ``theta``."""
        constrained = [
            p.clip_to_support(np.broadcast_to(np.asarray(values[p.name], float), p.size))
            for p in self.parameters
        ]
        return self.to_theta(np.concatenate(constrained)[None])[0]

    def concatenate_values(self, values: Values) -> Array:
        """Invert `split_values`."""
        return np.concatenate([values[name] for name in self.slices], axis=-1)

    def to_constrained(self, theta: Array) -> Array:
        """Convert ``theta``, of shape (draws, size), to the user's units in the same order."""
        constrained = np.empty_like(theta)
        for draws in self._split_draws(theta):
            constrained[draws] = self.concatenate_values(self.constrain(theta[draws])[0])
        return constrained

    def to_theta(self, constrained: Array) -> Array:
        """Invert `to_constrained`. Values outside their support give non-finite results."""
        theta = np.empty_like(constrained)
        with np.errstate(all="ignore"):
            for draws in self._split_draws(constrained):
                values: Values = {}
                for parameter in self._stage_order:
                    block = draws, self.slices[parameter.name]
                    theta[block] = parameter.unconstrain(constrained[block], values)
                    parameter.constrain(theta[block], values)
        return theta

    def substitute_values(self, constrained: Array, replacements: Mapping[str, Array]) -> Array:
        """Return ``constrained`` with the parameters in ``replacements`` overwritten, in a copy.

        Random effects that are not replaced keep their conditional z-scores, so they respond to a
        change in the coefficients as their conditional posterior does. With no ``replacements``,
        the result is ``constrained`` itself.
        """
        if not replacements:
            return constrained
        result = constrained.copy()
        for name, value in replacements.items():
            result[:, self.slices[name]] = value
        dependents = [p for p in self._stage_order if p.stage > 0 and p.name not in replacements]
        if not dependents:
            return result
        for draws in self._split_draws(constrained):
            theta, values = self.to_theta(constrained[draws]), self.split_values(result[draws])
            for parameter in dependents:
                parameter.constrain(theta[:, self.slices[parameter.name]], values)
            result[draws] = self.concatenate_values(values)
        return result

    def _split_draws(self, draws: Array) -> list[slice]:
        return split_row_blocks(len(draws), 1 + _BLOCK_CELLS // self.size)
