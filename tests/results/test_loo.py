import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesrobust as br
from bayesrobust.numerics.importance import compute_psis_weights, estimate_bridge_log_ratio
from bayesrobust.results.refit import compute_exact_loo_log_density
from benchmarks.loo import build_cases, score_by_refitting


def simulate_linear_table(n, seed=0):
    rng = np.random.default_rng(seed)
    x = np.linspace(0, 1, n)
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + rng.normal(0, 0.1, n)})


def compute_exact_gaussian_loo(data):
    """Compute the Student-t LOO densities under flat priors on beta and log(sigma)."""
    X, y = np.column_stack([np.ones(len(data)), data.x]), data.y.to_numpy()
    densities = []
    for row in range(len(y)):
        X_train, y_train = np.delete(X, row, axis=0), np.delete(y, row)
        beta, residual_sum_of_squares, *_ = np.linalg.lstsq(X_train, y_train)
        nu, leverage = len(y_train) - 2, X[row] @ np.linalg.inv(X_train.T @ X_train) @ X[row]
        scale = np.sqrt(residual_sum_of_squares[0] / nu * (1 + leverage))
        densities.append(stats.t.logpdf(y[row], nu, X[row] @ beta, scale))
    return np.array(densities)


VAGUE_PRIORS = {
    "Intercept": "flat",
    "x": "flat",
    "sigma": br.Prior("LogNormal", mu=0.0, sigma=100.0),
}


