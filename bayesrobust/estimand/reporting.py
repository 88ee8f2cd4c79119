"""Sample a model, and convert each mode's draws to the reported draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.errors import require_choice, require_count, require_flag, require_memory
from bayesrobust.estimand.calibration import Calibration
from bayesrobust.estimand.curve_calibration import calibrate_curve
from bayesrobust.estimand.family_terms import calibrate_ordinal_model, calibrate_zero_formula
from bayesrobust.estimand.inlier_model import (
    MIN_INLIER_WEIGHT,
    compute_inlier_weights,
    fit_inlier_model,
)
from bayesrobust.estimand.linearization import Linearization, linearize_model
from bayesrobust.inference.mode_partition import (
    ModeDraws,
    ModeSummary,
    RunSummary,
    label_connected_modes,
    split_by_mode,
)
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.samplers.dispatch import SAMPLER_NAMES, sample_posterior
from bayesrobust.inference.samplers.draws import SamplerResult
from bayesrobust.inference.trace import OUTLIER_THRESHOLD, Trace, resolve_seed
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.progress import Progress
from bayesrobust.results.simulation import DrawBudget

_MIN_DRAWS = 10  # per chain
_LABEL_DRAW_COUNT = 100  # draws used for the covariance due to the outlier labels
_LINEARIZATION_DRAW_COUNT = 400  # draws used for median scales and level outlier probabilities
_FRACTION_BUDGET = DrawBudget(max_cells=100_000, min_draws=10)  # for the capped outlier_share
_MATERIAL_CHANGE = 0.05  # relative change in the mean response from excluding flagged rows


@dataclass(frozen=True)
class _ModeResult:
    """One mode's reported parameter values, which replace those of the noise model."""

    values: Values
    sandwich_sd_ratios: Array


def sample_trace(
    posterior: Posterior,
    modes: Sequence[Mode],
    sampler: str = "auto",
    draws: int = 1000,
    chains: int = 4,
    seed: int | None = None,
    progress: bool = False,
) -> Trace:
    """Sample the noise model and derive the reported draws. See `Model.sample` for the options."""
    require_choice("sampler", sampler, SAMPLER_NAMES)
    require_count("draws", draws, _MIN_DRAWS)
    require_count("chains", chains)
    require_flag("progress", progress)
    seed = resolve_seed(seed)
    require_memory("draws", draws * chains * posterior.ndim, "Ask for fewer draws or chains.")
    with Progress(progress) as bar:
        sample = partial(sample_posterior, rng=np.random.default_rng(seed), progress=bar)
        postprocess = partial(_postprocess_run, posterior, modes, sample)
        run = sample(
            posterior, modes, sampler=sampler, draws=draws, chains=chains, postprocess=postprocess
        )
    return Trace(
        run.constrained_draws,
        run.draws.log_density,
        run.draws.diverging,
        *run.convergence_stats,
        has_converged=run.has_converged,
        sampler=run.sampler,
        seed=seed,
        kinetic_energy=run.draws.kinetic_energy,
        **vars(run.summary),
    )


def is_total_affected(posterior: Posterior, trace: Trace) -> bool:
    """Return whether the flagged rows materially change the mean of a non-negative response.

    If so, a user who estimates a total, such as revenue, may need to include those rows.
    """
    spec, y = posterior.spec, posterior.design.y
    is_amount = spec.likelihood.is_additive or spec.likelihood.has_log_normal_tail
    if not (spec.is_calibrated and spec.likelihood.is_robust and is_amount and y.min() >= 0):
        return False
    inliers = y[~trace.is_flagged]
    return bool(len(inliers) and abs(y.mean() - inliers.mean()) > _MATERIAL_CHANGE * y.mean())


