"""Curves: the search from a poor p0, the default priors, and unbounded parameters."""

import math

import numpy as np
import pandas as pd
import pytest

import bayesrobust as br
from bayesrobust.api.functions import build_curve_model
from bayesrobust.data import build_curve_design
from bayesrobust.model.curve_parsing import parse_curve
from bayesrobust.search.initial.fits import find_initial_fits
from benchmarks import curves
from benchmarks.curves import NIST, hill, read_nist
from benchmarks.features import saturation, simulate_feature_data


def find_initial_coefficients(f, x, y, p0):
    design = build_curve_design(x, y)
    return find_initial_fits(design, parse_curve(f, design, p0), scatter=True).best.coefficients


def build_model(f, x, y, p0, likelihood="mixture", priors=None):
    return build_curve_model(f, None, x, y, p0, likelihood, priors=priors)


def compute_z_errors(fit, truth):
    """Compute the absolute error of each parameter in posterior standard deviations."""
    return (fit.params - pd.Series(truth)).abs() / fit.summary()["sd"][fit.params.index]


def get_unbounded_caution(fit):
    return " ".join(text for text in fit.diagnostics.cautions if "do not bound" in text)


@pytest.mark.parametrize("start", ["start 1", "start 2"])
@pytest.mark.parametrize("name", NIST)
def test_nist_certified_optima_are_found(shared_data_directory, name, start):
    x, y, certified = read_nist(shared_data_directory / "nist", name)
    model = build_model(NIST[name], x, y, dict(certified[start]), likelihood="gaussian")
    assert np.all(np.abs(model.map().params - certified["value"]) < 0.1 * certified["sd"])


@pytest.mark.parametrize("row", range(14))
def test_misra1a_gross_outlier_is_rejected_in_any_row(shared_data_directory, row):
    x, y, certified = read_nist(shared_data_directory / "nist", "Misra1a")
    p0, is_included = dict(certified["start 1"]), np.arange(14) != row
    reference = build_model(
        NIST["Misra1a"], x[is_included], y[is_included], p0, likelihood="gaussian"
    ).map()
    y[row] += (-1) ** row * 0.7 * np.ptp(y)
    actual = build_model(NIST["Misra1a"], x, y, p0).map()
    assert actual.outlier_probability[row] > 0.99
    assert np.all(np.abs(actual.params - reference.params) < 4 * certified["sd"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"), [*(("Misra1a", seed) for seed in range(20)), ("Thurber", 0)]
)
def test_nist_estimates_are_robust_to_gross_outliers(shared_data_directory, name, seed):
    x, y, certified = read_nist(shared_data_directory / "nist", name)
    rng = np.random.default_rng(seed)
    rows = rng.choice(len(y), round(len(y) / 10), replace=False)
    clean = br.fit_curve(
        NIST[name], np.delete(x, rows), np.delete(y, rows), dict(certified["start 1"]), seed=1
    )
    y[rows] += rng.choice([-1, 1], len(rows)) * rng.uniform(0.5, 1, len(rows)) * np.ptp(y)
    fit = br.fit_curve(NIST[name], x, y, dict(certified["start 1"]), seed=1)
    assert compute_z_errors(fit, clean.params).max() < 0.5
    assert set(rows) <= set(fit.outliers)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Kirby2", "Lanczos3"])
def test_ill_conditioned_fit_does_not_depend_on_p0(shared_data_directory, name):
    x, y, certified = read_nist(shared_data_directory / "nist", name)
    near_start, far_start = (
        br.fit_curve(NIST[name], x, y, dict(factor * certified["start 2"]), seed=1)
        for factor in (1, 100)
    )
    assert compute_z_errors(near_start, far_start.params).max() < 0.25


@pytest.mark.parametrize("seed", range(2))
def test_narrow_curved_posterior_matches_quadrature(seed):
    def compute_decays(x, a, slow, b, fast):
        return a * np.exp(-slow * x) + b * np.exp(-fast * x)

    x = np.linspace(0, 1.5, 20)
    y = compute_decays(x, 1, 1, 2, 2.5) + np.random.default_rng(0).normal(0, 0.002, 20)
    priors = {"a": (0, 3), "b": (0, 3)}
    priors["slow"] = br.Prior("Uniform", lower=0, upper=1.6)
    priors["fast"] = br.Prior("Uniform", lower=2, upper=4)
    options = {"yerr": 0.002, "scatter": False, "priors": priors, "seed": seed}
    fit = br.fit_curve(compute_decays, x, y, [1, 1, 2, 2.5], likelihood="gaussian", **options)

    # The amplitudes integrate out, which leaves a grid over the rates.
    rates = np.reshape(np.meshgrid(np.linspace(0, 1.6, 400), np.linspace(2, 4, 500)), (2, -1))
    columns = np.exp(-rates.T[..., None] * x) / 0.002
    precision, score = columns @ columns.mT + np.eye(2) / 9, columns @ y / 0.002
    amplitudes = np.linalg.solve(precision, score[..., None])[..., 0]
    log_density = (np.vecdot(score, amplitudes) - np.linalg.slogdet(precision)[1]) / 2
    weights = np.exp(log_density - log_density.max())
    levels = [0.025, 0.5, 0.975]
    for name, grid in {"slow": rates[0], "fast": rates[1], "a": amplitudes[:, 0]}.items():
        quantiles = np.quantile(grid, levels, weights=weights, method="inverted_cdf")
        fractions = [fit.derive(f"{name} < {quantile}")["mean"].iloc[0] for quantile in quantiles]
        assert np.all(np.abs(np.subtract(fractions, levels)) < [0.015, 0.05, 0.015])
    expected = fit.posterior.log_density(fit.spec.layout.to_theta(fit.draws))
    np.testing.assert_allclose(fit.trace.log_density.ravel(), expected, atol=0.01)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
)
@pytest.mark.parametrize(
    "simulate_case",
    [curves.simulate_dose_response, curves.simulate_slow_decay, curves.simulate_leverage_cluster],
)
def test_curves_are_recovered_from_p0_of_ones(simulate_case, seed):
    fit = (case := simulate_case(seed)).fit()
    assert fit.diagnostics.converged
    assert compute_z_errors(fit, case.truth).max() < 3.5


