"""Accuracy on ten simulated scenarios, compared with lmrob, statsmodels and PyMC's Student-t.

    python -m benchmarks.accuracy            # four sizes, the contamination sweep, and sigma
    python -m benchmarks.accuracy --peers    # all methods at 200 rows; needs Rscript and robustbase

Each cell is the coefficients' RMSE divided by that of least squares on the true inliers, followed
by the coverage of the 95% intervals. The exit status is 1 if bayesrobust fails a target.

The `fit_*` functions return estimates of shape (cases, 3, coefficients). Axis 1 holds the point
estimate and the lower and upper limits of the 95% interval.
"""

import argparse
from functools import cache

import numpy as np
from joblib import Parallel, delayed

import bayesrobust as br
from benchmarks.generators import CLEAN_SCENARIOS, SCENARIOS, simulate_line60, simulate_scenario
from benchmarks.r import run_r

# Number of simulated datasets for each (rows, predictors).
REPLICATE_COUNTS = {(60, 1): 400, (200, 4): 300, (1000, 10): 80, (2000, 40): 15}
PEER_SIZE, PEER_REPLICATE_COUNT = (200, 4), 60
# Targets.
MIN_COVERAGE, MAX_COVERAGE = 0.92, 0.98
MAX_FALSE_POSITIVE_RATE = 0.01  # on data without outliers
MAX_CLEAN_RMSE_RATIO, MAX_RMSE_RATIO, MAX_RMSE_RATIO_AT_60_PERCENT = 1.05, 1.2, 1.5
MAX_FLEXIBLE_SLOPE_ERROR = 0.025  # flexible inliers, up to 60% outliers
MAX_NORMAL_SLOPE_ERROR = 0.031  # Normal inliers, 70% outliers

LMROB_SCRIPT = """
fit <- lmrob(y ~ ., d, k.max = 2000)
se <- if (fit$converged) sqrt(diag(vcov(fit))) else 0
unname(rbind(coef(fit), coef(fit) - 1.96 * se, coef(fit) + 1.96 * se))
"""


def _fit_case(case, seed):
    fit = br.fit(case.formula, case.data, seed=seed, progress=False)
    estimates = fit.summary().loc[fit.params.index, ["mean", "lower", "upper"]]
    return estimates.to_numpy().T, len(fit.outliers) / len(case.data)


def fit_bayesrobust(cases):
    """Return the estimates, and the mean fraction of rows flagged as outliers."""
    results = Parallel(-1)(delayed(_fit_case)(case, seed) for seed, case in enumerate(cases))
    estimates, flagged_fractions = zip(*results, strict=True)
    return np.array(estimates), np.mean(flagged_fractions)


def fit_lmrob(cases):
    return np.array(run_r(["robustbase"], LMROB_SCRIPT, [case.data for case in cases]))


def fit_huber(cases):
    import statsmodels.api as sm

    fits = [sm.RLM(case.data.y.to_numpy(), case.X).fit() for case in cases]
    return np.array([[fit.params, *fit.conf_int().T] for fit in fits])


@cache
def _compile_student_t(shape):
    import nutpie
    import pymc as pm

    with pm.Model() as model:
        mean = pm.Data("X", np.zeros(shape)) @ pm.Normal("beta", 0, 100, shape=shape[1])
        nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfCauchy("sigma", 2)
        pm.StudentT("y", nu, mu=mean, sigma=sigma, observed=pm.Data("observed", np.zeros(shape[0])))
    return nutpie.compile_pymc_model(model)


def fit_student_t(cases):
    import nutpie

    estimates = []
    for seed, case in enumerate(cases):
        model = _compile_student_t(case.X.shape).with_data(
            X=np.ascontiguousarray(case.X), observed=case.data.y.to_numpy(copy=True)
        )
        trace = nutpie.sample(model, draws=500, chains=2, seed=seed, progress_bar=False)
        beta = trace.posterior["beta"].to_numpy().reshape(1000, -1)
        estimates.append([beta.mean(axis=0), *np.quantile(beta, [0.025, 0.975], axis=0)])
    return np.array(estimates)


def score_estimates(cases, estimates):
    """Return the RMSE relative to least squares on the true inliers, and the coverage."""
    truth = np.array([case.coefficients for case in cases])
    oracle = np.array([case.fit_oracle() for case in cases])
    rmse_ratio = np.linalg.norm(estimates[:, 0] - truth) / np.linalg.norm(oracle - truth)
    return rmse_ratio, np.mean((estimates[:, 1] <= truth) & (truth <= estimates[:, 2]))


