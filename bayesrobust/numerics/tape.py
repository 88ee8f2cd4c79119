"""Reverse-mode automatic differentiation of NumPy arithmetic, without compilation.

Model code uses only operators and NumPy ufuncs, so it runs on plain arrays, on `TapedArray` and
on PyTensor variables. The first axis indexes draws, which are differentiated independently.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import sparse, special

from bayesrobust.numerics.arrays import Array, Tensor, sum_rows
from bayesrobust.numerics.densities import SQRT_TWO_PI

# Python floats, which do not promote float32 arrays to float64.
_SQRT_HALF, _SQRT_TWO_OVER_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)
_TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)
_LOG_2, _LOG_10 = math.log(2), math.log(10)
_MAX_DENSE_CELLS = 2**14  # a smaller indicator matrix is faster to build dense than sparse
_MAX_EXPONENT = 80  # keeps exp finite in float32
_DIFFERENCE_STEP, _DIFFERENCE_FLOOR = 1e-5, 1e-3  # the step is relative to |x| plus the floor

type GradientRules = tuple[Callable[..., Array], ...]

# For each ufunc, the gradient of each input from (output gradient, output, *inputs).
_GRADIENT_RULES: dict[np.ufunc, GradientRules] = {
    np.add: (lambda g, out, a, b: g, lambda g, out, a, b: g),
    np.subtract: (lambda g, out, a, b: g, lambda g, out, a, b: -g),
    np.multiply: (lambda g, out, a, b: g * b, lambda g, out, a, b: g * a),
    np.divide: (lambda g, out, a, b: g / b, lambda g, out, a, b: -g * (out / b)),
    np.power: (
        lambda g, out, a, b: g * b * a ** (b - 1),
        lambda g, out, a, b: g * special.xlogy(out, a),
    ),
    np.maximum: (lambda g, out, a, b: g * (a >= b), lambda g, out, a, b: g * (a < b)),
    np.minimum: (lambda g, out, a, b: g * (a <= b), lambda g, out, a, b: g * (a > b)),
    np.logaddexp: (
        lambda g, out, a, b: g * np.exp(a - out),
        lambda g, out, a, b: g * np.exp(b - out),
    ),
    np.hypot: (lambda g, out, a, b: g * (a / out), lambda g, out, a, b: g * (b / out)),
    np.matmul: (lambda g, out, a, b: g @ b.T,),
    np.negative: (lambda g, out, a: -g,),
    np.positive: (lambda g, out, a: g,),
    np.absolute: (lambda g, out, a: g * np.sign(a),),
    np.reciprocal: (lambda g, out, a: -g * out * out,),
    np.square: (lambda g, out, a: 2 * g * a,),
    np.sqrt: (lambda g, out, a: 0.5 * g / out,),
    np.exp: (lambda g, out, a: g * out,),
    np.expm1: (lambda g, out, a: g * np.exp(a),),
    np.log: (lambda g, out, a: g / a,),
    np.log1p: (lambda g, out, a: g / (1 + a),),
    np.log2: (lambda g, out, a: g / (a * _LOG_2),),
    np.log10: (lambda g, out, a: g / (a * _LOG_10),),
    np.sin: (lambda g, out, a: g * np.cos(a),),
    np.cos: (lambda g, out, a: -g * np.sin(a),),
    np.tan: (lambda g, out, a: g * (1 + out * out),),
    np.arctan: (lambda g, out, a: g / (1 + a * a),),
    np.sinh: (lambda g, out, a: g * np.cosh(a),),
    np.cosh: (lambda g, out, a: g * np.sinh(a),),
    np.arcsinh: (lambda g, out, a: g / np.hypot(a, 1),),
    np.tanh: (lambda g, out, a: g * (1 - out * out),),
    special.ndtr: (lambda g, out, a: g * np.exp(-0.5 * a * a) * (1 / SQRT_TWO_PI),),
    special.log_ndtr: (lambda g, out, a: g * _SQRT_TWO_OVER_PI / special.erfcx(-a * _SQRT_HALF),),
    special.expit: (lambda g, out, a: g * out * special.expit(-a),),
    special.erf: (lambda g, out, a: g * np.exp(-a * a) * _TWO_OVER_SQRT_PI,),
    special.erfc: (lambda g, out, a: -g * np.exp(-a * a) * _TWO_OVER_SQRT_PI,),
    special.gammaln: (lambda g, out, a: g * special.digamma(a),),
}
# These are piecewise constant, so they return plain arrays and are not recorded.
_COMPARISONS = frozenset(
    [
        np.less,
        np.less_equal,
        np.greater,
        np.greater_equal,
        np.equal,
        np.not_equal,
        np.isfinite,
        np.isnan,
        np.isinf,
        np.sign,
    ]
)


class Tape:
    """The operations awaiting backpropagation, in execution order."""

    def __init__(self) -> None:
        # Each entry is (output, gradient rules, inputs, arguments of the rules).
        self.pending_operations: list[
            tuple[TapedArray, GradientRules, Sequence[Any], Sequence[Any]]
        ] = []

    @contextmanager
    def record_segment(self) -> Iterator[None]:
        """On exit, backpropagate through the operations recorded in the context, and free them."""
        pending, start = self.pending_operations, len(self.pending_operations)
        yield
        while len(pending) > start:
            node, rules, inputs, arguments = pending.pop()
            if (gradient := node.gradient) is not None:
                for rule, x in zip(rules, inputs, strict=False):
                    if type(x) is TapedArray:
                        x.add_gradient(rule(gradient, *arguments))


def _build_operators(ufunc: np.ufunc, identity: float) -> tuple[Any, Any]:
    """Build an operator and its reflection, avoiding NumPy's dispatch cost on small arrays."""
    rules = _GRADIENT_RULES[ufunc]

    def apply_operator(self: TapedArray, other: Any) -> TapedArray:
        if type(other) is float and other == identity:
            return self
        a, b = self.value, other.value if type(other) is TapedArray else other
        node = TapedArray(self.tape, out := ufunc(a, b))
        self.tape.pending_operations.append((node, rules, (self, other), (out, a, b)))
        return node

    def apply_reflected(self: TapedArray, other: Any) -> TapedArray:
        node = TapedArray(self.tape, out := ufunc(other, self.value))
        self.tape.pending_operations.append((node, rules, (other, self), (out, other, self.value)))
        return node

    return apply_operator, apply_operator if ufunc in (np.add, np.multiply) else apply_reflected


