"""Random effects, sampled as z-scores under a Gaussian approximation to their conditional.

This avoids the funnel of the centred parameterization in small groups, and that of the non-centred
one in large groups. It is only a change of coordinates: a poor approximation slows sampling but
does not change the posterior.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from bayesrobust.model.parameters import (
    CACHE_KEY_PREFIX,
    LINEAR_STEP_LIMIT,
    Parameter,
    Values,
    compute_typical_variance,
    to_variable_name,
)
from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import Serial
from bayesrobust.model.terms.population import Population
from bayesrobust.model.terms.term import Term
from bayesrobust.numerics import triangular
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI
from bayesrobust.numerics.tape import multiply_sparse
from bayesrobust.numerics.triangular import LowerTriangle


@dataclass(frozen=True, eq=False)
class CrossInformation(Serial):
    """An off-diagonal block of the information matrix, stored as the parts of a CSR matrix.

    Rows are the levels of effect ``effect_index``, and columns those of the parameter ``source``
    in an earlier term. The effect's score decreases by ``matrix @ values[source]``.
    """

    effect_index: int
    source: str
    data: Array
    indices: Array
    indptr: Array
    column_count: int

    @classmethod
    def from_matrix(cls, effect_index: int, source: str, matrix: sparse.csr_array) -> Self:
        parts = matrix.data, matrix.indices, matrix.indptr
        return cls(effect_index, source, *parts, matrix.shape[1])

    @cached_property
    def matrix(self) -> sparse.csr_array:
        shape = len(self.indptr) - 1, self.column_count
        return sparse.csr_array((self.data, self.indices, self.indptr), shape, copy=True)


@dataclass(frozen=True, eq=False)
class GaussianApproximation(Serial):
    """A Gaussian approximation to the likelihood of each level's ``q`` effects.

    For one level with effects ``b``, the log likelihood is about
    ``b @ (score - coefficient_information @ (beta - centre)) - b @ information @ b / 2``.

    Attributes
    ----------
    information : array of shape (q, q, levels)
    score : array of shape (q, levels)
        The gradient at ``b = 0``, with ``beta = centre`` and all other effects at zero.
    coefficient_information : array of shape (q, p, levels)
        The information between the effects and the coefficients.
    centre : array of shape (p,)
    cross_information : tuple of CrossInformation
        The information between these effects and those of earlier terms.
    variance : float
        The inlier variance at which the arrays were computed; zero if it is not a parameter.
    typical_error : float
        The typical ``yerr``, which is part of the inlier variance.
    is_inlier, is_multimodal : bool arrays of shape (levels,)
        The levels that appear to be inliers, and those whose posterior may have several modes.
    stage : int
        The term's index in the order in which terms are conditioned.
    """

    information: Array
    score: Array
    coefficient_information: Array
    centre: Array
    cross_information: tuple[CrossInformation, ...]
    variance: float
    typical_error: float
    is_inlier: Array
    is_multimodal: Array
    stage: int

    @cached_property
    def _sigma_scaling_mask(self) -> Array | None:
        """1.0 for levels whose information scales with the inlier variance; None if all do."""
        # Outlying and multimodal levels are excluded: they can lie far from the approximation's
        # mode or from zero, where a small change of sigma would move their effects a long way.
        is_scaled = self.is_inlier & ~self.is_multimodal
        return None if is_scaled.all() else 1.0 * is_scaled

    def compute_conditional(
        self, values: Values, population: Population, is_inlier: Array
    ) -> ConditionalNormal:
        """Approximate the posterior of the effects, given the other parameters in ``values``.

        The precision is the likelihood's information plus the prior precision, which is that of
        the outlier distribution for levels where ``is_inlier`` is False.
        """
        beta_offset = values["beta"] - self.centre
        scores = [
            score - beta_offset @ information
            for score, information in zip(self.score, self.coefficient_information, strict=True)
        ]
        for cross in self.cross_information:
            decrease = multiply_sparse(values[cross.source], cross.matrix)
            scores[cross.effect_index] = scores[cross.effect_index] - decrease
        weight: Tensor = 1.0
        if self.variance:
            weight = self.variance / compute_typical_variance(values, self.typical_error)
            if self._sigma_scaling_mask is not None:
                weight = 1 + self._sigma_scaling_mask * (weight - 1)
        prior_precision, q = population.compute_precision(values), len(scores)
        if population.outliers is not None and not is_inlier.all():
            L = population.outliers.cholesky_factor
            outlier_precision = np.linalg.inv(L @ L.T)
            prior_precision = [
                [
                    entry * (1.0 * is_inlier) + outlier_precision[c, d] * ~is_inlier
                    for d, entry in enumerate(row)
                ]
                for c, row in enumerate(prior_precision)
            ]
        # Factorize in reverse order, so that each effect is conditioned only on earlier ones.
        reverse_order = range(q - 1, -1, -1)
        precision_root = triangular.cholesky(
            [
                [
                    weight * self.information[c, d] + prior_precision[d][c]
                    for d in reverse_order
                    if d >= c
                ]
                for c in reverse_order
            ]
        )
        return ConditionalNormal(
            precision_root,
            triangular.solve(precision_root, [weight * scores[c] for c in reverse_order]),
        )


@dataclass(frozen=True)
class ConditionalNormal:
    """A multivariate Normal for each level's effects.

    With ``L = precision_root``, the precision is ``L @ L.T`` and the mean solves
    ``L.T @ mean = shifts``. Both fields list the effects in reverse order.
    """

    precision_root: LowerTriangle
    shifts: Sequence[Tensor]

    def condition_next_effect(self, earlier_effects: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return ``(shift, inverse_sd)`` for the next effect, given ``earlier_effects``.

        The effect's conditional z-score is ``inverse_sd * effect - shift``.
        """
        k = len(self.precision_root) - 1 - len(earlier_effects)
        column = [row[k] for row in self.precision_root[:k:-1]]
        shift = triangular.subtract_dot(self.shifts[k], column, earlier_effects)
        return shift, self.precision_root[k][k]

    def select_levels(self, levels: Array) -> ConditionalNormal:
        def select_columns(entries: Sequence[Array]) -> list[Array]:
            return [np.broadcast_to(entry, self.shifts[0].shape)[:, levels] for entry in entries]

        return ConditionalNormal(
            list(map(select_columns, self.precision_root)), select_columns(self.shifts)
        )

    def log_density(self, effects: Sequence[Array]) -> Array:
        conditionals = (
            (x, *self.condition_next_effect(effects[:c])) for c, x in enumerate(effects)
        )
        log_densities = [
            np.log(inverse_sd) - 0.5 * np.square(inverse_sd * x - shift)
            for x, shift, inverse_sd in conditionals
        ]
        return np.sum(log_densities, axis=0) - len(log_densities) * LOG_SQRT_TWO_PI


