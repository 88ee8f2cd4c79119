"""The weighted rows over which marginal means are averaged (Searle, Speed and Milliken 1980).

Numeric predictors are held at their means. The levels of a factor have equal weights, and those of
a nested factor have equal weights within each level of its parents.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from bayesrobust.data.columns import to_categorical
from bayesrobust.data.expression import find_used_columns
from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError
from bayesrobust.numerics.arrays import Array, create_search_rng

_MAX_LEVELS = 60  # of a column passed as factor or by
_MAX_FULL_GRID_ROWS = 20_000  # a larger grid is replaced by a Latin hypercube of about this size
_MAX_GRID_ROWS = 200_000
_MAX_CELLS = 5000
_OFFSET_DECIMALS = 10  # merges stratum offsets that differ only by rounding error
_SOURCE_ROW = "__source_row__"  # a temporary column that tracks rows through a merge


@dataclass(frozen=True)
class ReferenceGrid:
    """Rows of predictors, with weights that sum to 1 within each cell.

    Attributes
    ----------
    cells : DataFrame
        One row per marginal mean. The columns are those of ``by``, and then the focal factor.
    rows : DataFrame
        The predictors, sorted by cell.
    cell_indices, weights : arrays of shape (len(rows),)
    group_names : frozenset of str
        The grouping factors that define the cells. The effects of any others are zero.
    """

    cells: pd.DataFrame
    rows: pd.DataFrame
    cell_indices: Array
    weights: Array
    group_names: frozenset[str]


def parse_by(variables: Variables, by: Any, focal_name: str) -> list[str]:
    """Validate ``by``, and return its distinct column names."""
    names = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    if focal_name in names:
        raise InputError(f"by must not include {focal_name!r}, whose effect is being estimated.")
    for name in names:
        _require_factor(variables, name, "by")
    return list(dict.fromkeys(names))


def build_reference_grid(variables: Variables, factor: str, by: Any) -> ReferenceGrid:
    """Build the grid for the marginal means of ``factor`` within the levels of ``by``."""
    _require_factor(variables, factor, "factor")
    focal_names, table = [*parse_by(variables, by, factor), factor], variables.table
    # A column of two values counts as a factor, as it does in emmeans.
    covariates = {
        name: table[name].mean()
        for name in variables.names
        if name not in focal_names and variables.is_numeric(name) and table[name].nunique() > 2
    }
    names = [
        name for name in dict.fromkeys(focal_names + variables.names) if name not in covariates
    ]
    codes = pd.DataFrame({name: to_categorical(table[name]).codes for name in names})
    parents = _find_parents(variables, codes)
    # Where labels are reused within parents, a label alone does not identify a level.
    focal_names = [
        parent
        for parent in parents
        if parent not in focal_names
        and any(
            parent in parents[name] and not _is_nested(codes[name], codes[parent])
            for name in focal_names
        )
    ] + focal_names
    blocks = [
        _Block(codes, {name: parents[name] for name in block_names}, focal_names)
        for block_names in _partition_factors(variables, parents, focal_names)
    ]
    cell_codes, row_codes, cell_indices, weights = _combine_blocks(blocks, focal_names)

    def decode_levels(level_codes: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(
            {name: variables.get_levels(name).array[level_codes[name]] for name in level_codes}
        )

    rows = pd.DataFrame(
        {**variables.compute_reference_values(), **covariates, **decode_levels(row_codes)}
    )
    group_names = _select_groups(variables, focal_names)
    return ReferenceGrid(decode_levels(cell_codes), rows, cell_indices, weights, group_names)


def _select_groups(variables: Variables, focal_names: Sequence[str]) -> frozenset[str]:
    """Return the names of the grouping factors whose columns are all in ``focal_names``."""
    groups = [group for group in variables.design.groups if set(group.columns) <= {*focal_names}]
    used_names = {*variables.names, *(name for group in groups for name in group.columns)}
    for group in variables.design.groups:
        if unused := [k for k in group.columns if k in focal_names and k not in used_names]:
            others = [name for name in group.columns if name not in focal_names]
            raise InputError(
                f"{unused[0]!r} affects the mean only through {group.name}. Add {others} to by."
            )
    return frozenset(group.name for group in groups)


def _require_factor(variables: Variables, name: Any, argument: str) -> None:
    variables.require_predictor(argument, name)
    if not 1 < (level_count := variables.table[name].nunique()) <= _MAX_LEVELS:
        raise InputError(
            f"{argument} needs a column with 2 to {_MAX_LEVELS} values, and {name!r} has "
            f"{level_count:,}. For a continuous predictor, use slopes or predict_draws."
        )


def _require_size(count: int, limit: int, description: str) -> None:
    if count > limit:
        raise InputError(
            f"The marginal means need {count:,} {description}; the limit is {limit:,}. Use fewer "
            "columns in by, or derive or predict_draws."
        )


def _is_nested(child: pd.Series, parent: pd.Series) -> bool:
    """Return whether each level of ``child`` occurs with only one level of ``parent``."""
    child_codes, parent_codes = child.to_numpy(), parent.to_numpy()
    parent_of_level = np.empty(int(child_codes.max()) + 1, parent_codes.dtype)
    parent_of_level[child_codes] = parent_codes
    return np.array_equal(parent_of_level[child_codes], parent_codes)


def _find_parents(variables: Variables, codes: pd.DataFrame) -> dict[str, list[str]]:
    """Find the factors in which each factor is nested; parents precede their children.

    Nesting is stated by the formula, as in ``a / b``, or follows from the labels in the data.
    """
    terms = [set(find_used_columns(term, codes)) for term in variables.design.encoder.mean.terms]
    term_indices = {name: {k for k, term in enumerate(terms) if name in term} for name in codes}
    categorical_names = [name for name in codes if not variables.is_numeric(name)]
    stated = {
        name: [other for other in categorical_names if set() < indices < term_indices[other]]
        for name, indices in term_indices.items()
    }
    level_counts = {name: len(codes[[name, *stated[name]]].drop_duplicates()) for name in codes}
    return {
        name: [
            other
            for other in codes
            if other in stated[name]
            or (level_counts[other] < level_counts[name] and _is_nested(codes[name], codes[other]))
        ]
        for name in sorted(codes, key=lambda name: (level_counts[name], len(stated[name])))
    }


def _partition_factors(
    variables: Variables, parents: Mapping[str, list[str]], focal_names: Sequence[str]
) -> list[list[str]]:
    """Partition the factors into blocks whose effects are additive within a cell."""
    partition = DisjointSet(parents)
    averaged_names = parents.keys() - focal_names
    for name in parents:
        interacting = variables.find_interacting_columns(name) if name in averaged_names else []
        for other in [*parents[name], *averaged_names.intersection(interacting)]:
            partition.merge(name, other)
    return [[name for name in parents if name in subset] for subset in partition.subsets()]


class _Block:
    """The combinations of levels of factors that interact or are nested.

    Attributes
    ----------
    names : list of str
    cells : list of (array, array)
        For each combination of the block's focal factors, the level codes, of shape
        (rows, len(names)), and weights that sum to 1.
    """

    def __init__(
        self, codes: pd.DataFrame, parents: Mapping[str, list[str]], focal_names: Sequence[str]
    ) -> None:
        self.names = list(parents)
        table, weights = pd.DataFrame(index=[0]), np.ones(1)
        for name, parent_names in parents.items():
            observed = codes[[*parent_names, name]].drop_duplicates()
            table[_SOURCE_ROW] = np.arange(len(table))
            if parent_names:
                # An empty cell of the parents gets an arbitrary level; it is not estimable.
                table = table.merge(observed, "left", parent_names).fillna(0).astype(int)
            else:
                _require_size(len(table) * len(observed), _MAX_GRID_ROWS, "combinations of levels")
                table = table.merge(observed, "cross")
            source_rows = table.pop(_SOURCE_ROW).to_numpy()
            weights = (weights / np.bincount(source_rows))[source_rows]
        keys = [name for name in self.names if name in focal_names]
        groups = table.groupby(keys).indices.values() if keys else [np.arange(len(table))]
        values = table.to_numpy()
        self.cells = [(values[rows], weights[rows] / weights[rows].sum()) for rows in groups]


def _combine_blocks(
    blocks: Sequence[_Block], focal_names: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame, Array, Array]:
    """Return the level codes of the cells and of the rows, and each row's cell and weight."""
    cell_count = prod(len(block.cells) for block in blocks)
    _require_size(cell_count, _MAX_CELLS, "cells")
    names = [name for block in blocks for name in block.names]
    max_rows, cells, row_count = _MAX_FULL_GRID_ROWS // cell_count, {}, 0
    for parts in product(*(block.cells for block in blocks)):
        indices, weights = _cross_distributions([weights for _, weights in parts], max_rows)
        _require_size(row_count := row_count + len(weights), _MAX_GRID_ROWS, "rows or more")
        rows = np.hstack([values[index] for (values, _), index in zip(parts, indices, strict=True)])
        cells[tuple(rows[0, names.index(name)] for name in focal_names)] = rows, weights
    keys = sorted(cells)
    cell_rows, cell_weights = zip(*(cells[key] for key in keys), strict=True)
    return (
        pd.DataFrame(keys, columns=focal_names),
        pd.DataFrame(np.vstack(cell_rows), columns=names),
        np.repeat(np.arange(len(keys)), [len(weights) for weights in cell_weights]),
        np.concatenate(cell_weights),
    )


