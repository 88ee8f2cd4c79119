"""The default fit on real datasets, compared with the classical fit and MM.

    python -m benchmarks.real [--split development] [--quick] [--output-directory DIR] [study ...]

`real_tables.py` builds the problems, and `real_studies.py` computes their metrics. The defaults are
tuned on the development split, and results are reported on the test split. `--quick` takes about
five minutes. With an output directory, each study saves its results as CSV, with one row per
dataset, and a later run reads them instead of refitting.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed

import bayesrobust as br
from benchmarks import real_studies, real_tables
from benchmarks.methods import METHODS

# Minimum size of a dataset that serves as a population to sample from.
_MIN_POPULATION_ROWS, _MIN_POPULATION_GROUPS = 1500, 40
_MAX_GROUP_COUNT = 200
# Printed labels for prefixes of the CSV column names.
_METRIC_LABELS = {"found": "recall", "fits that move": "slope shift over one standard error"}


@dataclass(frozen=True)
class Study:
    """A function `measure` to run on every problem with a given response type and design.

    With `--quick`, only the first `quick_count` problems are used.
    """

    measure: Callable
    response_type: str
    design: str
    quick_count: int
    methods: tuple[str, ...] = ("bayesrobust",)
    needs_population: bool = False

    def list_problems(self, split):
        arguments = split, self.response_type, self.design
        if self.design == "grouped":
            problems = map(_limit_group_rows, real_tables.list_problems(*arguments))
            min_count = _MIN_POPULATION_GROUPS if self.needs_population else 0
            problems = (p for p in problems if p.data.g.nunique() >= min_count)
            return list(filter(real_studies.is_identified, problems))
        if self.needs_population:
            problems = real_tables.list_problems(*arguments)
            return [p for p in problems if len(p.data) >= _MIN_POPULATION_ROWS and p.has_full_rank]
        return real_tables.list_truncated_problems(*arguments)


def _limit_group_rows(problem):
    data = problem.data.groupby("g").head(real_studies.MAX_GROUP_ROWS)
    return problem.with_data(data[data.g.isin(data.g.unique()[:_MAX_GROUP_COUNT])])


def build_studies(is_quick):
    coverage = partial(real_studies.measure_coverage, sample_count=3 if is_quick else 8)
    placebo = partial(real_studies.measure_placebo, sample_count=1 if is_quick else 2)
    # A grouped fit takes ten times as long as the others.
    grouped_coverage = partial(coverage, sample_count=1 if is_quick else 2)
    grouped_placebo = partial(placebo, sample_count=1)
    all_methods = tuple(METHODS)
    with_classical, with_mm = ("bayesrobust", "classical"), ("bayesrobust", "MM")
    return {
        "flags": Study(real_studies.measure_flags, "continuous", "numeric", 100, with_mm),
        "levels-continuous": Study(real_studies.measure_level_means, "continuous", "factor", 80),
        "levels-tied": Study(real_studies.measure_level_means, "tied", "factor", 80),
        "coverage-continuous": Study(coverage, "continuous", "mixed terms", 70, all_methods, True),
        "coverage-tied": Study(coverage, "tied", "mixed terms", 70, all_methods, True),
        "coverage-count": Study(coverage, "count", "mixed terms", 40, with_classical, True),
        "coverage-binary": Study(coverage, "binary", "mixed terms", 40, with_classical, True),
        "coverage-grouped": Study(
            grouped_coverage, "continuous", "grouped", 10, with_classical, True
        ),
        "placebo-continuous": Study(placebo, "continuous", "numeric", 200, all_methods),
        "placebo-count": Study(placebo, "count", "numeric", 60, with_classical),
        "placebo-binary": Study(placebo, "binary", "numeric", 60, with_classical),
        "placebo-grouped": Study(grouped_placebo, "continuous", "grouped", 8, with_classical),
        "logistic": Study(real_studies.measure_distance_from_ml, "binary", "numeric", 100),
        "planted": Study(real_studies.measure_planted_errors, "continuous", "numeric", 80, with_mm),
    }


def _measure_without_warnings(measure, method, problem):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return measure(method, problem)
        except br.InputError as error:
            print(f"{problem.name} raised InputError: {error}")
            return {}


def run_study(measure, method, problems, path=None):
    """Return one row of metrics per problem, using the CSV file at `path` as a cache."""
    if path and path.exists():
        return pd.read_csv(path, index_col=0)
    rows = Parallel(-1)(delayed(_measure_without_warnings)(measure, method, p) for p in problems)
    table = pd.DataFrame(rows, [p.name for p in problems], dtype=float).dropna(how="all")
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(path)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=real_tables.SPLITS, default="test")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--max-tables", type=int, help="maximum number of datasets per study")
    parser.add_argument("--output-directory", type=Path)
    parser.add_argument("studies", nargs="*", help="study names or name prefixes")
    arguments = parser.parse_args()
    directory = arguments.output_directory
    print(f"| study | metric | {' | '.join(METHODS)} |\n{'|---' * (2 + len(METHODS))}|")
    for name, study in build_studies(arguments.quick).items():
        if not name.startswith(tuple(arguments.studies or [""])):
            continue
        problems = study.list_problems(arguments.split)
        problems = problems[: study.quick_count if arguments.quick else arguments.max_tables]
        tables = {
            method: run_study(
                study.measure,
                METHODS[method],
                problems,
                directory and directory / f"{name}.{method}.csv",
            )
            for method in study.methods
        }
        means = pd.DataFrame({method: table.mean() for method, table in tables.items()})
        for metric, row in means.reindex(columns=list(METHODS)).iterrows():
            cell_format = "{:.2f}" if metric == "mean error" else "{:.1%}"
            cells = " | ".join(row.map(cell_format.format, na_action="ignore").fillna(""))
            prefix, comma, suffix = metric.partition(",")
            label = _METRIC_LABELS.get(prefix, prefix) + comma + suffix
            dataset_count = len(tables["bayesrobust"])
            print(f"| {name}, {dataset_count} datasets | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
