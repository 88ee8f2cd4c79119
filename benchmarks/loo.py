"""`fit.loo()` against refitting from scratch without each row and scoring it by `screen`.

    python -m benchmarks.loo [case ...]

The exit status is 1 if the two differ by more than 2 log units.
"""

import sys

import numpy as np
import pandas as pd

import bayesrobust as br

MAX_DIFFERENCE = 2.0


def build_cases(seed=0):
    """Return the formula, table and options of each case, by name."""
    rng = np.random.default_rng(seed)
    x, group = rng.normal(size=48), np.arange(48) % 8
    is_outlier = np.arange(48) < 3
    line = 1 + 2 * x + rng.normal(size=48)
    table = pd.DataFrame({"x": x, "group": group}).assign(
        lone=line + 15 * (np.arange(48) == 0),
        count=rng.poisson(np.exp(1.5 + 0.5 * x)) + rng.integers(40, 90, 48) * is_outlier,
        grouped=line + 2 * rng.normal(size=8)[group] + rng.uniform(10, 20, 48) * is_outlier,
    )
    return {
        "stars": ("log_light ~ log_te", br.datasets.load("stars"), {}),
        "hbk": ("Y ~ X1 + X2 + X3", br.datasets.load("hbk"), {}),
        "line60": ("y ~ x", br.datasets.load("line60"), {}),
        "lone": ("lone ~ x", table, {}),
        "counts": ("count ~ x", table, {"family": "poisson"}),
        "grouped": ("grouped ~ x + (1 | group)", table, {}),
    }


def score_by_refitting(formula, data, label, **options):
    """Return the log predictive density of the row `label`, from a fit to the other rows."""
    fit = br.fit(formula, data.drop(label), seed=1, progress=False, **options)
    return fit.screen(data.loc[[label]])["log_density"].item()


def main(names):
    print("| case | loo() | refits | largest difference in a row |\n|---|---|---|---|")
    differences = []
    for name, (formula, data, options) in build_cases().items():
        if names and name not in names:
            continue
        result = br.fit(formula, data, seed=1, **options).loo(progress=False)
        scores = pd.Series({k: score_by_refitting(formula, data, k, **options) for k in data.index})
        errors = result.elpd_i - scores
        differences.append(abs(errors.sum()))
        print(f"| {name} | {result.elpd:.1f} | {scores.sum():.1f} | {errors.abs().max():.2f} |")
    return int(max(differences) > MAX_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
