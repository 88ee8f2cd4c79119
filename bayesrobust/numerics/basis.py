"""An orthogonal basis for a design matrix, so that later steps are well conditioned."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesrobust.numerics.arrays import Array, split_row_blocks

# Singular values below a tolerance times the largest count as zero. The tolerance is the relative
# rounding error of the centred columns, clipped to this range.
_MIN_RANK_TOLERANCE, _MAX_RANK_TOLERANCE = 1e-13, 1e-4
_ROUNDING_ERROR = 4e-16  # of a centred value, relative to the centre: about two machine epsilons
# A block of the blockwise QR has up to max(_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN * p) rows.
_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN = 2048, 8
_NULL_VECTOR_TOLERANCE = 1e-12  # smaller entries of a null vector are set to zero
_ALIAS_TOLERANCE = 1e-6  # a column with a larger scaled entry in the null space is aliased


class Whitening(NamedTuple):
    """The map from a matrix ``X`` to ``Q = (X - origin) @ rotation = X @ to_coefficients``.

    Attributes
    ----------
    origin : array of shape (p,)
    rotation, to_coefficients : arrays of shape (p, rank)
    null_space : array of shape (p, p - rank)
        A basis of the coefficient vectors ``b`` with ``X @ b = 0``.
    """

    origin: Array
    rotation: Array
    to_coefficients: Array
    null_space: Array

    @property
    def is_aliased(self) -> Array:
        """The mask of columns that take part in the null space."""
        return self.null_space.any(axis=1)

    def transform_matrix(self, X: Array) -> Array:
        Q = np.empty((len(X), self.rotation.shape[1]))
        for rows in _split_qr_blocks(X):
            np.matmul(X[rows] - self.origin, self.rotation, out=Q[rows])
        return Q


@dataclass(frozen=True)
class Basis:
    """A basis ``Q`` whose weighted columns are orthogonal with mean square 1, and the map to it."""

    Q: Array
    whitening: Whitening

    @property
    def rank(self) -> int:
        return self.Q.shape[1]

    @property
    def to_coefficients(self) -> Array:
        return self.whitening.to_coefficients

    @property
    def null_space(self) -> Array:
        return self.whitening.null_space

    @property
    def is_aliased(self) -> Array:
        return self.whitening.is_aliased


def _split_qr_blocks(X: Array) -> list[slice]:
    return split_row_blocks(len(X), max(_BLOCK_ROWS, _BLOCK_ROWS_PER_COLUMN * X.shape[1]))


def build_orthogonal_basis(X: Array, weights: Array | None = None) -> Basis:
    """Centre, scale and rotate ``X`` so that its columns are orthogonal under row ``weights``.

    ``X`` is centred only if it has a constant column. The rank comes from an SVD of its R factor.
    """
    n, p = X.shape
    weights = np.ones(n) if weights is None else weights
    sqrt_weights = np.sqrt(weights / weights.sum())
    uncentre = np.eye(p)
    centre = np.zeros(p)
    constant_columns = [
        j for j in np.flatnonzero((X[0] == X[-1]) & (X[0] != 0)) if np.ptp(X[:, j]) == 0
    ]
    if constant_columns:
        centre = sqrt_weights**2 @ X
        centre[constant_columns] = X[0, constant_columns]
        centre[constant_columns[0]] = 0.0
        uncentre[constant_columns[0]] -= centre / X[0, constant_columns[0]]

    blocks = _split_qr_blocks(X)
    factors = [
        np.linalg.qr((X[rows] - centre) * sqrt_weights[rows, None], mode="r") for rows in blocks
    ]
    R = factors[0] if len(factors) == 1 else np.linalg.qr(np.vstack(factors), mode="r")
    norms = np.hypot.reduce(np.abs(R), axis=0)
    norms[is_zero := norms == 0] = 1.0
    _, singular_values, Vt = np.linalg.svd(R / norms)
    # Centring a column far from zero loses significant digits.
    tolerance = max(
        _MIN_RANK_TOLERANCE, _ROUNDING_ERROR * np.max(np.abs(centre) / norms, initial=0.0)
    )
    cutoff = min(tolerance, _MAX_RANK_TOLERANCE) * singular_values.max(initial=0.0)
    rank = int(np.sum(singular_values > cutoff))

    # The signs of a singular vector are arbitrary; fixing them makes seeded results portable.
    Vt *= np.where(Vt @ np.sqrt(np.arange(2.0, p + 2)) < 0, -1.0, 1.0)[:, None]
    rotation = Vt[:rank].T / singular_values[:rank] / norms[:, None]
    rotation[is_zero] = 0.0  # exactly, since default priors are scaled by these rows
    # Rounding error would otherwise mark a column in very different units as aliased.
    null_vectors = np.where(np.abs(Vt[rank:]) > _NULL_VECTOR_TOLERANCE, Vt[rank:], 0.0)
    null_space = uncentre @ (null_vectors.T / norms[:, None])
    is_aliased = (np.abs(null_space) * norms[:, None] > _ALIAS_TOLERANCE).any(axis=1)
    whitening = Whitening(centre, rotation, uncentre @ rotation, null_space * is_aliased[:, None])
    return Basis(whitening.transform_matrix(X), whitening)
