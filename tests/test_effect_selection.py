"""`ManyFits.select_effects`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.stats.multitest import multipletests

import bayesrobust as br
from bayesrobust.many.selection import compute_p_values
from benchmarks.false_discoveries import simulate_groups


@pytest.fixture(scope="module")
def data():
    """Slopes from 0 to 1.5. Group 6 cannot be fitted, and group 7 lacks the level "b"."""
    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(8), 60), rng.normal(size=480)
    table = pd.DataFrame({"group": group, "x": x, "f": np.tile(list("abc"), 160)})
    table["y"] = np.maximum(group - 2, 0) * 0.3 * x + rng.normal(size=480)
    table.loc[360, "x"] = np.inf
    return table[(group != 7) | (table.f != "b")]


@pytest.fixture(scope="module")
def fits(data):
    return br.fit_many("y ~ x + f", data, "group", "gaussian", seed=1, progress=False)


def test_selection_matches_benjamini_hochberg_on_t_tests(data, fits):
    table = fits.select_effects("x", fdr=0.1).drop(6)
    expected = [smf.ols("y ~ x + f", data[data.group == key]).fit().pvalues["x"] for key in fits]
    assert_allclose(np.log(table["p_value"]), np.log(expected), rtol=0.35, atol=0.15)
    is_selected, q_values = multipletests(table["p_value"], 0.1, "fdr_bh")[:2]
    assert_allclose(table["q_value"], q_values)
    assert table["selected"].tolist() == is_selected.tolist()
    assert table["selected"][[5, 7]].all()
    assert_allclose(table["mean"], fits.params["x"])


def test_untested_groups_have_a_row_and_are_not_selected(fits, monkeypatch):
    result = fits._results[5]
    unconverged = replace(result, diagnostics=replace(result.diagnostics, converged=False))
    monkeypatch.setitem(fits._results, 5, unconverged)
    table = fits.select_effects("f[T.b]", fdr=0.999)
    assert table.index.tolist() == list(range(8))
    assert table["p_value"].isna().tolist() == [False] * 5 + [True] * 3
    assert not table["selected"][5:].any()


def test_few_clusters_limit_the_degrees_of_freedom(data):
    rows = data[data.group == 5]
    fit = br.fit("y ~ x", rows, "gaussian", cluster=np.arange(60) % 4, seed=1)
    mean, sd = fit.summary().loc["x", ["mean", "sd"]]
    assert compute_p_values(fit)[1] > 0.5 * (sd / mean) ** 3  # the tail of a t with 3


def test_invalid_arguments_raise(fits):
    with pytest.raises(br.InputError, match="term must be one of 'Intercept'"):
        fits.select_effects("sigma")
    with pytest.raises(br.InputError, match="fdr must lie between 0 and 1"):
        fits.select_effects("x", fdr=5)


@pytest.mark.slow
def test_selection_has_few_false_discoveries_despite_outliers_and_skew():
    data, effects = simulate_groups("balanced", 1000, group_count=80)
    fits = br.fit_many("y ~ treated", data, "group", seed=1, progress=False)
    is_selected = fits.select_effects("treated")["selected"]
    assert is_selected[effects == 0].sum() <= 3 and is_selected[effects != 0].sum() >= 3
