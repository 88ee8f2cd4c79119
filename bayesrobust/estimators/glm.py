"""Generalised linear models by maximum likelihood, and by robust quasi-likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.estimators.fit_summary import FitSummary, estimate_cluster_errors
from bayesrobust.estimators.m_estimators import HUBER_C
from bayesrobust.estimators.problem import REJECTION_DISTANCE
from bayesrobust.model.noise import Bernoulli, Family
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.irls import compute_weighted_gram, compute_wls_step
from bayesrobust.numerics.sandwich import MAX_DEGREES_OF_FREEDOM

_MAX_ITERATIONS, _TOLERANCE = 40, 1e-6  # of Fisher scoring; the tolerance is relative to max |eta|
_CURVE_TOLERANCE = 1e-5  # likewise, for a curve, whose Jacobian is a finite difference
_MIN_ETA_SCALE = 1e-3  # the floor on max |eta| in that test
# Separation needs a deviance residual below _BOUNDARY_RESIDUAL. It is attributed to the terms whose
# last step in eta exceeds _DIVERGENCE_FRACTION of the largest.
_BOUNDARY_RESIDUAL, _DIVERGENCE_FRACTION = 1e-3, 0.02
_DISPERSION_UPDATES = 4  # alternations between the dispersion and the coefficients
_LOG_DISPERSION_BOUNDS = (-12, 18)  # the search interval
_MAX_RESTARTS = 4  # of the robust fit, whose steps are shorter than Newton's
_DIFFERENCE_STEP = 0.03  # in eta, for the numerical derivative of the robust score

# Maps the linear predictor eta to each row's score and working weight.
type EstimatingEquations = Callable[[Array], tuple[Array, ...]]


@dataclass(frozen=True)
class _GlmSolution:
    coordinates: Array
    eta: Array
    last_step: Array
    converged: bool


def _run_fisher_scoring(
    design: Design,
    family: Family,
    basis: Basis,
    start: Array,
    equations: EstimatingEquations,
) -> _GlmSolution:
    Q, offset = basis.Q, 0.0 if design.offset is None else design.offset
    coordinates = compute_wls_step(Q, (start - offset)[None], np.ones((1, design.n)))[0]
    for _ in range(_MAX_ITERATIONS):
        eta = Q @ coordinates + offset
        score, weights = map(np.nan_to_num, equations(eta))
        step = compute_wls_step(Q, (score / (weights + 1e-300))[None], weights[None])[0]
        length = np.linalg.norm(step) / (1 + np.abs(eta).mean())
        link_divisor = family.link_functions.compute_step_divisor(eta, Q @ step).max()
        coordinates = coordinates + step / max(1.0, length, link_divisor)
        eta_scale = np.abs(eta).max(initial=_MIN_ETA_SCALE)
        if converged := np.abs(Q @ step).max() < _TOLERANCE * eta_scale:
            break
    return _GlmSolution(coordinates, Q @ coordinates + offset, step, bool(converged))


def _apply_weights(design: Design, *arrays: Array) -> tuple[Array, ...]:
    return arrays if design.weights is None else tuple(design.weights * a for a in arrays)


def _to_binary_design(design: Design) -> Design:
    """Build a binary problem that is separated exactly if a two-part or ordinal one is."""
    if design.zero_X is not None:
        terms = tuple(f"zero[{term}]" for term in design.zero_terms)
        return replace(design, y=1.0 * (design.y == 0), X=design.zero_X, terms=terms, offset=None)
    # Each row lies above the threshold below its category, and below the next threshold.
    codes = np.unique(design.y, return_inverse=True)[1]
    rows = np.concatenate([np.flatnonzero(codes > 0), np.flatnonzero(codes < codes.max())])
    is_above = np.arange(len(rows)) < np.count_nonzero(codes)
    X = np.hstack([design.X[rows], np.eye(codes.max())[codes[rows] - is_above]])
    return replace(design, y=1.0 * is_above, X=X, offset=None)


def find_separated_terms(design: Design, family: Family) -> list[str]:
    """Find the terms whose maximum-likelihood estimates are infinite (separation)."""
    if family.predictor_names:
        design, family = _to_binary_design(design), Bernoulli()
    if not (family.is_discrete and design.terms):  # a curve has no terms
        return []
    family, basis = family.with_trials(design), build_orthogonal_basis(design.X)
    with np.errstate(all="ignore"):
        start = family.compute_saturated_eta(design.y, 0.5)
        fit = _run_fisher_scoring(
            design,
            family,
            basis,
            start,
            lambda eta: family.compute_score_and_information(design.y, eta),
        )
        residuals = family.compute_deviance_residuals(design.y, fit.eta[None])[0]
        is_at_boundary = np.abs(residuals) < _BOUNDARY_RESIDUAL
    if fit.converged or not is_at_boundary.any():
        return []
    column_ranges = np.abs(design.X - design.X[0]).max(axis=0)
    eta_steps = np.abs(basis.to_coefficients @ fit.last_step) * column_ranges
    diverging_terms = [
        term
        for term, eta_step in zip(design.terms, eta_steps, strict=False)  # thresholds have no term
        if eta_step > _DIVERGENCE_FRACTION * eta_steps.max()
    ]
    return diverging_terms or list(design.terms[:1])


def fit_maximum_likelihood(design: Design, family: Family, start: Array) -> FitSummary:
    """Fit by maximum likelihood, from the linear predictor ``start`` and any initial dispersion."""
    from scipy.optimize import minimize_scalar

    def evaluate_equations(eta: Array) -> tuple[Array, ...]:
        return _apply_weights(design, *family.compute_score_and_information(y, eta))

    def compute_loss(log_dispersion: float) -> float:
        trial_family = family.with_values({name: np.exp(log_dispersion)})
        log_densities = trial_family.log_density(y, fit.eta, 1.0)
        return -_apply_weights(design, log_densities)[0].sum()

    name = family.dispersion_name
    family, basis, y = family.with_trials(design), build_orthogonal_basis(design.X), design.y
    with np.errstate(all="ignore"):
        fit = _run_fisher_scoring(design, family, basis, start, evaluate_equations)
        for _ in range(_DISPERSION_UPDATES if name else 0):
            family = family.with_values(
                {name: np.exp(minimize_scalar(compute_loss, bounds=_LOG_DISPERSION_BOUNDS).x)}
            )
            fit = _run_fisher_scoring(design, family, basis, fit.eta, evaluate_equations)
        scores, weights = evaluate_equations(fit.eta)
        information = compute_weighted_gram(basis.Q, weights[None])[0]
    covariance = np.linalg.pinv(information, rtol=1e-300, hermitian=True)
    return _summarize_fit(design, basis, fit, covariance, scores, weights, np.zeros(design.n, bool))


def fit_curve_by_likelihood(
    design: Design, family: Family, curve: Curve, start: Array
) -> FitSummary:
    """Fit a curve by maximum likelihood, by refitting its linearization from ``start``."""
    for _ in range(_MAX_ITERATIONS):
        eta, J = curve.evaluate_at(design.X.T, start), curve.compute_jacobian(design.X.T, start)
        fit = fit_maximum_likelihood(replace(design, X=J, offset=eta - J @ start), family, eta)
        change, start = fit.estimates - start, np.clip(fit.estimates, curve.lower, curve.upper)
        if np.abs(J @ change).max() < _CURVE_TOLERANCE * np.abs(eta).max():
            return fit
    return replace(fit, converged=False)


def fit_robust_quasi_likelihood(design: Design, family: Family, start: Array) -> FitSummary:
    """Fit with Huber's psi on the Pearson residuals (Cantoni and Ronchetti 2001).

    The dispersion is fixed at that of ``family``, and ``start`` is the initial linear predictor.
    """
    family, basis, y = family.with_trials(design), build_orthogonal_basis(design.X), design.y

    def evaluate_equations(eta: Array) -> tuple[Array, ...]:
        mean, relative_sd = family.compute_mean(eta), np.sqrt(family.compute_relative_variance(eta))
        limits = (mean * (1 + side * HUBER_C * relative_sd) for side in (-1, 1))
        (low, low_mean), (high, high_mean) = (
            (
                family.compute_tail_probability(limit, eta, relative_sd, -1),
                family.compute_partial_mean(limit, eta),
            )
            for limit in limits
        )
        # Subtracting the expectation of psi makes the estimator Fisher consistent.
        expected_psi = (
            HUBER_C * (1 - high - low) + (high_mean - low_mean - high + low) / relative_sd
        )
        slope = family.link_functions.log_mean_derivative(eta) / relative_sd
        psi = np.clip((y / mean - 1) / relative_sd, -HUBER_C, HUBER_C)
        return _apply_weights(design, (psi - expected_psi) * slope, slope**2)

    with np.errstate(all="ignore"):
        fit = _run_fisher_scoring(design, family, basis, start, evaluate_equations)
        for _ in range(_MAX_RESTARTS):
            if not fit.converged:
                fit = _run_fisher_scoring(design, family, basis, fit.eta, evaluate_equations)
        step = _DIFFERENCE_STEP / np.sqrt(evaluate_equations(fit.eta)[1] + 1)
        below, scores, above = (
            np.nan_to_num(evaluate_equations(fit.eta + k * step)[0]) for k in (-1, 0, 1)
        )
        slopes = (below - above) / (2 * step)
        bread, meat = compute_weighted_gram(basis.Q, np.array([slopes, scores**2]))
        rejected = np.abs(family.compute_deviance_residuals(y, fit.eta)) > REJECTION_DISTANCE
    inverse = np.linalg.pinv(bread, hermitian=True)
    return _summarize_fit(design, basis, fit, inverse @ meat @ inverse, scores, slopes, rejected)


def _summarize_fit(
    design: Design,
    basis: Basis,
    fit: _GlmSolution,
    covariance: Array,
    scores: Array,
    information: Array,
    rejected: Array,
) -> FitSummary:
    """Summarise ``fit``. With clusters, ``scores`` and ``information`` replace ``covariance``."""
    to_coefficients = basis.to_coefficients
    standard_errors = np.sqrt(np.abs(np.vecdot(to_coefficients @ covariance, to_coefficients)))
    degrees_of_freedom = np.array(MAX_DEGREES_OF_FREEDOM)
    if design.cluster is not None:
        standard_errors, degrees_of_freedom = estimate_cluster_errors(
            design.X, scores, information, design.cluster
        )
    return FitSummary.from_standard_errors(
        to_coefficients @ fit.coordinates,
        standard_errors,
        rejected,
        fit.converged,
        degrees_of_freedom,
    )
