"""A penalized spline term with an estimated smoothing parameter."""

from dataclasses import dataclass

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.predictors import LOG_SCALE, MEAN
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Values, to_dimension_name
from bayesrobust.model.terms.effects import PooledTerm
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.splines import evaluate_splines


@dataclass(frozen=True, eq=False)
class Smooth(PooledTerm):
    """The nonlinear part of a natural or cyclic cubic spline, in the predictor ``target``.

    ``predictor_name`` describes its covariate, ``design.smooths[names[0]]``. ``basis_at_knots`` has
    one column for each basis function. The basis coefficients are random effects with a common
    Normal prior, whose standard deviation controls the smoothness.
    """

    is_per_level = False

    predictor_name: str
    knots: Array
    basis_at_knots: Array
    is_cyclic: bool = False
    target: str = MEAN

    @property
    def predictor(self) -> str:
        return self.target

    @property
    def dim(self) -> str:
        return to_dimension_name(f"{self.names[0]}_basis")

    @property
    def description(self) -> str:
        text = f"a smooth in {self.predictor_name}"
        if self.is_cyclic:
            text += f" with period {np.ptp(self.knots):g}"
        if self.target == LOG_SCALE:
            return f"with {text}"
        return text if self.target == MEAN else f"{text} in {self.target}"

    def columns(self, design: Design, fitted: bool) -> Columns:
        if (x := design.smooths.get(self.names[0])) is None:
            return {}  # new rows need the columns of ``sigma`` only for prediction intervals
        is_clamped = self.target == LOG_SCALE
        basis = evaluate_splines(self.knots, self.basis_at_knots, x, self.is_cyclic, is_clamped)
        return {self.names[0]: np.ascontiguousarray(basis.T)}

    def value(self, values: Values, columns: Columns) -> Tensor:
        return values[self.names[0]] @ columns[self.names[0]]
