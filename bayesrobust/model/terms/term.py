"""Base classes for the mean function and for additive terms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.predictors import MEAN
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Coefficients, Parameter, Values
from bayesrobust.model.serial import Serial
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.basis import Basis, Whitening


@dataclass(frozen=True, eq=False)
class Term(Serial, ABC):
    """Base class for an additive contribution to one of the model's predictors.

    A subclass is a frozen dataclass that implements `parameters`, `columns` and `value`. Add it
    to a model with ``Model.with_term``; docs/extending.md has a complete example.

    Attributes
    ----------
    is_linear : bool
        Whether `value` is linear in the parameters, so that its posterior mean is its value at
        their posterior mean.
    is_primary : bool
        Whether summaries show the parameters together with the coefficients.
    is_reported : bool
        Whether fitted values include the term. False only for one term of file format 2.
    """

    category = "term"
    is_linear: ClassVar[bool] = False
    is_primary: ClassVar[bool] = True
    is_reported: ClassVar[bool] = True

    @property
    def predictor(self) -> str:
        """The predictor that the term adds to: `MEAN`, `LOG_SCALE` or a curve parameter's name."""
        return MEAN

    @property
    @abstractmethod
    def parameters(self) -> Sequence[Parameter]:
        """The term's parameters, with their priors."""

    @property
    def description(self) -> str:
        """A short phrase for the model description in summaries."""
        return f"the term {type(self).__name__}"

    def get_coords(self, design: Design) -> dict[str, Sequence[Any]]:
        """Return coordinate labels by dimension name, for labels that come from ``design``."""
        return {}

    @abstractmethod
    def columns(self, design: Design, fitted: bool) -> Columns:
        """Build the per-row arrays that `value` reads.

        Parameters
        ----------
        design : Design
            The encoded rows.
        fitted : bool
            True for the training rows, False for new rows.

        Returns
        -------
        dict
            Arrays by name, with rows along the last axis. All terms share one namespace.
        """

    @abstractmethod
    def value(self, values: Values, columns: Columns) -> Tensor:
        """Compute the term's contribution to `predictor`.

        Use only operators and ufuncs: the inputs may be NumPy, taped or PyTensor arrays.

        Parameters
        ----------
        values : dict
            Constrained parameter values by name. In NumPy each has shape (draws, size).
        columns : dict
            The arrays from `columns`, possibly for a subset of the rows.

        Returns
        -------
        array
            Broadcastable to shape (draws, rows).
        """

    def compute_contribution(self, predictor: str, values: Values, columns: Columns) -> Tensor:
        """Compute the contribution to ``predictor``, or return None if there is none."""
        return self.value(values, columns) if predictor == self.predictor else None

    def draw_new_effects(
        self, values: Values, columns: Columns, rng: np.random.Generator
    ) -> Values:
        """Return ``values`` extended with any draws that new rows need, as for unseen levels."""
        return values


@dataclass(frozen=True, eq=False)
class Mean(Serial, ABC):
    """Base class for the mean function: a formula's right-hand side, or a nonlinear curve.

    ``whitening`` orthogonalizes the Jacobian at ``coefficients.centre``.
    """

    category = "mean"
    is_linear: ClassVar[bool]
    is_rowwise: ClassVar[bool]  # if False, it must be evaluated on all rows in one call

    coefficients: Coefficients
    whitening: Whitening

    @property
    @abstractmethod
    def description(self) -> str:
        """A short phrase for the model description in summaries; empty for a formula."""

    @property
    def predictors(self) -> Sequence[str]:
        """Names of the predictors that the function reads and that terms may add to."""
        return ()

    @property
    def conditionally_linear_indices(self) -> Sequence[int]:
        """Indices of the coefficients in which a nonlinear mean is linear, given the others."""
        return ()

    @abstractmethod
    def build_columns(self, design: Design, fitted: bool) -> Columns:
        """Build the per-row arrays, including "baseline": the mean at ``coefficients.centre``."""

    @abstractmethod
    def compute_deviation(self, values: Values, columns: Columns, predictors: Values) -> Tensor:
        """Compute the mean minus ``columns["baseline"]``."""

    @abstractmethod
    def evaluate_at(self, design: Design, coefficients: Array) -> Array:
        """Evaluate the mean, of shape (n,), at one vector of ``coefficients``."""

    @abstractmethod
    def compute_jacobian(self, design: Design) -> Array:
        """Compute the Jacobian at ``coefficients.centre``, of shape (n, p)."""

    def build_basis(self, design: Design) -> Basis:
        return Basis(self.whitening.transform_matrix(self.compute_jacobian(design)), self.whitening)
