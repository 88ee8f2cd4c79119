"""Speed of MM and Huber compared with R's lmrob and statsmodels' RLM; coverage of every method.

    python benchmarks/estimators.py speed      # needs Rscript with robustbase and jsonlite
    python benchmarks/estimators.py coverage

Each time is the minimum over several calls, from a DataFrame to coefficients and standard errors.
The exit status is 1 if the estimates differ from the peer's or a target is not met.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import bayesrobust as br

COLUMN_COUNT = 10
# Targets.
MIN_SPEEDUP = 2.0
MAX_DIFFERENCE_IN_SE = 0.02  # from the peer's coefficients
MIN_COVERAGE, MAX_COVERAGE = 0.92, 0.98  # of MM with a leverage cluster


def simulate_data(n: int, column_count: int, outlier_fraction: float, seed: int) -> pd.DataFrame:
    """Simulate unit slopes and noise, with one cluster of high-leverage outliers."""
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(n, column_count - 1)), rng.normal(size=n)
    y = X.sum(axis=1) + noise
    outlier_count = round(outlier_fraction * n)
    X[:outlier_count, 0] += 10
    y[:outlier_count] = noise[:outlier_count] - 20
    return pd.DataFrame(X).add_prefix("x").assign(y=y)


def time_fit(run_fit: Callable[[], tuple], repeat_count: int) -> dict:
    """Return the minimum time of `run_fit`, with its coefficients and standard errors."""
    seconds = np.inf
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        params, standard_errors = run_fit()
        seconds = min(seconds, time.perf_counter() - start_time)
    return {"seconds": seconds, "params": np.asarray(params), "se": np.asarray(standard_errors)}


def time_bayesrobust(data: pd.DataFrame, method: str, repeat_count: int) -> dict:
    def run_fit() -> tuple:
        result = br.estimate("y ~ .", data, method)
        return result.params, result.standard_errors

    return time_fit(run_fit, repeat_count)


def time_rlm(data: pd.DataFrame, repeat_count: int) -> dict:
    def run_fit() -> tuple:
        # Match the scale estimator and the convergence tolerance of bayesrobust.
        result = sm.RLM(data.y, sm.add_constant(data.drop(columns="y"))).fit(
            scale_est=lambda model, residuals: sm.robust.mad(residuals), conv="coefs", tol=1e-8
        )
        return result.params, result.bse

    return time_fit(run_fit, repeat_count)


def time_lmrob(data: pd.DataFrame, repeat_count: int) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table"
        data.to_numpy().T.tofile(path)
        command = [
            "Rscript",
            Path(__file__).with_suffix(".R"),
            path,
            str(len(data)),
            str(repeat_count),
        ]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def check_speed() -> bool:
    rows = []
    for method, peer_name, time_peer, n, repeat_count in [
        ("mm", "lmrob", time_lmrob, 2_000, 5),
        ("mm", "lmrob", time_lmrob, 100_000, 2),
        ("huber", "rlm", time_rlm, 100_000, 3),
    ]:
        data = simulate_data(n, COLUMN_COUNT, 0.1, seed=0)
        peer = time_peer(data, repeat_count)
        result = time_bayesrobust(data, method, repeat_count)
        differences = np.abs(result["params"] - peer["params"]) / peer["se"]
        rows.append(
            {
                "method": method,
                "peer": peer_name,
                "rows": n,
                "seconds": result["seconds"],
                "peer_seconds": peer["seconds"],
                "speedup": peer["seconds"] / result["seconds"],
                "difference_in_se": np.max(differences),
            }
        )
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.3g}".format))
    is_close = table.difference_in_se < MAX_DIFFERENCE_IN_SE
    return bool((table.speedup >= MIN_SPEEDUP).all() and is_close.all())


def check_coverage(replicate_count: int = 400) -> bool:
    """Print the coverage of each method's 95% intervals for four slopes, on 200 rows."""
    methods = ["ols", "huber", "cauchy", "tukey", "s", "mm", "ransac", "student_t", "mixture"]
    table = pd.DataFrame(index=methods)
    for name, outlier_fraction in [("clean", 0.0), ("leverage_cluster", 0.2)]:
        tables = [simulate_data(200, 5, outlier_fraction, seed) for seed in range(replicate_count)]
        for method in methods:
            limits = pd.concat(br.estimate("y ~ .", data, method).conf_int()[1:] for data in tables)
            table.loc[method, name] = ((limits.lower < 1) & (limits.upper > 1)).mean()
    print(table.to_string(float_format="{:.3f}".format))
    return bool(MIN_COVERAGE <= table.loc["mm", "leverage_cluster"] <= MAX_COVERAGE)


if __name__ == "__main__":
    studies = {"speed": check_speed, "coverage": check_coverage}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", nargs="?", default="speed", choices=studies)
    raise SystemExit(0 if studies[parser.parse_args().study]() else 1)
