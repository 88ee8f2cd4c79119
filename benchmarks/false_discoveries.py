"""The false discovery rate of `select_effects` on groups with outliers and skewed noise.

    python -m benchmarks.false_discoveries DIRECTORY [--groups 2000] [--seconds 150] [scenario ...]

Groups are fitted in batches, each saved in DIRECTORY. A run starts no batch after `--seconds`, and
the next run continues from there. A tenth of the groups have an effect.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import bayesrobust as br
from bayesrobust.many.selection import select_by_fdr

BATCH_SIZE = 100
RESAMPLE_COUNT = 1000
OUTLIER_FRACTION = 0.05
# Scenario: (treated rows, control rows, effect). The noise is log-normal, with an sd of 1.
SCENARIOS = {"balanced": (20, 20, 1.5), "unbalanced": (10, 30, 1.5), "small": (8, 8, 3.0)}
LOG_SD = 0.7  # gives a skewness of 2.9


def simulate_groups(scenario, batch_index, group_count=BATCH_SIZE):
    treated_count, control_count, effect_size = SCENARIOS[scenario]
    rng = np.random.default_rng([list(SCENARIOS).index(scenario), batch_index])
    treated = np.repeat([1, 0], [treated_count, control_count])
    shape = (group_count, len(treated))
    effects = effect_size * rng.choice([-1, 1], group_count) * (np.arange(group_count) % 10 == 0)
    noise = rng.lognormal(0, LOG_SD, shape) / stats.lognorm(LOG_SD).std()
    errors = rng.choice([-1, 1], shape) * rng.uniform(8, 30, shape)
    y = 10 + np.outer(effects, treated) + noise + errors * (rng.random(shape) < OUTLIER_FRACTION)
    columns = {"group": np.indices(shape)[0], "treated": np.broadcast_to(treated, shape), "y": y}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}), effects


def fit_batch(scenario, batch_index):
    data, effects = simulate_groups(scenario, batch_index)
    with warnings.catch_warnings(action="ignore", category=br.ConvergenceWarning):
        fits = br.fit_many("y ~ treated", data, "group", n_jobs=1, seed=batch_index, progress=False)
    y = data["y"].to_numpy().reshape(len(effects), -1)
    welch = stats.ttest_ind(*np.split(y, SCENARIOS[scenario][:1], axis=1), axis=1, equal_var=False)
    return fits.select_effects("treated").assign(effect=effects, welch_p_value=welch.pvalue)


def measure_selection(p_values, effects, fdr):
    """Return the numbers of selected groups, and of those without an effect."""
    is_selected = select_by_fdr(pd.Series(p_values), fdr)["selected"].to_numpy()
    return is_selected.sum(), np.sum(is_selected & (effects == 0))


def report_scenario(scenario, table):
    effects, rng = table["effect"].to_numpy(), np.random.default_rng(0)
    resamples = rng.integers(len(table), size=(RESAMPLE_COUNT, len(table)))
    for method, column in (("select_effects", "p_value"), ("Welch's t", "welch_p_value")):
        p_values = table[column].to_numpy()
        for fdr in (0.05, 0.1):
            selected_count, false_count = measure_selection(p_values, effects, fdr)
            counts = np.array([measure_selection(p_values[k], effects[k], fdr) for k in resamples])
            error = np.std(counts[:, 1] / counts[:, 0].clip(1))
            power = (selected_count - false_count) / np.count_nonzero(effects)
            print(
                f"| {scenario} | {len(table):,} | {method} | {fdr:.0%} | {selected_count} "
                f"| {false_count / max(selected_count, 1):.1%} ± {error:.1%} | {power:.0%} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS))
    parser.add_argument("--groups", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=150)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + arguments.seconds
    print("| scenario | groups | method | fdr | selected | false | power |\n" + "|---" * 7 + "|")
    for scenario in arguments.scenarios or SCENARIOS:
        tables = []
        for batch_index in range(arguments.groups // BATCH_SIZE):
            path = arguments.directory / f"{scenario}_{batch_index}.csv"
            if not path.exists() and time.monotonic() < deadline:
                fit_batch(scenario, batch_index).to_csv(path)
            if path.exists():
                tables.append(pd.read_csv(path))
        if tables:
            report_scenario(scenario, pd.concat(tables))


if __name__ == "__main__":
    main()
