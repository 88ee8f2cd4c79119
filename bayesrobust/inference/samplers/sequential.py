"""A gradient-free sampler for low-dimensional posteriors with ridges, funnels or many modes.

Sequential Monte Carlo tempers particles from an initial proposal to the posterior, and refits the
proposal at each stage. The proposal is then fixed, and a subset of the particles continue as Markov
chains, so the draws are exact MCMC regardless of any error in the particle approximation.
"""

from dataclasses import replace

import numpy as np

from bayesrobust.inference.proposal import Proposal
from bayesrobust.inference.samplers.draws import Draws, SamplerContext, WalkerHistory, WalkerState
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.importance import (
    compute_importance_ess,
    resample_systematic,
    thin_by_weight,
)

_PARTICLE_COUNT = 1200
_WALKER_COUNT = 240  # below MIN_ESS, so that stalled walkers cannot pass the convergence checks
_DEFENSIVE_NU = 3.0  # only tails this heavy reach the end of a ridge

# Tempering.
_MAX_STAGES = 25  # also limits the exploration stages that follow
_MOVES_PER_STAGE = 4
_BACKTRACKING_FACTOR = 0.7  # shrinks the increase in power until the ESS suffices
_POWER_TOLERANCE = 1e-9  # allows for rounding in the sum of the increments
_MIN_INCREMENT_FRACTION = 1e-6  # of the remaining power

# Metropolis moves.
_JUMP_PROBABILITY = 0.3  # of an independent draw from the proposal, which can change mode
_INITIAL_STEP_SIZE, _MAX_STEP_SIZE = 0.5, 1.5
_STEP_JITTER = 0.3, 1.7  # range of a random factor on each particle's step size
_TARGET_ACCEPTANCE = 0.3
_ADAPTATION_RATE = 2  # of the log step size
_MIN_THINNING, _MAX_THINNING = 3, 12  # moves per draw, before length_multiplier

# Exploration stops when no particle sd has grown by _MIN_SD_GROWTH in _STALL_LIMIT stages. With few
# rows, ridges are longest and stages are cheapest, so the limit is higher.
_MIN_SD_GROWTH = 1.06
_STALL_LIMIT, _SMALL_DATA_STALL_LIMIT = 2, 4
_SMALL_DATA_ROWS = 100
_MAX_EXTRA_STAGES = 4  # before a longer run

# Importance sampling during exploration.
_PROBE_COUNT = 4000
_PROBE_DEFENSIVE_WEIGHT = 0.5
_TRUNCATED_WEIGHT_COUNT = 4  # this many of the largest weights are set equal
_PROBE_ESS_PER_DIMENSION, _BASE_PROBE_ESS = 10, 50  # the ESS needed to replace the particles


