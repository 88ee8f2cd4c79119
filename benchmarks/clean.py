"""Simulated data without outliers: the default fit compared with the non-robust fit.

    python -m benchmarks.clean [--quick] [design ...]

RMSE and interval width are ratios to those of ``likelihood="plain"``, over all coefficients.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

from benchmarks.methods import fit_bayesian
from benchmarks.real_tables import Problem


def _draw_response(family, eta, rng):
    if family == "bernoulli":
        return 1.0 * (rng.random(len(eta)) < special.expit(eta))
    if family == "poisson":
        return 1.0 * rng.poisson(np.exp(eta))
    return eta + rng.normal(size=len(eta))


def simulate_numeric(family, row_count, column_count, rng):
    """Return a problem and its true coefficients. Only the first predictor's slope is nonzero."""
    x = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    intercept, slope = (1.0, 0.4) if family == "poisson" else (0.0, 1.3)
    data = x.assign(y=_draw_response(family, intercept + slope * x.x0.to_numpy(), rng))
    truth = np.r_[intercept, slope, np.zeros(column_count - 1)]
    return Problem("", data, tuple(x), family), truth


def simulate_levels(family, sizes, means, rng, sds=1.0):
    """Return a problem `y ~ f` and its true coefficients.

    For each level, `sizes` is the row count, `means` the linear predictor and `sds` the multiplier
    of the Normal noise.
    """
    codes, means = np.repeat(np.arange(len(sizes)), sizes), np.array(means, float)
    y = _draw_response(family, means[codes], rng)
    y = means[codes] + (y - means[codes]) * np.broadcast_to(sds, len(sizes))[codes]
    data = pd.DataFrame({"f": [chr(ord("a") + code) for code in codes], "y": y.round(12)})
    return Problem("", data, ("f",), family), np.r_[means[0], means[1:] - means[0]]


def simulate_groups(group_count, treated_sd, rng):
    """Return a random-intercept problem with five rows per subject, and its true coefficients.

    A fifth of the subjects are treated, which multiplies their random effect and noise by
    `treated_sd` and does not change their mean.
    """
    g, x = np.repeat(np.arange(group_count), 5), rng.normal(size=5 * group_count)
    treated = 1.0 * (g < group_count / 5)
    noise = rng.normal(size=group_count)[g] + rng.normal(size=len(g))
    y = x + noise * np.where(treated, treated_sd, 1.0)
    data = pd.DataFrame({"treated": treated, "x": x, "g": g, "y": y})
    return Problem("", data, ("treated", "x")), np.array([0.0, 0.0, 1.0])


# Number of simulated datasets for each (rows, columns).
_REPLICATE_COUNTS = {(50, 1): 200, (50, 10): 100, (500, 20): 40, (2000, 20): 20}
# Name: (generator, number of simulated datasets).
DESIGNS = {
    f"{family}, {rows:,} x {columns}": (partial(simulate_numeric, family, rows, columns), count)
    for family in ("gaussian", "bernoulli", "poisson")
    for (rows, columns), count in _REPLICATE_COUNTS.items()
} | {
    "bernoulli, 2 levels of 500": (partial(simulate_levels, "bernoulli", [500] * 2, [2, -2]), 100),
    "bernoulli, 6 levels of 50": (
        partial(simulate_levels, "bernoulli", [50] * 6, [2, 1, 0.5, 0, -1, -2]),
        100,
    ),
    "gaussian, levels of 200, 20 and 5": (
        partial(simulate_levels, "gaussian", [200, 20, 5], [0, 1, 2]),
        200,
    ),
    "gaussian, levels of 980 and 20 with sds 1 and 4": (
        partial(simulate_levels, "gaussian", [980, 20], [0, 0], sds=[1, 4]),
        200,
    ),
    "gaussian, 6 levels of 12 with sds 1 to 6": (
        partial(simulate_levels, "gaussian", [12] * 6, [0] * 6, sds=[1, 2, 3, 4, 5, 6]),
        100,
    ),
    "grouped, 10 subjects": (partial(simulate_groups, 10, 1.0), 40),
    "grouped, 40 subjects": (partial(simulate_groups, 40, 1.0), 40),
    "grouped, 40 subjects, 8 with 3 times the sd": (partial(simulate_groups, 40, 3.0), 60),
}


def measure_replicate(simulate_problem, seed):
    warnings.simplefilter("ignore")
    problem, truth = simulate_problem(rng=np.random.default_rng(seed))
    default, plain = fit_bayesian(problem), fit_bayesian(problem, "plain")
    return {
        "squared_error": np.sum(np.square(default.coefficients - truth)),
        "plain_squared_error": np.sum(np.square(plain.coefficients - truth)),
        "width_ratio": np.mean(default.standard_errors / plain.standard_errors),
        "coverage": default.is_covered(truth).mean(),
        "plain_coverage": plain.is_covered(truth).mean(),
        "flagged_fraction": default.is_flagged.mean(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a quarter of the datasets")
    parser.add_argument("designs", nargs="*", help="design names or name prefixes")
    arguments = parser.parse_args()
    print("| design | RMSE ratio | width ratio | coverage | plain coverage | rows flagged |")
    print("|---" * 6 + "|")
    for name, (simulate_problem, count) in DESIGNS.items():
        if not name.startswith(tuple(arguments.designs or [""])):
            continue
        seeds = range(count // 4 if arguments.quick else count)
        tasks = (delayed(measure_replicate)(simulate_problem, seed) for seed in seeds)
        mean = pd.DataFrame(Parallel(-1)(tasks)).mean()
        print(
            f"| {name} | {np.sqrt(mean.squared_error / mean.plain_squared_error):.2f} | "
            f"{mean.width_ratio:.2f} | {mean.coverage:.0%} | {mean.plain_coverage:.0%} | "
            f"{mean.flagged_fraction:.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
