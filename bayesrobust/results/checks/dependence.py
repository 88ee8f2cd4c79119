"""Checks on structure in the residuals: serial correlation and lack of fit."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.scale import compute_normal_scores, median
from bayesrobust.results.checks.context import CheckContext, Note

# A serial correlation is reported above this value, and above this many standard errors.
_MIN_CORRELATION, _MIN_CORRELATION_Z = 0.3, 4.5
_LACK_OF_FIT_SIGNIFICANCE = 1e-3
_MIN_LACK_OF_FIT_FRACTION = 1 / 3  # of the residual variance
_MIN_REPLICATED_CELLS = 4  # cells with two or more rows that the F test needs
_LOG_VARIANCE_OFFSET = 0.01  # added to a cell's relative variance, which may be 0, before the log


def check_serial_correlation(context: CheckContext) -> Iterator[str]:
    """Report autocorrelated residuals, unless the model has ``autocorrelation=``."""
    design, inlier_count = context.design, context.measured_inlier_mask.sum()
    threshold = max(_MIN_CORRELATION, _MIN_CORRELATION_Z / np.sqrt(inlier_count + 1))
    if design.time is not None or abs(context.serial_correlation) <= threshold:
        return
    is_grouped = context.series_codes is not None
    scope = " within groups" if is_grouped else ""
    consequence = ", so the intervals are unreliable."
    if is_grouped and context.spec.is_calibrated:
        consequence = ". The coefficients' intervals allow for that, but predictions do not."
    text = (
        "Serial correlation: the residuals have a lag-1 autocorrelation of "
        f"{context.serial_correlation:.2f}{scope}{consequence} For a time series, pass "
        "autocorrelation=; otherwise a term may be missing, or the table may be sorted by the "
        "response."
    )
    yield text if design.cluster is None else Note(text)


def check_lack_of_fit(context: CheckContext) -> Iterator[str]:
    """Run the lack-of-fit F test against pure error. A cell is a set of rows with equal X."""
    design, rows = context.design, np.flatnonzero(context.measured_inlier_mask)
    if (
        not design.has_independent_exact_rows
        or design.cluster is not None
        or context.is_exact
        or not len(rows)
    ):
        return
    # One column is enough to rule out replicates, and cheaper than hashing the rows.
    if len(np.unique(design.X[rows, -1])) > len(rows) - _MIN_REPLICATED_CELLS:
        return
    hashes = pd.util.hash_pandas_object(pd.DataFrame(design.X[rows]), index=False)
    cells = pd.factorize(hashes)[0]
    sizes = np.bincount(cells)
    lack_dof, error_dof = len(sizes) - context.basis.rank, len(rows) - len(sizes)
    if lack_dof < 1 or np.sum(sizes > 1) < _MIN_REPLICATED_CELLS:
        return
    residuals, precisions = context.residuals[rows], context.nominal_sds[rows] ** -2
    means = np.bincount(cells, precisions * residuals) / np.bincount(cells, precisions)
    squares = np.bincount(cells, precisions * np.square(residuals - means[cells]))
    variances = squares[sizes > 1] / (sizes[sizes > 1] - 1)
    median_variance = median(variances)
    if not median_variance > 1e-12 * np.mean(precisions * np.square(residuals)):
        return  # duplicated rows are not replicates

    # The variance may depend on the mean. That trend is estimated from the within-cell variances
    # alone, so lack of fit cannot bias it.
    scores = compute_normal_scores(np.bincount(cells, design.y[rows] - residuals) / sizes)
    trend_terms = np.column_stack([np.ones(len(sizes)), scores])
    log_variances = np.log(variances / median_variance + _LOG_VARIANCE_OFFSET)
    trend = compute_wls_step(
        trend_terms[sizes > 1], log_variances[None], sizes[None, sizes > 1] - 1.0
    )
    cell_weights = np.exp(-trend_terms @ trend[0])
    Q, weights = context.basis.Q[rows], precisions * cell_weights[cells]
    deviations = means[cells] - Q @ compute_wls_step(Q, means[None, cells], weights[None])[0]
    lack_squares, error_squares = weights @ np.square(deviations), cell_weights @ squares
    f_statistic = lack_squares / lack_dof / (error_squares / error_dof)
    fraction = lack_squares * (1 - 1 / max(f_statistic, 1.0)) / (lack_squares + error_squares)
    if (
        fraction > _MIN_LACK_OF_FIT_FRACTION
        and fdtrc(lack_dof, error_dof, f_statistic) < _LACK_OF_FIT_SIGNIFICANCE
    ):
        worst_rows = rows[cells == cells[np.argmax(weights * np.square(deviations))]]
        remedy = "Add a term, or try a transformation" if design.terms else "Try another curve"
        yield (
            f"Lack of fit: the means of replicates lie {np.sqrt(f_statistic):.1f} times as far "
            f"from the fit as pure error predicts (F = {f_statistic:.1f} on {lack_dof} and "
            f"{error_dof} degrees of freedom), furthest at {context.format_rows(worst_rows)}. "
            f"{remedy}."
        )
