"""Parts of a spec that only files of format 1 use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.contamination.contamination import Contamination, scale_weights
from bayesrobust.model.measurement.noise_scale import NoiseScale
from bayesrobust.model.noise import Component, StudentT
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Array, Tensor


@dataclass(frozen=True, eq=False)
class HighLeverageOutliers(Contamination):
    """A Student-t(3) component about a fixed mean, with an estimated fraction, offset and scale.

    Attributes
    ----------
    rows : array
        Sorted indices of the high-leverage rows that may belong to the component.
    leverage_weight, mean : array
        For each of ``rows``, the multiplier of the fraction, and the component's mean.
    """

    name: str
    rows: Array
    leverage_weight: Array
    mean: Array
    min_scale: float

    def describe(self) -> str:
        return (
            f"In addition, a set of {len(self.rows):,} far out among the predictors could belong "
            "to a separate population of outliers, which a first robust fit to the same data had "
            "suggested."
        )

    def build_columns(self, design: Design) -> Columns:
        leverage, mean = np.zeros(design.n), design.y.copy()
        leverage[self.rows], mean[self.rows] = self.leverage_weight, self.mean
        return {self.name: {"leverage": leverage, "mean": mean}}

    def add_components(
        self, components: Sequence[Component], values: Values, columns: Columns, moments: Moments
    ) -> list[Component]:
        if self.name not in columns:
            return list(components)
        fraction, offset, scale = (values[parameter.name] for parameter in self.parameters)
        centre = columns[self.name]["mean"] + offset
        squared_scale = np.square(scale) + self.min_scale**2
        # The weight vanishes as the component approaches the inliers', to prevent label switching.
        squared_separation = np.square(centre - columns["baseline"] - moments.mean) + squared_scale
        similarity = np.square(np.square(9 * np.square(moments.scale) / squared_separation))
        weight = fraction * columns[self.name]["leverage"] / (1 + similarity) + 1e-30
        component = Component(
            StudentT(3), np.sqrt(squared_scale), weight, centre, is_background=True
        )
        return [*scale_weights(components, 1 - weight), component]


@dataclass(frozen=True)
class ScatterAboveFloor(NoiseScale):
    """A noise scale whose log-scale terms multiply only ``sigma - min_scale``."""

    def compute_intrinsic_sd(self, values: Values, log_change: Tensor) -> Tensor:
        sigma = super().compute_intrinsic_sd(values, None)
        if self.sigma is None or log_change is None:
            return sigma
        return self.min_scale + (sigma - self.min_scale) * np.exp(log_change)
