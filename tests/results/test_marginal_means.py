"""Marginal means and contrasts.

emmeans.json is written by `python -m benchmarks.marginal_means tests/results/emmeans.json`.
"""

import json
from math import prod
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayesrobust as br
from bayesrobust.results.reference_grid import _cross_distributions
from benchmarks.marginal_means import QUERIES, build_cases

CASES = build_cases()
REFERENCES = json.loads(Path(__file__).with_name("emmeans.json").read_text())
QUICK_CASES = ("nested, unequal batches", "empty cell", "Poisson")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK_CASES else pytest.mark.slow) for name in CASES],
)
def test_means_and_contrasts_match_emmeans(name):
    case = CASES[name]
    fit = case.fit(1)
    for query in QUERIES:
        expected, standard_errors = np.array(REFERENCES[name][", ".join(query)], float)
        medians, sds = case.run_query(fit, *query)
        assert_array_equal(medians.isna(), np.isnan(expected))
        assert_allclose(medians / standard_errors, expected / standard_errors, atol=0.2)
        assert_allclose(sds, 1.02 * standard_errors, rtol=0.12)


@pytest.fixture(scope="module")
def empty_cell_fit():
    return br.fit("breaks ~ wool * tension", CASES["empty cell"].data, seed=1)


def test_empty_cell_is_reported_as_not_estimable(empty_cell_fit):
    table = empty_cell_fit.contrasts("wool", by="tension")
    assert table["note"].tolist() == ["", "not estimable", ""]
    assert table.loc[("L", "B - A")].drop("note").isna().all()
    assert table["sd"].max() < 10
    assert empty_cell_fit.estimate_means("wool")["note"].tolist() == ["not estimable", ""]


def test_contrasts_are_functions_of_the_means(empty_cell_fit):
    means = empty_cell_fit.estimate_means("wool", by="tension")
    difference = empty_cell_fit.contrasts("wool", by="tension").loc[("H", "B - A")]
    ratio = empty_cell_fit.contrasts("wool", "tension", scale="ratio").loc[("H", "B / A")]
    assert difference["mean"] == pytest.approx(means["mean"]["H", "B"] - means["mean"]["H", "A"])
    assert ratio["probability"] == pytest.approx(difference["probability"], abs=0.002)
    with pytest.raises(br.InputError, match="scale must be one of"):
        empty_cell_fit.contrasts("wool", scale="odds")


def test_nested_levels_are_identified_by_their_parent():
    fit = CASES["nested, reused labels"].fit(1)
    expected = [("A", "H"), ("A", "M"), ("B", "H"), ("B", "L"), ("B", "M")]
    assert fit.estimate_means("tension").index.tolist() == expected
    assert fit.contrasts("wool").columns.tolist() == [
        *("mean", "sd", "lower", "upper", "probability", "median")
    ]
    with pytest.raises(br.InputError, match="nothing to compare"):
        CASES["nested"].fit(1).contrasts("wool", by="batch")


def test_confounded_factors_are_not_estimable():
    data = CASES["nested"].data.assign(loom=lambda rows: rows.wool.str.lower())
    fit = br.fit("breaks ~ wool + loom + tension", data, "gaussian", seed=1)
    assert fit.contrasts("wool")["note"].tolist() == ["not estimable"]
    assert "note" not in fit.contrasts("tension")


def test_coefficient_of_an_empty_cell_has_a_wide_prior():
    fit = CASES["nested"].fit(1)
    is_empty = ~fit.design.X.any(axis=0)
    assert is_empty.sum() == 5 and (fit.summary()["sd"][:-1][is_empty] > 100).all()


@pytest.fixture(scope="module")
def two_factors():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.choice(list("ab"), 300), "h": rng.choice(list("uvw"), 300)})
    eta = 1 + 0.5 * (data.g == "b") + (data.h == "w")
    data["rating"] = pd.cut(eta + rng.logistic(size=300), [-99, 0.5, 1.5, 3, 99], labels=False)
    data["count"] = rng.poisson(np.exp(eta)) * (rng.random(300) < 0.3 + eta / 4)
    return data.assign(time=np.exp(eta) * rng.weibull(2, 300))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("rating ~ g + h", {"family": "cumulative"}),
        ("count ~ g", {"family": "hurdle_poisson", "zero": "~ h"}),
        ("time ~ g + h", {"family": "weibull"}),
        ("time ~ g + h", {"family": "lognormal", "sigma": "~ h"}),
    ],
)
def test_means_of_other_families_average_their_predictions(two_factors, formula, options):
    fit = br.fit(formula, two_factors, "plain", seed=1, **options)
    cells = two_factors[["g", "h"]].drop_duplicates()
    expected = fit.predict(cells)["mean"].groupby(cells["g"]).mean()
    assert_allclose(fit.estimate_means("g")["mean"], expected)
    assert fit.contrasts("g", scale="link")["mean"].item() == pytest.approx(fit.params["g[T.b]"])


