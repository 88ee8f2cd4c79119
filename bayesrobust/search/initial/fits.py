"""Initial robust fits of a linear, mixed or nonlinear mean, from which a spec is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design, describe_rows
from bayesrobust.errors import InputError
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.terms.curve import Curve
from bayesrobust.numerics.arrays import Array, reindex_row_sets
from bayesrobust.numerics.basis import Basis, build_orthogonal_basis
from bayesrobust.numerics.irls import compute_wls_step
from bayesrobust.numerics.mixed_model import MixedModel
from bayesrobust.numerics.robust_distances import RobustDistances, compute_robust_distances
from bayesrobust.numerics.scale import (
    compute_relative_scales,
    compute_robust_scale,
    compute_rounding_floor,
    compute_scale_floor,
    estimate_start_scale,
    median,
    standardize_columns,
)
from bayesrobust.numerics.starts import fit_lad_subsets
from bayesrobust.search.initial.curves.fits import find_curve_fits, log_transform_predictors
from bayesrobust.search.initial.curves.formulas import fit_parameter_formulas
from bayesrobust.search.initial.effects import EffectDesign, InitialEffects, fit_effects
from bayesrobust.search.initial.multistart import run_multistart
from bayesrobust.search.initial.regions import find_leverage_regions

_MAX_LEAST_SQUARES_DOF = 2  # with no more residual degrees of freedom, least squares is used
_MAX_BASIS_VALUE = 1e14  # larger entries of Q exhaust the precision of float64


@dataclass(frozen=True)
class InitialFits:
    """Distinct initial fits. The first is the best fit to the low-leverage rows.

    ``basis`` spans the design matrix or a curve's Jacobian. ``scale_floor`` is the minimum scale.
    """

    fits: list[InitialFit]
    basis: Basis
    robust_distances: RobustDistances
    scaled_predictors: Array  # robustly standardized
    regions: list[Array]  # row indices of the high-leverage regions
    is_measured: Array
    scale_floor: float
    residuals: Array  # of the first fit; a censored row's is measured at its limit
    effects: InitialEffects | None = None  # group effects, already subtracted from the residuals

    @property
    def best(self) -> InitialFit:
        return self.fits[0]

    def select_rows(self, mask: Array) -> InitialFits:
        """Restrict the fits to the rows in ``mask``. ``robust_distances`` still covers all rows."""
        if mask.all():
            return self
        return replace(
            self,
            fits=[fit.select_rows(mask) for fit in self.fits],
            basis=replace(self.basis, Q=self.basis.Q[mask]),
            scaled_predictors=self.scaled_predictors[mask],
            regions=reindex_row_sets(self.regions, mask),
            is_measured=self.is_measured[mask],
            residuals=self.residuals[mask],
        )

    @property
    def residual_dof(self) -> int:
        """The number of uncensored rows minus the rank of the basis."""
        return int(self.is_measured.sum()) - self.basis.rank

    def add_hint_fits(self, hints: Sequence[Array]) -> InitialFits:
        """Return a copy with a further fit at each coefficient vector in ``hints``."""
        best, basis, fits = self.best, self.basis, list(self.fits)
        for coefficients in hints:
            transform = np.hstack([basis.to_coefficients, basis.null_space])
            units = np.abs(transform).max(axis=1)
            step = np.linalg.solve(
                transform / units[:, None], (coefficients - best.coefficients) / units
            )
            residuals = best.residuals - basis.Q @ step[: basis.rank]
            scale = estimate_start_scale(residuals / best.relative_scales, best.scale)
            scale = max(scale, self.scale_floor)
            fits.append(InitialFit(coefficients, residuals, scale, best.relative_scales))
        return replace(self, fits=fits)

    def fit_least_squares(self, start: InitialFit, weights: Array) -> InitialFit:
        """Take one weighted least-squares step from ``start``."""
        step = compute_wls_step(
            self.basis.Q, start.residuals[None], weights[None] / start.relative_scales**2
        )[0]
        fit = replace(
            start,
            coefficients=start.coefficients + self.basis.to_coefficients @ step,
            residuals=start.residuals - self.basis.Q @ step,
        )
        return replace(fit, scale=max(fit.rms, self.scale_floor))


# The fits, their basis, the best fit's uncensored residuals, and any random effects.
type _MeanFits = tuple[Sequence[InitialFit], Basis, Array, InitialEffects | None]


def find_initial_fits(
    design: Design, curve: Curve | None, scatter: bool, min_scale: float = 0.0
) -> InitialFits:
    """Fit the mean robustly, with a scale of at least ``min_scale``."""
    predictors = log_transform_predictors(design) if curve else design.predictors
    distances = compute_robust_distances(predictors)
    scaled_predictors = standardize_columns(predictors)
    regions = find_leverage_regions(distances, scaled_predictors)
    is_measured = design.is_uncensored
    scale_floor = (
        compute_scale_floor(design.y[is_measured])
        if design.yerr is None
        else compute_rounding_floor(design.y)
    )
    scale_floor = max(scale_floor, min_scale)
    if curve is None:
        fits, basis, residuals, effects = _fit_linear_mean(design, scatter, distances, scale_floor)
    else:
        fits, basis, residuals, effects = _fit_curve(design, curve, scatter, distances, scale_floor)
    return InitialFits(
        [_apply_yerr_floor(fit, design) for fit in fits],
        basis,
        distances,
        scaled_predictors,
        regions,
        is_measured,
        scale_floor,
        residuals,
        effects,
    )


def _fit_curve(
    design: Design, curve: Curve, scatter: bool, distances: RobustDistances, scale_floor: float
) -> _MeanFits:
    pooled_design = replace(design, X=design.X[:, : len(design.curve_variables)])
    fits = find_curve_fits(
        pooled_design, curve.drop_formulas(), scatter, distances, design.is_uncensored, scale_floor
    )
    if design.encoder.parameter_formulas:
        fit, effects = fit_parameter_formulas(design, curve, fits[0], scale_floor)
        basis = build_orthogonal_basis(effects.jacobian, distances.leverage_weights)
        return [fit], basis, fit.residuals, effects
    J = curve.compute_jacobian(design.X.T, fits[0].coefficients)
    residuals = design.y - curve.evaluate_at(design.X.T, fits[0].coefficients)
    return fits, build_orthogonal_basis(J, distances.leverage_weights), residuals, None


def _fit_linear_mean(
    design: Design, scatter: bool, distances: RobustDistances, scale_floor: float
) -> _MeanFits:
    is_measured = design.is_uncensored
    basis = build_orthogonal_basis(design.X, distances.leverage_weights)
    _check_basis_magnitude(design, basis.Q)
    Q, y, relative_scales, effects = basis.Q, design.y_minus_offset, design.relative_sds, None
    if design.has_random_effects:
        lad_mean = Q @ fit_lad_subsets(Q, y, is_measured[None], scale_floor)[0]
        effect_design = EffectDesign.from_design(design)
        model = MixedModel(effect_design.build_blocks(), is_robust=True)
        effects = InitialEffects(effect_design, model, design.X, y)
        if design.yerr is not None:
            relative_scales = compute_relative_scales(
                design.yerr, y - lad_mean, scatter, scale_floor
            )
        step, noise = fit_effects(model, Q, y - lad_mean, relative_scales, scale_floor)
        y = lad_mean + Q @ step + noise.residuals
    if design.yerr is not None:
        residuals = y - Q @ fit_lad_subsets(Q, y, is_measured[None], scale_floor)[0]
        relative_scales = compute_relative_scales(design.yerr, residuals, scatter, scale_floor)
    weighted_Q = Q if np.all(relative_scales == 1) else Q / relative_scales[:, None]
    fits = run_multistart(
        weighted_Q, y / relative_scales, design.predictors, distances, is_measured, scale_floor
    )
    if (residual_dof := int(is_measured.sum()) - basis.rank) <= _MAX_LEAST_SQUARES_DOF:
        # Outliers are not identifiable from so few rows: some subset always fits closely.
        fit = np.linalg.lstsq(weighted_Q[is_measured], (y / relative_scales)[is_measured])[0]
        residual_norm = np.linalg.norm((y / relative_scales - weighted_Q @ fit)[is_measured])
        scale = (
            residual_norm / np.sqrt(residual_dof) if residual_dof > 0 else compute_robust_scale(y)
        )
        fits = [(fit, max(float(scale), scale_floor)), *(fits if design.yerr is not None else [])]
    initial_fits = [
        InitialFit(
            basis.to_coefficients @ fit,
            design.censor_residuals(y - Q @ fit),
            scale,
            relative_scales,
        )
        for fit, scale in fits
    ]
    return initial_fits, basis, y - Q @ fits[0][0], effects


def _check_basis_magnitude(design: Design, Q: Array) -> None:
    if max(Q.max(initial=0), -Q.min(initial=0)) > _MAX_BASIS_VALUE:
        rows = describe_rows(design.labels[np.abs(Q).max(axis=1) > _MAX_BASIS_VALUE])
        raise InputError(
            f"In {rows}, a term in {', '.join(design.predictor_names)} is over "
            f"{_MAX_BASIS_VALUE:g} times its typical magnitude, which exceeds floating-point "
            "precision. Mark placeholders as missing, or take logarithms."
        )


def _apply_yerr_floor(fit: InitialFit, design: Design) -> InitialFit:
    """Raise the scale of ``fit`` to at least the median measurement error."""
    if design.yerr is None:
        return fit
    return replace(fit, scale=max(fit.scale, float(median(design.yerr / fit.relative_scales))))
