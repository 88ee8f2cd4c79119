import importlib
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bayesrobust as br
from bayesrobust.sklearn import BayesRobustRegressor


@parametrize_with_checks([BayesRobustRegressor(random_state=0)])
@pytest.mark.slow
def test_regressor_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_regressor_matches_formula_fit():
    stars = br.datasets.load("stars")
    fit = br.fit("log_light ~ log_te", stars, seed=1)
    X = stars[["log_te"]].to_numpy()
    regressor = BayesRobustRegressor(random_state=1).fit(X, stars.log_light)
    np.testing.assert_allclose([regressor.intercept_, *regressor.coef_], fit.params)
    np.testing.assert_allclose(regressor.outlier_probability_, fit.outlier_probability)
    np.testing.assert_allclose(regressor.predict(X), fit.fitted)
    band = fit.predict(kind="inlier")[["lower", "upper"]]
    np.testing.assert_allclose(regressor.predict_interval(X, "inlier"), band)


def test_regressor_supports_pipelines_and_cross_validation():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 2))
    y = X @ [2, -1] + rng.normal(0, 0.1, 90) + 20 * (np.arange(90) % 9 == 0)
    pipeline = make_pipeline(StandardScaler(), BayesRobustRegressor(random_state=0))
    scores = cross_val_score(pipeline, X, y, cv=KFold(3), scoring="neg_median_absolute_error")
    assert scores.min() > -0.15
    no_intercept = BayesRobustRegressor(fit_intercept=False, random_state=np.random.RandomState(0))
    np.testing.assert_allclose(no_intercept.fit(X, y).coef_, [2, -1], atol=0.05)
    assert no_intercept.intercept_ == 0


def test_missing_sklearn_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "bayesrobust.sklearn")
    with pytest.raises(ModuleNotFoundError, match=r"pip install scikit-learn"):
        importlib.import_module("bayesrobust.sklearn")


def simulate_two_predictors():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    return X, 1 + X @ [2, -1] + rng.normal(0, 0.1, 60)


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_constant_column_has_zero_coefficient(value):
    X, y = simulate_two_predictors()
    regressor = BayesRobustRegressor(random_state=0).fit(np.c_[X, np.full(60, value)], y)
    assert regressor.coef_[2] == pytest.approx(0, abs=1e-9)
    assert regressor.predict([[1, 1, 50]]) == pytest.approx([2], abs=0.1)


def test_duplicate_columns_split_coefficient_equally():
    X, y = simulate_two_predictors()
    regressor = BayesRobustRegressor(random_state=0).fit(X[:, [0, 0, 1]], y)
    assert regressor.coef_ == pytest.approx([1, 1, -1], abs=0.05)


def test_prior_determines_coefficient_of_zero_column():
    X, y = simulate_two_predictors()
    priors = {"x2": br.Prior("Normal", mu=5, sigma=0.1)}
    regressor = BayesRobustRegressor(priors=priors, random_state=0).fit(np.c_[X, 0 * X], y)
    assert regressor.coef_ == pytest.approx([2, -1, 5, 0], abs=0.05)


@pytest.mark.parametrize(
    ("columns", "name"), [(["x1", "x2"], "x1"), (["a b", "y"], "a b"), (["a", "b"], "x0")]
)
def test_priors_match_column_names_before_positions(columns, name):
    X, y = simulate_two_predictors()
    priors = {name: br.Prior("Normal", mu=1.9, sigma=1e-4)}
    regressor = BayesRobustRegressor("gaussian", priors=priors, random_state=0)
    regressor.fit(pd.DataFrame(X, columns=columns), y)
    assert regressor.coef_[0] == pytest.approx(1.9, abs=1e-3)
    assert regressor.coef_[1] == pytest.approx(-1, abs=0.1)


def test_sigma_prior_applies_to_noise_scale_despite_sigma_column():
    X, y = simulate_two_predictors()
    priors = {"sigma": br.Prior("LogNormal", mu=0, sigma=0.01)}
    regressor = BayesRobustRegressor("gaussian", priors=priors, random_state=0)
    regressor.fit(pd.DataFrame(X, columns=["sigma", "b"]), y)
    assert regressor.result_.summary().loc["sigma", "mean"] == pytest.approx(1, abs=0.05)


def test_two_priors_for_one_column_raise():
    X, y = simulate_two_predictors()
    priors = dict.fromkeys(["x0", "x1"], br.Prior("Normal", mu=0, sigma=1))
    with pytest.raises(ValueError, match="one column twice"):
        BayesRobustRegressor(priors=priors).fit(pd.DataFrame(X, columns=["x1", "x2"]), y)


def test_default_random_state_uses_global_seed(monkeypatch):
    seeds = []
    for seed in (0, 0, 1):
        monkeypatch.setattr(np.random.mtrand, "_rand", np.random.RandomState(seed))
        seeds.append(BayesRobustRegressor("gaussian").fit(*simulate_two_predictors()).result_.seed)
    assert seeds[0] == seeds[1] != seeds[2]


def test_fit_intercept_accepts_numpy_booleans_and_rejects_strings():
    X, y = simulate_two_predictors()
    intercepts = [
        BayesRobustRegressor("gaussian", fit_intercept=flag, random_state=0).fit(X, y).intercept_
        for flag in (np.True_, np.False_)
    ]
    assert intercepts == pytest.approx([1, 0], abs=0.05)
    with pytest.raises(ValueError, match="True or False"):
        BayesRobustRegressor(fit_intercept="no").fit(X, y)


def test_binary_target_gets_linear_model():
    x = np.random.default_rng(0).normal(size=(200, 1))
    y = 10 + 5.0 * (x[:, 0] + np.random.default_rng(1).normal(size=200) > 0)
    regressor = BayesRobustRegressor(random_state=1).fit(x, y)
    assert regressor.predict([[0.0]])[0] == pytest.approx(12.5, abs=1)
