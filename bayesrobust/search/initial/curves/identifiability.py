"""Selection of one parameter vector where a curve is unidentified or weakly identified.

Throughout, ``inlier_weights`` has shape (n,), and is 1.0 for inliers and 0.0 for other rows.
"""

from itertools import combinations

import numpy as np

from bayesrobust.numerics.arrays import Array
from bayesrobust.search.initial.curves.global_search import minimize_residuals
from bayesrobust.search.initial.curves.problem import CurveProblem

MAX_LOG_LIKELIHOOD_DROP = 4.5  # the loss in log likelihood at three standard deviations

# Weights in the distance from a hint.
_SIGN_MISMATCH_PENALTY = 1e4
_LINEAR_PARAMETER_WEIGHT = 1e-6  # nonlinear parameters have a weight of 1
_TIE_BREAK_INCREMENT = 1e-4  # added for each parameter index, to break ties deterministically

_PROFILE_MAX_STEPS, _PROFILE_TOLERANCE = 8, 0.1  # stopping rule of fits with a parameter at zero

# Gradient ascent for the Firth estimate. Lengths and gradients are in standard deviations.
_MAX_ASCENT_STEPS = 25
_GRADIENT_TOLERANCE = 0.02
_MAX_GRADIENT_NORM = 2  # gradients are clipped to this norm
_DIFFERENCE_STEP = 0.03  # for central differences
_STEP_LENGTHS = np.array([4.0, 2.0, 1.0, 0.5, 0.2, 0.05])  # line search, times the gradient
_RESTART_LOG_STEPS = (-4, -2, -1, -0.5, 0.5, 1, 2, 4)  # tried where the Jacobian is singular
_MIN_SINGULAR_VALUE = 1e-6  # of the normalized Jacobian; smaller ones are rounding error


def compute_log_likelihood(problem: CurveProblem, points: Array, inlier_weights: Array) -> Array:
    """Compute ``-dof / 2 * log(RSS)``: the log likelihood with sigma integrated out."""
    dof = _count_residual_dof(problem, inlier_weights)
    return -0.5 * dof * np.log(problem.compute_sum_of_squares(points, inlier_weights))


def _count_residual_dof(problem: CurveProblem, inlier_weights: Array) -> float:
    return max(float(inlier_weights.sum()) - len(problem.is_linear), 1.0)


def estimate_residual_sd(problem: CurveProblem, point: Array, inlier_weights: Array) -> float:
    sum_of_squares = problem.compute_sum_of_squares(point[None], inlier_weights)[0]
    return float(np.sqrt(sum_of_squares / _count_residual_dof(problem, inlier_weights)))


def is_same_curve(
    problem: CurveProblem, points: Array, point: Array, inlier_weights: Array
) -> Array:
    """Mark the ``points`` whose curves are within one standard error of the curve at ``point``."""
    differences = problem.evaluate_curve(points) - problem.evaluate_curve(point[None])
    distances = np.sqrt(np.square(differences * problem.inverse_sds) @ inlier_weights)
    return distances <= estimate_residual_sd(problem, point, inlier_weights)


def compute_hint_distances(problem: CurveProblem, points: Array, hint: Array) -> Array:
    """Compute each point's distance from ``hint``.

    Sign mismatches of the nonlinear parameters dominate, followed by their squared log ratios.
    """
    log_ratios = np.log((np.abs(points) + (hint == 0) + 1e-300) / (np.abs(hint) + (hint == 0)))
    tie_breakers = 1 + _TIE_BREAK_INCREMENT * np.arange(len(hint))
    weights = np.where(problem.is_linear, _LINEAR_PARAMETER_WEIGHT, 1.0) * tie_breakers
    return (_SIGN_MISMATCH_PENALTY * (points * hint < 0) + np.square(log_ratios)) @ weights


def find_nearest_equivalent(
    problem: CurveProblem, point: Array, inlier_weights: Array, hint: Array
) -> Array:
    """Find the parameter vector nearest ``hint`` that gives the same curve as ``point``.

    Each step of the greedy search negates one or two nonlinear parameters, or swaps one or two
    pairs of them, and then refits the linear parameters.
    """
    p, nonlinear = len(point), np.flatnonzero(~problem.is_linear).tolist()
    pairs = list(combinations(nonlinear, 2))
    flips = [[], *([j] for j in nonlinear), *map(list, pairs)]
    swaps = [[pair] for pair in pairs]
    swaps += [[a, b] for a, b in combinations(pairs, 2) if not set(a) & set(b)]
    signs, permutations = np.ones((len(flips), p)), np.tile(np.arange(p), (len(swaps), 1))
    for sign, flip in zip(signs, flips, strict=True):
        sign[flip] = -1
    for permutation, swap in zip(permutations, swaps, strict=True):
        for i, j in swap:
            permutation[[i, j]] = j, i
    for _ in nonlinear:
        trials = np.vstack([point * signs, point[permutations]])
        current_distance = compute_hint_distances(problem, point[None], hint)
        is_nearer = compute_hint_distances(problem, trials, hint) < current_distance
        is_nearer &= np.all((problem.curve.lower <= trials) & (trials <= problem.curve.upper), 1)
        if not is_nearer.any():
            break
        trials = problem.solve_linear_parameters(trials[is_nearer], inlier_weights[None])
        trials = trials[is_same_curve(problem, trials, point, inlier_weights)]
        if not len(trials):
            break
        point = trials[compute_hint_distances(problem, trials, hint).argmin()]
    return point


