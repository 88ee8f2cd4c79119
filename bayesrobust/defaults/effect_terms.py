"""Group and smooth terms: their default priors, reparameterizations and start values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg, sparse

from bayesrobust.data.groups import Effect, Grouping
from bayesrobust.defaults.context import BuildContext
from bayesrobust.model.parameters import NonCenteredScaling
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms import Mean
from bayesrobust.model.terms.effects import CrossInformation, GaussianApproximation, PooledTerm
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.model.terms.population import Correlation, OutlyingLevels, Population, PopulationSd
from bayesrobust.model.terms.smooth import Smooth
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.mixed_model import (
    LEVEL_OUTLIER_FRACTION,
    LEVEL_OUTLIER_NU,
    EffectBlock,
    LevelEstimates,
    MixedModel,
)
from bayesrobust.search.initial.effects import LinearizedMixedModel

_SD_PRIOR_SCALE = 2.5  # in multiples of the effect that moves the mean by the response scale
_COVARIANCE_UPDATE_COUNT = 2  # updates of the mixed model under the final weights and priors
_MAX_RANDOM_VARIANCE_FRACTION = 0.999  # of the coefficients' variance, that scales with the sds

# A level is parameterized as an outlier only from this outlier probability up, because in an
# outlier's coordinates an inlying level would have a very narrow posterior.
_OUTLIER_PROBABILITY_THRESHOLD = 0.95
# A level may be multimodal if more than this fraction of its rows are rejected,
_REJECTED_FRACTION_THRESHOLD = 0.3
# or if it is weakly informed and its outlier probability is above this.
_MULTIMODAL_PROBABILITY_THRESHOLD = 0.015
_WEAK_POOLING_FACTOR = 0.45  # posterior / prior variance above which a level is weakly informed
_LOG_VARIANCE_Z = 3  # standard errors by which that test lowers the log prior variance
_GLM_INFORMATION_RATIO = 3.3  # a level's information at the initial fit / that far in its tail


def build_effect_terms(
    context: BuildContext, mean: Mean, linearized: LinearizedMixedModel
) -> tuple[Mean, list[PooledTerm]]:
    """Build the smooth and group terms, and register their start values.

    Returns ``mean``, with its coefficients rescaled by the terms' standard deviations, and the
    terms: smooths first, then groups in the design's order. Refits ``linearized.model`` in place.
    """
    model, beta = linearized.model, mean.coefficients
    X = linearized.jacobian @ beta.scale_matrix
    weights = linearized.precisions * linearized.inlier_probability
    prior_sds = [p.arguments["sigma"] if p.family == "Normal" else np.inf for p in beta.priors]
    precision_root = beta.scale_matrix / np.array(prior_sds)[:, None]
    for _ in range(_COVARIANCE_UPDATE_COUNT):
        model.solve_equations(X, linearized.y, weights, precision_root.T @ precision_root)
        model.update_covariances()
    step = model.solve_equations(X, linearized.y, weights, precision_root.T @ precision_root)

    terms = build_pooled_terms(context, linearized, step, beta.inverse_scale_matrix, beta.centre)
    scaled_beta = replace(beta, scaling=_build_coefficient_scaling(terms, model))
    terms.sort(key=lambda term: term.factor_index if isinstance(term, GroupTerm) else -1)
    return replace(mean, coefficients=scaled_beta), terms


def build_pooled_terms(
    context: BuildContext,
    linearized: LinearizedMixedModel,
    step: Array,
    inverse_scale_matrix: Array,
    centre: Array,
) -> list[PooledTerm]:
    """Build a term for each block of the solved ``linearized.model``, and register start values.

    That model's coefficients are ``inverse_scale_matrix @ (beta - centre)``, estimated as ``step``.
    """
    design, model, terms = context.design, linearized.model, list[PooledTerm]()
    coordinates = step, inverse_scale_matrix, centre
    approximate_block = partial(_build_gaussian_approximation, context, linearized, *coordinates)
    for k, spline in enumerate(linearized.effect_design.splines):
        component, block, levels = spline.component, model.blocks[k], model.level_estimates[k]
        # The root mean square derivative of a curve in its parameter, and otherwise 1.
        slope = np.linalg.norm(block.Z) / np.linalg.norm(spline.evaluate_basis(design))
        default = Prior("HalfCauchy", beta=linearized.response_scale / float(slope or 1.0))
        prior = context.priors.resolve_prior(sd_name := f"sd({component.name})", default)
        sd = PopulationSd(sd_name, prior, resolution=float(levels.information.max()) ** -0.5)
        terms.append(
            Smooth(
                (component.name,),
                Population((sd,), (), ((),), None),
                approximate_block(terms),
                component.covariate_label,
                spline.knots,
                spline.basis_at_knots,
                component.formula.is_cyclic,
                component.predictor,
            )
        )
    for group_index in linearized.effect_design.group_order:
        group, k = design.groups[group_index], len(terms)
        block, levels = model.blocks[k], model.level_estimates[k]
        terms.append(
            GroupTerm(
                tuple(_format_parameter_names(group, effect)[0] for effect in group.effects),
                _build_population(context, group, block, levels, linearized),
                approximate_block(terms),
                group_index,
                "" if group.is_from_keyword else group.factor_label,
                tuple(effect.predictor for effect in group.effects),
            )
        )
    for term, levels in zip(terms, model.level_estimates, strict=True):
        context.add_fixed_starts(dict(_iter_start_values(term, levels.covariance)))
    return terms


def _format_parameter_names(group: Grouping, effect: Effect) -> tuple[str, str]:
    """Return the names of the effect vector and of its standard deviation."""
    if not group.is_from_keyword:
        return (name := f"{effect.label}|{group.factor_label}"), f"sd({name})"
    if effect.term == "Intercept":
        return "group_intercept", "group_sd"
    return f"group_slope[{effect.term}]", f"group_sd[{effect.term}]"


def _build_population(
    context: BuildContext,
    group: Grouping,
    block: EffectBlock,
    levels: LevelEstimates,
    linearized: LinearizedMixedModel,
) -> Population:
    """Build the distribution of a group's effects: its sds, correlations and outlier component."""
    # Priors are widened by the square root of the variance inflation factor. For example, if a
    # slope's predictor is far from zero, the intercept must be large enough to cancel that slope.
    gram = block.Z.T @ block.Z / len(block.Z) * block.correlation_mask
    column_rms = np.sqrt(np.diag(gram)) + ~np.diag(gram).astype(bool)
    normalized_gram = gram / np.outer(column_rms, column_rms)
    inflation = np.maximum(np.sqrt(np.diag(np.linalg.pinv(normalized_gram, hermitian=True))), 1.0)
    scales = _SD_PRIOR_SCALE * linearized.response_scale * inflation / column_rms
    error_variances = np.diag(np.linalg.inv(levels.information.mean(axis=0) + np.diag(scales**-2)))
    sds = []
    for effect, scale, error_variance in zip(
        group.effects, scales.tolist(), error_variances.tolist(), strict=True
    ):
        name = _format_parameter_names(group, effect)[1]
        resolution = 2 * error_variance**0.5 / block.level_count**0.25
        prior = context.priors.resolve_prior(name, Prior("HalfNormal", sigma=scale))
        sds.append(PopulationSd(name, prior, resolution=resolution))

    factor = group.factor_label
    correlation_names = tuple(
        tuple(
            f"cor({first.label},{second.label}|{factor})" if first.block == second.block else ""
            for first in group.effects[:c]
        )
        for c, second in enumerate(group.effects)
    )
    uniform, correlations = Prior("Uniform", lower=-1.0, upper=1.0), []
    for row in correlation_names:
        for d, name in enumerate(row):
            if name:
                # The prior is on the partial correlation, so a user's prior applies only where
                # that equals the correlation.
                prior = uniform if any(row[:d]) else context.priors.resolve_prior(name, uniform)
                preceding_names = (*correlation_names[: d + 1], row[:d])
                correlations.append(Correlation(name, prior, correlation_names=preceding_names))
    is_in_tail = None if levels.outlier_bounds is None else levels.outlier_bounds < 0.5
    cholesky = np.linalg.cholesky(levels.outlier_scale_matrix)
    outliers = OutlyingLevels(LEVEL_OUTLIER_FRACTION, LEVEL_OUTLIER_NU, cholesky, is_in_tail)
    return Population(
        tuple(sds),
        tuple(correlations),
        correlation_names,
        outliers if linearized.model.is_robust else None,
    )


