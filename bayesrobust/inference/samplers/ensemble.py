"""Vectorized emcee, with one independent ensemble per chain. Importing this imports emcee."""

from collections.abc import Sequence

import emcee
import numpy as np

from bayesrobust.inference.newton import Mode
from bayesrobust.inference.samplers.draws import Draws, Sampler, SamplerContext
from bayesrobust.inference.samplers.independence import IndependenceSampler
from bayesrobust.inference.samplers.multimodal import create_multimodal_sampler
from bayesrobust.numerics.arrays import Array

_AUTOCORRELATION_TIMES = 50  # the run length that emcee requires to trust its estimate of one
_MIN_STEPS, _MAX_STEPS = 120, 20_000
_RERUN_MARGIN = 1.3  # a repeated run is this multiple of the estimated required length
_MAX_STORED_STEPS = 1000  # longer runs are thinned
_WARMUP_DIVISOR = 5  # the first fifth of a run, 10 autocorrelation times or more, is warm-up

_MIN_WALKERS = 32
_EXTRA_WALKERS = 8  # beyond emcee's minimum of 2 * ndim
_MAX_START_DECREASE = 10  # plus ndim: how far a walker may start below the mode's log density
_MAX_START_HALVINGS = 20  # of the offset of a walker that starts lower

# Independence jumps have probability _JUMP_RATE * efficiency, up to _MAX_JUMP_PROBABILITY.
_JUMP_RATE, _MAX_JUMP_PROBABILITY = 4, 0.7
_DE_MOVE_WEIGHT = 0.8  # the fraction of the other moves that are not stretch moves


def create_emcee_sampler(context: SamplerContext, modes: Sequence[Mode]) -> Sampler:
    """Create one sampler if independence jumps can cross between modes, or else one per mode."""
    independence = IndependenceSampler(context, modes)
    if len(modes) == 1 or independence.is_efficient:
        return EmceeSampler(context, modes[0], independence)
    return create_multimodal_sampler(
        context,
        modes,
        lambda mode: EmceeSampler(context, mode, IndependenceSampler(context, [mode])),
    )


class EmceeSampler:
    """Differential-evolution and stretch moves, with independence jumps from a fitted proposal.

    The snooker move is omitted because it is biased in emcee 3.1.6.
    """

    name = "ensemble"
    max_length_multiplier = 4

    def __init__(
        self, context: SamplerContext, mode: Mode, independence: IndependenceSampler
    ) -> None:
        self._context, d = context, context.target.ndim
        self._proposal = independence.proposal
        self._walker_count = max(_MIN_WALKERS, 2 * d + _EXTRA_WALKERS)
        jump_probability = float(
            np.clip(_JUMP_RATE * independence.efficiency, 0.0, _MAX_JUMP_PROBABILITY)
        )
        self._moves = [
            (emcee.moves.DEMove(), _DE_MOVE_WEIGHT * (1 - jump_probability)),
            (emcee.moves.StretchMove(), (1 - _DE_MOVE_WEIGHT) * (1 - jump_probability)),
            (emcee.moves.MHMove(self._propose_jump), jump_probability),
        ]
        self._states = [self._initialize_state(mode) for _ in range(context.chain_count)]
        self._autocorrelation_time = 0.0

    def _initialize_state(self, mode: Mode) -> emcee.State:
        """Draw distinct walkers from the Laplace approximation, shrinking those of low density."""
        rng = self._context.rng
        offsets = mode.metric.unwhiten(rng.standard_normal((self._walker_count, len(mode.theta))))
        for _ in range(_MAX_START_HALVINGS):
            log_density = self._context.target.log_density(mode.theta + offsets)
            is_too_low = ~(log_density > mode.log_density - _MAX_START_DECREASE - len(mode.theta))
            if not is_too_low.any():
                break
            offsets[is_too_low] /= 2
        random_state = np.random.RandomState(rng.integers(2**32)).get_state()
        return emcee.State(mode.theta + offsets, random_state=random_state)

    def _propose_jump(self, current: Array, _: np.random.RandomState) -> tuple[Array, Array]:
        proposed = self._proposal.sample_points(len(current), self._context.rng)
        before, after = self._proposal.log_density(np.vstack([current, proposed])).reshape(2, -1)
        return proposed, before - after

    def _run_ensembles(self, step_count: int) -> tuple[Array, Array]:
        """Advance every ensemble, and update the estimated autocorrelation time.

        Return positions and log densities, with leading axes (ensemble, step, walker).
        """
        context = self._context
        thin = -(-step_count // _MAX_STORED_STEPS)
        context.progress.start_stage("emcee", context.chain_count * (step_count // thin))
        positions, densities = [], []
        for index, state in enumerate(self._states):
            sampler = emcee.EnsembleSampler(
                self._walker_count,
                context.target.ndim,
                context.target.log_density,
                moves=self._moves,
                vectorize=True,
            )
            # emcee's wrapper prints walkers on Ctrl-C.
            sampler.log_prob_fn = context.target.log_density
            for _ in sampler.sample(
                state, iterations=step_count // thin, thin_by=thin, skip_initial_state_check=True
            ):
                context.progress.add_steps()
            self._states[index] = sampler.get_last_sample()
            positions.append(sampler.get_chain())
            densities.append(sampler.get_log_prob())
        after_warmup = np.concatenate(positions, axis=1)[len(positions[0]) // _WARMUP_DIVISOR :]
        with np.errstate(invalid="ignore"):
            times = emcee.autocorr.integrated_time(after_warmup[:, :: context.chain_count], tol=0)
        self._autocorrelation_time = thin * float(np.nan_to_num(times, nan=len(after_warmup)).max())
        return np.array(positions), np.array(densities)

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        draws_per_walker = -(-count // self._walker_count)
        required_times = length_multiplier * max(_AUTOCORRELATION_TIMES, draws_per_walker)
        step_count = min(
            _MAX_STEPS,
            max(_MIN_STEPS, 2 * draws_per_walker, int(required_times * self._autocorrelation_time)),
        )
        while True:
            positions, densities = self._run_ensembles(step_count)
            if step_count >= min(_MAX_STEPS, required_times * self._autocorrelation_time):
                break
            step_count = min(
                _MAX_STEPS, int(_RERUN_MARGIN * required_times * self._autocorrelation_time)
            )
        stored_count = positions.shape[1]
        indices = np.linspace(
            stored_count // _WARMUP_DIVISOR, stored_count - 1, draws_per_walker
        ).astype(int)
        theta = (
            positions[:, indices].swapaxes(1, 2).reshape(len(positions), -1, positions.shape[-1])
        )
        log_density = densities[:, indices].swapaxes(1, 2).reshape(len(positions), -1)[:, :count]
        return Draws(theta[:, :count], log_density, np.zeros(log_density.shape, dtype=bool))
