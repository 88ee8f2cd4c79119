"""Densities against the documented formulas, evaluated with SciPy and numerical integration."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import bayesrobust as br
from bayesrobust.model import noise
from tests.cases import simulate_skewed_table, simulate_table

VALUES = {"Intercept": 0.7, "x": 1.8, "sigma": 0.9, "nu": 3.7}
VALUES |= {"outlier_share": 0.15, "outlier_scale": 3.0, "outlier_shift": 0.6, "outlier_mean": 2.0}
MAIN_LIKELIHOODS = [br.Gaussian(), br.StudentT(), br.Mixture(leverage=False, inliers="normal")]


def compute_pointwise_log_density(model, **values):
    """Compute each row's log density at ``values``, with defaults from `VALUES`."""
    point = np.array([[(VALUES | values)[name] for name in model.parameter_names]])
    theta = model.posterior.layout.to_theta(point)
    return model.posterior.evaluate_all_rows(
        theta, lambda block: block.build_density().log_density()
    )[0]


def compute_noise_density(likelihood, r, s):
    if isinstance(likelihood, br.Gaussian):
        return stats.norm.pdf(r, 0, s)
    if isinstance(likelihood, br.StudentT):
        return stats.t.pdf(r, 3.7, 0, s)
    outlier_width = (4 + 25 * 0.15**3) * s + 3.0
    centre, width = (
        0.6 * outlier_width / np.hypot(1, 0.6),
        np.hypot(outlier_width / np.hypot(1, 0.6), s),
    )
    component_sd = width / np.sqrt(2)
    normal_pair = (
        stats.norm.pdf(r, centre - component_sd, component_sd) / 2
        + stats.norm.pdf(r, centre + component_sd, component_sd) / 2
    )
    return 0.85 * stats.norm.pdf(r, 0, s) + 0.15 * (
        0.97 * normal_pair + 0.03 * stats.cauchy.pdf(r, centre, width)
    )


@pytest.fixture(scope="module")
def data():
    return simulate_table(24).assign(r=lambda d: d.y - 0.7 - 1.8 * d.x)


@pytest.mark.parametrize("likelihood", MAIN_LIKELIHOODS, ids=repr)
def test_density_with_error_bars_and_sigma_formula_matches_scipy(data, likelihood):
    model = br.Model("y ~ x", data, likelihood, yerr="e", sigma="~ z")
    s = np.hypot(0.9 * np.exp(0.4 * (data.z - data.z.median())), data.e)
    expected = np.log(compute_noise_density(likelihood, data.r, s))
    np.testing.assert_allclose(
        compute_pointwise_log_density(model, **{"log_sigma[z]": 0.4}), expected, rtol=1e-10
    )
    mass, _ = integrate.quad(lambda r: compute_noise_density(likelihood, r, 0.9), -np.inf, np.inf)
    assert mass == pytest.approx(1)


def test_parametric_outlier_components_match_scipy(data):
    outlier_width = (4 + 25 * 0.15**3) * 0.9 + 3.0
    outliers = {
        br.Mixture("normal", False, inliers="normal"): stats.norm.pdf(data.r, 0, outlier_width),
        br.Mixture("uniform", False, (-40, 60), inliers="normal"): 0.01,
        br.Mixture("background", False, inliers="normal"): stats.norm.pdf(
            data.y, 2.0, np.hypot(0.9, 3.0)
        ),
    }
    for likelihood, density in outliers.items():
        expected = np.log(0.85 * stats.norm.pdf(data.r, 0, 0.9) + 0.15 * density)
        np.testing.assert_allclose(
            compute_pointwise_log_density(br.Model("y ~ x", data, likelihood)), expected, rtol=1e-10
        )


def compute_sinh_arcsinh_density(r, s, skew, tail):
    """Compute the density by a change of variables, with numerically integrated moments."""

    def transform_normal_score(u):
        return np.sinh((1 + tail) * np.arcsinh(u) + skew)

    mean = stats.norm.expect(transform_normal_score, lb=-12, ub=12)
    sd = np.sqrt(
        stats.norm.expect(lambda u: (transform_normal_score(u) - mean) ** 2, lb=-12, ub=12)
    )
    x = mean + sd * r / s
    inner = (np.arcsinh(x) - skew) / (1 + tail)
    return stats.norm.pdf(np.sinh(inner)) * np.cosh(inner) / (1 + tail) / np.hypot(1, x) * sd / s


