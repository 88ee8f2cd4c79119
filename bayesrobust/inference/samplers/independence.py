"""An importance Markov chain (Andral et al. 2024), with all proposals evaluated as one batch.

The chain repeats each proposal in proportion to its importance weight, which needs about half as
many proposals as Metropolis-Hastings. Each point is followed by its antithetic reflection, which
compensates for skewness that the proposal lacks. Efficiency is the importance ESS per such pair.
"""

from collections.abc import Sequence

import numpy as np

from bayesrobust.inference.newton import Mode
from bayesrobust.inference.proposal import Proposal
from bayesrobust.inference.samplers.draws import Draws, SamplerContext
from bayesrobust.numerics.arrays import Array, split_row_blocks
from bayesrobust.numerics.importance import (
    compute_importance_ess,
    compute_pareto_k_threshold,
    compute_psis_weights,
    resample_systematic,
    thin_by_weight,
)

_MAX_ROUNDS = 6  # of adaptation
_MIN_EFFICIENCY = 0.08  # below this, local moves cost less per effective draw
# Level effects start nearly standard Normal, so further adaptation does not improve their fit.
_MAX_ROUNDS_WITH_LEVELS, _MIN_EFFICIENCY_WITH_LEVELS = 2, 0.55
_MAX_GROWTH_EFFICIENCY = 0.9  # components are added only below this
_TARGET_EFFICIENCY, _TARGET_DECAY = 0.8, 0.7  # adaptation stops above target * decay**round

# The proposal's defensive weight is _DEFENSIVE_ROWS / n, within these limits.
_DEFENSIVE_ROWS, _DEFENSIVE_WEIGHT_RANGE = 40, (0.15, 0.6)

# Pilot batches. A cell is one row under one pair.
_PILOT_PAIRS_PER_DIMENSION = 10
_MIN_PILOT_PAIRS, _MAX_BUDGETED_PAIRS = 200, 2400
_PILOT_CELLS = 750_000  # a batch below this doubles in the next round
_OVERHEAD_ROWS = 200  # added to n in that comparison, as the fixed cost of a pair
_BASE_BUDGET_CELLS, _BUDGET_CELLS_PER_ROW, _MAX_BUDGET_ROWS = 160_000, 500, 5000
_MIN_PARETO_POINTS = 100  # a batch with fewer finite weights counts as heavy-tailed

# Refitting. Each batch's weights are raised to the largest power that gives an ESS of
# min(_ESS_PER_DIMENSION * ndim, batch size / _ESS_DIVISOR).
_TEMPERING_POWERS, _FALLBACK_POWER = (1, 0.7, 0.5, 0.3, 0.1), 0.03
_ESS_PER_DIMENSION, _ESS_DIVISOR = 4, 10
_POOL_SIZE = 6000  # approximate maximum number of points in a refit

# The final batch has at least _BASE_RELATIVE_ESS + ndim / _RELATIVE_ESS_DIMENSIONS effective pairs
# per draw, up to 1.
_BASE_RELATIVE_ESS, _RELATIVE_ESS_DIMENSIONS = 0.3, 300
_MIN_ASSUMED_EFFICIENCY = 0.1  # limits its size

_PROGRESS_CELLS = 2**29  # between updates of the progress bar: about a second


def _compute_cell_budget(n: int) -> int:
    """Compute a number of cells whose cost is small relative to that of the mode search."""
    return _BASE_BUDGET_CELLS + _BUDGET_CELLS_PER_ROW * min(n, _MAX_BUDGET_ROWS)


