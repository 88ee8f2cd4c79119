"""Heteroscedasticity-consistent and cluster-robust standard errors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import linalg

import bayesrobust as br


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    site = rng.integers(30, size=400)
    x = rng.normal(size=30)[site] + rng.normal(size=400)
    y = x + rng.normal(size=30)[site] + np.hypot(1, x) * rng.normal(size=400)
    return pd.DataFrame({"x": x, "y": y, "site": [f"site {code}" for code in site]})


def test_hc3_matches_statsmodels(data):
    fit = br.estimate("y ~ x", data, "ols", covariance="HC3")
    expected = smf.ols("y ~ x", data).fit(cov_type="HC3", use_t=True)
    assert_allclose(fit.conf_int(), expected.conf_int())
    assert "HC3 standard errors" in repr(fit)
    compared = br.fit("y ~ x", data, seed=1).compare(["ols"]).xs("ols", level="method")
    assert_allclose(compared[["lower", "upper"]], expected.conf_int())


@pytest.mark.parametrize(("covariance", "exponent"), [(None, -0.5), ("HC3", -1.0)])
def test_cluster_errors_match_their_definition(data, covariance, exponent):
    ols = smf.ols("y ~ x", data).fit()
    X, bread, scores = ols.model.exog, ols.normalized_cov_params.to_numpy(), []
    for rows in data.groupby("site").indices.values():
        residual_maker = np.eye(len(rows)) - X[rows] @ bread @ X[rows].T
        correction = linalg.fractional_matrix_power(residual_maker, exponent).real
        scores.append(bread @ X[rows].T @ correction @ ols.resid.to_numpy()[rows])
    fit = br.estimate("y ~ x", data, "ols", cluster="site", covariance=covariance)
    assert_allclose(fit.standard_errors, np.linalg.norm(scores, axis=0))
    assert np.all(fit.conf_int()["upper"] - fit.params > 2.04 * fit.standard_errors)


@pytest.mark.parametrize("method", ["huber", "mm", "s", "ransac"])
def test_duplicate_rows_in_a_cluster_leave_standard_errors_unchanged(data, method):
    copies = pd.concat([data] * 4)
    fit = br.estimate("y ~ x", copies, method, cluster=copies.index.to_numpy())
    expected = br.estimate("y ~ x", data, method).standard_errors
    assert_allclose(fit.standard_errors, expected, rtol=0.3)


def test_unknown_covariance_raises_input_error(data):
    with pytest.raises(br.InputError, match="covariance must be one of 'HC3'"):
        br.estimate("y ~ x", data, "ols", covariance="HC9")
