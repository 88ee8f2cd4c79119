"""Minimum ESS per second, compared with PyMC and nutpie, Bambi, JAGS and the classic emcee model.

    python -m benchmarks.speed [--data DIRECTORY] [WORD ...]

DIRECTORY contains ercot_uri.csv and diamonds.csv. The words select benchmarks by name. Every
package may use two cores. Imports are not timed, and the peers' compilation caches are warm. The
time for bayesrobust is end to end, including the summary and the outlier probabilities. A peer
whose posterior differs is excluded from the speedups.
"""

import argparse
import shutil
import time
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

import bayesrobust as br
from bayesrobust.numerics.robust_distances import compute_robust_distances
from benchmarks import features, peers

URI_FORMULA = "load ~ T + I(T**2) + I(T**3) + C(hour) + C(dow) + C(hour):T + C(hour):I(T**2)"
DIAMONDS_FORMULA = "log(price) ~ log(carat) + cut + color + clarity"
# Tolerances for two posteriors to match.
MAX_MEAN_DIFFERENCE = 0.75  # root mean square over the coefficients, in posterior sds
MIN_SD_RATIO, MAX_SD_RATIO = 0.75, 1.33  # median over the coefficients


def time_bayesrobust(run_fit, repeat_count=5):
    """Time `run_fit` with `repeat_count` seeds; return the run with the median ESS per second."""
    runs = []
    for seed in range(repeat_count):
        start_time = time.perf_counter()
        fit = run_fit(seed=seed, progress=False)
        fit.summary(), fit.outlier_probability
        seconds = time.perf_counter() - start_time
        posterior = fit.idata.posterior.to_dataset()
        beta = posterior["beta"].to_numpy().reshape(-1, len(fit.params))
        runs.append(peers.TimedRun(beta, peers.compute_min_ess(posterior), seconds))
    return sorted(runs, key=lambda run: run.ess_per_second)[repeat_count // 2]


def is_posterior_close(reference, run):
    """Compare the coefficients' posteriors, with tolerance for different outlier densities."""
    sd = reference.coefficients.std(axis=0)
    z = (reference.coefficients.mean(axis=0) - run.coefficients.mean(axis=0)) / sd
    sd_ratio = np.median(run.coefficients.std(axis=0) / sd)
    return np.sqrt(np.mean(z**2)) < MAX_MEAN_DIFFERENCE and MIN_SD_RATIO < sd_ratio < MAX_SD_RATIO


def report_speedups(name, run, peer_runs, references=None):
    """Print a table row with the speedups of `run` over the fastest peer whose posterior matches.

    `references` maps a peer's name to a bayesrobust run of that peer's model. The posterior of a
    peer without an entry is compared with that of `run`.
    """
    rate, references = run.ess_per_second, references or {}
    cells, matching_runs = [], []
    for peer_name, peer_run in peer_runs.items():
        cell = f"{peer_name} {peer_run.ess_per_second:,.1f}"
        if is_posterior_close(references.get(peer_name, run), peer_run):
            matching_runs.append(peer_run)
        else:
            cell += " (posterior differs)"
        cells.append(cell)
    total_speedup = min((rate * peer.seconds / peer.ess for peer in matching_runs), default=None)
    sampling_speedup = min(
        (
            rate * peer.sampling_seconds / peer.ess
            for peer in matching_runs
            if peer.sampling_seconds
        ),
        default=None,
    )
    speedups = " | ".join(f"{s:,.1f}x" if s else "" for s in (total_speedup, sampling_speedup))
    print(
        f"| {name} | {run.seconds:.3f} | {rate:,.0f} | {'; '.join(cells)} | {speedups} |",
        flush=True,
    )


def report_rates(name, run, peer_run):
    """Print a table row: seconds and ESS per second of both runs, and the ratio of the rates."""
    rate, peer_rate = run.ess_per_second, peer_run.ess_per_second
    cells = f"{run.seconds:.2f} | {rate:,.0f} | {peer_run.seconds:.1f} | {peer_rate:,.1f}"
    print(f"| {name} | {cells} | {rate / peer_rate:.1f}x |", flush=True)


def benchmark_regression(name, formula, data, leverage_rows=None):
    """Time bayesrobust and each available peer, print the table row, and return the peers' runs."""
    run_fit = partial(br.fit, formula, data)
    is_large = len(data) > 10_000
    chains = 2 if is_large else 4
    run = time_bayesrobust(run_fit, 3 if is_large else 9)
    model = br.Model(formula, data)
    design = model.posterior.design
    X, y, start = design.X, design.y, None
    normal_inlier_run = time_bayesrobust(partial(run_fit, br.Mixture(inliers="normal")), 1)
    references = {"nutpie": normal_inlier_run, "JAGS": normal_inlier_run}
    if leverage_rows is not None:
        # From other starting points, NUTS converges to the mode that fits the leverage points.
        beta = model.map().params.to_numpy()
        start = {
            "standardized_beta": np.r_[X.mean(axis=0) @ beta, beta[1:] * X[:, 1:].std(axis=0)],
            "sigma": 2.0,
            "cluster_offset": -15.0,
        }
    build_model = partial(peers.build_regression_model, X, y, leverage_rows)
    peer_runs = {"nutpie": peers.time_nutpie(build_model, chains, start)}
    if find_spec("bambi") and leverage_rows is None:
        peer_runs["Bambi"] = peers.time_bambi(formula, data, chains)
        references["Bambi"] = time_bayesrobust(partial(run_fit, "student_t"), 1)
    if shutil.which("jags") and shutil.which("Rscript") and leverage_rows is None and not is_large:
        peer_runs["JAGS"] = peers.time_jags(X, y)
    report_speedups(name, run, peer_runs, references)
    return peer_runs


def benchmark_simulated(name, n, column_count):
    rng = np.random.default_rng([2027, n, column_count])
    x = rng.normal(size=(n, column_count - 1))
    mean = 1 + x @ rng.normal(size=column_count - 1)
    y = mean + rng.normal(size=n) * np.where(rng.random(n) < 0.1, 10, 1)
    data = pd.DataFrame(x).add_prefix("x")
    benchmark_regression(name, "y ~ " + " + ".join(data.columns), data.assign(y=y))


def benchmark_uri(name, path):
    data = pd.read_csv(path).assign(
        load=lambda d: d.load_mw / 1000, T=lambda d: (d.temp_f - 60) / 20
    )
    leverage_rows = compute_robust_distances(data[["T"]].to_numpy()).row_indices
    is_cold = data["T"].to_numpy()[leverage_rows] < 0
    benchmark_regression(name, URI_FORMULA, data, leverage_rows[is_cold])


def benchmark_diamonds(name, path):
    data = pd.read_csv(path)
    peer_runs = benchmark_regression(name, DIAMONDS_FORMULA, data)
    if "Bambi" not in peer_runs:
        return
    bambi_runs = {"Bambi": peer_runs["Bambi"]}
    run_fit = partial(br.fit, DIAMONDS_FORMULA, data, sampler="pymc")
    # Warm the compilation caches.
    br.fit(DIAMONDS_FORMULA, data[::200], "student_t", sampler="pymc", progress=False)
    student_t_run = time_bayesrobust(partial(run_fit, "student_t"), 1)
    report_speedups(f'{name}, `sampler="pymc"`, Student-t', student_t_run, bambi_runs)
    report_speedups(
        f'{name}, `sampler="pymc"`, default likelihood',
        time_bayesrobust(run_fit, 1),
        bambi_runs,
        {"Bambi": student_t_run},
    )


def benchmark_line20(name):
    data = br.datasets.load("line20")
    run_fit = partial(
        br.fit, "y ~ x", data, "nuisance", yerr="e", scatter=False, priors="flat", sampler="emcee"
    )
    run = time_bayesrobust(run_fit)
    report_speedups(name, run, {"classic emcee model": peers.time_classic_emcee(data)})


def benchmark_feature(name, feature):
    data = features.simulate_feature_data(feature, 500, 2027)
    peer_run = peers.time_nutpie(partial(peers.build_feature_model, feature, data), 4)
    run = time_bayesrobust(partial(features.FEATURES[feature].fit, data))
    report_speedups(name, run, {"nutpie": peer_run})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    benchmarks = {
        f"n = {n:,}, {p} columns": partial(benchmark_simulated, n=n, column_count=p)
        for n, p in [(60, 2), (2000, 10), (2000, 40), (100_000, 10)]
    }
    if arguments.data:
        benchmarks["Uri"] = partial(benchmark_uri, path=arguments.data / "ercot_uri.csv")
        benchmarks["diamonds"] = partial(benchmark_diamonds, path=arguments.data / "diamonds.csv")
    benchmarks['line20, `sampler="emcee"`'] = benchmark_line20
    for feature in features.FEATURES:
        benchmarks[f"{feature}, n = 500"] = partial(benchmark_feature, feature=feature)
    print("| benchmark | seconds | ESS/s | peers' ESS/s | end-to-end speedup | sampling speedup |")
    print("|---" * 6 + "|")
    for name, run_benchmark in benchmarks.items():
        if not arguments.words or any(word in name for word in arguments.words):
            run_benchmark(name)


if __name__ == "__main__":
    main()
