"""Tests of `sum_logs`."""

import numpy as np
import pytest

from bayesrobust.numerics.arrays import sum_logs


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-30, 1e-9, 1, 1e12, 1e30])
@pytest.mark.parametrize("columns", [1, 1001, 8192])
def test_sum_logs_neither_underflows_nor_overflows(columns, unit, precision):
    values = (unit * np.random.default_rng(0).lognormal(0, 2, (200, columns))).astype(precision)
    expected = np.log(values, dtype=float).sum(axis=1)
    np.testing.assert_allclose(sum_logs(values), expected, rtol=1e-5, atol=1e-3)


def test_sum_logs_confines_nonfinite_values_to_their_row():
    values = np.full((20, 4096), 0.5, np.float32)
    values[:2, 7] = 0, np.nan
    with np.errstate(divide="ignore"):
        sums = sum_logs(values)
    np.testing.assert_allclose(sums, [-np.inf, np.nan, *[4096 * np.log(0.5)] * 18], rtol=1e-5)
