"""Descriptions of a model or a fit, as tables of plain strings for any renderer."""

from dataclasses import fields

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design, describe_rows
from bayesrobust.data.family_options import format_categories
from bayesrobust.data.options import describe_column
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.settings import Settings
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms import LOG_SCALE
from bayesrobust.render.tables import (
    Overview,
    Table,
    format_count,
    format_interval_labels,
    format_rounded,
)
from bayesrobust.results.result import Result

MAX_OVERVIEW_TERMS = 30
_MAX_OVERVIEW_OUTLIERS = 10
_MAX_MODE_TERMS = 4  # coefficients shown in the table of modes
_MAX_COMPARISON_OUTLIERS = 8  # rejected rows named for each method


def build_fit_overview(
    fit: Result, ci_prob: float = 0.95, max_terms: int | None = MAX_OVERVIEW_TERMS
) -> Overview:
    """Assemble the diagnostics, coefficients, modes and most probable outliers."""
    summary = fit.summary(ci_prob)
    is_shown = fit.spec.is_primary
    secondary = summary[~is_shown]
    notes = []
    if max_terms is not None and (hidden_count := len(fit.spec.coefficient_names) - max_terms) > 0:
        is_shown[max_terms : max_terms + hidden_count] = False
        notes.append(f"{format_count(hidden_count, 'more coefficient')} in fit.summary().")
    if len(secondary):
        means = (f"{name}={mean:.3g}" for name, mean in secondary["mean"].items())
        notes.append(f"Also fitted: {', '.join(means)}.")
    tables = [build_estimates_table("Coefficients", summary[is_shown], ci_prob, " ".join(notes))]
    tables += [
        *build_ratio_tables(fit, summary[is_shown], ci_prob),
        *build_all_rows_tables(fit, summary[is_shown]),
    ]
    tables += build_mode_tables(fit)
    tables += [
        *build_outlying_level_tables(fit, _MAX_OVERVIEW_OUTLIERS),
        build_outlier_table(fit, _MAX_OVERVIEW_OUTLIERS),
    ]
    run = f"{describe_draws(fit)}, sampler {fit.diagnostics.sampler}, seed {fit.seed}"
    return Overview(
        fit.diagnostics,
        fit.design.formula,
        [describe_model(fit.posterior, fit.settings), run],
        tables,
    )


def build_model_overview(posterior: Posterior, settings: Settings) -> Overview:
    """Assemble the model's description and its priors."""
    lines = [describe_model(posterior, settings), *posterior.design.notes]
    return Overview(None, posterior.design.formula, lines, [build_prior_table(posterior.spec)])


def describe_model(posterior: Posterior, settings: Settings) -> str:
    """Describe the data, likelihood and model terms in one line."""
    design, spec = posterior.design, posterior.spec
    scale_terms = " ".join(t.description for t in spec.terms if t.predictor == LOG_SCALE)
    noise = [] if design.yerr is None else ["error bars"]
    if spec.noise_scale.sigma:
        noise.append(f"scatter sigma {scale_terms}".strip())
    parts = [spec.mean.description, " and ".join(noise)]
    parts += [term.description for term in spec.terms if term.predictor != LOG_SCALE]
    if spec.adjustment is not None:
        parts.append(spec.adjustment.description)
    if design.censored is not None:
        parts.append(_describe_censoring(design))
    if design.trusted is not None:
        parts.append(format_count(design.trusted.sum(), "trusted row"))
    if design.cluster is not None:
        parts.append(format_count(design.cluster.max() + 1, "cluster"))
    for group in design.groups:
        shifted = [effect for effect in group.effects[1:] if effect.origin or group.is_from_keyword]
        if origins := [f"{effect.term} = {effect.origin:g}" for effect in shifted]:
            parts.append(f"group intercepts are defined at {', '.join(origins)}")
    if (
        isinstance(requested := settings.likelihood, GlmLikelihood)
        and requested.family.name == "bernoulli"
    ):
        parts.insert(0, f"success is {design.response} = {design.success_label}")
    if design.is_ordinal:
        parts.insert(0, f"categories {' < '.join(format_categories(design.outcomes))}")
    likelihood = describe_likelihood(requested)
    return "; ".join([format_count(design.n, "row"), likelihood, *filter(None, parts)])


