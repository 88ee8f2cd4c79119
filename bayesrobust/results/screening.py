"""Outlier probabilities and predictive densities of new rows under an existing fit."""

import numpy as np
import pandas as pd

from bayesrobust.errors import InputError
from bayesrobust.model.columns import take_rows
from bayesrobust.model.spec import RowKind
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.importance import log_sum_exp
from bayesrobust.results.prediction import Predictor
from bayesrobust.results.simulation import DrawBudget

_BUDGET = DrawBudget(max_cells=4_000_000, min_draws=100)


def screen_new_rows(
    predictor: Predictor, draws: Array, noise_draws: Array, fitted_row_count: int
) -> pd.DataFrame:
    """Build the table of `Fit.screen`.

    ``draws`` give the fitted values, and ``noise_draws`` the outlier probabilities.
    """
    design, spec = predictor.design, predictor.spec
    if design.n and np.isnan(design.y).all():
        raise InputError(f"screen needs the response, {design.response}, in the new rows.")
    if not spec.likelihood.is_additive:
        spec.likelihood.inlier_family.validate_response(design)
    fitted = np.empty(design.n)
    for rows, values, columns in predictor.iter_blocks(_BUDGET.thin_draws(draws, design.n)):
        eta = columns["baseline"] + spec.compute_moments(values, columns).mean
        fitted[rows] = spec.compute_mean_response(values, columns, eta).mean(axis=0)
    scores = score_new_rows(predictor, noise_draws, fitted_row_count)
    probability, log_density = np.where(np.isnan(design.y), np.nan, scores)
    columns = {
        "fitted": fitted,
        "residual": design.y_per_trial - fitted,
        "outlier_probability": probability,
        "log_density": log_density,
    }
    return pd.DataFrame(
        {k: design.to_row_series(v, k).array for k, v in columns.items()}, design.index
    )


def score_new_rows(
    predictor: Predictor, noise_draws: Array, fitted_row_count: int
) -> tuple[Array, Array]:
    """Compute each new row's outlier probability and log posterior predictive density."""
    design = predictor.design
    sides = np.zeros(design.n, int) if design.censored is None else design.censored
    probability, log_predictive = np.empty((2, design.n))
    for rows, values, columns in predictor.iter_blocks(_BUDGET.thin_draws(noise_draws, design.n)):
        for side in np.unique(sides[rows]).tolist():
            side_columns = take_rows(columns, sides[rows] == side)
            block = predictor.build_row_block(values, side_columns, RowKind(side))
            log_density, position = block.build_density().log_density(), side_columns["position"]
            log_predictive[position] = log_sum_exp(log_density.T) - np.log(len(log_density))
            # Under a mixture, importance weights condition the draws on the new row.
            is_mixture = len(block.components) > 1
            weights = np.exp(log_density - log_density.max(axis=0)) if is_mixture else None
            probability[position] = np.average(
                block.compute_outlier_probability(fitted_row_count), axis=0, weights=weights
            )
    return probability.clip(0, 1), log_predictive
