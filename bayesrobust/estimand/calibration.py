"""The affine map that gives draws of the coefficients their sandwich covariance.

With information matrix ``H``, score covariance ``S`` and prior precision ``P``, the posterior
precision ``H + P`` becomes ``H S⁻¹ H + P`` (Müller 2013). The prior thus keeps its weight relative
to the calibrated likelihood, and a vague prior has no effect.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.estimand.covariance import estimate_covariance_ratio, take_larger_covariance
from bayesrobust.estimand.linearization import Linearization
from bayesrobust.model.parameters import Coefficients
from bayesrobust.numerics.arrays import Array

# A direction is calibrated only if the likelihood gives more than this fraction of its precision.
_MIN_DATA_FRACTION = 1e-3
_PRIOR_STEP = 1e-2  # finite-difference step, in posterior standard deviations
_BOUNDARY_VALUE = 8  # replaces the infinite unconstrained value of a draw that lies on a bound


@dataclass(frozen=True)
class Calibration:
    """The map ``beta -> beta + matrix @ (beta - mean(beta)) + shift``.

    ``sd_ratios`` are the factors by which it multiplies the coefficients' standard deviations.
    """

    matrix: Array
    shift: Array
    sd_ratios: Array

    @classmethod
    def from_linearization(
        cls,
        posterior: Posterior,
        coefficients: Coefficients,
        model: Linearization,
        beta: Array,
        label_covariance: Array | None,
    ) -> Self:
        """Compute the map for the draws ``beta`` of ``coefficients``, of shape (draws, p).

        ``label_covariance`` is the score covariance added by the uncertainty of the outlier labels,
        or None if the draws already include that uncertainty.
        """
        design = posterior.design
        prior_gradients, prior_curvatures = _differentiate_priors(coefficients, beta)
        scale_matrix = coefficients.scale_matrix
        prior_precision = (scale_matrix.T * prior_curvatures) @ scale_matrix
        information = sum((term.X.T @ term.X for term in model.effects), model.X.T @ model.X)

        all_axes, data_fractions = _diagonalize_jointly(information, prior_precision)
        if not (is_informed := data_fractions > _MIN_DATA_FRACTION).any():
            return cls(
                np.zeros_like(all_axes), np.zeros(len(data_fractions)), np.ones(len(data_fractions))
            )
        # In ``basis``, H is ``diag(sqrt_information**2)`` and P is ``I - H``.
        basis, sqrt_information = all_axes[:, is_informed], np.sqrt(data_fractions[is_informed])
        whitening, identity = basis / sqrt_information, np.eye(len(sqrt_information))
        has_link = not posterior.spec.likelihood.is_additive
        ratio = estimate_covariance_ratio(model, whitening, model.cluster, has_link)
        if design.yerr is not None:  # small residuals must not reduce the variance stated by yerr
            ratio = take_larger_covariance(ratio, identity)
        if label_covariance is not None:
            ratio = ratio + whitening.T @ label_covariance @ whitening

        calibrated = sqrt_information[:, None] * np.linalg.inv(ratio)
        eigenvalues, eigenvectors = np.linalg.eigh(
            calibrated * sqrt_information + np.diag((1 - sqrt_information**2).clip(0))
        )
        # The symmetric square root of the calibrated covariance.
        factor = (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T
        to_coefficients = scale_matrix @ basis
        # At the posterior's centre, the likelihood's score is minus the log prior's gradient.
        score = -prior_gradients @ to_coefficients
        shift = factor @ factor @ (calibrated @ (score / sqrt_information) - score)
        from_coefficients = (
            basis.T @ (information + prior_precision) @ coefficients.inverse_scale_matrix
        )
        return cls(
            to_coefficients @ (factor - identity) @ from_coefficients,
            to_coefficients @ shift,
            _compute_sd_ratios(scale_matrix @ all_axes, is_informed, factor),
        )

    def map_draws(self, coefficients: Coefficients, beta: Array, strength: float = 1.0) -> Array:
        """Apply the fraction ``strength`` of the map to the draws ``beta``.

        A bounded coefficient is mapped on its unconstrained scale.
        """
        unconstrained, jacobians = beta.copy(), np.ones(beta.shape[1])
        bounded = [(j, prior) for j, prior in enumerate(coefficients.priors) if prior.is_bounded]
        for j, prior in bounded:
            unconstrained[:, j] = np.nan_to_num(
                prior.unconstrain(beta[:, j]), posinf=_BOUNDARY_VALUE, neginf=-_BOUNDARY_VALUE
            )
            jacobians[j] = np.exp(prior.constrain(unconstrained[:, j].mean(keepdims=True))[1][0])
            jacobians[j] *= -1 if prior.lower == -np.inf else 1
        deviations = (unconstrained - unconstrained.mean(axis=0)) * jacobians
        unconstrained += strength * (deviations @ self.matrix.T + self.shift) / jacobians
        for j, prior in bounded:
            unconstrained[:, j] = prior.constrain(unconstrained[:, j])[0]
        return unconstrained


def _diagonalize_jointly(information: Array, prior_precision: Array) -> tuple[Array, Array]:
    """Diagonalize ``information`` and ``prior_precision`` simultaneously.

    Return axes in which their sum is the identity, and the diagonal of ``information`` in them.
    """
    eigenvalues, axes = np.linalg.eigh(information + prior_precision)
    whitening = axes / np.sqrt(np.maximum(eigenvalues, 1e-14 * eigenvalues.max(initial=0) + 1e-300))
    data_fractions, axes = np.linalg.eigh(whitening.T @ information @ whitening)
    return whitening @ axes, data_fractions


def _compute_sd_ratios(axes: Array, is_informed: Array, factor: Array) -> Array:
    """Compute each coefficient's standard deviation after calibration over that before it.

    ``axes`` is a square root of the covariance, and ``factor`` maps its ``is_informed`` columns.
    """
    before = axes / np.abs(axes).max(axis=1, keepdims=True)
    after = before.copy()
    after[:, is_informed] = before[:, is_informed] @ factor
    return np.linalg.norm(after, axis=1) / np.linalg.norm(before, axis=1)


def _differentiate_priors(coefficients: Coefficients, beta: Array) -> tuple[Array, Array]:
    """Compute each log prior's gradient and curvature at the median of the draws.

    The curvature is the negated second derivative, clipped below at 0.
    """
    centres, sds = np.median(beta, axis=0), beta.std(axis=0)
    gradients, curvatures = np.zeros((2, len(centres)))
    for j, (prior, centre) in enumerate(zip(coefficients.priors, centres, strict=True)):
        step = _PRIOR_STEP * min(sds[j], centre - prior.lower, prior.upper - centre)
        if step > 0:
            below, middle, above = prior.log_density(centre + step * np.array([-1.0, 0.0, 1.0]))
            gradients[j] = (above - below) / (2 * step)
            curvatures[j] = max(2 * middle - above - below, 0.0) / step**2
    return gradients, curvatures
