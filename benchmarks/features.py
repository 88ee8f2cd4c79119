"""Parameter recovery for each model feature, on simulated data with 10% outliers.

    python -m benchmarks.features

The exit status is 1 if the coverage of a feature's 95% intervals is outside 90% to 98%.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.signal import lfilter

import bayesrobust as br

GROUP_COUNT = 20
MIN_COVERAGE, MAX_COVERAGE = 0.9, 0.98


def saturation(x, top, rate):
    return top * (1 - np.exp(-rate * x))


def simulate_feature_data(feature, n, seed):
    """Simulate y = 1 + 2x with unit noise, modified by `feature`.

    About 10% of the rows are outliers, shifted by 6 to 12 sds.
    """
    rng = np.random.default_rng([list(FEATURES).index(feature), n, seed])
    x, noise, extra_noise = rng.normal(size=(3, n))
    gross_errors = (rng.random(n) < 0.1) * rng.choice([-1, 1], n) * rng.uniform(6, 12, n)
    data = pd.DataFrame(
        {"x": x, "y": 1 + 2 * x + noise + gross_errors, "g": rng.integers(GROUP_COUNT, size=n)}
    )
    match feature:
        case "curve":
            data["x"] = rng.uniform(0, 8, n)
            data["y"] = saturation(data.x, 20, 0.5) + noise + gross_errors
        case "errors in x":
            data["x"] += extra_noise
            data["y"] += gross_errors
        case "limits":
            data = data.assign(limit=-1 * (data.y < 0), y=data.y.clip(lower=0))
        case "groups":
            data["y"] += rng.normal(size=GROUP_COUNT)[data.g]
        case "group slopes":
            data["y"] += (
                rng.normal(size=GROUP_COUNT)[data.g] + rng.normal(0, 0.7, GROUP_COUNT)[data.g] * x
            )
        case "changing scatter":
            data["y"] = 1 + 2 * x + (noise + gross_errors) * np.exp(0.6 * (x - np.median(x)))
        case "autocorrelation":
            data["y"] += lfilter([0.6], [1, -0.8], noise, zi=[0.8 * extra_noise[0]])[0] - noise
    return data


@dataclass(frozen=True)
class Feature:
    """A function `fit(data, **options)`, and the true parameter values that it should recover."""

    fit: Callable
    truth: dict


def _build_linear_feature(truth, **model_options):
    return Feature(
        lambda data, **options: br.fit("y ~ x", data, **model_options, **options),
        {"Intercept": 1, "x": 2} | truth,
    )


FEATURES = {
    "curve": Feature(
        lambda data, **options: br.fit_curve(
            saturation, data.x, data.y, {"top": 10, "rate": 1}, **options
        ),
        {"top": 20, "rate": 0.5, "sigma": 1},
    ),
    "errors in x": _build_linear_feature({"x_sd[x]": 1}, xerr={"x": 1.0}),
    "limits": _build_linear_feature({"sigma": 1}, censored="limit"),
    "groups": _build_linear_feature({"sigma": 1, "group_sd": 1}, group="g"),
    "group slopes": _build_linear_feature(
        {"sigma": 1, "group_sd": 1, "group_sd[x]": 0.7}, group="g", group_slopes="x"
    ),
    "changing scatter": _build_linear_feature({"sigma": 1, "log_sigma[x]": 0.6}, sigma="~ x"),
    "autocorrelation": _build_linear_feature({"sigma": 1, "rho": 0.8}, autocorrelation=True),
}


def _summarize_replicate(feature, seed):
    fit = FEATURES[feature].fit(
        simulate_feature_data(feature, 300, seed), seed=seed, progress=False
    )
    return fit.summary().loc[list(FEATURES[feature].truth), ["mean", "lower", "upper"]].to_numpy().T


def main():
    print("| feature | coverage | truth | mean estimate (coverage) |\n|---|---|---|---|")
    all_passed = True
    for name, feature in FEATURES.items():
        mean, lower, upper = np.stack(
            Parallel(-1)(delayed(_summarize_replicate)(name, seed) for seed in range(200)), axis=1
        )
        truth = np.array(list(feature.truth.values()))
        coverages = ((lower <= truth) & (truth <= upper)).mean(axis=0)
        truth_cell = ", ".join(f"`{key}` {value:g}" for key, value in feature.truth.items())
        estimate_cell = ", ".join(
            f"{m:.2f} ({c:.0%})" for m, c in zip(mean.mean(axis=0), coverages, strict=True)
        )
        print(f"| {name} | {coverages.mean():.1%} | {truth_cell} | {estimate_cell} |")
        all_passed = all_passed and MIN_COVERAGE <= coverages.mean() <= MAX_COVERAGE
    return 0 if all_passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