class SmcSampler:
    """SMC followed by MCMC, in which each chain is the concatenation of several walkers' draws."""

    name = "sequential"
    max_length_multiplier = 8

    def __init__(self, context: SamplerContext, proposal: Proposal) -> None:
        proposal = replace(proposal, defensive_nu=_DEFENSIVE_NU)
        self._context, self._proposal, self._step_size = context, proposal, _INITIAL_STEP_SIZE
        self._walkers_per_chain = max(1, _WALKER_COUNT // context.chain_count)
        self._history = WalkerHistory(context, self._walkers_per_chain)
        self._theta = proposal.sample_points(_PARTICLE_COUNT, context.rng)
        self._log_density = context.target.log_density(self._theta)
        self._temper_particles(proposal)
        self._explore_until_stable()

    def _temper_particles(self, initial_proposal: Proposal) -> None:
        """Raise the posterior's power from 0 to 1, with a resampling and moves at each stage."""
        context, power = self._context, 0.0
        context.progress.start_stage("Tempering", _MAX_STAGES)
        for stage in range(_MAX_STAGES):
            log_ratios = self._log_density - initial_proposal.log_density(self._theta)
            increment = (
                1 - power
                if stage == _MAX_STAGES - 1
                else _find_power_increment(log_ratios, 1 - power)
            )
            self._resample_particles(increment * log_ratios)
            if (power := power + increment) > 1 - _POWER_TOLERANCE:
                break
            self._refit_proposal(initial_proposal, power)
            self._move_particles(_MOVES_PER_STAGE, initial_proposal, power)
            context.progress.add_steps()

    def _explore_until_stable(self) -> None:
        """Move the particles until their sds stop growing, which is gradual on a curved ridge."""
        sds = [self._theta.std(axis=0)]
        stall_limit = (
            _SMALL_DATA_STALL_LIMIT if self._context.target.n < _SMALL_DATA_ROWS else _STALL_LIMIT
        )
        for _ in range(_MAX_STAGES):
            self._redraw_particles()
            self._run_exploration(1)
            sds.append(self._theta.std(axis=0))
            earlier_sds = sds[:-stall_limit]
            if earlier_sds and np.all(sds[-1] < _MIN_SD_GROWTH * np.max(earlier_sds, axis=0)):
                break

    def _redraw_particles(self) -> None:
        """Redraw the particles by importance sampling from a wider proposal, if the ESS suffices.

        Metropolis moves would enter an undersampled region only as often as they proposed it.
        """
        ones = np.ones(len(self._proposal.mixture_weights))
        wide_proposal = replace(
            self._proposal,
            mixture_weights=ones / len(ones),
            defensive_weight=_PROBE_DEFENSIVE_WEIGHT,
        )
        theta = wide_proposal.sample_points(_PROBE_COUNT, self._context.rng)
        log_density = self._context.target.log_density(theta)
        if (is_finite := np.isfinite(log_density)).sum() < _TRUNCATED_WEIGHT_COUNT:
            return
        theta, log_density = theta[is_finite], log_density[is_finite]
        log_ratios = log_density - wide_proposal.log_density(theta)
        log_ratios = np.minimum(
            log_ratios, np.partition(log_ratios, -_TRUNCATED_WEIGHT_COUNT)[-_TRUNCATED_WEIGHT_COUNT]
        )
        min_ess = _PROBE_ESS_PER_DIMENSION * theta.shape[1] + _BASE_PROBE_ESS
        if compute_importance_ess(log_ratios) > min_ess:
            is_retained, weights = thin_by_weight(
                np.exp(log_ratios - log_ratios.max()), _PROBE_COUNT // 2, self._context.rng
            )
            self._proposal = self._proposal.refit_to_points(
                theta[is_retained], log_density[is_retained], weights, should_grow=True
            )
            self._theta, self._log_density = theta, log_density
            self._resample_particles(log_ratios)

    def _resample_particles(self, log_weights: Array) -> None:
        indices = resample_systematic(log_weights, _PARTICLE_COUNT, self._context.rng)
        self._theta, self._log_density = self._theta[indices], self._log_density[indices]

    def _compute_tempered_density(
        self, theta: Array, log_density: Array, initial_proposal: Proposal, power: float
    ) -> Array:
        """Compute the log of ``posterior**power * initial_proposal**(1 - power)`` at ``theta``."""
        if power == 1:
            return log_density
        return power * log_density + (1 - power) * initial_proposal.log_density(theta)

    def _refit_proposal(self, initial_proposal: Proposal, power: float) -> None:
        log_target = self._compute_tempered_density(
            self._theta, self._log_density, initial_proposal, power
        )
        self._proposal = self._proposal.refit_to_points(
            self._theta, log_target, np.ones(len(log_target)), should_grow=True
        )

    def _run_exploration(self, stage_count: int) -> None:
        """Alternate moves and refits at power 1, to spread into unexplored regions."""
        for _ in range(stage_count):
            self._move_particles(_MOVES_PER_STAGE, self._proposal, 1.0)
            self._refit_proposal(self._proposal, 1.0)

    def _move_particles(
        self, step_count: int, initial_proposal: Proposal, power: float, should_tune: bool = True
    ) -> None:
        """Take Metropolis steps on the tempered target.

        Each step is reversible with respect to the proposal, so the acceptance ratio is the ratio
        of importance weights.
        """
        context, proposal, particle_count = self._context, self._proposal, len(self._theta)
        log_proposal, statistics = proposal.evaluate_components(self._theta)
        log_weights = (
            self._compute_tempered_density(self._theta, self._log_density, initial_proposal, power)
            - log_proposal
        )
        for _ in range(step_count):
            is_jump = context.rng.random(particle_count) < _JUMP_PROBABILITY
            step_sizes = np.minimum(
                self._step_size * context.rng.uniform(*_STEP_JITTER, particle_count), 1.0
            )
            theta = proposal.propose_step(self._theta, statistics, step_sizes, is_jump, context.rng)
            log_density = context.target.log_density(theta)
            log_proposal, new_statistics = proposal.evaluate_components(theta)
            new_log_weights = (
                self._compute_tempered_density(theta, log_density, initial_proposal, power)
                - log_proposal
            )
            is_accepted = (
                new_log_weights + context.rng.standard_exponential(particle_count) > log_weights
            )
            self._theta = np.where(is_accepted[:, None], theta, self._theta)
            self._log_density = np.where(is_accepted, log_density, self._log_density)
            log_weights = np.where(is_accepted, new_log_weights, log_weights)
            statistics = np.where(is_accepted, new_statistics, statistics)
            if should_tune:
                factor = np.exp(
                    _ADAPTATION_RATE * (is_accepted[~is_jump].mean() - _TARGET_ACCEPTANCE)
                )
                self._step_size = min(self._step_size * factor, _MAX_STEP_SIZE)

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        context = self._context
        if length_multiplier > 1:
            self._run_exploration(min(length_multiplier, _MAX_EXTRA_STAGES))
        particles = self._theta, self._log_density
        walker_indices = context.rng.choice(
            _PARTICLE_COUNT, context.chain_count * self._walkers_per_chain
        )
        self._theta = self._theta[walker_indices]
        self._log_density = self._log_density[walker_indices]
        # A random walk decorrelates in about 2 / step_size**2 moves.
        thinning = length_multiplier * int(
            np.clip(2 / self._step_size**2, _MIN_THINNING, _MAX_THINNING)
        )
        self._move_particles(2 * thinning, self._proposal, 1.0, should_tune=False)

        def advance_walkers() -> WalkerState:
            self._move_particles(thinning, self._proposal, 1.0, should_tune=False)
            return self._theta, self._log_density, np.zeros(len(walker_indices), dtype=bool)

        draws = self._history.collect_draws(advance_walkers, count, length_multiplier)
        # The walkers explore further than the particles, so their draws seed half of a longer run.
        draw_indices = np.divmod(
            context.rng.choice(context.chain_count * count, _PARTICLE_COUNT // 2), count
        )
        self._theta = np.concatenate([draws.theta[draw_indices], particles[0][::2]])
        self._log_density = np.concatenate([draws.log_density[draw_indices], particles[1][::2]])
        return draws


def _find_power_increment(log_ratios: Array, max_increment: float) -> float:
    """Find the largest increase in power that keeps the ESS at half of the finite particles."""
    finite_ratios = log_ratios[np.isfinite(log_ratios)]
    increment = max_increment
    while (
        increment > _MIN_INCREMENT_FRACTION * max_increment
        and compute_importance_ess(increment * finite_ratios) < len(finite_ratios) / 2
    ):
        increment *= _BACKTRACKING_FACTOR
    return increment
