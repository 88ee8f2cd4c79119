"""A methods paragraph for a paper, generated from the fitted model."""

from collections.abc import Iterator
from importlib.metadata import version

import numpy as np

from bayesrobust.data.options import describe_column
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.parameters import CorrelatedCoefficients
from bayesrobust.model.terms.smooth import Smooth
from bayesrobust.present.content import describe_draws
from bayesrobust.render.tables import format_count
from bayesrobust.results.result import Result

_MAX_LISTED_PRIORS = 8  # of coefficients; more are summarized, and listed in the report's table
_ALGORITHM_DESCRIPTIONS = {
    "independence": (
        "an importance Markov chain (Andral et al. 2024), whose independent proposals were fitted "
        "to the posterior"
    ),
    "sequential": "Metropolis-Hastings, initialized and tuned by sequential Monte Carlo",
    "hamiltonian": "Hamiltonian Monte Carlo",
    "nuts": "the No-U-Turn sampler (Hoffman and Gelman 2014), through PyMC",
    "ensemble": "emcee (Foreman-Mackey et al. 2013), with an independent ensemble for each chain",
}


def build_methods_paragraph(fit: Result) -> str:
    """Describe the data, model, priors, sampler and outliers in one paragraph."""
    design = fit.design
    curve = f", where f is {fit.spec.mean.description}," if design.is_curve else ""
    dropped_count = len(design.row_mask) - design.n
    dropped = f" (after dropping {dropped_count:,} with missing values)" if dropped_count else ""
    sentences = [
        f"We fitted the model {design.formula}{curve} to {format_count(design.n, 'observation')}"
        f"{dropped} by Bayesian regression, with bayesrobust {version('bayesrobust')}.",
        *_describe_noise_model(fit),
        *_describe_estimand(fit),
        *_describe_options(fit),
        *_describe_priors(fit),
        *_describe_results(fit),
    ]
    return " ".join(sentences)


def _describe_noise_model(fit: Result) -> Iterator[str]:
    spec = fit.spec
    yield spec.likelihood.describe()
    yield from filter(None, (contamination.describe() for contamination in spec.contamination))
    if spec.model_indicator is not None:
        count = spec.candidate_count
        yield f"We averaged over {count} candidate outlier models, selected from the same data."
    if "scatter_trend" in spec.layout.slices:
        yield (
            "The log residual standard deviation was allowed to vary linearly with the Normal "
            "scores of the predictors."
        )


def _describe_estimand(fit: Result) -> Iterator[str]:
    spec, design = fit.spec, fit.design
    if spec.probability_cap is not None:
        yield (
            "Observations at a point mass, on a bounded scale, or in the log-normal tail "
            "extrapolated from the other residuals were counted as inliers."
        )
    if spec.needs_inlier_model:
        model = "Gaussian regression" if spec.likelihood.is_additive else "non-robust regression"
        yield (
            f"That model served only to classify the observations: we report the {model} "
            "with each observation weighted by its probability of being an inlier "
            "(a cut posterior; Plummer 2015)."
        )
    if spec.is_calibrated:
        names = [describe_column(design.options["cluster"])] if design.cluster is not None else []
        names += [repr(group.name) for group in design.groups if not group.is_in_scale]
        clustering = f", clustered by {' and '.join(names)}," if names else ""
        yield (
            f"The coefficients' posterior was calibrated to a sandwich covariance{clustering} "
            "with a small-sample correction (Müller 2013; Bell and McCaffrey 2002)."
        )


def _describe_options(fit: Result) -> Iterator[str]:
    design, settings = fit.design, fit.settings
    is_additive = fit.spec.likelihood.is_additive
    if design.yerr is not None and settings.scatter:
        yield "A fitted intrinsic scatter was added in quadrature to the known error bars."
    elif design.yerr is not None:
        yield "The error bars were taken as given, with no intrinsic scatter."
    if len(design.scale_terms) > 1 or design.encoder.has_scale_effects:
        scale = "residual standard deviation" if is_additive else "of 1 / sqrt(dispersion)"
        yield f"The log {scale} followed the formula {design.options['sigma']}."
    if len(design.zero_terms) > 1:
        terms = ", ".join(design.zero_terms[1:])
        yield f"The log odds of the point mass at zero were linear in {terms}."
    if design.xerr and design.is_curve:
        yield (
            "Measurement errors in x were propagated through the curve, under a population "
            "distribution for the true values."
        )
    elif design.xerr:
        correlated = ", correlated with those in the response," if design.xy_corr else ""
        is_mixture = getattr(fit.spec.adjustment, "shape", None)
        population = "mixture of Normals" if is_mixture else "Normal population"
        yield (
            f"Measurement errors in {', '.join(design.xerr)}{correlated} were included, with the "
            f"true values integrated out under a {population} fitted to the inliers."
        )
    if design.censored is not None and design.censored.any():
        counts = {"upper": np.sum(design.censored == -1), "lower": np.sum(design.censored == 1)}
        limits = " and ".join(
            format_count(count, f"{side} limit") for side, count in counts.items() if count
        )
        yield f"The likelihood treated {limits} as censored."
    if design.weights is not None and not is_additive:
        yield "Each observation's log likelihood was multiplied by its weight."
    elif design.weights is not None:
        yield "Each observation's variance was inversely proportional to its weight."
    if design.yerr_asymmetry is not None:
        yield "Asymmetric error bars were modelled with a two-piece Normal distribution."
    yield from _describe_random_effects(fit)
    if design.time is not None:
        time_column = design.options["autocorrelation"]
        order = "row order" if time_column is True else f"the order of {time_column.strip('_')}"
        scope = " within each group" if design.groups else ""
        yield f"Errors were first-order autoregressive in {order}{scope}."
    if design.trusted is not None and design.trusted.any():
        trusted = format_count(design.trusted.sum(), "observation")
        yield f"We treated {trusted} as known to be valid."


