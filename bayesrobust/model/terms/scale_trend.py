"""Default heteroscedasticity term, for models without a ``sigma`` formula."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns
from bayesrobust.model.serial import Serial
from bayesrobust.model.terms.linear import ScaleTerm
from bayesrobust.numerics.arrays import Array

# Quantile levels of the knots. Scores are constant beyond the outer knots, so that an extreme row
# cannot determine its own scale.
_KNOT_QUANTILES = np.linspace(0.02, 0.98, 25)


@dataclass(frozen=True, eq=False)
class NormalScore(Serial):
    """A rank-based inverse Normal transform of a linear combination of predictors.

    The combination is ``design.X @ weights`` if ``uses_model_matrix``, and otherwise
    ``design.predictors @ weights``. Its score is interpolated from ``knots`` and ``scores``.
    """

    name: str
    weights: Array
    uses_model_matrix: bool
    knots: Array
    scores: Array

    @classmethod
    def from_values(cls, name: str, values: Array, weights: Array, uses_model_matrix: bool) -> Self:
        """Fit the transform to the training ``values``, centring their scores at zero."""
        sorted_values = np.sort(values)
        n = len(sorted_values)
        knots = np.unique(sorted_values[np.round(_KNOT_QUANTILES * (n - 1)).astype(int)])
        left, right = sorted_values.searchsorted(knots), sorted_values.searchsorted(knots, "right")
        ranks = (left + right) / (2 * n)
        scores = ndtri(np.clip(ranks, _KNOT_QUANTILES[0], _KNOT_QUANTILES[-1]))
        mean_score = np.interp(sorted_values, knots, scores).mean()
        return cls(name, weights, uses_model_matrix, knots, scores - mean_score)

    def __call__(self, design: Design) -> Array:
        values = (design.X if self.uses_model_matrix else design.predictors) @ self.weights
        return np.interp(values, self.knots, self.scores)


@dataclass(frozen=True, eq=False)
class ScaleTrend(ScaleTerm):
    """A log noise scale that is linear in the Normal ``scores``."""

    is_primary, column_key = False, "scores"

    scores: tuple[NormalScore, ...]

    @property
    def description(self) -> str:
        return ""

    def columns(self, design: Design, fitted: bool) -> Columns:
        return {self.column_key: np.array([score(design) for score in self.scores])}
