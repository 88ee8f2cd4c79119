"""PyMC's own tools on `to_pymc()`, for each model of the conformance suite.

    python -m benchmarks.pymc_workflow [--output FILE] [substring ...]

Plain `pm.sample` is compared with the summary, in Monte Carlo standard errors of the difference.
With an output file, each result is appended as a line of JSON, and a later run skips those models.
Compiling takes 20 to 100 s for each model.
"""

import argparse
import json
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

import bayesrobust as br
from tests.model.test_conformance import CASES, INTERPRETED_MODE, build_model

_OPTIONS = {"progressbar": False, "compile_kwargs": {"mode": INTERPRETED_MODE}}


def run_predictive_workflow(fit, model):
    """Run both predictive samplers, `compute_log_likelihood` and `set_data` on `fit.idata`.

    Return the largest difference between PyMC's pointwise log likelihood and that of the fit.
    """
    tree = fit.idata.isel(draw=slice(4), missing_dims="ignore")
    assert {variable.name for variable in model.free_RVs} <= set(tree["posterior"])
    pointwise = pm.compute_log_likelihood(tree, model=model, extend_inferencedata=False, **_OPTIONS)
    # PyMC holds a family's weights= in a potential.
    expected = tree["log_likelihood"]["y"] / fit.posterior.precision_weights
    errors = [
        actual.to_numpy() - expected.sel(row=actual[actual.dims[-1]]).to_numpy()
        for name, actual in pointwise.items()
        if name.startswith("y")
    ]
    with model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The effect of Potentials")  # a family's weights=
        pm.sample_prior_predictive(3, random_seed=1, compile_kwargs=_OPTIONS["compile_kwargs"])
        pm.set_data({data.name: data.get_value() for data in model.data_vars})
        replicates = pm.sample_posterior_predictive(tree, random_seed=1, **_OPTIONS)
    assert all(np.isfinite(y).all() for y in replicates["posterior_predictive"].values())
    return max(float(np.abs(error).max()) for error in errors)


def compare_with_summary(fit, trace):
    """Return the largest z-scores of the differences in the listed parameters' means and sds."""
    parameters = [p for p in fit.spec.layout.parameters if p.is_listed]
    names = [name for parameter in parameters for name in parameter.variable_names]
    ours, theirs = (az.summary(tree, names, round_to="none") for tree in (fit.idata, trace))
    theirs, z_scores = theirs.loc[ours.index], {}
    for name in ("mean", "sd"):
        errors = np.hypot(ours[f"mcse_{name}"], theirs[f"mcse_{name}"])
        z = (ours[name] - theirs[name]).abs() / errors
        z_scores |= {f"{name} z": round(z.max(), 1), f"{name} term": z.idxmax()}
    shift = ((ours["mean"] - theirs["mean"]).abs() / ours["sd"]).max()
    return z_scores | {"shift in sds": round(shift, 2), "r_hat": round(theirs["r_hat"].max(), 3)}


def measure_case(case):
    fit = build_model(*case).sample(seed=1, progress=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fit.model.to_pymc()
    trace = pm.sample(chains=4, cores=1, model=model, random_seed=1, progressbar=False, quiet=True)
    return compare_with_summary(fit, trace) | {
        "divergences": int(trace["sample_stats"]["diverging"].sum()),
        "warned": any(warning.category is br.ConvergenceWarning for warning in caught),
        "log likelihood error": run_predictive_workflow(fit, model),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path)
    parser.add_argument("substrings", nargs="*", default=[""])
    arguments = parser.parse_args()
    output = arguments.output
    lines = output.read_text().splitlines() if output and output.exists() else []
    finished = {json.loads(line)["model"] for line in lines}
    for case in CASES:
        name = ", ".join(case)
        if name in finished or not any(text in name for text in arguments.substrings):
            continue
        print(line := json.dumps({"model": name} | measure_case(case)), flush=True)
        if output:
            with output.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
