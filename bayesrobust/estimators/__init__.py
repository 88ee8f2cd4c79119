"""The classical point estimators: least squares, M, S, MM, RANSAC and two EM fits."""

from bayesrobust.estimators.dispatch import METHODS, estimate, estimate_design
from bayesrobust.estimators.losses import Loss
from bayesrobust.estimators.result import PointFit

__all__ = ["METHODS", "Loss", "PointFit", "estimate", "estimate_design"]
