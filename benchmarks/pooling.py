"""Coverage of pooled 95% intervals, with 30% of a predictor missing at random.

    python -m benchmarks.pooling [--replicates 200] [--imputations 5] [--outliers] [--jobs -1]

The model is y = 1 + x + z + Normal(0, 1) on 200 rows, where x and z correlate at 0.5. The
probability that x is missing rises with y, so the complete rows alone give biased coefficients.
With --outliers, 5% of the responses are then shifted by 10 to 20.
"""

import argparse

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit
from sklearn.impute import IterativeImputer

import bayesrobust as br

FORMULA = "y ~ x + z"
ROW_COUNT = 200
OUTLIER_FRACTION = 0.05
MISSING_LOGIT_INTERCEPT = -1.02  # gives 30% missing, with a slope of 1 on the standardized y


def simulate_table(rng, has_outliers):
    x, z = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], ROW_COUNT).T
    y = 1 + x + z + rng.normal(size=ROW_COUNT)
    is_missing = rng.random(ROW_COUNT) < expit(MISSING_LOGIT_INTERCEPT + (y - 1) / 2)
    if has_outliers:
        y += (rng.random(ROW_COUNT) < OUTLIER_FRACTION) * rng.uniform(10, 20, ROW_COUNT)
    return pd.DataFrame({"x": np.where(is_missing, np.nan, x), "z": z, "y": y})


def fit_imputed_tables(table, imputation_count, rng):
    fits = []
    for seed in rng.integers(2**32, size=imputation_count).tolist():
        # With one incomplete column, one iteration is enough.
        imputer = IterativeImputer(
            sample_posterior=True, max_iter=1, skip_complete=True, random_state=seed
        )
        # The resample varies the imputer's coefficients between tables, as Rubin's rules assume.
        imputer.fit(table.sample(frac=1, replace=True, random_state=seed))
        imputed = imputer.set_output(transform="pandas").transform(table)
        fits.append(br.fit(FORMULA, imputed, seed=seed, progress=False))
    return br.pool_fits(fits)


def evaluate_replicate(seed, imputation_count, has_outliers):
    """Return whether each method's interval covers each coefficient, all of which are 1."""
    rng = np.random.default_rng(seed)
    table = simulate_table(rng, has_outliers)
    pooled = fit_imputed_tables(table, imputation_count, rng)
    mixed_limits = pooled.draws.quantile([0.025, 0.975]).set_axis(["lower", "upper"]).T
    summaries = {
        "complete rows": br.fit(FORMULA, table, seed=seed, progress=False).summary(),
        "one imputation": pooled.fits[0].summary(),
        "mixed draws": mixed_limits,
        "pool_fits": pooled.summary(),
    }
    if has_outliers:
        repeated = fit_imputed_tables(table.drop(pooled.outliers), imputation_count, rng)
        summaries["pool_fits, imputed again without outliers"] = repeated.summary()
    return {
        (method, term): summary.at[term, "lower"] < 1 < summary.at[term, "upper"]
        for method, summary in summaries.items()
        for term in pooled.params.index
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--imputations", type=int, default=5)
    parser.add_argument("--outliers", action="store_true")
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    results = Parallel(arguments.jobs)(
        delayed(evaluate_replicate)(seed, arguments.imputations, arguments.outliers)
        for seed in range(arguments.replicates)
    )
    coverage = pd.DataFrame(map(pd.Series, results)).mean().unstack(sort=False)
    print((100 * coverage).round(1))


if __name__ == "__main__":
    main()
