import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import bayesrobust as br
from bayesrobust.numerics.tape import (
    _GRADIENT_RULES,
    Tape,
    TapedArray,
    add_to_objective,
    log_sigmoid,
    normal_cdf,
    strip_tape,
)

POINTS = np.random.default_rng(0).uniform(0.2, 1.3, (4, 3))
ROW = np.array([0.4, 0.9, 1.7])
UNARY = [ufunc for ufunc in _GRADIENT_RULES if ufunc.nin == 1]
BINARY = [ufunc for ufunc in _GRADIENT_RULES if ufunc.nin == 2 and ufunc is not np.matmul]
POSITIVE_ONLY = (np.sqrt, np.log, np.log2, np.log10, np.log1p)


def compute_gradient(function, points):
    taped = TapedArray(Tape(), points)
    with taped.tape.record_segment():
        total = add_to_objective(function(taped))
    assert_allclose(total, function(points).sum(axis=1), rtol=1e-6)
    assert not taped.tape.pending_operations
    return taped.gradient


def assert_matches_finite_differences(function, points=POINTS):
    steps = 1e-6 * np.eye(points.shape[1])
    derivatives = [(function(points + h) - function(points - h)).sum(axis=1) / 2e-6 for h in steps]
    assert_allclose(
        compute_gradient(function, points), np.transpose(derivatives), rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("ufunc", UNARY, ids=lambda ufunc: ufunc.__name__)
def test_unary_gradient_matches_finite_differences(ufunc):
    assert_matches_finite_differences(lambda x: ROW * ufunc(x))
    if ufunc not in POSITIVE_ONLY:
        assert_matches_finite_differences(lambda x: ROW * ufunc(x), -POINTS)
    assert compute_gradient(ufunc, POINTS.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("ufunc", BINARY, ids=lambda ufunc: ufunc.__name__)
@pytest.mark.parametrize(
    "arguments",
    [
        lambda x: (x, ROW),
        lambda x: (ROW, x),
        lambda x: (x, 0.7),
        lambda x: (0.7, x),
        lambda x: (x[:, :1], x[:, 1:]),
        lambda x: (x[:, 1:], x[:, :1]),
        lambda x: (x, x),
    ],
)
def test_binary_gradient_matches_finite_differences(ufunc, arguments):
    assert_matches_finite_differences(lambda x: np.square(ufunc(*arguments(x))))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sin(x @ np.arange(6.0).reshape(3, 2)),
        lambda x: np.exp(x[:, np.array([2, 0, 2, 2])]),
        lambda x: abs(1 - x) ** 3 / (+x) - (-x),
        lambda x: np.array([0.0, 2.0]) ** x[:, :1],
        lambda x: x * (x > 0.7),
        lambda x: normal_cdf(x.astype(np.float64, copy=False)),
    ],
)
def test_operator_and_indexing_gradients_match_finite_differences(function):
    assert_matches_finite_differences(function)


def test_augmented_assignment_gradient_matches_finite_differences():
    def apply_augmented_operators(x):
        total = np.ones((4, 3))
        total += x
        total *= x
        return total

    assert_matches_finite_differences(apply_augmented_operators)


def test_gradients_are_accurate_in_extreme_tails():
    extreme_points = np.array([[-1e8, -40.0, 50.0]])
    assert_allclose(
        compute_gradient(special.log_ndtr, extreme_points), [[1e8, 40.024969, 0]], rtol=1e-6
    )
    assert_allclose(compute_gradient(special.expit, extreme_points)[0, 1:], np.exp([-40.0, -50.0]))
    assert_allclose(
        compute_gradient(lambda x: np.logaddexp(x, 0), extreme_points),
        special.expit(extreme_points),
    )


def test_comparisons_return_plain_arrays():
    taped = TapedArray(Tape(), POINTS)
    for actual, expected in ((taped > 0.7, POINTS > 0.7), (taped != taped, POINTS != POINTS)):
        assert type(actual) is np.ndarray
        assert_array_equal(actual, expected)
    assert not taped.tape.pending_operations and strip_tape(taped) is POINTS


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.arccos, "of arccos"),
        (np.add.reduce, r"of add\.reduce"),
        (lambda x: np.multiply.outer(x, ROW), r"of multiply\.outer"),
        (lambda x: np.eye(4) @ x, "of matmul in argument 2"),
        (lambda x: np.exp(x, where=POINTS > 1), "of exp with where="),
        (lambda x: np.exp(x, out=np.empty((4, 3))), "of exp with out="),
    ],
)
def test_unsupported_operation_raises_error_with_its_name(function, message):
    with pytest.raises(TypeError, match=message):
        function(TapedArray(Tape(), POINTS))


@pytest.mark.parametrize(("precision", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_log_sigmoid_is_accurate_in_both_tails(precision, tolerance):
    x = np.linspace(-70, 70, 1401, dtype=precision)[None]
    assert_allclose(log_sigmoid(x), special.log_expit(x, dtype=float), rtol=tolerance)
    assert_allclose(
        compute_gradient(log_sigmoid, x), special.expit(-x, dtype=float), rtol=tolerance
    )


def test_single_precision_gradient_survives_cancellation_in_a_large_shape():
    y = np.random.default_rng(0).poisson(3, 2000)
    posterior = br.Model("y ~ 1", {"y": y}, "plain", family="negativebinomial").posterior
    theta = posterior.layout.compute_start_point({"beta": np.log(3), "alpha": 1e5})[None]
    expected, actual = (
        p.compute_value_and_gradient(theta)[1] for p in (posterior, posterior.to_single_precision())
    )
    np.testing.assert_allclose(actual, expected, atol=0.02)
