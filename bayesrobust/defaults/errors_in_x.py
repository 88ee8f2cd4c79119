"""The part of a spec that models predictors with error bars, and its default priors."""

from dataclasses import replace

import numpy as np

from bayesrobust.defaults.context import BuildContext
from bayesrobust.defaults.priors import build_linear_mean
from bayesrobust.model.measurement.adjustment import Adjustment
from bayesrobust.model.measurement.curve_errors import CurveErrorsInX
from bayesrobust.model.measurement.errors_in_x import (
    ErrorsInX,
    ExcludedRows,
    MixtureSd,
    NoisyPredictor,
    StandardizedMixture,
    select_exact_columns,
)
from bayesrobust.model.parameters import ScaledParameter
from bayesrobust.model.priors import Prior
from bayesrobust.numerics.basis import Basis
from bayesrobust.numerics.scale import compute_robust_scale
from bayesrobust.search.true_x.conditional import TrueX, build_noisy_sample, get_noisy_columns
from bayesrobust.search.true_x.deconvolution import (
    NoisySample,
    NormalMixture,
    fit_deconvolved_mixture,
)

_LOADING_PRIOR_SD = 2.5  # in multiples of the noisy predictor's residual sd


def build_true_x_adjustment(context: BuildContext, true_x: TrueX) -> Adjustment:
    """Build the errors-in-x part of the spec, refitting the mixture to the inliers alone.

    For a curve, the mixture fitted to all rows is used and held fixed.
    """
    design, assignment = true_x.design, true_x.assignment
    if true_x.curve is not None:
        (column,), (variance,) = get_noisy_columns(design), assignment.sample.variances
        true_x_variance = np.maximum(variance - variance**2 * assignment.curvature[0, 0], 0.0)
        true_x_mean = true_x.expected_design.X[:, column].copy()
        return CurveErrorsInX(column, true_x_mean, np.sqrt(true_x_variance))
    is_rejected = (
        design.is_uncensored
        & (context.search.inlier_probability < 0.5)
        & context.settings.likelihood.is_robust
    )
    if not 0 < is_rejected.sum() < design.n - 1:
        return _build_errors_in_x(context, true_x.basis, assignment.sample, assignment.population)
    basis, sample = build_noisy_sample(design.select_rows(~is_rejected))
    rows = np.flatnonzero(is_rejected)
    excluded = ExcludedRows(rows, assignment.score[..., rows], assignment.curvature[..., rows])
    errors_in_x = _build_errors_in_x(context, basis, sample, fit_deconvolved_mixture(sample))
    return replace(errors_in_x, left_out=excluded)


def _build_errors_in_x(
    context: BuildContext, basis: Basis, sample: NoisySample, population: NormalMixture
) -> ErrorsInX:
    """Build the ``x_mean``, ``x_sd`` and ``x_loading`` parameters, which start at ``population``.

    ``x_sd`` and ``x_loading`` are the diagonal and off-diagonal entries of the Cholesky factor of
    its covariance. The standardized shape of the mixture is held fixed.
    """
    design, priors = context.design, context.priors
    exact_names = select_exact_columns(design, list(design.xerr))[1]
    cholesky = np.linalg.cholesky(population.covariance)
    predictors: list[NoisyPredictor] = []
    for j, (term, column) in enumerate(zip(design.xerr, get_noisy_columns(design), strict=True)):
        x = sample.x[j]
        scale = float(np.std(x - sample.Q @ sample.ols_coordinates[j])) or compute_robust_scale(x)
        centre = basis.to_coefficients @ population.coordinates[j]
        centre[0] += population.mean[j]
        labels = [f"x_mean[{term}]", *(f"x_mean[{term}, {name}]" for name in exact_names)]
        centres = dict(zip(labels, centre, strict=True))
        mean = build_linear_mean(
            labels[0], centres, basis, scale, scale, priors, is_listed=not exact_names
        )
        sd = priors.scalar(f"x_sd[{term}]", Prior("HalfCauchy", beta=scale))
        if len(population.weights) > 1:
            sd = MixtureSd(sd.name, sd.prior)
        loading_prior = Prior("Normal", mu=0.0, sigma=_LOADING_PRIOR_SD * scale)
        loading_names = [f"x_loading[{term}, {previous.term}]" for previous in predictors]
        loadings = tuple(
            ScaledParameter(name, priors.resolve_prior(name, loading_prior), unit=scale)
            for name in loading_names
        )
        predictors.append(NoisyPredictor(term, column, mean, sd, loadings))
        starts = {p.name: entry for p, entry in zip((*loadings, sd), cholesky[j], strict=False)}
        context.add_fixed_starts({labels[0]: centre} | starts)
    if len(population.weights) == 1:
        return ErrorsInX(tuple(predictors))
    means = np.linalg.solve(cholesky, (population.means - population.mean).T).T
    factors = np.linalg.solve(cholesky, np.linalg.cholesky(population.covariances))
    return ErrorsInX(tuple(predictors), StandardizedMixture(population.weights, means, factors))
