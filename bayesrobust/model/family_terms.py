"""Terms that supply a field of the family: the logit of a zero, and ordinal thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns
from bayesrobust.model.noise.cumulative import THRESHOLDS
from bayesrobust.model.noise.two_part import ZERO_LOGIT
from bayesrobust.model.parameters import Coefficients, Parameter, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms import Term
from bayesrobust.numerics.arrays import Array, Tensor

THRESHOLD_NAME, THRESHOLD_GAP_NAME = "threshold", "threshold_gap"


@dataclass(frozen=True, eq=False)
class ZeroFormula(Term):
    """The logit of the probability of a zero, which is linear in the columns of ``zero=``."""

    is_linear = True

    coefficients: Coefficients

    @property
    def predictor(self) -> str:
        return ZERO_LOGIT

    @property
    def parameters(self) -> Sequence[Parameter]:
        return [self.coefficients]

    @property
    def description(self) -> str:
        return "zero[...] are log odds of a zero, and predictions include the zeros"

    def columns(self, design: Design, fitted: bool) -> Columns:
        assert design.zero_X is not None
        return {"zero basis": design.zero_X.T}

    def value(self, values: Values, columns: Columns) -> Tensor:
        return values[self.coefficients.name] @ columns["zero basis"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Thresholds(Parameter):
    """Increasing thresholds, with ``prior`` on their mean and ``gap_prior`` on each gap.

    Coordinate ``anchor`` is that threshold minus ``predictor_means @ beta``, so that it is nearly
    independent of the coefficients. The others are the logs of the gaps between thresholds.
    """

    gap_prior: Prior
    labels: tuple[str, ...]
    predictor_means: Array
    anchor: int
    start: Array

    @property
    def stage(self) -> int:
        return 1

    @property
    def coords(self) -> Sequence[Any]:
        return self.labels

    @cached_property
    def _is_gap(self) -> Array:
        return 1.0 * (np.arange(self.size) != self.anchor)

    @cached_property
    def _accumulation(self) -> Array:
        """The matrix that maps the anchor and the gaps to the thresholds."""
        step, threshold = np.indices((self.size, self.size))
        is_above = (self.anchor < step) & (step <= threshold)
        is_below = (threshold <= step) & (step < self.anchor)
        return 1.0 * (is_above | (step == self.anchor)) - is_below

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        log_gaps = u * self._is_gap
        steps = np.exp(log_gaps) * self._is_gap + (u - log_gaps)
        origin = values["beta"] @ self.predictor_means[:, None]
        values[self.name] = origin + steps @ self._accumulation
        return log_gaps

    def unconstrain(self, x: Array, values: Values) -> Array:
        anchor = x[..., self.anchor] - values["beta"] @ self.predictor_means
        return np.insert(np.log(np.diff(x)), self.anchor, anchor, axis=-1)

    def describe_priors(self) -> dict[str, str]:
        return {
            self.name: f"{self.prior!r}, for the mean of the thresholds",
            THRESHOLD_GAP_NAME: repr(self.gap_prior),
        }

    def log_prior(self, values: Values) -> Tensor:
        x = values[self.name]
        log_prior = self.prior.log_density(x @ np.full((self.size, 1), 1 / self.size))
        if self.size == 1:
            return log_prior
        gap_terms = self.gap_prior.log_density(x[..., 1:] - x[..., :-1])
        return log_prior + gap_terms @ np.ones((self.size - 1, 1))

    def _build_pymc_distribution(self) -> Tensor:
        import pytensor.tensor as pt

        gaps = [self.gap_prior.build_distribution() for _ in range(self.size - 1)]
        offsets = pt.cumsum(pt.stack([pt.zeros(()), *gaps]))
        return self.prior.build_distribution() + offsets - offsets.mean()

    def to_pymc(self, values: Values) -> Tensor:
        import pymc as pm

        from bayesrobust.model.pymc_support import create_vector_variable

        return create_vector_variable(
            self.name,
            self._build_pymc_distribution,
            lambda x: self.log_prior({self.name: x}),
            self.start,
            dims=self.dim,
            default_transform=pm.distributions.transforms.ordered,
        )


@dataclass(frozen=True, eq=False)
class ThresholdTerm(Term):
    """Supplies the thresholds of an ordinal family, which all rows share."""

    is_linear = True

    thresholds: Thresholds

    @property
    def predictor(self) -> str:
        return THRESHOLDS

    @property
    def parameters(self) -> Sequence[Parameter]:
        return [self.thresholds]

    @property
    def description(self) -> str:
        return ""

    def columns(self, design: Design, fitted: bool) -> Columns:
        return {}

    def value(self, values: Values, columns: Columns) -> Tensor:
        return values[THRESHOLD_NAME]
