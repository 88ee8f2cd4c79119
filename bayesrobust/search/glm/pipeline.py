"""The search for a generalized linear model: linearization, then candidate models."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.contamination.candidate_models import MODEL_INDICATOR_NAME, ModelIndicator
from bayesrobust.model.contamination.glm import (
    BoundedFraction,
    GlmContamination,
    build_outlier_family,
)
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise import Family
from bayesrobust.model.priors import Prior
from bayesrobust.model.settings import Settings
from bayesrobust.model.terms import Mean
from bayesrobust.model.terms.curve import Curve
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array, has_two_values
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.mixed_model import MixedModel
from bayesrobust.numerics.robust_distances import compute_robust_distances
from bayesrobust.numerics.scale import compute_robust_scale, median, standardize_columns
from bayesrobust.numerics.starts import fit_lad_subsets
from bayesrobust.search.glm.effects import compute_min_working_sd, fit_glm_effects, linearize_glm
from bayesrobust.search.glm.em import GlmFits, GlmProblem
from bayesrobust.search.glm.ordinal import search_with_intercept
from bayesrobust.search.glm.selection import (
    find_implausible_rows,
    fit_initial_candidates,
    select_best_candidates,
)
from bayesrobust.search.initial.effects import LinearizedMixedModel, fit_effects
from bayesrobust.search.initial.fits import InitialFits, find_initial_fits
from bayesrobust.search.initial.regions import find_leverage_regions
from bayesrobust.search.result import SearchResult, Start

_PRIOR_SD = 4.0  # of the change in eta for one sd of a term; twice that for a change of level
_FRACTION_NAME = "outlier_share"
_MAX_OUTLIER_FRACTION = 0.5  # the search's bound when the user gives the prior


@dataclass(frozen=True)
class _LinearPredictor:
    """``eta = initial_fits.basis.Q @ coordinates + offset``, with a Normal prior.

    The coefficients are ``origin + basis.to_coefficients @ coordinates``.
    """

    initial_fits: InitialFits
    origin: Array
    offset: Array
    prior_mean: Array
    prior_precision: Array
    eta_scale: float
    coefficient_prior_sds: Array | None = None


def search_glm(
    design: Design, settings: Settings, likelihood: GlmLikelihood, priors: UserPriors
) -> SearchResult:
    """Search ``design`` for outliers under a family with a link."""
    search = partial(_search_candidates, settings=settings, priors=priors)
    if design.is_ordinal:
        return search_with_intercept(search, design, likelihood)
    return search(design, likelihood)


def _search_candidates(
    design: Design, likelihood: GlmLikelihood, settings: Settings, priors: UserPriors
) -> SearchResult:
    family, curve = likelihood.family.with_trials(design), settings.curve
    predictor = (
        _linearize_curve(design, family, curve, likelihood.is_robust)
        if curve
        else _build_linear(design, family)
    )
    initial_fits = predictor.initial_fits
    if not likelihood.guards_leverage:
        initial_fits = replace(initial_fits, regions=[])
    outlier_family = build_outlier_family(likelihood.family, design.y)
    # `priors` raises if an override is resolved twice, and the spec builder resolves these.
    family_priors = {p.name: p.prior for p in family.parameters(UserPriors(settings.priors))}
    problem = GlmProblem(
        family,
        outlier_family.with_trials(design) if likelihood.is_robust else None,
        family_priors.get(family.dispersion_name),
        initial_fits.basis.Q,
        design.y,
        design.censored,
        predictor.offset,
        np.ones(design.n, bool) if design.trusted is None else ~design.trusted,
        predictor.prior_mean,
        predictor.prior_precision,
        predictor.eta_scale,
    )
    effects = initial_fits.effects
    if design.has_random_effects and not curve:
        problem, effects = fit_glm_effects(design, problem, initial_fits.regions)

    has_default_bounds = likelihood.is_robust and _FRACTION_NAME not in priors.overrides
    bounds = {_MAX_OUTLIER_FRACTION: 0.0}
    if has_default_bounds:
        bounds = family.get_max_outlier_fractions(design.n)
    first_fits = fit_initial_candidates(problem, initial_fits.regions, max(bounds), bool(curve))
    fits, log_priors = select_best_candidates(problem, first_fits, bounds)
    if has_default_bounds and not outlier_family.is_additive:  # mislabelled rows
        problem = replace(
            problem, is_eligible=find_implausible_rows(problem, first_fits, fits[[0]])
        )
        fits, log_priors = select_best_candidates(problem, first_fits, bounds)

    # Fits with the same bound and region are modes of one candidate model.
    keys = [row.tobytes() for row in np.hstack([fits.max_outlier_fraction, fits.is_in_region])]
    distinct = [keys.index(key) for key in dict.fromkeys(keys)]
    indicator = None
    if len(distinct) > 1:
        is_flexible = np.ones(len(distinct), bool)
        indicator = ModelIndicator.from_log_weights(log_priors[distinct], is_flexible)
    inlier_probability = 1 - problem.run_e_step(fits[[0]])[1][0]
    starts = [
        Start(
            _to_initial_fit(problem, predictor, fits[[k]], inlier_probability),
            {
                family.dispersion_name: fits.dispersion[k],
                _FRACTION_NAME: fits.outlier_fraction[k],
                MODEL_INDICATOR_NAME: ModelIndicator.get_mode_location(
                    distinct.index(keys.index(key))
                ),
            },
        )
        for k, key in enumerate(keys)
    ]

    def linearize_effects(mean: Mean) -> LinearizedMixedModel:
        assert effects is not None
        linearized = linearize_glm(problem, fits[[0]], effects)
        shift = effects.jacobian @ (starts[0].fit.coefficients - mean.coefficients.centre)
        return replace(linearized, y=linearized.y + shift)

    contamination = []
    if likelihood.is_robust:
        contamination = [
            _build_contamination(
                outlier_family, fits[distinct], indicator, priors, problem.is_eligible
            )
        ]
    return SearchResult(
        likelihood,
        initial_fits,
        starts,
        contamination,
        indicator,
        ~problem.is_untrusted,
        inlier_probability,
        gross_error_rows=np.empty(0, int),
        leverage_rows=np.flatnonzero(fits.is_in_region[0] & (inlier_probability < 0.5)),
        response_scale=predictor.eta_scale,
        linearize_effects=linearize_effects,
        coefficient_prior_sds=predictor.coefficient_prior_sds,
    )


def _build_linear(design: Design, family: Family) -> _LinearPredictor:
    """Build the predictor of a formula. Its prior is centred on a constant ``eta``."""
    distances = compute_robust_distances(design.predictors)
    scaled_predictors = standardize_columns(design.predictors)
    regions = find_leverage_regions(distances, scaled_predictors)
    basis, zeros = build_orthogonal_basis(design.X, distances.leverage_weights), np.zeros(design.n)
    offset = zeros if design.offset is None else design.offset
    level = float(median(family.compute_saturated_eta(design.y, 0.5) - offset))
    eta_scale = abs(level) if family.link_functions.needs_positive_eta else 1.0
    prior_mean = fit_lad_subsets(basis.Q, zeros + level, np.ones((1, design.n), bool), 1e-9)[0]

    prior_sds = compute_prior_sds(design.X, basis, eta_scale)
    root = basis.to_coefficients / prior_sds[:, None]
    initial_fits = InitialFits(
        [], basis, distances, scaled_predictors, regions, design.is_uncensored, 0.0, zeros
    )
    return _LinearPredictor(
        initial_fits, 0 * prior_sds, offset, prior_mean, root.T @ root, eta_scale, prior_sds
    )


def compute_prior_sds(X: Array, basis: Basis, eta_scale: float = 1.0) -> Array:
    """Compute the sd of the default prior on each coefficient of a linear predictor."""
    inverse_sds = np.hypot.reduce(basis.to_coefficients, axis=1, initial=0.0)
    # The indicator of a rare level has a small sd, but its effect need not be larger for that.
    ranges = np.ptp(X, axis=0)
    is_level = (ranges > 0) & has_two_values(X)
    inverse_sds[is_level] = np.minimum(inverse_sds[is_level], 2 / ranges[is_level])
    return _PRIOR_SD * eta_scale * np.where(inverse_sds > 0, inverse_sds, 1.0)


def _linearize_curve(
    design: Design, family: Family, curve: Curve, is_robust: bool
) -> _LinearPredictor:
    """Fit the curve to the saturated predictor by robust least squares, and linearize it there."""
    shrunk_eta = family.compute_saturated_eta(design.y, 0.5)
    weights = family.compute_score_and_information(design.y, shrunk_eta)[1]
    eta = design.y_per_trial if family.link == "identity" else shrunk_eta
    min_sd = compute_min_working_sd(family.to_nominal(), design.y)
    working_design = replace(design, y=eta, weights=weights, trials=None)
    initial_fits = find_initial_fits(working_design, curve, True, min_sd)
    origin, residuals = initial_fits.best.coefficients, initial_fits.residuals
    if effects := initial_fits.effects:  # its own residuals are shrunk
        target = effects.y - effects.jacobian @ origin
        if not is_robust:
            effects = replace(effects, model=MixedModel(effects.model.blocks, is_robust=False))
            relative_sds = initial_fits.best.relative_scales
            fit_effects(effects.model, initial_fits.basis.Q, target, relative_sds, min_sd)
            initial_fits = replace(initial_fits, effects=effects)
        residuals = target - effects.model.fitted_effects
    rank, eta_scale = initial_fits.basis.rank, max(compute_robust_scale(eta), min_sd)
    precision = np.eye(rank) / (_PRIOR_SD * eta_scale) ** 2
    return _LinearPredictor(
        initial_fits, origin, eta - residuals, np.zeros(rank), precision, eta_scale
    )


def _to_initial_fit(
    problem: GlmProblem, predictor: _LinearPredictor, fit: GlmFits, inlier_probability: Array
) -> InitialFit:
    """Convert one candidate. Its scale is the sd of ``eta`` that a typical row determines."""
    initial_fits, (coordinates,), n = predictor.initial_fits, fit.coordinates, len(problem.y)
    coefficients = predictor.origin + initial_fits.basis.to_coefficients @ coordinates
    if initial_fits.fits:  # of a curve
        residuals = initial_fits.best.residuals - problem.Q @ coordinates
        return replace(initial_fits.best, coefficients=coefficients, residuals=residuals)
    information = problem.compute_score_and_information(fit)[1][0] * inlier_probability
    scale = float(information.mean() + 1 / n / problem.eta_scale**2) ** -0.5
    return InitialFit(coefficients, np.zeros(n), scale, np.ones(n))


def _build_contamination(
    family: Family,
    fits: GlmFits,
    indicator: ModelIndicator | None,
    priors: UserPriors,
    is_eligible: Array | None,
) -> GlmContamination:
    bounds = fits.max_outlier_fraction[:, 0]
    upper = 1.0 if _FRACTION_NAME in priors.overrides else bounds[0]
    fraction = priors.scalar(_FRACTION_NAME, Prior("Uniform", lower=0.0, upper=upper))
    if indicator and np.ptp(bounds):
        unit_prior = Prior("Uniform", lower=0.0, upper=1.0)
        fraction = BoundedFraction(
            _FRACTION_NAME, unit_prior, max_fractions=bounds, model_indicator=indicator
        )
    membership = fits.membership * fits.is_in_region if fits.is_in_region.any() else None
    return GlmContamination((fraction,), family, membership, is_eligible)
