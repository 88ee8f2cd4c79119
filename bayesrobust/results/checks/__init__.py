"""Post-fit model checks. Each takes a `CheckContext` and yields messages for the user."""

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data.spelling import describe_spelling_variants
from bayesrobust.inference.trace import Trace
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.results.checks import (
    dependence,
    family_choice,
    identifiability,
    mean_function,
    noise,
    outliers,
    response,
)
from bayesrobust.results.checks.context import CheckContext, Note
from bayesrobust.results.verdict import Diagnostics

# Messages are reported in the order of these tuples.
_ADDITIVE_CAUTION_CHECKS = (
    outliers.check_multimodality,
    outliers.check_likelihood_robustness,
    outliers.check_high_outlier_fraction,
    outliers.check_outlier_fraction_identifiability,
    outliers.check_contaminated_levels,
    outliers.check_outlier_structure,
    outliers.check_outlying_levels,
    mean_function.check_regression_mixture,
    response.check_small_counts,
    family_choice.check_censoring_codes,
    noise.check_ties,
    noise.check_exact_fit,
    noise.check_oversized_error_bars,
    identifiability.check_identifiability,
    identifiability.check_influential_rows,
    identifiability.check_influential_region,
    identifiability.check_prior_dominance,
    identifiability.check_unbounded_parameters,
    mean_function.check_curvature,
    dependence.check_lack_of_fit,
    noise.check_interval_calibration,
    dependence.check_serial_correlation,
    identifiability.check_divergences,
)
_ADDITIVE_NOTE_CHECKS = (
    outliers.check_leverage_clusters,
    noise.check_noise_shape,
    mean_function.check_least_squares_agreement,
    family_choice.suggest_family,
)
_GLM_CAUTION_CHECKS = (
    outliers.check_multimodality,
    response.check_glm_robustness,
    outliers.check_high_outlier_fraction,
    outliers.check_contaminated_levels,
    outliers.check_outlying_levels,
    response.check_separation,
    family_choice.check_censoring_codes,
    family_choice.check_excess_zeros,
    response.check_overdispersion,
    identifiability.check_identifiability,
    identifiability.check_prior_dominance,
    mean_function.check_curvature,
    identifiability.check_divergences,
)
_GLM_NOTE_CHECKS = (outliers.check_leverage_clusters,)


def run_diagnostics(
    posterior: Posterior, settings: Settings, trace: Trace, search: SearchSummary
) -> Diagnostics:
    """Run the checks for this kind of likelihood, and sort their messages by severity."""
    context = CheckContext(posterior, settings, trace, search)
    is_additive = context.spec.likelihood.is_additive
    caution_checks = _ADDITIVE_CAUTION_CHECKS if is_additive else _GLM_CAUTION_CHECKS
    note_checks = _ADDITIVE_NOTE_CHECKS if is_additive else _GLM_NOTE_CHECKS
    messages = [text for check in caution_checks for text in check(context)]
    messages += describe_spelling_variants(context.design)
    cautions = [text for text in messages if not isinstance(text, Note)]
    notes = [
        *context.design.notes,
        *(str(text) for text in messages if isinstance(text, Note)),
        *(text for check in note_checks for text in check(context)),
    ]
    return Diagnostics.from_trace(trace, cautions, notes, context.serial_correlation)
