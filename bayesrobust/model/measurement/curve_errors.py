"""Measurement error in the predictor of a nonlinear curve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.tape import gather_columns

# Nodes for a standard Normal, keyed by the entry of `values` that holds the curve at that node.
_NODES = {
    "curve at lower node": -(3**0.5),
    "curve at middle node": 0.0,
    "curve at upper node": 3**0.5,
}


@dataclass(frozen=True, eq=False)
class CurveErrorsInX(Adjustment):
    """Integrates the curve over the true value of the predictor ``column_index``.

    Each training row's true x is Normal with fixed ``true_x_mean`` and ``true_x_sd``. The curve's
    mean and variance come from three-point Gauss-Hermite quadrature, with the nodes clipped to the
    range of the measured x.
    """

    column_index: int
    true_x_mean: Array
    true_x_sd: Array

    @property
    def parameters(self) -> Sequence[Parameter]:
        return []

    @property
    def description(self) -> str:
        return "errors in x"

    def build_columns(self, design: Design, fitted: bool, term_columns: Columns) -> Columns:
        if not fitted:
            return {}
        node_columns = {}
        for name, node in _NODES.items():
            x = design.X.T.copy()
            x_range = x[self.column_index].min(), x[self.column_index].max()
            x[self.column_index] = np.clip(self.true_x_mean + node * self.true_x_sd, *x_range)
            node_columns[name] = {"x": x}
        return {"nearby": node_columns}

    def adjust_moments(
        self, values: Values, columns: Columns, compute_moments: Callable[[Columns], Moments]
    ) -> Moments:
        moments = compute_moments(columns)
        if "nearby" not in columns:
            return moments
        below, middle, above = (
            gather_columns(values[name], columns["position"]) for name in _NODES
        )
        # The mean and variance under the quadrature weights 1/6, 2/3 and 1/6.
        curvature_shift = (above + below - 2 * middle) / 6
        variance = np.square(above - below) / 12 + 2 * np.square(curvature_shift)
        return Moments(middle + curvature_shift, np.sqrt(np.square(moments.scale) + variance))
