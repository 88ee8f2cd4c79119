import numpy as np
import pytest

import bayesrobust as br


def test_shift_matches_conjugate_normal():
    y = np.random.default_rng(0).normal(2, 1, 16)
    options = {"yerr": 1.0, "scatter": False, "priors": {"Intercept": (0, 0.5)}, "draws": 10_000}
    table = br.fit("y ~ 1", {"y": y}, "gaussian", **options, seed=1).prior_sensitivity()
    # The mean is sum(y) / (16 + 4 * power), and the sd is 20 ** -0.5.
    expected = np.log(2) * -4 * y.sum() / 20**2 * 20**0.5
    assert table.loc["Intercept", "shift"] == pytest.approx(expected, rel=0.05)


def test_tight_prior_is_flagged_and_default_priors_are_not():
    data = br.datasets.load("line60_clean")
    default = br.fit("y ~ x", data, "gaussian", seed=1).prior_sensitivity()
    assert not default.loc[["Intercept", "x"], "priors_matter"].any()
    tight = br.fit("y ~ x", data, "gaussian", priors={"x": (0.4, 0.02)}, seed=1).prior_sensitivity()
    assert tight.loc["x", "shift"] < -0.5
    assert tight.loc[["Intercept", "x"], "main_prior"].tolist() == ["x", "x"]


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")  # within ArviZ
def test_sensitivity_matches_arviz():
    import arviz as az

    data = br.datasets.load("line20")
    fit = br.fit(
        "y ~ x",
        data,
        "gaussian",
        yerr=5.0,
        scatter=False,
        priors={"Intercept": "flat", "x": (0, 0.05)},
        seed=1,
    )
    tree = fit.idata.copy()
    tree["log_prior"] = -0.5 * (tree["posterior"].to_dataset().sel(term="x", drop=True) / 0.05) ** 2
    expected = az.psense(tree, var_names="beta")["beta"]
    np.testing.assert_allclose(fit.prior_sensitivity()["sensitivity"], expected, rtol=0.03)


def test_sensitivity_has_one_row_per_parameter(get_fit, feature):
    fit = get_fit(feature)
    table = fit.prior_sensitivity()
    assert table.index.equals(fit.summary().index)
    assert table["sensitivity"].between(0, 1).all()
    assert not table["main_prior"].str.startswith(("group_intercept", "group_slope")).any()
