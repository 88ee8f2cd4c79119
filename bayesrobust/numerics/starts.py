"""High-breakdown starting fits, for the search for modes and for the classical estimators."""

import numpy as np

from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.irls import compute_wls_step, run_irls
from bayesrobust.numerics.robust_distances import RobustDistances
from bayesrobust.numerics.scale import MAD_TO_SD, median

# The search sample has about max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * p) rows. A table of up to
# _FULL_TABLE_RATIO times that size is used whole.
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN, _FULL_TABLE_RATIO = 800, 25, 1.25
# A row's inclusion probability is at least this multiple of its leverage, scaled down so that such
# rows make up at most this fraction of the sample size.
_LEVERAGE_SAMPLING_FACTOR, _MAX_LEVERAGE_SAMPLE_FRACTION = 8, 0.25
_MAX_TRIMMED_CLUSTERS, _MAX_TRIMMED_TAILS = 3, 4  # each gives one subset
# A tail's length is (q97 - q50) / (q50 - q10), and its subset keeps the rows up to q70.
_TAIL_QUANTILES = np.array([0.1, 0.5, 0.7, 0.97])
_EXCLUDED_ROW_WEIGHT = 1e-7  # the weight of a row outside the subset
_MAX_LAD_LEVERAGE = 1e3  # rows of higher leverage are downweighted in proportion
_LAD_TOLERANCE, _LAD_MAX_ITERATIONS = 0.05, 8
# With fewer rows per column, elemental subsets are drawn without replacement.
_REPLACEMENT_ROWS_PER_COLUMN = 20
_PILOT_ROWS = 3000  # the size of the subsample of `select_pilot_rows`


def select_search_rows(Q: Array, rng: np.random.Generator) -> Array:
    """Select the rows to search on: all of a small table, or a sample that keeps rare levels."""
    n, p = Q.shape
    sample_size = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * p)
    if n <= _FULL_TABLE_RATIO * sample_size:
        return np.arange(n)
    # Rows are drawn in proportion to their leverage only where it is far above the mean.
    leverage = np.vecdot(Q, Q) / n
    leverage_probability = np.minimum(_LEVERAGE_SAMPLING_FACTOR * leverage, 1.0)
    leverage_probability *= min(
        1.0, _MAX_LEVERAGE_SAMPLE_FRACTION * sample_size / (leverage_probability.sum() + 1e-300)
    )
    return np.flatnonzero(rng.random(n) < np.maximum(sample_size / n, leverage_probability))


def select_pilot_rows(row_count: int) -> Array | None:
    """Mark an even subsample of a large table; return None if it would not be much smaller."""
    if row_count <= 2 * _PILOT_ROWS:
        return None
    is_selected = np.zeros(row_count, dtype=bool)
    is_selected[thin_evenly(np.arange(row_count), _PILOT_ROWS)] = True
    return is_selected


def build_trimmed_subsets(predictors: Array, distances: RobustDistances, rows: Array) -> Array:
    """Build masks over ``rows``: all rows, the bulk, and all but each cluster or long tail.

    These starts still work with many columns, where no random subset is free of outliers.
    """
    masks = [np.ones(len(rows), dtype=bool), distances.is_bulk[rows]]
    clusters = sorted(distances.clusters, key=len, reverse=True)[:_MAX_TRIMMED_CLUSTERS]
    masks += [~np.isin(rows, cluster) for cluster in clusters]
    if predictors.shape[1]:
        tails = np.vstack([predictors[rows].T, -predictors[rows].T])
        ordered = np.sort(tails, axis=1)
        low, middle, cutoff, high = ordered[:, (_TAIL_QUANTILES * len(rows)).astype(int)].T
        tail_lengths = (high - middle) / (middle - low + 1e-9 * (high - low) + 1e-300)
        longest = np.argsort(-tail_lengths, kind="stable")[:_MAX_TRIMMED_TAILS]
        masks += list(tails[longest] <= cutoff[longest, None])
    return np.array(list({mask.tobytes(): mask for mask in masks}.values()))


def fit_lad_subsets(Q: Array, y: Array, masks: Array, scale_floor: float) -> Array:
    """Fit approximate least absolute deviations (LAD) to each subset of rows in ``masks``.

    Excluded rows keep a tiny weight, which determines the coefficients that only they inform.
    """
    row_weights = np.where(masks, 1.0, _EXCLUDED_ROW_WEIGHT) / np.maximum(
        np.vecdot(Q, Q) / (_MAX_LAD_LEVERAGE * len(Q)), 1.0
    )

    def compute_weights(residuals: Array) -> tuple[Array, Array]:
        abs_residuals = np.abs(residuals)
        scale = np.maximum(MAD_TO_SD * median(abs_residuals), scale_floor)
        return row_weights / np.maximum(abs_residuals / scale[:, None], 0.5), scale

    start = np.zeros((len(masks), Q.shape[1]))
    return run_irls(
        Q, y, start, compute_weights, tol=_LAD_TOLERANCE, max_iter=_LAD_MAX_ITERATIONS
    ).coefficients


def fit_elemental_subsets(
    Q: Array, y: Array, base_coefficients: Array, subset_count: int, rng: np.random.Generator
) -> Array:
    """Fit exactly through each of ``subset_count`` random sets of p rows.

    Directions that a set leaves undetermined, such as a rare level, keep ``base_coefficients``.
    """
    n, p = Q.shape
    if n < _REPLACEMENT_ROWS_PER_COLUMN * p:
        subsets = np.argsort(rng.random((subset_count, n)), axis=1)[:, :p]
    else:
        subsets = rng.integers(n, size=(subset_count, p))
    block = Q[subsets]
    gram = block @ block.mT
    diagonal = np.einsum("fjj->fj", gram)
    diagonal += 1e-11 * diagonal + 1e-300
    multipliers = np.linalg.solve(gram, (y - Q @ base_coefficients)[subsets][..., None])
    return base_coefficients + (block.mT @ multipliers)[..., 0]


def run_concentration_step(Q: Array, y: Array, fits: Array, coverage: int) -> Array:
    """Refit each fit to its ``coverage`` nearest rows (Rousseeuw and Van Driessen's C-step)."""
    residuals = y - fits @ Q.T
    abs_residuals = np.abs(residuals)
    is_covered = abs_residuals <= np.sort(abs_residuals, axis=1)[:, coverage - 1, None]
    return fits + compute_wls_step(Q, residuals, is_covered.astype(float))
