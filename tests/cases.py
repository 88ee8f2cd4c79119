"""Small tables and model settings shared by the tests."""

from dataclasses import replace

import numpy as np
import pandas as pd

import bayesrobust as br
from bayesrobust.results.verdict import Diagnostics

LIKELIHOODS = {
    "gaussian": br.Gaussian(),
    "student_t": br.StudentT(),
    "student_t fixed": br.StudentT(nu=2.5),
    "mixture": br.Mixture(),
    "mixture textbook": br.Mixture(inliers="normal"),
    "mixture gross": br.Mixture(gross_scale=300.0),
    "mixture normal": br.Mixture("normal"),
    "mixture uniform": br.Mixture("uniform"),
    "mixture background": br.Mixture("background", leverage=False),
    "nuisance": br.Nuisance(sigma_b=12),
    "nuisance explicit": br.Nuisance(sigma_b=12, marginalize=False),
}

FEATURES = {
    "error bars alone": {"yerr": "e", "scatter": False},
    "error bars, sigma formula, trusted": {"yerr": "e", "sigma": "~ z", "trusted": "good"},
    "errors in two predictors": {"yerr": "e", "xerr": {"x": "ex", "z": 0.2}, "xy_corr": {"x": 0.4}},
    "limits and groups": {"censored": "limit", "group": "g", "group_slopes": "z"},
    "weights and an offset": {"weights": "e", "formula": "y ~ x + offset(-z)"},
    "crossed, correlated and smooth": {"formula": "y ~ x + s(t, k=5) + (z + e|g) + (1|good)"},
    "cyclic smooths by a factor": {"formula": "y ~ x + s(t, by=g > 1, period=9, k=4)"},
    "smooth and groups in sigma": {"sigma": "~ s(t, k=4) + (1|g)"},
    "autocorrelation with gaps": {"autocorrelation": "t"},
    "user priors": {
        "priors": {
            "x": br.Prior("Gamma", alpha=4, beta=2),
            "z": br.Prior("StudentT", nu=4, mu=0, sigma=2, upper=1),
            "sigma": br.Prior("LogNormal", mu=0, sigma=1),
        }
    },
}

RESPONSES = {
    "bernoulli": ("yes ~ x", {"family": "bernoulli"}),
    "bernoulli probit": ("yes ~ x", {"link": "probit"}),
    "binomial cloglog": ("hits ~ x", {"trials": "n", "link": "cloglog"}),
    "poisson": ("count ~ x + offset(log(t))", {"family": "poisson"}),
    "negativebinomial": ("wide ~ x", {"family": "negativebinomial"}),
    "gamma": ("amount ~ x", {"family": "gamma"}),
    "gamma inverse": ("amount ~ t", {"family": "gamma", "link": "inverse"}),
    "lognormal": ("amount ~ x", {"family": "lognormal", "sigma": "~ t"}),
    "weibull": ("amount ~ x", {"event": "yes"}),
    "beta": ("share ~ x", {"family": "beta"}),
    "cumulative": ("rating ~ x + t", {"family": "cumulative"}),
    "cumulative probit by group": (
        "rating ~ x + (1|g)",
        {"family": "cumulative", "link": "probit"},
    ),
    "zero_inflated_poisson": ("I(count * yes) ~ x", {"family": "zero_inflated_poisson"}),
    "zero_inflated_negativebinomial": (
        "I(wide * yes) ~ x",
        {"family": "zero_inflated_negativebinomial", "zero": "~ t"},
    ),
    "hurdle_poisson": ("I(count * yes) ~ x", {"family": "hurdle_poisson"}),
    "hurdle_negativebinomial": ("wide ~ x", {"family": "hurdle_negativebinomial", "zero": "~ 1"}),
    "hurdle_gamma": ("I(amount * yes) ~ x + (1|g)", {"family": "hurdle_gamma"}),
    "hurdle_lognormal": ("I(amount * yes) ~ x", {"family": "hurdle_lognormal", "zero": "~ t"}),
    "counts by group": ("count ~ x + (x|g)", {"family": "poisson"}),
    "smooth dispersion": (
        "amount ~ s(x, k=4)",
        {"family": "gamma", "sigma": "~ s(t, k=4) + (1|g)"},
    ),
}


def simulate_response_table(n):
    """Simulate a response for each family. The first three rows of "count" are outliers."""
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=n), rng.uniform(1, 3, n)
    probability, mean = 1 / (1 + np.exp(-1.5 * x)), np.exp(1 + 0.5 * x)
    columns = {
        "x": x,
        "t": t,
        "n": 12,
        "g": np.arange(n) % 4,
        "yes": 1 * (rng.random(n) < probability),
    }
    return pd.DataFrame(columns).assign(
        hits=rng.binomial(12, probability),
        count=rng.poisson(mean * t) + 200 * (np.arange(n) < 3),
        wide=rng.poisson(rng.gamma(1.5, mean / 1.5)),
        amount=rng.gamma(4, mean / 4),
        share=rng.beta(20 * probability, 20 * (1 - probability)),
        rating=np.digitize(1.5 * x + rng.logistic(size=n), [-1.5, 0, 1]) + 1,
    )


def simulate_table(n=48, seed=0):
    """Simulate y = 1 + 2x - z + noise, with outliers in rows 0-8; rows 4-8 have high leverage."""
    rng = np.random.default_rng(seed)
    x, z, e = rng.normal(size=n), rng.normal(size=n), rng.uniform(0.4, 0.8, n)
    x[4:9] = 9 + 0.3 * x[4:9]
    y = 1 + 2 * x - z + e * rng.normal(size=n)
    y[:9] += [9, -11, 8, 13, -15, -15, -15, -15, -15]
    rows = np.arange(n)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "y": y,
            "e": e,
            "ex": rng.uniform(0.1, 0.3, n),
            "g": rows % 4,
            "t": np.cumsum(rng.integers(1, 3, n)),
            "good": rows >= n - 5,
            "limit": np.select([rows % 12 == 10, rows % 12 == 11], [-1, 1], 0),
        }
    )


def simulate_skewed_table(n=150):
    """Simulate inliers that are skewed, heteroscedastic in z and nonlinear in z."""
    data = simulate_table(n)
    noise = np.random.default_rng(1).gamma(2, size=n) - 2
    return data.assign(
        y=data.y + (noise * np.exp(0.4 * data.z) + 0.5 * data.z**2) * (data.index > 8)
    )


def simulate_line_with_outliers():
    """Simulate 30 rows of y = 1 + 2x with noise sd 0.1, and add 3 to every seventh row."""
    x = np.linspace(0, 1, 30)
    y = 1 + 2 * x + np.random.default_rng(1).normal(0, 0.1, 30)
    y[::7] += 3
    return pd.DataFrame({"x": x, "y": y})


def mark_unconverged(fit, r_hat):
    """Return a copy of ``fit`` with the given ``r_hat`` and ``has_converged=False``."""
    trace = replace(fit.trace, r_hat=r_hat, has_converged=False)
    return br.Fit(fit.model, trace, Diagnostics.from_trace(trace, (), (), 0.0))


def draw_points_near_mode(model, count=3):
    """Draw ``count`` unconstrained points near the samplers' starting points."""
    centres = np.resize(model.search.starts, (count, model.posterior.ndim))
    return centres + 0.3 * np.random.default_rng(1).normal(size=centres.shape)
