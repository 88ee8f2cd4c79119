"""Hamiltonian Monte Carlo on a batch of walkers, whitened at a mode."""

from collections.abc import Callable

import numpy as np

from bayesrobust.inference.metric import DenseMetric
from bayesrobust.inference.newton import DifferentiableDensity, Mode
from bayesrobust.inference.samplers.draws import (
    TARGET_ACCEPTANCE,
    Draws,
    SamplerContext,
    WalkerHistory,
    WalkerState,
)
from bayesrobust.numerics.arrays import Array

# Walkers. A cell is one row under one walker.
_TARGET_CELLS = 2**17  # sets the number of walkers, within these limits
_MIN_WALKERS, _MAX_WALKERS = 16, 200
_DIMENSIONS_PER_WALKER, _MAX_DENSE_MIN_WALKERS = 4, 64  # raise the minimum for a dense metric
_CHEAP_CELLS = 2**18  # below this, a second leapfrog step gains more than it costs
_MAX_START_DECREASE = 20  # plus 2 * ndim: how far a walker may start below the mode's log density
_START_SHRINKAGE = 1e-3  # multiplies the offset of a walker that starts lower

# Trajectories.
_INTEGRATION_TIME = 1.7  # just over pi / 2, after which a standard Normal draw is independent
_STEP_COUNT_SLACK = 0.3  # subtracted before the number of leapfrog steps is rounded up
_MAX_LEAPFROG_STEPS = 24
_STEP_JITTER = 0.8, 1.2  # range of a random factor on each walker's step size
_SHORT_STEP_PROBABILITY, _SHORT_STEP_FACTOR = 0.08, 0.4
_DIVERGENCE_THRESHOLD = 1000.0  # energy error

# Warm-up. The initial step size is _INITIAL_STEP_SCALE * ndim**-0.25, up to _MAX_INITIAL_STEP.
_INITIAL_STEP_SCALE, _MAX_INITIAL_STEP = 3, 0.9
_MAX_CHEAP_STEP = 1.3  # gives a cheap target at least two leapfrog steps
_ADAPTATION_RATE = 1.5  # of the log step size
_WARMUP_WINDOWS = 4, 6, 8, 5  # transitions; the metric is adapted after the middle two windows

# Longer runs, after one that did not converge.
_RETUNING_WINDOW = 6  # transitions
_MAX_ADAPTATION_CELLS, _MIN_ADAPTATION_STATES = 2**21, 16  # limit the states stored for adaptation
_EXTENDED_LENGTH_RANGE = 0.5, 2.6  # random factor on a cheap target's number of leapfrog steps
_RESCALING_PERIOD = 4  # transitions between the jump kernel's extra moves
_STALL_LIMIT = 10  # consecutive rejections after which a walker has stalled
_STALL_REFINEMENT = 4  # one transition per draw then takes this many times as many, shorter steps

# A Markov kernel that preserves the posterior. Its second argument requests extra, costlier moves.
type JumpKernel = Callable[[Array, bool], Array]


