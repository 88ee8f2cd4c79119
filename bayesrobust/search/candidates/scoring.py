"""Approximate log posterior of each candidate model: Laplace evidence minus prior penalties."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import median
from bayesrobust.search.candidates.batch import CandidateBatch, EStepResult, LinearizedProblem
from bayesrobust.search.candidates.clusters import Cluster, compute_total_cluster_penalty
from bayesrobust.search.candidates.em import compute_density_penalty, compute_laplace_evidence
from bayesrobust.search.candidates.penalties import (
    NearestNeighbors,
    compute_background_penalty,
    compute_bagging_correction,
    compute_curvature_penalty,
    compute_free_form_penalty,
)

MIN_FREE_FORM_ROWS = 3  # fewer background outliers cannot determine the shape of their density
# Log penalties per row. They rank a candidate below the others, but keep it if there is no other.
_EXACT_FIT_PENALTY, _FIXED_SCALE_PENALTY = 1e6, 1e3
_MIN_EXACT_FIT_FRACTION = 0.55  # an exact fit to fewer rows is an identity among those rows


@dataclass(frozen=True)
class CandidateScorer:
    """Scores candidates. The attributes are those of `CandidateSearch`."""

    problem: LinearizedProblem
    scaled_predictors: Array
    learns_outliers: bool

    def score_candidates(
        self,
        fits: CandidateBatch,
        cluster_sets: Sequence[Sequence[Cluster]],
        e_step: EStepResult,
        information: Array,
    ) -> tuple[Array, Array]:
        """Compute approximate log posteriors, and log priors as in `_compute_log_priors`."""
        problem, n = self.problem, len(self.problem.y)
        log_priors = self._compute_log_priors(fits, cluster_sets, e_step, information)
        scores = compute_laplace_evidence(problem, fits, e_step, information) + log_priors[0]
        scores = np.nan_to_num(scores, nan=-np.inf)
        inlier_fractions = e_step.inlier_probability.sum(axis=1) / problem.is_measured.sum()
        is_identity = self._is_scale_at_floor(e_step) & (inlier_fractions < _MIN_EXACT_FIT_FRACTION)
        scores -= _EXACT_FIT_PENALTY * n * is_identity
        scores -= _FIXED_SCALE_PENALTY * n * (fits.is_flexible & self._is_scale_fixed(e_step))
        if self.learns_outliers:
            log_densities = e_step.log_density * problem.is_measured
            correction = compute_bagging_correction(scores, log_densities)
            # A fit to a minority is kept only if it is the best. Its background density describes
            # nearly all rows, so beside a better candidate it would act as a model with no mean.
            is_eligible = (e_step.inlier_probability.sum(axis=1) > n / 2) | (scores == scores.max())
            scores = np.where(is_eligible, scores + correction, -np.inf)
            log_priors[0] += correction
        return scores, log_priors

    @cached_property
    def _neighbors(self) -> NearestNeighbors:
        return NearestNeighbors(self.scaled_predictors)

    def _compute_log_priors(
        self,
        fits: CandidateBatch,
        cluster_sets: Sequence[Sequence[Cluster]],
        e_step: EStepResult,
        information: Array,
    ) -> Array:
        """Compute each candidate's log prior (row 0), and the part due to its clusters (row 1)."""
        inlier, background = e_step.inlier_probability, e_step.background_probability
        residuals = e_step.z * e_step.scale
        clustered = self.problem.is_measured - inlier - background
        se_functions = (partial(_compute_mean_se, self.problem.Q, matrix) for matrix in information)
        inputs = zip(cluster_sets, clustered, residuals, e_step.scale, se_functions, strict=True)
        cluster_log_priors = -np.array([compute_total_cluster_penalty(*args) for args in inputs])
        log_priors = (
            cluster_log_priors
            - compute_density_penalty(fits, e_step)
            + self.problem.flexible_log_prior * fits.is_flexible
        )
        if self.learns_outliers:
            log_priors -= [
                compute_background_penalty(*args, self._neighbors)
                for args in zip(background, e_step.z, residuals, strict=True)
            ]
            log_priors -= [
                self._compute_max_curvature_penalty(*args)
                for args in zip(cluster_sets, residuals, inlier, background, strict=True)
            ]
            counts = clustered.sum(axis=1) * fits.is_flexible
            counts += background.sum(axis=1) * (fits.is_flexible | ~fits.is_parametric)
            log_priors -= [
                compute_free_form_penalty(count, len(self.problem.y)) for count in counts
            ]
        return np.array([log_priors, cluster_log_priors])

    def _compute_max_curvature_penalty(
        self,
        clusters: Sequence[Cluster],
        residuals: Array,
        inlier_probability: Array,
        background_probability: Array,
    ) -> float:
        """Compute the largest curvature penalty among one candidate's outlier components."""
        components = [np.bincount(cluster.rows, minlength=len(residuals)) for cluster in clusters]
        if background_probability.sum() > MIN_FREE_FORM_ROWS:
            components.append(background_probability)
        penalties = (
            compute_curvature_penalty(
                self.problem.Q,
                self.scaled_predictors @ (outlier_weights @ self.scaled_predictors),
                residuals,
                inlier_probability,
                outlier_weights,
            )
            for outlier_weights in components
        )
        return max(penalties, default=0.0)

    def _is_scale_at_floor(self, e_step: EStepResult) -> Array:
        return median(e_step.scale) < 2 * self.problem.scale_floor

    def _is_scale_fixed(self, e_step: EStepResult) -> Array:
        """Test whether rounding or ``yerr`` sets the scale.

        A flexible shape would then be used only to make the density narrower than that scale.
        """
        intrinsic_fraction = np.broadcast_to(e_step.intrinsic_fraction, e_step.scale.shape)
        return self._is_scale_at_floor(e_step) | (median(intrinsic_fraction) < 0.5)


def _compute_mean_se(Q: Array, information: Array, weights: Array) -> Array:
    """Compute the standard error of the fitted mean at the points ``weights @ Q``."""
    points, p = weights @ Q, Q.shape[1]
    return np.sqrt(np.abs(np.vecdot(points, np.linalg.solve(information[:p, :p], points.T).T)))
