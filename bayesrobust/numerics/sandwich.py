"""Sandwich covariances with small-sample corrections, for independent rows or for clusters.

Everything here is in whitened coordinates: ``rows.T @ rows`` is the identity, which is therefore
the covariance that the model implies, and ``residuals`` have unit variance under the model.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from bayesrobust.numerics.arrays import Array

_CORRECTED_QUANTILE = 0.975  # the quantile at which `compute_t_ratio` matches Student's t
_MIN_LEVERAGE_COMPLEMENT = 1e-6  # the floor on 1 - leverage; at leverage 1 the residual is zero
MAX_DEGREES_OF_FREEDOM = 1e9  # used for infinity, where Student's t is the Normal


@dataclass(frozen=True)
class ClusterScores:
    """Each cluster's score, resolved along the principal axes of that cluster's information.

    Along those axes the hat matrix is diagonal, so a correction for leverage is elementwise. An
    independent row is a cluster with one axis.

    Attributes
    ----------
    axes : array of shape (m, p)
        Each has a squared length equal to its leverage.
    residuals : array of shape (m,)
    codes : int array of shape (m,), or None
        The cluster of each axis; None if each is a cluster by itself.
    """

    axes: Array
    residuals: Array
    codes: Array | None

    @classmethod
    def from_rows(cls, rows: Array, residuals: Array, codes: Array | None) -> Self:
        """Decompose the rows of each cluster in ``codes`` by SVD, batched by cluster size."""
        if codes is None:
            return cls(rows, residuals, None)
        order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
        starts, parts = np.cumsum(sizes) - sizes, []
        for size in np.unique(sizes[sizes > 0]):
            clusters = np.flatnonzero(sizes == size)
            members = order[starts[clusters, None] + np.arange(size)]
            left, singular_values, right = np.linalg.svd(rows[members], full_matrices=False)
            parts.append(
                (
                    np.concatenate(singular_values[..., None] * right),
                    np.vecmat(residuals[members], left).ravel(),
                    np.repeat(clusters, singular_values.shape[1]),
                )
            )
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def leverages(self) -> Array:
        return np.minimum(np.vecdot(self.axes, self.axes), 1.0)

    def sum_by_cluster(self, values: Array) -> Array:
        """Sum ``values``, which has a row for each axis, within each cluster."""
        if self.codes is None:
            return values
        count = len(self.codes)
        return sparse.csr_array((np.ones(count), (self.codes, np.arange(count)))) @ values

    def compute_scores(self, residual_factors: Array) -> Array:
        """Compute each cluster's score, with ``residuals`` multiplied by ``residual_factors``."""
        return self.sum_by_cluster(self.axes * (self.residuals * residual_factors)[:, None])

    def compute_corrected_scores(self, exponent: float) -> Array:
        """Compute each cluster's score, with residuals divided by ``(1 - leverage) ** exponent``.

        An exponent of 1 gives HC3 or CR3, and 0.5 gives HC2 or CR2 (Bell and McCaffrey 2002).
        """
        return self.compute_scores(
            np.maximum(1 - self.leverages, _MIN_LEVERAGE_COMPLEMENT) ** -exponent
        )

    def compute_corrected_covariance(self, exponent: float) -> Array:
        """Compute the sandwich of `compute_corrected_scores`."""
        scores = self.compute_corrected_scores(exponent)
        return scores.T @ scores

    def count_degrees_of_freedom(self, contrasts: Array) -> Array:
        """Compute the effective number of clusters minus 1, for each row of ``contrasts``."""
        directions = contrasts.T / (np.hypot.reduce(contrasts, axis=1, initial=0.0) + 1e-300)
        return np.clip(self.count_effective_clusters(directions) - 1, 1.0, MAX_DEGREES_OF_FREEDOM)

    def count_effective_clusters(self, directions: Array) -> Array:
        """Compute Satterthwaite's cluster count for each unit column of ``directions``."""
        information_fractions = self.sum_by_cluster(np.square(self.axes @ directions))
        return 1 / (np.einsum("cj,cj->j", information_fractions, information_fractions) + 1e-300)


def compute_t_ratio(degrees_of_freedom: Array) -> Array:
    """Compute the width of a t 95% interval over the Normal's (Imbens and Kolesár 2016)."""
    return stdtrit(degrees_of_freedom, _CORRECTED_QUANTILE) / ndtri(_CORRECTED_QUANTILE)