def compare_peers():
    print("| data | bayesrobust | lmrob | statsmodels Huber | PyMC Student-t |")
    print("|---" * 5 + "|")
    for kind in SCENARIOS:
        cases = [simulate_scenario(kind, *PEER_SIZE, seed) for seed in range(PEER_REPLICATE_COUNT)]
        results = [
            fit_bayesrobust(cases)[0],
            fit_lmrob(cases),
            fit_huber(cases),
            fit_student_t(cases),
        ]
        cells = ("{:.2f} ({:.0%})".format(*score_estimates(cases, result)) for result in results)
        print(f"| {kind} | {' | '.join(cells)} |")


def _get_max_rmse_ratio(kind):
    if kind in CLEAN_SCENARIOS:
        return MAX_CLEAN_RMSE_RATIO
    return MAX_RMSE_RATIO_AT_60_PERCENT if "60%" in kind else MAX_RMSE_RATIO


def check_accuracy(seed_step):
    """Print the accuracy by scenario and size, and return whether every target is met."""
    print("| data | " + " | ".join(f"{n:,} x {p}" for n, p in REPLICATE_COUNTS) + " |")
    print("|---" * (1 + len(REPLICATE_COUNTS)) + "|")
    all_passed = True
    for kind in SCENARIOS:
        cells = []
        for size, replicate_count in REPLICATE_COUNTS.items():
            cases = [
                simulate_scenario(kind, *size, seed)
                for seed in range(0, replicate_count, seed_step)
            ]
            estimates, flagged_fraction = fit_bayesrobust(cases)
            rmse_ratio, coverage = score_estimates(cases, estimates)
            passed = (
                rmse_ratio <= _get_max_rmse_ratio(kind) and MIN_COVERAGE <= coverage <= MAX_COVERAGE
            )
            cell = f"{rmse_ratio:.2f} ({coverage:.0%})"
            if kind in CLEAN_SCENARIOS:
                cell += f", {flagged_fraction:.2%} flagged"
                passed = passed and flagged_fraction <= MAX_FALSE_POSITIVE_RATE
            cells.append(cell if passed else f"**{cell}**")
            all_passed = all_passed and passed
        print(f"| {kind} | {' | '.join(cells)} |")
    return all_passed


def _is_sigma_covered(kind, size, seed):
    case = simulate_scenario(kind, *size, seed)
    sigma = br.fit(case.formula, case.data, seed=seed, progress=False).summary().loc["sigma"]
    return sigma["lower"] < 1 < sigma["upper"]


def check_sigma_coverage():
    """Check the coverage of sigma in scenarios whose outliers do not overlap the inliers."""
    print("\n| coverage of sigma | 60 x 1 | 200 x 4 |\n|---|---|---|")
    min_coverage = 1.0
    for kind in SCENARIOS[5:8]:
        coverages = [
            np.mean(Parallel(-1)(delayed(_is_sigma_covered)(kind, size, s) for s in range(200)))
            for size in list(REPLICATE_COUNTS)[:2]
        ]
        print(f"| {kind} | {' | '.join(f'{coverage:.1%}' for coverage in coverages)} |")
        min_coverage = min(min_coverage, *coverages)
    return min_coverage >= MIN_COVERAGE


def _measure_slope_error(seed, outlier_fraction, inliers):
    data, likelihood = (
        simulate_line60(seed, round(60 * outlier_fraction)),
        br.Mixture(inliers=inliers),
    )
    return abs(br.fit("y ~ x", data, likelihood, seed=seed, progress=False).params["x"] - 0.5)


def check_contamination_sweep():
    """Check the median slope error on the 60-point line with 0% to 70% outliers."""
    fractions, errors, seeds = np.arange(8) / 10, {}, range(100, 150)
    print(f"\n| outliers | {' | '.join(f'{f:.0%}' for f in fractions)} |\n{'|---' * 9}|")
    for inliers in ("flexible", "normal"):
        errors[inliers] = [
            np.median(Parallel(-1)(delayed(_measure_slope_error)(s, f, inliers) for s in seeds))
            for f in fractions
        ]
        print(f"| {inliers} inliers | {' | '.join(f'{error:.3f}' for error in errors[inliers])} |")
    return (
        max(errors["flexible"][:-1]) <= MAX_FLEXIBLE_SLOPE_ERROR
        and errors["normal"][-1] <= MAX_NORMAL_SLOPE_ERROR
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth dataset")
    arguments = parser.parse_args()
    if arguments.peers:
        compare_peers()
        return 0
    checks = [check_accuracy(arguments.every), check_contamination_sweep(), check_sigma_coverage()]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
