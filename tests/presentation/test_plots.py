import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesrobust as br


def get_points(ax):
    """Return the scatter points, sorted by x."""
    point_sets = [c.get_offsets() for c in ax.collections if type(c).__name__ == "PathCollection"]
    xy = np.concatenate([np.asarray(offsets) for offsets in point_sets])
    return xy[np.argsort(xy[:, 0])]


def get_legend_handles(ax):
    handles, labels = ax.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


@pytest.mark.parametrize("kind", ["fit", "leverage", "residuals", "probability", "comparison"])
def test_plot_uses_given_axes_and_escapes_mathtext(markup_fit, kind):
    settings = dict(mpl.rcParams)
    figure, ax = plt.subplots()
    assert markup_fit.plot(kind, ax=ax) is ax
    figure.canvas.draw()  # "$x^$" would fail to parse as mathematics
    assert plt.get_fignums() == [figure.number] and dict(mpl.rcParams) == settings


def test_fit_plot_shows_every_row_and_posterior_mean(stars):
    ax = stars.plot()
    assert_allclose(np.sort(get_points(ax)[:, 1]), np.sort(stars.design.y))
    x, y = get_legend_handles(ax)["Posterior mean"].get_data()
    assert_allclose(y, stars.params["Intercept"] + stars.params["log_te"] * x)


def test_partial_residuals_adjust_for_other_predictors(linear_table):
    data = linear_table.assign(
        y=linear_table.y + 30 * linear_table.z + 10 * (linear_table.g == "b")
    )
    fit = br.fit("y ~ x + z + g", data, seed=1)
    ax = fit.plot()
    x, y = get_points(ax).T
    assert_allclose(
        y - np.interp(x, *get_legend_handles(ax)["Posterior mean"].get_data()), fit.residuals
    )
    assert [label.get_text() for label in fit.plot(x="g").get_xticklabels()] == list("abc")


@pytest.mark.parametrize(
    "terms", ["log(x)", "x + I(x**2)", "bs(x, df=4)", "poly(x, 2)", "I(x > 5)", "x + C(x // 4)"]
)
def test_transformed_predictor_is_plotted_in_original_units(linear_table, terms):
    ax = br.fit(f"y ~ {terms}", linear_table, seed=1).plot()
    assert_allclose(get_points(ax), linear_table[["x", "y"]])
    assert ax.get_xscale() == ("log" if terms == "log(x)" else "linear")


def test_indicator_is_plotted_as_two_groups(linear_table):
    fit = br.fit("y ~ treated", linear_table.assign(treated=(linear_table.x > 5) * 1), seed=1)
    ax = fit.plot()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1"]
    means = get_legend_handles(ax)["Posterior mean"].get_ydata()
    assert_allclose(np.unique(means[~np.isnan(means)]), fit.params.cumsum())


def test_response_axis_suits_ordinal_and_beta_families(linear_table):
    grades = pd.qcut(linear_table.y + linear_table.z, 3, labels=["low", "mid", "high"])
    data = linear_table.assign(grade=grades, share=linear_table.y / 20)
    ax = br.fit("grade ~ x + g", data, "plain", seed=1).plot()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["low", "mid", "high"]
    assert np.ptp(get_points(ax)[:, 1]) < 2.2
    assert br.fit("share ~ x", data, "plain", family="beta", seed=1).plot().get_ylabel() == "share"


def test_curve_plot_shows_posterior_mean(curve_fit):
    x, y = get_legend_handles(curve_fit.plot())["Posterior mean"].get_data()
    assert_allclose(y, curve_fit.params["a"] * x ** curve_fit.params["b"], rtol=0.01)


def test_bimodal_fit_plots_one_line_per_mode(bimodal_fit):
    lines = [
        line for label, line in get_legend_handles(bimodal_fit.plot()).items() if "Mode" in label
    ]
    slopes = [np.polyfit(*line.get_data(), 1)[0] for line in lines]
    assert_allclose(slopes, bimodal_fit.modes["x"])


def test_fit_plot_shows_error_bars_limits_and_groups(linear_table):
    limit = np.where(linear_table.index < 4, -1, 0)
    fit = br.fit(
        "y ~ x", linear_table, yerr="e", xerr={"x": 0.05}, censored=limit, group="g", seed=1
    )
    ax = fit.plot()
    assert {"Upper limit", "Each g"} <= set(get_legend_handles(ax))
    bars = [np.array(c.get_segments()) for c in ax.collections if hasattr(c, "get_segments")]
    assert_allclose([np.ptp(bar, axis=1) for bar in bars], [[[0, 0.2]] * 56, [[0.1, 0]] * 56])


def test_placeholder_value_is_clipped_to_axis_range(linear_table):
    ax = br.fit(
        "y ~ x",
        linear_table.assign(y=linear_table.y.mask(linear_table.index == 9, -999999)),
        seed=1,
    ).plot()
    assert "1 below the axis range" in get_legend_handles(ax) and ax.get_ylim()[0] > -1


def test_plots_use_time_axis_and_skip_dropped_rows(linear_table):
    data = linear_table.assign(y=linear_table.y.mask(linear_table.index == 0))
    fit = br.fit("y ~ day", data, seed=1)
    for kind in ("fit", "residuals", "probability"):
        ax = fit.plot(kind)
        assert ax.get_xlabel() == "day"
        assert_allclose(get_points(ax)[:, 0], mpl.dates.date2num(linear_table.day[1:]))
    assert_allclose(get_points(fit.plot("residuals", x=linear_table.x))[:, 1], fit.residuals[1:])


def test_corner_plot_accepts_names_and_axes(markup_fit):
    figure, axes = plt.subplots(2, 2)
    returned_axes = markup_fit.plot("corner", ax=axes, names=["sigma", "Intercept"])
    assert returned_axes[1, 0] is axes[1, 0] and plt.get_fignums() == [figure.number]
    means = markup_fit.summary()["mean"][["sigma", "Intercept"]]
    assert_allclose(get_points(axes[1, 0]).mean(axis=0), means, rtol=0.02)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("trace", {}, "kind must be one of 'fit'"),
        ("fit", {"colour": "red"}, "Valid ones: ax, x"),
        ("fit", {"x": "mass"}, "log_te"),
        ("fit", {"ax": [1]}, "one Matplotlib Axes"),
        ("residuals", {"x": "night"}, "Pass the values instead"),
        ("corner", {"names": ["mass"]}, "names must hold"),
        ("corner", {"ax": [1]}, "3 by 3"),
        ("comparison", {"term": "mass", "methods": ["ols"]}, "no term 'mass'"),
    ],
)
def test_invalid_plot_option_raises(stars, kind, options, message):
    with pytest.raises(br.InputError, match=message):
        stars.plot(kind, **options)


def test_forest_plot_accepts_a_sigma_formula():
    data = {"y": np.random.default_rng(0).normal(size=20), "design": list("ab") * 10}
    fit = br.fit("y ~ 1", data, "gaussian", yerr=0.3, sigma="~ design", seed=1)
    assert "95% for a new row" in get_legend_handles(fit.plot())
