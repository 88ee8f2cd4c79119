"""Posterior summaries of expressions of the parameters."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.data.expression import Expression, Interpreter, is_global
from bayesrobust.data.messages import describe_choices, suggest_name
from bayesrobust.data.safety import require_safe_expression
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.quantities import summarize_quantities


def summarize_expressions(
    draws: Array, labels: list[str], expressions: Any, context: Mapping[str, Any], ci_prob: float
) -> pd.DataFrame:
    """Summarize each expression over ``draws``, which has one column for each of ``labels``."""
    values = evaluate_expressions(draws, labels, expressions, context)
    return summarize_quantities(values.to_numpy(), values.columns, ci_prob)


def evaluate_expressions(
    draws: Array, labels: list[str], expressions: Any, context: Mapping[str, Any]
) -> pd.DataFrame:
    """Evaluate the expressions, with one row per draw and one labelled column per expression."""
    items = expressions if isinstance(expressions, list | tuple) else [expressions]
    texts = list(expressions.values()) if isinstance(expressions, Mapping) else items
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(
            f'derive takes an expression such as "-Intercept / x", or a list or dict of them; got '
            f"{expressions!r}."
        )
    indices = {label: j for j, label in reversed(list(enumerate(labels)))}
    derived = np.column_stack(
        [_evaluate_expression(text, draws, indices, context) for text in texts]
    )
    return pd.DataFrame(
        derived, columns=list(expressions if isinstance(expressions, Mapping) else texts)
    )


def _evaluate_expression(
    text: str, draws: Array, indices: Mapping[str, int], context: Mapping[str, Any]
) -> Array:
    expression = Expression.from_source(_quote_labels(text, indices))
    require_safe_expression(expression.tree, context, indices)
    used_names = [name for name, _ in expression.iter_names()]
    if unknown := [
        name for name in used_names if name not in indices and not is_global(name, context)
    ]:
        names = sorted(indices, key=indices.__getitem__)
        raise InputError(
            f"{text!r} uses {unknown[0]!r}, which is not a parameter."
            f"{suggest_name(unknown[0], names)} The parameters are {describe_choices(names)}."
        )
    values = {name: pd.Series(draws[:, indices[name]]) for name in used_names if name in indices}
    try:
        with np.errstate(all="ignore"):
            result = Interpreter(values, values, context, {}).evaluate_node(expression.tree)
        derived = np.broadcast_to(np.asarray(result, dtype=float), len(draws))
    except Exception as error:  # the user's own functions may raise anything
        raise InputError(
            f"Cannot evaluate {text!r} as one number for each draw: {error}"
        ) from error
    if undefined_fraction := np.mean(~np.isfinite(derived)):
        raise InputError(
            f"{text!r} is undefined in {undefined_fraction:.2%} of the draws, so it has no "
            "interval. Check the signs of its parameters in fit.summary()."
        )
    return derived


def _quote_labels(text: str, labels: Mapping[str, int]) -> str:
    """Add backticks around labels such as ``site[T.b]``, which users copy from the summary."""
    non_identifiers = [label for label in labels if not label.isidentifier() and label in text]
    if not non_identifiers:
        return text
    names = "|".join(map(re.escape, sorted(non_identifiers, key=len, reverse=True)))
    return re.sub(
        rf"`[^`]*`|(?<![\w.])({names})(?!\w)", lambda m: f"`{m[1]}`" if m[1] else m[0], text
    )
