"""Compressed files, size limits, and the formats of statistical and astronomical software."""

import io
import sys
import zipfile
from compression import zstd
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from astropy.table import MaskedColumn, Table
from pandas.testing import assert_frame_equal

from bayesrobust import InputError
from bayesrobust.data import build_design
from bayesrobust.data.files import read_table

TABLE = pd.DataFrame({"x": [0.0, 2.5, np.nan], "y": [0.5, 1.234, -2000.25], "site": list("abc")})
VIZIER_EXPORT = """\
#
#   VizieR Astronomical Server vizier.cds.unistra.fr
#INFO\tqueryParameters=3\t

#RESOURCE=yCat_1
#Column\tx\t(F4.1)\tFlux\t[ucd=phot.flux]
#Column\ty\t(F9.3)\tMagnitude\t[ucd=phot.mag]
x|y|site
10-7W|mag|\x20
----|---------|--
 0.0|    0.500| a
 2.5|   +1.234| b
    |-2000.250| c

#END#
"""


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip", ".GZ"])
def test_compressed_text_is_read(tmp_path, suffix):
    TABLE.to_csv(path := tmp_path / f"table.csv{suffix}", index=False, sep=";", decimal=",")
    assert_frame_equal(read_table(path), TABLE)


def test_format_is_taken_from_name_inside_compressed_file(tmp_path):
    TABLE.to_stata(content := io.BytesIO(), write_index=False)
    (tmp_path / "table.dta.zst").write_bytes(zstd.compress(content.getvalue()))
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("study/table.dta", content.getvalue())
        archive.writestr("__MACOSX/study/._table.dta", b"\0")
    assert_frame_equal(read_table(tmp_path / "table.dta.zst"), TABLE)
    assert_frame_equal(read_table(tmp_path / "archive.zip"), TABLE)


def test_zip_with_several_files_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "tables.zip", "w") as archive:
        archive.writestr("a.csv", "x\n1")
        archive.writestr("b.csv", "x\n2")
    with pytest.raises(InputError, match=r"'a\.csv', 'b\.csv'"):
        read_table(tmp_path / "tables.zip")


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".csv.xz", ".zip", ".xlsx"])
def test_uncompressed_size_above_limit_raises(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("bayesrobust.data.files._MAX_BYTES", 20_000)
    table, path = pd.DataFrame({"x": ["a" * 20] * 1000}), tmp_path / f"table{suffix}"
    (table.to_excel if suffix == ".xlsx" else table.to_csv)(path, index=False)
    assert suffix == ".csv" or path.stat().st_size < 20_000
    with pytest.raises(InputError, match="uncompressed size exceeds the limit"):
        read_table(path)


def test_parquet_with_too_many_values_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("bayesrobust.errors._MAX_ARRAY_GIGABYTES", 1e-4)
    pd.DataFrame({"x": np.zeros(20_000)}).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(InputError, match="the limit is"):
        read_table(tmp_path / "table.parquet")


def test_partitioned_parquet_is_read(tmp_path):
    TABLE.to_parquet(tmp_path / "table.parquet", partition_cols=["site"])
    assert_frame_equal(read_table(tmp_path / "table.parquet").astype({"site": "str"}), TABLE)


@pytest.mark.parametrize(
    "suffix", [".gz", ".xz", ".zst", ".zip", ".dta", ".sas7bdat", ".xpt", ".sav", ".fits", ".xls"]
)
def test_damaged_file_raises_input_error(tmp_path, suffix):
    (path := tmp_path / f"table{suffix}").write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match=rf"Cannot read table\{suffix}: \S"):
        read_table(path)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_by_name(tmp_path, state):
    with pd.ExcelWriter(path := tmp_path / "table.xlsx") as writer:
        TABLE.head(1).to_excel(writer, sheet_name="settings", index=False)
        TABLE.to_excel(writer, sheet_name="data", index=False)
        writer.book.active = 1
        writer.sheets["settings"].sheet_state = state
    assert_frame_equal(read_table(path), TABLE)
    assert len(read_table(path, sheet="settings")) == 1


