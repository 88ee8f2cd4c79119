"""Bayesian regression for data with outliers."""

from bayesrobust import curves, datasets, studies
from bayesrobust.api import Fit, Model, compare, fit, fit_curve, load
from bayesrobust.api.pooling import pool_fits
from bayesrobust.api.tabulation import tabulate_fits
from bayesrobust.errors import ConvergenceWarning, InputError
from bayesrobust.estimators import estimate
from bayesrobust.many import fit_many
from bayesrobust.model.likelihoods import Gaussian, Mixture, Nuisance, StudentT
from bayesrobust.model.priors import Prior

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Gaussian",
    "InputError",
    "Mixture",
    "Model",
    "Nuisance",
    "Prior",
    "StudentT",
    "compare",
    "curves",
    "datasets",
    "estimate",
    "fit",
    "fit_curve",
    "fit_many",
    "load",
    "pool_fits",
    "studies",
    "tabulate_fits",
]
