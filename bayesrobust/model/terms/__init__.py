"""Additive terms of the mean, of the log noise scale, or of a parameter of a curve."""

from bayesrobust.data.predictors import LOG_SCALE, MEAN
from bayesrobust.model.terms.term import Mean, Term

__all__ = ["LOG_SCALE", "MEAN", "Mean", "Term"]
