"""Default priors for linear coefficients."""

from dataclasses import fields, replace
from itertools import compress
from typing import Any

import numpy as np

from bayesrobust.defaults.context import BuildContext
from bayesrobust.errors import InputError
from bayesrobust.model.parameters import CorrelatedCoefficients
from bayesrobust.model.priors import Prior
from bayesrobust.model.terms import Mean
from bayesrobust.model.terms.linear import LinearMean
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import Basis

_PRIOR_SD = 100.0  # of a coefficient, in multiples of response scale / column scale
# A narrower prior has at most this fraction of the data's precision.
_MAX_PRECISION_RATIO = 1e-3
# It is at least this many response scales wide, which changes the log odds of two modes by < 0.02.
_MIN_PRIOR_SD = 5.0


def build_weak_prior(centre: float, sd: float, is_flat: bool) -> Prior:
    """Build a default prior. ``centre`` is the initial estimate, since PyMC starts at the mean."""
    return Prior("Flat") if is_flat else Prior("Normal", mu=float(centre), sigma=float(sd))


def build_linear_mean(
    name: str,
    centres: dict[str, float],
    basis: Basis,
    residual_scale: float,
    response_scale: float,
    user_priors: UserPriors,
    is_flat: bool = False,
    prior_sds: Array | None = None,
    **options: Any,
) -> LinearMean:
    """Build a linear mean whose default priors are centred on ``centres``, keyed by label.

    ``response_scale`` sets the default ``prior_sds``, and ``residual_scale`` the unit of the
    sampler's coordinates. ``options`` are passed to `LinearMean.from_centre`.
    """
    base_sd = _PRIOR_SD * response_scale
    if prior_sds is None:
        # The marginal sds of Zellner's g-prior, which are larger for correlated columns.
        prior_sds = base_sd * np.hypot.reduce(basis.to_coefficients, axis=1, initial=0.0)
        prior_sds = np.where(prior_sds > 0, prior_sds, base_sd)
    priors = {
        label: user_priors.resolve_prior(label, build_weak_prior(centre, sd, is_flat))
        for (label, centre), sd in zip(centres.items(), prior_sds, strict=True)
    }
    aliased = list(compress(centres, basis.is_aliased))
    if aliased and all(priors[label].family == "Flat" for label in aliased):
        raise InputError(
            f"The terms {', '.join(aliased)} are collinear, so flat priors give an improper "
            "posterior. Remove one of these terms, or keep the default priors."
        )
    step = min(residual_scale / np.sqrt(len(basis.Q)), np.inf if is_flat else base_sd)
    centre = np.array(list(centres.values()))
    return LinearMean.from_centre(name, priors, centre, basis.whitening, step, prior_sds, **options)


def narrow_default_prior(context: BuildContext, mean: Mean) -> Mean:
    """Give ``mean`` a g-prior that predicts responses like the data's, if no estimate changes.

    That requires a bound on the standard errors, which the residuals give only for independent
    rows of equal variance. The residuals of all rows count, since any of them may be an inlier.
    """
    design, settings, basis = context.design, context.settings, context.initial_fits.basis
    is_plain_regression = (
        settings.likelihood.is_additive
        and design.has_independent_exact_rows
        and all(x is None for x in (design.yerr, design.weights, design.scale_X, design.cluster))
    )
    has_default_priors = not (
        settings.flat_coefficients or dict(settings.priors).keys() & design.terms
    )
    is_identified = basis.rank == len(design.terms) < design.n
    if not (
        isinstance(mean, LinearMean)
        and is_plain_regression
        and has_default_priors
        and is_identified
    ):
        return mean
    response_scale, residual_dof = context.search.response_scale, design.n - basis.rank
    multiple = max(_MIN_PRIOR_SD, (_MAX_PRECISION_RATIO * residual_dof) ** -0.5)
    fitted_sd = multiple * max(response_scale, context.reference_fit.rms)
    if fitted_sd >= _PRIOR_SD * response_scale:
        return mean
    sds = fitted_sd * np.hypot.reduce(basis.to_coefficients, axis=1, initial=0.0)
    arguments = {f.name: getattr(mean.coefficients, f.name) for f in fields(mean.coefficients)}
    arguments["priors"] = tuple(
        build_weak_prior(centre, sd, False)
        for centre, sd in zip(arguments["centre"], sds, strict=True)
    )
    coefficients = CorrelatedCoefficients(**arguments, coordinate_sd=fitted_sd / mean.step_size)
    return replace(mean, coefficients=coefficients)
