"""Initial fit of a curve whose parameters have formulas, by Gauss-Newton from a pooled fit."""

from dataclasses import replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.errors import InputError
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.mixed_model import MixedModel
from bayesrobust.numerics.working_model import WorkingRegression, fit_working_model
from bayesrobust.search.initial.curves.fits import CurveFit
from bayesrobust.search.initial.effects import EffectDesign, InitialEffects, NoiseEstimate

_ITERATION_COUNT = 16
# The first iterations use Huber weights: a level may start far from the pooled curve, and
# redescending weights would reject all of its rows.
_HUBER_ITERATION_COUNT = 7
_DIFFERENCE_STEP = 1e-6  # for forward differences, relative to each parameter's magnitude
_DAMPING = 1e-8  # ridge on the normalized coefficients, relative to the mean row weight
_STEP_LENGTHS = (1.0, 0.5, 0.2, 0.05, 0.0)  # backtracking line search
_MAX_LOSS_RATIO = 1.5  # a step may multiply the weighted sum of squares by at most this


def fit_parameter_formulas(
    design: Design, curve: Curve, pooled_fit: CurveFit, scale_floor: float
) -> tuple[CurveFit, InitialEffects]:
    """Fit the coefficients and random effects of ``formulas=``, starting from ``pooled_fit``.

    Each iteration linearizes the curve and solves the resulting robust linear mixed model.
    """
    working = _CurveWorkingModel(design, curve, pooled_fit, scale_floor)
    with np.errstate(all="ignore"):
        fit_working_model(working.model, working, _ITERATION_COUNT)
    pooled, point = pooled_fit.coefficients, working.point
    keeps_sign = pooled_fit.has_fixed_sign & (point[: len(pooled)] * pooled > 0)
    fit = replace(
        pooled_fit,
        coefficients=point,
        residuals=working.noise.residuals,
        scale=working.noise.scale,
        has_fixed_sign=np.append(keeps_sign, np.zeros(len(curve.formula_targets), bool)),
        problem=None,
    )
    y = working.response + working.J @ point
    return fit, InitialEffects(working.effect_design, working.model, working.J, y)


class _CurveWorkingModel:
    """A curve linearized at the coefficients ``point`` and its current effects."""

    def __init__(
        self, design: Design, curve: Curve, pooled_fit: CurveFit, scale_floor: float
    ) -> None:
        pooled, self._y, self._curve = pooled_fit.coefficients, design.y, curve
        self._offset_curve = _OffsetCurve(design, curve, np.abs(pooled) + (pooled == 0))
        point = np.append(pooled, np.zeros(len(curve.formula_targets)))
        self._linearize_at(point, np.zeros((len(curve.arguments), design.n)))
        effect_design = EffectDesign.from_design(design)
        self.effect_design = effect_design.orthogonalize_splines(self._derivatives)
        self.model = MixedModel(self.effect_design.build_blocks(self._derivatives), True)
        residuals = self.model.initialize_effects(self._residuals, scale_floor)
        self.noise = NoiseEstimate(residuals, pooled_fit.relative_scales, scale_floor, True)

    def _linearize_at(self, point: Array, offsets: Array) -> None:
        values, derivatives, self.J = self._offset_curve.linearize_at(point, offsets)
        self._derivatives = dict(zip(self._curve.arguments, derivatives, strict=True))
        self.point, self._offsets, self._residuals = point, offsets, self._y - values
        self.response = self._residuals + np.sum(derivatives * offsets, axis=0)
        norms = np.linalg.norm(self.J, axis=0)
        self._norms = np.where(norms > 0, norms, 1.0)

    def build_regression(self, iteration: int) -> WorkingRegression:
        noise = self.noise
        weights = noise.huber_weights if iteration < _HUBER_ITERATION_COUNT else noise.weights
        damping = _DAMPING * weights.mean() * np.eye(len(self.point))
        return WorkingRegression(self.J / self._norms, self.response, weights, damping)

    def apply_solution(self, step: Array, regression: WorkingRegression) -> None:
        curve, weights, step = self._curve, regression.weights, step / self._norms
        target_offsets = self.effect_design.compute_offsets(self.model, curve.arguments)
        max_loss = _MAX_LOSS_RATIO * (weights @ np.square(self._residuals))
        for length in _STEP_LENGTHS:
            point = np.clip(self.point + length * step, curve.lower, curve.upper)
            offsets = self._offsets + length * (target_offsets - self._offsets)
            residuals = self._y - self._offset_curve.evaluate_at(point, offsets)
            if weights @ np.square(residuals) <= max_loss:
                break
        self._linearize_at(point, offsets)
        self.noise.update_scale(self._residuals, self.model, weights)
        self.model.blocks = self.effect_design.build_blocks(self._derivatives)


class _OffsetCurve:
    """A curve with ``offsets``, of shape (arguments, n), added to its arguments on each row."""

    def __init__(self, design: Design, curve: Curve, magnitudes: Array) -> None:
        self._x, self._curve, self._steps = design.X.T, curve, _DIFFERENCE_STEP * magnitudes

    def evaluate_at(self, point: Array, offsets: Array) -> Array:
        parameters = [*(point[: len(offsets), None] + offsets), *point[len(offsets) :]]
        try:
            return np.broadcast_to(self._curve(self._x, parameters), self._x.shape[1:])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"With formulas=, f must take an array for each parameter, with a value for each "
                f"row. It raised {type(error).__name__}: {error}"
            ) from error

    def linearize_at(self, point: Array, offsets: Array) -> tuple[Array, Array, Array]:
        """Compute the values (n,), the derivatives in each argument (arguments, n), and J (n, p).

        The Jacobian J also has a column for each coefficient of the formulas.
        """
        values, curve = self.evaluate_at(point, offsets), self._curve
        shifted = [
            self.evaluate_at(point, offsets + step[:, None]) for step in np.diag(self._steps)
        ]
        derivatives = np.nan_to_num(
            (np.array(shifted) - values) / self._steps[:, None], posinf=0, neginf=0
        )
        formula_columns = self._x[len(self._x) - len(curve.formula_targets) :]
        targets = [curve.arguments.index(name) for name in curve.formula_targets]
        J = np.vstack([derivatives, derivatives[targets] * formula_columns]).T
        return values, derivatives, J
