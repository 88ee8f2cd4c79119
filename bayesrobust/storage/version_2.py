"""Migration from format 2, whose specs may contain a term that later releases do not build."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.terms.term import Term
from bayesrobust.numerics.arrays import Array, Tensor


def migrate_state(state: dict[str, Any]) -> None:
    """Convert ``state`` to format 3 in place. Fields that format 3 added take their defaults."""
    _, _, search = state["model"]
    del search["fields"]["jackknife_ratios"]


@dataclass(frozen=True, eq=False)
class MisspecificationTerm(Term):
    """The term by which format 2 inflates the posterior covariance of the coefficients.

    The training rows' coefficients differ from the population's by ``directions @ scores``, with
    standard Normal ``scores``. The scores are confounded with the coefficients, so their only
    effect is to add ``directions @ directions.T`` to the coefficients' posterior covariance.
    """

    is_linear, is_primary, is_reported = True, False, False

    scores: Parameter
    directions: Array

    @property
    def parameters(self) -> Sequence[Parameter]:
        return [self.scores]

    @property
    def description(self) -> str:
        return ""

    def columns(self, design: Design, fitted: bool) -> Columns:
        shifts = self.directions.T @ design.X.T
        return {"misspecification": shifts if fitted else np.zeros_like(shifts)}

    def value(self, values: Values, columns: Columns) -> Tensor:
        return values[self.scores.name] @ columns["misspecification"]