def test_empty_reference_cell_of_an_ordinal_model_is_not_estimable(two_factors):
    data = two_factors.query("g != 'a' or h != 'u'")
    fit = br.fit("rating ~ g * h", data, "plain", family="cumulative", seed=1)
    assert fit.estimate_means("g")["note"].tolist() == ["not estimable", ""]
    assert fit.contrasts("g", "h", scale="link")["note"].tolist() == ["not estimable", "", ""]


@pytest.mark.parametrize("empty_level", ["u", "w"])
@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("count", {"family": "hurdle_poisson", "zero": "~ g * h"}),
        ("time", {"family": "lognormal", "sigma": "~ g * h"}),
        ("time", {"family": "weibull", "sigma": "~ g * h"}),
    ],
)
def test_empty_cell_of_a_family_formula_is_not_estimable(
    two_factors, response, options, empty_level
):
    data = two_factors[(two_factors.g != "a") | (two_factors.h != empty_level)]
    fit = br.fit(f"{response} ~ g + h", data, "plain", seed=1, **options)
    notes = fit.estimate_means("g", by="h")["note"]
    assert notes.index[notes == "not estimable"].tolist() == [(empty_level, "a")]
    assert "note" not in fit.estimate_means("g", by="h", scale="link")
    assert fit.contrasts("g", by="h")["mean"].isna().sum() == 1


def test_contrasts_of_groups_are_estimable_beside_aliased_terms():
    rng = np.random.default_rng(0)
    x, block = rng.normal(size=80), np.arange(80) % 8
    data = {"x": x, "z": 2 * x, "block": block, "y": x + block + rng.normal(size=80)}
    fit = br.fit("y ~ x + z + (1 | block)", data, "gaussian", seed=1)
    assert "note" not in fit.contrasts("block")


@pytest.mark.slow
def test_only_the_groups_that_define_the_cells_have_effects():
    rng = np.random.default_rng(0)
    block, plot = np.repeat(np.arange(6), 12), np.repeat(np.arange(18), 4)
    y = 3 * rng.normal(size=6)[block] + 2 * rng.normal(size=18)[plot] + rng.normal(size=72)
    data = {"y": y, "block": block, "plot": plot % 3, "treated": plot % 3 == 0}
    fit = br.fit("y ~ treated + (1 | block/plot)", data, "gaussian", seed=1)
    assert fit.contrasts("treated")["sd"].item() == pytest.approx(fit.summary()["sd"].iloc[1])
    effects = fit.group_effects("block")["mean"].to_numpy()
    assert_allclose(fit.contrasts("block")["mean"][:5], effects[1:] - effects[0])
    with pytest.raises(br.InputError, match=r"Add \['block'\] to by"):
        fit.contrasts("plot")


def test_contrast_with_many_binary_covariates_equals_its_coefficient():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.binomial(1, 0.5, (200, 30))).add_prefix("x")
    fit = br.fit(
        "y ~ .", data.assign(y=data.sum(axis=1) + rng.normal(size=200)), "gaussian", seed=1
    )
    assert fit.contrasts("x0")["mean"].item() == pytest.approx(fit.params["x0"])
    expected = fit.params["Intercept"] + fit.params.iloc[2:].sum() / 2
    assert fit.estimate_means("x0")["mean"][0] == pytest.approx(expected)


@pytest.mark.parametrize("max_rows", [1, 100, 1000])
def test_crossed_distribution_has_exact_marginals(max_rows):
    rng = np.random.default_rng(0)
    marginals = [rng.dirichlet(np.ones(size)) for size in (1, 2, 3, 7, 11)]
    indices, weights = _cross_distributions(marginals, max_rows)
    for marginal, index in zip(marginals, indices, strict=True):
        assert_allclose(np.bincount(index, weights), marginal, atol=1e-8)
    assert len(weights) <= min(max(max_rows, 24), prod(map(len, marginals)))


@pytest.mark.parametrize(
    ("response", "base"),
    [("log(breaks)", np.e), ("np.log10(breaks)", 10), ("log(breaks, 1 + 1)", 2)],
)
def test_ratio_for_log_response_is_that_of_geometric_means(response, base):
    fit = br.fit(f"{response} ~ wool", CASES["nested"].data, "gaussian", seed=1)
    ratio = fit.contrasts("wool", scale="ratio")["median"].item()
    assert ratio == pytest.approx(base ** np.median(fit.draws[:, 1]))
