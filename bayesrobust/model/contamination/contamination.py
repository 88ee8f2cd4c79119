"""The base class for contamination rules."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.noise import Component
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.serial import Serial
from bayesrobust.numerics.arrays import Tensor


@dataclass(frozen=True, eq=False)
class Contamination(Serial, ABC):
    """A rule that adds outlier components to a row's mixture density.

    A row's outlier probability is the fraction of its density that comes from those components.
    """

    category = "contamination"

    parameters: tuple[Parameter, ...]

    def describe(self) -> str:
        """Return a sentence for the methods paragraph, or "" if `Likelihood.describe` suffices."""
        return ""

    def build_columns(self, design: Design) -> Columns:
        """Build the per-row arrays that the rule needs. This is not called for new rows."""
        return {}

    @abstractmethod
    def add_components(
        self, components: Sequence[Component], values: Values, columns: Columns, moments: Moments
    ) -> list[Component]:
        """Return ``components`` with reduced weights, followed by the rule's outlier components."""


def scale_weights(components: Sequence[Component], factor: Tensor) -> list[Component]:
    """Return copies of ``components`` with their weights multiplied by ``factor``."""
    return [
        replace(
            c, weight=factor if isinstance(c.weight, float) and c.weight == 1 else c.weight * factor
        )
        for c in components
    ]
