"""Least squares, and M-estimators with a fixed or re-estimated scale."""

from dataclasses import asdict, replace

import numpy as np

from bayesrobust.errors import InputError
from bayesrobust.estimators.losses import Biweight, Cauchy, Huber, Loss, SquaredLoss, TunedLoss
from bayesrobust.estimators.options import EstimatorOptions
from bayesrobust.estimators.problem import RegressionProblem, Solution, compute_rms
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.irls import IrlsResult
from bayesrobust.numerics.scale import compute_mad

# The customary constants for 95% efficiency on Normal errors.
HUBER_C, CAUCHY_C, BIWEIGHT_C = 1.345, 2.385, 4.685
# After this many IRLS steps, each change of the log scale is multiplied by the damping factor.
_UNDAMPED_STEPS, _SCALE_DAMPING = 100, 0.2
_START_TOLERANCE = 1e-3  # of the Huber fit from which the biweight starts
_NEGATIVE_WEIGHT_TOLERANCE = 1e-6  # allows for error in numerically differentiated weights


def fit_ols(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    weights = np.ones((1, problem.n))
    coordinates = problem.solve_least_squares(problem.y, weights[0])
    residuals = problem.y - coordinates @ problem.Q.T
    residual_sd = compute_rms(residuals, max(problem.n - problem.rank, 1))
    scale = np.array([options.scale or max(residual_sd, problem.rounding_floor)])
    result = IrlsResult(coordinates, residuals, weights, scale, np.array([True]), coordinates[None])
    return Solution(result, SquaredLoss(), rejected=np.zeros(problem.n, bool))


def fit_huber(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    return minimize_loss(
        problem, options.build_tuned_loss(Huber, HUBER_C), problem.compute_start(options), options
    )


def fit_cauchy(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    return minimize_loss(
        problem, options.build_tuned_loss(Cauchy, CAUCHY_C), problem.compute_start(options), options
    )


def fit_tukey(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    start = problem.compute_start(options)
    if options.start is None:
        # Outliers can shift least squares so far that the biweight gives every row zero weight.
        start_options = EstimatorOptions(tol=_START_TOLERANCE)
        huber_fit = minimize_loss(problem, Huber(HUBER_C), start, start_options)
        start = huber_fit.irls_result.coefficients
    return minimize_loss(problem, options.build_tuned_loss(Biweight, BIWEIGHT_C), start, options)


def fit_custom_loss(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    if options.loss is None:
        raise InputError("method='m' needs a loss, as in loss=lambda u: np.hypot(1, u).")
    return minimize_loss(problem, options.loss, problem.compute_start(options), options)


def minimize_loss(
    problem: RegressionProblem, loss: Loss, start: Array, options: EstimatorOptions
) -> Solution:
    """Run IRLS with ``options.scale``, or if that is None, the residuals' MAD at each step."""
    scales: list[Array] = []

    def compute_weights(residuals: Array) -> tuple[Array, Array]:
        if options.scale is None:
            scale = np.maximum(compute_mad(residuals), problem.scale_floor)
            if len(scales) > _UNDAMPED_STEPS:
                # With few rows, the fit and the MAD can oscillate around their fixed point.
                scale = scales[-1] * (scale / scales[-1]) ** _SCALE_DAMPING
            scales.append(scale)
        else:
            scale = np.full(len(residuals), options.scale)
        u = residuals / scale[:, None]
        weights = loss.weight(u)
        if not (is_valid := weights > -_NEGATIVE_WEIGHT_TOLERANCE).all():
            invalid_u = u[~is_valid][0]
            raise InputError(
                f"loss falls or is undefined at u = {invalid_u:.3g}. It must rise with |u|."
            )
        return np.maximum(weights, 0.0), scale

    solution = Solution(problem.run_irls(start, compute_weights, options), loss)
    return replace(solution, tuning=asdict(loss)) if isinstance(loss, TunedLoss) else solution
