"""Reduced versions of the calibration studies, and the coverage of predictive bands."""

import numpy as np
import pandas as pd
import pytest

import bayesrobust as br
from benchmarks.calibration import (
    MODELS,
    compute_reliability_table,
    run_sbc,
    simulate_overlapping_cases,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_simulation_based_calibration_ranks_are_uniform(name):
    assert run_sbc(name, 60).min() > 0.001


@pytest.mark.slow
def test_outlier_probabilities_match_observed_frequencies():
    table = compute_reliability_table(simulate_overlapping_cases, 6)
    standard_errors = np.sqrt(
        table["mean_probability"] * (1 - table["mean_probability"]) / table["rows"]
    )
    assert np.all(
        np.abs(table["mean_probability"] - table["outlier_fraction"]) < 0.05 + 3 * standard_errors
    )


@pytest.mark.slow
def test_prediction_bands_have_95_percent_coverage():
    rng, coverages = np.random.default_rng(0), {"mean": [], "inlier": [], "any": []}
    for seed in range(150):
        x = rng.uniform(-2, 2, 200)
        inlier = 1 + 2 * x + rng.normal(size=200)
        y = inlier + (rng.random(200) < 0.15) * rng.normal(0, 12, 200)
        fit = br.fit("y ~ x", {"x": x[:150], "y": y[:150]}, draws=500, seed=seed)
        for kind, target in {"mean": 1 + 2 * x, "inlier": inlier, "any": y}.items():
            band = fit.predict(pd.DataFrame({"x": x[150:170]}), kind)
            coverages[kind].append(
                np.mean((band["lower"] < target[150:170]) & (target[150:170] < band["upper"]))
            )
    assert {kind: np.mean(fractions) for kind, fractions in coverages.items()} == pytest.approx(
        dict.fromkeys(coverages, 0.95), abs=0.02
    )
