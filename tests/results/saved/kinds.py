"""Reference files for a file format: a small fit of every kind, and its expected outputs.

    python -m tests.results.saved.kinds OUTPUT_DIRECTORY

writes them with the installed release. Once a format has been released, keep its files as they are:
later releases must open those files and give the same outputs.
"""

import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from scipy.special import logsumexp

import bayesrobust as br
from bayesrobust.numerics.importance import compute_psis_weights
from bayesrobust.results.refit import compute_pointwise_log_likelihood


def power(x, a, b):
    return a * x**b


def _build_table(n=48):
    rng = np.random.default_rng(0)
    x, z, rows = rng.uniform(1, 5, n), rng.normal(size=n), np.arange(n)
    y = 1 + 2 * x + 0.5 * z + rng.normal(0, 0.3, n) + 0.5 * rng.normal(size=6)[rows % 6]
    y[::8] += [5, -6, 4, 7, -9, 5.5]
    limit = np.select([rows % 11 == 5, rows % 11 == 7], [-1, 1], 0)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "y": y,
            "e": rng.uniform(0.2, 0.6, n),
            "site": np.resize(list("abcdef"), n),
            "limit": limit,
            "t": np.cumsum(rng.integers(1, 3, n)),
            "good": rows % 16 == 1,
        }
    )


def _build_skewed_table(row_count=150):
    """Skewed, heteroscedastic noise about a mean that is not quite linear, and other responses."""
    rng = np.random.default_rng(1)
    x, site = rng.uniform(1, 5, row_count), np.arange(row_count) % 10
    mean = np.exp(0.4 * x + 0.3 * rng.normal(size=10)[site])
    return pd.DataFrame({"x": x, "site": site, "trials": 12}).assign(
        y=mean * rng.gamma(3, 1 / 3, row_count),
        count=rng.poisson(mean) + 200 * (np.arange(row_count) < 3),
        successes=rng.binomial(12, mean / (4 + mean)),
        answer=np.where(rng.random(row_count) < mean / (4 + mean), "yes", "no"),
    )


def _list_format_2_kinds():
    """Return the arguments of the fits that format 1 cannot represent."""
    data, skewed = _build_table(), {"data": _build_skewed_table()}
    linear = {"formula": "y ~ x + z", "data": data}
    curve = {"f": power, "x": "x", "y": "y", "data": data, "p0": {"a": 2.0, "b": 1.0}}
    return {
        "skewed": skewed | {"formula": "y ~ x"},
        "skewed_priors": skewed | {"formula": "y ~ x", "priors": {"x": (1, 0.5)}},
        "skewed_groups": skewed | {"formula": "y ~ x + (1|site)"},
        "textbook": linear | {"likelihood": br.Mixture(inliers="normal")},
        "correlated_effects": linear | {"formula": "y ~ x + z + (x|site) + (1|good)"},
        "smooth": linear | {"formula": "y ~ s(x, k=6) + z"},
        "weights": linear | {"formula": "y ~ x + offset(0.5 * z)", "weights": "e"},
        "unequal_bars": linear | {"yerr": ("e", 0.3)},
        "curve_formulas": curve | {"formulas": {"a": "z + (1|site)"}},
        "curve_xerr": curve | {"xerr": 0.1},
        "bernoulli": skewed | {"formula": "answer ~ x"},
        "bernoulli_plain": skewed
        | {"formula": "answer ~ x", "likelihood": "plain", "link": "probit"},
        "binomial": skewed | {"formula": "successes ~ x", "trials": "trials"},
        "poisson": skewed | {"formula": "count ~ x", "family": "poisson"},
        "poisson_groups": skewed | {"formula": "count ~ x + (1|site)", "family": "poisson"},
        "negativebinomial": skewed | {"formula": "count ~ x", "family": "negativebinomial"},
        "gamma": skewed | {"formula": "y ~ x", "family": "gamma"},
    }


