"""Command-line output: result files, and the summary as JSON."""

import csv
import json
import math
import os
from dataclasses import asdict
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.api import Fit
from bayesrobust.atomic import write_atomically
from bayesrobust.errors import InputError
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.plots.style import render_figure
from bayesrobust.render.spreadsheet import escape_formulas

OUTPUT_KINDS = ("save", "rows", "plot", "report")
_IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
_PLOT_DPI = 200


def validate_output_paths(output_paths: dict[str, Path], input_path: Path) -> None:
    """Reject output paths that are invalid, or that would overwrite the input or each other."""
    for kind, path in output_paths.items():
        if _is_same_file(path, input_path):
            raise InputError(f"--{kind} {path} would overwrite the input. Choose another name.")
        if path.is_dir():
            raise InputError(f"--{kind} {path} is a directory. Give a file path.")
        if not path.parent.is_dir():
            raise InputError(
                f"--{kind} {path}: there is no directory {path.parent}. Create it first."
            )
        if kind == "plot" and path.suffix.lower() not in _IMAGE_SUFFIXES:
            raise InputError(f"--plot {path} must end in one of {', '.join(_IMAGE_SUFFIXES)}.")
    for first, second in combinations(output_paths, 2):
        if _is_same_file(output_paths[first], output_paths[second]):
            raise InputError(
                f"--{first} and --{second} both name {output_paths[first]}. Change one."
            )


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def write_output(kind: str, path: Path, fit: Fit, table: pd.DataFrame) -> None:
    if kind == "save":
        fit.save(path)
    elif kind == "report":
        fit.report(path)
    elif kind == "plot":
        write_atomically(path, render_figure(fit.plot().figure, _PLOT_DPI, path.suffix[1:].lower()))
    else:
        write_atomically(path, _format_rows_csv(fit, table))


def _format_rows_csv(fit: Fit, table: pd.DataFrame) -> bytes:
    """Format the input and per-row results as CSV, with a UTF-8 byte-order mark for Excel."""
    probability = fit.outlier_probability
    is_dropped = probability.isna().to_numpy()
    is_flagged = (probability > OUTLIER_THRESHOLD).astype("boolean").mask(is_dropped)
    results = [fit.fitted, fit.residuals, probability, is_flagged.rename("outlier")]
    labels = table.index.to_frame(index=False)
    if list(table.index.names) == [None]:
        labels.columns = ["row"]
    inputs = table.reset_index(drop=True)
    output_names = {str(name) for name in (*labels, *(column.name for column in results))}
    inputs = inputs.rename(columns=lambda name: f"{name} (input)" if name in output_names else name)
    rows = pd.concat(
        [labels, inputs, *(column.reset_index(drop=True) for column in results)], axis=1
    )
    rows = rows.apply(escape_formulas).set_axis(escape_formulas(pd.Series(rows.columns)), axis=1)
    text = rows.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    return text.encode("utf-8-sig")


def format_summary_json(fit: Fit, ci_prob: float, comparison: pd.DataFrame | None) -> str:
    """Format the summary as strict JSON, with null for non-finite numbers."""
    design, diagnostics, terms = fit.design, fit.diagnostics, list(fit.spec.coefficient_names)
    summary = fit.summary(ci_prob)
    is_flagged = fit.trace.is_flagged
    outliers = {
        "row": fit.outliers,
        "probability": fit.trace.outlier_probability[is_flagged],
        "residual": fit.residuals.to_numpy()[design.row_mask][is_flagged],
    }
    document = {
        "verdict": {"trustworthy": diagnostics.trustworthy} | asdict(diagnostics),
        "formula": design.formula,
        "likelihood": _serialize_likelihood(fit.model.likelihood),
        "rows_used": design.n,
        "rows_dropped": len(design.row_mask) - design.n,
        "seed": fit.seed,
        "ci_prob": ci_prob,
        "coefficients": summary.iloc[: len(terms)].to_dict("index"),
        "parameters": summary.iloc[len(terms) :].to_dict("index"),
        "outliers": pd.DataFrame(outliers).to_dict("records"),
        "modes": [
            {
                "weight": mode.weight,
                "coefficients": dict(zip(terms, mode.coefficients, strict=True)),
                "rejected": design.labels[mode.outlier_indices].tolist(),
            }
            for mode in fit.trace.mode_summaries
        ],
        "priors": fit.model.priors,
        "version": version("bayesrobust"),
    }
    if design.groups:
        tables = [
            fit.group_effects(group.name, ci_prob).assign(factor=group.name)
            for group in design.groups
        ]
        document["group_effects"] = pd.concat(tables).reset_index().to_dict("records")
    if comparison is not None:
        by_method = comparison.groupby("method", sort=False)
        document["comparison"] = {method: _serialize_method(rows) for method, rows in by_method}
    return json.dumps(_to_json_value(document), indent=2, allow_nan=False)


def _serialize_likelihood(likelihood: Likelihood) -> dict[str, Any]:
    if isinstance(likelihood, GlmLikelihood):
        family = likelihood.family
        return {"name": likelihood.name, "family": family.name, "link": family.link}
    return {"name": likelihood.name} | asdict(likelihood)


def _serialize_method(rows: pd.DataFrame) -> dict[str, Any]:
    by_term = rows.droplevel("method")[["estimate", "lower", "upper", "shift", "disagrees"]]
    shared = rows[["converged", "n_disputed", "rejected"]].iloc[0].to_dict()
    return {"coefficients": by_term.to_dict("index")} | shared


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _to_json_value(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(entry) for entry in value]
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)