def _describe_censoring(design: Design) -> str:
    """Count the censored rows, and name the values of the column that were read as censored."""
    text = format_count(np.count_nonzero(~design.is_uncensored), "censored row")
    name = design.options.get("event") or design.options["censored"]
    values = design.table[name][design.row_mask][~design.is_uncensored].unique()
    if not len(values):
        return text
    column = describe_column(name).strip("'")
    return f"{text}, where {column} = {' or '.join(format_categories(values))}"


def describe_likelihood(likelihood: Likelihood) -> str:
    """Name the likelihood, with its non-default settings."""
    if isinstance(likelihood, GlmLikelihood):
        family = likelihood.family
        return f"{family.name} family, {family.link} link, {likelihood.name} likelihood"
    changed = [
        f"{field.name}={value!r}"
        for field in fields(likelihood)
        if (value := getattr(likelihood, field.name)) != field.default
    ]
    settings = f" ({', '.join(changed)})" if changed else ""
    return f"{likelihood.name} likelihood{settings}"


def describe_draws(fit: Result) -> str:
    chains, draws = fit.trace.log_density.shape
    return f"{format_count(chains, 'chain')} of {format_count(draws, 'draw')}"


def build_estimates_table(
    title: str, summary: pd.DataFrame, ci_prob: float, note: str = ""
) -> Table:
    """Format rows of `Fit.summary`, each rounded according to its sd."""
    rows = [
        [str(label), *format_rounded([mean, sd, lower, upper], sd), f"{ess:,.0f}", f"{r_hat:.3f}"]
        for label, mean, sd, lower, upper, ess, r_hat in summary.iloc[:, :6].itertuples()
    ]
    return Table(
        title, ["", "mean", "sd", *format_interval_labels(ci_prob), "ESS", "R-hat"], rows, note
    )


def build_ratio_tables(fit: Result, summary: pd.DataFrame, ci_prob: float) -> list[Table]:
    """Tabulate the odds or rate ratios in ``summary``; empty if the link has none."""
    ratios = summary.iloc[:, 6:].dropna().drop("Intercept", errors="ignore")
    tables, header = [], ["", "median", *format_interval_labels(ci_prob)]
    for name in () if ratios.empty else ratios.columns[::3]:
        limits = ratios[[name, f"{name}_lower", f"{name}_upper"]].itertuples()
        rows = [[str(term), *(f"{x:.3g}" for x in values)] for term, *values in limits]
        title = name.replace("_", " ").replace("ratio", "ratios").capitalize()
        tables.append(Table(title, header, rows))
    return tables


def build_all_rows_tables(fit: Result, summary: pd.DataFrame) -> list[Table]:
    """Tabulate `Fit.all_rows_params` beside ``summary``; empty if it is None."""
    if (all_rows := fit.all_rows_params) is None:
        return []
    estimates = summary[["mean", "sd"]].join(all_rows, how="inner").itertuples()
    rows = [
        [str(term), *format_rounded([inlier_estimate, all_rows_estimate], sd)]
        for term, inlier_estimate, sd, all_rows_estimate in estimates
    ]
    y = fit.design.y
    note = (
        f"The flagged rows are {fit.trace.is_flagged.mean():.1%} of the rows, and hold "
        f"{y[fit.trace.is_flagged].sum() / y.sum():.1%} of the total of {fit.design.response}. "
        "If they are valid, use the estimate with all rows; fit.classical() gives its interval."
    )
    return [Table("With all rows", ["", "inliers", "all rows"], rows, note)]


def build_outlying_level_tables(fit: Result, max_rows: int) -> list[Table]:
    """Tabulate up to ``max_rows`` outlying levels for each factor, most probable first."""
    tables, values = [], fit.spec.layout.split_values(fit.draws)
    for term in fit.spec.groups:
        group = fit.design.groups[term.factor_index]
        probabilities = term.compute_outlier_probability(values)
        if not (outlier_count := int(np.sum(probabilities > OUTLIER_THRESHOLD))):
            continue
        rows = [
            [
                str(group.levels[code]),
                *(f"{effects[:, code].mean():+.3g}" for effects in term.get_effects(values)),
                f"{probabilities[code]:.2f}",
            ]
            for code in np.argsort(-probabilities, kind="stable")[: min(outlier_count, max_rows)]
        ]
        header = [group.name, *(effect.label for effect in group.effects), "probability"]
        title = f"Outlying levels of {group.name}: {outlier_count:,} of {term.level_count:,}"
        tables.append(Table(title, header, rows))
    return tables


