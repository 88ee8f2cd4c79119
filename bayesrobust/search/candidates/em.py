"""Batched EM for sinh-arcsinh inliers and a piecewise-linear density of background outliers.

It fits the linearized model approximately; the exact posterior later weights the candidates. Each
M-step takes one damped scoring step in the parameters ``[coordinates, trend, shape_probits]``.
"""

import numpy as np
from scipy.special import gammaln, log_ndtr, ndtr

from bayesrobust.model.noise.sinh_arcsinh import MAX_SKEW, SKEW_SD, TAIL_PRIOR_BETA, SinhArcsinh
from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.densities import LOG_SQRT_TWO_PI, compute_t_weight, t_log_pdf
from bayesrobust.search.candidates.batch import (
    KNOTS,
    PSEUDOCOUNTS,
    CandidateBatch,
    ClusterMemberships,
    EStepResult,
    LinearizedProblem,
    build_inlier_family,
    compute_z_scores,
    estimate_cauchy_scale,
    fit_parametric_densities,
    run_e_step,
)

TREND_NU = 3.0  # degrees of freedom of the Student-t prior on a slope of the log scale
_TAIL_PRIOR_PRECISION = 1.8  # of the Gaussian approximation to the prior on the tail's probit

# Information of one Normal row about the mean (in sds), the log sd, and the two shape probits.
_NORMAL_ROW_INFORMATION = np.diag([1.0, 2.0, 0.2, 0.05])
_NORMAL_PSEUDO_ROWS = 4  # weight of that matrix in the estimated information per row
_MIN_LOG_SCALE_INFORMATION = 1.5  # per row
_COORDINATE_RIDGE = 1e-4  # in rows; fixes any coefficient that only rejected rows inform
_MAX_SCORE_Z = 1e3  # clip limit for z in the inliers' scores
# Forward differences in the shape probits: a step in the skew, a step in the tail, and no step.
_PROBIT_STEPS, _INVERSE_PROBIT_STEP = 1e-5 * np.eye(3, 2)[:, None], 1e5

_STEP_DECAY, _STEP_GROWTH = 0.6, 1.2  # step-size factors after a reversal, and otherwise
_MAX_STEP = 0.6  # in any trend coefficient or shape probit
# EM stops when twice the predicted gain in log density is below this, times sqrt(n / 200) if more.
_TOLERANCE, _TOLERANCE_ROWS = 0.25, 200
_FRACTION_GAIN_PER_ROW = 0.1  # gain attributed to a change of one row in the outlier count

_BATCH_CELLS = 2**19  # candidates * rows in one EM batch
_BLOCK_CELLS, _MIN_BLOCK_ROWS = 2**17, 256  # block size for accumulating the information