@pytest.mark.slow
def test_multimodal_fit_does_not_depend_on_p0():
    case = curves.simulate_dose_response(71)
    first, *others = (case.fit(factor) for factor in (1, 0.01, 100))
    assert all(compute_z_errors(fit, first.params).max() < 0.2 for fit in others)


@pytest.mark.slow
def test_heavy_tailed_posterior_mean_is_stable():
    case = curves.simulate_dose_response(30)  # the posterior of slope has a heavy tail
    slopes = [case.fit(factor).params["slope"] for factor in (1, 0.01, 100)]
    assert slopes == pytest.approx([case.fit(draws=10_000).params["slope"]] * 3, abs=0.1)


def test_highest_doses_are_not_flagged_as_a_leverage_cluster():
    y = [101, 99, 104, 101, 95, 101, 81, 79, 5, 2, -3, 1]
    case = curves.simulate_dose_response(0)
    assert build_model(hill, case.x, y, case.p0).map().outlier_probability.max() < 0.5


@pytest.mark.slow
def test_missing_plateau_gives_a_stable_fit_and_a_caution():
    case = curves.simulate_no_plateau(0)
    first, *others = (case.fit(factor) for factor in (1, 10, 100))
    assert all(compute_z_errors(fit, first.params).max() < 0.2 for fit in others)
    assert all("ic50" in get_unbounded_caution(fit) for fit in (first, *others))


def test_caution_names_only_unbounded_parameters():
    x = np.repeat(np.logspace(-3, 2, 6), 2)
    step = np.where(x < 0.3, 100, 0) + np.tile([-4, 4], 6)
    fit = br.fit_curve(hill, x, step, curves.simulate_dose_response(0).p0, seed=1, progress=False)
    assert "slope" in get_unbounded_caution(fit)
    assert "top" not in get_unbounded_caution(fit)
    assert not get_unbounded_caution(curves.simulate_slow_decay(0).fit())


@pytest.mark.parametrize("factor", [1e-6, -1, 1e6])
def test_priors_do_not_depend_on_p0(factor):
    case = curves.simulate_slow_decay(0)
    expected, other = (
        build_model(case.f, case.x, case.y, dict.fromkeys(case.p0, value)).spec.mean.coefficients
        for value in (1, factor)
    )
    assert [prior.family for prior in other.priors] == ["Normal", "LogNormal", "Normal"]
    for a, b in zip(expected.priors, other.priors, strict=True):
        assert a.arguments == pytest.approx(b.arguments, rel=0.01)


def test_prior_allows_both_signs_if_sign_is_uncertain_or_user_sets_it():
    x = np.linspace(0, 4, 40)
    constant_model = build_model(curves.growth, x, 2 + np.tile([-0.1, 0.1], 20), {"a": 1, "b": 1})
    assert constant_model.priors["b"].startswith("Normal")
    case = curves.simulate_leverage_cluster(0)
    user_model = build_model(case.f, case.x, case.y, case.p0, priors={"b": (0, 5)})
    assert user_model.priors["b"] == "Normal(mu=0, sigma=5)"


def compute_two_decays(x, a, j, b, k):
    return a * np.exp(-j * x) + b * np.exp(-k * x)


def compute_peak(x, height, middle, width):
    return height * np.exp(-0.5 * ((x - middle) / width) ** 2)


@pytest.mark.parametrize(
    ("f", "p0", "expected"),
    [
        (compute_two_decays, {"a": 1, "j": 1, "b": 1, "k": 50}, [3, 0.2, 8, 2]),
        (compute_two_decays, {"a": 1, "j": 50, "b": 1, "k": 1}, [8, 2, 3, 0.2]),
        (hill, {"bottom": 1, "top": 1, "ic50": 1, "slope": 1}, [2, 9, 3, 2]),
        (hill, {"bottom": 1, "top": 1, "ic50": 1, "slope": -1}, [9, 2, 3, -2]),
        (compute_peak, {"height": 1, "middle": 1, "width": -30}, [5, 6, -0.5]),
    ],
)
def test_equivalent_optimum_nearest_to_p0_is_selected(f, p0, expected):
    x = np.linspace(0.1, 10, 60)
    y = f(x, *expected) + np.random.default_rng(0).normal(0, 0.01, 60)
    assert find_initial_coefficients(f, x, y, p0) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-9), (0, 1e9), (2_459_000, 0.01)])
