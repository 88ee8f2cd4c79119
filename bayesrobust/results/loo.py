"""Leave-one-out cross-validation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesrobust.backends.posterior import Posterior
from bayesrobust.errors import require_count, require_flag, warn_not_converged
from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.importance import (
    compute_pareto_k_threshold,
    compute_psis_weights,
    log_sum_exp,
)
from bayesrobust.numerics.threads import limit_blas_threads, map_in_threads
from bayesrobust.progress import Progress
from bayesrobust.results.outlier_folds import Resolver, find_possible_outliers
from bayesrobust.results.refit import (
    compute_pointwise_log_likelihood,
    compute_unit_leverage_mask,
)
from bayesrobust.results.refit_plan import RefitPlan
from bayesrobust.results.result import Result
from bayesrobust.results.simulation import DrawBudget

_CHUNK_CELLS = 2**20  # draws times rows in one chunk of importance sampling
_CURVE_CHUNK_MULTIPLIER = 4  # enlarges the chunks of a mean that cannot be evaluated by row
_WAIC_BUDGET = DrawBudget(max_cells=20_000_000, min_draws=200)
_MIN_SUBSAMPLE = 20  # smallest allowed value of subsample


@dataclass(frozen=True, eq=False)
class Loo:
    """The result of leave-one-out cross-validation, with ArviZ's attribute names.

    Attributes
    ----------
    elpd, se : float
        The expected log pointwise predictive density, for the response in its own units, and its
        standard error. Higher is better.
    p : float
        The effective number of parameters.
    elpd_i, pareto_k : Series
        By row; NaN where a row was dropped. ``pareto_k`` is also NaN outside a subsample.
    good_k : float
        The Pareto k above which a row needs a refit.
    refitted, unreliable : Index
        Of the possible outliers and the rows above `good_k`, those that were refitted, and those
        that were not.
    subsampling_se : float
        The standard error that subsampling adds; zero without it.
    n_samples : int
        The number of posterior draws.
    notes : tuple of str
        Messages on refits, subsampling and reliability.
    observed : Series
        The responses that were predicted.
    """

    elpd: float
    se: float
    p: float
    elpd_i: pd.Series
    pareto_k: pd.Series
    good_k: float
    refitted: pd.Index
    unreliable: pd.Index
    subsampling_se: float
    n_samples: int
    notes: tuple[str, ...]
    observed: pd.Series

    @property
    def warning(self) -> bool:
        """Whether any row's estimate is unreliable."""
        return len(self.unreliable) > 0

    def to_arviz(self) -> Any:
        """Convert to an ArviZ ``ELPDDataLOO``, with rows indexed by position in the table."""
        import xarray as xr
        from arviz_stats.utils import ELPDDataLOO

        rows = np.flatnonzero(self.elpd_i.notna())
        elpd_i, pareto_k, observed = (
            xr.DataArray(series.to_numpy()[rows], {"row": rows}, name=series.name)
            for series in (self.elpd_i, self.pareto_k, self.observed)
        )
        return ELPDDataLOO(
            elpd=self.elpd,
            se=self.se,
            p=self.p,
            n_samples=self.n_samples,
            n_data_points=len(rows),
            scale="log",
            warning=self.warning,
            good_k=self.good_k,
            elpd_i=elpd_i,
            pareto_k=pareto_k,
            observed=observed,
        )

    def __repr__(self) -> str:
        prefix = "UNRELIABLE: " if self.warning else ""
        headline = (
            f"{prefix}Leave-one-out on {self.elpd_i.count():,} rows: "
            f"elpd {self.elpd:,.1f} (se {self.se:,.1f}), {self.p:,.1f} effective parameters"
        )
        return "\n".join([headline, *(f"- {note}" for note in self.notes)])


