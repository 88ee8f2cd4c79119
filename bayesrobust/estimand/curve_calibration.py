"""Calibration of a nonlinear mean's draws, limited by its curvature and its domain."""

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.estimand.calibration import Calibration
from bayesrobust.estimand.linearization import Linearization
from bayesrobust.numerics.arrays import Array, split_row_blocks, thin_evenly

_MIN_PROBE_COUNT = 200  # draws used to test a strength
_PROBES_PER_COEFFICIENT = 4  # raises that count for curves with many coefficients
_BLOCK_CELLS = 2**18  # draws times rows evaluated at once
_STRENGTH_COUNT = 4  # the strengths tried are 1, 1/2, 1/4, ...
_MAX_CURVE_ERROR = 0.5  # root mean square nonlinearity, in posterior standard deviations


def calibrate_curve(
    posterior: Posterior, calibration: Calibration, beta: Array, model: Linearization
) -> tuple[Array, float]:
    """Return the calibrated draws of ``beta``, and the fraction of the map that was applied.

    A draw that the map would move outside the curve's domain is left unchanged.
    """
    mean, strength = posterior.spec.mean, _find_valid_strength(posterior, calibration, beta, model)
    mapped = calibration.map_draws(mean.coefficients, beta, strength)
    for draws in split_row_blocks(len(beta), max(1, _BLOCK_CELLS // posterior.n)):
        is_valid = np.isfinite(
            mean.compute_deviation({"beta": mapped[draws]}, posterior.columns, {}).sum(axis=1)
        )
        mapped[draws] = np.where(is_valid[:, None], mapped[draws], beta[draws])
    return mapped, strength


def _find_valid_strength(
    posterior: Posterior, calibration: Calibration, beta: Array, model: Linearization
) -> float:
    """Find the largest fraction of the map that keeps the draws on the posterior's ridge.

    An affine map moves draws off a curved ridge. This is detected by regressing the fitted values
    after the map on those before it. Return 0 if the residuals are too large at every strength.
    """
    spec, coefficients = posterior.spec, posterior.spec.mean.coefficients
    beta = thin_evenly(beta, max(_MIN_PROBE_COUNT, _PROBES_PER_COEFFICIENT * coefficients.size))
    is_included = model.X.any(axis=1)
    sqrt_information = np.sqrt(model.information[is_included, None])
    projection = np.linalg.qr(model.X[is_included]).Q * sqrt_information

    def project_curves(beta: Array) -> Array:
        deviations = spec.mean.compute_deviation({"beta": beta}, posterior.columns, {})
        return deviations[:, is_included] @ projection

    before = np.nan_to_num(project_curves(beta), posinf=0, neginf=0)
    predictors = np.column_stack([np.ones(len(before)), before])
    for strength in 0.5 ** np.arange(_STRENGTH_COUNT):
        after = project_curves(calibration.map_draws(coefficients, beta, strength))
        after = np.where(np.isfinite(after), after, before)
        residuals = after - predictors @ np.linalg.lstsq(predictors, after)[0]
        if np.all(residuals.std(axis=0) <= _MAX_CURVE_ERROR * before.std(axis=0)):
            return float(strength)
    return 0.0
