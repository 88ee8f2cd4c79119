import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayesrobust as br


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def stars():
    return br.fit("log_light ~ log_te", br.datasets.load("stars"), seed=1)


@pytest.fixture(scope="session")
def bimodal_fit():
    data = br.datasets.load("two_lines")
    return br.fit("y ~ x", data, "nuisance", yerr="e", scatter=False, seed=1)


@pytest.fixture(scope="session")
def linear_table():
    """y = 1 + x / 2, with outliers in rows 5, 25 and 45, and columns for every feature."""
    rng = np.random.default_rng(0)
    x = np.linspace(1, 10, 60)
    y = 1 + 0.5 * x + rng.normal(0, 0.2, 60)
    y[5::20] += 5
    columns = {"x": x, "y": y, "z": rng.normal(size=60), "g": np.tile(list("abc"), 20), "e": 0.1}
    return pd.DataFrame(columns).assign(day=pd.date_range("2021-01-01", periods=60, tz="UTC"))


@pytest.fixture(scope="session")
def curve_fit(linear_table):
    def power(x, a, b):
        return a * x**b

    return br.fit_curve(power, linear_table.x, linear_table.y, {"a": 1.0, "b": 1.0}, seed=1)


@pytest.fixture(scope="session")
def markup_fit(linear_table):
    """A fit whose names and labels contain HTML tags and invalid Matplotlib mathtext."""
    data = linear_table.rename(columns={"x": "<i>$x^$", "y": "<u>$y_$"})
    data = data.assign(g="<b>$" + linear_table.g + "^$").set_axis(
        [f"<s>${i}_$\n" for i in range(60)]
    )
    return br.fit("`<u>$y_$` ~ `<i>$x^$` + g", data, seed=1)