@pytest.mark.parametrize(("skew", "tail"), [(0, 0), (0.8, 0.1), (-0.4, 1), (3, 0.6)])
def test_sinh_arcsinh_has_zero_mean_and_unit_sd(skew, tail):
    family, z = noise.SinhArcsinh.from_shape(skew, tail), np.linspace(-30, 40, 700_001)
    density = family.pdf(z.copy(), 1.0)
    np.testing.assert_allclose(density, compute_sinh_arcsinh_density(z, 1, skew, tail), 1e-6, 1e-7)
    assert [np.trapezoid(density * z**k, z) for k in range(3)] == pytest.approx([1, 0, 1], abs=1e-4)
    cdf = integrate.cumulative_trapezoid(density, z, initial=0)
    np.testing.assert_allclose(np.exp(family.log_mass(z, -1)), cdf, atol=1e-4)
    draws = family.standard_random(np.random.default_rng(0), (20_000,))
    assert stats.kstest(draws, lambda x: np.interp(x, z, cdf)).pvalue > 1e-4


def compute_piecewise_linear_density(z, knots, weights, cauchy_scale):
    triangles = zip(weights, knots, knots[1:], knots[2:], strict=False)
    triangle_density = sum(
        w * stats.triang.pdf(z, (b - a) / (c - a), a, c - a) for w, a, b, c in triangles
    )
    return triangle_density + weights[-1] * stats.cauchy.pdf(z, 0, cauchy_scale)


def test_piecewise_linear_density_tails_and_draws_agree():
    rng = np.random.default_rng(0)
    shape = np.sort(rng.normal(0, 9, 20)), rng.dirichlet(np.ones(19)), 7.0
    family, z = noise.PiecewiseLinearDensity(*shape), np.linspace(-40, 40, 9)
    np.testing.assert_allclose(
        np.exp(family.log_density(z, 0, 1)), compute_piecewise_linear_density(z, *shape)
    )
    cdf, survival = (np.exp(family.log_tail(z, 0, 1, side)) for side in (-1, 1))
    np.testing.assert_allclose(cdf + survival, 1)
    mass = integrate.quad(
        compute_piecewise_linear_density, z[2], z[5], shape, points=shape[0], limit=200
    )[0]
    assert cdf[5] - cdf[2] == pytest.approx(mass)
    draws = family.random(0, 1, rng, (20_000, 1))[:, 0]
    assert stats.kstest(draws, lambda x: np.exp(family.log_tail(x, 0, 1, -1))).pvalue > 1e-4


def test_default_density_matches_documented_formula():
    data = simulate_skewed_table()
    model = br.Model("y ~ x + z", data)
    (trend,), (background, clusters) = model.spec.terms, model.spec.contamination
    values = model.map().values
    k, design = round(values.get("account", 0) / 20), model.posterior.design
    slopes = values[list(trend.coefficients.terms)].to_numpy()
    s = values["sigma"] * np.exp(slopes @ [score(design) for score in trend.scores])
    r = data.y - design.X @ values[:3]
    z, fraction = (data.y - background.mean[k]) / background.scale[k], values["outlier_share"]
    background_density = (
        compute_piecewise_linear_density(
            z, background.knots[k], background.weights[k], background.cauchy_scale[k]
        )
        / background.scale[k]
    )
    expected = (1 - fraction) * compute_sinh_arcsinh_density(
        r, s, values["skew"], values["tail"]
    ) + fraction * background_density
    for m, centre, scale in zip(
        clusters.membership[k], clusters.centre[k], clusters.scale[k], strict=True
    ):
        expected = (1 - m) * expected + m * stats.t.pdf(data.y, 5, centre, scale)
    np.testing.assert_allclose(
        compute_pointwise_log_density(model, **values), np.log(expected), rtol=1e-6
    )


