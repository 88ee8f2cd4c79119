"""The mixture density of a block of rows under a batch of draws: the innermost loop of a fit.

Arrays have shape (draws, rows), or broadcast to it. ``side`` is 0 for uncensored rows, -1 for
upper limits and +1 for lower limits.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesrobust.model.columns import LIKELIHOOD_WEIGHT, Columns
from bayesrobust.model.noise import Component, LocationScale
from bayesrobust.numerics.arrays import Array, Tensor, sum_logs, sum_rows
from bayesrobust.numerics.tape import TapedArray, strip_tape

# Below these densities, components are summed on the log scale to avoid underflow.
_MIN_SAFE_DENSITY = {np.dtype(np.float32): 1e-35, np.dtype(np.float64): 1e-300}
_DIFFERENCE_STEP = 1e-5  # relative finite-difference step for shape parameters


class RowDensity:
    """A mixture evaluated at the response. The first of ``components`` is the inliers'.

    ``mean`` and the components' parameters may be `TapedArray` instances. Log densities are
    multiplied by the column `LIKELIHOOD_WEIGHT`, if there is one.
    """

    def __init__(
        self, components: Sequence[Component], mean: Tensor, columns: Columns, side: int = 0
    ) -> None:
        self._side, self._is_taped = side, type(mean) is TapedArray
        self._row_weights = columns.get(LIKELIHOOD_WEIGHT)
        fused_flags = [
            isinstance(c.family, LocationScale) and c.cached_density is None for c in components
        ]
        residual = columns["y"] - strip_tape(mean) if any(fused_flags) else None
        self._terms = [
            _FusedComponent(c, mean, columns["observed"] if c.is_background else residual, side)
            if is_fused
            else _GenericComponent(c, mean, columns, side)
            for c, is_fused in zip(components, fused_flags, strict=True)
        ]

    def log_density(self) -> Array:
        """Compute the log density of each row under each draw."""
        density = self._compute_density()
        result = self._sum_on_log_scale()[0] if density is None else np.log(density, out=density)
        return result if self._row_weights is None else result * self._row_weights

    def compute_outlier_probability(self) -> Array:
        """Compute the outlier components' total responsibility for each row under each draw."""
        if (sums := self._sum_on_linear_scale()) and _is_above_underflow(sums[1]):
            return sums[0] / sums[1]
        log_density, terms = self._sum_on_log_scale()
        return -np.expm1(terms[0] - log_density)

    def sum_log_density(self) -> Array:
        """Sum the log density over rows, and accumulate the gradients of taped inputs."""
        if self._row_weights is not None:
            log_density, log_terms = self._sum_on_log_scale()
            total, responsibilities = log_density @ self._row_weights, [self._row_weights]
            if not self._is_taped:
                return total
            if len(log_terms) > 1:
                responsibilities = [np.exp(t - log_density) * self._row_weights for t in log_terms]
        elif self._is_taped:
            total, responsibilities = self._compute_responsibilities()
        else:
            density = self._compute_density()
            return sum_rows(self._sum_on_log_scale()[0]) if density is None else sum_logs(density)
        for term, responsibility in zip(self._terms, responsibilities, strict=True):
            if type(term.weight) is TapedArray:
                # A weight that has underflowed has zero responsibility, and so zero gradient.
                _add_gradient(term.weight, responsibility, 1 / np.maximum(term.weight.value, 1e-30))
            term.accumulate_gradients(responsibility)
        return total

    def _compute_density(self) -> Array | None:
        """Compute the mixture density; return None if the log scale is required."""
        sums = self._sum_on_linear_scale()
        # float32 is selected only where underflow implies a draw of negligible density.
        if sums and (sums[1].dtype == np.float32 or _is_above_underflow(sums[1])):
            return sums[1]
        return None

    def _sum_on_linear_scale(self) -> tuple[Array, Array] | None:
        """Compute the outlier and total densities; return None if the log scale is required."""
        if self._side or len(self._terms) == 1:
            return None
        inlier, first, *others = self._terms
        outliers = first.density()
        for term in others:
            density = term.density()
            outliers = np.add(
                outliers, density, out=density if density.ndim >= outliers.ndim else None
            )
        total = inlier.density()
        total += outliers
        return outliers, total

    def _compute_responsibilities(self) -> tuple[Array, list[Any]]:
        """Compute the log density summed over rows, and each component's responsibilities."""
        if self._side == 0 and len(self._terms) > 1:
            terms = [term.density() for term in self._terms]
            total = sum(terms[1:], terms[0])
            if _is_above_underflow(total):
                inverse = 1 / total
                return sum_logs(total), [term * inverse for term in terms]
        log_density, log_terms = self._sum_on_log_scale()
        if len(log_terms) == 1:
            return sum_rows(log_density), [1.0]
        return sum_rows(log_density), [np.exp(term - log_density) for term in log_terms]

    def _sum_on_log_scale(self) -> tuple[Array, list[Array]]:
        """Compute the log density by log-sum-exp, and each weighted component's log density."""
        terms = [term.log_density() for term in self._terms]
        if len(terms) == 1:
            return terms[0], terms
        largest = terms[0]
        for term in terms[1:]:
            largest = np.maximum(largest, term)
        return largest + np.log(sum(np.exp(term - largest) for term in terms)), terms


