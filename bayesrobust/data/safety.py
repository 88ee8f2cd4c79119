"""The allowlist of what a formula expression may call, applied when fitting and when loading.

Every listed function is pure. Excluded are functions that access files, draw random numbers,
modify their input, or interpret a string as code or as a method name (``eval``, ``query``,
``agg``, ``apply``, ``transform``, ``str.format``).
"""

import ast
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bayesrobust.data.expression import (
    FUNCTIONS,
    STRING_METHODS,
    create_unsupported_error,
    is_global,
    resolve_global,
)
from bayesrobust.data.foreign_syntax import FUNCTION_REMEDIES
from bayesrobust.errors import InputError, get_signature


def _split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Allowed NumPy members, in addition to all ufuncs.
_NUMPY_NAMES = _split_names(
    """
    pi e inf nan euler_gamma bool bool_ str_ int_ int8 int16 int32 int64 uint8 uint16 uint32 uint64
    float16 float32 float64 double single
    all any amax amin argmax argmin average corrcoef count_nonzero cov max mean median min ndim
    percentile prod ptp quantile shape size std sum trapezoid var nanargmax nanargmin nanmax nanmean
    nanmedian nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar
    angle around choose clip digitize fix i0 imag interp isclose isin isneginf isposinf nan_to_num
    piecewise real round searchsorted select sinc unwrap vectorize where
    argsort bincount convolve correlate cumprod cumsum cumulative_prod cumulative_sum diff ediff1d
    flip gradient histogram_bin_edges lexsort nancumprod nancumsum roll sort unique
    arange array asarray astype copy eye full full_like geomspace identity linspace logspace ones
    ones_like zeros zeros_like append column_stack concat concatenate delete diag expand_dims hstack
    insert pad ravel repeat reshape resize squeeze stack take tile transpose vstack
    dot inner kron outer poly1d polyder polyfit polyint polyval vander
    char emath fft linalg polynomial strings
    """
)
_PANDAS_NAMES = _split_names(
    """
    NA Categorical CategoricalDtype Series cut qcut get_dummies isna isnull notna notnull to_numeric
    to_datetime to_timedelta Timedelta Timestamp
    """
)
# NumPy submodules that export only mathematics or string handling.
_PURE_MODULES = tuple(
    f"numpy.{name}" for name in ("char", "fft", "lib.scimath", "linalg", "polynomial", "strings")
)
_CONTRASTS = _split_names("treatment SAS sum helmert diff poly custom")
# Methods and attributes of columns, arrays, windows, ufuncs and frozen distributions.
_METHODS = STRING_METHODS | _split_names(
    """
    abs add sub subtract mul multiply div divide truediv floordiv mod pow radd rsub rmul rdiv
    rtruediv rfloordiv rmod rpow dot eq ne lt le gt ge between isin isna isnull notna notnull
    clip round where mask case_when fillna ffill bfill interpolate map replace combine_first
    all any argmax argmin autocorr corr count cov first idxmax idxmin item kurt kurtosis last max
    mean median min mode nunique prod product quantile sem size skew std sum unique value_counts var
    argsort cumcount cummax cummin cumprod cumsum diff duplicated ngroup pct_change rank
    searchsorted shift ewm expanding groupby rolling
    astype copy drop_duplicates dropna flatten head tail nlargest nsmallest ravel rename reset_index
    reshape sort_values squeeze take to_frame to_list to_numpy tolist transpose
    T array imag index real shape values accumulate outer reduce
    str cat codes categories add_categories as_ordered as_unordered remove_categories
    remove_unused_categories rename_categories reorder_categories set_categories
    dt year quarter month day dayofweek day_of_week dayofyear day_of_year weekday hour minute second
    days day_name month_name total_seconds cdf sf pdf pmf ppf isf logcdf logsf logpdf logpmf
    """
)
# Arguments that make a function write into an array, each with its only allowed value.
_MUTATING_KEYWORDS = {"out": "None", "inplace": "False", "overwrite_input": "False", "copy": "True"}
# The number of positional arguments before ``out`` in NumPy methods. They are keyed by name,
# since the receiver's type is unknown before evaluation.
_METHOD_OUT_POSITIONS = {
    **dict.fromkeys(_split_names("all any argmax argmin dot max min round"), 1),
    **dict.fromkeys(_split_names("clip cumprod cumsum mean outer prod std sum take var"), 2),
    **dict.fromkeys(["accumulate", "reduce"], 3),
}
# The same for functions that may have no signature, or that forward extra arguments.
_FUNCTION_OUT_POSITIONS = ((np.dot, 2), (np.concatenate, 2), (np.piecewise, 3))
_ALLOWED_NODES = (
    *(ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


class _TrustedObject:
    """A placeholder for a trusted object of which only the name is known."""


# Sentinel for a column or the result of a computation.
_DATA = np.empty(0)


def require_safe_expression(
    tree: ast.expr, allowed: Collection[str] = (), columns: Collection[str] = ()
) -> None:
    """Raise `InputError` if an expression could have side effects. Nothing is evaluated.

    Parameters
    ----------
    tree : ast.expr
        The tree of an `Expression`.
    allowed : mapping, or collection of str
        The functions, constants and modules (with their public members) that the caller trusts.
        NumPy, pandas and their objects remain restricted to this module's allowlists.
    columns : collection of str
        The column names, which shadow functions and `allowed` names.
    """
    context = allowed if isinstance(allowed, Mapping) else dict.fromkeys(allowed, _TrustedObject())
    _SafetyChecker(context, columns).check_node(tree)


@dataclass(frozen=True)
class _SafetyChecker:
    context: Mapping[str, Any]
    columns: Collection[str]

    def check_node(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            # Reject a module used as a value: its functions would be checked as data methods.
            if isinstance(self._resolve_node(node), ModuleType):
                raise _create_unsafe_error(node)
        elif isinstance(node, ast.Call):
            self._check_call(node)
        elif isinstance(node, _ALLOWED_NODES):
            for child in ast.iter_child_nodes(node):
                self.check_node(child)
        else:
            raise create_unsupported_error(node)

    def _check_call(self, call: ast.Call) -> None:
        callee = ast.unparse(call.func)
        if callee in FUNCTION_REMEDIES and callee not in self.context:
            raise InputError(f"{callee}() is not supported. {FUNCTION_REMEDIES[callee]}")
        function = self._resolve_callee(call.func)
        if function is _DATA and isinstance(call.func, ast.Attribute):
            max_positional = _METHOD_OUT_POSITIONS.get(call.func.attr)
        else:
            max_positional = _find_output_position(function)
        if max_positional is not None and len(call.args) > max_positional:
            raise _create_overwrite_error(call, f"argument {max_positional + 1}")
        for keyword in call.keywords:
            name, value = keyword.arg, keyword.value
            if name is None or name.startswith("_"):
                raise _create_unsafe_error(keyword)
            if name in _MUTATING_KEYWORDS and ast.unparse(value) != _MUTATING_KEYWORDS[name]:
                raise _create_overwrite_error(call, f"{name}=")
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            self.check_node(argument)

    def _resolve_callee(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return self._resolve_name(node)
        if isinstance(node, ast.Attribute):
            return self._resolve_node(node)
        # Only np.poly1d, np.vectorize and context functions may return a callable. Others, such
        # as I(), could return their argument and bypass the checks on its call.
        if isinstance(node, ast.Call):
            factory = self._resolve_callee(node.func)
            is_from_context = ast.unparse(node.func).partition(".")[0] in self.context
            if (
                factory is np.poly1d
                or factory is np.vectorize
                or (is_from_context and factory is not _DATA)
            ):
                self._check_call(node)
                return _DATA
        raise _create_unsafe_error(node)

    def _resolve_node(self, node: ast.expr) -> Any:
        """Return the object that `node` names, or `_DATA` for a column or computed value."""
        match node:
            case ast.Name(name) if name not in self.columns and is_global(name, self.context):
                return self._resolve_name(node)
            case ast.Attribute(owner, name):
                return _resolve_member(self._resolve_node(owner), name, node)
            case ast.Name():
                return _DATA
        self.check_node(node)
        return _DATA

    def _resolve_name(self, node: ast.Name) -> Any:
        return resolve_global(
            node.id, self.context, lambda owner, name: _resolve_member(owner, name, node)
        )


def _resolve_member(owner: Any, name: str, node: ast.expr) -> Any:
    if name.startswith("_") or not _is_allowed_member(owner, name):
        raise _create_unsafe_error(node)
    if not isinstance(owner, ModuleType) and _is_data(owner):
        return _DATA
    member = getattr(owner, name, _TrustedObject())
    # Reject modules imported from another package, such as os.
    if isinstance(member, ModuleType) and _get_package_name(member) != _get_package_name(owner):
        raise _create_unsafe_error(node)
    return member


def _is_allowed_member(owner: Any, name: str) -> bool:
    if owner is FUNCTIONS["contr"]:
        return name in _CONTRASTS
    if not isinstance(owner, ModuleType):
        return name in _METHODS or not _is_data(owner)
    if owner is np:
        return name in _NUMPY_NAMES or isinstance(vars(np).get(name), np.ufunc)
    if owner.__name__.startswith(_PURE_MODULES):
        return name in getattr(owner, "__all__", ()) and not name.startswith("set_")
    if owner.__name__ == "pandas":
        return name in _PANDAS_NAMES
    return _get_package_name(owner) not in ("numpy", "pandas")


def _is_data(owner: Any) -> bool:
    """Return whether `owner` is a built-in or library type or instance, limited to `_METHODS`."""
    if isinstance(owner, SimpleNamespace | tuple):  # treated as namespaces
        return False
    classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    libraries = ("builtins", "formulaic", "numpy", "pandas")
    return any(_get_package_name(base) in libraries for base in classes if base is not object)


def _get_package_name(obj: Any) -> str:
    name = obj.__name__ if isinstance(obj, ModuleType) else getattr(obj, "__module__", "")
    return str(name).partition(".")[0]


def _find_output_position(function: Any) -> int | None:
    """Count the positional arguments that precede an output argument, or return None."""
    if isinstance(function, np.ufunc):
        return function.nin
    if _get_package_name(function) != "numpy":
        return None
    for candidate, max_positional in _FUNCTION_OUT_POSITIONS:
        if function is candidate:
            return max_positional
    try:
        parameters = get_signature(function).parameters.values()
    except TypeError, ValueError:
        return None
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    return next(
        (position for position, name in enumerate(names) if name in _MUTATING_KEYWORDS), None
    )


def _create_unsafe_error(node: ast.AST) -> InputError:
    apply_methods = ("agg", "apply", "pipe", "transform")
    is_apply_method = isinstance(node, ast.Attribute) and node.attr in apply_methods
    remedy = (
        "Write f(x) or x.map(f), with f in" if is_apply_method else "Pass a function of your own in"
    )
    return InputError(
        f"The formula uses {ast.unparse(node)}, which is not a known transform and could run "
        f"code. {remedy} context=, or compute the column first."
    )


def _create_overwrite_error(call: ast.Call, argument: str) -> InputError:
    is_logarithm = ast.unparse(call.func) == "np.log"
    remedy = "For another base, write log(x, 2)." if is_logarithm else "Leave that argument out."
    return InputError(
        f"The formula uses {ast.unparse(call)}, where {argument} could overwrite data. {remedy}"
    )
