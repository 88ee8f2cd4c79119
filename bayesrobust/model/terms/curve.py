"""A nonlinear mean given by a user's NumPy function of x."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Any, Self

import numpy as np

from bayesrobust.data import Design
from bayesrobust.errors import InputError
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Coefficients, NonCenteredScaling, Values
from bayesrobust.model.priors import Prior
from bayesrobust.model.serial import CODE, Serial
from bayesrobust.model.terms.term import Mean
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.basis import Whitening
from bayesrobust.numerics.tape import TapedArray, strip_tape

_OUT_OF_DOMAIN = (ArithmeticError, ValueError)  # `math` and SciPy raise where NumPy gives NaN
_BROADCAST_RTOL = 1e-12  # allowed difference between vectorized and looped calls of f

# Forward differences. The change ratio is the curve's relative change divided by its target.
_RELATIVE_STEP = 1e-7  # first step relative to the parameter, and the target relative change
_MIN_CHANGE_RATIO, _MAX_CHANGE_RATIO = 1e-4, 1e3  # outside this range the step is rescaled
_MIN_RELATIVE_STEP, _MAX_RELATIVE_STEP = 1e-14, 1e-4  # bounds on the rescaled step
_NEGLIGIBLE_CHANGE_RATIO = 1e-6  # below this, the step may grow to _RELATIVE_STEP in absolute terms

# Central differences: the step is a fraction of the conditional sd, after capping that sd.
_CENTRAL_STEP_FRACTION = 1e-2
_MAX_SD_TO_PRIOR_WIDTH = 1e-3


@dataclass(frozen=True, eq=False)
class Curve(Serial):
    """The user's function ``f(x, a, ...)`` and the description of its parameters.

    Attributes
    ----------
    names : tuple of str
        The fitted parameters of ``f``, followed by the coefficients of parameter formulas.
    start, lower, upper : arrays of shape (len(names),)
        Starting values and bounds.
    fixed : tuple of (str, float)
        The parameters of ``f`` that are not fitted, with their values.
    positive_names : tuple of str
        The parameters that are known to be positive, with unknown magnitude.
    formula_targets : tuple of str
        For each formula coefficient, the parameter of ``f`` that it adds to. These coefficients
        multiply the last ``len(formula_targets)`` predictors in x, in order.
    """

    function: Callable[..., Any] = field(metadata=CODE)
    name: str
    names: tuple[str, ...]
    start: Array
    lower: Array
    upper: Array
    fixed: tuple[tuple[str, float], ...] = ()
    positive_names: tuple[str, ...] = ()
    formula_targets: tuple[str, ...] = ()

    @property
    def arguments(self) -> tuple[str, ...]:
        """The parameters of ``f`` that are fitted."""
        return self.names[: len(self.names) - len(self.formula_targets)]

    def drop_formulas(self) -> Self:
        """Return a copy without the coefficients of parameter formulas."""
        count = len(self.arguments)
        truncated = {key: getattr(self, key)[:count] for key in ("start", "lower", "upper")}
        return replace(self, names=self.arguments, formula_targets=(), **truncated)

    def __call__(self, x: Array, parameters: Any) -> Tensor:
        """Evaluate ``f`` at ``x`` of shape (predictors, n), with ``parameters`` as in `names`."""
        keywords = dict(zip(self.arguments, parameters, strict=False))
        k = len(x) - len(self.formula_targets)
        with np.errstate(all="ignore"):
            for j, name in enumerate(self.formula_targets):
                keywords[name] = keywords[name] + parameters[len(keywords) + j] * x[k + j]
            return self.function(x[0] if k == 1 else x[:k], **keywords, **dict(self.fixed))

    def evaluate_at(self, x: Array, parameters: Any) -> Array:
        """Evaluate ``f`` as an array of shape (n,), with NaN outside its domain."""
        try:
            return np.broadcast_to(np.asarray(self(x, parameters), dtype=float), x.shape[1:])
        except _OUT_OF_DOMAIN:
            return np.full(x.shape[1], np.nan)

    def validate_output(self, design: Design) -> None:
        """Raise `InputError` unless ``f`` at `start` gives a real scalar or one value per row."""
        try:
            values = np.asarray(self(design.X.T, self.start))
        except _OUT_OF_DOMAIN:
            return
        if values.shape not in ((), (design.n,)) or np.iscomplexobj(values):
            raise InputError(
                f"f must return {design.n} real values, one for each row; it returned "
                f"{values.dtype} of shape {values.shape}."
            )

    def compute_jacobian(self, x: Array, parameters: Array) -> Array:
        def evaluate_points(points: Array) -> Array:
            return np.array([self.evaluate_at(x, point) for point in points])

        return self.compute_forward_differences(evaluate_points, parameters[None])[0].T

    def compute_forward_differences(
        self, evaluate: Callable[[Array], Array], points: Array
    ) -> Array:
        """Compute forward differences of ``evaluate`` at ``points``, of shape (points, p, n).

        The first step is proportional to the parameter's magnitude, which is a poor scale for a
        date or a value near zero. A step that changes the curve far too much or too little is
        therefore rescaled once.
        """
        point_count, p = points.shape
        baseline = evaluate(points)[:, None]
        magnitudes = np.where(points, np.abs(points), 1.0)

        def compute_changes(steps: Array) -> tuple[Array, Array]:
            endpoints = points + np.where(points + steps > self.upper, -steps, steps)
            perturbed = np.where(np.eye(p, dtype=bool), endpoints[:, None], points[:, None])
            changes = evaluate(perturbed.reshape(-1, p)).reshape(point_count, p, -1) - baseline
            return np.where(np.isfinite(changes), changes, 0.0), endpoints - points

        with np.errstate(all="ignore"):
            first_steps = _RELATIVE_STEP * magnitudes
            changes, steps = compute_changes(first_steps)
            target_change = _RELATIVE_STEP * np.abs(baseline).max(axis=2) + 1e-300
            ratios = np.abs(changes).max(axis=2) / target_change
            needs_rescaling = (ratios < _MIN_CHANGE_RATIO) | (ratios > _MAX_CHANGE_RATIO)
            if needs_rescaling.any():
                # Without a cap, a parameter with no local effect would get an arbitrary step.
                max_steps = np.maximum(
                    _MAX_RELATIVE_STEP * magnitudes,
                    _RELATIVE_STEP * (ratios < _NEGLIGIBLE_CHANGE_RATIO),
                )
                rescaled = np.clip(first_steps / ratios, _MIN_RELATIVE_STEP * magnitudes, max_steps)
                changes, steps = compute_changes(np.where(needs_rescaling, rescaled, first_steps))
            return changes / steps[..., None]

    def supports_broadcasting(self, x: Array, points: Array) -> bool:
        """Test whether ``f`` broadcasts over parameter arrays, which is much faster than a loop."""
        try:
            vectorized = np.asarray(self(x, points.T[..., None]))
        except Exception:  # user code may raise any exception when given arrays
            return False
        looped = np.array([self.evaluate_at(x, point) for point in points])
        return vectorized.shape == looped.shape and np.allclose(
            vectorized, looped, rtol=_BROADCAST_RTOL, atol=0, equal_nan=True
        )


@dataclass(frozen=True, eq=False)
class CurveMean(Mean):
    """A `Curve` as the mean function. Each parameter of the curve is a predictor for terms.

    ``difference_steps`` are the central-difference steps, small relative to each parameter's
    conditional standard deviation. The curve is linear in the parameters at ``linear_indices``.
    """

    is_linear = is_rowwise = False

    curve: Curve
    difference_steps: Array
    linear_indices: tuple[int, ...] = ()

    @classmethod
    def from_centre(
        cls,
        curve: Curve,
        priors: dict[str, Prior],
        centre: Array,
        whitening: Whitening,
        jacobian: Array,
        prior_widths: Array,
        scaling: NonCenteredScaling | None = None,
    ) -> Self:
        """Create a curve mean whose coordinates whiten the Gauss-Newton posterior at ``centre``.

        ``jacobian``, of shape (n, p), has each row divided by its noise standard deviation.
        ``prior_widths``, of shape (p,), act as the standard deviations of Normal priors.
        """
        R = np.linalg.qr(np.vstack([jacobian * prior_widths, np.eye(len(prior_widths))]), mode="r")
        scale_matrix = prior_widths[:, None] * np.linalg.inv(R)
        coefficients = Coefficients.from_priors(
            "beta", "term", priors, centre, scale_matrix, scaling=scaling
        )
        conditional_sds = 1 / np.hypot(np.linalg.norm(jacobian, axis=0), 1 / prior_widths)
        steps = _CENTRAL_STEP_FRACTION * np.minimum(
            conditional_sds, _MAX_SD_TO_PRIOR_WIDTH * prior_widths
        )
        return cls(coefficients, whitening, curve, steps)

    @property
    def description(self) -> str:
        return f"the curve {self.curve.name}"

    @property
    def predictors(self) -> Sequence[str]:
        return self.curve.arguments

    @property
    def conditionally_linear_indices(self) -> Sequence[int]:
        return self.linear_indices

    def build_columns(self, design: Design, fitted: bool) -> Columns:
        baseline = self.evaluate_at(design, self.coefficients.centre)
        return {"x": design.X.T, "baseline": np.nan_to_num(baseline, posinf=0.0, neginf=0.0)}

    def compute_deviation(self, values: Values, columns: Columns, predictors: Values) -> Tensor:
        x, arguments = columns["x"], []
        is_symbolic = not isinstance(strip_tape(values["beta"]), np.ndarray)
        for j, name in enumerate(self.curve.names):
            coefficient = values["beta"][j] if is_symbolic else values["beta"][..., j, None]
            arguments.append(coefficient + predictors[name] if name in predictors else coefficient)
        if is_symbolic:
            return self._evaluate_symbolic(x, arguments) - columns["baseline"]
        points = list(map(strip_tape, arguments))
        deviation = self._evaluate_numeric(x, points) - columns["baseline"]
        if not isinstance(arguments[0], TapedArray):
            return deviation

        def record_argument(j: int) -> TapedArray:
            def compute_vjp(gradient: Array) -> Array:
                # f is opaque to the tape, so use central differences.
                above, below = (
                    self._evaluate_numeric(x, [*points[:j], points[j] + step, *points[j + 1 :]])
                    for step in (self.difference_steps[j], -self.difference_steps[j])
                )
                return gradient * (above - below) / (2 * self.difference_steps[j])

            # The nodes are summed, so only the first one carries the value.
            return arguments[j].record_operation(
                np.zeros_like(deviation) if j else deviation, compute_vjp
            )

        return reduce(add, map(record_argument, range(len(arguments))))

    @cached_property
    def _broadcast_cache(self) -> dict[tuple[int, ...], bool]:
        """Whether ``f`` broadcasts, by shape of x. Filled lazily, because ``f`` is not saved."""
        return {}

    def _evaluate_numeric(self, x: Array, arguments: list[Array]) -> Array:
        if x.shape not in self._broadcast_cache:
            probes = self.coefficients.centre + np.outer([0, 1, 2], self.difference_steps)
            self._broadcast_cache[x.shape] = self.curve.supports_broadcasting(x, probes)
        if self._broadcast_cache[x.shape]:
            return self.curve(x, arguments)
        by_draw = zip(*(a[:, 0] if a.shape[1] == 1 else a for a in arguments), strict=True)
        return np.array([self.curve.evaluate_at(x, point) for point in by_draw])

    def _evaluate_symbolic(self, x: Array, arguments: list[Tensor]) -> Tensor:
        import pytensor.tensor as pt

        try:
            return pt.as_tensor(self.curve(x, arguments)) + pt.zeros(x.shape[1])
        except Exception as error:  # user code may raise any exception on symbolic inputs
            raise InputError(
                f"PyMC cannot trace f ({type(error).__name__}: {error}). Write it with operators "
                'and simple NumPy functions such as np.exp, or use sampler="auto" or "emcee".'
            ) from error

    def evaluate_at(self, design: Design, coefficients: Array) -> Array:
        return self.curve.evaluate_at(design.X.T, coefficients)

    def compute_jacobian(self, design: Design) -> Array:
        return self.curve.compute_jacobian(design.X.T, self.coefficients.centre)
