"""Selection of the groups with a nonzero coefficient, at a stated false discovery rate."""

import numpy as np
import pandas as pd
from scipy.special import stdtr

from bayesrobust.api import Fit
from bayesrobust.numerics.arrays import Array

_MIN_EXCESS_KURTOSIS = 1e-6  # avoids division by zero for draws with lighter tails than a Normal


def compute_p_values(fit: Fit) -> Array:
    """Compute each coefficient's two-sided posterior tail probability at zero.

    Under weak priors this is a p-value. The draws cannot resolve the small values that matter
    among thousands of groups, so it is at least that of ``mean / sd`` under a Student t. The
    degrees of freedom are the fewest of those that the inliers, the clusters and the draws'
    excess kurtosis, ``6 / (df - 4)``, imply.
    """
    draws = fit.draws[:, : len(fit.spec.coefficient_names)]
    means, sds = draws.mean(axis=0), draws.std(axis=0)
    excess_kurtosis = np.mean(np.square(np.square((draws - means) / sds)), axis=0) - 3
    sample_df = np.sum(1 - fit.trace.outlier_probability) - len(means)
    if fit.design.cluster is not None:
        sample_df = min(sample_df, len(np.unique(fit.design.cluster)) - 1)
    df = np.clip(4 + 6 / np.maximum(excess_kurtosis, _MIN_EXCESS_KURTOSIS), 1, max(sample_df, 1))
    opposite_fraction = np.mean(draws * np.sign(means) <= 0, axis=0)
    return np.minimum(2 * np.maximum(stdtr(df, -np.abs(means) / sds), opposite_fraction), 1)


def select_by_fdr(p_values: pd.Series, fdr: float) -> pd.DataFrame:
    """Apply the procedure of Benjamini and Hochberg (1995) to the p-values that are not NaN."""
    from scipy.stats import false_discovery_control

    q_values, is_tested = p_values.copy(), p_values.notna()
    q_values[is_tested] = false_discovery_control(p_values[is_tested].to_numpy())
    return pd.DataFrame({"p_value": p_values, "q_value": q_values, "selected": q_values <= fdr})
