import datetime
import importlib
import json
import os
import pickle
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import cloudpickle
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal, assert_series_equal

import bayesrobust as br
from bayesrobust.storage import archive
from bayesrobust.storage.plain_table import decode_table, encode_table
from tests.results.saved import kinds

SAVED_DIRECTORY = Path(__file__).parent / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


def assert_same_fit(loaded, fit):
    new = fit.design.table.iloc[:5]
    for kind in ("mean", "inlier", "any"):
        assert_frame_equal(loaded.predict(new, kind), fit.predict(new, kind), check_exact=True)
    assert_frame_equal(loaded.summary(), fit.summary(), check_exact=True)
    assert_frame_equal(loaded.modes, fit.modes, check_exact=True)
    assert_frame_equal(loaded.design.table, fit.design.table, check_exact=True)
    assert_series_equal(loaded.residuals, fit.residuals, check_exact=True)
    assert_series_equal(loaded.outlier_probability, fit.outlier_probability, check_exact=True)
    assert loaded.diagnostics.messages == fit.diagnostics.messages
    assert (loaded.model.priors, loaded.seed) == (fit.model.priors, fit.seed)


def modify_saved_state(path, modify):
    """Apply ``modify`` to the state in a saved file, leaving its checksums valid."""
    with h5py.File(path, "r+") as file:
        content = archive._unpack_archive(file["bayesrobust/archive"][()].tobytes())
        modify(content["state"])
        del file["bayesrobust/archive"]
        file["bayesrobust/archive"] = np.frombuffer(archive._pack_archive(content), np.uint8)


def test_fit_round_trips(get_fit, feature, path):
    fit = get_fit(feature)
    fit.save(path)
    curve = fit.settings.curve
    assert_same_fit(br.load(path, f=curve and curve.function), fit)


@pytest.mark.slow
def test_calibrated_fit_with_point_mass_round_trips(path):
    rng, site = np.random.default_rng(0), np.arange(300) % 20
    x = rng.normal(size=300)
    data = {"x": x, "site": site, "y": rng.lognormal(0.3 * x) * (rng.random(300) < 0.6)}
    fit = br.fit("y ~ x", data, cluster="site", seed=1)
    fit.save(path)
    assert_same_fit(loaded := br.load(path), fit)
    assert_frame_equal(loaded.screen(data), fit.screen(data), check_exact=True)
    assert loaded.loo(max_refits=20).elpd == fit.loo(max_refits=20).elpd


def test_pickle_round_trips_with_small_overhead(get_fit, feature):
    fit = get_fit(feature)
    assert len(fit.theta) and fit.idata
    pickled = cloudpickle.dumps(fit)
    assert len(pickled) < fit.trace.constrained_draws.nbytes + 100_000
    assert_same_fit(pickle.loads(pickled), fit)


@pytest.mark.slow
def test_new_process_gives_identical_predictions(get_fit, path):
    fit = get_fit("transforms")
    fit.save(path)
    new = {"x": [2.0, 3.5], "z": [0.1, -1.0], "site": ["c", "a"]}
    code = f"import bayesrobust as br; print(br.load({str(path)!r}).predict({new}, 'any').to_csv())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == fit.predict(new, "any").to_csv().split()


def test_arviz_reads_saved_file(get_fit, path):
    import arviz as az

    fit = get_fit("leverage")
    fit.save(path)
    with az.from_netcdf(path) as tree:
        summary = az.summary(tree, var_names="beta", kind="stats", round_to="none")
        np.testing.assert_allclose(summary["mean"], fit.params)
        assert tree["log_likelihood"]["y"].sizes["row"] == 47


def test_format_4_formulas_keep_their_meaning(path):
    # Saved from "y ~ cr(x, df=3) + z - s(z, k=4) - (1|g)" with sigma="~ cc(log(t), df=3)".
    fit = br.load(Path(__file__).parent / "saved" / "format_4" / "spline_terms.nc")
    np.testing.assert_allclose(fit.design.X[:, 1:4].sum(axis=1), 1)
    assert {"sd(s(z))", "sd(Intercept|g)"} <= set(fit.summary().index)
    fit.save(path)
    np.testing.assert_allclose(br.load(path).fitted, fit.fitted)


