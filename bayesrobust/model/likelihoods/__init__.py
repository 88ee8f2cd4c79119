"""Likelihoods, one class per module."""

from bayesrobust.errors import require_choice
from bayesrobust.model.likelihoods.base import Likelihood
from bayesrobust.model.likelihoods.gaussian import Gaussian
from bayesrobust.model.likelihoods.mixture import Mixture
from bayesrobust.model.likelihoods.nuisance import Nuisance
from bayesrobust.model.likelihoods.student_t import StudentT

__all__ = ["Gaussian", "Likelihood", "Mixture", "Nuisance", "StudentT", "to_likelihood"]


def to_likelihood(likelihood: str | Likelihood) -> Likelihood:
    """Return ``likelihood`` itself or, given a name, that likelihood with default settings."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    require_choice("likelihood", likelihood, (*Likelihood.registry, "plain"))
    return Gaussian() if likelihood == "plain" else Likelihood.registry[likelihood]()
