"""Initial robust fits, by EM for a Normal-uniform mixture from many starts.

They scale the priors and start the search for modes. The fits are deterministic, and equivariant
under changes of units and linear transformations of the response.
"""

import numpy as np

from bayesrobust.model.initial_fit import compute_inlier_pseudocount
from bayesrobust.numerics.arrays import Array, create_search_rng, select_distinct
from bayesrobust.numerics.irls import run_irls
from bayesrobust.numerics.mixture_em import NormalUniformEm
from bayesrobust.numerics.robust_distances import RobustDistances
from bayesrobust.numerics.scale import MAD_TO_SD
from bayesrobust.numerics.starts import (
    build_trimmed_subsets,
    fit_elemental_subsets,
    fit_lad_subsets,
    run_concentration_step,
    select_search_rows,
)

_STAGES = ((4, 6), (12, 3))  # EM iterations, and fits retained per row subset
_FULL_DATA_ITERATIONS = 2  # on all rows, if the stages used a sample
_MIN_BULK_DOF = 3  # residual degrees of freedom needed to fit the low-leverage rows alone
_SCORE_MARGIN, _SCORE_MARGIN_PER_ROW = 15.0, 0.02  # log units behind the best, to drop a fit
_DUPLICATE_LOG_SCALE_RATIO = 0.3  # fits whose log scales differ by more are distinct

# Starts.
_MAJORITY_COVERAGE, _MINORITY_COVERAGE = 0.5, 0.25  # assumed inlier fractions
_MAX_ELEMENTAL_COLUMNS = 15  # with more, a random subset is almost never free of outliers
# The subset count gives this many outlier-free subsets at this inlier fraction, within bounds.
_EXPECTED_CLEAN_SUBSETS, _ELEMENTAL_INLIER_FRACTION = 12, 0.4
_MIN_ELEMENTAL_SUBSETS, _MAX_ELEMENTAL_SUBSETS = 40, 400
_ELEMENTAL_RANKING_ROWS = 250  # approximate number of rows on which elemental fits are ranked
_ELEMENTAL_STARTS = 4  # best elemental fits used for each coverage

# The uniform component spans these outer residual quantiles, clipped to fences about the quartiles.
_RANGE_QUANTILES = np.array([0.03, 0.25, 0.75, 0.97])
_FENCE_IQRS = 5
_RANGE_INFLATION = 1.1
_MIN_WIDTH_RATIO = 10.0  # of its width to the inliers' scale

# EM.
_INITIAL_INLIER_Z = 2.5  # rows within this many sds give the starting inlier fraction
_MIN_INITIAL_FRACTION, _MAX_INITIAL_FRACTION = 0.2, 0.95
_MIN_WEIGHT = 1e-7  # lets rejected rows determine a coefficient that only they inform
_EM_TOLERANCE = 0.01
_PSEUDOCOUNT_OFFSET = 3  # subtracted from the inlier pseudocount in a fit's score


def run_multistart(
    Q: Array,
    y: Array,
    predictors: Array,
    distances: RobustDistances,
    is_measured: Array,
    scale_floor: float,
) -> list[tuple[Array, float]]:
    """Find distinct (coordinates, scale) fits. The first is the best on the low-leverage rows."""
    rng = create_search_rng()
    rows = select_search_rows(Q, rng)
    is_bulk = distances.is_bulk & is_measured
    if is_bulk.sum() < Q.shape[1] + _MIN_BULK_DOF:
        is_bulk = is_measured
    trimmed_masks = build_trimmed_subsets(predictors, distances, rows) & is_measured[rows]
    search = _MultistartSearch(Q[rows], y[rows], trimmed_masks, scale_floor)

    # Fits compete only with fits to the same subset: the low-leverage rows, or all measured rows.
    subsets = [is_bulk] if np.array_equal(is_bulk, is_measured) else [is_bulk, is_measured]
    starts = [search.build_starts(subset[rows], rng) for subset in subsets]
    subset_ids = np.repeat(np.arange(len(subsets)), [len(scales) for _, scales in starts])
    sample_masks = np.array([subset[rows] for subset in subsets])
    fits, scales = (np.concatenate(part) for part in zip(*starts, strict=True))
    for iterations, max_count in _STAGES:
        fits, scales, scores = search.run_em(fits, scales, sample_masks[subset_ids], iterations)
        selected = _select_best_fits(fits, scales, scores, subset_ids, max_count, len(rows))
        fits, scales, subset_ids = fits[selected], scales[selected], subset_ids[selected]

    # Remove duplicates across the subsets, preserving the order.
    selected = _select_best_fits(
        fits, scales, -np.arange(len(fits)), np.zeros_like(subset_ids), len(fits), len(rows)
    )
    fits, scales = fits[selected], scales[selected]
    if len(rows) < len(y):
        search.Q, search.y = Q, y
        row_masks = np.array(subsets)[subset_ids[selected]]
        fits, scales, _ = search.run_em(fits, scales, row_masks, _FULL_DATA_ITERATIONS)
    return list(zip(fits, scales.tolist(), strict=True))


