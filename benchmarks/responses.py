"""Ordinal, two-part, beta and survival families: accuracy, calibration and speed.

    python -m benchmarks.responses simulated FAMILY [SCENARIO ...] [REPLICATES]
    python -m benchmarks.responses calibration FAMILY [REPLICATES]
    python -m benchmarks.responses samplers FAMILY
    python -m benchmarks.responses speed FAMILY

Each command takes under three minutes for one family. With no family, it runs them all.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special, stats

import bayesrobust as br

FAMILIES = (
    "lognormal",
    "weibull",
    "beta",
    "cumulative",
    "hurdle_gamma",
    "hurdle_lognormal",
    "hurdle_poisson",
    "hurdle_negativebinomial",
    "zero_inflated_poisson",
    "zero_inflated_negativebinomial",
)
# The number of rows and of predictors. The last two scenarios have 5% gross errors.
SCENARIOS = {
    "clean": (300, 2),
    "small": (40, 1),
    "wide": (200, 15),
    "scattered": (300, 2),
    "leverage": (300, 2),
}
_DISPERSIONS = {
    "lognormal": ("sigma", 0.6),
    "weibull": ("alpha", 1.5),
    "beta": ("kappa", 20.0),
    "cumulative": ("threshold", np.array([-2.0, -0.5, 0.7, 2.2])),
    "gamma": ("alpha", 3.0),
    "negativebinomial": ("alpha", 3.0),
    "poisson": ("", 1.0),
}
_REPLICATE_COUNT = 100
_CALIBRATION_ROWS, _CALIBRATION_PRIOR_SD = 50, 0.5


def get_dispersion(family):
    """Return the name and the simulated value of the family's dispersion, or of its thresholds."""
    return _DISPERSIONS[family.rpartition("_")[2]]


def simulate_responses(family, eta, zero_logit, dispersion, rng):
    """Draw responses of `family` at the predictor `eta`, with SciPy's and NumPy's generators."""
    mean, base = np.exp(eta), family.rpartition("_")[2]
    if family == "beta":
        return rng.beta(dispersion * special.expit(eta), dispersion * special.expit(-eta))
    if family == "cumulative":
        return 1.0 + np.digitize(eta + rng.logistic(size=len(eta)), dispersion)
    distribution = {
        "lognormal": stats.lognorm(dispersion, scale=mean),
        "weibull": stats.weibull_min(dispersion, scale=mean),
        "gamma": stats.gamma(dispersion, scale=mean / dispersion),
        "poisson": stats.poisson(mean),
        "negativebinomial": stats.nbinom(dispersion, dispersion / (dispersion + mean)),
    }[base]
    lowest = distribution.cdf(0) if family.startswith("hurdle") else 0.0
    y = distribution.ppf(rng.uniform(lowest, 1, len(eta)))
    return y if base == family else y * (rng.random(len(eta)) > special.expit(zero_logit))


def simulate_problem(family, scenario, seed, shape=None):
    """Return a formula, a table with the column is_outlier, the fit's options and the slopes."""
    rng = np.random.default_rng([FAMILIES.index(family), list(SCENARIOS).index(scenario), seed])
    n, p = shape or SCENARIOS[scenario]
    is_outlier = np.arange(n) < (0.05 * n if scenario in ("scattered", "leverage") else 0)
    x = rng.normal(size=(n, p))
    if scenario == "leverage":
        x[is_outlier, 0] = 6 + 0.3 * x[is_outlier, 0]
    slopes = np.pad([0.5, -0.3], (0, p))[:p] * (4 if family == "cumulative" else 1)
    eta = x @ slopes + (0.0 if family in ("beta", "cumulative") else 1.5)
    y = simulate_responses(family, eta, 0.5 * x[:, 0] - 0.7, get_dispersion(family)[1], rng)
    data, options = pd.DataFrame(x).add_prefix("x"), {"family": family}
    formula = "y ~ " + " + ".join(data)
    if family == "weibull":
        limits = np.where(is_outlier, np.inf, rng.exponential(12, n))
        y, data["died"], options["event"] = np.minimum(y, limits), y < limits, "died"
    if "_" in family:
        options["zero"] = "~ x0"
    errors = _simulate_errors(family, scenario, y, eta, rng)
    data = data.assign(y=np.where(is_outlier, errors, y), is_outlier=is_outlier)
    return formula, data, options, slopes


def _simulate_errors(family, scenario, y, eta, rng):
    if family == "cumulative":  # the end of the scale that the predictor contradicts
        return np.where(eta > 0, 1.0, 5.0)
    if family == "beta":  # a proportion divided by 100
        return y / 100
    if scenario == "leverage":  # a typical positive response, beside a wrong predictor
        return rng.choice(y[(y > 0) & (y <= np.median(y[y > 0]))], len(y))
    return 100 * np.maximum(y, 1)


def measure_replicate(family, scenario, seed):
    warnings.simplefilter("ignore")
    formula, data, options, slopes = simulate_problem(family, scenario, seed)
    run_fit = partial(br.fit, formula, **options, seed=seed, progress=False)
    fit, oracle = run_fit(data), run_fit(data[~data.is_outlier], "plain")
    terms = [f"x{j}" for j in range(len(slopes))]
    summary, is_flagged = fit.summary().loc[terms], fit.outlier_probability > 0.5
    return {
        "squared_error": np.sum(np.square(summary["mean"] - slopes)),
        "oracle_squared_error": np.sum(np.square(oracle.params[terms] - slopes)),
        "coverage": np.mean((summary["lower"] < slopes) & (slopes < summary["upper"])),
        "false_positive_rate": is_flagged[~data.is_outlier].mean(),
        "detection_rate": is_flagged[data.is_outlier].mean(),
        "converged": fit.diagnostics.converged,
    }


