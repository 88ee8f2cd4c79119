"""The samplers' shared interface, and the loop that extends a run until it converges."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bayesrobust.inference.mode_partition import RunSummary
from bayesrobust.inference.newton import Density
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.convergence import ConvergenceStats, compute_convergence_stats
from bayesrobust.progress import Progress

MAX_R_HAT = 1.01
MIN_ESS = 400
TARGET_ACCEPTANCE = 0.8  # of HMC and NUTS trajectories, as in Stan
_MAX_HISTORY_CELLS = 2**25  # memory limit on the walker positions stored for a longer run
# A run is limited by its draw count if it has fewer than _SMALL_RUN_DRAWS in total, with an ESS per
# draw above _HIGH_RELATIVE_ESS. Below _MIN_THINNING_DRAWS, such a run grows without more thinning.
_SMALL_RUN_DRAWS = 5 * MIN_ESS
_MIN_THINNING_DRAWS = 2 * MIN_ESS
_HIGH_RELATIVE_ESS = 0.4

type WalkerState = tuple[Array, Array, Array]  # the required fields of `Draws`, for every walker


@dataclass(frozen=True)
class Draws:
    """``theta`` has shape (chain, draw, ndim); the statistics have shape (chain, draw)."""

    theta: Array
    log_density: Array
    diverging: Array
    kinetic_energy: Array | None = None  # recorded only by NUTS


@dataclass(frozen=True)
class SamplerContext:
    """The density to sample, and the settings that all samplers share."""

    target: Density
    chain_count: int
    rng: np.random.Generator
    progress: Progress
    to_constrained: Callable[[Array], Array]  # convergence is checked on constrained values
    restore_draws: Callable[[Draws], Draws] | None = None  # inverts a reparameterized target
    # The postprocessed result must also converge.
    postprocess: Callable[[SamplerResult], SamplerResult] | None = None


class WalkerHistory:
    """The stored states of a sampler's walkers, which a longer run thins and extends."""

    def __init__(self, context: SamplerContext, walkers_per_chain: int) -> None:
        self._context, self._walkers_per_chain = context, walkers_per_chain
        self._length_multiplier, self._states = 1, list[WalkerState]()

    def collect_draws(
        self, advance: Callable[[], WalkerState], count: int, length_multiplier: int
    ) -> Draws:
        """Collect ``count`` draws per chain, concatenating the walkers of each chain.

        ``advance`` moves every walker to its next draw. Stored states are reused, after thinning by
        the increase in ``length_multiplier``.
        """
        chain_count, length = self._context.chain_count, -(-count // self._walkers_per_chain)
        thinning = length_multiplier // self._length_multiplier
        self._length_multiplier = length_multiplier
        self._states = self._states[thinning - 1 :: thinning][:length]
        stored, fields = self._states.copy(), list[Array]()
        self._context.progress.start_stage("Sampling", length - len(stored))
        for step in range(length):
            state = stored[step] if step < len(stored) else advance()
            if step >= len(stored):
                self._context.progress.add_steps()
                if length * state[0].size < _MAX_HISTORY_CELLS:
                    self._states.append(state)
            fields = fields or [
                np.empty((chain_count, count, *x.shape[1:]), x.dtype) for x in state
            ]
            for field, x in zip(fields, state, strict=True):
                destination = field[:, step::length]
                destination[:] = x.reshape(chain_count, -1, *x.shape[1:])[:, : destination.shape[1]]
        return Draws(*fields)


class Sampler(Protocol):
    """A warmed-up sampler."""

    name: str
    max_length_multiplier: int

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        """Return ``count`` draws per chain, from a run ``length_multiplier`` times as long."""


@dataclass(frozen=True)
class SamplerResult:
    """Draws, with their constrained values and the convergence statistics of those values."""

    sampler: str
    draws: Draws
    constrained_draws: Array
    convergence_stats: ConvergenceStats
    summary: RunSummary | None = None  # set by `SamplerContext.postprocess`

    def with_summary(self, constrained: Array, summary: RunSummary) -> SamplerResult:
        """Replace the constrained draws, update their statistics and attach ``summary``.

        If this run has not converged, neither has the result.
        """
        constrained = constrained.reshape(self.constrained_draws.shape)
        stats = np.array(self.convergence_stats)
        changed = np.flatnonzero(np.any(constrained != self.constrained_draws, axis=(0, 1)))
        if len(changed):
            # Indexing by an array would copy all of the draws.
            columns = slice(changed[0], changed[-1] + 1)
            stats[:, columns] = compute_convergence_stats(constrained[..., columns])
        if not self.has_converged:
            bulk_ess, tail_ess, r_hat = self.convergence_stats
            stats[:2] = np.minimum(stats[:2], [bulk_ess, tail_ess])
            stats[2] = np.maximum(stats[2], r_hat)
        return replace(
            self,
            constrained_draws=constrained,
            convergence_stats=ConvergenceStats(*stats),
            summary=summary,
        )

    @property
    def min_ess(self) -> float:
        return float(
            min(self.convergence_stats.bulk_ess.min(), self.convergence_stats.tail_ess.min())
        )

    @property
    def has_converged(self) -> bool:
        return bool(self.min_ess >= MIN_ESS and self.convergence_stats.r_hat.max() <= MAX_R_HAT)


def run_until_converged(context: SamplerContext, sampler: Sampler, count: int) -> SamplerResult:
    """Double the run's length until it converges or reaches ``max_length_multiplier``.

    ``count`` is the number of draws per chain. It is doubled if it is too small to reach `MIN_ESS`.
    """
    length_multiplier = 1
    while True:
        draws = sampler.sample_chains(count, length_multiplier)
        draws = context.restore_draws(draws) if context.restore_draws else draws
        constrained = context.to_constrained(draws.theta.reshape(-1, context.target.ndim))
        constrained = constrained.reshape(context.chain_count, count, -1)
        run = SamplerResult(
            sampler.name, draws, constrained, compute_convergence_stats(constrained)
        )
        del constrained
        if run.has_converged and context.postprocess:
            run = context.postprocess(run)
        if run.has_converged:
            return run
        total_draws = context.chain_count * count
        needs_more_draws = (
            total_draws < _SMALL_RUN_DRAWS and run.min_ess > _HIGH_RELATIVE_ESS * total_draws
        )
        if length_multiplier < sampler.max_length_multiplier and not (
            needs_more_draws and total_draws < _MIN_THINNING_DRAWS
        ):
            length_multiplier *= 2
        elif needs_more_draws:
            count *= 2  # the draws are nearly independent, so thinning cannot help
        else:
            return run
        del draws, run  # with many levels, two runs may not fit in memory
