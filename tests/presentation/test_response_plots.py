"""Plots of category probabilities, count frequencies and survival."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import bayesrobust as br
from bayesrobust.plots.responses import plot_categories, plot_rootogram, plot_survival
from tests.cases import simulate_response_table

DATA = simulate_response_table(120).assign(site=lambda table: np.array(list("abcd"))[table.g])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_category_bars_stack_the_predicted_probabilities():
    fit = br.fit("rating ~ x + site", DATA, "plain", family="cumulative", seed=1)
    heights = [
        [bar.get_height() for bar in bars] for bars in plot_categories(fit, x="site").containers
    ]
    new = {"x": [DATA.x.quantile(0.5, "lower")] * 4, "site": list("abcd")}
    np.testing.assert_allclose(np.transpose(heights), fit.predict_probabilities(new))
    assert len(plot_categories(fit).collections) == 4
    with pytest.raises(br.InputError, match="family for times"):
        plot_survival(fit)


def test_rootogram_hangs_observed_from_expected_frequencies():
    fit = br.fit("hits ~ 1", DATA, "plain", family="poisson", trusted=DATA.x < 99, seed=1)
    ax = plot_rootogram(fit)
    counts, expected = ax.lines[0].get_data()
    probabilities = stats.poisson.pmf(counts, np.exp(fit.params.iloc[0]))
    np.testing.assert_allclose(expected**2, 120 * probabilities)
    observed = [bar.get_height() ** 2 for bar in ax.patches]
    np.testing.assert_allclose(observed, np.bincount(DATA.hits))


def test_survival_curves_follow_kaplan_meier():
    fit = br.fit("amount ~ site", DATA, event=DATA.t < 2.6, seed=1)
    lines = plot_survival(fit).lines
    assert len(lines) == 2 * 4 + 1
    steps, curve = plot_survival(fit, by=False).lines[:2]
    fitted = np.interp(steps.get_xdata(), *curve.get_data())
    assert np.abs(fitted - steps.get_ydata()).max() < 0.15
    with pytest.raises(br.InputError, match="family for counts"):
        plot_rootogram(fit)


def test_categories_of_a_model_without_predictors_are_plotted():
    fit = br.fit("rating ~ 1", DATA, "plain", family="cumulative", seed=1)
    ax = plot_categories(fit)
    assert len(ax.collections) == 4 and ax.get_xlabel() == "Row"
