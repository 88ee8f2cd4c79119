"""Multistart search for robust fits of a curve, over many orders of magnitude of each parameter."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaln

from bayesrobust.model.initial_fit import compute_inlier_pseudocount
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.scale import compute_robust_scale, median
from bayesrobust.search.initial.curves.problem import CurveProblem

# Ranges of log10(factor), for each distribution from which a start value is drawn.
_NEAR_HINT_DECADES = (-0.2, 0.2)  # hint * factor, with the sign of the hint
_HINT_DECADES = (-2.3, 2.3)  # hint * factor
_EXTREME_HINT_DECADES = (-9, 9)  # hint * factor, only if f is batched
_UNIT_DECADES = (-0.7, 0.7)  # factor alone
_X_DECADES = (-0.5, 0.5)  # a value of x * factor
_NARROW_WIDTH_DECADES = (-2, -0.7)  # distance between two values of x * factor
_WIDTH_DECADES = (-0.7, 0.5)  # the same distance * factor
_RATE_DECADES = (-0.7, 1.3)  # factor / the same distance
_LOCATION_WEIGHT = 3  # relative frequency of locations, which need closer starts than scales do
_SIGN_FLIP_PROBABILITY = 0.25
_HINT_ONLY_DIVISOR = 6  # count // this many points use only the first two distributions

_EVALUATION_BUDGET = 30_000  # start points times rows in each round, if f is batched
_MIN_BATCHED_STARTS, _MAX_BATCHED_STARTS, _UNBATCHED_STARTS = 800, 1500, 120  # in each round
_BATCHED_STARTS_PER_MASK, _UNBATCHED_STARTS_PER_MASK = 5, 2  # starts that are then optimized
_REDRAW_PROBABILITY = 0.7  # for each parameter of the best fit, in later rounds
_MAX_ROUNDS = 8  # of the search, and of the deletion refits
_MIN_EVIDENCE_GAIN = 1  # gain in log evidence above which a round counts as an improvement

_MAX_STEPS, _TOLERANCE = 30, 0.003  # default stopping rule of minimize_residuals
_LAD_MAX_STEPS, _LAD_TOLERANCE = 10, 0.1  # stopping rule of least-absolute-deviations fits
_RESPONSE_Z_THRESHOLD = 3  # robust z-score of y above which a row is initially downweighted

_MIN_RESIDUAL_DOF = 3  # a trimmed fit has at least p + this many inliers, if there are that many
_OUTLIER_WIDTH_FACTOR = 4  # width of an outlier's uniform density / max(|residual|, scale of y)
_MIN_OUTLIER_WIDTH = 10  # lower bound on the geometric mean of those widths, in inlier sds

_DELETION_QUANTILE = 0.95  # inliers above this quantile of residual or of leverage are deleted
_SINGLE_DELETION_COUNT = 3  # inliers with the largest residuals, deleted one at a time
_DELETION_MAX_STEPS = 3  # steps taken without the deleted rows

# Maps the absolute residuals of some points, and the indices of those points, to row weights.
type CurveWeightFunction = Callable[[Array, Array], Array]


def draw_start_points(
    problem: CurveProblem, hint: Array, count: int, rng: np.random.Generator
) -> Array:
    """Draw ``count`` parameter vectors within the bounds. The first is ``hint``.

    Each entry comes from a randomly chosen distribution, based on ``hint``, on 1, or on x.
    """
    curve, shape = problem.curve, (count, len(problem.is_linear))

    def draw_log_uniform(decades: tuple[float, float]) -> Array:
        return 10 ** rng.uniform(*decades, shape)

    def is_feasible(values: Array) -> Array:
        return np.isfinite(values) & (curve.lower <= values) & (values <= curve.upper)

    # Locations, widths and rates are derived from a random pair of values of a random predictor.
    variable_count, row_count = problem.x.shape
    x_pairs = problem.x[
        rng.integers(variable_count, size=(*shape, 1)), rng.integers(row_count, size=(*shape, 2))
    ]
    x, difference = x_pairs[..., 0], np.diff(x_pairs)[..., 0]
    location, distance = x + rng.random(shape) * difference, np.abs(difference)
    nonzero_hint = np.where(hint, hint, 1.0)
    signs = np.where(rng.random(shape) < _SIGN_FLIP_PROBABILITY, -1, 1)
    scales = [
        nonzero_hint * draw_log_uniform(_HINT_DECADES),
        draw_log_uniform(_UNIT_DECADES),
        x * draw_log_uniform(_X_DECADES),
        distance * draw_log_uniform(_NARROW_WIDTH_DECADES),
        distance * draw_log_uniform(_WIDTH_DECADES),
        draw_log_uniform(_RATE_DECADES) / distance,
    ]
    extreme_scale = nonzero_hint * draw_log_uniform(_EXTREME_HINT_DECADES)
    # An f that is not batched may be a numerical solver, which extreme values would stall.
    if problem.is_batched:
        scales.append(extreme_scale)
    proposals = [
        nonzero_hint * draw_log_uniform(_NEAR_HINT_DECADES),
        *(signs * scale for scale in scales),
        *[location] * _LOCATION_WEIGHT,
    ]
    proposal_indices = rng.integers(len(proposals), size=shape)
    hint_only_count = count // _HINT_ONLY_DIVISOR
    proposal_indices[: hint_only_count // 2] = 0
    proposal_indices[hint_only_count // 2 : hint_only_count] = 1
    points = np.choose(proposal_indices, proposals)

    uniform = curve.lower + rng.random(shape) * (curve.upper - curve.lower)
    for fallback in (-points, uniform, hint):
        points = np.where(is_feasible(points), points, fallback)
    points[0] = hint
    return points


def compute_trimmed_evidence(problem: CurveProblem, abs_residuals: Array) -> tuple[Array, Array]:
    """Compute an approximate log evidence for each fit, and the mask of its inliers.

    The ``h`` smallest residuals are Normal, the others are uniform, and the outlier fraction is
    integrated out under a Beta prior. The evidence is maximized over ``h``, from about half of the
    uncensored rows to all of them.
    """
    is_measured = problem.inverse_sds > 0
    n, p = int(is_measured.sum()), len(problem.is_linear)
    h = np.arange(min(n, max((n + p + 1) // 2, p + _MIN_RESIDUAL_DOF)), n + 1)
    ordered, dof = np.sort(abs_residuals[:, is_measured], axis=1), np.maximum(h - p, 1)
    variance = np.cumsum(np.square(ordered), axis=1)[:, h - 1] / dof + problem.scale_floor**2
    # An outlier's density widens with its residual. Otherwise a fit to the baseline alone could
    # reject the rows of a peak at little cost.
    y_scale = compute_robust_scale(problem.y[is_measured])
    log_widths = np.log(_OUTLIER_WIDTH_FACTOR * np.maximum(ordered, y_scale))
    penalties = log_widths.sum(axis=1, keepdims=True) - np.cumsum(log_widths, axis=1)[:, h - 1]
    penalties = np.maximum(penalties, (n - h) * np.log(_MIN_OUTLIER_WIDTH * np.sqrt(variance)))
    log_evidence = -0.5 * dof * (np.log(2 * np.pi * variance) + 1) - penalties
    log_evidence += betaln(n - h + 1, h + compute_inlier_pseudocount(n, p))
    log_evidence[np.isnan(log_evidence)] = -np.inf
    cutoffs = ordered[np.arange(len(abs_residuals)), h[log_evidence.argmax(axis=1)] - 1]
    return log_evidence.max(axis=1), is_measured & (abs_residuals <= cutoffs[:, None])


def minimize_residuals(
    problem: CurveProblem,
    points: Array,
    compute_weights: CurveWeightFunction,
    max_steps: int = _MAX_STEPS,
    tolerance: float = _TOLERANCE,
    is_fixed: Array | None = None,
) -> Array:
    """Run iteratively reweighted nonlinear least squares from each point.

    A point stops when a step gains at most ``tolerance`` in log likelihood. ``is_fixed``, of the
    same shape as ``points``, marks nonlinear parameters that do not move.
    """
    points, active = points.copy(), np.arange(len(points))
    is_fixed = np.zeros(points.shape, dtype=bool) if is_fixed is None else is_fixed
    for _ in range(max_steps):
        if not len(active):
            break
        weights = compute_weights(problem.compute_abs_residuals(points[active]), active)
        points[active], gains = problem.take_damped_step(points[active], weights, is_fixed[active])
        active = active[gains > tolerance]
    return points


def _make_mask_weight_function(masks: Array) -> CurveWeightFunction:
    return lambda _, indices: 1.0 * masks[indices]


def fit_trimmed_curves(problem: CurveProblem, points: Array) -> tuple[Array, Array]:
    """Refit each point to its inliers; return the fits and their log evidence, best first."""
    points = minimize_residuals(
        problem, points, lambda residuals, _: 1.0 * compute_trimmed_evidence(problem, residuals)[1]
    )
    return _sort_by_evidence(problem, points)


def _sort_by_evidence(problem: CurveProblem, points: Array) -> tuple[Array, Array]:
    log_evidence = compute_trimmed_evidence(problem, problem.compute_abs_residuals(points))[0]
    order = np.argsort(-log_evidence, kind="stable")
    return points[order], log_evidence[order]


def add_deletion_refits(problem: CurveProblem, points: Array) -> Array:
    """Add refits of ``points[0]`` that omit its most influential inliers; sort best first.

    A high-leverage row, or the first of a run of growing residuals, attracts the fit and so stays
    an inlier (masking). Without these refits, the set of such rows and the competing fits that are
    found would depend on the start point.
    """
    for _ in range(_MAX_ROUNDS):
        residuals = problem.compute_abs_residuals(points[:1])
        (previous_evidence,), (is_inlier,) = compute_trimmed_evidence(problem, residuals)
        J = np.nan_to_num(problem.compute_jacobians(points[:1], 1.0 * is_inlier[None])[0])
        leverage = np.square(np.linalg.qr(J.T).Q).sum(axis=1)
        criteria = np.array([residuals[0], leverage])
        cutoffs = np.quantile(criteria[:, is_inlier], _DELETION_QUANTILE, axis=1)
        worst_rows = np.argsort(np.where(is_inlier, residuals[0], 0.0))[-_SINGLE_DELETION_COUNT:]
        masks = is_inlier & np.vstack(
            [criteria < cutoffs[:, None], np.arange(len(is_inlier)) != worst_rows[:, None]]
        )
        starts = minimize_residuals(
            problem,
            np.tile(points[0], (len(masks), 1)),
            _make_mask_weight_function(masks),
            _DELETION_MAX_STEPS,
        )
        refits = fit_trimmed_curves(problem, starts)[0]
        points, log_evidence = _sort_by_evidence(problem, np.vstack([points, refits]))
        if not log_evidence[0] > previous_evidence + _MIN_EVIDENCE_GAIN:
            break
    return points


def search_curve_parameters(problem: CurveProblem, masks: Array, rng: np.random.Generator) -> Array:
    """Find trimmed fits from random starts, and return them best first.

    Each start is first fitted to one of the row subsets in ``masks``, which may exclude a cluster
    of outliers. Later rounds redraw a random subset of the best fit's parameters, which finds the
    features of a curve one at a time.
    """
    nonlinear_count = int(np.sum(~problem.is_linear))
    if not nonlinear_count:
        count = len(masks)
    elif problem.is_batched:
        count = _EVALUATION_BUDGET // len(problem.y)
        count = int(np.clip(count, _MIN_BATCHED_STARTS, _MAX_BATCHED_STARTS))
    else:
        count = _UNBATCHED_STARTS
    starts = draw_start_points(problem, problem.curve.start, count, rng)
    points, log_evidence = fit_trimmed_curves(problem, _fit_lad_curves(problem, starts, masks))
    stall_count = 0
    for _ in range(_MAX_ROUNDS):
        # With one or two nonlinear parameters, the first round has already covered the space.
        if stall_count >= nonlinear_count - 2:
            break
        starts = draw_start_points(problem, points[0], count, rng)
        starts = np.where(rng.random(starts.shape) < _REDRAW_PROBABILITY, starts, points[0])
        new_points, new_evidence = fit_trimmed_curves(
            problem, _fit_lad_curves(problem, starts, masks)
        )
        has_improved = new_evidence[0] > log_evidence[0] + _MIN_EVIDENCE_GAIN
        stall_count = 0 if has_improved else stall_count + 1
        points, log_evidence = _sort_by_evidence(problem, np.vstack([points, new_points]))
    return points


def _fit_lad_curves(problem: CurveProblem, points: Array, masks: Array) -> Array:
    """Fit each mask by least absolute deviations, from ``points[0]`` and the lowest-loss points."""

    def compute_lad_weights(abs_residuals: Array, row_masks: Array) -> Array:
        threshold = np.maximum(0.5 * median(abs_residuals), problem.scale_floor)[:, None]
        return row_masks / np.maximum(abs_residuals / threshold, 1.0)

    points = np.vstack([np.repeat(points[:1], len(masks), axis=0), points[1:]])
    mask_indices = np.arange(len(points)) % len(masks)
    point_masks = masks[mask_indices]
    # There are no residuals yet, so gross errors are downweighted by their distance from median(y).
    y_threshold = _RESPONSE_Z_THRESHOLD * compute_robust_scale(problem.y)
    y_distances = np.abs(problem.y - median(problem.y)) / y_threshold
    points = problem.solve_linear_parameters(
        points, point_masks / np.maximum(y_distances, 1.0) ** 2
    )
    points = problem.solve_linear_parameters(
        points, compute_lad_weights(problem.compute_abs_residuals(points), point_masks)
    )
    losses = np.vecdot(problem.compute_abs_residuals(points), point_masks)
    losses = np.nan_to_num(losses, nan=np.inf)
    losses[: len(masks)] = -np.inf
    order = np.argsort(losses, kind="stable")
    count = _BATCHED_STARTS_PER_MASK if problem.is_batched else _UNBATCHED_STARTS_PER_MASK
    selected = np.concatenate([order[mask_indices[order] == k][:count] for k in range(len(masks))])
    selected_masks = point_masks[selected]
    return minimize_residuals(
        problem,
        points[selected],
        lambda residuals, indices: compute_lad_weights(residuals, selected_masks[indices]),
        _LAD_MAX_STEPS,
        _LAD_TOLERANCE,
    )
