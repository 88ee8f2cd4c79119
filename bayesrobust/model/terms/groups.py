"""Partially pooled intercepts and slopes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesrobust.data import Design
from bayesrobust.data.predictors import LOG_SCALE, MEAN
from bayesrobust.errors import require_memory
from bayesrobust.model.columns import Columns
from bayesrobust.model.parameters import Values, to_dimension_name
from bayesrobust.model.terms.effects import PooledTerm
from bayesrobust.numerics.arrays import Array, Tensor, thin_evenly
from bayesrobust.numerics.tape import gather_columns

# Outlier probabilities use draws thinned to this many (draw, level) cells, down to a minimum count.
_MAX_PROBABILITY_CELLS = 4_000_000
_MIN_PROBABILITY_DRAWS = 200


@dataclass(frozen=True, eq=False)
class GroupTerm(PooledTerm):
    """The random effects of the grouping factor ``design.groups[factor_index]``.

    The effect ``names[i]`` adds to the predictor ``predictors[i]``.
    """

    is_per_level = True

    factor_index: int
    factor: str  # empty for the factor given by group=
    predictors: tuple[str, ...]

    @property
    def predictor(self) -> str:
        return LOG_SCALE if LOG_SCALE in self.predictors else MEAN

    @property
    def dim(self) -> str:
        return to_dimension_name(f"{self.factor}_level") if self.factor else "group"

    @property
    def description(self) -> str:
        if self.predictor == LOG_SCALE:
            return f"over {self.level_count:,} levels of {self.factor}"
        kind = f"levels of {self.factor}" if self.factor else "partially pooled groups"
        return f"{self.level_count:,} {kind}"

    def get_coords(self, design: Design) -> dict[str, Sequence[Any]]:
        return {self.dim: design.groups[self.factor_index].levels}

    def columns(self, design: Design, fitted: bool) -> Columns:
        group = design.groups[self.factor_index]
        effect_columns = zip(self.names, group.effects, group.Z.T, strict=True)
        slopes = {name: z for name, effect, z in effect_columns if effect.term != "Intercept"}
        # Unseen levels have negative codes, which index the effects `draw_new_effects` appends.
        return {self.names[0]: {"": group.codes} | slopes}

    def value(self, values: Values, columns: Columns) -> Tensor:
        return self.compute_contribution(self.predictor, values, columns)

    def compute_contribution(self, predictor: str, values: Values, columns: Columns) -> Tensor:
        group_columns, contributions = columns[self.names[0]], []
        for name, target in zip(self.names, self.predictors, strict=True):
            if target == predictor:
                effects = gather_columns(values[name], group_columns[""])
                contributions.append(
                    effects * group_columns[name] if name in group_columns else effects
                )
        return sum(contributions[1:], contributions[0]) if contributions else None

    def draw_new_effects(
        self, values: Values, columns: Columns, rng: np.random.Generator
    ) -> Values:
        if not (new_level_count := -int(columns[self.names[0]][""].min(initial=0))):
            return values
        cell_count = new_level_count * len(self.names) * len(values["beta"])
        require_memory("effects of new levels", cell_count, "Predict for fewer at a time.")
        new_effects = self.population.draw_effects(values, new_level_count, rng)
        pairs = zip(self.names, new_effects, strict=True)
        return values | {name: np.hstack([values[name], new]) for name, new in pairs}

    def compute_outlier_probability(self, values: Values) -> Array:
        """Compute each level's outlier probability, averaged over the draws."""
        max_draws = max(_MIN_PROBABILITY_DRAWS, _MAX_PROBABILITY_CELLS // self.level_count)
        thinned = {name: thin_evenly(draws, max_draws) for name, draws in values.items()}
        effects = self.get_effects(thinned)
        return self.population.compute_outlier_probability(thinned, effects).mean(axis=0)
