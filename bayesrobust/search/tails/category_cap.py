"""Upper bounds on the outlier probabilities of an ordinal response.

A few random ratings look much like a weaker effect, so the mixture alone would steepen the fit to
clean data. A row stays an outlier only if ratings as improbable are far more frequent than the
plain fit to the other rows predicts.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from bayesrobust.backends.posterior import Posterior, RowBlock
from bayesrobust.inference.modes import find_modes
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.trace import OUTLIER_THRESHOLD
from bayesrobust.model.plain_spec import build_plain_spec
from bayesrobust.model.probability_cap import ProbabilityCap
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.numerics.tails import MAX_FALSE_DISCOVERY_RATE, compute_discovery_bounds

_MAX_REFITS = 5
_PREDICTIVE_DRAW_COUNT = 40  # draws of the Laplace approximation that probabilities average over
_KNOTS = np.linspace(-8, 8, 161)  # quantile residuals at which new rows' bounds are stored


def fit_category_cap(posterior: Posterior, modes: Mapping[int, Mode]) -> ProbabilityCap:
    """Fit the bounds at each candidate's entry of ``modes``."""
    count = posterior.spec.candidate_count
    by_row, by_residual = np.ones((count, posterior.n)), np.ones((count, len(_KNOTS)))
    for k, mode in modes.items():
        theta = mode.theta[None]
        by_row[k] = _fit_bounds(posterior, theta)
        z = posterior.evaluate_all_rows(theta, RowBlock.standardize_residuals)[0]
        order = np.argsort(z)
        by_residual[k] = np.interp(_KNOTS, z[order], by_row[k, order], left=1.0, right=1.0)
    return ProbabilityCap(np.empty((0, 2)), (-np.inf, np.inf), by_row, _KNOTS, by_residual)


def _fit_bounds(posterior: Posterior, theta: Array) -> Array:
    """Alternate between the plain fit to the inliers and the bounds, from the mode ``theta``."""
    plain = Posterior(posterior.design, build_plain_spec(posterior.spec, is_censored=False))
    values = posterior.layout.split_values(posterior.layout.to_constrained(theta)[0])
    start = plain.layout.compute_start_point(values)
    is_flagged = posterior.compute_outlier_probability(theta) > OUTLIER_THRESHOLD
    for _ in range(_MAX_REFITS):
        mode = find_modes(plain.with_weights(1.0 * ~is_flagged), start[None])[0]
        bounds, start = _compute_bounds(plain, mode), mode.theta
        if not (is_restored := is_flagged & (bounds < OUTLIER_THRESHOLD)).any():
            break
        is_flagged &= ~is_restored
    return bounds


def _compute_bounds(plain: Posterior, mode: Mode) -> Array:
    """Bound each row by the expected number of ratings with no greater tail probability."""
    noise = create_search_rng().standard_normal((_PREDICTIVE_DRAW_COUNT // 2, plain.ndim))
    theta = mode.theta + mode.metric.unwhiten(np.vstack([noise, -noise]))
    scores, codes = np.unique(plain.design.y, return_inverse=True)
    probabilities = np.array(
        [
            plain.evaluate_all_rows(theta, partial(_compute_probability, score)).mean(axis=0)
            for score in scores
        ]
    )
    tails = np.minimum(probabilities.cumsum(axis=0), probabilities[::-1].cumsum(axis=0)[::-1])
    observed_tails, cell_order = tails[codes, np.arange(plain.n)], np.argsort(tails, axis=None)
    row_order = np.argsort(observed_tails)
    cell_counts = tails.ravel()[cell_order].searchsorted(observed_tails[row_order], "right")
    expected_counts = probabilities.ravel()[cell_order].cumsum()[cell_counts - 1]
    return compute_discovery_bounds(expected_counts, MAX_FALSE_DISCOVERY_RATE)[
        np.argsort(row_order)
    ]


def _compute_probability(score: float, block: RowBlock) -> Array:
    eta = block.columns["baseline"] + block.moments.mean
    return block.components[0].family.density(np.full(1, score), eta, np.ones(1))
