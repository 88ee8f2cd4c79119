"""Initial estimates of the group and smooth effects in the ``sigma`` formula.

The log scale is fitted to fixed residuals by penalized Fisher scoring under a Student-t likelihood,
as in a double hierarchical model (Lee and Nelder 2006). With ``z`` a standardized residual, ``w``
its Student-t weight and ``f = d log(sd) / d log(scale)``, a row's score is ``f * (w * z**2 - 1)``
and its information is ``2 * f**2 * nu / (nu + 3)``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.densities import compute_t_weight
from bayesrobust.numerics.mixed_model import MixedModel
from bayesrobust.numerics.working_model import WorkingRegression, fit_working_model
from bayesrobust.search.candidates.scale_columns import build_log_scale_matrix
from bayesrobust.search.initial.effects import EffectDesign, LinearizedMixedModel
from bayesrobust.search.initial.fits import InitialFits

# Maps each row's change in the log scale to the variance of its residual.
type VarianceFunction = Callable[[Array], Array]

_LOG_SCALE_SPREAD = 0.5  # a typical effect on the log scale, which scales the default priors
_ITERATION_COUNT = 12
_ALTERNATION_COUNT = 2  # fits of the mean, each followed by a fit of the log scale
_ROBUST_NU = 2.0  # while outliers are unknown; the scale's breakdown point is 1 / (nu + 1)
_DIFFERENCE_STEP = 1e-3  # in the log scale
# Lower bound on one factor f of the information. Without it, the step overshoots in rows whose
# variance barely depends on the scale, such as those dominated by yerr.
_MIN_SENSITIVITY = 0.25


@dataclass
class _LogScaleWorkingModel:
    """The arguments of `fit_log_scale`, with the current ``log_scale`` and its linearization."""

    model: MixedModel
    X: Array
    prior_precision: Array
    residuals: Array
    compute_variances: VarianceFunction
    inlier_probability: Array
    nu: float
    log_scale: Array
    y: Array = field(init=False)
    precisions: Array = field(init=False)

    def build_regression(self, iteration: int) -> WorkingRegression:
        nu, variances = self.nu, self.compute_variances(self.log_scale)
        ratios = self.compute_variances(self.log_scale + _DIFFERENCE_STEP) / variances
        sensitivity = np.log(ratios) / (2 * _DIFFERENCE_STEP)
        information = 2 * nu / (nu + 3) * np.maximum(sensitivity, _MIN_SENSITIVITY)
        squares = np.square(self.residuals) / variances
        self.y = self.log_scale + (compute_t_weight(squares, nu) * squares - 1) / information
        self.precisions = information * sensitivity + 1e-12
        weights = self.precisions * self.inlier_probability
        return WorkingRegression(self.X, self.y, weights, self.prior_precision)

    def apply_solution(self, step: Array, regression: WorkingRegression) -> None:
        self.log_scale = self.X @ step + self.model.fitted_effects


def fit_log_scale(
    design: Design,
    residuals: Array,
    compute_variances: VarianceFunction,
    inlier_probability: Array,
    nu: float,
) -> LinearizedMixedModel:
    """Fit the ``sigma`` formula to ``residuals``, and return the model linearized at that fit.

    Its coefficients are an intercept and the formula's slopes, which are centered at zero.
    """
    effect_design = EffectDesign.from_design(design, is_in_scale=True)
    model, log_scale = MixedModel(effect_design.build_blocks(), False), np.zeros(design.n)
    X, prior_sds = build_log_scale_matrix(design, (), scatter=True)
    prior_precision = np.diag(np.append(1.0, prior_sds) ** -2)
    model.initialize_effects(log_scale, _LOG_SCALE_SPREAD)
    working = _LogScaleWorkingModel(
        model, X, prior_precision, residuals, compute_variances, inlier_probability, nu, log_scale
    )
    fit_working_model(model, working, _ITERATION_COUNT)
    y, precisions = working.y, working.precisions
    return LinearizedMixedModel(
        effect_design, model, X, y, precisions, inlier_probability, _LOG_SCALE_SPREAD, variance=0.0
    )


def build_additive_variance(design: Design, fit: InitialFit, floor: float) -> VarianceFunction:
    """Build the variance function of additive noise, about a scatter of ``fit.scale``."""
    scatter = fit.scale * design.relative_sds
    error_variances = 0.0 if design.yerr is None else np.square(design.yerr)
    return lambda log_scale: np.square(scatter * np.exp(log_scale)) + floor**2 + error_variances


def estimate_scale_weights(
    design: Design, fit_mean: Callable[[Design], InitialFits]
) -> tuple[Array, Array]:
    """Alternate robust fits of the mean and of the log scale, and return two precision weights.

    The first is for the whole ``sigma`` formula, and the second for its random effects alone.
    """
    weights = np.ones(design.n)
    for _ in range(_ALTERNATION_COUNT):
        fits = fit_mean(multiply_weights(design, weights))
        compute_variances = build_additive_variance(design, fits.best, fits.scale_floor)
        linearized = fit_log_scale(
            design, fits.best.residuals, compute_variances, 1.0 * fits.is_measured, _ROBUST_NU
        )
        effects = linearized.model.fitted_effects
        weights = np.exp(-2 * (linearized.jacobian @ linearized.model.coefficient_step + effects))
    return weights, np.exp(-2 * effects)


def multiply_weights(design: Design, weights: Array) -> Design:
    """Return ``design`` with its precision weights multiplied by ``weights``."""
    return replace(design, weights=weights if design.weights is None else weights * design.weights)
