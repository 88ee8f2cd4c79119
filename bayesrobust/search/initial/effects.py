"""Initial estimates of group and smooth effects, which are subtracted for the outlier search."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.groups import Grouping
from bayesrobust.data.predictors import LOG_SCALE, MEAN
from bayesrobust.data.smooths import MIN_DISTINCT_VALUES, SplineComponent, iter_spline_components
from bayesrobust.data.variables import iter_factor_codes
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.mixed_model import EffectBlock, MixedModel
from bayesrobust.numerics.scale import compute_mad_about_zero, compute_robust_scale
from bayesrobust.numerics.splines import (
    build_cyclic_basis,
    build_spline_basis,
    estimate_period,
    evaluate_splines,
)
from bayesrobust.numerics.tails import MIN_SAMPLE_SIZE
from bayesrobust.numerics.working_model import WorkingRegression, fit_working_model

_ITERATION_COUNT = 8
# The redescending weight is 1 / (1 + (|z| / _HALF_WEIGHT_Z) ** _WEIGHT_EXPONENT).
_HALF_WEIGHT_Z, _WEIGHT_EXPONENT = 3.5, 6
_HUBER_THRESHOLD = 2  # in standard deviations
# A spline in the log scale is constant over this many rows at each end. The mean can interpolate an
# isolated row, whose likelihood would be unbounded if the row could also determine its own scale.
_MIN_END_ROWS = 3


@dataclass(frozen=True)
class Spline:
    """The basis of one `SplineComponent`: its knots, and its functions' values at those knots."""

    component: SplineComponent
    knots: Array
    basis_at_knots: Array

    @classmethod
    def from_component(cls, design: Design, component: SplineComponent) -> Spline:
        formula, x = component.formula, design.smooths[component.name]
        x = x[~np.isnan(x)]
        if not formula.is_cyclic:
            if component.predictor == LOG_SCALE:
                x = _winsorize_covariate(x)
            return cls(component, *build_spline_basis(x, formula.knot_count))
        # The levels of ``by`` share one period.
        siblings = (c for c in iter_spline_components(design.encoder) if c.formula is formula)
        all_x = np.fmax.reduce([design.smooths[sibling.name] for sibling in siblings])
        period = formula.period or estimate_period(all_x)
        return cls(component, *build_cyclic_basis(x, formula.knot_count, period))

    def orthogonalize_basis(self, design: Design, row_scales: Array) -> Spline:
        """Rotate the basis, so that it is orthogonal once each row is multiplied by its scale.

        The prior is invariant. `MixedModel` treats the basis coefficients as independent, and with
        very unequal rows it would otherwise find leverages above 1.
        """
        Z = self.evaluate_basis(design) * row_scales[:, None]
        axes = np.linalg.eigh(Z.T @ Z).eigenvectors
        return replace(self, basis_at_knots=self.basis_at_knots @ axes)

    def evaluate_basis(self, design: Design) -> Array:
        x, is_cyclic = design.smooths[self.component.name], self.component.formula.is_cyclic
        is_clamped = self.component.predictor == LOG_SCALE
        return evaluate_splines(self.knots, self.basis_at_knots, x, is_cyclic, is_clamped)


def _winsorize_covariate(x: Array) -> Array:
    """Clip the ends of ``x``, unless too few distinct values would remain for a spline."""
    ordered = np.sort(x)
    clipped = x.clip(ordered[_MIN_END_ROWS - 1], ordered[-_MIN_END_ROWS])
    return clipped if len(np.unique(clipped)) >= MIN_DISTINCT_VALUES else x


@dataclass(frozen=True)
class EffectDesign:
    """The effect blocks of the mean, or of the log scale: smooths, then grouping factors.

    ``group_order`` holds indices into ``design.groups``, by increasing level count.
    """

    design: Design
    splines: list[Spline]
    group_order: list[int]

    @classmethod
    def from_design(cls, design: Design, is_in_scale: bool = False) -> EffectDesign:
        splines = [
            Spline.from_component(design, component)
            for component in iter_spline_components(design.encoder)
            if (component.predictor == LOG_SCALE) == is_in_scale
        ]
        if design.encoder.has_scale_effects and not is_in_scale:
            splines = [s.orthogonalize_basis(design, 1 / design.relative_sds) for s in splines]
        indices = (k for k, group in enumerate(design.groups) if group.is_in_scale == is_in_scale)
        return cls(design, splines, sorted(indices, key=lambda k: len(design.groups[k].levels)))

    def orthogonalize_splines(self, derivatives: Mapping[str, Array]) -> EffectDesign:
        """Orthogonalize the splines in a curve's parameters, given its ``derivatives`` in them."""
        design = self.design
        splines = [
            s.orthogonalize_basis(design, derivatives[s.component.predictor] / design.relative_sds)
            for s in self.splines
        ]
        return replace(self, splines=splines)

    def build_blocks(self, derivatives: Mapping[str, Array] | None = None) -> list[EffectBlock]:
        """Build the blocks. For a curve, ``derivatives`` holds d mean / d parameter, by name."""
        design, blocks = self.design, []
        for spline in self.splines:
            Z = spline.evaluate_basis(design)
            if derivatives:
                Z *= derivatives[spline.component.predictor][:, None]
            blocks.append(EffectBlock(Z, None, Z.shape[1], np.ones((1, 1), bool)))
        for group in (design.groups[k] for k in self.group_order):
            Z, block_ids = group.Z, np.array([effect.block for effect in group.effects])
            if derivatives and group.effects[0].predictor != MEAN:
                Z = Z * np.transpose([derivatives[effect.predictor] for effect in group.effects])
            is_correlated, strata = block_ids[:, None] == block_ids, list(self._iter_strata(group))
            blocks.append(EffectBlock(Z, group.codes, len(group.levels), is_correlated, strata))
        return blocks

    def _iter_strata(self, group: Grouping) -> Iterator[Array]:
        """Yield a mask of levels for each category of each factor that is constant within levels.

        The mask and its complement must each have at least `MIN_SAMPLE_SIZE` levels.
        """
        for codes in iter_factor_codes(self.design):
            level_codes = np.full(len(group.levels), -1)
            level_codes[group.codes] = codes
            if np.array_equal(level_codes[group.codes], codes):
                counts = np.bincount(level_codes[level_codes >= 0])
                is_large = np.minimum(counts, len(level_codes) - counts) >= MIN_SAMPLE_SIZE
                yield from (level_codes == code for code in np.flatnonzero(is_large))

    def compute_offsets(self, model: MixedModel, predictors: Sequence[str]) -> Array:
        """Sum the effects on each of ``predictors``. The shape is (predictors, n)."""
        offsets, estimates = np.zeros((len(predictors), self.design.n)), iter(model.level_estimates)
        for spline in self.splines:
            values = spline.evaluate_basis(self.design) @ next(estimates).effects[:, 0]
            offsets[predictors.index(spline.component.predictor)] += values
        for k, levels in zip(self.group_order, estimates, strict=True):
            group = self.design.groups[k]
            for effect, z, values in zip(group.effects, group.Z.T, levels.effects.T, strict=True):
                offsets[predictors.index(effect.predictor)] += z * values[group.codes]
        return offsets


