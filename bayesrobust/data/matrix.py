"""Build a model matrix from evaluated factors, with formulaic's contrasts and column names."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.materializers import FactorValues, PandasMaterializer
from formulaic.parser.types import Factor
from formulaic.parser.types import Term as FormulaicTerm
from formulaic.transforms import C

from bayesrobust.data.expression import MAX_COLUMNS, Categories
from bayesrobust.data.formula import FormulaTerm
from bayesrobust.errors import InputError, require_memory

# formulaic copies its output several times, so it is given a block of rows at a time.
_BLOCK_CELLS = 2**19
_MIN_BLOCK_ROWS = 4_096


def build_matrix(
    terms: tuple[FormulaTerm, ...], factors: Mapping[str, Any], n: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the (n, p) model matrix of `terms`, and its column names.

    Each value of `factors` is an array, a dict of arrays, or `Categories` holding a Categorical.
    """
    if not terms:
        return np.empty((n, 0)), ()
    widths = [
        math.prod(_count_min_columns(factors[factor.label]) for factor in term) for term in terms
    ]
    widest_term = ":".join(factor.label for factor in terms[int(np.argmax(widths))])
    _validate_matrix_size(n, sum(widths), widest_term)
    spec = ModelSpec(
        SimpleFormula(map(_to_formulaic_term, terms)), output="numpy", na_action="ignore"
    )
    block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // max(sum(widths), 1))
    matrix = np.empty((0, 0))
    for start in range(0, max(n, 1), block_rows):
        rows = slice(start, min(start + block_rows, n))
        context = {label: _slice_factor(value, rows) for label, value in factors.items()}
        materializer = PandasMaterializer(pd.DataFrame(index=range(rows.stop - start)), context)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                block = materializer.get_model_matrix(spec)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"Cannot apply the contrasts in C(): {error}") from error
        if start == 0:
            spec = block.model_spec
            _validate_matrix_size(n, block.shape[1], widest_term)
            matrix = np.empty((n, block.shape[1]))
        matrix[rows] = block.__wrapped__
    names = tuple(spec.column_names)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"Two terms would be named {repeated!r}. Rename that column.")
    return matrix, names


def _to_formulaic_term(term: FormulaTerm) -> FormulaicTerm:
    lookups = [Factor(factor.label, eval_method="lookup") for factor in term]
    # The parentheses distinguish the intercept from a column named "1".
    return FormulaicTerm(lookups or [Factor("(1)", eval_method="literal")])


def _count_min_columns(value: Any) -> int:
    if isinstance(value, Categories):
        return max(len(value.data.categories) - 1, 1)
    return len(value) if isinstance(value, dict) else 1


def _slice_factor(value: Any, rows: slice) -> Any:
    if isinstance(value, Categories):
        return C(value.data[rows], value.contrasts, spans_intercept=value.spans_intercept)
    if isinstance(value, dict):
        return FactorValues(
            {key: column[rows] for key, column in value.items()},
            metadata=getattr(value, "__formulaic_metadata__", None),
        )
    return value[rows]


def _validate_matrix_size(n: int, p: int, widest_term: str) -> None:
    remedy = (
        f"Its widest term is {widest_term!r}. Leave out identifiers, or pool many levels with "
        "(1 | g)."
    )
    if p > MAX_COLUMNS:
        raise InputError(
            f"The formula needs at least {p:,} columns; the limit is {MAX_COLUMNS:,}. {remedy}"
        )
    require_memory(f"model matrix, of {n:,} rows and at least {p:,} columns,", n * p, remedy)
