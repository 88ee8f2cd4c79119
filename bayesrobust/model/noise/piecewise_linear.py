"""A density that is piecewise linear between fixed knots, with Cauchy tails beyond."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesrobust.model.noise.family import Family
from bayesrobust.model.noise.student_t import StudentT
from bayesrobust.numerics.arrays import Array, Tensor

# Separates the knots of two densities being mixed: equal knots would give a triangle of zero width.
_RELATIVE_KNOT_SHIFT = 1e-4


@dataclass(frozen=True, eq=False)
class PiecewiseLinearDensity(Family):
    """A mixture of triangular densities and one Cauchy density, with no sampled parameters.

    Each field may have a leading axis of draws, if the draws use different candidate models.

    Attributes
    ----------
    knots : Tensor of shape (k,)
        Triangle ``j`` has support ``[knots[j], knots[j + 2]]`` and mode ``knots[j + 1]``.
    weights : Tensor of shape (k - 1,)
        The mixture weights of the ``k - 2`` triangles, followed by that of the Cauchy.
    cauchy_scale : Tensor
        The scale of the Cauchy, which is centred at zero.
    """

    knots: Tensor
    weights: Tensor
    cauchy_scale: Tensor

    @property
    def _knot_count(self) -> int:
        shape = self.knots.shape if isinstance(self.knots, np.ndarray) else self.knots.type.shape
        return int(shape[-1])

    def mix_with(
        self, other: PiecewiseLinearDensity, other_weight: float
    ) -> PiecewiseLinearDensity:
        """Approximate the mixture ``(1 - other_weight) * self + other_weight * other``.

        The two Cauchy components merge into one, with the scale of the one with more weight.
        """
        parts = ((self, 1 - other_weight), (other, other_weight))
        knots = np.sort(np.append(self.knots, other.knots * (1 + _RELATIVE_KNOT_SHIFT)))
        knot_densities = sum(
            w * np.interp(knots, part.knots, part._compute_knot_densities()) for part, w in parts
        )
        cauchy_weights = [w * part.weights[-1] for part, w in parts]
        weights = np.append(
            np.asarray(knot_densities)[1:-1] * (knots[2:] - knots[:-2]) / 2, sum(cauchy_weights)
        )
        dominant = other if cauchy_weights[1] > cauchy_weights[0] else self
        return PiecewiseLinearDensity(knots, weights / weights.sum(), dominant.cauchy_scale)

    def _compute_knot_densities(self) -> Tensor:
        """Compute the density of the weighted triangles at each knot."""
        peaks = 2 * self.weights[:-1] / (self.knots[2:] - self.knots[:-2])
        return peaks @ np.eye(self._knot_count)[1:-1]

    def log_density(
        self, y: Tensor, mean: Tensor, scale: Tensor, interp: Any = np.interp
    ) -> Tensor:
        if isinstance(self.knots, np.ndarray) and self.knots.ndim > 1:
            return self._evaluate_by_candidate(PiecewiseLinearDensity.log_density, y, mean, scale)
        z = (y - mean) / scale
        cauchy_part = (
            self.weights[-1] / (np.pi * self.cauchy_scale) / (1 + np.square(z / self.cauchy_scale))
        )
        return np.log((interp(z, self.knots, self._compute_knot_densities()) + cauchy_part) / scale)

    def log_tail(self, y: Array, mean: Array, scale: Array, side: int) -> Array:
        if self.knots.ndim > 1:
            return self._evaluate_by_candidate(
                PiecewiseLinearDensity.log_tail, y, mean, scale, side
            )
        # Reflect for the upper tail, to avoid the cancellation in 1 - CDF.
        knots, knot_densities = -side * self.knots[::-side], self._compute_knot_densities()[::-side]
        z = np.clip(-side * (y - mean) / scale, knots[0], knots[-1])
        areas = np.append(
            0, np.cumsum(np.diff(knots) * (knot_densities[1:] + knot_densities[:-1]) / 2)
        )
        k = np.searchsorted(knots, z, side="right") - 1
        triangle_part = (
            areas[k]
            + (z - knots[k]) * (knot_densities[k] + np.interp(z, knots, knot_densities)) / 2
        )
        cauchy_part = np.exp(StudentT(1).log_tail(y, mean, scale * self.cauchy_scale, side))
        return np.log(triangle_part + self.weights[-1] * cauchy_part)

    def _evaluate_by_candidate(
        self, method: Any, y: Array, mean: Array, scale: Array, *args: int
    ) -> Array:
        """Evaluate ``method`` for fields that vary by draw, once per distinct candidate model."""
        mean, scale, _ = np.broadcast_arrays(mean, scale, y)
        # The Cauchy weight and the first knot identify a candidate model.
        keys = self.weights[:, -1] + 1j * self.knots[:, 0]
        _, first_draws, candidate_indices = np.unique(keys, return_index=True, return_inverse=True)
        result = np.empty(mean.shape)
        for k, first_draw in enumerate(first_draws):
            is_selected = candidate_indices == k
            fields = (field[first_draw] for field in self.get_field_values().values())
            result[is_selected] = method(
                PiecewiseLinearDensity(*fields), y, mean[is_selected], scale[is_selected], *args
            )
        return result

    def random(
        self, mean: Array, scale: Array, rng: np.random.Generator, size: tuple[int, ...]
    ) -> Array:
        uniform = rng.random(size)
        cumulative_weights = np.cumsum(np.atleast_2d(self.weights)[:, :-1], axis=1)
        k = np.sum([uniform > threshold[:, None] for threshold in cumulative_weights.T], axis=0)
        triangle_index = np.minimum(k, self._knot_count - 3)
        knots = np.atleast_2d(self.knots)
        lower, peak, upper = (np.take_along_axis(knots, triangle_index + j, 1) for j in range(3))
        triangle_part = rng.triangular(lower, peak, upper)
        cauchy_part = self.cauchy_scale * rng.standard_cauchy(size)
        return mean + scale * np.where(k < cumulative_weights.shape[1], triangle_part, cauchy_part)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        def build_distribution(
            mean: Tensor,
            scale: Tensor,
            knots: Tensor,
            weights: Tensor,
            cauchy_scale: Tensor,
            size: Any,
        ) -> Tensor:
            zeros = pt.zeros_like(mean + scale)
            k = pm.Categorical.dist(zeros[..., None] + weights, size=size)
            last_triangle = self._knot_count - 3
            lower, peak, upper = (knots.ravel()[pt.minimum(k, last_triangle) + j] for j in range(3))
            triangle_part = pm.Triangular.dist(lower=lower, c=peak, upper=upper)
            return mean + scale * pt.switch(
                k > last_triangle, pm.Cauchy.dist(0 * triangle_part, cauchy_scale), triangle_part
            )

        def logp(
            y: Tensor,
            mean: Tensor,
            scale: Tensor,
            knots: Tensor,
            weights: Tensor,
            cauchy_scale: Tensor,
        ) -> Tensor:
            family = PiecewiseLinearDensity(knots.ravel(), weights.ravel(), cauchy_scale)
            return family.log_density(y, mean, scale, pt.interp)

        return pm.CustomDist.dist(
            mean,
            scale,
            self.knots,
            self.weights,
            self.cauchy_scale,
            dist=build_distribution,
            logp=logp,
            signature="(),(),(j),(k),()->()",
            class_name="PiecewiseLinearDensity",
        )