def _postprocess_run(
    posterior: Posterior,
    modes: Sequence[Mode],
    sample: Callable[..., SamplerResult],
    fast_posterior: Posterior,
    run: SamplerResult,
) -> SamplerResult:
    """Replace the noise model's draws in ``run`` with the reported draws, and add a summary.

    ``fast_posterior`` may be in single precision, so finite differences use ``posterior``.
    """
    spec, layout = posterior.spec, posterior.layout
    noise_draws, theta = (
        a.reshape(-1, layout.size) for a in (run.constrained_draws, run.draws.theta)
    )
    partitions = split_by_mode(fast_posterior, modes, theta)
    if spec.needs_inlier_model:
        results = [
            _sample_inlier_model(posterior, run, partition, sample) for partition in partitions
        ]
    else:
        results = [_calibrate_mode(posterior, noise_draws, partition) for partition in partitions]
    replacements = {
        name: layout.split_values(noise_draws)[name].copy() for name in results[0].values
    }
    for partition, result in zip(partitions, results, strict=True):
        for name, value in result.values.items():
            replacements[name][partition.draw_indices] = value
    if spec.probability_cap is not None:
        outlier_share = layout.split_values(noise_draws)["outlier_share"]
        capped_fraction = _compute_capped_fraction(fast_posterior, theta)
        replacements["outlier_share"] = outlier_share * capped_fraction
    reported = layout.substitute_values(noise_draws, replacements)

    weights = [len(partition.draw_indices) / len(theta) for partition in partitions]
    labels = label_connected_modes(posterior, [partition.mode for partition in partitions])
    mode_summaries = [
        ModeSummary(
            weight,
            layout.split_values(reported)["beta"][partition.draw_indices].mean(axis=0),
            np.flatnonzero(partition.outlier_probability > OUTLIER_THRESHOLD),
            is_separate=bool(label),
        )
        for weight, partition, label in zip(weights, partitions, labels, strict=True)
    ]
    summary = RunSummary(
        np.dot(weights, [partition.outlier_probability for partition in partitions]).clip(0, 1),
        mode_summaries,
        {name: layout.split_values(noise_draws)[name].copy() for name in replacements},
        results[0].sandwich_sd_ratios,
    )
    return run.with_summary(reported, summary)


def _compute_capped_fraction(posterior: Posterior, theta: Array) -> float:
    """Compute the expected outlier count with the probability cap, relative to that without it."""
    theta = _FRACTION_BUDGET.thin_draws(theta, posterior.n)
    uncapped = posterior.with_spec(replace(posterior.spec, probability_cap=None))
    counts = [model.compute_outlier_probability(theta).sum() + 1 for model in (posterior, uncapped)]
    return float(counts[0] / counts[1])


def _choose_linearization_point(posterior: Posterior, mode: Mode, draws: Array) -> Array:
    """Return the constrained mode, with each scale parameter at its median over ``draws``.

    The mode of a scale parameter does not account for the degrees of freedom.
    """
    layout, values = posterior.layout, posterior.layout.split_values(draws)
    medians = {
        parameter.name: np.median(values[parameter.name], axis=0, keepdims=True)
        for parameter in layout.parameters
        if parameter.stage < 0
    }
    return layout.substitute_values(layout.to_constrained(mode.theta[None]), medians)[0]


def _calibrate_mode(posterior: Posterior, all_draws: Array, partition: ModeDraws) -> _ModeResult:
    """Calibrate one mode's draws, for a noise model that needs no separate inlier model."""
    spec, weights = posterior.spec, np.ones(posterior.n)
    if not spec.is_calibrated and (
        posterior.design.has_random_effects or not spec.likelihood.is_additive
    ):
        return _ModeResult({}, np.empty(0))
    if spec.likelihood.has_outlier_component:
        weights = compute_inlier_weights(partition.outlier_probability)
    values = posterior.layout.split_values(all_draws)
    values = {
        p.name: values[p.name][partition.draw_indices]
        for p in spec.primary_parameters
        if not p.is_per_level
    }
    draws = all_draws[thin_evenly(partition.draw_indices, _LINEARIZATION_DRAW_COUNT)]
    with np.errstate(all="ignore"):
        model = linearize_model(
            posterior, _choose_linearization_point(posterior, partition.mode, draws), weights, draws
        )
        zero_values = calibrate_zero_formula(posterior, draws, values, weights)
        result = _calibrate_coefficients(posterior, model, values, None)
    return replace(result, values=result.values | zero_values)


