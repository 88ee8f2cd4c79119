"""End-to-end fit time on real datasets, compared with Bambi's Student-t (nutpie, warm cache).

    python -m benchmarks.real_speed [--split development] [--tables 300]

The exit status is 1 if a fit does not converge or is slower than Bambi's, or if the median speedup
is under 20x.
"""

import argparse
import sys
import time
import warnings
from collections import ChainMap
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from multiprocessing import get_context

import pandas as pd

import bayesrobust as br
from benchmarks import peers, real_tables

MIN_MEDIAN_SPEEDUP = 20
PROBLEMS_PER_PROCESS = 75  # bounds memory: each model that Bambi compiles retains about 25 MB


def time_bayesrobust(problem):
    start_time = time.perf_counter()
    fit = br.fit(problem.formula, problem.data, seed=1, progress=False)
    fit.summary(), fit.outlier_probability
    diagnostics = fit.diagnostics
    ess = min(diagnostics.min_ess, diagnostics.min_tail_ess)
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds, "ESS": ess, "converged": diagnostics.converged}


def time_problems(problems):
    warnings.simplefilter("ignore")
    rows, compiled_formulas = {}, set()
    time_bayesrobust(problems[0])  # warm-up
    for problem in problems:
        formula = problem.formula
        peer = peers.time_bambi(formula, problem.data, 4, is_warm=formula in compiled_formulas)
        compiled_formulas.add(formula)
        row = time_bayesrobust(problem) | {"Bambi seconds": peer.seconds, "Bambi ESS": peer.ess}
        rows[problem.name] = row
        print(problem.name, *row.values(), file=sys.stderr)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=real_tables.SPLITS, default="test")
    parser.add_argument("--tables", type=int, default=300)
    arguments = parser.parse_args()
    problems = real_tables.list_truncated_problems(arguments.split)[: arguments.tables]
    batches = batched(problems, PROBLEMS_PER_PROCESS, strict=False)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        rows = dict(ChainMap(*executor.map(time_problems, batches)))
    table = pd.DataFrame.from_dict(rows, "index")
    table["speedup"] = speedup = table["Bambi seconds"] / table["seconds"]
    table["ESS/s ratio"] = speedup * table["ESS"] / table["Bambi ESS"]
    print(f"{len(table)} datasets; {table.converged.sum()} converged; {(speedup < 1).sum()} slower")
    print(table.drop(columns="converged").quantile([0, 0.1, 0.5, 0.9, 1]).round(2).to_string())
    is_among_worst = ~table.converged | (speedup.rank() <= 5)
    print(table[is_among_worst].round(2).to_string())
    passed = table.converged.all() and speedup.min() > 1 and speedup.median() >= MIN_MEDIAN_SPEEDUP
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