def test_distant_cell_does_not_expand_sheet(tmp_path):
    TABLE.to_excel(path := tmp_path / "table.xlsx", index=False)
    workbook = openpyxl.load_workbook(path)
    workbook.active["XFD100000"] = "note"
    workbook.save(path)
    table = read_table(path)
    assert table.shape == (4, 4)
    assert_frame_equal(table.iloc[:3, :3], TABLE)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".dta", lambda table, path: table.to_stata(path, write_index=False)),
        (".sav", pyreadstat.write_sav),
        (".xpt", lambda table, path: pyreadstat.write_xport(table, path, file_format_version=5)),
    ],
)
def test_statistical_formats_are_read(tmp_path, suffix, write):
    write(TABLE, path := tmp_path / f"table{suffix}")
    assert_frame_equal(read_table(path), TABLE, check_exact=True)


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_value_labels_make_factor_only_if_complete(tmp_path, suffix):
    table = pd.DataFrame({"y": range(6), "dose": [2, 1, 3] * 2, "rating": [1, 2, 3, 4, 5, 3]})
    labels = {"dose": {1: "low", 2: "medium", 3: "high"}, "rating": {1: "poor", 5: "good"}}
    path = tmp_path / f"table{suffix}"
    if suffix == ".dta":
        table.to_stata(path, write_index=False, value_labels=labels)
    else:
        pyreadstat.write_sav(table, path, variable_value_labels=labels)
    design = build_design("y ~ dose + rating", read_table(path))
    assert design.terms == ("Intercept", "dose[T.medium]", "dose[T.high]", "rating")
    assert design.X[:, 3].tolist() == table.rating.tolist()
    assert "'poor', 'good'" in design.notes[0]
    assert not build_design("y ~ dose", read_table(path)).notes


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("table.fits", "fits"),
        ("table.fits.gz", "fits"),
        ("table.ecsv", "ascii.ecsv"),
        ("table.vot", "votable"),
        ("t1_mrt.txt", "ascii.mrt"),
    ],
)
def test_astronomical_formats_are_read(tmp_path, name, format_name):
    table = Table.from_pandas(TABLE, units={"y": "km"})
    table["count"] = MaskedColumn([4, 5, 6], mask=[False, False, True])
    table.write(tmp_path / name, format=format_name)
    design = build_design("y ~ x + site + count", read_table(tmp_path / name))
    expected = build_design("y ~ x + site + count", TABLE.assign(count=[4, 5, None]))
    assert design.terms == expected.terms
    assert_frame_equal(design.table, expected.table)
    assert "Units: y in km." in design.notes


@pytest.mark.parametrize("separator", ["\t", ";", "|"])
def test_vizier_export_is_read(tmp_path, separator):
    (path := tmp_path / "asu.tsv").write_text(VIZIER_EXPORT.replace("|", separator))
    assert_frame_equal(read_table(path), TABLE)


def test_vizier_export_with_two_tables_raises(tmp_path):
    (path := tmp_path / "asu.tsv").write_text(VIZIER_EXPORT * 2)
    with pytest.raises(InputError, match="one table"):
        read_table(path)


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [(".sav", "pyreadstat", "spss"), (".fits", "astropy.table", "astronomy")],
)
def test_missing_reader_error_names_extra(tmp_path, monkeypatch, suffix, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    (path := tmp_path / f"table{suffix}").touch()
    with pytest.raises(InputError, match=rf"bayesrobust\[{extra}\]"):
        read_table(path)


def test_sas_data_set_is_read():
    """The file is Anderson's iris data, from the R package haven (MIT licence, RStudio)."""
    table = read_table(Path(__file__).with_name("iris.sas7bdat.gz"))
    assert table.shape == (150, 5)
    assert table.iloc[0].tolist() == [5.1, 3.5, 1.4, 0.2, "setosa"]
