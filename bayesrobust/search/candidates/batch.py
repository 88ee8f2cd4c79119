"""Batches of candidate fits to the linearized model, and the E-step of their mixture.

A row belongs to an outlier cluster, the background outliers or the inliers. Its density is
``cluster_density + unclustered_probability * (f * background(z) + (1 - f) * inlier(z)) / scale``,
where ``z`` is its standardized residual and ``f`` is the outlier fraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from bayesrobust.model.initial_fit import OUTLIER_Z_THRESHOLD
from bayesrobust.model.noise import PiecewiseLinearDensity
from bayesrobust.model.noise.sinh_arcsinh import MAX_SKEW, SinhArcsinh
from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.scale import compute_weighted_median
from bayesrobust.search.candidates.penalties import OVERLAP_Z, compute_overlap_weight

# Knots of the free-form background density, in inlier sds from the mean.
_POSITIVE_KNOTS = 4.0 * 1.5 ** np.arange(10)
KNOTS = np.r_[-_POSITIVE_KNOTS[::-1], _POSITIVE_KNOTS]
_MAX_KNOT = float(KNOTS[-1])
_KNOT_INDICES = np.arange(len(KNOTS), dtype=float)
# Dirichlet pseudocounts of its weights: small near the mean; the last is for the Cauchy tail.
_ONE_SIDED_PSEUDOCOUNTS = np.array([0.15, 0.5, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.1])
PSEUDOCOUNTS = np.r_[_ONE_SIDED_PSEUDOCOUNTS[::-1], _ONE_SIDED_PSEUDOCOUNTS, 0.5]

# Parametric background densities: a trapezoid (row 0) and a Gaussian (row 1), with unit variance
# and a 1% Cauchy tail. Only their location and scale are fitted.
_GRID = np.arange(-8.5, 9)
_SHAPES = np.array([np.minimum(9.5 - np.abs(_GRID), 2.5), np.exp(-0.5 * (_GRID / 2.6) ** 2)])
_SHAPES /= _SHAPES.sum(axis=1, keepdims=True)
_PARAMETRIC_KNOTS = np.arange(-9.5, 10) / np.sqrt(_SHAPES @ _GRID**2)[:, None]
_PARAMETRIC_WEIGHTS = np.column_stack([0.99 * _SHAPES, [0.01, 0.01]])
_SHAPE_THRESHOLD = 0.825  # between the two shapes' mean absolute deviations, in sds
_MAX_CENTRE_OFFSET = 0.25  # of a density that is not separated, relative to the outliers' RMS z

_INITIAL_TAIL_PROBIT, _NORMAL_TAIL_PROBIT = -0.8, -40.0  # for flexible and for Normal inliers
_MIN_INITIAL_FRACTION, _MAX_INITIAL_FRACTION = 0.02, 0.8  # bounds on the starting outlier fraction
_MIN_INTRINSIC_FRACTION = 0.09  # of the starting variance, when yerr is subtracted from it

_OVERLAP_PENALTY = 3.0  # log odds against a background outlier that overlaps flexible inliers
_MAX_LOG_SCALE_CHANGE = 60  # keeps the scale trend within the range of float32
_MAX_Z = 1e12  # its square is within the range of float32
_BLOCK_CELLS, _MIN_BLOCK_ROWS = 2**16, 1024  # size of an E-step block; cells are candidates * rows
_PER_ROW_FIELDS = (
    "z",
    "scale",
    "intrinsic_fraction",
    "inlier_probability",
    "background_probability",
    "log_density",
)


@dataclass(frozen=True)
class LinearizedProblem:
    """The model ``y = Q @ coordinates + noise``, on which the candidates are fitted.

    The inliers' sd is ``hypot(relative_sds * exp(Z @ trend), yerr)``. ``Z`` starts with a column of
    ones, unless there is no intrinsic scatter. ``trend_prior_scales`` are the prior scales for its
    other columns. ``is_measured`` is false for censored rows.
    """

    Q: Array
    y: Array
    Z: Array
    trend_prior_scales: Array
    is_trend_requested: bool  # by sigma=, in which case Normal inliers have the trend too
    relative_sds: Array | None
    yerr: Array | None
    is_measured: Array
    is_trusted: Array
    scale_floor: float
    inlier_pseudocount: float  # b in the Beta(1, b) prior on the outlier fraction
    flexible_log_prior: float  # log prior odds of flexible against Normal inliers

    def select_rows(self, rows: Array | slice) -> Self:
        by_row = {
            name: getattr(self, name)
            for name in ("Q", "y", "Z", "relative_sds", "yerr", "is_measured", "is_trusted")
        }
        return replace(self, **{k: v[rows] for k, v in by_row.items() if v is not None})


@dataclass
class CandidateBatch:
    """Parameters of several candidates, indexed by the first axis of every array.

    Attributes
    ----------
    coordinates, trend
        Coefficients of the mean on ``Q``, and of the log scale on ``Z``.
    shape_probits
        Probits of the inliers' skew and tail.
    outlier_fraction, knots, weights, cauchy_scale
        Mixture weight of the background outliers, and their `PiecewiseLinearDensity`.
    is_flexible
        Whether the inliers may be non-Normal. Such a candidate rejects only well-separated rows.
    is_parametric
        Whether the background density is a trapezoid or a Gaussian, rather than free-form.
    """

    coordinates: Array
    trend: Array
    shape_probits: Array
    outlier_fraction: Array
    knots: Array
    weights: Array
    cauchy_scale: Array
    is_flexible: Array
    is_parametric: Array

    def __len__(self) -> int:
        return len(self.outlier_fraction)

    def __getitem__(self, index: Array | list[int] | slice) -> CandidateBatch:
        return CandidateBatch(*(array[index] for array in vars(self).values()))

    @classmethod
    def from_batches(cls, batches: Sequence[Self]) -> Self:
        by_field = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*map(np.concatenate, by_field))

    def reset_to_free_form(self, mask: Array) -> None:
        """Give the candidates in ``mask`` the free-form background density, at its prior mean."""
        self.is_parametric[mask], self.knots[mask] = False, KNOTS
        self.weights[mask] = PSEUDOCOUNTS / PSEUDOCOUNTS.sum()

    def get_background_density(self, k: int) -> PiecewiseLinearDensity:
        return PiecewiseLinearDensity(self.knots[k], self.weights[k], self.cauchy_scale[k])

    @classmethod
    def from_starts(
        cls,
        problem: LinearizedProblem,
        coordinates: Array,
        scales: Array,
        is_flexible: Array,
        is_parametric: Array,
    ) -> Self:
        """Initialize a batch for EM. ``scales`` are total residual sds, including ``yerr``."""
        count = len(scales)
        trend = np.zeros((count, problem.Z.shape[1]))
        if problem.yerr is not None:
            variances = scales**2 - np.median(problem.yerr) ** 2
            scales = np.sqrt(np.maximum(variances, _MIN_INTRINSIC_FRACTION * scales**2))
        trend[:, :1] = np.log(np.maximum(scales, problem.scale_floor))[:, None]
        tail_probits = np.where(is_flexible, _INITIAL_TAIL_PROBIT, _NORMAL_TAIL_PROBIT)
        batch = cls(
            coordinates,
            trend,
            np.column_stack([np.zeros(count), tail_probits]),
            np.zeros(count),
            np.tile(KNOTS, (count, 1)),
            np.tile(PSEUDOCOUNTS / PSEUDOCOUNTS.sum(), (count, 1)),
            np.ones((count, 1)),
            is_flexible,
            is_parametric,
        )
        abs_z = np.abs(z := compute_z_scores(problem, batch)[0])
        if is_parametric.any():
            is_outlier = abs_z[is_parametric] > OVERLAP_Z
            batch.knots[is_parametric], batch.weights[is_parametric] = fit_parametric_densities(
                z[is_parametric], is_outlier.astype(float)
            )
        flagged_fraction = np.mean(abs_z > OUTLIER_Z_THRESHOLD, axis=1)
        batch.outlier_fraction = np.where(
            is_flexible,
            _MIN_INITIAL_FRACTION,
            np.clip(flagged_fraction, _MIN_INITIAL_FRACTION, _MAX_INITIAL_FRACTION),
        )
        return batch


@dataclass(frozen=True)
class ClusterMemberships:
    """Each row's prior probability of being in no cluster, and the clusters' weighted density."""

    unclustered_probability: Array
    density: Array

    def __getitem__(self, index: Array | list[int] | slice) -> ClusterMemberships:
        return ClusterMemberships(self.unclustered_probability[index], self.density[index])


@dataclass(frozen=True)
class EStepResult:
    """Residuals and responsibilities, of shape (candidates, n) and mostly in float32.

    The probability of being in a cluster is ``1 - inlier_probability - background_probability``.
    """

    z: Array
    scale: Array
    intrinsic_fraction: Array | float
    inlier_probability: Array
    background_probability: Array
    log_density: Array
    component_counts: Array  # expected rows in each component of the background density


def compute_z_scores(
    problem: LinearizedProblem, fits: CandidateBatch
) -> tuple[Array, Array, Array | float]:
    """Compute standardized residuals, their sds, and the intrinsic fraction of the variance."""
    residuals = problem.y - fits.coordinates @ problem.Q.T
    if problem.Z.shape[1] == 0:
        assert problem.yerr is not None
        return residuals / problem.yerr, np.broadcast_to(problem.yerr, residuals.shape), 0.0
    log_change = fits.trend[:, 1:] @ problem.Z[:, 1:].T
    log_change = log_change.clip(-_MAX_LOG_SCALE_CHANGE, _MAX_LOG_SCALE_CHANGE)
    factors = np.exp(log_change, dtype=np.float32)
    if problem.relative_sds is not None:
        factors *= problem.relative_sds
    scatter = np.maximum(np.exp(fits.trend[:, :1]) * factors, problem.scale_floor)
    if problem.yerr is None:
        return residuals / scatter, scatter, 1.0
    scale = np.hypot(scatter, problem.yerr)
    return residuals / scale, scale, np.square(scatter / scale)


def build_inlier_family(shape_probits: Array) -> SinhArcsinh:
    skew = MAX_SKEW * (2 * ndtr(shape_probits[:, :1]) - 1)
    return SinhArcsinh.from_shape(skew, ndtr(shape_probits[:, 1:]))


def run_e_step(
    problem: LinearizedProblem,
    fits: CandidateBatch,
    clusters: ClusterMemberships,
    penalize_overlap: bool = False,
) -> EStepResult:
    """Run the E-step, in blocks of rows to bound the memory.

    ``penalize_overlap`` applies `_OVERLAP_PENALTY` to the flexible candidates, for use during EM.
    """
    blocks = split_row_blocks(len(problem.y), max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // len(fits)))
    if len(blocks) == 1:
        return _run_block_e_step(problem, fits, clusters, penalize_overlap)
    arrays: dict[str, Array] = {}
    counts = np.zeros_like(fits.weights)
    for rows in blocks:
        block_clusters = ClusterMemberships(
            clusters.unclustered_probability[:, rows], clusters.density[:, rows]
        )
        block = _run_block_e_step(problem.select_rows(rows), fits, block_clusters, penalize_overlap)
        counts += block.component_counts
        for name in _PER_ROW_FIELDS:
            if name not in arrays:
                dtype = np.asarray(getattr(block, name)).dtype
                arrays[name] = np.empty((len(fits), len(problem.y)), dtype)
            arrays[name][:, rows] = getattr(block, name)
    return EStepResult(**arrays, component_counts=counts)


def _run_block_e_step(
    problem: LinearizedProblem,
    fits: CandidateBatch,
    clusters: ClusterMemberships,
    penalize_overlap: bool,
) -> EStepResult:
    z, scale, intrinsic_fraction = compute_z_scores(problem, fits)
    count, float32 = len(fits), np.float32
    # Between two knots, one triangle of the background density falls and the next one rises.
    position = np.array(
        [np.interp(*pair, _KNOT_INDICES) for pair in zip(z, fits.knots, strict=True)], float32
    )
    z = z.clip(-_MAX_Z, _MAX_Z).astype(float32)
    left_knot = np.minimum(np.floor(position), len(KNOTS) - 2)
    position -= left_knot
    cells = left_knot.astype(int) + len(KNOTS) * np.arange(count)[:, None]
    peaks = np.zeros((count, len(KNOTS)), float32)
    peaks[:, 1:-1] = 2 * fits.weights[:, :-1] / (fits.knots[:, 2:] - fits.knots[:, :-2])
    falling, rising = peaks.take(cells) * (1 - position), peaks.ravel()[1:].take(cells) * position
    cauchy_scale = np.minimum(fits.cauchy_scale, _MAX_Z).astype(float32)
    cauchy_peak = fits.weights[:, -1:].astype(float32) / (np.pi * cauchy_scale)
    cauchy = cauchy_peak / (1 + np.square(z / cauchy_scale))

    # These are densities of z rather than y, so they fit in float32 whatever the units of y.
    weight = clusters.unclustered_probability * (
        fits.outlier_fraction[:, None].astype(float32) * ~problem.is_trusted
    )
    family = SinhArcsinh(
        *(x.astype(float32) for x in vars(build_inlier_family(fits.shape_probits)).values())
    )
    inlier = family.pdf(z.copy(), clusters.unclustered_probability - weight)
    if penalize_overlap and fits.is_flexible.any():
        weight[fits.is_flexible] *= np.exp(
            -_OVERLAP_PENALTY * compute_overlap_weight(z[fits.is_flexible])
        )
    background = weight * (falling + rising + cauchy)
    density = (
        np.minimum(clusters.density * scale, 1e30).astype(float32) + inlier + background + 1e-37
    )
    normalizer = problem.is_measured / density
    weight *= normalizer
    counts = np.bincount(cells.ravel(), (weight * falling).ravel(), peaks.size)
    counts[1:] += np.bincount(cells.ravel(), (weight * rising).ravel(), peaks.size)[:-1]
    counts = np.column_stack([counts.reshape(count, -1)[:, 1:-1], np.vecdot(weight, cauchy)])
    inlier = np.where(problem.is_trusted, problem.is_measured, inlier * normalizer)
    unit = scale[:, :1]
    log_density = np.log(density) - np.log(scale / unit, dtype=float32) - np.log(unit)
    return EStepResult(
        z, scale, intrinsic_fraction, inlier, background * normalizer, log_density, counts
    )


def estimate_cauchy_scale(z: Array, default: float) -> float:
    """Return the median ``|z|`` of the extreme rows, such as sentinel values, or ``default``."""
    extreme_z = np.abs(z[np.abs(z) > KNOTS[-2]])
    return np.quantile(extreme_z, 0.5, method="lower") if len(extreme_z) else default


def fit_parametric_densities(z: Array, background_probability: Array) -> tuple[Array, Array]:
    """Match the background outliers' mean and variance, and return the knots and weights.

    Rows beyond the outermost of `KNOTS` are ignored. Each density is either separated from the
    inliers or centred near zero, since anything between would act as a long tail of the inliers.
    """
    weights = background_probability * (np.abs(z) < _MAX_KNOT) + 1e-30
    z = z.clip(-_MAX_KNOT, _MAX_KNOT)
    median_z = compute_weighted_median(z, weights)[:, None]
    core_weights = weights * (np.abs(z - median_z) < 0.5 * np.abs(median_z))
    # The outliers are separated if over two thirds of them lie within 50% of their median.
    is_separated = core_weights.sum(axis=1) > weights.sum(axis=1) * 2 / 3
    weights = np.where(is_separated[:, None], core_weights + 1e-30, weights)
    weights /= weights.sum(axis=1, keepdims=True)
    mean, mean_square = np.vecdot(weights, z), np.vecdot(weights, np.square(z))
    max_offset = np.where(is_separated, np.inf, _MAX_CENTRE_OFFSET * np.sqrt(mean_square))
    centre = mean.clip(-max_offset, max_offset)[:, None]
    sd = np.sqrt(np.vecdot(weights, np.square(z - centre)))
    is_gaussian = is_separated | (np.vecdot(weights, np.abs(z - centre)) < _SHAPE_THRESHOLD * sd)
    sd = np.maximum(sd, np.where(is_separated, 1.0, _POSITIVE_KNOTS[0]))
    shape_index = is_gaussian.astype(int)
    return centre + sd[:, None] * _PARAMETRIC_KNOTS[shape_index], _PARAMETRIC_WEIGHTS[shape_index]