@dataclass(frozen=True, eq=False)
class PooledTerm(Term):
    """A term with one vector of random effects for each of ``names``, drawn from ``population``."""

    is_linear = True
    is_per_level: ClassVar[bool]

    names: tuple[str, ...]
    population: Population
    gaussian_approximation: GaussianApproximation

    @property
    @abstractmethod
    def dim(self) -> str:
        """The name of the dimension that indexes the levels."""

    @property
    def level_count(self) -> int:
        return self.gaussian_approximation.score.shape[1]

    @cached_property
    def parameters(self) -> Sequence[Parameter]:
        population, standard_normal = self.population, Prior("Normal", mu=0.0, sigma=1.0)
        effect_class = _LevelEffects if self.is_per_level else _Effects
        parameters: list[Parameter] = []
        for c, (name, sd) in enumerate(zip(self.names, population.sds, strict=True)):
            parameters += [
                sd,
                *(p for p in population.correlations if p.name in population.correlation_names[c]),
            ]
            parameters.append(
                effect_class(
                    name,
                    standard_normal,
                    self.dim,
                    self.level_count,
                    False,
                    term=self,
                    effect_index=c,
                )
            )
        return parameters

    def get_effects(self, values: Values, count: int | None = None) -> list[Tensor]:
        """Return the values of the first ``count`` effects, or of all effects if it is None."""
        return [values[name] for name in self.names[:count]]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Effects(Parameter):
    """The effect ``term.names[effect_index]`` for all levels, sampled as conditional z-scores."""

    step_limit = LINEAR_STEP_LIMIT

    term: PooledTerm
    effect_index: int

    @property
    def stage(self) -> int:
        return 1 + self.term.gaussian_approximation.stage

    def describe_priors(self) -> dict[str, str]:
        population = self.term.population
        normal = f"Normal(mu=0, sigma={population.sds[self.effect_index].name})"
        if (outliers := population.outliers) is None:
            return {self.name: normal}
        scale = np.linalg.norm(outliers.cholesky_factor[self.effect_index])
        student_t = f"StudentT(nu={outliers.nu:g}, mu=0, sigma={scale:.4g})"
        return {self.name: f"{normal}, or for {outliers.fraction:.0%} of levels {student_t}"}

    def _compute_standardization(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return ``(shift, inverse_sd)``, caching the term's conditional in ``values``."""
        term, key = self.term, CACHE_KEY_PREFIX + self.term.names[0]
        if key not in values:
            values[key] = term.gaussian_approximation.compute_conditional(
                values, term.population, term.gaussian_approximation.is_inlier
            )
        return values[key].condition_next_effect(term.get_effects(values, self.effect_index))

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        shift, inverse_sd = self._compute_standardization(values)
        values[self.name] = (u + shift) / inverse_sd
        return -np.log(inverse_sd)

    def unconstrain(self, x: Array, values: Values) -> Array:
        """Convert effects ``x`` to z-scores. NaN selects the conditional mean, a z-score of 0."""
        shift, inverse_sd = self._compute_standardization(values)
        return np.where(np.isnan(x), 0.0, x * inverse_sd - shift)

    def log_prior(self, values: Values) -> Tensor:
        """Return the joint log density of the term's effects for the first, and 0 for others."""
        if self.effect_index:
            return 0.0
        return self.term.population.log_density(values, self.term.get_effects(values))

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        return {}  # users override the prior of the population's sd, not this density

    def to_pymc(self, values: Values) -> Tensor:
        earlier_effects = self.term.get_effects(values, self.effect_index)
        return self.term.population.to_pymc(
            to_variable_name(self.name), values, earlier_effects, self.dim
        )


class _LevelEffects(_Effects):
    is_per_level = True