def _list_kinds():
    """Return the arguments of each fit by file name. Released files fix those names."""
    data, stars = _build_table(), br.datasets.load("stars")
    linear = {"formula": "y ~ x + z", "data": data}
    stars_model = {"formula": "log_light ~ log_te", "data": stars}
    error_bars = {"formula": "y ~ x", "yerr": "e", "scatter": False, "priors": "flat"}
    curve = {"f": power, "x": data.x, "y": data.y, "p0": {"a": 2.0, "b": 1.0}}
    rare = data.assign(kind=["rare"] + ["usual"] * 47, twice=2 * data.x)
    return {
        "remote": stars_model,
        "remote_clusters": {"formula": "Y ~ .", "data": br.datasets.load("hbk")},
        "no_leverage": stars_model | {"likelihood": br.Mixture(leverage=False)},
        "placeholders_y": linear
        | {"data": data.assign(y=data.y.mask(data.index % 12 == 3, -999999))},
        "placeholder_x": linear | {"data": data.assign(x=data.x.mask(data.index == 3, -999999))},
        "groups": linear | {"group": "site", "group_slopes": "x"},
        "groups_gaussian": linear | {"group": "site", "likelihood": "gaussian"},
        "xerr": linear | {"yerr": "e", "xerr": {"x": 0.1, "z": 0.2}, "xy_corr": {"x": 0.3}},
        "xerr_student": linear | {"xerr": {"x": 0.1}, "likelihood": br.StudentT(4)},
        "limits": linear | {"censored": "limit", "trusted": "good"},
        "sigma": linear | {"sigma": "~ x"},
        "series": linear | {"autocorrelation": "t"},
        "series_gaussian": linear | {"autocorrelation": True, "likelihood": "gaussian"},
        "curve": curve | {"bounds": {"a": (0, None)}},
        "curve_gaussian": curve | {"yerr": data.e, "likelihood": "gaussian"},
        "gaussian_flat": linear | {"likelihood": "gaussian", "priors": "flat", "yerr": "e"},
        "student_t": stars_model | {"likelihood": "student_t"},
        "normal": linear | {"likelihood": br.Mixture("normal")},
        "uniform": linear | {"likelihood": br.Mixture("uniform")},
        "background": linear | {"likelihood": br.Mixture("background")},
        "two_stories": error_bars
        | {"data": br.datasets.load("two_lines"), "likelihood": "nuisance"},
        "nuisance_explicit": error_bars
        | {"data": br.datasets.load("line20"), "likelihood": br.Nuisance(marginalize=False)},
        "priors": linear | {"priors": {"x": br.Prior("Normal", mu=2, sigma=1, lower=0)}},
        "collinear": {"formula": "y ~ x + twice + kind", "data": rare},
        "ties": {"formula": "y ~ x", "data": data.assign(y=(data.y / 4).round().clip(lower=2))},
        "few_rows": linear | {"data": data[1:9]},
        "methods": linear | {"formula": "y ~ I(x.fillna(0).pow(2)) + np.digitize(z, [-1, 0, 1])"},
    } | _list_format_2_kinds()


def _compute_psis_elpd(fit):
    """Compute the pointwise elpd within the saved model, as `loo` did in formats 1 to 3."""
    rows = np.arange(fit.design.n)
    log_likelihood = compute_pointwise_log_likelihood(fit.posterior, fit.theta, rows)
    efficiency = min(1.0, fit.trace.ess.mean() / len(fit.theta))
    log_weights = compute_psis_weights(-log_likelihood, efficiency)[0]
    return fit.design.to_row_series(logsumexp(log_likelihood + log_weights, axis=1), "elpd")


def collect_outputs(fit):
    """Collect the user-visible numbers and text of ``fit``, in the layout of shown.json."""
    new = fit.design.table.iloc[:6]
    if "group" in fit.design.options:
        new = new.assign(site=[*new.site[:5], "new"])
    diagnostics, point = fit.diagnostics, fit.draws[0]
    numbers = {
        "summary": fit.summary(),
        "probability": fit.outlier_probability,
        "residuals": fit.residuals,
        "modes": fit.modes.drop(columns="rejected"),
        "elpd": _compute_psis_elpd(fit),
        "log_posterior": fit.model.log_posterior(point),
        "serial_correlation": diagnostics.serial_correlation,
    }
    if fit.spec.likelihood.is_additive:
        numbers["scatter"] = fit.scatter(new)
    if fit.spec.groups:
        factor = fit.design.groups[0].name
        numbers["group_effects"] = fit.group_effects(factor)
    numbers |= {kind: fit.predict(new, kind) for kind in ("mean", "inlier", "any")}
    return {
        "numbers": {name: np.asarray(value, float).tolist() for name, value in numbers.items()},
        "words": {
            "labels": fit.summary().index.tolist(),
            "verdict": [diagnostics.headline, *diagnostics.messages],
            "priors": fit.model.priors,
        },
    }


def main(output_directory):
    expected = {}
    for name, options in _list_kinds().items():
        fit = (br.fit_curve if "f" in options else br.fit)(**options, draws=300, chains=2, seed=1)
        fit.save(path := output_directory / f"{name}.nc")
        _drop_log_likelihood(path)
        expected[name] = collect_outputs(fit)
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in expected.items())
    (output_directory / "shown.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _drop_log_likelihood(path):
    """Remove the log_likelihood group: it is most of a small file, and large fits omit it too."""
    with (
        h5py.File(path) as source,
        h5py.File(temporary_path := path.with_suffix(".lean"), "w") as file,
    ):
        file.attrs.update(source.attrs)
        for group in set(source) - {"log_likelihood"}:
            source.copy(group, file)
    temporary_path.replace(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