class IndependenceSampler:
    """Adapts a `Proposal` on pilot batches, then holds it fixed while sampling."""

    name = "independence"
    max_length_multiplier = 2

    def __init__(
        self, context: SamplerContext, modes: Sequence[Mode], has_levels: bool = False
    ) -> None:
        self._context = context
        # Heavy tails waste proposals but keep chains from stalling: worthwhile with few rows.
        defensive_weight = float(
            np.clip(_DEFENSIVE_ROWS / context.target.n, *_DEFENSIVE_WEIGHT_RANGE)
        )
        self.proposal = Proposal.from_modes(context.target, modes, defensive_weight)
        self._batches: list[tuple[Array, Array, Array]] = []
        self.efficiency = 0.0
        self._run_pilot_batches(_MAX_ROUNDS_WITH_LEVELS if has_levels else _MAX_ROUNDS, len(modes))
        min_efficiency = _MIN_EFFICIENCY_WITH_LEVELS if has_levels else _MIN_EFFICIENCY
        self.is_efficient = self.efficiency > min_efficiency
        self._adapted_efficiency = max(self.efficiency, _MIN_ASSUMED_EFFICIENCY)

    def _run_pilot_batches(self, max_rounds: int, mode_count: int) -> None:
        """Alternate sampling and refitting until ``efficiency`` is high enough, or stays low."""
        d, n = self._context.target.ndim, self._context.target.n
        budgeted_pairs = min(_compute_cell_budget(n) // (2 * n), _MAX_BUDGETED_PAIRS)
        pair_count = max(_PILOT_PAIRS_PER_DIMENSION * d, budgeted_pairs, _MIN_PILOT_PAIRS)
        for round_index in range(max_rounds):
            previous_efficiency = self.efficiency
            self._context.progress.start_stage("Adapting", 2 * pair_count)
            self._propose_batch(pair_count)
            can_grow = round_index > 0 or mode_count == 1
            self._adapt_proposal(should_grow=can_grow and self.efficiency < _MAX_GROWTH_EFFICIENCY)
            is_inefficient = (
                round_index > 1 and max(previous_efficiency, self.efficiency) < _MIN_EFFICIENCY / 2
            )
            if self.efficiency > _TARGET_EFFICIENCY * _TARGET_DECAY**round_index or is_inefficient:
                break
            if round_index > 0 and (n + _OVERHEAD_ROWS) * pair_count < _PILOT_CELLS:
                pair_count *= 2
        # One extreme weight can make the last batch underestimate the efficiency.
        self.efficiency = max(self.efficiency, previous_efficiency / 2)

    @property
    def has_heavy_tailed_weights(self) -> bool:
        """Whether any batch's importance weights fail the Pareto k diagnostic."""
        batches = (weights[np.isfinite(weights)] for *_, weights in self._batches)
        return any(
            len(log_weights) < _MIN_PARETO_POINTS
            or compute_psis_weights(log_weights[None])[1][0]
            > compute_pareto_k_threshold(len(log_weights))
            for log_weights in batches
        )

    def _propose_batch(self, pair_count: int) -> tuple[Array, Array, Array]:
        """Draw antithetic pairs; return the points, log densities and log importance weights.

        Also update ``efficiency`` and store the batch for adaptation.
        """
        context, point_count = self._context, 2 * pair_count
        theta = self.proposal.sample_antithetic_pairs(pair_count, context.rng)
        log_density = np.empty(point_count)
        block_size = max(1, _PROGRESS_CELLS // context.target.n)
        for block in split_row_blocks(point_count, block_size):
            log_density[block] = context.target.log_density(theta[block])
            context.progress.add_steps(block.stop - block.start)
        log_weights = log_density - self.proposal.log_density(theta)
        if np.isfinite(log_weights).any():
            self.efficiency = (
                compute_importance_ess(np.logaddexp(*log_weights.reshape(2, -1))) / pair_count
            )
            self._batches.append((theta, log_density, log_weights))
        return theta, log_density, log_weights

    def _pool_batches(self) -> tuple[Array, Array, Array]:
        """Pool the batches in proportion to their ESS; return points, log densities and weights."""
        weights = []
        for _, _, log_weights in self._batches:
            # Without tempering, a few extreme weights would collapse the fit onto their points.
            min_ess = min(
                _ESS_PER_DIMENSION * self._context.target.ndim, len(log_weights) / _ESS_DIVISOR
            )
            valid_powers = (
                a for a in _TEMPERING_POWERS if compute_importance_ess(a * log_weights) >= min_ess
            )
            power = next(valid_powers, _FALLBACK_POWER)
            tempered = np.exp(power * (log_weights - log_weights.max()))
            weights.append(tempered / tempered.sum() * compute_importance_ess(log_weights))
        theta, log_density, _ = (np.concatenate(part) for part in zip(*self._batches, strict=True))
        is_retained, pooled_weights = thin_by_weight(
            np.concatenate(weights), _POOL_SIZE, self._context.rng
        )
        return theta[is_retained], log_density[is_retained], pooled_weights

    def _adapt_proposal(self, should_grow: bool) -> None:
        if self._batches:
            self.proposal = self.proposal.refit_to_points(*self._pool_batches(), should_grow)

    def sample_chains(self, count: int, length_multiplier: int) -> Draws:
        context = self._context
        target, chain_count = context.target, context.chain_count
        if length_multiplier > 1:
            self._adapt_proposal(should_grow=True)
            self._adapt_proposal(should_grow=True)
        # Effective pairs per draw: enough for every R-hat to pass, plus what the budget allows.
        efficiency = self._adapted_efficiency
        extra_ess = efficiency * _compute_cell_budget(target.n) / (chain_count * count * target.n)
        relative_ess = min(
            _BASE_RELATIVE_ESS + target.ndim / _RELATIVE_ESS_DIMENSIONS + extra_ess, 1.0
        )
        pair_count = int(chain_count * count * length_multiplier * relative_ess / efficiency)
        context.progress.start_stage("Sampling", 2 * pair_count)
        theta, log_density, log_weights = self._propose_batch(pair_count)
        order = np.arange(2 * pair_count).reshape(2, pair_count).T.ravel()
        # The chain regenerates at every pair, so consecutive segments serve as independent chains.
        indices = order[resample_systematic(log_weights[order], chain_count * count, context.rng)]
        indices = indices.reshape(chain_count, count)
        return Draws(theta[indices], log_density[indices], np.zeros(indices.shape, dtype=bool))
