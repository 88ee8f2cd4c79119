import os
import pickle

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import bayesrobust as br
from bayesrobust.many import groups
from tests.cases import mark_unconverged

FAST_OPTIONS = {"likelihood": "gaussian", "seed": 1, "progress": False}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    site, x = np.resize(np.arange(6), 120), rng.uniform(1, 2, 120)
    y = site * x + rng.normal(0, 0.05, 120)
    return pd.DataFrame({"site": site, "x": x, "y": y}, index=np.arange(120) // 2)


def build_crashing_context(marker=None):
    """Build a transform that exits its worker process on x = 0, unless ``marker`` exists."""
    parent_pid = os.getpid()

    def transform(x):
        if (x == 0).any() and os.getpid() != parent_pid and not (marker and marker.exists()):
            if marker:
                marker.touch()
            os._exit(1)
        return x

    return {"transform": transform}


def test_group_fit_equals_fit_of_its_rows(data):
    data.iloc[7, 2] += 3
    yerr = np.linspace(0.01, 0.05, 120)
    fits = br.fit_many("y ~ .", data, by="site", yerr=yerr, seed=1)
    assert list(fits) == list(range(6))
    np.testing.assert_allclose(fits.params["x"], range(6), atol=0.15)
    assert np.flatnonzero(fits.outlier_probability > 0.9).tolist() == [7]
    is_in_group = (data.site == 1).to_numpy()
    single_fit = br.fit(
        "y ~ x", data[is_in_group], yerr=yerr[is_in_group], seed=fits.diagnostics.seed[1]
    )
    assert_frame_equal(fits.summary().loc[1], single_fit.summary(), check_names=False)
    assert_frame_equal(fits.summary(0.5).loc[1], single_fit.summary(0.5), check_names=False)
    assert_series_equal(fits[1].outlier_probability, single_fit.outlier_probability)
    assert_frame_equal(pickle.loads(cloudpickle.dumps(fits)).summary(), fits.summary())


def test_group_seed_depends_only_on_label(data):
    all_fits = br.fit_many("y ~ x", data, "site", **FAST_OPTIONS)
    subset_fits = br.fit_many(
        "y ~ x", data.assign(site=data.site.where(data.site > 2)), "site", **FAST_OPTIONS
    )
    assert_frame_equal(subset_fits[4].summary(), all_fits[4].summary(), check_exact=True)
    assert all_fits.diagnostics.seed.is_unique
    assert "Dropped 60 of 120 rows" in repr(subset_fits)


def test_failed_group_does_not_affect_others(data):
    data.iloc[2, 1] = np.inf
    fits = br.fit_many("y ~ x", data.assign(kind="a"), ["kind", "site"], **FAST_OPTIONS)
    assert list(fits.failures) == [("a", 2)]
    assert "x is inf in row 1" in fits.failures["a", 2]
    assert len(fits) == 5
    assert fits.get(("a", 2)) is None
    assert fits.summary().index.names == ["kind", "site", "parameter"]
    assert fits.outlier_probability.isna().sum() == 20
    assert "No fit for 1 of 6 groups" in repr(fits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ xx"}, "Did you mean 'x'"),
        ({"formula": "y ~ x + site"}, "holds constant"),
        ({"by": "sight"}, "not a column"),
        ({"by": []}, "by must be"),
        ({"drawz": 5}, "Unknown argument"),
        ({"draws": 5}, "draws must be"),
        ({"yerr": [1, 2]}, "each of the 120 rows"),
        ({"priors": {"slope": (0, 1)}}, "priors names 'slope'"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_error_common_to_all_groups_is_raised(data, arguments, message):
    with pytest.raises(br.InputError, match=message):
        br.fit_many(**{"formula": "y ~ x", "data": data, "by": "site", **FAST_OPTIONS, **arguments})


def test_unconverged_groups_give_one_warning(data, monkeypatch):
    def run_unconverged(*arguments, run=br.Model.run, **options):
        fit = run(*arguments, **options)
        return mark_unconverged(fit, fit.trace.r_hat + 1) if fit.params["x"] > 3.5 else fit

    monkeypatch.setattr(br.Model, "run", run_unconverged)
    with pytest.warns(br.ConvergenceWarning, match="2 of 6 groups: 4, 5") as caught:
        fits = br.fit_many("y ~ x", data, "site", **FAST_OPTIONS)
    assert len(caught) == 1
    assert fits.diagnostics.converged.tolist() == [True] * 4 + [False] * 2


def test_draws_over_memory_limit_are_regenerated(data, monkeypatch):
    stored_fits = br.fit_many("y ~ x", data, "site", **FAST_OPTIONS)
    monkeypatch.setattr(groups, "_MAX_STORED_BYTES", 200_000)
    limited_fits = br.fit_many("y ~ x", data, "site", **FAST_OPTIONS)
    assert len(pickle.dumps(limited_fits)) < 250_000 < len(pickle.dumps(stored_fits))
    np.testing.assert_array_equal(
        limited_fits[5].trace.constrained_draws, stored_fits[5].trace.constrained_draws
    )


@pytest.mark.slow
def test_local_workers_match_serial_results_despite_crash(data):
    data.iloc[3, 1] = 0
    options = {"by": "site", "context": build_crashing_context(), **FAST_OPTIONS}
    serial = br.fit_many("y ~ transform(x)", data, n_jobs=1, **options)
    parallel = br.fit_many("y ~ transform(x)", data, n_jobs=2, **options)
    assert list(parallel.failures) == [3]
    assert "worker died" in parallel.failures[3]
    assert_frame_equal(parallel.summary(), serial.summary().drop(3), check_exact=True)


@pytest.mark.parametrize("always_crashes", [False, True], ids=["once", "always"])
@pytest.mark.slow
def test_dask_workers_match_serial_results_despite_crash(
    data, tmp_path, always_crashes, open_dask_cluster
):
    data.iloc[3, 1] = 0
    marker = tmp_path / "died"
    options = {
        "by": "site",
        "context": build_crashing_context(None if always_crashes else marker),
        **FAST_OPTIONS,
    }
    serial = br.fit_many("y ~ transform(x)", data, **options).summary()
    with (
        open_dask_cluster(2, 0 if always_crashes else 3),
        joblib.parallel_config(backend="dask"),
    ):
        fits = br.fit_many("y ~ transform(x)", data, **options)
    assert list(fits.failures) == ([3] if always_crashes else [])
    assert marker.exists() != always_crashes
    assert_frame_equal(
        fits.summary(), serial.drop(3) if always_crashes else serial, check_exact=True
    )


def test_plain_poisson_recovers_group_means():
    rng = np.random.default_rng(0)
    counts = pd.DataFrame({"y": rng.poisson([3, 30] * 100), "site": ["a", "b"] * 100})
    fits = br.fit_many("y ~ 1", counts, "site", "plain", family="poisson", seed=1)
    means = counts.groupby("site")["y"].mean()
    np.testing.assert_allclose(np.exp(fits.params["Intercept"]), means, rtol=0.02)


def test_family_is_inferred_from_whole_table():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=80), "g": np.repeat(["a", "b"], 40)})
    continuous = np.where(data.g == "a", rng.normal(size=80), np.arange(80) % 2)
    fits = br.fit_many("y ~ x", data.assign(y=continuous), "g", seed=1)
    assert all("sigma" in fit.summary().index for fit in fits.values())
    binary = np.where(data.g == "a", np.arange(80) % 2, np.arange(80) == 50)
    fits = br.fit_many("y ~ x", data.assign(y=3 + 4 * binary), "g", seed=1)
    assert all("odds_ratio" in fit.summary() for fit in fits.values())
    ratings = np.where(data.g == "a", np.arange(80) % 4, np.arange(80) % 2 + 1)
    ordinal = data.assign(y=pd.Categorical(ratings, ordered=True))
    fits = br.fit_many("y ~ x", ordinal, "g", "plain", seed=1)
    assert "threshold[1|2]" in fits["b"].summary().index
