"""Parse a smooth term, such as ``s(age, by=sex, k=10)``."""

import ast
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Self

from bayesrobust.data.expression import Expression, Interpreter
from bayesrobust.data.safety import require_safe_expression
from bayesrobust.errors import InputError

# The default and the allowed range of k in s(x, k=...).
_DEFAULT_KNOTS = 20
_MIN_KNOTS = 3
_MAX_KNOTS = 200


@dataclass(frozen=True)
class SmoothFormula:
    """A smooth term ``s(x)``. Its unpenalized components are ordinary terms of the formula.

    ``by`` gives each of its levels a separate smooth. A cyclic smooth whose ``period`` is None
    takes it from the data.
    """

    x: Expression
    knot_count: int
    by: Expression | None
    is_cyclic: bool
    period: float | None

    @classmethod
    def from_call(cls, call: Expression) -> Self:
        arguments = call.get_arguments()
        x, by = arguments.pop(0, None), arguments.pop("by", None)
        if x is None or not arguments.keys() <= {"k", "cyclic", "period"}:
            raise InputError(
                f"Cannot read {call.label}. A smooth takes one variable, and the keywords k, by, "
                "cyclic and period, as in s(x, k=30), s(age, by=sex) or s(month, cyclic=True)."
            )
        options = {key: _evaluate_constant(call, value) for key, value in arguments.items()}
        knot_count, period = options.get("k", _DEFAULT_KNOTS), options.get("period")
        is_cyclic = options.get("cyclic", period is not None)
        if not (isinstance(knot_count, int) and _MIN_KNOTS <= knot_count <= _MAX_KNOTS):
            raise InputError(f"In {call.label}, k must give {_MIN_KNOTS} to {_MAX_KNOTS} knots.")
        if not isinstance(is_cyclic, bool):
            raise InputError(f"In {call.label}, cyclic must be True or False.")
        if period is None:
            return cls(x, knot_count, by, is_cyclic, None)
        if not (is_cyclic and 0 < period < inf):
            raise InputError(f"In {call.label}, period must be positive, and needs cyclic=True.")
        return cls(x, knot_count, by, is_cyclic, float(period))

    @property
    def label(self) -> str:
        """The name of the spline, without its level of ``by``."""
        if self.period is not None:
            return f"s({self.x.label}, period {self.period:g})"
        return f"s({self.x.label}, cyclic)" if self.is_cyclic else f"s({self.x.label})"

    @property
    def key(self) -> tuple[str, str]:
        """A value that is equal for terms that differ only in their number of knots."""
        return self.label, "" if self.by is None else self.by.label

    @property
    def factors(self) -> tuple[Expression, ...]:
        return (self.x,) if self.by is None else (self.x, self.by)

    @property
    def unpenalized_terms(self) -> tuple[tuple[Expression, ...], ...]:
        """The null space of the penalty: a line for each level, or a constant if cyclic."""
        by_terms = () if self.by is None else ((self.by,),)
        if self.is_cyclic:
            return by_terms
        return ((self.x,), *by_terms, *((self.x, *term) for term in by_terms))


def _evaluate_constant(call: Expression, argument: Expression) -> float:
    """Evaluate a number, or arithmetic such as ``2 * pi``."""
    message = f"In {call.label}, {argument.label} must be a number, or True or False."
    if any(isinstance(node, ast.Call) for node in ast.walk(argument.tree)):
        raise InputError(message)
    try:
        require_safe_expression(argument.tree)
        value = Interpreter({}, {}, {}, {}).evaluate_node(argument.tree)
    except (ArithmeticError, InputError, TypeError) as error:
        raise InputError(message) from error
    if not isinstance(value, Real):
        raise InputError(message)
    return value  # type: ignore[return-value]
