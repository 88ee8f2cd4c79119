"""The search for an ordinal model, as one for a model with an intercept and a dispersion."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.family_terms import THRESHOLD_NAME
from bayesrobust.model.likelihoods.response import GlmLikelihood
from bayesrobust.model.noise.cumulative import Cumulative
from bayesrobust.model.terms import Mean
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.search.initial.effects import LinearizedMixedModel
from bayesrobust.search.result import SearchResult, Start


@dataclass(frozen=True, eq=False)
class _ScaledCumulative(Cumulative):
    """A cumulative family whose fixed thresholds are multiplied by an estimated ``spread``."""

    dispersion_name = "spread"

    spread: Tensor = 1.0

    def _get_thresholds(self) -> Tensor:
        return self.spread * self.thresholds


def search_with_intercept(
    search: Callable[[Design, GlmLikelihood], SearchResult],
    design: Design,
    likelihood: GlmLikelihood,
) -> SearchResult:
    """Run ``search`` with thresholds in fixed proportion, and convert its intercept to them.

    The proportions are those of the categories' frequencies. The mode search then frees them.
    """
    family = _ScaledCumulative(**likelihood.family.get_field_values())
    X = np.column_stack([np.ones(design.n), design.X])
    result = search(
        replace(design, X=X, terms=("Intercept", *design.terms)), replace(likelihood, family=family)
    )
    assert result.coefficient_prior_sds is not None

    def linearize_effects(mean: Mean) -> LinearizedMixedModel:
        centre = result.starts[0].fit.coefficients
        linearized = result.linearize_effects(
            replace(mean, coefficients=replace(mean.coefficients, centre=centre))
        )
        # The thresholds' coordinates are relative to the mean of the predictor.
        return replace(linearized, jacobian=design.X - design.X.mean(axis=0))

    return replace(
        result,
        likelihood=likelihood,
        initial_fits=replace(result.initial_fits, basis=build_orthogonal_basis(design.X)),
        starts=[_convert_start(start, family.thresholds) for start in result.starts],
        linearize_effects=linearize_effects,
        coefficient_prior_sds=result.coefficient_prior_sds[1:],
    )


def _convert_start(start: Start, proportions: Array) -> Start:
    coefficients = start.fit.coefficients
    thresholds = start.values["spread"] * proportions - coefficients[0]
    return Start(
        replace(start.fit, coefficients=coefficients[1:]),
        start.values | {THRESHOLD_NAME: thresholds},
    )
