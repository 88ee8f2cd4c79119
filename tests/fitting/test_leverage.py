"""The default model on tables with high-leverage outliers or a high outlier fraction."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayesrobust as br
from bayesrobust.data import build_design
from bayesrobust.numerics.robust_distances import compute_robust_distances
from benchmarks.generators import CLEAN_SCENARIOS, SCENARIOS, simulate_line60, simulate_scenario

# Data set name: (formula, rows that must be flagged, rows that may be). Rows are numbered from 1.
CLASSIC_TABLES = {
    "stars": ("log_light ~ log_te", {11, 20, 30, 34}, set()),
    "hbk": ("Y ~ .", set(range(1, 11)), set()),
    "wood": ("y ~ .", {4, 6, 8, 19}, set()),
    "telef": ("Calls ~ Year", set(range(15, 21)), {14, 21}),
}
URI_FORMULA = "load ~ T + I(T**2) + I(T**3) + C(hour) + C(dow) + C(hour):T + C(hour):I(T**2)"


@pytest.mark.parametrize("name", CLASSIC_TABLES)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)
def test_classic_outliers_are_flagged_in_any_row_order(name, seed):
    formula, outliers, borderline = CLASSIC_TABLES[name]
    data = br.datasets.load(name).rename(index=lambda row: row + 1)
    fit = br.fit(formula, data.sample(frac=1, random_state=seed) if seed else data, seed=seed)
    assert set(fit.outliers) - borderline == outliers
    assert fit.outlier_probability[list(outliers)].min() > 0.9
    assert name != "stars" or fit.params["log_te"] > 1.5


def test_textbook_mixture_follows_leverage_points_with_a_caution():
    fit = br.fit(
        "log_light ~ log_te",
        br.datasets.load("stars"),
        br.Mixture(leverage=False, inliers="normal"),
        seed=1,
    )
    assert fit.modes.loc[0, "log_te"] < 0
    assert fit.diagnostics.converged
    assert any("Leverage" in caution for caution in fit.diagnostics.cautions)


def test_line60_slope_is_recovered():
    assert br.fit("y ~ x", br.datasets.load("line60"), seed=1).params["x"] == pytest.approx(
        0.508, abs=0.02
    )


@pytest.mark.slow
def test_winter_storm_uri_outage_hours_are_flagged(shared_data_directory):
    data = pd.read_csv(shared_data_directory / "ercot_uri.csv")
    data = data.assign(load=data.load_mw / 1000, T=(data.temp_f - 60) / 20)
    fit = br.fit(URI_FORMULA, data, seed=1, progress=False)
    day, is_flagged = data.timestamp_local.str[5:10], fit.outlier_probability > 0.5
    assert fit.residuals[day.isin(["02-15", "02-16"])].mean() < -15
    assert abs(fit.residuals[day == "02-14"].mean()) < 2.5
    assert is_flagged[day.isin(["02-16", "02-17"])].sum() >= 46
    assert is_flagged[data.window == "train"].mean() <= 0.02
    assert fit.diagnostics.converged
    assert any("Serial correlation" in caution for caution in fit.diagnostics.cautions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "formula", "options"),
    [
        ("cepheids_sh0es.csv", "h_mag ~ log10(period_d) + C(host)", {"yerr": "sigma_h"}),
        ("diamonds.csv", "log(price) ~ log(carat) + cut + color + clarity", {}),
    ],
)
def test_real_tables_converge_without_pymc(shared_data_directory, file, formula, options):
    diagnostics = br.fit(
        formula, pd.read_csv(shared_data_directory / file), **options, seed=1, progress=False
    ).diagnostics
    assert diagnostics.converged
    assert diagnostics.sampler == "auto"


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCENARIOS)
def test_error_is_close_to_least_squares_on_the_inliers(kind):
    errors, oracle_errors, flagged_fractions = [], [], []
    for seed in range(8):
        case = simulate_scenario(kind, 200, 4, seed)
        fit = br.fit(case.formula, case.data, seed=seed)
        errors.append(fit.params - case.coefficients)
        oracle_errors.append(case.fit_oracle() - case.coefficients)
        flagged_fractions.append(len(fit.outliers) / 200)
    max_ratio = 1.05 if kind in CLEAN_SCENARIOS else 1.5 if "60%" in kind else 1.2
    assert np.linalg.norm(errors) <= max_ratio * np.linalg.norm(oracle_errors)
    assert kind not in CLEAN_SCENARIOS or np.mean(flagged_fractions) <= 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outlier_fraction", "inliers", "max_error"), [(0.6, "flexible", 0.025), (0.7, "normal", 0.031)]
)
def test_slope_is_recovered_with_a_majority_of_outliers(outlier_fraction, inliers, max_error):
    fits = (
        br.fit(
            "y ~ x",
            simulate_line60(seed, round(60 * outlier_fraction)),
            br.Mixture(inliers=inliers),
            seed=seed,
        )
        for seed in range(100, 150)
    )
    assert np.median([abs(fit.params["x"] - 0.5) for fit in fits]) <= max_error


def test_leverage_cluster_is_flagged_with_40_predictors():
    case = simulate_scenario("30% in a far cluster", 2000, 40, 0)
    fit = br.fit(case.formula, case.data, seed=1)
    assert np.array_equal(fit.outlier_probability > 0.5, case.is_outlier)


def test_rejected_cluster_does_not_influence_the_slope():
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    data = pd.DataFrame({"x": x + 10 * (np.arange(400) < 120), "y": 2 * x + noise})
    data.loc[:119, "y"] = noise[:120]  # the slope is 0 in the cluster and 2 elsewhere
    expected = br.fit("y ~ x", data[120:], seed=1).summary().loc["x"]
    assert br.fit("y ~ x", data, seed=1).params["x"] == pytest.approx(
        expected["mean"], abs=0.1 * expected["sd"]
    )


def test_frequent_placeholders_do_not_mask_other_outliers():
    case = simulate_scenario("20% shifted by 7 sigma", 200, 4, 0)
    is_placeholder = np.arange(200) % 6 == 0
    fit = br.fit(
        case.formula, case.data.assign(y=case.data.y.mask(is_placeholder, -999999)), seed=1
    )
    assert np.mean((fit.outlier_probability > 0.5) != (case.is_outlier | is_placeholder)) < 0.02


@pytest.mark.parametrize("spacing", ["two levels with jitter", "many decades"])
def test_unevenly_spaced_x_is_not_flagged(spacing):
    z, noise = np.random.default_rng(0).normal(size=(2, 100))
    x = np.exp(3 * z) if spacing == "many decades" else 100 * (np.arange(100) < 30) + 0.01 * z
    fit = br.fit("y ~ x", {"x": x, "y": 0.05 * x + noise}, seed=1)
    assert fit.params["x"] == pytest.approx(0.05, abs=0.01)
    assert len(fit.outliers) == 0


def test_random_alignment_does_not_flag_high_leverage_inliers():
    case = simulate_scenario("clean, log-normal predictors", 200, 4, 27)
    model = br.Model(case.formula, case.data)
    assert len(model.sample(seed=1).outliers) == 0


def test_high_leverage_inliers_keep_their_full_weight():
    case = simulate_scenario("10% far out in x, on the line", 200, 1, 0)
    robust, plain = (
        br.fit(case.formula, case.data, name, seed=1).summary() for name in ("mixture", "gaussian")
    )
    assert robust.loc["x1", "sd"] == pytest.approx(plain.loc["x1", "sd"], rel=0.1)


def test_leverage_score_uses_only_untransformed_numeric_variables():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.uniform(-1, 1, 100), "g": [*"a" * 97, *"bbb"], "y": rng.normal(size=100)}
    )
    design = build_design("y ~ I(x**7) + bs(x, df=5) + g + g:x", data)
    assert not compute_robust_distances(design.predictors).leverage_score.any()


def test_correlated_integer_predictors_are_mostly_in_the_bulk():
    rng = np.random.default_rng(0)
    year = rng.integers(9, 13, 1000)
    age = year + rng.choice([5, 6, 7], 1000, p=[0.6, 0.35, 0.05])
    assert compute_robust_distances(1.0 * np.column_stack([year, age])).is_bulk.mean() > 0.8


def test_trusted_rows_select_one_mode():
    data = br.datasets.load("two_lines")
    fit = br.fit("y ~ x", data, "nuisance", yerr="e", trusted=data.index.isin([12, 23]), seed=1)
    assert fit.params["x"] == pytest.approx(-1.95, abs=0.1)
    assert len(fit.modes) == 1
    assert fit.outlier_probability[[12, 23]].tolist() == [0, 0]


def test_trusted_giant_stars_change_the_slope():
    data = br.datasets.load("stars")
    fits = [
        br.fit(
            "log_light ~ log_te",
            data,
            br.Mixture(inliers=inliers),
            trusted=data.log_te < 3.6,
            seed=1,
        )
        for inliers in ("normal", "flexible")
    ]
    assert fits[0].params["log_te"] < 0
    assert fits[1].params["log_te"] < 1.5
    assert all(len(fit.outliers) == 0 for fit in fits)


def test_user_start_is_added_to_the_map_search(monkeypatch):
    model = br.Model("y ~ x", br.datasets.load("two_lines"), "nuisance", yerr="e", scatter=False)
    starts = model.search.starts
    negative_slope_start = starts[[model.spec.layout.to_constrained(starts)[:, 1].argmin()]]
    model = br.Model.from_spec(
        model.posterior, model.settings, replace(model.search, starts=negative_slope_start)
    )
    assert model.map().params["x"] < 0
    for start in ([0, 2], {"x": 2.0, "Intercept": 0}, [pd.Series({"x": 2.0}), {"x": -5}]):
        assert model.map(start).params["x"] == pytest.approx(1.92, abs=0.05)
    with pytest.raises(br.InputError, match="Valid names: Intercept, x"):
        model.map({"slope": 2})


@pytest.mark.parametrize("seed", [30, 280])
def test_random_alignment_gives_no_start_that_rejects_most_rows(seed):
    """In these clean tables, a quarter of the rows happen to lie very near one line."""
    case = simulate_scenario("10% far out in x, on the line", 60, 1, seed)
    model = br.Model(case.formula, case.data)
    background, layout, starts = model.spec.contamination[0], model.spec.layout, model.search.starts
    assert background.scale.min() > 0.5
    assert layout.split_values(layout.to_constrained(starts))["outlier_share"].max() < 0.5


@pytest.mark.parametrize("seed", [1, 7, 86])
def test_two_clusters_in_one_leverage_region_do_not_set_the_slope(seed):
    # Unless the region is split by residual, one cluster is kept and tilts these fits by over 1.
    case = simulate_scenario("20% in two far clusters", 60, 1, seed)
    fit = br.fit(case.formula, case.data, seed=seed, progress=False)
    assert fit.params.to_numpy() == pytest.approx(case.fit_oracle(), abs=0.3)
