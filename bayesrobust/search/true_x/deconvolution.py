"""Density deconvolution: a Normal mixture for values measured with known, independent errors.

Arrays have their axes in the order (components, variables, rows), omitting any that do not apply.
There are ``k`` variables and ``n`` rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.scale import compute_robust_scale
from bayesrobust.numerics.starts import fit_lad_subsets

_MAX_COMPONENTS = 6
_SEARCH_ROW_COUNT = 5000  # larger samples are thinned to select the number of components
# EM iteration limits: to compare splits, to converge, and to refit on all rows after thinning.
_TRIAL_STEPS, _MAX_STEPS, _REFIT_STEPS = 5, 100, 25
_TOLERANCE = 0.02  # EM stops when a step gains no more log likelihood than this
_SPLIT_OFFSET = 0.8  # distance of a split component's new means from the old, in its sds
# Lower bounds on a component's variance, as fractions of the median error variance and of the
# robust residual variance of the measured values.
_MIN_ERROR_VARIANCE_RATIO, _MIN_RESIDUAL_VARIANCE_RATIO = 0.03, 1e-4


@dataclass(frozen=True)
class NormalMixture:
    """The distribution of the true values.

    With probability ``weights[c]``, row ``i`` is Normal with mean ``coordinates @ Q[i] + means[c]``
    and covariance ``covariances[c]``. ``mean`` and ``covariance`` exclude the term in ``Q``.
    """

    coordinates: Array
    weights: Array
    means: Array
    covariances: Array

    @property
    def mean(self) -> Array:
        return self.weights @ self.means

    @property
    def covariance(self) -> Array:
        deviations = self.means - self.mean
        outer_products = deviations[:, None] * deviations[..., None]
        return np.tensordot(self.weights, self.covariances + outer_products, 1)


@dataclass(frozen=True)
class NoisySample:
    """Measured values ``x`` (k, n), error ``variances`` (k, n), and a basis ``Q`` for the mean."""

    x: Array
    variances: Array
    Q: Array

    def select_rows(self, rows: Array) -> NoisySample:
        return NoisySample(self.x[:, rows], self.variances[:, rows], self.Q[rows])

    @cached_property
    def ols_coordinates(self) -> Array:
        return np.linalg.lstsq(self.Q, self.x.T)[0].T

    @cached_property
    def min_component_sds(self) -> Array:
        """The lower bound on a component's standard deviation in each variable."""
        residual_sds, all_rows = [], np.ones((1, len(self.Q)), dtype=bool)
        for x in self.x:
            # Least absolute deviations: under least squares, one outlier inflates every residual.
            min_sd = 1e-6 * compute_robust_scale(x)
            residuals = x - self.Q @ fit_lad_subsets(self.Q, x, all_rows, min_sd)[0]
            residual_sds.append(max(compute_robust_scale(residuals), min_sd))
        error_bound = _MIN_ERROR_VARIANCE_RATIO * np.median(self.variances, axis=1)
        residual_bound = _MIN_RESIDUAL_VARIANCE_RATIO * np.square(residual_sds)
        return np.sqrt(np.maximum(error_bound, residual_bound))