class HamiltonianSampler:
    """HMC in which each chain is the concatenation of several walkers' draws.

    There are fewer walkers than `MIN_ESS`, so stalled walkers cannot pass the convergence checks.
    """

    name = "hamiltonian"
    max_length_multiplier = 8

    def __init__(
        self,
        context: SamplerContext,
        target: DifferentiableDensity,
        mode: Mode,
        jump_kernel: JumpKernel | None = None,
    ) -> None:
        self._context, self._target, d = context, target, target.ndim
        min_walkers = _MIN_WALKERS
        if isinstance(mode.metric, DenseMetric):  # dense products are efficient only on a batch
            min_walkers = int(
                np.clip(d // _DIMENSIONS_PER_WALKER, _MIN_WALKERS, _MAX_DENSE_MIN_WALKERS)
            )
        walker_count = int(np.clip(_TARGET_CELLS // target.n, min_walkers, _MAX_WALKERS))
        self._walkers_per_chain = max(1, walker_count // context.chain_count)
        self._metric, self._jump_kernel, self._transition_count = mode.metric, jump_kernel, 0
        self._step_size = min(_MAX_INITIAL_STEP, _INITIAL_STEP_SCALE * d**-0.25)
        offsets = mode.metric.unwhiten(
            context.rng.standard_normal((context.chain_count * self._walkers_per_chain, d))
        )
        self._theta = mode.theta + offsets
        self._log_density, self._gradient = target.compute_value_and_gradient(self._theta)
        is_too_low = ~(self._log_density > mode.log_density - _MAX_START_DECREASE - 2 * d)
        if is_too_low.any():
            self._theta[is_too_low] = mode.theta + _START_SHRINKAGE * offsets[is_too_low]
            self._log_density, self._gradient = target.compute_value_and_gradient(self._theta)
        self._rejection_counts, self._has_stalled = np.zeros(len(offsets), int), False
        self._adaptation_states: list[tuple[Array, Array]] = []
        self._is_cheap = len(offsets) * target.n < _CHEAP_CELLS
        self._history, self._is_extended = WalkerHistory(context, self._walkers_per_chain), False
        self._max_step_size = _MAX_CHEAP_STEP if self._is_cheap else _INTEGRATION_TIME
        self._run_warmup()

    def _run_warmup(self) -> None:
        self._context.progress.start_stage("Warming up", sum(_WARMUP_WINDOWS))
        initial, first_metric, second_metric, final = _WARMUP_WINDOWS
        self._tune_step_size(initial)
        self._tune_step_size(first_metric, adapt_metric=True)
        # At the maximum step size the target is nearly standard Normal, and needs no more adapting.
        if self._jump_kernel or self._step_size < self._max_step_size:
            self._tune_step_size(second_metric, adapt_metric=True)
        self._tune_step_size(final)

    def _tune_step_size(self, transition_count: int, adapt_metric: bool = False) -> None:
        """Tune the step size for ``transition_count`` transitions, then optionally the metric."""
        for iteration in range(transition_count):
            acceptance = self._run_transition()[0]
            self._step_size *= np.exp(
                _ADAPTATION_RATE * (acceptance - TARGET_ACCEPTANCE) / np.sqrt(1 + iteration / 2)
            )
            self._step_size = min(self._step_size, self._max_step_size)
            self._adaptation_states.append((self._theta, self._gradient))
            self._context.progress.add_steps()
        if adapt_metric:
            self._adapt_metric()
        self._adaptation_states = []

    def _adapt_metric(self) -> None:
        self._metric = self._metric.adapt_to_draws(
            *map(np.concatenate, zip(*self._adaptation_states, strict=True))
        )

    def _run_transition(self, refinement: int = 1) -> tuple[float, Array]:
        """Move every walker once; return the mean acceptance probability and a divergence mask.

        ``refinement`` multiplies the number of leapfrog steps, and shortens them to match.
        """
        context, metric, walker_count = self._context, self._metric, len(self._theta)
        self._transition_count += 1
        step_count = int(np.ceil(_INTEGRATION_TIME / self._step_size - _STEP_COUNT_SLACK))
        step_count = min(_MAX_LEAPFROG_STEPS, step_count * refinement)
        if self._jump_kernel and (
            (step_count > 1 and self._is_cheap) or self._transition_count % 2
        ):
            use_extra_moves = refinement > 1 or (
                self._is_extended and self._transition_count % _RESCALING_PERIOD == 0
            )
            self._theta = self._jump_kernel(self._theta, use_extra_moves)
            self._log_density, self._gradient = self._target.compute_value_and_gradient(self._theta)
        jitter = context.rng.uniform(*_STEP_JITTER, (walker_count, 1))
        step_sizes = min(self._step_size, _INTEGRATION_TIME / step_count) * jitter
        if self._is_extended:
            # One long trajectory travels as far as many short ones do by diffusion.
            step_count = int(np.ceil(step_count * context.rng.uniform(*_EXTENDED_LENGTH_RANGE)))
        # An occasional short step lets a walker leave a region that is narrower than the metric.
        step_sizes[context.rng.random(walker_count) < _SHORT_STEP_PROBABILITY] *= _SHORT_STEP_FACTOR
        # With these coefficients, leapfrog is exact for a standard Normal in any dimension.
        drift, kick = np.sin(step_sizes), np.tan(step_sizes / 2)
        momentum = context.rng.standard_normal(self._theta.shape)
        energy = 0.5 * np.vecdot(momentum, momentum) - self._log_density
        theta, gradient = self._theta, self._gradient
        with np.errstate(all="ignore"):
            for step in range(step_count):
                momentum += (2 * kick if step else kick) * metric.transform_gradient(gradient)
                theta = theta + metric.unwhiten(drift * momentum)
                log_density, gradient = self._target.compute_value_and_gradient(theta)
            momentum += kick * metric.transform_gradient(gradient)
            energy_error = np.nan_to_num(
                0.5 * np.vecdot(momentum, momentum) - log_density - energy, nan=np.inf
            )
        is_accepted = energy_error < context.rng.standard_exponential(walker_count)
        self._theta = np.where(is_accepted[:, None], theta, self._theta)
        self._gradient = np.where(is_accepted[:, None], gradient, self._gradient)
        self._log_density = np.where(is_accepted, log_density, self._log_density)
        self._rejection_counts = (self._rejection_counts + 1) * ~is_accepted
        self._has_stalled |= self._rejection_counts.max() > _STALL_LIMIT
        is_divergent = (energy_error > _DIVERGENCE_THRESHOLD) & np.isfinite(log_density)
        return float(np.exp(-np.maximum(energy_error, 0)).mean()), is_divergent

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        if self._adaptation_states:  # adapt to the previous run, which was too short
            self._adapt_metric()
            self._context.progress.start_stage("Warming up", _RETUNING_WINDOW)
            self._tune_step_size(_RETUNING_WINDOW)
        self._is_extended = length_multiplier > 1 and self._is_cheap
        refinements = [
            _STALL_REFINEMENT if self._has_stalled and length_multiplier > 1 else 1,
            *[1] * (length_multiplier - 1),
        ]

        def advance_walkers() -> WalkerState:
            diverged = np.any(
                [self._run_transition(refinement)[1] for refinement in refinements], axis=0
            )
            self._adaptation_states.append((self._theta, self._gradient))
            max_length = max(_MIN_ADAPTATION_STATES, _MAX_ADAPTATION_CELLS // self._theta.size)
            del self._adaptation_states[:-max_length]
            return self._theta, self._log_density, diverged

        return self._history.collect_draws(advance_walkers, count, length_multiplier)
