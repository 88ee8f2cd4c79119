"""Run time of the public API, and scaling of time and memory with the size of the data.

    python -m benchmarks.interfaces [scale]

"scale" runs only the scaling benchmarks. The exit status is 1 if ten times as many rows take over
12 times as long, or if peak memory exceeds 1.5 GB.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import bayesrobust as br
from benchmarks.estimators import time_lmrob

API_SIZES = [(50, 2), (2000, 40), (100_000, 10)]  # (rows, columns)
ROW_COUNTS = [1000, 10_000, 100_000, 1_000_000]
MAX_TIME_RATIO = 12  # between consecutive ROW_COUNTS
MAX_MEMORY_GB = 1.5


def simulate_data(n, column_count):
    """Simulate unit slopes and noise. About 10% of the rows have ten times the noise sd."""
    rng = np.random.default_rng([n, column_count])
    data = pd.DataFrame(rng.normal(size=(n, column_count - 1))).add_prefix("x")
    return data.assign(
        y=data.sum(axis=1) + rng.normal(size=n) * np.where(rng.random(n) < 0.1, 10, 1)
    )


def time_task(task):
    """Return the seconds of the faster of two calls, which excludes lazy imports."""
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        task()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def time_api_calls(n, column_count, directory):
    from bayesrobust.plots.style import render_figure

    data = simulate_data(n, column_count)
    data.to_csv(directory / "data.csv", index=False)
    fit = br.fit("y ~ .", data, seed=1, progress=False)
    build_uncached_fit = partial(br.Fit, fit.model, fit.trace, fit.diagnostics)
    tasks = {
        "`br.fit`": partial(br.fit, "y ~ .", data, progress=False),
        "`model.map`": fit.model.map,
        "`br.estimate`": partial(br.estimate, "y ~ .", data),
        "`print(fit)`": lambda: repr(build_uncached_fit()),
        "`idata`": lambda: build_uncached_fit().idata,
        "`predict`, every row": partial(fit.predict, data),
        '`predict`, every row, `kind="any"`': partial(fit.predict, data, "any"),
        "`loo`": lambda: build_uncached_fit().loo(progress=False),
        "`prior_sensitivity`": fit.prior_sensitivity,
        "`compare`": fit.compare,
        "`plot`, rendered": lambda: render_figure(fit.plot().figure, 100),
        "`report`": partial(fit.report, directory / "fit.html"),
        "`save`": partial(fit.save, directory / "fit.nc"),
        "`br.load`": partial(br.load, directory / "fit.nc"),
        "`bayesrobust fit`, including startup": partial(
            run_python, "-m", "bayesrobust", "fit", directory / "data.csv", "y ~ ."
        ),
    }
    return {name: time_task(task) for name, task in tasks.items()}


def time_fixed_size_tasks():
    data = simulate_data(30_000, 2).assign(group=np.arange(30_000) // 30)
    tasks = {
        "`import bayesrobust`, including startup": partial(run_python, "-c", "import bayesrobust"),
        "`fit_many`, 1,000 groups of 30 rows": partial(
            br.fit_many, "y ~ x0", data, by="group", seed=1, progress=False
        ),
        "`studies.contamination`": br.studies.contamination,
        "`studies.efficiency`": br.studies.efficiency,
    }
    return {name: time_task(task) for name, task in tasks.items()}


def _measure_time_and_memory(n):
    """Return the seconds to fit and format `n` rows, and the peak memory of the process in GB."""
    data = simulate_data(n, 10)
    seconds = time_task(lambda: repr(br.fit("y ~ .", data, seed=1, progress=False)))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def check_row_scaling():
    print("| rows x 10 | seconds | ratio to the previous size | peak GB |\n|---|---|---|---|")
    all_passed, previous_seconds = True, None
    for n in ROW_COUNTS:
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            seconds, memory_gb = executor.submit(_measure_time_and_memory, n).result()
        ratio_cell = f"{seconds / previous_seconds:.1f}x" if previous_seconds else ""
        print(f"| {n:,} | {seconds:.2f} | {ratio_cell} | {memory_gb:.2f} |")
        is_fast_enough = previous_seconds is None or seconds <= MAX_TIME_RATIO * previous_seconds
        all_passed = all_passed and memory_gb < MAX_MEMORY_GB and is_fast_enough
        previous_seconds = seconds
    return all_passed


def compare_with_lmrob():
    print("\n| rows x 10 | seconds, bayesrobust posterior | seconds, lmrob point estimate |")
    print("|---|---|---|")
    for n in (2000, 100_000):
        data = simulate_data(n, 10)
        seconds = time_task(partial(br.fit, "y ~ .", data, seed=1, progress=False))
        print(f"| {n:,} | {seconds:.2f} | {time_lmrob(data, 2)['seconds']:.2f} |")


def report_column_scaling():
    print("\n| columns, with 5,000 rows | seconds | converged |\n|---|---|---|")
    for column_count in (100, 300, 1000):
        data = simulate_data(5000, column_count)
        start_time = time.perf_counter()
        converged = br.fit("y ~ .", data, seed=1, progress=False).diagnostics.converged
        seconds = time.perf_counter() - start_time
        print(f"| {column_count:,} | {seconds:.1f} | {converged} |", flush=True)


def report_api_times():
    with tempfile.TemporaryDirectory() as directory:
        timings = [time_api_calls(*size, Path(directory)) for size in API_SIZES]
    print("\n| seconds | " + " | ".join(f"{n:,} x {p}" for n, p in API_SIZES) + " |")
    print("|---" * 4 + "|")
    for name in timings[0]:
        print(f"| {name} | " + " | ".join(f"{timing[name]:.3f}" for timing in timings) + " |")
    print("\n| task | seconds |\n|---|---|")
    for name, seconds in time_fixed_size_tasks().items():
        print(f"| {name} | {seconds:.2f} |")


def main():
    passed = check_row_scaling()
    if shutil.which("Rscript"):
        compare_with_lmrob()
    report_column_scaling()
    if "scale" not in sys.argv[1:]:
        report_api_times()
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