def test_format_1_file_gives_saved_predictions():
    fit = br.load(SAVED_DIRECTORY / "format_1.nc")
    expected = pd.read_csv(SAVED_DIRECTORY / "format_1.csv", index_col=0)
    assert_frame_equal(fit.predict(fit.design.table.iloc[:12]), expected, rtol=1e-9)
    assert {"star 11", "star 20", "star 30", "star 34"} <= set(fit.outliers)
    assert any("Dropped 1 of 47" in note for note in fit.diagnostics.notes)


def read_expected_outputs(version):
    text = (SAVED_DIRECTORY / f"format_{version}" / "shown.json").read_text()
    # Prior descriptions are generated on loading, so they use the current terminology.
    return json.loads(text.replace("by account", "by candidate model"))


EXPECTED_OUTPUTS = {version: read_expected_outputs(version) for version in (1, 2, 3)}
# The files of each format that the quick suite loads. The others are marked slow.
QUICK_KINDS = {
    1: {"remote", "groups", "xerr", "curve", "two_stories"},
    2: {"skewed", "correlated_effects", "smooth", "xerr", "poisson"},
    3: {"bernoulli", "ties"},
}


def load_kind(directory, name):
    return br.load(directory / f"{name}.nc", f=kinds.power if "curve" in name else None)


def assert_outputs_match(fit, expected):
    actual = kinds.collect_outputs(fit)
    assert actual["words"] == expected["words"]
    for name, numbers in expected["numbers"].items():
        # For a curve with error bars, this uses initial-fit weights that format 1 does not store.
        is_approximate = (
            name == "serial_correlation" and fit.settings.curve and "yerr" in fit.design.options
        )
        atol = 0.005 if is_approximate else 1e-7
        np.testing.assert_allclose(actual["numbers"][name], numbers, 1e-6, atol, err_msg=name)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(version, name, marks=() if name in QUICK_KINDS[version] else pytest.mark.slow)
        for version, outputs in EXPECTED_OUTPUTS.items()
        for name in outputs
    ],
)
def test_earlier_format_preserves_outputs_and_round_trips(version, name, tmp_path):
    fit = load_kind(SAVED_DIRECTORY / f"format_{version}", name)
    assert_outputs_match(fit, EXPECTED_OUTPUTS[version][name])
    fit.save(tmp_path / f"{name}.nc")
    assert_same_fit(reloaded := load_kind(tmp_path, name), fit)
    assert repr(reloaded) == repr(fit)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "remote"),
        pytest.param(1, "curve", marks=pytest.mark.slow),
        pytest.param(2, "bernoulli", marks=pytest.mark.slow),
        pytest.param(1, "groups", marks=pytest.mark.slow),
        pytest.param(1, "xerr", marks=pytest.mark.slow),
        pytest.param(1, "limits", marks=pytest.mark.slow),
        pytest.param(1, "series", marks=pytest.mark.slow),
        pytest.param(2, "skewed", marks=pytest.mark.slow),
    ],
)
def test_earlier_format_supports_report_loo_and_resampling(version, name, tmp_path):
    fit = load_kind(SAVED_DIRECTORY / f"format_{version}", name)
    assert fit.diagnostics.headline in fit.report(tmp_path / "fit.html").read_text()
    assert np.isfinite(fit.loo(progress=False).elpd)
    sd = fit.summary()["sd"][fit.params.index]
    assert np.all(np.abs(fit.model.sample(seed=2, progress=False).params - fit.params) < 0.25 * sd)