def cross_validate(
    fit: Result,
    starts: Array,
    resolve: Resolver,
    max_refits: int,
    subsample: int | None,
    progress: bool,
) -> Loo:
    """Cross-validate by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017).

    ``starts`` holds unconstrained starting points for the refits, with shape (starts, ndim).
    ``resolve`` repeats the search on a subset of the rows. See `Fit.loo` for the other arguments.
    """
    require_count("max_refits", max_refits, 0)
    require_flag("progress", progress)
    if subsample is not None:
        require_count("subsample", subsample, _MIN_SUBSAMPLE)
    design, draw_count = fit.design, len(fit.theta)
    good_k, notes = compute_pareto_k_threshold(draw_count), _build_fit_notes(fit)
    with limit_blas_threads(), Progress(progress) as bar:
        outliers = find_possible_outliers(fit)
        subsampling_se = 0.0
        if subsample is None or design.n <= subsample:
            lpd, penalty, k = _compute_psis_terms(fit, np.arange(design.n), bar)
        else:
            lpd, penalty, k, subsampling_se = _subsample_terms(fit, outliers, subsample, bar)
            notes.append(
                f"Importance sampling was run on {subsample:,} rows: the most influential, and a "
                "random sample that corrects a WAIC approximation for the rest. Subsampling adds "
                f"a standard error of {subsampling_se:.2g}."
            )
        # Unit-leverage rows have importance weights with no finite mean, which k can miss.
        k[compute_unit_leverage_mask(fit)] = np.inf
        refits = RefitPlan.from_pareto_k(outliers, k, good_k, max_refits)
        refit_scores = refits.compute_scores(fit, starts, resolve, bar)

    is_refitted = ~np.isnan(refit_scores)
    elpd_i = np.where(is_refitted, refit_scores, lpd - penalty)
    notes += refits.describe_successes(design.labels, is_refitted)
    if len(unreliable := design.labels[refits.find_unreliable_rows(is_refitted)]):
        notes.append(refits.describe_unreliable_rows(unreliable))
        warn_not_converged(notes[-1])
    return Loo(
        elpd=float(elpd_i.sum()),
        se=float(np.hypot(_compute_standard_error(elpd_i), subsampling_se)),
        p=float(np.sum(lpd - elpd_i)),
        elpd_i=design.to_row_series(elpd_i, "elpd_i"),
        pareto_k=design.to_row_series(k, "pareto_k"),
        good_k=good_k,
        refitted=design.labels[is_refitted],
        unreliable=unreliable,
        subsampling_se=subsampling_se,
        n_samples=draw_count,
        notes=tuple(notes),
        observed=design.to_row_series(design.y.copy(), "observed"),
    )


def _subsample_terms(
    fit: Result, outliers: Array, subsample: int, bar: Progress
) -> tuple[Array, Array, Array, float]:
    """Approximate `_compute_psis_terms` for all rows, and return the standard error of the sum."""
    theta = _WAIC_BUDGET.thin_draws(fit.theta, fit.design.n)
    lpd, penalty = _compute_waic_terms(fit.posterior, theta, bar)
    if len(outliers):  # their density as new rows is lower, since those belong to no cluster
        as_new_rows = fit.posterior.drop_outlier_columns().select_rows(np.sort(outliers))
        penalty[outliers] += (lpd - _compute_waic_terms(as_new_rows, theta, bar)[0])[outliers]
    is_inlier = ~np.isin(np.arange(len(lpd)), outliers)
    psis_rows, sample = _choose_rows(np.where(is_inlier, penalty, 0.0), subsample)
    sample, k = sample[is_inlier[sample]], np.full(len(lpd), np.nan)
    approximate_penalty = penalty[sample]
    # Keep every approximate lpd: their errors cancel in the sum only if none is replaced.
    _, penalty[psis_rows], k[psis_rows] = _compute_psis_terms(fit, psis_rows, bar)
    errors, is_approximated = penalty[sample] - approximate_penalty, np.isnan(k) & is_inlier
    penalty[is_approximated] += errors.mean()
    return lpd, penalty, k, float(is_approximated.sum() * errors.std() / np.sqrt(len(errors)))


