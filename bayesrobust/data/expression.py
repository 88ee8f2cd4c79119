"""Parse and interpret the Python-like expressions in a formula, such as ``log(x)``.

``eval`` is never called, so the syntax tree that is checked for safety is the one that is run.
"""

import ast
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import Any, cast

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from bayesrobust.data.messages import suggest_name
from bayesrobust.data.transforms import center_spline_transform, compute_logarithm
from bayesrobust.errors import InputError

MAX_COLUMNS = 2_000
NAMESPACES = ("np", "contr")


@dataclass(frozen=True)
class Categories:
    """The arguments of ``C()``, whose encoding is deferred until the levels are validated."""

    data: Any
    contrasts: Any = None
    _: KW_ONLY
    levels: Any = None
    spans_intercept: bool = True


_NUMPY_NAMES = "abs sqrt sin cos tan tanh log1p expm1 floor ceil minimum maximum pi"
FUNCTIONS: Mapping[str, Any] = {
    **{name: value for name, value in TRANSFORMS.items() if name not in ("lag", "hashed", "Q")},
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
    **{builtin.__name__: builtin for builtin in (int, float, len)},
    "exp10": lambda x: np.power(10.0, x),  # formulaic's computes x**10
    "log": compute_logarithm,
    **{name: center_spline_transform(TRANSFORMS[name]) for name in ("cc", "cr", "cs")},
    "C": Categories,
}
_ROWWISE_FUNCTIONS = [FUNCTIONS[name] for name in ("C", "I", "log")]  # besides ufuncs
_STRING_NAMES = """
    capitalize casefold cat contains count endswith extract find fullmatch get get_dummies isalnum
    isalpha isdecimal isdigit islower isnumeric isspace istitle isupper len lower lstrip match
    normalize removeprefix removesuffix replace rfind rsplit rstrip slice slice_replace split
    startswith strip swapcase title upper zfill
"""
STRING_METHODS = frozenset(_STRING_NAMES.split())
_BASIS_TRANSFORMS = [FUNCTIONS[name] for name in ("bs", "cc", "cr", "cs", "poly")]
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: base ** (power * 1.0),  # integer powers can grow without bound
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_STRING_OR_NAME = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
    | `(?P<quoted>[^`]+)`
    | (?<![\w.])(?P<name>[^\W\d][\w.]*+)(?!\s*=[^=])(?=(?P<call>\s*\()?)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Expression:
    """One factor of a formula: its `label` in the results, and its syntax `tree`.

    In `label_tree`, names are spelled as in the label, with any backticks.
    """

    label: str
    tree: ast.expr
    label_tree: ast.expr

    @classmethod
    def from_column(cls, name: str) -> Expression:
        return cls(name, ast.Name(name), ast.Name(name))

    @classmethod
    def from_source(cls, source: str) -> Expression:
        """Parse Python in which names may be `backticked`, dotted or keywords."""
        names: dict[str, tuple[str, str]] = {}

        def replace_with_alias(match: re.Match[str]) -> str:
            if match["text"] or match["name"] in ("True", "False", "None"):
                return match[0]
            name, method = match["quoted"] or match["name"], ""
            if match["call"] and "." in name:
                name, _, method = name.rpartition(".")
                if name.endswith(".str") and method in STRING_METHODS:
                    name, method = name.removesuffix(".str"), f"str.{method}"
            alias = f"_{len(names)}"
            names[alias] = name, match[0] if match["quoted"] else name
            return f"{alias}.{method}" if method else alias

        aliased_source = _STRING_OR_NAME.sub(replace_with_alias, source).strip()
        try:
            tree = ast.parse(aliased_source, mode="eval").body
        except (SyntaxError, ValueError) as error:
            raise InputError(
                f"Cannot read {source!r} in the formula. Put backticks around a name with spaces "
                "or symbols, and pass anything beyond calls and arithmetic through context=."
            ) from error
        nodes = [
            (node, *names.get(node.id, (node.id, node.id)))
            for node in ast.walk(tree)
            if isinstance(node, ast.Name)
        ]
        for node, _, source_name in nodes:
            node.id = source_name
        label_tree = deepcopy(tree)
        for node, name, _ in nodes:
            node.id = name
        return cls(ast.unparse(label_tree), _QuotedNameTransformer().visit(tree), label_tree)

    @property
    def function_name(self) -> str:
        """The name of the function if this expression is a call to one, or else ""."""
        return getattr(self.tree.func, "id", "") if isinstance(self.tree, ast.Call) else ""

    def get_arguments(self) -> dict[int | str | None, Expression]:
        """Return the arguments of this call, by position or keyword."""
        trees, label_trees = (
            dict(enumerate(call.args)) | {keyword.arg: keyword.value for keyword in call.keywords}
            for call in (cast(ast.Call, self.tree), cast(ast.Call, self.label_tree))
        )
        return {
            key: self.from_column(tree.id)
            if isinstance(tree, ast.Name)
            else Expression(ast.unparse(label_trees[key]), tree, label_trees[key])
            for key, tree in trees.items()
        }

    def iter_names(self) -> Iterator[tuple[str, bool]]:
        """Yield each name used as a value, and whether it is the first argument of ``C()``."""
        return _iter_names(self.tree)


def find_used_columns(factors: Iterable[Expression], columns: Collection[str]) -> list[str]:
    """Return the `columns` that `factors` use, in order of appearance."""
    names = (name for factor in factors for name, _ in factor.iter_names())
    return [name for name in dict.fromkeys(names) if name in columns]


def is_global(name: str, context: Collection[str]) -> bool:
    """Return whether `name` is a built-in function, or is rooted in a namespace or `context`."""
    root = name.partition(".")[0]
    return name in FUNCTIONS or root in NAMESPACES or root in context


def resolve_global(
    name: str, context: Mapping[str, Any], get_member: Callable[[Any, str], Any] = getattr
) -> Any:
    """Look up the function or constant `name`, resolving each dot with `get_member`."""
    root, *attributes = name.split(".")
    namespace = {**FUNCTIONS, **context}
    if not is_global(name, context):
        raise InputError(
            f"{name!r} is not a known function.{suggest_name(root, namespace)} "
            f"Pass your own as context={{{root!r}: ...}}."
        )
    return reduce(get_member, attributes, namespace[root])


def create_unsupported_error(node: ast.AST) -> InputError:
    return InputError(
        f"{ast.unparse(node)} is not supported. Use calls, arithmetic and single comparisons "
        "joined by & or |, or pass a function through context=."
    )


class _QuotedNameTransformer(ast.NodeTransformer):
    """Replace ``Q("name")`` by a reference to the column."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return ast.Name(name)
        return self.generic_visit(node)


def _iter_names(node: ast.AST) -> Iterator[tuple[str, bool]]:
    children: Any
    match node:
        case ast.Name(name):
            yield name, False
            return
        case ast.Call(ast.Name("C"), [ast.Name(name), *others], keywords):
            yield name, True
            children = [*others, *keywords]
        case ast.Call(ast.Name(), arguments, keywords):
            children = [*arguments, *keywords]
        case _:
            children = ast.iter_child_nodes(node)
    for child in children:
        yield from _iter_names(child)


@dataclass
class Interpreter:
    """Evaluate expressions that passed `require_safe_expression` on one set of rows.

    Attributes
    ----------
    values, labels : mapping of Series
        The columns as used in arithmetic, and as passed to ``C()``.
    state : dict
        Quantities learned from the training rows, such as spline knots or ``x.mean()``. An entry
        is written on first use and only read afterwards.
    is_rowwise : bool
        Set to False when a function is called whose result may depend on other rows.
    """

    values: Mapping[str, pd.Series]
    labels: Mapping[str, pd.Series]
    context: Mapping[str, Any]
    state: dict[str, Any]
    is_rowwise: bool = True

    def evaluate_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return (
                    self.values[name] if name in self.values else resolve_global(name, self.context)
                )
            case ast.BinOp(_, ast.BitXor(), _):
                raise InputError("^ is not a power here. Write **, as in I(x**2).")
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return _OPERATORS[type(op)](self.evaluate_node(left), self.evaluate_node(right))
            case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
                return _OPERATORS[type(unary)](self.evaluate_node(operand))
            case ast.List(items) | ast.Tuple(items):
                return [self.evaluate_node(item) for item in items]
            case ast.Dict(keys, items):
                pairs = zip(keys, items, strict=True)
                return {
                    self.evaluate_node(key): self.evaluate_node(item) for key, item in pairs if key
                }
            case ast.Attribute(owner, name):
                return getattr(self.evaluate_node(owner), name)
            case ast.Call():
                return self._evaluate_call(node)
        raise create_unsupported_error(node)

    def _evaluate_call(self, node: ast.Call) -> Any:
        key = ast.dump(node)
        if key in self.state and not isinstance(self.state[key], dict):
            return self.state[key]
        function_name = node.func.id if isinstance(node.func, ast.Name) else None
        function = (
            resolve_global(function_name, self.context)
            if function_name
            else self.evaluate_node(node.func)
        )
        arguments = [self.evaluate_node(argument) for argument in node.args]
        keywords = {
            str(keyword.arg): self.evaluate_node(keyword.value) for keyword in node.keywords
        }
        match node.args:
            case [ast.Name(name), *_] if function is Categories and name in self.labels:
                arguments[0] = self.labels[name]
        if function in _BASIS_TRANSFORMS:
            sizes = [*arguments[1:2], keywords.get("df"), keywords.get("degree")]
            if any(isinstance(size, int | float) and size > MAX_COLUMNS for size in sizes):
                raise InputError(f"The limit is {MAX_COLUMNS:,} columns. Ask for fewer.")
        if getattr(function, "__is_stateful_transform__", False):
            return function(*arguments, **keywords, _state=self.state.setdefault(key, {}))
        result = function(*arguments, **keywords)
        if isinstance(result, int | float | np.number):
            self.state[key] = result
        elif not (isinstance(function, np.ufunc) or function in _ROWWISE_FUNCTIONS):
            self.is_rowwise = False
        return result
