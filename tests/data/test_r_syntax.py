"""Formulas of R, lme4, brms and Bambi are accepted, or the error names the equivalent."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesrobust import InputError
from bayesrobust.data import build_design


@pytest.fixture
def data():
    rng, rows = np.random.default_rng(0), np.arange(48)
    return pd.DataFrame(rng.uniform(1, 5, (48, 3)), columns=["x", "z", "y"]).assign(
        k=rows % 7, n=10, e=rows % 2, flag=rows % 4 == 0, f=list("abc") * 16, g=rows // 6
    )


@pytest.mark.parametrize(
    ("formula", "keyword"),
    [
        ("cbind(k, n - k) ~ x", "trials="),
        ("p(k, n) ~ x", "trials="),
        ("prop(k, n) ~ x", "trials="),
        ("k | trials(n) ~ x", "trials="),
        ("Surv(y, e) ~ x", "event="),
        ("censored(y, e) ~ x", "censored="),
        ("y | cens(e) ~ x", "censored="),
        ("y | se(z) + weights(x) ~ 1", "yerr=.*weights="),
        ("y ~ mi(x)", "br.pool_fits"),
        ("y | mi() ~ x", "br.pool_fits"),
        ("y ~ me(x, z)", "xerr="),
        ("y ~ as.factor(g)", r"C\(g\)"),
        ("y ~ np.log(x, 2)", r"log\(x, 2\)"),
        ("y ~ x - offset(z)", r"offset\(-z\)"),
    ],
)
def test_unsupported_syntax_names_the_equivalent(data, formula, keyword):
    with pytest.raises(InputError, match=keyword) as error_info:
        build_design(formula, data)
    assert "context=" not in str(error_info.value)


def test_context_shadows_an_unsupported_name(data):
    assert_array_equal(build_design("y ~ 0 + p(x)", data, context={"p": abs}).X[:, 0], data.x)


@pytest.mark.parametrize(
    ("right_side", "expected_terms"),
    [
        ("x + z - s(z)", ("Intercept", "x", "z")),
        ("x + s(z) - s(z)", ("Intercept", "x")),
        ("x - (1|g)", ("Intercept", "x")),
        ("x + (1 + z | g) - (z|g)", ("Intercept", "x")),
    ],
)
def test_minus_removes_a_smooth_or_group_term(data, right_side, expected_terms):
    design = build_design(f"y ~ {right_side}", data)
    assert design.terms == expected_terms
    assert not (design.groups or design.smooths)


def test_minus_keeps_other_group_terms(data):
    design = build_design("y ~ x + (1|f) + (1|g) - (1|g)", data)
    assert [group.name for group in design.groups] == ["f"]


def test_in_operator_adds_no_main_effect(data):
    # R: colnames(model.matrix(~ x %in% f)) is (Intercept), x:fa, x:fb, x:fc.
    design = build_design("y ~ x %in% f", data)
    assert design.terms == ("Intercept", "x:f[a]", "x:f[b]", "x:f[c]")
    assert_array_equal(design.X[:, 2], data.x * (data.f == "b"))


@pytest.mark.parametrize("term", ["log(x, 2)", "log(x, base=2)"])
def test_second_argument_of_log_is_the_base(data, term):
    design = build_design(f"y ~ {term}", data)
    assert_allclose(design.X[:, 1], np.log2(data.x))
    assert_allclose(design.encode_new_rows({"x": [8]}).X, [[1, 3]])


@pytest.mark.parametrize("spline", ["cr(x, df=4)", "cc(x, df=4)"])
def test_cubic_splines_are_centered(data, spline):
    design = build_design(f"y ~ {spline}", data)
    assert np.linalg.matrix_rank(design.X) == len(design.terms) == 5
    assert_allclose(design.X[:, 1:].mean(axis=0), 0, atol=1e-12)
    assert_allclose(design.encode_new_rows(data[:3]).X, design.X[:3])


@pytest.mark.parametrize("right_side", ["0 + {}", "0 + f + {}", "f * {}", "cc(z, df=3) + {}"])
def test_cubic_splines_have_full_rank_and_span_the_constant(data, right_side):
    X = build_design("y ~ " + right_side.format("cr(x, df=4)"), data).X
    with_constant = np.column_stack([X, np.ones(len(X))])
    assert np.linalg.matrix_rank(X) == np.linalg.matrix_rank(with_constant) == X.shape[1]


def test_double_bar_makes_every_effect_of_a_factor_independent(data):
    (group,) = build_design("y ~ (f || g)", data).groups
    assert [effect.term for effect in group.effects] == ["Intercept", "f[T.b]", "f[T.c]"]
    assert len({effect.block for effect in group.effects}) == 3
    # lme4's meaning, as docs/groups.md spells it.
    (group,) = build_design("y ~ (1 | g) + (0 + f | g)", data).groups
    assert [effect.block for effect in group.effects] == [0, 1, 1, 1]


def test_boolean_is_one_column_unless_in_c(data):
    assert_array_equal(build_design("y ~ 0 + flag", data).X.T, [data.flag])
    assert_array_equal(build_design("y ~ 0 + C(flag)", data).X.T, [~data.flag, data.flag])
