"""Link functions between the mean of a response and the linear predictor ``eta``."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesrobust.numerics.arrays import Array, Tensor
from bayesrobust.numerics.tape import clip_below, log_sigmoid, normal_cdf

MIN_FLOAT32_PROBABILITY = 1e-35  # added to a probability to keep its log finite in float32
_MAX_CLOGLOG_ETA = 50  # keeps exp(eta) finite in single precision
_MAX_ABS_ETA, _MAX_LOG_LINK_ETA = 30, 300  # keep scores and information finite
_MIN_MEAN, _MIN_PROBABILITY = 1e-30, 1e-12  # the identity link clips this far inside the range


@dataclass(frozen=True)
class Link:
    """A link function, its inverse, and numerically stable functions of the inverse.

    Attributes
    ----------
    predictor : callable
        The link function, from the mean to ``eta``.
    mean : callable
        The inverse link. It also accepts PyTensor variables.
    log_mean, log_complement : callable
        ``log(mean)`` and ``log(1 - mean)`` as functions of ``eta``. They also accept taped arrays.
        ``log_complement`` is meaningful only if the mean is a probability.
    log_mean_derivative : callable
        ``d log(mean) / d eta``.
    ratio_name : str
        The name of ``exp(coefficient)``, such as "odds ratio", or "" if it has none.
    eta_range : tuple of float
        The range to which ``eta`` is clipped in scores and information.
    eta_unit : callable
        A change in ``eta`` over which a log density is nearly quadratic.
    needs_positive_eta : bool
        Whether the mean is undefined for ``eta <= 0``.
    """

    predictor: Callable[[Array], Array]
    mean: Callable[[Tensor], Tensor]
    log_mean: Callable[[Tensor], Tensor]
    log_mean_derivative: Callable[[Array], Array]
    log_complement: Callable[[Tensor], Tensor] = np.negative
    ratio_name: str = ""
    eta_range: tuple[float, float] = (-_MAX_ABS_ETA, _MAX_ABS_ETA)
    eta_unit: Callable[[Array], Array] = np.ones_like
    needs_positive_eta: bool = False

    def compute_step_divisor(self, eta: Array, eta_step: Array) -> Array:
        """Compute the factor, if above 1, by which a step would more than halve ``eta``."""
        return np.max(-2 * eta_step / eta, axis=-1) if self.needs_positive_eta else np.zeros(1)


def _clip_positive(eta: Tensor) -> Tensor:
    return clip_below(eta, _MIN_MEAN)


def _clip_probability(eta: Tensor) -> Tensor:
    return -clip_below(-clip_below(eta, _MIN_PROBABILITY), _MIN_PROBABILITY - 1)


def _build_identity_link(
    clip: Callable[[Tensor], Tensor], eta_unit: Callable[[Array], Array]
) -> Link:
    """Build the identity link for a mean whose range ``clip`` enforces."""
    return Link(
        np.positive,
        clip,
        lambda eta: np.log(clip(eta)),
        lambda eta: (clip(eta) == eta) / clip(eta),
        lambda eta: np.log(clip(1 - eta)),
        eta_range=(-np.inf, np.inf),
        eta_unit=eta_unit,
    )


def _compute_inverse_mills_ratio(eta: Array) -> Array:
    return np.sqrt(2 / np.pi) / special.erfcx(-eta / np.sqrt(2))


def _compute_cloglog_complement(eta: Tensor) -> Tensor:
    """Compute ``log(1 - mean)`` under the complementary log-log link."""
    return -np.exp(np.minimum(eta, _MAX_CLOGLOG_ETA))


LINKS = {
    "logit": Link(
        special.logit,
        lambda eta: 1 / (1 + np.exp(-eta)),
        log_sigmoid,
        lambda eta: 1 / (1 + np.exp(eta)),
        lambda eta: log_sigmoid(-eta),
        "odds ratio",
    ),
    "probit": Link(
        special.ndtri,
        normal_cdf,
        special.log_ndtr,
        _compute_inverse_mills_ratio,
        lambda eta: special.log_ndtr(-eta),
    ),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta: np.log(MIN_FLOAT32_PROBABILITY - np.expm1(_compute_cloglog_complement(eta))),
        lambda eta: 1 / special.exprel(np.exp(eta)),
        _compute_cloglog_complement,
        "hazard ratio",
    ),
    "log": Link(
        np.log,
        np.exp,
        lambda eta: eta,
        np.ones_like,
        ratio_name="rate ratio",
        eta_range=(-_MAX_LOG_LINK_ETA, _MAX_LOG_LINK_ETA),
    ),
    "inverse": Link(
        np.reciprocal,
        lambda eta: 1 / eta,
        lambda eta: -np.log(eta),
        lambda eta: -1 / eta,
        eta_range=(-np.inf, np.inf),
        eta_unit=np.abs,
        needs_positive_eta=True,
    ),
    # `Family.link_functions` chooses among these three by the range of the mean.
    "identity": _build_identity_link(lambda eta: eta, np.ones_like),
    "positive": _build_identity_link(_clip_positive, _clip_positive),
    "probability": _build_identity_link(
        _clip_probability, lambda eta: _clip_probability(np.minimum(eta, 1 - eta))
    ),
}
