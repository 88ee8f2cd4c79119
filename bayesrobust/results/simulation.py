"""The random streams and draw counts of the computations that follow sampling."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bayesrobust.numerics.arrays import Array, thin_evenly


class RandomStream(IntEnum):
    """Independent random streams from one seed. Changing a value changes seeded results."""

    NEW_RESPONSES = 1
    NEW_EFFECTS = 2
    ROW_PARAMETERS = 3
    REPLICATES = 4
    ROW_REFIT = 5
    FOLD_REFIT = 6

    def create_rng(self, seed: int, *keys: int) -> np.random.Generator:
        return np.random.default_rng([seed, self.value, *keys])


class DrawBudget(NamedTuple):
    """A limit on draws times rows, which bounds time and memory, and a minimum number of draws."""

    max_cells: int
    min_draws: int

    def thin_draws(self, draws: Array, row_count: int) -> Array:
        return thin_evenly(draws, max(self.min_draws, self.max_cells // max(row_count, 1)))
