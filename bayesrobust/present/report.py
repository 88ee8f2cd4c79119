"""The report: one self-contained HTML page that needs no network access."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bayesrobust.atomic import write_atomically
from bayesrobust.data.variables import Variables
from bayesrobust.errors import InputError
from bayesrobust.plots import plot
from bayesrobust.plots.comparison import plot_comparison
from bayesrobust.plots.style import DEFAULT_FIGURE_SIZE, render_figure
from bayesrobust.present import content
from bayesrobust.present.equations import build_notation, output
from bayesrobust.present.methods import build_methods_paragraph
from bayesrobust.present.references import list_references
from bayesrobust.render.html import render_template
from bayesrobust.render.tables import Table
from bayesrobust.results.comparison import compare_estimators
from bayesrobust.results.result import Result

_CI_PROB = 0.95
_MAX_TABLE_ROWS = 200  # outliers or levels listed in one table
_MAX_PLOTTED_TERMS = 4  # predictors, and effects of each grouping factor, that get a figure
_DPI = 130
_OTHER_FORMAT_SUFFIXES = (".csv", ".doc", ".docx", ".md", ".pdf", ".tex", ".txt", ".xlsx")
_CAPTIONS = {
    "leverage": "Rows on the right have high leverage; rows outside the band have large residuals.",
    "residuals": "Runs or trends here suggest correlated errors, or a missing term.",
    "probability": "Rows above the dashed line are listed as outliers.",
    "ppc": "If the noise model is adequate, the observed curve lies mostly within the bands.",
}


@dataclass(frozen=True)
class EmbeddedFigure:
    """A figure as base64 PNG."""

    png: str
    caption: str


def write_report(fit: Result, path: str | PathLike[str]) -> Path:
    """Write the report atomically, and return its path."""
    if not isinstance(path, str | PathLike):
        raise InputError(f"path must name a file, such as 'fit.html'; got {path!r}.")
    target = Path(path).expanduser()
    if target.suffix.lower() in _OTHER_FORMAT_SUFFIXES:
        raise InputError(
            f"The report is an HTML page, so path cannot end in {target.suffix}. Use .html. For a "
            "table in another format, use br.tabulate_fits; for equations, fit.model.to_latex()."
        )
    write_atomically(target, render_report(fit).encode())
    return target


def render_report(fit: Result) -> str:
    summary, is_primary = fit.summary(_CI_PROB), fit.spec.is_primary
    notation, methods = build_notation(fit.posterior), build_methods_paragraph(fit)
    return render_template(
        "report.html",
        version=version("bayesrobust"),
        formula=fit.design.formula,
        model=content.describe_model(fit.posterior, fit.settings),
        diagnostics=fit.diagnostics,
        coefficients=content.build_estimates_table("Coefficients", summary[is_primary], _CI_PROB),
        modes=[
            *content.build_ratio_tables(fit, summary, _CI_PROB),
            *content.build_all_rows_tables(fit, summary),
            *content.build_mode_tables(fit),
        ],
        outliers=content.build_outlier_table(fit, _MAX_TABLE_ROWS),
        groups=list(_iter_group_tables(fit)),
        figures=list(_iter_figures(fit)),
        comparison=_build_comparison_section(fit),
        priors=content.build_prior_table(fit.spec),
        diagnostics_table=_build_diagnostics_table(fit),
        others=content.build_estimates_table("Other parameters", summary[~is_primary], _CI_PROB),
        equations=output.build_mathml_paragraphs(notation),
        constants=output.build_mathml_constants(notation),
        methods=methods,
        references=list_references(" ".join([methods, *(p.text for p in notation.paragraphs)])),
    )


def _embed_figure(axes: Any, caption: str) -> EmbeddedFigure:
    return EmbeddedFigure(
        base64.b64encode(render_figure(np.ravel(axes)[0].figure, _DPI)).decode(), caption
    )


def _create_axes() -> Any:
    return Figure(DEFAULT_FIGURE_SIZE, layout="constrained").subplots()


def _iter_figures(fit: Result) -> Iterator[EmbeddedFigure]:
    names = Variables(fit.design).names
    for name in [None, *names[1:_MAX_PLOTTED_TERMS]]:
        caption = "The data and the fit."
        if len(names) > 1:
            caption = f"The fit along {name or names[0]}, with the other predictors held fixed."
        yield _embed_figure(plot(fit, "fit", ax=_create_axes(), x=name), caption)
    for group in fit.design.groups:
        for effect in group.effects[:_MAX_PLOTTED_TERMS]:
            axes = plot(fit, "effects", ax=_create_axes(), factor=group.name, effect=effect.label)
            yield _embed_figure(axes, f"Each level of {group.name}, with its 95% interval.")
    for kind, caption in (_select_response_captions(fit) | _CAPTIONS).items():
        yield _embed_figure(plot(fit, kind, ax=_create_axes()), caption)
    yield _embed_figure(plot(fit, "corner"), "Posterior draws of the leading parameters, in pairs.")


def _select_response_captions(fit: Result) -> dict[str, str]:
    """Return the caption of the plot that suits the response, if there is one, by its kind."""
    design, family = fit.design, fit.spec.likelihood.inlier_family
    if design.is_ordinal:
        return {"categories": "The probability of each category."}
    if "event" in design.options and not (family.is_additive or family.is_discrete):
        return {"survival": "The fitted survival curves, over Kaplan-Meier's."}
    if family.is_discrete and not family.is_categorical and design.trials is None:
        return {"rootogram": "Bars hang from the expected frequencies, and should end near zero."}
    return {}


def _iter_group_tables(fit: Result) -> Iterator[Table]:
    yield from content.build_outlying_level_tables(fit, _MAX_TABLE_ROWS)
    for group in fit.design.groups:
        if len(group.levels) <= _MAX_TABLE_ROWS:
            effects = fit.group_effects(group.name, _CI_PROB)
            effects.index = [f"{effect}[{level}]" for effect, level in effects.index]
            yield content.build_estimates_table(f"Group effects: {group.name}", effects, _CI_PROB)


def _build_comparison_section(fit: Result) -> dict[str, Any]:
    try:
        table = compare_estimators(fit, ci_prob=_CI_PROB)
    except InputError as error:
        return {"error": str(error)}
    figure = _embed_figure(
        plot_comparison(table, None, None),
        "The coefficient on which the methods differ most, excluding the intercept.",
    )
    return {"error": "", "figure": figure, "tables": content.build_comparison_tables(table)}


def _build_diagnostics_table(fit: Result) -> Table:
    diagnostics = fit.diagnostics
    rows = [
        ("Converged", "yes" if diagnostics.converged else "NO"),
        ("Sampler", f"{diagnostics.sampler} ({diagnostics.algorithm})"),
        ("Draws", content.describe_draws(fit)),
        ("Largest R-hat", f"{diagnostics.max_r_hat:.3f}"),
        ("Smallest bulk ESS", f"{diagnostics.min_ess:,.0f}"),
        ("Divergences", f"{diagnostics.divergences:,}"),
        ("Serial correlation of residuals", f"{diagnostics.serial_correlation:z.2f}"),
        ("Seed", str(fit.seed)),
    ]
    return Table("Diagnostics", ["check", "value"], rows, text_columns=(0, 1))
