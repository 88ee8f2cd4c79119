"""The distribution of random effects: a multivariate Normal with Student-t contamination."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_ndtr

from bayesrobust.model.outlier_bound import compute_outlier_bound
from bayesrobust.model.parameters import Parameter, Values, to_variable_name
from bayesrobust.model.serial import Serial
from bayesrobust.numerics import triangular
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI, t_log_pdf
from bayesrobust.numerics.scale import compute_mad_about_zero
from bayesrobust.numerics.tape import log_add_exp, normal_cdf
from bayesrobust.numerics.triangular import LowerTriangle

# For each effect, the name of its correlation with each earlier one; "" where there is none.
type CorrelationNames = tuple[tuple[str, ...], ...]
_NEGLIGIBLE_FRACTION = 1e-30  # replaces zero, whose log would make the gradient non-finite
_NEWTON_ITERATIONS = 7  # to invert the transform of PopulationSd
# Without an outlier component, the MAD of the z-scores is multiplied by 1 + this / levels.
_MAD_SMALL_SAMPLE_CORRECTION = 4


def _build_correlation_rows(names: CorrelationNames, values: Values) -> list[list[Tensor]]:
    """Build the lower triangle of the correlation matrix, including its unit diagonal."""
    return [[*(values[name] if name else 0.0 for name in row), 1.0] for row in names]


@dataclass(frozen=True, eq=False, kw_only=True)
class PopulationSd(Parameter):
    """A random effect's standard deviation, sampled as ``u``.

    ``sd = prior.lower + resolution * Phi(u) * exp(u / 2)``, where ``resolution`` is the distance
    from the lower bound that the data can resolve. Far from the bound this is a log transform.
    Near it, the posterior of ``u`` has a Normal tail instead of an exponential one. A prior with
    a finite upper bound uses the transform of `Parameter`.
    """

    resolution: float

    @property
    def stage(self) -> int:
        return -1

    @property
    def _is_unbounded_above(self) -> bool:
        return self.prior.upper == np.inf

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        if not self._is_unbounded_above:
            return super().constrain(u, values)
        cdf, unit = normal_cdf(u), self.resolution * np.exp(u / 2)
        values[self.name] = self.prior.lower + unit * cdf
        return np.log(unit * (cdf / 2 + np.exp(-0.5 * u * u - LOG_SQRT_TWO_PI)))

    def unconstrain(self, x: Array, values: Values) -> Array:
        if not self._is_unbounded_above:
            return super().unconstrain(x, values)
        target = np.log((x - self.prior.lower) / self.resolution)
        u = np.maximum(2 * target, -np.sqrt(2 * np.abs(target)))
        for _ in range(_NEWTON_ITERATIONS):  # Newton's method on a concave function
            log_cdf = log_ndtr(u)
            derivative = 0.5 + np.exp(-0.5 * u * u - LOG_SQRT_TWO_PI - log_cdf)
            u = u - (log_cdf + u / 2 - target) / derivative
        return u


@dataclass(frozen=True, eq=False, kw_only=True)
class Correlation(Parameter):
    """The correlation of effects ``i < j``, parameterized by their partial correlation.

    ``prior`` applies to the partial correlation given the effects before ``i``.
    ``correlation_names`` holds the rows of effects 0 to ``i``, followed by the row of ``j``
    restricted to the effects before ``i``.
    """

    correlation_names: CorrelationNames

    @property
    def stage(self) -> int:
        return -1

    def _compute_feasible_interval(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return the midpoint and half-width of the values that give a positive definite matrix."""
        *leading_rows, last_row = _build_correlation_rows(self.correlation_names, values)
        *_, first, second = triangular.cholesky([*leading_rows, last_row[:-1]])
        half_width = np.sqrt(1 - triangular.dot(second, second)) * first[-1]
        return triangular.dot(first, second), half_width

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        midpoint, half_width = self._compute_feasible_interval(values)
        partial, log_jacobian = self.prior.constrain(u)
        values[self.name] = midpoint + half_width * partial
        return log_jacobian + np.log(half_width)

    def unconstrain(self, x: Array, values: Values) -> Array:
        midpoint, half_width = self._compute_feasible_interval(values)
        return self.prior.unconstrain((x - midpoint) / half_width)

    def log_prior(self, values: Values) -> Tensor:
        midpoint, half_width = self._compute_feasible_interval(values)
        partial = (values[self.name] - midpoint) / half_width
        return self.prior.log_density(partial) - np.log(half_width)

    def to_pymc(self, values: Values) -> Tensor:
        import pymc as pm

        if not any(self.correlation_names[-1]):
            return super().to_pymc(values)
        midpoint, half_width = self._compute_feasible_interval(values)
        return pm.Uniform(to_variable_name(self.name), midpoint - half_width, midpoint + half_width)


