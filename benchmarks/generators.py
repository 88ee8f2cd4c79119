"""Simulated regression data with known coefficients and outliers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

# Scenario names. The simulation parses them, and seeds its generator with their indices.
CLEAN_SCENARIOS = ("clean", "clean, log-normal predictors", "10% far out in x, on the line")
SCENARIOS = (
    *CLEAN_SCENARIOS,
    "30% uniform scatter",
    "60% uniform scatter",
    "20% shifted by 7 sigma",
    "10% at 6 to 12 sigma, two of them -999999",
    "10% in a far cluster",
    "30% in a far cluster",
    "20% in two far clusters",
)


@dataclass(frozen=True)
class SimulatedCase:
    """A dataset with y as its last column, the true coefficients, and the true outlier mask."""

    data: pd.DataFrame
    coefficients: np.ndarray
    is_outlier: np.ndarray

    @property
    def formula(self):
        return "y ~ " + " + ".join(self.data.columns[:-1])

    @property
    def X(self):
        return np.column_stack([np.ones(len(self.data)), self.data.iloc[:, :-1]])

    def fit_oracle(self):
        """Return the least-squares coefficients of the true inliers."""
        return np.linalg.lstsq(self.X[~self.is_outlier], self.data.y[~self.is_outlier])[0]


def simulate_scenario(kind, n, p, seed):
    """Simulate scenario `kind` with `n` rows and `p` predictors.

    Coefficients and noise are standard Normal, and the contaminated rows are chosen at random.
    """
    rng = np.random.default_rng([SCENARIOS.index(kind), n, p, seed])
    beta, x, noise = rng.normal(size=p + 1), rng.normal(size=(n, p)), rng.normal(size=n)
    modified_count = round(n * int(kind[:2]) / 100) if kind[0].isdigit() else 0
    modified_rows = rng.permutation(n)[:modified_count]

    if "log-normal" in kind:
        x = np.exp(x)
    elif "far" in kind:
        for rows in np.array_split(modified_rows, 2 if "two" in kind else 1):
            direction = rng.normal(size=p)
            x[rows] = rng.uniform(6, 10) * direction / np.linalg.norm(direction) + 0.5 * x[rows]
            if "cluster" in kind:
                noise[rows] += rng.choice([-1, 1]) * rng.uniform(8, 20)
    elif "shifted" in kind:
        noise[modified_rows] += 7
    elif "6 to 12" in kind:
        noise[modified_rows] = rng.choice([-1, 1], modified_count) * rng.uniform(
            6, 12, modified_count
        )
    y = beta[0] + x @ beta[1:] + noise
    if "uniform" in kind:
        y[modified_rows] = rng.uniform(y.min() - 15, y.max() + 15, modified_count)
    elif "-999999" in kind:
        y[modified_rows[:2]] = -999999

    data = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(p)]).assign(y=y)
    # High-leverage rows that follow the regression are not outliers.
    is_outlier = np.isin(np.arange(n), modified_rows) & (kind not in CLEAN_SCENARIOS)
    return SimulatedCase(data, beta, is_outlier)


def simulate_line60(seed, outlier_count):
    """Simulate 60 rows of y = 1 + 0.5 x with noise sd 0.3.

    The last `outlier_count` responses are replaced by uniform draws on [-4, 12).
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, 60)
    y = 1 + 0.5 * x + 0.3 * rng.standard_normal(60)
    y[60 - outlier_count :] = rng.uniform(-4, 12, outlier_count)
    return pd.DataFrame({"x": x, "y": y})


def simulate_outlier_cluster(n, p, outlier_fraction, distance, shift, seed, cluster_sd=0.3):
    """Simulate unit slopes and noise, with `outlier_fraction` of the rows in one cluster.

    The cluster is centred at `distance` along the diagonal of the `p` predictors, with sd
    `cluster_sd`. Its responses are `shift` below the regression mean.
    """
    rng = np.random.default_rng([n, p, seed])
    x, noise = rng.normal(size=(n, p)), rng.normal(size=n)
    is_outlier = np.arange(n) < round(outlier_fraction * n)
    x[is_outlier] = distance / np.sqrt(p) + cluster_sd * x[is_outlier]
    y = 1 + x.sum(axis=1) + noise - shift * is_outlier
    data = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(p)]).assign(y=y)
    return SimulatedCase(data, np.ones(p + 1), is_outlier)
