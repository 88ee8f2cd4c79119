import numpy as np
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from bayesrobust.numerics.convergence import compute_mean_ess


def test_mean_ess_of_one_chain_matches_ar1_formula():
    draw_count, correlation = 200_000, 0.5
    innovations = np.random.default_rng(0).normal(size=(1, draw_count, 2))
    draws = lfilter([1], [1, -correlation], innovations, axis=1)
    expected = draw_count * (1 - correlation) / (1 + correlation)
    assert_allclose(compute_mean_ess(draws), expected, rtol=0.1)