def _calibrate_coefficients(
    posterior: Posterior, model: Linearization, values: Values, label_covariance: Array | None
) -> _ModeResult:
    if posterior.design.is_ordinal:
        calibrated = calibrate_ordinal_model(posterior, model, values, label_covariance)
        return _ModeResult(calibrated, np.empty(0))
    beta, mean = values["beta"], posterior.spec.mean
    calibration = Calibration.from_linearization(
        posterior, mean.coefficients, model, beta, label_covariance
    )
    if not posterior.spec.is_calibrated:
        return _ModeResult({}, calibration.sd_ratios)
    if mean.is_linear:
        return _ModeResult({"beta": calibration.map_draws(mean.coefficients, beta)}, np.empty(0))
    mapped, strength = calibrate_curve(posterior, calibration, beta, model)
    applied_ratios = 1 + strength * (calibration.sd_ratios - 1)
    return _ModeResult({"beta": mapped}, calibration.sd_ratios / applied_ratios)


def _sample_inlier_model(
    noise_model: Posterior,
    noise_run: SamplerResult,
    partition: ModeDraws,
    sample: Callable[..., SamplerResult],
) -> _ModeResult:
    """Sample the plain model on one mode's inliers, and calibrate it."""
    weights = compute_inlier_weights(partition.outlier_probability)
    chain_count, draw_count, _ = noise_run.constrained_draws.shape
    indices = np.unravel_index(
        thin_evenly(partition.draw_indices, _LABEL_DRAW_COUNT), (chain_count, draw_count)
    )
    with np.errstate(all="ignore"):
        start = _choose_linearization_point(
            noise_model, partition.mode, noise_run.constrained_draws[indices]
        )
        posterior, modes = fit_inlier_model(noise_model, start, weights)

    def calibrate_run(_: Posterior, run: SamplerResult) -> SamplerResult:
        draws = run.constrained_draws.reshape(-1, posterior.ndim)
        with np.errstate(all="ignore"):
            model = linearize_model(
                posterior, _choose_linearization_point(posterior, modes[0], draws), weights, draws
            )
            label_covariance = _compute_label_covariance(
                noise_model, noise_run.draws.theta[indices], model, weights
            )
            values = posterior.layout.split_values(draws)
            result = _calibrate_coefficients(posterior, model, values, label_covariance)
            calibrated = result.values | calibrate_zero_formula(posterior, draws, values, weights)
        summary = RunSummary(partition.outlier_probability, [], {}, result.sandwich_sd_ratios)
        return run.with_summary(posterior.layout.substitute_values(draws, calibrated), summary)

    run = sample(posterior, modes, draws=draw_count, chains=chain_count, postprocess=calibrate_run)
    assert run.summary is not None
    draws = run.constrained_draws[:, :draw_count].reshape(-1, posterior.ndim)
    values = posterior.layout.split_values(draws[partition.draw_indices])
    return _ModeResult(values, run.summary.sandwich_sd_ratios)


def _compute_label_covariance(
    noise_model: Posterior, theta: Array, model: Linearization, weights: Array
) -> Array:
    """Compute the covariance of the inliers' total score over the posterior of the outlier labels.

    By the law of total covariance, it is the sum of a within-draw and a between-draw term.
    """
    rows = np.flatnonzero(weights * (1 - weights) > MIN_INLIER_WEIGHT)
    scores = model.X[rows] * (model.residuals[rows] / np.sqrt(weights[rows]))[:, None]
    probabilities = noise_model.evaluate_rows(
        theta, rows, lambda block: block.compute_outlier_probability(noise_model.n)
    )
    totals = (probabilities - probabilities.mean(axis=0)) @ scores
    within_draws = np.mean(probabilities * (1 - probabilities), axis=0)
    return (scores.T * within_draws) @ scores + totals.T @ totals / len(theta)
