"""`estimate`, and the registry of its methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bayesrobust.data import Design, build_design
from bayesrobust.data.messages import describe_choices, raise_for_invalid_rows, suggest_name
from bayesrobust.data.options import describe_column, get_yerr_columns
from bayesrobust.errors import InputError, warn_not_converged
from bayesrobust.estimators import em, high_breakdown, m_estimators
from bayesrobust.estimators.losses import Loss
from bayesrobust.estimators.options import EstimatorOptions, read_options
from bayesrobust.estimators.problem import RegressionProblem, Solution, guard_floating_point
from bayesrobust.estimators.result import PointFit
from bayesrobust.numerics.arrays import Array


@dataclass(frozen=True)
class EstimatorMethod:
    """An estimator, the options that it accepts, and whether it resists high-leverage outliers."""

    fit: Callable[[RegressionProblem, EstimatorOptions], Solution]
    option_names: tuple[str, ...]
    resists_leverage: bool = False


_MIN_WEIGHT = 1e-100  # a fit whose largest weight is no greater has rejected every row
_ITERATION_OPTIONS = ("start", "tol", "max_iter", "seed")
_TUNED_LOSS_OPTIONS = ("c", "efficiency", "scale", *_ITERATION_OPTIONS)
METHODS = {
    "ols": EstimatorMethod(m_estimators.fit_ols, ("scale",)),
    "huber": EstimatorMethod(m_estimators.fit_huber, _TUNED_LOSS_OPTIONS),
    "cauchy": EstimatorMethod(m_estimators.fit_cauchy, _TUNED_LOSS_OPTIONS),
    "tukey": EstimatorMethod(m_estimators.fit_tukey, _TUNED_LOSS_OPTIONS),
    "m": EstimatorMethod(m_estimators.fit_custom_loss, ("loss", "scale", *_ITERATION_OPTIONS)),
    "s": EstimatorMethod(
        high_breakdown.fit_s, ("c", "efficiency", "breakdown", *_ITERATION_OPTIONS), True
    ),
    "mm": EstimatorMethod(high_breakdown.fit_mm, ("loss", "breakdown", *_TUNED_LOSS_OPTIONS), True),
    "ransac": EstimatorMethod(high_breakdown.fit_ransac, ("c", "scale", "max_iter", "seed"), True),
    "student_t": EstimatorMethod(em.fit_student_t, ("nu", "scale", *_ITERATION_OPTIONS)),
    "mixture": EstimatorMethod(em.fit_mixture, ("inlier_share", "scale", *_ITERATION_OPTIONS)),
}


def estimate(
    formula: str,
    data: Any,
    method: str = "mm",
    *,
    yerr: Any = None,
    weights: Any = None,
    cluster: Any = None,
    covariance: str | None = None,
    c: float | None = None,
    scale: float | None = None,
    start: Any = None,
    tol: float | None = None,
    max_iter: int | None = None,
    efficiency: float | None = None,
    breakdown: float | None = None,
    nu: float | None = None,
    inlier_share: float | None = None,
    loss: Callable[[Array], Array] | Loss | None = None,
    seed: int | None = None,
    context: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> PointFit:
    """Fit a linear model with a classical estimator.

    Parameters
    ----------
    formula, data, context
        As for `fit`.
    method : str
        "ols", "huber", "cauchy", "tukey", "s", "mm", "ransac", "student_t", "mixture", or "m"
        with a custom `loss`. Only "s", "mm" and "ransac" resist high-leverage outliers.
    yerr : column name, array or number, optional
        Positive error bars. Residuals are divided by them throughout.
    weights : column name or array, optional
        Relative precisions, as in weighted least squares.
    cluster : column name or array, optional
        Labels of clusters within which errors may be correlated. Standard errors are then CR2, with
        Satterthwaite's degrees of freedom.
    covariance : {"HC3"}, optional
        Heteroscedasticity-consistent standard errors; with `cluster`, the jackknife's (CR3).
    c : float, optional
        The tuning constant, in units of the residual scale. For RANSAC, the half-width of the
        consensus band.
    scale : float, optional
        Fix the residual scale at this value. With `yerr`, 1 leaves the error bars unscaled.
    start : sequence, mapping, Series or fit, optional
        Starting coefficients. For S and MM they replace the search.
    tol : float, default 1e-8
        Stop when a step moves the fitted values by less than `tol` times the residual scale.
    max_iter : int, default 5000
        The maximum number of iterations.
    efficiency : float, optional
        Choose `c` for this efficiency on Normal errors.
    breakdown : float, default 0.5
        The breakdown point of S and MM.
    nu : float, optional
        The degrees of freedom of "student_t"; estimated if omitted.
    inlier_share : float, default 0.5
        The initial inlier fraction of "mixture".
    loss : function or Loss, optional
        rho(u) for an array u of standardised residuals, for "m" and "mm".
    seed : int, default 0
        For random subsets and the bootstrap.

    Returns
    -------
    PointFit
        The coefficients, their standard errors, and per-row weights and residuals.

    Raises
    ------
    InputError
        For invalid data, and for any option that the method does not use.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached.

    Examples
    --------
    >>> import bayesrobust as br
    >>> fit = br.estimate("log_light ~ log_te", br.datasets.load("stars"))
    >>> fit.params.round(2).tolist()
    [-4.97, 2.25]
    """
    design = build_design(
        formula, data, yerr=yerr, weights=weights, cluster=cluster, context=context
    )
    if design.has_random_effects or design.outcomes:
        raise InputError(
            "br.estimate does not support random effects, smooth terms or a labelled response; "
            f"got formula {formula!r}. Use br.fit, with likelihood='plain' for a non-robust model."
        )
    if design.weights is not None and design.yerr is not None:
        raise InputError("weights together with yerr is not supported. Leave one out.")
    return estimate_design(
        design,
        method,
        c=c,
        scale=scale,
        start=start,
        tol=tol,
        max_iter=max_iter,
        efficiency=efficiency,
        breakdown=breakdown,
        nu=nu,
        inlier_share=inlier_share,
        loss=loss,
        seed=seed,
        covariance=covariance,
        **unknown,
    )


def estimate_design(design: Design, method: str = "mm", **options: Any) -> PointFit:
    """Run `estimate` on an existing `Design`."""
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(
            f"There is no method {method!r}.{suggest_name(str(method), METHODS)} "
            f"Choose from {describe_choices(METHODS)}."
        )
    estimator = METHODS[method]
    settings = read_options(options, method, (*estimator.option_names, "covariance"), design.terms)
    error_bars = (
        design.relative_sds / design.unit_weight_scale if design.yerr is None else design.yerr
    )
    remedy = "A classical estimator divides by the error bars, so they must be positive."
    column = " and ".join(map(describe_column, get_yerr_columns(design.options)))
    subject = column if column == "yerr" else f"yerr (column {column})"
    raise_for_invalid_rows(error_bars == 0, error_bars, design.labels, subject, remedy)

    with guard_floating_point():
        predictors = design.predictors if estimator.resists_leverage else None
        problem = RegressionProblem(design.X, design.y_minus_offset, error_bars, predictors)
        solution = estimator.fit(problem, settings)
        fit = PointFit(method, design, problem, solution, settings)
    if not solution.irls_result.weights.max() > _MIN_WEIGHT:
        raise InputError(
            f"method={method!r} gives every row zero weight at scale {fit.scale:.3g}. Give a "
            "larger scale or c, a start closer to the data, or a formula with an intercept."
        )
    if not fit.converged:
        warn_not_converged(
            f"method={method!r} did not converge in max_iter={settings.max_iter} steps. "
            "Raise max_iter or tol."
        )
    return fit
