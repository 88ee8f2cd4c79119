"""The search for an additive model: initial fits, gross errors, then candidate models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.initial_fit import OUTLIER_Z_THRESHOLD, InitialFit
from bayesrobust.model.likelihoods import Mixture
from bayesrobust.model.settings import Settings
from bayesrobust.model.terms import Mean
from bayesrobust.model.terms.scale_trend import NormalScore
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.numerics.mixed_model import MixedModel
from bayesrobust.numerics.scale import compute_robust_scale, median
from bayesrobust.search.candidates import conversion
from bayesrobust.search.candidates.gross_errors import find_gross_errors
from bayesrobust.search.candidates.scale_columns import build_log_scale_matrix, select_trend_scores
from bayesrobust.search.candidates.selection import CandidateModel
from bayesrobust.search.candidates.starts import RetainedRowFits, find_candidates
from bayesrobust.search.initial.effects import LinearizedMixedModel, fit_effects
from bayesrobust.search.initial.fits import InitialFits, find_initial_fits
from bayesrobust.search.result import SearchResult, Start
from bayesrobust.search.scale_effects import estimate_scale_weights, multiply_weights
from bayesrobust.search.true_x.conditional import TrueX

_REFIT_GROSS_FRACTION = 0.005  # a smaller fraction of gross errors does not affect the initial fits
_CANDIDATE_MARGIN = 5.0  # a candidate this many log units behind the best has negligible weight
_MIN_CLUSTER_MEMBERSHIP = 0.1  # prior probability above which a row is in a cluster's region


def search_additive_model(
    design: Design,
    imputed_design: Design,
    settings: Settings,
    priors: UserPriors,
    hints: Sequence[Array],
    min_scale: float,
) -> SearchResult:
    """Search ``design`` for outliers under a likelihood of the form ``y = mean + noise``.

    ``imputed_design`` is ``design``, possibly with imputed values for its censored rows. ``hints``
    are further starting coefficients, and ``min_scale`` is a lower bound on the inliers' scale.
    """
    true_x = TrueX.from_design(imputed_design, settings.curve) if design.xerr else None

    def fit_design(subset: Design) -> InitialFits:
        fits = find_initial_fits(subset, settings.curve, settings.scatter, min_scale)
        return fits.add_hint_fits(hints)

    expected_design = true_x.expected_design if true_x else imputed_design
    if design.encoder.has_scale_effects:
        # The candidates fit the slopes of sigma=, and take its random effects as known weights.
        weights, effect_weights = estimate_scale_weights(expected_design, fit_design)
        expected_design = multiply_weights(expected_design, weights)
        design = multiply_weights(design, effect_weights)
        imputed_design = multiply_weights(imputed_design, effect_weights)
        true_x = true_x and replace(true_x, design=imputed_design)
    initial_fits, candidates, trend_scores, is_trusted = _find_candidate_models(
        design, imputed_design, expected_design, true_x, settings, fit_design
    )
    fits = [conversion.to_initial_fit(design, initial_fits, c) for c in candidates]
    best, reference, likelihood = candidates[0], fits[0], settings.likelihood
    has_flexible_candidate = any(candidate.fit.is_flexible[0] for candidate in candidates)
    if isinstance(likelihood, Mixture) and likelihood.is_flexible and not has_flexible_candidate:
        likelihood, trend_scores = replace(likelihood, inliers="normal"), []
    likelihood = likelihood.resolve_settings(design, reference)
    distinct, indices = conversion.deduplicate_candidates(candidates, likelihood)
    starts = [
        Start(fit, conversion.build_start_values(design, candidate, index, likelihood))
        for fit, candidate, index in zip(fits, candidates, indices, strict=True)
    ]

    distances = initial_fits.robust_distances
    is_gross = np.abs(reference.z_scores) > OUTLIER_Z_THRESHOLD + np.sqrt(2 * np.log(design.n))
    is_rejected = reference.off_line & (best.inlier_probability < 0.5)
    is_clustered = np.any([c.membership > _MIN_CLUSTER_MEMBERSHIP for c in best.clusters], axis=0)
    linearize_effects = partial(_linearize_effects, design, settings, initial_fits, best)
    if true_x and design.terms:  # the initial fits used the expected true predictors
        basis = build_orthogonal_basis(design.X, distances.leverage_weights)
        initial_fits = replace(initial_fits, basis=basis)
    if settings.curve:
        response_scale = compute_robust_scale(design.y)
    else:
        response_scale = _compute_response_scale(design, reference, distances.is_bulk)
    return SearchResult(
        likelihood,
        initial_fits,
        starts,
        conversion.build_candidate_contamination(design, reference, priors, distinct, likelihood),
        conversion.build_model_indicator(distinct, likelihood),
        is_trusted,
        best.inlier_probability,
        gross_error_rows=np.flatnonzero(is_gross),
        leverage_rows=np.flatnonzero((distances.leverage_score > 0) & is_rejected & is_clustered),
        response_scale=response_scale,
        linearize_effects=linearize_effects,
        trend_scores=trend_scores,
        true_x=true_x,
    )


def _compute_response_scale(design: Design, reference: InitialFit, is_bulk: Array) -> float:
    fitted_values = (design.y_minus_offset - reference.residuals)[is_bulk]
    fitted_sd = float(np.std(fitted_values)) if len(fitted_values) else 0.0
    return max(compute_robust_scale(design.y), reference.scale, fitted_sd)


def _find_candidate_models(
    design: Design,
    imputed_design: Design,
    expected_design: Design,
    true_x: TrueX | None,
    settings: Settings,
    fit_design: Callable[[Design], InitialFits],
) -> tuple[InitialFits, list[CandidateModel], list[NormalScore], Array]:
    """Return the initial fits, the candidates, the trend scores and the trusted rows' mask."""
    likelihood = settings.likelihood
    # Each of sigma=, yerr= and weights= specifies how the noise varies, and replaces the trend.
    has_trend = likelihood.is_flexible and all(
        option is None for option in (design.scale_X, design.yerr, design.weights)
    )

    def select_scores(fits: InitialFits, mask: Array) -> list[NormalScore]:
        return select_trend_scores(design, fits.best, mask) if has_trend else []

    def build_scale_matrix() -> Array:
        scores = select_scores(initial_fits, np.ones(design.n, bool))
        return build_log_scale_matrix(design, scores, scatter=True)[0]

    initial_fits = fit_design(expected_design)
    is_trusted = _find_trusted_rows(design, initial_fits)
    is_eligible = ~is_trusted & design.is_uncensored & likelihood.learns_outliers
    is_gross = find_gross_errors(initial_fits, is_eligible, build_scale_matrix)
    # Initial group effects have already rejected the gross errors, and their residuals must stay.
    if is_gross.mean() > _REFIT_GROSS_FRACTION and initial_fits.effects is None:
        subset_fits = fit_design(expected_design.select_rows(~is_gross))
    else:
        subset_fits = initial_fits.select_rows(~is_gross)
    initial_fits = replace(initial_fits, scale_floor=subset_fits.scale_floor)
    trend_scores = select_scores(subset_fits, ~is_gross)
    retained_fits = RetainedRowFits.from_initial_fits(subset_fits)
    del subset_fits  # its basis is as large as the design matrix
    # The linearized model ignores these features, so its ranking needs a wider margin.
    is_approximate = settings.priors or settings.curve or not design.has_independent_exact_rows
    search = partial(
        find_candidates,
        settings=settings,
        initial_fits=initial_fits,
        trend_scores=trend_scores,
        is_trusted=is_trusted,
        is_gross=is_gross,
        retained_fits=retained_fits,
        margin=2 * _CANDIDATE_MARGIN if is_approximate else _CANDIDATE_MARGIN,
    )
    candidates = (
        true_x.search_candidates(search, initial_fits) if true_x else search(imputed_design)
    )
    initial_fits = replace(initial_fits, is_measured=design.is_uncensored)
    return initial_fits, candidates, trend_scores, is_trusted


