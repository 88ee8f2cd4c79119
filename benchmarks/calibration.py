"""Simulation-based calibration (SBC) of every likelihood, and calibration of outlier probabilities.

    python -m benchmarks.calibration

SBC draws parameters and data from the PyMC model's prior, and fits the data with the default
sampler. If the sampler is correct, the rank of each true value among the posterior draws is uniform
(Talts et al. 2018). SBC holds the spec fixed, whereas the study of outlier probabilities runs the
complete default fit. The exit status is 1 if a check fails.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from joblib import Parallel, delayed
from pytensor.compile.mode import Mode
from scipy import stats

import bayesrobust as br
from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import build_design
from benchmarks.generators import SCENARIOS, simulate_scenario

FAMILYWISE_ERROR_RATE = 0.05  # of all uniformity tests, with a Bonferroni correction
MAX_CALIBRATION_ERROR = 0.1  # between a bin's mean probability and its true outlier fraction
PROBABILITY_BIN_EDGES = [0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1]

ROW_COUNT, LEVERAGE_ROW_COUNT = 40, 6
X = np.r_[np.linspace(-2, 2, ROW_COUNT - LEVERAGE_ROW_COUNT), np.linspace(7, 8, LEVERAGE_ROW_COUNT)]

LINEAR_PRIORS = {"Intercept": (0, 2), "x": (0, 1), "sigma": br.Prior("LogNormal", mu=0, sigma=0.4)}
FRACTION_PRIOR = {"outlier_share": br.Prior("Beta", alpha=2, beta=10)}
OUTLIER_PRIORS = FRACTION_PRIOR | {"outlier_scale": br.Prior("LogNormal", mu=1.5, sigma=0.5)}
# An explicit prior keeps the inliers' shape parameter in the spec.
TAIL_PRIOR = {"tail": br.Prior("Beta", alpha=1, beta=3)}
build_basic_mixture = partial(br.Mixture, leverage=False, inliers="normal")
# Name: (likelihood, priors).
MODELS = {
    "gaussian": (br.Gaussian(), LINEAR_PRIORS),
    "student_t": (br.StudentT(), LINEAR_PRIORS),
    "nuisance": (br.Nuisance(sigma_b=50), LINEAR_PRIORS),
    "default: flexible inliers, background outliers and a cluster": (
        br.Mixture(),
        LINEAR_PRIORS | FRACTION_PRIOR | TAIL_PRIOR,
    ),
    "two-component, wide": (build_basic_mixture(), LINEAR_PRIORS | OUTLIER_PRIORS),
    "two-component, normal": (build_basic_mixture("normal"), LINEAR_PRIORS | OUTLIER_PRIORS),
    "two-component, uniform": (
        build_basic_mixture("uniform", bounds=(-30, 30)),
        LINEAR_PRIORS | FRACTION_PRIOR,
    ),
    "two-component, background": (
        build_basic_mixture("background"),
        LINEAR_PRIORS | OUTLIER_PRIORS | {"outlier_mean": (0, 5)},
    ),
}

GROUP_SD_PRIOR = br.Prior("LogNormal", mu=-0.3, sigma=0.5)
CROSSED_PRIORS = dict.fromkeys(["sd(Intercept|a)", "sd(Intercept|b)"], GROUP_SD_PRIOR)
CORRELATED_PRIORS = dict.fromkeys(["sd(Intercept|a)", "sd(x|a)"], GROUP_SD_PRIOR)
GLM_PRIORS = {"Intercept": (1, 0.5), "x": (0, 0.5)} | FRACTION_PRIOR
DISPERSION_PRIOR = br.Prior("LogNormal", mu=2, sigma=0.7)
GLM_MIXTURE = br.Mixture(leverage=False)
# Mixed models and GLMs. Name: (formula, likelihood, priors, other options of br.Model).
EXTENDED_MODELS = {
    "crossed effects": (
        "y ~ x + (1|a) + (1|b)",
        build_basic_mixture("normal"),
        LINEAR_PRIORS | CROSSED_PRIORS | OUTLIER_PRIORS,
        {},
    ),
    "correlated effects": (
        "y ~ x + (x|a)",
        build_basic_mixture("normal"),
        LINEAR_PRIORS | CORRELATED_PRIORS | OUTLIER_PRIORS,
        {},
    ),
    "bernoulli": ("success ~ x", GLM_MIXTURE, GLM_PRIORS, {}),
    "binomial": (
        "count ~ x",
        GLM_MIXTURE,
        GLM_PRIORS | {"kappa": DISPERSION_PRIOR},
        {"trials": "n"},
    ),
    **{
        name: ("count ~ x", GLM_MIXTURE, GLM_PRIORS | {"alpha": DISPERSION_PRIOR}, {})
        for name in ("poisson", "negativebinomial", "gamma")
    },
}


def _compute_uniformity_p_values(model, compute_ranks, replicate_count, job_count):
    """Run SBC on draws from the prior of `model`, and return a p-value for each parameter.

    `compute_ranks(y, truth, seed)` returns the fraction of posterior draws below each true value.
    The p-values are from a Kolmogorov-Smirnov test of these fractions against Uniform(0, 1).
    """
    pymc_model = model.to_pymc()
    variables = [*pymc_model.free_RVs, pymc_model["y"]]
    *parameters, responses = pm.draw(
        variables, replicate_count, random_seed=1, mode=Mode("py", optimizer=None)
    )
    ranks = Parallel(job_count)(
        delayed(compute_ranks)(y, truth, seed)
        for seed, (y, truth) in enumerate(zip(responses, np.column_stack(parameters), strict=True))
    )
    return pd.Series(stats.kstest(ranks, "uniform", axis=0).pvalue, model.parameter_names)


def build_template_model(name):
    """Build `MODELS[name]` on fixed synthetic data. Every replicate reuses its spec."""
    likelihood, priors = MODELS[name]
    y = 1.4 * np.cos(7 * np.arange(ROW_COUNT)) + 40 * (X > 5)
    return br.Model("y ~ x", {"x": X, "y": y}, likelihood, priors=priors)


def _compute_ranks(template, y, truth, seed):
    data = {"x": X, "y": y}
    posterior = Posterior(build_design("y ~ x", data), template.spec)
    model = br.Model.from_spec(posterior, template.settings, template.search)
    # The template's starting points are for other data, so compute new ones.
    low_leverage_data = pd.DataFrame(data)[:-LEVERAGE_ROW_COUNT]
    starts = [
        br.estimate("y ~ x", rows, method)
        for rows in (data, low_leverage_data)
        for method in ("ols", "mm")
    ]
    draws = model.sample(seed=seed, start=starts, progress=False).trace.constrained_draws
    return np.mean(draws < truth, axis=(0, 1))


def run_sbc(name, replicate_count, job_count=1):
    """Run SBC for `MODELS[name]`, and return the uniformity p-value of each parameter."""
    template = build_template_model(name)
    compute_ranks = partial(_compute_ranks, template)
    return _compute_uniformity_p_values(template, compute_ranks, replicate_count, job_count)


def _build_extended_data():
    rng = np.random.default_rng(0)
    rows = np.arange(60)
    data = pd.DataFrame({"x": rng.normal(size=60), "a": rows % 10, "b": rows // 10, "n": 12})
    return data.assign(y=rng.normal(size=60), count=rng.integers(1, 9, 60), success=rows % 2)


def _build_extended_model(name, data):
    formula, likelihood, priors, options = EXTENDED_MODELS[name]
    family = "gaussian" if "effects" in name else name
    return br.Model(formula, data, likelihood, priors=priors, family=family, **options)


def _compute_extended_ranks(name, template_spec, y, truth, seed):
    response_name = EXTENDED_MODELS[name][0].split()[0]
    model = _build_extended_model(name, _build_extended_data().assign(**{response_name: y}))
    terms = [
        replace(term, population=replace(term.population, outliers=template.population.outliers))
        for term, template in zip(model.spec.terms, template_spec.terms, strict=True)
    ]
    spec = replace(model.spec, terms=tuple(terms), contamination=template_spec.contamination)
    posterior = Posterior(model.posterior.design, spec)
    trace = br.Model.from_spec(posterior, model.settings, model.search).run(seed=seed).trace
    return np.mean(trace.constrained_draws < truth, axis=(0, 1))


def run_extended_sbc(name, replicate_count, job_count=1):
    """Run SBC for `EXTENDED_MODELS[name]`, holding only the outlier densities fixed."""
    template = _build_extended_model(name, _build_extended_data())
    compute_ranks = partial(_compute_extended_ranks, name, template.spec)
    return _compute_uniformity_p_values(template, compute_ranks, replicate_count, job_count)


def simulate_overlapping_cases(seed):
    """Simulate clean data, and outliers of several fractions and scales that overlap inliers."""
    cases = [simulate_scenario(kind, 200, 4, seed) for kind in SCENARIOS if "uniform" in kind]
    fractions_and_sds = [(0, 0), (0.05, 20), (0.1, 10), (0.2, 8), (0.3, 15)]
    for index, (outlier_fraction, outlier_sd) in enumerate(fractions_and_sds):
        case = simulate_scenario("clean", 200, 4, 5 * seed + index)
        rng = np.random.default_rng([seed, index])
        is_outlier = rng.random(200) < outlier_fraction
        outlier_y = case.X @ case.coefficients + rng.normal(0, outlier_sd, 200)
        y = np.where(is_outlier, outlier_y, case.data.y)
        cases.append(replace(case, data=case.data.assign(y=y), is_outlier=is_outlier))
    return cases


def simulate_separated_cases(seed):
    """Simulate outliers well separated from the inliers, so that ambiguous rows are inliers."""
    return [simulate_scenario(kind, 200, 4, seed) for kind in SCENARIOS[5:]]


def _compute_outlier_probabilities(case, seed):
    fit = br.fit(case.formula, case.data, seed=seed, progress=False)
    return pd.DataFrame({"probability": fit.outlier_probability, "is_outlier": case.is_outlier})


def compute_reliability_table(simulate_cases, seed_count, job_count=1):
    """Bin rows by outlier probability; return each bin's size, mean and true outlier fraction."""
    cases = [case for seed in range(seed_count) for case in simulate_cases(seed)]
    tasks = (delayed(_compute_outlier_probabilities)(case, seed) for seed, case in enumerate(cases))
    rows = pd.concat(Parallel(job_count)(tasks))
    bins = pd.cut(rows["probability"], PROBABILITY_BIN_EDGES, include_lowest=True)
    return rows.groupby(bins.to_numpy(), observed=True).agg(
        rows=("probability", "size"),
        mean_probability=("probability", "mean"),
        outlier_fraction=("is_outlier", "mean"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=500)
    replicate_count = parser.parse_args().replicates
    p_values = {name: run_sbc(name, replicate_count, -1) for name in MODELS}
    p_values |= {name: run_extended_sbc(name, replicate_count, -1) for name in EXTENDED_MODELS}
    threshold = FAMILYWISE_ERROR_RATE / sum(map(len, p_values.values()))
    print(f"| likelihood | parameters | min p-value (fails below {threshold:.4f}) |\n|---|---|---|")
    for name, p in p_values.items():
        print(f"| {name} | {len(p)} | {p.min():.3f} |")
    table = compute_reliability_table(simulate_overlapping_cases, replicate_count * 3 // 10, -1)
    separated_table = compute_reliability_table(simulate_separated_cases, replicate_count // 10, -1)
    print(table.round(3), separated_table.round(3), sep="\n")
    is_calibrated = (
        np.abs(table["mean_probability"] - table["outlier_fraction"]).max() < MAX_CALIBRATION_ERROR
    )
    return 0 if is_calibrated and all(p.min() > threshold for p in p_values.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
