"""Classical mixture models, in which the outliers come from one parametric density."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.contamination.contamination import Contamination, scale_weights
from bayesrobust.model.noise import Component, Normal, StudentT, Uniform
from bayesrobust.model.parameters import Values
from bayesrobust.numerics.arrays import Tensor


@dataclass(frozen=True, eq=False)
class ParametricOutliers(Contamination):
    """Outliers with prior probability "outlier_share", independent of the predictors."""

    @abstractmethod
    def build_components(self, values: Values, scale: Tensor, fraction: Tensor) -> list[Component]:
        """Build components whose weights sum to ``fraction``, given the inlier sd ``scale``."""

    def add_components(
        self, components: Sequence[Component], values: Values, columns: Columns, moments: Moments
    ) -> list[Component]:
        fraction = values["outlier_share"]
        return [
            *scale_weights(components, 1 - fraction),
            *self.build_components(values, moments.scale, fraction),
        ]


@dataclass(frozen=True, eq=False)
class UniformOutliers(ParametricOutliers):
    """Outliers whose response is uniform on ``[lower, upper]``."""

    lower: float
    upper: float

    def build_components(self, values: Values, scale: Tensor, fraction: Tensor) -> list[Component]:
        half_width, midpoint = (self.upper - self.lower) / 2, (self.upper + self.lower) / 2
        return [Component(Uniform(), half_width, fraction, midpoint, is_background=True)]


@dataclass(frozen=True, eq=False)
class BackgroundOutliers(ParametricOutliers):
    """Outliers with ``y ~ Normal(outlier_mean, hypot(scale, outlier_scale))``.

    This is the model of Hogg, Bovy and Lang (2010).
    """

    def build_components(self, values: Values, scale: Tensor, fraction: Tensor) -> list[Component]:
        width = np.sqrt(np.square(scale) + np.square(values["outlier_scale"]))
        return [Component(Normal(), width, fraction, values["outlier_mean"], is_background=True)]


@dataclass(frozen=True, eq=False)
class NormalOutliers(ParametricOutliers):
    """Outliers that are Normal about the regression mean, with the standard deviation::

        (min_width + high_fraction_width * outlier_share**3) * scale + outlier_scale

    The minimum width grows with the outlier fraction. Otherwise a random concentration of
    residuals near zero in clean data could be fitted as inliers, and all other rows as outliers.
    """

    min_width: float
    high_fraction_width: float

    def compute_outlier_width(self, values: Values, scale: Tensor, fraction: Tensor) -> Tensor:
        min_ratio = self.min_width + self.high_fraction_width * fraction**3
        return min_ratio * scale + values["outlier_scale"]

    def build_components(self, values: Values, scale: Tensor, fraction: Tensor) -> list[Component]:
        return [Component(Normal(), self.compute_outlier_width(values, scale, fraction), fraction)]


@dataclass(frozen=True, eq=False)
class WideOutliers(NormalOutliers):
    """A flat-topped density with an estimated offset, plus a Cauchy of weight ``tail_weight``.

    If ``gross_scale`` is set, a fraction "gross_share" of the outliers comes from another Cauchy
    with that scale.
    """

    tail_weight: float
    gross_scale: float | None

    def build_components(self, values: Values, scale: Tensor, fraction: Tensor) -> list[Component]:
        # The shift trades width for offset, so that spread**2 + centre**2 does not depend on it.
        shift = values["outlier_shift"]
        spread = self.compute_outlier_width(values, scale, fraction) / np.sqrt(1 + np.square(shift))
        centre, width = shift * spread, np.sqrt(np.square(spread) + np.square(scale))
        gross_components = []
        if self.gross_scale is not None:
            gross_components = [
                Component(StudentT(1), self.gross_scale, fraction * values["gross_share"])
            ]
            fraction = fraction - gross_components[0].weight
        # Two Normals, each one sd from the centre, give a flat top with variance width**2.
        normal_weight, normal_sd = (1 - self.tail_weight) / 2 * fraction, 0.5**0.5 * width
        return [
            Component(Normal(), normal_sd, normal_weight, centre - normal_sd),
            Component(Normal(), normal_sd, normal_weight, centre + normal_sd),
            Component(StudentT(1), width, self.tail_weight * fraction, centre),
            *gross_components,
        ]