class _MultistartSearch:
    """The data, L1 fits to the trimmed subsets, and the range of the uniform outlier component."""

    def __init__(self, Q: Array, y: Array, trimmed_masks: Array, scale_floor: float) -> None:
        self.Q, self.y, self.scale_floor = Q, y, scale_floor
        self.lad_fits = fit_lad_subsets(Q, y, trimmed_masks, scale_floor)
        sorted_residuals = np.sort(y - Q @ self.lad_fits[0])
        low, q1, q3, high = sorted_residuals[(_RANGE_QUANTILES * len(y)).astype(int)]
        fence = _FENCE_IQRS * (q3 - q1)
        low, high = max(low, q1 - fence), min(high, q3 + fence)
        self.outlier_width = max(_RANGE_INFLATION * (high - low), scale_floor)
        self.outlier_centre = (high + low) / 2

    def build_starts(self, mask: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Build starting coordinates and scales, for a majority and for a minority of inliers."""
        Q, y = self.Q[mask], self.y[mask]
        n, p = Q.shape
        if n <= p + 1:
            return self.lad_fits[:1], np.array([self.outlier_width])
        elemental_fits = None
        if p <= _MAX_ELEMENTAL_COLUMNS:
            target_count = _EXPECTED_CLEAN_SUBSETS / _ELEMENTAL_INLIER_FRACTION**p
            count = int(np.clip(target_count, _MIN_ELEMENTAL_SUBSETS, _MAX_ELEMENTAL_SUBSETS))
            elemental_fits = fit_elemental_subsets(Q, y, self.lad_fits[0], count, rng)
            stride = max(1, n // _ELEMENTAL_RANKING_ROWS)
            abs_residuals = np.sort(np.abs(y[::stride] - elemental_fits @ Q[::stride].T), axis=1)
        fits, scales = [], []
        for fraction in (_MAJORITY_COVERAGE, _MINORITY_COVERAGE):
            coverage = min(n, p + 1 + int(fraction * (n - p)))
            starts = self.lad_fits if fraction == _MAJORITY_COVERAGE else self.lad_fits[:2]
            if elemental_fits is not None:
                quantiles = abs_residuals[:, (coverage - 1) * abs_residuals.shape[1] // n]
                best = elemental_fits[np.argsort(quantiles, kind="stable")[:_ELEMENTAL_STARTS]]
                starts = np.vstack([starts, run_concentration_step(Q, y, best, coverage)])
            fits.append(starts)
            scales.append(np.sort(np.abs(y - starts @ Q.T), axis=1)[:, coverage - 1])
        return np.vstack(fits), np.concatenate([MAD_TO_SD * scales[0], scales[1]])

    def run_em(
        self, fits: Array, scales: Array, row_masks: Array, iterations: int
    ) -> tuple[Array, Array, Array]:
        """Return the coordinates, scale and approximate log evidence of each fit on its mask."""
        p = self.Q.shape[1]
        cutoffs = _INITIAL_INLIER_Z * np.maximum(scales, self.scale_floor)
        is_inlier = np.abs(self.y - fits @ self.Q.T) < cutoffs[:, None]
        fractions = (is_inlier & row_masks).sum(axis=1) / np.maximum(row_masks.sum(axis=1), 1)
        em = NormalUniformEm(
            scales,
            np.clip(fractions, _MIN_INITIAL_FRACTION, _MAX_INITIAL_FRACTION),
            self.outlier_width,
            self.scale_floor,
            min_width_ratio=_MIN_WIDTH_RATIO,
            ddof=p,
            row_mask=row_masks,
        )
        min_weights = _MIN_WEIGHT / np.maximum(np.vecdot(self.Q, self.Q) / len(self.Q), 1.0)

        def compute_weights(residuals: Array) -> tuple[Array, Array]:
            weights, scale = em(residuals)
            l1_weights = min_weights * scale[:, None] / (np.abs(residuals) + scale[:, None])
            return weights + l1_weights, scale

        result = run_irls(
            self.Q, self.y, fits, compute_weights, tol=_EM_TOLERANCE, max_iter=iterations
        )
        inlier, uniform = em.compute_densities(result.residuals)
        # Taper the uniform density beyond its range, or it would outscore a Normal on clean data.
        half_width = 0.5 * (1 - em.inlier_fraction[:, None]) / uniform
        distance = np.minimum(np.abs(result.residuals - self.outlier_centre) / half_width, 2.0)
        outlier = uniform / (1 + np.square(np.square(np.square(distance))))
        scores = np.vecdot(np.log(inlier + outlier), row_masks) + (p + 1) * np.log(result.scale)
        pseudocount = compute_inlier_pseudocount(len(self.y), p) - _PSEUDOCOUNT_OFFSET
        scores += pseudocount * np.log(em.inlier_fraction)
        return result.coefficients, result.scale, scores


def _select_best_fits(
    fits: Array, scales: Array, scores: Array, subset_ids: Array, max_count: int, n: int
) -> list[int]:
    """Select up to ``max_count`` top fits per subset, which differ beyond their standard errors."""
    distances = np.linalg.norm(fits[:, None] - fits, axis=2) / np.minimum(scales[:, None], scales)
    is_duplicate = distances * np.sqrt(n) < 1 + 0.5 * np.sqrt(fits.shape[1])
    is_duplicate &= np.abs(np.log(scales[:, None] / scales)) < _DUPLICATE_LOG_SCALE_RATIO
    selected: list[int] = []
    for subset_id in range(subset_ids.max() + 1):
        members = np.flatnonzero(subset_ids == subset_id)
        order = members[np.argsort(-scores[members], kind="stable")]
        min_score = scores[order[:1]] - _SCORE_MARGIN - _SCORE_MARGIN_PER_ROW * n
        order = order[~(scores[order] < min_score)]
        selected += select_distinct(is_duplicate, order.tolist())[:max_count]
    return selected
