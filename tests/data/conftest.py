import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def line_data():
    """Linear data with an outlier in every seventh row, a text factor g and an integer code h."""
    x = np.linspace(0, 1, 30)
    y = 1 + 2 * x + np.random.default_rng(0).normal(0, 0.1, 30)
    y[::7] += 3
    return pd.DataFrame({"x": x, "y": y, "g": list("abc") * 10, "h": np.arange(30) % 4})
