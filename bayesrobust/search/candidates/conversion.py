"""Spec components and start values derived from the candidate models of the outlier search."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.contamination import Contamination
from bayesrobust.model.contamination.candidate_models import (
    MODEL_INDICATOR_NAME,
    LearnedBackground,
    ModelIndicator,
    OutlierClusters,
)
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.likelihoods.mixture import build_outlier_share_parameter
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.scale import median
from bayesrobust.search.candidates.batch import build_inlier_family
from bayesrobust.search.candidates.clusters import CLUSTER_NU
from bayesrobust.search.candidates.selection import CandidateModel
from bayesrobust.search.initial.fits import InitialFits

_WIDE_ROWS_PER_COEFFICIENT = 10  # outlier_share is bounded only with fewer rows per coefficient
# Bounds on the probits of (skew, tail), which keep their start values off the parameter bounds.
_MIN_START_PROBITS, _MAX_START_PROBIT = (-4, -1.5), 4


def to_initial_fit(
    design: Design, initial_fits: InitialFits, candidate: CandidateModel
) -> InitialFit:
    """Convert ``candidate``, whose coordinates are relative to ``initial_fits.best``."""
    step = initial_fits.basis.to_coefficients @ candidate.fit.coordinates[0]
    median_scale = float(median(candidate.scale))
    return InitialFit(
        initial_fits.best.coefficients + step,
        design.censor_residuals(design.y - candidate.mean),
        median_scale,
        candidate.scale / median_scale,
    )


def build_start_values(
    design: Design, candidate: CandidateModel, candidate_index: int, likelihood: Likelihood
) -> dict[str, Any]:
    """Build the start values that ``candidate`` determines and an `InitialFit` does not."""
    fit = candidate.fit
    values: dict[str, Any] = {
        MODEL_INDICATOR_NAME: ModelIndicator.get_mode_location(candidate_index)
    }
    if fit.trend.size:
        slopes = fit.trend[0, 1:]
        values |= {
            "sigma": np.exp(fit.trend[0, 0]) * design.unit_weight_scale,
            "log_sigma": slopes,
            "scatter_trend": slopes,
        }
    if likelihood.is_flexible:
        family = build_inlier_family(fit.shape_probits.clip(_MIN_START_PROBITS, _MAX_START_PROBIT))
        values |= {"skew": family.skew[0], "tail": family.tail[0]}
    if likelihood.learns_outliers:
        values["outlier_share"] = candidate.outlier_fraction
    return values


def deduplicate_candidates(
    candidates: Sequence[CandidateModel], likelihood: Likelihood
) -> tuple[list[CandidateModel], list[int]]:
    """Merge the candidates that define the same model under ``likelihood``.

    Returns the distinct candidates and, for each of ``candidates``, its index among them.
    """
    if likelihood.learns_outliers:
        return list(candidates), list(range(len(candidates)))
    # The likelihood defines the outlier density, so candidates differ only in their clusters.
    # Those without clusters share the key None.
    keys = [
        index if candidate.clusters and likelihood.guards_leverage else None
        for index, candidate in enumerate(candidates)
    ]
    distinct_keys, distinct = list(dict.fromkeys(keys)), []
    for key in distinct_keys:
        candidate = candidates[keys.index(key)]
        log_prior = 0.0 if key is None else candidate.cluster_log_prior
        distinct.append(replace(candidate, log_prior=log_prior))
    return distinct, [distinct_keys.index(key) for key in keys]


def _compute_max_outlier_fraction(row_count: int, coefficient_count: int) -> float:
    """Compute the fraction that leaves two inliers per coefficient, or 0.5 if that is larger.

    The outlier density is fixed about a fitted mean. With few rows per coefficient and no bound, it
    could absorb every row, and so use that mean without an Occam penalty for its coefficients.
    """
    if row_count >= _WIDE_ROWS_PER_COEFFICIENT * coefficient_count:
        return 1.0
    return max(1 - 2 * coefficient_count / row_count, 0.5)


def build_candidate_contamination(
    design: Design,
    reference_fit: InitialFit,
    priors: UserPriors,
    candidates: Sequence[CandidateModel],
    likelihood: Likelihood,
) -> list[Contamination]:
    """Build the background and cluster outlier components, with arrays indexed by candidate."""
    components: list[Contamination] = []
    if likelihood.learns_outliers:
        max_fraction = _compute_max_outlier_fraction(design.n, len(reference_fit.coefficients))
        outlier_share = build_outlier_share_parameter(design, reference_fit, priors, max_fraction)
        densities = [candidate.background_density for candidate in candidates]
        components.append(
            LearnedBackground(
                (outlier_share,),
                np.array([candidate.mean for candidate in candidates]),
                np.array([candidate.scale for candidate in candidates]),
                np.array([density.knots for density in densities]),
                np.array([density.weights for density in densities]),
                np.array([density.cauchy_scale for density in densities]),
            )
        )
    max_clusters = max(len(candidate.clusters) for candidate in candidates)
    if likelihood.guards_leverage and max_clusters:
        shape = len(candidates), max_clusters, design.n
        membership, centre, scale = np.zeros(shape), np.zeros(shape), np.ones((*shape[:2], 1))
        for k, candidate in enumerate(candidates):
            for c, cluster in enumerate(candidate.clusters):
                membership[k, c], centre[k, c] = cluster.membership, cluster.centre
                scale[k, c] = cluster.scale
        components.append(OutlierClusters((), membership, centre, scale, CLUSTER_NU))
    return components


def build_model_indicator(
    candidates: Sequence[CandidateModel], likelihood: Likelihood
) -> ModelIndicator | None:
    """Build the parameter that selects a candidate, or None if there is only one."""
    if len(candidates) == 1:
        return None
    is_shape_selected = likelihood.is_flexible and likelihood.learns_outliers
    is_flexible = [
        bool(candidate.fit.is_flexible[0]) or not is_shape_selected for candidate in candidates
    ]
    return ModelIndicator.from_log_weights(
        np.array([candidate.log_prior for candidate in candidates]), np.array(is_flexible)
    )
