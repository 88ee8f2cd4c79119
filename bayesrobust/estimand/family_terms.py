"""Sandwich calibration of the thresholds of an ordinal model, and of the ``zero=`` formula."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from bayesrobust.backends.posterior import Posterior
from bayesrobust.estimand.calibration import Calibration
from bayesrobust.estimand.linearization import Linearization
from bayesrobust.model.family_terms import ThresholdTerm, ZeroFormula
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise.two_part import TwoPartFamily
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array
from bayesrobust.results.fitted import compute_fitted_family


def calibrate_ordinal_model(
    posterior: Posterior, model: Linearization, values: Values, label_covariance: Array | None
) -> Values:
    """Calibrate the coefficients jointly with the anchor threshold. The gaps are unchanged."""
    (thresholds,) = (t.thresholds for t in posterior.spec.terms if isinstance(t, ThresholdTerm))
    slopes, threshold_draws = posterior.spec.mean.coefficients, values[thresholds.name]
    anchor = threshold_draws[:, [thresholds.anchor]]
    coefficients = replace(
        slopes,
        priors=(*slopes.priors, thresholds.prior),
        scale_matrix=block_diag(slopes.scale_matrix, 1.0),
    )
    draws = np.hstack([values["beta"], anchor])
    calibration = Calibration.from_linearization(
        posterior, coefficients, model, draws, label_covariance
    )
    mapped = calibration.map_draws(coefficients, draws)
    return {"beta": mapped[:, :-1], thresholds.name: threshold_draws + mapped[:, -1:] - anchor}


def calibrate_zero_formula(
    posterior: Posterior, draws: Array, values: Values, inlier_probability: Array
) -> Values:
    """Calibrate the ``zero`` coefficients in ``values``, if the model has them.

    The model is linearized at the mean of the constrained ``draws``. The formula has no group
    effects, so a grouping factor of the mean counts as a cluster.
    """
    design, likelihood = posterior.design, posterior.spec.likelihood
    formulas = [term for term in posterior.spec.terms if isinstance(term, ZeroFormula)]
    if not formulas or not isinstance(likelihood, GlmLikelihood):
        return {}
    coefficients = formulas[0].coefficients
    family, eta = compute_fitted_family(posterior, likelihood, draws)
    assert isinstance(family, TwoPartFamily)
    score, information = family.compute_zero_score_and_information(design.y, eta)
    score, information = (x * posterior.precision_weights for x in (score, information + 1e-30))
    X = design.zero_X @ coefficients.scale_matrix
    X *= np.sqrt(inlier_probability * information)[:, None]
    residuals = np.where(inlier_probability > 0, score / np.sqrt(information), 0.0)
    cluster = design.cluster
    if cluster is None:
        cluster = min((group.codes for group in design.groups), key=np.max, default=None)
    model = Linearization(X, residuals, information, np.ones(design.n), [], cluster)
    zero_draws = values[coefficients.name]
    calibration = Calibration.from_linearization(posterior, coefficients, model, zero_draws, None)
    return {coefficients.name: calibration.map_draws(coefficients, zero_draws)}
