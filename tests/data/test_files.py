import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

from bayesrobust import InputError
from bayesrobust.cli import main
from bayesrobust.data import build_design
from bayesrobust.data.files import read_table
from bayesrobust.data.spelling import match_column_spelling

TABLE = pd.DataFrame({"x": [1, 2, 3], "y": [0.5, 1.234, -2000.25], "site": ["a", "None", "é"]})
CSV = TABLE.to_csv(index=False, lineterminator="\n")
EUROPEAN = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.rstrip(),
        EUROPEAN,
        EUROPEAN.replace("2000", "2.000"),
        CSV.replace("-2000.25", '"-2,000.25"'),
        CSV.replace(",", "\t"),
        "\ufeff" + CSV,
        "Results\n\n" + CSV,
        "Results;;\n;;\n" + EUROPEAN,
        "# taken by day, in spring, outdoors\n" + CSV,
        CSV.replace("\n", "\n\n,,\n"),
        CSV.replace(",", " , "),
        CSV.replace("\n", ",\n"),
        CSV.replace("\n", "\r\n"),
    ],
)
def test_csv_dialects_give_same_table(read_content, text):
    pd.testing.assert_frame_equal(read_content(text), TABLE)


@pytest.mark.parametrize("text", ['x,y\n0.5,"1,234"\n', "x;y\n1;1,234\n"])
def test_ambiguous_comma_requires_decimal_option(read_content, text):
    with pytest.raises(InputError, match=r"'y' has '1,234'.*decimal"):
        read_content(text)
    assert read_content(text, decimal=".").y[0] == 1234
    assert read_content(text, decimal=",").y[0] == 1.234


def test_point_among_decimal_commas_raises(read_content):
    with pytest.raises(InputError, match=r"'y' has '1\.234'"):
        read_content("x;y\n0,5;1.234\n")


def test_missing_values_and_booleans_are_parsed(read_content):
    table = read_content("x,good,site\nNA,TRUE,NA\n-,false,b\n2,,c\n")
    assert table.x.isna().tolist() == [True, True, False]
    assert table.good.tolist() == [True, False, pd.NA]
    assert table.site.isna().tolist() == [True, False, False]


def test_text_options_are_applied(read_content):
    text = "a:b:c\n" + CSV.replace(",", ":")
    table = read_content(text.encode("cp1252"), separator=":", encoding="cp1252", skip_rows=1)
    pd.testing.assert_frame_equal(table, TABLE)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CSV.encode("cp1252"), {}, "encoding"),
        ("x,y\n1,2".encode("utf-16-le"), {}, "encoding"),
        ("", {}, "empty"),
        ("x,y\n", {}, "no rows"),
        ("1,2\n3,4\n", {}, "Add a header"),
        ("x,y\n1,2\n3,4,5\n", {}, "line 3"),
        ("site,y\na,1\nb,2\nTotal,3\n", {}, "'Total'"),
        (CSV, {"sheet": "one"}, "does not apply"),
        (CSV, {"decimal": ";"}, "decimal"),
        (CSV, {"name": "table.xlsx"}, "Cannot read"),
        (CSV, {"name": "table.parquet"}, "Cannot read"),
    ],
)
def test_invalid_file_error_names_cause(read_content, content, options, message):
    with pytest.raises(InputError, match=message):
        read_content(content, **options)


