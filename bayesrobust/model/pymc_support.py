"""Custom PyMC transforms and distributions. Importing this module imports PyMC."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval
from pymc.logprob.transforms import Transform
from pytensor.gradient import disconnected_grad
from scipy.special import ndtr, ndtri

from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.symbolic import SymbolicArray
from bayesrobust.numerics.tape import normal_cdf

_MIN_TAIL_PROBABILITY = 1e-12  # keeps Normal quantiles finite


class VectorTransform(Transform):
    """Applies ``constrain``, which returns a vector and its log Jacobian, to the sampled vector."""

    name = "whitened"
    ndim_supp = 1

    def __init__(
        self,
        constrain: Callable[[Tensor], tuple[Tensor, Tensor]],
        unconstrain: Callable[[Tensor], Tensor],
    ) -> None:
        self._constrain, self._unconstrain = constrain, unconstrain

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        return pt.as_tensor(self._unconstrain(SymbolicArray(value)))

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        return self._constrain(value)[0]

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        return pt.sum(pt.zeros_like(value[..., :1]) + self._constrain(value)[1], axis=-1)


class ScaledLogTransform(Transform):
    """Maps ``u`` to ``exp(step * u)``, so that PyMC jitters the start's log by ``step``."""

    name = "scaledlog"  # PyMC splits a value variable's name at its last underscore
    ndim_supp = 0

    def __init__(self, step: float) -> None:
        self._step = step

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        return pt.log(value) / self._step

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        return pt.exp(self._step * value)

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        return self._step * value + np.log(self._step)


class MarginalizingTransform(Transform):
    """Maps a standard Normal ``z`` to a model indicator, through its conditional posterior's CDF.

    Given the other parameters, the indicator is a mixture of unit Normals at ``k * spacing``, with
    the candidates' posterior probabilities ``r[k]``. The Jacobian includes ``1 / r[k]``, which
    cancels the selected candidate's share of the density. What NUTS samples is therefore
    ``Normal(z)`` times the smooth posterior in which the candidates are summed out.
    """

    name = "marginalized"
    ndim_supp = 0

    def __init__(self, log_prior_weights: Array, spacing: float) -> None:
        self._log_prior_weights, self._spacing = log_prior_weights, spacing

    def _compute_probabilities(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return ``log(r)``, and the CDF at each candidate's lower boundary."""
        (log_likelihoods,) = (x for x in inputs if getattr(x, "dtype", "") == "float64")
        log_r = pt.special.log_softmax(self._log_prior_weights + log_likelihoods, axis=-1)
        return log_r, pt.cumsum(pt.exp(log_r)) - pt.exp(log_r)

    def _locate(self, z: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the candidate ``k``, the offset from ``k * spacing``, and ``log(r[k])``."""
        log_r, boundaries = self._compute_probabilities(inputs)
        probability = _clip_probability(normal_cdf(z))
        k = pt.sum(probability > boundaries[1:])
        offset = _compute_normal_quantile((probability - boundaries[k]) / pt.exp(log_r[k]))
        return k, disconnected_grad(offset), log_r[k]  # the offset's terms cancel

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        log_r, boundaries = self._compute_probabilities(inputs)
        last_index = len(self._log_prior_weights) - 1
        k = pt.clip(pt.round(value / self._spacing), 0, last_index).astype("int64")
        fraction = normal_cdf(value - k * self._spacing)
        return _compute_normal_quantile(boundaries[k] + pt.exp(log_r[k]) * fraction)

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        k, offset, _ = self._locate(value, inputs)
        return k * self._spacing + offset

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        _, offset, log_r = self._locate(value, inputs)
        return (offset**2 - value**2) / 2 - log_r


def _clip_probability(probability: Tensor) -> Tensor:
    return probability.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)


def _compute_normal_quantile(probability: Tensor) -> Tensor:
    return ndtri(SymbolicArray(_clip_probability(probability))).variable


def create_model_indicator(
    name: str,
    log_prior_weights: Array,
    spacing: float,
    log_prior: Callable[[Tensor], Tensor],
    log_likelihoods: Tensor,
) -> Tensor:
    """Create a mixture of unit Normals. Only its transform reads ``log_likelihoods``."""
    centres = spacing * np.arange(len(log_prior_weights))
    return pm.CustomDist(
        name,
        log_likelihoods,
        dist=lambda _, size: pm.NormalMixture.dist(
            np.exp(log_prior_weights), centres, 1.0, size=size
        ),
        logp=lambda u, _: log_prior(u),
        support_point=lambda variable, size, _: pt.zeros_like(variable),
        signature="(k)->()",
        default_transform=MarginalizingTransform(log_prior_weights, spacing),
    )


def create_vector_variable(
    name: str,
    build_distribution: Callable[[], Tensor],
    log_prior: Callable[[Tensor], Tensor],
    start: Array,
    **options: Any,
) -> Tensor:
    """Create a vector variable whose log density is the sum of the entries of ``log_prior``."""
    return pm.CustomDist(
        name,
        dist=lambda size: build_distribution(),
        logp=lambda x: pt.sum(log_prior(x), axis=-1),
        support_point=lambda variable, size: pt.as_tensor(start),
        signature="->(p)",
        **options,
    )


def create_truncated_normal(
    name: str, mu: float, sigma: float, lower: float, upper: float, **options: Any
) -> Tensor:
    """Create a truncated Normal drawn by inverse CDF; PyMC's sampler causes a Numba warning."""

    def build_distribution(size: Tensor) -> Tensor:
        probabilities = pm.Uniform.dist(*ndtr((np.array([lower, upper]) - mu) / sigma), size=size)
        return pt.clip(pm.icdf(pm.Normal.dist(mu, sigma), probabilities), lower, upper)

    def logp(value: Tensor) -> Tensor:
        return pm.logp(pm.TruncatedNormal.dist(mu, sigma, lower=lower, upper=upper), value)

    def get_support_point(variable: Tensor, size: Tensor) -> Tensor:
        return pt.full_like(variable, (lower + upper) / 2)

    return pm.CustomDist(
        name,
        dist=build_distribution,
        logp=logp,
        support_point=get_support_point,
        default_transform=Interval(lower, upper),
        **options,
    )
