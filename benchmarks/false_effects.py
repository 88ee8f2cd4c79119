"""Two-arm trials with no effect, whose arms differ in skew or variance.

    python -m benchmarks.false_effects [design ...]

A false effect is a 95% interval that excludes zero. Welch's t uses the means of any subjects.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats

import bayesrobust as br


def simulate_opposite_skew(arm_size, rng):
    arm = np.repeat([0, 1], arm_size)
    return {"arm": arm, "y": (rng.exponential(size=len(arm)) - 1) * (2 * arm - 1)}


def simulate_unequal_shapes(is_count, rng):
    """Simulate 450 and 50 gamma responses with a mean of 20, or counts with those means."""
    arm = np.repeat([0, 1], [450, 50])
    shapes = np.where(arm, 2, 20)
    y = rng.gamma(shapes, 20 / shapes)
    return {"arm": arm, "y": rng.poisson(y) if is_count else y}


def simulate_subjects(rng):
    """Simulate 40 subjects of 5 rows. The 8 treated ones have 3 times the effects and noise."""
    subject = np.repeat(np.arange(40), 5)
    arm, noise = 1 * (subject < 8), rng.normal(size=40)[subject] + rng.normal(size=len(subject))
    return {"arm": arm, "subject": subject, "y": noise * (1 + 2 * arm)}


# Name: (generator, family, number of simulated datasets).
DESIGNS = {
    "opposite skew, 50 an arm": (partial(simulate_opposite_skew, 50), None, 600),
    "opposite skew, 200 an arm": (partial(simulate_opposite_skew, 200), None, 300),
    "poisson, shapes 20 and 2": (partial(simulate_unequal_shapes, True), "poisson", 300),
    "gamma, shapes 20 and 2": (partial(simulate_unequal_shapes, False), "gamma", 300),
    "subjects, 8 of 40 with 3 times the sd": (simulate_subjects, None, 300),
}


def measure_replicate(simulate_table, family, seed):
    warnings.simplefilter("ignore")
    data = pd.DataFrame(simulate_table(np.random.default_rng(seed)))
    formula, units = "y ~ arm", data
    if "subject" in data:
        formula, units = "y ~ arm + (1|subject)", data.groupby("subject").mean()
    row = br.fit(formula, data, family=family, seed=1, progress=False).summary().loc["arm"]
    welch = stats.ttest_ind(units.y[units.arm == 0], units.y[units.arm == 1], equal_var=False)
    return not row["lower"] <= 0 <= row["upper"], welch.pvalue < 0.05


def main():
    print("| design | tables | false effects | Welch's t |\n|---|---|---|---|")
    for name, (simulate_table, family, count) in DESIGNS.items():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            tasks = (delayed(measure_replicate)(simulate_table, family, k) for k in range(count))
            rate, welch_rate = np.mean(Parallel(-1)(tasks), axis=0)
            print(f"| {name} | {count} | {rate:.1%} | {welch_rate:.1%} |", flush=True)


if __name__ == "__main__":
    main()