def change_every_default(monkeypatch):
    """Scale by 1.5 every constant that affects model selection, densities or diagnostics."""
    model_prefixes = (
        "defaults",
        "search",
        "model.likelihoods",
        "model.contamination",
        "model.initial_fit",
    )
    diagnostic_prefixes = ("results.checks", "results.verdict", "inference.samplers.draws")
    importlib.import_module("bayesrobust.api.functions")  # imports the modules to be patched
    for prefix in model_prefixes + diagnostic_prefixes:
        importlib.import_module(f"bayesrobust.{prefix}")  # fails if a prefix is out of date
    changed_count = 0
    for name, module in list(sys.modules.items()):
        if name.removeprefix("bayesrobust.").startswith(model_prefixes + diagnostic_prefixes):
            for key, value in list(vars(module).items()):
                if key.isupper() and isinstance(value, int | float):
                    monkeypatch.setattr(module, key, type(value)(value * 1.5))
                    changed_count += 1
    assert changed_count > 20
    monkeypatch.setattr("bayesrobust.api.model_base.resolve_model", None)


def test_loaded_fit_is_independent_of_defaults(get_fit, feature, path, monkeypatch):
    fit = get_fit(feature)
    fit.save(path)
    expected, curve = kinds.collect_outputs(fit), fit.settings.curve
    change_every_default(monkeypatch)
    assert_outputs_match(br.load(path, f=curve and curve.function), expected)


@pytest.mark.parametrize("name", ["remote", "placeholders_y", "no_leverage", "series_gaussian"])
def test_format_1_fit_is_independent_of_defaults(name, monkeypatch):
    change_every_default(monkeypatch)
    assert_outputs_match(load_kind(SAVED_DIRECTORY / "format_1", name), EXPECTED_OUTPUTS[1][name])


def test_mutating_idata_does_not_affect_fit():
    fit = br.fit("y ~ x", br.datasets.load("line60"), seed=1)
    before = kinds.collect_outputs(fit)["numbers"] | {"log_posterior": None}
    for group in fit.idata.children.values():
        for variable in group.data_vars.values():
            variable.values[...] = 1
    assert kinds.collect_outputs(fit)["numbers"] | {"log_posterior": None} == before
    assert np.array_equal(fit.posterior_predictive(5)["observed_data"]["y"], fit.design.y)


