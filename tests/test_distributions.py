"""`OutlierMixture` in a user's own PyMC model."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, stats

import bayesrobust as br
from bayesrobust.distributions import OutlierMixture, compute_outlier_probability
from tests.model.test_conformance import INTERPRETED_MODE


def build_posterior(**draws):
    variables = {name: (("chain", "draw"), [values]) for name, values in draws.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def test_outlier_probability_follows_bayes_rule_with_dims_and_data():
    y, sigma, share = np.array([0.2, -1.0, 3.0, 40.0]), np.array([1.0, 1.5]), np.array([0.1, 0.3])
    with pm.Model(coords={"star": list("abcd")}) as model:
        inliers = pm.Normal.dist(0, pm.HalfNormal("sigma"))
        observed = pm.Data("brightness", y, dims="star")
        OutlierMixture("y", inliers, outliers=pm.Cauchy.dist(1, 5), observed=observed, dims="star")
    actual = compute_outlier_probability(
        build_posterior(sigma=sigma, outlier_share=share), model=model
    )
    outlier = share * stats.cauchy.pdf(y[:, None], 1, 5)
    expected = outlier / (outlier + (1 - share) * stats.norm.pdf(y[:, None], 0, sigma))
    np.testing.assert_allclose(actual, expected.mean(axis=1), rtol=1e-7)
    assert actual.dims == ("star",) and list(actual["star"]) == list("abcd")


SUPPORTS = {
    "real": (lambda: pm.Laplace.dist(1, 2), [0.5, 1, 4], (-np.inf, np.inf)),
    "positive": (lambda: pm.Gamma.dist(3, 1), [2.0, 3, 4], (0, np.inf)),
    "unit interval": (lambda: pm.Beta.dist(3, 4), [0.3, 0.5], (0, 1)),
    "truncated": (lambda: pm.TruncatedNormal.dist(0, 1, lower=-1), [0.3, 0.5], (-1, np.inf)),
    "counts": (lambda: pm.Poisson.dist(3), [2, 3, 4], np.arange(10**6)),
    "binomial": (lambda: pm.Binomial.dist(8, 0.3), [2, 3, 4], np.arange(9)),
    "binary": (lambda: pm.Bernoulli.dist(0.3), [0, 1], np.arange(2)),
    "ordered": (lambda: pm.OrderedLogistic.dist(0.0, [-1.0, 1.0]), [0, 2], np.arange(3)),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_default_outliers_share_the_support_of_the_inliers(name):
    build_inliers, y, support = SUPPORTS[name]
    with pm.Model():
        mixture = OutlierMixture("y", build_inliers(), observed=y, outlier_share=0.3)
    _, _, inliers, outliers = mixture.owner.inputs
    value = mixture.type.clone(shape=(None,))()
    scalar = pm.distributions.shape_utils.change_dist_size(outliers, value.shape)
    log_density = pm.pytensorf.compile([value], pm.logp(scalar, value), mode=INTERPRETED_MODE)
    if isinstance(support, tuple):
        mass = integrate.quad(lambda x: np.exp(log_density([x])[0]), *support)[0]
    else:
        mass = np.exp(log_density(support[:20_000])).sum()
    assert mass == pytest.approx(1, abs=0.02)
    draws = pm.draw(mixture, 20, random_seed=1, mode=INTERPRETED_MODE)
    assert draws.dtype == inliers.dtype and np.isfinite(log_density(draws.ravel())).all()


def test_invalid_arguments_are_named():
    with pm.Model() as model:
        named, inliers = pm.Normal("mu"), pm.Normal.dist()
        for message, arguments in {
            "inliers must be an unnamed": {"inliers": named, "observed": [1.0]},
            "outliers must be an unnamed": {"inliers": inliers, "outliers": 3.0},
            "Pass observed=": {"inliers": inliers},
            "missing or infinite": {"inliers": inliers, "observed": [1.0, np.nan]},
            "outlier_share must": {"inliers": inliers, "observed": [1.0], "outlier_share": 1.5},
        }.items():
            with pytest.raises(br.InputError, match=message):
                OutlierMixture("y", **arguments)
        with pytest.raises(br.InputError, match="no observed OutlierMixture"):
            compute_outlier_probability(build_posterior(mu=[0.0]))
        for name in "ab":
            OutlierMixture(name, pm.Normal.dist(named), observed=[0.0, 1.0])
        with pytest.raises(br.InputError, match="var_name must be one of 'a', 'b'"):
            compute_outlier_probability(build_posterior(mu=[0.0]))
    assert [rv.name for rv in model.free_RVs] == ["mu", "outlier_share", "b_outlier_share"]


@pytest.mark.slow
@pytest.mark.parametrize("is_count", [False, True])
def test_whole_workflow_finds_outliers_far_from_the_starting_point(is_count):
    rng = np.random.default_rng(0)
    x, is_outlier = rng.normal(size=100), np.arange(100) < 10
    y = rng.poisson(np.exp(4 + 0.5 * x)) if is_count else 4 + 0.5 * x + rng.normal(0, 0.05, 100)
    y[is_outlier] = y[is_outlier] * 5
    with pm.Model(coords={"row": range(100)}) as model:
        beta = pm.Normal("beta", 0, 10, shape=2)
        eta = beta[0] + beta[1] * pm.Data("x", x, dims="row")
        if is_count:
            inliers = pm.Poisson.dist(pm.math.exp(eta))
        else:
            inliers = pm.Normal.dist(eta, pm.HalfNormal("sigma", 5))
        OutlierMixture("y", inliers, observed=pm.Data("response", y, dims="row"), dims="row")
        idata = pm.sample(500, chains=4, random_seed=1, progressbar=False, quiet=True)
        pm.compute_log_likelihood(idata, progressbar=False)
        assert np.array_equal(compute_outlier_probability(idata) > 0.5, is_outlier)
        assert pm.sample_prior_predictive(5, random_seed=1)["prior_predictive"]["y"].size == 500
    np.testing.assert_allclose(
        idata["posterior"]["beta"].mean(["chain", "draw"]), [4, 0.5], atol=0.06
    )
    assert np.isfinite(az.loo(idata).elpd)
    with model:
        pm.set_data({"x": [0.0], "response": np.zeros(1, y.dtype)}, coords={"row": [0]})
        new = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False)
    expected = np.exp(4) if is_count else 4
    assert float(new["posterior_predictive"]["y"].median()) == pytest.approx(expected, rel=0.1)


def test_default_outliers_accept_an_observed_zero():
    with pm.Model() as model:
        y = OutlierMixture("y", pm.Exponential.dist(1), observed=[0.0, 0.5, 2], outlier_share=0.1)
    assert np.isfinite(pm.logp(y, model.rvs_to_values[y]).eval(mode=INTERPRETED_MODE)).all()