def run_batch_em(
    problem: LinearizedProblem, fits: CandidateBatch, clusters: ClusterMemberships, iterations: int
) -> tuple[CandidateBatch, Array]:
    """Run EM, and return the updated fits and their information matrices."""
    batches = split_row_blocks(len(fits), max(1, _BATCH_CELLS // len(problem.y)))
    results = [_run_em(problem, fits[np.r_[b]], clusters[b], iterations) for b in batches]
    fitted_batches, information = zip(*results, strict=True)
    return CandidateBatch.from_batches(fitted_batches), np.concatenate(information)


def _run_em(
    problem: LinearizedProblem,
    fits: CandidateBatch,
    clusters: ClusterMemberships,
    iterations: int,
) -> tuple[CandidateBatch, Array]:
    """Update ``fits`` in place, and return them with their information matrices."""
    n, p = problem.Q.shape
    size = p + problem.Z.shape[1] + 2
    information = np.zeros((len(fits), size, size))
    step_sizes, previous_steps = np.ones(len(fits)), np.zeros((len(fits), size))
    active, tolerance = np.arange(len(fits)), _TOLERANCE * np.sqrt(max(n / _TOLERANCE_ROWS, 1.0))
    _set_cauchy_scales(problem, fits)
    for _ in range(iterations):
        batch = fits[active]
        e_step = run_e_step(problem, batch, clusters[active], penalize_overlap=True)
        background_counts = e_step.component_counts.sum(axis=1)
        total_counts = background_counts + PSEUDOCOUNTS.sum()
        fits.weights[active] = (e_step.component_counts + PSEUDOCOUNTS) / total_counts[:, None]
        if (is_parametric := batch.is_parametric).any():
            indices = active[is_parametric]
            fits.knots[indices], fits.weights[indices] = fit_parametric_densities(
                e_step.z[is_parametric],
                e_step.background_probability[is_parametric],
            )
        outlier_fraction = (background_counts + 0.5) / (
            background_counts + e_step.inlier_probability.sum(axis=1) + problem.inlier_pseudocount
        )
        gradient, information[active] = _compute_gradient_and_information(problem, batch, e_step)
        step = np.linalg.solve(information[active], gradient[..., None])[..., 0]
        gains = np.vecdot(gradient, step)
        # A step that reverses the previous one shows that the information was underestimated.
        is_reversal = np.vecdot(gradient, previous_steps[active]) < -0.5 * gains
        step_sizes[active] = np.minimum(
            step_sizes[active] * np.where(is_reversal, _STEP_DECAY, _STEP_GROWTH), 1.0
        )
        gains += np.abs(outlier_fraction - batch.outlier_fraction) * n * _FRACTION_GAIN_PER_ROW
        excess_ratio = np.maximum(np.abs(step[:, p:]).max(axis=1) / _MAX_STEP, 1.0)
        step *= (step_sizes[active] / excess_ratio)[:, None]
        previous_steps[active], fits.outlier_fraction[active] = step, outlier_fraction
        fits.coordinates[active] += step[:, :p]
        fits.trend[active] += step[:, p:-2]
        fits.shape_probits[active] += step[:, -2:]
        fits.trend[:, :1] = np.maximum(fits.trend[:, :1], np.log(problem.scale_floor))
        if not len(active := active[gains > tolerance]):
            break
    return fits, information


def _set_cauchy_scales(problem: LinearizedProblem, fits: CandidateBatch) -> None:
    half_widths = fits.knots[:, -1] - fits.knots[:, len(KNOTS) // 2]
    for k, z in enumerate(compute_z_scores(problem, fits)[0]):
        fits.cauchy_scale[k] = estimate_cauchy_scale(z, half_widths[k])


def _compute_gradient_and_information(
    problem: LinearizedProblem, fits: CandidateBatch, e_step: EStepResult
) -> tuple[Array, Array]:
    """Compute the gradient of the inliers' log posterior, and its approximate information."""
    (count, n), p, m = e_step.z.shape, problem.Q.shape[1], problem.Z.shape[1]
    size = p + m + 2
    score_products, scores = _compute_row_scores(fits, e_step)
    gradient = np.hstack(
        [
            (scores[:, 0] / e_step.scale) @ problem.Q,
            (scores[:, 1] * e_step.intrinsic_fraction) @ problem.Z,
            scores[:, 2:].sum(axis=2),
        ]
    )

    # Every inlier is given the mean information per row, shrunk toward that of a Normal row.
    row_information = (score_products + _NORMAL_PSEUDO_ROWS * _NORMAL_ROW_INFORMATION) / (
        e_step.inlier_probability.sum(axis=1)[:, None, None] + _NORMAL_PSEUDO_ROWS
    )
    row_information[:, 1, 1] = np.maximum(row_information[:, 1, 1], _MIN_LOG_SCALE_INFORMATION)
    row_information[~fits.is_flexible] = _NORMAL_ROW_INFORMATION * [1, 1, 0, 0]
    information = np.zeros((count, size, size))
    root_weights = np.sqrt(e_step.inlier_probability)
    mean_weights = root_weights / e_step.scale
    scale_weights = root_weights * e_step.intrinsic_fraction
    for block in split_row_blocks(n, max(_MIN_BLOCK_ROWS, 2 * p, _BLOCK_CELLS // (count * size))):
        features = np.empty((count, size, block.stop - block.start))
        np.multiply(problem.Q[block].T, mean_weights[:, None, block], out=features[:, :p])
        np.multiply(problem.Z[block].T, scale_weights[:, None, block], out=features[:, p:-2])
        features[:, -2:] = root_weights[:, None, block]
        information += features @ features.mT
    score_indices = np.repeat(np.arange(4), [p, m, 1, 1])
    information *= row_information[:, score_indices[:, None], score_indices]

    prior_precision = _compute_prior_precision(problem, fits)
    gradient[:, p:-2] -= prior_precision[:, p:-2] * fits.trend
    gradient[:, -2:] += _evaluate_shape_prior(fits.shape_probits)[1]
    diagonal = np.einsum("kjj->kj", information)  # a writable view
    ridge = _COORDINATE_RIDGE / np.mean(e_step.scale, axis=1)[:, None] ** 2
    diagonal[:, :p] += 1e-12 * diagonal[:, :p] + ridge
    diagonal += prior_precision
    diagonal[:, p:-2] += 0.5
    is_free = _get_free_parameter_mask(problem, fits)
    gradient *= is_free
    information *= is_free[:, None] & is_free[:, :, None]
    diagonal += ~is_free
    return gradient, information


def _compute_row_scores(fits: CandidateBatch, e_step: EStepResult) -> tuple[Array, Array]:
    """Compute the scores' summed outer products (count, 4, 4), and the scores (count, 4, n).

    Both are weighted by the inlier probabilities. The four scores are with respect to the mean in
    sds, the log sd, and the probits of the skew and the tail.
    """
    count, z = len(fits), e_step.z.clip(-_MAX_SCORE_Z, _MAX_SCORE_Z)
    family = build_inlier_family((fits.shape_probits + _PROBIT_STEPS).reshape(-1, 2))
    # The family's four fields are skew, tail, offset and stretch.
    all_fields = np.array(list(vars(family).values()))
    *perturbed_fields, fields = all_fields.reshape(4, 3, count).transpose(1, 0, 2)
    mean_score, slopes = SinhArcsinh(*fields[..., None].astype(z.dtype)).slopes(z)
    scores = np.stack([mean_score, mean_score * z - 1, slopes["skew"], slopes["tail"]], axis=1)
    # Chain rule: the offset acts through the mean's score, and the stretch through the log sd's.
    differences = (np.array(perturbed_fields) - fields)[:, [2, 3, 0, 1]]
    jacobian = differences.transpose(2, 0, 1) * _INVERSE_PROBIT_STEP
    jacobian[..., :2] /= -fields[3, :, None, None]
    scores[:, 2:] = jacobian.astype(z.dtype) @ scores
    weighted_scores = scores * e_step.inlier_probability[:, None]
    return weighted_scores @ scores.mT, weighted_scores


def _get_free_parameter_mask(problem: LinearizedProblem, fits: CandidateBatch) -> Array:
    """Mark the parameters that each candidate fits. The rest keep their Normal-inlier values."""
    p, m = problem.Q.shape[1], problem.Z.shape[1]
    is_always_free = np.arange(p + m + 2) < p + (m if problem.is_trend_requested else min(m, 1))
    return is_always_free | fits.is_flexible[:, None]


def _compute_prior_precision(problem: LinearizedProblem, fits: CandidateBatch) -> Array:
    """Compute the precision of a Gaussian approximation to each parameter's prior."""
    flat = np.zeros((len(fits), problem.Q.shape[1] + min(1, problem.Z.shape[1])))
    scales = problem.trend_prior_scales
    trend = compute_t_weight(np.square(fits.trend[:, 1:] / scales), TREND_NU) / scales**2
    skew = 1 + 2 / np.pi * (MAX_SKEW / SKEW_SD) ** 2 * np.exp(-np.square(fits.shape_probits[:, :1]))
    return np.hstack([flat, trend, skew, np.full_like(skew, _TAIL_PRIOR_PRECISION)])


def _evaluate_shape_prior(probits: Array) -> tuple[Array, Array]:
    """Compute the log prior of the skew and tail probits, and its gradient."""
    log_normal = -0.5 * np.square(probits) - LOG_SQRT_TWO_PI
    skew_z = MAX_SKEW / SKEW_SD * (2 * ndtr(probits[:, 0]) - 1)
    log1m_tail = log_ndtr(-probits[:, 1])
    constant = np.log(2 * MAX_SKEW / SKEW_SD * TAIL_PRIOR_BETA) - LOG_SQRT_TWO_PI
    slopes = (
        skew_z * 2 * MAX_SKEW / SKEW_SD * np.exp(log_normal[:, 0]),
        (TAIL_PRIOR_BETA - 1) * np.exp(log_normal[:, 1] - log1m_tail),
    )
    log_prior = (
        log_normal.sum(axis=1) - 0.5 * skew_z**2 + (TAIL_PRIOR_BETA - 1) * log1m_tail + constant
    )
    return log_prior, -probits - np.column_stack(slopes)


def compute_laplace_evidence(
    problem: LinearizedProblem, fits: CandidateBatch, e_step: EStepResult, information: Array
) -> Array:
    """Approximate each candidate's log evidence by Laplace's method, given its outlier densities.

    With ``d`` free parameters it is ``log p(y, theta) + (d log(2 pi) - log det information) / 2``.
    The outlier fraction contributes the log sd of its Beta posterior.
    """
    scales = problem.trend_prior_scales
    trend_log_priors = t_log_pdf(np.square(fits.trend[:, 1:] / scales), TREND_NU) - np.log(scales)
    outliers = e_step.background_probability.sum(axis=1)
    inliers = e_step.inlier_probability.sum(axis=1)
    fraction_sd = np.sqrt((outliers + 1) * (inliers + 1) / (outliers + inliers + 2) ** 3)
    return (
        e_step.log_density @ problem.is_measured
        + trend_log_priors.sum(axis=1) * (fits.is_flexible | problem.is_trend_requested)
        + _evaluate_shape_prior(fits.shape_probits)[0] * fits.is_flexible
        + LOG_SQRT_TWO_PI * _get_free_parameter_mask(problem, fits).sum(axis=1)
        + (problem.inlier_pseudocount - 1) * np.log1p(-fits.outlier_fraction)
        + np.log(fraction_sd)
        - 0.5 * np.linalg.slogdet(information)[1]
    )


def compute_density_penalty(fits: CandidateBatch, e_step: EStepResult) -> Array:
    """Compute the log density that a background density gains by being fitted to its outliers.

    For a free-form density, that is the fitted log likelihood of the component counts minus the
    Dirichlet-multinomial marginal. For a parametric one it is ``log(1 + outlier count)``.
    """
    counts, total = e_step.component_counts, PSEUDOCOUNTS.sum()
    log_marginal = (gammaln(counts + PSEUDOCOUNTS) - gammaln(PSEUDOCOUNTS)).sum(axis=1)
    log_marginal += gammaln(total) - gammaln(total + counts.sum(axis=1))
    free_form_penalty = np.vecdot(counts, np.log(fits.weights)) - log_marginal
    return np.where(fits.is_parametric, np.log1p(counts.sum(axis=1)), free_form_penalty)
