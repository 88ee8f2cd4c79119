"""Initial group and smooth effects, by penalized quasi-likelihood (Breslow and Clayton 1993)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.noise import Family
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.mixed_model import MixedModel
from bayesrobust.numerics.scale import median
from bayesrobust.numerics.working_model import WorkingRegression, fit_working_model
from bayesrobust.search.glm.em import GlmFits, GlmProblem
from bayesrobust.search.glm.selection import fit_initial_candidates, fit_lad, select_best_candidates
from bayesrobust.search.initial.effects import (
    EffectDesign,
    InitialEffects,
    LinearizedMixedModel,
    fit_effects,
)

_PQL_ITERATIONS = 6
_MAX_WORKING_RESIDUAL = 5  # in eta_scale; a larger one would make the step overshoot
_MIN_SD_RATIO = 0.1  # how far an estimated dispersion may lower the sd at its starting value


def compute_min_working_sd(family: Family, y: Array) -> float:
    """Compute a lower bound on the sd of a typical row's saturated predictor."""
    information = family.compute_score_and_information(y, family.compute_saturated_eta(y, 0.5))[1]
    sd = float(median(information[~family.is_point_mass(y)])) ** -0.5
    is_binomial = family.has_probability_mean and family.is_discrete
    return _MIN_SD_RATIO * sd if family.dispersion_name and not is_binomial else sd


@dataclass
class _GlmWorkingModel:
    """A GLM linearized at ``fit``, with the current effects added to the offset of ``problem``."""

    problem: GlmProblem
    effects: InitialEffects
    fit: GlmFits

    def build_regression(self, iteration: int) -> WorkingRegression:
        problem = self.problem
        linearized = linearize_glm(_add_effects(problem, self.effects), self.fit, self.effects)
        weights = linearized.precisions * linearized.inlier_probability
        return WorkingRegression(problem.Q, linearized.y, weights, problem.prior_precision)

    def apply_solution(self, step: Array, regression: WorkingRegression) -> None:
        shifted = _add_effects(self.problem, self.effects)
        fit = replace(self.fit, coordinates=self.fit.coordinates + step)
        self.fit = shifted.update_noise_parameters(fit, shifted.run_e_step(fit)[1])


def _add_effects(problem: GlmProblem, effects: InitialEffects) -> GlmProblem:
    return replace(problem, offset=problem.offset + effects.model.fitted_effects)


def fit_glm_effects(
    design: Design, problem: GlmProblem, regions: Sequence[Array]
) -> tuple[GlmProblem, InitialEffects]:
    """Fit the effects, and return ``problem`` with them added to its offset."""
    effect_design = EffectDesign.from_design(design)
    model = MixedModel(effect_design.build_blocks(), problem.outlier_family is not None)
    target = problem.saturated_eta - problem.offset
    effects = InitialEffects(effect_design, model, design.X, target)
    residuals = target - problem.Q @ fit_lad(problem, np.ones((1, design.n), bool))[0]
    min_sd = compute_min_working_sd(problem.family, problem.y)
    fit_effects(model, problem.Q, residuals, np.ones(design.n), min_sd)

    shifted = _add_effects(problem, effects)
    bound = min(problem.family.get_max_outlier_fractions(design.n))
    fits = fit_initial_candidates(shifted, regions, bound)
    fit = select_best_candidates(shifted, fits, {bound: 0.0})[0][[0]]
    fit_working_model(model, _GlmWorkingModel(problem, effects, fit), _PQL_ITERATIONS)
    return _add_effects(problem, effects), effects


def linearize_glm(
    problem: GlmProblem, fit: GlmFits, effects: InitialEffects
) -> LinearizedMixedModel:
    """Build the working response and weights at ``fit``. The problem's offset holds the effects."""
    (score,), (information,) = problem.compute_score_and_information(fit)
    min_information = np.abs(score) / (_MAX_WORKING_RESIDUAL * problem.eta_scale)
    weights = np.maximum(information, min_information) + 1e-300
    return LinearizedMixedModel(
        effects.effect_design,
        effects.model,
        effects.jacobian,
        score / weights + effects.model.fitted_effects,
        weights,
        1 - problem.run_e_step(fit)[1][0],
        problem.eta_scale,
        variance=0.0,
    )