def test_missing_file_raises(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv"):
        read_table(tmp_path / "absent.csv")


def test_parquet_round_trips(tmp_path):
    TABLE.to_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(read_table(tmp_path / "table.parquet"), TABLE)


def test_excel_with_several_sheets_requires_sheet_option(tmp_path):
    path = tmp_path / "table.xlsx"
    with pd.ExcelWriter(path) as book:
        TABLE.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "Results"
        TABLE.head(1).to_excel(book, sheet_name="other")
    pd.testing.assert_frame_equal(read_table(path, sheet="data"), TABLE)
    with pytest.raises(InputError, match="'data', 'other'"):
        read_table(path)


@pytest.mark.parametrize(
    "text",
    [
        TABLE.to_string(index=False),
        "Results of the spring survey, by site\n\n" + TABLE.to_string(index=False),
        CSV.replace(",", " \t  "),
        CSV.replace(",", "   ").replace(".", ",").replace("1,234", "1,2340"),
        "# " + CSV,
        "# taken by day, in spring, outdoors\n# " + CSV.replace(",", " "),
        "#" + CSV.replace(",", " ").replace("\n", "\n# -----\n", 1),
    ],
)
def test_whitespace_and_comment_headers_are_parsed(read_content, text):
    pd.testing.assert_frame_equal(read_content(text), TABLE)


@pytest.mark.parametrize("header", ["x y", "x,y", "A title\nx, y"])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_numpy_savetxt_round_trips(tmp_path, header, delimiter):
    numbers = np.random.default_rng(0).normal(size=(5, 2))
    np.savetxt(tmp_path / "table.txt", numbers, header=header, delimiter=delimiter)
    expected = pd.DataFrame(numbers, columns=["x", "y"])
    pd.testing.assert_frame_equal(read_table(tmp_path / "table.txt"), expected, check_exact=True)


def test_whitespace_separator_works_with_skip_rows(read_content):
    text = "one two three\n# " + CSV.replace(",", "  ")
    pd.testing.assert_frame_equal(read_content(text, separator=" ", skip_rows=1), TABLE)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("My survey\nMay 2024\nt,y\n" + "2024-05-01 10:00,1\n" * 5, ["t", "y"]),
        ("My survey\nx, y\n1, 2\n3, 4\n", ["x", "y"]),
        ("My survey\nx\ty\n1\t2\n3\t4\n", ["x", "y"]),
        ("gain 2\n" * 9 + "x,y\n1,2\n3,4\n", ["x", "y"]),
        ('"dose\nmg",y\n1,2\n', ["dose mg", "y"]),
        ("my value\n1\n2\n", ["my value"]),
        ("# by site, in spring, outdoors\nsite,2023,2024\na,1,2\n", ["site", "2023", "2024"]),
        ("cafe\u0301,y\n1,2\n", ["caf\xe9", "y"]),
    ],
)
def test_header_is_detected(read_content, text, columns):
    assert read_content(text).columns.tolist() == columns


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x y z\n1 2 3\n4   6\n7 8 9\n", "'4 6' has fewer than 3 values.*NA"),
        ("x y\n1 2\n3 4\n5 6 7\n", "line 4.*quotes"),
        ("my x  y\n1 2\n3 4\n5 6\n", "3 names for 2 columns.*quotes"),
        ("# some numbers from today\n1 2\n3 4\n", "Add a header"),
    ],
)
def test_malformed_whitespace_table_raises(read_content, text, message):
    with pytest.raises(InputError, match=message):
        read_content(text)


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
def test_units_row_is_dropped_with_note(tmp_path, name):
    units = pd.DataFrame([["1/s", "(kg)", None]], columns=TABLE.columns)
    table_with_units = pd.concat([units, TABLE.astype(object)])
    (table_with_units.to_csv if name.endswith("csv") else table_with_units.to_excel)(
        tmp_path / name, index=False
    )
    table = read_table(tmp_path / name)
    pd.testing.assert_frame_equal(table, TABLE)
    assert "units: '1/s', '(kg)'" in build_design("y ~ x", table).notes[0]


@pytest.mark.parametrize("first_row", ["control,1.5", "a,<1.5", "NA,NA", "a,"])
def test_unusual_first_row_is_not_parsed_as_units(read_content, first_row):
    assert not read_content(f"x,y\n{first_row}\n{'b' if 'a,' in first_row else 1},2\nc,3\n").attrs


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
def test_spreadsheet_errors_are_missing(tmp_path, name):
    written = pd.DataFrame({"x": [1, "#DIV/0!", 3], "y": [1, 2, 4], "z": ["#N/A", "a", "#REF!"]})
    (written.to_csv if name.endswith("csv") else written.to_excel)(tmp_path / name, index=False)
    expected = pd.DataFrame({"x": [1, None, 3], "y": [1, 2, 4], "z": [None, "a", None]})
    pd.testing.assert_frame_equal(read_table(tmp_path / name), expected)


def test_sheet_with_numbers_and_numeric_text_is_parsed(tmp_path):
    path = tmp_path / "table.xlsx"
    pd.DataFrame({"x": [1.234, "\u22122,5", 3], "y": [0.5, "1,171", 2]}).to_excel(path, index=False)
    assert read_table(path).to_dict("list") == {"x": [1.234, -2.5, 3], "y": [0.5, 1.171, 2]}


def test_full_width_digits_in_sheet_raise(tmp_path):
    path = tmp_path / "table.xlsx"
    pd.DataFrame({"x": ["\uff12", *range(19)], "y": range(20)}).to_excel(path, index=False)
    with pytest.raises(InputError, match="'x' must hold numbers but has '\uff12'"):
        build_design("y ~ x", read_table(path))


def test_polars_parquet_categorical_has_sorted_levels(tmp_path):
    levels = pl.Series(list("cab"), dtype=pl.Categorical)
    pl.DataFrame({"y": [1, 2, 3], "g": levels}).write_parquet(tmp_path / "table.parquet")
    design = build_design("y ~ g", read_table(tmp_path / "table.parquet"))
    assert design.terms == ("Intercept", "g[T.b]", "g[T.c]")


