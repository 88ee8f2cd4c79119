"""Arguments of `Model`, and the methods that derive other models and estimates from it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special

import bayesrobust as br
from bayesrobust.model.parameters import Parameter
from bayesrobust.model.terms import Term
from tests.cases import simulate_line_with_outliers, simulate_response_table, simulate_table
from tests.model.test_conformance import INTERPRETED_MODE


@pytest.mark.parametrize(
    ("response", "options", "inverse_link"),
    [
        ("amount", {}, np.positive),
        ("count", {"family": "poisson"}, np.exp),
        ("hits", {"trials": 12}, special.expit),
    ],
)
def test_map_residuals_are_on_the_response_scale(response, options, inverse_link):
    data = simulate_response_table(48)
    estimate = br.Model(f"{response} ~ x", data, **options).map()
    fitted = inverse_link(estimate.params["Intercept"] + estimate.params["x"] * data.x)
    expected = data[response] / options.get("trials", 1) - fitted
    np.testing.assert_allclose(estimate.residuals, expected, atol=1e-9)


@dataclass(frozen=True, eq=False)
class Quadratic(Term):
    @property
    def parameters(self):
        return [Parameter("curvature", br.Prior("Normal", mu=0, sigma=1))]

    def columns(self, design, fitted):
        return {"square": design.predictors[:, 0] ** 2}

    def value(self, values, columns):
        return values["curvature"] * columns["square"]


def test_classical_fit_keeps_an_added_term():
    model = br.Model("y ~ x", simulate_line_with_outliers(), "student_t").with_term(Quadratic())
    classical = model.sample(seed=1).classical()
    assert classical.model.parameter_names == ["Intercept", "x", "sigma", "curvature"]


@pytest.mark.parametrize("family", ["negativebinomial", "poisson"])
def test_classical_model_keeps_the_prior_of_a_dispersion_that_it_has(family):
    prior = br.Prior("Gamma", alpha=3, beta=2)
    model = br.Model(
        "wide ~ x", simulate_response_table(48), family=family, priors={"alpha": prior}
    )
    expected = repr(prior) if family == "negativebinomial" else None
    assert model.build_classical_model().priors.get("alpha") == expected


@pytest.mark.parametrize("has_error_column", [False, True])
def test_pymc_rows_without_yerr_get_the_median(has_error_column):
    data = simulate_table()
    new = {"x": [0.0, 1.0]} | ({"e": [3.0, np.nan]} if has_error_column else {})
    y = br.Model("y ~ x", data, "gaussian", yerr="e", scatter=False).to_pymc(new)["y"]
    scale = y.owner.op.dist_params(y.owner)[1].eval(mode=INTERPRETED_MODE)
    expected = [3.0 if has_error_column else data.e.median(), data.e.median()]
    np.testing.assert_allclose(scale, expected)


@pytest.mark.parametrize(
    ("options", "message"), [({"trials": "n"}, "include 'n'"), ({"sigma": "~ t"}, "sigma='~ t'")]
)
def test_pymc_rows_must_have_the_columns_of_the_noise(options, message):
    model = br.Model("hits ~ x", simulate_response_table(48), "plain", **options)
    with pytest.raises(br.InputError, match=message):
        model.to_pymc({"x": [0.0]})


def test_table_accepts_pooled_fits_whose_parameters_differ():
    data = simulate_table()
    with_gross_errors = data.assign(y=data.y.mask(data.index.isin([20, 21, 22]), -99999.0))
    fits = [br.fit("y ~ x + z", t, br.Mixture("wide"), seed=1) for t in (with_gross_errors, data)]
    pooled = br.pool_fits(fits)
    assert "gross_share" in fits[0].summary().index.difference(pooled.summary().index)
    table = br.tabulate_fits({"pooled": pooled})
    assert table.index[:5].tolist() == ["Intercept", "x", "z", "sigma", "Method"]


def test_group_slopes_may_be_none():
    model = br.Model("y ~ x", simulate_table(), "gaussian", group="g", group_slopes=None)
    assert len(model.spec.groups[0].names) == 1


def test_uniform_bounds_may_be_an_array():
    likelihood = br.Mixture("uniform", bounds=np.array([-40.0, 60.0]))
    assert likelihood == br.Mixture("uniform", bounds=(-40, 60))
    assert "from -40 to 60" in br.Model("y ~ x", simulate_table(), likelihood).likelihood.describe()


def test_log_posterior_broadcasts_a_dict_of_arrays():
    model = br.Model("y ~ x", simulate_table(), "gaussian")
    points = pd.DataFrame({"Intercept": [0.5, 1, 2], "x": [1.0, 3, 2], "sigma": [4.0, 5, 6]})
    expected = [model.log_posterior(point) for point in points.to_dict("records")]
    np.testing.assert_allclose(model.log_posterior(points.to_dict("list")), expected)


def test_constant_trials_apply_to_new_rows_after_loading(tmp_path):
    br.fit("hits ~ x", simulate_response_table(48), "plain", trials=12, seed=1).save(tmp_path / "a")
    fit, new = br.load(tmp_path / "a"), {"x": [0.0, 9.0]}
    assert fit.predict(new, kind="inlier")["upper"].iloc[-1] == 12
    assert pm.draw(fit.model.to_pymc(new)["y"].shape, mode=INTERPRETED_MODE) == [2]
