"""Metropolis jumps between the modes of single group levels, which HMC cannot cross.

A level's effect is multimodal if the level may be either an inlier or an outlier, or if its rows
disagree and either may be the outlier. The levels of a factor are conditionally independent, so
each accepts or rejects its jump separately.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from bayesrobust.backends.posterior import Posterior
from bayesrobust.inference.samplers.hamiltonian import JumpKernel
from bayesrobust.model.parameters import Values
from bayesrobust.model.terms import MEAN
from bayesrobust.model.terms.groups import GroupTerm
from bayesrobust.numerics.arrays import Array

_SD_MOVE_COUNT = 3  # extra moves per factor, each of which rescales a population sd
_EFFECT_STEP_SCALE = 0.8  # Laplace scale of a step in the log magnitude of a level's effects
_ROW_PROPOSAL_WEIGHT = 0.75  # probability that a proposed intercept is near one row's

# Maps the current effects to proposed ones and log q(current | proposed) / q(proposed | current).
type EffectProposal = Callable[[Values, list[Array]], tuple[list[Array], Array]]


def build_level_jump_kernel(posterior: Posterior, rng: np.random.Generator) -> JumpKernel | None:
    """Build a kernel that preserves the posterior; return None if no level is multimodal."""
    design, layout = posterior.design, posterior.layout
    updaters = [
        _LevelUpdater(posterior, term, rng)
        for term in posterior.spec.groups
        # With autocorrelation, levels are independent only if each series is one level.
        if term.gaussian_approximation.is_multimodal.any()
        and (design.time is None or design.groups[term.factor_index].codes is design.series_codes)
    ]

    def apply_jumps(theta: Array, use_extra_moves: bool) -> Array:
        with np.errstate(all="ignore"):
            values = layout.constrain(theta)[0]
            for updater in updaters:
                values = updater.update_effects(values)
            if use_extra_moves:
                for _ in range(_SD_MOVE_COUNT):
                    for updater in updaters:
                        values = _rescale_population_sd(posterior, updater.term, values, rng)
        return layout.to_theta(layout.concatenate_values(values))

    return apply_jumps if updaters else None


def _rescale_population_sd(
    posterior: Posterior, term: GroupTerm, values: Values, rng: np.random.Generator
) -> Values:
    """Take a Metropolis step that rescales one population sd with the inlier levels' effects.

    Outlier levels' effects stay fixed. In the sampler's coordinates, an outlier level otherwise
    prevents a small sd from changing.
    """
    population, effect_index = term.population, rng.integers(len(term.names))
    sd, name = population.sds[effect_index], term.names[effect_index]
    probabilities = population.compute_outlier_probability(values, term.get_effects(values))
    is_inlier = rng.random(probabilities.shape) > probabilities
    log_factor = rng.laplace(size=(len(probabilities), 1))
    proposed = {
        sd.name: values[sd.name] * np.exp(log_factor),
        name: values[name] * np.exp(log_factor * is_inlier),
    }
    # The inlier levels' prior ratio cancels their Jacobian.
    log_ratio = log_factor + sd.log_prior(proposed) - sd.log_prior(values)
    for sign, state in ((1, values | proposed), (-1, values)):
        for block in posterior.iter_blocks_at(state):
            log_ratio[block.draws, 0] += sign * block.build_density().sum_log_density()
    is_allowed = (sd.prior.lower < proposed[sd.name]) & (proposed[sd.name] < sd.prior.upper)
    is_accepted = is_allowed & (log_ratio + rng.standard_exponential(log_ratio.shape) > 0)
    return values | {key: np.where(is_accepted, new, values[key]) for key, new in proposed.items()}


class _LevelUpdater:
    """Metropolis updates for the multimodal levels of one factor, evaluated on their rows only."""

    def __init__(self, posterior: Posterior, term: GroupTerm, rng: np.random.Generator) -> None:
        design, self.term, self._rng = posterior.design, term, rng
        group = design.groups[term.factor_index]
        is_multimodal = term.gaussian_approximation.is_multimodal
        self._levels = np.flatnonzero(is_multimodal)
        included_rows = np.concatenate([rows for _, rows in posterior.rows_by_kind])
        # These rows are in the order of the row blocks.
        self._rows = included_rows[is_multimodal[group.codes[included_rows]]]
        self._row_indices = np.zeros(design.n, int)
        self._row_indices[self._rows] = np.arange(len(self._rows))
        self._posterior = posterior.select_rows(np.sort(self._rows))
        self._codes = self._levels.searchsorted(group.codes[self._rows])
        entries = np.ones(len(self._rows)), (self._codes, np.arange(len(self._rows)))
        self._membership = sparse.csr_array(entries, shape=(len(self._levels), len(self._rows)))
        self._row_counts = np.diff(self._membership.indptr)
        first_effect = group.effects[0]
        self._can_propose_from_rows = (
            (first_effect.term, first_effect.predictor) == ("Intercept", MEAN)
            and posterior.spec.likelihood.is_additive
            and design.time is None
            and self._row_counts.all()
        )

    def update_effects(self, values: Values) -> Values:
        names, levels = self.term.names, self._levels
        values = values | {name: values[name].copy() for name in names}
        log_density, residuals, scales = self._evaluate_levels(values)
        moves: list[EffectProposal] = [
            self._propose_rescaling,
            self._propose_from_components,
            self._propose_rescaling,
        ]
        if self._can_propose_from_rows:
            # This move must come first, while the residuals match the other effects.
            row_intercepts = residuals + values[names[0]][:, levels[self._codes]]
            moves[0] = partial(self._propose_near_row, row_intercepts, scales)
        for move in moves:
            current = [values[name][:, levels] for name in names]
            proposed, log_ratio = move(values, current)
            for name, new in zip(names, proposed, strict=False):
                values[name][:, levels] = new
            proposed_log_density = self._evaluate_levels(values)[0]
            is_accepted = (
                proposed_log_density + log_ratio + self._rng.standard_exponential(log_density.shape)
                > log_density
            )
            log_density = np.where(is_accepted, proposed_log_density, log_density)
            for name, new, old in zip(names, proposed, current, strict=False):
                values[name][:, levels] = np.where(is_accepted, new, old)
        return values

    def _evaluate_levels(self, values: Values) -> tuple[Array, Array, Array]:
        """Compute each level's conditional log density, and each row's residual and scale."""
        outputs = np.empty((3, len(values["beta"]), len(self._rows)))
        for block in self._posterior.iter_blocks_at(values):
            first, last = self._row_indices[block.columns["position"][[0, -1]]]
            moments = block.moments
            block_outputs = (
                block.build_density().log_density(),
                block.columns["y"] - moments.mean,
                moments.scale,
            )
            for output, block_output in zip(outputs, block_outputs, strict=True):
                output[block.draws, first : last + 1] = block_output
        effects = [effect[:, self._levels] for effect in self.term.get_effects(values)]
        log_prior = self.term.population.log_density(values, effects, self._levels)
        return log_prior + (self._membership @ outputs[0].T).T, outputs[1], outputs[2]

    def _propose_rescaling(self, values: Values, current: list[Array]) -> tuple[list[Array], Array]:
        """Propose a random-walk step in the effects' log magnitude, which is scale invariant."""
        log_factor = self._rng.laplace(0, _EFFECT_STEP_SCALE, current[0].shape)
        return [effect * np.exp(log_factor) for effect in current], len(current) * log_factor

    def _propose_near_row(
        self, row_intercepts: Array, scales: Array, values: Values, effects: list[Array]
    ) -> tuple[list[Array], Array]:
        """Propose an intercept near one row's ``row_intercepts``, or from the population."""
        rng, membership, codes, current = self._rng, self._membership, self._codes, effects[0]
        sd = values[self.term.population.sds[0].name]

        def compute_log_proposal(x: Array) -> Array:
            row_densities = (
                np.exp(-0.5 * np.square((x[:, codes] - row_intercepts) / scales)) / scales
            )
            population_density = np.exp(-0.5 * np.square(x / sd)) / sd
            return np.log(
                _ROW_PROPOSAL_WEIGHT * (membership @ row_densities.T).T / self._row_counts
                + (1 - _ROW_PROPOSAL_WEIGHT) * population_density
            )

        row = membership.indices[
            membership.indptr[:-1] + rng.integers(self._row_counts, size=current.shape)
        ]
        centre, scale = (
            np.take_along_axis(array, row, axis=1) for array in (row_intercepts, scales)
        )
        noise = rng.standard_normal(current.shape)
        is_near_row = rng.random(current.shape) < _ROW_PROPOSAL_WEIGHT
        new = np.where(is_near_row, centre + scale * noise, sd * noise)
        return [new], compute_log_proposal(current) - compute_log_proposal(new)

    def _propose_from_components(
        self, values: Values, current: list[Array]
    ) -> tuple[list[Array], Array]:
        """Propose effects from an equal mixture of three distributions.

        They are the Gaussian approximations to the level's posterior as an inlier and as an
        outlier, and the prior of outlier levels.
        """
        term, levels, rng = self.term, self._levels, self._rng
        outliers = term.population.outliers
        assert outliers is not None
        conditionals = [
            term.gaussian_approximation.compute_conditional(
                values, term.population, np.full(term.level_count, is_inlier)
            )
            for is_inlier in (True, False)
        ]
        conditionals = [conditional.select_levels(levels) for conditional in conditionals]
        choice, new = rng.integers(3, size=current[0].shape), list[Array]()
        for prior_draw in outliers.draw_effects(choice.shape, rng):
            shift, precision_root = np.where(
                choice == 0,
                *(conditional.condition_next_effect(new) for conditional in conditionals),
            )
            conditional_draw = (rng.standard_normal(shift.shape) + shift) / precision_root
            new.append(np.where(choice == 2, prior_draw, conditional_draw))
        before, after = (
            np.logaddexp.reduce(
                [outliers.log_density(x), *(k.log_density(x) for k in conditionals)]
            )
            for x in (current, new)
        )
        return new, before - after
