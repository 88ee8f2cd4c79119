"""Metrics for one real dataset. No reference value depends on the method under evaluation.

Each `measure_*` function takes a method from `benchmarks/methods.py` and a problem, and returns a
dict of metrics. Its keys are the column names of the saved CSV files.
"""

import zlib
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.methods import fit_classical

SAMPLE_ROW_COUNT, SAMPLE_GROUP_COUNT = 300, 40
MAX_GROUP_ROWS = 8
CONTAMINATIONS = ("scattered", "on one side", "8 sds out in x")
# Thresholds of `is_identified` for GLMs.
_MIN_EVENTS_PER_TERM = 10
_MAX_STANDARDIZED_ERROR = 10  # a coefficient's standard error times the sd of its column


def _create_rng(problem):
    return np.random.default_rng(zlib.crc32(problem.name.encode()))


def measure_flags(method, problem):
    estimate = method(problem)
    fraction = estimate.is_flagged.mean()
    return {
        "over 10% of rows flagged": fraction > 0.1,
        "over 25% flagged": fraction > 0.25,
        "no caution, where at most 10% are flagged": (
            not estimate.cautions if fraction <= 0.1 else np.nan
        ),
        "converged": estimate.converged,
    }


def measure_level_means(method, problem):
    """Compare each level's fitted mean in `y ~ f` with the mean of its unflagged rows."""
    estimate, data = method(problem), problem.data
    fitted = pd.Series(problem.X @ estimate.coefficients).groupby(data.f).mean()
    inliers = data.y[~estimate.is_flagged].groupby(data.f)
    # A level whose inliers are all equal has no standard error, so the pooled one is the minimum.
    pooled_error = (data.y - inliers.transform("mean")).std() / np.sqrt(len(data))
    distances = (fitted - inliers.mean()).abs() / np.fmax(inliers.sem(), pooled_error)
    return {"every level within one standard error": bool((distances <= 1).all())}


def _draw_sample(population, rng):
    """Resample rows with replacement or, for grouped data, whole groups with new labels."""
    data = population.data
    if "g" not in data:
        return population.with_data(data.iloc[rng.integers(len(data), size=SAMPLE_ROW_COUNT)])
    groups = [rows for _, rows in data.groupby("g")]
    group_indices = rng.integers(len(groups), size=SAMPLE_GROUP_COUNT)
    return population.with_data(
        pd.concat(groups[k].assign(g=j) for j, k in enumerate(group_indices))
    )


def is_identified(problem):
    """Return whether the classical fit is finite and inexact and, for a GLM, has enough events."""
    if not problem.has_full_rank or problem.data.y.nunique() < 2:
        return False
    if "g" in problem.data:
        return problem.data.groupby("g").y.std().max() > 0
    X, y = problem.X, problem.data.y
    if problem.family == "gaussian":
        return np.std(y - X @ fit_classical(problem).coefficients) > 1e-8 * y.std()
    event_count = min((y > 0).sum(), len(y) if problem.family == "poisson" else (y == 0).sum())
    if event_count < _MIN_EVENTS_PER_TERM * (X.shape[1] - 1):
        return False
    try:
        errors = fit_classical(problem, robust_errors=False).standard_errors * X.std(axis=0)
    except ValueError:  # statsmodels' iterations diverged
        return False
    return errors.max() < _MAX_STANDARDIZED_ERROR


def measure_coverage(method, population, sample_count):
    """Fit samples from a large dataset, taking its full classical fit as the truth.

    Errors are in units of the standard errors of the classical fit to the same sample.
    """
    rng, truth = _create_rng(population), fit_classical(population).coefficients
    is_covered, errors = [], []
    for _ in range(sample_count):
        sample = _draw_sample(population, rng)
        if sample.X.shape[1] == len(truth) and is_identified(sample):
            estimate = method(sample)
            is_covered.append(estimate.is_covered(truth)[1:])
            errors.append((estimate.coefficients - truth) / fit_classical(sample).standard_errors)
    if not is_covered:
        return {}
    return {"coverage": np.mean(is_covered), "mean error": np.abs(errors)[:, 1:].mean()}


def measure_placebo(method, problem, sample_count):
    """Add a random predictor, constant within any group, whose true coefficient is zero."""
    if not is_identified(problem):
        return {}
    rng, data, is_covered, errors = _create_rng(problem), problem.data, [], []
    codes = pd.factorize(data.g)[0] if "g" in data else np.arange(len(data))
    for _ in range(sample_count):
        placebo = rng.normal(size=codes.max() + 1)[codes]
        sample = replace(problem, data=data.assign(z=placebo), terms=("z", *problem.terms))
        estimate = method(sample)
        is_covered.append(estimate.is_covered(0.0)[1])
        errors.append(abs(estimate.coefficients[1]) / fit_classical(sample).standard_errors[1])
    return {"coverage": np.mean(is_covered), "mean error": np.mean(errors)}


def measure_distance_from_ml(method, problem):
    if not is_identified(problem):
        return {}
    classical = fit_classical(problem, robust_errors=False)
    distances = (method(problem).coefficients - classical.coefficients) / classical.standard_errors
    return {"a coefficient over one standard error away": np.abs(distances).max() > 1}


def plant_errors(problem, contamination, rng):
    """Append 10% more rows, each 10 to 20 residual sds from the least-squares fit."""
    data, coefficients = problem.data, fit_classical(problem).coefficients
    residual_sd = np.std(data.y - problem.X @ coefficients, ddof=len(coefficients))
    outlier_count = round(len(data) / 10)
    outliers = data.iloc[rng.integers(len(data), size=outlier_count)].copy()
    signs = rng.choice([-1, 1], outlier_count if contamination == "scattered" else 1)
    if contamination == "8 sds out in x":
        outliers["x1"] = data.x1.mean() + data.x1.std() * rng.normal(8, 0.3, outlier_count)
    fitted = problem.with_data(outliers).X @ coefficients
    outliers["y"] = fitted + signs * rng.uniform(10, 20, outlier_count) * residual_sd
    return problem.with_data(pd.concat([data, outliers]))


def measure_planted_errors(method, problem):
    """Measure the recall of added outliers, and whether a slope shifts by over one standard error.

    The standard errors are those of least squares on the original data.
    """
    rng, original_fit, metrics = _create_rng(problem), method(problem), {}
    errors = fit_classical(problem, robust_errors=False).standard_errors
    for contamination in CONTAMINATIONS:
        contaminated_fit = method(plant_errors(problem, contamination, rng))
        shifts = np.abs(contaminated_fit.coefficients - original_fit.coefficients) / errors
        metrics[f"found, {contamination}"] = contaminated_fit.is_flagged[len(problem.data) :].mean()
        metrics[f"fits that move, {contamination}"] = shifts[1:].max() > 1
    return metrics
