"""Predictors that are linear in their coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.predictors import LOG_SCALE
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Coefficients, Parameter, Values, to_dimension_name
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms.term import Mean, Term
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.basis import Whitening


@dataclass(frozen=True, eq=False)
class LinearMean(Mean):
    """``X @ coefficients``, computed as a baseline plus a deviation in an orthogonal basis.

    A unit change in one sampling coordinate moves the fitted values by ``step_size``.
    """

    is_linear = is_rowwise = True

    step_size: float

    @classmethod
    def from_centre(
        cls,
        name: str,
        priors: dict[str, Prior],
        centre: Array,
        whitening: Whitening,
        step_size: float,
        prior_widths: Array,
        **options: object,
    ) -> Self:
        """Create a linear mean whose sampling coordinates have their origin at ``centre``.

        ``prior_widths``, of shape (p,), scale the directions that the data do not identify.
        ``options`` are passed to `Coefficients`.
        """
        scale_matrix = whitening.to_coefficients * step_size
        # Only the priors identify the null space, so orthonormalize it in the priors' metric.
        null_basis = (
            np.linalg.qr(whitening.null_space / prior_widths[:, None]).Q * prior_widths[:, None]
        )
        scale_matrix -= null_basis @ ((null_basis / prior_widths[:, None] ** 2).T @ scale_matrix)
        dim = "term" if name == "beta" else to_dimension_name(f"{name}_term")
        scale_matrix = np.hstack([scale_matrix, null_basis])
        return cls(
            Coefficients.from_priors(name, dim, priors, centre, scale_matrix, **options),
            whitening,
            step_size,
        )

    @property
    def description(self) -> str:
        return ""

    def build_columns(self, design: Design, fitted: bool) -> Columns:
        columns = self.build_matrix_columns(design.X, fitted)
        return columns | {"baseline": self.evaluate_at(design, self.coefficients.centre)}

    def build_matrix_columns(self, X: Array, fitted: bool) -> Columns:
        # Training rows do not depend on the null space, and whitening them directly avoids
        # cancellation error when a predictor has a large offset.
        if fitted:
            basis = np.multiply(self.whitening.transform_matrix(X).T, self.step_size, order="C")
        else:
            basis = self.coefficients.scale_matrix.T @ X.T
        return {"baseline": X @ self.coefficients.centre, "basis": basis}

    def compute_deviation(self, values: Values, columns: Columns, predictors: Values) -> Tensor:
        basis = columns["basis"]
        return self.coefficients.compute_coordinates(values, len(basis)) @ basis

    def evaluate_at(self, design: Design, coefficients: Array) -> Array:
        return design.X @ coefficients + (0.0 if design.offset is None else design.offset)

    def compute_jacobian(self, design: Design) -> Array:
        return design.X


@dataclass(frozen=True, eq=False)
class ScaleTerm(Term):
    """A linear term in the log noise scale: ``coefficients @ columns[column_key]``."""

    is_linear = True
    column_key: ClassVar[str]

    coefficients: Coefficients

    @property
    def predictor(self) -> str:
        return LOG_SCALE

    @property
    def parameters(self) -> Sequence[Parameter]:
        return [self.coefficients]

    def value(self, values: Values, columns: Columns) -> Tensor:
        slopes, X = values[self.coefficients.name], columns[self.column_key]
        # For one column, broadcasting is many times faster than matmul.
        return slopes[..., 0, None] * X[0] if len(X) == 1 else slopes @ X


@dataclass(frozen=True, eq=False)
class ScaleFormula(ScaleTerm):
    """The ``sigma`` formula's columns, without the intercept and centred at ``origin``."""

    column_key = "scatter"

    origin: Array

    @property
    def description(self) -> str:
        names = (term.removeprefix("log_sigma[")[:-1] for term in self.coefficients.terms)
        return f"that changes with {', '.join(names)}"

    def columns(self, design: Design, fitted: bool) -> Columns:
        if design.scale_X is None:  # new rows need these columns only for prediction intervals
            return {}
        return {self.column_key: (design.scale_X[:, 1:] - self.origin).T}