@pytest.mark.slow
def test_loo_agrees_with_brute_force_refits_on_20_rows():
    data = br.datasets.load("line20")[["x", "y"]]
    priors = {"Intercept": (0, 100), "x": (0, 10), "sigma": br.Prior("HalfCauchy", beta=5.0)}
    options = {"likelihood": br.StudentT(3), "priors": priors, "seed": 1}
    expected = []
    for label, row in data.iterrows():
        a, b, sigma = (
            br.fit("y ~ x", data.drop(label), **options).trace.constrained_draws.reshape(-1, 3).T
        )
        expected.append(np.log(stats.t.pdf(row.y, 3, a + b * row.x, sigma).mean()))
    result = br.fit("y ~ x", data, **options).loo()
    np.testing.assert_allclose(result.elpd_i, expected, atol=0.08)
    assert result.elpd == pytest.approx(sum(expected), abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stars", "lone", "counts"])
def test_loo_agrees_with_refitting_from_scratch(name):
    formula, data, options = build_cases()[name]
    expected = sum(score_by_refitting(formula, data, label, **options) for label in data.index)
    assert br.fit(formula, data, seed=1, **options).loo().elpd == pytest.approx(expected, abs=2)


def test_outlier_is_scored_by_a_density_that_has_not_seen_it():
    formula, data, _ = build_cases()["lone"]
    fit = br.fit(formula, data, seed=1)
    result = fit.loo()
    assert result.elpd_i[0] == pytest.approx(score_by_refitting(formula, data, 0), abs=0.3)
    assert "from scratch" in repr(result) and 0 in result.refitted
    with pytest.warns(br.ConvergenceWarning, match="row.* 0.*may be outliers"):
        assert fit.loo(max_refits=0).elpd_i[0] > result.elpd_i[0] + 1


def simulate_leverage_cluster(n):
    x, y = np.random.default_rng(0).normal(size=(2, n))
    is_outlier = np.arange(n) < n // 10
    return {"x": np.where(is_outlier, 8 + x / 2, x), "y": np.where(is_outlier, y, 1 + 2 * x + y)}


@pytest.mark.slow
def test_folds_do_not_inflate_the_density_of_a_cluster():
    fit = br.fit("y ~ x", simulate_leverage_cluster(400), seed=1)
    # Doubling the outlier weight of each of the 40 rows would add 28.
    assert fit.loo(max_refits=2).elpd == pytest.approx(fit.loo(max_refits=40).elpd, abs=10)


def test_many_outliers_are_scored_as_new_rows_without_refits():
    data = simulate_leverage_cluster(2100)
    fit = br.fit("y ~ x", data, draws=300, seed=1)
    expected = fit.screen(data)["log_density"][:210].sum()
    for subsample in (None, 200):
        result = fit.loo(subsample=subsample)
        assert result.refitted.empty and not result.warning
        assert result.elpd_i[:210].sum() == pytest.approx(expected, abs=3)


def test_screen_gives_the_predictive_density():
    data = simulate_linear_table(30)
    fit = br.fit("y ~ x", data[1:], "gaussian", priors=VAGUE_PRIORS, seed=1)
    scores = fit.screen(data[:2].assign(y=[data.y[0], np.nan]))["log_density"]
    assert scores[0] == pytest.approx(compute_exact_gaussian_loo(data)[0], abs=0.03)
    assert np.isnan(scores[1])


def test_leverage_outlier_is_reported_and_refitted():
    data = simulate_linear_table(30).rename(index={29: "far"})
    data.loc["far"] = [3.0, 7 + 20 * 0.1]
    fit = br.fit("y ~ x", data, "gaussian", priors=VAGUE_PRIORS, seed=1)
    result = fit.loo()
    assert list(result.refitted) == ["far"]
    assert "row far" in repr(result)
    assert not result.warning
    np.testing.assert_allclose(result.elpd_i, compute_exact_gaussian_loo(data), atol=0.1)

    with pytest.warns(br.ConvergenceWarning, match="row far.*max_refits=1"):
        capped = fit.loo(max_refits=0)
    assert list(capped.unreliable) == ["far"]
    assert repr(capped).startswith("UNRELIABLE")
    assert capped.elpd > result.elpd + 1


def test_refit_is_exact_without_posterior_overlap():
    data = simulate_linear_table(30)
    data.loc[29, "y"] = -999999
    result = br.fit("y ~ x", data, "gaussian", priors=VAGUE_PRIORS, seed=1).loo()
    assert result.elpd_i[29] == pytest.approx(compute_exact_gaussian_loo(data)[29], abs=0.1)


def test_loo_matches_arviz_and_refit(get_fit, feature):
    import arviz as az

    fit = get_fit(feature)
    result = fit.loo()
    log_likelihood = fit.idata["log_likelihood"]["y"].to_numpy().reshape(-1, fit.design.n).T
    row = int(np.argsort(result.pareto_k.to_numpy())[-5])
    efficiency = min(1.0, fit.trace.ess.mean() / len(fit.theta))
    expected = az.loo_i(row, fit.idata, reff=efficiency)
    if not fit.spec.contamination:  # otherwise ArviZ uses outlier densities fitted to the row
        assert result.elpd_i.iloc[row] == pytest.approx(expected.elpd, abs=0.005)
    assert expected.elpd == pytest.approx(
        compute_exact_loo_log_density(fit, fit.model.search.starts, row), abs=0.1
    )
    lpd = special.logsumexp(log_likelihood, axis=1, b=1 / len(fit.theta)).sum()
    assert result.p == pytest.approx(lpd - result.elpd)
    assert ("one step ahead" in repr(result)) == (feature == "series")


def test_psis_matches_arviz():
    from arviz_stats.base import array_stats

    ratios = np.random.default_rng(0).normal(size=(4, 2000)) ** 2 * [[0.05], [0.2], [0.4], [0.8]]
    weights, k = compute_psis_weights(ratios)
    expected_weights, expected_k = array_stats.psislw(-ratios, r_eff=1)
    np.testing.assert_allclose(k, expected_k, atol=1e-6)
    np.testing.assert_allclose(weights, expected_weights, atol=1e-6)


def test_bridge_sampling_estimates_normalizing_constant_ratio():
    draws = np.random.default_rng(0).normal(size=(400, 2, 400)) * [[1], [3]]
    log_ratios = draws**2 / 18 - draws**2 / 2
    estimates, errors = np.transpose(
        [estimate_bridge_log_ratio(first, second[:100]) for first, second in log_ratios]
    )
    # Both tolerances are about 5 standard errors.
    assert estimates.mean() == pytest.approx(np.log(1 / 3), abs=0.025)
    assert errors.mean() == pytest.approx(estimates.std(), rel=0.18)


def test_loo_handles_constant_likelihoods_and_dropped_rows():
    data = simulate_linear_table(20).assign(limit=0)
    data.loc[3, ["y", "limit"]] = [1000, -1]  # an upper limit with probability 1 in every draw
    data.loc[5, "x"] = np.nan
    result = br.fit("y ~ x", data, "gaussian", censored="limit", seed=1).loo()
    assert (result.elpd_i[3], result.pareto_k[3]) == pytest.approx((0, 0), abs=1e-12)
    assert result.elpd_i.isna().tolist() == data.x.isna().tolist()
    assert not result.warning


def test_row_with_unit_leverage_is_predicted_by_prior():
    data = simulate_linear_table(20).assign(lone=np.arange(20) == 4)
    result = br.fit("y ~ x + lone", data, "gaussian", priors={"lone": (0, 50)}, seed=1).loo()
    assert result.elpd_i[4] == pytest.approx(stats.norm.logpdf(0, 0, 50), abs=0.1)
    fit = br.fit("y ~ x + lone", data, "gaussian", priors="flat", seed=1)
    with pytest.warns(br.ConvergenceWarning, match="row 4.*could not be refitted"):
        assert list(fit.loo().unreliable) == [4]


def test_loo_is_in_the_units_of_the_response():
    data = simulate_linear_table(30)
    unscaled, scaled = (br.fit("y ~ x", data.assign(y=data.y * c), seed=1).loo() for c in (1, 1e6))
    assert scaled.elpd == pytest.approx(unscaled.elpd - 30 * np.log(1e6), abs=0.3)


def test_subsampled_loo_matches_full_loo():
    data = simulate_linear_table(1200)
    data.loc[1199] = [8.0, 18.0]
    fit = br.fit("y ~ x", data, "gaussian", seed=1, draws=500)
    full, subsampled = fit.loo(subsample=None), fit.loo(subsample=100)
    assert subsampled.elpd == pytest.approx(full.elpd, abs=0.1)
    assert subsampled.pareto_k.count() == 100
    assert list(subsampled.refitted) == list(full.refitted) == [1199]
    assert 0 == full.subsampling_se < subsampled.subsampling_se < 0.1


def test_compare_matches_arviz():
    import arviz as az

    data = simulate_linear_table(40)
    data.loc[::7, "y"] += 3
    fits = {
        name: br.fit("y ~ x", data, name, seed=1) for name in ("gaussian", "student_t", "mixture")
    }
    table = br.compare(fits)
    assert list(table.index) == ["mixture", "student_t", "gaussian"]
    expected = az.compare(
        {name: fit.loo().to_arviz() for name, fit in fits.items()}, round_to="none"
    )
    for column in ("rank", "elpd", "se", "p", "elpd_diff", "dse", "weight"):
        np.testing.assert_allclose(table[column], expected[column].astype(float), atol=0.01)


def test_compare_rejects_different_data_and_invalid_arguments():
    data = simulate_linear_table(20)
    fit = br.fit("y ~ x", data, "gaussian", seed=1)
    arguments_by_message = {
        "different responses": {"formula": "log(y) ~ x", "data": data},
        "different rows": {"formula": "y ~ x", "data": data[1:]},
        "which rows are censored": {
            "formula": "y ~ x",
            "data": data,
            "censored": np.eye(20, dtype=int)[3],
        },
    }
    for message, arguments in arguments_by_message.items():
        with pytest.raises(br.InputError, match=message):
            br.compare({"a": fit, "b": br.fit(**arguments, likelihood="gaussian", seed=1)})
    for fits in ([fit, fit], {"a": fit}, {"a": fit, "b": br.estimate("y ~ x", data)}):
        with pytest.raises(br.InputError, match="fits"):
            br.compare(fits)
    for options in ({"refits": 3}, {"subsample": 5}, {"max_refits": -1}):
        with pytest.raises(br.InputError, match=next(iter(options))):
            br.compare({"a": fit, "b": fit}, **options)
