"""The sinh-arcsinh family (Jones and Pewsey 2009), standardized to mean 0 and variance 1."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayesrobust.model.noise.location_scale import LocationScale, multiply_in_place
from bayesrobust.model.noise.normal import INVERSE_SQRT_TWO_PI, log_ndtr
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI

SKEW_SD = 0.5  # the standard deviation of the default Normal prior on skew
# Bounds |skew|. More skew gives one steep tail and a narrow peak, which can overfit a few rows.
MAX_SKEW = 1.5
TAIL_PRIOR_BETA = 3.0  # the default prior on tail is Beta(1, TAIL_PRIOR_BETA)

# Trapezoid rule with step 0.2, for expectations over |arcsinh(u)| where u is standard Normal.
_NODES = np.arange(0.1, 2.8, 0.2)
_WEIGHTS = (0.4 * np.cosh(_NODES) * np.exp(-0.5 * np.sinh(_NODES) ** 2 - LOG_SQRT_TWO_PI))[:, None]


@dataclass(frozen=True, eq=False)
class SinhArcsinh(LocationScale):
    """The distribution of ``z``, defined through a standard Normal ``u`` by::

        offset + stretch * z = sinh((1 + tail) * arcsinh(u) + skew)

    ``tail=0`` gives Normal tails, and ``tail=1`` exponential tails. ``offset`` and ``stretch`` are
    the mean and standard deviation of the right-hand side, as computed by `from_shape`.
    """

    skew: Tensor = 0.0
    tail: Tensor = 0.0
    offset: Tensor = 0.0
    stretch: Tensor = 1.0

    @classmethod
    def from_shape(cls, skew: Tensor, tail: Tensor) -> Self:
        """Build the distribution with mean 0 and variance 1, using quadrature for the moments."""
        cosh_at_nodes = np.cosh((1 + tail) * _NODES)
        mean = np.sinh(skew) * (cosh_at_nodes @ _WEIGHTS)
        second_moment = (
            0.5 * np.cosh(2 * skew) * ((2 * np.square(cosh_at_nodes) - 1) @ _WEIGHTS) - 0.5
        )
        return cls(skew, tail, mean, np.sqrt(second_moment - np.square(mean)))

    def parameters(self, priors: UserPriors) -> list[Parameter]:
        return [
            priors.scalar(
                "skew", Prior("Normal", mu=0.0, sigma=SKEW_SD, lower=-MAX_SKEW, upper=MAX_SKEW)
            ),
            priors.scalar("tail", Prior("Beta", alpha=1.0, beta=TAIL_PRIOR_BETA)),
        ]

    def compute_derived_values(self, values: Values) -> Values:
        return self.from_shape(values["skew"], values["tail"]).get_field_values()

    def _invert_transform(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Compute ``x = offset + stretch * z`` and ``w = arcsinh(u)``."""
        x = self.offset + self.stretch * z
        return x, (np.arcsinh(x) - self.skew) / (1 + self.tail)

    def log_pdf(self, z: Tensor) -> Tensor:
        x, w = self._invert_transform(z)
        u_squared = np.square(np.sinh(w))
        constant = np.log(self.stretch / (1 + self.tail)) - LOG_SQRT_TWO_PI
        return 0.5 * (np.log1p(u_squared) - np.log1p(np.square(x)) - u_squared) + constant

    def pdf(self, z: Array, factor: Array) -> Array:
        power = 1 / (1 + self.tail)
        x = multiply_in_place(z, self.stretch)
        x += self.offset
        np.clip(x, -1e6, 1e6, out=x)  # prevents overflow; the density is negligible there
        root = np.square(x)
        root += 1
        # With r = sqrt(1 + x**2), (r + 1 + x) / (r + 1 - x) equals x + r = exp(arcsinh(x)), but
        # avoids cancellation for negative x. In-place steps then turn it into exp(w).
        buffer = np.sqrt(root, out=root) + 1
        exp_w = buffer + x
        exp_w /= np.subtract(buffer, x, out=buffer)
        np.log(exp_w, out=exp_w)
        exp_w -= self.skew
        exp_w *= power
        exp_minus_w = np.divide(1, np.exp(exp_w, out=exp_w), out=x)
        density = np.divide(np.add(exp_w, exp_minus_w, out=buffer), root, out=root)
        exp_w -= exp_minus_w
        exp_w *= exp_w
        exp_w *= -0.125
        density *= np.exp(exp_w, out=exp_w)
        density *= self.stretch * power * (INVERSE_SQRT_TWO_PI / 2)
        return multiply_in_place(density, factor)

    def slopes(self, z: Array) -> tuple[Array, dict[str, Array]]:
        z, power = np.clip(z, -1e8, 1e8), 1 / (1 + self.tail)
        x = self.offset + self.stretch * z
        root = np.sqrt(1 + x * x)
        w = (np.copysign(np.log(np.abs(x) + root), x) - self.skew) * power
        exp_w = np.exp(w)
        exp_minus_w = 1 / exp_w
        two_sinh_w = exp_w - exp_minus_w
        skew_gradient = (
            two_sinh_w * two_sinh_w * two_sinh_w / (exp_w + exp_minus_w) * (0.25 * power)
        )
        x_score = (skew_gradient + x / root) / root
        return x_score * self.stretch, {
            "skew": skew_gradient,
            "tail": skew_gradient * w - power,
            "offset": -x_score,
            "stretch": 1 / self.stretch - x_score * z,
        }

    def log_mass(self, z: Array, side: int) -> Array:
        return log_ndtr(-side * np.sinh(self._invert_transform(z)[1]))

    def transform_normal_score(self, score: Tensor) -> Tensor:
        """Map a standard Normal ``score`` to the value of ``z`` at the same quantile."""
        x = np.sinh((1 + self.tail) * np.arcsinh(score) + self.skew)
        return (x - self.offset) / self.stretch

    def standard_random(self, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        return self.transform_normal_score(rng.standard_normal(size))

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        def build_distribution(mean: Tensor, scale: Tensor, *shape_and_size: Any) -> Tensor:
            *shape, size = shape_and_size
            score = pm.Normal.dist(0 * (mean + scale), size=size)
            return mean + scale * SinhArcsinh(*shape).transform_normal_score(score)

        def logp(y: Tensor, mean: Tensor, scale: Tensor, *shape: Tensor) -> Tensor:
            return SinhArcsinh(*shape).log_density(y, mean, scale)

        shape = self.get_field_values().values()
        return pm.CustomDist.dist(
            mean, scale, *shape, dist=build_distribution, logp=logp, class_name="SinhArcsinh"
        )

    def build_pymc_log_tail(self, y: Array, mean: Tensor, scale: Tensor, side: int) -> Tensor:
        import pymc as pm

        _, w = self._invert_transform((y - mean) / scale)
        return pm.logcdf(pm.Normal.dist(), -side * np.sinh(w))
