from functools import cache

import numpy as np
import pandas as pd
import pytest

import bayesrobust as br


def _simulate_table(n=48):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(1, 5, n), rng.normal(size=n)
    y = 1 + 2 * x + 0.5 * z + rng.normal(0, 0.3, n)
    y[::12] += 5
    site = np.resize(list("abcdef"), n)
    y += pd.Series(rng.normal(0, 1, 6), list("abcdef"))[site].to_numpy() * 0.3
    limit = np.where(np.arange(n) % 11 == 5, -1, 0)
    time = pd.date_range("2024-03-01", periods=n, freq="D", tz="Europe/Oslo")
    return pd.DataFrame(
        {"x": x, "z": z, "y": y - 3 * limit, "site": site, "limit": limit, "t": time}
    )


def _evaluate_power(x, a, b):
    return a * x**b


_FEATURES = {
    "transforms": {
        "formula": "log(y) ~ bs(x, df=4) + scale(z) + C(site)",
        "likelihood": "gaussian",
    },
    "priors": {"priors": {"x": br.Prior("Normal", mu=2, sigma=1, lower=0), "Intercept": (1, 5)}},
    "uniform": {"likelihood": br.Mixture(outlier="uniform"), "priors": "flat"},
    "nuisance": {"likelihood": br.Nuisance(sigma_b=8), "yerr": 0.6, "scatter": False},
    "errors in x": {"likelihood": br.StudentT(4), "yerr": 0.2, "xerr": {"x": 0.1}, "xy_corr": 0.3},
    "limits": {"likelihood": "student_t", "censored": "limit", "trusted": np.arange(48) == 1},
    "groups": {"likelihood": "gaussian", "group": "site", "group_slopes": "x"},
    "scatter": {"likelihood": br.StudentT(4), "sigma": "~ x"},
    "series": {"likelihood": br.StudentT(4), "autocorrelation": "t"},
}
_SLOW_FEATURES = {"priors", "uniform", "nuisance", "limits", "scatter"}


@cache
def _fit_feature(feature):
    options = {"seed": 1, "draws": 500, "progress": False}
    if feature == "leverage":
        return br.fit("log_light ~ log_te", br.datasets.load("stars"), **options)
    table = _simulate_table()
    if feature == "curve":
        p0, bounds = {"a": 2.0, "b": 1.0}, {"a": (0, None)}
        return br.fit_curve(_evaluate_power, table.x, table.y, p0, bounds=bounds, **options)
    return br.fit(**{"formula": "y ~ x", "data": table, **options, **_FEATURES[feature]})


@pytest.fixture(
    params=[
        pytest.param(name, marks=pytest.mark.slow if name in _SLOW_FEATURES else ())
        for name in (*_FEATURES, "leverage", "curve")
    ]
)
def feature(request):
    """The name of a model feature; the test runs once for each."""
    return request.param


@pytest.fixture(scope="session")
def get_fit():
    """A function that returns a small, cached fit with the named feature."""
    return _fit_feature
