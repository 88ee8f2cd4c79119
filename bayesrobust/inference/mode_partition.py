"""Partition draws by posterior mode, and compute each mode's outlier probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.proposal import find_nearest_mode
from bayesrobust.numerics.arrays import Array, thin_evenly

MIN_LISTED_WEIGHT = 0.01  # a mode with a smaller fraction of the draws is not reported
# Two modes have the same inliers if every row's outlier probability differs by less than this.
_MAX_PROBABILITY_GAP = 0.5
# Two modes have the same coefficients if their squared Mahalanobis distance is below the number of
# coefficients plus this.
_EQUIVALENCE_MARGIN = 3
# NUTS crosses between two modes if, on the line from the higher, the log density falls by less than
# this, which takes about exp(4) = 55 trajectories.
_MAX_CROSSABLE_BARRIER = 4.0
_PATH_FRACTIONS = np.linspace(0.0, 1.0, 11)[:, None]

# Outlier probabilities average a subsample of the draws, because many rows determine the fit
# closely. A cell is one row under one draw.
_SMALL_DATA_CELLS = 125_000  # sets the draw count for few rows
_LARGE_DATA_CELLS, _LARGE_DATA_ROWS = 24_000_000, 120_000  # 200 draws, and fewer beyond these rows
_MIN_PROBABILITY_DRAWS = 50


@dataclass(frozen=True)
class ModeSummary:
    """One mode's posterior weight, mean coefficients and outlier rows.

    ``is_separate`` is true if NUTS cannot cross between this mode and the heaviest one.
    """

    weight: float
    coefficients: Array
    outlier_indices: Array
    is_separate: bool = False


@dataclass(frozen=True)
class RunSummary:
    """The results of a run other than its draws. Each field is also a field of `Trace`."""

    outlier_probability: Array
    mode_summaries: list[ModeSummary]
    noise_model_draws: Mapping[str, Array]
    sandwich_sd_ratios: Array


@dataclass(frozen=True)
class ModeDraws:
    """The draws that belong to one mode, and each row's outlier probability under them."""

    mode: Mode
    draw_indices: Array
    outlier_probability: Array


def split_by_mode(posterior: Posterior, modes: Sequence[Mode], theta: Array) -> list[ModeDraws]:
    """Partition the draws ``theta`` by mode, in decreasing order of weight.

    The draws of a mode below `MIN_LISTED_WEIGHT` are assigned to the mode with the most draws.
    """
    labels, merged = np.zeros(len(theta), int), _merge_equivalent_modes(posterior, modes)
    if merged.any():
        labels = merged[find_nearest_mode(modes, theta)]
        counts = np.bincount(labels)
        labels[counts[labels] < MIN_LISTED_WEIGHT * len(theta)] = counts.argmax()
    draw_count = max(
        _LARGE_DATA_CELLS // max(posterior.n, _LARGE_DATA_ROWS),
        _SMALL_DATA_CELLS // posterior.n,
        _MIN_PROBABILITY_DRAWS,
    )
    partitions: list[ModeDraws] = []
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        probability = posterior.compute_outlier_probability(theta[thin_evenly(indices, draw_count)])
        partitions = _add_partition(
            posterior, partitions, ModeDraws(modes[label], indices, probability)
        )
    return sorted(partitions, key=lambda partition: -len(partition.draw_indices))


def label_connected_modes(posterior: Posterior, modes: Sequence[Mode]) -> Array:
    """Give the same label to modes between which NUTS can cross. The first mode's label is 0."""
    is_connected = np.eye(len(modes), dtype=bool)
    for j, k in combinations(range(len(modes)), 2):
        path = modes[j].theta + _PATH_FRACTIONS * (modes[k].theta - modes[j].theta)
        log_density = _compute_marginal_log_density(posterior, path)
        is_connected[j, k] = log_density.min() > log_density[[0, -1]].max() - _MAX_CROSSABLE_BARRIER
    return connected_components(is_connected, directed=False)[1]


def _compute_marginal_log_density(posterior: Posterior, theta: Array) -> Array:
    """Compute the log posterior at ``theta``, summed over the candidate models."""
    if (indicator := posterior.spec.model_indicator) is None:
        return posterior.log_density(theta)
    is_indicator = np.arange(posterior.ndim) == posterior.layout.slices[indicator.name].start
    by_candidate = [
        posterior.log_density(np.where(is_indicator, indicator.get_mode_location(k), theta))
        for k in range(indicator.candidate_count)
    ]
    return np.logaddexp.reduce(by_candidate)


def _add_partition(
    posterior: Posterior, partitions: list[ModeDraws], new: ModeDraws
) -> list[ModeDraws]:
    """Append ``new``, or merge it into a partition with the same inliers.

    Modes with the same inliers have the same linear inlier model, so they are reported as one.
    """
    if not (posterior.spec.needs_inlier_model and posterior.spec.mean.is_linear):
        return [*partitions, new]
    for k, existing in enumerate(partitions):
        gap = np.abs(existing.outlier_probability - new.outlier_probability).max()
        if gap < _MAX_PROBABILITY_GAP:
            probability = np.average(
                [existing.outlier_probability, new.outlier_probability],
                axis=0,
                weights=[len(existing.draw_indices), len(new.draw_indices)],
            )
            joined = ModeDraws(
                existing.mode, np.union1d(existing.draw_indices, new.draw_indices), probability
            )
            return [*partitions[:k], joined, *partitions[k + 1 :]]
    return [*partitions, new]


def _merge_equivalent_modes(posterior: Posterior, modes: Sequence[Mode]) -> Array:
    """Find, for each mode, the index of the first mode with equivalent coefficients."""
    columns = posterior.layout.slices["beta"]
    merged, selection = np.arange(len(modes)), np.eye(columns.stop, posterior.ndim)
    for k, mode in enumerate(modes):
        for j, other in enumerate(modes[:k]):
            if merged[j] != j:
                continue
            difference = (mode.theta - other.theta)[columns]
            root = np.hstack([m.metric.transform_gradient(selection) for m in (mode, other)])
            squared_distance = difference @ np.linalg.pinv(root @ root.T) @ difference
            if squared_distance < _EQUIVALENCE_MARGIN + len(difference):
                merged[k] = j
                break
    return merged
