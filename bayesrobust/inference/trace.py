"""The arrays that record the result of sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesrobust.errors import require_count
from bayesrobust.inference.mode_partition import ModeSummary
from bayesrobust.numerics.arrays import Array

OUTLIER_THRESHOLD = 0.5  # the outlier probability above which a row is flagged


@dataclass(frozen=True)
class Trace:
    """The draws and diagnostics of a fit. Its arrays are read-only.

    Attributes
    ----------
    constrained_draws : array of shape (chain, draw, parameter)
        The reported draws, in the user's units and the layout's order.
    noise_model_draws : dict of arrays of shape (draws, size)
        The noise model's draws of each parameter whose reported draws differ from them.
    sandwich_sd_ratios : array
        Each coefficient's sandwich sd divided by its reported sd; empty if not computed.
    all_rows_coefficients : array or None
        The coefficients of the plain fit to all rows, if flagged rows affect the response's total.
    kinetic_energy : array of shape (chain, draw), or None
        The kinetic energy of each draw, if NUTS sampled the noise model.
    """

    constrained_draws: Array
    log_density: Array
    diverging: Array
    ess: Array
    tail_ess: Array
    r_hat: Array
    has_converged: bool
    outlier_probability: Array
    mode_summaries: Sequence[ModeSummary]
    sampler: str
    seed: int
    noise_model_draws: Mapping[str, Array] = field(default_factory=dict)
    sandwich_sd_ratios: Array = field(default_factory=lambda: np.empty(0))
    all_rows_coefficients: Array | None = None
    kinetic_energy: Array | None = None

    def __post_init__(self) -> None:
        for array in (*vars(self).values(), *self.noise_model_draws.values()):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    @property
    def is_flagged(self) -> Array:
        return self.outlier_probability > OUTLIER_THRESHOLD


def resolve_seed(seed: int | None) -> int:
    """Validate ``seed``, or draw a new one if it is None."""
    if seed is None:
        return int(np.random.default_rng().integers(2**32))
    require_count("seed", seed, 0)
    return int(seed)
