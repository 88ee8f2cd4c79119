"""Quantiles, category probabilities and survival functions of a new inlier."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesrobust as br
from tests.cases import simulate_response_table


@pytest.fixture(scope="module")
def gaussian_fit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=200)})
    data["y"] = 1 + 2 * data.x + rng.normal(size=200)
    return br.fit("y ~ x", data, "gaussian", seed=1)


def test_gaussian_quantiles_invert_the_posterior_predictive_cdf(gaussian_fit):
    probabilities = [0.03, 0.5, 0.9]
    new = pd.DataFrame({"x": [-1.0, np.nan, 4.0]}, index=list("abc"))
    table = gaussian_fit.predict_quantiles(new, probabilities)
    assert table.columns.tolist() == probabilities
    assert table.loc["b"].isna().all()
    intercept, slope, sigma = gaussian_fit.draws.T[..., None]
    for label in "ac":
        cdf = stats.norm.cdf(table.loc[label].to_numpy(), intercept + slope * new.x[label], sigma)
        np.testing.assert_allclose(cdf.mean(axis=0), probabilities, atol=0.007)


def test_count_quantiles_are_counts():
    fit = br.fit("wide ~ x", simulate_response_table(1000), family="negativebinomial", seed=1)
    table = fit.predict_quantiles(probabilities=[0.5, 0.9])
    assert (table % 1 == 0).all(axis=None)
    y = fit.design.y
    assert np.mean(y > table[0.9]) < 0.14
    assert np.mean(y >= table[0.9]) > 0.06


def test_hurdle_quantiles_and_survival_include_the_zeros():
    data = simulate_response_table(400).eval("y = amount * yes")
    fit = br.fit("y ~ 1", data, "plain", family="hurdle_gamma", seed=1)
    low, high = fit.predict_quantiles(data[:1], [0.3, 0.9]).iloc[0]
    assert low == 0
    survival = fit.predict_survival(data[:1], [0, high]).iloc[0]
    np.testing.assert_allclose(survival, [data.yes.mean(), 0.1], atol=0.01)


def test_categories_and_survival_need_a_suitable_family(gaussian_fit):
    with pytest.raises(br.InputError, match="cumulative"):
        gaussian_fit.predict_probabilities()
    with pytest.raises(br.InputError, match="weibull"):
        gaussian_fit.predict_survival(None, [1.0])


@pytest.mark.parametrize("probabilities", [[10, 50], 0.0, [], "median", [[0.5]], [np.nan]])
def test_invalid_probabilities_are_refused(gaussian_fit, probabilities):
    with pytest.raises(br.InputError, match="probabilities must"):
        gaussian_fit.predict_quantiles({"x": [0.0]}, probabilities)
