"""Linear algebra on small lower-triangular matrices, stored as lists of rows of arrays.

Only operators and ufuncs are used, so entries may be taped arrays or PyTensor variables. The
Python float 0.0 is a structural zero, and is skipped.
"""

from collections.abc import Sequence

import numpy as np

from bayesrobust.numerics.arrays import Tensor

type LowerTriangle = Sequence[Sequence[Tensor]]


def dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Compute the inner product, truncated to the shorter sequence."""
    pairs = zip(first, second, strict=False)
    products = [a * b for a, b in pairs if not (_is_zero(a) or _is_zero(b))]
    return sum(products[1:], products[0]) if products else 0.0


def subtract_dot(entry: Tensor, first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    return entry if _is_zero(total := dot(first, second)) else entry - total


def cholesky(matrix: LowerTriangle) -> LowerTriangle:
    """Compute the Cholesky factor. The last row of ``matrix`` may end before the diagonal."""
    factor: list[list[Tensor]] = []
    for i, row in enumerate(matrix):
        factor.append(factor_row := list[Tensor]())
        for j, entry in enumerate(row):
            remainder = subtract_dot(entry, factor_row, factor[j])
            if i == j:
                factor_row.append(np.sqrt(remainder))
            else:
                factor_row.append(remainder if _is_zero(remainder) else remainder / factor[j][j])
    return factor


def solve(factor: LowerTriangle, rhs: Sequence[Tensor]) -> list[Tensor]:
    """Solve ``factor @ x = rhs`` by forward substitution, for the first ``len(rhs)`` rows."""
    x: list[Tensor] = []
    for row, entry in zip(factor, rhs, strict=False):
        remainder = subtract_dot(entry, row, x)
        x.append(remainder if _is_zero(remainder) else remainder / row[-1])
    return x


def _is_zero(entry: Tensor) -> bool:
    return isinstance(entry, float) and entry == 0
