"""Weights, offsets and asymmetric error bars."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import bayesrobust as br


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=120), 10 ** rng.uniform(1, 4, 120)
    return pd.DataFrame({"x": x, "w": w, "y": 1 + 2 * x + 5 * rng.normal(size=120) / np.sqrt(w)})


def test_weights_match_weighted_least_squares(data):
    expected = sm.WLS(data.y, sm.add_constant(data.x), data.w).fit()
    summary = br.fit("y ~ x", data, "gaussian", weights="w", seed=1).summary()
    assert np.all(np.abs(summary["mean"][:2].to_numpy() - expected.params) < 0.05 * expected.bse)
    assert_allclose(summary["sd"][:2], expected.bse, rtol=0.06)
    assert summary["mean"]["sigma"] == pytest.approx(expected.scale**0.5, rel=0.02)
    estimate = br.estimate("y ~ x", data, "ols", weights="w")
    assert_allclose([*estimate.params, estimate.scale], [*expected.params, expected.scale**0.5])


def test_equal_residual_is_flagged_only_at_high_weight(data):
    contaminated = data.assign(y=1 + 2 * data.x + 1.5).where(
        data.w.isin(data.w.agg(["min", "max"])), data
    )
    fit = br.fit("y ~ x", contaminated, weights="w", seed=1)
    assert data.w.idxmax() in fit.outliers and data.w.idxmin() not in fit.outliers
    assert_allclose(fit.scatter({"x": 0, "w": [1, 100]}), [5, 0.5], rtol=0.2)


def test_offset_is_a_term_with_unit_coefficient(data):
    offset_fit = br.fit("y ~ x + offset(w)", data.assign(y=data.y + data.w), seed=1)
    assert_allclose(offset_fit.params, br.fit("y ~ x", data, seed=1).params, atol=0.01)
    assert offset_fit.predict({"x": 0, "w": 7})["mean"][0] == pytest.approx(
        offset_fit.params.iloc[0] + 7
    )


def test_asymmetric_error_bars_match_quadrature():
    y, minus, plus = np.array([[1.0, 2.5, 0.2, 1.4], [0.2, 1.5, 0.1, 0.3], [1.0, 0.3, 2.0, 0.4]])
    fit = br.fit(
        "y ~ 1", {"y": y}, "gaussian", yerr=(minus, plus), scatter=False, priors="flat", seed=1
    )
    mean = np.linspace(-2, 5, 2001)[:, None]
    weights = np.exp(-0.5 * np.square((mean - y) / np.where(mean > y, plus, minus)).sum(axis=1))
    assert fit.params.iloc[0] == pytest.approx(np.average(mean[:, 0], weights=weights), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.arange(120.0)}, "has 0.0 in row 0"),
        ({"weights": "w", "yerr": 1}, "weights together with yerr"),
        ({"yerr": ("w", 1), "likelihood": "student_t"}, "inliers that are not Normal"),
    ],
)
def test_invalid_weights_and_yerr_raise_input_error(data, options, message):
    with pytest.raises(br.InputError, match=message):
        br.Model("y ~ x", data, **options)
