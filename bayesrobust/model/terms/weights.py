"""Relative precision weights, as in weighted least squares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.predictors import LOG_SCALE
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.terms.term import Term
from bayesrobust.numerics.arrays import Tensor


@dataclass(frozen=True, eq=False)
class Weights(Term):
    """Scales a row's scatter to ``sigma / sqrt(weight)``.

    New rows without a weight get ``default_weight``.
    """

    default_weight: float

    @property
    def predictor(self) -> str:
        return LOG_SCALE

    @property
    def parameters(self) -> Sequence[Parameter]:
        return []

    @property
    def description(self) -> str:
        return "at a weight of 1"

    def columns(self, design: Design, fitted: bool) -> Columns:
        weights = np.full(design.n, np.nan) if design.weights is None else design.weights
        return {"weighting": -0.5 * np.log(np.nan_to_num(weights, nan=self.default_weight))}

    def value(self, values: Values, columns: Columns) -> Tensor:
        return columns["weighting"]
