"""The distribution of the true predictors under ``xerr`` (see docs/errors-in-x.md)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.measurement.errors_in_x import select_exact_columns
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.search.candidates.conversion import to_initial_fit
from bayesrobust.search.candidates.selection import CandidateModel
from bayesrobust.search.initial.fits import InitialFits
from bayesrobust.search.true_x.deconvolution import (
    ComponentAssignment,
    NoisySample,
    fit_deconvolved_mixture,
)

_MAX_SEARCHES = 3
_YERR_TOLERANCE = 0.2  # largest change of effective yerr, in inlier sds, that needs no new search
_MIN_VARIANCE_RATIO = 1e-6  # lower bound on (effective yerr / yerr) ** 2


@dataclass(frozen=True)
class TrueX:
    """The conditional distribution of each row's true predictors, given the measured ones.

    It uses a mixture fitted to all rows, outliers included. The initial fits and the candidate
    search work from it: on the measured x they would find an attenuated slope, and would mistake a
    mode or a tail of the distribution of x for a cluster of outliers.
    """

    design: Design
    basis: Basis
    assignment: ComponentAssignment
    curve: Curve | None

    @classmethod
    def from_design(cls, design: Design, curve: Curve | None) -> TrueX:
        basis, sample = build_noisy_sample(design)
        assignment = ComponentAssignment(sample, fit_deconvolved_mixture(sample))
        return cls(design, basis, assignment, curve)

    @property
    def expected_design(self) -> Design:
        """The design minus the expected errors in x and y given measured x (Tweedie's formula)."""
        design, score, X = self.design, self.assignment.score, self.design.X.copy()
        X[:, get_noisy_columns(design)] -= (self.assignment.sample.variances * score).T
        return replace(design, X=X, y=design.y - np.sum(self._xy_covariances * score, axis=0))

    @property
    def _yerr(self) -> Array:
        return np.zeros(self.design.n) if self.design.yerr is None else self.design.yerr

    @property
    def _xy_covariances(self) -> Array:
        """The covariance of each noisy predictor's error with the error in y, of shape (k, n)."""
        xerr, xy_corr = self.design.xerr, self.design.xy_corr
        return self._yerr * [xy_corr.get(term, 0.0) * sd for term, sd in xerr.items()]

    def search_candidates(
        self, search: Callable[[Design], list[CandidateModel]], initial_fits: InitialFits
    ) -> list[CandidateModel]:
        """Alternate ``search`` with updates of the effective yerr, which depends on the slopes."""
        yerr = self.compute_effective_yerr(initial_fits.best.coefficients)
        for _ in range(_MAX_SEARCHES):
            candidates = search(replace(self.design, yerr=yerr) if yerr.any() else self.design)
            best = to_initial_fit(self.design, initial_fits, candidates[0])
            previous_yerr, yerr = yerr, self.compute_effective_yerr(best.coefficients)
            if np.all(np.abs(yerr - previous_yerr) <= _YERR_TOLERANCE * candidates[0].scale):
                break
        return candidates

    def compute_effective_yerr(self, coefficients: Array) -> Array:
        """Compute the standard deviation of y given the measured x, excluding ``sigma``.

        With slopes ``b``, error variances ``d**2`` and error covariances ``c``, its square is
        ``yerr**2 + sum(b**2 d**2 - 2 b c) - (c - b d**2)' curvature (c - b d**2)``.
        """
        variances, yerr = self.assignment.sample.variances, self._yerr
        slopes, xy_covariances = self._compute_slopes(coefficients), self._xy_covariances
        gains = xy_covariances - slopes * variances
        propagated = np.sum(slopes * (slopes * variances - 2 * xy_covariances), axis=0)
        explained = np.einsum("in,ijn,jn->n", gains, self.assignment.curvature, gains)
        return np.sqrt(np.maximum(yerr**2 + propagated - explained, _MIN_VARIANCE_RATIO * yerr**2))

    def _compute_slopes(self, coefficients: Array) -> Array:
        """Compute d mean / d x. For a curve, this is a central difference over one error sd."""
        columns = get_noisy_columns(self.design)
        if self.curve is None:
            return coefficients[columns, None]
        x, step = self.expected_design.X.T, np.zeros(self.design.X.T.shape)
        step[columns] = np.sqrt(self.assignment.sample.variances) + 1e-300
        above, below = (self.curve.evaluate_at(x + sign * step, coefficients) for sign in (1, -1))
        return np.nan_to_num((above - below) / (2 * step[columns]), posinf=0.0, neginf=0.0)


def get_noisy_columns(design: Design) -> list[int]:
    return [(design.terms or design.curve_variables).index(term) for term in design.xerr]


def build_noisy_sample(design: Design) -> tuple[Basis, NoisySample]:
    """Build a basis of the error-free columns, and the sample of noisy predictors that uses it."""
    if design.terms:
        exact_columns = select_exact_columns(design, list(design.xerr))[0]
    else:
        exact_columns = np.ones((design.n, 1))
    basis = build_orthogonal_basis(exact_columns)
    variances = np.square(list(design.xerr.values()))
    return basis, NoisySample(design.X.T[get_noisy_columns(design)], variances, basis.Q)
