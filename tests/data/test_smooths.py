"""Parsing and encoding of smooth terms, and their spline bases."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

from bayesrobust import InputError
from bayesrobust.data import build_design
from bayesrobust.data.formula import require_safe_formula
from bayesrobust.numerics.splines import build_cyclic_basis, estimate_period, evaluate_splines


@pytest.fixture
def data():
    rng, rows = np.random.default_rng(0), np.arange(72)
    return pd.DataFrame(rng.uniform(1, 5, (72, 2)), columns=["x", "y"]).assign(
        month=1 + rows // 6, sex=list("FM") * 36, male=rows % 2, g=rows % 3, subject=rows // 2
    )


@pytest.mark.parametrize(
    ("smooth", "unpenalized", "names"),
    [
        ("s(x, by=sex)", "x * sex", ["s(x):sex[F]", "s(x):sex[M]"]),
        ("sex * x + s(x, by=sex, k=5)", "sex * x", ["s(x):sex[F]", "s(x):sex[M]"]),
        ("s(x, by=male)", "x * male", ["s(x):male[0]", "s(x):male[1]"]),
        ("s(log(x), by=C(g))", "log(x) * C(g)", [f"s(log(x)):C(g)[{k}]" for k in range(3)]),
        ("s(month, cyclic=True)", "1", ["s(month, cyclic)"]),
        ("s(x) + s(x, period=pi / 2)", "x", ["s(x)", "s(x, period 1.5708)"]),
        ("s(month, by=sex, cyclic=True)", "sex", [f"s(month, cyclic):sex[{k}]" for k in "FM"]),
    ],
)
def test_smooth_expands_to_unpenalized_terms_and_splines(data, smooth, unpenalized, names):
    design, expected = (build_design(f"y ~ {text}", data) for text in (smooth, unpenalized))
    assert design.terms == expected.terms
    assert list(design.smooths) == names
    new_design = design.encode_new_rows(data.iloc[[7]])
    for name in names:
        assert_array_equal(new_design.smooths[name], design.smooths[name][[7]])


def test_covariate_is_nan_outside_its_level(data):
    design = build_design("y ~ s(x, by=sex)", data)
    assert_array_equal(design.smooths["s(x):sex[M]"], data.x.where(data.sex == "M"))


@pytest.mark.parametrize(
    ("smooth", "message"),
    [
        ("s(x, month)", "one variable"),
        ("s(x, bs='cc')", "cyclic=True"),
        ("s(x, cyclic=1)", "True or False"),
        ("s(x, period=-1)", "must be positive"),
        ("s(x, period=2, cyclic=False)", "needs cyclic=True"),
        ("s(x, period=month)", "month must be a number"),
        ("s(x, period=1/0)", "must be a number"),
        ("s(x, by=g)", r"by=C\(g\)"),
        ("s(x, by=C(subject))", "36 levels, and the limit is 30"),
        ("s(g, by=C(g))", r"s\(g\):C\(g\)\[0\] needs 3 distinct values, and has 1"),
        ("s(month, period=2)", "within its period, and has 2"),
        ("s(x, by=gender)", "gender"),
    ],
)
def test_invalid_smooth_raises(data, smooth, message):
    with pytest.raises(InputError, match=message):
        build_design(f"y ~ {smooth}", data)


@pytest.mark.parametrize("by", ["sex", "male"])
def test_unseen_level_of_by_raises(data, by):
    design = build_design(f"y ~ s(x, by={by})", data)
    with pytest.raises(InputError, match=by):
        design.encode_new_rows({"x": [2.0], "sex": ["X"], "male": [0.5]})


@pytest.mark.parametrize("keyword", ["by", "period"])
def test_keyword_of_a_smooth_may_use_known_transforms_only(keyword):
    with pytest.raises(InputError):
        require_safe_formula(f"y ~ s(x, {keyword}=np.load('table.npy'))")


def test_period_includes_the_gap_that_closes_the_cycle():
    assert estimate_period(np.array([1.0, 2, 3, 5, 6, 7, 8, 12, 12])) == 12
    assert estimate_period(np.arange(0, 24, 0.5)) == 24


def test_cyclic_basis_is_periodic_and_has_an_identity_curvature_penalty():
    x = np.random.default_rng(0).uniform(3, 10, 50)
    knots, values = build_cyclic_basis(x, 8, period=7.0)
    basis, shifted = (evaluate_splines(knots, values, x + k, is_cyclic=True) for k in (0, -21))
    assert_allclose(basis, shifted, atol=1e-12)
    grid = np.linspace(0, 7, 20_000, endpoint=False)
    curvature = CubicSpline(knots, values, bc_type="periodic")(grid, 2)
    penalty = curvature.T @ curvature
    assert_allclose(penalty / penalty[0, 0], np.eye(7), atol=1e-5)
