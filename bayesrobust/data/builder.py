"""Build a `Design` from a formula and a table, or from the x and y of a curve."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data import options as row_options
from bayesrobust.data.columns import NOTES_KEY, get_column, to_column, to_dataframe
from bayesrobust.data.design import Design
from bayesrobust.data.encoder import Encoder
from bayesrobust.data.encoding import build_curve_table, encode_design_fields
from bayesrobust.data.expression import find_used_columns
from bayesrobust.data.family_options import apply_family_options, find_ordered_levels
from bayesrobust.data.formula import ParsedFormula, parse_formula, require_safe_formula
from bayesrobust.data.reading import describe_time_units, find_binary_labels, read_training_columns
from bayesrobust.errors import InputError


def build_design(
    formula: str,
    data: Any,
    *,
    context: Mapping[str, Any] | None = None,
    detect_ordinal: bool = False,
    require_order: bool = False,
    **keywords: Any,
) -> Design:
    """Validate `data` against `formula` and encode it as arrays.

    Parameters
    ----------
    formula : str
        For example ``"log(y) ~ x + C(g)"``.
    data : DataFrame, Polars frame, Arrow table, dict of columns or structured array
    context : mapping, optional
        Functions, modules and constants that formulas may use, besides the built-in transforms.
    detect_ordinal : bool, default False
        Whether to read an ordered Categorical response with over two levels as ordinal.
    require_order : bool, default False
        Whether to refuse a response with over two labels that is not such a Categorical.
    **keywords
        The per-row keywords of `Model` (a Series is aligned on its index); ``formulas``, as in
        `fit_curve`; ``outcomes``, the values of a binary or ordinal response in order; and
        ``ordinal``, true for the latter.

    Raises
    ------
    InputError
        If a column or argument is invalid.
    """
    frame, sigma = to_dataframe(data), keywords.get("sigma")
    if not (sigma is None or _is_one_sided(sigma)):
        raise InputError("sigma must be a one-sided formula such as '~ x'. Error bars go in yerr=.")
    if not isinstance(context, Mapping | None):
        raise InputError(f"context must map names to functions; got a {type(context).__name__}.")
    options, generated_columns = row_options.normalize_row_options(keywords, frame.index)
    if "group_slopes" in options and "group" not in options:
        raise InputError("group_slopes needs group=, the column that names each row's group.")
    option_columns = {name for _, name, _ in row_options.iter_option_columns(options)}
    available_columns = [name for name in frame.columns.tolist() if name not in option_columns]
    mean = parse_formula(formula, available_columns, context or ())
    if mean.response is None or not (mean.terms or mean.groups or mean.smooths):
        raise InputError(f"The formula {formula!r} needs a response and a term, as in 'y ~ x'.")
    if detect_ordinal and (
        levels := find_ordered_levels(frame, mean.response.label, require_order)
    ):
        options |= {"outcomes": levels, "ordinal": True}
    if "outcomes" not in options and (
        binary_labels := find_binary_labels(frame, mean.response.label)
    ):
        options["outcomes"] = binary_labels

    response_columns = find_used_columns([mean.response], available_columns)
    dot_columns = [name for name in available_columns if name not in response_columns]
    encoder = _build_encoder(mean, options, dot_columns, context or {})
    texts = formula, sigma, options.get("zero"), *_get_parameter_formulas(options).values()
    for text in filter(None, texts):
        require_safe_formula(text, encoder.context, {*frame.columns, *generated_columns})

    notes: list[str] = list(frame.attrs.get(NOTES_KEY, ()))
    columns, row_mask = read_training_columns(frame, generated_columns, encoder, options, notes)
    fields = encode_design_fields(encoder, options, columns, row_mask, frame.index, None)
    fields = apply_family_options(fields, options, None)
    row_options.validate_xerr_terms(options.get("xerr", {}), mean, fields["predictor_names"])
    if fields["censored"] is not None and fields["censored"].all():
        name = "event" if "event" in options else "censored"
        raise InputError(f"{name} marks every row as censored. At least one must be uncensored.")
    if fields["censored"] is not None and fields["yerr"] is not None:
        fields["yerr"] = row_options.impute_censored_yerr(
            fields["yerr"], fields["censored"], frame.index[row_mask], notes
        )
    return Design(
        formula=formula,
        response=mean.response.label,
        options=options,
        notes=(*notes, *describe_time_units(columns, encoder)),
        encoder=encoder,
        **fields,
    )


def build_curve_design(x: Any, y: Any, data: Any = None, **options: Any) -> Design:
    """Build the design of a curve y = f(x). `options` are those of `build_design`.

    With `data`, `x` and `y` are column names. Otherwise `x` has shape (n,), or (k, n) as in
    SciPy's ``curve_fit``, the columns are named "x" (or "x0", "x1", ...) and "y", and the index of
    a Series supplies the row labels.
    """
    if data is not None:
        names = [x] if isinstance(x, str) or not np.iterable(x) else list(x)
        if not all(isinstance(name, str) for name in (*names, y)):
            raise InputError("With data=, x and y must be the names of its columns.")
        return build_curve_design_from_table(
            to_dataframe(data), curve={"x": names, "y": y}, **options
        )
    if isinstance(x, str) or isinstance(y, str):
        raise InputError("x or y is a column name, so data= is required. Pass the table as data=.")
    if np.ndim(y) != 1:
        raise InputError(f"y must have shape (n,), not {np.shape(y)}.")
    if isinstance(x, np.ndarray) and x.ndim > 1 and x.shape[1:] != (len(y),):
        raise InputError(f"x must have shape ({len(y)},) or (k, {len(y)}), not {x.shape}.")
    table = build_curve_table(x, None, y.index if isinstance(y, pd.Series) else None)
    table["y"] = to_column(y, table.index, "y").array
    return build_curve_design_from_table(table, **options)


def normalize_curve_xerr(options: dict[str, Any], x: Sequence[str]) -> dict[str, Any]:
    """Return `options` with a bare ``xerr`` converted to a dict keyed by the names in `x`."""
    if isinstance(xerr := options.get("xerr"), Mapping | None):
        return options
    return options | {"xerr": dict.fromkeys(x, xerr)}


def build_curve_design_from_table(table: pd.DataFrame, **options: Any) -> Design:
    """Build, or rebuild, the design of a curve from its `table` and `options`."""
    curve_columns = options.get(
        "curve", {"x": [name for name in table if name.startswith("x")], "y": "y"}
    )
    for name in (*curve_columns["x"], curve_columns["y"]):
        get_column(table, name, "The curve")
        if "`" in name:
            raise InputError(f"The name of the column {name!r} holds a backtick. Rename it.")
    options = normalize_curve_xerr(options, curve_columns["x"])
    if len(options.get("xerr") or ()) > 1:
        raise InputError("A curve takes error bars on one x. Name it, as in xerr={'x0': bars}.")
    terms = " + ".join(f"`{name}`" for name in curve_columns["x"])
    design = build_design(f"`{curve_columns['y']}` ~ 0 + {terms}", table, **options)
    for name in curve_columns["x"]:
        if name not in design.predictor_names:
            raise InputError(f"{name} must hold numbers, not {table[name].dtype}.")
    suffixes = [
        f"; {name} ~ {text.strip('~ ')}" for name, text in _get_parameter_formulas(options).items()
    ]
    formula = f"{curve_columns['y']} ~ f({', '.join(curve_columns['x'])}){''.join(suffixes)}"
    return replace(design, formula=formula, terms=())


def _get_parameter_formulas(options: Mapping[str, Any]) -> Mapping[str, str]:
    """Validate ``options["formulas"]``, and start each formula with "~"."""
    formulas = options.get("formulas") or {}
    if not (isinstance(formulas, Mapping) and all(isinstance(t, str) for t in formulas.values())):
        raise InputError(
            f'formulas must be a dict such as {{"top": "diet + (1 | plate)"}}; got {formulas!r}.'
        )
    return {name: "~" + text.lstrip().removeprefix("~") for name, text in formulas.items()}


def _is_one_sided(text: Any) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("~")


def _build_encoder(
    mean: ParsedFormula,
    options: Mapping[str, Any],
    dot_columns: Sequence[str],
    context: Mapping[str, Any],
) -> Encoder:
    """Parse the one-sided formulas in `options`, in which ``.`` expands to `dot_columns`."""
    parameter_formulas = {
        name: _parse_one_sided_formula(f"formulas[{name!r}]", text, dot_columns, context)
        for name, text in _get_parameter_formulas(options).items()
    }
    if "zero" in options:
        parameter_formulas["zero"] = _parse_zero_formula(options["zero"], dot_columns, context)
    scale = None
    if "sigma" in options:
        scale = _parse_one_sided_formula("sigma", options["sigma"], dot_columns, context)
    formulas = [mean, *filter(None, [scale]), *parameter_formulas.values()]
    return Encoder(mean, scale, parameter_formulas, _select_used_context(context, formulas))


def _parse_one_sided_formula(
    argument: str, text: str, columns: Sequence[str], context: Any
) -> ParsedFormula:
    """Parse the one-sided formula of ``sigma`` or of a curve parameter."""
    formula = parse_formula(text, columns, context)
    if () not in formula.terms:
        raise InputError(f"{argument}={text!r} must keep its intercept. Remove the 0 or -1.")
    if formula.offsets:
        raise InputError(f"offset() is not supported in {argument}. Add the column as a term.")
    return formula


def _parse_zero_formula(text: Any, columns: Sequence[str], context: Any) -> ParsedFormula:
    if not _is_one_sided(text):
        raise InputError(f"zero must be a one-sided formula such as '~ x'; got {text!r}.")
    formula = _parse_one_sided_formula("zero", text, columns, context)
    if formula.groups or formula.smooths:
        raise InputError(
            f"zero={text!r} has a group term or s(), which zero= does not support. Use fixed "
            "effects, such as C(g) or bs(x, df=4)."
        )
    return formula


def _select_used_context(
    context: Mapping[str, Any], formulas: Sequence[ParsedFormula]
) -> dict[str, Any]:
    """Select the entries of `context` that `formulas` use, so a design retains no others."""
    factors = (
        factor for formula in formulas for factor in (formula.response, *formula.factors) if factor
    )
    nodes = (node for factor in factors for node in ast.walk(factor.tree))
    used_names = {node.id.partition(".")[0] for node in nodes if isinstance(node, ast.Name)}
    return {name: context[name] for name in used_names if name in context}
