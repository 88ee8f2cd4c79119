"""Imputation of censored responses for the candidate search.

Without it the search would fit only the uncensored rows, which are a truncated sample.
"""

from dataclasses import replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design
from bayesrobust.numerics.arrays import Array, create_search_rng
from bayesrobust.results.prediction import draw_replicates

_DRAW_COUNT = 40  # rejection-sampling proposals for each censored row


def impute_censored_values(posterior: Posterior, theta: Array) -> Design:
    """Replace each censoring limit by a draw beyond it from the model at ``theta``.

    A row keeps its limit as its value if none of the draws lies beyond it.
    """
    design, rng = posterior.design, create_search_rng()
    y = design.y.copy()
    censored_posterior = posterior.select_rows(np.flatnonzero(~design.is_uncensored))
    for block in censored_posterior.iter_blocks(np.tile(theta, (_DRAW_COUNT, 1))):
        rows = block.columns["position"]
        for replicate in draw_replicates(block, rng):
            is_beyond_limit = block.kind.censoring_side * (replicate - design.y[rows]) > 0
            y[rows] = np.where(is_beyond_limit, replicate, y[rows])
    return replace(design, y=y, censored=None)
