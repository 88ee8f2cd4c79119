"""Densities, tails, moments, scores and draws of the families that are not textbook GLMs."""

import numpy as np
import pytest
from scipy import special, stats

from bayesrobust.model.noise import FAMILIES
from bayesrobust.model.noise.beta import Beta

ETA, ZERO_LOGIT, ONE = np.array([0.4]), np.array([-0.8]), np.ones(1)
MEAN, ZERO_PROBABILITY = np.exp(ETA[0]), special.expit(ZERO_LOGIT[0])
SCORES, THRESHOLDS = (0, 1, 3, 4), np.array([-1.0, 0.2, 1.5])
# By the last word of a family's name: its fields, and SciPy's distribution at ETA.
BASES = {
    "lognormal": ({"sigma": 0.6}, stats.lognorm(0.6, scale=MEAN)),
    "weibull": ({"alpha": 1.7}, stats.weibull_min(1.7, scale=MEAN)),
    "beta": ({"kappa": 9.0}, stats.beta(9 * special.expit(0.4), 9 * special.expit(-0.4))),
    "gamma": ({"alpha": 2.5}, stats.gamma(2.5, scale=MEAN / 2.5)),
    "poisson": ({}, stats.poisson(MEAN)),
    "negativebinomial": ({"alpha": 2.0}, stats.nbinom(2, 2 / (2 + MEAN))),
    "cumulative": (
        {"scores": SCORES, "thresholds": THRESHOLDS},
        stats.rv_discrete(values=(SCORES, np.diff([0, *special.expit(THRESHOLDS - ETA), 1]))),
    ),
}
NAMES = [name for name, family in FAMILIES.items() if not family.is_exponential_dispersion]


def build_case(name):
    """Return the family, SciPy's base distribution, its weight, and the added mass at zero."""
    fields, base = BASES[name.rpartition("_")[2]]
    family = FAMILIES[name].with_values(fields | {"zero_logit": ZERO_LOGIT})
    weight = 1 - ZERO_PROBABILITY if "_" in name else 1.0
    if name.startswith("hurdle"):
        weight /= base.sf(0)
    return family, base, weight, 1 - weight


def list_responses(family):
    y = np.array([0, 1, 3, 4.0] if family.is_discrete else [0, 0.05, 0.4, 0.93])
    return y[family.is_in_support(y)]


@pytest.mark.parametrize("name", NAMES)
def test_density_tails_and_mean_match_scipy(name):
    family, base, weight, zero_mass = build_case(name)
    y = list_responses(family)
    masses = base.pmf(y) if family.is_discrete else 0.0
    density = weight * (masses if family.is_discrete else base.pdf(y)) + zero_mass * (y == 0)
    np.testing.assert_allclose(family.density(y, ETA, ONE), density)
    lower_tail, upper_tail = (family.compute_tail_probability(y, ETA, ONE, s) for s in (-1, 1))
    np.testing.assert_allclose(lower_tail, weight * base.cdf(y) + zero_mass)
    np.testing.assert_allclose(upper_tail, weight * (base.sf(y) + masses) + zero_mass * (y == 0))
    np.testing.assert_allclose(family.compute_mean(ETA), weight * base.mean())


@pytest.mark.parametrize("name", ["lognormal", "weibull"])
def test_log_tails_are_accurate_far_from_the_median(name):
    family, base, *_ = build_case(name)
    y = np.array([1e-6, 2.0, 300.0])
    np.testing.assert_allclose(family.log_tail(y, ETA, ONE, -1), base.logcdf(y), atol=1e-12)
    np.testing.assert_allclose(family.log_tail(y, ETA, ONE, 1), base.logsf(y), atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_draws_follow_the_cdf_and_scores_have_the_stated_information(name):
    family, count = build_case(name)[0], 40_000
    eta = np.repeat(ETA, count)
    draws = family.random(eta, ONE, np.random.default_rng(0), (count,))
    y = list_responses(family)
    expected = family.compute_tail_probability(y, ETA, ONE, -1)
    np.testing.assert_allclose(np.mean(draws[:, None] <= y, axis=0), expected, atol=0.012)

    score, information = family.compute_score_and_information(draws, eta)
    above, below = (family.log_density(draws, eta + step, ONE) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(score, (above - below) / 2e-5, rtol=1e-5, atol=1e-6)
    assert np.mean(score**2) == pytest.approx(np.mean(information), rel=0.08)


@pytest.mark.parametrize("name", [name for name in NAMES if "_" in name])
def test_zero_score_matches_finite_differences(name):
    family = build_case(name)[0]
    y = list_responses(family)
    above, below = (
        family.with_values({"zero_logit": ZERO_LOGIT + step}).log_density(y, ETA, ONE)
        for step in (1e-5, -1e-5)
    )
    score, information = family.compute_zero_score_and_information(y, ETA)
    np.testing.assert_allclose(score, (above - below) / 2e-5, rtol=1e-6)
    zero_probability = family.density(y, ETA, ONE)[0]
    expected = zero_probability * score[0] ** 2 + (1 - zero_probability) * score[1] ** 2
    np.testing.assert_allclose(information, expected)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_cumulative_density_is_finite_for_a_far_outlier(link):
    family = build_case("cumulative")[0].with_values({"link": link})
    distribution = stats.logistic if link == "logit" else stats.norm
    actual = family.log_density(np.array([4.0, 0.0]), np.array([-90.0, 90.0]), ONE)
    np.testing.assert_allclose(actual, distribution.logsf([91.5, 91.0]))


def test_beta_density_is_accurate_in_single_precision():
    family, y, eta = Beta(kappa=9.0), np.full(50, 0.3), np.linspace(-12, 12, 50)
    actual = family.log_density(y.astype(np.float32), eta.astype(np.float32), ONE)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, family.log_density(y, eta, ONE), atol=5e-5)


def test_outlier_distributions_are_normalized():
    responses = np.array([0, 0, 2, 5, 9.0])
    counts = FAMILIES["hurdle_poisson"].fit_outlier_family(responses)
    masses = counts.density(np.arange(1e6), ETA, ONE)
    assert masses[0] < 1e-15
    assert masses.sum() == pytest.approx(1, abs=2e-3)
    y = special.expit(logits := np.linspace(-30, 30, 6001))
    densities = Beta().fit_outlier_family(np.array([0.1, 0.2, 0.4])).density(y, ETA, ONE)
    assert np.trapezoid(densities * y * (1 - y), logits) == pytest.approx(1)
