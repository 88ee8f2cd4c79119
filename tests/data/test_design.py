import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from bayesrobust import InputError
from bayesrobust.data import build_curve_design, build_design, describe_rows
from bayesrobust.data.builder import build_curve_design_from_table


def assert_designs_equal(first, second):
    pd.testing.assert_frame_equal(first.table, second.table)
    for field in fields(first):
        if field.name not in ("table", "encoder", "groups"):
            assert_equal(getattr(first, field.name), getattr(second, field.name), field.name)
    assert_equal(list(map(vars, first.groups)), list(map(vars, second.groups)))


@pytest.fixture
def full_design(line_data):
    """A design with every option, text labels and a dropped row."""
    data = line_data.assign(t=pd.date_range("2021-02-01", periods=30, freq="h"))
    data.index = [f"r{i}" for i in range(30)]
    data.loc["r2", "y"] = np.nan
    return build_design(
        "y ~ x + scale(t) + C(h)",
        data,
        yerr=0.1,
        xerr={"x": np.full(30, 0.02)},
        xy_corr=0.3,
        censored=["<", None, "=", "Lower", *[""] * 26],
        trusted=(data.x < 0.1).iloc[::-1],
        group="g",
        sigma="~ x",
        autocorrelation=True,
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda data: data.convert_dtypes(),
        lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
        lambda data: data.astype(object),
        lambda data: data.astype({"g": pd.CategoricalDtype(["unused", "a", "b", "c"])}),
        lambda data: data.to_dict("list"),
        lambda data: data.to_records(),
        lambda data: data.assign(x=data.x.map(Decimal), unused=np.nan),
        lambda data: data.assign(x=data.x.map(lambda x: f" {x!r} "), h=data.h.astype(str)),
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
)
@pytest.mark.parametrize("has_missing", [False, True])
def test_table_types_give_same_design(line_data, convert, has_missing):
    data = line_data.assign(b=line_data.x > 0.5)
    if has_missing:
        data.loc[3, "y"] = data.loc[4, "g"] = np.nan
    formula = "y ~ x + g + C(h) + b"
    expected, design = build_design(formula, data), build_design(formula, convert(data))
    assert design.terms == expected.terms
    assert_array_equal(design.X, expected.X)
    assert_array_equal(design.y, expected.y)


def test_incomplete_rows_are_dropped_and_labels_preserved(line_data):
    data = line_data.astype({"h": "Int64"}).assign(b=pd.array([True, False, None] + [True] * 27))
    data.index = list("edcba") * 6
    data.iloc[0, 0], data.iloc[0, 1], data.iloc[1, 3] = np.nan, np.nan, pd.NA
    design = build_design("y ~ center(x) + C(h) + b", data)
    assert design.n == 27
    assert design.terms[2] == "C(h)[T.1]"
    assert design.notes[0].startswith("Dropped 3 of 30 rows")
    assert list(design.labels[:3]) == ["b", "a", "e"]
    result = design.to_row_series(design.y, "y")
    assert result.index.equals(data.index)
    assert_array_equal(result, [np.nan] * 3 + list(line_data.y[3:]))


def test_predictors_are_the_raw_numeric_variables(line_data):
    data = line_data.assign(b=line_data.x > 0.5, z=line_data.x**2, w=line_data.x**3)
    design = build_design("y ~ poly(x, 2) + g:exp(z) + C(h) + b + I(w > 0.5)", data)
    assert design.predictor_names == ("x", "z")
    assert_array_equal(design.predictors, data[["x", "z"]])


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t,
        lambda t: t.dt.tz_localize("Europe/Paris"),
        lambda t: t.astype("timestamp[ms][pyarrow]"),
        lambda t: t.astype(str),
        lambda t: t.dt.date,
        lambda t: t.dt.to_period("D"),
        lambda t: t - t[0],
    ],
)
def test_times_are_in_days(line_data, convert):
    data = line_data.assign(t=convert(pd.Series(pd.date_range("2021-01-01", periods=30))))
    design = build_design("y ~ t", data, autocorrelation="t")
    assert_array_equal(design.X[:, 1], np.arange(30))
    assert_array_equal(design.time, np.arange(30))
    assert "'t' is measured in days" in design.notes[-1]
    assert_array_equal(design.encode_new_rows(data.tail(1)).X, [[1, 29]])
    with pytest.raises(InputError, match="new rows hold numbers"):
        design.encode_new_rows({"t": [3]})


