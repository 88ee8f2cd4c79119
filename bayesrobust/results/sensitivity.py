"""Prior sensitivity by power-scaling (Kallioinen, Paananen, Bürkner and Vehtari 2024)."""

import numpy as np
import pandas as pd

from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.threads import limit_blas_threads
from bayesrobust.results.result import Result

_SENSITIVITY_THRESHOLD = 0.05  # above it, priors_matter is True
_POWER = 1.01  # close enough to 1 that the importance weights need no smoothing


def compute_prior_sensitivity(fit: Result) -> pd.DataFrame:
    """Build the table of `Fit.prior_sensitivity`."""
    layout = fit.spec.layout
    with limit_blas_threads():
        values, _ = layout.constrain(layout.to_theta(fit.draws))
        named_log_priors = {
            k: v for p in layout.parameters for k, v in p.compute_named_log_priors(values).items()
        }
        names = list(named_log_priors)
        log_priors = np.array([v - v.mean() for v in named_log_priors.values()])
        total = log_priors.sum(axis=0)

        draws = np.hstack([values[p.name] for p in layout.parameters if p.is_listed]).T
        draws = draws - draws.mean(axis=1, keepdims=True)
        draws /= np.maximum(draws.std(axis=1, keepdims=True), 1e-300)
        # Derivatives of the mean and the sd, in posterior sds, with respect to the log power.
        mean_derivatives = draws @ log_priors.T / len(total)
        sd_derivatives = np.square(draws) @ log_priors.T / (2 * len(total))

    order = draws.argsort(axis=1)
    gaps = np.diff(np.take_along_axis(draws, order, axis=1))
    distances = [
        _compute_cjs_distance(gaps, total[order] * (power - 1)) for power in (1 / _POWER, _POWER)
    ]
    sensitivity = np.mean(distances, axis=0) / np.log2(_POWER)
    is_sensitive = sensitivity > _SENSITIVITY_THRESHOLD
    main_priors = np.array(names)[np.hypot(mean_derivatives, sd_derivatives).argmax(axis=1)]
    columns = {
        "sensitivity": sensitivity,
        "shift": np.log(2) * mean_derivatives.sum(axis=1),
        "priors_matter": is_sensitive,
        "main_prior": np.where(is_sensitive, main_priors, ""),
    }
    return pd.DataFrame(columns, fit.summary().index)


def _compute_cjs_distance(gaps: Array, log_weights: Array) -> Array:
    """Compute the cumulative Jensen-Shannon distance between unweighted and weighted draws.

    ``gaps`` holds the differences of each parameter's sorted draws, and ``log_weights`` is in the
    same order.
    """
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    weighted = weights.cumsum(axis=1)[:, :-1] / weights.sum(axis=1, keepdims=True)
    unweighted = np.arange(1, weights.shape[1]) / weights.shape[1]
    squared_distances = []
    for p, q in ((unweighted, weighted), (1 - unweighted, 1 - weighted)):  # from each tail in turn
        mixture = (p + q) / 2
        divergence = p * np.log2(p / mixture) + q * np.log2(q / mixture)
        squared_distances.append(np.vecdot(gaps, divergence) / (np.vecdot(gaps, p + q) + 1e-300))
    return np.sqrt(np.max(squared_distances, axis=0).clip(0))
