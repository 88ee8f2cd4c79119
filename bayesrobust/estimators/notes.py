"""Notes on a point fit: ignored options, ties, exact fits and unidentified coefficients."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from bayesrobust.data.design import Design
from bayesrobust.data.messages import describe_choices, describe_rows
from bayesrobust.data.spelling import describe_spelling_variants
from bayesrobust.estimators.problem import RegressionProblem, Solution
from bayesrobust.estimators.uncertainty import CovarianceEstimator
from bayesrobust.numerics.scale import find_largest_tie

_BAYESIAN_ONLY_OPTIONS = (
    "xerr",
    "censored",
    "event",
    "trusted",
    "group",
    "sigma",
    "autocorrelation",
)
_MAX_UNIT_LEVERAGE_NOTES = 3  # further rows of leverage 1 share one note
_EXACT_FIT_TOLERANCE = 3  # a residual within this many rounding floors counts as zero


def find_unsupported_options(design: Design) -> list[str]:
    """List the options of ``design`` that the classical estimators ignore."""
    return [name for name in _BAYESIAN_ONLY_OPTIONS if name in design.options]


def describe_fit(
    design: Design, problem: RegressionProblem, solution: Solution, uncertainty: CovarianceEstimator
) -> Iterator[str]:
    """Yield a note for each unusual feature of the input or the fit."""
    yield from design.notes
    yield from describe_spelling_variants(design)
    if unused := find_unsupported_options(design):
        yield f"A classical estimator has no model for {describe_choices(unused)}, and ignores it."
    if not solution.irls_result.converged[0]:
        yield "The iteration reached max_iter before it converged."
    yield from _describe_response(design, problem, solution)

    if aliased := list(compress(design.terms, problem.basis.is_aliased)):
        yield (
            f"The data cannot separate {describe_choices(aliased)} (collinear terms). The fitted "
            "values are determined; these coefficients are the minimum-norm solution."
        )
    is_unsupported = uncertainty.find_unsupported_contrasts(np.eye(len(design.terms)))
    if is_unsupported.any():
        terms = describe_choices(compress(design.terms, is_unsupported))
        yield f"Every row that informs {terms} has zero weight, so the fit does not determine it."
    if problem.n == problem.rank:
        yield "There are no more rows than free coefficients, so the scale cannot be estimated."
        return
    for row in uncertainty.unit_leverage_rows[:_MAX_UNIT_LEVERAGE_NOTES]:
        terms = describe_choices(compress(design.terms, uncertainty.find_dependent_terms(row)))
        label = describe_rows(design.labels[[row]])
        yield f"The coefficient of {terms} rests on one row ({label}), which cannot be checked."
    if len(remaining := uncertainty.unit_leverage_rows[_MAX_UNIT_LEVERAGE_NOTES:]):
        yield f"Other coefficients rest on one row each: {describe_rows(design.labels[remaining])}."


def _describe_response(
    design: Design, problem: RegressionProblem, solution: Solution
) -> Iterator[str]:
    value, tie_count = find_largest_tie(problem.response)
    is_at_resolution = problem.rounding_floor < solution.scale == problem.scale_floor
    if tie_count == problem.n > 1:
        yield f"The response {design.response!r} is constant at {value:g}."
    elif tie_count > max(problem.n / 2, 2) or is_at_resolution:
        note = f"{tie_count:,} of {problem.n:,} responses are tied at {value:g}."
        if is_at_resolution:
            note += f" The scale is held at {problem.scale_floor:.3g} by the data's resolution."
        yield note
    abs_residuals = np.abs(solution.irls_result.residuals[0])
    exact_count = int(np.sum(abs_residuals <= _EXACT_FIT_TOLERANCE * problem.rounding_floor))
    if exact_count > problem.n / 2:
        yield (
            f"The fit is exact on {exact_count:,} of {problem.n:,} rows, so the standard errors "
            "reflect numerical precision, not residual variation."
        )
