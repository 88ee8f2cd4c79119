import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesrobust import InputError
from bayesrobust.data import build_design
from bayesrobust.data.formula import require_safe_formula

RIGHT_SIDES = [
    "1",
    "x",
    "0 + g + x",
    "-1 + x",
    "x * g",
    "g / x",
    "g:C(h)",
    "(x + g + h)**2",
    "I(x**2) + {x * h} + np.log(x + 1e-3)",
    "C(h, Sum) + C(g, Treatment('b'))",
    "C(g, contr.helmert) + C(h, levels=[3, 2, 1, 0])",
    "C(g, {'one': [1, 0, -1]})",
    "scale(x) + center(h) + poly(x, 3)",
    "bs(x, df=5):g + cr(x, df=3, constraints=None)",
    "bs(x, df=5, include_intercept=True)",
    "I(x - x.mean()) + I(h / np.std(h))",
    "I(x > 0.5) + I((g == 'a') & (h < 2))",
    "np.where(x > 0.5, x, 0) + Q('h') + C(h // 2)",
]


@pytest.mark.parametrize("right_side", RIGHT_SIDES)
def test_matrix_and_names_match_formulaic(line_data, right_side):
    design = build_design(f"y ~ {right_side}", line_data)
    expected = formulaic.model_matrix(right_side, line_data, context={})
    assert design.terms == tuple(expected.columns)
    assert_allclose(design.X, expected.to_numpy(float), atol=1e-14)
    assert design.X.flags.c_contiguous
    require_safe_formula(design.formula)


@pytest.mark.parametrize("right_side", RIGHT_SIDES)
def test_new_rows_use_training_encoding(line_data, right_side):
    design = build_design(f"y ~ {right_side}", line_data)
    assert_allclose(
        design.encode_new_rows(line_data.iloc[[20, 5]]).X, design.X[[20, 5]], atol=1e-14
    )
    incomplete_design = design.encode_new_rows({"x": [np.nan], "g": [None], "h": [None]})
    assert incomplete_design.X.shape == (right_side == "1", len(design.terms))


def test_blockwise_matrix_matches_formulaic():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"y": 0.0, "x": rng.normal(size=9000), "g": np.arange(9000) // 60})
    expected = formulaic.model_matrix("C(g) + poly(x, 2)", data)
    assert_allclose(build_design("y ~ C(g) + poly(x, 2)", data).X, expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ h^2", r"I\(h\*\*2\)"),
        ("y ~ (x - 1)**2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"I\(x\*\*2\)"),
        ("y ~ 2*x", "unexpected 2"),
        ("y - h ~ x", "one response"),
        ("y ~ x | g", "each group term in parentheses"),
        ("y ~ x * (1|g)", "cannot appear in interactions"),
        ("y ~ s(x):g", "cannot appear in interactions"),
        ("y ~ (1|)", "columns after it"),
        ("y ~ (1|log(x))", "columns after it"),
        ("y ~ (1|g) + (x|g)", "Intercept varies by g in two group terms"),
        ("y ~ s(x, k=2)", "3 to 200 knots"),
        ("y ~ s(g)", "one column of numbers"),
        ("y ~ xx", "'xx'.*Did you mean 'x'"),
        ("y ~ log(X)", "'X'.*Did you mean 'x'"),
        ("y ~ lgo(x)", "'lgo' is not a known function"),
        ("y ~ lag(x)", "shift"),
        ("y ~ log(x - 0.05)", r"log\(x - 0.05\) is nan in rows 0 and 1\."),
        ("g ~ x", "'g' must hold numbers but has 'a'"),
        ("C(h) ~ x", "one column of numbers"),
        ("y ~ x.mean()", "each of the 30 rows"),
        ("y ~ C(h, Treatment(9))", "contrasts"),
        ("y ~ poly(x, 100000000)", "2,000 columns"),
        ("y ~ 0", "needs a response and a term"),
        ("~ x", "needs a response"),
        ("y + x", "needs one ~"),
        ("y ~ x h", "backticks"),
        ("y ~ (x", "Cannot read"),
        ("y ~ x +", "Cannot read"),
        ("y ~ log(x +)", "Cannot read"),
        (None, "must be text"),
    ],
)
def test_invalid_formula_raises_without_ansi_codes(line_data, formula, message):
    with pytest.raises(InputError, match=message) as error_info:
        build_design(formula, line_data)
    assert "\x1b" not in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "formula_name"),
    [
        ("my x", "`my x`"),
        ("Acid.Conc.", "Acid.Conc."),
        ("température", "température"),
        ("yield", "yield"),
        ("scale", "scale"),
        ("it's (m/s)", "`it's (m/s)`"),
        (1, "`1`"),
    ],
)
def test_unusual_column_names_are_accepted(line_data, name, formula_name):
    formula = f"y ~ {formula_name} + exp({formula_name})"
    design = build_design(formula, line_data.rename(columns={"x": name}))
    assert_array_equal(design.X, build_design("y ~ x + exp(x)", line_data).X)
    assert design.predictor_names == (str(name),)
    require_safe_formula(formula)


def test_dot_excludes_response_and_option_columns(line_data):
    design = build_design("log(y) ~ . - h", line_data.assign(e=0.1), yerr="e", group="g")
    assert design.terms == ("Intercept", "x")


def test_exp10_is_a_power_of_ten(line_data):
    assert_allclose(build_design("y ~ 0 + exp10(x)", line_data).X[:, 0], 10**line_data.x)


def test_user_functions_require_context(line_data):
    def double_values(values):
        return 2 * values

    with pytest.raises(InputError, match="context="):
        build_design("y ~ double(x)", line_data)
    design = build_design("y ~ double(x)", line_data, context={"double": double_values})
    assert_array_equal(design.encode_new_rows({"x": [4]}).X, [[1, 8]])


@pytest.mark.parametrize("term", ["x.rank()", "np.cumsum(x)", "demean(x)"])
def test_non_rowwise_terms_raise_on_new_rows(line_data, term):
    design = build_design(f"y ~ {term}", line_data, context={"demean": lambda x: x - x.mean()})
    with pytest.raises(InputError, match="depends on the other rows"):
        design.encode_new_rows({"x": [0.2, 0.3]})


def test_spline_outside_range_requires_extrapolation(line_data):
    with pytest.raises(InputError, match="extrapolation='extend'"):
        build_design("y ~ bs(x, df=4)", line_data).encode_new_rows({"x": [2.0]})
    extended = build_design("y ~ bs(x, df=4, extrapolation='extend')", line_data)
    assert np.isfinite(extended.encode_new_rows({"x": [2.0]}).X).all()


@pytest.mark.parametrize(
    "term",
    [
        "open('notes.txt')",
        "np.load('table.npy')",
        "I(`np.load`('table.npy'))",
        "I(np.random.normal(x))",
        "x.to_csv('out.csv')",
        "x.apply(np.loadtxt)",
        "I((x + 1).__class__)",
        "I([v for v in x])",
        "I(x[0])",
        "scale(x, _state=x)",
        "mine(x)",
    ],
)
def test_saved_formulas_may_use_known_transforms_only(term):
    with pytest.raises(InputError):
        require_safe_formula(f"y ~ {term}")


def test_allowed_names_pass_but_private_attributes_raise():
    require_safe_formula("~ mine(x) + special.erf(x)", allowed=["mine", "special"])
    with pytest.raises(InputError, match="could run code"):
        require_safe_formula("y ~ I(mine.__globals__)", allowed=["mine"])
