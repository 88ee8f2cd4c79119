"""Astropy tables as ``data``."""

import astropy.units as u
import numpy as np
import pytest
from astropy.table import MaskedColumn, QTable, Table
from numpy.testing import assert_array_equal

import bayesrobust as br
from bayesrobust.data import build_design


@pytest.fixture(params=[Table, QTable])
def table(request, line_data):
    """Big-endian, masked and byte-string columns, as a FITS file gives them."""
    index = np.arange(30)
    return request.param(
        {
            "x": MaskedColumn(line_data.x.to_numpy().astype(">f8"), mask=index == 1, unit="km"),
            "y": line_data.y.to_numpy().astype(">f8") * u.mag,
            "e": np.full(30, 0.1) * u.mag,
            "h": MaskedColumn(line_data.h.to_numpy().astype(">i2"), mask=index == 2),
            "g": MaskedColumn(np.array([b"a  ", b"b", b"c"] * 10), mask=index == 3),
            "spectrum": np.ones((30, 4)),
        }
    )


def test_table_gives_same_design_as_dataframe(table, line_data):
    design = build_design("y ~ x + C(h) + g", table, yerr="e")
    expected = build_design("y ~ x + C(h) + g", line_data.drop([1, 2, 3]))
    assert design.terms == expected.terms
    assert_array_equal(design.X, expected.X)
    assert_array_equal(design.y, expected.y)
    assert_array_equal(design.encode_new_rows(table).X, expected.X)
    assert "Units: x in km, y in mag, e in mag." in design.notes


def test_columns_are_accepted_outside_table(table):
    expected = build_design("y ~ x + g", table, yerr="e")
    design = build_design("y ~ x + g", {name: table[name] for name in "xyg"}, yerr=table["e"])
    assert design.terms == expected.terms
    assert_array_equal(design.X, expected.X)
    assert_array_equal(design.yerr, expected.yerr)


def test_error_bars_in_another_unit_raise(table):
    table["e"] = table["e"].to(u.mmag)
    with pytest.raises(br.InputError, match="'y' is in mag, but its error bars 'e' are in mmag"):
        build_design("y ~ x", table, yerr="e")


def test_new_rows_in_another_unit_raise(table):
    with pytest.raises(br.InputError, match="'x' was in km in the fit, but the new rows are in m"):
        build_design("y ~ x", table).encode_new_rows(QTable({"x": [500] * u.m}))


def test_fit_with_units_is_saved_and_loaded(table, tmp_path):
    fit = br.fit("y ~ x + g", table, "gaussian", yerr="e", seed=1)
    fit.save(tmp_path / "fit.nc")
    assert br.load(tmp_path / "fit.nc").predict(table).equals(fit.predict(table))