class TapedArray(NDArrayOperatorsMixin):
    """An array whose arithmetic is recorded on a tape."""

    __slots__ = ("gradient", "tape", "value")
    __add__, __radd__ = _build_operators(np.add, 0.0)
    __sub__, __rsub__ = _build_operators(np.subtract, 0.0)
    __mul__, __rmul__ = _build_operators(np.multiply, 1.0)
    __truediv__, __rtruediv__ = _build_operators(np.divide, 1.0)

    def __init__(self, tape: Tape, value: Array) -> None:
        self.tape, self.value = tape, value
        self.gradient: Array | None = None

    def add_gradient(self, gradient: Array) -> None:
        if gradient.shape != self.value.shape:
            if self.value.shape[-1] == 1:
                gradient = sum_rows(gradient)[..., None]
            else:
                gradient = np.broadcast_to(gradient, self.value.shape)
        self.gradient = gradient if self.gradient is None else self.gradient + gradient

    def record_operation(self, value: Array, vjp: Callable[[Array], Array]) -> TapedArray:
        """Record ``value`` as a function of this array, with vector-Jacobian product ``vjp``."""
        node = TapedArray(self.tape, value)
        self.tape.pending_operations.append((node, (vjp,), (self,), ()))
        return node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        values = [x.value if type(x) is TapedArray else x for x in inputs]
        rules = _GRADIENT_RULES.get(ufunc)
        if rules is None or options or method != "__call__":
            if method == "__call__" and ufunc in _COMPARISONS and not options:
                return ufunc(*values)
            # `a += b` arrives with out=, and rebinds the name to a new node.
            if (
                rules is None
                or method != "__call__"
                or not _is_augmented_assignment(inputs, options)
            ):
                raise _build_no_derivative_error(ufunc, method, options)
        if len(rules) < len(inputs) and type(inputs[-1]) is TapedArray:
            raise TypeError(
                f"There is no derivative of {ufunc.__name__} in argument {len(inputs)}, which "
                "must not depend on the parameters."
            )
        node = TapedArray(self.tape, ufunc(*values))
        self.tape.pending_operations.append((node, rules, inputs, (node.value, *values)))
        return node

    def __getitem__(self, key: Any) -> TapedArray:
        shape = self.value.shape
        if isinstance(key, tuple) and isinstance(columns := key[-1], np.ndarray):

            def compute_gather_vjp(gradient: Array) -> Array:
                if shape[1] * len(columns) < _MAX_DENSE_CELLS:
                    indicators = columns[:, None] == np.arange(shape[1])
                    return gradient @ indicators.astype(gradient.dtype)
                entries = np.ones(n := len(columns), gradient.dtype), columns, np.arange(n + 1)
                return (sparse.csc_array(entries, shape=(shape[1], n)) @ gradient.T).T

            return self.record_operation(self.value.take(columns, axis=1), compute_gather_vjp)

        def compute_slice_vjp(gradient: Array) -> Array:
            total = np.zeros(shape, gradient.dtype)
            total[key] = gradient
            return total

        return self.record_operation(self.value[key], compute_slice_vjp)

    def astype(self, dtype: type, copy: bool) -> TapedArray:
        # Gradients that cancel in double precision must also be accumulated in double precision.
        return self.record_operation(
            self.value.astype(dtype, copy=copy), lambda g: g.astype(self.value.dtype, copy=False)
        )


