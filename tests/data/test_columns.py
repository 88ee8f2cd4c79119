import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import bayesrobust as br
from bayesrobust.data import build_design

COMPOSED, COMBINING = "caf\xe9", "cafe\u0301"


@pytest.mark.parametrize(
    "date_format", ["%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%B %d, %Y", "%d %B %Y %H:%M"]
)
def test_unambiguous_dates_are_parsed(line_data, date_format):
    text = pd.Series(pd.date_range("2024-01-25", periods=30).strftime(date_format)).mask(
        line_data.index == 3
    )
    design = build_design("y ~ t", line_data.assign(t=text))
    assert_array_equal(design.X[:, 1], np.delete(np.arange(30), 3))
    assert_array_equal(design.encode_new_rows({"t": ["2024/2/1", "2 Feb 2024"]}).X[:, 1], [7, 8])


@pytest.mark.parametrize("date", ["2024/13/01", "31 Feb 2024", "01-Feb-24", "01.02.2024"])
def test_invalid_or_ambiguous_dates_raise(line_data, date):
    with pytest.raises(br.InputError, match=rf"dates.*{date}"):
        build_design("y ~ t", line_data.assign(t=date))


@pytest.mark.parametrize("limit", ["<1.5", "> 9", "<=2", "\u22640.1"])
def test_inequality_in_response_suggests_censored_option(line_data, limit):
    with pytest.raises(br.InputError, match=rf"'{limit}' in row 29.*censored"):
        build_design("y ~ x", line_data.assign(y=[*line_data.y[:29], limit]))


def test_unicode_equivalent_labels_are_one_level(line_data):
    data = line_data.assign(g=["bar", COMPOSED, COMBINING] * 10)
    design = build_design("y ~ g", data, group="g")
    assert design.terms == ("Intercept", f"g[T.{COMPOSED}]")
    assert design.groups[0].levels == ("bar", COMPOSED)
    assert_array_equal(design.encode_new_rows({"g": pd.Categorical([COMBINING])}).X, [[1, 1]])


def test_categorical_levels_are_not_normalized(line_data):
    mixed_data = line_data.assign(g=pd.Categorical(["bar", COMPOSED, COMBINING] * 10))
    design = build_design("y ~ g", mixed_data)
    assert design.terms == ("Intercept", f"g[T.{COMBINING}]", f"g[T.{COMPOSED}]")
    assert_array_equal(design.encode_new_rows(mixed_data).X, design.X)
    combining_design = build_design(
        "y ~ g", line_data.assign(g=pd.Categorical(["bar", COMBINING] * 15))
    )
    assert_array_equal(
        combining_design.encode_new_rows({"g": [COMBINING, COMPOSED]}).X[:, 1], [1, 1]
    )


def test_polars_categorical_levels_match_pandas(line_data):
    data = line_data[::-1].reset_index(drop=True)
    frame = pl.from_pandas(data)
    expected = build_design("y ~ g", data.astype({"g": "category"}))
    design = build_design("y ~ g", frame.cast({"g": pl.Categorical}))
    assert design.terms == expected.terms
    assert_array_equal(design.X, expected.X)
    assert build_design("y ~ g", frame.cast({"g": pl.Enum(list("bca"))})).terms[1] == "g[T.c]"


def test_ordered_arrow_category_preserves_order(line_data):
    data = line_data.assign(
        g=pd.Categorical(line_data.g.mask(line_data.index == 4), list("cab"), ordered=True)
    )
    table, expected = pa.Table.from_pandas(data), build_design("y ~ g", data)
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(range(5, 35))):
        design = build_design("y ~ g", frame)
        assert design.terms == ("Intercept", "g[T.a]", "g[T.b]")
        assert_array_equal(design.X, expected.X)


def test_polars_int128_columns_are_accepted(line_data):
    frame = pl.from_pandas(line_data).cast({"h": pl.Int128})
    frame = frame.with_columns(unused=pl.Series([2**100] * 30, dtype=pl.Int128))
    assert_array_equal(build_design("y ~ . - unused", frame).X, build_design("y ~ .", line_data).X)


