"""The quantities of a finished fit that the checks share."""

from functools import cached_property

import numpy as np

from bayesrobust.backends.posterior import Posterior
from bayesrobust.data import describe_rows
from bayesrobust.inference.trace import Trace
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.settings import SearchSummary, Settings
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.scale import compute_normal_scores, compute_rounding_floor, median
from bayesrobust.results.fitted import compute_fitted_family, compute_fitted_moments

MIN_DISPERSION_DOF = 5  # residual degrees of freedom needed to check the size of the residuals
_MAX_SERIAL_ROWS = 100_000  # leading inliers used for the serial correlation
_MIN_SERIAL_PAIRS = 3  # with fewer adjacent pairs the serial correlation is reported as 0


class Note(str):
    """A message that a caution check downgrades to a note."""


class CheckContext:
    """A finished fit, as input to the checks.

    Attributes
    ----------
    draws : dict of arrays of shape (draws, size)
        The reported draws, by parameter name.
    residuals, scale : arrays of shape (n,)
        Each row's residual and standard deviation. For a GLM they are the working residual and
        its standard deviation, on the scale of the linear predictor ``eta``.
    is_flagged, measured_inlier_mask : boolean arrays of shape (n,)
        The flagged outliers; and the rows that are neither flagged nor censored.
    basis : Basis
        An orthogonal basis for the design matrix, or for a curve's Jacobian.
    residual_dof : int
        The number of uncensored rows minus the rank of ``basis``.
    """

    def __init__(
        self, posterior: Posterior, settings: Settings, trace: Trace, search: SearchSummary
    ) -> None:
        self.design, self.spec, self.settings = posterior.design, posterior.spec, settings
        self.trace, self.search = trace, search
        self.coefficient_names = posterior.spec.coefficient_names
        draws = trace.constrained_draws.reshape(-1, posterior.ndim)
        self.draws = self.spec.layout.split_values(draws)
        mean, self.scale = compute_fitted_moments(posterior, draws)
        self.residuals = posterior.columns["y"] - mean
        self._has_residual = np.ones(self.design.n, bool)
        if isinstance(likelihood := self.spec.likelihood, GlmLikelihood):
            self.family, self.eta = compute_fitted_family(posterior, likelihood, draws)
            with np.errstate(all="ignore"):
                score, weights = self.family.compute_score_and_information(self.design.y, self.eta)
            self.residuals, self.scale = score / (weights + 1e-100), (weights + 1e-100) ** -0.5
            self._has_residual = weights != 0  # a hurdle's zeros have no information on eta
        self.is_flagged = trace.is_flagged
        self.measured_inlier_mask = ~self.is_flagged & self.design.is_uncensored
        self.measured_inlier_mask &= self._has_residual
        self.basis = self.spec.mean.build_basis(self.design)
        self.residual_dof = int(self.design.is_uncensored.sum()) - self.basis.rank

    def format_rows(self, rows: Array) -> str:
        """Name the rows at these indices by their labels, as in "rows 3 and 7"."""
        return describe_rows(self.design.labels[rows])

    @cached_property
    def coefficient_sds(self) -> Array:
        return self.draws["beta"].std(axis=0)

    @property
    def is_slope(self) -> Array:
        """The mask of the coefficients other than the intercept."""
        return np.array([name != "Intercept" for name in self.coefficient_names])

    @property
    def is_wls_applicable(self) -> bool:
        """Whether weighted least squares (WLS) on the inliers approximates the model."""
        return self.spec.mean.is_linear and self.design.has_independent_exact_rows

    @cached_property
    def is_exact(self) -> bool:
        """Whether the inliers' median absolute residual is within rounding error of zero."""
        magnitudes = np.abs(self.residuals[~self.is_flagged & self._has_residual])
        return bool(len(magnitudes) and median(magnitudes) < compute_rounding_floor(self.design.y))

    @cached_property
    def sqrt_weights(self) -> Array:
        """Square roots of the WLS weights: inlier probability over variance, or 0 if flagged."""
        inlier_probability = (1 - self.trace.outlier_probability) * ~self.is_flagged
        return np.sqrt(inlier_probability) / self.nominal_sds

    @cached_property
    def weighted_basis(self) -> Basis:
        """An orthogonal basis for the weighted rows, whose coordinates map to those of `basis`."""
        return build_orthogonal_basis(self.basis.Q * self.sqrt_weights[:, None])

    @cached_property
    def nominal_sds(self) -> Array:
        """Each row's relative standard deviation, excluding an automatic ``scatter_trend``."""
        if "scatter_trend" in self.draws:
            return np.ones(self.design.n)
        return self.scale / median(self.scale[self._has_residual])

    @property
    def series_codes(self) -> Array | None:
        """The codes of the groups or clusters within which rows count as adjacent."""
        return self.design.cluster if self.design.series_codes is None else self.design.series_codes

    @cached_property
    def serial_correlation(self) -> float:
        """The lag-1 autocorrelation of the inliers' residuals, within series.

        It uses Normal scores, so it does not depend on the residuals' distribution.
        """
        rows = np.flatnonzero(self.measured_inlier_mask)[:_MAX_SERIAL_ROWS]
        codes = np.zeros(len(rows), int) if self.series_codes is None else self.series_codes[rows]
        order = np.argsort(codes, kind="stable")
        rows, codes = rows[order], codes[order]
        z, is_pair = (self.residuals / self.scale)[rows], codes[1:] == codes[:-1]
        if is_pair.sum() < _MIN_SERIAL_PAIRS or self.is_exact or np.ptp(z) == 0:
            return 0.0
        scores, Q, sizes = compute_normal_scores(z), self.basis.Q[rows], np.bincount(codes)[codes]
        # With tied responses, the residuals' ranks follow the fitted values and so the sort order
        # of the table. Regressing the scores on the predictors removes that.
        if self.spec.probability_cap is not None and len(self.spec.probability_cap.intervals):
            scores -= Q @ compute_wls_step(Q, scores[None], np.ones((1, len(rows))))[0]
        scores -= np.bincount(codes, scores)[codes] / sizes
        variance = scores @ scores / np.sum(1 - 1 / sizes) + 1e-300
        # Centring a series of m rows gives each pair a covariance of -1 / m.
        products = scores[1:] * scores[:-1] / variance + 1 / sizes[1:]
        return float(products[is_pair].mean().clip(-1, 1))
