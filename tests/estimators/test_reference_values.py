"""Published values, and agreement with R and statsmodels."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import bayesrobust as br
from bayesrobust.datasets import load
from bayesrobust.estimators.losses import Biweight, Cauchy, Huber
from bayesrobust.estimators.tuning import (
    compute_normal_efficiency,
    find_c_for_breakdown,
    find_c_for_efficiency,
)

CLASSIC_DATASETS = ["stackloss", "stars", "telef", "hbk", "wood"]


def assert_rounds_to(values, printed):
    expected = printed.split()
    digits = [len(text.partition(".")[2]) for text in expected]
    assert [f"{v:.{d}f}" for v, d in zip(values, digits, strict=True)] == expected


def test_huber_weights_match_reference():
    assert_allclose(Huber(1.5).weight(np.array([0.4, 2, 5, -8]) / 2), [1, 1, 0.6, 0.375])


def test_huber_iterates_match_reference():
    data = {"x": [0, 1, 2, 3], "y": [0, 1, 2, 10]}
    fit = br.estimate("y ~ x", data, "huber", c=1, scale=1, start=[0, 1])
    assert_allclose(fit.history[:3], [[0, 1], [-0.5, 1.75], [-8 / 13, 25 / 13]], atol=1e-10)


def test_tuning_constants_match_reference():
    constants = [find_c_for_efficiency(family, 0.95) for family in (Huber, Cauchy, Biweight)]
    assert_rounds_to(constants, "1.345 2.385 4.685")
    c = find_c_for_breakdown(0.5)
    assert_rounds_to([c, compute_normal_efficiency(Biweight(c))], "1.548 0.287")


@pytest.mark.parametrize(
    ("table", "method", "printed"),
    [
        ("line60_clean", "ols", "0.929 0.509"),
        ("line60", "ols", "2.10 0.343"),
        ("line60", "huber", "0.95 0.506"),
        ("line60", "cauchy", "0.87 0.518"),
        ("line60", "mixture", "0.91 0.511"),
    ],
)
def test_line60_coefficients_match_reference(table, method, printed):
    assert_rounds_to(br.estimate("y ~ x", load(table), method).params, printed)


def test_line60_inlier_estimates_match_reference():
    data = load("line60")
    fit = br.estimate("y ~ x", data, "mixture")
    assert_rounds_to([fit.scale, fit.tuning["inlier_share"]], "0.24 0.73")
    assert_rounds_to(br.estimate("y ~ x", data[data.planted == 0], "ols").params, "0.92 0.508")


def test_single_outlier_influence_matches_reference():
    def fit_with_extra_row(x, shift, method):
        data = load("line60_clean")[["x", "y"]]
        data.loc[60] = [x, 1 + 0.5 * x + shift]
        return br.estimate("y ~ x", data, method)

    for x, printed in [(5, "0.017 -0.0006"), (15, "0.176 0.0167")]:
        unshifted, shifted = fit_with_extra_row(x, 0, "ols"), fit_with_extra_row(x, 40, "ols")
        per_unit = (shifted.params["x"] - unshifted.params["x"]) / 40
        assert_rounds_to([unshifted.leverage[60], per_unit], printed)
    slopes = [
        fit_with_extra_row(15, 40, method).params["x"] for method in ("ols", "huber", "cauchy")
    ]
    assert_rounds_to(slopes, "1.177 0.515 0.504")


def test_line20_error_bar_fits_match_reference():
    data = load("line20")
    assert_rounds_to(br.estimate("y ~ x", data, "ols", yerr="e").params, "39.6998 0.23621")
    weighted = br.estimate("y ~ x", data, "huber", yerr="e", c=3, scale=1)
    assert_rounds_to(weighted.params, "34.950 0.36504")
    assert_rounds_to(br.estimate("y ~ x", data, "huber", c=3, scale=1).params, "32.808 0.42741")


@pytest.mark.parametrize("name", CLASSIC_DATASETS)
def test_s_and_mm_match_r(name, shared_data_directory):
    fits = json.loads((shared_data_directory / "classic" / "r_fits.json").read_text())
    r = fits["starsCYG" if name == "stars" else name]
    data = load(name)
    s, mm = (br.estimate(f"`{data.columns[-1]}` ~ .", data, method) for method in ("s", "mm"))
    assert (np.abs(s.params - r["s"]) / r["mm_se"]).max() < 0.02
    assert (np.abs(mm.params - r["mm"]) / r["mm_se"]).max() < 0.02
    assert_allclose([s.scale, mm.scale], r["s_scale"], rtol=0.01)
    assert_allclose(mm.standard_errors, r["mm_se"], rtol=0.1)
    assert list(np.flatnonzero(mm.rejected) + 1) == list(np.ravel(r["mm_rows_weight_below_0.1"]))


@pytest.mark.parametrize("name", CLASSIC_DATASETS)
def test_huber_matches_statsmodels(name):
    data = load(name)
    expected = sm.RLM(data.iloc[:, -1], sm.add_constant(data.iloc[:, :-1])).fit(
        scale_est=lambda model, residuals: sm.robust.mad(residuals),
        conv="coefs",
        tol=1e-11,
        maxiter=2000,
    )
    actual = br.estimate(f"`{data.columns[-1]}` ~ .", data, "huber")
    assert_allclose(actual.params, expected.params, rtol=1e-5)
    assert_allclose(actual.scale, expected.scale, rtol=1e-5)


def test_weighted_least_squares_matches_statsmodels():
    data = load("line20")
    expected = sm.WLS(data.y, sm.add_constant(data.x), weights=data.e**-2).fit()
    actual = br.estimate("y ~ x", data, "ols", yerr="e")
    assert_allclose(actual.conf_int(0.9), expected.conf_int(0.1))
    assert_allclose(actual.residuals, expected.resid)
    assert_allclose(actual.predict()[["lower", "upper"]], expected.get_prediction().conf_int())


def test_ercot_storm_residuals_match_reference(shared_data_directory):
    data = pd.read_csv(shared_data_directory / "ercot_uri.csv")
    data = data.assign(load=data.load_mw / 1000, T=(data.temp_f - 60) / 20)
    formula = "load ~ T + I(T**2) + I(T**3) + C(hour) + C(dow) + C(hour):T + C(hour):I(T**2)"
    day = data.timestamp_local.str[:10]

    def compute_mean_residuals(fit):
        residuals = data.load - fit.predict(data)["mean"]
        is_load_shed = day.isin(["2021-02-15", "2021-02-16"])
        return residuals[is_load_shed].mean(), residuals[day == "2021-02-14"].mean()

    def fit_mixture(start):
        return br.estimate(formula, data, "mixture", start=start, inlier_share=0.9)

    training_fit = br.estimate(formula, data[data.window == "train"], "ols")
    full_fit = br.estimate(formula, data, "ols")
    assert_rounds_to(compute_mean_residuals(training_fit), "-36.6 -9.7")
    assert_rounds_to(compute_mean_residuals(full_fit), "-4.5 9.3")
    assert_rounds_to(compute_mean_residuals(fit_mixture(full_fit)), "-1.5 13.6")
    assert_rounds_to(compute_mean_residuals(fit_mixture(training_fit)), "-18.8 0.4")


@pytest.mark.parametrize(
    ("name", "formula", "digits"),
    [
        ("Longley", "y ~ .", 10),
        ("Filip", "y ~ " + " + ".join(f"I(x1**{power})" for power in range(1, 11)), 6),
    ],
)
def test_estimates_match_nist_certified_values(name, formula, digits, shared_data_directory):
    lines = (shared_data_directory / "nist" / f"{name}.dat").read_text().splitlines()
    header = [line.split() for line in lines[:60]]
    certified = np.array([row[1:] for row in header if len(row) == 3 and row[0][0] == "B"], float)
    data = pd.DataFrame(np.loadtxt(lines[60:])).add_prefix("x").rename(columns={"x0": "y"})
    fit = br.estimate(formula, data, "ols")
    assert_allclose(fit.summary()[["estimate", "se"]], certified, rtol=10.0**-digits)
    # With c far above every residual, each estimator reduces to least squares.
    for method in ("huber", "cauchy", "tukey", "mm", "ransac"):
        large_c_fit = br.estimate(formula, data, method, c=1e9)
        assert_allclose(large_c_fit.params, certified[:, 0], rtol=10.0**-digits)
