"""Search for candidate models: each is a fit to the inliers, with densities for its outliers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from bayesrobust.model.noise import PiecewiseLinearDensity
from bayesrobust.numerics.arrays import Array, reindex_row_sets, select_distinct
from bayesrobust.numerics.starts import select_pilot_rows
from bayesrobust.search.candidates.batch import (
    CandidateBatch,
    ClusterMemberships,
    EStepResult,
    LinearizedProblem,
    build_inlier_family,
    compute_z_scores,
    run_e_step,
)
from bayesrobust.search.candidates.clusters import (
    CandidateResiduals,
    Cluster,
    combine_memberships,
    find_clusters,
)
from bayesrobust.search.candidates.em import run_batch_em
from bayesrobust.search.candidates.scoring import MIN_FREE_FORM_ROWS, CandidateScorer

MAX_CANDIDATES = 4
_MAX_EM_ITERATIONS = 25
_PILOT_MARGIN = 40.0  # in log units, for the ranking on a subsample of a large table
_MAX_UNSCREENED_FITS = 3  # more fits, or any with clusters, are screened after one EM step
# Log density that further EM steps are assumed not to exceed: per sample row, plus per table row.
_MAX_GAIN_PER_SAMPLE_ROW, _MAX_GAIN_PER_ROW = 0.1, 0.01

_MIN_SHAPE_PROBIT = -3  # smaller probits count as equal when fits are compared
_DUPLICATE_SQUARED_DISTANCE = 4  # squared Mahalanobis distance within which fits are duplicates
_MIN_POSTERIOR_SHIFT = 0.3  # in posterior sds; a competing candidate with less effect is dropped
_FURTHER_COEFFICIENT_DIVISOR = 4  # a distance is spread over 1 + (p - 1) / 4 coefficients
_QUADRATIC_SHIFT_DISTANCE = 3  # posterior sds beyond which that effect grows quadratically


@dataclass(frozen=True)
class CandidateModel:
    """One fit to the inliers, with its outlier densities.

    Attributes
    ----------
    fit : CandidateBatch
        Of length one.
    background_density, outlier_fraction
        Density of the background outliers' standardized residuals, and its mixture weight.
    mean, scale, inlier_probability : arrays of shape (n,)
        Each row's mean, standard deviation and probability of being an inlier.
    log_prior, cluster_log_prior : float
        Log prior probability up to a constant, and the part of it that is due to ``clusters``.
    """

    fit: CandidateBatch
    background_density: PiecewiseLinearDensity
    outlier_fraction: float
    clusters: Sequence[Cluster]
    mean: Array
    scale: Array
    inlier_probability: Array
    log_prior: float
    cluster_log_prior: float


@dataclass(frozen=True)
class CandidateStart:
    """A starting point for EM. The first EM run omits the sample rows in ``is_excluded``."""

    coordinates: Array
    scale: float
    is_excluded: Array
    is_flexible: bool = False
    is_parametric: bool = False


@dataclass(frozen=True)
class _CandidateRanking:
    """Scored fits. ``order`` indexes those within the margin, by decreasing score."""

    fits: CandidateBatch
    information: Array
    clusters: Sequence[Sequence[Cluster]]
    e_step: EStepResult
    log_priors: Array
    scores: Array
    order: Array


@dataclass(frozen=True)
class CandidateSearch:
    """A search for candidate models of the linearized problem.

    Attributes
    ----------
    response : array of shape (n,)
        The observed response. ``problem.y`` holds its residuals from an initial fit.
    sample_rows : array
        Indices of the rows used for the first EM run.
    scaled_predictors : array of shape (n, k)
        The robustly standardized predictors.
    regions : sequence of arrays
        Row indices of the high-leverage regions, which may hold clusters.
    learns_outliers : bool
        Whether the model will use each candidate's background density, which is then penalized.
    """

    problem: LinearizedProblem
    response: Array
    sample_rows: Array
    scaled_predictors: Array
    regions: Sequence[Array]
    learns_outliers: bool
    allows_clusters: bool

    def select_rows(self, mask: Array) -> CandidateSearch:
        return replace(
            self,
            problem=self.problem.select_rows(mask),
            response=self.response[mask],
            sample_rows=reindex_row_sets([self.sample_rows], mask)[0],
            scaled_predictors=self.scaled_predictors[mask],
            regions=reindex_row_sets(self.regions, mask),
        )

    def run_search(self, starts: Sequence[CandidateStart], margin: float) -> list[CandidateModel]:
        """Find the distinct candidates whose score is within ``margin`` log units of the best."""
        fits, uses_all_rows = self._fit_starts(starts)
        if (is_pilot := select_pilot_rows(len(self.response))) is not None:
            is_pilot[self.sample_rows] = True
            pilot = self.select_rows(is_pilot)._rank_candidates(fits, uses_all_rows, _PILOT_MARGIN)
            fits = pilot.fits[pilot.order]
            fits = fits[_find_distinct_fits(fits, pilot.information[pilot.order])]
            uses_all_rows = np.ones(len(fits), dtype=bool)
        ranking = self._rank_candidates(fits, uses_all_rows, margin)
        fits, order, e_step = ranking.fits, ranking.order, ranking.e_step
        selected = _select_competing_fits(e_step, order, ranking.scores, self.problem.Q.shape[1])
        selected = selected[:MAX_CANDIDATES]
        if not self.learns_outliers and not fits.is_flexible[selected].any():
            # These candidates will share one inlier family, so a small lead for Normal inliers
            # must not remove its shape parameters.
            selected += order[fits.is_flexible[order]][:1].tolist()
        return [
            CandidateModel(
                fits[[k]],
                fits.get_background_density(k),
                fits.outlier_fraction[k],
                ranking.clusters[k],
                self._compute_means(fits[[k]])[0],
                e_step.scale[k],
                e_step.inlier_probability[k],
                *ranking.log_priors[:, k],
            )
            for k in selected
        ]

    def _rank_candidates(
        self, fits: CandidateBatch, uses_all_rows: Array, margin: float
    ) -> _CandidateRanking:
        """Refit and rank each fit with its first 0, 1, 2, ... clusters.

        A fit that excluded rows is ranked only with at least one cluster.
        """
        cluster_sets = [self._find_clusters(fits[[k]]) for k in range(len(fits))]
        variants = [
            (k, clusters[:count])
            for k, clusters in enumerate(cluster_sets)
            for count in range(len(clusters) + 1)
            if count or uses_all_rows[k]
        ]
        fits = fits[[k for k, _ in variants]]
        cluster_sets = [clusters for _, clusters in variants]
        if len(fits) > _MAX_UNSCREENED_FITS or any(cluster_sets):
            screening_margin = (
                margin
                + _MAX_GAIN_PER_SAMPLE_ROW * len(self.sample_rows)
                + _MAX_GAIN_PER_ROW * len(self.response)
            )
            screening = self._refit_and_score(fits, cluster_sets, 1, screening_margin)
            background_counts = screening.e_step.background_probability.sum(axis=1)
            screening.fits.reset_to_free_form(
                screening.fits.is_parametric & (background_counts < MIN_FREE_FORM_ROWS)
            )
            fits = screening.fits[screening.order]
            cluster_sets = [cluster_sets[k] for k in screening.order]
        return self._refit_and_score(fits, cluster_sets, _MAX_EM_ITERATIONS, margin)

    def _refit_and_score(
        self,
        fits: CandidateBatch,
        cluster_sets: Sequence[Sequence[Cluster]],
        iterations: int,
        margin: float,
    ) -> _CandidateRanking:
        problem, n = self.problem, len(self.response)
        per_fit = [combine_memberships(clusters, n) for clusters in cluster_sets]
        memberships = ClusterMemberships(
            np.array([membership.unclustered_probability for membership in per_fit]),
            np.array([membership.density for membership in per_fit]),
        )
        fits, information = run_batch_em(problem, fits, memberships, iterations)
        e_step = run_e_step(problem, fits, memberships)
        scores, log_priors = self._scorer.score_candidates(fits, cluster_sets, e_step, information)
        order = np.argsort(-scores, kind="stable")
        order = order[scores[order] >= scores[order[0]] - margin]
        return _CandidateRanking(fits, information, cluster_sets, e_step, log_priors, scores, order)

    @cached_property
    def _scorer(self) -> CandidateScorer:
        return CandidateScorer(self.problem, self.scaled_predictors, self.learns_outliers)

    def _fit_starts(self, starts: Sequence[CandidateStart]) -> tuple[CandidateBatch, Array]:
        """Run EM on the sample rows. Return the distinct fits, and whether each used all rows."""
        sample_problem = (
            self.problem
            if len(self.sample_rows) == len(self.response)
            else self.problem.select_rows(self.sample_rows)
        )
        starts = sorted(starts, key=lambda start: bool(start.is_excluded.any()))
        start_fields = [(s.coordinates, s.scale, s.is_flexible, s.is_parametric) for s in starts]
        columns = zip(*start_fields, strict=True)
        is_excluded = np.array([start.is_excluded for start in starts], np.float32)
        fits = CandidateBatch.from_starts(sample_problem, *map(np.array, columns))
        exclusions = ClusterMemberships(1 - is_excluded, is_excluded)
        fits, information = run_batch_em(sample_problem, fits, exclusions, _MAX_EM_ITERATIONS)
        fits.reset_to_free_form(
            fits.is_parametric
            & (fits.outlier_fraction * len(self.sample_rows) < MIN_FREE_FORM_ROWS)
        )
        distinct = _find_distinct_fits(fits, information)
        return fits[distinct], ~is_excluded[distinct].any(axis=1)

    def _compute_means(self, fits: CandidateBatch) -> Array:
        return (self.response - self.problem.y) + fits.coordinates @ self.problem.Q.T

    def compute_residuals(self, fit: CandidateBatch) -> CandidateResiduals:
        (z,), (scale,), _ = compute_z_scores(self.problem, fit)
        return CandidateResiduals(
            self.response,
            self._compute_means(fit)[0],
            z,
            scale,
            build_inlier_family(fit.shape_probits).pdf(z.copy(), 1 / scale)[0],
            np.exp(fit.get_background_density(0).log_density(z, 0.0, 1.0)) / scale,
            self.problem.is_measured & ~self.problem.is_trusted,
        )

    def _find_clusters(self, fit: CandidateBatch) -> list[Cluster]:
        if not self.allows_clusters:
            return []
        return find_clusters(self.compute_residuals(fit), self.scaled_predictors, self.regions)


def _find_distinct_fits(fits: CandidateBatch, information: Array) -> list[int]:
    """Index the fits that are not within estimation error of an earlier fit of the same kind."""
    points = np.hstack([fits.coordinates, fits.trend, fits.shape_probits.clip(_MIN_SHAPE_PROBIT)])
    differences = points[:, None] - points
    squared_distances = np.vecdot(differences @ information, differences)
    kinds = fits.is_flexible + 2 * fits.is_parametric
    is_close = np.maximum(squared_distances, squared_distances.T) < _DUPLICATE_SQUARED_DISTANCE
    return select_distinct(is_close & (kinds[:, None] == kinds))


def _select_competing_fits(e_step: EStepResult, order: Array, scores: Array, p: int) -> list[int]:
    """Select the best fit, and those that would shift the posterior mean or widen the intervals."""
    selected = order[:1].tolist()
    residuals = e_step.z * e_step.scale
    for k in order[1:].tolist():
        squared_shifts = np.square((residuals[k] - residuals[selected]) / e_step.scale[selected])
        squared_distance = np.vecdot(squared_shifts, e_step.inlier_probability[selected]).min()
        # Approximately the largest coefficient difference from the nearest selected fit, in sds.
        distance = np.sqrt(squared_distance / (1 + (p - 1) / _FURTHER_COEFFICIENT_DIVISOR))
        weight = expit(scores[k] - scores[order[0]])
        shift = weight * distance * max(1.0, distance / _QUADRATIC_SHIFT_DISTANCE)
        if shift > _MIN_POSTERIOR_SHIFT:
            selected.append(k)
    return selected
