"""Property-based tests: equivariance, bounded influence and arbitrary small tables."""

import warnings

import numpy as np
import pandas as pd
import pymc  # noqa: F401  (loading it raises the recursion limit, which Hypothesis forbids mid-test)
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesrobust as br
from tests.cases import LIKELIHOODS, simulate_table

SEEDS = st.integers(0, 50)
ROBUST_LIKELIHOODS = st.sampled_from(["mixture", "mixture normal", "student_t"])
FACTORS = st.builds(
    lambda sign, power: sign * 10.0**power, st.sampled_from([-1, 1]), st.integers(-6, 6)
)
SHIFTS = st.floats(-1e4, 1e4)


def fit_table(data, likelihood):
    return br.fit("y ~ x + z", data, likelihood, seed=1, progress=False)


def assert_same_fit(result, fitted, reference):
    """Assert equality within Monte Carlo error, taken as 5% of each fitted value's interval."""
    band = reference.predict()
    assert np.all(np.abs(fitted - band["mean"]) < 0.05 * (band["upper"] - band["lower"]))
    np.testing.assert_allclose(
        result.outlier_probability.sort_index(), reference.outlier_probability, atol=0.06
    )


@pytest.mark.slow
@given(SEEDS, st.sampled_from(list(LIKELIHOODS)), FACTORS, FACTORS, SHIFTS, SHIFTS)
def test_fit_is_shift_and_scale_equivariant(seed, name, x_unit, y_unit, x_shift, y_shift):
    data, likelihood = simulate_table(seed=seed), LIKELIHOODS[name]
    transformed = data.assign(x=(data.x + x_shift) * x_unit, y=(data.y + y_shift) * y_unit)
    scaled_likelihood = likelihood
    if name == "mixture gross":
        scaled_likelihood = br.Mixture(gross_scale=likelihood.gross_scale * abs(y_unit))
    if isinstance(likelihood, br.Nuisance):
        scaled_likelihood = br.Nuisance(likelihood.sigma_b * abs(y_unit), likelihood.marginalize)
    result = fit_table(transformed, scaled_likelihood)
    assert_same_fit(result, result.fitted / y_unit - y_shift, fit_table(data, likelihood))


@pytest.mark.slow
@given(SEEDS, ROBUST_LIKELIHOODS, SHIFTS, SHIFTS)
def test_fit_is_regression_equivariant(seed, name, a, b):
    data = simulate_table(seed=seed)
    added = a * data.x + b * data.z
    result = fit_table(data.assign(y=data.y + added), LIKELIHOODS[name])
    assert_same_fit(result, result.fitted - added, fit_table(data, LIKELIHOODS[name]))


@pytest.mark.slow
@given(SEEDS, ROBUST_LIKELIHOODS, SEEDS)
def test_fit_is_invariant_to_row_order(seed, name, order):
    data = simulate_table(seed=seed)
    result = fit_table(data.sample(frac=1, random_state=order), LIKELIHOODS[name])
    assert_same_fit(result, result.fitted.sort_index(), fit_table(data, LIKELIHOODS[name]))


@pytest.mark.slow
@given(
    SEEDS, st.sampled_from(["mixture", "student_t fixed"]), st.integers(0, 47), st.integers(8, 60)
)
def test_influence_of_one_response_is_bounded(seed, name, row, power):
    data = simulate_table(seed=seed)
    extreme_fit, more_extreme_fit = (
        fit_table(data.assign(y=data.y.mask(data.index == row, y)), LIKELIHOODS[name])
        for y in (1e6, 10.0**power)
    )
    assert more_extreme_fit.outlier_probability[row] == pytest.approx(1)
    assert_same_fit(more_extreme_fit, more_extreme_fit.fitted, extreme_fit)


CELLS = st.one_of(st.integers(-2, 2), st.floats(-100, 100), st.floats())


@settings(max_examples=60)
@given(
    st.lists(st.tuples(CELLS, CELLS, st.sampled_from("abc")), max_size=10),
    st.sampled_from(["y ~ x", "y ~ x + g"]),
    st.sampled_from(["mixture", "student_t", "gaussian"]),
)
def test_any_small_table_gives_a_fit_or_an_input_error(rows, formula, likelihood):
    data = pd.DataFrame(rows, columns=["x", "y", "g"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", br.ConvergenceWarning)
        try:
            result = br.fit(formula, data, likelihood, seed=1, progress=False)
        except br.InputError:
            return
    is_complete = data.notna().all(axis=1)
    assert np.isfinite(result.summary().drop(columns="r_hat")).all(axis=None)
    assert result.outlier_probability[is_complete].between(0, 1).all()
    assert np.isfinite(result.predict(kind="any").loc[is_complete, ["mean", "lower", "upper"]]).all(
        axis=None
    )
    assert "nan" not in repr(result).lower().split()
