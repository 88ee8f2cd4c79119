"""Upper bounds on the outlier probabilities of censored survival times.

The broad outlier distribution gives any long censored time a fair probability, so in the mixture
every such row is partly an outlier. Weighting rows by that probability would shorten the fitted
times. A row stays an outlier only if limits as improbable are far more frequent than expected.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesrobust.backends.posterior import Posterior, RowBlock
from bayesrobust.inference.newton import Mode
from bayesrobust.model.probability_cap import ProbabilityCap
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.tails import MAX_FALSE_DISCOVERY_RATE, compute_discovery_bounds


def fit_censored_cap(
    posterior: Posterior, modes: Mapping[int, Mode], cap: ProbabilityCap | None
) -> ProbabilityCap:
    """Extend ``cap`` to the censored rows, at each candidate's entry of ``modes``."""
    rows = np.flatnonzero(~posterior.design.is_uncensored)
    if cap is None:
        count = posterior.spec.candidate_count
        by_row, by_residual = np.ones((count, posterior.n)), np.ones((count, 1))
        cap = ProbabilityCap(np.empty((0, 2)), (-np.inf, np.inf), by_row, np.zeros(1), by_residual)
    by_row = cap.row_bounds.copy()
    for k, mode in modes.items():
        (tails,) = posterior.evaluate_rows(mode.theta[None], rows, _compute_inlier_tail)
        order = np.argsort(tails)
        expected_counts = posterior.n * tails[order]
        by_row[k, rows[order]] = compute_discovery_bounds(expected_counts, MAX_FALSE_DISCOVERY_RATE)
    return replace(cap, row_bounds=by_row)


def _compute_inlier_tail(block: RowBlock) -> Array:
    limits, eta = block.columns["observed"], block.columns["baseline"] + block.moments.mean
    family = block.components[0].family
    return family.compute_tail_probability(limits, eta, np.ones(1), block.kind.censoring_side)