def test_large_integers_do_not_overflow():
    x = 1_600_000_000_000 + 1000 * np.arange(5)
    assert_allclose(build_design("y ~ I(x*x)", {"x": x, "y": x}).X[:, 1], x.astype(float) ** 2)


def test_na_string_in_numeric_text_is_missing(line_data):
    design = build_design("y ~ x", line_data.assign(x=["n/a", *map(str, range(29))]))
    assert_array_equal(design.X[:, 1], np.arange(29))
    assert "read as numbers" in design.notes[0]


@pytest.mark.parametrize(
    ("modify_data", "message"),
    [
        (lambda data: data.assign(x=data.h.astype(str) + ",5"), "'x'.*'0,5'"),
        (lambda data: data.assign(x=[*map(str, range(29)), "lost"]), "'lost' in row 29"),
        (lambda data: data.assign(x=[f"id{i}" for i in range(30)]), "different level in each"),
        (lambda data: data.assign(x=data.x.replace(1, np.inf)), "x is inf in row 29"),
        (lambda data: data.assign(y=data.x.replace(0, -np.inf)), "y is -inf in row 0"),
        (lambda data: data.assign(x=["01/02/2024", "02/02/2024"] * 15), "dates but has '01/02"),
        (lambda data: data.assign(x=1j), "complex"),
        (lambda data: data.assign(x=None), "No complete rows"),
        (lambda data: data.head(0), "no rows"),
        (lambda data: data.rename(columns={"h": "x"}), "2 columns are named 'x'"),
        (lambda data: data.to_numpy(), "not ndarray"),
        (lambda data: {"x": [1, 2], "y": [1]}, "equal length"),
    ],
)
def test_invalid_table_raises(line_data, modify_data, message):
    with pytest.raises(InputError, match=message):
        build_design("y ~ x", modify_data(line_data))


def test_column_named_intercept_raises(line_data):
    with pytest.raises(InputError, match="named 'Intercept'"):
        build_design("y ~ Intercept", line_data.assign(Intercept=line_data.x))


@pytest.mark.parametrize(("n", "levels"), [(6_000, 3_000), (200_000, 1_900)])
def test_oversized_design_raises(n, levels):
    with pytest.raises(InputError, match=r"the limit is.*'C\(site\)'"):
        build_design("y ~ C(site)", {"y": np.zeros(n), "site": np.arange(n) % levels})


def test_design_allows_more_columns_than_rows(line_data):
    assert build_design("y ~ x * g + h", line_data.head(3)).X.shape == (3, 7)


def test_row_options_are_encoded(full_design):
    assert_array_equal(full_design.yerr, np.full(29, 0.1))
    assert_array_equal(full_design.xerr["x"], np.full(29, 0.02))
    assert_array_equal(full_design.xy_corr["x"], np.full(29, 0.3))
    assert_array_equal(full_design.censored[:4], [-1, 0, 1, 0])
    assert list(full_design.labels[full_design.trusted]) == ["r0", "r1"]
    assert [full_design.groups[0].levels[code] for code in full_design.groups[0].codes[:4]] == list(
        "abab"
    )
    assert full_design.scale_terms == ("Intercept", "x")
    assert_array_equal(full_design.time[:4], [0, 1, 3, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"yerr": -1}, "yerr has -1.0 in rows 0, 1, 2, 3, 4 and 25 more"),
        ({"yerr": np.inf}, "finite"),
        ({"yerr": True}, "yerr=True"),
        ({"yerr": [1, 2]}, "each of the 30 rows"),
        ({"yerr": "e"}, "yerr uses 'e'"),
        ({"yerr": pd.Series(1.0, index=range(1, 31))}, "index does not match"),
        ({"xerr": "h"}, "must map"),
        ({"xerr": {"h": 1}}, r"enters as 'h', 'I\(h \*\* 2\)'"),
        ({"xerr": {"z": 1}}, "not a predictor"),
        ({"xerr": {"x": 1}, "xy_corr": 0.5}, "needs xerr and yerr"),
        ({"xerr": {"x": 1}, "yerr": 1, "xy_corr": 1}, "strictly between"),
        ({"xerr": {"x": 1, "h": 1}, "yerr": 1, "xy_corr": 0.1}, "must be a dict"),
        ({"censored": np.arange(30) < 3}, "boolean"),
        ({"censored": "h"}, "has 2 in rows"),
        ({"censored": np.ones(30)}, "every row"),
        ({"trusted": "x"}, "True or False"),
        ({"group": 3}, "group=3"),
        ({"sigma": np.ones(30)}, "yerr="),
        ({"sigma": "~ 0 + x"}, "intercept"),
        ({"autocorrelation": "h"}, "repeats a time"),
        ({"context": len}, "context must map"),
    ],
)
def test_invalid_option_raises(line_data, options, message):
    with pytest.raises(InputError, match=message):
        build_design("y ~ x + h + I(h**2)", line_data, **options)