def test_tilde_expands_to_home_directory(get_fit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    get_fit("leverage").save("~/fit.nc")
    assert (tmp_path / "fit.nc").exists()
    assert_same_fit(br.load("~/fit.nc"), get_fit("leverage"))


DATES = pd.date_range("2024-03-30", periods=4, name="when")
LABELS = {
    "range": pd.RangeIndex(3, 11, 2, name=7),
    "repeated text": pd.Index(["é/1", "é/1", None, "a\0b"]),
    "dates": DATES,
    "zoned": DATES.tz_localize("Europe/Oslo").as_unit("ms"),
    "durations": pd.to_timedelta([1, 5, None, 2], unit="h"),
    "periods": DATES.to_period("M"),
    "intervals": pd.interval_range(0, 4),
    "bins": pd.CategoricalIndex(pd.cut([1, 5, 2, 9], [0, 3, 6, 10, 20])),
    "ordered": pd.CategoricalIndex([*"bab", None], list("cba"), ordered=True),
    "nullable": pd.Index([True, None, False, True], dtype="boolean"),
    "nullable integers": pd.Index([2**60 + 1, None, 3, 4], dtype="Int64"),
    "arrow": pd.Index([1.5, None, 3, 4], dtype="float64[pyarrow]"),
    "mixed": pd.Index([1, ("a", 2.5), datetime.date(2024, 1, 2), Decimal("1.10")]),
    "levels": pd.MultiIndex.from_arrays([["b", "a", None, "a"], DATES], names=[None, ("t", 1)]),
}


@pytest.mark.parametrize("index", LABELS.values(), ids=LABELS)
def test_table_round_trips_dtypes_and_labels(index):
    table = pd.DataFrame(
        {"a/b `é`": index.get_level_values(index.nlevels - 1).array, "": 1.0}, index=index
    )
    restored = decode_table(archive._unpack_archive(archive._pack_archive(encode_table(table))))
    assert_frame_equal(restored, table, check_exact=True, check_index_type=True)


def test_unusual_names_and_group_labels_round_trip(get_fit, path):
    table = get_fit("series").design.table
    data = pd.DataFrame({"km/h": table.x, "y é": table.y, "day": table.t.array[np.arange(48) % 6]})
    data.index = pd.MultiIndex.from_arrays([["a", "b"] * 24, table.t])
    data.iloc[3, 0] = np.nan
    fit = br.fit("`y é` ~ `km/h`", data, "gaussian", group="day", seed=2**70)
    fit.save(path)
    assert_same_fit(br.load(path), fit)


def test_load_requires_matching_context(path):
    context = {"bend": np.sqrt, "k": 2.0}
    data = br.datasets.load("stars")
    fit = br.fit("I(log_light * k) ~ bend(log_te)", data, "gaussian", context=context, seed=1)
    fit.save(path)
    assert_same_fit(br.load(path, context=context), fit)
    with pytest.raises(br.InputError, match=r"context=\{'bend': \.\.\., 'k': \.\.\.\}"):
        br.load(path)
    for wrong in ({"bend": np.log}, {"k": 2.1}):
        with pytest.raises(br.InputError, match="context holds the same bend, k"):
            br.load(path, context=context | wrong)
    with pytest.raises(br.InputError, match="f is for fits of curves"):
        br.load(path, context=context, f=np.sqrt)


def test_load_requires_matching_curve_function(get_fit, path):
    get_fit("curve").save(path)
    with pytest.raises(br.InputError, match=r"_evaluate_power\(x, a, b\).*f=_evaluate_power"):
        br.load(path)
    for wrong in (lambda x, a, b: a * x**b + 1e-4, lambda x, a, b: np.ones(3)):
        with pytest.raises(br.InputError, match="f is the function that was fitted"):
            br.load(path, f=wrong)


@pytest.mark.parametrize("location", ["formula", "sigma", "column"])
def test_load_executes_no_code_from_file(get_fit, path, location):
    marker = path.with_name("marker")
    call = f"I(x.to_csv({str(marker)!r}))"
    fit = get_fit("curve" if location == "column" else "scatter")
    fit.save(path)
    changes = {
        "formula": lambda state: state.update(formula=f"y ~ {call}"),
        "sigma": lambda state: state["options"].update(sigma=f"~ {call}"),
        "column": lambda state: state["table"]["columns"].append(
            [f"x` + {call} + `x", state["table"]["columns"][0][1]]
        ),
    }
    modify_saved_state(path, changes[location])
    curve = fit.settings.curve
    with pytest.raises(br.InputError, match=r"could run code|holds a backtick"):
        br.load(path, f=curve and curve.function)
    assert not marker.exists()


def test_invalid_file_raises_input_error(path):
    content = (SAVED_DIRECTORY / "format_1.nc").read_bytes()
    with h5py.File(SAVED_DIRECTORY / "format_1.nc") as file:
        offsets = [
            file[name].id.get_offset() + 200 for name in ("posterior/beta", "bayesrobust/archive")
        ]
    flipped = [
        content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for offset in offsets
    ]
    with pytest.raises(br.InputError, match="no file"):
        br.load(path)
    for invalid_content in (b"", b"x,y\n1,2\n", content[: len(content) // 2], *flipped):
        path.write_bytes(invalid_content)
        with pytest.raises(br.InputError, match="damaged"):
            br.load(path)
    path.write_bytes(content)
    modify_saved_state(path, lambda state: state.pop("derived"))
    with pytest.raises(br.InputError, match="damaged"):
        br.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["bayesrobust_format_version"] = 6
    with pytest.raises(br.InputError, match=r"version 6.*Upgrade"):
        br.load(path)
    xr.Dataset({"a": ("b", [1.0])}).to_netcdf(path)
    with pytest.raises(br.InputError, match="not a saved bayesrobust fit"):
        br.load(path)


def test_failed_save_preserves_existing_file(get_fit, path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(br.InputError, match="No space left"):
        get_fit("leverage").save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"