class ComponentAssignment:
    """The E-step: responsibilities and marginal log densities of a sample under a mixture.

    ``score`` (k, n) and ``curvature`` (k, k, n) are the negated first and second derivatives of a
    row's log density in its measured x. ``scores`` and ``precisions`` are those for each component.
    """

    def __init__(self, sample: NoisySample, population: NormalMixture) -> None:
        k = len(sample.x)
        self.sample, self.population = sample, population
        self.residuals = sample.x - population.coordinates @ sample.Q.T
        covariances = population.covariances[..., None] + np.eye(k)[..., None] * sample.variances
        self.precisions, log_determinants = _invert_covariances(covariances)
        deviations = self.residuals - population.means[..., None]
        self.scores = np.einsum("cijn,cjn->cin", self.precisions, deviations)
        mahalanobis = np.einsum("cin,cin->cn", self.scores, deviations)
        log_joint = np.log(population.weights)[:, None] - 0.5 * (log_determinants + mahalanobis)
        max_log_joint = log_joint.max(axis=0)
        unnormalized = np.exp(log_joint - max_log_joint)
        total = unnormalized.sum(axis=0)
        self.responsibilities = unnormalized / total
        self.log_densities = max_log_joint + np.log(total)
        self.log_likelihood = float(np.nan_to_num(self.log_densities.sum(), nan=-np.inf))

    @property
    def score(self) -> Array:
        return np.einsum("cn,cin->in", self.responsibilities, self.scores)

    @property
    def curvature(self) -> Array:
        deviations = self.scores - self.score
        by_component = self.precisions - deviations[:, None] * deviations[:, :, None]
        return np.einsum("cn,cijn->ijn", self.responsibilities, by_component)


