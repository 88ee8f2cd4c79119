"""Default fits over a grid of outlier clusters: distance, fraction of rows, shift and dimension.

    python -m benchmarks.clusters

A fit is biased if a slope is over 4 posterior sds from the truth. The exit status is 1 if a biased
fit has no caution.
"""

import itertools

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import bayesrobust as br
from benchmarks.generators import simulate_outlier_cluster

PREDICTOR_COUNTS = (1, 5, 20)
FRACTIONS = (0.1, 0.2, 0.35)
DISTANCES = (1, 1.5, 2.5, 4, 6, 10)  # in sds of the predictors
SHIFTS = (6, 10, 20)  # in sds of the noise
MAX_Z_SCORE = 4  # a slope with a larger error, in posterior sds, is biased


def _evaluate_grid_point(predictor_count, fraction, distance, shift):
    seed = round(100 * fraction + 10 * distance)
    case = simulate_outlier_cluster(200, predictor_count, fraction, distance, shift, seed)
    fit = br.fit(case.formula, case.data, seed=1, progress=False)
    slopes = fit.summary().iloc[1 : predictor_count + 1]
    is_biased = bool((np.abs(slopes["mean"] - 1) > MAX_Z_SCORE * slopes["sd"]).any())
    return {
        "predictors": predictor_count,
        "fraction": fraction,
        "distance": distance,
        "shift": shift,
        "biased": is_biased,
        "undetected": is_biased and not fit.diagnostics.cautions,
    }


def _evaluate_small_cluster(shift, seed):
    """Return whether the slope is covered, and whether it is covered or the fit has a caution."""
    case = simulate_outlier_cluster(66, 1, 6 / 66, 10, shift, seed)
    fit = br.fit(case.formula, case.data, seed=seed, progress=False)
    lower, upper = fit.summary().loc["x1", ["lower", "upper"]]
    is_covered = lower < 1 < upper
    return is_covered, is_covered or bool(fit.diagnostics.cautions)


def main():
    grid = itertools.product(PREDICTOR_COUNTS, FRACTIONS, DISTANCES, SHIFTS)
    table = pd.DataFrame(Parallel(-1)(delayed(_evaluate_grid_point)(*point) for point in grid))
    print(
        f"{len(table)} datasets: {table.biased.sum()} biased fits, "
        f"{table.undetected.sum()} of them without a caution"
    )
    print(table[table.biased].to_string(index=False))
    print("\nSix of 66 rows at x = 10")
    print("| downward shift, in sds | coverage | covered or with a caution |\n|---|---|---|")
    for shift in (3, 4, 5, 6, 7):
        results = Parallel(-1)(delayed(_evaluate_small_cluster)(shift, s) for s in range(100))
        print("| {} | {:.0%} | {:.0%} |".format(shift, *np.mean(results, axis=0)))
    return 1 if table.undetected.any() else 0


if __name__ == "__main__":
    raise SystemExit(main())
