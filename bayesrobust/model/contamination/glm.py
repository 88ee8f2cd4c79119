"""Contamination for generalized linear models."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesrobust.data import Design
from bayesrobust.model.columns import Columns, Moments
from bayesrobust.model.contamination.candidate_models import (
    ModelIndicator,
    compute_row_densities,
    select_by_candidate,
)
from bayesrobust.model.contamination.contamination import Contamination, scale_weights
from bayesrobust.model.noise import Component, Family
from bayesrobust.model.noise.log_logistic import LogLogisticOutliers
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.serial import BY_ROW
from bayesrobust.numerics.arrays import Array, Tensor

_INELIGIBLE_WEIGHT = 1e-20  # replaces zero, whose log would make the gradient undefined


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundedFraction(Parameter):
    """A fraction with the prior ``Uniform(0, max_fractions[k])`` under candidate model ``k``."""

    max_fractions: Array
    model_indicator: ModelIndicator

    def describe_priors(self) -> dict[str, str]:
        bounds_text = " or ".join(
            f"{max_fraction:g}" for max_fraction in np.unique(self.max_fractions)
        )
        return {self.name: f"Uniform(lower=0, upper={bounds_text}, by candidate model)"}

    def constrain(self, u: Tensor, values: Values) -> Tensor:
        max_fraction = self._get_max_fraction(values)
        unit_fraction, log_jacobian = self.prior.constrain(u)
        values[self.name] = max_fraction * unit_fraction
        return log_jacobian + np.log(max_fraction)

    def unconstrain(self, x: Array, values: Values) -> Array:
        return self.prior.unconstrain(x / self._get_max_fraction(values))

    def log_prior(self, values: Values) -> Tensor:
        return -np.log(self._get_max_fraction(values))

    def compute_named_log_priors(self, values: Values) -> dict[str, Array]:
        return {}  # like the candidates' prior weights, this prior is part of the model

    def to_pymc(self, values: Values) -> Tensor:
        import pymc as pm

        return pm.Uniform(self.name, 0.0, self._get_max_fraction(values))

    def _get_max_fraction(self, values: Values) -> Tensor:
        return self.model_indicator.select_entry(values, self.max_fractions)


@dataclass(frozen=True, eq=False)
class GlmContamination(Contamination):
    """Outliers from ``family``, which make up a fraction "outlier_share" of the rows.

    Attributes
    ----------
    family : Family
        A fixed outlier distribution, or a family with a link for mislabelled binary responses.
    membership : array of shape (candidates, rows), or None
        An additional prior outlier probability for rows in a high-leverage region. None if no
        candidate model has such a region.
    is_eligible : bool array of shape (rows,), optional
        The fitted rows that "outlier_share" applies to. By default, all rows.
    """

    family: Family
    membership: Array | None = field(metadata=BY_ROW)
    is_eligible: Array | None = field(default=None, metadata=BY_ROW)

    @property
    def _depends_on_mean(self) -> bool:
        return bool(self.family.supported_links)

    def describe(self) -> str:
        mechanism = (
            "be mislabelled" if self._depends_on_mean else "come from a broad, fixed distribution"
        )
        text = f"An estimated fraction of the observations could instead {mechanism}."
        if self.membership is not None:
            text += (
                " High-leverage observations could have a separate outlier fraction, which was "
                "estimated from the same data before sampling."
            )
        return text

    def build_columns(self, design: Design) -> Columns:
        columns = {} if self.membership is None else {"membership": self.membership}
        if self.is_eligible is not None:
            columns["eligibility"] = np.where(self.is_eligible, 1.0, _INELIGIBLE_WEIGHT)
        if not self._depends_on_mean:
            family = self.family.with_trials(design)
            columns["outlier_density"] = compute_row_densities(design, family, 0.0, 1.0)
        return columns

    def add_components(
        self, components: Sequence[Component], values: Values, columns: Columns, moments: Moments
    ) -> list[Component]:
        fraction = values["outlier_share"]
        if "eligibility" in columns:
            fraction = fraction * columns["eligibility"]
        if "membership" in columns:
            membership = select_by_candidate(values, columns["membership"])
            fraction = fraction + (1 - fraction) * membership
        outliers = Component(
            self.family.with_values(values),
            1.0,
            fraction,
            cached_density=columns.get("outlier_density"),
        )
        return [*scale_weights(components, 1 - fraction), outliers]


def build_outlier_family(family: Family, y: Array) -> Family:
    """Build the distribution of an outlier among the responses ``y`` of ``family``."""
    return family.fit_outlier_family(y) or LogLogisticOutliers.from_responses(y, family.is_discrete)
