"""Families with weights, censoring, dispersion formulas and curves; user-defined families."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayesrobust as br
from bayesrobust.model.noise import Family, StudentT

ROW_COUNT = 400


@dataclass(frozen=True, eq=False)
class InverseGaussian(Family):
    name, supported_links, dispersion_name = "inverse_gaussian", ("log",), "lam"

    link: str = "log"
    lam: float = 10.0

    def is_in_support(self, y):
        return y > 0

    def log_density(self, y, mean, scale):
        deviance = np.square(y / self.compute_mean(mean) - 1) / y
        return 0.5 * (np.log(self.lam / (2 * np.pi * y**3)) - self.lam * deviance)

    def compute_relative_variance(self, eta):
        return self.compute_mean(eta) / self.lam

    def random(self, mean, scale, rng, size):
        return rng.wald(self.compute_mean(mean), self.lam)

    def to_pymc(self, mean, scale):
        import pymc as pm

        return pm.Wald.dist(self.compute_mean(mean), self.lam)


def compute_decay(x, height, rate, background):
    return height * np.exp(-rate * x) + background


def compute_sigmoid(x, top, slope, middle):
    return top * special.expit(slope * (x - middle))


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, group = rng.uniform(0, 4, ROW_COUNT), np.arange(ROW_COUNT) % 20
    mean, shape = np.exp(1 + 0.5 * x), 20 * np.exp(-0.6 * x)
    return pd.DataFrame({"x": x, "group": group, "trials": 20}).assign(
        weight=rng.integers(1, 6, ROW_COUNT),
        count=rng.poisson(mean),
        answer=1 * (rng.random(ROW_COUNT) < special.expit(x - 2)),
        amount=mean * rng.gamma(shape, 1 / shape),
        decay=rng.poisson(compute_decay(x, 80, 0.9, 2)),
        successes=rng.binomial(20, compute_sigmoid(x, 0.9, 2, 2)),
        duration=rng.wald(mean * np.exp(0.2 * rng.normal(size=20)[group]), 200),
    )


def assert_matches_maximum_likelihood(fit, compute_log_likelihood, start):
    """The coefficients are the first entries of the argument of ``compute_log_likelihood``."""
    result = optimize.minimize(
        lambda point: -compute_log_likelihood(*point).sum(), start, method="Nelder-Mead"
    )
    assert result.success
    summary = fit.summary().loc[fit.params.index]
    assert np.all(np.abs(summary["mean"] - result.x[: len(summary)]) < 0.35 * summary["sd"])
    assert fit.diagnostics.converged


@pytest.mark.parametrize(
    ("response", "name", "family"),
    [("count", "poisson", sm.families.Poisson()), ("answer", "bernoulli", sm.families.Binomial())],
)
@pytest.mark.parametrize(("likelihood", "covariance"), [("plain", "nonrobust"), ("mixture", "HC0")])
def test_weights_match_statsmodels(data, response, name, family, likelihood, covariance):
    model = sm.GLM(data[response], sm.add_constant(data.x), family, var_weights=data.weight)
    expected = model.fit(cov_type=covariance)
    fit = br.fit(f"{response} ~ x", data, likelihood, family=name, weights="weight", seed=1)
    assert np.all(np.abs(fit.params - expected.params.values) < 0.2 * expected.bse.values)
    assert_allclose(fit.summary()["sd"][:2], expected.bse, rtol=0.12)
    assert_allclose(fit.compare().xs("ml", level="method").estimate, expected.params, rtol=1e-5)


def test_unit_of_weights_does_not_change_the_default_fit(data):
    contaminated = data.assign(count=data["count"].mask(data.index < 8, 300))
    first, second = (
        br.fit("count ~ x", contaminated, family="poisson", weights=unit * data.weight, seed=1)
        for unit in (1, 1000)
    )
    assert first.outliers.tolist() == second.outliers.tolist() == list(range(8))
    assert np.all(np.abs(first.params - second.params) < 0.2 * first.summary()["sd"][:2])
    assert_allclose(first.summary()["sd"][:2], second.summary()["sd"][:2], rtol=0.12)


@pytest.mark.parametrize("likelihood", ["plain", "mixture"])
def test_censored_counts_match_maximum_likelihood(data, likelihood):
    y, sides = data["count"].clip(3, 12), 1 * (data["count"] >= 12) - (data["count"] <= 3)

    def compute_log_likelihood(intercept, slope):
        poisson = stats.poisson(np.exp(intercept + slope * data.x))
        tails = [poisson.logcdf(y), poisson.logsf(y - 1)]
        return np.select([sides < 0, sides > 0], tails, poisson.logpmf(y))

    table = data.assign(y=y)
    fit = br.fit("y ~ x", table, likelihood, family="poisson", censored=sides, seed=1)
    assert_matches_maximum_likelihood(fit, compute_log_likelihood, [1, 0.5])


@pytest.mark.parametrize("likelihood", ["plain", "mixture"])
def test_censored_gamma_with_dispersion_formula_matches_maximum_likelihood(data, likelihood):
    y, is_censored = data.amount.clip(lower=4), data.amount < 4

    def compute_log_likelihood(intercept, slope, log_shape, log_sigma_slope):
        shape = np.exp(log_shape - 2 * log_sigma_slope * data.x)
        gamma = stats.gamma(shape, scale=np.exp(intercept + slope * data.x) / shape)
        return np.where(is_censored, gamma.logcdf(y), gamma.logpdf(y))

    options = {"family": "gamma", "censored": -1 * is_censored, "sigma": "~ x", "seed": 1}
    fit = br.fit("y ~ x", data.assign(y=y), likelihood, **options)
    assert_matches_maximum_likelihood(fit, compute_log_likelihood, [1, 0.5, 3, 0.3])
    log_sigma = fit.summary().loc["log_sigma[x]"]
    assert abs(log_sigma["mean"] - 0.3) < 4 * log_sigma["sd"]
    band = fit.predict({"x": [0.2, 3.8]}, "inlier")
    relative_widths = (band["upper"] - band["lower"]) / band["mean"]
    assert relative_widths[1] > 1.5 * relative_widths[0]


@pytest.mark.parametrize("likelihood", ["plain", "mixture"])
def test_curves_under_a_family_match_maximum_likelihood(data, likelihood):
    options = {"data": data, "likelihood": likelihood, "seed": 1}
    fit = br.fit_curve(compute_decay, "x", "decay", [50, 1, 1], family="poisson", **options)
    assert_matches_maximum_likelihood(
        fit, lambda *p: stats.poisson.logpmf(data.decay, compute_decay(data.x, *p)), [80, 1, 2]
    )
    fit = br.fit_curve(compute_sigmoid, "x", "successes", [1, 1, 1], trials="trials", **options)
    assert_matches_maximum_likelihood(
        fit,
        lambda *p: stats.binom.logpmf(data.successes, 20, compute_sigmoid(data.x, *p).clip(0, 1)),
        [0.9, 2, 2],
    )
    assert fit.compare().xs("ml", level="method").converged.all()


def test_count_curve_rejects_spikes(data):
    contaminated = data.assign(decay=data.decay.mask(data.index < 20, 400))
    fit, clean = (
        br.fit_curve(compute_decay, "x", "decay", [1, 1, 1], data=table, family="poisson", seed=1)
        for table in (contaminated, data[20:])
    )
    assert set(fit.outliers) >= set(range(20))
    assert np.all(np.abs(fit.params - clean.params) < 0.5 * clean.summary()["sd"][:3])


def test_user_family_supports_groups_outliers_loo_and_saving(data, tmp_path):
    contaminated = data.assign(duration=data.duration.mask(data.index < 10, 30 * data.duration))
    fit = br.fit("duration ~ x + (1|group)", contaminated, family=InverseGaussian(), seed=1)
    assert set(range(10)) <= set(fit.outliers)
    assert len(fit.outliers) <= 12
    for name, truth in {"x": 0.5, "lam": 200, "sd(Intercept|group)": 0.2}.items():
        assert abs(fit.summary().loc[name, "mean"] - truth) < 4 * fit.summary().loc[name, "sd"]
    assert np.isfinite(fit.loo(progress=False).elpd)
    assert "inverse_gaussian" in fit.report(tmp_path / "fit.html").read_text()
    fit.save(tmp_path / "fit.nc")
    assert (
        br.load(tmp_path / "fit.nc").predict(data[:5], "any").equals(fit.predict(data[:5], "any"))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("duration ~ x + (1|group)", {"family": InverseGaussian()}),
        ("count ~ x", {"family": "poisson", "weights": "weight", "censored": "side"}),
        ("amount ~ x", {"family": "gamma", "sigma": "~ x", "censored": "side"}),
    ],
)
def test_pymc_sampler_agrees_with_the_default_sampler(data, formula, options):
    table = data[:120].assign(side=np.resize([0, 0, 0, 0, 0, 0, 1, -1], 120))
    model = br.Model(formula, table, **options)
    default, nuts = (model.sample(name, seed=1, progress=False) for name in ("auto", "pymc"))
    assert np.all(np.abs(default.params - nuts.params) < 0.2 * default.summary()["sd"][:2])
    assert_allclose(default.summary()["sd"][:2], nuts.summary()["sd"][:2], rtol=0.15)


def test_additive_family_is_plain_or_the_inliers_of_a_mixture():
    line = br.datasets.load("line60")
    for options, likelihood in [
        ({"likelihood": "plain"}, br.StudentT(4)),
        ({}, br.Mixture(inliers=StudentT(4.0))),
    ]:
        fit = br.fit("y ~ x", line, family=StudentT(4.0), seed=1, **options)
        expected = br.fit("y ~ x", line, likelihood, seed=1).summary()[:2]
        assert np.all(np.abs(fit.params - expected["mean"]) < 0.15 * expected["sd"])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("count ~ x", {"family": "poisson", "sigma": "~ x"}, "such as 'negativebinomial'"),
        ("answer ~ x", {"family": "bernoulli", "censored": "answer"}, "together with censored"),
        ("count ~ x", {"family": InverseGaussian()}, "family='inverse_gaussian' needs"),
        ("amount ~ x", {"family": InverseGaussian(), "censored": "answer"}, "neither log_tail"),
        ("amount ~ x", {"family": InverseGaussian}, "family must be one of"),
    ],
)
def test_unsupported_combination_is_refused(data, formula, options, message):
    with pytest.raises(br.InputError, match=message):
        br.Model(formula, data, **options)


def test_prior_on_the_dispersion_replaces_the_default(data):
    prior = br.Prior("LogNormal", mu=2.0, sigma=0.01)
    fit = br.fit("amount ~ x", data, family="gamma", priors={"alpha": prior}, seed=1)
    assert fit.summary().loc["alpha", "mean"] == pytest.approx(np.exp(2), rel=0.1)


@pytest.mark.slow
def test_censoring_does_not_bias_overdispersed_counts():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = rng.poisson(np.exp(2 + 0.5 * x) * rng.gamma(2, 1 / 2, 3000))
    table = {"x": x, "y": np.minimum(y, 10), "side": 1 * (y >= 10)}
    summary = br.fit("y ~ x", table, family="poisson", censored="side", seed=1).summary()[:2]
    assert np.all(np.abs(summary["mean"] - [2, 0.5]) < 4 * summary["sd"])


@pytest.mark.parametrize("unit", [1e-18, 1e6])
def test_unit_of_a_gamma_response_changes_no_slope(data, unit):
    def fit_both(table):
        curve = br.fit_curve(
            lambda x, a, b: a * np.exp(b * x),
            "x",
            "amount",
            [table.amount[0], 1],
            data=table,
            family="gamma",
            seed=1,
        )
        line = br.fit("amount ~ x", table, family="gamma", seed=1)
        return np.array([fit.summary().iloc[1][["mean", "sd"]] for fit in (curve, line)])

    expected, actual = fit_both(data), fit_both(data.assign(amount=unit * data.amount))
    assert np.all(np.abs(actual - expected) < 0.15 * expected[:, 1:])


def test_plain_count_curve_has_gaussian_group_effects(data):
    options = {"data": data, "family": "poisson", "formulas": {"height": "(1|group)"}, "seed": 1}
    fit = br.fit_curve(compute_decay, "x", "decay", [50, 1, 1], likelihood="plain", **options)
    assert fit.spec.groups[0].population.outliers is None
    assert fit.diagnostics.converged