def _build_gaussian_approximation(
    context: BuildContext,
    linearized: LinearizedMixedModel,
    step: Array,
    inverse_scale_matrix: Array,
    centre: Array,
    previous_terms: Sequence[PooledTerm],
) -> GaussianApproximation:
    """Approximate the likelihood of the effects in the block that follows ``previous_terms``.

    At the initial covariances, the conditional mode that it implies is the mixed model's estimate.
    The other arguments are those of `build_pooled_terms`.
    """
    model, k = linearized.model, len(previous_terms)
    block, levels = model.blocks[k], model.level_estimates[k]
    precisions, has_no_sigma = linearized.precisions, linearized.variance == 0
    information = levels.information
    is_inlier = levels.outlier_probability < _OUTLIER_PROBABILITY_THRESHOLD
    is_multimodal = np.zeros(block.level_count, dtype=bool)
    prior_precision = np.linalg.inv(levels.covariance)
    if block.codes is not None and model.is_robust:
        row_counts = np.bincount(block.codes, minlength=block.level_count)
        rejected_counts = np.bincount(
            block.codes, 1 - linearized.inlier_probability, block.level_count
        )
        is_contaminated = rejected_counts > _REJECTED_FRACTION_THRESHOLD * row_counts
        is_weak = _is_weakly_informed(information, prior_precision, has_no_sigma)
        is_suspect = levels.outlier_probability > _MULTIMODAL_PROBABILITY_THRESHOLD
        is_multimodal = is_contaminated | (is_suspect & is_weak)
        # A multimodal level's coordinates must suit its narrowest mode, so its information gets a
        # lower bound. Any of its rejected rows may be the inlier, and binary rows that are all 1
        # are more informative at a lower success probability.
        min_weights = np.maximum(precisions, np.mean(precisions) if has_no_sigma else 0.0)
        min_weights *= np.where(is_contaminated, 1 / row_counts, 0.5)[block.codes]
        min_information = block.compute_information(levels.reduced_Z * min_weights[:, None])
        is_below_min = is_multimodal & (information[:, 0, 0] < min_information[:, 0, 0])
        information = np.where(is_below_min[:, None, None], min_information, information)
    posterior_precision = information + np.where(
        is_inlier[:, None, None], prior_precision, np.linalg.inv(levels.outlier_scale_matrix)
    )

    def stack_effects(estimates: LevelEstimates) -> Array:
        """Stack the effects at ``centre`` and their sensitivities: (levels, q, 1 + p)."""
        sensitivity = estimates.coefficient_sensitivity
        return np.dstack([estimates.effects + sensitivity @ step, sensitivity])

    # On the last axis, entry 0 is the score, and the others are its sensitivities to beta.
    scores, cross_information = posterior_precision @ stack_effects(levels), []
    weights = precisions * linearized.inlier_probability
    weighted_Z = replace(block, Z=levels.reduced_Z * weights[:, None]).matrix
    for term, other_block, other_levels in zip(
        previous_terms, model.blocks, model.level_estimates, strict=False
    ):
        cross = sparse.csr_array(weighted_Z.T @ other_block.matrix)
        if not cross.count_nonzero():  # such as the smooths of two levels
            continue
        other_effects = stack_effects(other_levels).reshape(cross.shape[1], -1)
        scores += (cross @ other_effects).reshape(scores.shape)
        for c in range(block.effect_count):
            for d, name in enumerate(term.names):
                matrix = cross[c :: block.effect_count, d :: other_block.effect_count]
                cross_information.append(CrossInformation.from_matrix(c, name, matrix))
    return GaussianApproximation(
        information.transpose(1, 2, 0).copy(),
        scores[..., 0].T.copy(),
        (scores[..., 1:] @ inverse_scale_matrix).transpose(1, 2, 0).copy(),
        centre,
        tuple(cross_information),
        linearized.variance,
        context.median_yerr,
        is_inlier,
        is_multimodal,
        k,
    )


