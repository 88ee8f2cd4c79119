"""The likelihood of an additive family with no outliers."""

from dataclasses import dataclass
from typing import Any

from bayesrobust.data import Design
from bayesrobust.model.initial_fit import InitialFit
from bayesrobust.model.likelihoods.base import Likelihood
from bayesrobust.model.noise import Component, Family
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Tensor


@dataclass(frozen=True)
class PlainLikelihood(Likelihood):
    """Every row follows ``family``."""

    has_outlier_component = is_robust = False

    family: Family

    def __post_init__(self) -> None:
        vars(self)["name"] = "plain"  # a class attribute would register it under that name

    def describe(self) -> str:
        return f"The response followed the {self.family.name} family, with no outlier component."

    @property
    def inlier_family(self) -> Family:
        return self.family

    def initial(self, design: Design, initial_fit: InitialFit) -> dict[str, Any]:
        return self.family.get_field_values()

    def components(self, values: Values, scale: Tensor) -> list[Component]:
        return [Component(self.get_inlier_family(values), scale)]
