"""The maximum a posteriori (MAP) estimate."""

from dataclasses import dataclass

import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.estimand.inlier_model import compute_inlier_weights, fit_inlier_model
from bayesrobust.inference.newton import Mode
from bayesrobust.results.fitted import compute_fitted_response

MAP_TOLERANCE = 1e-9  # convergence tolerance of the optimizer, in log density


@dataclass(frozen=True)
class MapFit:
    """The MAP estimate: the maximum of the posterior mode with the largest mass.

    Returned by `Model.map`.

    Attributes
    ----------
    params : Series
        The coefficients. By default they come from the inlier model: a fit with no outlier
        component, in which each row is weighted by its inlier probability.
    values : Series
        Every parameter of the noise model, in the order that `Model.log_posterior` takes.
    residuals : Series
        The response minus its expected value at ``params``, by row; for a binomial, per trial.
    outlier_probability : Series
        Each row's outlier probability at ``values``.
    log_posterior : float
        `Model.log_posterior` at ``values``.
    converged : bool
        Whether the optimizer converged.
    """

    params: pd.Series
    values: pd.Series
    residuals: pd.Series
    outlier_probability: pd.Series
    log_posterior: float
    converged: bool

    def __repr__(self) -> str:
        prefix = "" if self.converged else "NOT CONVERGED: "
        table = self.values.to_string(max_rows=40)
        return f"{prefix}MAP fit, log posterior {self.log_posterior:.2f}\n{table}"


def build_map_fit(posterior: Posterior, mode: Mode) -> MapFit:
    spec, design, theta = posterior.spec, posterior.design, mode.theta[None]
    constrained = spec.layout.to_constrained(theta)
    values = pd.Series(constrained[0], spec.get_labels(design), name="map")
    probability = posterior.compute_outlier_probability(theta)
    reported_model, reported_point = posterior, constrained
    if spec.needs_inlier_model:
        weights = compute_inlier_weights(probability)
        reported_model, modes = fit_inlier_model(posterior, constrained[0], weights, MAP_TOLERANCE)
        reported_point = reported_model.layout.to_constrained(modes[0].theta[None])
    residuals = design.y_per_trial - compute_fitted_response(reported_model, reported_point)
    return MapFit(
        params=pd.Series(
            reported_model.layout.split_values(reported_point[0])["beta"],
            spec.coefficient_names,
            name="map",
        ),
        values=values,
        residuals=design.to_row_series(residuals, "residual"),
        outlier_probability=design.to_row_series(probability, "outlier_probability"),
        log_posterior=float(posterior.constrained_log_density(constrained)[0]),
        converged=mode.has_converged,
    )