def _linearize_effects(
    design: Design, settings: Settings, initial_fits: InitialFits, best: CandidateModel, mean: Mean
) -> LinearizedMixedModel:
    """Linearize the model at candidate ``best``, to build its group and smooth terms from."""
    effects, reference = initial_fits.effects, conversion.to_initial_fit(design, initial_fits, best)
    assert effects is not None
    model, J = effects.model, effects.jacobian
    y = effects.y - J @ mean.coefficients.centre
    row_sds, inlier_probability = best.scale, best.inlier_probability.astype(float)
    if not settings.likelihood.is_robust:
        model, inlier_probability = MixedModel(model.blocks, is_robust=False), np.ones(design.n)
        X, scale_floor = J @ mean.coefficients.scale_matrix, initial_fits.scale_floor
        _, noise = fit_effects(model, X, y, reference.relative_scales, scale_floor)
        row_sds = reference.relative_scales * noise.scale
    response_scale = max(
        compute_robust_scale(design.y_minus_offset),
        reference.scale,
        float(np.std(model.fitted_effects)),
    )
    typical_sd = float(median(row_sds)) * design.unit_weight_scale
    variance = typical_sd**2 if settings.scatter else 0.0
    precisions = 1 / np.square(row_sds)
    return LinearizedMixedModel(
        effects.effect_design, model, J, y, precisions, inlier_probability, response_scale, variance
    )


def _find_trusted_rows(design: Design, initial_fits: InitialFits) -> Array:
    """Mark the user's trusted rows, and rows that alone determine a coefficient.

    No other row can contradict the latter, which have a leverage of 1.
    """
    distances, Q = initial_fits.robust_distances, initial_fits.basis.Q
    leverage = np.vecdot(Q, Q) / distances.leverage_weights.sum()
    has_unit_leverage = (leverage > 1 - 1e-8) & (distances.relative_distance <= 1)
    return has_unit_leverage if design.trusted is None else has_unit_leverage | design.trusted