@pytest.mark.parametrize("likelihood", MAIN_LIKELIHOODS, ids=repr)
def test_censored_likelihood_equals_integrated_density(data, likelihood):
    actual = compute_pointwise_log_density(br.Model("y ~ x", data, likelihood, censored="limit"))
    for row in np.flatnonzero(data.limit):
        bounds = (-np.inf, data.r[row]) if data.limit[row] < 0 else (data.r[row], np.inf)
        mass = integrate.quad(
            lambda r: compute_noise_density(likelihood, r, 0.9), *bounds, epsabs=0
        )[0]
        assert actual[row] == pytest.approx(np.log(mass), abs=1e-7)


@pytest.mark.parametrize(
    ("nu", "z"), [(1, -1e12), (3.7, -1e6), (40, -1e9), (300, -200), (2000, -60)]
)
def test_student_t_log_tail_is_accurate_at_extreme_z(nu, z):
    log_pdf = stats.t.logpdf(z, nu)
    relative_mass = integrate.quad(
        lambda u: np.exp(stats.t.logpdf(z * np.exp(u), nu) - log_pdf + u),
        0,
        40,
        points=[0.01, 0.1, 1],
    )
    expected = log_pdf + np.log(-z * relative_mass[0])
    with np.errstate(divide="ignore"):
        assert noise.StudentT(nu).log_mass(np.array([z]), -1)[0] == pytest.approx(
            expected, rel=1e-7
        )
    pymc_log_tail = (
        noise.StudentT(nu)
        .build_pymc_log_tail(np.array([z], float), 0, 1, -1)
        .eval(mode="FAST_COMPILE")
    )
    assert pymc_log_tail[0] == pytest.approx(expected, rel=1e-7)


