"""Simulation-based calibration of `OutlierMixture` in a regression written in plain PyMC.

    python -m benchmarks.outlier_mixture [--replicates 200]

The default outlier density is scaled once, by a template response, and then held fixed. The exit
status is 1 if the ranks of the true values are not uniform.
"""

import argparse
import sys

import numpy as np
import nutpie
import pymc as pm
from scipy import stats

from bayesrobust.distributions import OutlierMixture

ROW_COUNT, MIN_P_VALUE = 40, 0.001
X = np.linspace(-2, 2, ROW_COUNT)


def build_model(is_count):
    template = np.round(np.exp(2 + 0.3 * X)).astype(int) if is_count else 2 + X
    with pm.Model() as model:
        eta = pm.Normal("intercept", 2, 0.5) + pm.Normal("slope", 0, 0.5) * X
        if is_count:
            inliers = pm.Poisson.dist(pm.math.exp(eta))
        else:
            inliers = pm.Normal.dist(eta, pm.LogNormal("sigma", -0.5, 0.4))
        OutlierMixture("y", inliers, observed=pm.Data("response", template))
    return model


def compute_p_values(model, replicate_count):
    """Return each parameter's Kolmogorov-Smirnov p-value for the uniformity of its ranks."""
    names = [variable.name for variable in model.free_RVs]
    *truths, responses = pm.draw([*model.free_RVs, model["y"]], replicate_count, random_seed=1)
    compiled, ranks = nutpie.compile_pymc_model(model, freeze_model=False), []
    for seed, (y, *truth) in enumerate(zip(responses, *truths, strict=True)):
        trace = nutpie.sample(
            compiled.with_data(response=y), draws=300, chains=2, seed=seed, progress_bar=False
        )
        pairs = zip(names, truth, strict=True)
        ranks.append([np.mean(trace["posterior"][name].to_numpy() < x) for name, x in pairs])
    return dict(zip(names, stats.kstest(ranks, "uniform", axis=0).pvalue.tolist(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=200)
    replicate_count, p_values = parser.parse_args().replicates, []
    for name, is_count in {"Normal": False, "Poisson": True}.items():
        by_name = compute_p_values(build_model(is_count), replicate_count)
        print(name, {key: round(p, 3) for key, p in by_name.items()}, flush=True)
        p_values += by_name.values()
    return int(min(p_values) < MIN_P_VALUE)


if __name__ == "__main__":
    sys.exit(main())