@pytest.mark.parametrize("first_identifier", [2**53, 4 * 10**18, 95 * 10**17, 10**21])
@pytest.mark.parametrize("last_row", ["", ",1\n"])
def test_long_identifiers_stay_distinct(read_content, first_identifier, last_row):
    rows = "".join(f"{first_identifier + i % 10},{i}\n" for i in range(30))
    design = build_design("y ~ 1 + (1 | id)", read_content("id,y\n" + rows + last_row))
    assert design.groups[0].codes.tolist() == [*range(10)] * 3


@pytest.mark.parametrize(
    ("text", "first_name"),
    [
        ("# of items,name,y\n3,a,1.5\n4,b,2.5\n", "# of items"),
        ("Results\n# of items;z;y\n3;1;1,5\n4;2;2,5\n", "# of items"),
        ("# items sold,name,y\n3,a,1.5\n4,b,2.5\n", "items sold"),
        ("#,name,y\n3,a,1.5\n4,b,2.5\n", "#"),
    ],
)
def test_header_that_starts_with_number_sign_is_read(read_content, text, first_name):
    table = read_content(text)
    assert table[first_name].tolist() == [3, 4]
    assert table.y.tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("separator", "quote"), [(" ", '"'), ("\t", '"'), (",", '"'), (" ", ""), ("\t", "")]
)
def test_r_row_names_are_read_as_first_column(read_content, separator, quote):
    text = "'x'|'y'|'site'\n'1'|1|0.5|'a'\n'2'|2|1.234|'None'\n'3'|3|-2000.25|'é'\n"
    table = read_content(text.replace("|", separator).replace("'", quote))
    pd.testing.assert_frame_equal(table.iloc[:, 1:], TABLE)
    assert "row names" in build_design("y ~ x", table).notes[0]


def test_quoted_commas_do_not_set_separator(read_content):
    table = read_content('"name" "y"\n"1" "Ames, IA" 1.5\n"2" "Reno, NV" 2.5\n')
    assert table.name.tolist() == ["Ames, IA", "Reno, NV"]


def test_unquoted_decimal_commas_are_not_read_as_row_names(read_content):
    with pytest.raises(InputError, match="Expected 2 fields in line 2, saw 3"):
        read_content("x,y\n1,2,5\n2,3,5\n")


def test_separator_after_each_data_row_is_ignored(read_content):
    text = CSV.replace("\n", ",\n").replace("site,", "site")
    pd.testing.assert_frame_equal(read_content(text), TABLE)


def test_long_comment_preamble_is_skipped(read_content):
    pd.testing.assert_frame_equal(read_content("# COLUMN x: a, b, c\n" * 300 + CSV), TABLE)


@pytest.mark.parametrize("text", ['x,y\n"1,000.5","1,234"\n', "x;y\n1.000,5;1.234\n"])
def test_thousands_separator_is_inferred_from_another_column(read_content, text):
    assert read_content(text).iloc[0].tolist() == [1000.5, 1234]


def test_sheet_without_numbers_is_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as writer:
        pd.DataFrame({"Notes": ["Checked twice"]}).to_excel(writer, sheet_name="notes", index=False)
        TABLE.to_excel(writer, sheet_name="data", index=False)
    pd.testing.assert_frame_equal(read_table(tmp_path / "table.xlsx"), TABLE)


@pytest.mark.parametrize(
    ("columns", "texts", "expected"),
    [
        (["Y", "Dose MG", "ERR"], ["y ~ log(`dose mg`)", "err"], ["y", "dose mg", "err"]),
        (["y", "B", "b", "V"], ["y ~ b + v + V"], ["y", "B", "b", "V"]),
        (["c", "PI", "DF"], ["y ~ C(g) + bs(pi * x, df=4)"], ["c", "PI", "DF"]),
    ],
)
def test_columns_are_renamed_only_on_unique_match(columns, texts, expected):
    assert match_column_spelling(pd.DataFrame(columns=columns), texts).columns.tolist() == expected


def test_command_line_ignores_letter_case_of_header(line_data, tmp_path, capsys):
    outputs = []
    for rename in (str.lower, str.upper):
        line_data.assign(e=0.1).rename(columns=rename).to_csv(path := tmp_path / "a.csv")
        options = ["--yerr", "e", "--likelihood", "gaussian", "--seed", "1"]
        assert main(["fit", str(path), "y ~ x + g", *options]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("format_id", "expected"),
    [(0, 45322), (1, 45322), *((i, pd.Timestamp("2024-01-31")) for i in (14, 31, 57, 81))],
)
def test_serial_number_is_date_only_with_date_format(tmp_path, format_id, expected):
    workbook = openpyxl.Workbook()
    workbook.active.append(["t", "y"])
    workbook.active.append([45322, 1.5])
    # openpyxl has no format code for the built-in formats of other locales.
    workbook.active["A2"].number_format = "0"
    workbook.active["A2"]._style.numFmtId = format_id
    workbook.save(path := tmp_path / "table.xlsx")
    assert read_table(path).t.tolist() == [expected]
