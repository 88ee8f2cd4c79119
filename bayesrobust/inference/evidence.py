"""Bridge sampling estimate of a density's normalizing constant."""

from collections.abc import Callable

import numpy as np

from bayesrobust.inference.metric import Ellipsoid
from bayesrobust.inference.proposal import Proposal
from bayesrobust.numerics.arrays import Array
from bayesrobust.numerics.importance import estimate_bridge_log_ratio

_PROPOSAL_NU = 25.0  # degrees of freedom of the Student-t proposal


def estimate_log_normalizer(
    log_density: Callable[[Array], Array],
    theta: Array,
    draw_log_densities: Array,
    ellipsoid: Ellipsoid,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Estimate the log normalizing constant and its standard error (Meng and Wong 1996).

    ``theta`` holds draws from the density, and ``draw_log_densities`` is ``log_density(theta)``.
    The first half of the draws refits ``ellipsoid`` as a proposal; the rest are bridged to it.
    """
    half = len(theta) // 2
    proposal = Proposal.from_ellipsoid(
        ellipsoid.refit_to_points(theta[:half], np.ones(half), half / 2), _PROPOSAL_NU
    )
    proposed = proposal.sample_points(len(theta) - half, rng)
    draw_log_ratios = draw_log_densities[half:] - proposal.log_density(theta[half:])
    return estimate_bridge_log_ratio(
        draw_log_ratios, log_density(proposed) - proposal.log_density(proposed)
    )
