"""Contamination rules, which add outlier components to any inlier distribution."""

from bayesrobust.model.contamination.contamination import Contamination

__all__ = ["Contamination"]
