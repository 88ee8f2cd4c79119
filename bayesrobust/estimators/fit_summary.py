"""The estimates and intervals of a fit, as needed to compare methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.numerics.sandwich import MAX_DEGREES_OF_FREEDOM, ClusterScores

_MIN_RELATIVE_INFORMATION = 1e-12  # the floor on a row's information, relative to the largest


@dataclass(frozen=True)
class FitSummary:
    """A fit's estimates. ``interval(probability)`` returns their limits, with shape (2, p)."""

    estimates: Array
    interval: Callable[[float], Array]
    rejected: Array
    converged: bool

    @classmethod
    def from_standard_errors(
        cls,
        estimates: Array,
        standard_errors: Array,
        rejected: Array,
        converged: bool,
        degrees_of_freedom: Array | float = MAX_DEGREES_OF_FREEDOM,
    ) -> Self:
        """Build a summary with Wald intervals from Student's t."""

        def compute_interval(probability: float) -> Array:
            margins = standard_errors * stdtrit(degrees_of_freedom, (1 + probability) / 2)
            return estimates + np.outer([-1, 1], margins)

        return cls(estimates, compute_interval, rejected, converged)


def estimate_cluster_errors(
    X: Array, scores: Array, information: Array, cluster: Array
) -> tuple[Array, Array]:
    """Compute CR2 standard errors and their degrees of freedom.

    ``scores`` and ``information`` are per row, with respect to the linear predictor. ``X`` is the
    predictor's Jacobian with respect to the coefficients.
    """
    sqrt_information = np.sqrt(
        np.maximum(information, _MIN_RELATIVE_INFORMATION * information.max())
    )
    basis = build_orthogonal_basis(X * sqrt_information[:, None])
    to_coefficients = basis.to_coefficients / np.sqrt(len(X))
    cluster_scores = ClusterScores.from_rows(
        basis.Q / np.sqrt(len(X)), scores / sqrt_information, cluster
    )
    variances = np.vecdot(
        to_coefficients @ cluster_scores.compute_corrected_covariance(0.5), to_coefficients
    )
    return np.sqrt(np.abs(variances)), cluster_scores.count_degrees_of_freedom(to_coefficients)
