"""Per-row input arrays of a spec, and the moments computed from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesrobust.model.noise import Component
from bayesrobust.numerics.arrays import Array, Tensor

# Per-row arrays by name, with rows along the last axis. Entries may be nested.
type Columns = dict[str, Any]

LIKELIHOOD_WEIGHT = "likelihood weight"  # the column, if any, that multiplies log likelihoods


@dataclass(frozen=True, slots=True)
class Moments:
    """The mean and standard deviation of an inlier, for a block of rows.

    Attributes
    ----------
    mean : array
        Relative to the column "baseline", like the column "y", so that a large offset is
        subtracted only once.
    scale : array
    covariates : tuple
        For each predictor with error bars, its measured values and the background components of
        their density.
    asymmetry : array or None
        The asymmetry of unequal error bars.
    """

    mean: Tensor
    scale: Tensor
    covariates: tuple[tuple[Array, list[Component]], ...] = ()
    asymmetry: Tensor = None


def take_rows(columns: Columns, rows: Array | slice, dtype: type | None = None) -> Columns:
    """Select ``rows`` from every column, which may be a NumPy array or a PyTensor variable.

    Arrays are made contiguous, and those of floats are cast to any ``dtype``.
    """
    subset: Columns = {}
    for name, column in columns.items():
        if isinstance(column, dict):
            subset[name] = take_rows(column, rows, dtype)
        elif isinstance(column, np.ndarray):
            target_dtype = dtype if dtype and column.dtype.kind == "f" else column.dtype
            subset[name] = column[..., rows].astype(target_dtype, order="C", copy=False)
        else:
            subset[name] = column[..., rows]
    return subset
