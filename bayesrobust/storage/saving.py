"""Saving a fit as data only, and loading it without executing code from the file.

A file holds the input table, the settings, the resolved spec, the draws and the diagnostics.
Loading repeats no model selection. It verifies that user-defined functions reproduce the saved
fitted values and log densities.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust import curves
from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design, build_design
from bayesrobust.data.builder import build_curve_design_from_table
from bayesrobust.errors import InputError
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.scale import compute_robust_scale
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.results.result import Result
from bayesrobust.storage import plain_table, version_1, version_2, version_3, version_4
from bayesrobust.storage.archive import create_damaged_file_error, read_archive, write_archive
from bayesrobust.storage.codec import decode_value, encode_value

_MAX_LOG_LIKELIHOOD_SIZE = 500_000  # draws * rows (4 MB); larger fits omit log_likelihood
_CHECKED_DRAW_COUNT = 4  # draws at which the log density is saved, and verified on loading
_DENSITY_TOLERANCE = 0.01  # a smaller change in those log densities affects no result

type State = dict[str, Any]


def save_fit(result: Result, search: SearchSummary, path: str | PathLike[str]) -> None:
    """Write ``result`` and ``search`` to the netCDF file at ``path``."""
    from bayesrobust.results.inference_data import build_draws_datatree

    spec, design, trace, curve = result.spec, result.design, result.trace, result.settings.curve
    with limit_blas_threads():
        tree = build_draws_datatree(result.posterior, trace, result.theta, _MAX_LOG_LIKELIHOOD_SIZE)
        state = {
            "release": version("bayesrobust"),
            "formula": design.formula,
            "options": design.options,
            "context": sorted(design.context),
            "curve": curve
            and {
                "name": curve.name,
                "parameters": (*curve.arguments, *dict(curve.fixed)),
                "is_ready": getattr(curves, curve.name, None) is curve.function,
            },
            "notes": design.notes,
            "table": plain_table.encode_table(design.table),
            "model": encode_value((result.settings, spec, search)),
            # The draws are in the file's ArviZ group.
            "trace": encode_value(replace(trace, constrained_draws=np.empty(0))),
            "diagnostics": encode_value(result.diagnostics),
            "fitted": _compute_reference_mean(design, result.settings, trace.constrained_draws),
            "density": _compute_reference_density(result.posterior, trace.constrained_draws),
        }
    posterior = tree["posterior"].to_dataset()
    # netCDF has no type for labels that are tz-aware timestamps, intervals or of mixed types.
    for dim, labels in posterior.indexes.items():
        if labels.inferred_type not in ("integer", "floating", "string"):
            tree["posterior"] = posterior = posterior.assign_coords({dim: list(map(str, labels))})
    names = [name for parameter in spec.layout.parameters for name in parameter.variable_names]
    write_archive(Path(path), tree, names, state)


def load_fit(
    path: str | PathLike[str], context: Mapping[str, Any] | None, f: Callable[..., Any] | None
) -> tuple[Result, SearchSummary]:
    """Load a file of any released format. ``context`` and ``f`` supply the user's functions."""
    path = Path(path).expanduser()
    format_version, state, draws = read_archive(path)
    try:
        table = plain_table.decode_table(state["table"])
        if format_version == 1:
            version_1.migrate_state(state)
            table = version_1.mask_dropped_limits(table, state["options"])
        if format_version == 2:
            version_2.migrate_state(state)
        if format_version in (2, 3):
            version_3.migrate_state(state)
        if format_version <= 4:
            version_4.migrate_state(state)
        if f is None and (state["curve"] or {}).get("is_ready"):
            f = {name: getattr(curves, name) for name in curves.__all__}[state["curve"]["name"]]
        _require_functions(path, state, context, f)
        design = _rebuild_design(state, table, context)
        constrained_draws = np.concatenate(
            [np.atleast_3d(variable) for variable in draws.values()], axis=2
        )
        if format_version == 1:
            settings = version_1.read_settings(state["settings"], design, f)
        else:
            settings, spec, search = decode_value(state["model"], f)
        _verify_fitted_values(path, state, design, settings, constrained_draws)
        with limit_blas_threads():
            if format_version == 1:
                result, search = version_1.build_result(
                    state, design, settings, draws, constrained_draws
                )
            else:
                trace = replace(decode_value(state["trace"]), constrained_draws=constrained_draws)
                diagnostics = decode_value(state["diagnostics"])
                result = Result(Posterior(design, spec), settings, trace, diagnostics)
            density = _compute_reference_density(result.posterior, constrained_draws)
        if not np.allclose(density, state["density"], rtol=1e-9, atol=_DENSITY_TOLERANCE):
            raise _create_mismatch_error(path, state, "posterior density")
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise create_damaged_file_error(path, error) from error
    return result, search


