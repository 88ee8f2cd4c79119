"""Bayesian fits of degenerate, badly scaled and invalid inputs."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from threadpoolctl import threadpool_info

import bayesrobust as br
from tests.cases import simulate_line_with_outliers

OUTLIER_ROWS = [0, 7, 14, 21, 28]


@pytest.fixture(
    params=[
        "mixture",
        "student_t",
        pytest.param("mixture by emcee", marks=pytest.mark.slow),
        "mixture by hamiltonian",
    ]
)
def fit_table(request, force_hamiltonian_sampler):
    """Return a function that fits with the likelihood and sampler in ``request.param``."""
    likelihood, _, sampler = request.param.partition(" by ")
    if sampler == "hamiltonian":
        force_hamiltonian_sampler()
    sampler = "emcee" if sampler == "emcee" else "auto"

    def fit_with_sampler(data, formula="y ~ x", **options):
        return br.fit(formula, data, likelihood, sampler=sampler, seed=1, progress=False, **options)

    return fit_with_sampler


def has_message(result, fragment):
    return any(fragment in message for message in result.diagnostics.messages)


def test_exact_line_with_one_outlier_is_recovered(fit_table):
    data = pd.DataFrame({"x": np.arange(12.0), "y": 3 + 0.5 * np.arange(12)})
    data.loc[5, "y"] = 90
    result = fit_table(data)
    np.testing.assert_allclose(result.params, [3, 0.5], atol=1e-7)
    assert result.outliers.tolist() == [5]
    assert has_message(result, "The fit is exact")
    assert np.isfinite(result.summary()).all(axis=None)


@pytest.mark.parametrize("value", [0.0, 4.2])
def test_constant_response_gives_zero_slope(fit_table, value):
    np.testing.assert_allclose(
        fit_table(simulate_line_with_outliers().assign(y=value)).params, [value, 0], atol=1e-7
    )


def test_ties_do_not_collapse_the_scale(fit_table):
    y = [1, 1, 1, 1, 1, 1, 1, 1, 2, 1, 1, 3, 1, 2, 4, 1, 3, 5, 4, 5]
    result = fit_table({"x": np.arange(20), "y": y})
    assert result.summary().loc["sigma", "lower"] >= 0.5
    assert len(result.outliers) <= 1
    assert has_message(result, "12 of 20 values of y are tied at 1")


def test_timestamps_are_accepted_as_numbers_or_dates(fit_table):
    steps = np.arange(40)
    y = 4 * steps + np.random.default_rng(0).normal(0, 0.5, 40)
    assert fit_table({"x": 1.6e12 + 1000 * steps, "y": y}).params["x"] == pytest.approx(
        0.004, abs=2e-5
    )
    dated = fit_table({"x": pd.date_range("2021-01-01", periods=40), "y": y})
    assert dated.params["x"] == pytest.approx(4, abs=0.02)
    assert has_message(dated, "days")


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_fit_is_equivariant_under_extreme_units(fit_table, unit):
    reference, scaled = (
        fit_table(simulate_line_with_outliers()),
        fit_table(simulate_line_with_outliers().assign(y=simulate_line_with_outliers().y * unit)),
    )
    assert np.all(
        np.abs(scaled.params / unit - reference.params) < 0.1 * reference.summary()["sd"][:2]
    )
    np.testing.assert_allclose(scaled.outlier_probability, reference.outlier_probability, atol=0.02)


@pytest.mark.parametrize("placeholder", [1e30, -999999])
def test_placeholder_in_y_does_not_change_the_fit(fit_table, placeholder):
    reference, data = fit_table(simulate_line_with_outliers()), simulate_line_with_outliers()
    data.loc[7, "y"] = placeholder
    result = fit_table(data)
    assert np.all(np.abs(result.params - reference.params) < 0.25 * reference.summary()["sd"][:2])
    assert result.outliers.tolist() == OUTLIER_ROWS


def test_placeholder_in_x_does_not_change_the_fit(fit_table):
    data = simulate_line_with_outliers()
    data.loc[7, "x"] = -999999
    line, parabola = fit_table(data), fit_table(data, "y ~ x + I(x**2)")
    assert line.outliers.tolist() == OUTLIER_ROWS
    for result in (line, parabola):
        np.testing.assert_allclose(result.predict({"x": [0.2, 0.8]})["mean"], [1.4, 2.6], atol=0.1)


def test_placeholder_in_x_does_not_attenuate_a_weak_slope():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": (x := rng.normal(size=100)), "y": 0.3 * x + rng.normal(size=100)})
    expected = br.fit("y ~ x", data[:99], seed=1).summary().loc["x"]
    data.loc[99, "x"] = -999999
    result = br.fit("y ~ x", data, seed=1)
    assert result.params["x"] == pytest.approx(expected["mean"], abs=0.5 * expected["sd"])
    assert result.outliers.tolist() == [99]


def test_rare_dummy_keeps_its_effect(fit_table):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "d": np.arange(40) < 3}).astype(float)
    result = fit_table(data.assign(y=data.x + 10 * data.d + rng.normal(0, 0.1, 40)), "y ~ x + d")
    assert result.params["d"] == pytest.approx(10, abs=0.3)
    assert result.outlier_probability[:3].max() < 0.2


def test_single_row_level_is_reported_and_unused_level_is_dropped(fit_table):
    levels = pd.Categorical(["a"] * 15 + ["b"] * 14 + ["c"], categories=list("abcd"))
    result = fit_table(simulate_line_with_outliers().assign(g=levels), "y ~ x + g")
    assert result.params.index.tolist() == ["Intercept", "x", "g[T.b]", "g[T.c]"]
    assert has_message(result, "g[T.c] rests on one row")
    assert result.outliers.tolist() == OUTLIER_ROWS


def test_collinear_columns_are_fitted_and_reported(fit_table):
    result = fit_table(
        simulate_line_with_outliers().assign(twice=2 * simulate_line_with_outliers().x),
        "y ~ x + twice",
    )
    np.testing.assert_allclose(
        result.residuals, fit_table(simulate_line_with_outliers()).residuals, atol=0.01
    )
    assert has_message(result, "cannot separate x, twice")


def test_more_columns_than_rows_are_fitted_and_reported():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 10))).add_prefix("x")
    result = br.fit("x0 ~ .", data, seed=1)
    assert result.residuals.abs().max() < 0.1
    assert has_message(result, "cannot separate")


@pytest.mark.parametrize(
    "labels", [np.arange(30)[::-1], np.arange(30) // 2, [f"s{i}" for i in range(30)]]
)
def test_results_keep_the_input_index(labels):
    data = simulate_line_with_outliers().set_axis(labels).assign(unused=np.nan)
    data.iloc[3, 0] = np.nan
    result = br.fit("y ~ x", data, seed=1)
    for series in (result.outlier_probability, result.residuals):
        assert series.index.equals(data.index)
        assert np.flatnonzero(series.isna()).tolist() == [3]
    assert np.flatnonzero(result.outlier_probability > 0.5).tolist() == OUTLIER_ROWS
    assert "1 " in result.diagnostics.notes[0]
    assert result.idata.log_likelihood["y"].sizes["row"] == 29


def test_other_containers_give_the_same_fit():
    expected = br.fit("y ~ x", simulate_line_with_outliers(), seed=1).params
    for data in (
        simulate_line_with_outliers().convert_dtypes(),
        simulate_line_with_outliers().convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(simulate_line_with_outliers()),
    ):
        np.testing.assert_array_equal(br.fit("y ~ x", data, seed=1).params, expected)


def test_outlier_probability_depends_on_yerr(fit_table):
    data = simulate_line_with_outliers().drop(OUTLIER_ROWS).assign(e=0.1)
    data.loc[[3, 20], "y"] += 3
    data.loc[20, "e"] = 5
    assert fit_table(data, yerr="e").outliers.tolist() == [3]


def test_zero_yerr_requires_scatter():
    data = simulate_line_with_outliers().assign(e=np.where(np.arange(30) == 4, 0, 0.05))
    assert br.fit("y ~ x", data, yerr="e", seed=1).outliers.tolist() == OUTLIER_ROWS
    with pytest.raises(br.InputError, match=r"\(e\) is zero in row 4"):
        br.fit("y ~ x", data, yerr="e", scatter=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelyhood": "gaussian"}, "likelyhood.*likelihood.*sampler"),
        ({"likelihood": "cauchy"}, "'student_t'.*got 'cauchy'"),
        ({"sampler": "nuts"}, "'auto', 'pymc', 'emcee'"),
        ({"priors": {"slope": (0, 1)}}, "'slope'.*Intercept, x, sigma"),
        ({"priors": {"x": 3}}, "prior for 'x'"),
        ({"priors": {"x": (0, -1)}}, "sigma of a Normal prior must be positive"),
        ({"priors": "wide"}, "priors must be"),
        ({"scatter": False}, "yerr"),
        ({"draws": 0}, "draws"),
        ({"draws": 10**9}, "limit is 2 GB"),
        ({"seed": -1}, "seed"),
        ({"group_slopes": "x"}, "needs group="),
        ({"autocorrelation": True, "xerr": {"x": 0.1}}, "autocorrelation together with xerr"),
        ({"likelihood": br.Nuisance(sigma_b=0.01)}, "sigma_b"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(br.InputError, match=message):
        br.fit("y ~ x", simulate_line_with_outliers(), **options)


def test_priors_are_in_data_units():
    priors = {"x": (500, 1), "sigma": br.Prior("Uniform", lower=2000, upper=2001)}
    result = br.fit(
        "y ~ x",
        simulate_line_with_outliers().assign(y=1000 * simulate_line_with_outliers().y),
        "gaussian",
        priors=priors,
        seed=1,
    )
    assert result.summary().loc["x", ["mean", "sd"]].tolist() == pytest.approx([500, 1], abs=0.1)
    assert result.summary().loc["sigma", "mean"] == pytest.approx(2000.5, abs=0.1)
    assert result.model.priors["x"] == "Normal(mu=500, sigma=1)"


def test_columns_may_share_names_with_parameters():
    data = (
        simulate_line_with_outliers()
        .rename(columns={"x": "sigma"})
        .assign(weight=np.cos(np.arange(30)))
    )
    result = br.fit("y ~ sigma + weight", data, seed=1)
    assert result.summary().index.is_unique
    assert result.modes.columns.is_unique
    with pytest.raises(br.InputError, match="both"):
        br.Model("y ~ sigma", data, priors={"sigma": (2, 1)})


def test_predict_propagates_missing_values_and_rejects_unseen_levels():
    result = br.fit("y ~ x + g", simulate_line_with_outliers().assign(g=list("ab") * 15), seed=1)
    predicted = result.predict(pd.DataFrame({"x": [0.5, np.nan, 3], "g": "a"}, index=list("pqr")))
    assert predicted["mean"].isna().tolist() == [False, True, False]
    assert predicted["extrapolated"].tolist() == [False, False, True]
    with pytest.raises(br.InputError, match="'c'"):
        result.predict({"x": [0.5], "g": ["c"]})


def test_concurrent_fits_match_sequential_fits():
    before = threadpool_info()
    expected = [
        br.fit("y ~ x", simulate_line_with_outliers(), seed=seed).params for seed in range(6)
    ]
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(
                lambda seed: br.fit("y ~ x", simulate_line_with_outliers(), seed=seed).params,
                range(6),
            )
        )
    np.testing.assert_array_equal(results, expected)
    assert threadpool_info() == before


@pytest.mark.parametrize("sampler", ["auto", "emcee"])
def test_keyboard_interrupt_restores_thread_state(sampler, monkeypatch):
    def raise_interrupt(self, steps=1):
        raise KeyboardInterrupt

    before = threading.active_count(), threadpool_info()
    monkeypatch.setattr("bayesrobust.progress.Progress.add_steps", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        br.fit("y ~ x", simulate_line_with_outliers(), sampler=sampler)
    assert (threading.active_count(), threadpool_info()[: len(before[1])]) == before


def test_default_fit_does_not_import_heavy_libraries():
    code = (
        "import sys, bayesrobust as br;"
        "repr(br.fit('y ~ x', br.datasets.load('line60')));"
        "print(list({'pymc', 'pytensor', 'matplotlib', 'arviz', 'xarray'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "[]\n"
    )