def _is_weakly_informed(information: Array, prior_precision: Array, has_no_sigma: bool) -> Array:
    """Mark the levels with a large pooling factor at the smallest plausible prior variance.

    The pooling factor is posterior variance / prior variance, averaged over a level's effects.
    Count and binary models (``has_no_sigma``) lose information as the fitted mean nears a bound, so
    their prior precision is multiplied by at least `_GLM_INFORMATION_RATIO`.
    """

    def compute_pooling_factors(precision: Array) -> Array:
        traces = np.einsum("lab,ba->l", np.linalg.inv(information + precision), precision)
        return traces / len(precision)

    log_variance_se = np.sqrt(
        2 / (1 + np.square(1 - compute_pooling_factors(prior_precision)).sum())
    )
    multiplier = np.exp(_LOG_VARIANCE_Z * log_variance_se)
    if has_no_sigma:
        multiplier = max(multiplier, _GLM_INFORMATION_RATIO)
    return compute_pooling_factors(prior_precision * multiplier) > _WEAK_POOLING_FACTOR


def _iter_start_values(term: PooledTerm, covariance: Array) -> Iterator[tuple[str, float]]:
    """Yield the term's start values. NaN starts the effects at their conditional mean."""
    sds, population = np.sqrt(np.diag(covariance)), term.population
    for c, (name, sd_parameter) in enumerate(zip(term.names, population.sds, strict=True)):
        yield name, np.nan
        yield sd_parameter.name, sds[c]
        for d, correlation_name in enumerate(population.correlation_names[c]):
            yield correlation_name, covariance[c, d] / (sds[c] * sds[d])


def _build_coefficient_scaling(
    terms: Sequence[PooledTerm], model: MixedModel
) -> NonCenteredScaling:
    """Split the coefficients' covariance into a part for each population sd, and a remainder."""
    contributions, variances = [], []
    for levels in model.level_estimates:
        sensitivity = levels.coefficient_sensitivity
        by_effect = np.einsum("lca,lcb->cab", sensitivity, levels.precision @ sensitivity)
        contributions += list((by_effect + by_effect.mT) / 2)
        variances += list(np.diag(levels.covariance))
    axes = linalg.eigh(np.sum(contributions, axis=0), model.information)[1]
    fractions = np.einsum("aj,kab,bj->kj", axes, np.array(contributions), axes).clip(0, None)
    fractions /= np.maximum(fractions.sum(axis=0) / _MAX_RANDOM_VARIANCE_FRACTION, 1.0)
    names = tuple(sd.name for term in terms for sd in term.population.sds)
    return NonCenteredScaling(
        names, fractions / np.array(variances)[:, None], 1 - fractions.sum(axis=0), axes
    )