def report_accuracy(family, scenarios, replicate_count):
    for scenario in scenarios:
        seeds = range(replicate_count)
        tasks = (delayed(measure_replicate)(family, scenario, seed) for seed in seeds)
        mean = pd.DataFrame(Parallel(-1)(tasks)).mean()
        print(
            f"{family}, {scenario}: RMSE ratio "
            f"{np.sqrt(mean.squared_error / mean.oracle_squared_error):.2f}, coverage "
            f"{mean.coverage:.1%}, inliers flagged {mean.false_positive_rate:.2%}, errors flagged "
            f"{mean.detection_rate:.0%}, converged {mean.converged:.0%}",
            flush=True,
        )


def _compute_ranks(family, seed):
    """Draw parameters from their priors, and rank them in the plain posterior of simulated data."""
    rng, sd = np.random.default_rng([FAMILIES.index(family), seed]), _CALIBRATION_PRIOR_SD
    centres = {"x": 0.0} if family == "cumulative" else {"Intercept": 1.0, "x": 0.0}
    centres |= {"zero[Intercept]": -1.0, "zero[x]": 0.0} if "_" in family else {}
    priors = {name: (centre, sd) for name, centre in centres.items()}
    truth = {name: rng.normal(centre, sd) for name, centre in centres.items()}
    name, dispersion = get_dispersion(family)
    if family == "cumulative":
        priors |= {name: (0, sd), "threshold_gap": br.Prior("LogNormal", mu=0, sigma=sd)}
        offsets = np.cumsum([0, *rng.lognormal(0, sd, 2)])
        dispersion = rng.normal(0, sd) + offsets - offsets.mean()
        truth |= {f"threshold[{k}|{k + 1}]": value for k, value in enumerate(dispersion, 1)}
    elif name:
        priors[name] = br.Prior("LogNormal", mu=np.log(dispersion), sigma=sd)
        truth[name] = dispersion = rng.lognormal(np.log(dispersion), sd)
    x = rng.normal(size=_CALIBRATION_ROWS)
    eta, zero_logit = (
        truth.get(template.format("Intercept"), 0.0) + truth.get(template.format("x"), 0.0) * x
        for template in ("{}", "zero[{}]")
    )
    y = simulate_responses(family, eta, zero_logit, dispersion, rng)
    options = {"zero": "~ x"} if "_" in family else {}
    if family == "weibull":
        y, options = np.minimum(y, 4.0), {"event": y < 4.0}
    # Selecting replicates by their data alone leaves the ranks uniform.
    if len(np.unique(y)) < 4 or (family == "beta" and not 0 < y.min() < y.max() < 1):
        return {}
    model = br.Model("y ~ x", {"x": x, "y": y}, "plain", priors=priors, family=family, **options)
    draws = pd.DataFrame(model.run(seed=seed).draws, columns=model.parameter_names)
    return {name: np.mean(draws[name] < value) for name, value in truth.items()}


def run_sbc(family, replicate_count):
    """Return each parameter's p-value for uniform ranks (Talts et al. 2018), under "plain"."""
    ranks = pd.DataFrame([_compute_ranks(family, seed) for seed in range(replicate_count)]).dropna()
    return pd.Series(stats.kstest(ranks, "uniform", axis=0).pvalue, ranks.columns)


def report_samplers(family):
    """Compare NUTS and emcee with the default sampler, on a table with scattered errors."""
    formula, data, options, _ = simulate_problem(family, "scattered", 0, (100, 1))
    model = br.Model(formula, data, **options)
    expected = model.sample(seed=1, progress=False).summary()
    for sampler in ("pymc", "emcee"):
        fit = model.sample(sampler, seed=1, progress=False)
        shift = ((fit.summary()["mean"] - expected["mean"]).abs() / expected["sd"]).max()
        print(f"{family}, {sampler}: {shift:.2f} sds, converged {fit.diagnostics.converged}")


def report_speed(family):
    """Compare the default fit with Bambi's plain one, on 1,000 rows and 5 predictors."""
    import bambi

    from benchmarks import peers, speed

    formula, data, options, _ = simulate_problem(family, "clean", 0, (1000, 5))
    run = speed.time_bayesrobust(partial(br.fit, formula, data, **options), 3)
    if family == "cumulative":
        data = data.assign(y=pd.Categorical(data.y.astype(int), ordered=True))
    if family == "weibull":
        data = data.assign(side=np.where(data.died, "none", "right"))
        formula = formula.replace("y ~", "censored(y, side) ~")
    peer_formula = bambi.Formula(formula, *(["psi ~ x0"] if "zero" in options else []))
    speed.report_rates(family, run, peers.time_bambi(peer_formula, data, 4, family=family))


def main():
    warnings.simplefilter("ignore")
    arguments = sys.argv[1:]
    scenarios = [name for name in SCENARIOS if name in arguments] or list(SCENARIOS)
    replicate_count = next((int(text) for text in arguments if text.isdigit()), _REPLICATE_COUNT)
    for family in [name for name in FAMILIES if name in arguments] or FAMILIES:
        if "simulated" in arguments:
            report_accuracy(family, scenarios, replicate_count)
        if "calibration" in arguments:
            p_values = run_sbc(family, replicate_count)
            print(f"{family}: {len(p_values)} parameters, min p-value {p_values.min():.3f}")
        if "samplers" in arguments:
            report_samplers(family)
        if "speed" in arguments:
            report_speed(family)


if __name__ == "__main__":
    main()