def build_outlier_table(fit: Result, max_rows: int) -> Table:
    """Tabulate the flagged rows in order, or the ``max_rows`` most probable if there are more."""
    design, probability = fit.design, fit.trace.outlier_probability
    residuals = fit.residuals.to_numpy()[design.row_mask]
    outliers = np.flatnonzero(fit.trace.is_flagged)
    if len(outliers) == 0:
        note = f"No row has an outlier probability above {OUTLIER_THRESHOLD}; the highest is "
        return Table("Likely outliers: none", [], [], f"{note}{probability.max():.2f}.")
    shown_rows, note = outliers, ""
    if len(outliers) > max_rows:
        order = np.lexsort((-np.abs(residuals[outliers]), -probability[outliers].round(2)))
        shown_rows = outliers[order[:max_rows]]
        note = f"The {max_rows} most probable are shown. fit.outliers lists them all."
    residual_texts = format_rounded(residuals[shown_rows], np.abs(residuals[shown_rows]).min() / 10)
    rows = [
        [str(label), f"{design.y[i]:.6g}", residual_text, f"{probability[i]:.2f}"]
        for i, label, residual_text in zip(
            shown_rows, design.labels[shown_rows], residual_texts, strict=True
        )
    ]
    title = f"Likely outliers: {len(outliers):,} of {format_count(design.n, 'row')}"
    return Table(title, ["row", design.response, "residual", "probability"], rows, note)


def build_mode_tables(fit: Result) -> list[Table]:
    """Tabulate the modes by the coefficients on which they differ most; empty if unimodal."""
    modes, terms = fit.trace.mode_summaries, fit.spec.coefficient_names
    if len(modes) < 2:
        return []
    sd = fit.trace.constrained_draws[..., : len(terms)].std(axis=(0, 1))
    spreads = np.ptp([mode.coefficients for mode in modes], axis=0) / sd
    shown_terms = np.sort(np.argsort(-spreads)[:_MAX_MODE_TERMS])
    rows = [
        [
            f"{mode.weight:.0%}",
            *(f"{value:.4g}" for value in mode.coefficients[shown_terms]),
            describe_rows(fit.design.labels[mode.outlier_indices]),
        ]
        for mode in modes
    ]
    header = ["weight", *(terms[j] for j in shown_terms), "outliers"]
    return [Table("Posterior modes", header, rows, text_columns=(0, len(header) - 1))]


def build_comparison_tables(table: pd.DataFrame) -> list[Table]:
    """Format the result of `compare_estimators` as tables of methods and of estimates."""
    ci_prob = table.attrs["ci_prob"]
    methods = []
    for method, rows in table.groupby("method", sort=False):
        first = rows.iloc[0]
        methods.append(
            [
                method if first["converged"] else f"{method} (not converged)",
                f"{rows['disagrees'].sum()} of {len(rows)}",
                f"{first['n_disputed']:,}",
                describe_rows(first["rejected"], _MAX_COMPARISON_OUTLIERS),
            ]
        )
    estimates = []
    for (term, method), *numbers, shift, disagrees in table.iloc[:, :5].itertuples():
        texts = format_rounded(numbers, (numbers[2] - numbers[1]) / 4)
        estimates.append([term, method, *texts, f"{shift:+z.1f}", "disagrees" if disagrees else ""])
    definitions = (
        "A method disagrees where its estimate lies outside the posterior's interval. Disputed "
        "rows are rejected by the method or by the posterior, but not by both."
    )
    interval_labels = format_interval_labels(ci_prob)
    return [
        Table(
            "Methods",
            ["method", "coefficients that disagree", "disputed rows", "rejected rows"],
            methods,
            " ".join([definitions, *table.attrs["notes"]]),
            (0, 3),
        ),
        Table(
            "Estimates",
            ["term", "method", "estimate", *interval_labels, "shift", ""],
            estimates,
            "The shift is from the posterior mean, in posterior standard deviations.",
            (0, 1, 6),
        ),
    ]


def build_prior_table(spec: Spec) -> Table:
    note = "In the data's units. priors= overrides them by name."
    return Table("Priors", ["parameter", "prior"], list(spec.priors.items()), note, (0, 1))
