"""Errors in x, when the distribution of the true x is not Normal or is contaminated."""

import numpy as np
import pytest

import bayesrobust as br

ROW_COUNT = 400
POPULATIONS = {
    "normal": lambda rng: rng.normal(size=ROW_COUNT),
    "bimodal": lambda rng: rng.normal(rng.choice([-2, 2], ROW_COUNT), 0.5),
    "log-normal": lambda rng: rng.lognormal(size=ROW_COUNT),
}


def simulate_table(population, seed, scatter=1.0):
    rng = np.random.default_rng(seed)
    true_x = POPULATIONS[population](rng)
    return {"x": rng.normal(true_x, 0.7), "y": rng.normal(1 + 2 * true_x, scatter)}


def fit_with_xerr(data, likelihood="mixture", **options):
    return br.fit("y ~ x", data, likelihood, xerr={"x": 0.7}, seed=1, progress=False, **options)


def assert_slope_is_two(result, max_sd):
    slope = result.summary().loc["x"]
    assert slope["sd"] < max_sd
    assert slope["mean"] == pytest.approx(2, abs=3.5 * slope["sd"])


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("population", ["bimodal", "log-normal"])
def test_clean_rows_are_not_flagged_for_non_normal_true_x(population, seed):
    result = fit_with_xerr(simulate_table(population, seed))
    assert_slope_is_two(result, 0.15)
    assert len(result.outliers) <= 4


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", br.Mixture("normal")], ids=repr)
def test_other_likelihoods_recover_the_slope_for_bimodal_true_x(likelihood):
    assert_slope_is_two(fit_with_xerr(simulate_table("bimodal", 2), likelihood), 0.15)


def test_errors_in_x_are_not_flagged_without_scatter():
    result = fit_with_xerr(simulate_table("bimodal", 3, scatter=0.05), yerr=0.05, scatter=False)
    assert_slope_is_two(result, 0.15)
    assert len(result.outliers) <= 4


@pytest.mark.parametrize("cluster_location", [8.0, 1e6])
def test_leverage_cluster_does_not_inflate_the_sd_of_true_x(cluster_location):
    data, rng = simulate_table("normal", 0), np.random.default_rng(1)
    data["x"][:40], data["y"][:40] = rng.normal(cluster_location, 0.8, 40), rng.normal(size=40)
    result = fit_with_xerr(data)
    assert_slope_is_two(result, 0.2)
    assert result.summary().loc["x_sd[x]", "mean"] == pytest.approx(1, abs=0.2)
    assert set(range(40)) <= set(result.outliers)
    assert len(result.outliers) <= 44


def test_gross_errors_in_x_are_excluded_from_the_true_x_mixture():
    data = simulate_table("bimodal", 0) | {"z": np.random.default_rng(1).normal(size=ROW_COUNT)}
    data["x"][:3] = [-9999, 9999, 1e7]
    adjustment = br.Model("y ~ x + z", data, xerr={"x": 0.7}).spec.adjustment
    assert adjustment.shape is not None
    assert {0, 1, 2} <= set(adjustment.left_out.rows)
    assert len(adjustment.left_out.rows) <= 7


def test_normal_true_x_gets_one_component():
    specs = [br.Model("y ~ x", simulate_table("normal", s), xerr={"x": 0.7}).spec for s in range(5)]
    assert sum(spec.adjustment.shape is None for spec in specs) >= 4


def test_true_x_mixture_is_saved_and_predicts_extreme_rows(tmp_path):
    data = simulate_table("bimodal", 0)
    data["y"][:10] += 30
    result = fit_with_xerr(data)
    result.save(tmp_path / "fit.nc")
    loaded = br.load(tmp_path / "fit.nc")
    assert set(range(10)) <= set(loaded.spec.adjustment.left_out.rows)
    new = {"x": [0.0, 2.0, 1e4]}
    band = loaded.predict(new, "inlier")
    assert band.equals(result.predict(new, "inlier"))
    assert np.all(band["lower"] < band["upper"])
