"""Prior and posterior predictive draws as ArviZ DataTrees. Importing this module loads xarray."""

import numpy as np
import xarray as xr

from bayesrobust.backends.posterior import Posterior
from bayesrobust.errors import require_choice, require_count, require_memory
from bayesrobust.inference.trace import Trace
from bayesrobust.numerics.arrays import Array, thin_evenly
from bayesrobust.results import inference_data
from bayesrobust.results.inference_data import build_response_variable
from bayesrobust.results.prediction import draw_replicates
from bayesrobust.results.simulation import RandomStream

_DEFAULT_REPLICATE_CELLS = 10_000_000  # draws times rows
_IMPUTATION_DRAW_COUNT = 1000  # replicates from which each censored response is imputed


def build_predictive_datatree(
    posterior: Posterior, trace: Trace, theta: Array, draws_per_chain: int | None, kind: str
) -> xr.DataTree:
    """Build a thinned DataTree with a posterior_predictive group."""
    chain_count, draw_count = trace.log_density.shape
    if draws_per_chain is None:
        draws_per_chain = max(2, _DEFAULT_REPLICATE_CELLS // (posterior.n * chain_count))
    require_count("draws", draws_per_chain)
    draws_per_chain = min(draws_per_chain, draw_count)
    indices = np.arange(draws_per_chain) * draw_count // draws_per_chain
    rng = RandomStream.REPLICATES.create_rng(trace.seed)
    chains = theta.reshape(chain_count, draw_count, -1)
    replicates = draw_replicated_responses(posterior, chains[:, indices], kind, rng)

    tree = inference_data.to_datatree(posterior, trace, theta)
    tree = tree.isel(draw=indices, missing_dims="ignore")
    groups = {"posterior_predictive": build_response_variable(posterior, replicates)}
    if not posterior.design.is_uncensored.all():
        imputed = impute_censored_responses(posterior, theta, rng)
        groups["observed_data"] = build_response_variable(posterior, imputed)
    attrs = tree["posterior"].attrs
    for name, variables in groups.items():
        tree[name] = inference_data.build_dataset(posterior, variables, attrs, draw=indices)
    return tree


def build_prior_datatree(posterior: Posterior, draws: Array, kind: str, seed: int) -> xr.DataTree:
    """Build a DataTree from the constrained prior ``draws``, of shape (draws, ndim)."""
    theta, rng = posterior.layout.to_theta(draws), RandomStream.REPLICATES.create_rng(seed)
    replicates = draw_replicated_responses(posterior, theta[None], kind, rng)
    groups = {
        "prior": inference_data.build_parameter_variables(posterior, draws[None]),
        "prior_predictive": build_response_variable(posterior, replicates),
        "observed_data": build_response_variable(posterior, posterior.design.y),
        "constant_data": inference_data.build_constant_variables(posterior),
    }
    return inference_data.build_datatree(posterior, groups, seed)


def draw_replicated_responses(
    posterior: Posterior, theta: Array, kind: str, rng: np.random.Generator
) -> Array:
    """Draw a response for each row under each point of ``theta``, of shape (..., ndim)."""
    require_choice("kind", kind, ("inlier", "any"))
    points = theta.reshape(-1, posterior.ndim)
    require_memory("replicates", len(points) * posterior.n, "Ask for fewer draws.")
    replicates = posterior.evaluate_all_rows(points, lambda b: draw_replicates(b, rng, kind))
    return replicates.reshape(*theta.shape[:-1], -1)


def impute_censored_responses(
    posterior: Posterior, theta: Array, rng: np.random.Generator
) -> Array:
    """Return the response with each censored value replaced by a draw from beyond its limit.

    The replicates cannot be censored instead, because the limits of the uncensored rows are
    unknown. A limit that no replicate passes is kept, and shows as extreme in predictive checks.
    """
    design = posterior.design
    y, max_keys = design.y.copy(), np.full(design.n, -np.inf)
    censored = posterior.select_rows(np.flatnonzero(~design.is_uncensored))
    with np.errstate(all="ignore"):
        for block in censored.iter_blocks(thin_evenly(theta, _IMPUTATION_DRAW_COUNT)):
            rows, replicates = block.columns["position"], draw_replicates(block, rng)
            # The posterior already conditions on the censoring, so each draw is weighted by one
            # over its probability of passing the limit. The Gumbel-max trick selects one draw.
            keys = rng.gumbel(size=replicates.shape) - block.build_density().log_density()
            keys[block.kind.censoring_side * (replicates - design.y[rows]) <= 0] = -np.inf
            selection = keys.argmax(axis=0), np.arange(len(rows))
            y[rows] = np.where(keys[selection] > max_keys[rows], replicates[selection], y[rows])
            max_keys[rows] = np.maximum(max_keys[rows], keys[selection])
    return y
