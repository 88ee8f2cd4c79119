"""Cross-validation of the rows that may be outliers, by repeating the search without them.

The search fits the outlier densities to these rows. Reweighting or refitting within the resulting
model would therefore score each row with a density that has seen its response.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design
from bayesrobust.errors import InputError
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.samplers.dispatch import sample_posterior
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.progress import Progress
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.result import Result
from bayesrobust.results.screening import score_new_rows
from bayesrobust.results.simulation import RandomStream

# A row with less of its density from the outlier components hardly affects their fit.
_MIN_RESPONSIBILITY = 0.1
_RESPONSIBILITY_DRAW_COUNT = 200

type Resolver = Callable[[Design], tuple[Posterior, Sequence[Mode]]]


def find_possible_outliers(fit: Result) -> Array:
    """Return the indices of the rows that shaped the outlier densities, most probable first."""
    if not fit.spec.contamination:
        return np.empty(0, int)
    theta = thin_evenly(fit.theta, _RESPONSIBILITY_DRAW_COUNT)
    responsibility = _remove_cap(fit.posterior).compute_outlier_probability(theta)
    order = np.argsort(-responsibility, kind="stable")
    return order[responsibility[order] > _MIN_RESPONSIBILITY]


def score_fold(fit: Result, resolve: Resolver, fold: Array, outlier_count: int) -> Array:
    """Compute the log predictive density of the rows ``fold``, from a fit to the other rows.

    They are NaN if that fit fails. ``outlier_count`` is the number of rows in all folds.
    """
    design, rng = fit.design, RandomStream.FOLD_REFIT.create_rng(fit.seed, fold[0])
    try:
        posterior, modes = resolve(design.select_rows(np.delete(np.arange(design.n), fold)))
    except InputError:
        return np.full(len(fold), np.nan)
    run = sample_posterior(posterior, modes, rng, Progress(False))
    if not run.has_converged:
        return np.full(len(fold), np.nan)
    held_out = design.table[design.row_mask].iloc[fold]
    predictor = Predictor(_remove_cap(posterior), held_out, fit.seed, "any")
    draws = run.constrained_draws.reshape(-1, posterior.ndim)
    probability, log_density = score_new_rows(predictor, draws, posterior.n)
    # Restore the weight of the outlier components that the fold's other rows would have given.
    # Those in a cluster give none, so the ratio is at most the observed fall in outlier_share.
    weight_ratio = np.clip(
        _compute_mean_share(fit.posterior, fit.noise_draws) / _compute_mean_share(posterior, draws),
        1,
        outlier_count / (outlier_count - len(fold) + 1),
    )
    return log_density + np.log1p(probability * (weight_ratio - 1))


def _compute_mean_share(posterior: Posterior, draws: Array) -> float:
    """Compute the posterior mean of ``outlier_share``, or return 1 if the model has none."""
    return float(np.mean(posterior.layout.split_values(draws).get("outlier_share", 1.0)))


def _remove_cap(posterior: Posterior) -> Posterior:
    return posterior.with_spec(replace(posterior.spec, probability_cap=None))