def test_normal_log_tail_is_accurate_in_single_precision():
    z = np.r_[-np.geomspace(1e6, 10, 50), np.linspace(-10, 10, 201)].astype(np.float32)
    expected = stats.norm.logcdf(z.astype(float))
    np.testing.assert_allclose(noise.Normal().log_mass(z, -1), expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("likelihood", MAIN_LIKELIHOODS, ids=repr)
def test_errors_in_x_density_marginalizes_true_x(data, likelihood):
    data = data.iloc[9:].reset_index(drop=True)
    model = br.Model("y ~ x", data, likelihood, yerr="e", xerr={"x": "ex"}, xy_corr=0.5)
    actual = compute_pointwise_log_density(model, **{"x_mean[x]": 0.4, "x_sd[x]": 1.3})
    true_x = np.linspace(-8, 12, 8001)
    for row in data.iloc[[0, 3, 6, 11]].itertuples():
        weight = stats.norm.pdf(true_x, 0.4, 1.3) * stats.norm.pdf(row.x, true_x, row.ex)
        weight /= weight.sum()
        mean = 0.7 + 1.8 * true_x + 0.5 * row.e / row.ex * (row.x - true_x)
        variance = 0.9**2 + row.e**2 * (1 - 0.5**2)
        if isinstance(likelihood, br.Gaussian):
            expected = weight @ stats.norm.pdf(row.y, mean, np.sqrt(variance))
        else:
            s = np.sqrt(variance + weight @ (mean - weight @ mean) ** 2)
            expected = compute_noise_density(likelihood, row.y - weight @ mean, s)
        assert actual[row.Index] == pytest.approx(np.log(expected), rel=1e-7)


def test_errors_in_two_predictors_give_the_joint_normal(data):
    data = data.iloc[9:].reset_index(drop=True)
    model = br.Model(
        "y ~ x + z", data, "gaussian", yerr="e", xerr={"x": "ex", "z": 0.3}, priors="flat"
    )
    values = VALUES | {
        "z": -1.1,
        "x_mean[x]": 0.4,
        "x_mean[z]": -0.2,
        "x_sd[x]": 1.3,
        "x_sd[z]": 0.8,
    }
    values["x_loading[z, x]"] = 0.5
    mixing = np.array([[1, 0], [0, 1], [1.8, -1.1]]) @ [[1.3, 0], [0.5, 0.8]]
    mean = [0.4, -0.2, 0.7 + 1.8 * 0.4 + 1.1 * 0.2]
    expected = sum(
        stats.multivariate_normal.logpdf(
            [row.x, row.z, row.y],
            mean,
            mixing @ mixing.T + np.diag([row.ex**2, 0.09, 0.81 + row.e**2]),
        )
        for row in data.itertuples()
    )
    layout = model.posterior.layout
    point = np.array([[values[name] for name in model.parameter_names]])
    log_prior = sum(
        term.sum()
        for term in layout.compute_log_priors(layout.constrain(layout.to_theta(point))[0])
    )
    assert model.log_posterior(point[0]) - log_prior == pytest.approx(expected, rel=1e-10)


def test_gaussian_autocorrelation_is_the_multivariate_normal(data):
    model = br.Model("y ~ x", data.sample(frac=1, random_state=0), "gaussian", autocorrelation="t")
    step = np.sort(np.diff(data.t))[(len(data) - 2) // 2]
    covariance = 0.9**2 * 0.6 ** (np.abs(np.subtract.outer(*[data.t.to_numpy()] * 2)) / step)
    expected = stats.multivariate_normal.logpdf(data.r, cov=covariance)
    assert compute_pointwise_log_density(model, rho=0.6).sum() == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("likelihood", MAIN_LIKELIHOODS[1:], ids=repr)
def test_robust_autocorrelation_conditions_only_on_inliers(data, likelihood):
    z, expected = data.r.to_numpy() / 0.9, []
    for row in range(len(z)):
        mean, variance = 0, 1
        for previous_z in z[max(0, row - 2) : row]:
            inlier_weight = stats.logistic.cdf((9 - (previous_z - mean) ** 2 / variance) / 2)
            variance = 0.64 + 0.36 * (1 - inlier_weight) * (
                variance + inlier_weight * (previous_z - mean) ** 2
            )
            mean = 0.6 * (mean + inlier_weight * (previous_z - mean))
        expected.append(
            compute_noise_density(likelihood, 0.9 * (z[row] - mean), 0.9 * np.sqrt(variance))
        )
    actual = compute_pointwise_log_density(
        br.Model("y ~ x", data, likelihood, autocorrelation=True), rho=0.6
    )
    np.testing.assert_allclose(actual, np.log(expected), rtol=1e-9)


def test_group_sd_matches_marginal_posterior():
    rng = np.random.default_rng(2)
    groups = np.repeat(np.arange(6), [1, 2, 3, 5, 8, 11])
    data = pd.DataFrame({"g": groups, "y": 3 + rng.normal(size=6)[groups] + rng.normal(0, 0.7, 30)})
    priors = {"Intercept": (0, 10), "group_sd": br.Prior("HalfNormal", sigma=2)}
    model = br.Model("y ~ 1", data, "gaussian", yerr=0.7, scatter=False, group="g", priors=priors)
    fit = model.sample(draws=5000, seed=1)
    grid, is_same_group = np.linspace(0.005, 8, 800), groups[:, None] == groups
    log_weights = [
        stats.multivariate_normal.logpdf(
            data.y, cov=100 + sd**2 * is_same_group + 0.49 * np.eye(30)
        )
        for sd in grid
    ]
    weights = np.exp(log_weights) * stats.halfnorm.pdf(grid, scale=2)
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert fit.summary().loc["group_sd", "mean"] == pytest.approx(mean, abs=0.1 * sd)
    assert fit.summary().loc["group_sd", "sd"] == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_sinh_arcsinh_density_is_zero_as_scale_vanishes(precision):
    fields = vars(noise.SinhArcsinh.from_shape(np.array([[-1.5]]), np.array([[1.0]]))).values()
    family = noise.SinhArcsinh(*(x.astype(precision) for x in fields))
    z = np.array([[-1e30, 1e30]], precision)
    assert np.all(family.pdf(z, np.full((1, 1), 1e30, precision)) == 0)


def test_piecewise_linear_knots_vary_by_draw_with_equal_tail_weights():
    knots, weights = np.array([[-5.0, 0, 5], [3, 8, 13]]), np.array([0.99, 0.01])
    z, cauchy_scale = np.linspace(-6, 14, 9), np.ones((2, 1))
    batched = noise.PiecewiseLinearDensity(knots, np.tile(weights, (2, 1)), cauchy_scale)
    expected = [
        noise.PiecewiseLinearDensity(draw_knots, weights, cauchy_scale[0]).log_density(z, 0.0, 1.0)
        for draw_knots in knots
    ]
    np.testing.assert_allclose(batched.log_density(z, np.zeros((2, 9)), 1.0), expected)