def find_fixed_signs(problem: CurveProblem, point: Array, inlier_weights: Array) -> Array:
    """Mark the nonlinear parameters for which the profile likelihood excludes zero.

    Typical cases are rates, widths and half-maximal doses: at zero, the curve degenerates.
    """
    is_zeroed = np.eye(len(point), dtype=bool)[~problem.is_linear]
    has_fixed_sign = np.zeros(len(point), dtype=bool)
    if len(is_zeroed):
        null_fits = minimize_residuals(
            problem,
            problem.solve_linear_parameters(np.where(is_zeroed, 0.0, point), inlier_weights[None]),
            lambda _, indices: np.tile(inlier_weights, (len(indices), 1)),
            _PROFILE_MAX_STEPS,
            _PROFILE_TOLERANCE,
            is_zeroed,
        )
        profile = compute_log_likelihood(problem, np.vstack([point, null_fits]), inlier_weights)
        has_fixed_sign[~problem.is_linear] = profile[1:] < profile[0] - MAX_LOG_LIKELIHOOD_DROP
    return has_fixed_sign


def fit_firth_estimate(
    problem: CurveProblem, start: Array, inlier_weights: Array, has_fixed_sign: Array
) -> Array:
    """Maximize the likelihood times Jeffreys' prior (Firth's estimate), locally from ``start``.

    The objective is ``log likelihood + log det(J'J) / 2``, with the parameters in
    ``has_fixed_sign`` on the log scale. On a likelihood ridge, least squares stops at an arbitrary
    point. Jeffreys' prior decreases as parameters lose their effect on the curve, so it selects one
    point on the ridge, and it barely changes a well-determined fit.
    """
    is_nonlinear, p = ~problem.is_linear, len(has_fixed_sign)
    if not (nonlinear_count := is_nonlinear.sum()):
        return start

    def evaluate_objective(trials: Array) -> tuple[Array, Array, Array]:
        """Return the trials after variable projection, their objectives and their Jacobians."""
        trials = np.clip(trials, problem.curve.lower, problem.curve.upper)
        trials = problem.solve_linear_parameters(trials, inlier_weights[None])
        J = problem.compute_jacobians(trials, inlier_weights[None])
        J = J * np.where(has_fixed_sign, trials, 1.0)[..., None]
        norms = np.linalg.norm(J, axis=2)
        singular_values = np.linalg.svd(np.nan_to_num(J / norms[..., None]), compute_uv=False)
        singular_values *= singular_values > _MIN_SINGULAR_VALUE
        log_prior = np.log(singular_values).sum(axis=1) + np.log(norms).sum(axis=1)
        objectives = compute_log_likelihood(problem, trials, inlier_weights) + log_prior
        return trials, np.where(np.isfinite(objectives), objectives, -np.inf), J

    def apply_steps(point: Array, steps: Array) -> Array:
        return np.where(has_fixed_sign, point * np.exp(steps), point + steps)

    trials, objectives, J = evaluate_objective(start[None])
    if not np.isfinite(objectives[0]) and has_fixed_sign.any():
        # The derivatives vanish far along a ridge, so only a large step can leave that region.
        steps = np.multiply.outer(_RESTART_LOG_STEPS, np.eye(p)[has_fixed_sign])
        trials, objectives, J = evaluate_objective(apply_steps(start, steps.reshape(-1, p)))
    if not np.isfinite(objectives.max()):
        return start
    for _ in range(_MAX_ASCENT_STEPS):
        best = objectives.argmax()
        point, objective = trials[best], objectives[best]
        # Whiten the nonlinear parameters: each row of `axes` is one standard deviation long.
        residual_sd = estimate_residual_sd(problem, point, inlier_weights)
        augmented = np.vstack([J[best].T / residual_sd, 2 * np.diag(has_fixed_sign)])
        order = np.argsort(is_nonlinear, kind="stable")
        R = np.linalg.qr(augmented[:, order], mode="r")[-nonlinear_count:, -nonlinear_count:]
        axes = np.linalg.inv(R).T @ np.eye(p)[is_nonlinear]
        neighbours = apply_steps(point, _DIFFERENCE_STEP * np.vstack([axes, -axes]))
        above, below = evaluate_objective(neighbours)[1].reshape(2, -1)
        gradient = np.nan_to_num((above - below) / (2 * _DIFFERENCE_STEP), posinf=0.0, neginf=0.0)
        if (gradient_norm := np.linalg.norm(gradient)) < _GRADIENT_TOLERANCE:
            break
        direction = gradient @ axes / max(gradient_norm / _MAX_GRADIENT_NORM, 1.0)
        steps = np.outer(_STEP_LENGTHS, direction)
        trials, objectives, J = evaluate_objective(apply_steps(point, steps))
        if objectives.max() <= objective:
            break
    # Discard the estimate if the prior dominates the data, as with no residual degrees of freedom.
    at_point, at_start = compute_log_likelihood(problem, np.array([point, start]), inlier_weights)
    return point if at_point > at_start - MAX_LOG_LIKELIHOOD_DROP else start
