"""The sampling coordinate of a shape that may be practically infinite."""

import numpy as np
import pytest
from scipy import stats

import bayesrobust as br


@pytest.mark.parametrize("true_alpha", [0.5, 1e6])
def test_posterior_of_alpha_matches_quadrature(true_alpha):
    rng = np.random.default_rng(0)
    y = rng.poisson(rng.gamma(true_alpha, 4 / true_alpha, 200))
    priors = {"Intercept": "flat", "alpha": br.Prior("LogNormal", mu=2, sigma=3)}
    model = br.Model("y ~ 1", {"y": y}, "plain", family="negativebinomial", priors=priors)
    fit = model.sample(draws=5000, seed=1)

    log_alpha, log_mean = np.linspace(-3, 16, 200), np.linspace(0.7, 2.1, 60)
    alpha, counts = np.exp(log_alpha)[:, None, None], np.unique_counts(y)
    probability = alpha / (alpha + np.exp(log_mean)[:, None])
    log_density = stats.nbinom.logpmf(counts.values, alpha, probability) @ counts.counts
    weights = np.exp(log_density - log_density.max()).sum(axis=1) * stats.norm.pdf(log_alpha, 2, 3)
    mean = np.average(log_alpha, weights=weights)
    sd = np.sqrt(np.average((log_alpha - mean) ** 2, weights=weights))

    draws = np.log(fit.idata["posterior"]["alpha"].to_numpy())
    assert draws.mean() == pytest.approx(mean, abs=0.1 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.1)


@pytest.mark.slow
def test_clean_counts_with_many_levels_have_no_divergences():
    rng = np.random.default_rng(0)
    level, x = rng.integers(100, size=2000), rng.normal(size=2000)
    y = rng.poisson(np.exp(1 + 0.3 * x + 0.5 * rng.normal(size=100)[level]))
    fit = br.fit("y ~ x + (1|level)", {"x": x, "level": level, "y": y}, family="poisson", seed=1)
    assert fit.diagnostics.converged
    assert fit.diagnostics.divergences < 4