def test_times_may_repeat_across_groups(line_data):
    design = build_design("y ~ x", line_data, group="g", autocorrelation=np.arange(30) // 3)
    assert_array_equal(design.time[:4], [0, 0, 0, 1])


def test_design_round_trips_through_options_and_pickle(full_design):
    options = json.loads(json.dumps(full_design.options))
    assert_designs_equal(
        build_design(full_design.formula, full_design.table, **options), full_design
    )
    copy = pickle.loads(pickle.dumps(full_design))
    assert_designs_equal(
        copy.encode_new_rows(full_design.table), full_design.encode_new_rows(full_design.table)
    )


def test_threads_do_not_share_state(line_data):
    def compute_first_centered_value(factor):
        return build_design("y ~ center(x)", line_data.assign(x=factor * line_data.x)).X[0, 1]

    with ThreadPoolExecutor(4) as pool:
        assert_allclose(
            list(pool.map(compute_first_centered_value, range(20))), -0.5 * np.arange(20)
        )


def test_mutating_input_does_not_change_design(line_data):
    design = build_design("y ~ x", line_data)
    line_data.loc[0, ["x", "y"]] = 99.0
    assert 99 not in (design.y[0], design.X[0, 1], design.table.x[0])


def test_new_rows_require_only_predictors(line_data):
    design = build_design("y ~ x + g", line_data, group="h", yerr=1, sigma="~ h")
    new = pd.DataFrame({"x": [1, None, 2, 3, 4], "g": "c"}, index=list("vwxyz"))
    rows = design.encode_new_rows(new)
    assert list(rows.labels) == list("vxyz")
    assert_array_equal(rows.X[0], [1, 1, 0, 1])
    assert rows.yerr is rows.scale_X is None
    assert np.isnan(rows.y).all()
    assert_array_equal(rows.groups[0].codes, [-1, -1, -1, -1])
    with pytest.raises(InputError, match="g has 'd' in rows v, x, y and z"):
        design.encode_new_rows(new.assign(g="d"))
    with pytest.raises(InputError, match="uses 'g'"):
        design.encode_new_rows(new[["x"]])


def test_unseen_groups_get_distinct_negative_codes(line_data):
    design = build_design("y ~ 1", line_data, group="h")
    rows = design.encode_new_rows({"h": [2, "new", None, "other", "new"]})
    assert_array_equal(rows.groups[0].codes, [2, -1, -3, -2, -1])


@pytest.mark.parametrize("rows", [[1, 2, 5], [5, 1, 1]])
def test_select_rows_subsets_arrays_and_labels(full_design, rows):
    subset = full_design.select_rows(rows)
    assert list(subset.labels) == list(full_design.labels[rows])
    assert_array_equal(subset.X, full_design.X[rows])
    assert_array_equal(subset.time, full_design.time[rows])
    assert subset.xerr["x"].shape == (3,)
    assert_array_equal(subset.to_row_series(subset.y, "y").dropna(), full_design.y[rows])


def test_curve_design_uses_series_index(line_data):
    y = line_data.y.set_axis(range(100, 130)).mask(lambda y: y.index == 101)
    design = build_curve_design(line_data.x.to_numpy(), y, yerr=0.1, sigma="~ x")
    assert (design.formula, design.terms, design.X.shape) == ("y ~ f(x)", (), (29, 1))
    assert list(design.labels[:2]) == [100, 102]
    assert_array_equal(design.encode_new_rows([2, 3]).scale_X, [[1, 2], [1, 3]])
    assert_designs_equal(build_curve_design_from_table(design.table, **design.options), design)


def test_curve_design_accepts_several_x_variables(line_data):
    x = line_data[["x", "h"]].to_numpy()
    design = build_curve_design(x.T, line_data.y)
    assert_array_equal(design.X, x)
    assert_array_equal(design.encode_new_rows([[1, 2], [3, 4]]).X, [[1, 3], [2, 4]])
    with pytest.raises(InputError, match=r"\(k, 30\), not \(30, 2\)"):
        build_curve_design(x, line_data.y)
    with pytest.raises(InputError, match="2 x variables"):
        design.encode_new_rows([1, 2])
    with pytest.raises(InputError, match="x must hold numbers"):
        build_curve_design(line_data.g, line_data.y)


def test_describe_rows_truncates_at_max_count():
    assert describe_rows([3]) == "row 3"
    assert describe_rows(pd.Index([3, 7, 8, 9]), max_count=2) == "rows 3, 7 and 2 more"


CELLS = [st.floats(), st.integers(), st.booleans(), st.text(max_size=3), st.datetimes()]
COLUMNS = st.one_of(
    [st.lists(cell | st.none(), min_size=4, max_size=4) for cell in [*CELLS, st.one_of(CELLS)]]
)


@given(x=COLUMNS, z=COLUMNS, right_side=st.sampled_from(["x * z", "scale(x) + C(z)", "log(x)"]))
def test_any_table_gives_finite_arrays_or_an_input_error(x, z, right_side):
    data = {"y": [1, 2, 3, 5], "x": x, "z": z}
    try:
        design = build_design(f"y ~ {right_side}", data)
    except InputError:
        return
    assert np.isfinite(design.X).all()
    assert_array_equal(design.encode_new_rows(data).X, design.X)


@pytest.mark.parametrize(
    ("doses", "new_doses", "expected_codes"),
    [([0.5, 1.0], [1.0, 1.0], [1, 1]), ([1, 2], [2.0, 2.5], [1, -1])],
)
def test_combined_group_levels_match_across_numeric_dtypes(
    line_data, doses, new_doses, expected_codes
):
    design = build_design("y ~ x + (1 | g:dose)", line_data.assign(dose=doses * 15))
    new_design = design.encode_new_rows({"x": 0.0, "g": "a", "dose": new_doses})
    assert new_design.groups[0].codes.tolist() == expected_codes


def test_binary_labels_in_new_rows_are_normalized_as_in_training(line_data):
    data = line_data.assign(y=["Yes", "No", "yes", "NO ", "n/a"] * 6)
    design = build_design("y ~ x", data)
    assert_array_equal(design.encode_new_rows(data[2:7]).y, [1, 0, np.nan, 1, 0])
    with pytest.raises(InputError, match="'maybe'"):
        design.encode_new_rows({"x": [0.0], "y": ["maybe"]})


@pytest.mark.parametrize("formula", ["y ~ 0 + x", "y ~ 0 + (1 | g)"])
def test_ordinal_response_without_intercept_raises(line_data, formula):
    data = line_data.assign(y=pd.Categorical(line_data.h, ordered=True))
    with pytest.raises(InputError, match="thresholds replace the intercept"):
        build_design(formula, data, detect_ordinal=True)


def test_new_rows_inherit_constant_trials():
    data = {"x": [1.0, 2, 3], "k": [1, 2, 4], "n": [5, 5, 5]}
    new = {"x": [0.0, 9]}
    assert build_design("k ~ x", data, trials=5).encode_new_rows(new).trials.tolist() == [5, 5]
    assert build_design("k ~ x", data, trials=[5, 6, 7]).encode_new_rows(new).trials is None
    assert build_design("k ~ x", data, trials="n").encode_new_rows(new).trials is None


def test_date_text_in_new_rows_matches_date_levels(line_data):
    data = line_data.assign(day=pd.date_range("2024-01-01", periods=3).repeat(10))
    new = {"day": ["2024-01-02", "2024-03-01"]}
    design = build_design("y ~ 1 + (1 | day)", data)
    assert design.encode_new_rows(new).groups[0].codes.tolist() == [1, -1]
