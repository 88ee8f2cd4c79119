"""The one loop that fits random effects approximately: linearize, solve, update (Schall 1991).

A `WorkingModel` supplies what differs between a linear mean, a curve, a link and the log scale.
"""

from typing import NamedTuple, Protocol

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.mixed_model import MixedModel


class WorkingRegression(NamedTuple):
    """The arguments of `MixedModel.solve_equations`."""

    X: Array
    y: Array
    weights: Array
    prior_precision: Array


class WorkingModel(Protocol):
    """A model that is a weighted linear mixed model near its current estimates."""

    def build_regression(self, iteration: int) -> WorkingRegression:
        """Linearize at the current estimates."""

    def apply_solution(self, step: Array, regression: WorkingRegression) -> None:
        """Update the estimates from ``step``, and from the mixed model's new effects."""


def fit_working_model(model: MixedModel, working_model: WorkingModel, iteration_count: int) -> None:
    """Fit ``model`` and ``working_model`` in place."""
    for iteration in range(iteration_count):
        regression = working_model.build_regression(iteration)
        working_model.apply_solution(model.solve_equations(*regression), regression)
        model.update_covariances()
