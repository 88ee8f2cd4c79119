"""EM for a generalized linear model with outliers, on a batch of candidate fits at once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesrobust.model.initial_fit import OUTLIER_Z_THRESHOLD
from bayesrobust.model.noise import Family
from bayesrobust.model.noise.family import compute_row_log_densities
from bayesrobust.model.priors import Prior
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.irls import compute_weighted_gram
from bayesrobust.search.candidates.clusters import MAX_MEMBERSHIP

_MAX_STEP = 2.0  # in eta_scale for a typical row's predictor, and in the log of the dispersion
_BOUND_FRACTION = 0.9  # keeps an outlier fraction below this multiple of its upper bound
_MIN_LOG_DENSITY = -1e6  # replaces undefined log densities
_DIFFERENCE_STEP = 1e-4  # in eta_scale, for the score of a censored row


@dataclass(frozen=True)
class GlmFits:
    """Candidate fits, along the first axis of every array.

    ``membership`` is the further outlier probability of the rows that ``is_in_region`` marks.
    """

    coordinates: Array
    dispersion: Array
    outlier_fraction: Array
    max_outlier_fraction: Array
    is_in_region: Array
    membership: Array

    def __len__(self) -> int:
        return len(self.coordinates)

    def __getitem__(self, indices: Array | list[int]) -> Self:
        return type(self)(*(array[indices] for array in vars(self).values()))

    def with_outlier_fraction(self, fraction: Array) -> Self:
        bounded = np.minimum(fraction, _BOUND_FRACTION * self.max_outlier_fraction)
        return replace(self, outlier_fraction=bounded)


@dataclass(frozen=True)
class GlmProblem:
    """The linear or linearized model ``eta = Q @ coordinates + offset``.

    Attributes
    ----------
    outlier_family : Family or None
        None for a plain fit.
    prior_mean, prior_precision : arrays
        The Normal prior on the coordinates.
    eta_scale : float
        The size of a large change in ``eta``.
    is_eligible : bool array, optional
        As in `GlmContamination`.
    """

    family: Family
    outlier_family: Family | None
    dispersion_prior: Prior | None
    Q: Array
    y: Array
    censored: Array | None
    offset: Array
    is_untrusted: Array
    prior_mean: Array
    prior_precision: Array
    eta_scale: float
    is_eligible: Array | None = None

    @property
    def saturated_eta(self) -> Array:
        return self.family.compute_saturated_eta(self.y, 0.5)

    def select_rows(self, rows: Array) -> Self:
        trials = {"trials": np.broadcast_to(getattr(self.family, "trials", 1), self.y.shape)[rows]}
        return replace(
            self,
            family=self.family.with_values(trials),
            outlier_family=self.outlier_family and self.outlier_family.with_values(trials),
            censored=None if self.censored is None else self.censored[rows],
            **{name: getattr(self, name)[rows] for name in ("Q", "y", "offset", "is_untrusted")},
        )

    def compute_eta(self, fits: GlmFits) -> Array:
        return fits.coordinates @ self.Q.T + self.offset

    def compute_score_and_information(
        self, fits: GlmFits, outlier_probability: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Compute both for ``eta``.

        In a textbook GLM, a censored row gets the information of an uncensored one. Survival times
        can be mostly censored, so other families use the observed information.
        """
        eta, family = self.compute_eta(fits), self._bind_dispersion(fits.dispersion)
        score, information = family.compute_score_and_information(self.y, eta, outlier_probability)
        if self.censored is not None:
            step = _DIFFERENCE_STEP * self.eta_scale
            above, below = (self._compute_log_densities(family, eta + h) for h in (step, -step))
            tail_score = (1 - outlier_probability) * (above - below) / (2 * step)
            score = np.where(self.censored, tail_score, score)
            if not family.is_exponential_dispersion:
                curvature = (2 * self._compute_log_densities(family, eta) - above - below) / step**2
                tail_information = (1 - outlier_probability) * curvature.clip(0)
                information = np.where(self.censored, tail_information, information)
        return score, information

    def run_e_step(self, fits: GlmFits) -> tuple[Array, Array]:
        """Compute each row's log density and outlier probability."""
        eta = self.compute_eta(fits)
        log_inlier = self._compute_log_densities(self._bind_dispersion(fits.dispersion), eta)
        if self.outlier_family is None:
            return log_inlier, np.zeros_like(eta)
        prior = fits.outlier_fraction * (1.0 if self.is_eligible is None else self.is_eligible)
        prior = (prior + (1 - prior) * fits.membership * fits.is_in_region) * self.is_untrusted
        outlier = prior * np.exp(self._compute_log_densities(self.outlier_family, eta))
        total = (1 - prior) * np.exp(log_inlier) + outlier + 1e-300
        return np.log(total), outlier / total

    def run_em(self, fits: GlmFits, iterations: int, may_reject: Array | bool = True) -> GlmFits:
        """Run EM. Where ``may_reject`` is false, a row is an inlier, or omitted if in a region."""
        is_included = ~fits.is_in_region | may_reject
        for _ in range(iterations):
            outlier_probability = self.run_e_step(fits)[1] * may_reject
            fits = self._update_coordinates(fits, outlier_probability, is_included)
            fits = self.update_noise_parameters(fits, outlier_probability, is_included)
        return fits

    def update_noise_parameters(
        self, fits: GlmFits, outlier_probability: Array, is_included: Array | bool = True
    ) -> GlmFits:
        """Update the outlier fractions, and take one Newton step in the log of the dispersion."""
        is_inside = fits.is_in_region * self.is_untrusted
        is_outside = ~fits.is_in_region * self.is_untrusted
        fraction = (np.vecdot(outlier_probability, is_outside) + 0.5) / (is_outside.sum(axis=1) + 1)
        membership = np.vecdot(outlier_probability, is_inside) / (is_inside.sum(axis=1) + 0.25)
        membership = np.where(membership > 0, membership, fits.membership[:, 0])
        fits = replace(fits, membership=membership[:, None].clip(0, MAX_MEMBERSHIP))
        fits = fits.with_outlier_fraction(fraction[:, None])
        if self.dispersion_prior is None:
            return fits
        eta, weights = self.compute_eta(fits), (1 - outlier_probability) * is_included
        log_posteriors = []
        for trial in np.multiply.outer(np.exp([-0.5, 0.0, 0.5]), fits.dispersion):
            log_densities = self._compute_log_densities(self._bind_dispersion(trial), eta)
            log_prior = self.dispersion_prior.log_density(trial) + np.log(trial)
            log_posteriors.append(np.vecdot(log_densities, weights)[:, None] + log_prior)
        low, middle, high = log_posteriors
        step = (high - low) / np.maximum(4 * (2 * middle - low - high), 1e-9)
        return replace(fits, dispersion=fits.dispersion * np.exp(step.clip(-_MAX_STEP, _MAX_STEP)))

    def find_contradicted_rows(self, fits: GlmFits) -> Array:
        """Mark the rows whose saturated ``eta`` is several standard errors from each candidate's.

        Without a few rows, the others may be almost separated. Their fit is then steep but poorly
        determined, and contradicts no row.
        """
        weights = self.compute_score_and_information(fits)[1] * (1 - self.run_e_step(fits)[1])
        covariances = np.linalg.inv(self.compute_precision(np.nan_to_num(weights)))
        errors = np.sqrt([np.vecdot(self.Q @ covariance, self.Q) for covariance in covariances])
        return np.abs(self.compute_eta(fits) - self.saturated_eta) > OUTLIER_Z_THRESHOLD * errors

    def find_improbable_rows(self, fits: GlmFits) -> Array:
        """Mark the discrete responses whose probability under each candidate is below 1 / rows."""
        family = self._bind_dispersion(fits.dispersion)
        return self._compute_log_densities(family, self.compute_eta(fits)) < -np.log(len(self.y))

    def compute_precision(self, information: Array) -> Array:
        """Compute the coordinates' posterior precision from each row's ``information``."""
        return compute_weighted_gram(self.Q, information) + self.prior_precision

    def _update_coordinates(
        self, fits: GlmFits, outlier_probability: Array, is_included: Array
    ) -> GlmFits:
        """Take one step of Fisher scoring, shortened if it is long or leaves the link's domain."""
        score, information = (
            np.nan_to_num(array * is_included)
            for array in self.compute_score_and_information(fits, outlier_probability)
        )
        gradient = score @ self.Q - (fits.coordinates - self.prior_mean) @ self.prior_precision
        step = np.linalg.solve(self.compute_precision(information), gradient[..., None])[..., 0]
        divisors = np.maximum(
            np.linalg.norm(step, axis=1) / (_MAX_STEP * self.eta_scale),
            self.family.link_functions.compute_step_divisor(
                self.compute_eta(fits), step @ self.Q.T
            ),
        )
        return replace(fits, coordinates=fits.coordinates + step / np.maximum(divisors, 1)[:, None])

    def _bind_dispersion(self, dispersion: Array) -> Family:
        return self.family.with_values({self.family.dispersion_name: dispersion})

    def _compute_log_densities(self, family: Family, eta: Array) -> Array:
        log_densities = compute_row_log_densities(family, self.y, self.censored, eta, 1.0)
        return np.fmax(log_densities, _MIN_LOG_DENSITY)
