"""The Student-t family."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayesrobust.model.noise.location_scale import LocationScale
from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.densities import (
    compute_t_log_normalizer,
    compute_t_nu_gradient,
    compute_t_weight,
    t_log_pdf,
)

_MIN_LOG_CDF = -600  # below this, the CDF is close to underflow and its asymptotic series is used


@dataclass(frozen=True, eq=False)
class StudentT(LocationScale):
    """The Student-t noise family with ``nu`` degrees of freedom.

    For the likelihood that users pass to `bayesrobust.fit`, see `bayesrobust.StudentT`.
    """

    nu: Tensor

    @property
    def _is_cauchy(self) -> bool:
        return isinstance(self.nu, int | float) and self.nu == 1

    def log_pdf(self, z: Array) -> Array:
        return t_log_pdf(np.square(z, out=z), self.nu)

    def pdf(self, z: Array, factor: Array) -> Array:
        if isinstance(self.nu, np.ndarray) or self.nu not in (1, 3):
            return super().pdf(z, factor)
        # For nu = 1 or 3 the exponent (nu + 1) / 2 is an integer, so no logarithm is needed.
        z *= z
        z += self.nu
        factor = factor * float(np.exp(compute_t_log_normalizer(self.nu)))
        return factor / z if self.nu == 1 else 9 * factor / np.square(z, out=z)

    def slopes(self, z: Array) -> tuple[Array, dict[str, Array]]:
        score = z * compute_t_weight(z * z, self.nu)
        if isinstance(self.nu, np.ndarray):  # nu is estimated
            return score, {"nu": compute_t_nu_gradient(z * z, self.nu)}
        return score, {}

    def compute_robust_sd(self) -> Any:
        return special.stdtrit(self.nu, 0.75) / special.ndtri(0.75)

    def log_mass(self, z: Array, side: int) -> Array:
        if self._is_cauchy:
            return np.log(np.arctan2(1.0, side * z) / np.pi)
        nu, z = np.broadcast_arrays(np.asarray(self.nu, dtype=float), -side * z.astype(float))
        log_cdf = np.log(special.stdtr(nu, z))
        if (needs_series := log_cdf < _MIN_LOG_CDF).any():
            log_cdf[needs_series] = _approximate_log_cdf(
                nu[needs_series], z[needs_series], compute_t_log_normalizer(nu[needs_series])
            )
        return log_cdf

    def standard_random(self, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        return rng.standard_t(self.nu, size)

    def to_pymc(self, mean: Tensor, scale: Tensor) -> Tensor:
        import pymc as pm

        if self._is_cauchy:
            return pm.Cauchy.dist(mean, scale)
        return pm.StudentT.dist(self.nu, mu=mean, sigma=scale)

    def build_pymc_log_tail(self, y: Array, mean: Tensor, scale: Tensor, side: int) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        z = -side * (y - mean) / scale
        if self._is_cauchy:
            return pt.log(pt.arctan2(1.0, -z) / np.pi)
        # PyMC's logcdf loses precision in the lower tail, so use the incomplete beta function.
        nu = pt.as_tensor(self.nu).astype("float64")
        needs_series = (z < 0) & (nu / 2 * pt.log1p(z * z / nu) > -_MIN_LOG_CDF)
        # Both branches are evaluated, so each gets a safe placeholder where it is not selected.
        safe_z = pt.switch(needs_series, -1.0, z)
        tail = 0.5 * pt.betainc(nu / 2, 0.5, nu / (nu + safe_z * safe_z + 1e-12))
        log_normalizer = pm.logp(pm.StudentT.dist(nu), 0.0)
        series_log_cdf = _approximate_log_cdf(nu, pt.switch(needs_series, z, -1e3), log_normalizer)
        return pt.switch(
            needs_series, series_log_cdf, pt.log(pt.switch(safe_z < 0, tail, 1 - tail))
        )


def _approximate_log_cdf(nu: Tensor, z: Tensor, log_normalizer: Tensor) -> Tensor:
    """Approximate the log CDF by its asymptotic series, for ``z`` at which the CDF underflows.

    The relative error is below 1e-8.
    """
    log_density = log_normalizer - (nu + 1) / 2 * np.log1p(z * z / nu)
    ratio = nu / (z * z)
    series = 1 - ratio / (nu + 2) + 3 * ratio * ratio / ((nu + 2) * (nu + 4))
    return log_density + np.log((nu + z * z) / (-z * nu) * series)
