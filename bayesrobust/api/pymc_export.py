"""The PyMC model that reproduces a fit's summary. Importing this module imports PyMC."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from bayesrobust.backends.posterior import Posterior
from bayesrobust.backends.pymc_model import build_constrained_model
from bayesrobust.backends.pymc_names import list_noise_names
from bayesrobust.data import Design
from bayesrobust.errors import InputError, warn_not_converged
from bayesrobust.estimand.reporting import sample_trace
from bayesrobust.inference.mode_partition import MIN_LISTED_WEIGHT, label_connected_modes
from bayesrobust.inference.modes import find_modes
from bayesrobust.inference.proposal import find_nearest_mode
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.reporting_map import ReportingMap, add_reported_variables

# Draws per chain: cells / parameters, within these limits. They set the map's Monte Carlo error.
_CHAIN_CELLS, _MIN_DRAWS, _MAX_DRAWS = 40_000, 1000, 4000
_SEED = 0  # fixed, so that a model always gives the same PyMC model


def build_reported_model(posterior: Posterior, starts: Array, new: Any) -> pm.Model:
    """Build the model of `Model.to_pymc`. ``starts`` are the starting points of the mode search."""
    new_design = None if new is None else _encode_new_rows(posterior, new)
    with limit_blas_threads():
        maps = _fit_reporting_maps(posterior, starts)
    noise_names = list(maps[0].reported) if maps else []
    model, values = build_constrained_model(
        posterior.design, posterior.spec, noise_names, new_design
    )
    if noise_names:
        with model:
            add_reported_variables(posterior.layout, maps, values)
    return model


def _encode_new_rows(posterior: Posterior, new: Any) -> Design:
    """Encode ``new`` with the input checks and the default ``yerr`` of predictions."""
    predictor = Predictor(posterior, new, _SEED, "inlier")
    if any((group.codes < 0).any() for group in predictor.design.groups):
        raise InputError(
            "new has a level of a grouping factor that was not fitted, and the PyMC model has no "
            "variable for its effect. Use fit.predict_draws for unseen levels."
        )
    return replace(predictor.design, yerr=predictor.columns.get("error"))


def _fit_reporting_maps(posterior: Posterior, starts: Array) -> list[ReportingMap]:
    """Fit a map to each region that NUTS cannot leave, and warn if there are several."""
    spec, layout, modes = posterior.spec, posterior.layout, find_modes(posterior, starts)
    mode_labels = label_connected_modes(posterior, modes)
    if not (spec.is_calibrated or spec.probability_cap or mode_labels.any()):
        return []
    draw_count = min(max(_CHAIN_CELLS // layout.size, _MIN_DRAWS), _MAX_DRAWS)
    trace = sample_trace(posterior, modes, draws=draw_count, seed=_SEED)
    if not trace.has_converged:
        warn_not_converged(
            "Sampling did not converge, so the PyMC model may not match the summary."
        )
    reported = trace.constrained_draws.reshape(-1, layout.size)
    noise = layout.substitute_values(reported, trace.noise_model_draws)
    labels = mode_labels[find_nearest_mode(modes, layout.to_theta(noise))]
    weights = np.bincount(labels) / len(labels)
    regions = np.flatnonzero(weights >= MIN_LISTED_WEIGHT)
    if len(regions) > 1:
        warn_not_converged(
            f"The posterior has {len(regions)} separate modes, with weights "
            f"{', '.join(f'{weight:.2f}' for weight in weights[regions])}. A chain of pm.sample "
            "stays in one of them, whatever its R-hat, so it will not reproduce the summary. "
            'Model.sample("pymc") runs NUTS in each mode and weights them.'
        )
    names = list_noise_names(spec, trace.noise_model_draws)
    maps = []
    for region in regions:
        noise_values, values = (layout.split_values(x[labels == region]) for x in (noise, reported))
        reported_values = {name: values[name] for name in names}
        maps.append(ReportingMap.from_draws(spec.mean.coefficients, noise_values, reported_values))
    return maps
