"""Rank-normalised split R-hat and effective sample sizes (Vehtari et al. 2021).

The values equal ArviZ's. Importing and calling ArviZ takes longer than a whole small fit.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, special

from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.threads import map_in_threads

_TAIL_SCORE = float(special.ndtri(0.95))  # the tail ESS uses the 5% and 95% quantiles
_PARAMETERS_PER_TASK = 24  # parameters that one thread processes at a time


class ConvergenceStats(NamedTuple):
    """Per-parameter statistics. ``tail_ess`` is the smaller ESS of the 5% and 95% quantiles."""

    bulk_ess: Array
    tail_ess: Array
    r_hat: Array


def compute_convergence_stats(draws: Array) -> ConvergenceStats:
    """Compute ESS and R-hat from ``draws`` of shape (chain, draw, parameter)."""
    blocks = [draws[..., block] for block in split_row_blocks(draws.shape[2], _PARAMETERS_PER_TASK)]
    return ConvergenceStats(*np.hstack(map_in_threads(_compute_block_stats, blocks)))


def compute_mean_ess(draws: Array) -> Array:
    """Compute the ESS of each parameter's mean, without rank normalisation."""
    return _compute_ess(draws.transpose(2, 0, 1) / draws.std(axis=(0, 1))[:, None, None])


def _compute_block_stats(draws: Array) -> Array:
    """Stack bulk ESS, tail ESS and R-hat. A constant parameter gets 1, 1 and infinity."""
    chain_count, draw_count, parameter_count = draws.shape
    half = draw_count // 2
    series = draws.transpose(2, 0, 1)
    halves = [series[..., :half], series[..., draw_count - half :]]
    flat = np.stack(halves, axis=2).reshape(parameter_count, -1)
    bulk, medians = _rank_normalize(flat)
    folded, _ = _rank_normalize(np.abs(flat - medians))
    bulk, folded = (
        scores.reshape(parameter_count, 2 * chain_count, half) for scores in (bulk, folded)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        ess, r_hat = _compute_ess(bulk), np.fmax(_compute_r_hat(bulk), _compute_r_hat(folded))
        tail_ess = np.fmin(_compute_ess(bulk <= _TAIL_SCORE), _compute_ess(bulk <= -_TAIL_SCORE))
    is_finite = np.isfinite(r_hat)
    return np.where(
        is_finite, [ess, np.nan_to_num(tail_ess, nan=1.0), r_hat], [[1.0], [1.0], [np.inf]]
    )


@lru_cache(maxsize=4)
def _tabulate_normal_scores(size: int) -> Array:
    """Tabulate Blom's scores ``ndtri((rank - 3/8) / (size + 1/4))`` for ranks 1, 1.5, ..., size."""
    return special.ndtri((np.arange(2 * size - 1) / 2 + 0.625) / (size + 0.25))


def _rank_normalize(values: Array) -> tuple[Array, Array]:
    """Return the Normal scores of each row's ranks (ties get their mean rank), and its median."""
    row_count, size = values.shape
    order = (np.argsort(values, axis=1) + size * np.arange(row_count)[:, None]).ravel()
    ordered = values.ravel()[order]
    is_first = np.ones(len(ordered), dtype=bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    is_first[::size] = True
    run_starts = np.flatnonzero(is_first)
    run_lengths = np.diff(run_starts, append=len(ordered))
    scores = np.empty(len(ordered))
    scores[order] = np.repeat(
        _tabulate_normal_scores(size)[2 * (run_starts % size) + run_lengths - 1], run_lengths
    )
    middle_values = ordered.reshape(row_count, size)[:, size // 2 - 1 : size // 2 + 1]
    return scores, middle_values.mean(axis=1, keepdims=True)


def _compute_r_hat(chains: Array) -> Array:
    draw_count = chains.shape[2]
    within_variance = chains.var(axis=2, ddof=1).mean(axis=1)
    return np.sqrt(
        (draw_count - 1) / draw_count + chains.mean(axis=2).var(axis=1, ddof=1) / within_variance
    )


def _compute_ess(chains: Array) -> Array:
    """Compute the ESS from ``chains`` of shape (parameter, chain, draw)."""
    _, chain_count, draw_count = chains.shape
    means = chains.mean(axis=2, keepdims=True)
    fft_length = fft.next_fast_len(2 * draw_count, real=True)
    spectrum = fft.rfft((chains - means).astype(np.float32), fft_length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1, dtype=np.float64)
    autocovariance = fft.irfft(power, fft_length)[:, :draw_count] / draw_count
    within_variance = autocovariance[:, :1] * draw_count / (draw_count - 1)
    between_variance = means.var(axis=1, ddof=1) if chain_count > 1 else 0.0
    total_variance = autocovariance[:, :1] + between_variance
    correlation = 1 - (within_variance - autocovariance) / total_variance
    correlation[:, 0] = 1
    # Geyer's initial monotone sequence: sums of adjacent lags, while they stay positive.
    pairs = correlation[:, : draw_count - draw_count % 2].reshape(len(chains), -1, 2).sum(axis=2)
    autocorrelation_time = 2 * np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(axis=1) - 1
    total_draws = chain_count * draw_count
    return total_draws / np.maximum(autocorrelation_time, 1 / np.log10(total_draws))
