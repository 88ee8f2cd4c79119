"""Tests of `bayesrobust.studies`: reference values, method types, plots and validation."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesrobust as br
from bayesrobust import studies
from bayesrobust.datasets import load
from bayesrobust.model.likelihoods import StudentT

EXPECTED_MEDIAN_ERRORS = {
    "ols": [0.010, 0.054, 0.090, 0.130, 0.200, 0.269, 0.292, 0.322],
    "huber": [0.011, 0.014, 0.019, 0.021, 0.032, 0.064, 0.181, 0.253],
    "cauchy": [0.011, 0.013, 0.014, 0.013, 0.021, 0.040, 0.164, 0.242],
    "mixture": [0.010, 0.012, 0.015, 0.014, 0.013, 0.015, 0.021, 0.031],
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_slope_rows(study):
    return study.table[study.table.term == "x"]


@pytest.mark.parametrize("method", EXPECTED_MEDIAN_ERRORS)
@pytest.mark.slow
def test_contamination_matches_reference_errors(method):
    study = studies.contamination(method)
    assert_allclose(
        get_slope_rows(study).median_error, EXPECTED_MEDIAN_ERRORS[method], atol=0.0005, rtol=0
    )
    assert_allclose(study.plot().lines[0].get_ydata(), get_slope_rows(study).median_error)


def test_leverage_cluster_biases_huber_but_not_mm():
    study = studies.contamination(["huber", "mm"], fractions=0.2, scenario="far_cluster", trials=5)
    huber, mm = get_slope_rows(study).median_error
    assert mm < 0.05 and huber > 0.4


def test_contamination_accepts_custom_scenario_and_method():
    def simulate_table(rng, n, outlier_count):
        return pd.DataFrame({"v": rng.normal(size=n) + 100 * (np.arange(n) < outlier_count)})

    study = studies.contamination(
        {"mean": partial(br.estimate, method="ols")},
        scenario=studies.Scenario("v ~ 1", {"Intercept": 0}, simulate_table),
        fractions=[0.1, 0.5],
        trials=3,
    )
    assert_allclose(study.table.median_error, [10, 50], atol=0.3)
    assert study.plot().get_legend().get_texts()[0].get_text() == "mean"


@pytest.mark.slow
def test_efficiency_matches_asymptotic_values():
    study = studies.efficiency(["ols", "huber", "s"], n=100, trials=120)
    ols, huber, s = get_slope_rows(study).itertuples()
    assert (ols.efficiency, ols.se) == (1, 0)
    assert abs(huber.efficiency - 0.95) < 2.5 * huber.se < 0.15
    assert abs(s.efficiency - 0.287) < 2.5 * s.se < 0.15
    assert [text.get_text() for text in study.plot().get_yticklabels()] == ["ols", "huber", "s"]


def test_efficiency_of_ols_is_one():
    study = studies.efficiency(["ols", "huber"], n=30, trials=5)
    ols, huber = get_slope_rows(study).itertuples()
    assert (ols.efficiency, ols.se) == (1, 0)
    assert huber.efficiency > 0 and huber.se > 0


def test_sensitivity_matches_reference_slopes():
    methods, at = ["ols", "huber", "cauchy"], {"x": 15, "y": 8.5}
    study = studies.sensitivity("y ~ x", load("line60_clean"), methods, at=at, shifts=[0, 40])
    assert_allclose(
        get_slope_rows(study).query("shift == 40").estimate, [1.177, 0.515, 0.504], atol=5e-4
    )
    _, ax = plt.subplots()
    assert study.plot(ax, term="Intercept") is ax
    assert len(ax.lines) == 3
    with pytest.raises(br.InputError, match="no term 'z'"):
        study.plot(term="z")


def test_sensitivity_starts_at_mm_prediction_with_factors_and_yerr():
    data = load("line60_clean").assign(g=["a", "b"] * 30, e=0.3)
    at = {"x": 15, "g": "b", "e": 0.3}
    study = studies.sensitivity("y ~ x + g", data, "mm", at=at, yerr="e")
    change = get_slope_rows(study).set_index("shift").change
    assert abs(change[0]) < 1e-3
    assert abs(change.iloc[-1]) < 1e-3 < change.abs().max()


def test_sensitivity_accepts_bayesian_and_frequentist_methods():
    methods = ["ols", "bayes:gaussian", "bayes", StudentT(nu=3)]
    study = studies.sensitivity("y ~ x", load("line60_clean"), methods, at={"x": 10}, shifts=20)
    change = get_slope_rows(study).set_index("method").change
    assert change["bayes:gaussian"] == pytest.approx(change["ols"], rel=0.1)
    assert change[["bayes", "bayes:student_t"]].abs().max() < 0.05 * change["ols"]


def test_influence_is_derivative_of_loss():
    names = ["ols", "huber", "cauchy", "tukey", "s", "student_t", "mixture", "bayes"]
    fitted = br.estimate("y ~ x", load("line60"), "mm", efficiency=0.8)
    study = studies.loss_curves([*names, StudentT(nu=4), fitted, np.cosh], u=np.arange(0, 5, 0.01))
    curves = dict(iter(study.table.set_index("method").groupby("method")))
    for curve in curves.values():
        assert curve.weight.iloc[0] == pytest.approx(1)
        assert_allclose(np.gradient(curve.loss, curve.u)[1:-1], curve.influence[1:-1], atol=5e-3)
    assert_allclose(curves["bayes:student_t"], curves["student_t"], atol=1e-5)
    assert [len(ax.lines) for ax in study.plot()] == [11, 11, 11]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(studies.contamination, "hubber"), "Did you mean 'huber'"),
        (partial(studies.contamination, "bayes:t"), "'student_t'"),
        (partial(studies.contamination, []), "empty"),
        (partial(studies.contamination, [StudentT(nu=3), StudentT()]), "repeats a label"),
        (partial(studies.contamination, 3), "cannot fit data"),
        (partial(studies.contamination, lambda formula, data: 3), "needs params"),
        (partial(studies.contamination, fractions=[10]), "between 0 and 1"),
        (partial(studies.contamination, fractions="many"), "finite numbers"),
        (partial(studies.efficiency, scenario="far"), "'far_cluster'"),
        (partial(studies.efficiency, trials=1), "trials"),
        (partial(studies.loss_curves, "m"), "no default loss"),
        (partial(studies.sensitivity, "y ~ x", load("line20"), at={"z": 1}), "values for 'x'"),
        (partial(studies.sensitivity, "y ~ x", load("line20"), at={"x": np.nan}), "missing"),
        (partial(studies.sensitivity, "log(y) ~ x", load("line20"), at={"x": 1}), "a column"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(br.InputError, match=message):
        call()