@dataclass(frozen=True)
class InitialEffects:
    """The mixed model at the initial fit: ``y = jacobian @ coefficients + effects + noise``."""

    effect_design: EffectDesign
    model: MixedModel
    jacobian: Array
    y: Array


@dataclass(frozen=True)
class LinearizedMixedModel:
    """A model linearized at a fit: ``y = jacobian @ (coefficients - centre) + effects + noise``.

    Attributes
    ----------
    precisions : array of shape (n,)
        Each row's precision, given that it is an inlier.
    inlier_probability : array of shape (n,)
    response_scale : float
        The spread of the response, on the scale of the linear predictor.
    variance : float
        The variance of a typical inlier, or 0 if the model has no ``sigma`` parameter.
    """

    effect_design: EffectDesign
    model: MixedModel
    jacobian: Array
    y: Array
    precisions: Array
    inlier_probability: Array
    response_scale: float
    variance: float


class NoiseEstimate:
    """The residual scale and the row weights, updated in alternation with a mixed model."""

    def __init__(
        self, residuals: Array, relative_sds: Array, scale_floor: float, is_robust: bool
    ) -> None:
        self._relative_sds = relative_sds
        self._scale_floor = scale_floor
        self._is_robust = is_robust
        # Subtracting a level's median makes one of its residuals exactly zero, so omit zeros.
        nonzero = (residuals / relative_sds)[residuals != 0]
        scale = compute_robust_scale(np.append(nonzero, -nonzero)) if len(nonzero) > 2 else 0.0
        self.scale = max(scale, scale_floor)
        self.residuals = residuals

    @property
    def weights(self) -> Array:
        """Row precisions, times a redescending weight if the estimate is robust."""
        sds = self.scale * self._relative_sds
        ratios = np.minimum(np.abs(self.residuals) / (_HALF_WEIGHT_Z * sds), 1e20) * self._is_robust
        return 1 / ((1 + ratios**_WEIGHT_EXPONENT) * np.square(sds))

    @property
    def huber_weights(self) -> Array:
        """Row precisions times Huber weights, under which every row retains some influence."""
        sds = self.scale * self._relative_sds
        return 1 / (sds * np.maximum(sds, np.abs(self.residuals) / _HUBER_THRESHOLD))

    def update_scale(self, residuals: Array, model: MixedModel, weights: Array) -> None:
        """Update ``residuals`` and ``scale`` from the leave-one-out residuals.

        These are ``residuals / (1 - leverage)``, rescaled to have the variance of the noise.
        """
        fit_variances = model.row_variances
        one_minus_leverage = np.maximum(1 - weights * fit_variances, 1e-12)
        noise_variances = np.square(self.scale * self._relative_sds)
        variance_ratios = fit_variances / one_minus_leverage / noise_variances
        self.residuals = residuals / (one_minus_leverage * np.sqrt(1 + variance_ratios))
        z = self.residuals / self._relative_sds
        scale = compute_mad_about_zero(z) if self._is_robust else np.sqrt(np.mean(np.square(z)))
        self.scale = max(float(scale), self._scale_floor)


@dataclass(frozen=True)
class _LinearWorkingModel:
    """A linear mean with additive noise, for which only the row weights change."""

    model: MixedModel
    X: Array
    y: Array
    noise: NoiseEstimate

    def build_regression(self, iteration: int) -> WorkingRegression:
        return WorkingRegression(self.X, self.y, self.noise.weights, np.zeros(1))

    def apply_solution(self, step: Array, regression: WorkingRegression) -> None:
        residuals = self.y - self.X @ step - self.model.fitted_effects
        self.noise.update_scale(residuals, self.model, regression.weights)


def fit_effects(
    model: MixedModel, X: Array, y: Array, relative_sds: Array, scale_floor: float
) -> tuple[Array, NoiseEstimate]:
    """Fit ``model`` in place by iteratively reweighted least squares.

    ``y`` holds the residuals of a robust fit. Returns the change to that fit's coefficients, and
    the noise estimate.
    """
    residuals = model.initialize_effects(y, scale_floor)
    noise = NoiseEstimate(residuals, relative_sds, scale_floor, model.is_robust)
    fit_working_model(model, _LinearWorkingModel(model, X, y, noise), _ITERATION_COUNT)
    return model.coefficient_step, noise
