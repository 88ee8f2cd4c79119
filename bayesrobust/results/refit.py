"""The exact leave-one-out predictive density of a row, by refitting without it."""

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.evidence import estimate_log_normalizer
from bayesrobust.inference.metric import DenseMetric, Ellipsoid
from bayesrobust.inference.modes import find_modes
from bayesrobust.inference.samplers.dispatch import sample_posterior
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.importance import estimate_bridge_log_ratio, log_sum_exp
from bayesrobust.progress import Progress
from bayesrobust.results.result import Result
from bayesrobust.results.simulation import RandomStream

# Standard errors of the log density. Above the target, the two evidences are also estimated
# separately; from the maximum, the estimate is discarded.
_TARGET_ERROR, _MAX_ERROR = 0.05, 0.5
_START_DRAW_COUNT = 4  # draws of the full fit that are added to the refit's starting points
_MIN_DRAWS_PER_DIMENSION = 8  # needed to estimate an evidence
_HAT_VALUE_TOLERANCE = 1e-8  # allows for rounding error


def compute_pointwise_log_likelihood(posterior: Posterior, theta: Array, rows: Array) -> Array:
    """Compute the log likelihood of ``rows`` (in increasing order), with shape (rows, draws)."""
    table = posterior.evaluate_rows(theta, rows, lambda block: block.build_density().log_density())
    return np.ascontiguousarray(table.T)


def compute_hat_values(fit: Result) -> Array:
    """Compute the diagonal of the hat matrix; for a curve, that of its Jacobian."""
    Q = fit.spec.mean.build_basis(fit.design).Q
    return np.vecdot(Q @ np.linalg.pinv(Q.T @ Q), Q)


def compute_unit_leverage_mask(fit: Result) -> Array:
    """Mark the rows with hat value 1, such as the only row of a factor's level."""
    return compute_hat_values(fit) > 1 - _HAT_VALUE_TOLERANCE


def compute_exact_loo_log_density(fit: Result, starts: Array, row: int) -> float:
    """Estimate log p(y_i | y_-i) for i = ``row``, or return NaN if the estimate is unreliable.

    p(y_i | y_-i) = p(y) / p(y_-i), a ratio of evidences that is estimated by bridge sampling.
    Averaging the row's likelihood over the refit's draws would be inaccurate for an extreme
    outlier, because that average is dominated by the tail of the refit's posterior.
    """
    other_rows = np.delete(np.arange(fit.design.n), row)
    has_flat_prior = any(prior.startswith("Flat") for prior in fit.spec.priors.values())
    if has_flat_prior and compute_unit_leverage_mask(fit)[row]:
        return np.nan  # without the row the posterior may be improper
    reduced = fit.posterior.select_rows(other_rows)
    seed = int(RandomStream.ROW_REFIT.create_rng(fit.seed, row).integers(2**32))
    # Omitting the row may favour a mode that has negligible mass in the full posterior.
    modes = find_modes(reduced, np.vstack([starts, thin_evenly(fit.theta, _START_DRAW_COUNT)]))
    run = sample_posterior(reduced, modes, np.random.default_rng(seed), Progress(False))
    if not run.has_converged:
        return np.nan
    theta = run.draws.theta.reshape(-1, reduced.ndim)

    single_row, prior = (fit.posterior.select_rows(np.array(rows, int)) for rows in ([row], []))
    full_log_ratios, refit_log_ratios = (
        single_row.log_density(t) - prior.log_density(t) for t in (fit.theta, theta)
    )
    density, error = estimate_bridge_log_ratio(full_log_ratios, refit_log_ratios)
    if error > _TARGET_ERROR:  # the two posteriors hardly overlap
        rng = np.random.default_rng(seed)
        full_evidence, full_error = _estimate_log_evidence(fit.posterior, fit.theta, rng)
        reduced_evidence, reduced_error = _estimate_log_evidence(reduced, theta, rng)
        if (evidence_error := float(np.hypot(full_error, reduced_error))) < error:
            density, error = full_evidence - reduced_evidence, evidence_error
    if fit.design.xerr:  # condition on the row's measured x, so that only y is predicted
        y_log_density = compute_pointwise_log_likelihood(fit.posterior, theta, np.array([row]))[0]
        x_log_density = refit_log_ratios - y_log_density
        density -= float(log_sum_exp(x_log_density) - np.log(len(x_log_density)))
    return density if error < _MAX_ERROR else np.nan


def _estimate_log_evidence(
    posterior: Posterior, theta: Array, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the log evidence and its standard error, which is infinite with too few draws."""
    if len(theta) < _MIN_DRAWS_PER_DIMENSION * posterior.ndim:
        return 0.0, np.inf
    centre = theta.mean(axis=0)
    covariance_root = np.linalg.qr(theta - centre, mode="r").T / np.sqrt(len(theta))
    ellipsoid = Ellipsoid(centre, DenseMetric(covariance_root))
    return estimate_log_normalizer(
        posterior.log_density, theta, posterior.log_density(theta), ellipsoid, rng
    )