def _compute_psis_terms(fit: Result, rows: Array, bar: Progress) -> Array:
    """Return each row's lpd, its penalty lpd - elpd, and its Pareto k, with shape (3, rows)."""
    theta, as_new_rows = fit.theta, fit.posterior.drop_outlier_columns()
    relative_efficiency = min(1.0, float(fit.trace.ess.mean()) / len(theta))

    def compute_chunk_terms(chunk: slice) -> Array:
        log_likelihood = compute_pointwise_log_likelihood(fit.posterior, theta, rows[chunk])
        log_weights, k = compute_psis_weights(-log_likelihood, relative_efficiency)
        lpd = log_sum_exp(log_likelihood) - np.log(len(theta))
        if fit.spec.contamination:
            log_likelihood = compute_pointwise_log_likelihood(as_new_rows, theta, rows[chunk])
        bar.add_steps(len(k))
        return np.array([lpd, lpd - log_sum_exp(log_likelihood + log_weights), k])

    bar.start_stage("Leaving rows out", len(rows))
    # A curve is evaluated on every row for each chunk, so it gets fewer and larger ones.
    cells = _CHUNK_CELLS * (1 if fit.spec.mean.is_rowwise else _CURVE_CHUNK_MULTIPLIER)
    return np.hstack(
        map_in_threads(
            compute_chunk_terms, split_row_blocks(len(rows), max(1, cells // len(theta)))
        )
    )


def _compute_waic_terms(posterior: Posterior, theta: Array, bar: Progress) -> tuple[Array, Array]:
    """Return each row's lpd and WAIC penalty, in one pass over the draws ``theta``."""
    n = posterior.n
    log_total, (total, squares) = np.full(n, -np.inf), np.zeros((2, n))
    origin = posterior.evaluate_all_rows(
        theta[:1], lambda block: block.build_density().log_density()
    )[0]
    bar.start_stage(
        "Scoring rows", len(theta) * sum(len(rows) for _, rows in posterior.rows_by_kind)
    )
    with np.errstate(all="ignore"):
        for block in posterior.iter_blocks(theta):
            rows = block.columns["position"]
            change = block.build_density().log_density() - origin[rows]
            log_total[rows] = np.logaddexp(log_total[rows], log_sum_exp(change.T))
            total[rows] += change.sum(axis=0)
            squares[rows] += np.square(change).sum(axis=0)
            bar.add_steps(change.size)
    variance = (squares - total**2 / len(theta)) / (len(theta) - 1)
    return origin + log_total - np.log(len(theta)), variance


def _choose_rows(influence: Array, count: int) -> tuple[Array, Array]:
    """Return the ``count`` rows for importance sampling, and the random sample among them.

    Half are the most influential rows, and the sample is drawn from the rest. The random order
    depends only on the number of rows and ``count``, so compared fits share their sample.
    """
    influential = np.argpartition(influence, -(count // 2))[-(count // 2) :]
    candidates = np.random.default_rng(0).choice(len(influence), count, replace=False)
    sample = candidates[~np.isin(candidates, influential)][: count - len(influential)]
    return np.union1d(influential, sample), sample


def _compute_standard_error(terms: Array) -> float:
    """Compute the standard error of the sum of ``terms``, without overflow."""
    return float(np.hypot.reduce(terms - terms.mean()) * np.sqrt(len(terms) / (len(terms) - 1)))


def _build_fit_notes(fit: Result) -> list[str]:
    notes = []
    if not fit.trace.has_converged:
        notes.append("The fit has not converged, so these numbers cannot be relied on.")
    if fit.design.time is not None:
        notes.append(
            "With autocorrelation, each row is predicted one step ahead, given the previous row. "
            "The held-out row is still used to predict the next one."
        )
    return notes
