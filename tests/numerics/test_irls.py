import numpy as np
import pytest

from bayesrobust.numerics.irls import compute_weighted_gram


@pytest.mark.parametrize("min_weight", [0, -1])
@pytest.mark.parametrize("column_count", [3, 60])
def test_weighted_gram_matches_einsum(column_count, min_weight):
    rng = np.random.default_rng(0)
    Q, weights = rng.normal(size=(1000, column_count)), rng.uniform(min_weight, 1, (2, 1000))
    expected = np.einsum("fn,na,nb->fab", weights, Q, Q)
    np.testing.assert_allclose(compute_weighted_gram(Q, weights), expected, atol=1e-9)
