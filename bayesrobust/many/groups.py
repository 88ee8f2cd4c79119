"""Fitting each group from its own seed, on parallel workers."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from bayesrobust.api import Fit, Model
from bayesrobust.api.functions import build_curve_model
from bayesrobust.errors import InputError
from bayesrobust.inference.trace import Trace
from bayesrobust.many.selection import compute_p_values
from bayesrobust.numerics.arrays import Array
from bayesrobust.progress import Progress
from bayesrobust.results.verdict import Diagnostics

# Memory budget for stored draws. Groups beyond it are sampled again on access.
_MAX_STORED_BYTES = 200_000_000
STORED_CI_PROB = 0.95  # interval probability of the stored summaries
_SEED_BYTES = 6  # bytes of the SHA-256 digest that form a group's seed


@dataclass(frozen=True)
class GroupFitter:
    """The arguments that all groups share, from which any group's fit can be reproduced."""

    formula: str | Callable[..., Any]
    model_options: dict[str, Any]
    sampling_options: dict[str, Any]
    seed: int
    families: Mapping[Hashable, str]  # for groups that could infer another family

    def build_model(self, key: Hashable, table: pd.DataFrame) -> Model:
        if callable(self.formula):
            return build_curve_model(self.formula, table, **self.model_options)
        family: dict[str, Any] = {"family": self.families[key]} if key in self.families else {}
        return Model(self.formula, table, **self.model_options | family)

    def fit(self, key: Hashable, table: pd.DataFrame) -> Fit:
        seed = _derive_group_seed(self.seed, key)
        return self.build_model(key, table).run(seed=seed, **self.sampling_options)


@dataclass(frozen=True)
class GroupResult:
    """The stored part of one group's fit. ``trace`` is None beyond the memory budget."""

    summary: pd.DataFrame
    p_values: Array  # of the coefficients, which are the first rows of the summary
    outlier_probability: Array
    diagnostics: Diagnostics
    trace: Trace | None


def _derive_group_seed(seed: int, key: Hashable) -> int:
    # A missing label casts an integer column to float, which must not change the other seeds.
    parts = key if isinstance(key, tuple) else (key,)
    labels = [
        str(int(part) if isinstance(part, float) and part.is_integer() else part) for part in parts
    ]
    return int.from_bytes(hashlib.sha256(ascii([seed, *labels]).encode()).digest()[:_SEED_BYTES])


def _fit_group(fitter: GroupFitter, key: Hashable, table: pd.DataFrame) -> GroupResult | str:
    """Fit one group, and return its result or an error message."""
    try:
        fit = fitter.fit(key, table)
        probability = fit.outlier_probability.to_numpy()
        return GroupResult(
            fit.summary(STORED_CI_PROB),
            compute_p_values(fit),
            probability,
            fit.diagnostics,
            fit.trace,
        )
    except InputError as error:
        return str(error)
    except Exception as error:  # a failure in one group must not abort the others
        return f"{type(error).__name__}: {error}"


def fit_groups(
    fitter: GroupFitter,
    table: pd.DataFrame,
    row_indices: dict[Hashable, Array],
    n_jobs: int | None,
    progress: bool,
) -> dict[Hashable, GroupResult | str]:
    from bayesrobust.parallel import run_tasks

    keys, remaining_bytes = list(row_indices), _MAX_STORED_BYTES
    results: dict[Hashable, GroupResult | str] = {}

    def build_task(index: int) -> Callable[[], GroupResult | str]:
        return partial(_fit_group, fitter, keys[index], table.iloc[row_indices[keys[index]]])

    with Progress(progress) as bar:
        bar.start_stage("Fitting groups", len(keys))
        for index, result in run_tasks(build_task, len(keys), n_jobs):
            if isinstance(result, TimeoutError):
                result = "No worker was left to run it."
            elif isinstance(result, Exception):
                result = f"Its worker died, perhaps for lack of memory ({type(result).__name__})."
            elif isinstance(result, GroupResult) and result.trace:
                trace = result.trace
                arrays = (
                    trace.constrained_draws,
                    trace.log_density,
                    *trace.noise_model_draws.values(),
                )
                remaining_bytes -= sum(array.nbytes for array in arrays)
                result = result if remaining_bytes > 0 else replace(result, trace=None)
            results[keys[index]] = result
            bar.add_steps()
    return results