def _is_augmented_assignment(inputs: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return list(options) == ["out"] and options["out"][0] is inputs[0]


def _build_no_derivative_error(ufunc: np.ufunc, method: str, options: dict[str, Any]) -> TypeError:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if method == "__call__" and (ufunc in _GRADIENT_RULES or ufunc in _COMPARISONS):
        name += f" with {', '.join(f'{option}=' for option in options)}"
    supported = ", ".join(sorted(supported.__name__ for supported in _GRADIENT_RULES))
    return TypeError(f"There is no derivative of {name}. Write it with plain calls of {supported}.")


def strip_tape(x: Tensor) -> Tensor:
    """Return the value of ``x``, without its tape."""
    return x.value if type(x) is TapedArray else x


def apply_elementwise(function: Callable[..., Array], *inputs: Tensor) -> Tensor:
    """Apply an elementwise ``function`` in double precision, with central-difference derivatives.

    The result has the precision of the first input.
    """
    values = [np.asarray(strip_tape(x), float) for x in inputs]
    dtype = np.result_type(strip_tape(inputs[0]))
    result: Tensor = function(*values).astype(dtype, copy=False)
    for index, x in enumerate(inputs):
        if type(x) is TapedArray:
            step = _DIFFERENCE_STEP * (np.abs(values[index]) + _DIFFERENCE_FLOOR)
            above, below = (
                function(*values[:index], values[index] + h, *values[index + 1 :])
                for h in (step, -step)
            )
            # This term is zero, and has the right derivative.
            result = result + (x - x.value) * ((above - below) / (2 * step)).astype(dtype)
    return result


def add_to_objective(term: Tensor) -> Array:
    """Add ``term`` to the sum being differentiated, and return its total for each draw."""
    if type(term) is TapedArray:
        term.add_gradient(np.ones(term.value.shape, term.value.dtype))
    return strip_tape(term).sum(axis=-1, dtype=np.float64)


def normal_cdf(x: Tensor) -> Tensor:
    """Compute the standard Normal CDF of an array, a taped array or a PyTensor variable."""
    if isinstance(x, np.ndarray | TapedArray):
        return special.ndtr(x)
    import pytensor.tensor as pt

    return 0.5 * pt.erfc(-x / np.sqrt(2))


def log_add_exp(first: Tensor, second: Tensor) -> Tensor:
    """Compute ``np.logaddexp`` faster than NumPy, and for PyTensor variables too."""
    if isinstance(first, np.ndarray | TapedArray):
        return second - log_sigmoid(second - first)
    import pytensor.tensor as pt

    return pt.logaddexp(first, second)


def clip_below(x: Tensor, floor: float) -> Tensor:
    """Compute ``np.maximum(x, floor)``, for PyTensor variables too."""
    return np.maximum(x, floor) if isinstance(strip_tape(x), np.ndarray) else x.clip(floor, np.inf)


def gather_columns(x: Tensor, indices: Array) -> Tensor:
    """Return ``x[..., indices]`` in row-major order; NumPy's column-major result is slower."""
    return x.take(indices, axis=-1) if isinstance(x, np.ndarray) else x[..., indices]


def multiply_sparse(x: Tensor, matrix: sparse.csr_array) -> Tensor:
    """Multiply each draw of ``x`` by ``matrix``."""
    if type(x) is TapedArray:
        return x.record_operation(multiply_sparse(x.value, matrix), lambda g: (matrix.T @ g.T).T)
    if isinstance(x, np.ndarray):
        return (matrix @ x.T).T
    import pytensor.tensor as pt

    entries = matrix.tocoo()
    return pt.zeros(matrix.shape[0])[entries.row].inc(x[entries.col] * entries.data)


def log_sigmoid(x: Tensor) -> Tensor:
    """Compute ``-log(1 + exp(-x))``, many times faster than ``np.logaddexp``."""
    # Without AVX-512, log1p and expm1 cost several times as much as log and exp.
    if type(x) is TapedArray:
        return x.record_operation(
            log_sigmoid(x.value),
            lambda g: g / (1 + np.exp(x.value.clip(-_MAX_EXPONENT, _MAX_EXPONENT))),
        )
    result = np.abs(x)
    np.exp(np.negative(result, out=result), out=result)
    rounded = 1 + result
    result -= rounded - 1  # the rounding error of that sum
    result += np.log(rounded, out=rounded)
    return np.subtract(x.clip(-np.inf, 0), result, out=result)
