"""Every method handles degenerate, extreme and invalid input."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import ndtri

import bayesrobust as br

ROBUST_METHODS = ["huber", "cauchy", "tukey", "s", "mm", "ransac", "student_t", "mixture"]
robust_methods = pytest.mark.parametrize("method", ROBUST_METHODS)
all_methods = pytest.mark.parametrize("method", ["ols", *ROBUST_METHODS])
OUTLIER_ROWS = [0, 7, 14, 21, 28]


def draw_noise(shape, sd):
    """Shuffle Normal quantiles, so that the noise has no outlier with any seed."""
    count = np.prod(shape)
    return sd * ndtri((np.random.default_rng(0).permutation(count) + 0.5) / count).reshape(shape)


@pytest.fixture
def line_data():
    x = np.linspace(0, 1, 30)
    return pd.DataFrame(
        {"x": x, "y": 1 + 2 * x + draw_noise(30, 0.1) + 3 * (np.arange(30) % 7 == 0)}
    )


def get_rejected_rows(fit):
    return list(fit.rejected.index[fit.rejected])


def has_note(fit, *words):
    return any(all(word in note for word in words) for note in fit.notes)


@robust_methods
@pytest.mark.parametrize("row", [0, 5, 11])
def test_exact_line_is_recovered_despite_one_outlier(method, row):
    x = np.arange(12.0)
    fit = br.estimate("y ~ x", {"x": x, "y": np.where(x == row, 90, 3 + 0.5 * x)}, method)
    assert_allclose(fit.params, [3, 0.5], atol=1e-7)
    assert get_rejected_rows(fit) == [row]
    assert has_note(fit, "exact")
    assert fit.standard_errors.between(0, 1e-6, inclusive="neither").all()


@all_methods
@pytest.mark.parametrize("value", [0.0, 4.0])
def test_constant_response_is_fitted_and_noted(method, value, line_data):
    fit = br.estimate("y ~ x", line_data.assign(y=value), method)
    assert_allclose(fit.params, [value, 0], atol=1e-12)
    assert has_note(fit, "constant")
    assert get_rejected_rows(fit) == []


@all_methods
def test_ties_do_not_collapse_the_scale(method):
    data = {"x": np.arange(20.0), "y": [1] * 12 + [2, 2, 3, 2, 3, 4, 4, 5]}
    fit = br.estimate("y ~ x", data, method)
    assert fit.scale >= 0.5
    assert has_note(fit, "12 of 20", "tied")
    assert not fit.rejected[np.array(data["y"]) <= 2].any()


@all_methods
def test_slope_is_recovered_for_large_offsets_and_datetimes(method):
    steps = np.arange(50)
    y = 4.0 * steps + draw_noise(50, 0.5)
    fit = br.estimate("y ~ x", {"x": 1.6e12 + 1000 * steps, "y": y}, method)
    assert fit.params["x"] == pytest.approx(0.004, rel=0.01)
    dated = br.estimate("y ~ x", {"x": pd.date_range("2020-01-01", periods=50), "y": y}, method)
    assert dated.params["x"] == pytest.approx(4, rel=0.01)
    assert has_note(dated, "days")


@all_methods
@pytest.mark.parametrize("unit", [1e-12, 1e12, 1e-200, 1e200])
def test_fit_is_scale_equivariant(method, unit, line_data):
    fit, scaled = (
        br.estimate("y ~ x", line_data.assign(y=line_data.y * u), method) for u in (1, unit)
    )
    assert_allclose(scaled.summary() / unit, fit.summary(), rtol=1e-5)
    assert_allclose(scaled.weights, fit.weights, atol=1e-5)


@robust_methods
@pytest.mark.parametrize("placeholder", [1e30, -999999])
def test_placeholder_response_is_rejected(method, placeholder, line_data):
    fit = br.estimate("y ~ x", line_data, method)
    line_data.loc[10, "y"] = placeholder
    contaminated = br.estimate("y ~ x", line_data, method)
    assert (abs(contaminated.params - fit.params) < fit.standard_errors).all()
    assert_allclose(contaminated.standard_errors, fit.standard_errors, rtol=0.5)
    assert get_rejected_rows(contaminated) == sorted([10, *get_rejected_rows(fit)])
    assert contaminated.rejected[OUTLIER_ROWS].all()


@pytest.mark.parametrize("method", ["s", "mm", "ransac"])
@pytest.mark.parametrize("placeholder", [1e30, -999999])
def test_placeholder_predictor_is_rejected(method, placeholder, line_data):
    shifted_response = line_data.y.mask(line_data.index == 10, 100)
    expected = br.estimate("y ~ x", line_data.assign(y=shifted_response), method)
    line_data.loc[10, "x"] = placeholder
    fit = br.estimate("y ~ x", line_data, method)
    assert_allclose(fit.params, expected.params, atol=1e-3)
    assert fit.standard_errors.between(0.01, 0.3).all()
    assert get_rejected_rows(fit) == sorted([10, *OUTLIER_ROWS])


@all_methods
@pytest.mark.parametrize("effect", [10, 1e5])
def test_rare_dummy_rows_are_not_rejected(method, effect):
    x, dummy = np.linspace(0, 1, 40), np.isin(np.arange(40), [4, 17, 33]) * 1.0
    data = {"x": x, "d": dummy, "y": 1 + 2 * x + effect * dummy + draw_noise(40, 0.1)}
    fit = br.estimate("y ~ x + d", data, method)
    assert fit.residuals[dummy == 1].min() <= 0 <= fit.residuals[dummy == 1].max()
    assert fit.residuals[dummy == 1].abs().max() < 0.5
    assert not fit.rejected[dummy == 1].any()


@all_methods
def test_singleton_level_is_noted_and_has_finite_standard_error(method, line_data):
    levels = ["a", "b"] * 14 + ["a", "c"]
    data = line_data.assign(g=pd.Categorical(levels, categories=["a", "b", "c", "unused"]))
    fit = br.estimate("y ~ x + g", data, method)
    assert fit.residuals[29] == pytest.approx(0, abs=1e-6)
    assert has_note(fit, "of 'g[T.c]' rests on one row (row 29)")
    assert 0.8 * fit.scale < fit.standard_errors["g[T.c]"] < np.inf


def test_fully_rejected_level_has_infinite_standard_error(line_data):
    data = line_data.assign(d=line_data.index.isin([3, 4]) * 1.0)
    data.loc[[3, 4], "y"] += [20, -20]
    fit = br.estimate("y ~ x + d", data, "tukey")
    assert has_note(fit, "informs 'd' has zero weight")
    assert np.isinf(fit.standard_errors).tolist() == [False, False, True]


@all_methods
def test_collinear_columns_give_minimum_norm_solution(method, line_data):
    full_rank = br.estimate("y ~ x", line_data, method)
    fit = br.estimate("y ~ x + z", line_data.assign(z=2 * line_data.x), method)
    assert_allclose(fit.predict(), full_rank.predict(), atol=1e-5)
    assert_allclose(fit.params[["x", "z"]], full_rank.params["x"] * np.array([0.2, 0.4]), rtol=1e-5)
    assert has_note(fit, "cannot separate 'x', 'z' (collinear terms).")
    assert np.isinf(fit.standard_errors).tolist() == [False, True, True]
    assert np.isinf(fit.predict({"x": [1.0], "z": [0.0]})["upper"][0])


@all_methods
def test_more_columns_than_rows_give_minimum_norm_solution(method):
    data = pd.DataFrame(draw_noise((4, 7), 1), columns=list("yabcdef"))
    fit = br.estimate("y ~ .", data, method)
    assert_allclose(fit.params, np.linalg.pinv(data.assign(y=1.0)) @ data.y, atol=1e-8)
    assert has_note(fit, "cannot separate")
    assert get_rejected_rows(fit) == []


@all_methods
def test_row_results_keep_the_data_index(method, line_data):
    expected = br.estimate("y ~ x", line_data, method).residuals
    order = np.random.default_rng(1).permutation(30)
    shuffled = line_data.iloc[order].set_axis([f"row {i % 7}" for i in order])
    fit = br.estimate("y ~ x", shuffled, method)
    for result in (fit.weights, fit.residuals, fit.leverage, fit.rejected, fit.predict()):
        assert result.index.equals(shuffled.index)
    assert_allclose(fit.residuals, expected[order], atol=1e-5)


@all_methods
def test_only_incomplete_rows_are_dropped(method, line_data):
    data = line_data.assign(unused=np.nan).astype({"y": "Float64"})
    data.loc[2, "x"], data.loc[5, "y"] = np.nan, pd.NA
    fit = br.estimate("y ~ x", data, method)
    assert_allclose(fit.params, br.estimate("y ~ x", line_data.drop([2, 5]), method).params)
    assert list(np.flatnonzero(fit.weights.isna())) == [2, 5]
    assert fit.rejected.dtype == bool
    assert "rows 2 and 5" in repr(fit)


@all_methods
def test_other_containers_give_the_same_fit(method, line_data):
    expected = br.estimate("y ~ x", line_data, method).params
    renamed = line_data.rename(columns={"x": "é x.1"}).astype("float64[pyarrow]")
    for formula, data in [
        ("y ~ `é x.1`", renamed),
        ("y ~ x", pl.from_pandas(line_data)),
        ("y ~ x", line_data.to_dict("list")),
        ("y ~ x", line_data.assign(x=[f" {value!r} " for value in line_data.x])),
    ]:
        assert_allclose(br.estimate(formula, data, method).params, expected)


@pytest.mark.parametrize(
    ("formula", "column", "value", "message"),
    [
        ("y ~ x", "x", np.inf, "x is inf in row 3"),
        ("log(y) ~ x", "y", -1.0, r"log\(y\).*row 3"),
        ("y ~ x", "e", 0.0, "'e'.*row 3"),
        ("y ~ x", "e", -1.0, "'e'.*row 3"),
        ("y ~ x**2", "x", 0.5, r"I\(x\*\*2\)"),
        ("y ~ x", "y", 1e308, "orders of magnitude"),
    ],
)
def test_invalid_value_raises_descriptive_error(formula, column, value, message, line_data):
    data = line_data.assign(e=0.1)
    data.loc[3, column] = value
    with pytest.raises(br.InputError, match=message):
        br.estimate(formula, data, yerr="e")


@all_methods
def test_predict_raises_for_unseen_level_and_propagates_nan(method, line_data):
    fit = br.estimate("y ~ x + g", line_data.assign(g=["a", "b"] * 15), method)
    with pytest.raises(br.InputError, match="'new'"):
        fit.predict({"x": [0.5], "g": ["new"]})
    predicted = fit.predict({"x": [0.5, np.nan], "g": ["a", "b"]})
    assert predicted["mean"][0] == pytest.approx(fit.params["Intercept"] + fit.params["x"] / 2)
    assert predicted.loc[1].isna().all()


@robust_methods
def test_rejection_uses_error_bars(method):
    x, errors = np.linspace(0, 1, 30), np.where(np.arange(30) == 20, 5, 0.1)
    y = 1 + 2 * x + draw_noise(30, 0.1) + 3 * np.isin(np.arange(30), [10, 20])
    assert get_rejected_rows(br.estimate("y ~ x", {"x": x, "y": y}, method, yerr=errors)) == [10]


@pytest.mark.parametrize("method", [method for method in ROBUST_METHODS if method != "ransac"])
def test_reaching_max_iter_warns(method, line_data):
    with pytest.warns(br.ConvergenceWarning, match="max_iter=1") as caught:
        fit = br.estimate("y ~ x", line_data, method, max_iter=1, start=[0, 0])
    assert caught[0].filename == __file__
    assert not fit.converged
    assert len(fit.history) == 2
    assert has_note(fit, "max_iter")


cell_values = st.one_of(st.integers(-2, 2).map(float), st.floats(-10, 10), st.floats())


@settings(max_examples=150)
@given(
    rows=st.lists(
        st.tuples(cell_values, cell_values, st.sampled_from("abc")), min_size=1, max_size=12
    ),
    formula=st.sampled_from(["y ~ x", "y ~ x + g", "y ~ 0 + x", "y ~ 1", "y ~ x * g"]),
    method=st.sampled_from(["ols", *ROBUST_METHODS]),
)
def test_any_table_gives_a_fit_or_an_input_error(rows, formula, method):
    options = {} if method == "ols" else {"max_iter": 100}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", br.ConvergenceWarning)
        try:
            fit = br.estimate(formula, pd.DataFrame(rows, columns=list("xyg")), method, **options)
            summary, text = fit.summary(), repr(fit)
        except br.InputError:
            return
    assert np.isfinite(fit.params).all()
    assert fit.scale > 0
    assert summary.notna().all(axis=None)
    assert method in text