def _describe_random_effects(fit: Result) -> Iterator[str]:
    for smooth in (term for term in fit.spec.terms if isinstance(term, Smooth)):
        kind = "natural cubic spline"
        if smooth.is_cyclic:
            kind = f"cubic spline with period {np.ptp(smooth.knots):g}"
        yield f"The smooth {smooth.names[0]} was a {kind}, with an estimated penalty."
    for term in fit.spec.groups:
        group, outliers = fit.design.groups[term.factor_index], term.population.outliers
        labels = ", ".join(effect.label for effect in group.effects)
        text = (
            f"Group-level effects ({labels}) were partially pooled over {term.level_count:,} "
            f"levels of {group.name}"
        )
        if term.population.correlations:
            text += ", with estimated correlations"
        if outliers:
            text += f"; a level was an outlier with prior probability {outliers.fraction:g}"
        yield f"{text}."


def _describe_priors(fit: Result) -> Iterator[str]:
    user_priors, priors = dict(fit.settings.priors), fit.spec.priors
    if user_priors:
        yield f"We set {'; '.join(f'{name} ~ {priors[name]}' for name in user_priors)}."
    defaults = {name: f"{name} ~ {priors[name]}" for name in priors if name not in user_priors}
    coefficients = [name for name in fit.spec.coefficient_names if name in defaults]
    clauses = list(defaults.values())
    is_joint = isinstance(fit.spec.mean.coefficients, CorrelatedCoefficients)
    if fit.settings.flat_coefficients or is_joint or len(coefficients) > _MAX_LISTED_PRIORS:
        kind = "a weakly informative g-prior" if is_joint else "weakly informative priors"
        kind += " centred on an initial robust fit"
        if fit.settings.flat_coefficients:
            kind = "flat priors"
        others = (clause for name, clause in defaults.items() if name not in coefficients)
        clauses = [f"{kind} for the coefficients", *others]
    if clauses:
        subject = "Other priors" if user_priors else "Priors"
        yield f"{subject} were the package's defaults, scaled to the data: {'; '.join(clauses)}."


def _describe_results(fit: Result) -> Iterator[str]:
    diagnostics, modes = fit.diagnostics, fit.trace.mode_summaries
    algorithm = _ALGORITHM_DESCRIPTIONS[diagnostics.algorithm]
    yield f"We drew {describe_draws(fit)} by {algorithm} (seed {fit.seed})."
    text = (
        f"The largest rank-normalized R-hat (Vehtari et al. 2021) was {diagnostics.max_r_hat:.3f} "
        f"and the smallest bulk effective sample size {diagnostics.min_ess:,.0f}"
    )
    if diagnostics.divergences:
        text += f", with {format_count(diagnostics.divergences, 'divergence')}"
    yield f"{text}." if diagnostics.converged else f"{text}, so the run did NOT converge."
    if len(modes) > 1:
        weights = ", ".join(f"{mode.weight:.0%}" for mode in modes)
        yield (
            f"The posterior had {len(modes)} modes (weights {weights}), over which the estimates "
            "are averaged."
        )
    yield "We report posterior means and equal-tailed 95% credible intervals."
    event = "being an outlier"
    if not fit.spec.likelihood.has_outlier_component:
        event = "a residual too extreme for a sample of this size (Chaloner and Brant 1988)"
    yield (
        f"The posterior probability of {event} exceeded {OUTLIER_THRESHOLD} for "
        f"{len(fit.outliers):,} of the {fit.design.n:,} observations."
    )
    if fit.spec.is_calibrated and fit.spec.likelihood.has_outlier_component:
        yield (
            "The coefficients describe the inliers: an observation whose outlier probability is "
            "near 1 has practically no weight in them. The intervals are conditional on the "
            "data-dependent choice of outlier densities."
        )
