from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesrobust as br
from bayesrobust.results.pooling import apply_rubins_rules

DRAW_COUNT = 100_000
NORMAL_SCORES = stats.norm.ppf(np.arange(1, DRAW_COUNT + 1) / (DRAW_COUNT + 1))


def compute_rubin_interval(estimates, variances):
    """Return the total sd and the 95% limits of Rubin (1987)."""
    m, within = len(estimates), np.mean(variances, axis=0)
    increase = (1 + 1 / m) * np.var(estimates, axis=0, ddof=1) / within
    sd, dof = np.sqrt(within * (1 + increase)), (m - 1) * (1 + 1 / increase) ** 2
    return sd, *stats.t.interval(0.95, dof, np.mean(estimates, axis=0), sd)


@pytest.fixture(scope="module")
def tables():
    """Tables that differ in the x of every third row. Row 1 is an outlier."""
    rng = np.random.default_rng(0)
    x, is_imputed = rng.normal(size=90), np.arange(90) % 3 == 0
    y = 1 + 2 * x + rng.normal(size=90) + 30 * (np.arange(90) == 1)
    data = pd.DataFrame({"y": y, "g": list("ab") * 45}, index=np.arange(90)[::-1] + 100)
    imputed = (y - 1) * 0.4 + rng.normal(0, 0.45, (4, 90))
    return [data.assign(x=np.where(is_imputed, values, x)) for values in imputed]


@pytest.fixture(scope="module")
def pooled(tables):
    return br.pool_fits(br.fit("y ~ x + g", table, seed=i) for i, table in enumerate(tables))


@pytest.mark.parametrize("means", [[0, 0.5], [-0.6, 0.6, 0.1], np.linspace(-2, 2, 10)])
def test_normal_posteriors_give_rubins_interval(means):
    table = apply_rubins_rules(np.add.outer(means, NORMAL_SCORES)[..., None], None, 0.95)
    expected = compute_rubin_interval(means, np.ones(len(means)))
    assert_allclose(table.loc[0, ["sd", "lower", "upper"]], expected, atol=0.03)


def test_limits_keep_skew_and_support():
    draws = np.exp(np.add.outer([0, 1e-9, 0], NORMAL_SCORES))
    table = apply_rubins_rules(np.stack([draws, draws > 1, 0 * draws], axis=-1), None, 0.9)
    expected = [stats.lognorm.interval(0.9, 1), [0, 1], [0, 0]]
    assert_allclose(table[["lower", "upper"]], expected, rtol=1e-3)
    assert_allclose(table["missing_information"], 0, atol=1e-6)


def test_summary_follows_rubins_rules(pooled):
    summaries = [fit.summary().iloc[:3] for fit in pooled.fits]
    sd, lower, upper = compute_rubin_interval(
        [summary["mean"] for summary in summaries], [summary["sd"] ** 2 for summary in summaries]
    )
    summary = pooled.summary().iloc[:3]
    assert summary.columns.tolist() == [*summaries[0], "missing_information"]
    assert_allclose(summary["mean"], pooled.params)
    assert_allclose(summary["sd"], sd, rtol=0.05)
    # The posteriors are only approximately Normal.
    assert_allclose((summary[["lower", "upper"]].to_numpy().T - [lower, upper]) / sd, 0, atol=0.3)
    assert pooled.draws.columns.equals(pooled.summary().index)


def test_derive_and_predict_agree_with_summary(pooled):
    columns = ["mean", "lower", "upper"]
    expected = pooled.summary(0.8).loc["Intercept", columns]
    assert_allclose(pooled.derive("Intercept", 0.8)[columns].iloc[0], expected, atol=0.02)
    table = pooled.predict({"x": [None, 0, 9], "g": list("aaa")}, ci_prob=0.8)
    assert_allclose(table.loc[1, columns].astype(float), expected, atol=0.02)
    assert table.loc[0, columns].isna().all()
    assert table["extrapolated"].tolist() == [False, False, True]


def test_prediction_for_fitted_rows_is_wider_where_imputed(pooled, tables):
    error_state = np.geterr()
    means, inliers = pooled.predict(), pooled.predict(kind="inlier")
    widths = means["upper"] - means["lower"]
    assert means.index.equals(tables[0].index)
    single = pooled.fits[0].predict()
    inflation = widths / (single["upper"] - single["lower"])
    assert inflation[::3].median() > inflation[2::3].median()
    assert ((inliers["upper"] - inliers["lower"] > widths)[2::3]).all()
    assert np.geterr() == error_state


def test_fits_with_more_draws_do_not_weigh_more(pooled, tables):
    longer = br.fit("y ~ x + g", tables[1], seed=1, draws=4000)
    draw_counts = br.pool_fits([pooled.fits[0], longer]).draws.groupby("imputation").size()
    assert draw_counts.tolist() == [len(pooled.fits[0].draws)] * 2


def test_repr_shows_imputations_and_outliers(pooled):
    assert 188 in pooled.outliers
    assert "impute again" in pooled.diagnostics.cautions[0]
    for text in (repr(pooled), pooled._repr_html_()):
        assert "4 imputations" in text and "missing information" in text and "188" in text


def test_logistic_fits_give_odds_ratios(tables):
    fits = [br.fit("I(y > 1) ~ x", table, "plain", seed=1) for table in tables[:2]]
    summary = br.pool_fits(fits).summary()
    assert_allclose(summary["odds_ratio_upper"], np.exp(summary["upper"]))
    assert "Odds ratios" in repr(br.pool_fits(fits))


def test_identical_tables_give_caution(pooled):
    assert "identical" in br.pool_fits([pooled.fits[0]] * 2).diagnostics.cautions[0]
    assert not any("identical" in caution for caution in pooled.diagnostics.cautions)


def test_nonconvergence_of_one_fit_is_reported(pooled):
    fit = pooled.fits[1]
    diagnostics = replace(fit.diagnostics, converged=False, headline="NOT CONVERGED.")
    result = br.pool_fits([pooled.fits[0], br.Fit(fit.model, fit.trace, diagnostics)])
    assert not result.diagnostics.converged
    assert repr(result).startswith("NOT CONVERGED. This applies to 1 of 2 fits.")


@pytest.mark.parametrize(
    ("build_fit", "message"),
    [
        (lambda data: br.fit("y ~ x", data, seed=1), "formula"),
        (lambda data: br.fit("y ~ x + g", data, "gaussian", seed=1), "likelihood"),
        (lambda data: br.fit("y ~ x + g", data.replace("b", "c"), seed=1), "coefficients"),
        (lambda data: br.fit("y ~ x + g", data, yerr=0.1, seed=1), "options"),
        (lambda data: br.fit("y ~ x + g", data, priors={"x": (0, 9)}, seed=1), "priors"),
        (lambda data: br.fit("y ~ x + g", data[:-1], seed=1), r"different rows \(90 and 89\)"),
        (lambda data: br.estimate("y ~ x + g", data, "ols"), "Bayesian fit"),
    ],
)
def test_fits_of_different_models_raise(pooled, tables, build_fit, message):
    with pytest.raises(br.InputError, match=rf"fits\[1\].*{message}"):
        br.pool_fits([pooled.fits[0], build_fit(tables[1])])


def test_single_fit_raises(pooled):
    with pytest.raises(br.InputError, match="2 or more"):
        br.pool_fits(pooled.fits[:1])
    with pytest.raises(br.InputError, match="list of fits, not a Fit"):
        br.pool_fits(pooled.fits[0])
