"""The likelihood of a generalized linear model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.excess_dispersion import ExcessDispersion
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods.plain import PlainLikelihood
from bayesrobust.model.noise import Family
from bayesrobust.model.parameters import Parameter
from bayesrobust.model.user_priors import UserPriors
from bayesrobust.numerics.arrays import Array


@dataclass(frozen=True)
class GlmLikelihood(PlainLikelihood):
    """A GLM family with its link. Unless ``is_plain``, `Spec.contamination` adds outliers."""

    is_additive = False

    is_plain: bool = False
    leverage: bool = True

    def __post_init__(self) -> None:
        # These are class attributes of other likelihoods, but here they depend on is_plain.
        vars(self).update(
            name="plain" if self.is_plain else "mixture",
            is_robust=not self.is_plain,
            has_outlier_component=not self.is_plain,
        )

    @property
    def guards_leverage(self) -> bool:
        return self.leverage and not self.is_plain

    @property
    def ratio_name(self) -> str:
        return self.family.ratio_name

    @property
    def is_mean_inverse_link(self) -> bool:
        return self.family.is_mean_inverse_link

    @property
    def predictor_names(self) -> tuple[str, ...]:
        return self.family.predictor_names

    @property
    def has_plain_inliers(self) -> bool:
        return not self.family.overdispersion_name

    @property
    def has_log_normal_tail(self) -> bool:
        return self.is_robust and self.family.has_log_normal_tail

    def fill_defaults(self, design: Design, scatter: bool, priors: Collection[str]) -> Self:
        family = self.family if self.is_plain else self.family.to_overdispersed(design)
        start_values = family.with_trials(design).get_start_values(design.y)
        return replace(self, family=family.with_values(start_values))

    def parameters(
        self, design: Design, initial_fit: InitialFit, priors: UserPriors
    ) -> list[Parameter]:
        parameters = self.family.parameters(priors)
        if (unit := self.family.with_trials(design).compute_dispersion_unit(design.y)) is None:
            return parameters
        name, positive_support = self.family.dispersion_name, (0, np.inf)
        return [
            ExcessDispersion.from_parameter(p, unit, design.n)
            if p.name == name and (p.prior.lower, p.prior.upper) == positive_support
            else p
            for p in parameters
        ]

    def standardize_residuals(self, family: Family, columns: Columns, moments: Moments) -> Array:
        eta = columns["baseline"] + moments.mean
        return family.compute_pearson_residuals(columns["observed"], eta)

    def describe(self) -> str:
        family = self.family
        text = f"The response followed the {family.name} family with a {family.link} link"
        if self.family.overdispersion_name:
            text += f", extended to a {self.family.overdispersion_name} with estimated dispersion"
        return f"{text}."

    def compute_mean_response(self, predictor: Array) -> Array:
        return self.family.link_functions.mean(predictor)
