"""The standard deviation of an inlier, from intrinsic scatter and measurement error."""

from dataclasses import dataclass

import numpy as np

from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Parameter, Values
from bayesrobust.model.serial import Serial
from bayesrobust.numerics.arrays import Tensor
from bayesrobust.numerics.tape import clip_below


@dataclass(frozen=True)
class NoiseScale(Serial):
    """``sqrt(scatter**2 + yerr**2)``, where ``scatter = sigma * exp(log_change)``.

    ``log_change`` is the sum of the terms in the log scale, or None if there are none. If ``sigma``
    is None, only the error bars remain. ``min_scale`` bounds the scatter in every row, so that it
    cannot collapse to zero on tied rows.
    """

    sigma: Parameter | None
    min_scale: float = 0.0

    def compute_intrinsic_sd(self, values: Values, log_change: Tensor) -> Tensor:
        if self.sigma is None:
            return 0.0
        if log_change is None:
            return values["sigma"]
        scatter = values["sigma"] * np.exp(log_change)
        return clip_below(scatter, self.min_scale) if self.min_scale else scatter

    def compute_total_sd(self, values: Values, columns: Columns, log_change: Tensor) -> Tensor:
        if "error" not in columns and self.sigma is None:  # relative to a family's dispersion
            return 1.0 if log_change is None else np.exp(log_change)
        if "error" not in columns:
            return self.compute_intrinsic_sd(values, log_change)
        if self.sigma is None:
            return columns["error"]
        return np.sqrt(
            np.square(self.compute_intrinsic_sd(values, log_change)) + np.square(columns["error"])
        )

    def compute_asymmetric_sd(
        self, values: Values, columns: Columns, log_change: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the mean sd and the asymmetry for rows with unequal error bars.

        The asymmetry is ``(upper_sd - lower_sd) / (upper_sd + lower_sd)``.
        """
        errors = (columns["error"] * (1 + side * columns["asymmetry"]) for side in (-1, 1))
        lower_sd, upper_sd = (
            self.compute_total_sd(values, {"error": error}, log_change) for error in errors
        )
        return (upper_sd + lower_sd) / 2, (upper_sd - lower_sd) / (upper_sd + lower_sd)