def fit_deconvolved_mixture(sample: NoisySample) -> NormalMixture:
    """Fit the distribution of the true values, adding components while the BIC improves."""
    k, n = sample.x.shape
    subsample = sample
    if n > _SEARCH_ROW_COUNT:
        # Include the extremes, so that rare outlying values get a component.
        extremes = [sample.x.argmin(axis=1), sample.x.argmax(axis=1)]
        rows = np.union1d(thin_evenly(np.arange(n), _SEARCH_ROW_COUNT), extremes)
        subsample = sample.select_rows(rows)
    parameters_per_component = (k + 1) * (k + 2) // 2
    bic_penalty = 0.5 * parameters_per_component * np.log(len(subsample.Q))
    max_components = min(_MAX_COMPONENTS, n // parameters_per_component)
    residuals = subsample.x - subsample.ols_coordinates @ subsample.Q.T
    covariances = (residuals @ residuals.T / len(subsample.Q))[None]
    covariances = _clip_eigenvalues(covariances, subsample.min_component_sds)
    with np.errstate(all="ignore"):
        start = NormalMixture(subsample.ols_coordinates, np.ones(1), np.zeros((1, k)), covariances)
        best = _run_em(ComponentAssignment(subsample, start), _MAX_STEPS)
        for _ in range(max_components - 1):
            trials = (
                _run_em(ComponentAssignment(subsample, mixture), _TRIAL_STEPS)
                for mixture in _propose_larger_mixtures(best)
            )
            larger = _run_em(max(trials, key=lambda trial: trial.log_likelihood), _MAX_STEPS)
            if larger.log_likelihood <= best.log_likelihood + bic_penalty:
                break
            best = larger
        if subsample is not sample:
            best = _run_em(ComponentAssignment(sample, best.population), _REFIT_STEPS)
    return best.population


def _propose_larger_mixtures(fit: ComponentAssignment) -> Iterator[NormalMixture]:
    """Yield mixtures with one more component.

    Each component is split along each variable. The last proposal instead adds a component at the
    row with the lowest density.
    """
    current = fit.population
    for c, covariance in enumerate(current.covariances):
        indices = np.r_[np.arange(len(current.weights)), c]
        weights = current.weights[indices] / np.where(indices == c, 2, 1)
        for offset in _SPLIT_OFFSET * covariance / np.sqrt(np.diag(covariance))[:, None]:
            means, covariances = current.means[indices], current.covariances[indices]
            means[[c, -1]] += [-offset, offset]
            covariances[[c, -1]] -= np.outer(offset, offset)
            yield NormalMixture(current.coordinates, weights, means, covariances)
    new_weight = 1 / len(fit.log_densities)
    yield NormalMixture(
        current.coordinates,
        np.append(current.weights * (1 - new_weight), new_weight),
        np.vstack([current.means, fit.residuals[:, fit.log_densities.argmin()]]),
        np.concatenate([current.covariances, current.covariance[None]]),
    )


def _run_em(fit: ComponentAssignment, max_steps: int) -> ComponentAssignment:
    for _ in range(max_steps):
        try:
            updated = ComponentAssignment(fit.sample, _run_m_step(fit))
        except np.linalg.LinAlgError:  # a component has no responsibility for any row
            break
        gain = updated.log_likelihood - fit.log_likelihood
        fit = updated if gain > 0 else fit
        if not gain > _TOLERANCE:
            break
    return fit


def _run_m_step(fit: ComponentAssignment) -> NormalMixture:
    """Update the mixture, with one Fisher scoring step for each group of parameters.

    Only the component labels are treated as missing data. Treating the true values as missing too
    would take hundreds of iterations where the errors are large.
    """
    current, responsibilities, precisions = fit.population, fit.responsibilities, fit.precisions
    count, k, n = fit.scores.shape
    weighted_precisions = precisions * responsibilities[:, None, None]
    mean_information = weighted_precisions.sum(axis=-1)
    mean_steps = np.linalg.solve(mean_information, fit.scores @ responsibilities[..., None])[..., 0]
    scores = fit.scores - np.einsum("cijn,cj->cin", precisions, mean_steps)

    coordinates, Q = current.coordinates.copy(), fit.sample.Q
    if Q.shape[1] > 1:  # an intercept alone is redundant with the component means
        for j in range(k):
            weights = weighted_precisions[:, j, j].sum(axis=0)
            target = np.einsum("cn,cn->n", responsibilities, scores[:, j]) / weights
            step = compute_wls_step(Q, target[None], weights[None] / weights.mean())[0]
            coordinates[j] += step
            scores -= precisions[:, :, j] * (Q @ step)

    # The score and the Fisher information for each covariance matrix, both times two.
    gradient = (scores * responsibilities[:, None]) @ scores.mT - mean_information
    products = weighted_precisions.reshape(count, -1, n) @ precisions.reshape(count, -1, n).mT
    information = products.reshape(count, k, k, k, k).swapaxes(2, 3).reshape(count, k * k, k * k)
    covariance_steps = np.linalg.solve(information, gradient.reshape(count, -1, 1))
    covariances = current.covariances + covariance_steps.reshape(count, k, k)
    return replace(
        current,
        coordinates=coordinates,
        weights=responsibilities.mean(axis=1),
        means=current.means + mean_steps,
        covariances=_clip_eigenvalues(covariances, fit.sample.min_component_sds),
    )


def _clip_eigenvalues(covariances: Array, min_sds: Array) -> Array:
    """Raise the eigenvalues of each covariance to at least 1, in units of ``min_sds``."""
    units = np.outer(min_sds, min_sds)
    eigenvalues, eigenvectors = np.linalg.eigh(covariances / units)
    # The relative bound keeps each matrix positive definite despite rounding error.
    eigenvalues = np.maximum(eigenvalues, np.maximum(1.0, 1e-12 * eigenvalues[:, -1:]))
    return (eigenvectors * eigenvalues[:, None]) @ eigenvectors.mT * units


def _invert_covariances(matrices: Array) -> tuple[Array, Array]:
    """Compute inverses and log determinants of (components, k, k, n) matrices.

    Gauss-Jordan elimination is vectorized over the rows, where LAPACK would loop over them.
    """
    log_determinant = np.zeros_like(matrices[:, 0, 0])
    for j in range(matrices.shape[1]):
        inverse_pivot = 1 / matrices[:, j, j]
        row, column = matrices[:, j] * inverse_pivot[:, None], matrices[:, :, j]
        matrices = matrices - column[:, :, None] * row[:, None]
        matrices[:, j], matrices[:, :, j] = row, -column * inverse_pivot[:, None]
        matrices[:, j, j] = inverse_pivot
        log_determinant -= np.log(inverse_pivot)
    return matrices, log_determinant
