"""Validation of the data and of combinations of options, before a spec is built."""

import numpy as np

from bayesrobust.data import Design, describe_rows
from bayesrobust.errors import InputError
from bayesrobust.estimators.glm import find_separated_terms
from bayesrobust.model.layout import MAX_EFFECTS
from bayesrobust.model.likelihoods import Likelihood
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise import Family, Normal
from bayesrobust.model.settings import Settings
from bayesrobust.numerics.scale import compute_robust_scale, median

_MAX_MAGNITUDE = 1e100  # bound on values and ratios, so that their squares do not overflow


def validate_model_inputs(design: Design, settings: Settings) -> None:
    """Raise `InputError` if no spec supports ``design`` with ``settings``."""
    if design.n < 2:
        raise InputError(f"A fit needs at least 2 complete rows; there is {design.n}.")
    y_scale, max_y = compute_robust_scale(design.y), float(np.abs(design.y).max())
    if max(max_y / y_scale, max_y, 1 / y_scale, np.abs(design.X).max(initial=0)) > _MAX_MAGNITUDE:
        raise InputError(
            f"Values in {design.formula!r} are too large or too small to square: magnitudes, and "
            f"their ratio to the response's scale, must be at most {_MAX_MAGNITUDE:g}, and that "
            f"scale at least {1 / _MAX_MAGNITUDE:g}. Rescale the column, or mark placeholders as "
            "missing."
        )
    if isinstance(settings.likelihood, GlmLikelihood):
        _validate_glm_response(design, settings, settings.likelihood.family)
    if not settings.scatter:
        if design.yerr is None:
            raise InputError(
                "scatter=False removes the residual sd (sigma), so it requires yerr. Pass the "
                "error bars in yerr, or use scatter=True."
            )
        asymmetry = 0.0 if design.yerr_asymmetry is None else np.abs(design.yerr_asymmetry)
        if (is_zero := design.yerr * (1 - asymmetry) == 0).any():
            raise InputError(
                f"yerr ({design.options['yerr']}) is zero in "
                f"{describe_rows(design.labels[is_zero])}, which needs scatter=True."
            )
        if design.scale_X is not None:
            raise InputError(
                "sigma= models the residual sd, which scatter=False removes. Leave one out."
            )
    for group in design.groups:
        if settings.scatter and settings.likelihood.is_additive and len(group.levels) == design.n:
            raise InputError(
                f"Each level of {group.name} has one row, so its effects are confounded with the "
                "residual noise (sigma). Remove the group, or pass yerr with scatter=False."
            )
    if design.yerr is not None and not median(design.yerr) < _MAX_MAGNITUDE:
        raise InputError(f"yerr is above {_MAX_MAGNITUDE:g}, too large to square. Rescale it.")
    _validate_pooled_terms(design)
    _validate_option_pairs(design, settings.likelihood)


def _validate_option_pairs(design: Design, likelihood: Likelihood) -> None:
    has_time, has_weights = design.time is not None, design.weights is not None
    has_xerr, is_censored = bool(design.xerr), design.censored is not None
    is_asymmetric = design.yerr_asymmetry is not None
    varying_terms = {effect.term for group in design.groups for effect in group.effects}
    slopes_label = "group_slopes" if "group_slopes" in design.options else "A slope by group"
    asymmetric_label = "yerr=(minus, plus)"
    for first, second, is_conflict in (
        ("autocorrelation", "censored", has_time and is_censored),
        ("autocorrelation", "xerr", has_time and has_xerr),
        ("weights", "yerr", has_weights and design.yerr is not None),
        ("weights", "xerr", has_weights and has_xerr),
        (asymmetric_label, "censored", is_asymmetric and is_censored),
        (asymmetric_label, "xerr", is_asymmetric and has_xerr),
        (asymmetric_label, "autocorrelation", is_asymmetric and has_time),
        (
            asymmetric_label,
            "inliers that are not Normal",
            is_asymmetric and not _has_normal_inliers(likelihood),
        ),
        (slopes_label, "xerr", bool(varying_terms & set(design.xerr))),
        ("s()", "xerr", any(s.x.label in design.xerr for s in design.encoder.mean.smooths)),
    ):
        if is_conflict:
            raise InputError(f"{first} together with {second} is not supported. Leave one out.")


def _validate_glm_response(design: Design, settings: Settings, family: Family) -> None:
    if design.is_ordinal:  # the responses define the categories
        family = family.with_values(family.get_start_values(design.y))
    family.validate_response(design)
    if family.is_point_mass(design.y).all():
        raise InputError(f"The response {design.response} is zero in every row.")
    if settings.flat_coefficients and (terms := find_separated_terms(design, family)):
        raise InputError(
            f"The rows are separated by {', '.join(terms)}, so flat priors give an improper "
            "posterior. Keep the default priors."
        )


def _has_normal_inliers(likelihood: Likelihood) -> bool:
    if likelihood.is_flexible:
        return True  # with asymmetric yerr, flexible inliers are restricted to Normal
    return isinstance(likelihood.components(likelihood.get_typical_values(), 1.0)[0].family, Normal)


def _validate_pooled_terms(design: Design) -> None:
    names = [group.name for group in design.groups]
    if len(set(names)) < len(names):
        raise InputError(f"{names[-1]} is both in the formula and in group=. Leave one out.")
    for group in design.groups:
        if len(group.levels) < 2:
            label = "group" if group.is_from_keyword else group.name
            raise InputError(
                f"{label} has only one level, so there is nothing to pool. Leave it out."
            )
    effect_count = sum(len(group.levels) * len(group.effects) for group in design.groups)
    if effect_count > MAX_EFFECTS:
        raise InputError(
            f"The groups have {effect_count:,} effects in all, and the limit is {MAX_EFFECTS:,}. "
            "Fit a sample of the levels, or let fewer terms vary."
        )