def _cross_distributions(marginals: Sequence[Array], max_rows: int) -> tuple[list[Array], Array]:
    """Return each marginal's indices, and the weights, of a joint distribution.

    It is the product of the ``marginals`` if that has at most ``max_rows`` points. Otherwise it is
    a weighted Latin hypercube (McKay, Beckman and Conover 1979) with exactly these marginals, so
    that the average of an additive function is still exact.
    """
    sizes = [len(weights) for weights in marginals]
    if prod(sizes) <= max_rows:
        indices = [np.arange(prod(sizes)) // prod(sizes[k + 1 :]) % n for k, n in enumerate(sizes)]
        weights = prod(marginal[index] for marginal, index in zip(marginals, indices, strict=True))
        return indices, np.asarray(weights)
    stratum_count, rng = max(1, max_rows // sum(sizes)), create_search_rng()
    boundaries = [stratum_count * np.cumsum(weights)[:-1] for weights in marginals]
    # Split every stratum wherever a marginal's quantile function has a step.
    offsets = np.union1d(np.round(np.concatenate(boundaries) % 1, _OFFSET_DECIMALS), [0, 1])
    midpoints = (offsets[:-1] + offsets[1:]) / 2
    indices = [
        steps.searchsorted(np.add.outer(rng.permutation(stratum_count), midpoints).ravel())
        for steps in boundaries
    ]
    return indices, np.tile(np.diff(offsets), stratum_count) / stratum_count
