"""Base class for conditioning each row on measured predictors or on earlier rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.serial import Serial


@dataclass(frozen=True, eq=False)
class Adjustment(Serial, ABC):
    """Converts the moments given by the terms into conditional moments of the observed response."""

    category = "adjustment"
    is_primary: ClassVar[bool] = True  # whether summaries show its parameters with the coefficients

    @property
    @abstractmethod
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def build_columns(self, design: Design, fitted: bool, term_columns: Columns) -> Columns:
        """Build the per-row arrays that `adjust_moments` reads."""

    def compute_derived_values(self, values: Values) -> Values:
        """Compute extra entries of ``values`` that all blocks of rows share."""
        return {}

    @abstractmethod
    def adjust_moments(
        self, values: Values, columns: Columns, compute_moments: Callable[[Columns], Moments]
    ) -> Moments:
        """Compute the moments of a block of rows; ``compute_moments`` gives unadjusted ones."""