def test_peak_is_found_in_a_large_table_in_any_units(origin, unit):
    rng = np.random.default_rng(0)
    x = origin + unit * rng.uniform(0, 10, 5000)
    y = compute_peak(x, 5, origin + 6 * unit, 0.5 * unit) + rng.normal(0, 0.2, 5000)
    y[:500] += rng.normal(0, 30, 500)
    actual = find_initial_coefficients(compute_peak, x, y, {"height": 1, "middle": 1, "width": 1})
    assert (actual - [0, origin, 0]) / [1, unit, unit] == pytest.approx([5, 6, 0.5], rel=0.03)


def test_cumulative_curve_is_evaluated_on_all_rows():
    x = np.random.default_rng(0).uniform(0, 2, 400)

    def compute_cumulative_sum(x, gain, power):
        return gain * np.cumsum(x**power, axis=-1)

    actual = find_initial_coefficients(
        compute_cumulative_sum, x, compute_cumulative_sum(x, 3, 1.5), {"gain": 1, "power": 1}
    )
    assert actual == pytest.approx([3, 1.5], rel=1e-3)


def test_curve_may_be_infinite_at_p0():
    data = simulate_feature_data("curve", 60, 0)
    expected, from_infinite_start = (
        find_initial_coefficients(saturation, data.x, data.y, {"top": 1, "rate": rate})
        for rate in (1, -1e4)
    )
    assert from_infinite_start == pytest.approx(expected, rel=0.01)


def test_curve_with_restricted_domain_stays_defined_at_all_rows():
    x = np.linspace(1, 5, 40)
    y = 3 * np.sqrt(x - 0.97) + np.random.default_rng(0).normal(0, 0.2, 40)
    fit = br.fit_curve(
        lambda x, a, edge: a * np.sqrt(x - edge), x, y, {"a": 1, "edge": 0}, seed=1, progress=False
    )
    assert fit.idata.posterior["beta"].sel(term="edge").max() <= 1
    assert fit.params["edge"] == pytest.approx(0.97, abs=0.05)
    assert fit.residuals.notna().all()


def test_scalar_only_curve_is_fitted_but_rejected_by_pymc():
    def saturate_by_element(x, top, rate):
        return np.array([top * (1 - math.exp(-rate * value)) for value in x])

    data, start = simulate_feature_data("curve", 20, 0), {"top": 10, "rate": 1}
    scalar_fit, vectorized_fit = (
        br.fit_curve(f, data.x, data.y, start, seed=1, progress=False)
        for f in (saturate_by_element, saturation)
    )
    assert np.all(
        np.abs(scalar_fit.params - vectorized_fit.params)
        < 0.15 * vectorized_fit.summary()["sd"][:2]
    )
    with pytest.raises(br.InputError, match="cannot trace f"):
        scalar_fit.model.sample("pymc")


def test_annotations_of_f_are_never_evaluated():
    def saturate_with_annotation(x: NotImported, top, rate):  # noqa: F821
        return saturation(x, top, rate)

    data = simulate_feature_data("curve", 20, 0)
    actual, expected = (
        find_initial_coefficients(f, data.x, data.y, [10, 1])
        for f in (saturate_with_annotation, saturation)
    )
    assert actual == pytest.approx(expected)


def test_draws_respect_bounds():
    data = simulate_feature_data("curve", 60, 0)
    fit = br.fit_curve(
        saturation, data.x, data.y, {"top": 10, "rate": 1}, bounds={"top": (0, 19)}, seed=1
    )
    assert 18.5 < fit.params["top"] < fit.idata.posterior["beta"].sel(term="top").max() < 19


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p0": {"top": 1}}, "missing a required argument: 'rate'"),
        ({"p0": None}, "p0 must be a list, or a dict"),
        ({"p0": [1, 1, 1]}, "3 values, for the parameters top, rate"),
        ({"fixed": {"speed": 1}}, "p0 and fixed must name"),
        ({"formulas": {"speed": "x"}}, "formulas names 'speed'"),
        ({"p0": {"top": 1, "rate": -1e4}, "bounds": {"rate": (None, -1e3)}}, "not finite at p0"),
        ({"bounds": {"rate": (2, 3)}}, "around its p0"),
        ({"bounds": {"speed": (2, 3)}}, "top, rate"),
        ({"group": "g"}, "group together with fit_curve"),
        ({"maxfev": 10}, "maxfev"),
    ],
)
def test_invalid_curve_arguments_raise_input_error(options, message):
    data = simulate_feature_data("curve", 20, 0)
    with pytest.raises(br.InputError, match=message):
        br.fit_curve(saturation, data.x, data.y, **{"p0": {"top": 10, "rate": 1}} | options)
