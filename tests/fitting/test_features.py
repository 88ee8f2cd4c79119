"""End-to-end fits: curves, errors in x, censoring, groups, sigma formulas and autocorrelation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import bayesrobust as br
from benchmarks.features import FEATURES, simulate_feature_data


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("likelihood", ["mixture", "student_t", "gaussian"])
def test_feature_recovers_its_coefficients_and_predicts(feature, likelihood):
    data = simulate_feature_data(feature, 200, 0)
    fit = FEATURES[feature].fit(data, likelihood=likelihood, seed=1, progress=False)
    truth = pd.Series(FEATURES[feature].truth)[: None if likelihood == "mixture" else 2]
    summary = fit.summary().loc[truth.index]
    assert np.all(np.abs(summary["mean"] - truth) < 3.5 * summary["sd"])
    new = data.x[:5] if feature == "curve" else data[:5]
    mean, inlier = fit.predict(new), fit.predict(new, "inlier")
    np.testing.assert_allclose(mean["mean"], fit.fitted[:5], atol=1e-6)
    assert np.all(inlier["upper"] - inlier["lower"] > mean["upper"] - mean["lower"])


@pytest.mark.parametrize("sampler", ["emcee", pytest.param("pymc", marks=pytest.mark.slow)])
@pytest.mark.parametrize("feature", ["curve", pytest.param("limits", marks=pytest.mark.slow)])
def test_other_samplers_match_the_default(feature, sampler):
    data = simulate_feature_data(feature, 60, 0)
    reference, fit = (
        FEATURES[feature].fit(data, sampler=name, seed=1, progress=False)
        for name in ("auto", sampler)
    )
    assert np.all(np.abs(fit.params - reference.params) < 0.15 * reference.summary()["sd"][:2])


def estimate_corrected_moments(data, x_error_sd):
    """Return least squares with the error variance of x subtracted, which is consistent.

    It shares the sampling error of a fit to the same data, so the two can be compared closely.
    """
    X = np.column_stack([np.ones_like(data["y"]), *(data[name] for name in data if name != "y")])
    gram = X.T @ X
    gram[1, 1] -= len(X) * x_error_sd**2
    return np.linalg.solve(gram, X.T @ data["y"])


def test_errors_in_x_do_not_attenuate_the_slope():
    x, error, noise = np.random.default_rng(0).normal(size=(3, 2000))
    data = {"x": x + error, "y": 2 * x + 0.5 * noise}
    assert br.fit("y ~ x", data, seed=1).params["x"] == pytest.approx(1, abs=0.1)
    fit = br.fit("y ~ x", data, xerr={"x": 1}, seed=1)
    assert fit.params["x"] == pytest.approx(estimate_corrected_moments(data, 1)[1], abs=0.15)


def test_errors_in_x_do_not_bias_a_correlated_exact_predictor():
    z, independent_part, error, noise = np.random.default_rng(0).normal(size=(4, 1000))
    data = {
        "x": z + independent_part + 0.7 * error,
        "z": z,
        "y": 2 * (z + independent_part) + noise,
    }
    assert br.fit("y ~ x + z", data, xerr={"x": 0.7}, seed=1).params.tolist() == pytest.approx(
        estimate_corrected_moments(data, 0.7), abs=0.05
    )


def test_hogg_flags_points_2_3_and_4(shared_data_directory):
    fit = br.fit(
        "y ~ x",
        pd.read_csv(shared_data_directory / "hogg2010.csv", index_col="id"),
        yerr="sigma_y",
        seed=1,
    )
    assert fit.outliers.tolist() == [2, 3, 4]
    assert 2.0 < fit.params["x"] < 2.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "formula", "options"),
    [
        ("hogg2010", "y ~ x", {"yerr": "sigma_y", "xerr": {"x": "sigma_x"}, "xy_corr": "rho_xy"}),
        ("m_sigma", "obsy ~ obsx", {"yerr": "erry", "xerr": {"obsx": "errx"}}),
        ("tully_fisher", "M_K ~ logv", {"yerr": "M_K_err", "xerr": {"logv": "logv_err"}}),
        ("cepheids_sh0es", "h_mag ~ log10(period_d)", {"yerr": "sigma_h", "group": "host"}),
    ],
)
def test_measurement_tables_converge(shared_data_directory, file, formula, options):
    fit = br.fit(
        formula,
        pd.read_csv(shared_data_directory / f"{file}.csv"),
        **options,
        seed=1,
        progress=False,
    )
    assert fit.diagnostics.converged
    assert fit.diagnostics.sampler == "auto"


def test_new_groups_have_wider_intervals_than_fitted_groups():
    fit = FEATURES["groups"].fit(simulate_feature_data("groups", 400, 0), seed=1)
    band = fit.predict({"x": [0, 0], "g": [3, 999]})
    effect = fit.group_effects().loc[("group_intercept", 3), "mean"]
    assert band["mean"].tolist() == pytest.approx(
        fit.params["Intercept"] + np.array([effect, 0]), abs=0.06
    )
    assert band["upper"][1] - band["lower"][1] == pytest.approx(
        4 * fit.summary().loc["group_sd", "mean"], rel=0.15
    )


def test_high_variance_region_is_not_flagged():
    # Each run of 100 rows holds the same Normal quantiles, so that none is extreme by chance.
    x, quantiles = np.linspace(0, 4, 300), special.ndtri((np.arange(100) + 0.5) / 100)
    noise = np.random.default_rng(0).permuted(np.tile(quantiles, (3, 1)), axis=1).ravel()
    data = {"x": x, "y": x + 0.1 * np.exp(x) * noise}
    fit = br.fit("y ~ x", data, sigma="~ x", seed=1)
    assert len(br.fit("y ~ x", data, seed=1).outliers) <= 3
    assert len(fit.outliers) == 0
    np.testing.assert_allclose(fit.scatter({"x": [0, 4]}), 0.1 * np.exp([0, 4]), rtol=0.2)


def test_inlier_prediction_requires_the_sigma_columns():
    fit = br.fit("y ~ x", simulate_feature_data("groups", 60, 0), sigma="~ g", seed=1)
    assert np.isfinite(fit.predict({"x": [0]})["upper"]).all()
    with pytest.raises(br.InputError, match="sigma='~ g'"):
        fit.predict({"x": [0]}, "inlier")


def test_autocorrelated_outlier_does_not_flag_the_next_row():
    data = simulate_feature_data("autocorrelation", 400, 1)
    fit = br.fit("y ~ x", data, autocorrelation=True, seed=1)
    is_outlier = (data.y - 1 - 2 * data.x).abs() > 4
    assert np.mean((fit.outlier_probability > 0.5) != is_outlier) < 0.015
    assert (
        fit.summary().loc["Intercept", "sd"]
        > 2 * br.fit("y ~ x", data, seed=1).summary().loc["Intercept", "sd"]
    )


@pytest.mark.slow
def test_censored_outliers_do_not_bias_the_fit():
    fits = [
        FEATURES["limits"].fit(simulate_feature_data("limits", 300, seed), seed=1)
        for seed in range(8)
    ]
    means = np.mean([fit.summary()["mean"][["Intercept", "x", "sigma"]] for fit in fits], axis=0)
    assert np.all(np.abs(means - [1, 2, 1]) < [0.15, 0.15, 0.1])
