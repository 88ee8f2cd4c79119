"""Array type aliases and small array utilities."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# `sum_logs` multiplies pairs of columns only for arrays of this size and this many pairs.
_MIN_PAIRING_SIZE, _MIN_PAIR_COUNT = 2**14, 32
_MAX_PRODUCT = 1e35  # within the range of float32, as is its reciprocal

type Array = NDArray[Any]

# A NumPy array, a taped array or a PyTensor variable: model code is written once for all three.
type Tensor = Any


def create_search_rng() -> np.random.Generator:
    """Create a fixed-seed generator for subsampling, independent of the user's ``seed``."""
    return np.random.default_rng(0x9E3779B97F4A7C15F39CC0605CEDC834)


def has_two_values(columns: Array) -> Array:
    """Return whether each column has at most two distinct values."""
    return np.all((columns == columns.min(axis=0)) | (columns == columns.max(axis=0)), axis=0)


def split_row_blocks(row_count: int, max_size: int) -> list[slice]:
    """Split ``range(row_count)`` into nearly equal slices of at most ``max_size`` rows."""
    block_count = -(-row_count // max_size)
    return [
        slice(k * row_count // block_count, (k + 1) * row_count // block_count)
        for k in range(block_count)
    ]


def thin_evenly(array: Array, max_count: int) -> Array:
    """Select at most ``max_count`` evenly spaced entries along the first axis."""
    if len(array) <= max_count:
        return array
    return array[np.arange(max_count) * len(array) // max_count]


def reindex_row_sets(row_sets: Sequence[Array], is_kept: Array) -> list[Array]:
    """Convert ``row_sets`` to indices among the rows where ``is_kept``, dropping empty sets."""
    new_indices = np.cumsum(is_kept) - 1
    return [new_indices[rows[is_kept[rows]]] for rows in row_sets if is_kept[rows].any()]


def sum_rows(array: Array) -> Array:
    """Sum along the last axis, several times faster than ``ndarray.sum``."""
    return np.einsum("...i->...", array)


def sum_logs(array: Array) -> Array:
    """Compute ``sum_rows(np.log(array))`` with fewer logarithms.

    A logarithm costs about ten multiplications, so pairs of columns are multiplied first, for as
    long as the products neither overflow nor underflow.
    """
    total: Array | float = 0.0
    while array.size > _MIN_PAIRING_SIZE and (half := array.shape[-1] // 2) >= _MIN_PAIR_COUNT:
        with np.errstate(over="ignore", under="ignore"):
            products = array[..., :half] * array[..., half : 2 * half]
        if not 1 / _MAX_PRODUCT < products.min() <= products.max() < _MAX_PRODUCT:
            break
        if array.shape[-1] % 2:
            total += np.log(array[..., -1], dtype=float)
        array = products
    return total + sum_rows(np.log(array))


def select_distinct(is_duplicate: Array, order: Iterable[int] | None = None) -> list[int]:
    """Select, in ``order``, each index that ``is_duplicate[index]`` pairs with no earlier one."""
    selected: list[int] = []
    for index in range(len(is_duplicate)) if order is None else order:
        if not is_duplicate[index, selected].any():
            selected.append(index)
    return selected