def _require_functions(path: Path, state: State, context: Any, f: Any) -> None:
    """Check that the caller supplied every function that the fit used; code is never saved."""
    if (curve := state["curve"]) and f is None:
        name = curve["name"] if curve["name"].isidentifier() else "f"
        raise InputError(
            f"{path} is a fit of the curve {name}(x, {', '.join(curve['parameters'])}), and a "
            f"file holds no code. Pass that function: br.load(path, f={name})."
        )
    if not curve and f is not None:
        raise InputError(f"f is for fits of curves, and {path} is a fit of {state['formula']!r}.")
    if curve and context and not state["context"]:
        raise InputError(f"context is for formulas, and {path} is a fit of a curve. Pass only f.")
    supplied = context if isinstance(context, Mapping) else {}
    if missing := [name for name in state["context"] if name not in supplied]:
        entries = ", ".join(f"{name!r}: ..." for name in missing)
        raise InputError(
            f"The formula in {path} uses user-defined {', '.join(missing)}, and a file holds no "
            f"code. Pass the same objects: br.load(path, context={{{entries}}})."
        )


def _rebuild_design(state: State, table: pd.DataFrame, context: Mapping[str, Any] | None) -> Design:
    options = state["options"]
    # Pass only the names that the fit used, so that no other entry can shadow a transform.
    used_context = {name: (context or {})[name] for name in state["context"]}
    if state["curve"]:
        design = build_curve_design_from_table(table, **options, context=used_context)
    else:
        design = build_design(state["formula"], table, **options, context=used_context)
    return replace(design, notes=tuple(state["notes"]))


def _compute_reference_mean(design: Design, settings: Settings, constrained_draws: Array) -> Array:
    """Evaluate the mean function at the first draw, without group effects or other terms."""
    if settings.curve is None:
        return design.X @ constrained_draws[0, 0, : len(design.terms)]
    return settings.curve.evaluate_at(
        design.X.T, constrained_draws[0, 0, : len(settings.curve.names)]
    )


def _compute_reference_density(posterior: Posterior, constrained_draws: Array) -> Array:
    points = thin_evenly(constrained_draws.reshape(-1, posterior.ndim), _CHECKED_DRAW_COUNT)
    return posterior.constrained_log_density(points)


def _verify_fitted_values(
    path: Path, state: State, design: Design, settings: Settings, constrained_draws: Array
) -> None:
    try:
        fitted = _compute_reference_mean(design, settings, constrained_draws)
        is_equal = np.allclose(
            fitted, state["fitted"], rtol=1e-12, atol=1e-8 * compute_robust_scale(design.y)
        )
    except IndexError, TypeError, ValueError:  # a different f may have any signature or shape
        is_equal = False
    if not is_equal:
        raise _create_mismatch_error(path, state, "fitted values")


def _create_mismatch_error(path: Path, state: State, quantity: str) -> InputError:
    causes = []
    if state["curve"]:
        causes.append("f is the function that was fitted")
    if state["context"]:
        causes.append(f"context holds the same {', '.join(state['context'])} as in the fit")
    causes.append("any user-defined likelihood, family or term is unchanged")
    return InputError(
        f"The model in {path} does not reproduce its saved {quantity}. Check that "
        f"{', and that '.join(causes)}. arviz.from_netcdf reads the draws in any case."
    )
