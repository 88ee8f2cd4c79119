import os
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayesrobust as br
from bayesrobust.data import build_design
from bayesrobust.data.formula import require_safe_formula

HELPERS = ModuleType("helpers")
HELPERS.os = os
CONTEXT = {
    "helpers": HELPERS,
    "pd": pd,
    "numpy": np,
    "scipy": scipy,
    "special": special,
    "stats": stats,
    "double": lambda x: 2 * x,
    "settings": SimpleNamespace(knot=0.5),
    "weights": pd.Series(np.linspace(1, 2, 30)),
}
PURE = [
    "x.fillna(0).pow(2)",
    "x.rank(pct=True)",
    "x.shift(1).fillna(0, inplace=False)",
    "x.diff().bfill()",
    "x.where(x > 0.5, 0)",
    "x.clip(0.2, 0.8).round(1)",
    "x.rolling(3, min_periods=1).mean()",
    "x.groupby(h).cumsum()",
    "x.map(double)",
    "x.to_numpy().cumsum()",
    "h.replace({0: 9})",
    "h.map({0: 1, 1: 5, 2: 2, 3: 0})",
    "g.str.upper().str.startswith('A')",
    "g.str.lower().isin(['a'])",
    "np.digitize(x, [0.3, 0.6])",
    "np.cumsum(x)",
    "np.select([x < 0.3, x > 0.6], [1, 2], 0)",
    "np.interp(x, [0, 1], [3, 5])",
    "x - np.nanmean(x)",
    "np.clip(x, 0.1, 0.9)",
    "np.maximum.accumulate(x)",
    "x / np.linalg.norm(x)",
    "np.polynomial.legendre.legval(x, [0, 0, 1])",
    "np.poly1d([1, 2, 3])(x)",
    "np.vectorize(double)(x)",
    "numpy.arcsinh(x)",
    "pd.cut(x, 3, labels=False)",
    "special.erf(x)",
    "scipy.special.expit(x)",
    "stats.norm.cdf(x)",
    "stats.norm(0, 2).cdf(x)",
    "double(x).abs()",
    "x > settings.knot",
    "x * weights / weights.mean()",
]
UNSAFE = [
    "x.to_csv('a.txt')",
    "x.to_numpy().tofile('a.txt')",
    "np.savetxt('a.txt', x)",
    "numpy.savetxt('a.txt', x)",
    "(np).savetxt('a.txt', x)",
    "weights.to_csv('a.txt')",
    "double(x).to_csv('a.txt')",
    "pd.Series.to_csv(x, 'a.txt')",
    "pd.read_csv('a.txt')",
    "x.map(np.loadtxt)",
    "x.apply('to_csv', args=['a.txt'])",
    "x.agg('sum')",
    "x.groupby(h).transform('mean')",
    "x.to_frame().eval('x')",
    "x.to_frame().query('x > 0')",
    "'{0.name}'.format(x)",
    "helpers.os.mkdir('a')",
    "np.linalg.test()",
    "I(np).add(x, 1, h)",
    "I(np.add)(x, 1, h)",
    "np.add.at(x, [0], 1)",
    "x.to_numpy().sort()",
    "x.update(h)",
    "(x)._values",
    "double.__globals__",
    "x.fillna(0, **{'inplace': True})",
]
OVERWRITING = [
    "x.fillna(0, inplace=True)",
    "np.exp(x, out=h)",
    "exp(x, h)",
    "np.add(x, 1, h)",
    "special.erf(x, h)",
    "np.clip(x, 0, 1, h)",
    "np.dot(x, 2, h)",
    "np.piecewise(x, [x > -1], [np.add], 1, h)",
    "np.nan_to_num(x, copy=False)",
    "np.median(x, overwrite_input=True)",
    "x.to_numpy().clip(0, 1, h)",
]


@pytest.mark.parametrize("code", PURE)
def test_pure_expression_matches_python_eval(line_data, code):
    design = build_design(f"y ~ 0 + I({code})", line_data, context=CONTEXT)
    expected = eval(code, {"np": np, **CONTEXT, **dict(line_data.items())})
    assert_allclose(design.X[:, 0], np.asarray(expected, float))
    require_safe_formula(design.formula, design.context)


@pytest.mark.parametrize("template", ["I({}) ~ x", "y ~ I({})", "~ I({})"])
@pytest.mark.parametrize("code", UNSAFE + OVERWRITING)
def test_unsafe_expression_raises_before_evaluation(
    line_data, tmp_path, monkeypatch, template, code
):
    monkeypatch.chdir(tmp_path)
    calls, text = [], template.format(code)
    formula, sigma = ("y ~ x", text) if text.startswith("~") else (text, None)
    with pytest.raises(br.InputError, match="could run code" if code in UNSAFE else "overwrite"):
        build_design(
            formula.replace("~", "~ first(x) +"),
            line_data,
            sigma=sigma,
            context=CONTEXT | {"first": calls.append},
        )
    assert not calls and not list(tmp_path.iterdir())


def test_column_shadowing_module_is_checked_as_data(line_data, tmp_path):
    with pytest.raises(br.InputError, match="could run code"):
        formula = f"y ~ special.to_csv({str(tmp_path / 'a.txt')!r})"
        build_design(formula, line_data.assign(special=1.0), context=CONTEXT)


def test_column_name_with_numpy_prefix_is_accepted(line_data):
    design = build_design("y ~ 0 + np.score", line_data.rename(columns={"x": "np.score"}))
    assert_array_equal(design.X[:, 0], line_data.x)


def test_format_1_file_with_method_calls_loads():
    fit = br.load(Path(__file__).parents[1] / "results/saved/format_1/methods.nc")
    assert_allclose(fit.design.X[:, 1], fit.design.table.x**2)
