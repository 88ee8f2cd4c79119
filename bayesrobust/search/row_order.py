"""A canonical row order, which makes the search invariant to the order of the input rows."""

from collections.abc import Iterable
from dataclasses import fields, replace
from operator import is_
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.serial import BY_ROW, ROW_INDICES, Serial
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.scale import compute_robust_scale, median


def find_canonical_order(design: Design) -> Array:
    """Sort the rows by their values, then shuffle them, so that any stride is a random sample.

    The sort keys are invariant to the units of each column.
    """
    indicators = (x != x.min() for x in (*design.X.T, *(g.codes for g in design.groups)))
    scores = (np.arcsinh((x - median(x)) / compute_robust_scale(x)) for x in design.predictors.T)
    tie_break, key = (
        _sum_with_random_weights(columns, design.n) for columns in (indicators, scores)
    )
    return np.lexsort((tie_break, design.y, key))[create_search_rng().permutation(design.n)]


def _sum_with_random_weights(columns: Iterable[Array], row_count: int) -> Array:
    rng = create_search_rng()
    return sum((rng.uniform(1, 2) * column for column in columns), np.zeros(row_count))


def restore_row_order[T](value: T, order: Array) -> T:
    """Map part of a spec built on ``design.select_rows(order)`` back to the original row order."""
    changes: dict[str, Any] = {}
    if isinstance(value, tuple):
        restored = tuple(restore_row_order(entry, order) for entry in value)
        return value if all(map(is_, restored, value, strict=True)) else restored  # type: ignore[return-value]
    for field in fields(value) if isinstance(value, Serial) else ():  # type: ignore[arg-type]
        old = getattr(value, field.name)
        if old is not None and field.metadata == BY_ROW:
            new = np.empty_like(old)
            new[..., order] = old
        elif field.metadata == ROW_INDICES:
            new = order[old]
        else:
            new = restore_row_order(old, order)
        if new is not old:
            changes[field.name] = new
    return replace(value, **changes) if changes else value  # type: ignore[type-var]
