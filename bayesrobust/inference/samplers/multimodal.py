"""Combine one run per mode, in proportion to the modes' posterior masses."""

from collections.abc import Callable, Sequence

import numpy as np

from bayesrobust.inference.evidence import estimate_log_normalizer
from bayesrobust.inference.newton import Mode
from bayesrobust.inference.proposal import find_nearest_mode
from bayesrobust.inference.samplers.draws import Draws, Sampler, SamplerContext
from bayesrobust.numerics.arrays import Array

# A mode is sampled if its Laplace log weight is within this of the largest; halved with levels.
_MAX_SAMPLED_WEIGHT_GAP = 8.0
_MIN_REGION_DRAWS = 100  # a region with fewer gets no weight, unless it has the most
_MAX_BRIDGE_EFFECTS = 60  # with more level effects, Laplace weights are more accurate than a bridge
_OVERSAMPLING_FACTOR = 3  # allows for error in a mode's Laplace weight when allocating its draws
_MIN_DRAW_FRACTION = 0.25  # of the requested draws, for each mode


def create_multimodal_sampler(
    context: SamplerContext,
    modes: Sequence[Mode],
    create_sampler: Callable[[Mode], Sampler],
    effect_count: int = 0,
) -> Sampler:
    """Create one sampler for all ``modes`` from ``create_sampler``, which starts one at a mode.

    ``effect_count`` is the number of group-level effects in the model.
    """
    min_log_weight = modes[0].log_weight - _MAX_SAMPLED_WEIGHT_GAP / (2 if effect_count else 1)
    modes = [mode for mode in modes if mode.log_weight > min_log_weight]
    samplers = [create_sampler(mode) for mode in modes]
    if len(modes) == 1:
        return samplers[0]
    return _StratifiedSampler(context, modes, samplers, effect_count <= _MAX_BRIDGE_EFFECTS)


class _StratifiedSampler:
    """Partitions the space into one region per mode, and estimates their masses by bridge sampling.

    Each draw is assigned to the region that contains it, whichever run produced it, so a run may
    cross between modes.
    """

    def __init__(
        self,
        context: SamplerContext,
        modes: Sequence[Mode],
        samplers: Sequence[Sampler],
        use_bridge: bool,
    ) -> None:
        self._context, self._samplers = context, samplers
        self._modes, self._use_bridge = modes, use_bridge
        self.name, self.max_length_multiplier = samplers[0].name, samplers[0].max_length_multiplier

    def _assign_regions(self, theta: Array) -> Array:
        return find_nearest_mode(self._modes, theta)

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        context = self._context
        relative_weights = np.exp(
            [mode.log_weight - self._modes[0].log_weight for mode in self._modes]
        )
        fractions = np.clip(
            _OVERSAMPLING_FACTOR * length_multiplier * relative_weights, _MIN_DRAW_FRACTION, 1.0
        )
        counts = np.ceil(count * fractions).astype(int).tolist()
        runs = [
            sampler.sample_chains(draw_count, length_multiplier)
            for sampler, draw_count in zip(self._samplers, counts, strict=True)
        ]
        joined = {
            name: np.concatenate([getattr(run, name) for run in runs], axis=1)
            for name, array in vars(runs[0]).items()
            if array is not None
        }
        flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in joined.items()}
        points, log_density = flat["theta"], flat["log_density"]
        regions = self._assign_regions(points)
        region_indices = [np.flatnonzero(regions == k) for k in range(len(runs))]
        min_draws = min(_MIN_REGION_DRAWS, max(map(len, region_indices)))
        log_masses = np.array(
            [
                self._estimate_log_mass(k, points[indices], log_density[indices])
                if len(indices) >= min_draws
                else -np.inf
                for k, indices in enumerate(region_indices)
            ]
        )
        weights = np.exp(log_masses - log_masses.max())
        sampled_regions = context.rng.choice(
            len(runs), context.chain_count * count, p=weights / weights.sum()
        )
        selected = np.empty(len(sampled_regions), dtype=int)
        for k, indices in enumerate(region_indices):
            # Evenly spaced and in order, so that each chain keeps its draws and autocorrelation.
            positions = np.flatnonzero(sampled_regions == k)
            selected[positions] = indices[
                np.arange(len(positions)) * len(indices) // max(1, len(positions))
            ]
        chain_indices = selected.reshape(context.chain_count, count)
        return Draws(**{name: array[chain_indices] for name, array in flat.items()})

    def _estimate_log_mass(self, k: int, theta: Array, log_density: Array) -> float:
        if not self._use_bridge:
            return self._modes[k].log_weight
        target, rng = self._context.target, self._context.rng

        def compute_region_log_density(points: Array) -> Array:
            return np.where(self._assign_regions(points) == k, target.log_density(points), -np.inf)

        return estimate_log_normalizer(
            compute_region_log_density, theta, log_density, self._modes[k].ellipsoid, rng
        )[0]
