"""For every likelihood and feature, the NumPy density agrees with its gradient and with PyMC."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.model.transform.conditioning import remove_value_transforms

import bayesrobust as br
from bayesrobust.api.functions import build_curve_model
from bayesrobust.backends.posterior import Posterior
from bayesrobust.backends.pymc_model import (
    build_constrained_model,
    build_whitened_model,
    draw_from_priors,
)
from bayesrobust.backends.pymc_names import RELATIVE_SHARE_NAME, find_bounded_fraction
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.results.inference_data import build_parameter_variables
from benchmarks.families import simulate_glm_data
from tests.cases import (
    FEATURES,
    LIKELIHOODS,
    RESPONSES,
    draw_points_near_mode,
    simulate_response_table,
    simulate_skewed_table,
    simulate_table,
)

CURVES = {
    "curve": {},
    "curve by group": {"formulas": {"a": "z + (1|g)", "b": "(1|g)"}},
    "curve with xerr": {"xerr": "ex"},
}
FAMILY_OPTIONS = {
    "weighted, censored counts": (
        "count",
        {"family": "poisson", "weights": "t", "censored": "side"},
    ),
    "dispersion formula": ("wide", {"family": "negativebinomial", "sigma": "~ x"}),
    "censored gamma": ("amount", {"family": "gamma", "sigma": "~ x", "censored": "side"}),
}
FAMILY_CURVES = {
    "count curve": ("wide", {"family": "poisson"}),
    "binomial curve": ("hits", {"trials": "n"}),
}
MAIN_LIKELIHOODS = ("gaussian", "student_t", "mixture")
CASES = [(name, "plain") for name in LIKELIHOODS]
CASES += [(name, "error bars alone") for name in LIKELIHOODS if name not in MAIN_LIKELIHOODS]
CASES += [
    (name, feature) for name in MAIN_LIKELIHOODS for feature in (*FEATURES, "curve", "few rows")
]
CASES += [("mixture uniform", "limits and groups"), ("mixture background", "limits and groups")]
CASES += [
    ("mixture", feature) for feature in ("skewed", "skewed, with limits", "competing candidates")
]
CASES += [(name, "asymmetric error bars") for name in ("gaussian", "mixture")]
CASES += [
    ("mixture", feature)
    for feature in ("curve by group", "curve with xerr", "high-leverage counts")
]
CASES += [("mixture", feature) for feature in (*RESPONSES, *FAMILY_OPTIONS, *FAMILY_CURVES)]
CASES += [("plain", feature) for feature in ("binomial cloglog", "poisson")]
INTERPRETED_MODE = pytensor.compile.mode.Mode(linker="py", optimizer=None)
# Tests that compile a PyTensor graph are slow, except in these cases.
QUICK_PYMC_CASES = [("mixture", "plain"), ("gaussian", "limits and groups"), ("plain", "poisson")]
parametrize_pymc_cases = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case in QUICK_PYMC_CASES else pytest.mark.slow)
        for case in CASES
    ],
    ids=", ".join,
)


@pytest.fixture(params=CASES, ids=", ".join)
def case(request):
    return request.param


@pytest.fixture
def model(case):
    return build_model(*case)


@cache
def build_model(likelihood_name, feature):
    likelihood = LIKELIHOODS.get(likelihood_name, "plain")
    data = simulate_table().iloc[-11:] if feature == "few rows" else simulate_table()
    if feature in RESPONSES:
        return br.Model(
            RESPONSES[feature][0], simulate_response_table(48), likelihood, **RESPONSES[feature][1]
        )
    if feature in FAMILY_OPTIONS:
        response, options = FAMILY_OPTIONS[feature]
        data = simulate_response_table(48).assign(side=np.resize([0, 0, 0, 0, 1, -1], 48))
        return br.Model(f"{response} ~ x", data, likelihood, **options)
    if feature in FAMILY_CURVES:
        response, options = FAMILY_CURVES[feature]
        arguments = simulate_response_table(48), "x", response, {"a": 0.5, "b": 1}, likelihood
        return build_curve_model(lambda x, a, b: a / (1 + np.exp(-b * x)), *arguments, **options)
    if feature == "high-leverage counts":
        model = br.Model(
            "y ~ x1", simulate_glm_data("10% zeros far in x", 0)[0][15:70], family="poisson"
        )
        assert model.spec.contamination[0].membership is not None
        return model
    if feature == "asymmetric error bars":
        return br.Model("y ~ x + z", data, likelihood, ("e", "ex"))
    if feature == "competing candidates":
        model = br.Model("log_light ~ log_te", br.datasets.load("stars"))
        assert len(set(model.spec.model_indicator.is_flexible)) == 2
        return model
    if feature == "skewed":
        model = br.Model("y ~ x + z", simulate_skewed_table(), trusted="good")
        assert {"skew", "tail", "scatter_trend[z]"} <= set(model.parameter_names)
        return model
    if feature == "skewed, with limits":
        model = br.Model("y ~ x + z", simulate_skewed_table(), censored="limit", trusted="good")
        assert {"skew", "tail", "scatter_trend[z]"} <= set(model.parameter_names)
        return model
    if feature not in CURVES:
        options = {"formula": "y ~ x + z"} | FEATURES.get(feature, {})
        return br.Model(data=data, likelihood=likelihood, **options)
    arguments = data, "x", "y", {"a": 1, "b": 9}, likelihood, {"b": (0, None)}
    return build_curve_model(lambda x, a, b: a + b * np.tanh(x / 9), *arguments, **CURVES[feature])


@cache
def build_pymc_model(model):
    return build_constrained_model(model.posterior.design, model.spec)[0]


def test_every_likelihood_is_covered():
    built_in = {c for c in Likelihood.registry.values() if c.__module__.startswith("bayesrobust.")}
    assert {type(likelihood) for likelihood in LIKELIHOODS.values()} == built_in


@parametrize_pymc_cases
def test_pymc_density_equals_numpy(model):
    points = model.posterior.layout.to_constrained(draw_points_near_mode(model))
    variables = build_parameter_variables(model.posterior, points[None])
    values, expected = {k: x[0] for k, (_, x) in variables.items()}, model.log_posterior(points)
    if fraction := find_bounded_fraction(model.spec):
        max_fractions = fraction.max_fractions[values["account"]]
        values[RELATIVE_SHARE_NAME] = values[fraction.name] / max_fractions
        expected += np.log(max_fractions)
    pymc_model = remove_value_transforms(build_pymc_model(model))
    logp = pytensor.function(pymc_model.value_vars, pymc_model.logp(), mode=INTERPRETED_MODE)
    actual = [logp(*(values[v.name][k] for v in pymc_model.value_vars)) for k in range(len(points))]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@parametrize_pymc_cases
def test_whitened_pymc_density_equals_numpy(model):
    points = draw_points_near_mode(model)
    whitened = build_whitened_model(
        model.posterior.design, model.spec, points[0], np.eye(points.shape[1])
    )
    logp = pytensor.function(whitened.value_vars, whitened.logp(), mode=INTERPRETED_MODE)
    expected = [logp(point - points[0]) for point in points]
    np.testing.assert_allclose(model.posterior.log_density(points), expected, rtol=1e-9)


@pytest.mark.slow
def test_pymc_gradient_is_finite_where_a_true_x_component_has_no_weight():
    pymc_model = build_pymc_model(build_model("gaussian", "errors in two predictors"))
    gradient = pymc_model.compile_dlogp(mode=INTERPRETED_MODE)(pymc_model.initial_point())
    assert np.isfinite(gradient).all()


def test_dimension_names_have_no_comma_for_nutpie_to_split(model):
    assert not any("," in name for name in model.spec.get_coords(model.posterior.design))


def test_gradient_matches_finite_differences(model):
    posterior, points = model.posterior, draw_points_near_mode(model)
    density, gradient = posterior.compute_value_and_gradient(points)
    steps = 1e-5 * np.eye(posterior.ndim)
    expected = [
        (posterior.log_density(p + steps) - posterior.log_density(p - steps)) / 2e-5 for p in points
    ]
    np.testing.assert_allclose(density, posterior.log_density(points), rtol=1e-12)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-5)


def test_single_precision_and_small_blocks_preserve_density(model, monkeypatch):
    points = draw_points_near_mode(model, 7)
    density, gradient = model.posterior.compute_value_and_gradient(points)
    monkeypatch.setattr("bayesrobust.backends.posterior._BLOCK_ROWS", 11)
    monkeypatch.setattr("bayesrobust.backends.posterior._BLOCK_CELLS", 100)
    monkeypatch.setattr("bayesrobust.backends.posterior._THREAD_CELLS", 100)
    actual = (
        Posterior(model.posterior.design, model.spec)
        .to_single_precision()
        .compute_value_and_gradient(points)
    )
    np.testing.assert_allclose(actual[0], density, rtol=2e-5)
    np.testing.assert_allclose(actual[1], gradient, rtol=1e-3, atol=0.02)


def test_coordinates_round_trip(model):
    layout, points = model.posterior.layout, draw_points_near_mode(model)
    np.testing.assert_allclose(layout.to_theta(layout.to_constrained(points)), points, atol=1e-8)


@parametrize_pymc_cases
def test_pymc_prior_predictive_is_finite(model):
    pymc_model = build_pymc_model(model)
    prior_draws = draw_from_priors(model.posterior.design, model.spec, 2, seed=1)
    assert prior_draws.shape == (2, model.posterior.ndim) and np.isfinite(prior_draws).all()
    draws = pm.draw(pymc_model.observed_RVs, random_seed=1, mode=INTERPRETED_MODE)
    row_count = sum(
        len(d) for d, rv in zip(draws, pymc_model.observed_RVs, strict=True) if rv.name[0] == "y"
    )
    assert row_count == model.posterior.n
    assert all(np.isfinite(draw).all() for draw in draws)
