"""Maximum likelihood over all parameters at once, for families that are not textbook GLMs."""

from dataclasses import replace

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import Design
from bayesrobust.estimators.fit_summary import FitSummary
from bayesrobust.model.parameters import Values
from bayesrobust.model.plain_spec import build_plain_spec
from bayesrobust.model.spec import Spec
from bayesrobust.model.terms.effects import PooledTerm
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.sandwich import MAX_DEGREES_OF_FREEDOM

# Both are in posterior standard deviations.
_DIFFERENCE_STEP, _GRADIENT_TOLERANCE = 1e-3, 1e-3
_MAX_ITERATIONS = 100


def fit_joint_maximum_likelihood(design: Design, spec: Spec, draws: Values) -> FitSummary:
    """Maximize the likelihood of ``spec`` without outliers, groups or smooths.

    The posterior ``draws`` give the start and the units. Standard errors are from the observed
    information, or with ``design.cluster`` from the sandwich (Liang and Zeger 1986).
    """
    from scipy.optimize import minimize

    posterior = Posterior(design, _build_fixed_effects_spec(spec))
    layout, prior = posterior.layout, posterior.select_rows(np.empty(0, int))
    theta = layout.to_theta(layout.concatenate_values(draws))
    origin, units = np.median(theta, axis=0), theta.std(axis=0)
    steps = _DIFFERENCE_STEP * np.eye(layout.size)

    def compute_loss(z: Array) -> tuple[Array, Array]:
        """Compute minus the log likelihood and its gradient, for each row of ``z``."""
        (log_posterior, gradient), (log_prior, prior_gradient) = (
            model.compute_value_and_gradient(origin + units * z) for model in (posterior, prior)
        )
        return log_prior - log_posterior, (prior_gradient - gradient) * units

    def compute_information(z: Array) -> Array:
        slopes = (compute_loss(z + steps)[1] - compute_loss(z - steps)[1]) / (2 * _DIFFERENCE_STEP)
        return (slopes + slopes.T) / 2

    def compute_beta(z: Array) -> Array:
        return layout.constrain(origin + units * z)[0]["beta"]

    def compute_row_log_densities(z: Array) -> Array:
        return posterior.evaluate_all_rows(
            origin + units * z, lambda block: block.build_density().log_density()
        )

    solution = minimize(
        lambda z: tuple(part[0] for part in compute_loss(z[None])),
        np.zeros(layout.size),
        method="trust-exact",
        jac=True,
        hess=compute_information,
        options={"gtol": _GRADIENT_TOLERANCE, "maxiter": _MAX_ITERATIONS},
    )
    z, degrees_of_freedom = solution.x, MAX_DEGREES_OF_FREEDOM
    covariance = np.linalg.pinv(compute_information(z), hermitian=True)
    if (cluster := design.cluster) is not None:
        changes = compute_row_log_densities(z + steps) - compute_row_log_densities(z - steps)
        scores = np.array([np.bincount(cluster, row) for row in changes]) / (2 * _DIFFERENCE_STEP)
        influences, degrees_of_freedom = covariance @ scores, len(np.unique(cluster)) - 1
        covariance = influences @ influences.T * (1 + 1 / degrees_of_freedom)
    estimates = compute_beta(z[None])[0]
    jacobian = (compute_beta(z + steps) - estimates).T / _DIFFERENCE_STEP
    return FitSummary.from_standard_errors(
        estimates,
        np.sqrt(np.abs(np.vecdot(jacobian @ covariance, jacobian))),
        np.zeros(design.n, bool),
        bool(solution.success),
        degrees_of_freedom,
    )


def _build_fixed_effects_spec(spec: Spec) -> Spec:
    coefficients = replace(spec.mean.coefficients, scaling=None)
    plain = build_plain_spec(spec, is_censored=False)
    return replace(
        plain,
        mean=replace(spec.mean, coefficients=coefficients),
        terms=tuple(term for term in plain.terms if not isinstance(term, PooledTerm)),
        is_calibrated=False,
    )
