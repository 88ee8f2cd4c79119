"""NumPy's ufuncs and functions on PyTensor variables. Importing this module imports PyTensor."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import pytensor.tensor as pt
from numpy.lib.mixins import NDArrayOperatorsMixin
from pytensor.tensor import _as_tensor_variable

from bayesrobust.numerics.arrays import Tensor

# The functions that PyTensor lacks, or names differently from NumPy and SciPy.
_EQUIVALENTS: dict[str, Callable[..., Tensor]] = {
    "absolute": pt.abs,
    "divide": pt.true_div,
    "equal": pt.eq,
    "greater": pt.gt,
    "greater_equal": pt.ge,
    "hypot": lambda x, y: pt.sqrt(x * x + y * y),
    "less": pt.lt,
    "less_equal": pt.le,
    "log_ndtr": lambda x: pt.switch(
        x < 0,
        pt.log(pt.erfcx(-pt.minimum(x, 0) / 2**0.5) / 2) - x * x / 2,
        pt.log1p(-pt.erfc(pt.maximum(x, 0) / 2**0.5) / 2),
    ),
    "multiply": pt.mul,
    "ndtr": lambda x: pt.erfc(-x / 2**0.5) / 2,
    "ndtri": lambda p: 2**0.5 * pt.erfinv(2 * p - 1),
    "negative": pt.neg,
    "not_equal": pt.neq,
    "power": pt.pow,
    "subtract": pt.sub,
}


class SymbolicArray(NDArrayOperatorsMixin):
    """A PyTensor variable with NumPy's dispatch protocols, so that NumPy code builds a graph.

    A bare variable supports only the unary ufuncs that it has as methods, and has no ``len``.
    """

    def __init__(self, variable: Tensor) -> None:
        self.variable = variable

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # an in-place operator rebinds its name to the result
        if method != "__call__":
            return NotImplemented
        return self.__array_function__(ufunc, (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if (equivalent := _EQUIVALENTS.get(name, getattr(pt, name, None))) is None:
            raise TypeError(f"PyTensor has no equivalent of {name}")
        return to_symbolic(equivalent(*to_variables(args), **to_variables(kwargs)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return to_symbolic(getattr(self.variable, name))

    def __getitem__(self, index: Any) -> SymbolicArray:
        return SymbolicArray(self.variable[to_variables(index)])

    def __len__(self) -> int:
        if (length := self.variable.type.shape[0]) is None:
            raise TypeError("the length of this variable is not known until it is evaluated")
        return int(length)

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value cannot decide a Python condition")

    def __iter__(self) -> Iterator[SymbolicArray]:
        return (self[index] for index in range(len(self)))


@_as_tensor_variable.register(SymbolicArray)
def _get_variable(array: SymbolicArray, name: Any, ndim: Any, **options: Any) -> Tensor:
    return pt.as_tensor(array.variable, name, ndim, **options)


def to_symbolic(tree: Any) -> Any:
    """Wrap each PyTensor variable in a nested structure."""
    return _map_leaves(tree, pt.TensorVariable, SymbolicArray)


def to_variables(tree: Any) -> Any:
    """Invert `to_symbolic`."""
    return _map_leaves(tree, SymbolicArray, lambda array: array.variable)


def _map_leaves(tree: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    def map_child(child: Any) -> Any:
        return _map_leaves(child, leaf_type, function)

    if isinstance(tree, leaf_type):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_child(child) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map(map_child, tree))
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{f.name: map_child(getattr(tree, f.name)) for f in fields(tree)})
    return tree
