"""The map from the noise model's parameters to the reported ones, as PyMC deterministics.

The reported posterior is a cut posterior, which no joint density has. This transport map, fitted to
one run's draws, gives draws of the noise model the same distribution:

- The coefficients get the reported mean and covariance, by the affine map that moves them least.
- Another vector, such as group effects, gets each entry's mean, variance and regression on the
  coefficients.
- A scalar gets its reported quantiles.

Importing this module imports PyMC.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import ndtr

from bayesrobust.model.layout import Layout
from bayesrobust.model.parameters import Coefficients, Values, to_variable_name
from bayesrobust.numerics.arrays import Array, Tensor

_QUANTILE_LEVELS = ndtr(np.linspace(-3.5, 3.5, 29))  # the knots of a scalar's map


@dataclass(frozen=True)
class ReportingMap:
    """The map for one region of the posterior.

    ``noise`` and ``reported`` hold that region's draws by name, each of shape (draws, size).
    ``whitening`` maps the centred ``noise["beta"]`` to uncorrelated unit-variance coordinates.
    """

    noise: Values
    reported: Values
    whitening: Array

    @classmethod
    def from_draws(cls, coefficients: Coefficients, noise: Values, reported: Values) -> Self:
        # The sampler's coordinates are well conditioned, whatever the units of the predictors.
        to_coordinates = coefficients.inverse_scale_matrix.T
        root = np.linalg.qr(_centre_draws(noise["beta"]) @ to_coordinates, mode="r")
        whitening = to_coordinates @ np.linalg.inv(root) * np.sqrt(len(noise["beta"]))
        return cls(noise, reported, whitening)

    def whiten_coefficients(self, beta: Tensor) -> Tensor:
        return (beta - self.noise["beta"].mean(axis=0)) @ self.whitening

    def map_values(self, values: Values) -> Values:
        """Map the noise model's PyTensor ``values`` to the reported ones."""
        noise_u = _centre_draws(self.noise["beta"]) @ self.whitening
        # The polar decomposition: reported_u has unit covariance, in the axes closest to noise_u's.
        left, _, right = np.linalg.svd(
            _centre_draws(self.reported["beta"]) @ self.whitening, full_matrices=False
        )
        reported_u = left @ right * np.sqrt(len(left))
        u, mapped = self.whiten_coefficients(values["beta"]), {}
        for name, reported in self.reported.items():
            noise = self.noise[name]
            if values[name].ndim == 0:
                knots = (np.quantile(draws, _QUANTILE_LEVELS) for draws in (noise, reported))
                mapped[name] = _interpolate_knots(values[name], *knots)
                continue
            slopes, residual_sds = _regress_draws(reported, reported_u)
            mapped[name] = reported.mean(axis=0) + u @ slopes
            if name != "beta":
                noise_slopes, noise_sds = _regress_draws(noise, noise_u)
                residuals = values[name] - noise.mean(axis=0) - u @ noise_slopes
                mapped[name] += residuals * (residual_sds / noise_sds)
        return mapped


def add_reported_variables(layout: Layout, maps: list[ReportingMap], values: Values) -> None:
    """Add each reported parameter to the current model, through the nearest region's map."""
    distances = [pt.sum(region.whiten_coefficients(values["beta"]) ** 2) for region in maps]
    nearest, by_region = pt.argmin(distances), [region.map_values(values) for region in maps]
    for parameter in (p for p in layout.parameters if p.name in by_region[0]):
        value = pt.stack([mapped[parameter.name] for mapped in by_region])[nearest]
        if isinstance(parameter, Coefficients):
            value = pt.clip(value, *np.array([(p.lower, p.upper) for p in parameter.priors]).T)
        name = to_variable_name(parameter.name)
        pm.Deterministic(name, value, dims=parameter.dim)
        for index, entry_name in enumerate(parameter.variable_names):
            if entry_name != name:
                pm.Deterministic(entry_name, value[index])


def _centre_draws(draws: Array) -> Array:
    return draws - draws.mean(axis=0)


def _regress_draws(draws: Array, u: Array) -> tuple[Array, Array]:
    """Regress ``draws`` on the whitened ``u``; return the slopes and the residual sds."""
    slopes = u.T @ _centre_draws(draws) / len(u)
    return slopes, np.std(draws - u @ slopes, axis=0)


def _interpolate_knots(x: Tensor, knots: Array, values: Array) -> Tensor:
    """Interpolate linearly between the distinct ``knots``, with constant extrapolation."""
    knots, indices = np.unique(knots, return_index=True)
    slopes = np.diff(values[indices]) / np.diff(knots)
    return values[0] + (pt.clip(x, knots[:-1], knots[1:]) - knots[:-1]) @ slopes
