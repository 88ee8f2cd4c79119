"""The density under a mixture population of true predictors."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesrobust as br
from bayesrobust.search.true_x.conditional import TrueX
from bayesrobust.search.true_x.deconvolution import (
    ComponentAssignment,
    NoisySample,
    fit_deconvolved_mixture,
)
from tests.cases import draw_points_near_mode
from tests.model import test_conformance as conformance

OPTIONS = {"yerr": "e", "xerr": {"x": "ex", "z": 0.4}, "xy_corr": {"x": 0.4}}


def simulate_bimodal_table(n=120):
    """Simulate two noisy bimodal predictors and an exact one. Rows 0-7 are leverage outliers."""
    rng = np.random.default_rng(0)
    w, error, noise, x, z, z_error = rng.normal(size=(6, n))
    side, ex = rng.choice([-1, 1], n), rng.uniform(0.4, 0.7, n)
    x, z = 2 * side + 0.5 * x + 0.3 * w, side + 0.6 * z + 0.4 * x
    y = 1 + 2 * x - z + w + 0.5 * (0.4 * error + 0.84**0.5 * noise) + rng.normal(0, 0.5, n)
    x[:8], y[:8] = 12 + 0.1 * x[:8], -20 + noise[:8]
    columns = {"x": x + ex * error, "z": z + 0.4 * z_error, "w": w, "y": y, "ex": ex, "e": 0.5}
    return pd.DataFrame(columns).assign(limit=np.where(np.arange(n) % 30 == 29, -1, 0))


@pytest.fixture(scope="module")
def model():
    model = br.Model("y ~ x + z + w", simulate_bimodal_table(), censored="limit", **OPTIONS)
    assert model.spec.adjustment.shape is not None
    assert set(range(8)) <= set(model.spec.adjustment.left_out.rows)
    return model


@pytest.mark.parametrize(
    "check",
    [
        conformance.test_gradient_matches_finite_differences,
        pytest.param(conformance.test_pymc_density_equals_numpy, marks=pytest.mark.slow),
        pytest.param(conformance.test_whitened_pymc_density_equals_numpy, marks=pytest.mark.slow),
        pytest.param(conformance.test_pymc_prior_predictive_is_finite, marks=pytest.mark.slow),
    ],
)
def test_mixture_population_passes_conformance_check(model, check):
    check(model)


def test_single_precision_and_small_blocks_preserve_density(model, monkeypatch):
    conformance.test_single_precision_and_small_blocks_preserve_density(model, monkeypatch)


def test_standardized_mixture_has_zero_mean_and_identity_covariance(model):
    shape = model.spec.adjustment.shape
    second_moments = (
        shape.cholesky_factors @ shape.cholesky_factors.mT
        + shape.means[:, None] * shape.means[..., None]
    )
    np.testing.assert_allclose(shape.weights @ shape.means, 0, atol=1e-12)
    np.testing.assert_allclose(
        np.tensordot(shape.weights, second_moments, 1), np.eye(2), atol=1e-12
    )


def test_density_matches_numerical_integration():
    data = simulate_bimodal_table().iloc[8:]
    model = br.Model("y ~ x + z + w", data, "gaussian", **OPTIONS)
    posterior, shape = model.posterior, model.spec.adjustment.shape
    theta = draw_points_near_mode(model, 1)
    values = dict(
        zip(model.parameter_names, posterior.layout.to_constrained(theta)[0], strict=True)
    )
    factor = np.array([[values["x_sd[x]"], 0], [values["x_loading[z, x]"], values["x_sd[z]"]]])
    grid = np.linspace(-7, 7, 281)
    x, z = (axis.ravel() for axis in np.meshgrid(grid, grid))
    log_prior = posterior.select_rows(np.array([], int)).log_density(theta)
    for row_index in (0, 1, int(data.x.abs().argmin())):
        row = data.iloc[row_index]
        centre = [values[f"x_mean[{t}]"] + values[f"x_mean[{t}, w]"] * row.w for t in "xz"]
        weight = sum(
            component_weight
            * stats.multivariate_normal.pdf(np.c_[x, z], centre + factor @ m, C @ C.T)
            for component_weight, m, C in zip(
                shape.weights, shape.means, factor @ shape.cholesky_factors, strict=True
            )
        )
        weight *= stats.norm.pdf(row.x, x, row.ex) * stats.norm.pdf(row.z, z, 0.4) * 0.05**2
        conditional_mean = (
            values["Intercept"] + values["x"] * x + values["z"] * z + values["w"] * row.w
        )
        conditional_mean += 0.4 * row.e / row.ex * (row.x - x)
        mean = np.average(conditional_mean, weights=weight)
        variance = np.average((conditional_mean - mean) ** 2, weights=weight)
        sd = np.sqrt(variance + values["sigma"] ** 2 + 0.84 * row.e**2)
        expected = np.log(weight.sum()) + stats.norm.logpdf(row.y, mean, sd)
        actual = posterior.select_rows(np.array([row_index])).log_density(theta) - log_prior
        assert actual[0] == pytest.approx(expected, rel=1e-6)


def test_excluded_rows_do_not_affect_population_gradient(model):
    posterior, theta = model.posterior, draw_points_near_mode(model, 1)
    rows = model.spec.adjustment.left_out.rows
    gradient = posterior.select_rows(rows).compute_value_and_gradient(theta)[1]
    gradient -= posterior.select_rows(rows[:0]).compute_value_and_gradient(theta)[1]
    for parameter in model.spec.adjustment.parameters:
        np.testing.assert_allclose(
            gradient[0, posterior.layout.slices[parameter.name]], 0, atol=1e-9
        )


def test_excluded_rows_use_population_of_all_rows(model):
    spec, columns = model.spec, model.posterior.columns
    rows = spec.adjustment.left_out.rows
    values = spec.prepare_values(spec.layout.constrain(draw_points_near_mode(model, 1))[0], columns)
    adjusted = spec.compute_moments(values, columns)
    unadjusted = replace(spec, adjustment=None).compute_moments(values, columns)
    true_x, beta = TrueX.from_design(design := model.posterior.design, None), values["beta"][0]
    shift = (true_x.expected_design.X - design.X) @ beta + design.y - true_x.expected_design.y
    np.testing.assert_allclose((adjusted.mean - unadjusted.mean)[0, rows], shift[rows])
    added_variance = true_x.compute_effective_yerr(beta) ** 2 - design.yerr**2
    np.testing.assert_allclose(
        (adjusted.scale**2 - unadjusted.scale**2)[0, rows], added_variance[rows]
    )


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
def test_deconvolution_recovers_a_known_mixture(unit):
    rng, n = np.random.default_rng(0), 24_000
    errors, is_first_component = rng.uniform(0.3, 1.0, (1, n)), rng.random(n) < 0.3
    true_x = np.where(is_first_component, rng.normal(-2, 0.5, n), rng.normal(2, 1.0, n))
    sample = NoisySample(unit * rng.normal(true_x, errors), (unit * errors) ** 2, np.ones((n, 1)))
    mixture = fit_deconvolved_mixture(sample)
    order = mixture.means[:, 0].argsort()
    assert mixture.weights[order] == pytest.approx([0.3, 0.7], abs=0.03)
    assert (mixture.means + mixture.coordinates)[order, 0] / unit == pytest.approx([-2, 2], abs=0.1)
    assert mixture.covariances[order, 0, 0] ** 0.5 / unit == pytest.approx([0.5, 1], abs=0.1)
    expected = (sample.x - sample.variances * ComponentAssignment(sample, mixture).score)[0] / unit
    assert np.polyfit(expected, true_x, 1)[0] == pytest.approx(1, abs=0.02)
