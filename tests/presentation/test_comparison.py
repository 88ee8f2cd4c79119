import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesrobust as br


def test_stars_comparison_separates_high_breakdown_methods(stars):
    table = stars.compare()
    assert isinstance(table, pd.DataFrame)
    slope = table.loc["log_te"]
    assert slope["disagrees"][["ols", "huber", "student_t"]].all()
    assert not slope["disagrees"][["posterior", "mm"]].any()
    assert slope["rejected"]["mm"] == slope["rejected"]["posterior"] == [10, 19, 29, 33]
    assert slope["n_disputed"][["ols", "mm"]].tolist() == [4, 0]
    assert "disagrees" in repr(table) and len(table.plot().get_yticklabels()) == len(slope)


def test_comparison_matches_estimate_with_same_rows_and_error_bars(linear_table):
    data = linear_table.assign(
        e=linear_table.x / 20, y=linear_table.y.mask(linear_table.index == 2)
    ).set_index("day")
    fit = br.fit("y ~ x", data, yerr="e", group="g", seed=1)
    table, columns = fit.compare(["mm"], 0.8), ["estimate", "lower", "upper"]
    expected = br.estimate("y ~ x", data, yerr="e", cluster="g").summary(0.8)
    assert_allclose(table.xs("mm", level="method")[columns], expected[columns])
    assert_allclose(table.loc[("x", "posterior"), "lower"], fit.summary(0.8)["lower"]["x"])
    assert table.loc[("x", "posterior"), "rejected"] == data.index[5::20].tolist()
    assert "ignore the groups" in repr(table)


def test_large_table_uses_only_fast_methods():
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    table = br.fit("y ~ x", {"x": x, "y": x + noise}, "gaussian", seed=1).compare()
    assert table.loc["x"].index.tolist() == ["posterior", "ols", "huber", "mm"]


def test_invalid_methods_raise(stars, curve_fit):
    with pytest.raises(br.InputError, match="some of 'least_squares', 'cauchy'"):
        curve_fit.compare(["mm"])
    for methods in ([], ["lasso"], 3):
        with pytest.raises(br.InputError, match="methods must list some of 'ols'"):
            stars.compare(methods)