class _GenericComponent:
    """A weighted component of any family, differentiated by the tape."""

    def __init__(self, component: Component, mean: Tensor, columns: Columns, side: int) -> None:
        self.weight, self._side = component.weight, side
        self._cached_density = component.cached_density
        self._family, self._is_taped = component.family, type(mean) is TapedArray
        if self._cached_density is None:
            location = component.get_location(columns["baseline"] + mean)
            self._arguments = columns["observed"], location, component.scale

    @cached_property
    def _log_density(self) -> Tensor:
        if self._side:
            return self._family.log_tail(*self._arguments, self._side)
        return self._family.log_density(*self._arguments)

    def density(self) -> Array:
        if self._cached_density is not None:
            unweighted = self._cached_density
        elif self._is_taped:
            unweighted = np.exp(strip_tape(self._log_density))
        else:
            unweighted = self._family.density(*self._arguments)
        return strip_tape(self.weight) * unweighted

    def log_density(self) -> Array:
        unweighted = (
            strip_tape(self._log_density)
            if self._cached_density is None
            else np.log(self._cached_density)
        )
        return unweighted + np.log(strip_tape(self.weight), dtype=unweighted.dtype)

    def accumulate_gradients(self, responsibility: Any) -> None:
        if self._cached_density is None and type(self._log_density) is TapedArray:
            self._log_density.add_gradient(responsibility * np.ones_like(self._log_density.value))


class _FusedComponent:
    """A weighted location-scale component, evaluated by fused kernels with analytic gradients."""

    def __init__(self, component: Component, mean: Tensor, x: Any, side: int) -> None:
        self._component, self._mean, self._x, self._side = component, mean, x, side
        self.weight, self._inverse_scale = component.weight, 1 / strip_tape(component.scale)
        self._family: Any = component.family
        self._taped_parameters = {
            k: v for k, v in vars(self._family).items() if type(v) is TapedArray
        }
        if self._taped_parameters:
            self._family = replace(
                self._family, **{k: v.value for k, v in self._taped_parameters.items()}
            )

    def _compute_z(self) -> Array:
        if self._component.loc is None:
            return self._x * self._inverse_scale
        z = self._x - strip_tape(self._component.loc)
        z *= self._inverse_scale
        return z

    def density(self) -> Array:
        return self._family.pdf(self._compute_z(), strip_tape(self.weight) * self._inverse_scale)

    def log_density(self) -> Array:
        z, weight = self._compute_z(), strip_tape(self.weight)
        if self._side:
            return self._family.log_mass(z, self._side) + np.log(weight)
        return self._family.log_pdf(z) + np.asarray(np.log(weight * self._inverse_scale), z.dtype)

    def accumulate_gradients(self, responsibility: Any) -> None:
        component, side, inverse_scale = self._component, self._side, self._inverse_scale
        is_estimated = TapedArray in (type(component.scale), type(component.loc))
        if component.is_background and not is_estimated:
            return
        z = self._compute_z()
        # `psi` is minus the derivative of the row's log density with respect to z.
        psi, shape_gradients = self._differentiate_log_tail(z) if side else self._family.slopes(z)
        psi = responsibility * psi
        if type(component.scale) is TapedArray:
            log_scale_gradient = psi * z
            if not side:
                log_scale_gradient -= responsibility
            _add_gradient(component.scale, log_scale_gradient, inverse_scale)
        if type(component.loc) is TapedArray:
            _add_gradient(component.loc, psi, inverse_scale)
        for name, parameter in self._taped_parameters.items():
            _add_gradient(parameter, responsibility * shape_gradients[name], 1.0)
        if not component.is_background:
            psi *= inverse_scale
            self._mean.add_gradient(psi)

    def _differentiate_log_tail(self, z: Array) -> tuple[Array, dict[str, Array]]:
        """Differentiate a censored row's log tail probability, as `LocationScale.slopes` does."""
        family, side, shape_gradients = self._family, self._side, {}
        for name, parameter in self._taped_parameters.items():
            step = _DIFFERENCE_STEP * np.maximum(np.abs(parameter.value), 1.0, dtype=float)
            above, below = (
                replace(family, **{name: parameter.value + h}).log_mass(z.astype(float), side)
                for h in (step, -step)
            )
            shape_gradients[name] = (above - below) / (2 * step)
        return side * np.exp(family.log_pdf(z.copy()) - family.log_mass(z, side)), shape_gradients


def _is_above_underflow(density: Array) -> bool:
    return bool(density.min() > _MIN_SAFE_DENSITY[density.dtype])


def _add_gradient(target: TapedArray, per_row: Array, factor: Any) -> None:
    """Add ``per_row * factor`` to the gradient of ``target``.

    If ``target`` has one value per draw, sum over rows before multiplying.
    """
    if target.value.shape[-1] == 1 and np.shape(factor)[-1:] in ((), (1,)):
        per_row = sum_rows(per_row)[:, None]
    target.add_gradient(per_row * factor)
