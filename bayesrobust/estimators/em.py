"""Maximum likelihood by EM, for Student-t errors and for a Normal plus uniform mixture."""

import numpy as np
from scipy.special import zeta

from bayesrobust.estimators.losses import NormalUniformLoss, StudentTLoss
from bayesrobust.estimators.options import EstimatorOptions
from bayesrobust.estimators.problem import (
    REJECTION_DISTANCE,
    RegressionProblem,
    Solution,
    compute_rms,
)
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import compute_t_nu_gradient
from bayesrobust.numerics.mixture_em import NormalUniformEm
from bayesrobust.numerics.scale import compute_mad, compute_robust_scale, median

INITIAL_NU = 4.0  # the starting value of the Student-t degrees of freedom
_MIN_NU, _MAX_NU = 0.5, 200.0  # bounds on their estimate
# Student's t expects extreme values, so only responses beyond this many robust sds, such as
# missing-value codes, are excluded from the estimates of the scale and nu.
_PLACEHOLDER_DISTANCE = 1000.0


class StudentTWeights:
    """A weight function for one fit: update the scale and nu unless fixed, then run the E-step."""

    def __init__(
        self, problem: RegressionProblem, options: EstimatorOptions, residuals: Array
    ) -> None:
        self._options, self._scale_floor = options, problem.scale_floor
        self._is_included = problem.find_non_gross_rows(_PLACEHOLDER_DISTANCE)
        # Below p / (n - p), the likelihood is unbounded at any fit through p rows.
        unbounded_below = problem.rank / max(problem.n - problem.rank, 1)
        self._min_nu = min(max(_MIN_NU, 2 * unbounded_below), _MAX_NU)
        self.nu = options.nu or max(INITIAL_NU, self._min_nu)
        self.scale = options.scale or max(
            compute_rms(residuals[self._is_included], self._is_included.sum()), self._scale_floor
        )

    def __call__(self, residuals: Array) -> tuple[Array, Array]:
        included = residuals[0, self._is_included]
        if self._options.scale is None:
            u = included / self.scale
            weights = StudentTLoss(self.nu).weight(u)
            # Dividing by the weights' sum, not n, has the same fixed point and converges faster.
            self.scale = max(
                self.scale * np.sqrt((weights * u) @ u / weights.sum()), self._scale_floor
            )
        if self._options.nu is None:
            self._update_nu((included / self.scale) ** 2)
        return StudentTLoss(self.nu).weight(residuals / self.scale), np.array([self.scale])

    def _update_nu(self, squares: Array) -> None:
        """Take one Newton step in log nu on the observed likelihood (Liu and Rubin's ECME)."""
        nu = self.nu
        score_term = (squares - 1) / (nu + squares)
        score = 2 * np.mean(compute_t_nu_gradient(squares, nu))
        curvature = (zeta(2, nu / 2) - zeta(2, (nu + 1) / 2)) / 2
        curvature -= np.mean((squares / nu - score_term) / (nu + squares))
        step = score / max(nu * curvature, 2 * abs(score), 1e-300)
        self.nu = float(np.clip(nu * np.exp(step), self._min_nu, _MAX_NU))


def fit_student_t(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    start = problem.compute_start(options)
    em = StudentTWeights(problem, options, problem.y - problem.Q @ start[0])
    result = problem.run_irls(start, em, options)
    # With few degrees of freedom the scale of a t is well below the sd of the inliers.
    limit = REJECTION_DISTANCE * max(em.scale, float(compute_mad(result.residuals[0])))
    return Solution(result, StudentTLoss(em.nu), {"nu": em.nu}, abs(result.residuals[0]) > limit)


def fit_mixture(problem: RegressionProblem, options: EstimatorOptions) -> Solution:
    start = problem.compute_start(options)
    # One gross error would widen the uniform until the Normal absorbed every other outlier.
    is_included = problem.find_non_gross_rows()
    response_range = np.ptp(problem.response[is_included]) or compute_robust_scale(problem.response)
    width = response_range / problem.median_error_bar
    residuals = (problem.y - problem.Q @ start[0])[is_included]
    deviation = compute_rms(residuals - residuals.mean(), len(residuals))
    # If the residuals share a large offset, the initial scale must cover it.
    scale = options.scale or max(deviation, abs(float(median(residuals))))
    em = (_FixedScaleEm if options.scale else NormalUniformEm)(
        np.array([scale]),
        np.array([options.inlier_share]),
        width,
        options.scale or problem.scale_floor,
        row_mask=is_included[None],
    )
    result = problem.run_irls(start, em, options)
    normal_peak, uniform_density = em.compute_densities(np.zeros((1, 1)))
    tuning = {"inlier_share": float(em.inlier_fraction[0])}
    return Solution(
        result,
        NormalUniformLoss((uniform_density / normal_peak).item()),
        tuning,
        result.weights[0] < 0.5,
    )


class _FixedScaleEm(NormalUniformEm):
    def run_m_step(self, residuals: Array, responsibility: Array) -> None:
        fixed_scale = self.scale
        super().run_m_step(residuals, responsibility)
        self.scale = fixed_scale