def test_big_endian_columns_give_same_fit(line_data):
    records = line_data[["x", "y", "h"]].to_records(index=False)
    swapped = records.astype(records.dtype.newbyteorder())
    options = {"by": "h", "likelihood": "gaussian", "seed": 1, "n_jobs": 1}
    fits = [
        br.fit_many("y ~ x", data, yerr=data["x"], **options).params for data in (swapped, records)
    ]
    pd.testing.assert_frame_equal(*fits)


@pytest.fixture
def censored_data(line_data):
    """Rows 0 to 2 have no yerr. Rows 0 and 1 are censored, and row 2 is not."""
    yerr = [np.nan] * 3 + [0.1, 0.2, 0.9] * 9
    return line_data.assign(e=yerr, limit=["<", "lower"] + ["="] * 28)


def test_censored_row_without_yerr_gets_median_yerr(censored_data):
    design = build_design("y ~ x", censored_data, yerr="e", censored="limit")
    assert list(design.labels[:3]) == [0, 1, 3]
    assert_array_equal(design.yerr[:3], [0.2, 0.2, 0.1])
    assert "Dropped 1 of 30" in design.notes[0] and "0.2: rows 0 and 1" in design.notes[1]
    assert_array_equal(build_design("y ~ x", design.table, **design.options).yerr, design.yerr)


def test_missing_yerr_used_as_predictor_drops_row(censored_data):
    assert build_design("y ~ x", censored_data, yerr="e", censored="limit", sigma="~ e").n == 27


def test_uncensored_rows_without_yerr_are_dropped(censored_data):
    table = build_design("y ~ x", censored_data, yerr="e", censored="limit").table
    table = table.assign(limit=table.limit.mask(table.e.isna()))
    assert list(build_design("y ~ x", table, yerr="e", censored="limit").labels) == [*range(3, 30)]


@pytest.mark.parametrize("dtype", ["uint64", "Int64", "int64[pyarrow]", object])
def test_long_integer_labels_stay_distinct(line_data, dtype):
    identifiers = pd.Series([4 * 10**18 + i % 10 for i in range(30)], dtype=dtype)
    if dtype != "uint64":
        identifiers[29] = None
    design = build_design("y ~ C(id)", line_data.assign(id=identifiers))
    assert len(design.terms) == 10
    assert_array_equal(design.encode_new_rows({"id": [4 * 10**18 + 3]}).X, design.X[3:4])


@pytest.mark.parametrize(
    "levels", [["<18", "18-39", "40-64", ">64"], ["<5", "\u22655"], ["0", "1-5", "6-10", ">10"]]
)
def test_intervals_are_levels_of_factor(line_data, levels):
    design = build_design("y ~ age", line_data.assign(age=np.resize(levels, 30)))
    assert design.encoder.levels["age"] == sorted(levels)


def test_inequalities_among_numbers_raise(line_data):
    with pytest.raises(br.InputError, match=r"'<0\.1'.*C\(x\)"):
        build_design("y ~ x", line_data.assign(x=["<0.1", "<0.2", "0.5"] * 10))


@pytest.mark.parametrize(
    ("date_format", "order"),
    [
        ("%d/%m/%Y", "day"),
        ("%d.%m.%Y", "day"),
        ("%m/%d/%Y", "month"),
        ("%m/%d/%Y %I:%M %p", "month"),
    ],
)
def test_date_order_is_inferred_from_day_over_12(line_data, date_format, order):
    text = pd.date_range("2024-01-03", periods=30, freq="2D").strftime(date_format)
    design = build_design("y ~ t", line_data.assign(t=text))
    assert_array_equal(design.X[:, 1], 2 * np.arange(30))
    assert f"{order} first" in design.notes[0]


@pytest.mark.parametrize(
    "dates", [["03/01/2024", "04/01/2024"], ["13/01/2024", "01/14/2024"], ["13/01/24", "14/01/24"]]
)
def test_ambiguous_or_inconsistent_date_order_raises(line_data, dates):
    with pytest.raises(br.InputError, match=rf"{dates[0]}.*ambiguous"):
        build_design("y ~ t", line_data.assign(t=dates * 15))
