"""Options, statistical properties and the result object."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import bayesrobust as br
from bayesrobust.data import build_design
from bayesrobust.datasets import load
from bayesrobust.estimators import Loss, estimate_design


def simulate_leverage_cluster(seed, n=100, p=2, cluster_y=-20):
    """Simulate unit slopes, with a fifth of the rows in a cluster of high-leverage outliers."""
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(n, p)), rng.normal(size=n)
    y = X.sum(axis=1) + noise
    X[: n // 5, 0] += 10
    y[: n // 5] = cluster_y + noise[: n // 5]
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hubber"}, "Did you mean 'huber'"),
        ({"maxiter": 3}, "Did you mean 'max_iter'.*'tol'"),
        ({"method": "ols", "c": 2}, "does not use 'c'"),
        ({"method": "huber", "nu": 2}, "does not use 'nu'"),
        ({"method": "s", "scale": 2}, "does not use 'scale'"),
        ({"c": 4, "efficiency": 0.9}, "only one"),
        ({"method": "s", "c": 2, "breakdown": 0.3}, "only one"),
        ({"breakdown": 0.7}, "highest is 0.5"),
        ({"method": "huber", "efficiency": 0.5}, "between 0.6"),
        ({"scale": 0}, "scale must be a positive number; got 0"),
        ({"c": np.nan}, "c must be.*nan"),
        ({"max_iter": 2.5}, "max_iter must be.*2.5"),
        ({"seed": -1}, "seed must be.*-1"),
        ({"start": [1]}, "'Intercept', 'x'"),
        ({"start": {"Intercept": 0, "z": 1}}, "start names"),
        ({"start": "ols"}, "start='ols'"),
        ({"method": "m"}, "needs a loss"),
        ({"loss": "huber"}, "loss='huber'"),
        ({"loss": lambda u: 1.0}, "one value per residual"),
        ({"loss": lambda u: -u * u}, "must rise"),
        ({"loss": lambda u: np.sin(u) ** 2}, "must rise"),
        ({"method": "tukey", "start": [100, 0], "scale": 1}, "every row zero weight"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(br.InputError, match=message):
        br.estimate("y ~ x", load("line60"), **options)


def test_efficiency_and_breakdown_set_the_tuning_constant():
    data = load("line60")
    assert br.estimate("y ~ x", data, efficiency=0.85).tuning["c"] == pytest.approx(3.444, abs=1e-3)
    fit = br.estimate("y ~ x", data, "s", breakdown=0.25)
    assert fit.tuning["c"] == pytest.approx(2.937, abs=1e-3)
    assert fit.loss.compute_normalized_rho(fit.residuals / fit.scale).sum() / 58 == pytest.approx(
        0.25
    )
    assert br.estimate("y ~ x", data, breakdown=0.25).scale == pytest.approx(fit.scale)


def test_custom_loss_matches_builtin_loss():
    class Tukey(Loss):
        def rho(self, u):
            return 1 - np.maximum(1 - (u / 4.685) ** 2, 0) ** 3

    data = load("line60")
    custom = br.estimate("y ~ x", data, "m", loss=lambda u: np.log1p((u / 2.385) ** 2))
    assert_allclose(custom.summary(), br.estimate("y ~ x", data, "cauchy").summary(), rtol=1e-5)
    custom = br.estimate("y ~ x", data, loss=Tukey())
    assert_allclose(custom.summary(), br.estimate("y ~ x", data).summary(), rtol=1e-5)


@pytest.mark.parametrize("method", ["ols", "huber", "mm", "ransac", "student_t", "mixture"])
def test_fixed_scale_is_not_estimated(method):
    assert br.estimate("y ~ x", load("line60"), method, scale=0.3).scale == 0.3


@pytest.mark.parametrize("nu", [None, 3])
def test_student_t_maximises_the_likelihood(nu):
    data = load("line60")

    def compute_negative_log_likelihood(theta):
        mean = theta[0] + theta[1] * data.x.to_numpy()
        return -stats.t.logpdf(data.y, nu or np.exp(theta[3]), mean, np.exp(theta[2])).sum()

    best = optimize.minimize(compute_negative_log_likelihood, [1, 0.5, -1, 0]).x
    fit = br.estimate("y ~ x", data, "student_t", nu=nu)
    expected = [*best[:2], np.exp(best[2]), nu or np.exp(best[3])]
    assert_allclose([*fit.params, fit.scale, fit.tuning["nu"]], expected, rtol=1e-4)


def test_mixture_recovers_from_a_parallel_start():
    fit = br.estimate("y ~ x", load("line60_clean"), "mixture", start=[9, 0.5])
    assert_allclose(fit.params, [0.93, 0.51], atol=0.03)


def test_ransac_refits_its_consensus():
    data = load("line60")
    fit = br.estimate("y ~ x", data, "ransac", scale=0.3, c=2)
    assert fit.rejected.equals((fit.residuals.abs() > 0.6).rename("rejected"))
    assert_allclose(fit.params, br.estimate("y ~ x", data[~fit.rejected], "ols").params)


@pytest.mark.parametrize("method", ["s", "mm", "ransac"])
@pytest.mark.parametrize(("n", "p", "table_count"), [(100, 2, 10), (3000, 30, 1)])
def test_leverage_cluster_is_rejected(method, n, p, table_count):
    # At -20, a plane through the cluster has RANSAC's largest consensus in 8% of small tables.
    cluster_y = -40 if (method, n) == ("ransac", 100) else -20
    tables = (simulate_leverage_cluster(seed, n, p, cluster_y) for seed in range(table_count))
    fits = [br.estimate("y ~ .", table, method) for table in tables]
    assert all(fit.rejected[: n // 5].all() for fit in fits)
    assert np.mean([fit.params["x0"] for fit in fits]) == pytest.approx(1, abs=0.35)


@pytest.mark.slow
def test_mm_intervals_have_nominal_coverage_with_leverage_cluster():
    limits = pd.concat(
        br.estimate("y ~ .", simulate_leverage_cluster(seed)).conf_int()[1:] for seed in range(1000)
    )
    assert 0.92 <= ((limits.lower < 1) & (limits.upper > 1)).mean() <= 0.98


def test_bootstrap_is_reproducible_and_matches_sandwich():
    data = load("line60_clean")
    first, repeated, reseeded = (
        br.estimate("y ~ x", data, "ransac", c=6, seed=seed) for seed in (None, None, 1)
    )
    assert first.standard_errors.equals(repeated.standard_errors)
    assert not first.standard_errors.equals(reseeded.standard_errors)
    # This band contains every row, so the bootstrap is that of least squares.
    sandwich = sm.OLS(data.y, sm.add_constant(data.x)).fit(cov_type="HC1").bse
    fits = [br.estimate("y ~ x", data, "ransac", c=6, seed=seed) for seed in range(10)]
    assert_allclose(np.mean([fit.standard_errors for fit in fits], axis=0), sandwich, rtol=0.1)
    assert "bootstrap" in repr(first)


def test_huber_bootstraps_where_its_loss_is_flat():
    data = load("line60_clean").assign(d=lambda table: table.index < 2)
    data.loc[[0, 1], "y"] += [5, -5]
    fit = br.estimate("y ~ x + d", data, "huber")
    assert "bootstrap" in repr(fit)
    assert 2 < fit.standard_errors.iloc[-1] < 6


def test_options_of_the_bayesian_model_are_noted():
    data = load("line60")
    fit = estimate_design(build_design("y ~ x", data, trusted=data.index < 3), "huber")
    assert "no model for 'trusted'" in fit.notes[0]


def test_html_is_escaped():
    data = load("line60").rename(columns={"x": "<i>"}).rename(index="<b>{}".format)
    html = br.estimate("y ~ `<i>`", data)._repr_html_()
    assert "&lt;i&gt;" in html and "&lt;b&gt;" in html
    assert "<i>" not in html and "<b>" not in html


def test_pickle_round_trip_preserves_summary():
    fit = br.estimate("y ~ x", load("line60"))
    assert pickle.loads(pickle.dumps(fit)).summary().equals(fit.summary())


def test_start_may_have_a_term_named_params():
    data = load("line60").rename(columns={"x": "params"})
    start = br.estimate("y ~ params", data, "ols").params
    assert_allclose(br.estimate("y ~ params", data, "huber", start=start).history.iloc[0], start)
