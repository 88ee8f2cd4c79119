"""Rubin's rules for posterior draws from multiply imputed tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesrobust.errors import require_probability
from bayesrobust.numerics.arrays import Array, thin_evenly


def stack_draws(draws: Sequence[Array]) -> Array:
    """Stack each imputation's draws, thinned to a common count so that they weigh equally."""
    draw_count = min(map(len, draws))
    return np.stack([thin_evenly(part, draw_count) for part in draws])


def apply_rubins_rules(draws: Array, index: Any, ci_prob: float) -> pd.DataFrame:
    """Tabulate sd, lower, upper and missing_information for ``draws`` of shape (m, draws, k).

    With W the mean variance within the m imputations and B the variance of their means, the total
    variance is ``T = W + (1 + 1 / m) B``. Rubin's interval is ``mean ± t sqrt(T)``, where t has
    ``(m - 1) / share**2`` degrees of freedom and ``share = 1 - W / T`` (Rubin 1987, chapter 3).

    The limits are quantiles of the mixed draws, at the probability that a mixture of m Normal
    posteriors gives to Rubin's interval. They equal Rubin's limits if the posteriors are Normal,
    and otherwise keep their skew and stay within their support.
    """
    from scipy.stats import quantile

    require_probability("ci_prob", ci_prob)
    imputation_count, means = len(draws), draws.mean(axis=1)
    within = draws.var(axis=1, ddof=1).mean(axis=0)
    between = (1 + 1 / imputation_count) * means.var(axis=0, ddof=1)
    sd = np.sqrt(within + between)
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant has no variance
        share = np.nan_to_num(between / (within + between))
        dof = (imputation_count - 1) / share**2
        half_width = special.stdtrit(dof, (1 + ci_prob) / 2) * sd
        shifts = np.concatenate([means - means.mean(axis=0), means.mean(axis=0) - means])
        tail = np.nan_to_num(special.ndtr((shifts - half_width) / np.sqrt(within)).mean(axis=0))
    mixed_draws = np.concatenate(draws)
    lower, upper = quantile(mixed_draws, np.stack([tail, 1 - tail]), method="weibull", axis=0)
    missing_information = share + (1 - share) * 2 / (dof + 3)
    return pd.DataFrame(
        {"sd": sd, "lower": lower, "upper": upper, "missing_information": missing_information},
        index,
    )