@dataclass(frozen=True, eq=False)
class OutlyingLevels(Serial):
    """The distribution of outlying levels, which have prior probability ``fraction``.

    Their effects are ``cholesky_factor @ t``, for independent Student-t variables ``t`` with
    ``nu`` degrees of freedom. These fields are fixed, so an outlying level does not inflate the
    population variance. Levels marked by ``is_in_tail`` lie within the population's log-normal
    tail and are treated as inliers.

    This is not a `Contamination`, whose components are univariate terms of a row's likelihood. It
    is part of the prior on a vector of parameters, and its ``fraction`` is not estimated.
    """

    fraction: float
    nu: float
    cholesky_factor: Array
    is_in_tail: Array | None = None

    def get_fractions(self, levels: Array | slice = slice(None)) -> Array | float:
        """Return the prior probability that each of ``levels`` is an outlier."""
        if self.is_in_tail is None:
            return self.fraction
        return np.where(self.is_in_tail[levels], _NEGLIGIBLE_FRACTION, self.fraction)

    @property
    def cholesky_rows(self) -> LowerTriangle:
        return [row[: c + 1] for c, row in enumerate(self.cholesky_factor.tolist())]

    def log_density(self, effects: Sequence[Tensor]) -> Tensor:
        log_densities = (
            t_log_pdf(t * t, self.nu) for t in triangular.solve(self.cholesky_rows, effects)
        )
        return sum(
            log_densities, -float(np.log(np.diag(self.cholesky_factor)[: len(effects)]).sum())
        )

    def draw_effects(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return np.tensordot(
            self.cholesky_factor, rng.standard_t(self.nu, (len(self.cholesky_factor), *shape)), 1
        )


@dataclass(frozen=True, eq=False)
class Population(Serial):
    """The joint distribution of one level's effects.

    In the methods, ``effects`` lists one array for each entry of ``sds``. A shorter list selects
    the marginal distribution of the leading effects.
    """

    sds: tuple[PopulationSd, ...]
    correlations: tuple[Correlation, ...]
    correlation_names: CorrelationNames
    outliers: OutlyingLevels | None

    def compute_cholesky(self, values: Values, count: int | None = None) -> LowerTriangle:
        """Compute the Cholesky factor of the covariance of the first ``count`` effects."""
        correlation_cholesky = triangular.cholesky(
            _build_correlation_rows(self.correlation_names[:count], values)
        )
        return [
            [triangular.dot([entry], [values[sd.name]]) for entry in row]
            for sd, row in zip(self.sds, correlation_cholesky, strict=False)
        ]

    def compute_precision(self, values: Values) -> LowerTriangle:
        L, q = self.compute_cholesky(values), len(self.sds)
        columns = [triangular.solve(L, unit) for unit in np.eye(q).tolist()]
        return [[triangular.dot(columns[c], columns[d]) for d in range(c + 1)] for c in range(q)]

    def _compute_component_log_densities(
        self, values: Values, effects: Sequence[Tensor], levels: Array | slice = slice(None)
    ) -> list[Tensor]:
        """Compute log(weight * density) by level, for the inlier and any outlier component."""
        L = self.compute_cholesky(values, len(effects))
        z = triangular.solve(L, effects)
        log_normalizer = sum((np.log(row[-1]) for row in L), len(z) * LOG_SQRT_TWO_PI)
        if (outliers := self.outliers) is None:
            return [-0.5 * triangular.dot(z, z) - log_normalizer]
        fractions = outliers.get_fractions(levels)
        outlier = outliers.log_density(effects) + np.log(fractions)
        return [-0.5 * triangular.dot(z, z) - (log_normalizer - np.log1p(-fractions)), outlier]

    def log_density(
        self, values: Values, effects: Sequence[Tensor], levels: Array | slice = slice(None)
    ) -> Tensor:
        inlier, *outlier = self._compute_component_log_densities(values, effects, levels)
        return log_add_exp(inlier, *outlier) if outlier else inlier

    def compute_outlier_probability(self, values: Values, effects: Sequence[Array]) -> Array:
        """Compute outlier probabilities, of shape (draws, levels).

        Without an outlier component, return booleans: whether the level's largest robust z-score
        exceeds a simultaneous Normal bound.
        """
        inlier, *outlier = self._compute_component_log_densities(values, effects)
        if outlier:
            return expit(outlier[0] - inlier)
        z = np.abs(triangular.solve(self.compute_cholesky(values), effects))
        effect_count, _, level_count = z.shape
        # Rescale by the MAD: an outlier inflates the fitted variance, which would mask it.
        robust_sd = compute_mad_about_zero(z) * (1 + _MAD_SMALL_SAMPLE_CORRECTION / level_count)
        z /= np.minimum(robust_sd, 1.0)[..., None]
        return z.max(axis=0) > compute_outlier_bound(effect_count * level_count)

    def draw_effects(self, values: Values, count: int, rng: np.random.Generator) -> list[Array]:
        """Draw the effects of ``count`` new inlier levels for each draw in ``values``."""
        z = rng.standard_normal((len(self.sds), len(values[self.sds[0].name]), count))
        return [triangular.dot(row, list(z)) for row in self.compute_cholesky(values)]

    def to_pymc(
        self, name: str, values: Values, earlier_effects: Sequence[Tensor], dims: Any
    ) -> Tensor:
        """Create the PyMC variable of the next effect, conditional on ``earlier_effects``."""
        import pymc as pm
        import pytensor.tensor as pt

        def compute_conditional(L: LowerTriangle) -> dict[str, Tensor]:
            row = L[len(earlier_effects)]
            return {
                "mu": triangular.dot(row, triangular.solve(L, earlier_effects)),
                "sigma": row[-1],
            }

        inlier = compute_conditional(self.compute_cholesky(values, len(earlier_effects) + 1))
        if (outliers := self.outliers) is None:
            return pm.Normal(name, **inlier, dims=dims)
        fractions = outliers.get_fractions()
        weights = pt.as_tensor(np.stack([1 - fractions, fractions], axis=-1), dtype="float64")
        if earlier_effects:
            log_densities = self._compute_component_log_densities(values, earlier_effects)
            weights = pt.special.softmax(pt.stack(log_densities, -1), -1)
        components = [
            pm.Normal.dist(**inlier),
            pm.StudentT.dist(outliers.nu, **compute_conditional(outliers.cholesky_rows)),
        ]
        return pm.Mixture(name, weights, components, dims=dims)
