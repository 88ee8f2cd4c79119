"""Tied responses that are inliers: point masses, such as zeros or a ceiling, and rating scales."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesrobust.data import Design
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.basis import build_orthogonal_basis
from bayesrobust.numerics.scale import (
    compute_mad_about_zero,
    compute_resolution_floor,
    compute_robust_scale,
    median,
)
from bayesrobust.numerics.starts import fit_lad_subsets
from bayesrobust.search.candidates.gross_errors import GROSS_DISTANCE

_MAX_SCALE_POINTS = 11  # as on a scale from 0 to 10
_MAX_GAP = 2.5  # in recording steps; allows one unused point between two used ones
_MIN_MASS_FRACTION, _MIN_MASS_ROWS = 0.1, 5  # minimum size of a point mass
_MIN_MASS_RATIO = 4.0  # of a point mass's row count to that of an adjacent value
_MIN_RESIDUAL_DOF = 5  # among the rows outside the point masses


@dataclass(frozen=True)
class InlierTies:
    """``intervals`` and ``support`` are as in `ProbabilityCap`.

    ``min_scale`` keeps the inliers' density from collapsing onto a point mass.
    """

    intervals: Array
    support: tuple[float, float] = (-np.inf, np.inf)
    min_scale: float = 0.0

    def __bool__(self) -> bool:
        return len(self.intervals) > 0 or self.min_scale > 0


NO_TIES = InlierTies(np.empty((0, 2)))


def find_inlier_ties(design: Design) -> InlierTies:
    y = design.y[design.is_uncensored]
    if design.yerr is not None or len(np.unique(y)) == len(y):
        return NO_TIES
    ties = _find_rating_scale(y) or _find_point_masses(design)
    group_scales = (
        _find_repeats_within_groups(y, g.codes[design.is_uncensored]) for g in design.groups
    )
    return replace(ties, min_scale=max([ties.min_scale, *group_scales]))


def _compute_min_scale(untied_scale: float, untied_fraction: float) -> float:
    """Compute half the sd of a mixture of a point mass and a density of scale ``untied_scale``."""
    return 0.5 * untied_scale * float(np.sqrt(untied_fraction))


def _find_repeats_within_groups(y: Array, codes: Array) -> float:
    """Return a minimum scale if most rows repeat their group's value exactly, or else 0.

    That is a point mass in the residuals, as in a panel whose response seldom changes. Changes that
    are gross errors relative to the spread of ``y`` do not count.
    """
    by_group = pd.Series(y).groupby(codes)
    deviations = y - by_group.transform("quantile", 0.5, interpolation="lower").to_numpy()
    changes = deviations[
        (deviations != 0) & (np.abs(deviations) <= GROSS_DISTANCE * compute_robust_scale(y))
    ]
    within_dof = len(y) - by_group.ngroups
    if not _MIN_RESIDUAL_DOF <= len(changes) < within_dof / 2:
        return 0.0
    return _compute_min_scale(float(compute_mad_about_zero(changes)), len(changes) / within_dof)


def _find_rating_scale(y: Array) -> InlierTies:
    """Find the run of adjacent values around the median, if ``y`` is on a short discrete scale."""
    if not (step := 2 * compute_resolution_floor(y)):
        return NO_TIES
    values = np.unique(y)
    run_labels = np.cumsum(np.diff(values, prepend=values[0]) > _MAX_GAP * step)
    run = values[run_labels == run_labels[values.searchsorted(median(y))]]
    in_run = y[np.isin(y, run)]
    # Sparse integers also have a short run at their median, but it holds a minority of the rows.
    if not 2 <= len(run) <= _MAX_SCALE_POINTS or len(in_run) <= len(y) / 2:
        return NO_TIES
    is_near = np.abs(y - in_run.mean()) <= GROSS_DISTANCE * in_run.std()
    return InlierTies(np.array([[run[0], run[-1]]]), _find_support(run, y[is_near]))


def _find_support(ties: Array, plausible: Array) -> tuple[float, float]:
    """Bound the inliers at each end of the sorted ``ties`` that no ``plausible`` value exceeds."""
    return (
        float(ties[0]) if ties[0] <= plausible.min() else -np.inf,
        float(ties[-1]) if ties[-1] >= plausible.max() else np.inf,
    )


def _find_point_masses(design: Design) -> InlierTies:
    """Find values that are far more frequent than an adjacent value, except for sentinel values.

    A sentinel, such as -999, lies over `GROSS_DISTANCE` sds from a fit to the other rows.
    """
    values, counts = np.unique(design.y[design.is_uncensored], return_counts=True)
    adjacent_counts = np.minimum(np.r_[0, counts[:-1]], np.r_[counts[1:], 0])
    is_mass = counts >= max(_MIN_MASS_FRACTION * counts.sum(), _MIN_MASS_ROWS)
    masses = values[is_mass & (counts >= _MIN_MASS_RATIO * adjacent_counts)]
    is_other = design.is_uncensored & ~np.isin(design.y, masses)
    if not len(masses) or is_other.sum() < design.X.shape[1] + _MIN_RESIDUAL_DOF:
        return NO_TIES
    Q = build_orthogonal_basis(np.column_stack([np.ones(design.n), design.X])).Q
    y = design.y_minus_offset
    residuals = y - Q @ fit_lad_subsets(Q, y, is_other[None], 1e-9 * np.ptp(masses) + 1e-300)[0]
    scale = float(compute_mad_about_zero(residuals[is_other]))
    distances = np.array([compute_mad_about_zero(residuals[design.y == mass]) for mass in masses])
    if not len(masses := masses[distances <= GROSS_DISTANCE * scale]):
        return NO_TIES
    is_near = design.is_uncensored & (np.abs(residuals) <= GROSS_DISTANCE * scale)
    support = _find_support(masses, design.y[is_near])
    min_scale = _compute_min_scale(scale, is_other.mean())
    return InlierTies(np.column_stack([masses, masses]), support, min_scale)
